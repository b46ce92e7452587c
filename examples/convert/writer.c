// writer.c: see writer.h.
#include "convert/writer.h"

#include "common/disk.h"
#include "platform/platform.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { GGUF_VERSION = 3, GGUF_ALIGNMENT = 32, MAX_THREADS = 256 };

// A chunk is small so that it stays in the cache, but has the rows that a quantizer needs.
enum { CHUNK_VALUES = 1 << 16, CHUNK_ROWS = 64, MAX_CHUNK_VALUES = 1 << 21 };

static uint64_t aligned(uint64_t size) {
    return (size + GGUF_ALIGNMENT - 1) / GGUF_ALIGNMENT * GGUF_ALIGNMENT;
}

static const output_tensor *tensors_begin(const gguf_output *out) {
    return (const output_tensor *)out->tensors.data;
}

static size_t count_tensors(const gguf_output *out) {
    return out->tensors.size / sizeof(output_tensor);
}

static uint64_t count_values(const tensor_entry *e) {
    return e->shape[0] * e->shape[1] * e->shape[2] * e->shape[3];
}

void output_add(gguf_output *out, output_tensor t) {
    if (t.encoding) {
        t.entry.type = t.encoding->tensor_type;
        t.entry.bytes = encoding_bytes(t.encoding, count_values(&t.entry));
    }
    t.entry.offset = out->data_bytes;
    out->data_bytes += aligned(t.entry.bytes);
    buffer_add(&out->tensors, &t, sizeof t);
}

void output_free(gguf_output *out) {
    buffer_free(&out->metadata.bytes);
    buffer_free(&out->tensors);
}

// ---- The header

static void make_header(const gguf_output *out, buffer *header) {
    buffer_add_string(header, "GGUF");
    metadata_put_u32(header, GGUF_VERSION);
    metadata_put_u64(header, count_tensors(out));
    metadata_put_u64(header, out->metadata.n_keys);
    if (out->metadata.n_keys)
        buffer_add(header, out->metadata.bytes.data, out->metadata.bytes.size);
    for (size_t i = 0; i < count_tensors(out); i++) {
        const tensor_entry *e = &tensors_begin(out)[i].entry;
        metadata_put_string(header, e->name, strlen(e->name));
        metadata_put_u32(header, e->rank);
        buffer_add(header, e->shape, e->rank * sizeof *e->shape);
        metadata_put_u32(header, e->type);
        metadata_put_u64(header, e->offset);
    }
}

bool output_write_header(gguf_output *out, int fd, const char *name, infer_error *error) {
    buffer header = {0};
    make_header(out, &header);
    out->data_start = aligned(header.size);
    bool ok = !(header.failed || out->metadata.bytes.failed || out->tensors.failed) ||
              FAILURE_MEMORY(error);
    ok = ok && ((write_fully(fd, header.data, header.size) &&
                 platform_resize(fd, out->data_start + out->data_bytes)) ||
                FAILURE_ERRNO(error, "cannot write %s", name));
    buffer_free(&header);
    return ok;
}

// ---- The tensors

// Some rows of an encoded tensor, or some bytes of a copied one.
typedef struct chunk {
    const output_tensor *tensor;
    uint64_t first;
    size_t count;
} chunk;

typedef struct writing {
    const gguf_output *out;
    int fd;
    const char *name;

    pthread_mutex_t lock; // guards what follows
    size_t next_tensor;
    uint64_t next_value;
    bool has_failed;
    infer_error error;
} writing;

static uint64_t bytes_of(const output_tensor *t, uint64_t count) {
    return t->encoding ? encoding_bytes(t->encoding, count) : count;
}

static uint64_t place_of(const writing *w, const chunk *c) {
    return w->out->data_start + c->tensor->entry.offset + bytes_of(c->tensor, c->first);
}

static uint64_t chunk_size(uint64_t columns) {
    uint64_t n_rows = CHUNK_ROWS;
    while (n_rows * columns < CHUNK_VALUES) n_rows *= 2;
    while (n_rows * columns > MAX_CHUNK_VALUES && n_rows > 1) n_rows /= 2;
    return n_rows * columns;
}

