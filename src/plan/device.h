// device.h: the interface to whatever runs ops: a CPU, a GPU or another machine.
//
// A device owns some of a plan's blocks: their weights, and their state in each open session. The
// caller submits a step (a batch of token rows, from one or more sessions) with a range of blocks,
// and the device runs those blocks' ops. Between ranges the rows travel in step.residual, so a
// model can be spread over any mix of devices. transfer_state copies a session's state in or out,
// in one layout for all devices. A device trusts its caller to keep within its context and batch
// sizes.
#ifndef INFER_DEVICE_H
#define INFER_DEVICE_H

#include "base/hash.h"
#include "plan/plan.h"

// Consecutive tokens of one session. The KV cache is overwritten from `position` on. Recurrent
// state starts from zero at position 0, from the checkpoint if `restore` is set, and otherwise
// continues.
typedef struct step_span {
    int session;
    int position, n_rows;
    int n_outputs;  // this many of the last rows go through the LM head
    int checkpoint; // the recurrent state before this row becomes the checkpoint; -1: none
    int restore;

    // Speculative decoding. Recurrent state cannot be rewound, so the last n_tentative rows (the
    // draft) go to a replay log and leave the state unchanged. The next span gives the number that
    // were accepted as n_replayed, and those are applied to the state first.
    int n_tentative, n_replayed;

    // State stored in version 1 is checked by computing it again, with the arithmetic that made it:
    // float attention over F16, unrounded inputs of BF16 matrices, and sums that are not in parts.
    // Such a span is alone in its step, and its session's state is of no other use.
    int is_version_1;
} step_span;

// The whole of a span's history, which may go on past the span. Only the device that has the
// embedding reads it, and only within `submit`.
typedef struct step_context {
    const infer_token *tokens;
    int n_tokens;
} step_context;

// Under tensor parallelism, a QK norm over all heads (MiniMax) needs an all-reduce in the middle of
// the block. The block then runs in two parts: up to the sums of squares, and from their means on.
typedef enum step_part { STEP_WHOLE, STEP_TO_SQUARES, STEP_FROM_MEANS } step_part;

// One forward pass over a batch: the rows of all of its spans, in order.
typedef struct step {
    const step_span *spans;
    int n_spans, n_rows, n_outputs;
    const infer_token *tokens;
    float *const *logits, *const *hidden; // a destination for each output row; NULL: not wanted
    float *residual;              // [n_rows][plan.carried]: the rows between ranges of blocks
    const uint8_t *token_types;   // of each row, for an encoder
    const step_context *contexts; // of each span; NULL: n-grams are not looked up

    // The rest is for tensor parallelism.
    int n_candidates; // each rank may send only this many best logits; others are -INFINITY. 0: all
    step_part part;
    uint64_t *routing; // or NULL; a range that ends in MoE adds step_route of each chosen expert
} step;

INFER_INLINE int step_op_rows(const step *s, const op *o) {
    return op_rows(o, s->n_rows, s->n_outputs);
}

// A hash of one router choice. Ranks compare the sums to check that they chose the same experts.
INFER_INLINE uint64_t step_route(int row, int expert) {
    return hash_checksum((uint64_t)row, &expert, sizeof expert);
}

// Ranges are half-open: [first, end).
typedef struct block_range {
    int first, end;
} block_range;

typedef struct op_range {
    int first, end;
} op_range;

// The ops that a step runs in these blocks, given its `part`.
INFER_PRIVATE op_range step_ops(const step *s, const plan *p, block_range blocks);

typedef enum transfer_kind {
    TRANSFER_PAGE,       // the full KV caches
    TRANSFER_LIVE,       // the sliding-window KV caches, and the recurrent state
    TRANSFER_CHECKPOINT, // the sliding-window KV caches, and the recurrent state's checkpoint
    N_TRANSFER_KINDS
} transfer_kind;

// A copy of some of a session's state, for positions [first, end), out of a device or into one. The
// bytes are in order of op, and are the same for every device; docs/formats.md gives the layout.
typedef struct state_transfer {
    int session, kind;
    int first, end;
    int is_inward;    // into the device
    int is_version_1; // as in step_span
} state_transfer;

// The keys of a KV cache that a transfer holds: those whose runs lie within its positions.
typedef struct key_range {
    int first, end;
} key_range;

INFER_INLINE key_range transfer_keys(const state_transfer *x, const attention *a) {
    const int first = divide_up(x->first, attention_ratio(a));
    return (key_range){first, max_int(x->end / attention_ratio(a), first)};
}

