// encoding.c: F32, F16, BF16 and Q8_0. Rounding is that of llama.cpp's converter, bit for bit.
#include "convert/encoding.h"

#include "common/util.h"

#include <float.h>
#include <math.h>
#include <string.h>
#include <strings.h>

enum { Q8_BLOCK = 32 };

typedef struct q8_block {
    uint16_t scale; // F16
    int8_t steps[Q8_BLOCK];
} q8_block;

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Drops the low `n` bits, rounding to nearest, ties to even.
static uint32_t shift_rounded(uint32_t bits, int n) {
    return (bits + (1U << (n - 1)) - 1 + (bits >> n & 1)) >> n;
}

static uint16_t to_f16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000;
    float size = fabsf(value);
    // Floats near 0.5 are 2^-24 apart, as F16's subnormals are, so the addition does the rounding.
    if (size < 0x1p-14F) return (uint16_t)(sign | (bits_of(size + 0.5F) - bits_of(0.5F)));
    return (uint16_t)(sign | shift_rounded(bits_of(size) - ((127 - 15) << 23), 13));
}

static float from_f16(uint32_t half) {
    uint32_t rest = half & 0x7fff;
    float size = float_of((rest << 13) + ((127 - 15) << 23));
    if (rest < 0x400) size = (float)rest * 0x1p-24F; // subnormal
    if (rest >= 0x7c00) size = NAN;                  // infinities are refused like NaNs
    return float_of(bits_of(size) | (half & 0x8000) << 16);
}

static void encode_f32(const float *values, size_t count, void *bytes) {
    memcpy(bytes, values, count * sizeof *values);
}

static void decode_f32(const void *bytes, size_t count, float *values) {
    memcpy(values, bytes, count * sizeof *values);
}

static void encode_f16(const float *values, size_t count, void *bytes) {
    uint16_t *halves = bytes;
    for (size_t i = 0; i < count; i++) halves[i] = to_f16(values[i]);
}

static void decode_f16(const void *bytes, size_t count, float *values) {
    const uint16_t *halves = bytes;
    for (size_t i = 0; i < count; i++) values[i] = from_f16(halves[i]);
}

static void encode_bf16(const float *values, size_t count, void *bytes) {
    uint16_t *halves = bytes;
    for (size_t i = 0; i < count; i++) halves[i] = (uint16_t)shift_rounded(bits_of(values[i]), 16);
}

static void decode_bf16(const void *bytes, size_t count, float *values) {
    const uint16_t *halves = bytes;
    for (size_t i = 0; i < count; i++) values[i] = float_of((uint32_t)halves[i] << 16);
}

static void encode_q8_0(const float *values, size_t count, void *bytes) {
    q8_block *blocks = bytes;
    for (size_t b = 0; b < count / Q8_BLOCK; b++, values += Q8_BLOCK) {
        q8_block *block = &blocks[b];
        float largest = 0;
        for (int i = 0; i < Q8_BLOCK; i++)
            largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
        float scale = largest / 127, inverse = scale >= FLT_MIN ? 1 / scale : 0;
        block->scale = to_f16(scale);
        for (int i = 0; i < Q8_BLOCK; i++) {
            float steps = values[i] * inverse;
            block->steps[i] = (int8_t)(steps + copysignf(0x1.fffffep-2F, steps)); // roundf, inline
        }
    }
}

const encoding *encoding_named(const char *name) {
    static const encoding encodings[] = {
        {"F32", 0, 0, 1, 4, FLT_MAX, encode_f32, decode_f32},
        {"F16", 1, 1, 1, 2, 65504, encode_f16, decode_f16},
        {"BF16", 30, 32, 1, 2, 0x1.fep127F, encode_bf16, decode_bf16},
        {"Q8_0", 8, 7, Q8_BLOCK, sizeof(q8_block), 65504 * 127, encode_q8_0, NULL},
    };
    for (size_t i = 0; i < LENGTH_OF(encodings); i++)
        if (strcasecmp(name, encodings[i].name) == 0) return &encodings[i];
    return NULL;
}

uint64_t encoding_bytes(const encoding *e, uint64_t count) {
    return count / e->block * e->block_bytes;
}

bool encoding_holds(const encoding *e, const float *values, size_t count) {
    bool holds = true;
    for (size_t i = 0; i < count; i++) holds &= fabsf(values[i]) <= e->limit;
    return holds;
}
