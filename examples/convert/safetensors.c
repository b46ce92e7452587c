// safetensors.c: a file is a u64 length, a JSON header of that length, then data. It is untrusted:
// each tensor's shape and extent is checked here. Files are read, not mapped, so one that shrinks
// meanwhile gives an error and no signal.
#include "convert/safetensors.h"

#include "common/disk.h"
#include "platform/platform.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct shard {
    const char *name;
    int fd;
    json *header;
    uint64_t data_start, data_bytes;
} shard;

static size_t count_shards(const checkpoint *c) { return c->shards.size / sizeof(shard); }
static size_t count_tensors(const checkpoint *c) { return c->tensors.size / sizeof(stored_tensor); }
static shard *shard_at(const checkpoint *c, size_t i) { return (shard *)c->shards.data + i; }

static stored_tensor *tensor_at(const checkpoint *c, size_t i) {
    return (stored_tensor *)c->tensors.data + i;
}

bool stored_read(const stored_tensor *t, uint64_t first, size_t count, void *bytes,
                 infer_error *error) {
    return read_at(t->fd, t->file_name, t->offset + encoding_bytes(t->encoding, first), bytes,
                   encoding_bytes(t->encoding, count), error);
}

static const char *short_name(const char *name) {
    while (string_starts(name, "model.") || string_starts(name, "language_model.") ||
           string_starts(name, "bert."))
        name = strchr(name, '.') + 1;
    return name;
}

static const encoding integers = {.name = "I64", .block = 1, .block_bytes = sizeof(int64_t)};

bool stored_is_integer(const stored_tensor *t) { return t->encoding == &integers; }

static bool parse_tensor(const shard *s, const json *entry, stored_tensor *t, infer_error *error) {
    const char *type = json_string(json_get(entry, "dtype"), "missing");
    // The constants of an n-gram hash are the only integers. No weight has such a name.
    bool is_constant = strstr(t->name, ".ple_embedding.") && !string_ends(t->name, ".weight");
    t->encoding = is_constant && strcmp(type, "I64") == 0 ? &integers : encoding_named(type);
    if (!t->encoding || t->encoding->block != 1)
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "its dtype is %.20s; only F32, F16 and BF16 can be converted", type);
    const json *shape = json_get(entry, "shape");
    if (!json_is(shape, JSON_ARRAY) || shape->size > STORED_MAX_RANK)
        return FAILURE(error, INFER_ERROR_FORMAT, "its shape is not a list of up to 3 sizes");
    t->bytes = t->encoding->block_bytes;
    for (const json *item = json_first(shape); item; item = json_next(item)) {
        int64_t size = json_natural(item);
        if (size < 1 || (uint64_t)size > INT64_MAX / t->bytes)
            return FAILURE(error, INFER_ERROR_FORMAT, "its shape has an impossible size");
        t->shape[t->rank++] = size;
        t->bytes *= (uint64_t)size;
    }
    const json *offsets = json_first(json_get(entry, "data_offsets"));
    int64_t begin = json_natural(offsets), end = json_natural(json_next(offsets));
    if (begin < 0 || end - begin != (int64_t)t->bytes)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "its data_offsets do not span the %" PRIu64 " bytes of its shape", t->bytes);
    if ((uint64_t)end > s->data_bytes)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "it ends at byte %" PRIu64 ", but the file is cut short at %" PRIu64,
                       s->data_start + (uint64_t)end, s->data_start + s->data_bytes);
    t->offset = s->data_start + (uint64_t)begin;
    return true;
}

static bool list_tensors(checkpoint *c, const shard *s, infer_error *error) {
    if (!json_is(s->header, JSON_OBJECT))
        return FAILURE(error, INFER_ERROR_FORMAT, "its header is not a JSON object");
    uint64_t total = 0;
    for (const json *entry = json_first(s->header); entry; entry = json_next(entry)) {
        stored_tensor t = {.name = short_name(entry->key),
                           .full_name = entry->key,
                           .file_name = s->name,
                           .fd = s->fd};
        if (strcmp(t.name, "__metadata__") == 0 || string_starts(t.name, "visual.") ||
            string_ends(t.name, "rotary_emb.inv_freq") ||
            strcmp(t.name, "embeddings.position_ids") == 0)
            continue;
        if (!parse_tensor(s, entry, &t, error)) {
            failure_prefix(error, entry->key);
            return false;
        }
        total += t.bytes;
        if (total > s->data_bytes) return FAILURE(error, INFER_ERROR_FORMAT, "its tensors overlap");
        buffer_add(&c->tensors, &t, sizeof t);
    }
    return !c->tensors.failed || FAILURE_MEMORY(error);
}

