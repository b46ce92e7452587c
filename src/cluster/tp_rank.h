// tp_rank.h: one rank of tensor parallelism. The rank's device runs a block of its shard, and an
// all-reduce follows: the ranks all-gather what they added to the residual, and each sums the parts
// in rank order. So all ranks continue from the same bits, and no device knows of the others.
#ifndef INFER_TP_RANK_H
#define INFER_TP_RANK_H

#include "cluster/all_reduce.h"
#include "cluster/mesh.h"

#include <stdatomic.h>

enum { TP_RANK_LM_HEAD_ROWS = 32 }; // rows that go through the LM head at once

// A large step is cut in two, so that one microbatch's all-reduce overlaps the other's compute.
typedef struct microbatch {
    step step;       // its residual is the device's copy of `rows`
    float *rows;     // the residual after the last all-reduce
    float *features; // for a drafter: the rows as the whole model's plan lays them out; or NULL
    int block;       // the block that ran last
    uint64_t routing;
} microbatch;

// Set the fields down to `whole` before tp_rank_start, and zero the rest.
typedef struct tp_rank {
    const plan *plan;  // of the shard
    const bool *owned; // flags the blocks of which this rank has a share
    device *device;
    mesh mesh;
    const plan *whole; // the whole model's plan; NULL except on rank 0

    float *rows; // a step's input, and then the rows of its outputs
    float *copy, *logits;
    step_span *spans;
    logit_candidate *candidates;
    mesh_message messages[SHARD_MAX_RANKS];

    // This thread runs the all-reduces of a step with two microbatches. While idle, it sends
    // heartbeats to the other workers.
    pthread_t comm_thread;
    wakeup has_job, has_finished;
    bool is_running, is_busy;
    atomic_bool is_stopping;
    microbatch *_Atomic job;
    infer_error fault; // of its job
} tp_rank;

INFER_PRIVATE memory_overhead tp_rank_overhead(const plan *shard_plan);

// The memory is the arena's. Call tp_rank_stop after a failure too.
INFER_PRIVATE bool tp_rank_start(tp_rank *r, int n_batch, arena *a, infer_error *err);
INFER_PRIVATE void tp_rank_stop(tp_rank *r);

// Takes `rows` through the layers, together with the other ranks. If rank 0 keeps rows for a
// drafter, they go to the step's residual.
INFER_PRIVATE bool tp_rank_run_layers(tp_rank *r, const step *s, infer_error *err);

// After tp_rank_run_layers, computes this rank's logits for outputs [first, first + n), where
// n <= TP_RANK_LM_HEAD_ROWS.
INFER_PRIVATE bool tp_rank_run_lm_head(const tp_rank *r, const step *s, int first, int n,
                                       float *const *logits, float *const *hidden,
                                       infer_error *err);

// How many top-k candidates a rank sends in place of its `n_logits`; 0 if it sends all the logits.
INFER_INLINE int tp_rank_candidates(const step *s, int n_logits) {
    return 2 * s->n_candidates < n_logits ? s->n_candidates : 0;
}

#endif
