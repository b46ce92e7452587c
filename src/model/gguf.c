// gguf.c: turns the header of a GGUF file into tables of metadata and tensors.
// The file is untrusted: every count and offset is checked here, so later code need not check.
// Names and values point into a copy of the header. No weights are read.
#include "model/gguf.h"

enum { GGUF_SIGNED_TYPES = 1 << 1 | 1 << 3 | 1 << 5 | 1 << 11 };

// The size of a value, by GGUF type. For a string, it is the size of the length that comes first.
static const uint8_t gguf_type_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

// Each limit is over ten times what the largest published models need.
enum { GGUF_MAX_HEADER = 256 << 20, GGUF_MAX_ENTRIES = 1 << 16 };

// ---- Looking things up

// Values and tensors both begin with their name.
static int gguf_compare_names(const void *left, const void *right) {
    const text *a = left, *b = right;
    int order = memcmp(a->data, b->data, min_u64(a->size, b->size));
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

const gguf_value *gguf_find(const gguf *g, const char *key) {
    text name = text_of(key);
    return bsearch(&name, g->values, (size_t)g->n_values, sizeof *g->values, gguf_compare_names);
}

const gguf_tensor *gguf_find_tensor(const gguf *g, const char *name) {
    text key = text_of(name);
    return bsearch(&key, g->tensors, (size_t)g->n_tensors, sizeof *g->tensors, gguf_compare_names);
}

bool gguf_is(const gguf_value *v, gguf_kind kind) {
    if (kind == GGUF_STRING || v->type == GGUF_TYPE_STRING)
        return kind == GGUF_STRING && v->type == GGUF_TYPE_STRING;
    return kind == GGUF_NUMBER || (v->type != GGUF_TYPE_F32 && v->type != GGUF_TYPE_F64);
}

uint64_t gguf_bits_at(const gguf_value *v, uint64_t index) {
    size_t size = gguf_type_bytes[v->type];
    reader r = v->items;
    reader_take(&r, index * size);
    return reader_uint(&r, size);
}

double gguf_number_at(const gguf_value *v, uint64_t index) {
    size_t size = gguf_type_bytes[v->type];
    union {
        uint64_t bits;
        float f32;
        double f64;
    } item = {gguf_bits_at(v, index)};
    if (v->type == GGUF_TYPE_F32) return item.f32;
    if (v->type == GGUF_TYPE_F64) return item.f64;
    uint64_t sign = GGUF_SIGNED_TYPES >> v->type & 1 ? UINT64_C(1) << (8 * size - 1) : 0;
    return item.bits & sign ? -(double)((~item.bits & (sign - 1)) + 1) : (double)item.bits;
}

static bool gguf_expect(const gguf_value *v, gguf_kind kind, bool is_array, infer_error *err) {
    static const char names[][8] = {"integer", "number", "string"};
    if (!v || (gguf_is(v, kind) && v->is_array == is_array)) return true;
    return FAIL(err, INFER_ERROR_FORMAT, "%.*s must be %s %s%s", TEXT_ARGS(v->name),
                is_array ? "an array of" : "one", names[kind], is_array ? "s" : "");
}

bool gguf_get_int(const gguf *g, const char *key, int min, int max, int *out, infer_error *err) {
    const gguf_value *v = gguf_find(g, key);
    if (!v) return true;
    if (!gguf_expect(v, GGUF_INTEGER, false, err)) return false;
    double value = gguf_number_at(v, 0);
    if (value < min || value > max)
        return FAIL(err, INFER_ERROR_FORMAT, "%s is %.0f; it must be from %d to %d", key, value,
                    min, max);
    *out = (int)value;
    return true;
}

bool gguf_get_string(const gguf *g, const char *key, const char **out, infer_error *err) {
    const gguf_value *v = gguf_find(g, key);
    if (!gguf_expect(v, GGUF_STRING, false, err)) return false;
    if (v) *out = (const char *)v->items.data + sizeof(uint64_t);
    return true;
}

bool gguf_get_array(const gguf *g, const char *key, gguf_kind kind, const gguf_value **out,
                    infer_error *err) {
    const gguf_value *v = gguf_find(g, key);
    if (!gguf_expect(v, kind, true, err)) return false;
    if (v) *out = v;
    return true;
}

// ---- One header

static bool gguf_check_magic(reader *r, infer_error *err) {
    static const struct {
        size_t at;
        char signature[20], description[56];
    } impostors[] = {
        {0, "<", "a web page; download the file itself"},
        {0, "version https://git", "a Git LFS pointer; run `git lfs pull`"},
        {8, "{\"", "a safetensors file; convert its folder"},
    };
    if (r->size == 0) return FAIL(err, INFER_ERROR_FORMAT, "the file is empty");
    if (memcmp(r->data, "GGUF", min_u64(r->size, 4)) == 0) return true;
    for (int i = 0; i < COUNT_OF(impostors); i++) {
        size_t at = impostors[i].at, size = strlen(impostors[i].signature);
        if (r->size >= at + size && memcmp(r->data + at, impostors[i].signature, size) == 0)
            return FAIL(err, INFER_ERROR_FORMAT, "not GGUF but %s", impostors[i].description);
    }
    return FAIL(err, INFER_ERROR_FORMAT, "not a GGUF file");
}

static bool gguf_parse_value(reader *r, gguf_value *v, infer_error *err) {
    *v = (gguf_value){.name = reader_text(r), .count = 1};
    v->type = reader_u32(r);
    v->is_array = v->type == GGUF_TYPE_ARRAY;
    if (v->is_array) {
        v->type = reader_u32(r);
        v->count = reader_u64(r);
    }
    if (v->type >= sizeof gguf_type_bytes || v->type == GGUF_TYPE_ARRAY)
        return FAIL(err, INFER_ERROR_FORMAT, "key '%.*s' has the invalid type %" PRIu32,
                    TEXT_ARGS(v->name), v->type);
    size_t start = r->pos;
    if (!reader_has(r, v->count, gguf_type_bytes[v->type])) return true;
    if (v->type == GGUF_TYPE_STRING)
        for (uint64_t i = 0; i < v->count && !r->failed; i++) reader_text(r);
    else
        reader_take(r, v->count * gguf_type_bytes[v->type]);
    v->items = (reader){.data = r->data + start, .size = r->pos - start};
    return true;
}

static bool gguf_measure_tensor(gguf_tensor *t, uint32_t type, infer_error *err) {
    t->format = format_find(type);
    if (!t->format) {
        format_refuse(type, err);
        return false;
    }
    if (t->dims[0] % (uint64_t)t->format->block_weights)
        return FAIL(err, INFER_ERROR_FORMAT, "rows of %" PRIu64 " are not whole %s blocks",
                    t->dims[0], t->format->name);
    t->size = (uint64_t)t->format->block_bytes;
    for (int i = 0; i < GGUF_MAX_DIMS; i++) {
        uint64_t n = i == 0 ? t->dims[0] / (uint64_t)t->format->block_weights : t->dims[i];
        if (n == 0 || t->dims[i] > INT_MAX || __builtin_mul_overflow(t->size, n, &t->size))
            return FAIL(err, INFER_ERROR_FORMAT, "a dimension of %" PRIu64 " is impossible",
                        t->dims[i]);
    }
    return true;
}

static bool gguf_parse_tensor(reader *r, gguf_tensor *t, infer_error *err) {
    *t = (gguf_tensor){.name = reader_text(r), .dims = {1, 1, 1, 1}};
    uint32_t rank = reader_u32(r);
    for (uint32_t i = 0; i < rank && i < GGUF_MAX_DIMS; i++) t->dims[i] = reader_u64(r);
    uint32_t type = reader_u32(r);
    t->offset = reader_u64(r);
    if (r->failed) return true;
    if (rank > GGUF_MAX_DIMS)
        error_set(err, INFER_ERROR_FORMAT, "%" PRIu32 " dimensions are more than 4", rank);
    else if (gguf_measure_tensor(t, type, err))
        return true;
    char context[100];
    snprintf(context, sizeof context, "tensor %.*s", TEXT_ARGS(t->name));
    error_prefix(err, context);
    return false;
}

// Sets the counts, and fills the tables if they are allocated. Running out of bytes is not an error
// here: the caller finds it in r->failed.
static bool gguf_parse(reader *r, gguf *g, bool metadata_only, infer_error *err) {
    if (!gguf_check_magic(r, err)) return false;
    reader_take(r, 4);
    uint32_t version = reader_u32(r);
    uint64_t n_tensors = reader_u64(r), n_values = reader_u64(r);
    if (r->failed) return true;
    if (version == 2 << 24 || version == 3 << 24)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "the file is big-endian");
    if (version != 2 && version != 3)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "GGUF version %" PRIu32 " is not 2 or 3",
                    version);
    if (n_tensors > GGUF_MAX_ENTRIES || n_values > GGUF_MAX_ENTRIES)
        return FAIL(err, INFER_ERROR_FORMAT,
                    "%" PRIu64 " keys and %" PRIu64 " tensors; the limit is %d of each", n_values,
                    n_tensors, GGUF_MAX_ENTRIES);
    g->n_values = (int)n_values;
    g->n_tensors = metadata_only ? 0 : (int)n_tensors;
    gguf_value value;
    gguf_tensor tensor;
    for (int i = 0; i < g->n_values && !r->failed; i++)
        if (!gguf_parse_value(r, g->values ? &g->values[i] : &value, err)) return false;
    for (int i = 0; i < g->n_tensors && !r->failed; i++)
        if (!gguf_parse_tensor(r, g->tensors ? &g->tensors[i] : &tensor, err)) return false;
    return true;
}

