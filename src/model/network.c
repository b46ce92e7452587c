// network.c: a model's list of blocks, and the check that they account for every tensor.
#include "model/architecture.h"

// The embedding, the last connection and the LM head, and a drafter's context and join.
enum { NETWORK_OUTER_BLOCKS = 5 };

residual_block *network_add(binder *b, block_kind kind, const char *norm) {
    network *net = b->net;
    bind_require(b, net->n_blocks < b->max_blocks, INFER_ERROR_UNSUPPORTED,
                 "the model has more than %d residual blocks", b->max_blocks);
    if (net->n_blocks < b->max_blocks) net->n_blocks++; // else the failed load reuses the last one
    residual_block *added = &net->blocks[net->n_blocks - 1];
    *added = (residual_block){.kind = kind, .layer = b->layer};
    if (norm) added->norm = bind_vector(b, norm, b->net->n_embd);
    return added;
}

static bool network_layer_recurs(binder *b, const architecture *arch) {
    if (arch->channel_decay)
        return bind_int(b, "attention.head_count_kv", 0, NETWORK_MAX_HEADS, BIND_REQUIRED) == 0;
    int interval = bind_int(b, "full_attention_interval", 1, NETWORK_MAX_LAYERS, 4);
    return bind_int(b, "attention.recurrent_layers", 0, 1, (b->layer + 1) % interval != 0);
}

// Under attention over depth, a global layer has a norm for each of its three inputs.
static residual_block *network_add_attention(binder *b, const architecture *arch,
                                             const char *norm) {
    const int n_embd = b->net->n_embd;
    const bool has_inputs = WITH_LARGE_MODELS && b->net->residual == RESIDUAL_DEPTH;
    const bool has_norms = has_inputs && !bind_window(b, arch);
    residual_block *added =
        network_add(b, BLOCK_ATTENTION, has_norms ? "attn_q_inp_norm.weight" : norm);
    attention *a = &added->attention;
    *a = bind_attention(b, arch);
    if (has_norms) {
        a->k_input_norm = bind_vector(b, "attn_k_inp_norm.weight", n_embd);
        a->v_input_norm = bind_vector(b, "attn_v_inp_norm.weight", n_embd);
    } else if (has_inputs) {
        a->k_input_norm = a->v_input_norm = added->norm;
    }
    return added;
}

static bool network_layer_convolves(binder *b, const architecture *arch) {
    return arch->gated_convs &&
           bind_int(b, "attention.head_count_kv", 0, NETWORK_MAX_HEADS, BIND_REQUIRED) == 0;
}

// The rows of in_proj are those of the input's gate, of the output's gate and of the input.
static gated_conv network_bind_gated_conv(binder *b) {
    const int n = b->net->n_embd;
    bind_require(b, bind_int(b, "attention.causal", 0, 1, 1), INFER_ERROR_UNSUPPORTED,
                 "bidirectional convolutions, as in LFM's encoders, are not supported");
    bind_require(b, n % GROUP == 0, INFER_ERROR_UNSUPPORTED,
                 "a convolution of %d channels is not a multiple of %d", n, GROUP);
    gated_conv g = {.conv = {.is_stacked = true, .dilation = 1, .scale = 1}};
    g.in_gate = bind_rows(b, "shortconv.in_proj", n, 3 * n, 1, (row_view){0, n, n}, n);
    g.out_gate = bind_rows(b, "shortconv.in_proj", n, 3 * n, 1, (row_view){n, n, n}, n);
    g.in = bind_rows(b, "shortconv.in_proj", n, 3 * n, 1, (row_view){2 * n, n, n}, n);
    g.conv.n_taps = bind_int(b, "shortconv.l_cache", 2, CONV_MAX_TAPS, BIND_REQUIRED);
    g.conv.taps[0] = bind_columns(b, "shortconv.conv", g.conv.n_taps, n, (row_view){0, n, n});
    g.conv.state_slot = bind_history_slot(b);
    g.out = bind_matrix(b, "shortconv.out_proj", n, n);
    return g;
}

