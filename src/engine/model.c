// model.c: the public calls on a model: loading it, describing it and its vocabulary.
#include "decode/sampler.h"
#include "engine/engine.h"

void infer_machine_describe(infer_machine_info *info) {
    if (!info) return;
    thread_layout_describe(info, "");
    info->isa = kernels_find(NULL, NULL)->name;
}

static bool model_check_options(const infer_model_options *o, infer_error *err) {
    const struct {
        const char *name;
        int value, max;
    } ranges[] = {
        {"n_ctx", o->n_ctx, MAX_CONTEXT},         {"n_sessions", o->n_sessions, INT_MAX},
        {"n_batch", o->n_batch, INT_MAX},         {"scope", (int)o->scope, INFER_LOAD_VOCABULARY},
        {"n_draft", o->n_draft, INFER_MAX_DRAFT},
    };
    for (int i = 0; i < COUNT_OF(ranges); i++)
        if (ranges[i].value < 0 || ranges[i].value > ranges[i].max)
            return FAIL(err, INFER_ERROR_ARGUMENT, "%s is %d; it must be from 0 to %d",
                        ranges[i].name, ranges[i].value, ranges[i].max);
    return reuse_check_options(o, err) && split_check_options(o, err);
}

// Everything that can be known from the headers.
static bool model_read(infer_model *m, infer_error *err) {
    infer_model_info *info = &m->info;
    bool has_network = m->options.scope != INFER_LOAD_VOCABULARY;
    tokenizer_info words;
    info->architecture = info->drafters = "";
    info->split = "none";
    if (!gguf_get_string(&m->gguf, "general.architecture", &info->architecture, err)) return false;
    if (has_network && !network_load(&m->net, &m->gguf, &m->arena, err)) return false;
    m->tokenizer = tokenizer_load(&m->gguf, &m->arena, &words, err);
    if (!m->tokenizer) return false;
    info->n_vocab = has_network ? m->net.n_vocab : words.n_tokens;
    info->bos = words.bos;
    info->eos = words.eos;
    return words.n_tokens <= info->n_vocab ||
           FAIL(err, INFER_ERROR_FORMAT, "the vocabulary has %d tokens, but the embedding has %d",
                words.n_tokens, info->n_vocab);
}

static bool model_describe(infer_model *m, infer_error *err) {
    const network *net = &m->net;
    infer_model_info *info = &m->info;
    size_t n = (size_t)net->n_blocks;
    infer_block_info *blocks = m->blocks = arena_alloc(&m->arena, n, sizeof *blocks, err);
    const infer_block_info **list = arena_alloc(&m->arena, n, sizeof(infer_block_info *), err);
    m->owned = arena_alloc(&m->arena, n, sizeof *m->owned, err);
    if (!blocks || !list || !m->owned) return false;
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = &net->blocks[i];
        blocks[i] = (infer_block_info){block_name(b), b->layer, "cpu", 0};
        list[i] = &blocks[i];
    }
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        blocks[w->block].weight_bytes += weight_bytes(w);
        info->n_parameters += (uint64_t)w->n_in * (uint64_t)w->n_out * (uint64_t)w->n_experts;
    }
    for (int i = 0; i < m->gguf.n_files; i++) info->file_bytes += m->gguf.files[i].size;
    info->n_layers = net->n_layers;
    info->n_hidden = net->n_embd;
    info->n_ctx_train = net->n_ctx_train;
    info->n_blocks = net->n_blocks;
    info->blocks = list;
    return true;
}

// Says where each block is, and what a GPU leaves to the CPU.
static void model_name_devices(infer_model *m) {
    bool owned[NETWORK_MAX_BLOCKS], on_gpu[NETWORK_MAX_BLOCKS];
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        node_config config = budget_config(m, n, owned);
        offload_mark(&config, on_gpu);
        offload_explain(&config, n->info.address ? n->info.address : "this machine");
        for (int i = 0; i < m->net.n_blocks; i++)
            if (owned[i] && (n->info.address || on_gpu[i]))
                m->blocks[i].device = n->info.address ? n->info.address : m->local.adapter.name;
    }
    for (int i = 1; i < m->net.n_blocks && model_splits_tensors(m); i++)
        m->blocks[i].device = "split";
}

static bool model_plan(infer_model *m, bool with_drafter, infer_error *err) {
    return speculation_open(m, with_drafter, err) && plan_build(&m->plan, &m->net, &m->arena, err);
}

