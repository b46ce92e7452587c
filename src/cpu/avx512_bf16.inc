// avx512_bf16.inc: a BF16 panel times tokens that are rounded to BF16, with vdpbf16ps.
//
// That instruction is two FMAs, of the high halves of a lane and then of the low halves. With the
// earlier column in the high half, its bits are those of the float kernel.

enum { BF16_TOKENS = 12, BF16_RUN = 4 * GROUP }; // a run is the inputs that are paired at a time

SIMD_INLINE vec_floats bf16_dot(vec_floats sum, vec_words a, vec_words b) {
    __asm__("vdpbf16ps {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// Makes each lane a pair of the 64 16-bit numbers at `from`, which `high` and `low` index.
SIMD_INLINE vec_words bf16_pair(const void *from, vec_words high, vec_words low) {
    const __m512i first = _mm512_loadu_si512(from),
                  second = _mm512_loadu_si512((const __m512i *)from + 1);
    return (vec_words)_mm512_permutex2var_epi16(first, (__m512i)(high << 16 | low), second);
}

SIMD_INLINE void bf16_multiply_tokens(product p, int first, int n_tokens) {
    const vec_words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const int size = 2 * PANEL_ROWS * (int)sizeof(uint16_t); // of two columns
    vec_floats sums[BF16_TOKENS][2];
    uint32_t pairs[BF16_TOKENS][BF16_RUN / 2] __attribute__((aligned(CACHE_LINE)));
    unrolled_for (int t = 0; t < n_tokens; t++) {
        unrolled_for (size_t v = 0; v < 2; v++)
            sums[t][v] = p.bias ? vec_load(p.bias + v * LANES) : vec_splat(0);
    }
    for (int at = 0; at < p.n_in; at += BF16_RUN) {
        const int n = min_int(BF16_RUN, p.n_in - at);
        for (int i = 0; i < n; i += GROUP) {
            unrolled_for (int t = 0; t < n_tokens; t++) {
                const float *x = p.floats[first + t] + at + i;
                const vec_words paired = bf16_pair(x, 4 * lane + 1, 4 * lane + 3);
                memcpy(&pairs[t][i / 2], &paired, sizeof paired);
            }
        }
        for (int i = 0; i < n / 2; i++, p.panel += size) {
            simd_prefetch(simd_ahead(p.order, p.panel, size), size, 0, 1);
            vec_words w[2];
            unrolled_for (uint32_t v = 0; v < 2; v++)
                w[v] = bf16_pair(p.panel, lane + v * LANES, lane + v * LANES + PANEL_ROWS);
            unrolled_for (int t = 0; t < n_tokens; t++) {
                const vec_words x = vec_splat_word(&pairs[t][i]);
                unrolled_for (int v = 0; v < 2; v++) sums[t][v] = bf16_dot(sums[t][v], w[v], x);
            }
        }
    }
    unrolled_for (int t = 0; t < n_tokens; t++) {
        unrolled_for (size_t v = 0; v < 2; v++)
            vec_store(p.out + (size_t)(first + t) * p.out_stride + v * LANES, sums[t][v]);
    }
}

SIMD_NOINLINE void bf16_multiply(const product *p) {
    for (int first = 0; first < p->n_tokens; first += BF16_TOKENS) {
        const int left = min_int(p->n_tokens - first, BF16_TOKENS);
        unrolled_for (int n = 1; n <= BF16_TOKENS; n++)
            if (n == left) bf16_multiply_tokens(*p, first, n);
    }
}
