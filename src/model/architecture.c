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
    .adjacent_rope = true, .yarn_scales_scores = true, .gating = GATING_SIGMOID,                   \
    .unnormalised_router = true, .choice_bias = true, .shared_expert = true

// Published files spell this architecture's name in two ways.
#define ARCHITECTURE_GLM5_NEXT                                                                     \
    .feed_forward_norm = "ffn_norm.weight", .keys = "leading_dense_block_count",                   \
    .router_keys = "expert_weights_scale expert_shared_count", .residual = RESIDUAL_SINKHORN,      \
    .activation = ACTIVATION_LIMITED, .gating = GATING_SIGMOID, .untied_output = true,             \
    .delta_nets = true, .sigmoid_delta_gate = true, .channel_decay = true, .latent = true,         \
    .indexed = true, .pooled_index = true, .no_rope = true, .choice_bias = true,                   \
    .shared_expert = true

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
     .gating = GATING_SIGMOID,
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
     .layer_inputs = true,
     .shared_caches = true,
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
    {.name = "bert",
     .encoder = true,
     .biases = true,
     .sum_norms = true,
     .ungated = true,
     .no_rope = true},
    {.name = "qwen4exp",
     .keys = "rope.freq_base rope.dimension_count",
     .residual = RESIDUAL_GATED,
     .untied_output = true,
     .delta_nets = true,
     .tiled_value_heads = true,
     .sigmoid_delta_gate = true,
     .indexed = true,
     .qk_norm = true,
     .gated_attention = true,
     .shared_expert = true,
     .shared_expert_gate = true},
    {.name = "deepseek4",
     .feed_forward_norm = "ffn_norm.weight",
     .keys = "rope.freq_base rope.dimension_count rope.scaling.type",
     .router_keys = "expert_weights_scale expert_shared_count",
     .residual = RESIDUAL_SINKHORN,
     .activation = ACTIVATION_LIMITED,
     .gating = GATING_SQRT_SOFTPLUS,
     .untied_output = true,
     .mixed_head = true,
     .miscounts_mtp = true,
     .compressed = true,
     .adjacent_rope = true,
     .hash_layers = true,
     .choice_bias = true,
     .shared_expert = true},
    {.name = "glm5-next", ARCHITECTURE_GLM5_NEXT},
    {.name = "glm5next", ARCHITECTURE_GLM5_NEXT},
    {.name = "inkling2_loop",
     .feed_forward_norm = "ffn_norm.weight",
     .keys = "attention.sliding_window_pattern final_logit_softcapping vocab_size_unpadded",
     .router_keys = "expert_weights_scale",
     .residual = RESIDUAL_DEPTH,
     .activation = ACTIVATION_CAPPED,
     .gating = GATING_SIGMOID,
     .window_period = 6,
     .untied_output = true,
     .normed_embedding = true,
     .short_convs = true,
     .value_norm = true,
     .relative_positions = true,
     .own_window_head_dims = true,
     .no_rope = true,
     .choice_bias = true},
    {.name = "glm4moe",
     .feed_forward_norm = "post_attention_norm.weight",
     .keys = "rope.freq_base rope.dimension_count",
     .router_keys = "expert_weights_scale expert_shared_count",
     .gating = GATING_SIGMOID,
     .untied_output = true,
     .optional_qk_norm = true,
     .qkv_biases = true,
     .choice_bias = true,
     .shared_expert = true},
    {.name = "qwen2",
     .feed_forward_norm = "ffn_norm.weight",
     .keys = "rope.freq_base",
     .qkv_biases = true},
    {.name = "lfm2",
     .feed_forward_norm = "ffn_norm.weight",
     .output_norm = "token_embd_norm.weight",
     .keys = "rope.freq_base",
     .gated_convs = true,
     .qk_norm = true},
    {.name = "lfm3",
     .feed_forward_norm = "ffn_norm.weight",
     .keys = "rope.freq_base rope.freq_base_swa attention.sliding_window_pattern",
     .window_period = NETWORK_MAX_LAYERS,
     .gated_convs = true,
     .optional_post_norms = true,
     .qk_norm = true,
     .head_gates = true,
     .own_window_rope = true,
     .rope_divisors = true},
};

#undef ARCHITECTURE_QWEN_HYBRID
#undef ARCHITECTURE_DEEPSEEK
#undef ARCHITECTURE_GLM5_NEXT

// Every flag whose code is behind WITH_LARGE_MODELS must be here. Experts are refused by the
// binder.
static bool architecture_is_built(const architecture *a) {
    const bool has_limits = a->activation == ACTIVATION_CLAMPED ||
                            a->activation == ACTIVATION_LIMITED ||
                            a->activation == ACTIVATION_CAPPED;
    const bool has_rare_mixers = a->latent || a->compressed || a->indexed || a->short_convs ||
                                 a->relative_positions || a->channel_decay;
    return (a->residual == RESIDUAL_PLAIN && !has_limits && !has_rare_mixers) || WITH_LARGE_MODELS;
}

const architecture *architecture_find(const gguf *g, infer_error *err) {
    const char *name = "";
    char known[256] = "";
    if (!gguf_get_string(g, "general.architecture", &name, err)) return NULL;
    for (int i = 0; i < COUNT_OF(architecture_table); i++) {
        const architecture *a = &architecture_table[i];
        if (strcmp(name, a->name) != 0) {
            if (architecture_is_built(a)) list_append(known, sizeof known, a->name);
            continue;
        }
        if (architecture_is_built(a)) return a;
        error_set(err, INFER_ERROR_UNSUPPORTED, LEFT_OUT("architecture %s"), name);
        return NULL;
    }
    error_set(err, INFER_ERROR_UNSUPPORTED, "architecture '%.80s' is not one of %s", name, known);
    return NULL;
}
