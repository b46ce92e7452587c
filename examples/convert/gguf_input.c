// gguf_input.c: see gguf_input.h.
#include "convert/gguf_input.h"

#include "common/disk.h"
#include "common/parts.h"
#include "platform/platform.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The limits are the library's.
enum { MAX_HEADER = 256 << 20, MAX_ENTRIES = 1 << 16, MAX_PARTS = 2048 };

// ---- Reading a header

// Failure is sticky, and later reads give zeros.
typedef struct header_reader {
    input_part part;
    uint64_t file_size;
    buffer *bytes; // the start of the file, which grows as it is needed
    size_t at;
    bool failed;
    infer_error *error;
} header_reader;

static void refuse(header_reader *r, const char *reason) {
    if (!r->failed) failure_set(r->error, INFER_ERROR_FORMAT, "%s: %s", r->part.path, reason);
    r->failed = true;
}

// Returns the next `size` bytes, which are valid until the next call, or NULL.
static const char *take(header_reader *r, uint64_t size) {
    if (size > r->file_size - r->at) refuse(r, "it is cut short or damaged");
    if (size > MAX_HEADER - r->at) refuse(r, "its header is over 256 MiB");
    while (!r->failed && r->bytes->size < r->at + size) {
        char piece[1 << 14];
        const uint64_t left = r->file_size - r->bytes->size;
        const size_t n = left < sizeof piece ? (size_t)left : sizeof piece;
        r->failed = !read_at(r->part.fd, r->part.path, r->bytes->size, piece, n, r->error);
        if (!r->failed) buffer_add(r->bytes, piece, n);
        if (r->bytes->failed) r->failed = !FAILURE_MEMORY(r->error);
    }
    if (r->failed) return NULL;
    r->at += size;
    return r->bytes->data + r->at - size;
}

static uint64_t take_integer(header_reader *r, size_t size) {
    uint64_t value = 0;
    const char *bytes = take(r, size);
    if (bytes) memcpy(&value, bytes, size);
    return value;
}

// Returns false if the name had to be cut short.
static bool take_name(header_reader *r, char *name, size_t room) {
    const uint64_t size = take_integer(r, 8);
    const char *bytes = take(r, size);
    if (bytes) snprintf(name, room, "%.*s", (int)size, bytes);
    return strlen(name) == size;
}

static input_key take_key(header_reader *r) {
    // The size of a value, by type. For a string, it is that of the length that comes first.
    static const uint8_t sizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};
    input_key key = {.start = r->at};
    take_name(r, key.name, sizeof key.name);
    uint64_t type = take_integer(r, 4), count = 1;
    if (type == METADATA_ARRAY) {
        type = take_integer(r, 4);
        count = take_integer(r, 8);
    }
    if (type >= LENGTH_OF(sizes) || type == METADATA_ARRAY) refuse(r, "a key has an invalid type");
    for (uint64_t i = 0; i < count && !r->failed; i++) {
        const uint64_t value = take_integer(r, sizes[type]);
        if (type == METADATA_STRING)
            take(r, value);
        else if (type != METADATA_F32 && value <= INT32_MAX && (int64_t)value > key.integer)
            key.integer = (int64_t)value;
    }
    key.size = r->at - key.start;
    return key;
}

static void measure_tensor(header_reader *r, tensor_entry *e) {
    char reason[TENSOR_NAME_ROOM + 100];
    e->bytes = e->shape[0] <= INT32_MAX ? infer_dequantize(e->type, NULL, e->shape[0], NULL) : 0;
    snprintf(reason, sizeof reason,
             "infer cannot read the tensor %s, of type %" PRIu32 " with rows of %" PRIu64, e->name,
             e->type, e->shape[0]);
    if (!e->bytes) refuse(r, reason);
    for (int i = 1; i < TENSOR_MAX_RANK; i++)
        if (!e->shape[i] || __builtin_mul_overflow(e->bytes, e->shape[i], &e->bytes))
            refuse(r, "a tensor has an impossible shape");
}

static input_tensor take_tensor(header_reader *r) {
    tensor_entry e = {.shape = {1, 1, 1, 1}};
    if (!take_name(r, e.name, sizeof e.name)) refuse(r, "a tensor's name is damaged or too long");
    e.rank = (uint32_t)take_integer(r, 4);
    if (e.rank > TENSOR_MAX_RANK) refuse(r, "a tensor has more than 4 dimensions");
    for (uint32_t i = 0; i < e.rank && !r->failed; i++) e.shape[i] = take_integer(r, 8);
    e.type = (uint32_t)take_integer(r, 4);
    e.offset = take_integer(r, 8);
    measure_tensor(r, &e);
    return (input_tensor){e, r->part};
}

// Tensors may not take more room than the file has, even if they overlap.
static void place_tensors(header_reader *r, gguf_input *part) {
    uint64_t alignment = (uint64_t)gguf_input_integer(part, "general.alignment");
    if (!alignment) alignment = 32;
    const uint64_t start = (r->at + alignment - 1) / alignment * alignment;
    const uint64_t room = start < r->file_size ? r->file_size - start : 0;
    uint64_t used = 0;
    for (size_t i = 0; i < part->tensors.size / sizeof(input_tensor) && !r->failed; i++) {
        tensor_entry *e = &((input_tensor *)part->tensors.data)[i].entry;
        if (e->bytes > room - used || e->offset > room - e->bytes)
            refuse(r, "it is cut short or damaged");
        used += e->bytes;
        e->offset += start;
    }
}

