// kernels.h: the arithmetic that has a SIMD version. A tier is a table of these kernels for one
// instruction set. scalar.c defines what each kernel computes, and every tier gives the same bits.
#ifndef INFER_KERNELS_H
#define INFER_KERNELS_H

#include "base/number.h"
#include "cpu/panel.h"
#include "model/network.h"

// A sum over a row keeps this many partial sums, one for each index modulo SUM_LANES.
enum { SUM_LANES = 16 };

// A delta net's state is cut into slices of this many values, which advance independently. A sum
// over a slice's keys keeps STATE_PARTS partial sums.
enum { STATE_SLICE = 32, STATE_PARTS = 4 };

// 32 activations quantized to int8, as the input of a quantized matrix: x = scale * values.
typedef struct activation_group {
    int8_t values[GROUP]; // never -128
    float scale;
    float sum;          // scale * sum(values), which a format's min multiplies
    int32_t offsets[2]; // -128 sum(values), of all and of the first half; see format.zero
    int32_t excess;     // if it has headroom: its term of the sum in avx512_winograd.inc
} activation_group;

// Winograd's inner product pairs this many of a group's first values with those half a group later.
enum { WINOGRAD_PAIRS = 12 };

// How the tokens of a product were rounded, on every tier, so that some can multiply them faster.
typedef struct input_rounding {
    int headroom; // int8 values are within 128 - headroom, so a code can be added to one; or 0
    bool is_bf16; // the floats are BF16 numbers
} input_rounding;

// The headroom that a format wants in its input: half the range of its codes, or none.
INFER_INLINE int kernel_headroom(const format *f) {
    if (f->id == FORMAT_Q4_K) return 8;
    return f->id == FORMAT_Q5_K ? 16 : 0;
}

// Tells a kernel what to prefetch: after the bytes up to `end`, the thread will read from `next`
// on. With no `next`, it will read straight on.
typedef struct read_order {
    const uint8_t *end, *next;
} read_order;

// out[t][r] = bias[r] + the dot product of row r of the panel with token t.
typedef struct product {
    const format *format;
    const uint8_t *panel;
    const float *bias; // or NULL
    int n_in, n_tokens;
    const activation_group *groups; // [n_in / GROUP][group_stride], for a quantized format
    size_t group_stride;
    const float *const *floats; // [n_tokens][n_in], for a float format
    input_rounding rounding;
    read_order order;
    float *out;
    size_t out_stride;
} product;

// The products of attention over an int16 KV cache:
//   out[t][r] = (row r of the panel . token t) * token_scales[t] * row_scales[r]
// The caller keeps each dot product within 32 bits, so the order of its sum does not matter.
typedef struct int16_product {
    const int16_t *panel;  // [n_pairs][PANEL_ROWS][2]
    const int16_t *tokens; // [n_tokens][token_stride]
    const float *token_scales;
    const uint16_t *row_scales; // as BF16; NULL: ones
    int n_pairs, n_tokens;
    float *out;
    size_t token_stride, out_stride;
} int16_product;

// One token's update of one slice of a head's state.
typedef struct delta_rule {
    float *state; // [size][STATE_SLICE]
    const float *q, *k, *v;
    float beta, decay;
    const float *decays; // or NULL; one for each key channel, with a `decay` of 1
    int size;
    float *out;

    // One sweep over the state can also take S k for the next token, which then needs no sweep of
    // its own for that. With `decays`, these two keys have been multiplied by their token's.
    const float *recalled_k, *next_k; // the latter may be NULL
    float *recalled;                  // [STATE_SLICE]: left as S next_k, or without that as garbage
    bool has_recalled;                // `recalled` already holds S recalled_k
} delta_rule;

// A tier's kernels. Lengths are multiples of SUM_LANES unless a comment says otherwise.
typedef struct kernels {
    const char *name;
    void (*multiply)(const product *p);
    void (*multiply_int16)(const int16_product *p);
    void (*quantize)(activation_group *out, const float *x, int n_groups, int headroom);
    float (*sum_squares)(const float *x, int n); // any n

    // out = x * factor * weights; `weights` may be NULL, and `out` may be `x`.
    void (*scale)(float *out, const float *x, float factor, const float *weights, int n);

    // y = a y + b x
    void (*blend)(float *y, float a, const float *x, float b, int n);

    // out = the sum of weights[i] * rows[i], in order, for any n; `out` may be one of the rows.
    void (*combine)(float *out, const float *const *rows, const float *weights, int n_rows, int n);

    // y += a * b
    void (*multiply_add)(float *y, const float *a, const float *b, int n);
    float (*dot)(const float *a, const float *b, int n);

    // x = e^x
    void (*exponentiate)(float *x, int n);

    // rows[t][column + r] += weights[t] * sums[t][r], for the PANEL_ROWS sums of `n` tokens.
    void (*add_to_rows)(float *const *rows, size_t column, const float *sums, const float *weights,
                        int n);

    // out = x * sigmoid(gates), or x * silu(gates); `out` may be `x`.
    void (*gate)(float *out, const float *x, const float *gates, bool silu, int n);

    // x = x (1 + erf(x / sqrt(2))) / 2
    void (*gelu)(float *x, int n);

    // x = e^(x - max), where -INFINITY gives 0. Returns the sum.
    float (*softmax)(float *x, int n, float *max);

    // The causal convolution: x = silu(taps . (history, x)). The input x is shifted into the
    // history, [CONV_TAPS - 1][n].
    void (*convolve)(float *x, float *history, const float *const taps[CONV_TAPS], int n);

    // The gated delta rule: S = decay S;  S += beta (v - S k) k^T;  out = S q
    void (*recur)(const delta_rule *d);

    // out = x * factor, rounded; each must fit. Returns the sum of their squares.
    float (*round_to_int16)(int16_t *out, const float *x, float factor, int n);

    // Multiplies attention's weights `x` by their values' BF16 scales, in place, and rounds them to
    // multiples of a unit, which it returns. A weight of 0 stays 0, whatever its scale holds.
    float (*round_weights)(int16_t *out, float *x, const uint16_t *scales, int n);

    // Rounds to the nearest BF16 number; `out` may be `x`.
    void (*round_to_bf16)(float *out, const float *x, int n);

    // Convert between floats and F16, as half_from_float and half_to_float do.
    void (*to_halves)(uint16_t *out, const float *x, int n);
    void (*from_halves)(float *out, const uint16_t *halves, int n);

    // Dequantizes GROUP values (F16, Q8_0 or Q4_0) at byte `offset` of each of `n` rows.
    void (*widen)(float *out, const format *f, const uint8_t *const *rows, size_t offset, int n);
} kernels;

