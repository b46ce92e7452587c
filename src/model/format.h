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

// The columns: ggml's type id; the weights and the bytes of a block; the bytes of 16-bit fields at
// the start (`head`) and at the end (`tail`) of a block; the bits of a code; the code that means
// zero; whether there is a min; and whether the format is `fine`, with a scale and a min for each
// half of a group. The rest of a block is 32-bit words. A `head` of 1 is a single byte.
// clang-format off
#define FLOAT_FORMATS(X) \
    /* name    id  weights bytes head tail bits zero  min    fine */ \
    X(F32,      0,    1,     4,   0,   0,   0,    0, false, false) \
    X(F16,      1,    1,     2,   2,   0,   0,    0, false, false) \
    X(BF16,    30,    1,     2,   2,   0,   0,    0, false, false)
#define DIRECT_FORMATS(X) \
    X(Q4_0,     2,   32,    18,   2,   0,   4,    8, false, false) \
    X(Q4_1,     3,   32,    20,   4,   0,   4,    0, true,  false) \
    X(Q5_0,     6,   32,    22,   2,   0,   5,   16, false, false) \
    X(Q5_1,     7,   32,    24,   4,   0,   5,    0, true,  false) \
    X(Q8_0,     8,   32,    34,   2,   0,   8,  128, false, false) \
    X(Q2_K,    10,  256,    84,   0,   4,   2,    0, true,  true)  \
    X(Q3_K,    11,  256,   110,   0,   2,   3,    4, false, true)  \
    X(Q4_K,    12,  256,   144,   4,   0,   4,    0, true,  false) \
    X(Q5_K,    13,  256,   176,   4,   0,   5,    0, true,  false) \
    X(Q6_K,    14,  256,   210,   0,   2,   6,   32, false, true)  \
    X(IQ4_NL,  20,   32,    18,   2,   0,   8,  128, false, false) \
    X(IQ4_XS,  23,  256,   136,   4,   0,   8,  128, false, false) \
    X(MXFP4,   39,   32,    17,   1,   0,   5,   16, false, false) \
    X(NVFP4,   40,   64,    36,   4,   0,   5,   16, false, true)  \
    X(Q2_0,    42,   64,    18,   2,   0,   2,    1, false, false)
#define CODEBOOK_FORMATS(X) \
    X(IQ1_S,   19,  256,    50,   2,   0,   7,   64, false, false) \
    X(IQ1_M,   29,  256,    56,   0,   0,   7,   64, false, true)  \
    X(IQ2_XXS, 16,  256,    66,   2,   0,   7,   64, false, false) \
    X(IQ2_XS,  17,  256,    74,   2,   0,   7,   64, false, true)  \
    X(IQ2_S,   22,  256,    82,   2,   0,   7,   64, false, true)  \
    X(IQ3_XXS, 18,  256,    98,   2,   0,   7,   64, false, false) \
    X(IQ3_S,   21,  256,   110,   2,   0,   7,   64, false, false)
// clang-format on
#define QUANTIZED_FORMATS(X) DIRECT_FORMATS(X) CODEBOOK_FORMATS(X)
#define ALL_FORMATS(X) FLOAT_FORMATS(X) QUANTIZED_FORMATS(X)

#define FORMAT_ID(name, id, ...) FORMAT_##name = (id),
// I32 is for tables of experts, and not for weights.
typedef enum format_id { ALL_FORMATS(FORMAT_ID) FORMAT_I32 = 26 } format_id;
#undef FORMAT_ID

// Whether this build runs a format. It is a macro so that for a constant id, a kernel that it rules
// out is never compiled.
#define FORMAT_IS_BUILT(id) (WITH_RARE_FORMATS || (FORMAT_COMMON_IDS >> (id)&1))
#define FORMAT_BIT(name) (UINT64_C(1) << FORMAT_##name)
#define FORMAT_COMMON_IDS                                                                          \
    (FORMAT_BIT(F32) | FORMAT_BIT(F16) | FORMAT_BIT(BF16) | FORMAT_BIT(Q4_0) | FORMAT_BIT(Q5_0) |  \
     FORMAT_BIT(Q8_0) | FORMAT_BIT(Q4_K) | FORMAT_BIT(Q5_K) | FORMAT_BIT(Q6_K))

enum { FORMAT_ID_LIMIT = 64 }; // the size of a table by id
#define FORMAT_FITS(name, id, ...) _Static_assert((id) < FORMAT_ID_LIMIT, #name);
ALL_FORMATS(FORMAT_FITS)
#undef FORMAT_FITS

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
    float scales[2], mins[2]; // of each half
} weight_group;

// The lookup table (ggml's grid) of an IQ format. An entry gives the levels of `width` weights, as
// indices into `levels` of 16 / width bits each. The even weights fill the entry's low byte, and
// the odd weights its high byte.
typedef struct codebook {
    const uint16_t *entries;
    int n_entries, width;
    uint8_t levels[16]; // as codes, before signs; a 2-bit index times 4 gives the same level
} codebook;

INFER_INLINE uint8_t codebook_code(const codebook *book, int index, int at) {
    int bits = 16 / book->width;
    return book->levels[book->entries[index] >> (at % 2 * 8 + at / 2 * bits) & ((1 << bits) - 1)];
}

// The 16 levels of IQ4_NL and IQ4_XS, plus 128. They are constants of ggml's format.
#define IQ4_LEVELS 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241

// Twice the 16 values of a 4-bit float (E2M1), plus 16. NVFP4 has them too.
#define MXFP4_LEVELS 16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4

// The format with this ggml type id, or NULL if infer does not run it.
INFER_PRIVATE const format *format_find(uint32_t id);

// Sets an error that names the unsupported type `id`, and lists the supported types.
INFER_PRIVATE void format_refuse(uint32_t id, infer_error *err);

// A format's codebook, or NULL unless it is one of CODEBOOK_FORMATS.
INFER_PRIVATE const codebook *format_codebook(format_id id);

// Decodes group number `index` of a quantized block.
INFER_PRIVATE weight_group format_decode(const format *f, const uint8_t *block, int index);

// Dequantizes `n` weights, a whole number of blocks.
INFER_PRIVATE void format_to_floats(const format *f, const uint8_t *blocks, float *out, int n);

INFER_INLINE size_t format_bytes(const format *f, int n_weights) {
    return (size_t)(n_weights / f->block_weights) * (size_t)f->block_bytes;
}

#endif