static bool network_has_post_norms(const binder *b, const architecture *arch) {
    if (!arch->optional_post_norms) return arch->post_norms;
    return bind_any_layer_has(b, "post_attention_norm") || bind_any_layer_has(b, "post_ffw_norm");
}

static short_conv network_bind_out_conv(binder *b, const char *name) {
    bind_int(b, "shortconv.l_cache", CONV_TAPS, CONV_TAPS, CONV_TAPS);
    short_conv c = bind_conv(b, name, b->net->n_embd);
    c.adds_input = true;
    c.scale = 1 / sqrtf(CONV_TAPS + 1);
    return c;
}

static void network_bind_span_convs(binder *b, residual_block *block, const char *stem) {
    bind_require(b, !block_is_routed(block), INFER_ERROR_UNSUPPORTED,
                 "convolutions around experts are not supported");
    block->in_conv = bind_span_conv(b, stem, 0);
    block->out_conv = bind_span_conv(b, stem, 1);
}

// Gated streams are normed as they are read, so their blocks have no norms.
void network_add_layer(binder *b, const architecture *arch, bool may_recur) {
    const char *norm =
        b->net->residual == RESIDUAL_GATED || arch->sum_norms ? NULL : "attn_norm.weight";
    const bool has_post_norms = network_has_post_norms(b, arch);
    const bool has_input = arch->layer_inputs && b->net->ngrams;
    residual_block *mixer;
    network_connect(b, arch, BEFORE_MIXER);
    if (may_recur && network_layer_recurs(b, arch)) {
        mixer = network_add(b, BLOCK_DELTA_NET, norm);
        mixer->delta_net = bind_delta_net(b, arch);
        b->net->is_recurrent = true;
    } else if (network_layer_convolves(b, arch)) {
        mixer = network_add(b, BLOCK_CONVOLUTION, norm);
        mixer->gated_conv = network_bind_gated_conv(b);
    } else {
        mixer = network_add_attention(b, arch, norm);
        if (arch->sum_norms) mixer->sum_norm = bind_layer_norm(b, "attn_output_norm");
        if (WITH_LARGE_MODELS && arch->short_convs)
            mixer->out_conv = network_bind_out_conv(b, "attn_post_conv");
        if (WITH_DRAFT_NETWORKS && arch->span_convs) network_bind_span_convs(b, mixer, "attn");
    }
    if (has_post_norms)
        mixer->out_norm = bind_vector(b, "post_attention_norm.weight", b->net->n_embd);
    if (has_input && b->layer == 0) bind_layer_input_projection(b, &mixer->layer_input);
    network_connect(b, arch, BEFORE_FEED_FORWARD);
    residual_block *last = network_add(b, BLOCK_FEED_FORWARD, arch->feed_forward_norm);
    last->feed_forward = bind_feed_forward(b, arch);
    if (has_post_norms) last->out_norm = bind_vector(b, "post_ffw_norm.weight", b->net->n_embd);
    if (has_input) bind_layer_input_gate(b, &last->layer_input);
    const weight **scale = has_input ? &last->layer_input.out_scale : &last->out_scale;
    if (arch->layer_scale) *scale = bind_vector(b, "layer_output_scale.weight", 1);
    if (arch->sum_norms) last->sum_norm = bind_layer_norm(b, "layer_output_norm");
    if (WITH_LARGE_MODELS && arch->short_convs)
        last->out_conv = network_bind_out_conv(b, "ffn_post_conv");
    if (WITH_DRAFT_NETWORKS && arch->span_convs) network_bind_span_convs(b, last, "ffn");
    b->net->is_routed |= last->feed_forward.n_experts > 0;
}

// ---- The whole model

static void network_add_range(binder *b, const architecture *arch, int first, int end) {
    for (b->layer = first; b->layer < end && !b->failed; b->layer++)
        network_add_layer(b, arch, arch->delta_nets);
}

