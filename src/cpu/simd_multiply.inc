// simd_multiply.inc: a quantized panel times any number of tokens, on x86. Included once for each
// tier; see simd.h.
//
// Quantized weights stay in registers: a group is unpacked once, then every token passes over it
// and adds to its sum in memory. So one token and a full tile run the same arithmetic, and nothing
// is unpacked twice or stored. `dot` says that the CPU has a byte dot-product instruction.

// How many vectors of rows have a group's weights in registers at once. Two need AVX-512's 32.
SIMD_INLINE int TIER(held_vectors)(bool dot) { return dot && LANES == 16 ? 2 : 1; }

// What to prefetch during group `index` of the block at p.panel.
SIMD_INLINE const uint8_t *TIER(group_ahead)(product p, format f, int index) {
    const int size = f.block_bytes * PANEL_ROWS, n_groups = f.block_weights / GROUP;
    const uint8_t *ahead = simd_ahead(p.order, p.panel, size) +
                           (size_t)(size / CACHE_LINE * index / n_groups) * CACHE_LINE;
    if (!ahead) __builtin_unreachable(); // so that later tests of `ahead` cost nothing
    return ahead;
}

// Prefetches the weights of a later group, a part for each of the 8 steps of this one. In a burst,
// Zen drops most prefetches, so the empty asm keeps the compiler from bunching them.
SIMD_INLINE void TIER(prefetch)(const uint8_t *ahead, format f, int turn) {
    const int n_lines = (f.block_bytes * PANEL_ROWS * GROUP / f.block_weights - 1) / CACHE_LINE + 1;
    const int first = n_lines * turn / 8, end = n_lines * (turn + 1) / 8;
    unrolled_for (int line = first; line < end; line++)
        __builtin_prefetch(ahead + (size_t)line * CACHE_LINE, 0, 2);
    __asm__ volatile("" ::: "memory");
}

// The integer products of codes [first, end) of `n_vectors` groups with `n_tokens` tokens.
//
// Without a dot instruction, products are summed in 16 bits first. A pair of them is at most
// 2 * 127 * (2^bits - 1), so 8 pairs of 4-bit codes fit, 4 of 5-bit and 2 of 6-bit. Not even one
// pair of 8-bit codes does, so their two nibbles are multiplied separately.
SIMD_INLINE void TIER(add_products)(vec_ints sums[4][2], format f, bool dot, const vec_group *w,
                                    int n_vectors, const activation_group *x, int n_tokens,
                                    int first, int end, const uint8_t *ahead) {
    const bool split = f.code_bits == 8;
    const int n_planes = dot ? 0 : 1 + split;
    const int run = f.code_bits <= 4 || split ? end - first : 8 >> (f.code_bits - 4);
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
            if (f.fine && f.has_min) { // kernel_part_sum
                vec_ints first_half = (vec_ints)vec_splat_word(&x[t].offsets[1]);
                vec_ints all = part ? (vec_ints)vec_splat_word(&x[t].offsets[0]) : (vec_ints){0};
                x_sum = scale * __builtin_convertvector(
                                    (part ? first_half - all : -first_half) >> 7, vec_floats);
            }
            unrolled_for (int v = 0; v < n_vectors; v++) {
                float *at = out + (size_t)t * out_stride + (size_t)v * LANES;
                vec_floats sum = vec_fma(__builtin_convertvector(sums[t][v], vec_floats),
                                         w[v].scales[part] * scale, vec_load(at));
                vec_store(at, f.has_min ? vec_fma(w[v].mins[part], x_sum, sum) : sum);
            }
        }
    }
}

// Multiplies every token by the unpacked rows from `row` on. The first pass prefetches from
// `ahead`.
SIMD_INLINE void TIER(add_tokens)(product p, format f, bool dot, const vec_group *w, size_t row,
                                  int n_tokens, const uint8_t *ahead) {
    const int n_vectors = TIER(held_vectors)(dot), per_pass = dot ? 4 : 2;
    const activation_group *x = p.groups, *end = x + n_tokens;
    float *out = p.out + row;
    const bool peels = dot && WITH_ALL_KERNELS; // the first pass, so that the loop has no branches
    if (peels && ahead && n_tokens >= per_pass) {
        TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, per_pass, ahead);
        x += per_pass;
        out += (size_t)per_pass * p.out_stride;
        ahead = NULL;
    }
    for (; end - x >= per_pass; x += per_pass, out += (size_t)per_pass * p.out_stride, ahead = NULL)
        TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, per_pass, peels ? NULL : ahead);
    for (; x < end; x++, out += p.out_stride, ahead = NULL)
        TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, 1, ahead);
}

