// network.h: a model as a list of residual blocks.
//
// How this folder works: gguf.h parses a file into tables of keys and tensors, and format.h defines
// the weight formats. network_load looks up the file's architecture, a row of flags in
// architecture.c. The bind_*.c files then describe each block, and check every shape against its
// tensor. The result is the embedding, the blocks of each layer, and the LM head. Architectures and
// file layouts end here: later code sees only blocks and weights. A weight is a view of a tensor,
// which a device reads later. shard.h cuts a network for tensor parallelism, draft.c builds
// drafters, and manifest.h and digest.h identify a model.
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
    WEIGHT_VECTOR, // a norm, a bias or the like, held as floats; n_in is 1 and n_out is its length
    WEIGHT_MATRIX, // multiplied, and also looked up by row if it is a tied embedding
    WEIGHT_TABLE,  // an embedding table that is only looked up by row
} weight_role;

// Some rows of a tensor: runs of `run` rows that start `stride` apart, from row `first`. Views take
// fused and interleaved tensors apart.
typedef struct row_view {
    int first, run, stride;
} row_view;

// Consecutive rows or columns.
typedef struct cut_run {
    int first, n;
} cut_run;

// The rows of each expert, or the columns, that a shard keeps out of `n_whole`. No runs means all.
typedef struct weight_cut {
    const cut_run *runs;
    int n_runs, n_whole;
} weight_cut;

// Finds the index-th kept row or column. Returns where it is, and how much of its run remains.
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
    const format *format; // of the rows that weight_read_rows gives
    bool is_transposed;   // the rows are the columns of the view, converted to F16
    row_view rows;
    int n_in, n_out, n_experts;     // n_experts matrices of n_out rows of n_in values
    int block;                      // the index of the block that it belongs to
    const struct weight *bias;      // of a matrix; here and below, a NULL weight is absent
    const float *scales;            // NULL, or each expert's factor: y = scale * W x + bias
    weight_cut row_cut, column_cut; // applied after the view; n_out and n_in count what is kept
} weight;

// Rotary position embedding (RoPE): at position p, pair i of a head turns by p * frequencies[i].
// A block without RoPE points to a rope whose n_pairs is 0, which need not be in network.ropes.
typedef struct rope {
    int n_pairs;
    bool adjacent;       // pairs are (2i, 2i + 1), not NeoX's (i, i + n_pairs)
    double magnitude;    // multiplies the rotated values
    double score_factor; // YaRN's factor, where it scales the whole score instead
    const double *frequencies;
} rope;

// GQA or MLA. plan.c has the equations.
typedef struct attention {
    int n_heads, n_kv_heads, head_dim, value_head_dim;
    const weight *q, *k, *v, *gate, *out; // without v, the k projection also gives the values
    const weight *q_norm, *k_norm;
    const weight *k_norm_bias; // if present, k_norm is a LayerNorm and not an RMSNorm
    bool norms_all_heads;      // the QK norms are over all heads together, not over each head
    bool repeats_keys;         // in a shard: another rank has this KV head too, and counts it
    bool norms_values;         // each value head has an RMSNorm with no weight
    const rope *rope;
    float score_scale;
    int window;                              // the sliding window, in positions; 0: none
    const weight *sinks;                     // for each head, an extra score that has no value
    const format *key_format, *value_format; // in the KV cache
    bool is_int16;                           // the CPU holds that F16 cache as scaled integers
    int state_slot;                          // which of a session's states is its KV cache
    bool is_ring;                            // the KV cache keeps little more than the window
    bool sees_span;                          // not causal within a span, as in DFlash

    // MLA. It is run as GQA with one KV head, whose key is the latent and then the rotated part,
    // and whose value is the latent. `absorb` takes each head's unrotated query into the latent
    // space, and `restore` takes its result out. Both hold one matrix for each head.
    const weight *q_latent, *q_rotated, *absorb, *restore;
    const weight *q_latent_norm;

    // Sparse attention (DSA): a query attends to only the n_selected positions that an indexer
    // scores best. A block without an indexer reuses the choice of the last block that had one. An
    // indexer is described as attention with no values, whose gate weighs its heads' scores.
    int n_selected;
    const struct attention *indexer;
} attention;

INFER_INLINE bool attention_is_latent(const attention *a) { return a->absorb != NULL; }

// The most positions that one query attends to, however long the context is.
INFER_INLINE int attention_reach(const attention *a) {
    if (a->window) return a->window;
    return a->n_selected ? a->n_selected : INT_MAX;
}

// The bytes of one position of one KV head: its key, and then its value.
INFER_INLINE size_t attention_row_bytes(const attention *a) {
    return format_bytes(a->key_format, a->head_dim) +
           (attention_is_latent(a) ? 0 : format_bytes(a->value_format, a->value_head_dim));
}

