// bind_attention.c: describes an attention block, GQA or MLA, and its RoPE.
#include "model/architecture.h"

// ---- Rotary position embedding

// For YaRN: the index of the pair that makes `n_turns` full turns within the original context.
static double bind_yarn_pair(int n_pairs, double base, double context, double n_turns) {
    return n_pairs * log(context / (2 * M_PI * n_turns)) / log(base);
}

// A file that has some of the keys of RoPE scaling must have the rest.
static void bind_require_scaling_keys(binder *b, const architecture *arch, bool is_yarn) {
    if (bind_key(b, "rope.scaling.type") && !bind_key(b, "rope.scale_linear"))
        bind_require_keys(b, "rope.scaling.factor");
    if (bind_key(b, "rope.scaling.factor") && bind_key(b, "rope.scaling.original_context_length"))
        bind_require_keys(b, "rope.scaling.type");
    if (is_yarn) bind_require_keys(b, "rope.scaling.original_context_length");
    if (is_yarn && arch->yarn_scales_scores)
        bind_require_keys(b, "rope.scaling.yarn_log_multiplier");
}

// Linear scaling divides every frequency by the factor. YaRN divides the low frequencies, keeps the
// high ones and ramps between them, and also scales the attention scores up.
static void bind_scale_rope(binder *b, const architecture *arch, rope *r, double *frequencies,
                            double base) {
    const char *type = bind_string(b, "rope.scaling.type", "linear");
    double factor = bind_real(b, "rope.scaling.factor", bind_real(b, "rope.scale_linear", 0));
    bool is_yarn = strcmp(type, "yarn") == 0, is_none = strcmp(type, "none") == 0;
    bind_require(b, is_yarn || is_none || strcmp(type, "linear") == 0, INFER_ERROR_UNSUPPORTED,
                 "RoPE scaling '%.40s' is not one of none, linear, yarn", type);
    r->magnitude = bind_real(b, "rope.scaling.attn_factor", 1);
    if (!is_none) bind_require_scaling_keys(b, arch, is_yarn);
    if (is_none || factor == 0) return;
    double context = bind_real(b, "rope.scaling.original_context_length", b->net->n_ctx_train);
    double fast = bind_real(b, "rope.scaling.yarn_beta_fast", 32);
    double slow = bind_real(b, "rope.scaling.yarn_beta_slow", 1);
    double low = fmax(floor(bind_yarn_pair(r->n_pairs, base, context, fast)), 0);
    double high = fmin(ceil(bind_yarn_pair(r->n_pairs, base, context, slow)), 2 * r->n_pairs - 1);
    for (int i = 0; i < r->n_pairs; i++) {
        double ramp = is_yarn ? fmin(fmax((i - low) / fmax(high - low, 1e-3), 0), 1) : 1;
        frequencies[i] *= 1 - ramp + ramp / factor;
    }
    if (!is_yarn || factor <= 1 || arch->compressed) return;
    double multiplier =
        arch->yarn_scales_scores ? bind_real(b, "rope.scaling.yarn_log_multiplier", 0) : 0;
    if (multiplier > 0)
        r->score_factor = pow(1 + multiplier * log(factor), 2);
    else
        r->magnitude *= 1 + 0.1 * log(factor);
}

// In DeepSeek V4 the usual base is that of the layers that have only a window.
static double bind_rope_base(binder *b, const architecture *arch, bool is_windowed) {
    if (arch->compressed && !is_windowed)
        return bind_real(b, "attention.compress_rope_freq_base", BIND_REQUIRED);
    const bool is_own = is_windowed && arch->own_window_rope;
    return bind_real(b, is_own ? "rope.freq_base_swa" : "rope.freq_base", 1e4);
}

