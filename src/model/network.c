// network.c: the architectures. Each is one row of what its files do not say; the metadata and the
// tensors that are present decide the rest.
#include "model/binder.h"

typedef struct architecture {
    const char *name;
    const char *feed_forward_norm;
    bool adjacent_rope;
    bool qk_norm;
    bool hybrid; // delta nets, between attention blocks whose output is gated
    bool tiled_value_heads;
} architecture;

static const architecture network_architectures[] = {
    {"llama", "ffn_norm.weight", .adjacent_rope = true},
    {"qwen3", "ffn_norm.weight", .qk_norm = true},
    {"qwen3moe", "ffn_norm.weight", .qk_norm = true},
    {"qwen3next", "post_attention_norm.weight", .qk_norm = true, .hybrid = true},
    {"qwen35", "post_attention_norm.weight", .qk_norm = true, .hybrid = true,
     .tiled_value_heads = true},
    {"qwen35moe", "post_attention_norm.weight", .qk_norm = true, .hybrid = true,
     .tiled_value_heads = true},
};

// Far above any published model, and low enough that products of sizes fit an int.
enum {
    NETWORK_MAX_HEADS = 1024,
    NETWORK_MAX_HEAD_SIZE = 1024,
    NETWORK_MAX_EXPERTS = 4096,
    NETWORK_MAX_WIDTH = 1 << 20,
    NETWORK_MAX_VOCAB = 1 << 24,
};

// ---- Rotary position embedding

// The pair that turns `n_turns` times within the original context.
static double network_yarn_pair(int n_pairs, double base, double context, double n_turns) {
    return n_pairs * log(context / (2 * M_PI * n_turns)) / log(base);
}

static void network_scale_rope(binder *b, rope *r, double *frequencies, double base) {
    const char *type = bind_string(b, "rope.scaling.type", "linear");
    double factor = bind_real(b, "rope.scaling.factor", bind_real(b, "rope.scale_linear", 0));
    bool is_yarn = strcmp(type, "yarn") == 0, is_none = strcmp(type, "none") == 0;
    bind_require(b, is_yarn || is_none || strcmp(type, "linear") == 0, INFER_ERROR_UNSUPPORTED,
                 "RoPE scaling '%.40s' is not one of none, linear, yarn", type);
    r->magnitude = bind_real(b, "rope.scaling.attn_factor", 1);
    if (is_none || factor == 0) return;
    double context = bind_real(b, "rope.scaling.original_context_length", b->net->n_ctx_train);
    double fast = bind_real(b, "rope.scaling.yarn_beta_fast", 32);
    double slow = bind_real(b, "rope.scaling.yarn_beta_slow", 1);
    double low = fmax(floor(network_yarn_pair(r->n_pairs, base, context, fast)), 0);
    double high =
        fmin(ceil(network_yarn_pair(r->n_pairs, base, context, slow)), 2 * r->n_pairs - 1);
    for (int i = 0; i < r->n_pairs; i++) {
        double ramp = is_yarn ? fmin(fmax((i - low) / fmax(high - low, 1e-3), 0), 1) : 1;
        frequencies[i] *= 1 - ramp + ramp / factor;
    }
    if (is_yarn && factor > 1) r->magnitude *= 1 + 0.1 * log(factor);
}

static rope network_rope(binder *b, const architecture *arch, int head_size) {
    int n_rotated = bind_int(b, "rope.dimension_count", 2, head_size, head_size);
    double base = bind_real(b, "rope.freq_base", 1e4);
    bind_require(b, n_rotated % 2 == 0 && base > 1, INFER_ERROR_FORMAT,
                 "RoPE over %d dimensions with base %g is impossible", n_rotated, base);
    const gguf_value *sections = bind_key(b, "rope.dimension_sections");
    bind_require(b, !sections || sections->count == 4, INFER_ERROR_UNSUPPORTED,
                 "rope.dimension_sections does not have 4 items, as in Ollama's own conversions, "
                 "whose layout differs; use a GGUF made for llama.cpp");
    rope r = {.n_pairs = n_rotated / 2, .adjacent = arch->adjacent_rope};
    const float *divisors =
        bind_find(b, "rope_freqs") ? bind_values(b, "rope_freqs", r.n_pairs) : NULL;
    double *frequencies =
        b->failed ? NULL : arena_alloc(b->arena, (size_t)r.n_pairs, sizeof *frequencies, b->err);
    b->failed = !frequencies;
    if (b->failed) return r;
    for (int i = 0; i < r.n_pairs; i++)
        frequencies[i] = pow(base, -(double)i / r.n_pairs) / (divisors ? divisors[i] : 1);
    network_scale_rope(b, &r, frequencies, base);
    r.frequencies = frequencies;
    return r;
}

// ---- Blocks

