// block.h: the kinds of residual block, as their shapes, options and weights. src/plan has their
// equations.
#ifndef INFER_BLOCK_H
#define INFER_BLOCK_H

#include "model/weight.h"

enum { POOLING_MAX_RATIO = 256, RELATIVE_MAX_SIZE = 64, CONV_MAX_TAPS = 8 };
enum { CONV_TAPS = 4, MAX_EXPERTS_USED = 64, INDEXER_MAX_HEADS = 64, MAX_CONTEXT = 1 << 24 };

// Rotary position embedding (RoPE): at position p, pair i of a head turns by p * frequencies[i].
// A block without RoPE points to a rope whose n_pairs is 0, which need not be in network.ropes.
typedef struct rope {
    int n_pairs;
    bool adjacent;       // pairs are (2i, 2i + 1), not NeoX's (i, i + n_pairs)
    double magnitude;    // multiplies the rotated values
    double score_factor; // YaRN's factor, where it scales the whole score instead
    const double *frequencies;
} rope;

// A causal convolution of each channel over the last few tokens. planner.c has the
// equation.
typedef struct short_conv {
    const weight *taps[CONV_TAPS]; // the oldest token's first; all NULL: there is no convolution
    int n_taps;
    bool is_stacked; // taps[0] has an expert for each tap, of which there may be CONV_MAX_TAPS
    const weight *dynamic; // makes more taps for each token, which a head's channels share
    int dilation;          // the tokens from one tap to the next
    float scale;
    bool adds_input, has_silu;
    bool is_within_span; // as in DFlash 2: it sees nothing before its span, and so has no history
    int state_slot;      // which of a session's states is the history of its input
} short_conv;

// LFM's gated short convolution, which takes the place of attention. plan.c has the equations.
typedef struct gated_conv {
    const weight *in, *in_gate, *out_gate, *out;
    short_conv conv;
} gated_conv;

// How a compressed KV cache pools each `ratio` tokens into one key. plan_attention.c has the
// equation.
typedef struct pooling {
    int ratio;                      // 0: the cache has a key for each token
    bool overlaps;                  // the previous `ratio` tokens take part too
    const weight *gate, *gate_bias; // of a softmax over the tokens; without them, the mean is taken
    const weight *norm, *norm_bias; // a LayerNorm of each token's key, before it is pooled
    int state_slot;                 // which of a session's states is the history of its input
} pooling;

// The tokens that go into one pooled key.
INFER_INLINE int pooling_tokens(const pooling *p) { return p->overlaps ? 2 * p->ratio : p->ratio; }

// A learned bias of attention's scores that depends on the query and on the key's distance.
typedef struct relative_bias {
    const weight *queries, *query_scales;
    const weight *table; // an expert for each value of a head's query, from the furthest distance
    float clip;
} relative_bias;

