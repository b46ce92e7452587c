// drafter.c: a drafter's weights: finding them, their part of the budget, and loading them.
#include "engine/engine.h"

static bool drafter_refuse(const char *path, draft_kind wanted, draft_kind found,
                           infer_error *err) {
    static const char names[][20] = {"", "an MTP head", "a draft model", "a DFlash model"};
    if (!path)
        return FAIL(err, INFER_ERROR_ARGUMENT, "%s; name a file that has %s",
                    wanted == DRAFT_MTP ? "the model's file has no MTP head"
                                        : "no drafter was given",
                    names[wanted]);
    return found ? FAIL(err, INFER_ERROR_ARGUMENT, "%s is %s, not %s", path, names[found],
                        names[wanted])
                 : FAIL(err, INFER_ERROR_ARGUMENT, "%s does not have %s for this model", path,
                        names[wanted]);
}

static bool drafter_read(infer_model *m, const gguf *g, draft_kind kind, infer_error *err) {
    draft_network *d = m->drafter;
    if (!network_load_draft(&d->net, g, kind, m->options.n_draft_vocab, &m->net, &m->arena, err) ||
        !plan_build(&d->plan, &d->net, &m->arena, err)) {
        error_prefix(err, g->files[0].name);
        return false;
    }
    memset(d->owned, true, sizeof d->owned);
    d->owned[0] = d->net.blocks[0].vocabulary != NULL;
    return true;
}

// A head that nobody asked for, and that cannot be used, is passed over.
bool drafter_open(infer_model *m, draft_kind wanted, infer_error *err) {
    const char *path = m->options.draft_path;
    if (!path && !wanted && !network_find_draft(&m->gguf, &m->net, wanted)) return true;
    draft_network *d = m->drafter = arena_alloc(&m->arena, 1, sizeof *d, err);
    if (!d || (path && !gguf_open(&d->gguf, &(gguf_source){.path = path}, &m->arena, err)))
        return false;
    const gguf *g = path ? &d->gguf : &m->gguf;
    draft_kind kind = network_find_draft(g, &m->net, wanted);
    if (wanted && kind != wanted) return drafter_refuse(path, wanted, kind, err);
    infer_error cause;
    if (drafter_read(m, g, kind, &cause)) return !m->options.mmap || gguf_map(&d->gguf, err);
    if (path || wanted || cause.code == INFER_ERROR_MEMORY)
        return FAIL(err, cause.code, "%s", cause.message);
    log_line(&m->log, INFER_LOG_WARNING, "the MTP head is not used: %s", cause.message);
    drafter_close(m);
    return true;
}

void drafter_close(infer_model *m) {
    draft_network *d = m->drafter;
    if (!d) return;
    if (d->device) d->device->free(d->device);
    gguf_close(&d->gguf);
    m->drafter = NULL;
}

// It goes where the target's head is. Its blocks share caches, so a GPU gets all or none, but for
// experts if the options leave any of the target's to the CPU.
static node_config drafter_config(const infer_model *m, const node_config *target) {
    const draft_network *d = m->drafter;
    bool on_gpu[NETWORK_MAX_BLOCKS];
    offload_mark(target, on_gpu);
    node_config config = *target;
    config.cpu.plan = &d->plan;
    config.cpu.blocks = d->owned;
    config.cpu.n_batch = DRAFTING_ROWS;
    config.cpu.n_ctx = drafter_context(d, config.cpu.n_ctx);
    config.cpu.profiler = (profiler){0};
    config.n_ctx_loaded = drafter_context(d, config.n_ctx_loaded);
    config.n_evicted = config.gpu.n_layers = 0;
    if (config.gpu.n_cpu_moe > 0) config.gpu.n_cpu_moe = INT_MAX;
    for (int i = 0; i < d->net.n_blocks; i++)
        if (!on_gpu[m->net.n_blocks - 1] || !gpu_can_run(&d->plan, i)) config.gpu.free_bytes = 0;
    return config;
}

static size_t drafter_row_bytes(const infer_model *m) {
    return (size_t)max_int(m->plan.carried, m->drafter->plan.carried) * sizeof(float);
}

static int drafter_outputs(const draft_network *d) {
    return d->net.draft.kind == DRAFT_DFLASH ? INFER_MAX_DRAFT : 1;
}

memory_need drafter_measure(const infer_model *m, const node_config *target) {
    const draft_network *d = m->drafter;
    if (!d) return (memory_need){0};
    node_config config = drafter_config(m, target);
    memory_need needs = offload_measure(&config);
    needs.host.buffers += (2 * DRAFTING_ROWS + 4) * (drafter_row_bytes(m) + CACHE_LINE) +
                          (uint64_t)drafter_outputs(d) * (uint64_t)d->net.n_vocab * sizeof(float);
    needs.host.session +=
        (uint64_t)DRAFTING_ROWS * (uint64_t)d->net.draft.n_features * sizeof(float);
    return needs;
}

bool drafter_load(infer_model *m, const monitor *hooks, infer_error *err) {
    draft_network *d = m->drafter;
    if (!d) return true;
    arena *a = &m->arena;
    const size_t row_bytes = drafter_row_bytes(m);
    node_config config = drafter_config(m, &m->local);
    return (d->embedded = arena_reserve(a, DRAFTING_ROWS, row_bytes, err)) &&
           (d->rows = arena_reserve(a, DRAFTING_ROWS, row_bytes, err)) &&
           (d->hidden = arena_reserve(a, 1, row_bytes, err)) &&
           (d->norm = arena_reserve(a, 1, row_bytes, err)) &&
           (d->logits = arena_reserve(a, (size_t)drafter_outputs(d),
                                      (size_t)d->net.n_vocab * sizeof(float), err)) &&
           weight_read_vector(m->net.blocks[m->net.n_blocks - 1].norm, d->norm, (uint8_t *)d->rows,
                              err) &&
           manifest_identify(&d->identity, d->net.gguf, a->allocator, err) &&
           (d->device =
                node_device_new(&config, &(monitor){hooks->user, NULL, hooks->cancel}, err));
}