static rope bind_new_rope(binder *b, const architecture *arch, int head_dim, bool is_windowed) {
    const bool is_own = is_windowed && arch->own_window_rope;
    int n_rotated = bind_int(b, is_own ? "rope.dimension_count_swa" : "rope.dimension_count", 2,
                             head_dim, head_dim);
    double base = bind_rope_base(b, arch, is_windowed);
    bind_require(b, n_rotated % 2 == 0 && base > 1, INFER_ERROR_FORMAT,
                 "RoPE over %d dimensions with base %g is impossible", n_rotated, base);
    const gguf_value *sections = bind_key(b, "rope.dimension_sections");
    bind_require(b, !sections || sections->count == 4, INFER_ERROR_UNSUPPORTED,
                 "rope.dimension_sections does not have 4 items, as in Ollama's own conversions, "
                 "whose layout differs; use a GGUF made for llama.cpp");
    rope r = {.n_pairs = n_rotated / 2,
              .adjacent = arch->adjacent_rope,
              .magnitude = 1,
              .score_factor = 1};
    bool has_divisors = !is_windowed && (arch->rope_divisors || bind_find(b, "rope_freqs"));
    const float *divisors = has_divisors ? bind_values(b, "rope_freqs", r.n_pairs) : NULL;
    double *frequencies = bind_alloc(b, (size_t)r.n_pairs, sizeof *frequencies);
    if (!frequencies) return r;
    for (int i = 0; i < r.n_pairs; i++) {
        frequencies[i] = pow(base, -(double)i / r.n_pairs) / (divisors ? divisors[i] : 1);
        bind_require(b, isfinite(frequencies[i]), INFER_ERROR_FORMAT,
                     "item %d of rope_freqs is zero or not a number", i);
    }
    if (!is_windowed) bind_scale_rope(b, arch, &r, frequencies, base);
    r.frequencies = frequencies;
    return r;
}

static const rope bind_no_rope = {.n_pairs = 0, .magnitude = 1, .score_factor = 1};

// Blocks share the network's RoPE tables. The first block that needs a table makes it.
static const rope *bind_rope(binder *b, const architecture *arch, int head_dim, bool is_windowed) {
    if (arch->no_rope) {
        bind_int(b, "rope.dimension_count", 0, 0, 0);
        return &bind_no_rope;
    }
    rope *r = &b->net->ropes[is_windowed];
    int layer = b->layer;
    b->layer = -1; // RoPE's keys and rope_freqs belong to the whole model
    if (!r->frequencies) *r = bind_new_rope(b, arch, head_dim, is_windowed);
    b->layer = layer;
    bind_require(b, 2 * r->n_pairs <= head_dim, INFER_ERROR_FORMAT,
                 "heads of %d are narrower than RoPE", head_dim);
    return r;
}

// ---- Grouped-query attention (GQA)

// Whether the block has attn_v. With values_from_keys, either all full-attention layers have it or
// none does.
static bool bind_has_values(binder *b, const attention *a, const architecture *arch) {
    if (!arch->values_from_keys || a->window > 0 || a->head_dim != a->value_head_dim) return true;
    bool has_values = bind_find(b, "attn_v") != NULL;
    const residual_block *current = &b->net->blocks[b->net->n_blocks - 1];
    for (const residual_block *at = b->net->blocks; at < current; at++) {
        if (at->kind != BLOCK_ATTENTION || at->attention.window > 0) continue;
        bind_require(b, has_values == (at->attention.v != NULL), INFER_ERROR_FORMAT,
                     "tensor blk.%d.attn_v.weight is missing, though layer %d has its own",
                     has_values ? at->layer : b->layer, has_values ? b->layer : at->layer);
    }
    return has_values;
}

static void bind_projections(binder *b, attention *a, const architecture *arch) {
    int n_embd = b->net->n_embd;
    int d = a->head_dim, n_q = a->n_heads * d, n_k = a->n_kv_heads * d;
    int n_v = a->n_kv_heads * a->value_head_dim, n_all = n_q + n_k + n_v;
    if (!arch->gated_attention && bind_find(b, "attn_qkv")) {
        a->q = bind_rows(b, "attn_qkv", n_embd, n_all, 1, (row_view){0, n_q, 0}, n_q);
        a->k = bind_rows(b, "attn_qkv", n_embd, n_all, 1, (row_view){n_q, n_k, 0}, n_k);
        a->v = bind_rows(b, "attn_qkv", n_embd, n_all, 1, (row_view){n_q + n_k, n_v, 0}, n_v);
    } else {
        if (arch->gated_attention) { // each head has its query rows, then its gate rows
            a->q = bind_rows(b, "attn_q", n_embd, 2 * n_q, 1, (row_view){0, d, 2 * d}, n_q);
            a->gate = bind_rows(b, "attn_q", n_embd, 2 * n_q, 1, (row_view){d, d, 2 * d}, n_q);
            bind_require(b, a->value_head_dim == d, INFER_ERROR_FORMAT,
                         "gated heads need keys and values of one size, not %d and %d", d,
                         a->value_head_dim);
        } else {
            a->q = bind_matrix(b, "attn_q", n_embd, n_q);
        }
        a->k = bind_matrix(b, "attn_k", n_embd, n_k);
        if (bind_has_values(b, a, arch)) a->v = bind_matrix(b, "attn_v", n_embd, n_v);
    }
    const weight *const all[] = {a->q, a->k, a->v};
    bind_require_biases(b, all, 3, arch->biases || arch->qkv_biases);
}

