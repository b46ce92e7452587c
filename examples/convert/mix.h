// mix.h: which type each tensor gets. A name such as Q4_K_M stands for a mix of types: one for most
// matrices, and wider ones where an error costs the most.
#ifndef MIX_H
#define MIX_H

#include "convert/encoding.h"
#include "convert/metadata.h"

#define MIX_NAMES "bf16, f16, f32, q8_0, q6_k, q5_k_m, q4_k_m, iq4_xs or q4_0"

typedef struct type_mix {
    const char *name;
    uint32_t file_type; // GGUF's general.file_type
    const char *usual;  // the encoding of most matrices
    double bits;        // for each weight of a typical model, rounded up
} type_mix;

// What the choice of types needs to know of a model.
typedef struct model_outline {
    int64_t n_layers;
    int64_t n_experts;
    int64_t gqa;  // query heads for each KV head
    bool is_tied; // the embedding is also the LM head
} model_outline;

typedef enum tensor_role {
    ROLE_EXACT,     // norms, biases, routers, convolutions and tables of constants
    ROLE_SENSITIVE, // small matrices that drive gates or choose keys
    ROLE_LOOKUP,    // embeddings, of which a token reads only a few rows
    ROLE_EXPERTS,   // routed experts
    ROLE_DENSE,     // the other matrices, which every token reads whole
} tensor_role;

// Finds a mix by name, ignoring case. Returns NULL if there is none.
const type_mix *mix_named(const char *name);

// Writes the keys that name a file's type.
void mix_describe(const type_mix *mix, metadata *m);

// `shape` has the length of a row first, and at least two sizes.
tensor_role mix_role(const model_outline *model, const char *name, const uint64_t *shape);

// Returns NULL for a tensor that is to stay exact.
const encoding *mix_choose(const type_mix *mix, const model_outline *model, const char *name,
                           const uint64_t *shape);

#endif
