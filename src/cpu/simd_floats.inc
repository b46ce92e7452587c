// simd_floats.inc: a panel of floats times any number of tokens. Included once for each tier; see
// simd.h.

// Float weights need no unpacking, so the sums stay in registers.
SIMD_INLINE void TIER(multiply_tokens)(product p, format f, int first, int n_tokens) {
    const int n_vectors = n_tokens <= 2 ? PANEL_ROWS / LANES : 2;
    const size_t size = (size_t)f.block_bytes * PANEL_ROWS;
    for (size_t row = 0; row < PANEL_ROWS; row += (size_t)n_vectors * LANES) {
        vec_floats sums[FLOAT_TOKENS][PANEL_ROWS / LANES], w[PANEL_ROWS / LANES];
        const float *x[FLOAT_TOKENS];
        unrolled_for (int t = 0; t < n_tokens; t++) {
            x[t] = p.floats[first + t];
            unrolled_for (int v = 0; v < n_vectors; v++)
                sums[t][v] = p.bias ? vec_load(p.bias + row + (size_t)v * LANES) : vec_splat(0);
        }
        const uint8_t *column = p.panel;
        for (size_t i = 0; i < (size_t)p.n_in; i++, column += size) {
            simd_prefetch(simd_ahead(p.order, column, (int)size), (int)size, 0, 1);
            unrolled_for (int v = 0; v < n_vectors; v++)
                w[v] = TIER(unpack_floats)(f, column, row + (size_t)v * LANES);
            unrolled_for (int t = 0; t < n_tokens; t++) {
                unrolled_for (int v = 0; v < n_vectors; v++)
                    sums[t][v] = vec_fma(w[v], vec_splat(x[t][i]), sums[t][v]);
            }
        }
        unrolled_for (int t = 0; t < n_tokens; t++) {
            float *out = p.out + (size_t)(first + t) * p.out_stride + row;
            unrolled_for (int v = 0; v < n_vectors; v++)
                vec_store(out + (size_t)v * LANES, sums[t][v]);
        }
    }
}

SIMD_INLINE void TIER(multiply_floats)(product p, format f) {
    for (int first = 0, n_taken; first < p.n_tokens; first += n_taken) {
        n_taken = min_int(p.n_tokens - first, FLOAT_TOKENS);
        while (!SIMD_HAS_TILE(n_taken, 2, FLOAT_TOKENS)) n_taken--;
        unrolled_for (int n = 1; n <= FLOAT_TOKENS; n++)
            if (SIMD_HAS_TILE(n, 2, FLOAT_TOKENS) && n == n_taken)
                TIER(multiply_tokens)(p, f, first, n);
    }
}

#define FLOAT_KERNEL(name, ...)                                                                    \
    SIMD_NOINLINE void TIER(multiply_##name)(const product *p) {                                   \
        TIER(multiply_floats)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__));                            \
    }
FLOAT_FORMATS(FLOAT_KERNEL)
#undef FLOAT_KERNEL