// The length of attn_q_norm says whether the QK norms are of each head or of all heads together.
static void bind_qk_norms(binder *b, attention *a) {
    const gguf_tensor *t = bind_find(b, "attn_q_norm");
    a->norms_all_heads =
        t && a->n_heads > 1 && t->dims[0] == (uint64_t)a->n_heads * (uint64_t)a->head_dim;
    a->q_norm =
        bind_vector(b, "attn_q_norm.weight", a->head_dim * (a->norms_all_heads ? a->n_heads : 1));
    a->k_norm = bind_vector(b, "attn_k_norm.weight",
                            a->head_dim * (a->norms_all_heads ? a->n_kv_heads : 1));
}

// The layer's sliding window, or 0. The pattern is either an array with a flag for each layer, or a
// period n: every nth layer has full attention, and with a period of 0 no layer does.
int bind_window(binder *b, const architecture *arch) {
    if (!arch->window_period) return 0;
    const gguf_value *pattern = bind_key(b, "attention.sliding_window_pattern");
    int item =
        bind_int(b, "attention.sliding_window_pattern", 0, NETWORK_MAX_LAYERS, arch->window_period);
    bool is_windowed = item > 0;
    if (!pattern || !pattern->is_array) is_windowed = item == 0 || (b->layer + 1) % item != 0;
    return is_windowed ? bind_int(b, "attention.sliding_window", 1, MAX_CONTEXT, BIND_REQUIRED) : 0;
}

// Where the norms are optional, a file that has either in any layer needs both in all.
static bool bind_has_qk_norms(const binder *b, const architecture *arch) {
    if (!arch->optional_qk_norm) return arch->qk_norm;
    return bind_any_layer_has(b, "attn_q_norm") || bind_any_layer_has(b, "attn_k_norm");
}

// In global layers each token adds taps of its own, and the scale counts them too.
static short_conv bind_head_conv(binder *b, const attention *a, const char *name,
                                 const char *dynamic, int size) {
    short_conv c = bind_conv(b, name, a->n_kv_heads * size);
    if (!a->window) c.dynamic = bind_matrix(b, dynamic, b->net->n_embd, a->n_kv_heads * CONV_TAPS);
    c.adds_input = true;
    c.scale = 1 / sqrtf(a->window ? CONV_TAPS + 1 : 2 * CONV_TAPS + 1);
    return c;
}

static void bind_relative_positions(binder *b, attention *a) {
    const int n_embd = b->net->n_embd, n_heads = a->n_heads;
    const int size = bind_int(b, "attention.relative_length", 4, RELATIVE_MAX_SIZE, BIND_REQUIRED);
    const int extent =
        a->window ? a->window : bind_int(b, "attention.relative_extent", 1, INT_MAX, BIND_REQUIRED);
    bind_require(b, size % 4 == 0 && extent % 4 == 0 && extent <= NETWORK_MAX_WIDTH / n_heads,
                 INFER_ERROR_UNSUPPORTED,
                 "a relative bias of %d values for %d distances is not supported", size, extent);
    bind_require(b, a->head_dim % GROUP == 0 && a->value_head_dim == a->head_dim,
                 INFER_ERROR_UNSUPPORTED, "heads of %d and %d are not one multiple of %d",
                 a->head_dim, a->value_head_dim, GROUP);
    if (b->failed) return;
    a->gate = bind_matrix(b, "attn_gate", n_embd, n_heads * a->value_head_dim);
    a->sink_scores = bind_matrix(b, "attn_sink_proj", n_embd, n_heads);
    a->q_scales = bind_table(b, "attn_q_clip", a->head_dim, n_heads, 0, n_heads);
    a->clip = (float)bind_real_within(b, "attention.qk_clip", 1e-3, 1e6);
    a->relative.queries = bind_matrix(b, "attn_rel", n_embd, n_heads * size);
    a->relative.query_scales = bind_table(b, "attn_rel_clip", size, n_heads, 0, n_heads);
    a->relative.table =
        bind_columns(b, "attn_rel_bias", size, extent, (row_view){extent - 1, 1, -1});
    a->relative.clip = (float)bind_real_within(b, "attention.relative_clip", 1e-3, 1e6);
    if (a->window) return;
    a->log_floor = (float)bind_real_within(b, "attention.log_scale_floor", 1, 1e30);
    a->log_gain = (float)bind_real_within(b, "attention.log_scale_alpha", 0, 1e3);
}