static attention network_attention(binder *b, const architecture *arch) {
    int width = b->net->width;
    attention a = {.n_heads =
                       bind_int(b, "attention.head_count", 1, NETWORK_MAX_HEADS, BIND_REQUIRED)};
    a.n_kv_heads = bind_int(b, "attention.head_count_kv", 1, a.n_heads, a.n_heads);
    int usual_size = min_int(max_int(width / a.n_heads, 1), NETWORK_MAX_HEAD_SIZE);
    a.key_size = bind_int(b, "attention.key_length", 1, NETWORK_MAX_HEAD_SIZE, usual_size);
    a.value_size = bind_int(b, "attention.value_length", 1, NETWORK_MAX_HEAD_SIZE, usual_size);
    bind_require(b, a.n_heads % a.n_kv_heads == 0, INFER_ERROR_FORMAT,
                 "%d query heads cannot share %d KV heads", a.n_heads, a.n_kv_heads);
    int d = a.key_size, n_q = a.n_heads * d, n_k = a.n_kv_heads * d;
    int n_v = a.n_kv_heads * a.value_size, n_all = n_q + n_k + n_v;
    if (!arch->hybrid && bind_find(b, "attn_qkv")) {
        a.q = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){0, n_q, 0}, n_q);
        a.k = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){n_q, n_k, 0}, n_k);
        a.v = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){n_q + n_k, n_v, 0}, n_v);
    } else {
        if (arch->hybrid) { // each head has its query rows, then its gate rows
            a.q = bind_rows(b, "attn_q", width, 2 * n_q, 1, (row_view){0, d, 2 * d}, n_q);
            a.gate = bind_rows(b, "attn_q", width, 2 * n_q, 1, (row_view){d, d, 2 * d}, n_q);
            bind_require(b, a.value_size == d, INFER_ERROR_FORMAT,
                         "gated heads need keys and values of one size, not %d and %d", d,
                         a.value_size);
        } else {
            a.q = bind_linear(b, "attn_q", width, n_q);
        }
        a.k = bind_linear(b, "attn_k", width, n_k);
        a.v = bind_linear(b, "attn_v", width, n_v);
    }
    a.out = bind_linear(b, "attn_output", a.n_heads * a.value_size, width);
    if (arch->qk_norm) {
        a.q_norm = bind_vector(b, "attn_q_norm.weight", d);
        a.k_norm = bind_vector(b, "attn_k_norm.weight", d);
    }
    bind_require(b, 2 * b->net->rope.n_pairs <= d, INFER_ERROR_FORMAT,
                 "heads of %d are narrower than RoPE", d);
    int layer = b->layer;
    b->layer = -1;
    if (!b->net->rope.frequencies) b->net->rope = network_rope(b, arch, d);
    b->layer = layer;
    return a;
}

static void network_delta_inputs(binder *b, delta_net *d) {
    int width = b->net->width, n = d->head_size, n_heads = d->n_value_heads;
    int n_k = d->n_key_heads * n, n_v = n_heads * n, n_all = 2 * n_k + n_v;
    int group = n_heads / d->n_key_heads, run = group * n;
    if (bind_find(b, "ssm_in")) { // each key head has its q, k, v and gate rows
        int stride = 2 * n + 2 * run, n_rows = n_all + n_v;
        d->q = bind_rows(b, "ssm_in", width, n_rows, 1, (row_view){0, n, stride}, n_k);
        d->k = bind_rows(b, "ssm_in", width, n_rows, 1, (row_view){n, n, stride}, n_k);
        d->v = bind_rows(b, "ssm_in", width, n_rows, 1, (row_view){2 * n, run, stride}, n_v);
        d->gate =
            bind_rows(b, "ssm_in", width, n_rows, 1, (row_view){2 * n + run, run, stride}, n_v);
    } else {
        d->q = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){0, n_k, 0}, n_k);
        d->k = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){n_k, n_k, 0}, n_k);
        d->v = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){2 * n_k, n_v, 0}, n_v);
        d->gate = bind_linear(b, "attn_gate", width, n_v);
    }
    if (bind_find(b, "ssm_ba")) { // each key head has its beta rows, then its alpha rows
        row_view betas = {0, group, 2 * group}, alphas = {group, group, 2 * group};
        d->beta = bind_rows(b, "ssm_ba", width, 2 * n_heads, 1, betas, n_heads);
        d->alpha = bind_rows(b, "ssm_ba", width, 2 * n_heads, 1, alphas, n_heads);
    } else {
        d->beta = bind_linear(b, "ssm_beta", width, n_heads);
        d->alpha = bind_linear(b, "ssm_alpha", width, n_heads);
    }
    for (int i = 0; i < CONV_TAPS; i++)
        d->taps[i] = bind_column(b, "ssm_conv1d", CONV_TAPS, n_all, i);
}

