// config.h: a checkpoint's config.json, checked, and the GGUF keys that follow from it.
#ifndef CONFIG_H
#define CONFIG_H

#include "common/json.h"
#include "convert/metadata.h"

// Traits of an architecture or of one of its layers. Each setting and each tensor rule lists the
// traits that it needs.
enum {
    HAS_LLAMA_LAYOUT = 1 << 0, // RoPE rotates adjacent pairs; projections may have biases
    HAS_QK_NORM = 1 << 1,
    HAS_DENSE = 1 << 2,   // a dense SwiGLU FFN
    HAS_EXPERTS = 1 << 3, // a MoE FFN
    HAS_SHARED_EXPERT = 1 << 4,
    HAS_PLAIN_LAYERS = 1 << 5,  // attention in every layer
    HAS_HYBRID_LAYERS = 1 << 6, // delta nets, gated attention, and RMSNorm weights minus 1
    HAS_GROUPED_HEADS = 1 << 7, // delta-net projections are fused, and ordered by key head
    HAS_TILED_HEADS = 1 << 8,   // delta-net projections are separate; GGUF reorders V heads
    HAS_ATTENTION = 1 << 9,     // this layer has attention
    HAS_DELTA_NET = 1 << 10,    // this layer has a gated delta net
    HAS_DFLASH = 1 << 11,       // a DFlash drafter, which uses its target model's vocabulary
    HAS_NOPE_LAYERS = 1 << 12,  // every fourth layer has no RoPE
    HAS_TIED_DEFAULT = 1 << 13, // tie_word_embeddings is true unless config.json says otherwise
    HAS_STREAMS = 1 << 14,      // qwen4exp: several residual streams, indexers and an n-gram table
    HAS_ONE_STREAM = 1 << 15,   // this layer has an RMSNorm before each block instead
    HAS_NGRAMS = 1 << 16,       // this layer reads the n-gram table
    HAS_SPAN_CONVS = 1 << 17,   // this layer has DFlash 2's convolutions
    HAS_SELECTOR = 1 << 18,     // this DFlash drafter has a path selector
    HAS_ENCODER = 1 << 19,      // BERT, whose tensors have rules of their own
    HAS_QKV_BIASES = 1 << 20,   // as in Qwen2
    HAS_CONV_LAYERS = 1 << 21,  // LFM: gated convolutions, and its own names for all tensors
    HAS_LFM2_LAYOUT = 1 << 22,  // the width of the FFN follows from several settings
    HAS_LFM3_LAYOUT = 1 << 23,  // a gate on each head, and sliding windows with their own RoPE
    HAS_CONV = 1 << 24,         // this layer has a gated convolution
    HAS_POST_NORMS = 1 << 25,   // this layer has an RMSNorm after each block
};

typedef struct architecture {
    const char *model_type, *name; // the architecture's name in config.json and in GGUF
    unsigned traits;
    double rope_base; // if config.json gives none
} architecture;

enum { CONFIG_MAX_LAYERS = 512, NGRAMS_MAX_SIZE = 16, NGRAMS_MAX_HEADS = 256 };

typedef struct dflash_settings {
    int64_t block_size, mask_token, n_target_layers;
    int32_t target_layers[CONFIG_MAX_LAYERS]; // the target's layers whose input is read
    int64_t window;                           // 0 if no layer has one
    bool is_causal;     // in windowed layers, a row sees no later row of its block
    bool counts_visits; // target_layers count each pass of the target's loop
    double logit_cap;   // 0 for none

    // DFlash 2. The first two are 0 without convolutions, and the next two without a selector.
    int64_t conv_size, conv_group, selector_rank, selector_top_k;
    bool caps_scores; // logit_cap applies after the selector, and not before
} dflash_settings;

typedef struct ngram_settings {
    int64_t layer, eos;
    int64_t size; // of the longest n-gram; the shortest has 2 tokens
    int64_t heads_per_size, n_heads;
    int64_t width; // of the rows of all the heads together
    int64_t conv_size;
} ngram_settings;

typedef struct lfm_settings {
    bool has_post_norms;
    int64_t window; // 0 if no layer has one
    double window_rope_base;
    int64_t n_turning_pairs; // of a head, in a global layer of LFM3
} lfm_settings;

// The values of GGUF's pooling_type.
typedef enum pooling_type {
    POOLING_NONE,
    POOLING_MEAN,
    POOLING_CLS,
    POOLING_LAST,
    POOLING_RANK
} pooling_type;

typedef struct model_config {
    json *root;
    const json *text; // the language model's part of the root
    const json *rope; // RoPE's settings, or NULL
    const architecture *architecture;
    bool is_tied;
    bool is_recurrent[CONFIG_MAX_LAYERS + 1]; // false for the MTP layer
    bool is_windowed[CONFIG_MAX_LAYERS];

    int64_t n_layers, n_vocab, n_ctx, n_embd, dense_width;
    int64_t n_heads, n_kv_heads, head_dim, n_rotated;
    int64_t n_experts, n_experts_used, expert_width, shared_width;
    int64_t n_key_heads, n_value_heads, state_size,
        conv_size; // of the delta nets; the last is also LFM's
    int64_t n_streams, stream_rank;
    int64_t n_index_heads, index_dim, index_top_k, index_block; // the last two count tokens
    double norm_epsilon;

    const char *rope_type; // "default", "linear", "yarn" or "llama3"
    double rope_base, rope_factor, rope_n_ctx, rope_low, rope_high;

    pooling_type pooling;
    int64_t n_positions, n_token_types; // the rows of an encoder's tables; n_ctx may be fewer
    bool lowers_case;                   // text is put in lower case before its tokenizer sees it

    dflash_settings dflash;
    ngram_settings ngrams;
    lfm_settings lfm;
} model_config;

// Reads and checks config.json. Call config_free whether or not this succeeds.
bool config_read(model_config *c, const char *folder, infer_error *error);
void config_free(model_config *c);

// Reads a JSON file of the folder, and leaves `*root` alone if there is none.
bool config_read_optional(const char *folder, const char *name, json **root, infer_error *error);

// Looks a key up in text_config, and then at the top level. Returns NULL if it is absent or null.
const json *config_get(const model_config *c, const char *key);

void config_write(const model_config *c, bool has_mtp_layer, metadata *m);

// Returns the factor by which Llama 3.1's RoPE scaling, or LFM3's partial RoPE, divides the
// frequency of a pair of dimensions.
float config_rope_divisor(const model_config *c, int64_t pair);

#endif
