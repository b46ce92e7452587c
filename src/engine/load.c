// load.c: takes a model from its file to devices that hold its weights, and frees it.
#include "engine/engine.h"
#include "model/manifest.h"

// A drafter with weights is refused where its name is read, in speculation.c.
static bool load_check_build(const infer_model_options *o, infer_error *err) {
    if (!WITH_CLUSTER && ((o->workers && *o->workers) || o->transports || o->link_rate != 0))
        return FAIL_LEFT_OUT(err, "workers");
    if (!WITH_CLUSTER && o->split && strcmp(o->split, "tensor") == 0)
        return FAIL_LEFT_OUT(err, "tensor split");
    if (!WITH_STATE_FILES && (o->prompt_folder || o->prompt_overflow_folder))
        return FAIL_LEFT_OUT(err, "prompt cache on disk");
    return true;
}

static bool load_check_options(const infer_model_options *o, infer_error *err) {
    const struct {
        const char *name;
        int value, max;
    } ranges[] = {
        {"n_ctx", o->n_ctx, MAX_CONTEXT},         {"n_sessions", o->n_sessions, INT_MAX},
        {"n_batch", o->n_batch, INT_MAX},         {"scope", (int)o->scope, INFER_LOAD_VOCABULARY},
        {"n_draft", o->n_draft, INFER_MAX_DRAFT}, {"n_overrides", o->n_overrides, 1024},
    };
    for (int i = 0; i < COUNT_OF(ranges); i++)
        if (ranges[i].value < 0 || ranges[i].value > ranges[i].max)
            return FAIL(err, INFER_ERROR_ARGUMENT, "%s is %d; it must be from 0 to %d",
                        ranges[i].name, ranges[i].value, ranges[i].max);
    return load_check_build(o, err) && reuse_check_options(o, err) &&
           placement_check_options(o, err);
}

// ---- What the file's header tells

static bool load_header(infer_model *m, infer_error *err) {
    infer_model_info *info = &m->info;
    const bool has_network = m->options.scope != INFER_LOAD_VOCABULARY;
    info->architecture = info->drafters = "";
    info->split = info->pooling = "none";
    if (!gguf_get_string(&m->gguf, "general.architecture", &info->architecture, err)) return false;
    if (has_network && !network_load(&m->net, &m->gguf, &m->arena, err)) return false;
    tokenizer_info words;
    m->tokenizer = tokenizer_load(&m->gguf, &m->arena, &words, err);
    if (!m->tokenizer) return false;
    info->n_vocab = has_network ? m->net.n_vocab : words.n_tokens;
    info->bos = words.bos;
    info->eos = words.eos;
    return words.n_tokens <= info->n_vocab ||
           FAIL(err, INFER_ERROR_FORMAT, "the vocabulary has %d tokens, but the embedding has %d",
                words.n_tokens, info->n_vocab);
}

// An encoder runs on this machine's CPU, and has no use for drafts or caches. Its context ends with
// its table of positions, and fits one batch.
static bool load_adapt_to_encoder(infer_model *m, infer_error *err) {
    infer_model_options *o = &m->options;
    const bool names_gpu = o->device && strcasecmp(o->device, "cpu") != 0;
    if (names_gpu || (o->workers && *o->workers) || o->link_rate > 0)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "a %s model runs only on this machine's CPU; name no %s", m->info.architecture,
                    names_gpu ? "GPU" : "workers");
    const int longest = min_int(m->net.n_ctx_train, DEVICE_MAX_BATCH);
    o->n_ctx = o->n_ctx ? min_int(o->n_ctx, longest) : longest;
    o->device = "cpu";
    o->speculation = "none";
    o->draft_path = o->key_cache_type = o->value_cache_type = NULL;
    o->prompt_folder = o->prompt_overflow_folder = NULL;
    o->prompt_cache_limit = 0;
    return true;
}

// ---- The plan, and its placement

static uint64_t load_state_bytes(const plan *p, transfer_kind kind, int n_positions) {
    const state_transfer x = {.kind = kind, .end = n_positions};
    return transfer_bytes(&x, p, (block_range){0, p->net->n_blocks});
}