// The named tier, or for NULL the fastest. Fails if this CPU cannot run it.
INFER_PRIVATE const kernels *kernels_find(const char *isa, infer_error *err);

INFER_PRIVATE const kernels *scalar_kernels(void);
#ifdef __x86_64__
INFER_PRIVATE const kernels *avx2_kernels(void);
INFER_PRIVATE const kernels *avx_vnni_kernels(void); // NULL if the build lacks them
INFER_PRIVATE const kernels *avx512_kernels(void);
INFER_PRIVATE const kernels *avx512_vnni_kernels(void);
INFER_PRIVATE const kernels *avx512_bf16_kernels(void);
#elif defined(__aarch64__)
INFER_PRIVATE const kernels *neon_kernels(void);
INFER_PRIVATE const kernels *dotprod_kernels(void);
INFER_PRIVATE const kernels *i8mm_kernels(void);
#endif

// ---- The steps that all tiers share

// GELU is within 4e-6 of x sigmoid(x P(x^2)). These are P's coefficients, from the highest power's.
#define GELU_SERIES 2.22526525e-6F, -6.0934428e-5F, -2.50952247e-4F, 7.29398613e-2F, 1.59565515F

INFER_INLINE float kernel_combine_one(const float *const *rows, const float *weights, int n_rows,
                                      int i) {
    float sum = weights[0] * rows[0][i];
    for (int row = 1; row < n_rows; row++) sum = fused(weights[row], rows[row][i], sum);
    return sum;
}

INFER_HOT_INLINE float kernel_sum_lanes(float lanes[SUM_LANES]) {
#pragma GCC unroll 4
    for (int half = SUM_LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

// Attention's weights each fit an int16, and their sum is so small that a weighted sum of 12-bit
// values fits 32 bits. The margin is for rounding. A NaN in the sum is passed on.
INFER_HOT_INLINE float kernel_weight_unit(float largest, float sum) {
    const float by_largest = largest * (1.0F / INT16_MAX), by_sum = sum * (1.0F / (0x100000 - 256));
    return by_largest > by_sum ? by_largest : by_sum;
}

// Sets a group's scale from its largest magnitude, and returns what its inputs are multiplied by.
INFER_HOT_INLINE float kernel_set_scale(activation_group *g, float largest, int headroom) {
    const float limit = (float)(128 - max_int(headroom, 1));
    g->scale = largest / limit;
    return largest > 1e-30F ? limit / largest : 0;
}

// The sum of headroom (x0 + x1) - x0 (x1 + 128) over the pairs, in a factored form. The loop covers
// half a group, so that compilers vectorize it.
INFER_HOT_INLINE int32_t kernel_excess(const activation_group *g, int headroom) {
    static const int8_t is_paired[GROUP / 2] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
    int32_t sum = 0;
    if (headroom == 0) return 0;
    for (int i = 0; i < GROUP / 2; i++) {
        const int16_t first = (int16_t)((headroom - g->values[i]) & is_paired[i]);
        const int16_t second = (int16_t)(g->values[i + GROUP / 2] + 128 - headroom);
        sum += first * second;
    }
    return sum - WINOGRAD_PAIRS * headroom * (128 - headroom);
}

INFER_HOT_INLINE void kernel_set_sums(activation_group *g, int first_half, int second_half,
                                      int headroom) {
    g->excess = kernel_excess(g, headroom);
    g->sum = g->scale * (float)(first_half + second_half);
    g->offsets[0] = -128 * (first_half + second_half);
    g->offsets[1] = -128 * first_half;
}

// The sum of activations that a format's min multiplies: of the whole group or, for a fine format,
// of one half.
INFER_INLINE float kernel_part_sum(const activation_group *g, bool fine, int half) {
    if (!fine) return g->sum;
    const int32_t times_128 = half ? g->offsets[1] - g->offsets[0] : -g->offsets[1];
    return g->scale * (float)(times_128 >> 7);
}

#endif