// Each pass of a loop has blocks and state of its own, and the weights of the first.
void network_add_layers(binder *b, const architecture *arch) {
    network *net = b->net;
    const layer_loop loop = bind_loop(b);
    network_add_range(b, arch, 0, loop.first);
    const int first_visit = net->n_blocks;
    for (int pass = 0; pass < loop.n_passes; pass++) {
        const int first = net->n_blocks;
        b->is_revisiting = pass > 0;
        network_add_range(b, arch, loop.first, loop.end);
        for (int i = first; i < net->n_blocks && pass > 0; i++)
            net->blocks[i].lender = first_visit + i - first;
    }
    b->is_revisiting = false;
    network_add_range(b, arch, loop.end, net->n_layers);
    b->layer = -1;
    network_connect(b, arch, BEFORE_LM_HEAD);
}

residual_block *network_add_lm_head(binder *b, const char *norm) {
    return network_add(b, BLOCK_LM_HEAD, b->net->residual == RESIDUAL_GATED ? NULL : norm);
}

// The matrix may be padded with rows that are not tokens.
static const weight *network_bind_vocabulary(binder *b, const char *name, int n_rows) {
    const int n = b->net->n_vocab;
    return bind_rows(b, name, b->net->n_embd, n_rows, 1, (row_view){0, n, n}, n);
}

static void network_add_blocks(binder *b, const architecture *arch) {
    network *net = b->net;
    const gguf_tensor *table = bind_find(b, "token_embd");
    const int n_rows = table ? (int)min_u64(table->dims[1], NETWORK_MAX_VOCAB) : 1;
    net->n_vocab = table ? bind_int(b, "vocab_size_unpadded", 1, n_rows, n_rows) : 1;
    residual_block *embedding = network_add(b, BLOCK_EMBEDDING, NULL);
    embedding->vocabulary = network_bind_vocabulary(b, "token_embd", n_rows);
    if (arch->normed_embedding)
        embedding->out_norm = bind_vector(b, "token_embd_norm.weight", net->n_embd);
    if (WITH_LARGE_MODELS && net->residual == RESIDUAL_GATED) bind_ngram_table(b);
    bind_layer_input_table(b, arch, n_rows);
    if (arch->encoder) bind_encoder_embedding(b, embedding);
    network_add_layers(b, arch);
    if (arch->encoder) {
        bind_encoder_head(b);
        return;
    }
    residual_block *lm_head = network_add_lm_head(b, architecture_output_norm(arch));
    lm_head->vocabulary = embedding->vocabulary;
    if (!b->failed && (arch->untied_output || bind_find(b, "output"))) {
        lm_head->vocabulary = network_bind_vocabulary(b, "output", n_rows);
        net->weights[embedding->vocabulary->id].role = WEIGHT_TABLE;
    }
}

