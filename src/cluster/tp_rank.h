// tp_rank.h: one rank of a tensor split at work. Its device runs a block of the shard, all ranks
// swap what they added to the residual, and each adds all of it up in rank order. So all go on from
// the same bits, whatever the device, and a device needs to know nothing of the others.
#ifndef INFER_TP_RANK_H
#define INFER_TP_RANK_H

#include "cluster/all_reduce.h"
#include "cluster/mesh.h"

#include <stdatomic.h>

enum { TP_RANK_LM_HEAD_ROWS = 32 }; // that go through the head at once

// A large step is cut in two, so that one microbatch's sums travel while the other is computed.
typedef struct microbatch {
    step step;       // its residual is the device's copy of `rows`
    float *rows;     // the true residual
    float *features; // or NULL; its rows as the whole plan lays them out, for a drafter
    int block;       // that it ran last
    uint64_t routing;
} microbatch;

// Fill in the first group, and zero the rest.
typedef struct tp_rank {
    const plan *plan; // of the shard
    const bool *owned;
    device *device;
    mesh mesh;
    const plan *whole; // rank 0's only

    float *rows; // a step's input, and then the rows of its outputs
    float *copy, *logits;
    step_span *spans;
    logit_candidate *candidates;
    mesh_message messages[SHARD_MAX_RANKS];

    // This thread settles a large step's microbatches. While it has none, it keeps the other
    // workers aware that this one is alive.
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

// Then makes this rank's logits of outputs [first, first + n), which are at most
// TP_RANK_LM_HEAD_ROWS.
INFER_PRIVATE bool tp_rank_run_lm_head(const tp_rank *r, const step *s, int first, int n,
                                       float *const *logits, float *const *hidden,
                                       infer_error *err);

// How many candidates stand for a rank's `n_logits`; 0 if the logits themselves travel.
INFER_INLINE int tp_rank_candidates(const step *s, int n_logits) {
    return 2 * s->n_candidates < n_logits ? s->n_candidates : 0;
}

#endif
