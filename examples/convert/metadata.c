// metadata.c: serialises the keys and values of a GGUF header. Like the library, it needs a
// little-endian machine.
#include "convert/metadata.h"

#include <string.h>

void metadata_put_u32(buffer *b, uint32_t value) { buffer_add(b, &value, sizeof value); }
void metadata_put_u64(buffer *b, uint64_t value) { buffer_add(b, &value, sizeof value); }

void metadata_put_string(buffer *b, const char *text, size_t size) {
    metadata_put_u64(b, size);
    buffer_add(b, text, size);
}

static void put_key(metadata *m, const char *key, metadata_type type) {
    metadata_put_u64(&m->bytes, strlen(m->scope) + 1 + strlen(key));
    buffer_format(&m->bytes, "%s.%s", m->scope, key);
    metadata_put_u32(&m->bytes, type);
    m->n_keys++;
}

void metadata_u32(metadata *m, const char *key, int64_t value) {
    put_key(m, key, METADATA_U32);
    metadata_put_u32(&m->bytes, (uint32_t)value);
}

void metadata_f32(metadata *m, const char *key, double value) {
    put_key(m, key, METADATA_F32);
    buffer_add(&m->bytes, &(float){(float)value}, sizeof(float));
}

void metadata_bool(metadata *m, const char *key, bool value) {
    put_key(m, key, METADATA_BOOL);
    buffer_add(&m->bytes, &(uint8_t){value}, 1);
}

void metadata_string(metadata *m, const char *key, const char *value) {
    put_key(m, key, METADATA_STRING);
    metadata_put_string(&m->bytes, value, strlen(value));
}

void metadata_array(metadata *m, const char *key, metadata_type type, uint64_t count) {
    put_key(m, key, METADATA_ARRAY);
    metadata_put_u32(&m->bytes, type);
    metadata_put_u64(&m->bytes, count);
}
