// pipeline.h: moves steps through the devices, several at a time, so that the coordinator starts on
// one while workers finish those before it. Every hop passes through the coordinator.
#ifndef INFER_PIPELINE_H
#define INFER_PIPELINE_H

#include "decode/decode.h"

// A step passes through the stages in order.
typedef struct pipeline_stage {
    device *device;
    block_range blocks;
} pipeline_stage;

// A step on its way, with arrays for n_batch rows; or else a state transfer.
typedef struct pending_step {
    step step;
    step_span *spans;
    draft_session **drafts; // of each span's session
    infer_token *tokens;
    step_context *contexts;
    float **logits, **hidden;

    state_transfer transfer;
    uint8_t *transfer_bytes; // NULL: it is a step
    int stage;
} pending_step;

typedef struct pipeline {
    const plan *plan;
    const draft_network *drafter; // is given the rows of each step, if the plan keeps them
    int n_batch;
    double lag; // as in a placement

    pipeline_stage stages[MAX_NODES + 1];
    device *devices[MAX_NODES + 1]; // that hold sessions: each node's, and the drafter's
    int n_stages, n_devices;

    pending_step pending[DEVICE_MAX_STEPS]; // a ring
    int n_slots, oldest, n_pending;
} pipeline;

// The devices of a pipeline. Under tensor parallelism, all nodes are the first.
typedef struct pipeline_layout {
    const plan *plan;
    bool splits_tensors;
    int n_nodes;
    device *devices[MAX_NODES]; // NULL: the node has no layers
    const node_assignment *nodes;
    const draft_network *drafter; // or NULL
    int n_batch;
    double lag;
} pipeline_layout;

INFER_PRIVATE memory_overhead pipeline_overhead(const plan *p, int n_workers);
INFER_PRIVATE bool pipeline_build(pipeline *p, const pipeline_layout *layout, arena *a,
                                  infer_error *err);

// Readies the devices. Returns how often they have started in all, or 0 on failure.
INFER_PRIVATE unsigned pipeline_revive(pipeline *p, const monitor *m, infer_error *err);

// Whether a device failed without a wait, so that there is time to try again.
INFER_PRIVATE bool pipeline_has_hung_up(const pipeline *p);

// The size of the next batch, in a run of `n_rows` of which `n_done` have been launched.
INFER_PRIVATE int pipeline_batch_rows(const pipeline *p, double n_rows, double n_done);

// Waits for a free slot, and returns it for the caller to fill and launch. NULL on failure.
INFER_PRIVATE pending_step *pipeline_reserve(pipeline *p, infer_error *err);
INFER_PRIVATE bool pipeline_launch(pipeline *p, infer_error *err);

// Waits until nothing is on its way. After a failure of any of these three, nothing is either.
INFER_PRIVATE bool pipeline_drain(pipeline *p, infer_error *err);

#endif
