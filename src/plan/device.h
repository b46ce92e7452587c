// device.h: a device owns the weights and the state of some blocks, and runs them on a step.
#ifndef INFER_DEVICE_H
#define INFER_DEVICE_H

#include "plan/plan.h"

// Consecutive tokens of one session. Positions from `position` on are overwritten. Recurrent state
// starts from nothing at position 0, from the checkpoint if `restore` is set, or else goes on.
typedef struct step_span {
    int session;
    int position, n_rows;
    int n_outputs;  // its last rows go on to the head
    int checkpoint; // the recurrent state before this row becomes the checkpoint; -1: none
    bool restore;
} step_span;

// The rows of all its spans, in order.
typedef struct step {
    const step_span *spans;
    int n_spans, n_rows, n_outputs;
    const infer_token *tokens;
    float *const *logits, *const *hidden; // where each output row's go; NULL: nowhere
    float *residual;                      // carries the rows between ranges of blocks
} step;

typedef struct block_range {
    int first, end;
} block_range;

typedef struct device device;

struct device {
    bool (*open_session)(device *d, int session, int n_ctx, infer_error *err);
    void (*close_session)(device *d, int session);
    bool (*run)(device *d, const step *s, block_range blocks, infer_error *err);
    void (*free)(device *d);
};

// What a device would take.
typedef struct footprint {
    uint64_t weights, buffers;
    uint64_t session; // the state of each
} footprint;

// The hooks of a load or of a session.
typedef struct monitor {
    void *user;
    infer_progress_hook *progress;
    infer_cancel_hook *cancel;
} monitor;

// Fails if the host wants to stop before the work is done.
INFER_INLINE bool monitor_report(const monitor *m, uint64_t done, uint64_t total,
                                 infer_error *err) {
    if (m->progress) m->progress(m->user, done, total);
    return done == total || !m->cancel || !m->cancel(m->user) ||
           FAIL(err, INFER_ERROR_CANCELLED, "cancelled");
}

// How many rows the residual has where block `index` begins.
INFER_INLINE int step_rows_at(const step *s, const plan *p, int index) {
    return p->ops[p->first_op[index]].outputs_only ? s->n_outputs : s->n_rows;
}

#endif
