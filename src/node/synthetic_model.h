// synthetic_model.h: a made-up model, for checking a device with no file at hand. Its tensors are
// invented as the architecture asks for them, and filled with seeded random weights when they are
// fetched.
#ifndef INFER_SYNTHETIC_MODEL_H
#define INFER_SYNTHETIC_MODEL_H

#include "model/network.h"

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): this order reads best in tables
typedef struct synthetic_shape {
    const char *architecture;
    const char *keys;     // "key=number ...", without the architecture's prefix
    const char *optional; // the biases and other optional tensors that exist: " name ... "
    int n_vocab;
    struct {
        const char *part; // of a matrix's name; the last is "", which matches any
        format_id id;
    } formats[8];
    int norm_size; // of attn_q_norm, if it is listed as optional
    const char *cache_types[2];
} synthetic_shape;

// The network lives in the arena, which must stay in place.
INFER_PRIVATE network *synthetic_new(const synthetic_shape *shape, arena *a, infer_error *err);

#endif
