// simd_int16.inc: the kernels of attention over an int16 KV cache. Included once for each tier; see
// simd.h. `dot` says that the CPU has an instruction that multiplies and accumulates at once.

SIMD_INLINE vec_floats TIER(load_bf16)(const uint16_t *from) {
    return (vec_floats)(vec_load_u16(from) << 16);
}

// Multiplies two vectors of rows, from `row` on, by `n_tokens` tokens. Each step prefetches at
// `*ahead`, which it advances by `pace` bytes.
SIMD_INLINE void TIER(multiply_int16_block)(int16_product p, bool dot, size_t row, size_t first,
                                            size_t n_tokens, const uint8_t **ahead, size_t pace) {
    vec_int16_sums sums[INT16_TOKENS][2];
    unrolled_for (size_t t = 0; t < n_tokens; t++) sums[t][0] = sums[t][1] = (vec_int16_sums){0};
    const int16_t *column = p.panel + 2 * row, *x = p.tokens + first * p.token_stride;
    for (int i = 0; i < p.n_pairs; i++, column += (size_t)2 * PANEL_ROWS, x += 2, *ahead += pace) {
        unrolled_for (size_t line = 0; line < (size_t)8 * LANES; line += CACHE_LINE)
            __builtin_prefetch(*ahead + line, 0, 2);
        const vec_words w[2] = {vec_load_words(column), vec_load_words(column + (size_t)2 * LANES)};
        unrolled_for (size_t t = 0; t < n_tokens; t++) {
            const vec_words pair = vec_splat_word(x + t * p.token_stride);
            unrolled_for (size_t v = 0; v < 2; v++)
                sums[t][v] = vec_add_int16_products(sums[t][v], w[v], pair, dot);
        }
    }
    unrolled_for (size_t v = 0; v < 2; v++) {
        const size_t at = row + v * LANES;
        const vec_floats scales = p.row_scales ? TIER(load_bf16)(p.row_scales + at) : vec_splat(1);
        unrolled_for (size_t t = 0; t < n_tokens; t++) {
            const vec_floats sum = __builtin_convertvector(vec_int16_total(sums[t][v]), vec_floats);
            vec_store(p.out + (first + t) * p.out_stride + at,
                      sum * p.token_scales[first + t] * scales);
        }
    }
}

// The passes over this panel share the prefetching of a later one evenly.
SIMD_INLINE void TIER(multiply_int16_panel)(int16_product p, bool dot) {
    const int step_bytes = PANEL_ROWS * 2 * (int)sizeof *p.panel;
    const int n_passes = divide_up(p.n_tokens, INT16_TOKENS) * (PANEL_ROWS / (2 * LANES));
    const size_t pace = (size_t)divide_up(step_bytes, n_passes);
    const uint8_t *ahead =
        (const uint8_t *)p.panel + max_int(p.n_pairs * step_bytes, PREFETCH_BYTES);
    for (int first = 0, n_taken; first < p.n_tokens; first += n_taken) {
        n_taken = min_int(p.n_tokens - first, INT16_TOKENS);
        while (!SIMD_HAS_TILE(n_taken, 4, INT16_TOKENS)) n_taken--;
        for (size_t row = 0; row < PANEL_ROWS; row += (size_t)2 * LANES) {
            unrolled_for (size_t n = 1; n <= INT16_TOKENS; n++)
                if (SIMD_HAS_TILE(n, 4, INT16_TOKENS) && n == (size_t)n_taken)
                    TIER(multiply_int16_block)(p, dot, row, (size_t)first, n, &ahead, pace);
        }
    }
}

SIMD void TIER(multiply_int16)(const int16_product *p) { TIER(multiply_int16_panel)(*p, false); }

SIMD float TIER(round_to_int16)(int16_t *out, const float *x, float factor, int n) {
    vec_floats sums[SUM_LANES / LANES] = {{0}};
    for (int i = 0; i < n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            const vec_floats rounded =
                vec_fma(vec_load(x + i + part), vec_splat(factor), vec_splat(ROUNDER));
            const vec_floats value = rounded - ROUNDER;
            vec_store_u16(out + i + part, (vec_words)rounded);
            sums[part / LANES] = vec_fma(value, value, sums[part / LANES]);
        }
    }
    return TIER(sum_lanes)(sums);
}

SIMD float TIER(round_weights)(int16_t *out, float *x, const uint16_t *scales, int n) {
    vec_floats sums[SUM_LANES / LANES] = {{0}};
    vec_ints largest = {0}; // no weight is negative, so their bits are in the order of their values
    for (int i = 0; i < n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            const vec_floats v = vec_load(x + i + part);
            const vec_ints scaled = (vec_ints)(v * TIER(load_bf16)(scales + i + part)) & (v != 0);
            vec_store(x + i + part, (vec_floats)scaled);
            largest = vec_max_ints(largest, scaled);
            sums[part / LANES] += (vec_floats)scaled;
        }
    }
    const float unit = kernel_weight_unit(float_from_bits((uint32_t)vec_largest_int(largest)),
                                          TIER(sum_lanes)(sums));
    const vec_floats factor = vec_splat(1 / unit);
    for (int i = 0; i < n; i += LANES)
        vec_store_u16(out + i, (vec_words)vec_fma(vec_load(x + i), factor, vec_splat(ROUNDER)));
    return unit;
}

SIMD void TIER(to_halves)(uint16_t *out, const float *x, int n) {
    for (int i = 0; i < n; i += LANES)
        vec_store_halves(
            out + i, vec_min(vec_splat(HALF_MAX), vec_max(vec_splat(-HALF_MAX), vec_load(x + i))));
}

SIMD void TIER(from_halves)(float *out, const uint16_t *halves, int n) {
    for (int i = 0; i < n; i += LANES) vec_store(out + i, vec_load_halves(halves + i));
}
