// simd.h: the macros and helpers of the SIMD kernels. The kernels exist once, in the simd_*.inc
// files, and each tier includes them after defining the names below for its own instructions:
//
//   TIER(name), TIER_TARGET     its prefix, and an attribute for the instructions that it may use
//   TIER_DOT                    whether it has vec_dot
//   TIER_ONLY_DOT               whether the build leaves out its products without vec_dot
//   LANES                       32-bit lanes in a vector
//   FLOAT_TOKENS                tokens whose sums fit the registers, at two vectors each
//   INT16_TOKENS                likewise, for sums of int16 products
//   floats, words, ints         vector types, on which C's operators work
//   the vec_ functions          what C has no operator for
//
// Arm has its own quantized products in place of simd_multiply.inc, and so no vec_dot or pairs.
//
// A compiler may fuse a product with a sum that follows it, so no kernel has that pattern unless
// the product is exact.
#ifndef INFER_SIMD_H
#define INFER_SIMD_H

#include "cpu/kernels.h"

#define SIMD INFER_HOT static TIER_TARGET
#define SIMD_INLINE SIMD inline __attribute__((always_inline))
#define SIMD_NOINLINE SIMD __attribute__((noinline))

// A fully unrolled loop, over registers. Its count is a constant once the kernel is inlined.
#ifdef __clang__
#define unrolled_for _Pragma("clang loop unroll(full)") for
#else
#define unrolled_for _Pragma("GCC unroll 32") for
#endif

#define vec_floats TIER(floats)
#define vec_words TIER(words)
#define vec_ints TIER(ints)
#define vec_int16_sums TIER(int16_sums) // what vec_add_int16_products accumulates in

typedef float simd_four __attribute__((vector_size(16)));

#define vec_splat TIER(splat)
#define vec_splat_word TIER(splat_word)
#define vec_fma TIER(fma)
#define vec_max TIER(max) // a > b ? a : b
#define vec_min TIER(min) // a < b ? a : b
#define vec_max_ints TIER(max_ints)
#define vec_largest TIER(largest)               // of all lanes, of which none is a NaN
#define vec_largest_int TIER(largest_int)       // of all lanes
#define vec_load_halves TIER(load_halves)       // as floats
#define vec_load_u16 TIER(load_u16)             // as words
#define vec_load_u8 TIER(load_u8)               // as words
#define vec_store_halves TIER(store_halves)     // rounded to nearest
#define vec_store_u16 TIER(store_u16)           // the low half of each lane
#define vec_store_bytes TIER(store_bytes)       // the low byte of each lane of a group
#define vec_sum_bytes TIER(sum_bytes)           // of 16 signed bytes in memory
#define vec_lookup TIER(lookup)                 // each byte indexes a table of 16
#define vec_shuffle TIER(shuffle)               // each byte indexes its own 16 bytes of a vector
#define vec_nibbles TIER(nibbles)               // the low or the high one of each byte
#define vec_negate_codes TIER(negate_codes)     // 128 - code, in bytes whose flags have a given bit
#define vec_find_entries TIER(find_entries)     // simd_find_entries, of `n` vectors
#define vec_multiply_pairs TIER(multiply_pairs) // unsigned by signed bytes, summed in 16-bit pairs
#define vec_add_pairs TIER(add_pairs)           // adds 16-bit lanes
#define vec_widen_pairs TIER(widen_pairs)       // factor * the sum of a lane's two 16-bit halves
#define vec_dot TIER(dot)                       // sum + unsigned by signed bytes in fours
#define vec_add_int16_products TIER(add_int16_products) // of the two halves of each lane
#define vec_int16_total TIER(int16_total)               // as ints

// Defined in the .inc files.
#define vec_group TIER(group)
#define vec_load TIER(load)
#define vec_load_words TIER(load_words)
#define vec_store TIER(store)

// How far ahead of its reads a kernel prefetches weights. They go to the L2 cache, which has room
// for more requests than the L1.
enum { PREFETCH_BYTES = 6144 };

// Kernels that share an inner product unpack this many groups ahead of it: a block of any format.
enum { RUN_GROUPS = 8 };

// A row of format.h's tables as a value, so that in an inlined kernel its fields are constants.
#define FORMAT_CONSTANTS(name, id, ...) ((format){NULL, FORMAT_##name, __VA_ARGS__})

// Whether there is a kernel for a tile of `n` tokens. INFER_MINIMAL has those of up to `few` and of
// `most`, and takes other tiles in several passes.
#define SIMD_HAS_TILE(n, few, most) (WITH_ALL_KERNELS || (n) <= (few) || (n) == (most))

// Replaces the 16-bit indices in `n` words, a multiple of 8, by their entries.
INFER_INLINE __attribute__((always_inline)) void simd_find_entries(void *words, size_t n,
                                                                   const uint16_t *entries) {
    for (uint8_t *at = words, *end = at + 4 * n; at < end; at += 32) {
        unrolled_for (size_t i = 0; i < 32; i += 4) {
            uint16_t low, high;
            memcpy(&low, at + i, sizeof low);
            memcpy(&high, at + i + 2, sizeof high);
            uint32_t pair = (uint32_t)entries[high] << 16;
#ifdef __x86_64__ // a load into half a register, which compilers avoid
            __asm__("mov{w %1, %w0| %w0, %1}" : "+r"(pair) : "m"(entries[low]));
#else // the empty asm stops a compiler from building vectors lane by lane, which is slower
            pair |= entries[low];
            __asm__("" : "+r"(pair));
#endif
            memcpy(at + i, &pair, sizeof pair);
        }
    }
}

// What to prefetch while reading a block of `size` bytes: the block that the thread will read a
// little over PREFETCH_BYTES later.
INFER_INLINE __attribute__((always_inline)) const uint8_t *
simd_ahead(read_order order, const uint8_t *block, int size) {
    const uint8_t *ahead =
        block + (size_t)((PREFETCH_BYTES + size + size / 2) / size) * (size_t)size;
    return order.next && ahead >= order.end ? order.next + (ahead - order.end) : ahead;
}

// Prefetches part `turn` of `n_turns` of a block of `size` bytes.
INFER_INLINE __attribute__((always_inline)) void simd_prefetch(const uint8_t *block, int size,
                                                               int turn, int n_turns) {
    const int n_lines = (size - 1) / (CACHE_LINE * n_turns) + 1;
    const uint8_t *ahead = block + (size_t)(size / n_turns) * turn;
    unrolled_for (int line = 0; line < n_lines; line++)
        __builtin_prefetch(ahead + (size_t)line * CACHE_LINE, 0, 2);
}

#define SIMD_KERNELS(tier_name, tier_multiply, tier_multiply_int16)                                \
    {                                                                                              \
        .name = (tier_name), .multiply = (tier_multiply), .multiply_int16 = (tier_multiply_int16), \
        .quantize = TIER(quantize), .sum_squares = TIER(sum_squares), .scale = TIER(scale),        \
        .blend = TIER(blend), .add_to_rows = TIER(add_to_rows),                                    \
        .round_to_bf16 = TIER(round_to_bf16), .gate = TIER(gate), .softmax = TIER(softmax),        \
        .convolve = TIER(convolve), .recur = TIER(recur), .round_to_int16 = TIER(round_to_int16),  \
        .round_weights = TIER(round_weights), .to_halves = TIER(to_halves),                        \
        .from_halves = TIER(from_halves), .combine = TIER(combine),                                \
        .multiply_add = TIER(multiply_add), .dot = TIER(dot_floats),                               \
        .exponentiate = TIER(exponentiate), .widen = TIER(widen), .gelu = TIER(gelu)               \
    }

#endif
