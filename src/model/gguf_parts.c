// gguf_parts.c: finds the parts of a split model, checks that they belong together and joins them.
// A model in one file is the case of one part.
#include "base/hash.h"
#include "model/gguf.h"

enum { PARTS_MAX = 2048, PARTS_NAME_ROOM = 32 };
#define PARTS_SUFFIX "-%05d-of-%05d.gguf"

static bool parts_open(file *f, const gguf_source *source, int index, int count, arena *a,
                       infer_error *err) {
    size_t size = source->path ? strlen(source->path) : 0;
    char *name = arena_alloc(a, size + PARTS_NAME_ROOM, 1, err);
    if (!name) return false;
    if (!source->path) {
        snprintf(name, PARTS_NAME_ROOM,
                 source->n_parts > 1 ? "part %d in memory" : "model in memory", index + 1);
        const infer_bytes *part = &source->parts[index];
        *f = (file){.name = name, .size = part->size, .memory = part->data};
        return true;
    }
    memcpy(name, source->path, size);
    if (index > 0) {
        size_t stem = size - strlen("-00001-of-00002.gguf");
        snprintf(name + stem, PARTS_NAME_ROOM, PARTS_SUFFIX, index + 1, count);
    }
    return file_open(f, name, err);
}

static bool parts_check_source(const gguf_source *source, int count, infer_error *err) {
    if (!source->path) {
        if (source->n_parts == count) return true;
        return FAIL(err, INFER_ERROR_ARGUMENT, "the model has %d parts, and %d were given", count,
                    source->n_parts);
    }
    char suffix[PARTS_NAME_ROOM];
    size_t size = strlen(source->path);
    size_t suffix_size = (size_t)snprintf(suffix, sizeof suffix, PARTS_SUFFIX, 1, count);
    if (count == 1 || (size >= suffix_size && !strcmp(source->path + size - suffix_size, suffix)))
        return true;
    return FAIL(err, INFER_ERROR_FORMAT, "it is the first of %d parts, so its name must end in %s",
                count, suffix);
}

// Tries every later part before it fails, so that one message lists all the missing files.
static bool parts_open_rest(gguf *g, const gguf_source *source, arena *a, infer_error *err) {
    char names[640] = "", numbers[640] = "";
    int n_missing = 0;
    for (int i = 1; i < g->n_files; i++) {
        file *f = &g->files[i];
        infer_error cause = {0};
        if (parts_open(f, source, i, g->n_files, a, &cause)) continue;
        if (!f->is_missing) {
            if (f->name) error_prefix(&cause, f->name);
            return FAIL(err, cause.code, "%s", cause.message);
        }
        char number[16];
        snprintf(number, sizeof number, "%05d", i + 1);
        list_append(names, sizeof names, file_base_name(f->name));
        list_append(numbers, sizeof numbers, number);
        n_missing++;
    }
    if (n_missing == 0) return true;
    return FAIL(err, INFER_ERROR_SYSTEM, "missing %d of its %d parts: %s", n_missing, g->n_files,
                strlen(names) < sizeof names - 1 ? names : numbers);
}

static bool parts_get_place(const gguf *part, int *index, int *count, infer_error *err) {
    *index = *count = 0;
    bool ok = gguf_get_int(part, "split.no", 0, PARTS_MAX - 1, index, err) &&
              gguf_get_int(part, "split.count", 0, PARTS_MAX, count, err);
    *count = max_int(*count, 1); // a merged file says 0
    return ok;
}

static bool parts_append(gguf *g, int index, int n_total, arena *a, infer_error *err) {
    gguf part = {0};
    int stated_index = 0, stated_count = 0;
    if (!gguf_read_header(&part, &g->files[index], false, a, err) ||
        !parts_get_place(&part, &stated_index, &stated_count, err))
        return false;
    if (stated_index != index || stated_count != g->n_files)
        return FAIL(err, INFER_ERROR_FORMAT, "it says that it is part %d of %d, not %d of %d",
                    stated_index + 1, stated_count, index + 1, g->n_files);
    if (part.n_tensors > n_total - g->n_tensors)
        return FAIL(err, INFER_ERROR_FORMAT, "it takes the model past its %d tensors", n_total);
    memcpy(g->tensors + g->n_tensors, part.tensors, (size_t)part.n_tensors * sizeof *g->tensors);
    g->n_tensors += part.n_tensors;
    return true;
}