// Ignoring a tensor would give wrong text. Only the MTP layers at the end may go unused.
void network_check_unused(binder *b, int n_declared) {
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

// Every block of a layer has a tensor of its own, so the file's tensors bound the blocks of each
// pass. The spare weights are for an LM head that is borrowed from a target or copied for a shard.
static void network_allocate(binder *b) {
    const size_t n_tensors = (size_t)b->gguf->n_tensors;
    const size_t n_passes = (size_t)bind_loop(b).n_passes;
    b->max_blocks = (int)min_u64(n_passes * n_tensors + NETWORK_OUTER_BLOCKS, NETWORK_MAX_BLOCKS);
    b->net->blocks = bind_alloc(b, (size_t)b->max_blocks, sizeof(residual_block));
    b->net->weights = bind_alloc(b, n_tensors + 1, BINDER_MAX_VIEWS * sizeof(weight));
    b->tensor_used = bind_alloc(b, n_tensors, sizeof *b->tensor_used);
}

static int network_count_mtp_layers(binder *b, const architecture *arch, int n_declared) {
    binder last = *b;
    last.layer = n_declared - 1;
    if (arch->miscounts_mtp && !bind_find(&last, "nextn.eh_proj")) return 0;
    return bind_int(b, "nextn_predict_layers", 0, n_declared - 1, 0);
}

int network_begin(binder *b, const architecture *arch) {
    const gguf *g = b->gguf;
    network *net = b->net;
    bind_require(b, g->n_tensors > 0, INFER_ERROR_FORMAT, "the file holds no weights");
    int n_declared = bind_int(b, "block_count", 1, NETWORK_MAX_LAYERS, BIND_REQUIRED);
    *net = (network){.gguf = g};
    net->n_layers = n_declared - network_count_mtp_layers(b, arch, n_declared);
    net->n_embd = bind_int(b, "embedding_length", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
    net->n_ctx_train = bind_int(b, "context_length", 1, INT_MAX, BIND_REQUIRED);
    const char *epsilon =
        arch->sum_norms ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon";
    net->norm_epsilon = (float)bind_real(b, epsilon, BIND_REQUIRED);
    net->logit_cap = (float)bind_real(b, "final_logit_softcapping", 0);
    if (arch->gated_convs && !arch->window_period) bind_int(b, "attention.sliding_window", 0, 0, 0);
    if (!arch->shared_caches) bind_int(b, "attention.shared_kv_layers", 0, 0, 0);
    bind_require_keys(b, arch->keys);
    net->embedding_scale = arch->scaled_embedding ? sqrtf((float)net->n_embd) : 1;
    bind_text_pooling(b, arch);
    bind_streams(b, arch);
    network_allocate(b);
    return n_declared;
}

// A block must run where its lender does. So from here on, all layers from the first that lends to
// the last that borrows count as one: a loop, or the layers that share KV caches.
static void network_fold_layers(network *net) {
    residual_block *const end = net->blocks + net->n_blocks;
    int first = net->n_layers, last = 0;
    for (const residual_block *at = net->blocks; at < end; at++) {
        if (!at->lender) continue;
        first = min_int(first, net->blocks[at->lender].layer);
        last = max_int(last, at->layer);
    }
    const int n_folded = max_int(last - first, 0);
    for (residual_block *at = net->blocks; at < end; at++)
        if (at->layer > first) at->layer = max_int(at->layer - n_folded, first);
    net->n_layers -= n_folded;
}

bool network_finish(binder *b) {
    network *net = b->net;
    if (!b->failed) network_fold_layers(net);
    int *starts = bind_alloc(b, (size_t)net->n_layers + 1, sizeof *starts);
    if (!starts) return false;
    const int lm_head = net->n_blocks - 1;
    int index = 1; // after the embedding
    for (int layer = 0; layer <= net->n_layers; layer++) {
        while (index < lm_head && net->blocks[index].layer < layer) index++;
        starts[layer] = index;
    }
    net->layer_starts = starts;
    return true;
}

// A DFlash model, or an MTP layer without the model's own layers.
static bool network_is_drafter(const gguf *g) {
    const char *name = "";
    gguf_get_string(g, "general.architecture", &name, NULL);
    if (strcmp(name, "dflash") == 0) return true;
    bool has_mtp_layer = false;
    for (const gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        if (!t->name.size) continue; // a synthetic model names its tensors as they are bound
        char start[32] = "";
        memcpy(start, t->name.data, min_u64(t->name.size, sizeof start - 1));
        if (strncmp(start, "blk.0.", 6) == 0) return false;
        has_mtp_layer |= strstr(start, ".nextn.") != NULL;
    }
    return has_mtp_layer;
}

bool network_load(network *net, const gguf *g, arena *a, infer_error *err) {
    if (network_is_drafter(g))
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "it is a drafter, which runs only beside the model that it was made for");
    const architecture *arch = architecture_find(g, err);
    if (!arch) return false;
    binder b = {
        .gguf = g, .net = net, .architecture = arch->name, .layer = -1, .arena = a, .err = err};
    int n_declared = network_begin(&b, arch);
    if (b.failed) return false;
    network_add_blocks(&b, arch);
    network_check_unused(&b, n_declared);
    return network_finish(&b);
}

const char *block_name(const residual_block *b) {
    static const char names[][16] = {
        [BLOCK_EMBEDDING] = "embedding",
        [BLOCK_ATTENTION] = "attention",
        [BLOCK_DELTA_NET] = "delta net",
        [BLOCK_FEED_FORWARD] = "feed-forward",
        [BLOCK_LM_HEAD] = "head",
        [BLOCK_CONTEXT] = "context",
        [BLOCK_JOIN] = "join",
        [BLOCK_CONNECTION] = "connection",
        [BLOCK_CONVOLUTION] = "convolution",
    };
    return block_is_routed(b) ? "experts" : names[b->kind];
}

bool network_describe(const network *net, infer_model_info *info, infer_block_info **blocks,
                      arena *a, infer_error *err) {
    static const char poolings[][8] = {"none", "mean", "cls", "last", "rank"};
    const size_t n_blocks = (size_t)net->n_blocks;
    infer_block_info *all = arena_alloc(a, n_blocks, sizeof *all, err);
    const infer_block_info **list = arena_alloc(a, n_blocks, sizeof(void *), err);
    if (!all || !list) return false;
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = &net->blocks[i];
        all[i] = (infer_block_info){.kind = block_name(b), .layer = b->layer, .device = "cpu"};
        list[i] = &all[i];
    }
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        all[w->block].weight_bytes += w->role == WEIGHT_ON_DISK ? 0 : weight_bytes(w);
        info->n_parameters += (uint64_t)w->n_in * (uint64_t)w->n_out * (uint64_t)w->n_experts;
    }
    info->file_bytes = gguf_bytes(net->gguf);
    *blocks = all;
    info->blocks = list;
    info->n_blocks = net->n_blocks;
    info->n_layers = net->n_layers;
    info->n_hidden = net->n_embd;
    info->n_ctx_train = net->n_ctx_train;
    info->pooling = poolings[net->pooling];
    return true;
}

