// reader.h: the one way to read untrusted bytes.
// Failure is sticky and later reads yield zero: read a record, check `failed`, then use it.
#ifndef INFER_READER_H
#define INFER_READER_H

#include "base/base.h"

typedef struct reader {
    const uint8_t *data;
    size_t size, pos;
    bool failed;
    uint64_t missing; // how many more bytes the failed read needed
} reader;

// Returns whether `count` items of `size` bytes are left, and marks the reader as failed if not.
// Call it before allocating for a count that was read.
INFER_INLINE bool reader_has(reader *r, uint64_t count, uint64_t size) {
    uint64_t bytes = 0, left = r->size - r->pos;
    if (__builtin_mul_overflow(count, size, &bytes)) bytes = UINT64_MAX;
    if (!r->failed && bytes > left) {
        r->failed = true;
        r->missing = bytes - left;
    }
    return !r->failed;
}

INFER_INLINE const uint8_t *reader_take(reader *r, uint64_t size) {
    if (!reader_has(r, size, 1)) return NULL;
    r->pos += (size_t)size;
    return r->data + (r->pos - (size_t)size);
}

// Reads a little-endian integer of up to 8 bytes, at any alignment.
INFER_INLINE uint64_t reader_uint(reader *r, size_t size) {
    const uint8_t *bytes = reader_take(r, size);
    uint64_t value = 0;
    if (bytes) memcpy(&value, bytes, size);
    return value;
}

INFER_INLINE uint32_t reader_u32(reader *r) { return (uint32_t)reader_uint(r, 4); }
INFER_INLINE uint64_t reader_u64(reader *r) { return reader_uint(r, 8); }

// Reads a 64-bit length and then that many bytes.
INFER_INLINE text reader_text(reader *r) {
    uint64_t size = reader_u64(r);
    const uint8_t *bytes = reader_take(r, size);
    return bytes ? (text){(const char *)bytes, (size_t)size} : (text){"", 0};
}

#endif
