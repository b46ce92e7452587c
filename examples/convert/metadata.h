// metadata.h: serialises the keys and values of a GGUF header.
#ifndef METADATA_H
#define METADATA_H

#include "common/util.h"

typedef enum metadata_type {
    METADATA_U32 = 4,
    METADATA_I32 = 5,
    METADATA_F32 = 6,
    METADATA_BOOL = 7,
    METADATA_STRING = 8,
    METADATA_ARRAY = 9,
    METADATA_U64 = 10,
} metadata_type;

typedef struct metadata {
    buffer bytes;
    uint64_t n_keys;
    const char *scope; // each key is written as "scope.key"
} metadata;

void metadata_u32(metadata *m, const char *key, int64_t value);
void metadata_f32(metadata *m, const char *key, double value);
void metadata_bool(metadata *m, const char *key, bool value);
void metadata_string(metadata *m, const char *key, const char *value);

// Starts an array. The caller then puts `count` items into m->bytes.
void metadata_array(metadata *m, const char *key, metadata_type type, uint64_t count);

void metadata_put_u32(buffer *b, uint32_t value);
void metadata_put_u64(buffer *b, uint64_t value);
void metadata_put_string(buffer *b, const char *text, size_t size);

#endif
