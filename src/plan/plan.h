// plan.h: each block's maths, written once as a few fused ops that every device runs.
// A step has a row for each of its tokens. Ops read and write slices of those rows.
#ifndef INFER_PLAN_H
#define INFER_PLAN_H

#include "model/network.h"

typedef enum buffer_id {
    BUFFER_RESIDUAL,
    BUFFER_PROJECTED, // what a block makes of its input
    BUFFER_MIXED,     // a mixer's result, or a router's scores
    N_BUFFERS,
    BUFFER_LOGITS = N_BUFFERS, // the caller's memory
} buffer_id;

// Starts at a multiple of GROUP, and owns the padding up to the next one. A width of 0 is absent.
typedef struct slice {
    buffer_id buffer;
    int first, width;
} slice;

// Ops that multiply take in[0] through the op's `norm` and `gate` first. Below, that is x.
typedef enum op_kind {
    OP_EMBED,      // out[0] = the token's row of the block's table, scaled
    OP_MATMUL,     // out[i] = matrices[i] x; a lone matrix with experts has one for each head of x
    OP_ROPE_STORE, // norms and rotates q and k, and stores k and v; in = q, k, v, and for latent
                   // attention the queries' rotated parts; out = q
    OP_ATTEND,   // out[0] = softmax(q K^T) V, causal; in = q, and the positions to see, if not all
    OP_CONVOLVE, // in place: convolves and norms q, k, v, and turns beta and alpha into rates
    OP_DELTA_RULE, // out[0] = the gated delta rule; in = q, k, v, beta, decay
    OP_FFN_UP,     // out[0] = the activation of the dense branch, then of each chosen expert;
                   // in[2] and in[3] are the router's and the dense gate's scores
    OP_FFN_DOWN, // out[0] = the weighted down projections of what OP_FFN_UP wrote, by expert number
    OP_KEEP_OUTPUTS, // drops the rows whose outputs nobody wants
    OP_HIDDEN,       // gives the caller x
    OP_NORM,         // out[0] = x, and then all of it times `factor`; in[1], if present, is the
                     // mean square to norm by
    OP_SQUARES,      // out[0] = the sum of the squares of in[0]
    OP_INDEX, // out[0] = the positions that an indexer ranks best, in order, as floats; in = q,
              // gate
} op_kind;

typedef enum op_gate { GATE_NONE, GATE_SIGMOID, GATE_SILU } op_gate;

typedef enum op_state_kind {
    OP_STATE_NONE,
    OP_STATE_FULL_KV,   // a KV cache that keeps every position
    OP_STATE_WINDOW_KV, // a sliding window's KV cache: a ring that keeps the latest positions
    OP_STATE_RECURRENT, // of a fixed size; a session also keeps a checkpoint of it
} op_state_kind;

// The state that an op keeps for each session from step to step. Devices allocate state, and copy
// it in and out, by this declaration. Each state is declared by exactly one op, although other ops
// may use it: OP_ATTEND reads the KV cache that OP_ROPE_STORE declares.
typedef struct op_state {
    op_state_kind kind;
    int slot;     // its index among a session's states, below network.n_state_slots
    size_t bytes; // in a state transfer: of one position of a KV cache, or of a recurrent state
} op_state;

enum { OP_MAX_SLICES = 6 };

typedef struct op {
    op_kind kind;
    const residual_block *block;
    slice in[OP_MAX_SLICES], out[OP_MAX_SLICES];
    const weight *norm; // an RMS norm of each run of its length
    op_gate gate;       // of in[1]
    const weight *matrices[OP_MAX_SLICES];
    int n_matrices;
    bool adds; // to out[0], rather than replacing it
    const weight *factor;
    const attention *attention;
    const feed_forward *feed_forward;
    op_state state;
    bool outputs_only; // it comes after OP_KEEP_OUTPUTS
} op;

typedef struct plan {
    const network *net;
    op *ops;
    int n_ops;
    int *first_op; // of each block, and one past the last
    int widths[N_BUFFERS];
    int carried; // of a row, from block to block: the residual, selected positions and features
    slice squares[2]; // of those, in a shard that norms all heads: of the queries and of the keys
    slice features;   // of those: what a target gives to its drafter, or what a drafter takes
} plan;

INFER_PRIVATE bool plan_build(plan *p, const network *net, arena *a, infer_error *err);

INFER_PRIVATE const char *op_name(const op *o);

INFER_INLINE bool op_holds_state(const op *o) { return o->state.kind != OP_STATE_NONE; }

INFER_INLINE bool op_holds_kv_cache(const op *o) {
    return o->state.kind == OP_STATE_FULL_KV || o->state.kind == OP_STATE_WINDOW_KV;
}

// The products of an op go through cap tanh(x / cap), unless this is 0.
INFER_INLINE float op_cap(const plan *p, const op *o) {
    return o->out[0].buffer == BUFFER_LOGITS ? p->net->logit_cap : 0;
}

// Where the slot-th chosen expert's values start in OP_FFN_UP's output. The dense branch's start at
// 0.
INFER_INLINE int plan_expert_column(const feed_forward *f, int slot) {
    int dense = f->dense.up ? round_up(f->dense.up->n_out, GROUP) : 0;
    return slot == 0 ? dense : dense + slot * round_up(f->routed.up->n_out, GROUP);
}

#endif
