// draft_network.c: a drafter's weights: finding them, their part of the budget, and loading them.
#include "decode/drafters.h"

static bool draft_network_refuse(const char *path, draft_kind wanted, draft_kind found,
                                 infer_error *err) {
    static const char names[][20] = {
        [DRAFT_MTP] = "an MTP head",
        [DRAFT_MODEL] = "a draft model",
        [DRAFT_DFLASH] = "a DFlash model",
    };
    if (!path)
        return FAIL(err, INFER_ERROR_ARGUMENT, "%s; name a file that has %s",
                    wanted == DRAFT_MTP ? "the model's file has no MTP head"
                                        : "no drafter was given",
                    names[wanted]);
    if (found)
        return FAIL(err, INFER_ERROR_ARGUMENT, "%s is %s, not %s", path, names[found],
                    names[wanted]);
    return FAIL(err, INFER_ERROR_ARGUMENT, "%s does not have %s for this model", path,
                names[wanted]);
}

static bool draft_network_read(draft_network *d, const gguf *g, draft_kind kind, int n_vocab,
                               network *target, arena *a, infer_error *err) {
    if (!network_load_draft(&d->net, g, kind, n_vocab, target, a, err) ||
        !plan_build(&d->plan, &d->net, a, err)) {
        error_prefix(err, g->files[0].name);
        return false;
    }
    memset(d->owned, true, sizeof d->owned);
    d->owned[0] = d->net.blocks[0].vocabulary != NULL;
    return true;
}

bool draft_network_open(draft_network **d, const infer_model_options *options, draft_kind wanted,
                        network *target, const logger *log, arena *a, infer_error *err) {
    const char *path = options->draft_path;
    const bool was_asked_for = path || wanted;
    if (!was_asked_for && !network_find_draft(target->gguf, target, wanted)) return true;
    *d = arena_alloc(a, 1, sizeof **d, err);
    if (!*d) return false;
    gguf *own_file = &(*d)->gguf;
    if (path && !gguf_open(own_file, &(gguf_source){.path = path}, a, err)) return false;
    const gguf *g = path ? own_file : target->gguf;
    const draft_kind kind = network_find_draft(g, target, wanted);
    if (wanted && kind != wanted) return draft_network_refuse(path, wanted, kind, err);

    infer_error cause;
    if (draft_network_read(*d, g, kind, options->n_draft_vocab, target, a, &cause))
        return !options->mmap || gguf_map(own_file, err);
    if (was_asked_for || cause.code == INFER_ERROR_MEMORY)
        return FAIL(err, cause.code, "%s", cause.message);
    log_line(log, INFER_LOG_WARNING, "the MTP head is not used: %s", cause.message);
    draft_network_close(d);
    return true;
}

void draft_network_close(draft_network **d) {
    if (!WITH_DRAFT_NETWORKS || !*d) return;
    if ((*d)->device) (*d)->device->free((*d)->device);
    infer_sampler_free((*d)->sampler);
    gguf_close(&(*d)->gguf);
    *d = NULL;
}

node_drafter draft_network_describe(const draft_network *d) {
    if (!WITH_DRAFT_NETWORKS || !d) return (node_drafter){0};
    return (node_drafter){
        .plan = &d->plan,
        .blocks = d->owned,
        .n_batch = DRAFTING_ROWS,
        .max_ctx = draft_network_context(d, INT_MAX),
    };
}

static size_t draft_network_row_bytes(const draft_network *d, const plan *target) {
    return (size_t)max_int(target->carried, d->plan.carried) * sizeof(float);
}

// The bytes of `width` floats for each output of a pass.
static size_t draft_network_output_bytes(const draft_network *d, int width) {
    size_t n_rows = d->net.draft.kind == DRAFT_DFLASH ? INFER_MAX_DRAFT : 1;
    return n_rows * (size_t)width * sizeof(float);
}

static uint64_t draft_network_table_bytes(const weight *w) {
    return w ? weight_bytes(w) + CACHE_LINE : 0;
}

memory_overhead draft_network_overhead(const draft_network *d, const plan *target) {
    const size_t row_bytes = draft_network_row_bytes(d, target) + CACHE_LINE;
    return (memory_overhead){
        .fixed = (2 * DRAFTING_ROWS + 4) * row_bytes +
                 draft_network_output_bytes(d, d->net.n_vocab + plan_hidden_width(&d->plan)) +
                 draft_network_table_bytes(d->net.draft.selector.predecessors) +
                 draft_network_table_bytes(d->net.draft.selector.successors) +
                 sampler_bytes_for_drafts(target->net->n_vocab),
        .per_session = (uint64_t)DRAFTING_ROWS * (uint64_t)d->net.draft.n_features * sizeof(float),
    };
}

static bool draft_network_allocate(draft_network *d, arena *a, infer_error *err) {
    const size_t row_bytes = draft_network_row_bytes(d, d->target);
    const struct {
        float **buffer;
        size_t size;
    } buffers[] = {
        {&d->embedded, DRAFTING_ROWS * row_bytes},
        {&d->rows, DRAFTING_ROWS * row_bytes},
        {&d->hidden, draft_network_output_bytes(d, plan_hidden_width(&d->plan))},
        {&d->target_norm, row_bytes},
        {&d->logits, draft_network_output_bytes(d, d->net.n_vocab)},
    };
    for (int i = 0; i < COUNT_OF(buffers); i++) {
        *buffers[i].buffer = arena_reserve(a, buffers[i].size, 1, err);
        if (!*buffers[i].buffer) return false;
    }
    d->sampler = sampler_new_for_drafts(a->allocator, d->target->net->n_vocab, err);
    return d->sampler != NULL;
}

// A draft needs only a few rows of a path selector's table, which the host looks up itself.
static bool draft_network_read_table(const weight *w, uint8_t **table, arena *a, infer_error *err) {
    if (!w) return true;
    *table = arena_reserve(a, (size_t)w->n_out, weight_row_bytes(w), err);
    return *table && weight_read_rows(w, 0, 0, w->n_out, *table, weight_row_bytes(w), err);
}

bool draft_network_load(draft_network *d, const plan *target_plan, const node_config *target,
                        device *target_device, const monitor *hooks, arena *a, infer_error *err) {
    d->target = target_plan;
    d->target_device = target_device;
    d->target_batch = target->cpu.n_batch;
    const network *net = target_plan->net;
    const weight *norm = net->blocks[net->n_blocks - 1].norm;
    const path_selector *selector = &d->net.draft.selector;
    if (!draft_network_allocate(d, a, err) ||
        !draft_network_read_table(selector->predecessors, &d->predecessors, a, err) ||
        !draft_network_read_table(selector->successors, &d->successors, a, err) ||
        (norm && !weight_read_vector(norm, d->target_norm, (uint8_t *)d->rows, err)))
        return false;
    const node_drafter description = draft_network_describe(d);
    const node_config config = node_config_for_drafter(target, &description);
    d->device =
        node_device_new(&config, &(monitor){.user = hooks->user, .cancel = hooks->cancel}, err);
    return d->device != NULL;
}
