// bind_feed_forward.c: describes a feed-forward block: dense, a mixture of experts (MoE), or both.
#include "model/architecture.h"

static glu bind_glu(binder *b, const architecture *arch, const char *suffix, int size,
                    int n_experts) {
    char gate[32], up[32], both[32], down[32];
    snprintf(gate, sizeof gate, "ffn_gate%s", suffix);
    snprintf(up, sizeof up, "ffn_up%s", suffix);
    snprintf(both, sizeof both, "ffn_gate_up%s", suffix);
    snprintf(down, sizeof down, "ffn_down%s", suffix);
    int n_embd = b->net->n_embd;
    glu g = {0};
    if (arch->ungated) {
        g.up = bind_matrix(b, up, n_embd, size);
    } else if (bind_find(b, both)) {
        g.gate =
            bind_rows(b, both, n_embd, 2 * size, n_experts, (row_view){0, size, 2 * size}, size);
        g.up =
            bind_rows(b, both, n_embd, 2 * size, n_experts, (row_view){size, size, 2 * size}, size);
    } else {
        g.gate = bind_experts(b, gate, n_embd, size, n_experts);
        g.up = bind_experts(b, up, n_embd, size, n_experts);
    }
    g.down = bind_experts(b, down, size, n_embd, n_experts);
    const weight *const all[] = {g.gate, g.up, g.down};
    bind_require_biases(b, all, 3, arch->biases);
    return g;
}