static bool gguf_too_short(const file *f, uint64_t at, uint64_t size, infer_error *err) {
    return FAIL(err, INFER_ERROR_FORMAT,
                "cut short or damaged: it needs at least %.0f bytes and has %" PRIu64,
                (double)at + (double)size, f->size);
}

// A header does not state its size, so this parses ever longer prefixes until one holds it all.
static bool gguf_measure_header(const file *f, gguf *g, bool metadata_only, allocator host,
                                size_t *header_size, infer_error *err) {
    for (uint64_t size = 1 << 16;;) {
        arena scratch = {.allocator = host};
        size = min_u64(min_u64(size, f->size), GGUF_MAX_HEADER);
        uint8_t *bytes = arena_reserve(&scratch, (size_t)size, 1, err);
        reader r = {.data = bytes, .size = (size_t)size};
        bool ok =
            bytes && file_read(f, bytes, 0, r.size, err) && gguf_parse(&r, g, metadata_only, err);
        arena_free(&scratch);
        *header_size = r.pos;
        if (!ok || !r.failed) return ok;
        if (r.missing > f->size - size) return gguf_too_short(f, size, r.missing, err);
        if (r.missing > GGUF_MAX_HEADER - size)
            return FAIL(err, INFER_ERROR_FORMAT, "the header is over %d MiB",
                        GGUF_MAX_HEADER >> 20);
        size = max_u64(size * 4, size + r.missing);
    }
}

