// architecture.c: the architectures, one to a row.
#include "model/architecture.h"

// What the Qwen models with delta nets have in common.
#define ARCHITECTURE_QWEN_HYBRID                                                                   \
    .feed_forward_norm = "post_attention_norm.weight",                                             \
    .keys = "rope.freq_base rope.dimension_count", .delta_nets = true, .qk_norm = true,            \
    .gated_attention = true, .shared_expert = true, .shared_expert_gate = true

// What the models that follow DeepSeek V3 (MLA and MoE) have in common.
#define ARCHITECTURE_DEEPSEEK                                                                      \
    .feed_forward_norm = "ffn_norm.weight", .keys = "rope.freq_base rope.dimension_count",         \
    .router_keys = "expert_weights_scale expert_shared_count", .latent = true,                     \
    .adjacent_rope = true, .yarn_scales_scores = true, .sigmoid_router = true,                     \
    .unnormalised_router = true, .choice_bias = true, .shared_expert = true

static const architecture architecture_table[] = {
    {.name = "llama", .feed_forward_norm = "ffn_norm.weight", .adjacent_rope = true},
    {.name = "qwen3",
     .feed_forward_norm = "ffn_norm.weight",
     .keys = "rope.freq_base",
     .qk_norm = true},
    {.name = "qwen3moe",
     .feed_forward_norm = "ffn_norm.weight",
     .keys = "rope.freq_base",
     .qk_norm = true},
    {.name = "qwen3next", ARCHITECTURE_QWEN_HYBRID},
    {.name = "qwen35", ARCHITECTURE_QWEN_HYBRID, .tiled_value_heads = true},
    {.name = "qwen35moe", ARCHITECTURE_QWEN_HYBRID, .tiled_value_heads = true},
    {.name = "minimax-m2",
     .feed_forward_norm = "ffn_norm.weight",
     .keys = "rope.freq_base rope.dimension_count",
     .untied_output = true,
     .qk_norm = true,
     .sigmoid_router = true,
     .choice_bias = true},
    {.name = "deepseek2", ARCHITECTURE_DEEPSEEK, .unrecorded_groups = true},
    {.name = "glm-dsa", ARCHITECTURE_DEEPSEEK, .indexed = true},
    {.name = "gemma4",
     .feed_forward_norm = "ffn_norm.weight",
     .activation = ACTIVATION_GELU,
     .keys = "rope.freq_base rope.freq_base_swa attention.sliding_window_pattern "
             "final_logit_softcapping",
     .scaled_embedding = true,
     .post_norms = true,
     .layer_scale = true,
     .qk_norm = true,
     .value_norm = true,
     .values_from_keys = true,
     .unscaled_scores = true,
     .window_period = 6,
     .own_window_head_dims = true,
     .own_window_rope = true,
     .rope_divisors = true,
     .router_norm = true,
     .scaled_router = true,
     .expert_scales = true,
     .dense_beside_experts = true},
    {.name = "gpt-oss",
     .feed_forward_norm = "post_attention_norm.weight",
     .activation = ACTIVATION_CLAMPED,
     .keys = "rope.freq_base rope.scaling.type",
     .untied_output = true,
     .biases = true,
     .sinks = true,
     .window_period = 2},
    {.name = "smollm3",
     .feed_forward_norm = "ffn_norm.weight",
     .keys = "rope.freq_base",
     .adjacent_rope = true,
     .no_rope_period = 4},
};

#undef ARCHITECTURE_QWEN_HYBRID
#undef ARCHITECTURE_DEEPSEEK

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
