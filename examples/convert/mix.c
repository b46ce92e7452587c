// mix.c: see mix.h. Tensors are known by their GGUF names, so that any architecture can be
// quantized. The mixes follow llama.cpp's, so that a name means a file of the same size.
#include "convert/mix.h"

#include "common/util.h"
#include "platform/platform.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const type_mix mixes[] = {
    {"f32", 0, "F32", 32},       {"f16", 1, "F16", 16},         {"bf16", 32, "BF16", 16},
    {"q8_0", 7, "Q8_0", 8.5},    {"q6_k", 18, "Q6_K", 6.7},     {"q5_k_m", 17, "Q5_K", 5.9},
    {"q4_k_m", 15, "Q4_K", 5.1}, {"iq4_xs", 30, "IQ4_XS", 4.6}, {"q4_0", 2, "Q4_0", 4.8},
};

// Patterns are those of a shell. The first that matches a matrix's name gives its role.
static const struct {
    const char *pattern;
    tensor_role role;
} roles[] = {
    {"*_norm.weight", ROLE_EXACT},
    {"*.ffn_gate_inp*", ROLE_EXACT},
    {"*conv1d*", ROLE_EXACT},
    {"*conv.weight", ROLE_EXACT},
    {"*_ape.weight", ROLE_EXACT},
    {"*_clip.weight", ROLE_EXACT},
    {"*_query.weight", ROLE_EXACT},
    {"*.attn_rel_b*", ROLE_EXACT},
    {"*position_embd*", ROLE_EXACT},
    {"*pos_embd*", ROLE_EXACT},
    {"*patch_embd*", ROLE_EXACT},
    {"token_types.*", ROLE_EXACT},
    {"cls.*", ROLE_EXACT},
    {"*altup*", ROLE_EXACT},
    {"*laurel*", ROLE_EXACT},
    {"per_layer_model_proj.*", ROLE_EXACT},
    {"*.time_mix_*[0-2].weight", ROLE_EXACT},
    {"*.time_mix_first.*", ROLE_EXACT},
    {"*.time_mix_lerp*", ROLE_EXACT},

    {"*.ssm_alpha.*", ROLE_SENSITIVE},
    {"*.ssm_beta.*", ROLE_SENSITIVE},
    {"*.ssm_ba.*", ROLE_SENSITIVE},
    {"*.ssm_[fg]_[ab].*", ROLE_SENSITIVE},
    {"*.attn_sink_proj.*", ROLE_SENSITIVE},
    {"*.indexer*", ROLE_SENSITIVE},
    {"*hc*_fn.weight", ROLE_SENSITIVE},
    {"*hc*_inject.weight", ROLE_SENSITIVE},
    {"loop_*", ROLE_SENSITIVE},

    {"*token_embd.weight", ROLE_LOOKUP},
    {"*.embed_tokens.weight", ROLE_LOOKUP},
    {"*_exps.weight", ROLE_EXPERTS},
};

typedef enum upgrade_condition {
    ALWAYS,
    IN_FIRST_LAYERS,   // the first eighth
    IN_HALF_OF_LAYERS, // the first and last eighths, and every third layer between them
    WITH_GQA,          // four or more query heads share a KV head, so V is small
    WITH_8_EXPERTS     // attention is a small part of such a model
} upgrade_condition;

// The first row that applies to a matrix gives it a wider type than the usual one.
static const struct upgrade {
    const char *mixes, *pattern; // both are patterns
    upgrade_condition condition;
    const char *type;
} upgrades[] = {
    {"*q4*", "output.weight", ALWAYS, "Q6_K"},
    {"q5_k_m", "output.weight", ALWAYS, "Q6_K"},
    {"*q[4-6]*", "*.attn_[kv].weight", WITH_8_EXPERTS, "Q8_0"},
    {"*q4_[kx]*", "*.attn_output.weight", WITH_8_EXPERTS, "Q5_K"},
    {"q?_k_m", "*.attn_v.weight", IN_HALF_OF_LAYERS, "Q6_K"},
    {"q?_k_m", "*.attn_qkv.weight", IN_HALF_OF_LAYERS, "Q6_K"},
    {"q?_k_m", "*.attn_kv_b.weight", IN_HALF_OF_LAYERS, "Q6_K"},
    {"q?_k_m", "*.ffn_down*", IN_HALF_OF_LAYERS, "Q6_K"},
    {"iq4_xs", "*.attn_v.weight", WITH_GQA, "Q5_K"},
    {"iq4_xs", "*.attn_qkv.weight", WITH_GQA, "Q5_K"},
    {"iq4_xs", "*.attn_kv_b.weight", WITH_GQA, "Q5_K"},
    {"iq4_xs", "*.ffn_down*", IN_FIRST_LAYERS, "Q5_K"},
};

static bool matches(const char *pattern, const char *name) {
    return platform_matches(pattern, name);
}

static bool is_lm_head(const model_outline *model, const char *name) {
    return strcmp(name, model->is_tied ? "token_embd.weight" : "output.weight") == 0;
}

const type_mix *mix_named(const char *name) {
    for (size_t i = 0; i < LENGTH_OF(mixes); i++)
        if (strcasecmp(name, mixes[i].name) == 0) return &mixes[i];
    return NULL;
}

void mix_describe(const type_mix *mix, metadata *m) {
    m->scope = "general";
    metadata_u32(m, "file_type", mix->file_type);
    metadata_u32(m, "quantization_version", 2);
}

tensor_role mix_role(const model_outline *model, const char *name, const uint64_t *shape) {
    if (shape[1] == 1 || !string_ends(name, ".weight")) return ROLE_EXACT;
    if (is_lm_head(model, name)) return ROLE_DENSE;
    for (size_t i = 0; i < LENGTH_OF(roles); i++)
        if (matches(roles[i].pattern, name)) return roles[i].role;
    return ROLE_DENSE;
}

static bool is_met(upgrade_condition condition, const model_outline *model, const char *name) {
    const int64_t layer = string_starts(name, "blk.") ? strtoll(name + 4, NULL, 10) : 0;
    const int64_t eighth = model->n_layers / 8;
    switch (condition) {
    case IN_FIRST_LAYERS: return layer < eighth;
    case IN_HALF_OF_LAYERS:
        return layer < eighth || layer >= 7 * model->n_layers / 8 || (layer - eighth) % 3 == 2;
    case WITH_GQA: return model->gqa >= 4;
    case WITH_8_EXPERTS: return model->n_experts == 8;
    case ALWAYS: break;
    }
    return true;
}

const encoding *mix_choose(const type_mix *mix, const model_outline *model, const char *name,
                           const uint64_t *shape) {
    const tensor_role role = mix_role(model, name, shape);
    if (role == ROLE_EXACT) return NULL;
    const char *type = role == ROLE_SENSITIVE && mix->bits < 8 ? "Q8_0" : mix->usual;
    if (is_lm_head(model, name)) name = "output.weight";
    for (const struct upgrade *u = upgrades; u < upgrades + LENGTH_OF(upgrades); u++) {
        if (role != ROLE_SENSITIVE && matches(u->mixes, mix->name) && matches(u->pattern, name) &&
            is_met(u->condition, model, name)) {
            type = u->type;
            break;
        }
    }
    return encoding_for_rows(encoding_named(type), shape[0]);
}
