// simd_multiply.inc: a panel times any number of tokens. Included once for each tier; see simd.h.
//
// Quantized weights stay in registers: a group is unpacked once, then every token passes over it
// and adds to its sum in memory. So one token and a full tile run the same arithmetic, and nothing
// is unpacked twice or stored. `dot` says that the CPU has a byte dot-product instruction.

// Asks for the weights of a later group, a part for each of the 8 steps of this one. In a burst,
// Zen drops most prefetches, so the empty asm keeps the compiler from bunching them.
SIMD_INLINE void TIER(prefetch)(const uint8_t *ahead, format f, int turn) {
    const int n_lines = (f.block_bytes * PANEL_ROWS * GROUP / f.block_weights - 1) / CACHE_LINE + 1;
    const int first = n_lines * turn / 8, end = n_lines * (turn + 1) / 8;
    unrolled_for (int line = first; line < end; line++)
        __builtin_prefetch(ahead + (size_t)line * CACHE_LINE);
    __asm__ volatile("" ::: "memory");
}

// The integer products of codes [first, end) of `n_vectors` groups with `n_tokens` tokens.
//
// Without a dot instruction, products are summed in 16 bits first. A pair of them is at most
// 2 * 127 * (2^bits - 1), so 8 pairs of 4-bit codes fit, 4 of 5-bit and 2 of 6-bit. Not even one
// pair of 8-bit codes does, so their two nibbles are multiplied apart.
SIMD_INLINE void TIER(add_products)(vec_ints sums[4][2], format f, bool dot, const vec_group *w,
                                    int n_vectors, const activation_group *x, int n_tokens,
                                    int first, int end, const uint8_t *ahead) {
    const bool split = f.code_bits == 8;
    const int n_planes = dot ? 0 : 1 + split, run = split ? 8 : 8 >> (f.code_bits - 4);
    vec_words pairs[4][2][2] = {{{{0}}}};
    unrolled_for (int i = first; i < end; i++) {
        if (ahead) TIER(prefetch)(ahead, f, i);
        unrolled_for (int t = 0; t < n_tokens; t++) {
            vec_words values = vec_splat_word(x[t].values + (size_t)4 * i);
            unrolled_for (int v = 0; v < n_vectors; v++) {
#if TIER_DOT
                if (dot) sums[t][v] = vec_dot(sums[t][v], w[v].codes[i], values);
#endif
                unrolled_for (int nibble = 0; nibble < n_planes; nibble++) {
                    vec_words codes =
                        split ? w[v].codes[i] >> 4 * nibble & 0x0f0f0f0f : w[v].codes[i];
                    vec_words *sum = &pairs[t][v][nibble],
                              added = vec_multiply_pairs(codes, values);
                    *sum = i % run == 0 ? added : vec_add_pairs(*sum, added);
                    if (i % run == run - 1) sums[t][v] += vec_widen_pairs(*sum, nibble ? 16 : 1);
                }
            }
        }
    }
}

SIMD_INLINE void TIER(add_group)(float *out, size_t out_stride, format f, bool dot,
                                 const vec_group *w, int n_vectors, const activation_group *x,
                                 int n_tokens, const uint8_t *ahead) {
    const int n_parts = f.fine ? 2 : 1, steps = GROUP / 4 / n_parts;
    unrolled_for (int part = 0; part < n_parts; part++) {
        vec_ints sums[4][2];
        unrolled_for (int t = 0; t < n_tokens; t++) {
            // sum((code - zero) value) = sum(code value) - zero sum(value)
            vec_ints offset = (vec_ints)vec_splat_word(&x[t].offsets[f.fine]);
            if (part == 1) offset = (vec_ints)vec_splat_word(&x[t].offsets[0]) - offset;
            offset = f.zero ? offset >> (7 - __builtin_ctz((unsigned)f.zero)) : (vec_ints){0};
            unrolled_for (int v = 0; v < n_vectors; v++) sums[t][v] = offset;
        }
        const int first = part * steps;
        TIER(add_products)(sums, f, dot, w, n_vectors, x, n_tokens, first, first + steps, ahead);
        unrolled_for (int t = 0; t < n_tokens; t++) {
            vec_floats scale = vec_splat(x[t].scale), x_sum = vec_splat(x[t].sum);
            unrolled_for (int v = 0; v < n_vectors; v++) {
                float *at = out + (size_t)t * out_stride + (size_t)v * LANES;
                vec_floats sum = vec_fma(__builtin_convertvector(sums[t][v], vec_floats),
                                         w[v].scales[part] * scale, vec_load(at));
                vec_store(at,
                          f.has_min && part == n_parts - 1 ? vec_fma(w[v].min, x_sum, sum) : sum);
            }
        }
    }
}