// GQA or MLA. plan_attention.c has the equations.
typedef struct attention {
    int n_heads, n_kv_heads, head_dim, value_head_dim;
    const weight *q, *k, *v, *out; // without v, the k projection also gives the values
    const weight *gate; // has a row for each value of the heads' results, or for each head
    const weight *q_norm, *k_norm;
    const weight *k_norm_bias; // if present, k_norm is a LayerNorm and not an RMSNorm
    bool norms_all_heads;      // the QK norms are over all heads together, not over each head
    bool repeats_keys;         // in a shard: another rank has this KV head too, and counts it
    bool norms_queries;        // each query head has an RMSNorm with no weight
    bool norms_values;         // and so has each value head
    const rope *rope;
    int first_rotated; // where RoPE starts in a head
    float score_scale;
    int window;                              // the sliding window, in positions; 0: none
    const weight *sinks;                     // for each head, an extra score that has no value
    const format *key_format, *value_format; // in the KV cache
    bool is_int16;                           // the CPU holds that F16 cache as scaled integers
    int state_slot;                          // which of a session's states is its KV cache
    bool shares_cache; // that is an earlier block's, and this one has neither k nor v
    bool is_ring;      // the KV cache keeps little more than the window
    bool sees_span;    // not causal within a span, as in DFlash

    // MLA. It is run as GQA with one KV head, whose key is the latent and then the rotated part,
    // and whose value is the latent. `absorb` takes each head's unrotated query into the latent
    // space, and `restore` takes its result out. Both hold one matrix for each head. In DeepSeek V4
    // the value is the whole key, nothing is absorbed, and a group of heads is restored together.
    bool is_latent;
    const weight *q_latent, *q_rotated, *absorb, *restore;
    const weight *q_latent_norm;

    // Sparse attention: a query attends to only the n_selected runs of positions that an indexer
    // scores best, and to the unfinished run. A block without an indexer reuses the choice of the
    // last block that had one. An indexer is described as attention with no values, whose gate
    // weighs its heads' scores, and which pools the keys of each run.
    int n_selected, selected_run;
    const struct attention *indexer;
    pooling pooling;

    // DeepSeek V4 attends to its window and to this cache of pooled keys, from which any indexer
    // selects. It is described as attention with no queries.
    struct attention *compressed;

    // Inkling. Its keys and values have inputs of their own, and it has no RoPE.
    const weight *k_input_norm, *v_input_norm;
    short_conv k_conv, v_conv;
    const weight *q_scales;    // multiply the queries of all heads
    float clip;                // the greatest length of a query or a key; 0: any
    float log_floor, log_gain; // past log_floor positions, queries grow by log_gain ln(position)
    const weight *sink_scores; // makes each token's sinks
    relative_bias relative;
} attention;

// The tokens that each key of the cache stands for.
INFER_INLINE int attention_ratio(const attention *a) {
    return WITH_LARGE_MODELS ? max_int(a->pooling.ratio, 1) : 1;
}

// Whether the values are rotated with the keys, so that RoPE must be undone on the result.
INFER_INLINE bool attention_rotates_values(const attention *a) {
    return WITH_LARGE_MODELS && a->is_latent && a->rope->n_pairs > 0 &&
           a->first_rotated < a->value_head_dim;
}

// Whether each query has a list of keys of its own, and does not attend to a range of positions.
INFER_INLINE bool attention_lists_keys(const attention *a) {
    return WITH_LARGE_MODELS && (a->n_selected || (a->is_latent && a->window));
}

// The keys that the last of `n` tokens attends to. A list has the window and then the compressed
// keys, or else the selected runs and then the unfinished one.
INFER_INLINE int attention_count_keys(const attention *a, int n) {
    const int most = a->n_selected ? a->n_selected : INT_MAX;
    if (a->window)
        return min_int(n, a->window) + (WITH_LARGE_MODELS && a->compressed
                                            ? min_int(n / a->compressed->pooling.ratio, most)
                                            : 0);
    if (!WITH_LARGE_MODELS || !a->n_selected) return n / attention_ratio(a);
    return min_int(n / a->selected_run, most) * a->selected_run + n % a->selected_run;
}

// The most keys that any of `n` tokens attends to.
INFER_INLINE int attention_most_keys(const attention *a, int n) {
    if (a->window || !a->n_selected) return attention_count_keys(a, n);
    return min_int(n, (a->n_selected + 1) * a->selected_run - 1);
}

// The bytes of one position of one KV head: its key, and then its value.
INFER_INLINE size_t attention_row_bytes(const attention *a) {
    return format_bytes(a->key_format, a->head_dim) +
           (a->is_latent ? 0 : format_bytes(a->value_format, a->value_head_dim));
}

