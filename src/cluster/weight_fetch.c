// weight_fetch.c: see weight_fetch.h.
#include "cluster/weight_fetch.h"

_Static_assert((int)WEIGHT_CACHE_PIECE == (int)PROTOCOL_CHUNK,
               "chunks go to the cache as they come");

void weight_fetch_release(weight_fetch *s) {
    file_close(&s->file);
    arena_free(&s->memory);
    s->current = NULL;
}

// Into `memory`, or else through `writer`.
static bool weight_fetch_receive(weight_fetch *s, const gguf_tensor *t, uint8_t *memory,
                                 weight_cache_writer *writer, infer_error *err) {
    uint32_t index = (uint32_t)(s->first_index + (t - s->tensors));
    if (!channel_send(s->channel, FRAME_WANT, &index, sizeof index, err)) return false;
    for (uint64_t at = 0; at < t->size; at += PROTOCOL_CHUNK) {
        size_t size = (size_t)min_u64(t->size - at, PROTOCOL_CHUNK);
        if (!channel_expect(s->channel, FRAME_WEIGHTS, memory ? memory + at : s->scratch, size,
                            err))
            return false;
        if (!memory) weight_cache_append(writer, s->scratch, size);
    }
    s->n_received += t->size;
    return true;
}

// Opens the cache's entry if it has the coordinator's bytes. The cache key that names it can
// outlast an edit, so an entry that was made from another revision of the coordinator's files is
// compared first.
static bool weight_fetch_open_cached(weight_fetch *s, int index, uint64_t size, infer_error *err) {
    weight_cache_receipt receipt;
    if (!s->cache.folder ||
        !weight_cache_open(&s->cache, index, size, s->scratch, &s->file, &receipt) ||
        receipt.is_current)
        return true;
    const wire_check asked = {(uint64_t)(s->first_index + index),
                              weight_cache_seed(&s->cache, index)};
    uint64_t theirs = 0;
    if (!channel_send(s->channel, FRAME_CHECK, &asked, sizeof asked, err) ||
        !channel_expect(s->channel, FRAME_CHECKSUM, &theirs, sizeof theirs, err))
        return false;
    if (theirs == receipt.checksum)
        weight_cache_confirm(&s->cache, index, size, theirs);
    else
        file_close(&s->file);
    return true;
}

static bool weight_fetch_find(weight_fetch *s, const gguf_tensor *t, infer_error *err) {
    int index = (int)(t - s->tensors);
    if (!weight_fetch_open_cached(s, index, t->size, err)) return false;
    if (s->file.is_open) return true;
    weight_cache_writer writer;
    if (s->can_keep && weight_cache_begin(&s->cache, index, t->size, &writer)) {
        infer_error cause;
        bool received = weight_fetch_receive(s, t, NULL, &writer, err);
        if (weight_cache_finish(&writer, received ? &s->file : NULL, &cause)) return true;
        if (!received) return false;
        log_line(s->log, INFER_LOG_WARNING, "%s", cause.message);
        s->can_keep = false;
    }
    uint8_t *memory = arena_reserve(&s->memory, (size_t)t->size, 1, err);
    s->file = (file){.name = "the weights received", .size = t->size, .memory = memory};
    s->n_not_kept += t->size;
    return memory && weight_fetch_receive(s, t, memory, NULL, err);
}

static bool weight_fetch_tensor(void *user, const gguf_tensor *t, infer_error *err) {
    weight_fetch *s = user;
    if (t == s->current) return true;
    weight_fetch_release(s);
    if (weight_fetch_find(s, t, err)) s->current = t;
    return s->current != NULL;
}

void weight_fetch_attach(weight_fetch *s, gguf *g) {
    s->tensors = g->tensors;
    s->n_tensors = g->n_tensors;
    g->fetch = weight_fetch_tensor;
    g->user = s;
    for (gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        t->file = &s->file;
        t->offset = 0;
    }
}

bool weight_fetch_attach_shard(weight_fetch *s, network *net, int rank_index, int n_ranks, arena *a,
                               infer_error *err) {
    gguf_tensor *parts = arena_alloc(a, (size_t)net->n_weights, sizeof *parts, err);
    if (!parts) return false;
    for (weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        parts[w->id] =
            (gguf_tensor){w->tensor->name, w->format, .file = &s->file, .size = weight_bytes(w)};
        w->tensor = &parts[w->id];
        w->rows = (row_view){0, w->n_out, w->n_out};
        w->row_cut.n_runs = w->column_cut.n_runs = 0;
    }
    weight_fetch_release(s);
    s->first_index = s->n_tensors;
    s->tensors = parts;
    s->n_tensors = net->n_weights;
    const int32_t which[] = {SHARD_VERSION, rank_index, n_ranks};
    s->cache.cache_key = hash_checksum(s->cache.cache_key, which, sizeof which);
    return true;
}

bool weight_fetch_expect(weight_fetch *s, const network *net, const bool *blocks, arena *a,
                         infer_error *err) {
    s->n_not_kept = 0;
    s->cache.n_wanted = s->n_tensors;
    bool *wanted = arena_alloc(a, (size_t)s->cache.n_wanted, sizeof *wanted, err);
    if (!wanted) return false;
    for (const weight *w = net->weights; w < net->weights + net->n_weights && s->tensors; w++)
        wanted[w->tensor - s->tensors] |= network_uses(net, blocks, w);
    s->cache.wanted = wanted;
    s->can_keep = s->cache.folder != NULL;
    if (s->can_keep) weight_cache_trim(&s->cache);
    return true;
}

// Both machines read the tensor at the same time.
bool weight_fetch_compare_tensor(weight_fetch *s, const gguf *own, int index, infer_error *err) {
    const gguf_tensor *t = &own->tensors[index];
    const wire_check asked = {(uint64_t)index, 0};
    uint64_t ours = asked.seed, theirs = 0;
    if (!channel_send(s->channel, FRAME_CHECK, &asked, sizeof asked, err)) return false;
    if (!weight_cache_add_to_checksum(&ours, t->file, t->offset, t->size, s->scratch, err)) {
        error_prefix(err, t->file->name);
        return false;
    }
    return channel_expect(s->channel, FRAME_CHECKSUM, &theirs, sizeof theirs, err) &&
           (ours == theirs ||
            FAIL(err, INFER_ERROR_FORMAT,
                 "its model file has other weights than the first machine's, in %.*s; copy the "
                 "same file there, or start it with none",
                 TEXT_ARGS(t->name)));
}