static bool read_header(shard *s, uint64_t file_bytes, infer_error *error) {
    uint64_t size;
    if (!read_at(s->fd, "the file", 0, &size, sizeof size, error)) return false;
    if (memcmp(&size, "version ", sizeof size) == 0)
        return FAILURE(error, INFER_ERROR_FORMAT, "this is a Git LFS pointer; run git lfs pull");
    if (size > JSON_MAX_BYTES || size + sizeof size > file_bytes)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "cut short, or not safetensors: it has %" PRIu64
                       " bytes and claims a header of %" PRIu64,
                       file_bytes, size);
    s->data_start = sizeof size + size;
    s->data_bytes = file_bytes - s->data_start;
    char *text = malloc(size + 1);
    if (!text) return FAILURE_MEMORY(error);
    if (read_at(s->fd, "the file", sizeof size, text, size, error))
        s->header = json_parse(text, size, error);
    free(text);
    return s->header != NULL;
}

static bool open_shard(checkpoint *c, const char *folder, const char *name, infer_error *error) {
    for (size_t i = 0; i < count_shards(c); i++)
        if (strcmp(shard_at(c, i)->name, name) == 0) return true;
    buffer_add(&c->shards, &(shard){.name = name, .fd = -1}, sizeof(shard));
    if (c->shards.failed) return FAILURE_MEMORY(error);
    shard *s = shard_at(c, count_shards(c) - 1);
    disk_path path = disk_join(folder, name, "");
    // Without O_NONBLOCK, opening a FIFO would wait for a writer.
    s->fd = platform_open(path.text, O_RDONLY | O_NONBLOCK);
    if (s->fd < 0) return FAILURE_ERRNO(error, "cannot open %s", path.text);
    int64_t size = disk_file_size(path.text);
    if (size < 0) return FAILURE(error, INFER_ERROR_FORMAT, "%s is not a file", path.text);
    bool ok = read_header(s, (uint64_t)size, error) && list_tensors(c, s, error);
    if (!ok) failure_prefix(error, path.text);
    return ok;
}

static bool open_shards(checkpoint *c, const char *folder, infer_error *error) {
    disk_path path = disk_join(folder, SAFETENSORS_INDEX, "");
    if (disk_file_size(disk_join(folder, SAFETENSORS_SINGLE, "").text) >= 0 ||
        disk_file_size(path.text) < 0)
        return open_shard(c, folder, SAFETENSORS_SINGLE, error);
    c->index = json_parse_file(path.text, error);
    if (!c->index) return false;
    for (const json *entry = json_first(json_get(c->index, "weight_map")); entry;
         entry = json_next(entry)) {
        const char *name = json_string(entry, "");
        if (!*name || disk_base_name(name) != name)
            return FAILURE(error, INFER_ERROR_FORMAT, "%s: \"%.80s\" is not a file of this folder",
                           path.text, name);
        if (!open_shard(c, folder, name, error)) return false;
    }
    return true;
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp(((const stored_tensor *)a)->name, ((const stored_tensor *)b)->name);
}

bool checkpoint_open(checkpoint *c, const char *folder, infer_error *error) {
    *c = (checkpoint){0};
    if (!open_shards(c, folder, error)) return false;
    if (!c->tensors.data) return FAILURE(error, INFER_ERROR_FORMAT, "%s has no tensors", folder);
    qsort(c->tensors.data, count_tensors(c), sizeof(stored_tensor), compare_tensors);
    for (size_t i = 1; i < count_tensors(c); i++)
        if (compare_tensors(tensor_at(c, i - 1), tensor_at(c, i)) == 0)
            return FAILURE(error, INFER_ERROR_FORMAT, "%s has the tensor %s twice", folder,
                           tensor_at(c, i)->full_name);
    return true;
}

void checkpoint_close(checkpoint *c) {
    for (size_t i = 0; i < count_shards(c); i++) {
        if (shard_at(c, i)->fd >= 0) close(shard_at(c, i)->fd);
        json_free(shard_at(c, i)->header);
    }
    json_free(c->index);
    buffer_free(&c->shards);
    buffer_free(&c->tensors);
}

stored_tensor *checkpoint_find(const checkpoint *c, const char *name) {
    return bsearch(&(stored_tensor){.name = name}, c->tensors.data, count_tensors(c),
                   sizeof(stored_tensor), compare_tensors);
}

const stored_tensor *checkpoint_first_unused(const checkpoint *c) {
    for (size_t i = 0; i < count_tensors(c); i++)
        if (!tensor_at(c, i)->is_used) return tensor_at(c, i);
    return NULL;
}