// A quantized KV cache loses less once a Hadamard transform has spread the outliers. This is the
// length of the transform, for keys or for values: the largest power of two that divides the head
// (in MLA, both the key and its latent). It is 0 for an F16 cache.
INFER_INLINE int attention_rotation(const attention *a, bool of_values) {
    const format *f = of_values ? a->value_format : a->key_format;
    if (f->code_bits == 0) return 0;
    int size = of_values ? a->value_head_dim : a->head_dim;
    if (a->is_latent) size = a->head_dim | a->value_head_dim;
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
    bool has_sigmoid_gate; // the output's gate is a sigmoid, not SiLU
    int state_slot;        // which of a session's states is its recurrent state

    // Kimi delta attention (KDA). Each channel of a key has its own decay, of at least
    // exp(least_log_decay), and `alpha` and `gate` are of low rank. `own_taps` replace `taps`: they
    // are those of q, of k and of v, with an expert for each tap.
    const weight *alpha_down, *gate_down, *own_taps[3];
    float least_log_decay;
} delta_net;

INFER_INLINE bool delta_net_decays_by_channel(const delta_net *d) {
    return WITH_LARGE_MODELS && d->alpha_down != NULL;
}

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

// A gated linear unit: down(activation(gate x, up x)). Without a gate, it is down(gelu(up x)).
typedef struct glu {
    const weight *gate, *up, *down;
} glu;

// A function of g and u, the products of the gate and up matrices.
typedef enum activation {
    ACTIVATION_SILU,    // SwiGLU: g sigmoid(g) u
    ACTIVATION_GELU,    // GeGLU: g sigmoid(1.5958 (g + 0.044715 g^3)) u
    ACTIVATION_CLAMPED, // gpt-oss: g sigmoid(1.702 g) (u + 1), clamped to g <= 7 and |u| <= 7
    ACTIVATION_LIMITED, // SwiGLU, clamped to g <= gate_limit and |u| <= up_limit
    ACTIVATION_CAPPED,  // softcap(g, gate_limit) sigmoid(g) softcap(u, up_limit)
} activation;

// What turns a router's scores into the experts' weights.
typedef enum gating { GATING_SOFTMAX, GATING_SIGMOID, GATING_SQRT_SOFTPLUS } gating;

// A dense feed-forward, a mixture of experts (MoE), or both: a shared expert is the dense branch of
// a block that also has routed experts.
typedef struct feed_forward {
    glu dense, routed;
    const weight *router, *dense_gate;
    int n_experts, n_used;
    activation activation;
    float gate_limit, up_limit;
    float score_scale;  // multiplies the router's scores
    float routed_scale; // multiplies the chosen experts' weights
    gating gating;
    const weight *choice_bias;   // added to those weights to choose experts, but not to weigh them
    const weight *token_experts; // hash routing: the n_used experts of each token of the vocabulary
    const weight *expert_scales; // a further factor for each expert

    // Gemma 4. The router and the experts norm their input with these instead of the block's norm.
    // With routed_norm, the two branches run separately, and each result has its own norm.
    const weight *router_norm, *routed_norm;
    const weight *dense_out_norm, *routed_out_norm;
} feed_forward;

enum { NGRAM_MAX_SIZE = 4, NGRAM_MAX_HEADS = 64, NGRAM_MAX_WIDTH = 1024 };

// Embeddings of hashed n-grams, which one layer adds to the residual. Each length of n-gram from 2
// to `size` has heads_per_length heads, and each head looks up one row in its part of the table.
typedef struct ngram_table {
    const weight *rows;
    float scale; // multiplies the rows
    int size, heads_per_length;
    infer_token boundary; // stands for the tokens before the start, and before an earlier boundary
    uint64_t multipliers[NGRAM_MAX_SIZE];
    int first_rows[NGRAM_MAX_HEADS], n_rows[NGRAM_MAX_HEADS];
} ngram_table;

INFER_INLINE int ngram_heads(const ngram_table *t) { return (t->size - 1) * t->heads_per_length; }

// How that layer takes them in.
typedef struct ngram_gate {
    const weight *key, *value, *key_norm, *query_norm, *conv_norm;
    short_conv conv;
} ngram_gate;

