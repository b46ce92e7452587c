// scalar.c: the reference kernels, which run anywhere. Their order of operations is the contract.
#include "cpu/kernels.h"

enum { SCALAR_RUN = 256 }; // weights decoded at a time: whole blocks of any format

static float scalar_add_group(float sum, const format *f, const weight_group *w,
                              const activation_group *x) {
    int dots[2] = {0};
    for (int half = 0; half < 2; half++)
        for (int i = half * 16; i < half * 16 + 16; i++)
            dots[half] += (int16_t)(w->codes[i] - f->zero) * x->values[i];
    if (!f->fine) dots[0] += dots[1];
    for (int part = 0; part < (f->fine ? 2 : 1); part++) {
        sum = fused((float)dots[part], w->scales[part] * x->scale, sum);
        if (f->has_min) sum = fused(w->mins[part], kernel_part_sum(x, f->fine, part), sum);
    }
    return sum;
}

// Adds the products of `n` weights of one row, from column `first`, to each token's sum.
static void scalar_add_run(const product *p, const uint8_t *blocks, int first, int n, float *sums) {
    const format *f = p->format;
    if (f->code_bits == 0) {
        float weights[SCALAR_RUN];
        format_to_floats(f, blocks, weights, n);
        for (int i = 0; i < n; i++)
            for (int t = 0; t < p->n_tokens; t++) {
                float *sum = sums + (size_t)t * p->out_stride;
                *sum = fused(weights[i], p->floats[t][first + i], *sum);
            }
        return;
    }
    for (int at = 0; at < n; at += GROUP) {
        weight_group w =
            format_decode(f, blocks + format_bytes(f, at), at % f->block_weights / GROUP);
        const activation_group *x = p->groups + (size_t)(first + at) / GROUP * p->group_stride;
        for (int t = 0; t < p->n_tokens; t++) {
            float *sum = sums + (size_t)t * p->out_stride;
            *sum = scalar_add_group(*sum, f, &w, &x[t]);
        }
    }
}

static void scalar_multiply(const product *p) {
    for (int t = 0; t < p->n_tokens; t++)
        for (int r = 0; r < PANEL_ROWS; r++)
            p->out[(size_t)t * p->out_stride + (size_t)r] = p->bias ? p->bias[r] : 0;
    uint8_t blocks[SCALAR_RUN * sizeof(float)];
    for (int first = 0; first < p->n_in; first += SCALAR_RUN) {
        int n = min_int(SCALAR_RUN, p->n_in - first);
        size_t from = format_bytes(p->format, first), to = format_bytes(p->format, first + n);
        for (int r = 0; r < PANEL_ROWS; r++) {
            panel_extract(blocks, p->panel, r, p->format, from, to);
            scalar_add_run(p, blocks, first, n, p->out + r);
        }
    }
}

static void scalar_multiply_int16(const int16_product *p) {
    for (size_t t = 0; t < (size_t)p->n_tokens; t++) {
        const int16_t *column = p->panel, *x = p->tokens + t * p->token_stride;
        uint32_t sums[PANEL_ROWS] = {0}; // unsigned, since rows that are not in use may overflow
        for (int i = 0; i < p->n_pairs; i++, x += 2)
            for (int r = 0; r < PANEL_ROWS; r++, column += 2)
                sums[r] += (uint32_t)(column[0] * x[0]) + (uint32_t)(column[1] * x[1]);
        for (size_t r = 0; r < PANEL_ROWS; r++) {
            const float sum = (float)(int32_t)sums[r] * p->token_scales[t];
            p->out[t * p->out_stride + r] =
                p->row_scales ? sum * bf16_to_float(p->row_scales[r]) : sum;
        }
    }
}