// The hidden width of a feed-forward: `key`, or feed_forward_length if `key` is absent or 0.
static int bind_width(binder *b, const char *key) {
    int size = bind_int(b, key, 0, NETWORK_MAX_WIDTH, 0);
    return size ? size : bind_int(b, "feed_forward_length", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
}

// Converters did not always record groups of experts. Of the models from that time, DeepSeek V3 and
// R1 have groups, and are known by their vocabulary or their 256 experts. Kimi K2 has none.
static bool bind_has_expert_groups(binder *b, const architecture *arch, int n_experts) {
    enum { DEEPSEEK_V3_EXPERTS = 256 };
    int n_used = max_int(bind_int(b, "expert_group_used_count", 0, INT_MAX, 1), 1);
    if (bind_key(b, "expert_group_count"))
        return bind_int(b, "expert_group_count", 0, INT_MAX, BIND_REQUIRED) > n_used;
    const char *pre = "";
    gguf_get_string(b->gguf, "tokenizer.ggml.pre", &pre, NULL);
    bool is_deepseek_v3 = strcmp(pre, "deepseek-v3") == 0 ||
                          (n_experts == DEEPSEEK_V3_EXPERTS && strcmp(pre, "kimi-k2") != 0);
    return n_used > 1 || (arch->unrecorded_groups && is_deepseek_v3);
}

static void bind_router(binder *b, feed_forward *f, const architecture *arch) {
    // The values of expert_gating_func. The fourth is a softmax of the chosen experts alone.
    const gating gatings[] = {arch->gating, GATING_SOFTMAX, GATING_SIGMOID, GATING_SOFTMAX,
                              GATING_SQRT_SOFTPLUS};
    int n_embd = b->net->n_embd;
    f->n_used =
        bind_int(b, "expert_used_count", 1, min_int(f->n_experts, MAX_EXPERTS_USED), BIND_REQUIRED);
    double scale = bind_real(b, "expert_weights_scale", 0);
    f->routed_scale = scale == 0 ? 1 : (float)scale;
    f->gating = gatings[bind_int(b, "expert_gating_func", 0, COUNT_OF(gatings) - 1, 0)];
    bind_require(
        b, bind_int(b, "expert_weights_norm", 0, 1, !arch->unnormalised_router),
        INFER_ERROR_UNSUPPORTED,
        "experts whose weights are not renormalised, as in DeepSeek V2, are not supported");
    bind_require(b, !bind_has_expert_groups(b, arch, f->n_experts), INFER_ERROR_UNSUPPORTED,
                 "routing by groups of experts, as in DeepSeek V3 and R1, is not supported");
    bind_require_keys(b, arch->router_keys);
    f->router = bind_matrix(b, "ffn_gate_inp", n_embd, f->n_experts);
    bind_require_biases(b, &f->router, 1, arch->biases);
    if (arch->router_norm) f->router_norm = bind_vector(b, "ffn_gate_inp.scale", n_embd);
    f->score_scale = arch->scaled_router ? 1 / sqrtf((float)n_embd) : 1;
    if (arch->expert_scales) f->expert_scales = bind_vector(b, "ffn_down_exps.scale", f->n_experts);
    if (arch->hash_layers &&
        b->layer < bind_int(b, "hash_layer_count", 0, NETWORK_MAX_LAYERS, BIND_REQUIRED)) {
        bind_require(b, f->gating != GATING_SOFTMAX, INFER_ERROR_UNSUPPORTED,
                     "hash routing with a softmax router is not supported");
        f->token_experts = bind_integers(b, "ffn_gate_tid2eid", f->n_used, b->net->n_vocab);
        b->net->routes_by_token = true;
    } else if (arch->choice_bias && f->gating != GATING_SOFTMAX) {
        f->choice_bias = bind_vector(b, "exp_probs_b.bias", f->n_experts);
    }
}

static void bind_activation_limits(binder *b, feed_forward *f) {
    if (f->activation == ACTIVATION_CAPPED) {
        f->gate_limit = (float)bind_real_within(b, "activation.situ_beta", 1e-3, 1e6);
        f->up_limit = (float)bind_real_within(b, "activation.situ_linear_beta", 1e-3, 1e6);
    } else if (f->activation == ACTIVATION_LIMITED) {
        const double limit = bind_real_within(b, "swiglu_clamp_exp", 1e-3, 1e30);
        bind_require(b, bind_real(b, "swiglu_clamp_shexp", limit) == limit, INFER_ERROR_UNSUPPORTED,
                     "the shared expert is clamped differently from the others");
        f->gate_limit = f->up_limit = (float)limit;
    }
}

// A file gives either the number of shared experts, each as wide as a routed one, or their width.
static void bind_shared_expert(binder *b, feed_forward *f, const architecture *arch) {
    int n_shared = bind_int(b, "expert_shared_count", 0, 64, 0);
    if (n_shared == 0 && bind_key(b, "expert_shared_count")) return;
    int size = n_shared ? min_int(n_shared * bind_width(b, "expert_feed_forward_length"),
                                  NETWORK_MAX_WIDTH)
                        : bind_width(b, "expert_shared_feed_forward_length");
    f->dense = bind_glu(b, arch, "_shexp", size, 1);
    if (arch->shared_expert_gate)
        f->dense_gate = bind_matrix(b, "ffn_gate_inp_shexp", b->net->n_embd, 1);
}

feed_forward bind_feed_forward(binder *b, const architecture *arch) {
    int n_embd = b->net->n_embd;
    feed_forward f = {.activation = arch->activation};
    if (WITH_LARGE_MODELS) bind_activation_limits(b, &f);
    if (b->layer >= bind_int(b, "leading_dense_block_count", 0, NETWORK_MAX_LAYERS, 0))
        f.n_experts = bind_int(b, "expert_count", 0, arch->ungated ? 0 : NETWORK_MAX_EXPERTS, 0);
    bind_require(b, WITH_LARGE_MODELS || f.n_experts == 0, INFER_ERROR_UNSUPPORTED,
                 LEFT_OUT("mixture of experts"));
    if (!WITH_LARGE_MODELS || f.n_experts == 0) {
        f.dense = bind_glu(b, arch, "", bind_width(b, "feed_forward_length"), 1);
        return f;
    }
    bind_router(b, &f, arch);
    f.routed = bind_glu(b, arch, "_exps", bind_width(b, "expert_feed_forward_length"), f.n_experts);
    if (f.expert_scales && f.routed.down) // the routing weights already have these factors
        b->net->weights[f.routed.down->id].scales = NULL;
    if (arch->shared_expert) bind_shared_expert(b, &f, arch);
    if (arch->dense_beside_experts) {
        f.routed_norm = bind_vector(b, "pre_ffw_norm_2.weight", n_embd);
        f.dense = bind_glu(b, arch, "", bind_width(b, "feed_forward_length"), 1);
        f.dense_out_norm = bind_vector(b, "post_ffw_norm_1.weight", n_embd);
        f.routed_out_norm = bind_vector(b, "post_ffw_norm_2.weight", n_embd);
    }
    return f;
}