// Gemma 4's per-layer inputs. Their table is the network's table of n-grams. plan.c has the
// equations.
typedef struct layer_input {
    const weight *projection, *projection_norm; // in the first block, which makes all the inputs
    const weight *gate, *out, *out_norm, *out_scale; // in a layer's last, which takes its input in
    int index;                                       // of that input
} layer_input;

// Mixes a message from the loop's previous pass into a block's input.
typedef struct message_gate {
    const weight *query, *down, *forget, *gain;
} message_gate;

// How the blocks of a model are joined.
typedef enum residual_kind {
    RESIDUAL_PLAIN,    // each block adds its result to one stream
    RESIDUAL_GATED,    // hyper-connections: N_STREAMS streams, which are read through gates
    RESIDUAL_SINKHORN, // hyper-connections that also mix the streams with each other (mHC)
    RESIDUAL_DEPTH,    // attention over depth: a stream for each few layers
} residual_kind;

enum { N_STREAMS = 4, DEPTH_MAX_STREAMS = 16, CONNECTION_MAX_INPUTS = 3 };

// Unless the residual is plain, a connection comes before each other block. It puts the previous
// block's result into the streams, and makes the next block's input. plan_connection.c has the
// equations.
typedef struct residual_connection {
    // RESIDUAL_GATED. The last connection has no `inject`.
    const weight *norm, *down, *up, *inject;
    ngram_gate ngrams;

    // RESIDUAL_SINKHORN. Without a mixer, the input is the mean of the streams.
    const weight *mixer, *bias, *scales;
    int n_iterations;
    float epsilon;

    // RESIDUAL_DEPTH
    int sum;         // the stream that takes the result
    bool starts_sum; // that stream is empty so far
    int n_read;      // the first streams that are read; later ones are a finished pass of the loop
    int n_inputs;    // 3 for attention: of its queries, keys and values
    const weight *queries[CONNECTION_MAX_INPUTS];
    message_gate messages[CONNECTION_MAX_INPUTS];
} residual_connection;

typedef enum block_kind {
    BLOCK_EMBEDDING,
    BLOCK_ATTENTION,
    BLOCK_DELTA_NET,
    BLOCK_CONVOLUTION,
    BLOCK_FEED_FORWARD,
    BLOCK_CONNECTION,
    BLOCK_LM_HEAD,
    BLOCK_CONTEXT, // fills a drafter's KV caches from the target's hidden states
    BLOCK_JOIN,    // makes an MTP layer's input from a token's embedding and a hidden state
} block_kind;

// scales * (x - mean(x)) / sqrt(variance(x) + epsilon) + biases
typedef struct layer_norm {
    const weight *scales, *biases;
} layer_norm;

// One update of the residual stream: x += f(rmsnorm(x)), or between connections x = f(rmsnorm(x)).
// A layer is any number of blocks.
typedef struct residual_block {
    block_kind kind;
    int layer;               // -1 for a block outside the layers, such as the embedding
    const weight *norm;      // the RMSNorm of the input
    const weight *out_norm;  // an RMSNorm of the result, before it is added
    const weight *out_scale; // multiplies the whole residual afterwards; it needs out_norm
    layer_norm sum_norm;     // of the whole residual afterwards, as in BERT
    short_conv in_conv;      // of the normed input, in GQA or a dense feed-forward
    short_conv out_conv;     // of the result
    layer_input layer_input;
    // The earlier block whose KV cache it uses, or in a loop whose weights; 0: none. The two must
    // run on one device.
    int lender;
    union {
        const weight *vocabulary; // of the embedding or the LM head; a tied model has one for both
        attention attention;
        delta_net delta_net;
        gated_conv gated_conv;
        feed_forward feed_forward;
        residual_connection connection;
    };
} residual_block;

INFER_INLINE bool block_norms_all_heads(const residual_block *b) {
    return b->kind == BLOCK_ATTENTION && b->attention.norms_all_heads;
}

INFER_INLINE bool block_is_routed(const residual_block *b) {
    return b->kind == BLOCK_FEED_FORWARD && b->feed_forward.n_experts > 0;
}

#endif