// Returns false once all are taken, or a thread has failed.
static bool take_chunk(writing *w, chunk *c) {
    pthread_mutex_lock(&w->lock);
    const bool has_more = !w->has_failed && w->next_tensor < count_tensors(w->out);
    if (has_more) {
        const output_tensor *t = &tensors_begin(w->out)[w->next_tensor];
        const uint64_t total = t->encoding ? count_values(&t->entry) : t->entry.bytes;
        const uint64_t step = t->encoding ? chunk_size(t->entry.shape[0]) : CHUNK_VALUES;
        const uint64_t left = total - w->next_value;
        *c = (chunk){t, w->next_value, (size_t)(left < step ? left : step)};
        w->next_value = left > step ? w->next_value + step : 0;
        w->next_tensor += left <= step;
    }
    pthread_mutex_unlock(&w->lock);
    return has_more;
}

static bool write_chunk(const writing *w, const chunk *c, float *values, void *bytes,
                        infer_error *error) {
    const output_tensor *t = c->tensor;
    if (!w->out->read(w->out->context, t, c->first, c->count, values, bytes, error)) return false;
    if (t->encoding && !encoding_holds(t->encoding, values, c->count))
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "a weight of %s is not a number, or is too large for %s", t->entry.name,
                       t->encoding->name);
    const size_t columns = t->entry.shape[0];
    if (t->encoding) t->encoding->encode(values, c->count / columns, columns, bytes);
    return write_at(w->fd, bytes, bytes_of(t, c->count), place_of(w, c)) ||
           FAILURE_ERRNO(error, "cannot write %s", w->name);
}

// Only the caller's thread has `hooks`.
static void write_chunks(writing *w, const convert_options *hooks) {
    const uint64_t total = w->out->data_start + w->out->data_bytes;
    infer_error error;
    float *room = NULL;
    size_t capacity = 0;
    bool ok = true;
    for (chunk c; ok && take_chunk(w, &c);) {
        if (hooks && hooks->progress) hooks->progress(hooks->user, place_of(w, &c), total);
        if (c.count > capacity) {
            free(room);
            capacity = c.count;
            room = malloc(2 * capacity * sizeof *room);
        }
        ok = room ? write_chunk(w, &c, room, room + capacity, &error) : FAILURE_MEMORY(&error);
        if (ok && hooks && hooks->cancel && hooks->cancel(hooks->user))
            ok = FAILURE(&error, INFER_ERROR_CANCELLED, "interrupted");
    }
    free(room);
    if (ok) return;
    pthread_mutex_lock(&w->lock);
    if (!w->has_failed) w->error = error;
    w->has_failed = true;
    pthread_mutex_unlock(&w->lock);
}

static void *help_write(void *w) {
    write_chunks(w, NULL);
    return NULL;
}

// Every CPU that the process may use, unless its cgroup's quota is lower.
static int default_threads(void) {
    infer_machine_info machine;
    infer_machine_describe(&machine);
    const bool is_limited = machine.cpu_quota > 0 && machine.cpu_quota < machine.n_cpus;
    return is_limited ? (int)machine.cpu_quota + 1 : machine.n_cpus;
}

bool output_write_tensors(const gguf_output *out, int fd, const char *name,
                          const convert_options *options, infer_error *error) {
    writing w = {.out = out, .fd = fd, .name = name, .lock = PTHREAD_MUTEX_INITIALIZER};
    const int n_threads = options->n_threads > 0 ? options->n_threads : default_threads();
    pthread_t helpers[MAX_THREADS];
    int n_helpers = 0; // if a thread cannot start, the others do its share
    while (n_helpers < n_threads - 1 && n_helpers < MAX_THREADS &&
           pthread_create(&helpers[n_helpers], NULL, help_write, &w) == 0)
        n_helpers++;
    write_chunks(&w, options);
    for (int i = 0; i < n_helpers; i++) pthread_join(helpers[i], NULL);
    pthread_mutex_destroy(&w.lock);
    if (w.has_failed) return FAILURE(error, w.error.code, "%s", w.error.message);
    const uint64_t total = out->data_start + out->data_bytes;
    if (options->progress) options->progress(options->user, total, total);
    return true;
}

bool output_save(gguf_output *out, const char *path, const convert_options *options,
                 infer_error *error) {
    disk_atomic file;
    bool ok = disk_atomic_open(&file, path, out->metadata.bytes.size + out->data_bytes, error) &&
              output_write_header(out, file.fd, path, error) &&
              output_write_tensors(out, file.fd, path, options, error) &&
              disk_atomic_commit(&file, error);
    disk_atomic_close(&file);
    return ok;
}
