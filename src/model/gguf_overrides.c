// gguf_overrides.c: puts the caller's values in place of a file's metadata, or beside it.
// Everything else reads the table afterwards, so workers and stored state see the overrides too.
#include "model/gguf.h"

// Encodes a value as a file would hold it. A whole number becomes an integer, which serves
// wherever a number or a boolean is read.
static bool gguf_encode_override(gguf_value *v, const infer_override *o, arena *a,
                                 infer_error *err) {
    const size_t key_size = strlen(o->key);
    const uint64_t length = o->string ? strlen(o->string) : 0;
    uint8_t *bytes = arena_alloc(a, sizeof length + length + 1 + key_size, 1, err);
    if (!bytes) return false;
    char *key = (char *)bytes + sizeof length + length + 1;
    memcpy(key, o->key, key_size);
    *v = (gguf_value){.name = {key, key_size},
                      .type = GGUF_TYPE_F64,
                      .count = 1,
                      .items = {.data = bytes, .size = sizeof length + length}};
    if (o->string) {
        v->type = GGUF_TYPE_STRING;
        memcpy(bytes, &length, sizeof length);
        memcpy(bytes + sizeof length, o->string, length);
    } else if (o->number == floor(o->number) && fabs(o->number) < 0x1p63) {
        v->type = GGUF_TYPE_I64;
        memcpy(bytes, &(int64_t){(int64_t)o->number}, sizeof(int64_t));
    } else {
        memcpy(bytes, &o->number, sizeof o->number);
    }
    return true;
}

bool gguf_override(gguf *g, const infer_override *overrides, int count, arena *a,
                   infer_error *err) {
    if (count == 0) return true;
    gguf_value *values = arena_alloc(a, (size_t)g->n_values + (size_t)count, sizeof *values, err);
    if (!values || !argument_is_given(overrides, "overrides", err)) return false;
    g->values = memcpy(values, g->values, (size_t)g->n_values * sizeof *values);
    for (const infer_override *o = overrides; o < overrides + count; o++) {
        if (!argument_is_given(o->key, "an override's key", err)) return false;
        const gguf_value *old = gguf_find(g, o->key);
        gguf_value *v = &values[old ? old - values : g->n_values++];
        if (!gguf_encode_override(v, o, a, err) || !gguf_sort_values(g, err)) return false;
    }
    return true;
}
