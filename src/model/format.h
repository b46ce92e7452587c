// format.h: the ways in which a GGUF file stores weights.
//
// A row is a run of blocks. Every quantized format comes down to groups of 32 weights,
//
//     weight = scale * (code - zero) + min
//
// with unsigned codes of at most 8 bits. Kernels multiply the codes as integers.
#ifndef INFER_FORMAT_H
#define INFER_FORMAT_H

#include "base/base.h"

enum { GROUP = 32 };

// `fine` formats have a scale for each half of a group. `head` and `tail` count the bytes of 16-bit
// fields at the ends of a block; what lies between is 32-bit words.
// clang-format off
#define FLOAT_FORMATS(X) \
    /* name   id  weights bytes head tail bits zero  min    fine */ \
    X(F32,     0,    1,     4,   0,   0,   0,    0, false, false) \
    X(F16,     1,    1,     2,   2,   0,   0,    0, false, false) \
    X(BF16,   30,    1,     2,   2,   0,   0,    0, false, false)
#define QUANTIZED_FORMATS(X) \
    X(Q4_0,    2,   32,    18,   2,   0,   4,    8, false, false) \
    X(Q4_1,    3,   32,    20,   4,   0,   4,    0, true,  false) \
    X(Q5_0,    6,   32,    22,   2,   0,   5,   16, false, false) \
    X(Q5_1,    7,   32,    24,   4,   0,   5,    0, true,  false) \
    X(Q8_0,    8,   32,    34,   2,   0,   8,  128, false, false) \
    X(Q4_K,   12,  256,   144,   4,   0,   4,    0, true,  false) \
    X(Q5_K,   13,  256,   176,   4,   0,   5,    0, true,  false) \
    X(Q6_K,   14,  256,   210,   0,   2,   6,   32, false, true)  \
    X(IQ4_NL, 20,   32,    18,   2,   0,   8,  128, false, false) \
    X(IQ4_XS, 23,  256,   136,   4,   0,   8,  128, false, false)
// clang-format on
#define ALL_FORMATS(X) FLOAT_FORMATS(X) QUANTIZED_FORMATS(X)

#define FORMAT_ID(name, id, ...) FORMAT_##name = (id),
typedef enum format_id { ALL_FORMATS(FORMAT_ID) } format_id;
#undef FORMAT_ID

typedef struct format {
    const char *name;
    format_id id;
    int block_weights, block_bytes, head_bytes, tail_bytes;
    int code_bits; // 0 for floats
    int zero;
    bool has_min, fine;
} format;

typedef struct weight_group {
    uint8_t codes[GROUP];
    float scales[2]; // of each half
    float min;
} weight_group;

// The 16 levels of IQ4_NL and IQ4_XS, plus 128. They are constants of ggml's format.
#define IQ4_LEVELS 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241

// NULL if infer does not run this type.
INFER_PRIVATE const format *format_find(uint32_t id);

// Says which type `id` is, and which types would run.
INFER_PRIVATE void format_refuse(uint32_t id, infer_error *err);

// Group number `index` of a quantized block.
INFER_PRIVATE weight_group format_decode(const format *f, const uint8_t *block, int index);

// Expands `n` weights, a whole number of blocks.
INFER_PRIVATE void format_to_floats(const format *f, const uint8_t *blocks, float *out, int n);

INFER_INLINE size_t format_bytes(const format *f, int n_weights) {
    return (size_t)(n_weights / f->block_weights) * (size_t)f->block_bytes;
}

#endif
