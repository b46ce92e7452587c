// simd_rows.inc: the kernels that work along a row. Included once for each tier; see simd.h.

SIMD_INLINE vec_floats TIER(load)(const void *from) {
    vec_floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

SIMD_INLINE vec_words TIER(load_words)(const void *from) { return (vec_words)vec_load(from); }
SIMD_INLINE void TIER(store)(float *to, vec_floats v) { memcpy(to, &v, sizeof v); }

// kernel_sum_lanes, of sums that are in vectors.
SIMD_INLINE float TIER(sum_lanes)(const vec_floats sums[SUM_LANES / LANES]) {
    simd_four fours[SUM_LANES / 4];
    memcpy(fours, sums, sizeof fours);
    const simd_four sum = (fours[0] + fours[2]) + (fours[1] + fours[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Sums of quantized products are kept in `out` between groups.
SIMD_INLINE void TIER(start_sums)(product p) {
    for (int t = 0; t < p.n_tokens; t++) {
        unrolled_for (size_t row = 0; row < PANEL_ROWS; row += LANES)
            vec_store(p.out + (size_t)t * p.out_stride + row,
                      p.bias ? vec_load(p.bias + row) : vec_splat(0));
    }
}

SIMD_INLINE vec_floats TIER(exponential)(vec_floats x) {
    static const float series[] = {EXP_SERIES};
    x = vec_min(vec_splat(EXP_MAX), vec_max(vec_splat(EXP_MIN), x));
    vec_floats rounded = vec_fma(x, vec_splat(EXP_LOG2_E), vec_splat(ROUNDER));
    vec_floats n = rounded - ROUNDER, sum = vec_splat(series[0]);
    vec_floats r = vec_fma(n, vec_splat(-EXP_LN2_LOW), vec_fma(n, vec_splat(-EXP_LN2_HIGH), x));
    unrolled_for (int i = 1; i < COUNT_OF(series); i++) sum = vec_fma(sum, r, vec_splat(series[i]));
    return sum * (vec_floats)(((vec_words)rounded + 127) << 23);
}

SIMD_INLINE vec_floats TIER(times_sigmoid)(vec_floats x, vec_floats gate) {
    return x / (1 + TIER(exponential)(-gate));
}

SIMD void TIER(quantize)(activation_group *out, const float *x, int n_groups, int headroom) {
    for (activation_group *g = out; g < out + n_groups; g++, x += GROUP) {
        vec_ints largest = {0};
        unrolled_for (size_t i = 0; i < GROUP; i += LANES)
            largest = vec_max_ints(largest, (vec_ints)vec_load(x + i) & INT32_MAX);
        float factor =
            kernel_set_scale(g, float_from_bits((uint32_t)vec_largest_int(largest)), headroom);
        vec_words rounded[GROUP / LANES];
        unrolled_for (size_t i = 0; i < GROUP; i += LANES)
            rounded[i / LANES] =
                (vec_words)vec_fma(vec_load(x + i), vec_splat(factor), vec_splat(ROUNDER));
        vec_store_bytes(g->values, rounded);
        kernel_set_sums(g, vec_sum_bytes(g->values), vec_sum_bytes(g->values + 16), headroom);
    }
}

SIMD float TIER(sum_squares)(const float *x, int n) {
    vec_floats sums[SUM_LANES / LANES] = {{0}};
    int i = 0;
    for (; i + SUM_LANES <= n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            vec_floats v = vec_load(x + i + part);
            sums[part / LANES] = vec_fma(v, v, sums[part / LANES]);
        }
    }
    float lanes[SUM_LANES];
    memcpy(lanes, sums, sizeof lanes);
    for (; i < n; i++) lanes[i % SUM_LANES] = fused(x[i], x[i], lanes[i % SUM_LANES]);
    return kernel_sum_lanes(lanes);
}

SIMD void TIER(scale)(float *out, const float *x, float factor, const float *weights, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i) * factor;
        vec_store(out + i, weights ? v * vec_load(weights + i) : v);
    }
}

SIMD void TIER(blend)(float *y, float a, const float *x, float b, int n) {
    for (int i = 0; i < n; i += LANES)
        vec_store(y + i, vec_fma(vec_splat(b), vec_load(x + i), a * vec_load(y + i)));
}

SIMD void TIER(combine)(float *out, const float *const *rows, const float *weights, int n_rows,
                        int n) {
    int i = 0;
    for (; i + 2 * LANES <= n; i += 2 * LANES) {
        vec_floats sums[2];
        unrolled_for (int v = 0; v < 2; v++)
            sums[v] = weights[0] * vec_load(rows[0] + (i + v * LANES));
        for (int row = 1; row < n_rows; row++) {
            unrolled_for (int v = 0; v < 2; v++)
                sums[v] = vec_fma(vec_splat(weights[row]), vec_load(rows[row] + (i + v * LANES)),
                                  sums[v]);
        }
        unrolled_for (int v = 0; v < 2; v++) vec_store(out + (i + v * LANES), sums[v]);
    }
    for (; i < n; i++) out[i] = kernel_combine_one(rows, weights, n_rows, i);
}

SIMD void TIER(multiply_add)(float *y, const float *a, const float *b, int n) {
    for (int i = 0; i < n; i += LANES)
        vec_store(y + i, vec_fma(vec_load(a + i), vec_load(b + i), vec_load(y + i)));
}

SIMD float TIER(dot_floats)(const float *a, const float *b, int n) {
    vec_floats sums[SUM_LANES / LANES] = {{0}};
    for (int i = 0; i < n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES)
            sums[part / LANES] =
                vec_fma(vec_load(a + i + part), vec_load(b + i + part), sums[part / LANES]);
    }
    return TIER(sum_lanes)(sums);
}