// An MTP head that nobody asked for makes way if the model would not fit with it.
static bool model_fit(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    infer_error cause;
    if (split_choose(m, &cause)) return true;
    if (!m->drafter || cause.code != INFER_ERROR_MEMORY || o->draft_path ||
        (o->speculation && strcmp(o->speculation, "auto") != 0))
        return FAIL(err, cause.code, "%s", cause.message);
    drafter_close(m);
    if (!model_plan(m, false, err) || !split_choose(m, err)) return false;
    log_line(&m->log, INFER_LOG_WARNING, "the MTP head is not used, as it does not fit in memory");
    return true;
}

static bool model_place(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    infer_model_info *info = &m->info;
    cpu_config *c = &m->local.cpu;
    *c = (cpu_config){&m->plan,
                      m->owned,
                      .allocator = m->arena.allocator,
                      .mapped = o->mmap,
                      .profiler = {o->user, o->profile},
                      .threads = &m->threads};
    m->local.log = &m->log;
    m->local.can_reload = m->gguf.files[0].is_open || o->mmap || (o->workers && *o->workers);
    const offload_options wanted = {o->device, o->n_gpu_layers, o->n_cpu_moe, o->gpu_memory_limit};
    if (!network_set_cache(&m->net, o->key_cache_type, o->value_cache_type, err) ||
        !model_plan(m, true, err) ||
        !cpu_configure(c, (cpu_options){o->isa, o->n_threads, o->n_threads_batch, o->numa}, &m->log,
                       err) ||
        !offload_find(&m->local, wanted, err))
        return false;
    info->isa = c->kernels->name;
    info->n_sessions = max_int(o->n_sessions, 1);
    info->n_threads = c->n_threads;
    info->n_threads_batch = c->n_threads_batch;
    info->is_pinned = c->thread_layout.is_pinned;
    info->n_numa_nodes = c->thread_layout.n_nodes;
    if (!cluster_gather(m, err) || !model_fit(m, err)) return false;
    model_name_devices(m);
    log_line(&m->log, INFER_LOG_INFO,
             "%s with %d layers; %s kernels on %d threads; context %d, batch %d",
             info->architecture, info->n_layers, info->isa, info->n_threads, info->n_ctx,
             info->n_batch);
    if (info->n_ctx > info->n_ctx_train)
        log_line(&m->log, INFER_LOG_WARNING,
                 "a context of %d is longer than the %d that the model was made for", info->n_ctx,
                 info->n_ctx_train);
    return true;
}

static bool model_identify(infer_model *m, infer_error *err) {
    const uint32_t types[] = {m->net.key_format->id, m->net.value_format->id};
    if (!manifest_identify(&m->identity, &m->gguf, m->arena.allocator, err)) return false;
    m->identity = hash_checksum(m->identity, types, sizeof types);
    digest_open(&m->digest, &m->gguf);
    return true;
}

// Bytes that the caller may free after the load are digested beside it. Files can wait: they are
// digested after the load for a prompt folder, and otherwise only if a session is saved.
static bool model_load_weights(infer_model *m, infer_error *err) {
    if (!model_identify(m, err) || !reuse_open(m, err)) return false;
    if (!m->local.can_reload) digest_start(&m->digest);
    if (!cluster_load(m, err) || !pipeline_build(m, err)) return false;
    if (!m->local.can_reload) digest_get(&m->digest);
    if (m->prompts.folder) digest_start(&m->digest);
    return true;
}

// The drafter may have borrowed this machine's threads.
static void model_free_devices(infer_model *m) {
    if (m->tp_group) m->tp_group->free(m->tp_group);
    drafter_close(m);
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        if (n->device) n->device->free(n->device);
        n->device = NULL;
    }
}

static bool model_open(infer_model *m, const gguf_source *source, infer_error *err) {
    infer_load_scope scope = m->options.scope;
    if (!gguf_open(&m->gguf, source, &m->arena, err)) return false;
    if (!model_read(m, err)) {
        error_prefix(err, m->gguf.files[0].name);
        return false;
    }
    if (scope == INFER_LOAD_VOCABULARY) return true;
    if ((m->options.mmap && !gguf_map(&m->gguf, err)) || !model_describe(m, err) ||
        !model_place(m, err))
        return false;
    if (scope == INFER_LOAD_ALL) return model_load_weights(m, err);
    model_free_devices(m);
    return true;
}

