// plan.h: a model's forward pass, as a list of ops.
//
// plan_build turns each block of a network into a few coarse, fused ops, once, at load. So a
// block's maths is written in one place, and a device only implements the op kinds below. A
// step has one row for each of its tokens, in each of a few buffers of floats, and an op reads and
// writes slices: ranges of columns of those rows. An op that keeps a KV cache or a recurrent state
// declares it. device.h is the interface of whatever runs ops, and cost.c says what each op costs.
#ifndef INFER_PLAN_H
#define INFER_PLAN_H

#include "model/network.h"

// A GPU may round BUFFER_PROJECTED and BUFFER_MIXED to 16 bits, but not the others.
typedef enum buffer_id {
    BUFFER_RESIDUAL,  // the residual stream, and whatever else passes from block to block
    BUFFER_PROJECTED, // projections of a block's input: q, k, v, or the feed-forward's activations
    BUFFER_MIXED,     // the result of attention or of the delta rule
    BUFFER_PRECISE,   // a router's scores, selected positions, or a block's result before its norm
    N_BUFFERS,
    BUFFER_LOGITS = N_BUFFERS, // the caller's memory
} buffer_id;

// Some columns of a buffer. A slice starts at a multiple of GROUP, and owns the padding up to the
// next multiple. A width of 0 means that the slice is absent.
typedef struct slice {
    buffer_id buffer;
    int first, width;
} slice;

// Below, x is in[0] after the op's `norm` and `gate`, if it has them.
typedef enum op_kind {
    // out[0] = the token's row of the embedding table, times embedding_scale; out[1] = the token.
    // An encoder adds the rows of the token's type and position.
    OP_EMBED,
    // out[i] = matrices[i] x. In MLA, one weight holds a matrix for each attention head of x.
    OP_MATMUL,
    // Applies the QK norms and RoPE, scales q, and stores k and v in the KV cache.
    // in = q, k, v and, in MLA, the part of the queries that RoPE rotates; out[0] = q. A cache of
    // pooled keys takes k from the rows that end a run. A block that shares a cache has only q.
    OP_ROPE_STORE,
    // out[0] = softmax(q K^T) V, causal. in = q, and any selection, sinks and relative bias.
    OP_ATTEND,
    // In place: convolves q, k and v, normalises q and k, and turns beta and alpha into the delta
    // rule's beta and decay. in = out = q, k, v, beta, alpha.
    OP_CONVOLVE,
    // out[0] = the gated delta rule. in = q, k, v, beta, decay.
    OP_DELTA_RULE,
    // out[0] = activation(gate x, up x) of the dense branch, and then of each chosen expert.
    // In MoE, in[2] has the router's scores and in[3] the score of the shared expert's gate.
    // In hash routing, in[4] has the token. These three are in one buffer.
    OP_FFN_UP,
    // out[0] = the weighted sum of the down projections of OP_FFN_UP's output, in order of expert.
    OP_FFN_DOWN,
    // Moves the rows whose outputs are wanted to the front. Later ops run on those rows only.
    OP_KEEP_OUTPUTS,
    // Copies x to the caller's step.hidden.
    OP_HIDDEN,
    // out[0] = x, or out[0] += x; then out[0] *= factor, if there is one. If in[1] is present, it
    // holds the mean square that the RMSNorm uses.
    OP_NORM,
    // out[0] = the sum of the squares of in[0].
    OP_SQUARES,
    // out[0] = the keys that an indexer scores best, ascending, as floats. in = q and any gate.
    OP_INDEX,
    // out[0] = the token's rows of the table of n-grams. It comes after the embedding, and again
    // just before they are used. Only the CPU that ran the embedding runs it, at the later place if
    // it runs that too.
    OP_NGRAMS,

    // The next three are an encoder's, in which each span is one whole text.

    // out[0] = softmax(score_scale q k^T) v, over all the rows of the span. in = q, k, v.
    OP_ATTEND_TEXT,
    // In place: the LayerNorm of in[0], whose scales and biases are in `vectors`.
    OP_LAYER_NORM,
    // In place: pools the rows of each span into its last, as network.pooling says.
    OP_POOL_TEXT,

    // The rest work on each row alone, though the first two also read its history. `vectors` has
    // their weights, and the functions that add them have their equations.

    // out[0] = the convolution of in[0], or out[0] += that. in[1] has any dynamic taps.
    OP_SHORT_CONV,
    // out[0] = the pooled key of a row that ends a run, or zeros. in[0] has the keys and any gates.
    OP_POOL,
    // Adds the rows of in[0] to its history.
    OP_REMEMBER,
    // out[0] = each head's bias of the last positions, ascending. in[0] has the queries.
    OP_RELATIVE_BIAS,
    // Adds any result, in[0], to the streams, out[0], by the coefficients in[1]. Without those,
    // every stream becomes the result. out[1] may take the normed streams.
    OP_UPDATE_STREAMS,
    // in = the normed streams, their gates and any injection; out = the input and the coefficients.
    OP_GATE_STREAMS,
    // in = the streams and any mixer's product; out = the input and any coefficients.
    OP_WEIGH_STREAMS,
    // in = the n-grams' keys and value; out = the streams, and the input of their convolution.
    OP_GATE_NGRAMS,
    // out[0] = attention over the streams in in[0]. out[1] may take that with an RMSNorm.
    OP_DEPTH_MIX,
    // out[0] = (1 - tanh(forget)) x + tanh(gain) message. in = x, message, forget, gain.
    OP_GATE_MESSAGE,
    // out[0] = x. in[1] has a gate for each value, or a sigmoid's for each head, and is not kept.
    OP_GATE,
} op_kind;

