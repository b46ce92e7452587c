// network.h: a model as a list of residual blocks.
//
// How this folder works: gguf.h parses a file into tables of keys and tensors, and format.h defines
// the weight formats. network_load looks up the file's architecture, a row of flags in
// architecture.c. The bind_*.c files then describe each block, and check every shape against its
// tensor. The result is the embedding, the blocks of each layer, and the LM head. Architectures and
// file layouts end here: later code sees only blocks and weights. block.h describes the blocks, and
// weight.h the weights. shard.h cuts a network for tensor parallelism, draft.c builds
// drafters, and manifest.h and digest.h identify a model.
#ifndef INFER_NETWORK_H
#define INFER_NETWORK_H

#include "model/block.h"

// The loader refuses a model that exceeds these, so other code can size arrays by them.
enum {
    NETWORK_MAX_LAYERS = 1024,
    NETWORK_MAX_BLOCKS = 2560, // also the most state slots
};

enum { NETWORK_MAX_TAPS = 12 };

// What speculative decoding needs from the target model. It is sent to workers byte for byte.
typedef struct network_draft_inputs {
    uint16_t n_tentative;            // the most tentative rows of a span; see step_span
    uint8_t keeps_rows;              // all rows go through the last layer, for the drafter to read
    uint8_t n_taps;                  // with none, the drafter reads the last layer's output
    uint16_t taps[NETWORK_MAX_TAPS]; // the visits whose inputs the drafter reads, in rising order
} network_draft_inputs;

typedef enum draft_kind { DRAFT_NONE, DRAFT_MTP, DRAFT_MODEL, DRAFT_DFLASH } draft_kind;

enum { SELECTOR_MAX_RANK = 1024, SELECTOR_MAX_CANDIDATES = 64 };

// DFlash 2 rescores each position's best tokens by the token before. drafting.c has the equation.
typedef struct path_selector {
    const weight *query;                     // of a position's hidden state; NULL: no selector
    const weight *predecessors, *successors; // a row for each token; no device holds them
    int n_candidates;
    float cap; // the softcap of the scores; 0: none
} path_selector;

// What a drafter's network has besides its layers. Its features are hidden states of the target.
typedef struct draft_parts {
    draft_kind kind;
    int n_features;
    bool reads_last_norm; // the last n_embd features go through the RMSNorm of the target's LM head
    const weight *projection; // of the features; in MTP, of the token's embedding and the features
    const weight *token_norm;
    // One for each stream. They come before the projection in MTP, and after it in DFlash.
    const weight *feature_norms[N_STREAMS];
    int first_block;  // where a pass that drafts begins
    int n_most;       // the longest draft
    infer_token mask; // DFlash's placeholder for a token to be drafted
    path_selector selector;

    // The drafter's LM head has the first n_first_tokens, omits n_skipped, and has the rest.
    int n_first_tokens, n_skipped;
} draft_parts;

// How a text's hidden states become one embedding. The values are those of the key pooling_type.
typedef enum text_pooling {
    TEXT_POOLING_NONE, // the model generates text
    TEXT_POOLING_MEAN,
    TEXT_POOLING_CLS, // the first token's
    TEXT_POOLING_LAST,
    TEXT_POOLING_RANK, // the first token's, of which a classifier makes a score
} text_pooling;

// What an encoder has besides its layers and its vocabulary.
typedef struct encoder_parts {
    const weight *positions, *token_types; // tables, whose rows are added to a token's
    const weight *pooler, *classifier;     // of a reranker
} encoder_parts;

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
    residual_kind residual;
    int n_streams, n_message_streams; // the latter hold a loop's previous pass
    bool routes_by_token;             // some block has token_experts
    const ngram_table *ngrams;        // or NULL
    residual_block *blocks;
    weight *weights;
    int n_blocks, n_weights;
    const int *layer_starts;      // [n_layers + 1]; see network_layer_start
    int n_state_slots;            // KV caches and recurrent states that a session has
    bool is_recurrent, is_routed; // some block has a delta net or a history; some block is an MoE
    bool is_shard;                // see shard.h
    network_draft_inputs draft_inputs; // set this before building a plan
    draft_parts draft;
    text_pooling pooling;

    // An encoder reads each text whole, with attention in both directions. It has no KV cache and
    // no logits, and its head gives one result for each text. Only a CPU runs it.
    bool is_encoder;
    encoder_parts encoder;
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

// Whether the LM head's input is a learned mix of hyper-connected streams. An MTP layer then reads
// those streams, and has streams of its own.
INFER_INLINE bool network_weighs_last_streams(const network *net) {
    return net->residual == RESIDUAL_GATED ||
           (net->residual == RESIDUAL_SINKHORN && net->blocks[net->n_blocks - 2].connection.mixer);
}

INFER_PRIVATE const char *block_name(const residual_block *b);

// Fills in the network's sizes and its blocks. `blocks` receives the same blocks as `info`, so that
// placement can write where each runs.
INFER_PRIVATE bool network_describe(const network *net, infer_model_info *info,
                                    infer_block_info **blocks, arena *a, infer_error *err);

// The index of a layer's first block. For layer n_layers, it is the index of the LM head.
INFER_INLINE int network_layer_start(const network *net, int layer) {
    INFER_ASSERT(layer >= 0 && layer <= net->n_layers);
    return net->layer_starts[layer];
}

// The layers that end before block `end`, with each pass of a loop counted again. Without a loop, a
// visit's number is its layer's.
INFER_INLINE int network_count_visits(const network *net, int end) {
    int n = 0;
    for (int i = 0; i < end; i++) n += net->blocks[i].kind == BLOCK_FEED_FORWARD;
    return n;
}

// Whether a device must hold the weight to run the blocks flagged in `blocks`.
INFER_INLINE bool network_uses(const network *net, const bool *blocks, const weight *w) {
    const int lm_head = net->n_blocks - 1;
    if (w->role == WEIGHT_ON_DISK) return false;
    return blocks[w->block] || (blocks[lm_head] && w == net->blocks[lm_head].vocabulary);
}

#endif
