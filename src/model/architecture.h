// architecture.h: an architecture is a row of constants. The row gives the facts that GGUF files do
// not record, and the tensors and keys that a file must have. A file that lacks one would often
// still run, to wrong logits, so the row decides what is used, not the file.
#ifndef INFER_ARCHITECTURE_H
#define INFER_ARCHITECTURE_H

#include "model/binder.h"

// Each flag has one effect. The tensors that a flag names are required in every layer.
typedef struct architecture {
    const char *name;              // general.architecture, which is also the prefix of its keys
    const char *feed_forward_norm; // the tensor of the RMSNorm before the feed-forward
    const char *output_norm;       // and of that before the LM head; NULL: output_norm.weight

    // Required keys, separated by spaces: the ones whose defaults are wrong for this architecture.
    const char *keys;
    const char *router_keys; // further required keys, for a model with experts

    residual_kind residual;
    activation activation;
    gating gating;     // the default of expert_gating_func
    int window_period; // every nth layer has full attention, and the rest a sliding window; 0: none
    int no_rope_period; // every nth layer of GQA has no RoPE (NoPE); 0: all have it

    // The whole model
    bool encoder;          // see network.is_encoder
    bool scaled_embedding; // the embedding is multiplied by sqrt(n_embd)
    bool untied_output;    // `output` is required; otherwise a file without it uses token_embd
    bool biases;           // attention, the router and the feed-forward require biases
    bool normed_embedding; // the embedding has an RMSNorm: token_embd_norm
    bool mixed_head;       // with RESIDUAL_SINKHORN, the LM head has output_hc_fn, and not the mean
    bool miscounts_mtp;    // a file may count an MTP layer that it does not have

    // A layer
    bool delta_nets;          // most layers have a gated delta net in place of attention
    bool tiled_value_heads;   // see delta_net.tiled
    bool sigmoid_delta_gate;  // see delta_net.has_sigmoid_gate
    bool channel_decay;       // the delta nets are KDA, and are the layers that have no KV heads
    bool short_convs;         // keys, values and each block's result have short convolutions
    bool span_convs;          // each block's input and result have convolutions within the span
    bool post_norms;          // each block's result is normed: post_attention_norm, post_ffw_norm
    bool sum_norms;           // a LayerNorm after each block takes the place of the norm before it
    bool ungated;             // the feed-forward has no gate matrix, and the exact GELU
    bool layer_scale;         // the residual is multiplied by layer_output_scale after each layer
    bool gated_convs;         // the layers that have no KV heads have a gated convolution instead
    bool layer_inputs;        // each layer may have an input of its own, as in Gemma 4 E2B
    bool optional_post_norms; // the file has the post_norms in every layer or in none

    // Attention
    bool latent;               // MLA instead of GQA
    bool compressed;           // DeepSeek V4's attention, to a window and to pooled keys
    bool indexed;              // an indexer chooses the positions that are attended to
    bool pooled_index;         // with MLA, it chooses runs of attention.indexer.kpool positions
    bool qk_norm;              // RMSNorms of queries and keys: attn_q_norm, attn_k_norm
    bool optional_qk_norm;     // the file has those in every layer or in none
    bool qkv_biases;           // attn_q, attn_k and attn_v require biases
    bool relative_positions;   // Inkling's attention: clips, a relative bias, gates, token sinks
    bool value_norm;           // an RMSNorm of values, with no weight
    bool values_from_keys;     // the full-attention layers may all lack attn_v, and use attn_k
    bool gated_attention;      // attn_q also has the rows of a gate on each head's result
    bool head_gates;           // attn_gate has one gate for each head's result
    bool shared_caches;        // the last layers may read earlier layers' KV caches
    bool unscaled_scores;      // scores are not divided by sqrt(head_dim)
    bool sinks;                // attention sinks: attn_sinks
    bool own_window_head_dims; // sliding-window layers read key_length_swa and value_length_swa

    // RoPE
    bool no_rope;            // no layer has any
    bool adjacent_rope;      // see rope.adjacent
    bool own_window_rope;    // sliding-window layers have an unscaled RoPE, from the _swa keys
    bool rope_divisors;      // rope_freqs is required; otherwise it is used if the file has it
    bool yarn_scales_scores; // YaRN scales the whole score, not only its rotated part

    // MoE
    bool hash_layers;          // the first layers choose experts by token: ffn_gate_tid2eid
    bool unnormalised_router;  // the default of expert_weights_norm is false
    bool unrecorded_groups;    // old files may route by groups of experts without saying so
    bool choice_bias;          // any router but a softmax has exp_probs_b
    bool router_norm;          // the router has an RMSNorm of its own: ffn_gate_inp.scale
    bool scaled_router;        // the router's scores are divided by sqrt(n_embd)
    bool expert_scales;        // each expert's result has a factor: ffn_down_exps.scale
    bool shared_expert;        // the _shexp matrices, unless expert_shared_count is 0
    bool shared_expert_gate;   // the shared expert has a sigmoid gate: ffn_gate_inp_shexp
    bool dense_beside_experts; // a dense branch runs beside the experts, with separate norms
} architecture;

