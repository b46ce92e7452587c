// simd.h: what the SIMD kernels are written in. They exist once, in the simd_*.inc files, and each
// tier includes them after defining the names below for its own instructions:
//
//   TIER(name), TIER_TARGET     its prefix, and the instructions that it may use
//   TIER_DOT                    whether it has vec_dot
//   LANES                       32-bit lanes in a vector
//   FLOAT_TOKENS                tokens whose sums fit the registers, at two vectors each
//   floats, words, ints         vector types, on which C's operators work
//   the vec_ functions          what C has no operator for
//
// A compiler may fuse a product with a sum that follows it, so no kernel has that pattern unless
// the product is exact.
#ifndef INFER_SIMD_H
#define INFER_SIMD_H

#include "cpu/kernels.h"

#define SIMD static __attribute__((target(TIER_TARGET)))
#define SIMD_INLINE SIMD inline __attribute__((always_inline))

// Loops over registers. Their counts are constants once the kernel is inlined.
#ifdef __clang__
#define unrolled_for _Pragma("clang loop unroll(full)") for
#else
#define unrolled_for _Pragma("GCC unroll 32") for
#endif

#define vec_floats TIER(floats)
#define vec_words TIER(words)
#define vec_ints TIER(ints)

#define vec_splat TIER(splat)
#define vec_splat_word TIER(splat_word)
#define vec_fma TIER(fma)
#define vec_max TIER(max) // a > b ? a : b
#define vec_min TIER(min) // a < b ? a : b
#define vec_max_ints TIER(max_ints)
#define vec_largest_int TIER(largest_int)       // of all lanes
#define vec_load_halves TIER(load_halves)       // as floats
#define vec_load_u16 TIER(load_u16)             // as words
#define vec_store_bytes TIER(store_bytes)       // the low byte of each lane of a group
#define vec_sum_bytes TIER(sum_bytes)           // of 16 signed bytes in memory
#define vec_lookup TIER(lookup)                 // each byte indexes a table of 16
#define vec_multiply_pairs TIER(multiply_pairs) // unsigned by signed bytes, summed in 16-bit pairs
#define vec_add_pairs TIER(add_pairs)           // adds 16-bit lanes
#define vec_widen_pairs TIER(widen_pairs)       // factor * the sum of a lane's two 16-bit halves
#define vec_dot TIER(dot)                       // sum + unsigned by signed bytes in fours

// Defined in the .inc files.
#define vec_group TIER(group)
#define vec_load TIER(load)
#define vec_load_words TIER(load_words)
#define vec_store TIER(store)

// How far ahead of its reads a kernel asks for weights.
enum { PREFETCH_BYTES = 3072 };

#define SIMD_KERNELS(name, multiply)                                                               \
    {                                                                                              \
        name, multiply, TIER(quantize), TIER(sum_squares), TIER(scale), TIER(blend), TIER(gate),   \
            TIER(softmax), TIER(convolve), TIER(recur)                                             \
    }

#endif
