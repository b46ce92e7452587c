// architecture.c: the architectures, one to a row.
#include "model/architecture.h"

static const architecture architecture_table[] = {
    {"llama", "ffn_norm.weight", .adjacent_rope = true},
    {"qwen3", "ffn_norm.weight", .qk_norm = true},
    {"qwen3moe", "ffn_norm.weight", .qk_norm = true},
    {"qwen3next", "post_attention_norm.weight", .qk_norm = true, .hybrid = true},
    {"qwen35", "post_attention_norm.weight", .qk_norm = true, .hybrid = true,
     .tiled_value_heads = true},
    {"qwen35moe", "post_attention_norm.weight", .qk_norm = true, .hybrid = true,
     .tiled_value_heads = true},
    {"minimax-m2", "ffn_norm.weight", .qk_norm = true, .sigmoid_router = true},
    {"deepseek2", "ffn_norm.weight", .adjacent_rope = true, .latent = true},
    {"glm-dsa", "ffn_norm.weight", .adjacent_rope = true, .latent = true, .indexed = true,
     .sigmoid_router = true},
    {"gemma4", "ffn_norm.weight", ACTIVATION_GELU, .qk_norm = true, .window_period = 6,
     .own_window_shapes = true, .unit_scale = true},
    {"gpt-oss", "post_attention_norm.weight", ACTIVATION_CLAMPED, .window_period = 2},
};

const architecture *architecture_find(const gguf *g, infer_error *err) {
    const char *name = "";
    char known[256] = "";
    if (!gguf_get_string(g, "general.architecture", &name, err)) return NULL;
    for (int i = 0; i < COUNT_OF(architecture_table); i++) {
        if (strcmp(name, architecture_table[i].name) == 0) return &architecture_table[i];
        list_append(known, sizeof known, architecture_table[i].name);
    }
    error_set(err, INFER_ERROR_UNSUPPORTED, "architecture '%.80s' is not one of %s", name, known);
    return NULL;
}
