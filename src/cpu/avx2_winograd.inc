// avx2_winograd.inc: a Q8_0 panel times several tokens, on AVX2 without a dot instruction.
//
// A pair of byte products overflows vpmaddubsw, so both sides are widened to 16 bits. Winograd's
// inner product then halves the multiplications:
//
//   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
//
// The last two terms are summed once for each row and once for each token. The integer sums are
// exact, so the bits are those of every other tier.

enum { WINOGRAD_TOKENS = 4, WINOGRAD_STEPS = GROUP / 4 };

// The signed bytes of a vector as 16-bit numbers: those at even places, and those at odd places.
typedef struct winograd_halves {
    vec_words even, odd;
} winograd_halves;

// One group of a vector of rows.
typedef struct winograd_rows {
    winograd_halves steps[WINOGRAD_STEPS];
    vec_ints excess; // the sum of w0 w1
    vec_floats scales;
} winograd_rows;

// One group of each of WINOGRAD_TOKENS tokens.
typedef struct winograd_tokens {
    winograd_halves values[WINOGRAD_TOKENS];
    int32_t excess[WINOGRAD_TOKENS]; // the sum of x0 x1
} winograd_tokens;

SIMD_INLINE winograd_halves winograd_widen(const void *from) {
    const __m256i bytes = _mm256_loadu_si256(from);
    return (winograd_halves){(vec_words)_mm256_maddubs_epi16(_mm256_set1_epi16(1), bytes),
                             (vec_words)_mm256_srai_epi16(bytes, 8)};
}

SIMD_INLINE __m256i winograd_excess(winograd_halves h) {
    return _mm256_madd_epi16((__m256i)h.even, (__m256i)h.odd);
}

SIMD_INLINE void winograd_load_rows(winograd_rows *w, const uint8_t *block, size_t row) {
    const uint8_t *codes = block + (size_t)2 * PANEL_ROWS + 4 * row;
    vec_ints excess = {0};
    unrolled_for (size_t i = 0; i < WINOGRAD_STEPS; i++) {
        w->steps[i] = winograd_widen(codes + 4 * i * PANEL_ROWS);
        excess += (vec_ints)winograd_excess(w->steps[i]);
    }
    w->excess = excess;
    w->scales = vec_load_halves(block + 2 * row);
}