// The plan depends on what a drafter reads of it, and the sizes of stored records on both.
static bool load_plan(infer_model *m, bool may_use_draft_network, infer_error *err) {
    if (!speculator_open(&m->speculator, &m->options, may_use_draft_network, &m->net, &m->log,
                         &m->arena, err) ||
        !plan_build(&m->plan, &m->net, &m->arena, err))
        return false;
    m->info.drafters = m->speculator.names;
    const uint64_t recurrent_bytes = load_state_bytes(&m->plan, TRANSFER_LIVE, 0);
    m->records = (record_layout){
        .page_position_bytes = load_state_bytes(&m->plan, TRANSFER_PAGE, 1),
        .window_position_bytes = load_state_bytes(&m->plan, TRANSFER_LIVE, 1) - recurrent_bytes,
        .recurrent_bytes = recurrent_bytes,
        .window = m->net.window,
        .most_spare = attention_window_slack(0),
    };
    if (WITH_DRAFT_NETWORKS && m->net.draft_inputs.keeps_rows)
        m->records.draft_position_bytes =
            load_state_bytes(&m->speculator.network->plan, TRANSFER_PAGE, 1);
    return true;
}

// An MTP head that nobody asked for makes way if the model would not fit with it.
static bool load_place(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    infer_error cause;
    if (nodes_place(m, &cause)) return true;
    bool was_asked_for = o->draft_path || (o->speculation && strcmp(o->speculation, "auto") != 0);
    if (!WITH_DRAFT_NETWORKS || cause.code != INFER_ERROR_MEMORY || !m->speculator.network ||
        was_asked_for)
        return FAIL(err, cause.code, "%s", cause.message);
    speculator_close(&m->speculator);
    if (!load_plan(m, false, err) || !nodes_place(m, err)) return false;
    log_line(&m->log, INFER_LOG_WARNING, "the MTP head is not used, as it does not fit in memory");
    return true;
}

static void load_log_summary(const infer_model *m) {
    const infer_model_info *info = &m->info;
    log_line(&m->log, INFER_LOG_INFO,
             "%s with %d layers; %s kernels on %d threads; context %d, batch %d",
             info->architecture, info->n_layers, info->isa, info->n_threads, info->n_ctx,
             info->n_batch);
    if (info->n_ctx > info->n_ctx_train)
        log_line(&m->log, INFER_LOG_WARNING,
                 "a context of %d is longer than the %d that the model was made for", info->n_ctx,
                 info->n_ctx_train);
}

// ---- The weights

// Stored records are marked with samples of the weights and with the KV cache's types.
static bool load_identify(infer_model *m, infer_error *err) {
    const uint32_t types[] = {m->net.key_format->id, m->net.value_format->id};
    const allocator host = m->arena.allocator;
    uint64_t samples = 0;
    if (!manifest_identify(&samples, &m->gguf, host, err)) return false;
    m->records.model = hash_checksum(samples, types, sizeof types);
    digest_open(&m->digest, &m->gguf);
    return !m->net.draft_inputs.keeps_rows ||
           manifest_identify(&m->records.drafter, m->speculator.network->net.gguf, host, err);
}

static uint64_t load_get_digest(void *digest) { return digest_get(digest); }

prompt_cache_options load_prompt_cache_options(infer_model *m, int n_ctx) {
    const infer_model_options *o = &m->options;
    return (prompt_cache_options){
        .layout = m->records,
        .n_ctx = n_ctx,
        .n_sessions = max_int(o->n_sessions, 1),
        .memory_limit = o->prompt_cache_limit,
        .disk_limit = o->prompt_folder_limit,
        .folder = o->prompt_folder,
        .overflow_folder = o->prompt_overflow_folder,
        .log = &m->log,
        .revision = m->digest.revision,
        .get_digest = WITH_STATE_FILES ? load_get_digest : NULL,
        .user = &m->digest,
    };
}

static bool load_open_prompt_cache(infer_model *m, infer_error *err) {
    const prompt_cache_options o = load_prompt_cache_options(m, m->info.n_ctx);
    if (!prompt_cache_open(&m->prompt_cache, &o, m->info.prompt_cache_bytes, &m->arena, err))
        return false;
    for (const prompt_entry *e = m->prompt_cache.entries; e; e = e->next)
        digest_adopt(&m->digest, e->record.header.revision, e->record.header.digest);
    return true;
}

