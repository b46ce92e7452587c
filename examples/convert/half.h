// half.h: conversions between floats and F16 numbers.
#ifndef HALF_H
#define HALF_H

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Drops the low `n` bits, rounding to nearest, ties to even.
static inline uint32_t shift_rounded(uint32_t bits, int n) {
    return (bits + (1U << (n - 1)) - 1 + (bits >> n & 1)) >> n;
}

static inline uint16_t half_from_float(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000;
    float size = fabsf(value);
    // Floats near 0.5 are 2^-24 apart, as F16's subnormals are, so the addition does the rounding.
    if (size < 0x1p-14F) return (uint16_t)(sign | (bits_of(size + 0.5F) - bits_of(0.5F)));
    return (uint16_t)(sign | shift_rounded(bits_of(size) - ((127 - 15) << 23), 13));
}

static inline float half_to_float(uint32_t half) {
    uint32_t rest = half & 0x7fff;
    float size = float_of((rest << 13) + ((127 - 15) << 23));
    if (rest < 0x400) size = (float)rest * 0x1p-24F; // subnormal
    if (rest >= 0x7c00) size = NAN;                  // infinities are refused like NaNs
    return float_of(bits_of(size) | (half & 0x8000) << 16);
}

#endif
