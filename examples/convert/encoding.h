// encoding.h: the number formats that weights are read from and written in.
#ifndef ENCODING_H
#define ENCODING_H

#include "infer.h"

typedef struct encoding {
    const char *name;            // as safetensors and GGUF spell it
    uint32_t tensor_type;        // GGUF's ggml_type
    uint32_t block, block_bytes; // the values in a block, and the block's size
    float limit;                 // the largest magnitude that it holds
    void (*encode)(const float *values, size_t n_rows, size_t columns, void *bytes);
    void (*decode)(const void *bytes, size_t count, float *values); // NULL: left to the library
    const char *fallback; // for rows that are not whole blocks
} encoding;

// Finds an encoding by name, ignoring case. Returns NULL if there is none.
const encoding *encoding_named(const char *name);

// Returns `e`, or the first of its fallbacks whose blocks fill a row.
const encoding *encoding_for_rows(const encoding *e, uint64_t columns);

// Returns the size of `count` values, which must fill whole blocks.
uint64_t encoding_bytes(const encoding *e, uint64_t count);

// Whether the values are all numbers that can be encoded.
bool encoding_holds(const encoding *e, const float *values, size_t count);

// Decodes whole blocks of any type that infer runs.
void encoding_decode(uint32_t tensor_type, const void *bytes, size_t count, float *values);

#endif
