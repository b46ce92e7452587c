// number.h: scalar arithmetic that gives the same bits on every machine, and in the SIMD kernels.
#ifndef INFER_NUMBER_H
#define INFER_NUMBER_H

#include "base/base.h"

INFER_HOT_INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INFER_HOT_INLINE uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

// Returns a * b + c, rounded once (FMA). libm's fmaf is a call, and a very slow one on CPUs without
// FMA. The product is exact as a double, so rounding to double and then to float differs from fmaf
// only when the double lies halfway between two floats.
INFER_INLINE float fused(float a, float b, float c) {
#ifndef FP_FAST_FMAF
    double sum = (double)a * b + c;
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if ((bits & 0x1fffffff) != 0x10000000) return (float)sum;
#endif
    return fmaf(a, b, c);
}

INFER_INLINE float half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude < 0x400)
        return float_from_bits(sign | float_to_bits((float)magnitude * 0x1p-24F));
    uint32_t exponent_bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((magnitude << 13) + (exponent_bias << 23)));
}

INFER_INLINE float bf16_to_float(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

#define HALF_MAX 65504.0F

// Adding this to a float below 2^22 rounds it to an integer, which is left in the low bits.
#define ROUNDER 0x1.8p23F

// Converts to f16, rounding to nearest even and saturating. A NaN stays a NaN, so that damaged
// weights are noticed.
INFER_INLINE uint16_t half_from_float(float value) {
    uint32_t sign = float_to_bits(value) >> 16 & 0x8000;
    if (isnan(value)) return 0x7e00;
    float magnitude = fabsf(value) < HALF_MAX ? fabsf(value) : HALF_MAX;
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (float_to_bits(magnitude * 0x1p24F + ROUNDER) & 0x7ff));
    uint32_t bits = float_to_bits(magnitude) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

// e^x = 2^n e^r with |r| <= ln(2)/2, where seven terms of the Taylor series reach 2e-7.
// ln(2) comes in two parts so that r is exact. x is clamped to where 2^n is a normal float.
#define EXP_MIN (-87.0F)
#define EXP_MAX 88.0F
#define EXP_LOG2_E 1.44269504F
#define EXP_LN2_HIGH 0x1.62e4p-1F
#define EXP_LN2_LOW 0x1.7f7d1cp-20F
#define EXP_SERIES 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F

INFER_INLINE float exponential(float x) {
    static const float series[] = {EXP_SERIES};
    x = EXP_MIN > x ? EXP_MIN : x;
    x = EXP_MAX < x ? EXP_MAX : x;
    float rounded = fused(x, EXP_LOG2_E, ROUNDER), n = rounded - ROUNDER;
    float r = fused(n, -EXP_LN2_LOW, fused(n, -EXP_LN2_HIGH, x)), sum = series[0];
    for (int i = 1; i < COUNT_OF(series); i++) sum = fused(sum, r, series[i]);
    return sum * float_from_bits((float_to_bits(rounded) + 127) << 23);
}

// Returns ln(1 + e^x).
INFER_INLINE float softplus(float x) { return x > 20 ? x : (float)log1p((double)exponential(x)); }

// Returns x * sigmoid(gate). With x = gate this is SiLU.
INFER_INLINE float times_sigmoid(float x, float gate) { return x / (1 + exponential(-gate)); }

#endif
