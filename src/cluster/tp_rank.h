// tp_rank.h: one rank of a tensor split at work. Its device runs a block of the shard, all ranks
// swap what they added to the residual, and each adds all of it up in rank order. So all go on from
// the same bits, whatever the device, and a device needs to know nothing of the others.
#ifndef INFER_TP_RANK_H
#define INFER_TP_RANK_H

#include "cluster/mesh.h"
#include "cluster/all_reduce.h"

#include <stdatomic.h>

enum { RUNNER_HEAD_ROWS = 32 }; // that go through the head at once

// A large step is cut in two, so that one lane's sums travel while the other is computed.
typedef struct runner_lane {
    step step;       // its residual is the device's copy of `rows`
    float *rows;     // the true residual
    float *features; // or NULL; its rows as the whole plan lays them out, for a drafter
    int block;       // that it ran last
    uint64_t routing;
} runner_lane;

// Fill in the first group, and zero the rest.
typedef struct runner {
    const plan *plan; // of the shard
    const bool *owned;
    device *device;
    mesh mesh;
    const plan *whole; // rank 0's only

    float *rows; // a step's input, and then the rows of its outputs
    float *copy, *logits;
    step_span *spans;
    sum_candidate *candidates;
    mesh_message messages[SHARD_MAX_RANKS];

    // This thread settles a large step's lanes. While it has none, it keeps the other workers aware
    // that this one is alive.
    pthread_t courier;
    bell has_job, has_finished;
    bool is_running, is_busy;
    atomic_bool is_stopping;
    runner_lane *_Atomic job;
    infer_error fault; // of its job
} runner;

INFER_PRIVATE uint64_t runner_bytes(const plan *shard_plan, int n_batch);

// The memory is the arena's. Call runner_stop after a failure too.
INFER_PRIVATE bool runner_start(runner *r, int n_batch, arena *a, infer_error *err);
INFER_PRIVATE void runner_stop(runner *r);

// Takes `rows` through the layers, together with the other ranks. If rank 0 keeps rows for a
// drafter, they go to the step's residual.
INFER_PRIVATE bool runner_run_layers(runner *r, const step *s, infer_error *err);

// Then makes this rank's logits of outputs [first, first + n), which are at most RUNNER_HEAD_ROWS.
INFER_PRIVATE bool runner_run_head(const runner *r, const step *s, int first, int n,
                                   float *const *logits, float *const *hidden, infer_error *err);

// How many candidates stand for a rank's `n_logits`; 0 if the logits themselves travel.
INFER_INLINE int runner_candidates(const step *s, int n_logits) {
    return 2 * s->n_candidates < n_logits ? s->n_candidates : 0;
}

#endif
