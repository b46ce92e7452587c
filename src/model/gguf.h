// gguf.h: a GGUF file, or the parts of a split one, as sorted tables of metadata and tensors.
#ifndef INFER_GGUF_H
#define INFER_GGUF_H

#include "base/reader.h"
#include "model/format.h"
#include "os/os.h"

enum { GGUF_MAX_DIMS = 4 };
enum {
    GGUF_TYPE_U32 = 4,
    GGUF_TYPE_I32 = 5,
    GGUF_TYPE_F32 = 6,
    GGUF_TYPE_STRING = 8,
    GGUF_TYPE_ARRAY = 9,
    GGUF_TYPE_I64 = 11,
    GGUF_TYPE_F64 = 12
};

typedef enum gguf_kind { GGUF_INTEGER, GGUF_NUMBER, GGUF_STRING } gguf_kind; // a bool is an integer

typedef struct gguf_value {
    text name;
    uint32_t type; // of the value, or of an array's items
    bool is_array;
    uint64_t count; // 1 unless it is an array
    reader items;   // already checked: a copy of this reader yields `count` items without failing
} gguf_value;

typedef struct gguf_tensor {
    text name;
    const format *format;
    uint64_t dims[GGUF_MAX_DIMS]; // the row length first; 1 past the tensor's rank
    const file *file;
    uint64_t offset, size; // within the file
} gguf_tensor;

typedef struct gguf {
    file *files;
    gguf_value *values; // of the first part
    gguf_tensor *tensors;
    int n_files, n_values, n_tensors;
    uint64_t replaced_bytes; // of the tensors that gguf_replace has put out of use

    // For tensors that are not in a local file. If set, call it before reading a tensor, whose
    // bytes stay readable until the next call.
    bool (*fetch)(void *user, const gguf_tensor *t, infer_error *err);

    // For synthetic models. If set, it replaces the lookup of tensors and makes up one of this name
    // and shape. If `dims` is NULL, it only tells whether the model has such a tensor.
    const gguf_tensor *(*invent)(void *user, const char *name, const uint64_t *dims);
    void *user;
} gguf;

INFER_INLINE bool gguf_fetch(const gguf *g, const gguf_tensor *t, infer_error *err) {
    return !g->fetch || g->fetch(g->user, t, err);
}

// Where a model comes from: a path, or else parts in memory.
typedef struct gguf_source {
    const char *path;
    const infer_bytes *parts;
    int n_parts;
    bool metadata_only; // skips tensors and later parts
} gguf_source;

// The tables live in the arena. Call gguf_close before freeing it, after a failure too.
// Messages name the file.
INFER_PRIVATE bool gguf_open(gguf *g, const gguf_source *source, arena *a, infer_error *err);

// Adds one more file, whose tensors take the place of those of the same names. Call it at most
// once. With no path, it does nothing.
INFER_PRIVATE bool gguf_replace(gguf *g, const char *path, arena *a, infer_error *err);

// The size of the files, without the tensors that were replaced.
INFER_PRIVATE uint64_t gguf_bytes(const gguf *g);

// Replaces or adds metadata. What it needs of the overrides is copied.
INFER_PRIVATE bool gguf_override(gguf *g, const infer_override *overrides, int count, arena *a,
                                 infer_error *err);

// Maps the files into memory.
INFER_PRIVATE bool gguf_map(gguf *g, infer_error *err);

// A number that changes with any write to one of the files, and differs between copies of them. It
// is 0 for a model in memory.
INFER_PRIVATE uint64_t gguf_revision(const gguf *g);

// Closes the files. The tables stay valid.
INFER_PRIVATE void gguf_close(gguf *g);

// The steps of gguf_open. The first reads the tables of one part into a zeroed `g`. The other two
// sort a table by name, and fail if a name appears twice.
INFER_PRIVATE bool gguf_read_header(gguf *g, const file *f, bool metadata_only, arena *a,
                                    infer_error *err);
INFER_PRIVATE bool gguf_sort_values(gguf *g, infer_error *err);
INFER_PRIVATE bool gguf_sort_tensors(gguf *g, infer_error *err);

// Parses a header in memory into a zeroed `g`, whose tables then point into it. The header needs
// one spare byte after its end. The tensors get no file.
INFER_PRIVATE bool gguf_adopt_header(gguf *g, uint8_t *header, size_t size, bool metadata_only,
                                     arena *a, infer_error *err);

INFER_PRIVATE const gguf_value *gguf_find(const gguf *g, const char *key);
INFER_PRIVATE const gguf_tensor *gguf_find_tensor(const gguf *g, const char *name);

INFER_PRIVATE bool gguf_is(const gguf_value *v, gguf_kind kind);

// Item `index` of a numeric value, and its bits, which a double may not hold.
INFER_PRIVATE double gguf_number_at(const gguf_value *v, uint64_t index);
INFER_PRIVATE uint64_t gguf_bits_at(const gguf_value *v, uint64_t index);

// These leave *out alone if the key is absent, and fail if it has the wrong type or range.
INFER_PRIVATE bool gguf_get_int(const gguf *g, const char *key, int min, int max, int *out,
                                infer_error *err);
INFER_PRIVATE bool gguf_get_string(const gguf *g, const char *key, const char **out,
                                   infer_error *err);
INFER_PRIVATE bool gguf_get_array(const gguf *g, const char *key, gguf_kind kind,
                                  const gguf_value **out, infer_error *err);

#endif