SIMD void TIER(exponentiate)(float *x, int n) {
    for (int i = 0; i < n; i += LANES) vec_store(x + i, TIER(exponential)(vec_load(x + i)));
}

// The next panel's sums will be added to the columns that follow, so those are prefetched.
SIMD void TIER(add_to_rows)(float *const *rows, size_t column, const float *sums,
                            const float *weights, int n) {
    for (int t = 0; t < n; t++, sums += PANEL_ROWS) {
        float *to = rows[t] + column;
        const vec_floats factor = vec_splat(weights[t]);
        unrolled_for (size_t r = 0; r < PANEL_ROWS; r += LANES) {
            if (r * sizeof *to % CACHE_LINE == 0) __builtin_prefetch(to + PANEL_ROWS + r, 0, 2);
            vec_store(to + r, vec_fma(factor, vec_load(sums + r), vec_load(to + r)));
        }
    }
}

SIMD void TIER(round_to_bf16)(float *out, const float *x, int n) {
    for (int i = 0; i < n; i += LANES) {
        const vec_words bits = vec_load_words(x + i);
        const vec_words is_nan = (vec_words)((vec_ints)(bits & INT32_MAX) > 0x7f800000);
        const vec_words rounded = bits + ((0x7fff + (bits >> 16 & 1)) & ~is_nan);
        vec_store(out + i, (vec_floats)((rounded | (is_nan & 0x400000)) & 0xffff0000));
    }
}

SIMD void TIER(gate)(float *out, const float *x, const float *gates, bool silu, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i), gate = vec_load(gates + i);
        vec_store(out + i, TIER(times_sigmoid)(silu ? v * gate : v, gate));
    }
}

SIMD void TIER(gelu)(float *x, int n) {
    static const float series[] = {GELU_SERIES};
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i), sum = vec_splat(series[0]);
        unrolled_for (int k = 1; k < COUNT_OF(series); k++)
            sum = vec_fma(sum, v * v, vec_splat(series[k]));
        vec_store(x + i, TIER(times_sigmoid)(v, v * sum));
    }
}

SIMD float TIER(softmax)(float *x, int n, float *max) {
    vec_floats tops = vec_splat(-INFINITY), sums[SUM_LANES / LANES] = {{0}};
    for (int i = 0; i < n; i += LANES) tops = vec_max(vec_load(x + i), tops);
    const float top = vec_largest(tops);
    for (int i = 0; i < n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            vec_floats v = vec_load(x + i + part) - top;
            v = (vec_floats)((vec_ints)TIER(exponential)(v) & ~(v < EXP_MIN));
            vec_store(x + i + part, v);
            sums[part / LANES] += v;
        }
    }
    *max = top + 0; // never -0
    return TIER(sum_lanes)(sums);
}

SIMD void TIER(convolve)(float *x, float *history, const float *const taps[CONV_TAPS], int n) {
    for (int i = 0; i < n; i += LANES) {
        float *older = history + i;
        vec_floats sum = vec_load(taps[0] + i) * vec_load(older);
        unrolled_for (int tap = 1; tap < CONV_TAPS; tap++) {
            vec_floats input = vec_load(tap < CONV_TAPS - 1 ? older + n : x + i);
            sum = vec_fma(vec_load(taps[tap] + i), input, sum);
            vec_store(older, input);
            older += n;
        }
        vec_store(x + i, TIER(times_sigmoid)(sum, sum));
    }
}

SIMD void TIER(widen)(float *out, const format *f, const uint8_t *const *rows, size_t offset,
                      int n) {
    const format_id id = f->id;
    for (int row = 0; row < n; row++, out += GROUP) {
        const uint8_t *block = rows[row] + offset;
        __builtin_prefetch(block + PREFETCH_BYTES, 0, 2);
        if (id == FORMAT_F16) {
            unrolled_for (size_t i = 0; i < GROUP; i += LANES)
                vec_store(out + i, vec_load_halves(block + 2 * i));
            continue;
        }
        // The scale is broadcast by hand, since loading a vector of F16 would run past a Q4_0
        // block.
        uint32_t halves[LANES / 2];
        unrolled_for (size_t i = 0; i < LANES / 2; i++)
            halves[i] = (uint32_t)(block[0] | block[1] << 8) * 0x10001;
        vec_floats scale = vec_load_halves(halves);
        unrolled_for (size_t i = 0; i < GROUP; i += LANES) {
            vec_words codes = id == FORMAT_Q8_0
                                  ? (vec_load_u8(block + 2 + i) ^ 128) - 128
                                  : (vec_load_u8(block + 2 + i % 16) >> i / 16 * 4 & 15) - 8;
            vec_store(out + i, vec_fma(scale, __builtin_convertvector((vec_ints)codes, vec_floats),
                                       vec_splat(0)));
        }
    }
}