// Adds the later parts to the first. On failure, *culprit is the file that the message should name.
static bool parts_join(gguf *g, const gguf_source *source, arena *a, const file **culprit,
                       infer_error *err) {
    int index = 0, count = 0, n_total = g->n_tensors;
    if (!parts_get_place(g, &index, &count, err)) return false;
    if (index > 0 && count > 1)
        return FAIL(err, INFER_ERROR_ARGUMENT, "it is part %d of %d; load the first", index + 1,
                    count);
    if (source->metadata_only) return true;
    if (!parts_check_source(source, count, err) ||
        !gguf_get_int(g, "split.tensors.count", g->n_tensors, 1 << 16, &n_total, err))
        return false;
    file *files = arena_alloc(a, (size_t)count + 1, sizeof *files, err); // one for gguf_replace
    gguf_tensor *tensors = arena_alloc(a, (size_t)n_total, sizeof *tensors, err);
    if (!files || !tensors) return false;
    files[0] = g->files[0];
    for (int i = 0; i < g->n_tensors; i++) {
        tensors[i] = g->tensors[i];
        tensors[i].file = files;
    }
    g->files = files;
    g->n_files = count;
    g->tensors = tensors;
    if (!parts_open_rest(g, source, a, err)) return false;
    for (int i = 1; i < count; i++) {
        *culprit = &files[i];
        if (!parts_append(g, i, n_total, a, err)) return false;
    }
    *culprit = files;
    if (count > 1 && g->n_tensors != n_total)
        return FAIL(err, INFER_ERROR_FORMAT, "its parts hold %d of its %d tensors", g->n_tensors,
                    n_total);
    return gguf_sort_tensors(g, err);
}

bool gguf_open(gguf *g, const gguf_source *source, arena *a, infer_error *err) {
    *g = (gguf){.files = arena_alloc(a, 1, sizeof *g->files, err)};
    if (!g->files) return false;
    g->n_files = 1;
    const file *culprit = g->files;
    if (parts_open(g->files, source, 0, 1, a, err) &&
        gguf_read_header(g, g->files, source->metadata_only, a, err) &&
        parts_join(g, source, a, &culprit, err))
        return true;
    if (culprit->name) error_prefix(err, culprit->name);
    return false;
}

static bool parts_replace_tensor(gguf *g, const gguf_tensor *t, infer_error *err) {
    char name[256];
    snprintf(name, sizeof name, "%.*s", (int)t->name.size, t->name.data);
    const gguf_tensor *old = gguf_find_tensor(g, name);
    if (!old || !text_equal(old->name, t->name) || memcmp(old->dims, t->dims, sizeof t->dims) != 0)
        return FAIL(err, INFER_ERROR_FORMAT, "the model has no tensor %s of this shape", name);
    g->replaced_bytes += old->size;
    g->tensors[old - g->tensors] = *t;
    return true;
}

bool gguf_replace(gguf *g, const char *path, arena *a, infer_error *err) {
    if (!path) return true;
    file *f = &g->files[g->n_files++];
    gguf other = {0};
    bool ok = parts_open(f, &(gguf_source){.path = path}, 0, 1, a, err) &&
              gguf_read_header(&other, f, false, a, err) && gguf_sort_tensors(&other, err);
    for (int i = 0; ok && i < other.n_tensors; i++)
        ok = parts_replace_tensor(g, &other.tensors[i], err);
    if (!ok) error_prefix(err, path);
    return ok;
}

uint64_t gguf_bytes(const gguf *g) {
    uint64_t bytes = 0;
    for (int i = 0; i < g->n_files; i++) bytes += g->files[i].size;
    return bytes - min_u64(g->replaced_bytes, bytes);
}

bool gguf_map(gguf *g, infer_error *err) {
    for (file *f = g->files; f < g->files + g->n_files; f++) {
        if (file_map(f, err)) continue;
        error_prefix(err, f->name);
        return false;
    }
    return true;
}

uint64_t gguf_revision(const gguf *g) {
    uint64_t revision = 0;
    for (const file *f = g->files; f < g->files + g->n_files && f->is_open; f++)
        revision = hash_checksum(revision, &f->revision, sizeof f->revision);
    return revision;
}

void gguf_close(gguf *g) {
    for (int i = 0; i < g->n_files; i++) file_close(&g->files[i]);
}
