// manifest.c: see manifest.h.
#include "model/manifest.h"

#include "base/hash.h"

enum { MANIFEST_SAMPLES = 16, MANIFEST_FEW_SAMPLES = 2, MANIFEST_SAMPLE_BYTES = 4096 };

// Appends to the manifest. While `bytes` is NULL, it only counts the size.
static void manifest_put(manifest *m, const void *data, size_t size) {
    if (m->bytes) memcpy(m->bytes + m->size, data, size);
    m->size += size;
}

static void manifest_put_uint(manifest *m, uint64_t value, size_t size) {
    manifest_put(m, &value, size);
}

static void manifest_put_name(manifest *m, text name) {
    manifest_put_uint(m, name.size, 8);
    manifest_put(m, name.data, name.size);
}

static bool manifest_keeps(const gguf_value *v, text prefix) {
    text start = {v->name.data, min_u64(v->name.size, prefix.size)};
    return text_is(v->name, "general.architecture") || text_equal(start, prefix);
}

static void manifest_write(manifest *m, const gguf *g, text prefix) {
    const gguf_value *end = g->values + g->n_values;
    uint64_t n_kept = 0;
    for (const gguf_value *v = g->values; v < end; v++)
        if (manifest_keeps(v, prefix)) n_kept++;
    m->size = 0;
    manifest_put(m, "GGUF\3\0\0\0", 8);
    manifest_put_uint(m, (uint64_t)g->n_tensors, 8);
    manifest_put_uint(m, n_kept, 8);
    for (const gguf_value *v = g->values; v < end; v++) {
        if (!manifest_keeps(v, prefix)) continue;
        manifest_put_name(m, v->name);
        if (v->is_array) manifest_put_uint(m, GGUF_TYPE_ARRAY, 4);
        manifest_put_uint(m, v->type, 4);
        if (v->is_array) manifest_put_uint(m, v->count, 8);
        manifest_put(m, v->items.data, v->items.size);
    }
    for (const gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        manifest_put_name(m, t->name);
        manifest_put_uint(m, GGUF_MAX_DIMS, 4);
        manifest_put(m, t->dims, sizeof t->dims);
        manifest_put_uint(m, t->format->id, 4);
        manifest_put_uint(m, 0, 8);
    }
}

// Adds evenly spaced samples of a tensor to the fingerprint. A small tensor is read whole.
static bool manifest_sample(manifest *m, const gguf_tensor *t, uint64_t n_samples,
                            infer_error *err) {
    uint8_t sample[MANIFEST_SAMPLE_BYTES];
    uint64_t stride = max_u64((t->size + n_samples - 1) / n_samples, sizeof sample);
    for (uint64_t at = 0; at < t->size; at += stride) {
        size_t size = (size_t)min_u64(t->size - at, sizeof sample);
        if (!file_read(t->file, sample, t->offset + at, size, err)) {
            error_prefix(err, t->file->name);
            return false;
        }
        m->fingerprint = hash_checksum(m->fingerprint, sample, size);
    }
    return true;
}

// With `is_thorough`, every expert is sampled, since a fine-tune may change just one.
static bool manifest_build(manifest *m, const gguf *g, bool is_thorough, arena *a,
                           infer_error *err) {
    const char *name = "";
    if (!gguf_get_string(g, "general.architecture", &name, err)) return false;
    *m = (manifest){0};
    manifest_write(m, g, text_of(name));
    if (m->size > MANIFEST_MAX_BYTES)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "the model's keys and tensor names are over %d MiB", MANIFEST_MAX_BYTES >> 20);
    m->bytes = arena_alloc(a, m->size, 1, err);
    if (!m->bytes) return false;
    manifest_write(m, g, text_of(name));
    m->fingerprint = hash_checksum(0, m->bytes, m->size);
    for (const gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        uint64_t n_samples =
            is_thorough ? max_u64(t->dims[2], MANIFEST_SAMPLES) : MANIFEST_FEW_SAMPLES;
        if (!manifest_sample(m, t, n_samples, err)) return false;
    }
    return true;
}

bool manifest_make(manifest *m, const gguf *g, arena *a, infer_error *err) {
    return manifest_build(m, g, true, a, err);
}

bool manifest_identify(uint64_t *identity, const gguf *g, allocator host, infer_error *err) {
    arena scratch = {.allocator = host};
    manifest m;
    bool ok = manifest_build(&m, g, false, &scratch, err);
    if (ok) *identity = m.fingerprint;
    arena_free(&scratch);
    return ok;
}

uint64_t manifest_cache_key(const manifest *m, const gguf *g) {
    uint64_t cache_key = m->fingerprint;
    for (const file *f = g->files; f < g->files + g->n_files; f++) {
        const uint64_t facts[] = {f->size, f->modified};
        cache_key = f->is_open ? hash_checksum(cache_key, facts, sizeof facts)
                               : hash_checksum(cache_key, f->memory, (size_t)f->size);
    }
    return cache_key;
}