// One group of the panel's columns. `single` says that there is one token.
SIMD_INLINE void TIER(multiply_group)(product p, format f, bool dot, bool single, int index) {
    const int n_vectors = dot ? 2 : 1, abreast = dot ? 4 : 2;
    // A group's fields lie all over its block, so the distance counts from the block's end.
    const int n_lines = f.block_bytes * PANEL_ROWS / CACHE_LINE, n_groups = f.block_weights / GROUP;
    const uint8_t *ahead =
        p.panel + PREFETCH_BYTES + (size_t)(n_lines + n_lines * index / n_groups) * CACHE_LINE;
    if (!ahead) __builtin_unreachable(); // so that the tests of it below cost nothing
    if (!single) {
        unrolled_for (int turn = 0; turn < 8; turn++) TIER(prefetch)(ahead, f, turn);
    }
    for (size_t row = 0; row < PANEL_ROWS; row += (size_t)n_vectors * LANES) {
        vec_group w[2];
        unrolled_for (int v = 0; v < n_vectors; v++)
            w[v] = TIER(unpack)(f, p.panel, row + (size_t)v * LANES, index);
        const activation_group *x = p.groups, *end = x + (single ? 1 : p.n_tokens);
        float *out = p.out + row;
        for (; end - x >= abreast; x += abreast, out += (size_t)abreast * p.out_stride)
            TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, abreast, NULL);
        const uint8_t *next = single && row == 0 ? ahead : NULL;
        for (; x < end; x++, out += p.out_stride)
            TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, 1, next);
    }
}

SIMD_INLINE void TIER(multiply_quantized)(product p, format f, bool dot) {
    const int n_groups = f.block_weights / GROUP;
    for (int t = 0; t < p.n_tokens; t++) {
        unrolled_for (size_t row = 0; row < PANEL_ROWS; row += LANES)
            vec_store(p.out + (size_t)t * p.out_stride + row,
                      p.bias ? vec_load(p.bias + row) : vec_splat(0));
    }
    for (int at = 0; at < p.n_in; at += f.block_weights) {
        if (p.n_tokens == 1) { // unpacking is most of the work, so its shifts should be constants
            unrolled_for (int i = 0; i < n_groups; i++, p.groups++)
                TIER(multiply_group)(p, f, dot, true, i);
        } else {
            for (int i = 0; i < n_groups; i++, p.groups += p.n_tokens)
                TIER(multiply_group)(p, f, dot, false, i);
        }
        p.panel += (size_t)f.block_bytes * PANEL_ROWS;
    }
}

// Float weights need no unpacking, so here it is the sums that stay in registers.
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
            unrolled_for (size_t line = 0; line < size; line += CACHE_LINE)
                __builtin_prefetch(column + PREFETCH_BYTES + line, 0, 2);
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
    for (int first = 0; first < p.n_tokens; first += FLOAT_TOKENS) {
        int left = min_int(p.n_tokens - first, FLOAT_TOKENS);
        unrolled_for (int n = 1; n <= FLOAT_TOKENS; n++)
            if (n == left) TIER(multiply_tokens)(p, f, first, n);
    }
}

// A function for each format, in which its fields are constants.
#define FORMAT_CONSTANTS(name, id, ...) ((format){NULL, FORMAT_##name, __VA_ARGS__})
#define FLOAT_KERNEL(name, ...)                                                                    \
    SIMD __attribute__((noinline)) void TIER(multiply_##name)(const product *p, bool dot) {        \
        (void)dot;                                                                                 \
        TIER(multiply_floats)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__));                            \
    }
#define QUANTIZED_KERNEL(name, ...)                                                                \
    SIMD __attribute__((noinline)) void TIER(multiply_##name)(const product *p, bool dot) {        \
        if (TIER_DOT && dot)                                                                       \
            TIER(multiply_quantized)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__), true);               \
        else                                                                                       \
            TIER(multiply_quantized)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__), false);              \
    }
#define FORMAT_CASE(name, ...)                                                                     \
    case FORMAT_##name: TIER(multiply_##name)(p, dot); break;

FLOAT_FORMATS(FLOAT_KERNEL)
QUANTIZED_FORMATS(QUANTIZED_KERNEL)

SIMD_INLINE void TIER(multiply_any)(const product *p, bool dot) {
    switch (p->format->id) { ALL_FORMATS(FORMAT_CASE) }
}

#undef FORMAT_CONSTANTS
#undef FLOAT_KERNEL
#undef QUANTIZED_KERNEL
#undef FORMAT_CASE
