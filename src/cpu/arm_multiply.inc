// arm_multiply.inc: quantized products with a row to each lane. arm.c includes it for NEON and for
// dotprod, after defining ARM(name), ARM(values), ARM(load_values), ARM(dot) and ARM_TOKENS, the
// tokens that share each load of weights. Values go by value, or clang leaves them on the stack.

// Codes of fewer than 8 bits are signed as they are, and their zero is cancelled as on x86.
SIMD_INLINE vec_floats ARM(add_group)(vec_floats sum, format f, const vec_group *w,
                                      const activation_group *x, ARM(values) values) {
    const int n_parts = 1 + f.fine, steps = GROUP / 4 / n_parts;
    vec_words codes[GROUP / 4];
    unrolled_for (int i = 0; i < 8; i++)
        codes[i] = f.zero == 128 ? arm_take_zero(w->codes[i], f) : w->codes[i];
    unrolled_for (int part = 0; part < n_parts; part++) {
        vec_ints dots = {0};
        if (f.zero % 128) {
            dots = vdupq_n_s32(x->offsets[f.fine]);
            if (part == 1) dots = x->offsets[0] - dots;
            dots >>= 7 - __builtin_ctz((unsigned)f.zero);
        }
        dots = ARM(dot)(dots, codes, values, part * steps, (part + 1) * steps);
        sum = vec_fma(vcvtq_f32_s32(dots), w->scales[part] * x->scale, sum);
        if (f.has_min)
            sum = vec_fma(w->mins[part], vec_splat(kernel_part_sum(x, f.fine, part)), sum);
    }
    return sum;
}

// ---- One token

// For formats whose block is one or two groups: the panel's sums stay in registers, and its rows
// share the values.
SIMD_INLINE void ARM(multiply_small_blocks)(product p, format f) {
    const int size = f.block_bytes * PANEL_ROWS, n_groups = f.block_weights / GROUP;
    vec_floats sums[ARM_VECTORS];
    unrolled_for (size_t v = 0; v < ARM_VECTORS; v++) sums[v] = vec_load(p.out + v * LANES);
    for (int at = 0; at < p.n_in; at += f.block_weights, p.panel += size) {
        const uint8_t *ahead = simd_ahead(p.order, p.panel, size);
        for (int n = 0; n < n_groups; n++, p.groups += p.group_stride, ahead += size / n_groups) {
            const activation_group scales = *p.groups;
            const ARM(values) values = ARM(load_values)(p.groups);
            unrolled_for (int v = 0; v < ARM_VECTORS; v++) {
                if (v % 2 == 0) simd_prefetch(ahead, size / n_groups, v / 2, ARM_VECTORS / 2);
                vec_group w = neon_unpack(f, p.panel, (size_t)v * LANES, n);
                sums[v] = ARM(add_group)(sums[v], f, &w, &scales, values);
                arm_compiler_barrier(&sums[v]);
            }
        }
    }
    unrolled_for (size_t v = 0; v < ARM_VECTORS; v++) vec_store(p.out + v * LANES, sums[v]);
}

// For formats whose block is eight groups: four rows go through the block at a time, so that its
// shifts are constants. With `unpack_first`, `f` describes a codebook format once it is unpacked.
SIMD_INLINE void ARM(multiply_large_blocks)(product p, format f, bool unpack_first) {
    const int size = (unpack_first ? p.format->block_bytes : f.block_bytes) * PANEL_ROWS;
    vec_group block[RUN_GROUPS][ARM_VECTORS];
    for (int at = 0; at < p.n_in; at += f.block_weights, p.panel += size) {
        const uint8_t *ahead = simd_ahead(p.order, p.panel, size);
        if (unpack_first) neon_unpack_block(block, p.format->id, p.panel, p.order);
        for (size_t v = 0; v < ARM_VECTORS; v++) {
            if (!unpack_first) simd_prefetch(ahead, size, (int)v, ARM_VECTORS);
            vec_floats sum = vec_load(p.out + v * LANES);
            unrolled_for (int n = 0; n < RUN_GROUPS; n++) {
                const activation_group *x = p.groups + (size_t)n * p.group_stride;
                const ARM(values) values = ARM(load_values)(x);
                vec_group w = neon_unpack(f, p.panel, v * LANES, n);
                sum = ARM(add_group)(sum, f, unpack_first ? &block[n][v] : &w, x, values);
                if (n % 2) arm_compiler_barrier(&sum);
            }
            vec_store(p.out + v * LANES, sum);
        }
        p.groups += RUN_GROUPS * p.group_stride;
    }
}

