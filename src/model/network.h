// network.h: a model as a list of residual blocks, with every shape checked against its tensors.
// Architectures and file layouts end here: later code sees only these blocks and their options.
#ifndef INFER_NETWORK_H
#define INFER_NETWORK_H

#include "model/gguf.h"

enum { CONV_TAPS = 4, MAX_EXPERTS_USED = 64, INDEXER_MAX_HEADS = 64, MAX_CONTEXT = 1 << 24 };

// The loader refuses a model that exceeds these, so other code can size arrays by them.
enum {
    NETWORK_MAX_LAYERS = 1024,
    NETWORK_MAX_BLOCKS = 2560, // also the most state slots
};

typedef enum weight_role {
    WEIGHT_VECTOR, // held as floats; each of its rows is one value
    WEIGHT_MATRIX, // multiplied
    WEIGHT_TABLE,  // only looked up by row
} weight_role;

// Runs of `run` rows that start `stride` apart. It cuts fused and interleaved tensors apart.
typedef struct row_view {
    int first, run, stride;
} row_view;

typedef struct cut_run {
    int first, n;
} cut_run;

// What a shard keeps of the `n_whole` rows of each expert, or of the columns. With no runs, all.
typedef struct weight_cut {
    const cut_run *runs;
    int n_runs, n_whole;
} weight_cut;

// The rest of the run in which kept item `index` lies.
INFER_INLINE cut_run cut_find(const weight_cut *x, int index) {
    if (x->n_runs == 0) return (cut_run){index, INT_MAX};
    const cut_run *run = x->runs;
    for (; index >= run->n; run++) index -= run->n;
    return (cut_run){run->first + index, run->n - index};
}

typedef struct weight {
    int id; // its index in network.weights
    weight_role role;
    const gguf_tensor *tensor;
    const format *format; // of its rows as they are read
    bool is_transposed;   // its rows are the columns of the view, read as halves
    row_view rows;
    int n_in, n_out, n_experts;     // n_experts matrices of n_out rows of n_in values
    int block;                      // the block that it was made for
    const struct weight *bias;      // of a matrix; NULL: absent, as everywhere below
    weight_cut row_cut, column_cut; // of the view; n_out and n_in count what they keep
} weight;

typedef struct rope {
    int n_pairs;
    bool adjacent; // pairs are (2i, 2i + 1), not (i, i + n_pairs)
    double magnitude;
    double score_factor; // where YaRN scales all of a score, not only its rotated part
    const double *frequencies;
} rope;

typedef struct attention {
    int n_heads, n_kv_heads, head_dim, value_head_dim;
    const weight *q, *k, *v, *gate, *out; // without v, the values start from k
    const weight *q_norm, *k_norm;
    const weight *k_norm_bias; // makes that a layer norm
    bool norms_all_heads;      // together, not each
    bool repeats_keys;         // of a shard: another has the same KV head, and counts it there
    bool norms_values;
    const rope *rope;
    float score_scale;
    int window;                              // positions that a query sees; 0: all
    const weight *sinks;                     // for each head, a score with no value
    const format *key_format, *value_format; // in the cache
    int state_slot;                          // which of a session's states is its KV cache
    bool is_ring;                            // its cache keeps little more than the window
    bool sees_span;                          // a query also sees the later rows of its span

    // Latent attention. A head's plain queries are absorbed into the space of the one key, whose
    // rotated part comes last, and its result is restored from there. Both have a matrix a head.
    const weight *q_latent, *q_rotated, *absorb, *restore;
    const weight *q_latent_norm;

    // A query may see only the positions that an indexer ranks best: this block's, or else the last
    // one before it. An indexer is attention with no values, and its gate weighs its heads' scores.
    int n_selected;
    const struct attention *indexer;
} attention;

INFER_INLINE bool attention_is_latent(const attention *a) { return a->absorb != NULL; }

// Of one position of one KV head: its key, and then its value.
INFER_INLINE size_t attention_row_bytes(const attention *a) {
    return format_bytes(a->key_format, a->head_dim) +
           (attention_is_latent(a) ? 0 : format_bytes(a->value_format, a->value_head_dim));
}

// Quantizing loses less once a Hadamard rotation has spread the outliers. This is the length of the
// runs that are rotated, or 0.
INFER_INLINE int attention_rotation(const attention *a, bool of_values) {
    int size = attention_is_latent(a) ? a->head_dim | a->value_head_dim
               : of_values            ? a->value_head_dim
                                      : a->head_dim;
    return (of_values ? a->value_format : a->key_format)->code_bits ? size & -size : 0;
}

