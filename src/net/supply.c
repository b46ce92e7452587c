// supply.c: see supply.h.
#include "net/supply.h"

// Past any tensor's number. Workers that share a folder have different places.
static int supply_split_entry(const supply *s) { return 99990 + (int)(s->place % 10); }

_Static_assert((int)CACHE_PIECE == (int)PROTOCOL_CHUNK, "chunks go to the cache as they come");

void supply_release(supply *s) {
    file_close(&s->file);
    arena_free(&s->memory);
    s->current = NULL;
}

// Into `memory`, or else through `writer`.
static bool supply_receive(supply *s, const gguf_tensor *t, uint8_t *memory, cache_writer *writer,
                           infer_error *err) {
    uint32_t index = (uint32_t)(s->first_index + (t - s->tensors));
    if (!channel_send(s->channel, FRAME_WANT, &index, sizeof index, err)) return false;
    for (uint64_t at = 0; at < t->size; at += PROTOCOL_CHUNK) {
        size_t size = (size_t)min_u64(t->size - at, PROTOCOL_CHUNK);
        if (!channel_expect(s->channel, FRAME_WEIGHTS, memory ? memory + at : s->scratch, size,
                            err))
            return false;
        if (!memory) cache_append(writer, s->scratch, size);
    }
    s->n_received += t->size;
    return true;
}

static bool supply_find(supply *s, const gguf_tensor *t, infer_error *err) {
    int index = (int)(t - s->tensors);
    if (s->cache.folder && cache_open(&s->cache, index, t->size, s->scratch, &s->file)) return true;
    cache_writer writer;
    if (s->can_keep && cache_begin(&s->cache, index, t->size, &writer)) {
        infer_error cause;
        bool received = supply_receive(s, t, NULL, &writer, err);
        if (cache_finish(&writer, received ? &s->file : NULL, &cause)) return true;
        if (!received) return false;
        log_line(s->log, INFER_LOG_WARNING, "%s", cause.message);
        s->can_keep = false;
    }
    uint8_t *memory = arena_reserve(&s->memory, (size_t)t->size, 1, err);
    s->file = (file){.name = "the weights received", .size = t->size, .memory = memory};
    s->n_not_kept += t->size;
    return memory && supply_receive(s, t, memory, NULL, err);
}

static bool supply_fetch(void *user, const gguf_tensor *t, infer_error *err) {
    supply *s = user;
    if (t == s->current) return true;
    supply_release(s);
    if (supply_find(s, t, err)) s->current = t;
    return s->current != NULL;
}

void supply_attach(supply *s, gguf *g) {
    s->tensors = g->tensors;
    s->n_tensors = g->n_tensors;
    g->fetch = supply_fetch;
    g->user = s;
    for (gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        t->file = &s->file;
        t->offset = 0;
    }
}

bool supply_attach_shard(supply *s, network *net, int rank_index, int n_ranks, arena *a,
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
    supply_release(s);
    s->first_index = s->n_tensors;
    s->tensors = parts;
    s->n_tensors = net->n_weights;
    const int32_t which[] = {SHARD_VERSION, rank_index, n_ranks};
    s->cache.stamp = hash_checksum(s->cache.stamp, which, sizeof which);
    return true;
}

bool supply_expect(supply *s, const network *net, const bool *blocks, arena *a, infer_error *err) {
    s->n_not_kept = 0;
    s->cache.n_wanted = s->n_tensors;
    bool *wanted = arena_alloc(a, (size_t)s->cache.n_wanted, sizeof *wanted, err);
    if (!wanted) return false;
    for (const weight *w = net->weights; w < net->weights + net->n_weights && s->tensors; w++)
        wanted[w->tensor - s->tensors] |= network_uses(net, blocks, w);
    s->cache.wanted = wanted;
    s->can_keep = s->cache.folder != NULL;
    if (s->can_keep) cache_trim(&s->cache);
    return true;
}

wire_load supply_recall(const supply *s) {
    wire_load load = {0};
    file f;
    if (s->cache.folder &&
        cache_open(&s->cache, supply_split_entry(s), sizeof load, s->scratch, &f)) {
        memcpy(&load, s->scratch, sizeof load);
        file_close(&f);
    }
    return load;
}

void supply_remember(const supply *s, const wire_load *load) {
    cache_writer writer;
    file f;
    if (!s->can_keep || !load->n_machines ||
        !cache_begin(&s->cache, supply_split_entry(s), sizeof *load, &writer))
        return;
    cache_append(&writer, load, sizeof *load);
    if (cache_finish(&writer, &f, NULL)) file_close(&f);
}
