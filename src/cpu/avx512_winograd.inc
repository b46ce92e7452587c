// avx512_winograd.inc: a Q4_K or Q5_K panel times many tokens, on Zen 4 and later.
//
// Those cores have two pipes that multiply and two more that only add. Winograd's inner product
// trades half of the multiplications for additions. With h the headroom of the activations,
//
//   w0 x0 + w1 x1 = (w0 + 128 - h + x1) (w1 - h + x0)        an unsigned by a signed byte
//                   - (w0 + 128 - h) (w1 - h)                summed once for each row
//                   + h (x0 + x1) - x0 (x1 + 128)            activation_group.excess
//
// Three quarters of the columns are paired, which balances the pipes. The integer sums are exact,
// so the bits are those of every other tier.

enum { PAIRED_STEPS = WINOGRAD_PAIRS / 4, PAIRED_HALF = GROUP / 8 }; // in words of four codes
enum { PAIRED_MIN_TOKENS = 10, PAIRED_PASS = 2 };

SIMD_INLINE vec_words paired_add(vec_words a, vec_words b) {
    return (vec_words)_mm512_add_epi8((__m512i)a, (__m512i)b);
}

// Shifts the codes that are paired, and returns the rows' term.
SIMD_INLINE vec_ints paired_shift_codes(vec_group *w, int headroom) {
    vec_ints sum = {0};
    unrolled_for (int i = 0; i < PAIRED_STEPS; i++) {
        vec_words *first = &w->codes[i], *second = &w->codes[i + PAIRED_HALF];
        *first = paired_add(*first, (vec_words)_mm512_set1_epi8((char)(128 - headroom)));
        *second = paired_add(*second, (vec_words)_mm512_set1_epi8((char)-headroom));
        sum = vec_dot(sum, *first, *second);
    }
    return sum;
}

SIMD_INLINE void paired_add_tokens(float *out, size_t out_stride, format f, const vec_group w[2],
                                   const vec_ints row_terms[2], const activation_group *x,
                                   int n_tokens, const uint8_t *ahead) {
    vec_ints sums[PAIRED_PASS][2];
    unrolled_for (int t = 0; t < n_tokens; t++) {
        unrolled_for (int v = 0; v < 2; v++) sums[t][v] = x[t].excess - row_terms[v];
    }
    unrolled_for (int i = 0; i < PAIRED_HALF; i++) {
        unrolled_for (int t = 0; t < n_tokens; t++) {
            const vec_words x0 = vec_splat_word(x[t].values + (size_t)4 * i);
            const vec_words x1 = vec_splat_word(x[t].values + (size_t)4 * (i + PAIRED_HALF));
            if (ahead) avx512_prefetch(ahead, f, PAIRED_PASS * i + t);
            unrolled_for (int v = 0; v < 2; v++) {
                const vec_words w0 = w[v].codes[i], w1 = w[v].codes[i + PAIRED_HALF];
                sums[t][v] = i < PAIRED_STEPS
                                 ? vec_dot(sums[t][v], paired_add(w0, x1), paired_add(w1, x0))
                                 : vec_dot(vec_dot(sums[t][v], w0, x0), w1, x1);
            }
        }
    }
    unrolled_for (size_t t = 0; t < (size_t)n_tokens; t++) {
        unrolled_for (size_t v = 0; v < 2; v++) {
            float *at = out + t * out_stride + v * LANES;
            const vec_floats sum = vec_fma(__builtin_convertvector(sums[t][v], vec_floats),
                                           w[v].scales[0] * x[t].scale, vec_load(at));
            vec_store(at, vec_fma(w[v].mins[0], vec_splat(x[t].sum), sum));
        }
    }
}

SIMD_INLINE void paired_multiply_group(product p, format f, int index) {
    vec_group w[2];
    vec_ints row_terms[2];
    unrolled_for (size_t v = 0; v < 2; v++) {
        w[v] = avx512_unpack(f, p.panel, v * LANES, index);
        row_terms[v] = paired_shift_codes(&w[v], p.rounding.headroom);
    }
    const activation_group *x = p.groups, *end = x + p.n_tokens;
    const size_t pass_stride = PAIRED_PASS * p.out_stride;
    paired_add_tokens(p.out, p.out_stride, f, w, row_terms, x, PAIRED_PASS,
                      avx512_group_ahead(p, f, index));
    for (x += PAIRED_PASS, p.out += pass_stride; end - x >= PAIRED_PASS;
         x += PAIRED_PASS, p.out += pass_stride)
        paired_add_tokens(p.out, p.out_stride, f, w, row_terms, x, PAIRED_PASS, NULL);
    if (x < end) paired_add_tokens(p.out, p.out_stride, f, w, row_terms, x, 1, NULL);
}

SIMD_INLINE void paired_multiply_format(product p, format f) {
    avx512_start_sums(p);
    for (int at = 0; at < p.n_in; at += f.block_weights) {
        for (int i = 0; i < f.block_weights / GROUP; i++, p.groups += p.group_stride)
            paired_multiply_group(p, f, i);
        p.panel += (size_t)f.block_bytes * PANEL_ROWS;
    }
}

#define PAIRED_CASE(name, ...)                                                                     \
    if ((FORMAT_##name == FORMAT_Q4_K || FORMAT_##name == FORMAT_Q5_K) &&                          \
        p->format->id == FORMAT_##name)                                                            \
        paired_multiply_format(*p, FORMAT_CONSTANTS(name, __VA_ARGS__));

SIMD_NOINLINE void paired_multiply(const product *p) { DIRECT_FORMATS(PAIRED_CASE) }

#undef PAIRED_CASE