SIMD_INLINE void winograd_load_tokens(winograd_tokens *to, const activation_group *x, int n) {
    __m256i sums[WINOGRAD_TOKENS] = {{0}};
    unrolled_for (int t = 0; t < n; t++) {
        to->values[t] = winograd_widen(x[t].values);
        sums[t] = winograd_excess(to->values[t]);
    }
    const __m256i all =
        _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
    _mm_storeu_si128((__m128i *)to->excess,
                     _mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}

// Adds one step of one token to the sums of two vectors of rows. It is assembly because the loop
// needs all 16 registers, and compilers spill it.
SIMD_INLINE void winograd_step(vec_ints sums[2], winograd_halves a, winograd_halves b,
                               const winograd_halves *x, size_t index) {
    typedef uint32_t __attribute__((may_alias)) word;
    vec_words even, odd, left, right;
    __asm__ volatile("vpbroadcastd {%[x_even], %[even]|%[even], %[x_even]}\n\t"
                     "vpbroadcastd {%[x_odd], %[odd]|%[odd], %[x_odd]}\n\t"
                     "vpaddw {%[a_even], %[odd], %[left]|%[left], %[odd], %[a_even]}\n\t"
                     "vpaddw {%[a_odd], %[even], %[right]|%[right], %[even], %[a_odd]}\n\t"
                     "vpmaddwd {%[right], %[left], %[left]|%[left], %[left], %[right]}\n\t"
                     "vpaddd {%[left], %[a], %[a]|%[a], %[a], %[left]}\n\t"
                     "vpaddw {%[b_even], %[odd], %[odd]|%[odd], %[odd], %[b_even]}\n\t"
                     "vpaddw {%[b_odd], %[even], %[even]|%[even], %[even], %[b_odd]}\n\t"
                     "vpmaddwd {%[even], %[odd], %[odd]|%[odd], %[odd], %[even]}\n\t"
                     "vpaddd {%[odd], %[b], %[b]|%[b], %[b], %[odd]}"
                     : [a] "+x"(sums[0]), [b] "+x"(sums[1]), [even] "=&x"(even), [odd] "=&x"(odd),
                       [left] "=&x"(left), [right] "=&x"(right)
                     : [a_even] "x"(a.even), [a_odd] "x"(a.odd), [b_even] "x"(b.even),
                       [b_odd] "x"(b.odd), [x_even] "m"(((const word *)&x->even)[index]),
                       [x_odd] "m"(((const word *)&x->odd)[index]));
}

// Adds a group's products of two vectors of rows with `n` tokens to `out`.
SIMD_INLINE void winograd_add_products(float *out, size_t out_stride, const winograd_rows w[2],
                                       const winograd_tokens *tokens, const activation_group *x,
                                       int n) {
    vec_ints sums[WINOGRAD_TOKENS][2];
    unrolled_for (int t = 0; t < n; t++) {
        unrolled_for (int v = 0; v < 2; v++) sums[t][v] = -w[v].excess;
    }
    unrolled_for (size_t i = 0; i < WINOGRAD_STEPS; i++) {
        unrolled_for (int t = 0; t < n; t++)
            winograd_step(sums[t], w[0].steps[i], w[1].steps[i], &tokens->values[t], i);
    }
    unrolled_for (size_t t = 0; t < (size_t)n; t++) {
        unrolled_for (size_t v = 0; v < 2; v++) {
            float *at = out + t * out_stride + v * LANES;
            const vec_floats sum =
                __builtin_convertvector(sums[t][v] - tokens->excess[t], vec_floats);
            vec_store(at, vec_fma(sum, w[v].scales * x[t].scale, vec_load(at)));
        }
    }
}

SIMD_INLINE void winograd_add_tokens(product p, const winograd_rows *w,
                                     const winograd_tokens *tokens, int first, int n) {
    for (size_t v = 0; v < PANEL_ROWS / LANES; v += 2) {
        __asm__ volatile(""
                         : "+r"(tokens)
                         : "r"(w)
                         : "memory"); // so that both are read from memory
        winograd_add_products(p.out + (size_t)first * p.out_stride + v * LANES, p.out_stride, w + v,
                              tokens, p.groups + first, n);
    }
}

// Tokens are widened one pass early, so that no load waits for their stores.
SIMD_INLINE void winograd_add_group(product p, const winograd_rows *w) {
    winograd_tokens tokens[2];
    int t = 0;
    winograd_load_tokens(&tokens[0], p.groups, WINOGRAD_TOKENS);
    for (int turn = 0; t + WINOGRAD_TOKENS <= p.n_tokens; t += WINOGRAD_TOKENS, turn ^= 1) {
        if (t + 2 * WINOGRAD_TOKENS <= p.n_tokens)
            winograd_load_tokens(&tokens[turn ^ 1], p.groups + t + WINOGRAD_TOKENS,
                                 WINOGRAD_TOKENS);
        winograd_add_tokens(p, w, &tokens[turn], t, WINOGRAD_TOKENS);
    }
    for (; t < p.n_tokens; t++) {
        winograd_load_tokens(&tokens[0], p.groups + t, 1);
        winograd_add_tokens(p, w, &tokens[0], t, 1);
    }
}

// There must be at least WINOGRAD_TOKENS tokens.
SIMD_NOINLINE void winograd_multiply(const product *whole) {
    product p = *whole;
    const int size = (2 + GROUP) * PANEL_ROWS;
    winograd_rows w[PANEL_ROWS / LANES];
    avx2_start_sums(p);
    for (int at = 0; at < p.n_in; at += GROUP, p.panel += size, p.groups += p.group_stride) {
        const uint8_t *ahead = simd_ahead(p.order, p.panel, size);
        for (int v = 0; v < PANEL_ROWS / LANES; v++) {
            simd_prefetch(ahead, size, v, PANEL_ROWS / LANES);
            winograd_load_rows(&w[v], p.panel, (size_t)v * LANES);
        }
        winograd_add_group(p, w);
    }
}