// Bytes that the caller may free after the load are digested beside it. Files can wait: they are
// digested after the load for a prompt folder, and otherwise only if a session is saved.
static bool load_weights(infer_model *m, infer_error *err) {
    if (!WITH_STATE_FILES) return load_open_prompt_cache(m, err) && nodes_start(m, err);
    const bool is_last_chance = !m->request.config.can_reload;
    if (!load_identify(m, err) || !load_open_prompt_cache(m, err)) return false;
    if (is_last_chance) digest_start(&m->digest);
    if (!nodes_start(m, err)) return false;
    if (is_last_chance) digest_get(&m->digest);
    if (m->prompt_cache.folder) digest_start(&m->digest);
    return true;
}

// ---- The whole

static bool load_all(infer_model *m, const gguf_source *source, infer_error *err) {
    const infer_model_options *o = &m->options;
    if (!gguf_open(&m->gguf, source, &m->arena, err) ||
        !gguf_override(&m->gguf, o->overrides, o->n_overrides, &m->arena, err))
        return false;
    if (!source->metadata_only && !gguf_replace(&m->gguf, o->replacement_path, &m->arena, err))
        return false;
    if (!load_header(m, err)) {
        error_prefix(err, m->gguf.files[0].name);
        return false;
    }
    if (o->scope == INFER_LOAD_VOCABULARY) return true;
    if (m->net.is_encoder && !load_adapt_to_encoder(m, err)) return false;
    if (o->mmap && !gguf_map(&m->gguf, err)) return false;
    if (!network_describe(&m->net, &m->info, &m->block_infos, &m->arena, err) ||
        !network_set_cache(&m->net, o->key_cache_type, o->value_cache_type, err) ||
        !load_plan(m, true, err) || !nodes_gather(m, err) || !load_place(m, err))
        return false;
    load_log_summary(m);
    return o->scope == INFER_LOAD_PLAN || load_weights(m, err);
}

static infer_model *load_model_from(gguf_source source, const infer_model_options *options,
                                    infer_error *err) {
    const infer_model_options o = options ? *options : (infer_model_options){0};
    arena a = {.allocator = {o.user, o.allocate, o.release}};
    if (!load_check_options(&o, err) || !allocator_check(a.allocator, err)) return NULL;
    infer_model *m = arena_alloc(&a, 1, sizeof *m, err);
    if (!m) return NULL;
    m->arena = a;
    m->shards.allocator = a.allocator;
    m->options = o;
    m->log = (logger){o.user, o.log};
    m->lock = (fair_lock)FAIR_LOCK_INITIALIZER;
    m->embedding_lock = (fair_lock)FAIR_LOCK_INITIALIZER;
    source.metadata_only = o.scope == INFER_LOAD_VOCABULARY;
    if (!load_all(m, &source, err)) {
        infer_model_free(m);
        return NULL;
    }
    if (o.scope != INFER_LOAD_ALL) {
        nodes_stop(m);
        gguf_close(&m->gguf);
    }
    return m;
}

infer_model *infer_model_load(const char *path, const infer_model_options *options,
                              infer_error *error) {
    if (!argument_is_given(path, "the model's path", error)) return NULL;
    return load_model_from((gguf_source){.path = path}, options, error);
}

infer_model *infer_model_load_memory(const infer_bytes *parts, int n_parts,
                                     const infer_model_options *options, infer_error *error) {
    bool is_valid = parts && n_parts > 0;
    for (int i = 0; is_valid && i < n_parts; i++) is_valid = parts[i].data != NULL;
    if (is_valid)
        return load_model_from((gguf_source){.parts = parts, .n_parts = n_parts}, options, error);
    error_set(error, INFER_ERROR_ARGUMENT, "a model needs at least one part, and none may be NULL");
    return NULL;
}

void infer_model_free(infer_model *model) {
    if (!model) return;
    nodes_stop(model);
    prompt_cache_close(&model->prompt_cache);
    digest_close(&model->digest);
    gguf_close(&model->gguf);
    fair_lock_destroy(&model->lock);
    fair_lock_destroy(&model->embedding_lock);
    arena_free(&model->shards);
    arena_free(&model->arena);
}
