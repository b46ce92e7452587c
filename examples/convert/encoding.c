// encoding.c: the table of encodings, and those that need no search: F32, F16, BF16 and Q8_0, whose
// rounding is that of llama.cpp's converter, bit for bit.
#include "convert/encoding.h"

#include "common/util.h"
#include "convert/half.h"
#include "convert/quantize.h"
#include "convert/scale_search.h"

#include <float.h>
#include <math.h>
#include <string.h>
#include <strings.h>

// A compiler vectorises a loop at -O2 only if it knows its length, so long ones go by strips.
enum { Q8_BLOCK = 32, STRIP = 32 };

typedef struct q8_block {
    uint16_t scale; // F16
    int8_t steps[Q8_BLOCK];
} q8_block;

static void encode_f32(const float *values, size_t n_rows, size_t columns, void *bytes) {
    const size_t count = n_rows * columns;
    memcpy(bytes, values, count * sizeof *values);
}

static void decode_f32(const void *bytes, size_t count, float *values) {
    memcpy(values, bytes, count * sizeof *values);
}

static void encode_f16(const float *values, size_t n_rows, size_t columns, void *bytes) {
    const size_t count = n_rows * columns;
    uint16_t *halves = bytes;
    for (size_t i = 0; i < count; i++) halves[i] = half_from_float(values[i]);
}

static void decode_f16(const void *bytes, size_t count, float *values) {
    const uint16_t *halves = bytes;
    for (size_t i = 0; i < count; i++) values[i] = half_to_float(halves[i]);
}

static void encode_bf16(const float *values, size_t n_rows, size_t columns, void *bytes) {
    const size_t count = n_rows * columns;
    uint16_t *halves = bytes;
    for (size_t i = 0; i < count; i++) halves[i] = (uint16_t)shift_rounded(bits_of(values[i]), 16);
}

static void decode_bf16(const void *restrict bytes, size_t count, float *restrict values) {
    const uint16_t *halves = bytes;
    for (; count >= STRIP; count -= STRIP, halves += STRIP, values += STRIP)
        for (int i = 0; i < STRIP; i++) values[i] = float_of((uint32_t)halves[i] << 16);
    for (size_t i = 0; i < count; i++) values[i] = float_of((uint32_t)halves[i] << 16);
}

static void encode_q8_0(const float *values, size_t n_rows, size_t columns, void *bytes) {
    const size_t count = n_rows * columns;
    q8_block *blocks = bytes;
    for (size_t b = 0; b < count / Q8_BLOCK; b++, values += Q8_BLOCK) {
        q8_block *block = &blocks[b];
        float largest = 0;
        for (int i = 0; i < Q8_BLOCK; i++)
            largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
        float scale = largest / 127, inverse = scale >= FLT_MIN ? 1 / scale : 0;
        block->scale = half_from_float(scale);
        for (int i = 0; i < Q8_BLOCK; i++) {
            float steps = values[i] * inverse;
            block->steps[i] = (int8_t)(steps + copysignf(0x1.fffffep-2F, steps)); // roundf, inline
        }
    }
}

static void decode_q8_0(const void *restrict bytes, size_t count, float *restrict values) {
    const q8_block *blocks = bytes;
    for (size_t b = 0; b < count / Q8_BLOCK; b++, values += Q8_BLOCK) {
        const float scale = half_to_float(blocks[b].scale);
        for (int i = 0; i < Q8_BLOCK; i++) values[i] = scale * (float)blocks[b].steps[i];
    }
}

// clang-format off
static const encoding encodings[] = {
    // name    id  block bytes limit         encode           decode       fallback
    {"F32",     0,   1,    4, FLT_MAX,      encode_f32,      decode_f32,  NULL},
    {"F16",     1,   1,    2, 65504,        encode_f16,      decode_f16,  NULL},
    {"BF16",   30,   1,    2, 0x1.fep127F,  encode_bf16,     decode_bf16, NULL},
    {"Q8_0",    8,  32,   34, 65504 * 127,  encode_q8_0,     decode_q8_0, "F16"},
    {"Q4_0",    2,  32,   18, SEARCH_LIMIT, quantize_q4_0,   NULL,        "F16"},
    {"Q5_0",    6,  32,   22, SEARCH_LIMIT, quantize_q5_0,   NULL,        "F16"},
    {"Q5_1",    7,  32,   24, SEARCH_LIMIT, quantize_q5_1,   NULL,        "F16"},
    {"IQ4_NL", 20,  32,   18, SEARCH_LIMIT, quantize_iq4_nl, NULL,        "F16"},
    {"Q4_K",   12, 256,  144, SEARCH_LIMIT, quantize_q4_k,   NULL,        "Q5_0"},
    {"Q5_K",   13, 256,  176, SEARCH_LIMIT, quantize_q5_k,   NULL,        "Q5_1"},
    {"Q6_K",   14, 256,  210, SEARCH_LIMIT, quantize_q6_k,   NULL,        "Q8_0"},
    {"IQ4_XS", 23, 256,  136, SEARCH_LIMIT, quantize_iq4_xs, NULL,        "IQ4_NL"},
};
// clang-format on

const encoding *encoding_named(const char *name) {
    for (size_t i = 0; i < LENGTH_OF(encodings); i++)
        if (strcasecmp(name, encodings[i].name) == 0) return &encodings[i];
    return NULL;
}

const encoding *encoding_for_rows(const encoding *e, uint64_t columns) {
    while (columns % e->block) e = encoding_named(e->fallback);
    return e;
}

uint64_t encoding_bytes(const encoding *e, uint64_t count) {
    return count / e->block * e->block_bytes;
}

bool encoding_holds(const encoding *e, const float *values, size_t count) {
    const float limit = e->limit;
    int holds = 1;
    for (; count >= STRIP; count -= STRIP, values += STRIP)
        for (int i = 0; i < STRIP; i++) holds &= fabsf(values[i]) <= limit;
    for (size_t i = 0; i < count; i++) holds &= fabsf(values[i]) <= limit;
    return holds;
}

// The library decodes every type that it runs. The usual sources are faster here.
void encoding_decode(uint32_t tensor_type, const void *bytes, size_t count, float *values) {
    const encoding *e = encodings;
    while (e < encodings + LENGTH_OF(encodings) && e->tensor_type != tensor_type) e++;
    if (e < encodings + LENGTH_OF(encodings) && e->decode)
        e->decode(bytes, count, values);
    else
        infer_dequantize(tensor_type, bytes, count, values);
}