static bool read_header(gguf_input *part, input_part file, infer_error *error) {
    header_reader r = {file, (uint64_t)disk_file_size(file.path), &part->header, .error = error};
    take(&r, strlen("GGUF"));
    const uint64_t version = take_integer(&r, 4);
    const uint64_t n_tensors = take_integer(&r, 8), n_keys = take_integer(&r, 8);
    if (version != 2 && version != 3) refuse(&r, "it is not little-endian GGUF of version 2 or 3");
    if (n_tensors > MAX_ENTRIES || n_keys > MAX_ENTRIES)
        refuse(&r, "it has over 65,536 keys or tensors");
    for (uint64_t i = 0; i < n_keys && !r.failed; i++) {
        const input_key key = take_key(&r);
        buffer_add(&part->keys, &key, sizeof key);
    }
    for (uint64_t i = 0; i < n_tensors && !r.failed; i++) {
        const input_tensor t = take_tensor(&r);
        buffer_add(&part->tensors, &t, sizeof t);
    }
    place_tensors(&r, part);
    return !r.failed && (!(part->keys.failed || part->tensors.failed) || FAILURE_MEMORY(error));
}

// ---- The parts

// Reads one file into `part`. The file stays open as long as `in` does. This takes over `path`.
static bool open_part(gguf_input *in, gguf_input *part, char *path, infer_error *error) {
    if (!path) return FAILURE_MEMORY(error);
    const input_part file = {path, platform_open(path, O_RDONLY | O_NONBLOCK)};
    if (file.fd < 0) failure_set_errno(error, "cannot open %s", path);
    buffer_add(&in->parts, &file, sizeof file);
    if (in->parts.failed) {
        close(file.fd);
        free(path);
        return FAILURE_MEMORY(error);
    }
    if (file.fd < 0) return false;
    if (disk_file_size(path) < 0 || !disk_is_gguf(path))
        return FAILURE(error, INFER_ERROR_FORMAT, "%s is not a GGUF file", path);
    return read_header(part, file, error);
}

static char *path_of_part(const char *path, int index) {
    char *other = strdup(path);
    if (other) part_name_change(other, index + 1);
    return other;
}

static bool add_part(gguf_input *in, const char *path, int index, int count, infer_error *error) {
    gguf_input part = {0};
    bool ok = open_part(in, &part, path_of_part(path, index), error);
    if (ok && (gguf_input_integer(&part, "split.no") != index ||
               gguf_input_integer(&part, "split.count") != count))
        ok = FAILURE(error, INFER_ERROR_FORMAT, "part %d of %s says that it is another", index + 1,
                     path);
    if (ok && part.tensors.size) buffer_add(&in->tensors, part.tensors.data, part.tensors.size);
    gguf_input_close(&part);
    return ok && (!in->tensors.failed || FAILURE_MEMORY(error));
}

bool gguf_input_open(gguf_input *in, const char *path, infer_error *error) {
    if (!open_part(in, in, string_format("%s", path), error)) return false;
    const int count = (int)gguf_input_integer(in, "split.count");
    if (count <= 1) return true; // a merged file says 0
    part_name name;
    if (count > MAX_PARTS || !part_name_parse(&name, path) || name.count != count)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "%s is one of %d parts, whose names must end like -00001-of-%05d.gguf", path,
                       count, count);
    gguf_input_close(in); // only the first part has the model's keys
    if (!open_part(in, in, path_of_part(path, 0), error)) return false;
    for (int i = 1; i < count; i++)
        if (!add_part(in, path, i, count, error)) return false;
    const int64_t n_found = (int64_t)(in->tensors.size / sizeof(input_tensor));
    const int64_t n_stated = gguf_input_integer(in, "split.tensors.count");
    return n_found == n_stated ||
           FAILURE(error, INFER_ERROR_FORMAT,
                   "the parts of %s hold %" PRId64 " of its %" PRId64 " tensors", path, n_found,
                   n_stated);
}

void gguf_input_close(gguf_input *in) {
    for (size_t i = 0; i < in->parts.size / sizeof(input_part); i++) {
        const input_part *part = (const input_part *)in->parts.data + i;
        if (part->fd >= 0) close(part->fd);
        free(part->path);
    }
    buffer_free(&in->header);
    buffer_free(&in->keys);
    buffer_free(&in->tensors);
    buffer_free(&in->parts);
}

int64_t gguf_input_integer(const gguf_input *in, const char *pattern) {
    const input_key *keys = (const input_key *)in->keys.data;
    for (size_t i = 0; i < in->keys.size / sizeof *keys; i++)
        if (platform_matches(pattern, keys[i].name)) return keys[i].integer;
    return 0;
}

bool gguf_input_read(const void *context, const output_tensor *t, uint64_t first, size_t count,
                     float *values, void *scratch, infer_error *error) {
    (void)context;
    const input_tensor *from = t->source;
    const uint32_t type = from->entry.type;
    const uint64_t skipped = t->encoding ? infer_dequantize(type, NULL, first, NULL) : first;
    const size_t size = t->encoding ? infer_dequantize(type, NULL, count, NULL) : count;
    if (!read_at(from->part.fd, from->part.path, from->entry.offset + skipped, scratch, size,
                 error))
        return false;
    if (t->encoding) encoding_decode(type, scratch, count, values);
    return true;
}