#define DIRECT_KERNEL(name, ...)                                                                   \
    SIMD_NOINLINE void ARM(one_##name)(const product *p) {                                         \
        const format f = FORMAT_CONSTANTS(name, __VA_ARGS__);                                      \
        if (f.block_weights < RUN_GROUPS * GROUP)                                                  \
            ARM(multiply_small_blocks)(*p, f);                                                     \
        else                                                                                       \
            ARM(multiply_large_blocks)(*p, f, false);                                              \
    }
#define DIRECT_CASE(name, ...)                                                                     \
    case FORMAT_##name:                                                                            \
        if (FORMAT_IS_BUILT(FORMAT_##name)) ARM(one_##name)(p);                                    \
        break;

DIRECT_FORMATS(DIRECT_KERNEL)

SIMD void ARM(multiply_one)(const product *p) {
    switch (p->format->id) {
        DIRECT_FORMATS(DIRECT_CASE)
    default:
        if (!WITH_RARE_FORMATS) break;
        if (p->format->fine)
            ARM(multiply_large_blocks)(*p, ARM_UNPACKED(true), true);
        else
            ARM(multiply_large_blocks)(*p, ARM_UNPACKED(false), true);
    }
}

// ---- Several tokens

// Eight vectors of sums at a time: all the rows of one token, or half the rows of two.
SIMD_INLINE void ARM(add_tokens)(product p, format f, const arm_run *run, int n_groups, int first,
                                 int n_tokens) {
    const int n_vectors = ARM_VECTORS / n_tokens;
    for (int start = 0; start < ARM_VECTORS; start += n_vectors) {
        float *out = p.out + (size_t)first * p.out_stride + (size_t)start * LANES;
        const activation_group *x = p.groups + first;
        vec_floats sums[ARM_TOKENS][ARM_VECTORS];
        unrolled_for (size_t t = 0; t < (size_t)n_tokens; t++) {
            unrolled_for (size_t v = 0; v < (size_t)n_vectors; v++)
                sums[t][v] = vec_load(out + t * p.out_stride + v * LANES);
        }
        for (int n = 0; n < n_groups; n++, x += p.group_stride) {
            ARM(values) values[ARM_TOKENS];
            activation_group scales[ARM_TOKENS];
            unrolled_for (int t = 0; t < n_tokens; t++) {
                values[t] = ARM(load_values)(&x[t]);
                scales[t] = x[t];
            }
            const vec_group *w = &run->lanes[n][start];
            unrolled_for (int v = 0; v < n_vectors; v++) {
                unrolled_for (int t = 0; t < n_tokens; t++)
                    sums[t][v] = ARM(add_group)(sums[t][v], f, &w[v], &scales[t], values[t]);
                unrolled_for (int t = 0; t < n_tokens; t++) arm_compiler_barrier(&sums[t][v]);
            }
        }
        unrolled_for (size_t t = 0; t < (size_t)n_tokens; t++) {
            unrolled_for (size_t v = 0; v < (size_t)n_vectors; v++)
                vec_store(out + t * p.out_stride + v * LANES, sums[t][v]);
        }
    }
}

SIMD_INLINE int ARM(add_run)(product p, format f, const arm_run *run, int n_groups, int first) {
    if (ARM_TOKENS > 1 && p.n_tokens - first < ARM_TOKENS) {
        ARM(add_tokens)(p, f, run, n_groups, first, 1);
        return 1;
    }
    ARM(add_tokens)(p, f, run, n_groups, first, ARM_TOKENS);
    return ARM_TOKENS;
}

ARM_TILES(ARM(add_run))

static void ARM(multiply)(const product *p) {
    arm_multiply(p, ARM(multiply_one), ARM(choose_tile)(p->format), false);
}

#undef DIRECT_KERNEL
#undef DIRECT_CASE
#undef ARM
#undef ARM_TOKENS