// These limits are far above any published model, and low enough that products of sizes fit an int.
enum {
    NETWORK_MAX_HEADS = 1024,
    NETWORK_MAX_HEAD_SIZE = 1024,
    NETWORK_MAX_EXPERTS = 4096,
    NETWORK_MAX_WIDTH = 1 << 20,
    NETWORK_MAX_VOCAB = 1 << 24,
    NETWORK_MAX_SELECTED = 1 << 16,
    LOOP_MAX_PASSES = 8,
};

INFER_PRIVATE const architecture *architecture_find(const gguf *g, infer_error *err);

// ---- The steps of loading a network, in order

// Reads the keys of the whole model. Returns the file's block_count, which includes MTP layers.
INFER_PRIVATE int network_begin(binder *b, const architecture *arch);

// Appends a block to the binder's layer, with the RMSNorm weight `norm` (or NULL) for its input.
// A layer can have any number of blocks. The result is never NULL, even after a failure.
INFER_PRIVATE residual_block *network_add(binder *b, block_kind kind, const char *norm);

// Appends the usual layer: attention, a gated convolution or, if `may_recur`, a delta net; and then
// a feed-forward. Each comes after its connection, if the model has those.
INFER_PRIVATE void network_add_layer(binder *b, const architecture *arch, bool may_recur);

// Appends all the layers, and the connection that follows them.
INFER_PRIVATE void network_add_layers(binder *b, const architecture *arch);

// Appends the LM head, without its matrix.
INFER_PRIVATE residual_block *network_add_lm_head(binder *b, const char *norm);

INFER_INLINE const char *architecture_output_norm(const architecture *arch) {
    return arch->output_norm ? arch->output_norm : "output_norm.weight";
}

// Fails if a tensor is left over, other than those of the MTP layers below `n_declared`.
INFER_PRIVATE void network_check_unused(binder *b, int n_declared);

// Builds the table of layers, once the LM head has been added. Returns whether all steps succeeded.
INFER_PRIVATE bool network_finish(binder *b);

// ---- Each of these describes one block of the binder's layer. Call network_add first.

INFER_PRIVATE attention bind_attention(binder *b, const architecture *arch);
INFER_PRIVATE delta_net bind_delta_net(binder *b, const architecture *arch);
INFER_PRIVATE feed_forward bind_feed_forward(binder *b, const architecture *arch);

// The layer's sliding window, or 0.
INFER_PRIVATE int bind_window(binder *b, const architecture *arch);

// ---- bind_sparse.c: the parts of attention that choose or pool keys

INFER_PRIVATE void bind_latent_indexer(binder *b, attention *a, const architecture *arch,
                                       int q_rank);
INFER_PRIVATE void bind_grouped_indexer(binder *b, attention *a);
INFER_PRIVATE void bind_compressed_cache(binder *b, attention *a, int ratio, int q_rank);

// ---- bind_pooling.c

// Reads how the model pools a text's hidden states, if it does.
INFER_PRIVATE void bind_text_pooling(binder *b, const architecture *arch);
INFER_PRIVATE layer_norm bind_layer_norm(binder *b, const char *stem);

// The first adds an encoder's tables to the embedding, and the second appends its head.
INFER_PRIVATE void bind_encoder_embedding(binder *b, residual_block *embedding);
INFER_PRIVATE void bind_encoder_head(binder *b);

// ---- bind_layer_input.c

// Binds the table of per-layer inputs, if the model has them, to the embedding. That must be the
// last block so far.
INFER_PRIVATE void bind_layer_input_table(binder *b, const architecture *arch, int n_tokens);

// These add to the last block, which must be the model's first after the embedding, and a layer's
// last.
INFER_PRIVATE void bind_layer_input_projection(binder *b, layer_input *l);
INFER_PRIVATE void bind_layer_input_gate(binder *b, layer_input *l);

// ---- bind_connection.c

// The layers [first, end) that run several times.
typedef struct layer_loop {
    int first, end, n_passes;
} layer_loop;

INFER_PRIVATE layer_loop bind_loop(binder *b);

// Reads the keys of the residual's streams.
INFER_PRIVATE void bind_streams(binder *b, const architecture *arch);

// Binds the table of n-grams to the embedding, which must be the last block so far.
INFER_PRIVATE void bind_ngram_table(binder *b);

// Binds the rows of such a table, whose hash is complete, and makes it the network's.
INFER_PRIVATE void bind_ngram_rows(binder *b, ngram_table *t, int width, int n_rows);

// The block that a connection makes the input of.
typedef enum connection_place {
    BEFORE_MIXER,
    BEFORE_FEED_FORWARD,
    BEFORE_LM_HEAD
} connection_place;

// Appends a connection, unless the residual is plain.
INFER_PRIVATE void network_connect(binder *b, const architecture *arch, connection_place place);

#endif
