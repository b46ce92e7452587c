// number.h: RDNA's conversions and bit operations. They have no branches that would keep a loop
// over lanes from being vectorised.
#ifndef RDNA_NUMBER_H
#define RDNA_NUMBER_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define LENGTH_OF(array) (sizeof(array) / sizeof *(array))

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE uint64_t same_bits(uint64_t bits) { return bits; }

// The bits of an expression, whether it is a float or an integer.
#define BITS(value) _Generic((value), float : bits_of, default : same_bits)(value)

INLINE uint32_t min_u(uint32_t a, uint32_t b) { return a < b ? a : b; }
INLINE uint32_t max_u(uint32_t a, uint32_t b) { return a > b ? a : b; }
INLINE int32_t min_i(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t max_i(int32_t a, int32_t b) { return a > b ? a : b; }

// A NaN loses to a number, and -0 is below +0.
INLINE float min_f(float x, float y) {
    float least = ((x < y) | (isnan(y) != 0)) ? x : y;
    return x == y ? float_of(bits_of(x) | bits_of(y)) : least;
}

INLINE float max_f(float x, float y) {
    float most = ((x > y) | (isnan(y) != 0)) ? x : y;
    return x == y ? float_of(bits_of(x) & bits_of(y)) : most;
}

INLINE int64_t saturate(int64_t n, int64_t least, int64_t most) {
    return n < least ? least : n > most ? most : n;
}

// Conversions to integers truncate and saturate, and turn a NaN into 0.
INLINE uint32_t float_to_u32(float x) {
    return x >= 0x1p32F ? UINT32_MAX : x > 0 ? (uint32_t)x : 0;
}

INLINE int32_t float_to_i32(float x) {
    int32_t n = (int32_t)(fabsf(x) < 0x1p31F ? x : 0);
    return x >= 0x1p31F ? INT32_MAX : x <= -0x1p31F ? INT32_MIN : n;
}

// Converts the half in the low 16 bits. The result is right even if the CPU flushes denormals.
INLINE float from_half(uint32_t half) {
    int32_t magnitude = (int32_t)(half & 0x7fff);
    uint32_t normal = ((uint32_t)magnitude << 13) + (magnitude >= 0x7c00 ? 224U << 23 : 112U << 23);
    uint32_t tiny = bits_of((float)magnitude * 0x1p-24F);
    return float_of((magnitude < 0x400 ? tiny : normal) | (half & 0x8000) << 16);
}

INLINE uint32_t to_half(float x, bool toward_zero) {
    const uint32_t least_normal = 113U << 23, infinity = 255U << 23;
    uint32_t magnitude = bits_of(x) & 0x7fffffff;
    uint32_t rounding = toward_zero ? 0 : 0xfff + (magnitude >> 13 & 1);
    uint32_t normal = min_u((magnitude - (112U << 23) + rounding) >> 13, 0x7c00 - toward_zero);
    float units = float_of(min_u(magnitude, least_normal)) * 0x1p24F;
    uint32_t tiny = (uint32_t)(int32_t)(toward_zero ? units : rintf(units));
    uint32_t finite = magnitude < least_normal ? tiny : normal;
    uint32_t special = magnitude > infinity ? 0x7e00 : 0x7c00;
    return (magnitude < infinity ? finite : special) | (bits_of(x) >> 16 & 0x8000);
}

INLINE uint32_t pair_of(uint32_t low, uint32_t high) { return (low & 0xffff) | high << 16; }

// A mask of the lowest n bits.
INLINE uint64_t low_bits(uint32_t n) { return n < 64 ? (UINT64_C(1) << n) - 1 : UINT64_MAX; }

// Extends the sign of a field of 1 to 32 bits.
INLINE int32_t signed_field(uint32_t a, uint32_t width) {
    return (int32_t)(a << (32 - width)) >> (32 - width);
}

// Extracts a field of 0 to 32 bits, with its sign.
INLINE int32_t extract_signed(int32_t a, uint32_t offset, uint32_t width) {
    return width ? signed_field((uint32_t)(a >> offset), width) : 0;
}

INLINE uint32_t reverse_bits(uint32_t a) {
    a = (a & 0x55555555) << 1 | (a >> 1 & 0x55555555);
    a = (a & 0x33333333) << 2 | (a >> 2 & 0x33333333);
    return __builtin_bswap32((a & 0x0f0f0f0f) << 4 | (a >> 4 & 0x0f0f0f0f));
}

// These two give -1 if no bit is set.
INLINE int32_t leading_zeros(uint32_t a) { return a ? __builtin_clz(a) : -1; }
INLINE int32_t trailing_zeros(uint64_t a) { return a ? __builtin_ctzll(a) : -1; }

#endif
