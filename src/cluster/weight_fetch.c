// weight_fetch.c: see weight_fetch.h.
#include "cluster/weight_fetch.h"

_Static_assert((int)WEIGHT_CACHE_PIECE == (int)PROTOCOL_CHUNK,
               "chunks go to the cache as they come");

void weight_fetch_release(weight_fetch *fetch) {
    file_close(&fetch->file);
    arena_free(&fetch->memory);
    fetch->current = NULL;
}

// Requests a tensor, and receives it into `memory` or, if that is NULL, into `writer`.
static bool weight_fetch_receive(weight_fetch *fetch, const gguf_tensor *t, uint8_t *memory,
                                 weight_cache_writer *writer, infer_error *err) {
    uint32_t index = (uint32_t)(fetch->first_index + (t - fetch->tensors));
    if (!channel_send(fetch->channel, FRAME_WANT, &index, sizeof index, err)) return false;
    for (uint64_t at = 0; at < t->size; at += PROTOCOL_CHUNK) {
        size_t size = (size_t)min_u64(t->size - at, PROTOCOL_CHUNK);
        if (!channel_expect(fetch->channel, FRAME_WEIGHTS, memory ? memory + at : fetch->scratch,
                            size, err))
            return false;
        if (!memory) weight_cache_append(writer, fetch->scratch, size);
    }
    fetch->n_received += t->size;
    return true;
}

// Opens the cached entry as fetch->file if it has the coordinator's bytes; a miss is not a failure.
// Editing the model need not change the cache key, so the checksum of an entry from another
// revision of the coordinator's files is compared with the coordinator's first.
static bool weight_fetch_open_cached(weight_fetch *fetch, int index, uint64_t size,
                                     infer_error *err) {
    weight_cache_status status;
    if (!fetch->cache.folder ||
        !weight_cache_open(&fetch->cache, index, size, fetch->scratch, &fetch->file, &status) ||
        status.is_current)
        return true;
    const wire_check asked = {(uint64_t)(fetch->first_index + index),
                              weight_cache_seed(&fetch->cache, index)};
    uint64_t theirs = 0;
    if (!channel_send(fetch->channel, FRAME_CHECK, &asked, sizeof asked, err) ||
        !channel_expect(fetch->channel, FRAME_CHECKSUM, &theirs, sizeof theirs, err))
        return false;
    if (theirs == status.checksum)
        weight_cache_confirm(&fetch->cache, index, size, theirs);
    else
        file_close(&fetch->file);
    return true;
}

static bool weight_fetch_find(weight_fetch *fetch, const gguf_tensor *t, infer_error *err) {
    int index = (int)(t - fetch->tensors);
    if (!weight_fetch_open_cached(fetch, index, t->size, err)) return false;
    if (fetch->file.is_open) return true;
    weight_cache_writer writer;
    if (fetch->can_keep && weight_cache_begin(&fetch->cache, index, t->size, &writer)) {
        infer_error cause;
        bool received = weight_fetch_receive(fetch, t, NULL, &writer, err);
        if (weight_cache_finish(&writer, received ? &fetch->file : NULL, &cause)) return true;
        if (!received) return false;
        log_line(fetch->log, INFER_LOG_WARNING, "%s", cause.message);
        fetch->can_keep = false;
    }
    uint8_t *memory = arena_reserve(&fetch->memory, (size_t)t->size, 1, err);
    fetch->file = (file){.name = "the weights received", .size = t->size, .memory = memory};
    fetch->n_not_kept += t->size;
    return memory && weight_fetch_receive(fetch, t, memory, NULL, err);
}

static bool weight_fetch_tensor(void *user, const gguf_tensor *t, infer_error *err) {
    weight_fetch *fetch = user;
    if (t == fetch->current) return true;
    weight_fetch_release(fetch);
    if (weight_fetch_find(fetch, t, err)) fetch->current = t;
    return fetch->current != NULL;
}

void weight_fetch_attach(weight_fetch *fetch, gguf *g) {
    fetch->tensors = g->tensors;
    fetch->n_tensors = g->n_tensors;
    g->fetch = weight_fetch_tensor;
    g->user = fetch;
    for (gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        t->file = &fetch->file;
        t->offset = 0;
    }
}

bool weight_fetch_attach_shard(weight_fetch *fetch, network *net, int rank_index, int n_ranks,
                               arena *a, infer_error *err) {
    gguf_tensor *parts = arena_alloc(a, (size_t)net->n_weights, sizeof *parts, err);
    if (!parts) return false;
    for (weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        parts[w->id] = (gguf_tensor){.name = w->tensor->name,
                                     .format = w->format,
                                     .file = &fetch->file,
                                     .size = weight_bytes(w)};
        w->tensor = &parts[w->id];
        w->rows = (row_view){0, w->n_out, w->n_out};
        w->row_cut.n_runs = w->column_cut.n_runs = 0;
    }
    weight_fetch_release(fetch);
    fetch->first_index = fetch->n_tensors;
    fetch->tensors = parts;
    fetch->n_tensors = net->n_weights;
    const int32_t which[] = {SHARD_VERSION, rank_index, n_ranks};
    fetch->cache.cache_key = hash_checksum(fetch->cache.cache_key, which, sizeof which);
    return true;
}

bool weight_fetch_expect(weight_fetch *fetch, const network *net, const bool *blocks, arena *a,
                         infer_error *err) {
    fetch->n_not_kept = 0;
    fetch->cache.n_wanted = fetch->n_tensors;
    bool *wanted = arena_alloc(a, (size_t)fetch->cache.n_wanted, sizeof *wanted, err);
    if (!wanted) return false;
    for (const weight *w = net->weights; w < net->weights + net->n_weights && fetch->tensors; w++)
        wanted[w->tensor - fetch->tensors] |= network_uses(net, blocks, w);
    fetch->cache.wanted = wanted;
    fetch->can_keep = fetch->cache.folder != NULL;
    if (fetch->can_keep) weight_cache_trim(&fetch->cache);
    return true;
}

// Both machines read the tensor at the same time.
bool weight_fetch_compare_tensor(weight_fetch *fetch, const gguf *own, int index,
                                 infer_error *err) {
    const gguf_tensor *t = &own->tensors[index];
    const wire_check asked = {(uint64_t)index, 0};
    uint64_t ours = asked.seed, theirs = 0;
    if (!channel_send(fetch->channel, FRAME_CHECK, &asked, sizeof asked, err)) return false;
    if (!weight_cache_add_to_checksum(&ours, t->file, t->offset, t->size, fetch->scratch, err)) {
        error_prefix(err, t->file->name);
        return false;
    }
    if (!channel_expect(fetch->channel, FRAME_CHECKSUM, &theirs, sizeof theirs, err)) return false;
    if (ours == theirs) return true;
    return FAIL(err, INFER_ERROR_FORMAT,
                "its model file has other weights than the first machine's, in %.*s; copy the "
                "same file there, or start it with none",
                TEXT_ARGS(t->name));
}