static void scalar_quantize(activation_group *out, const float *x, int n_groups, int headroom) {
    for (activation_group *g = out; g < out + n_groups; g++, x += GROUP) {
        int largest = 0, sums[2] = {0}; // compared as bits, so that a NaN is not lost
        for (int i = 0; i < GROUP; i++) largest = max_int(largest, (int)float_to_bits(fabsf(x[i])));
        float factor = kernel_set_scale(g, float_from_bits((uint32_t)largest), headroom);
        for (int i = 0; i < GROUP; i++) {
            g->values[i] = (int8_t)float_to_bits(fused(x[i], factor, ROUNDER));
            sums[i / 16] += g->values[i];
        }
        kernel_set_sums(g, sums[0], sums[1], headroom);
    }
}

static float scalar_dot(const float *a, const float *b, int n) {
    float lanes[SUM_LANES] = {0};
    for (int i = 0; i < n; i++) lanes[i % SUM_LANES] = fused(a[i], b[i], lanes[i % SUM_LANES]);
    return kernel_sum_lanes(lanes);
}

static float scalar_sum_squares(const float *x, int n) { return scalar_dot(x, x, n); }

static void scalar_scale(float *out, const float *x, float factor, const float *weights, int n) {
    for (int i = 0; i < n; i++) out[i] = weights ? x[i] * factor * weights[i] : x[i] * factor;
}

static void scalar_blend(float *y, float a, const float *x, float b, int n) {
    for (int i = 0; i < n; i++) y[i] = fused(b, x[i], a * y[i]);
}

static void scalar_combine(float *out, const float *const *rows, const float *weights, int n_rows,
                           int n) {
    for (int i = 0; i < n; i++) out[i] = kernel_combine_one(rows, weights, n_rows, i);
}

static void scalar_multiply_add(float *y, const float *a, const float *b, int n) {
    for (int i = 0; i < n; i++) y[i] = fused(a[i], b[i], y[i]);
}

static void scalar_exponentiate(float *x, int n) {
    for (int i = 0; i < n; i++) x[i] = exponential(x[i]);
}

static void scalar_add_to_rows(float *const *rows, size_t column, const float *sums,
                               const float *weights, int n) {
    for (int t = 0; t < n; t++, sums += PANEL_ROWS)
        scalar_blend(rows[t] + column, 1, sums, weights[t], PANEL_ROWS);
}

static void scalar_gate(float *out, const float *x, const float *gates, bool silu, int n) {
    for (int i = 0; i < n; i++) out[i] = times_sigmoid(silu ? x[i] * gates[i] : x[i], gates[i]);
}

static void scalar_gelu(float *x, int n) {
    static const float series[] = {GELU_SERIES};
    for (int i = 0; i < n; i++) {
        float sum = series[0];
        for (int k = 1; k < COUNT_OF(series); k++) sum = fused(sum, x[i] * x[i], series[k]);
        x[i] = times_sigmoid(x[i], x[i] * sum);
    }
}

static float scalar_softmax(float *x, int n, float *max) {
    float lanes[SUM_LANES] = {0}, top = -INFINITY;
    for (int i = 0; i < n; i++) top = x[i] > top ? x[i] : top;
    for (int i = 0; i < n; i++) {
        x[i] = x[i] - top < EXP_MIN ? 0 : exponential(x[i] - top);
        lanes[i % SUM_LANES] += x[i];
    }
    *max = top + 0; // never -0
    return kernel_sum_lanes(lanes);
}

static void scalar_convolve(float *x, float *history, const float *const taps[CONV_TAPS], int n) {
    for (int i = 0; i < n; i++) {
        float sum = taps[0][i] * history[i];
        for (int tap = 1; tap < CONV_TAPS; tap++) {
            float input = tap < CONV_TAPS - 1 ? history[tap * n + i] : x[i];
            sum = fused(taps[tap][i], input, sum);
            history[(tap - 1) * n + i] = input;
        }
        x[i] = times_sigmoid(sum, sum);
    }
}