static void bind_grouped(binder *b, attention *a, const architecture *arch) {
    a->n_kv_heads = bind_int(b, "attention.head_count_kv", 1, a->n_heads, a->n_heads);
    bind_require(b, a->n_heads % a->n_kv_heads == 0, INFER_ERROR_FORMAT,
                 "%d query heads cannot share %d KV heads", a->n_heads, a->n_kv_heads);
    a->window = bind_window(b, arch);
    bool is_own = a->window > 0 && arch->own_window_head_dims;
    int usual_size = min_int(max_int(b->net->n_embd / a->n_heads, 1), NETWORK_MAX_HEAD_SIZE);
    a->head_dim = bind_int(b, is_own ? "attention.key_length_swa" : "attention.key_length", 1,
                           NETWORK_MAX_HEAD_SIZE, usual_size);
    a->value_head_dim =
        bind_int(b, is_own ? "attention.value_length_swa" : "attention.value_length", 1,
                 NETWORK_MAX_HEAD_SIZE, usual_size);
    bind_require(
        b, !arch->encoder || (a->n_kv_heads == a->n_heads && a->value_head_dim == a->head_dim),
        INFER_ERROR_UNSUPPORTED, "an encoder's queries, keys and values must be of one shape");
    bind_projections(b, a, arch);
    a->out = bind_matrix(b, "attn_output", a->n_heads * a->value_head_dim, b->net->n_embd);
    bind_require_biases(b, &a->out, 1, arch->biases);
    if (bind_has_qk_norms(b, arch)) bind_qk_norms(b, a);
    if (arch->head_gates) a->gate = bind_matrix(b, "attn_gate", b->net->n_embd, a->n_heads);
    if (arch->sinks) a->sinks = bind_vector(b, "attn_sinks.weight", a->n_heads);
    a->norms_values = arch->value_norm;
    a->rope = bind_rope(b, arch, a->head_dim, a->window > 0 && arch->own_window_rope);
    if (arch->no_rope_period && (b->layer + 1) % arch->no_rope_period == 0) a->rope = &bind_no_rope;
    a->score_scale = arch->unscaled_scores ? 1 : 1 / sqrtf((float)a->head_dim);
    if (WITH_LARGE_MODELS && arch->short_convs) {
        a->k_conv = bind_head_conv(b, a, "attn_k_conv", "attn_k_conv_proj", a->head_dim);
        a->v_conv = bind_head_conv(b, a, "attn_v_conv", "attn_v_conv_proj", a->value_head_dim);
    }
    if (WITH_LARGE_MODELS && arch->relative_positions) bind_relative_positions(b, a);
    if (WITH_LARGE_MODELS && arch->indexed) bind_grouped_indexer(b, a);
}

static bool bind_shares_cache(binder *b, const architecture *arch) {
    const int n_layers = b->net->n_layers;
    return arch->shared_caches &&
           b->layer >= n_layers - bind_int(b, "attention.shared_kv_layers", 0, n_layers - 1, 0);
}