// A product's input can have a sigmoid or SiLU, and OP_GATE any but SiLU.
typedef enum op_gate { GATE_NONE, GATE_SIGMOID, GATE_SILU, GATE_GELU, GATE_IDENTITY } op_gate;

// A function of each product of an OP_MATMUL. Only an encoder has one.
typedef enum op_function { FUNCTION_NONE, FUNCTION_GELU, FUNCTION_TANH } op_function;

typedef enum op_state_kind {
    OP_STATE_NONE,
    OP_STATE_FULL_KV,   // a KV cache that keeps every position
    OP_STATE_WINDOW_KV, // a sliding window's KV cache: a ring that keeps the latest positions
    OP_STATE_RECURRENT, // of a fixed size; a session also keeps a checkpoint of it
    OP_STATE_HISTORY,   // the last few rows of a slice, with a checkpoint too
} op_state_kind;

// The state that an op keeps for each session from step to step. Devices allocate state, and copy
// it in and out, by this declaration. Each state is declared by exactly one op, although other ops
// may use it: OP_ATTEND reads the KV cache that OP_ROPE_STORE declares.
typedef struct op_state {
    op_state_kind kind;
    int slot;     // its index among a session's states, below network.n_state_slots
    size_t bytes; // in a state transfer: of one position of a KV cache, or of a recurrent state
} op_state;

// The rows of an op's in[0] that came before the step: `depth` of them, in a state slot.
typedef struct op_history {
    int slot, depth;
} op_history;

enum { OP_MAX_SLICES = 6, OP_MAX_VECTORS = 4 };

// The epsilon of the norms that no key sets.
#define OP_EPSILON 1e-6F

typedef struct op {
    op_kind kind;
    const residual_block *block;
    slice in[OP_MAX_SLICES], out[OP_MAX_SLICES];
    const weight
        *norm;    // an RMSNorm of in[0]; a shorter weight norms each attention head separately
    op_gate gate; // multiplies in[0] by this function of in[1]
    const weight *matrices[OP_MAX_SLICES];
    int n_matrices;
    op_function function;
    bool adds;          // the result is added to out[0] instead of replacing it
    bool outputs_only;  // the op comes after OP_KEEP_OUTPUTS
    bool is_past_state; // it is in or after the layers that share KV caches
    const weight *factor;
    const attention *attention;
    const feed_forward *feed_forward;
    const short_conv *conv;
    const weight *vectors[OP_MAX_VECTORS];
    op_history history;
    op_state state;
} op;

typedef struct plan {
    const network *net;
    op *ops;
    int n_ops;
    int *first_op;             // [n_blocks + 1]: the first op of each block, and then n_ops
    int widths[N_BUFFERS];     // the columns that each buffer needs
    bool has_stateless_layers; // the last layers share earlier KV caches

    // The floats of a row that pass from block to block, and so between devices: the residual, with
    // any streams, and the slices below.
    int carried;
    slice token, selection; // for hash routing; an indexer's choice, if later blocks reuse it
    slice features; // the hidden states that a target gives to its drafter, or that a drafter takes
    slice squares[2]; // the sums of squares of q and of k, in a shard with a QK norm over all heads
} plan;

// The network's KV cache formats and draft_inputs must be set first. The plan lives in the arena.
INFER_PRIVATE bool plan_build(plan *p, const network *net, arena *a, infer_error *err);

// The name that a profile shows.
INFER_PRIVATE const char *op_name(const op *o);

INFER_INLINE bool op_holds_state(const op *o) { return o->state.kind != OP_STATE_NONE; }

INFER_INLINE bool op_holds_kv_cache(const op *o) {
    return o->state.kind == OP_STATE_FULL_KV || o->state.kind == OP_STATE_WINDOW_KV;
}

// How many of a step's rows the op runs on. A step with no outputs only has to update the state.
INFER_INLINE int op_rows(const op *o, int n_rows, int n_outputs) {
    return o->outputs_only || (o->is_past_state && n_outputs == 0) ? n_outputs : n_rows;
}

// A history is a ring in which position p has row p % length. It has room for a draft, so a draft
// that is rejected has overwritten nothing.
INFER_INLINE int op_history_length(const plan *p, const op *o) {
    return o->history.depth + p->net->draft_inputs.n_tentative;
}

// The floats of that ring. The checkpoint is a second one.
INFER_INLINE size_t op_history_floats(const plan *p, const op *o) {
    return (size_t)op_history_length(p, o) * (size_t)o->in[0].width;
}

// The floats that a step gives for each row of step.hidden.
INFER_INLINE int plan_hidden_width(const plan *p) { return p->ops[p->n_ops - 2].in[0].width; }

// The softcap of an op's products: each becomes cap * tanh(x / cap). 0 means none.
INFER_INLINE float op_cap(const plan *p, const op *o) {
    if (o->function == FUNCTION_TANH) return 1;
    return o->out[0].buffer == BUFFER_LOGITS ? p->net->logit_cap : 0;
}

// The column of OP_FFN_UP's output at which the slot-th chosen expert's activations start. The
// dense branch comes first, and slot n_used gives the total width.
INFER_INLINE int plan_expert_column(const feed_forward *f, int slot) {
    int dense = f->dense.up ? round_up(f->dense.up->n_out, GROUP) : 0;
    return slot == 0 ? dense : dense + slot * round_up(f->routed.up->n_out, GROUP);
}

#endif