// A quantized KV cache loses less once a Hadamard transform has spread the outliers. This is the
// length of the transform, for keys or for values: the largest power of two that divides the head
// (in MLA, both the key and its latent). It is 0 for an F16 cache.
INFER_INLINE int attention_rotation(const attention *a, bool of_values) {
    const format *f = of_values ? a->value_format : a->key_format;
    if (f->code_bits == 0) return 0;
    int size = of_values ? a->value_head_dim : a->head_dim;
    if (attention_is_latent(a)) size = a->head_dim | a->value_head_dim;
    return size & -size;
}

// A sliding window's ring holds this many positions beyond the window, so a session can rewind by
// that much.
INFER_INLINE int attention_window_slack(int n_batch) { return max_int(n_batch, 512); }

// A gated delta net, the linear attention of Qwen3-Next. plan.c has the equations.
typedef struct delta_net {
    int n_key_heads, n_value_heads, head_size;
    bool tiled; // value head j reads key head j % n_key_heads, not j / (its group's size)
    const weight *q, *k, *v, *gate, *beta, *alpha, *out;
    const weight *taps[CONV_TAPS], *decay_rate, *alpha_bias, *out_norm;
    int state_slot; // which of a session's states is its recurrent state
} delta_net;

// The number of heads that are convolved: the q heads, then the k heads, then the v heads.
INFER_INLINE int delta_net_heads(const delta_net *d) {
    return 2 * d->n_key_heads + d->n_value_heads;
}

INFER_INLINE size_t delta_net_matrix_floats(const delta_net *d) {
    return (size_t)d->n_value_heads * (size_t)d->head_size * (size_t)d->head_size;
}

// The floats of the recurrent state: the value heads' matrices, then the convolution's history of
// each head.
INFER_INLINE size_t delta_net_floats(const delta_net *d) {
    return delta_net_matrix_floats(d) +
           (size_t)delta_net_heads(d) * (CONV_TAPS - 1) * (size_t)d->head_size;
}

// A gated linear unit: down(activation(gate x, up x)).
typedef struct glu {
    const weight *gate, *up, *down;
} glu;

// A function of g and u, the products of the gate and up matrices.
typedef enum activation {
    ACTIVATION_SILU,    // SwiGLU: g sigmoid(g) u
    ACTIVATION_GELU,    // GeGLU: g sigmoid(1.5958 (g + 0.044715 g^3)) u
    ACTIVATION_CLAMPED, // gpt-oss: g sigmoid(1.702 g) (u + 1), clamped to g <= 7 and |u| <= 7
} activation;

// A dense feed-forward, a mixture of experts (MoE), or both: a shared expert is the dense branch of
// a block that also has routed experts.
typedef struct feed_forward {
    glu dense, routed;
    const weight *router, *dense_gate;
    int n_experts, n_used;
    activation activation;
    float score_scale;           // multiplies the router's scores
    float routed_scale;          // multiplies the chosen experts' weights
    bool has_sigmoid;            // those weights come from a sigmoid of the scores, not a softmax
    const weight *choice_bias;   // added to the sigmoids to choose experts, but not to weigh them
    const weight *expert_scales; // a further factor for each expert

    // Gemma 4. The router and the experts norm their input with these instead of the block's norm.
    // With routed_norm, the two branches run separately, and each result has its own norm.
    const weight *router_norm, *routed_norm;
    const weight *dense_out_norm, *routed_out_norm;
} feed_forward;

typedef enum block_kind {
    BLOCK_EMBEDDING,
    BLOCK_ATTENTION,
    BLOCK_DELTA_NET,
    BLOCK_FEED_FORWARD,
    BLOCK_LM_HEAD,
    BLOCK_CONTEXT, // fills a drafter's KV caches from the target's hidden states
    BLOCK_JOIN,    // makes an MTP layer's input from a token's embedding and a hidden state
} block_kind;

// One update of the residual stream: x += f(rmsnorm(x)). A layer is any number of blocks.
typedef struct residual_block {
    block_kind kind;
    int layer;               // -1 for a block outside the layers, such as the embedding
    const weight *norm;      // the RMSNorm of the input
    const weight *out_norm;  // an RMSNorm of the result, before it is added
    const weight *out_scale; // multiplies the whole residual afterwards; it needs out_norm
    union {
        const weight *vocabulary; // of the embedding or the LM head; a tied model has one for both
        attention attention;
        delta_net delta_net;
        feed_forward feed_forward;
    };
} residual_block;

INFER_INLINE bool block_norms_all_heads(const residual_block *b) {
    return b->kind == BLOCK_ATTENTION && b->attention.norms_all_heads;
}

enum { NETWORK_MAX_TAPS = 12 };

// What speculative decoding needs from the target model. It is sent to workers byte for byte.
typedef struct network_draft_inputs {
    uint16_t n_tentative;            // the most tentative rows of a span; see step_span
    uint8_t keeps_rows;              // all rows go through the last layer, for the drafter to read
    uint8_t n_taps;                  // with none, the drafter reads the last layer's output
    uint16_t taps[NETWORK_MAX_TAPS]; // the layers whose inputs the drafter reads, in rising order
} network_draft_inputs;