static bool gguf_sort(void *table, int count, size_t size, infer_error *err) {
    qsort(table, (size_t)count, size, gguf_compare_names);
    for (int i = 1; i < count; i++) {
        const char *entry = (const char *)table + (size_t)i * size;
        if (gguf_compare_names(entry - size, entry) == 0)
            return FAIL(err, INFER_ERROR_FORMAT, "%.*s appears twice",
                        TEXT_ARGS(*(const text *)entry));
    }
    return true;
}

// Early Bonsai files give Q2_0's id to blocks of 128 weights. Those take less room, so the next
// tensor starts before this one would end.
static bool gguf_has_larger_blocks(const gguf_tensor *t, const gguf_tensor *next) {
    return t->format->id == FORMAT_Q2_0 && next->offset > t->offset &&
           next->offset - t->offset < t->size;
}

static bool gguf_place_tensors(gguf *g, const file *f, size_t header_size, infer_error *err) {
    int alignment = 32;
    if (!gguf_get_int(g, "general.alignment", 1, 1 << 24, &alignment, err)) return false;
    if (alignment & (alignment - 1))
        return FAIL(err, INFER_ERROR_FORMAT, "alignment %d is not a power of two", alignment);
    uint64_t start = (uint64_t)round_up((int)header_size, alignment), end = 0;
    for (gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        if (t->offset % (uint64_t)alignment || t->offset > INT64_MAX / 2 || t->size > INT64_MAX / 2)
            return FAIL(err, INFER_ERROR_FORMAT, "tensor %.*s cannot be at offset %" PRIu64,
                        TEXT_ARGS(t->name), t->offset);
        if (t + 1 < g->tensors + g->n_tensors && gguf_has_larger_blocks(t, t + 1))
            return FAIL(err, INFER_ERROR_UNSUPPORTED,
                        "tensor %.*s is too short for Q2_0's blocks of 64 weights; early Bonsai "
                        "files, with blocks of 128, are not supported",
                        TEXT_ARGS(t->name));
        t->file = f;
        t->offset += start;
        end = max_u64(end, t->offset + t->size);
    }
    if (end > f->size) return gguf_too_short(f, 0, end, err);
    return true;
}

bool gguf_adopt_header(gguf *g, uint8_t *header, size_t size, bool metadata_only, arena *a,
                       infer_error *err) {
    reader r = {.data = header, .size = size}, counter = r;
    if (!gguf_parse(&counter, g, metadata_only, err)) return false;
    if (counter.failed) return FAIL(err, INFER_ERROR_FORMAT, "the header is cut short");
    g->values = arena_alloc(a, (size_t)g->n_values, sizeof *g->values, err);
    g->tensors = arena_alloc(a, (size_t)g->n_tensors, sizeof *g->tensors, err);
    if (!g->values || !g->tensors || !gguf_parse(&r, g, metadata_only, err)) return false;
    // Terminate string values in place. The byte after a value belongs to the length of the next
    // name, which has already been read.
    for (const gguf_value *v = g->values; v < g->values + g->n_values; v++)
        header[(size_t)(v->items.data - header) + v->items.size] = 0;
    return gguf_sort_values(g, err);
}

bool gguf_read_header(gguf *g, const file *f, bool metadata_only, arena *a, infer_error *err) {
    size_t size = 0;
    if (!gguf_measure_header(f, g, metadata_only, a->allocator, &size, err)) return false;
    uint8_t *header = arena_alloc(a, size + 1, 1, err);
    if (!header || !file_read(f, header, 0, size, err)) return false;
    if (!gguf_adopt_header(g, header, size, metadata_only, a, err)) return false;
    return gguf_place_tensors(g, f, size, err);
}

bool gguf_sort_values(gguf *g, infer_error *err) {
    return gguf_sort(g->values, g->n_values, sizeof *g->values, err);
}

bool gguf_sort_tensors(gguf *g, infer_error *err) {
    return gguf_sort(g->tensors, g->n_tensors, sizeof *g->tensors, err);
}