// A windowed cache is a ring, from which a session can go back by this many positions.
INFER_INLINE int attention_window_slack(int n_batch) { return max_int(n_batch, 512); }

typedef struct delta_net {
    int n_key_heads, n_value_heads, head_size;
    bool tiled; // value head j reads key head j % n_key_heads, not j / (its group's size)
    const weight *q, *k, *v, *gate, *beta, *alpha, *out;
    const weight *taps[CONV_TAPS], *decay_rate, *alpha_bias, *out_norm;
    int state_slot; // which of a session's states is its recurrent state
} delta_net;

// Those that are convolved: the q heads, then the k heads, then the v heads.
INFER_INLINE int delta_net_heads(const delta_net *d) {
    return 2 * d->n_key_heads + d->n_value_heads;
}

INFER_INLINE size_t delta_net_matrix_floats(const delta_net *d) {
    return (size_t)d->n_value_heads * (size_t)d->head_size * (size_t)d->head_size;
}

// Of its state: the value heads' matrices, then the convolution's history of each head.
INFER_INLINE size_t delta_net_floats(const delta_net *d) {
    return delta_net_matrix_floats(d) +
           (size_t)delta_net_heads(d) * (CONV_TAPS - 1) * (size_t)d->head_size;
}

typedef struct glu {
    const weight *gate, *up, *down;
} glu;

// With g and u from the gate and up matrices.
typedef enum activation {
    ACTIVATION_SILU,    // g sigmoid(g) u
    ACTIVATION_GELU,    // g sigmoid(1.5958 (g + 0.044715 g^3)) u
    ACTIVATION_CLAMPED, // g sigmoid(1.702 g) (u + 1), with g at most 7 and u within 7
} activation;

// A shared expert is the dense branch of a block that also has routed experts.
typedef struct feed_forward {
    glu dense, routed;
    const weight *router, *dense_gate;
    int n_experts, n_used;
    activation activation;
    float score_scale, routed_scale; // of the router's scores, and of the weights
    bool has_sigmoid;                // the weights are sigmoids of the scores, not exponentials
    const weight *choice_bias;       // added to them only to choose
    const weight *expert_scales;
    const weight *router_norm, *routed_norm;        // of their inputs, in place of the block's
    const weight *dense_out_norm, *routed_out_norm; // with routed_norm, the branches run apart
} feed_forward;

typedef enum block_kind {
    BLOCK_EMBEDDING,
    BLOCK_ATTENTION,
    BLOCK_DELTA_NET,
    BLOCK_FEED_FORWARD,
    BLOCK_LM_HEAD,
    BLOCK_CONTEXT, // fills a drafter's caches from what the target made of some tokens
    BLOCK_JOIN,    // makes an MTP head's input
} block_kind;

typedef struct residual_block {
    block_kind kind;
    int layer;
    const weight *norm;                 // of its input
    const weight *out_norm, *out_scale; // of its result, and then of the whole residual
    union {
        const weight *vocabulary; // the embedding and the head, which may share a weight
        attention attention;
        delta_net delta_net;
        feed_forward feed_forward;
    };
} residual_block;

INFER_INLINE bool block_norms_all_heads(const residual_block *b) {
    return b->kind == BLOCK_ATTENTION && b->attention.norms_all_heads;
}

enum { NETWORK_MAX_TAPS = 12 };

// What speculation asks of the target. It travels to workers as it is.
typedef struct network_draft_inputs {
    uint16_t n_tentative;            // rows of a span that may be undone
    uint8_t keeps_rows;              // all rows pass the last layer, for a drafter to read
    uint8_t n_taps;                  // if there are none, it reads what that layer made
    uint16_t taps[NETWORK_MAX_TAPS]; // the layers whose inputs it reads, in rising order
} network_draft_inputs;

typedef enum draft_kind { DRAFT_NONE, DRAFT_MTP, DRAFT_MODEL, DRAFT_DFLASH } draft_kind;

// What a drafter's network has besides its layers. Its features are the target's taps.
typedef struct draft_parts {
    draft_kind kind;
    int n_features;
    const weight *projection;                // of the features, which for MTP follow the token's
    const weight *token_norm, *feature_norm; // before that for MTP, and after it for DFlash
    int first_block;                         // of a pass that drafts
    int n_most;                              // tokens that it can guess at once
    infer_token mask;
    int n_first_tokens, n_skipped; // its head has the first tokens, and then the last
} draft_parts;