// Multiplies one group of the panel's columns. `single` says that there is one token.
SIMD_INLINE void TIER(multiply_group)(product p, format f, bool dot, bool single, int index) {
    const int n_vectors = TIER(held_vectors)(dot);
    const uint8_t *ahead = TIER(group_ahead)(p, f, index);
    for (size_t row = 0; row < PANEL_ROWS; row += (size_t)n_vectors * LANES) {
        vec_group w[2];
        unrolled_for (int v = 0; v < n_vectors; v++)
            w[v] = TIER(unpack)(f, p.panel, row + (size_t)v * LANES, index);
        TIER(add_tokens)(p, f, dot, w, row, single ? 1 : p.n_tokens, row == 0 ? ahead : NULL);
    }
}

SIMD_INLINE void TIER(multiply_quantized)(product p, format f, bool dot) {
    const int n_groups = f.block_weights / GROUP;
    const bool unrolls = !dot && (WITH_ALL_KERNELS || f.id != FORMAT_Q5_K); // Q5_K gains least
    TIER(start_sums)(p);
    for (int at = 0; at < p.n_in; at += f.block_weights) {
        // With one token, unpacking is most of the work. A CPU with no dot instruction needs its
        // shifts to be constants, and one that has it streams faster from the shorter loop.
        if (unrolls && p.n_tokens == 1) {
            unrolled_for (int i = 0; i < n_groups; i++, p.groups += p.group_stride)
                TIER(multiply_group)(p, f, dot, true, i);
        } else {
            for (int i = 0; i < n_groups; i++, p.groups += p.group_stride)
                TIER(multiply_group)(p, f, dot, false, i);
        }
        p.panel += (size_t)f.block_bytes * PANEL_ROWS;
    }
}

// Once unpacked, the codebook formats differ only in whether they are fine.
SIMD_INLINE void TIER(multiply_unpacked)(product p, bool fine, bool dot) {
    const format f = {.code_bits = 7, .zero = 64, .fine = fine};
    const int n_vectors = TIER(held_vectors)(dot);
    vec_group block[RUN_GROUPS][PANEL_ROWS / LANES];
    TIER(start_sums)(p);
    for (int at = 0; at < p.n_in; at += RUN_GROUPS * GROUP) {
        TIER(unpack_block)(block, p.format->id, p.panel, p.order);
        for (int i = 0; i < RUN_GROUPS; i++, p.groups += p.group_stride)
            if (p.n_tokens == 1) {
                unrolled_for (int v = 0; v < PANEL_ROWS / LANES; v += n_vectors)
                    TIER(add_tokens)(p, f, dot, &block[i][v], (size_t)v * LANES, 1, NULL);
            } else {
                for (int v = 0; v < PANEL_ROWS / LANES; v += n_vectors)
                    TIER(add_tokens)(p, f, dot, &block[i][v], (size_t)v * LANES, p.n_tokens, NULL);
            }
        p.panel += (size_t)p.format->block_bytes * PANEL_ROWS;
    }
}

SIMD_NOINLINE void TIER(multiply_codebook)(const product *p, bool dot) {
    unrolled_for (int fine = 0; fine < 2; fine++) {
        if (fine != p->format->fine) continue;
        if (TIER_DOT && dot)
            TIER(multiply_unpacked)(*p, fine, true);
        else
            TIER(multiply_unpacked)(*p, fine, false);
    }
}

// A function for each of DIRECT_FORMATS, in which its fields are constants.
#define DIRECT_KERNEL(name, ...)                                                                   \
    SIMD_NOINLINE void TIER(multiply_##name)(const product *p, bool dot) {                         \
        if (TIER_DOT && (dot || TIER_ONLY_DOT))                                                    \
            TIER(multiply_quantized)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__), true);               \
        else                                                                                       \
            TIER(multiply_quantized)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__), false);              \
    }
#define FLOAT_CASE(name, ...)                                                                      \
    case FORMAT_##name:                                                                            \
        TIER(multiply_##name)(p);                                                                  \
        break;
#define DIRECT_CASE(name, ...)                                                                     \
    case FORMAT_##name:                                                                            \
        if (FORMAT_IS_BUILT(FORMAT_##name)) TIER(multiply_##name)(p, dot);                         \
        break;

DIRECT_FORMATS(DIRECT_KERNEL)

SIMD_INLINE void TIER(multiply_any)(const product *p, bool dot) {
    switch (p->format->id) {
        FLOAT_FORMATS(FLOAT_CASE)
        DIRECT_FORMATS(DIRECT_CASE)
    default:
        if (WITH_RARE_FORMATS) TIER(multiply_codebook)(p, dot);
    }
}

#undef DIRECT_KERNEL
#undef FLOAT_CASE
#undef DIRECT_CASE