static bool network_names_int16(const char *name) { return name && strcasecmp(name, "i16") == 0; }

// An i16 cache is stored and sent as F16.
static const format *network_cache_format(const char *name, infer_error *err) {
    static const format_id ids[] = {FORMAT_F16, FORMAT_Q8_0, FORMAT_Q4_0};
    if (!name || network_names_int16(name)) return format_find(FORMAT_F16);
    for (int i = 0; i < COUNT_OF(ids); i++)
        if (strcasecmp(name, format_find(ids[i])->name) == 0) return format_find(ids[i]);
    error_set(err, INFER_ERROR_ARGUMENT, "KV cache type '%.40s' is not one of i16, f16, q8_0, q4_0",
              name);
    return NULL;
}

bool network_set_cache(network *net, const char *key_type, const char *value_type,
                       infer_error *err) {
    net->key_format = network_cache_format(key_type, err);
    if (!net->key_format) return false;
    net->value_format = network_cache_format(value_type, err);
    if (!net->value_format) return false;
    net->has_int16_cache = (!key_type || network_names_int16(key_type)) &&
                           (!value_type || network_names_int16(value_type));
    if (!net->has_int16_cache && (network_names_int16(key_type) || network_names_int16(value_type)))
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "KV cache type i16 is for keys and values together, not keys in %s and values "
                    "in %s; leave it out",
                    key_type, value_type);
    for (residual_block *b = net->blocks; b < net->blocks + net->n_blocks; b++) {
        attention *a = &b->attention;
        if (b->kind != BLOCK_ATTENTION) continue;
        a->key_format = net->key_format;
        a->value_format = a->is_latent ? net->key_format : net->value_format;
        a->is_int16 = net->has_int16_cache && a->head_dim % 2 == 0 &&
                      (!a->is_latent || a->head_dim == a->value_head_dim);
        if (a->compressed) {
            a->compressed->key_format = a->compressed->value_format = a->key_format;
            a->compressed->is_int16 = a->is_int16;
        }
        if (a->head_dim % a->key_format->block_weights ||
            a->value_head_dim % a->value_format->block_weights)
            return FAIL(err, INFER_ERROR_UNSUPPORTED,
                        "a quantized KV cache needs heads that are a multiple of %d, not keys of "
                        "%d and values of %d; use f16",
                        GROUP, a->head_dim, a->value_head_dim);
    }
    return true;
}
