// device.h: a device owns the weights and the state of some blocks, and runs them on a step.
#ifndef INFER_DEVICE_H
#define INFER_DEVICE_H

#include "base/hash.h"
#include "plan/plan.h"

// Consecutive tokens of one session. Positions from `position` on are overwritten. Recurrent state
// starts from nothing at position 0, from the checkpoint if `restore` is set, or else goes on.
typedef struct step_span {
    int session;
    int position, n_rows;
    int n_outputs;  // its last rows go on to the head
    int checkpoint; // the recurrent state before this row becomes the checkpoint; -1: none
    int restore;

    // Recurrent state only takes note of a span's last, tentative rows. The next span says how many
    // of them proved right, and the state catches up with those first.
    int n_tentative, n_replayed;
} step_span;

// Of a shard's block that norms all heads: its ops up to the last OP_SQUARES, and then the others.
typedef enum step_part { STEP_WHOLE, STEP_TO_SQUARES, STEP_FROM_MEANS } step_part;

// The rows of all its spans, in order.
typedef struct step {
    const step_span *spans;
    int n_spans, n_rows, n_outputs;
    const infer_token *tokens;
    float *const *logits, *const *hidden; // where each output row's go; NULL: nowhere
    float *residual;                      // carries the rows between ranges of blocks

    // The rest is for a tensor split.
    int n_candidates; // of each rank's best logits that will do, with -INFINITY for others; 0: all
    step_part part;
    uint64_t *routing; // or NULL; a last block with experts adds step_route of each choice to it
} step;

INFER_INLINE uint64_t step_route(int row, int expert) {
    return hash_checksum((uint64_t)row, &expert, sizeof expert);
}

typedef struct block_range {
    int first, end;
} block_range;

typedef struct op_range {
    int first, end;
} op_range;

INFER_PRIVATE op_range step_ops(const step *s, const plan *p, block_range blocks);

typedef enum transfer_kind {
    TRANSFER_PAGE,       // of the caches that keep every position
    TRANSFER_LIVE,       // of the rings, with the recurrent state
    TRANSFER_CHECKPOINT, // of the rings, with the checkpoint
    N_TRANSFER_KINDS
} transfer_kind;

// Some of a session's state, on its way out of a device or into one: positions [first, end). Its
// bytes go op by op, and are the same for every device; docs/formats.md lays them out.
typedef struct state_transfer {
    int session, kind;
    int first, end;
    int is_inward;
} state_transfer;

INFER_PRIVATE size_t transfer_op_bytes(const state_transfer *x, const op *o);
INFER_PRIVATE size_t transfer_bytes(const state_transfer *x, const plan *p, block_range blocks);

// The hooks of a load or of a session.
typedef struct monitor {
    void *user;
    infer_progress_hook *progress;
    infer_cancel_hook *cancel;
} monitor;

typedef enum arrival { ARRIVAL_FAILED = -1, ARRIVAL_PENDING, ARRIVAL_HERE } arrival;

enum { DEVICE_MAX_BATCH = 8192 };
enum { DEVICE_MAX_STEPS = 2 * INFER_MAX_WORKERS + 1 }; // submitted and not yet collected

typedef struct device device;

struct device {
    bool (*open_session)(device *d, int session, int n_ctx, infer_error *err);
    void (*close_session)(device *d, int session);

    // Steps run in the order of their submission. Each must stay in place until it is collected.
    bool (*submit)(device *d, const step *s, block_range blocks, infer_error *err);

    // Moves a state transfer of these blocks. It takes its turn, and is collected, like a step.
    bool (*transfer_state)(device *d, const state_transfer *x, uint8_t *bytes, block_range blocks,
                           infer_error *err);

    // NULL for a device that finishes a step within submit.
    arrival (*collect)(device *d, bool wait, infer_error *err); // the oldest step

    // Makes it ready for steps: waits out those that were given up, or starts it afresh, unless
    // the monitor cancels that. NULL for a device that is never lost.
    bool (*revive)(device *d, const monitor *m, infer_error *err);
    unsigned n_starts;        // each loses all sessions
    _Atomic bool has_hung_up; // its last failure came with no wait, so there is time to try again

    // Runs one op, after those before it in its block, and copies out the rows of the buffer that
    // it wrote, plan.widths apart. Only the CPU and the GPU have it.
    bool (*trace)(device *d, const step *s, int index, float *rows, infer_error *err);

    // Gives up what is not collected. State transfers' bytes are not touched once it returns. May
    // be NULL.
    void (*abandon)(device *d);

    void (*free)(device *d);
};

// The start of what a device keeps for a session, which lives in its own arena.
typedef struct session_link {
    struct session_link *next;
    int id;
    arena arena;
} session_link;

// `size` is that of the whole, which starts zeroed.
INFER_PRIVATE void *session_link_add(session_link **list, int id, size_t size, allocator host,
                                     infer_error *err);
INFER_PRIVATE void *session_link_find(session_link *list, int id, infer_error *err);

// Unlinks it, for the caller to free. NULL if it is not there.
INFER_PRIVATE void *session_link_take(session_link **list, int id);

// What an op reads and multiplies in one step.
typedef struct op_cost {
    double bytes, multiply_adds;
    bool is_float; // it multiplies floats, which is several times slower than int8
} op_cost;

INFER_PRIVATE op_cost cost_of_op(const op *o, const step *s);

typedef struct profiler {
    void *user;
    infer_profile_hook *hook; // or NULL
} profiler;

INFER_PRIVATE void profiler_report(const profiler *p, const char *device_name, const op *o,
                                   const step *s, double seconds);

// What a device would take.
typedef struct footprint {
    uint64_t weights, buffers;
    uint64_t session; // the state of each
} footprint;

INFER_INLINE footprint footprint_add(footprint a, footprint b) {
    return (footprint){a.weights + b.weights, a.buffers + b.buffers, a.session + b.session};
}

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

INFER_INLINE size_t step_residual_bytes(const step *s, const plan *p, int index) {
    return (size_t)step_rows_at(s, p, index) * (size_t)p->carried * sizeof(float);
}

#endif
