// arm.c: the three Arm tiers. They differ only in how they multiply bytes: NEON, which every 64-bit
// CPU has; dotprod (Cortex-A76, Neoverse N1); and i8mm (Neoverse V1, N2, AmpereOne).
//
// A store takes a vector pipe on most of these cores, so unlike x86 they keep sums in registers.
// One token is multiplied as the weights are unpacked. For more, a run of groups is unpacked into
// memory first, and all formats share the inner products.
#include "cpu/simd.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define TIER(name) neon_##name
#define TIER_TARGET
#define LANES 4
#define FLOAT_TOKENS 8
#define INT16_TOKENS 4

typedef float neon_floats __attribute__((vector_size(16)));
typedef uint32_t neon_words __attribute__((vector_size(16)));
typedef int32_t neon_ints __attribute__((vector_size(16)));

SIMD_INLINE vec_floats neon_splat(float x) { return vdupq_n_f32(x); }

// These compare and select, since Arm's fmax and fmin treat a NaN differently from x86.
SIMD_INLINE vec_floats neon_max(vec_floats a, vec_floats b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}
SIMD_INLINE vec_floats neon_min(vec_floats a, vec_floats b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

SIMD_INLINE vec_floats neon_fma(vec_floats a, vec_floats b, vec_floats c) {
    return vfmaq_f32(c, a, b);
}

SIMD_INLINE vec_words neon_splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return vdupq_n_u32(word);
}

SIMD_INLINE vec_ints neon_max_ints(vec_ints a, vec_ints b) { return vmaxq_s32(a, b); }
SIMD_INLINE float neon_largest(vec_floats v) { return vmaxvq_f32(v); }
SIMD_INLINE int neon_largest_int(vec_ints v) { return vmaxvq_s32(v); }
SIMD_INLINE int neon_sum_bytes(const void *from) { return vaddlvq_s8(vld1q_s8(from)); }

SIMD_INLINE vec_floats neon_load_halves(const void *from) {
    return vcvt_f32_f16((float16x4_t)vld1_u8(from));
}

SIMD_INLINE vec_words neon_load_u16(const void *from) {
    return vmovl_u16((uint16x4_t)vld1_u8(from));
}

SIMD_INLINE vec_words neon_lookup(const void *table, vec_words indices) {
    return (vec_words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

SIMD_INLINE vec_words neon_shuffle(vec_words bytes, vec_words indices) {
    return (vec_words)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)indices);
}

SIMD_INLINE vec_words neon_load_u8(const void *from) {
    return neon_shuffle(neon_splat_word(from), (vec_words){0, 1, 2, 3} | 0xffffff00);
}

SIMD_INLINE void neon_store_halves(void *to, vec_floats v) {
    vst1_u8(to, (uint8x8_t)vcvt_f16_f32(v));
}
SIMD_INLINE void neon_store_u16(void *to, vec_words v) { vst1_u8(to, (uint8x8_t)vmovn_u32(v)); }

SIMD_INLINE void neon_store_bytes(void *to, const vec_words v[8]) {
    uint8x16_t halves[4];
    unrolled_for (size_t i = 0; i < 4; i++)
        halves[i] = vuzp1q_u8((uint8x16_t)v[2 * i], (uint8x16_t)v[2 * i + 1]);
    vst1q_u8(to, vuzp1q_u8(halves[0], halves[1]));
    vst1q_u8((uint8_t *)to + 16, vuzp1q_u8(halves[2], halves[3]));
}

SIMD_INLINE vec_words neon_nibbles(vec_words bytes, int high) {
    return high ? (vec_words)vshrq_n_u8((uint8x16_t)bytes, 4) : bytes & 0x0f0f0f0f;
}

SIMD_INLINE vec_words neon_negate_codes(vec_words codes, vec_words flags, uint32_t bits) {
    uint8x16_t set = vtstq_u8((uint8x16_t)flags, (uint8x16_t)vdupq_n_u32(bits));
    return (vec_words)vabdq_u8((uint8x16_t)codes, set & 128);
}

SIMD_INLINE void neon_find_entries(vec_words *indices, size_t n, codebook book) {
    simd_find_entries(indices, n * LANES, book.entries);
}

