// sha256.h: SHA-256 (FIPS 180-4) of a stream of bytes.
#ifndef SHA256_H
#define SHA256_H

#include "infer.h"

enum { SHA256_BLOCK_BYTES = 64, SHA256_DIGITS = 64 };

typedef struct sha256_stream {
    uint32_t state[8];
    uint8_t block[SHA256_BLOCK_BYTES]; // the bytes after the last whole block
    uint64_t size;
    bool uses_instructions; // the CPU's SHA instructions; clear it to use plain C
} sha256_stream;

sha256_stream sha256_start(void);
void sha256_add(sha256_stream *s, const void *data, size_t size);

// Writes the hash of the bytes so far, in hexadecimal.
void sha256_finish(sha256_stream s, char digits[SHA256_DIGITS + 1]);

#endif