static float scalar_recall(const float *column, const float *k, int size) {
    float sums[STATE_PARTS] = {0};
    for (size_t i = 0; i < (size_t)size; i++)
        sums[i % STATE_PARTS] = fused(column[i * STATE_SLICE], k[i], sums[i % STATE_PARTS]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// S = decay S;  S += beta (v - S k) k^T;  out = S q
static void scalar_recur(const delta_rule *d) {
    for (int j = 0; j < STATE_SLICE; j++) {
        float *column = d->state + j;
        const float recalled =
            d->has_recalled ? d->recalled[j] : scalar_recall(column, d->recalled_k, d->size);
        const float delta = d->beta * fused(-d->decay, recalled, d->v[j]);
        for (size_t i = 0; i < (size_t)d->size; i++) {
            const float decay = d->decays ? d->decays[i] : d->decay;
            column[i * STATE_SLICE] = fused(d->k[i], delta, decay * column[i * STATE_SLICE]);
        }
        d->out[j] = scalar_recall(column, d->q, d->size);
        if (d->next_k) d->recalled[j] = scalar_recall(column, d->next_k, d->size);
    }
}

static float scalar_round_to_int16(int16_t *out, const float *x, float factor, int n) {
    float lanes[SUM_LANES] = {0};
    for (int i = 0; i < n; i++) {
        const float rounded = fused(x[i], factor, ROUNDER), value = rounded - ROUNDER;
        out[i] = (int16_t)float_to_bits(rounded);
        lanes[i % SUM_LANES] = fused(value, value, lanes[i % SUM_LANES]);
    }
    return kernel_sum_lanes(lanes);
}

// The scales are powers of two, so their products are exact.
static float scalar_round_weights(int16_t *out, float *x, const uint16_t *scales, int n) {
    float lanes[SUM_LANES] = {0}, largest = 0;
    for (int i = 0; i < n; i++) {
        x[i] = x[i] == 0 ? 0 : x[i] * bf16_to_float(scales[i]);
        largest = x[i] > largest ? x[i] : largest;
        lanes[i % SUM_LANES] += x[i];
    }
    const float unit = kernel_weight_unit(largest, kernel_sum_lanes(lanes));
    scalar_round_to_int16(out, x, 1 / unit, n);
    return unit;
}

static void scalar_round_to_bf16(float *out, const float *x, int n) {
    for (int i = 0; i < n; i++) {
        const uint32_t bits = float_to_bits(x[i]);
        const uint32_t rounded = isnan(x[i]) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
        out[i] = float_from_bits(rounded & 0xffff0000);
    }
}

static void scalar_to_halves(uint16_t *out, const float *x, int n) {
    for (int i = 0; i < n; i++) out[i] = half_from_float(x[i]);
}

static void scalar_from_halves(float *out, const uint16_t *halves, int n) {
    for (int i = 0; i < n; i++) out[i] = half_to_float(halves[i]);
}

static void scalar_widen(float *out, const format *f, const uint8_t *const *rows, size_t offset,
                         int n) {
    for (size_t i = 0; i < (size_t)n; i++)
        format_to_floats(f, rows[i] + offset, out + i * GROUP, GROUP);
}

const kernels *scalar_kernels(void) {
    static const kernels table = {
        .name = "scalar",
        .multiply = scalar_multiply,
        .multiply_int16 = scalar_multiply_int16,
        .quantize = scalar_quantize,
        .sum_squares = scalar_sum_squares,
        .scale = scalar_scale,
        .blend = scalar_blend,
        .combine = scalar_combine,
        .multiply_add = scalar_multiply_add,
        .dot = scalar_dot,
        .exponentiate = scalar_exponentiate,
        .add_to_rows = scalar_add_to_rows,
        .gate = scalar_gate,
        .gelu = scalar_gelu,
        .softmax = scalar_softmax,
        .convolve = scalar_convolve,
        .recur = scalar_recur,
        .round_to_int16 = scalar_round_to_int16,
        .round_weights = scalar_round_weights,
        .round_to_bf16 = scalar_round_to_bf16,
        .to_halves = scalar_to_halves,
        .from_halves = scalar_from_halves,
        .widen = scalar_widen,
    };
    return &table;
}
