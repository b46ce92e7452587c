// convert.c: checks a whole folder, then writes the GGUF header and streams the tensors after it, a
// few rows at a time. Memory does not grow with the size of the weights.
#include "convert/convert.h"

#include "common/disk.h"
#include "convert/mapping.h"
#include "convert/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GGUF_VERSION = 3, GGUF_ALIGNMENT = 32, CHUNK_VALUES = 1 << 16 };

typedef struct conversion {
    model_config config;
    checkpoint checkpoint;
    mapping mapping;
    metadata metadata;
    const mapped_tensor *tensors;
    size_t n_tensors;

    disk_atomic file;
    uint64_t written, total;
    infer_progress_hook *progress;
    void *user;
} conversion;

static uint64_t aligned(uint64_t size) {
    return (size + GGUF_ALIGNMENT - 1) / GGUF_ALIGNMENT * GGUF_ALIGNMENT;
}

static void describe_model(conversion *c, const char *folder) {
    metadata *m = &c->metadata;
    m->scope = "general";
    metadata_string(m, "architecture", c->config.architecture->name);
    metadata_string(m, "type", "model");
    char *path = realpath(folder, NULL);
    if (path) metadata_string(m, "name", strrchr(path, '/') + 1);
    free(path);
    metadata_u32(m, "file_type", c->mapping.encoding->file_type);
    metadata_u32(m, "quantization_version", 2);
    config_write(&c->config, c->mapping.has_mtp_layer, m);
    if (c->config.architecture->traits & HAS_STREAMS) ngrams_write(&c->mapping.hash, &c->config, m);
}

// Builds the GGUF header, and returns the size of the whole file.
static uint64_t make_header(const conversion *c, buffer *header) {
    buffer_add_string(header, "GGUF");
    metadata_put_u32(header, GGUF_VERSION);
    metadata_put_u64(header, c->n_tensors);
    metadata_put_u64(header, c->metadata.n_keys);
    buffer_add(header, c->metadata.bytes.data, c->metadata.bytes.size);
    uint64_t offset = 0;
    for (const mapped_tensor *t = c->tensors; t < c->tensors + c->n_tensors; t++) {
        metadata_put_string(header, t->name, strlen(t->name));
        metadata_put_u32(header, (uint32_t)t->rank);
        for (int i = 0; i < t->rank; i++) metadata_put_u64(header, (uint64_t)t->shape[i]);
        metadata_put_u32(header, t->encoding->tensor_type);
        metadata_put_u64(header, offset);
        uint64_t count = (uint64_t)(t->n_matrices * t->n_rows * t->columns);
        offset += aligned(encoding_bytes(t->encoding, count));
    }
    return aligned(header->size) + offset;
}

static bool emit(conversion *c, const void *bytes, size_t size, infer_error *error) {
    if (!disk_atomic_write(&c->file, bytes, size, error)) return false;
    c->written += size;
    if (c->progress && size) c->progress(c->user, c->written, c->total);
    return true;
}

static bool emit_padding(conversion *c, infer_error *error) {
    static const char zeros[GGUF_ALIGNMENT];
    return emit(c, zeros, aligned(c->written) - c->written, error);
}

static bool emit_rows(conversion *c, const mapped_tensor *t, int64_t step, float *values,
                      void *bytes, infer_error *error) {
    for (int64_t matrix = 0; matrix < t->n_matrices; matrix++) {
        for (int64_t row = 0; row < t->n_rows; row += step) {
            int64_t n_rows = t->n_rows - row < step ? t->n_rows - row : step;
            size_t count = (size_t)(n_rows * t->columns);
            if (!mapping_read(&c->mapping, t, matrix, row, n_rows, values, bytes, error))
                return false;
            if (!encoding_holds(t->encoding, values, count))
                return FAILURE(error, INFER_ERROR_FORMAT,
                               "a weight of %s is not a number, or is too large for %s", t->name,
                               t->encoding->name);
            t->encoding->encode(values, count, bytes);
            if (!emit(c, bytes, encoding_bytes(t->encoding, count), error)) return false;
        }
    }
    return emit_padding(c, error);
}