static infer_model *model_load(gguf_source source, const infer_model_options *options,
                               infer_error *err) {
    const infer_model_options o = options ? *options : (infer_model_options){0};
    arena a = {.allocator = {o.user, o.allocate, o.release}};
    if (!model_check_options(&o, err) || !allocator_check(a.allocator, err)) return NULL;
    infer_model *m = arena_alloc(&a, 1, sizeof *m, err);
    if (!m) return NULL;
    *m = (infer_model){.arena = a,
                       .shards = {.allocator = a.allocator},
                       .options = o,
                       .log = {o.user, o.log},
                       .lock = FAIR_LOCK_INITIALIZER};
    source.metadata_only = o.scope == INFER_LOAD_VOCABULARY;
    if (!model_open(m, &source, err)) {
        infer_model_free(m);
        return NULL;
    }
    if (o.scope != INFER_LOAD_ALL) {
        gguf_close(&m->gguf);
        if (m->drafter) gguf_close(&m->drafter->gguf);
    }
    return m;
}

infer_model *infer_model_load(const char *path, const infer_model_options *options,
                              infer_error *error) {
    if (path) return model_load((gguf_source){.path = path}, options, error);
    error_set(error, INFER_ERROR_ARGUMENT, "the model's path is NULL");
    return NULL;
}

infer_model *infer_model_load_memory(const infer_bytes *parts, int n_parts,
                                     const infer_model_options *options, infer_error *error) {
    bool valid = parts && n_parts > 0;
    for (int i = 0; valid && i < n_parts; i++) valid = parts[i].data != NULL;
    if (valid) return model_load((gguf_source){.parts = parts, .n_parts = n_parts}, options, error);
    error_set(error, INFER_ERROR_ARGUMENT, "a model needs at least one part, and none may be NULL");
    return NULL;
}

void infer_model_free(infer_model *model) {
    if (!model) return;
    model_free_devices(model);
    prompt_cache_close(&model->prompts);
    digest_close(&model->digest);
    gguf_close(&model->gguf);
    fair_lock_destroy(&model->lock);
    arena_free(&model->shards);
    arena_free(&model->arena);
}

const infer_model_info *infer_model_describe(const infer_model *model) {
    return model ? &model->info : NULL;
}

bool infer_model_reconnect(infer_model *model, infer_error *error) {
    if (!argument_is_given(model, "model", error)) return false;
    if (!model->nodes[0].device)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the model's weights are not loaded");
    const monitor hooks = {.user = model->options.user, .cancel = model->options.cancel};
    fair_lock_acquire(&model->lock);
    bool ok = pipeline_revive(&model->pipeline, &hooks, error) > 0;
    fair_lock_release(&model->lock);
    return ok;
}

bool infer_model_peaks(infer_model *model, infer_peaks *peaks, infer_error *error) {
    if (!argument_is_given(model, "model", error) || !argument_is_given(peaks, "peaks", error))
        return false;
    const node *own = model->nodes;
    if (!own->device)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the model's weights are not loaded");
    if (own->info.n_layers < model->info.n_layers || model->tp_group ||
        own->memory_need.gpu.buffers > 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s runs some of the model, and only this machine's CPU can be measured",
                    own->memory_need.gpu.buffers > 0 ? "a GPU" : "a worker");
    fair_lock_acquire(&model->lock);
    *peaks = cpu_roofline(own->device);
    fair_lock_release(&model->lock);
    return true;
}

const char *infer_model_string(const infer_model *model, const char *key) {
    const char *value = NULL;
    if (model && key) gguf_get_string(&model->gguf, key, &value, NULL);
    return value;
}

double infer_model_number(const infer_model *model, const char *key, double fallback) {
    const gguf_value *v = model && key ? gguf_find(&model->gguf, key) : NULL;
    return v && !v->is_array && gguf_is(v, GGUF_NUMBER) ? gguf_number_at(v, 0) : fallback;
}

int infer_tokenize(const infer_model *model, const char *string, size_t size, unsigned flags,
                   infer_token *tokens, int capacity, infer_error *error) {
    if (!argument_is_given(model, "model", error)) return -1;
    text input = {size ? string : "", size};
    return tokenizer_encode(model->tokenizer, input, flags, tokens, capacity, error);
}

const char *infer_token_text(const infer_model *model, infer_token token, size_t *size) {
    text bytes = model ? tokenizer_text(model->tokenizer, token) : text_of("");
    if (size) *size = bytes.size;
    return bytes.data;
}

unsigned infer_token_flags(const infer_model *model, infer_token token) {
    return model ? tokenizer_flags(model->tokenizer, token) : 0;
}

infer_sampler *infer_sampler_new(const infer_model *model, const infer_sampler_options *options,
                                 infer_error *error) {
    if (!argument_is_given(model, "model", error)) return NULL;
    int n_suppressed = 0;
    const infer_token *suppressed = tokenizer_suppressed(model->tokenizer, &n_suppressed);
    return sampler_new(model->arena.allocator, model->info.n_vocab, suppressed, n_suppressed,
                       options, error);
}