// NEON does not add pairs of products, so each of a row's two halves has a lane until the end.
typedef struct neon_int16_sums {
    int32x4_t low, high;
} neon_int16_sums;

SIMD_INLINE neon_int16_sums neon_add_int16_products(neon_int16_sums sum, vec_words a, vec_words b,
                                                    bool dot) {
    const int16x8_t c = (int16x8_t)a, d = (int16x8_t)b;
    (void)dot;
    return (neon_int16_sums){vmlal_s16(sum.low, vget_low_s16(c), vget_low_s16(d)),
                             vmlal_high_s16(sum.high, c, d)};
}

SIMD_INLINE vec_ints neon_int16_total(neon_int16_sums sum) { return vpaddq_s32(sum.low, sum.high); }

#include "cpu/simd_rows.inc"
#include "cpu/simd_unpack.inc"

#include "cpu/simd_codebook.inc"
#include "cpu/simd_delta_rule.inc"
#include "cpu/simd_floats.inc"
#include "cpu/simd_int16.inc"

// ---- Unpacking a run of groups

enum { ARM_VECTORS = PANEL_ROWS / LANES };

// Two rows of a group, as smmla wants them: 8 weights of one and then 8 of the other in each vector
// of codes. The scales are those of the first row, the second, the first and the second.
typedef struct arm_row_pair {
    vec_words codes[GROUP / 8];
    vec_floats scales[2], mins[2];
} arm_row_pair;

// Codes here are signed, with the format's zero taken off.
typedef union arm_run {
    vec_group lanes[RUN_GROUPS][ARM_VECTORS];
    arm_row_pair pairs[RUN_GROUPS][2 * ARM_VECTORS];
} arm_run;

SIMD_INLINE vec_words arm_take_zero(vec_words codes, format f) {
    return f.zero == 128 ? codes ^ 0x80808080 : (vec_words)((uint8x16_t)codes - (uint8_t)f.zero);
}

// The low halves of two vectors, or the high.
SIMD_INLINE vec_words arm_halves(vec_words a, vec_words b, int high) {
    uint64x2_t c = (uint64x2_t)a, d = (uint64x2_t)b;
    return (vec_words)(high ? vzip2q_u64(c, d) : vzip1q_u64(c, d));
}

SIMD_INLINE vec_floats arm_float_halves(vec_floats a, vec_floats b, int high) {
    return (vec_floats)arm_halves((vec_words)a, (vec_words)b, high);
}

SIMD_INLINE void arm_keep_lanes(vec_group *to, const vec_group *w, format f) {
    unrolled_for (int i = 0; i < 8; i++) to->codes[i] = arm_take_zero(w->codes[i], f);
    unrolled_for (int part = 0; part < 1 + f.fine; part++) {
        to->scales[part] = w->scales[part];
        if (f.has_min) to->mins[part] = w->mins[part];
    }
}

SIMD_INLINE void arm_keep_pairs(arm_row_pair to[2], const vec_group *w, format f) {
    unrolled_for (size_t i = 0; i < 4; i++) {
        vec_words a = arm_take_zero(w->codes[2 * i], f), b = arm_take_zero(w->codes[2 * i + 1], f);
        to[0].codes[i] = vzip1q_u32(a, b);
        to[1].codes[i] = vzip2q_u32(a, b);
    }
    unrolled_for (int i = 0; i < 2 * (1 + f.fine); i++) {
        int high = i % 2, part = i / 2;
        to[high].scales[part] = arm_float_halves(w->scales[part], w->scales[part], high);
        if (f.has_min) to[high].mins[part] = arm_float_halves(w->mins[part], w->mins[part], high);
    }
}

// What the codebook formats are once they are unpacked.
#define ARM_UNPACKED(is_fine)                                                                      \
    ((format){.block_weights = RUN_GROUPS * GROUP, .zero = 64, .fine = (is_fine)})