typedef enum draft_kind { DRAFT_NONE, DRAFT_MTP, DRAFT_MODEL, DRAFT_DFLASH } draft_kind;

// What a drafter's network has besides its layers. Its features are hidden states of the target.
typedef struct draft_parts {
    draft_kind kind;
    int n_features;
    const weight *projection; // of the features; in MTP, of the token's embedding and the features
    const weight *token_norm, *feature_norm; // before the projection in MTP; after it in DFlash
    int first_block;                         // where a pass that drafts begins
    int n_most;                              // the longest draft
    infer_token mask;                        // DFlash's placeholder for a token to be drafted

    // The drafter's LM head has the first n_first_tokens, omits n_skipped, and has the rest.
    int n_first_tokens, n_skipped;
} draft_parts;

typedef struct network {
    const gguf *gguf;
    int n_embd, n_vocab, n_layers, n_ctx_train;
    float norm_epsilon;
    float embedding_scale;
    float logit_cap; // the softcap of the logits; 0: none
    rope ropes[2];   // the second is for sliding-window blocks that have their own RoPE
    const format *key_format, *value_format; // of the KV cache; set by network_set_cache
    bool has_int16_cache;                    // likewise; see attention.is_int16
    int window, n_selected;                  // the largest of any block
    bool shares_selections;                  // some blocks reuse an earlier indexer's choice
    residual_block *blocks;
    weight *weights;
    int n_blocks, n_weights;
    const int *layer_starts;           // [n_layers + 1]; see network_layer_start
    int n_state_slots;                 // KV caches and recurrent states that a session has
    bool is_recurrent, is_routed;      // some block is a delta net; some block is an MoE
    bool is_shard;                     // see shard.h
    network_draft_inputs draft_inputs; // set this before building a plan
    draft_parts draft;
} network;

// The network lives in the arena, and points into `g`. No matrix is read yet.
INFER_PRIVATE bool network_load(network *net, const gguf *g, arena *a, infer_error *err);

// The kind of drafter that `g` holds. `g` may be the target's own file, with an MTP layer.
INFER_PRIVATE draft_kind network_find_draft(const gguf *g, const network *target,
                                            draft_kind wanted);

// Loads a drafter, and sets the target's draft_inputs. The drafter's LM head, which may be borrowed
// from the target, is cut to about `n_vocab` tokens: 0 for the default, and negative for all.
INFER_PRIVATE bool network_load_draft(network *net, const gguf *g, draft_kind kind, int n_vocab,
                                      network *target, arena *a, infer_error *err);

// Chooses the formats of the KV cache by name. The default is i16, which is for keys and values
// together; NULL beside another type means f16.
INFER_PRIVATE bool network_set_cache(network *net, const char *key_type, const char *value_type,
                                     infer_error *err);

// The name that network_set_cache takes for the keys' format, or for the values'.
INFER_INLINE const char *network_cache_type(const network *net, bool of_values) {
    return net->has_int16_cache ? "i16" : (of_values ? net->value_format : net->key_format)->name;
}

// Whether a session has state besides full KV caches, and so needs snapshots in order to rewind.
INFER_INLINE bool network_needs_snapshots(const network *net) {
    return net->is_recurrent || net->window > 0;
}

INFER_INLINE size_t weight_row_bytes(const weight *w) { return format_bytes(w->format, w->n_in); }

INFER_INLINE uint64_t weight_bytes(const weight *w) {
    return (uint64_t)w->n_experts * (uint64_t)w->n_out * weight_row_bytes(w);
}

// Whether each row of a weight lies in the file as one piece, and so can be used with mmap.
INFER_INLINE bool weight_can_map(const weight *w) {
    return !w->is_transposed && w->column_cut.n_runs <= 1;
}

// The size of a row in the file, before any cut of its columns.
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

// Reads `n` rows of one expert into `to`, `stride` bytes apart. It is thread-safe.
INFER_PRIVATE bool weight_read_rows(const weight *w, int expert, int first, int n, uint8_t *to,
                                    size_t stride, infer_error *err);

// Reads any byte range of a weight, as if its rows were contiguous. It must not be transposed.
INFER_PRIVATE bool weight_read_bytes(const weight *w, uint8_t *to, uint64_t at, size_t size,
                                     infer_error *err);

// Reads a WEIGHT_VECTOR as floats. Each expert's values start at a multiple of GROUP. `scratch`
// must have room for the whole tensor.
INFER_PRIVATE bool weight_read_vector(const weight *w, float *values, uint8_t *scratch,
                                      infer_error *err);

INFER_PRIVATE const char *block_name(const residual_block *b);

// Fills in the network's sizes and its blocks. `blocks` receives the same blocks as `info`, so that
// placement can write where each runs.
INFER_PRIVATE bool network_describe(const network *net, infer_model_info *info,
                                    infer_block_info **blocks, arena *a, infer_error *err);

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
    const int lm_head = net->n_blocks - 1;
    return blocks[w->block] || (blocks[lm_head] && w == net->blocks[lm_head].vocabulary);
}

#endif