typedef struct network {
    const gguf *gguf;
    int n_embd, n_vocab, n_layers, n_ctx_train;
    float norm_epsilon;
    float embedding_scale, logit_cap; // 0: no cap
    rope ropes[2];                    // the second is for windowed blocks that have their own
    const format *key_format, *value_format; // after network_set_cache
    int window, n_selected;                  // the largest that a block has
    bool shares_selections;
    residual_block *blocks;
    weight *weights;
    int n_blocks, n_weights;
    const int *layer_starts; // [n_layers + 1]; see network_layer_start
    int n_state_slots;       // KV caches and recurrent states that a session has
    bool is_recurrent, is_routed;
    bool is_shard;                     // see shard.h
    network_draft_inputs draft_inputs; // set this before building a plan
    draft_parts draft;
} network;

INFER_PRIVATE bool network_load(network *net, const gguf *g, arena *a, infer_error *err);

// The drafter that a file holds, which may be the target's own.
INFER_PRIVATE draft_kind network_find_draft(const gguf *g, const network *target,
                                            draft_kind wanted);

// Its head chooses among about `n_vocab` tokens, and may be the target's. Sets the target's
// tapping.
INFER_PRIVATE bool network_load_draft(network *net, const gguf *g, draft_kind kind, int n_vocab,
                                      network *target, arena *a, infer_error *err);

// Chooses the formats of the KV cache by name. NULL is f16, which they are to begin with.
INFER_PRIVATE bool network_set_cache(network *net, const char *key_type, const char *value_type,
                                     infer_error *err);

// Whether a session needs more than pages of its caches to go back to any position.
INFER_INLINE bool network_needs_snapshots(const network *net) {
    return net->is_recurrent || net->window > 0;
}

INFER_INLINE size_t weight_row_bytes(const weight *w) { return format_bytes(w->format, w->n_in); }

INFER_INLINE uint64_t weight_bytes(const weight *w) {
    return (uint64_t)w->n_experts * (uint64_t)w->n_out * weight_row_bytes(w);
}

// Whether each of its rows lies in the file as one piece.
INFER_INLINE bool weight_can_map(const weight *w) {
    return !w->is_transposed && w->column_cut.n_runs <= 1;
}

INFER_INLINE size_t weight_stored_row_bytes(const weight *w) {
    return format_bytes(w->format, w->column_cut.n_runs ? w->column_cut.n_whole : w->n_in);
}

// Where a row starts in the weight's file.
INFER_INLINE uint64_t weight_row_offset(const weight *w, int expert, int row) {
    uint64_t n_rows = (uint64_t)(w->row_cut.n_runs ? w->row_cut.n_whole : w->n_out);
    uint64_t index = (uint64_t)expert * n_rows + (uint64_t)cut_find(&w->row_cut, row).first;
    uint64_t run = (uint64_t)w->rows.run, stride = (uint64_t)w->rows.stride;
    uint64_t source = (uint64_t)w->rows.first + index / run * stride + index % run;
    return w->tensor->offset + source * weight_stored_row_bytes(w) +
           format_bytes(w->format, cut_find(&w->column_cut, 0).first);
}

// Puts `n` rows of one expert `stride` bytes apart. Safe from several threads.
INFER_PRIVATE bool weight_read_rows(const weight *w, int expert, int first, int n, uint8_t *to,
                                    size_t stride, infer_error *err);

// Any range of its rows as they would lie one after another. It must not be transposed.
INFER_PRIVATE bool weight_read_bytes(const weight *w, uint8_t *to, uint64_t at, size_t size,
                                     infer_error *err);

// Each expert's values start at a multiple of GROUP. `scratch` has room for the whole tensor.
INFER_PRIVATE bool weight_read_vector(const weight *w, float *values, uint8_t *scratch,
                                      infer_error *err);

INFER_PRIVATE const char *block_name(const residual_block *b);

INFER_INLINE bool block_is_routed(const residual_block *b) {
    return b->kind == BLOCK_FEED_FORWARD && b->feed_forward.n_experts > 0;
}

// The index of a layer's first block. For layer n_layers, it is the index of the LM head.
INFER_INLINE int network_layer_start(const network *net, int layer) {
    INFER_ASSERT(layer >= 0 && layer <= net->n_layers);
    return net->layer_starts[layer];
}

// Whether one of the blocks flagged in `blocks` uses the weight.
INFER_INLINE bool network_uses(const network *net, const bool *blocks, const weight *w) {
    int head = net->n_blocks - 1;
    return blocks[w->block] || (blocks[head] && w == net->blocks[head].vocabulary);
}

#endif