// Unpacks `n_groups` of a panel into a run. If `unpacked` is not NULL, it already has them.
SIMD_INLINE void arm_fill_run_of(arm_run *restrict run, format f, const uint8_t *panel,
                                 read_order order, vec_group (*unpacked)[ARM_VECTORS], int n_groups,
                                 bool paired) {
    const int per_block = f.block_weights / GROUP, size = f.block_bytes * PANEL_ROWS;
    for (int n = 0; n < n_groups; n++) {
        const uint8_t *fields = panel + (size_t)(n / per_block) * size;
        if (!unpacked)
            simd_prefetch(simd_ahead(order, fields, size), size, n % per_block, per_block);
        for (size_t v = 0; v < ARM_VECTORS; v++) {
            vec_group w =
                unpacked ? unpacked[n][v] : neon_unpack(f, fields, v * LANES, n % per_block);
            if (paired)
                arm_keep_pairs(&run->pairs[n][2 * v], &w, f);
            else
                arm_keep_lanes(&run->lanes[n][v], &w, f);
        }
    }
}

#define FORMAT_CASE(name, ...)                                                                     \
    case FORMAT_##name:                                                                            \
        if (FORMAT_IS_BUILT(FORMAT_##name))                                                        \
            arm_fill_run_of(run, FORMAT_CONSTANTS(name, __VA_ARGS__), panel, order, NULL,          \
                            n_groups, paired);                                                     \
        break;

SIMD_NOINLINE void arm_fill_run(arm_run *run, format_id id, const uint8_t *panel, read_order order,
                                int n_groups, bool paired) {
    vec_group block[RUN_GROUPS][ARM_VECTORS];
    switch (id) {
        DIRECT_FORMATS(FORMAT_CASE)
    default:
        if (!WITH_RARE_FORMATS) break;
        neon_unpack_block(block, id, panel, order);
        if (format_find(id)->fine)
            arm_fill_run_of(run, ARM_UNPACKED(true), panel, order, block, RUN_GROUPS, paired);
        else
            arm_fill_run_of(run, ARM_UNPACKED(false), panel, order, block, RUN_GROUPS, paired);
    }
}

#undef FORMAT_CASE

// Adds a run's products with the tokens from `first` on to their sums. Returns how many it took.
typedef int arm_tile(const product *p, const arm_run *run, int n_groups, int first);

static void arm_multiply(const product *whole, void (*one_token)(const product *p), arm_tile *tile,
                         bool paired) {
#define FLOAT_CASE(name, ...)                                                                      \
    case FORMAT_##name: neon_multiply_##name(whole); return;
    switch (whole->format->id) {
        FLOAT_FORMATS(FLOAT_CASE)
    default: break;
    }
#undef FLOAT_CASE
    product p = *whole;
    neon_start_sums(p);
    if (p.n_tokens == 1) {
        one_token(&p);
        return;
    }
    arm_run run;
    for (int at = 0; at < p.n_in; at += RUN_GROUPS * GROUP) {
        int n_groups = min_int(RUN_GROUPS, (p.n_in - at) / GROUP);
        arm_fill_run(&run, p.format->id, p.panel + format_bytes(p.format, at) * PANEL_ROWS, p.order,
                     n_groups, paired);
        for (int t = 0; t < p.n_tokens;) t += tile(&p, &run, n_groups, t);
        p.groups += (size_t)n_groups * p.group_stride;
    }
}

// Defines an arm_tile with a function for each way of scaling, in which `f` is a constant.
#define ARM_TILE_OF(name, body, is_fine, min)                                                      \
    SIMD_NOINLINE int name(const product *p, const arm_run *run, int n_groups, int first) {        \
        return body(*p, (format){.fine = (is_fine), .has_min = (min)}, run, n_groups, first);      \
    }
#define ARM_TILES(body)                                                                            \
    ARM_TILE_OF(ARM(tile), body, false, false)                                                     \
    ARM_TILE_OF(ARM(tile_min), body, false, true)                                                  \
    ARM_TILE_OF(ARM(tile_fine), body, true, false)                                                 \
    ARM_TILE_OF(ARM(tile_fine_min), body, true, true)                                              \
    static arm_tile *ARM(choose_tile)(const format *f) {                                           \
        if (f->fine) return f->has_min ? ARM(tile_fine_min) : ARM(tile_fine);                      \
        return f->has_min ? ARM(tile_min) : ARM(tile);                                             \
    }

// Stops the compiler from hoisting later loads above this point, which makes gcc spill registers.
SIMD_INLINE void arm_compiler_barrier(vec_floats *sum) {
#ifdef __clang__
    __asm__ volatile("" : "+w"(*sum));
#else
    __asm__ volatile("" : "+w"(*sum) : : "memory");
#endif
}

// ---- NEON

#define ARM(name) neon_##name
#define ARM_TOKENS 1

// A group's values in runs of four, with each run repeated in every lane of a vector.
typedef struct neon_values {
    int8x16_t fours[GROUP / 4];
} neon_values;

SIMD_INLINE neon_values neon_load_values(const activation_group *x) {
    neon_values v;
    unrolled_for (size_t i = 0; i < 8; i++)
        v.fours[i] = (int8x16_t)neon_splat_word(x->values + 4 * i);
    return v;
}

// Two products are at most 2 * 128 * 127, so they fit 16 bits.
SIMD_INLINE vec_ints neon_dot(vec_ints sum, const vec_words *codes, neon_values x, int first,
                              int end) {
    int32x4_t low = {0}, high = {0}; // two lanes to a row
    unrolled_for (int i = first; i < end; i += 2) {
        int8x16_t a = (int8x16_t)codes[i], b = (int8x16_t)codes[i + 1], c = x.fours[i],
                  d = x.fours[i + 1];
        int16x8_t lower =
            vmlal_s8(vmull_s8(vget_low_s8(a), vget_low_s8(c)), vget_low_s8(b), vget_low_s8(d));
        int16x8_t upper = vmlal_high_s8(vmull_high_s8(a, c), b, d);
        low = i == first ? vpaddlq_s16(lower) : vpadalq_s16(low, lower);
        high = i == first ? vpaddlq_s16(upper) : vpadalq_s16(high, upper);
    }
    return sum + vpaddq_s32(low, high);
}

#include "cpu/arm_multiply.inc"

// ---- dotprod
// These tiers use assembly, since clang declares the intrinsics only if the whole file is built for
// them. gcc enables a feature only on top of Armv8.2, but will not inline into a function whose
// target lacks a feature of the command line. So gcc is given the architecture only if the command
// line's features do not already imply Armv8.2.

#ifdef __clang__
#define ARM_WITH(feature) __attribute__((target(feature)))
#elif defined(__ARM_FEATURE_DOTPROD) || defined(__ARM_FEATURE_FP16_SCALAR_ARITHMETIC) ||           \
    defined(__ARM_FEATURE_JCVT)
#define ARM_WITH(feature) __attribute__((target("+" feature)))
#else
#define ARM_WITH(feature) __attribute__((target("arch=armv8.2-a+crypto+" feature)))
#endif

#undef TIER_TARGET
#define TIER_TARGET ARM_WITH("dotprod")
#define ARM(name) dotprod_##name
#define ARM_TOKENS 2

typedef struct dotprod_values {
    int8x16_t halves[2];
} dotprod_values;

SIMD_INLINE dotprod_values dotprod_load_values(const activation_group *x) {
    return (dotprod_values){{vld1q_s8(x->values), vld1q_s8(x->values + 16)}};
}

SIMD_INLINE vec_ints dotprod_dot(vec_ints sum, const vec_words *codes, dotprod_values x, int first,
                                 int end) {
#define SDOT(lane)                                                                                 \
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #lane "]"                                        \
                     : "+w"(sum)                                                                   \
                     : "w"(codes[i + (lane)]), "w"(x.halves[i / 4]))
    unrolled_for (int i = first; i < end; i += 4) {
        SDOT(0);
        SDOT(1);
        SDOT(2);
        SDOT(3);
    }
#undef SDOT
    return sum;
}

#include "cpu/arm_multiply.inc"

// ---- i8mm

#undef TIER_TARGET
#define TIER_TARGET ARM_WITH("i8mm")
#define ARM(name) i8mm_##name

// A group of two tokens, laid out as an arm_row_pair is. A vector of sums has two rows of the first
// token and then of the second, so `scale` and `sums` have each token's twice.
typedef struct i8mm_tokens {
    vec_words values[GROUP / 8];
    vec_floats scale, sums[2];
} i8mm_tokens;

SIMD_INLINE vec_floats i8mm_twice(float a, float b) {
    return vzip1q_f32((vec_floats){a, b}, (vec_floats){a, b});
}

SIMD_INLINE i8mm_tokens i8mm_load_tokens(const activation_group *x, const activation_group *y,
                                         bool fine) {
    vec_words a = neon_load_words(x->values), b = neon_load_words(x->values + 16);
    vec_words c = neon_load_words(y->values), d = neon_load_words(y->values + 16);
    return (i8mm_tokens){
        {arm_halves(a, c, 0), arm_halves(a, c, 1), arm_halves(b, d, 0), arm_halves(b, d, 1)},
        i8mm_twice(x->scale, y->scale),
        {i8mm_twice(kernel_part_sum(x, fine, 0), kernel_part_sum(y, fine, 0)),
         i8mm_twice(kernel_part_sum(x, fine, 1), kernel_part_sum(y, fine, 1))}};
}

SIMD_INLINE vec_floats i8mm_add_group(vec_floats sum, format f, const arm_row_pair *w,
                                      i8mm_tokens x) {
    const int n_parts = 1 + f.fine, steps = GROUP / 8 / n_parts;
    unrolled_for (int part = 0; part < n_parts; part++) {
        vec_ints dots;
        __asm__ volatile("movi %0.2d, #0" : "=w"(dots)); // gcc would copy a zero, which is slower
        unrolled_for (int i = part * steps; i < (part + 1) * steps; i++)
            __asm__ volatile("smmla %0.4s, %1.16b, %2.16b"
                             : "+w"(dots)
                             : "w"(x.values[i]), "w"(w->codes[i]));
        sum = vec_fma(vcvtq_f32_s32(dots), w->scales[part] * x.scale, sum);
        if (f.has_min) sum = vec_fma(w->mins[part], x.sums[part], sum);
    }
    return sum;
}

// The last of an odd number of tokens is paired with itself.
SIMD_INLINE int i8mm_add_run(product p, format f, const arm_run *run, int n_groups, int first) {
    const size_t next = first + 1 < p.n_tokens;
    float *out = p.out + (size_t)first * p.out_stride, *other = out + next * p.out_stride;
    const activation_group *x = p.groups + first;
    vec_floats sums[PANEL_ROWS / 2];
    unrolled_for (size_t i = 0; i < PANEL_ROWS / 2; i++)
        sums[i] = arm_float_halves(vec_load(out + i / 2 * LANES), vec_load(other + i / 2 * LANES),
                                   (int)i % 2);
    for (int n = 0; n < n_groups; n++, x += p.group_stride) {
        const i8mm_tokens tokens = i8mm_load_tokens(x, x + next, f.fine);
        unrolled_for (int i = 0; i < PANEL_ROWS / 2; i++) {
            sums[i] = i8mm_add_group(sums[i], f, &run->pairs[n][i], tokens);
            arm_compiler_barrier(&sums[i]);
        }
    }
    unrolled_for (size_t v = 0; v < ARM_VECTORS; v++) {
        vec_store(out + v * LANES, arm_float_halves(sums[2 * v], sums[2 * v + 1], 0));
        vec_store(other + v * LANES, arm_float_halves(sums[2 * v], sums[2 * v + 1], 1));
    }
    return 2;
}

ARM_TILES(i8mm_add_run)

// smmla needs two tokens, so a single token uses the dotprod kernel.
static void i8mm_multiply(const product *p) {
    arm_multiply(p, dotprod_multiply_one, i8mm_choose_tile(p->format), true);
}

const kernels *neon_kernels(void) {
    static const kernels table = SIMD_KERNELS("neon", neon_multiply, neon_multiply_int16);
    return &table;
}

const kernels *dotprod_kernels(void) {
    static const kernels table = SIMD_KERNELS("dotprod", dotprod_multiply, neon_multiply_int16);
    return &table;
}

const kernels *i8mm_kernels(void) {
    static const kernels table = SIMD_KERNELS("i8mm", i8mm_multiply, neon_multiply_int16);
    return &table;
}

#undef ARM
#undef ARM_TILE_OF
#undef ARM_TILES
#undef ARM_UNPACKED
#undef ARM_WITH
#undef TIER
#undef TIER_TARGET
#undef LANES
#undef FLOAT_TOKENS
#undef INT16_TOKENS
#endif
