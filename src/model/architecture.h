// architecture.h: what an architecture's files do not say, and what they must hold. A file that
// lacks a tensor or a key would still run, to wrong logits, so the row decides and not the file.
#ifndef INFER_ARCHITECTURE_H
#define INFER_ARCHITECTURE_H

#include "model/binder.h"

// Each flag has one effect. The tensors that a flag names are needed in every layer.
typedef struct architecture {
    const char *name;
    const char *feed_forward_norm;

    // Keys that its files always have, and whose defaults would be wrong for it, between spaces.
    const char *keys;
    const char *router_keys; // the same, for a model with experts

    activation activation;
    int window_period; // every nth layer sees all positions, and the others a window

    // The whole model
    bool scaled_embedding; // by the square root of the width
    bool untied_output;    // output; without this flag, a file that lacks it uses token_embd
    bool biases;           // on attention's projections, the router and the feed-forward

    // A layer
    bool delta_nets;        // most layers have one in place of attention
    bool tiled_value_heads; // in those; see delta_net
    bool post_norms;        // each block's result is normed: post_attention_norm, post_ffw_norm
    bool layer_scale;       // layer_output_scale

    // Attention
    bool latent;            // MLA, not GQA
    bool indexed;           // an indexer chooses the positions that MLA sees
    bool qk_norm;           // attn_q_norm, attn_k_norm
    bool value_norm;        // an RMS norm with no weight
    bool values_from_keys;  // the layers that have no window may all lack attn_v
    bool gated_attention;   // attn_q also has the rows of a gate on each head's result
    bool unscaled_scores;   // they are not divided by the square root of the head size
    bool sinks;             // attn_sinks
    bool own_window_shapes; // windowed layers read the keys that end in _swa

    // RoPE
    bool adjacent_rope;      // see rope
    bool rope_divisors;      // rope_freqs; without this flag, it is used if the file has it
    bool yarn_scales_scores; // YaRN scales the whole score, not only its rotated part

    // Experts
    bool sigmoid_router;       // unless expert_gating_func says otherwise
    bool unnormalised_router;  // unless expert_weights_norm says otherwise
    bool unrecorded_groups;    // old files may route by groups of experts without saying so
    bool choice_bias;          // exp_probs_b, with a sigmoid router
    bool router_norm;          // ffn_gate_inp.scale
    bool expert_scales;        // ffn_down_exps.scale
    bool shared_expert;        // the _shexp matrices, unless expert_shared_count is 0
    bool shared_expert_gate;   // ffn_gate_inp_shexp
    bool dense_beside_experts; // a dense branch runs beside them, and each has its own norms
} architecture;

// Far above any published model, and low enough that products of sizes fit an int.
enum {
    NETWORK_MAX_HEADS = 1024,
    NETWORK_MAX_HEAD_SIZE = 1024,
    NETWORK_MAX_EXPERTS = 4096,
    NETWORK_MAX_WIDTH = 1 << 20,
    NETWORK_MAX_VOCAB = 1 << 24,
    NETWORK_MAX_SELECTED = 1 << 16,
};

INFER_PRIVATE const architecture *architecture_find(const gguf *g, infer_error *err);

// ---- The steps of loading a network, in order

// Reads the keys of the whole model. Returns the file's block_count, which includes MTP layers.
INFER_PRIVATE int network_begin(binder *b, const architecture *arch);

// Appends a block to the binder's layer, with the RMSNorm weight `norm` (or NULL) for its input.
// A layer can have any number of blocks. The result is never NULL, even after a failure.
INFER_PRIVATE residual_block *network_add(binder *b, block_kind kind, const char *norm);

// Appends the usual layer: attention or, if `may_recur`, a delta net; and then a feed-forward.
INFER_PRIVATE void network_add_layer(binder *b, const architecture *arch, bool may_recur);

// Fails if a tensor is left over, other than those of the MTP layers below `n_declared`.
INFER_PRIVATE void network_check_unused(binder *b, int n_declared);

// Builds the table of layers, once the LM head has been added. Returns whether all steps succeeded.
INFER_PRIVATE bool network_finish(binder *b);

// The blocks of the binder's layer.
INFER_PRIVATE attention bind_attention(binder *b, const architecture *arch);
INFER_PRIVATE delta_net bind_delta_net(binder *b, const architecture *arch);
INFER_PRIVATE feed_forward bind_feed_forward(binder *b, const architecture *arch);

#endif