// The block reads the last KV cache of its kind, windowed or global, and has the shape of the block
// that fills it. Some files keep the K and V tensors that it does not use.
static attention bind_shared_cache(binder *b, const architecture *arch) {
    residual_block *blocks = b->net->blocks, *own = &blocks[b->net->n_blocks - 1];
    const int n_embd = b->net->n_embd, window = bind_window(b, arch);
    for (int i = 0; &blocks[i] < own; i++)
        if (blocks[i].kind == BLOCK_ATTENTION && !blocks[i].lender &&
            blocks[i].attention.window == window)
            own->lender = i;
    bind_require(b, own->lender, INFER_ERROR_FORMAT,
                 "layer %d shares a KV cache, but no earlier layer of its kind has one", b->layer);
    if (b->failed) return (attention){0};
    attention a = blocks[own->lender].attention;
    a.shares_cache = true;
    a.k = a.v = a.k_norm = NULL;
    a.q = bind_matrix(b, "attn_q", n_embd, a.n_heads * a.head_dim);
    if (a.q_norm) a.q_norm = bind_vector(b, "attn_q_norm.weight", a.q_norm->n_out);
    a.out = bind_matrix(b, "attn_output", a.n_heads * a.value_head_dim, n_embd);
    bind_require(b, !a.norms_all_heads, INFER_ERROR_UNSUPPORTED,
                 "a shared KV cache with QK norms over all heads is not supported");
    bind_ignore(b, "attn_k.");
    bind_ignore(b, "attn_v.");
    bind_ignore(b, "attn_k_norm.");
    return a;
}

// ---- Multi-head latent attention (MLA)

// Newer files have attn_k_b and attn_v_b. Legacy files have only attn_kv_b, which maps the latent
// to each head's key and value, so its key rows must be transposed to absorb the queries.
static void bind_absorbers(binder *b, attention *a, int n_plain, int n_values) {
    int rank = a->value_head_dim, both = n_plain + n_values;
    if (bind_find(b, "attn_k_b")) {
        a->absorb = bind_experts(b, "attn_k_b", n_plain, rank, a->n_heads);
        a->restore = bind_experts(b, "attn_v_b", rank, n_values, a->n_heads);
        bind_ignore(b, "attn_kv_b.");
        return;
    }
    a->absorb = bind_transposed(b, bind_rows(b, "attn_kv_b", rank, both, a->n_heads,
                                             (row_view){0, n_plain, both}, n_plain));
    a->restore = bind_rows(b, "attn_kv_b", rank, both, a->n_heads,
                           (row_view){n_plain, n_values, both}, n_values);
}

