// architecture.h: what an architecture's files do not say. The metadata and the tensors that are
// present decide the rest.
#ifndef INFER_ARCHITECTURE_H
#define INFER_ARCHITECTURE_H

#include "model/binder.h"

typedef struct architecture {
    const char *name;
    const char *feed_forward_norm;
    activation activation;
    bool adjacent_rope;
    bool qk_norm;
    bool hybrid; // delta nets, between attention blocks whose output is gated
    bool tiled_value_heads;
    bool latent, indexed;
    bool sigmoid_router;    // unless the file says otherwise
    int window_period;      // every nth layer sees all positions, and the others a window
    bool own_window_shapes; // which have their own head size and RoPE
    bool unit_scale; // scales the embedding up and norms the values, and leaves scores unscaled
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

// The steps of loading a network. The first returns how many layers the file declares, and the last
// checks that no tensor is left over but those of the draft layers among them.
INFER_PRIVATE int network_begin(binder *b);
INFER_PRIVATE residual_block *network_add(binder *b, block_kind kind, const char *norm);
INFER_PRIVATE void network_add_layer(binder *b, const architecture *arch, bool may_recur);
INFER_PRIVATE void network_check_unused(binder *b, int n_declared);

// The blocks of the binder's layer.
INFER_PRIVATE attention bind_attention(binder *b, const architecture *arch);
INFER_PRIVATE delta_net bind_delta_net(binder *b, const architecture *arch);
INFER_PRIVATE feed_forward bind_feed_forward(binder *b, const architecture *arch);

#endif