// The size of a transfer: for one op (0 if it has no such state), and for a range of blocks.
INFER_PRIVATE size_t transfer_op_bytes(const state_transfer *x, const op *o);
INFER_PRIVATE size_t transfer_bytes(const state_transfer *x, const plan *p, block_range blocks);

// The host's progress and cancel hooks, for a load or for a session.
typedef struct monitor {
    void *user;
    infer_progress_hook *progress;
    infer_cancel_hook *cancel;
} monitor;

// Whether a submitted step has finished.
typedef enum arrival { ARRIVAL_FAILED = -1, ARRIVAL_PENDING, ARRIVAL_HERE } arrival;

enum { DEVICE_MAX_BATCH = 8192 };
enum { DEVICE_MAX_STEPS = 2 * INFER_MAX_WORKERS + 1 }; // submitted and not yet collected

typedef struct device device;

struct device {
    bool (*open_session)(device *d, int session, int n_ctx, infer_error *err);
    void (*close_session)(device *d, int session);

    // Steps run in the order of their submission. Each must stay in place until it is collected.
    bool (*submit)(device *d, const step *s, block_range blocks, infer_error *err);

    // Copies the state of these blocks. A transfer is queued and collected like a step.
    bool (*transfer_state)(device *d, const state_transfer *x, uint8_t *bytes, block_range blocks,
                           infer_error *err);

    // Finishes the oldest step. NULL for a device that finishes each step within submit.
    arrival (*collect)(device *d, bool wait, infer_error *err);

    // Makes the device ready again after a failure: it waits for abandoned steps or restarts,
    // unless the monitor cancels. NULL for a device that cannot be lost.
    bool (*revive)(device *d, const monitor *m, infer_error *err);
    unsigned n_starts;        // rises with each restart, which loses all sessions
    _Atomic bool has_hung_up; // the last failure was immediate, not a timeout, so a retry is cheap

    // For comparing devices: runs op `index` alone, after the earlier ops of its block. It copies
    // out the rows of the buffer that the op wrote, plan.widths apart. CPU and GPU only.
    bool (*trace)(device *d, const step *s, int index, float *rows, infer_error *err);

    // Gives up on all steps and transfers that have not been collected. Once it returns, the device
    // no longer touches the bytes of those transfers. May be NULL.
    void (*abandon)(device *d);

    void (*free)(device *d);
};

// The first field of a device's record of a session. The record lives in the link's own arena.
typedef struct session_link {
    struct session_link *next;
    int id;
    arena arena;
} session_link;

// Adds a zeroed record of `size` bytes, which include the link.
INFER_PRIVATE void *session_link_add(session_link **list, int id, size_t size, allocator host,
                                     infer_error *err);
INFER_PRIVATE void *session_link_find(session_link *list, int id, infer_error *err);

// Unlinks a session, whose arena the caller then frees. Returns NULL if it is not in the list.
INFER_PRIVATE void *session_link_take(session_link **list, int id);

// What an op reads and multiplies in one step.
typedef struct op_cost {
    double bytes, multiply_adds;
    bool is_float; // the op multiplies floats, which is several times slower than int8
} op_cost;

INFER_PRIVATE op_cost cost_of_op(const op *o, const step *s);

typedef struct profiler {
    void *user;
    infer_profile_hook *hook; // or NULL
} profiler;

INFER_PRIVATE void profiler_report(const profiler *p, const char *device_name, const op *o,
                                   const step *s, double seconds);

// The memory that a device needs, in bytes.
typedef struct footprint {
    uint64_t weights, buffers;
    uint64_t session; // the state of one session
} footprint;

INFER_INLINE footprint footprint_add(footprint a, footprint b) {
    return (footprint){a.weights + b.weights, a.buffers + b.buffers, a.session + b.session};
}

// Reports progress, and fails if the host cancels before the work is done.
INFER_INLINE bool monitor_report(const monitor *m, uint64_t done, uint64_t total,
                                 infer_error *err) {
    if (m->progress) m->progress(m->user, done, total);
    if (done != total && m->cancel && m->cancel(m->user))
        return FAIL(err, INFER_ERROR_CANCELLED, "cancelled");
    return true;
}

// How many rows the residual has where block `index` begins.
INFER_INLINE int step_rows_at(const step *s, const plan *p, int index) {
    return step_op_rows(s, &p->ops[p->first_op[index]]);
}

INFER_INLINE size_t step_residual_bytes(const step *s, const plan *p, int index) {
    return (size_t)step_rows_at(s, p, index) * (size_t)p->carried * sizeof(float);
}

#endif