// MLA is described as GQA with one KV head, whose value is the start of its key.
static void bind_latent(binder *b, attention *a, const architecture *arch) {
    bool is_legacy = !bind_key(b, "attention.key_length_mla");
    int n_embd = b->net->n_embd, n_heads = a->n_heads;
    int head = bind_int(b, is_legacy ? "attention.key_length" : "attention.key_length_mla", 2,
                        NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    int n_values = bind_int(b, is_legacy ? "attention.value_length" : "attention.value_length_mla",
                            1, NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    int q_rank = bind_int(b, "attention.q_lora_rank", arch->indexed ? 1 : 0, NETWORK_MAX_WIDTH,
                          arch->indexed ? BIND_REQUIRED : 0);
    // These two keys describe llama.cpp's KV cache and not ours, so only their range is checked.
    bind_int(b, "attention.head_count_kv", 1, n_heads, 1);
    bind_int(b, "attention.key_length", 1, NETWORK_MAX_HEAD_SIZE, 1);
    bind_require(b, bind_real(b, "attention.temperature_scale", 0) == 0, INFER_ERROR_UNSUPPORTED,
                 "attention whose temperature depends on the position, as in Mistral Large 3, is "
                 "not supported");
    a->rope = bind_rope(b, arch, head, false);
    int n_rotated = 2 * a->rope->n_pairs, n_plain = head - n_rotated;
    a->n_kv_heads = 1;
    a->value_head_dim =
        bind_int(b, "attention.kv_lora_rank", 1, NETWORK_MAX_HEAD_SIZE - n_rotated, BIND_REQUIRED);
    a->head_dim = a->value_head_dim + n_rotated;
    a->first_rotated = a->value_head_dim;
    a->score_scale = (float)(a->rope->score_factor / sqrt(head));
    bind_require(b, n_plain > 0 && (n_plain | n_values | a->value_head_dim) % GROUP == 0,
                 INFER_ERROR_UNSUPPORTED, "latent heads of %d, %d and %d are not multiples of %d",
                 n_plain, n_values, a->value_head_dim, GROUP);
    if (b->failed) return;
    if (q_rank > 0) {
        a->q_latent = bind_matrix(b, "attn_q_a", n_embd, q_rank);
        a->q_latent_norm = bind_vector(b, "attn_q_a_norm.weight", q_rank);
    }
    const char *name = q_rank ? "attn_q_b" : "attn_q";
    int n_in = q_rank ? q_rank : n_embd;
    a->q = bind_rows(b, name, n_in, n_heads * head, 1, (row_view){0, n_plain, head},
                     n_heads * n_plain);
    if (n_rotated > 0)
        a->q_rotated = bind_rows(b, name, n_in, n_heads * head, 1,
                                 (row_view){n_plain, n_rotated, head}, n_heads * n_rotated);
    a->k = bind_matrix(b, "attn_kv_a_mqa", n_embd, a->head_dim);
    a->k_norm = bind_vector(b, "attn_kv_a_norm.weight", a->value_head_dim);
    bind_absorbers(b, a, n_plain, n_values);
    a->out = bind_matrix(b, "attn_output", n_heads * n_values, n_embd);
    if (arch->indexed) bind_latent_indexer(b, a, arch, q_rank);
}

// DeepSeek V4. One head is both the key and the value, and its end is rotated.
static void bind_compressed(binder *b, attention *a, const architecture *arch) {
    const int n_embd = b->net->n_embd, n_heads = a->n_heads;
    const int ratio = bind_int(b, "attention.compress_ratios", 0, POOLING_MAX_RATIO, BIND_REQUIRED);
    const int q_rank = bind_int(b, "attention.q_lora_rank", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
    const int n_groups = bind_int(b, "attention.output_group_count", 1, n_heads, BIND_REQUIRED);
    const int out_rank =
        bind_int(b, "attention.output_lora_rank", 1, NETWORK_MAX_WIDTH / n_groups, BIND_REQUIRED);
    const int size = bind_int(b, "attention.key_length", 1, NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    bind_require(b, n_heads % n_groups == 0 && (size | out_rank) % GROUP == 0,
                 INFER_ERROR_UNSUPPORTED,
                 "%d heads of %d in %d groups of rank %d are not supported", n_heads, size,
                 n_groups, out_rank);
    a->n_kv_heads = bind_int(b, "attention.head_count_kv", 1, 1, 1);
    a->head_dim = size;
    a->value_head_dim = bind_int(b, "attention.value_length", size, size, size);
    a->window = bind_int(b, "attention.sliding_window", 1, NETWORK_MAX_SELECTED, BIND_REQUIRED);
    a->rope = bind_rope(b, arch, size, ratio == 0);
    a->first_rotated = size - 2 * a->rope->n_pairs;
    a->norms_queries = true;
    a->score_scale = 1 / sqrtf((float)size);
    if (b->failed) return;
    a->k = bind_matrix(b, "attn_kv", n_embd, size);
    a->k_norm = bind_vector(b, "attn_kv_a_norm.weight", size);
    a->q_latent = bind_matrix(b, "attn_q_a", n_embd, q_rank);
    a->q_latent_norm = bind_vector(b, "attn_q_a_norm.weight", q_rank);
    a->q = bind_matrix(b, "attn_q_b", q_rank, n_heads * size);
    a->sinks = bind_vector(b, "attn_sinks.weight", n_heads);
    if (ratio > 0) bind_compressed_cache(b, a, ratio, q_rank);
    a->restore = bind_experts(b, "attn_output_a", n_heads / n_groups * size, out_rank, n_groups);
    a->out = bind_matrix(b, "attn_output_b", n_groups * out_rank, n_embd);
}

attention bind_attention(binder *b, const architecture *arch) {
    if (bind_shares_cache(b, arch)) return bind_shared_cache(b, arch);
    attention a = {.key_format = format_find(FORMAT_F16),
                   .value_format = format_find(FORMAT_F16),
                   .state_slot = arch->encoder ? 0 : bind_state_slot(b),
                   .is_latent = arch->latent || arch->compressed};
    a.n_heads = bind_int(b, "attention.head_count", 1, NETWORK_MAX_HEADS, BIND_REQUIRED);
    if (WITH_LARGE_MODELS && arch->compressed)
        bind_compressed(b, &a, arch);
    else if (WITH_LARGE_MODELS && arch->latent)
        bind_latent(b, &a, arch);
    else
        bind_grouped(b, &a, arch);
    a.is_ring = a.window > 0;
    b->net->window = max_int(b->net->window, a.window);
    return a;
}