static bool emit_tensor(conversion *c, const mapped_tensor *t, infer_error *error) {
    int64_t step = CHUNK_VALUES / t->columns + 1;
    size_t size = (size_t)(step * t->columns) * sizeof(float);
    float *values = malloc(size);
    void *bytes = malloc(size);
    bool ok = values && bytes ? emit_rows(c, t, step, values, bytes, error) : FAILURE_MEMORY(error);
    free(values);
    free(bytes);
    return ok;
}

static bool emit_file(conversion *c, const buffer *header, infer_error *error) {
    if (!emit(c, header->data, header->size, error) || !emit_padding(c, error)) return false;
    for (size_t i = 0; i < c->n_tensors; i++)
        if (!emit_tensor(c, &c->tensors[i], error)) return false;
    return disk_atomic_commit(&c->file, error);
}

static bool write_file(conversion *c, const char *path, infer_error *error) {
    c->tensors = (const mapped_tensor *)c->mapping.tensors.data;
    c->n_tensors = c->mapping.tensors.size / sizeof *c->tensors;
    buffer header = {0};
    c->total = make_header(c, &header);
    bool ok = false;
    if (header.failed || c->metadata.bytes.failed) {
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    } else {
        ok = disk_atomic_open(&c->file, path, c->total, error) && emit_file(c, &header, error);
        disk_atomic_close(&c->file);
    }
    buffer_free(&header);
    return ok;
}

// A mistake such as `-o model.safetensors` must not overwrite the user's file.
static bool check_replaceable(const char *path, infer_error *error) {
    if (!*path) return FAILURE(error, INFER_ERROR_ARGUMENT, "the output has no name");
    return access(path, F_OK) != 0 || disk_file_size(path) == 0 || disk_is_gguf(path) ||
           FAILURE(error, INFER_ERROR_ARGUMENT,
                   "%s exists and is not a GGUF file; choose another name", path);
}

// A DFlash drafter comes with no tokenizer, and needs none.
static bool describe_vocabulary(conversion *c, const char *folder, infer_error *error) {
    return (c->config.architecture->traits & HAS_DFLASH) ||
           vocabulary_write(folder, &c->config, &c->metadata, error);
}

static bool read_folder(conversion *c, const char *folder, const encoding *type,
                        infer_error *error) {
    if (!config_read(&c->config, folder, error) || !checkpoint_open(&c->checkpoint, folder, error))
        return false;
    if (!mapping_make(&c->mapping, &c->config, &c->checkpoint, type, error)) {
        failure_prefix(error, folder);
        return false;
    }
    describe_model(c, folder);
    return describe_vocabulary(c, folder, error);
}

static void conversion_free(conversion *c) {
    buffer_free(&c->metadata.bytes);
    mapping_free(&c->mapping);
    checkpoint_close(&c->checkpoint);
    config_free(&c->config);
}

bool convert_folder(const char *folder, const char *out_path, const char *type,
                    infer_progress_hook *progress, void *user, infer_error *error) {
    const encoding *target = encoding_named(type ? type : "bf16");
    if (!target || target == encoding_named("f32"))
        return FAILURE(error, INFER_ERROR_ARGUMENT,
                       "the type is %.40s; it must be bf16, f16 or q8_0", type);
    conversion c = {.progress = progress, .user = user};
    bool ok = check_replaceable(out_path, error) && read_folder(&c, folder, target, error) &&
              write_file(&c, out_path, error);
    conversion_free(&c);
    return ok;
}

bool convert_check_folder(const char *folder, infer_error *error) {
    conversion c = {0};
    bool ok = config_read(&c.config, folder, error);
    if (ok && (c.config.architecture->traits & HAS_DFLASH))
        ok = FAILURE(
            error, INFER_ERROR_UNSUPPORTED,
            "it is a DFlash drafter, which cannot run without the model that it drafts for");
    ok = ok && describe_vocabulary(&c, folder, error);
    conversion_free(&c);
    return ok;
}