static delta_net network_delta_net(binder *b, const architecture *arch) {
    delta_net d = {.tiled = arch->tiled_value_heads};
    d.n_value_heads = bind_int(b, "ssm.time_step_rank", 1, NETWORK_MAX_HEADS, BIND_REQUIRED);
    d.n_key_heads = bind_int(b, "ssm.group_count", 1, d.n_value_heads, BIND_REQUIRED);
    d.head_size = bind_int(b, "ssm.state_size", 1, NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    int n_values = d.n_value_heads * d.head_size;
    bind_int(b, "ssm.inner_size", n_values, n_values, n_values);
    bind_int(b, "ssm.conv_kernel", CONV_TAPS, CONV_TAPS, CONV_TAPS);
    bind_require(b, d.n_value_heads % d.n_key_heads == 0, INFER_ERROR_FORMAT,
                 "%d value heads cannot share %d key heads", d.n_value_heads, d.n_key_heads);
    bind_require(b, d.head_size % GROUP == 0, INFER_ERROR_UNSUPPORTED,
                 "delta-net heads of %d are not a multiple of %d", d.head_size, GROUP);
    network_delta_inputs(b, &d);
    d.decay_rate = bind_vector(b, "ssm_a", d.n_value_heads);
    d.alpha_bias = bind_vector(b, "ssm_dt.bias", d.n_value_heads);
    d.out_norm = bind_vector(b, "ssm_norm.weight", d.head_size);
    d.out = bind_linear(b, "ssm_out", n_values, b->net->width);
    return d;
}

static glu network_glu(binder *b, const char *suffix, int size, int n_experts) {
    char gate[32], up[32], both[32], down[32];
    snprintf(gate, sizeof gate, "ffn_gate%s", suffix);
    snprintf(up, sizeof up, "ffn_up%s", suffix);
    snprintf(both, sizeof both, "ffn_gate_up%s", suffix);
    snprintf(down, sizeof down, "ffn_down%s", suffix);
    int width = b->net->width;
    glu g;
    if (bind_find(b, both)) {
        g.gate =
            bind_rows(b, both, width, 2 * size, n_experts, (row_view){0, size, 2 * size}, size);
        g.up =
            bind_rows(b, both, width, 2 * size, n_experts, (row_view){size, size, 2 * size}, size);
    } else {
        g.gate = bind_experts(b, gate, width, size, n_experts);
        g.up = bind_experts(b, up, width, size, n_experts);
    }
    g.down = bind_experts(b, down, size, width, n_experts);
    return g;
}

// A width is optional where the next key stands in for it.
static int network_width(binder *b, const char *key) {
    int size = bind_int(b, key, 0, NETWORK_MAX_WIDTH, 0);
    return size ? size : bind_int(b, "feed_forward_length", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
}

static feed_forward network_feed_forward(binder *b) {
    feed_forward f = {.n_experts = bind_int(b, "expert_count", 0, NETWORK_MAX_EXPERTS, 0)};
    if (f.n_experts == 0) {
        f.dense = network_glu(b, "", network_width(b, "feed_forward_length"), 1);
        return f;
    }
    f.n_used =
        bind_int(b, "expert_used_count", 1, min_int(f.n_experts, MAX_EXPERTS_USED), BIND_REQUIRED);
    double scale = bind_real(b, "expert_weights_scale", 0);
    f.routed_scale = scale == 0 ? 1 : (float)scale;
    bind_int(b, "expert_gating_func", 0, 1, 1); // softmax
    f.router = bind_linear(b, "ffn_gate_inp", b->net->width, f.n_experts);
    f.routed = network_glu(b, "_exps", network_width(b, "expert_feed_forward_length"), f.n_experts);
    if (bind_find(b, "ffn_down_shexp")) {
        f.dense =
            network_glu(b, "_shexp", network_width(b, "expert_shared_feed_forward_length"), 1);
        if (bind_find(b, "ffn_gate_inp_shexp"))
            f.dense_gate = bind_linear(b, "ffn_gate_inp_shexp", b->net->width, 1);
    }
    return f;
}

static residual_block *network_add(binder *b, block_kind kind, const char *norm) {
    residual_block *added = &b->net->blocks[b->net->n_blocks++];
    *added = (residual_block){.kind = kind, .layer = b->layer};
    if (norm) added->norm = bind_vector(b, norm, b->net->width);
    return added;
}

static void network_add_layer(binder *b, const architecture *arch) {
    int interval = bind_int(b, "full_attention_interval", 1, NETWORK_MAX_LAYERS, 4);
    bool by_interval = (b->layer + 1) % interval != 0;
    if (arch->hybrid && bind_int(b, "attention.recurrent_layers", 0, 1, by_interval)) {
        residual_block *mixer = network_add(b, BLOCK_DELTA_NET, "attn_norm.weight");
        mixer->delta_net = network_delta_net(b, arch);
        b->net->is_recurrent = true;
    } else {
        residual_block *mixer = network_add(b, BLOCK_ATTENTION, "attn_norm.weight");
        mixer->attention = network_attention(b, arch);
    }
    residual_block *last = network_add(b, BLOCK_FEED_FORWARD, arch->feed_forward_norm);
    last->feed_forward = network_feed_forward(b);
    b->net->is_routed |= last->feed_forward.n_experts > 0;
}

// ---- The whole

static void network_add_blocks(binder *b, const architecture *arch) {
    network *net = b->net;
    const gguf_tensor *table = bind_find(b, "token_embd");
    net->n_vocab = table ? (int)min_u64(table->dims[1], NETWORK_MAX_VOCAB) : 1;
    residual_block *embedding = network_add(b, BLOCK_EMBEDDING, NULL);
    embedding->vocabulary = bind_linear(b, "token_embd", net->width, net->n_vocab);
    for (b->layer = 0; b->layer < net->n_layers && !b->failed; b->layer++)
        network_add_layer(b, arch);
    b->layer = -1;
    residual_block *head = network_add(b, BLOCK_HEAD, "output_norm.weight");
    head->vocabulary = embedding->vocabulary;
    if (!b->failed && bind_find(b, "output")) {
        head->vocabulary = bind_linear(b, "output", net->width, net->n_vocab);
        net->weights[embedding->vocabulary.matrix->id].role = WEIGHT_TABLE;
    }
}

// Ignoring a tensor would give wrong text. Only the draft layers after the trunk may go unused.
static void network_check_unused(binder *b, int n_declared) {
    for (int i = 0; i < b->gguf->n_tensors; i++) {
        char name[16] = "";
        const gguf_tensor *t = &b->gguf->tensors[i];
        memcpy(name, t->name.data, min_u64(t->name.size, sizeof name - 1));
        long layer = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, NULL, 10) : -1;
        bind_require(b, b->tensor_used[i] || (layer >= b->net->n_layers && layer < n_declared),
                     INFER_ERROR_UNSUPPORTED, "tensor %.*s has no place in a %s model of %d layers",
                     TEXT_ARGS(t->name), b->architecture, b->net->n_layers);
    }
}

static const architecture *network_find_architecture(const gguf *g, infer_error *err) {
    const char *name = "";
    char known[256] = "";
    if (!gguf_get_string(g, "general.architecture", &name, err)) return NULL;
    for (int i = 0; i < COUNT_OF(network_architectures); i++) {
        if (strcmp(name, network_architectures[i].name) == 0) return &network_architectures[i];
        list_append(known, sizeof known, network_architectures[i].name);
    }
    error_set(err, INFER_ERROR_UNSUPPORTED, "architecture '%.80s' is not one of %s", name, known);
    return NULL;
}

bool network_load(network *net, const gguf *g, arena *a, infer_error *err) {
    const architecture *arch = network_find_architecture(g, err);
    if (!arch) return false;
    binder b = {g, net, arch->name, .layer = -1, .arena = a, .err = err};
    bind_require(&b, g->n_tensors > 0, INFER_ERROR_FORMAT, "the file holds no weights");
    int n_declared = bind_int(&b, "block_count", 1, NETWORK_MAX_LAYERS, BIND_REQUIRED);
    *net = (network){.gguf = g};
    net->n_layers = n_declared - bind_int(&b, "nextn_predict_layers", 0, n_declared - 1, 0);
    net->width = bind_int(&b, "embedding_length", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
    net->n_ctx_train = bind_int(&b, "context_length", 1, INT_MAX, BIND_REQUIRED);
    net->norm_epsilon = (float)bind_real(&b, "attention.layer_norm_rms_epsilon", BIND_REQUIRED);
    if (b.failed) return false;
    net->blocks = arena_alloc(a, 2 * (size_t)net->n_layers + 2, sizeof *net->blocks, err);
    net->weights = arena_alloc(a, (size_t)g->n_tensors, BINDER_MAX_VIEWS * sizeof(weight), err);
    b.tensor_used = arena_alloc(a, (size_t)g->n_tensors, sizeof *b.tensor_used, err);
    if (!net->blocks || !net->weights || !b.tensor_used) return false;
    network_add_blocks(&b, arch);
    network_check_unused(&b, n_declared);
    return !b.failed;
}

const char *block_name(const residual_block *b) {
    static const char names[][16] = {"embedding",    "attention", "delta net",
                                     "feed-forward", "head",      "experts"};
    bool is_routed = b->kind == BLOCK_FEED_FORWARD && b->feed_forward.n_experts > 0;
    return names[is_routed ? BLOCK_HEAD + 1 : b->kind];
}
