// avx2.c: the AVX2 tier (Haswell, Zen and later), and the same with AVX-VNNI (Alder Lake and
// later).
#include "cpu/simd.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TIER(name) avx2_##name
#define TIER_TARGET __attribute__((target("avx2,fma,f16c")))
#if __GNUC__ >= 11 || __clang_major__ >= 12 // older assemblers lack AVX-VNNI
#define TIER_DOT WITH_ALL_KERNELS
#else
#define TIER_DOT 0
#endif
#define TIER_ONLY_DOT 0
#define LANES 8
#define FLOAT_TOKENS 6
#define INT16_TOKENS 4

typedef float avx2_floats __attribute__((vector_size(32)));
typedef uint32_t avx2_words __attribute__((vector_size(32)));
typedef int32_t avx2_ints __attribute__((vector_size(32)));
typedef avx2_ints avx2_int16_sums;

SIMD_INLINE vec_floats avx2_splat(float x) { return _mm256_set1_ps(x); }
SIMD_INLINE vec_floats avx2_max(vec_floats a, vec_floats b) { return _mm256_max_ps(a, b); }
SIMD_INLINE vec_floats avx2_min(vec_floats a, vec_floats b) { return _mm256_min_ps(a, b); }

SIMD_INLINE vec_floats avx2_fma(vec_floats a, vec_floats b, vec_floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

SIMD_INLINE vec_words avx2_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vec_words)_mm256_set1_epi32(word);
}

SIMD_INLINE vec_ints avx2_max_ints(vec_ints a, vec_ints b) {
    return (vec_ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

SIMD_INLINE float avx2_largest(vec_floats v) {
    v = avx2_max(v, _mm256_permute2f128_ps(v, v, 1));
    v = avx2_max(v, _mm256_permute_ps(v, 0x4e));
    return avx2_max(v, _mm256_permute_ps(v, 0xb1))[0];
}

SIMD_INLINE int avx2_largest_int(vec_ints v) {
    v = avx2_max_ints(v, (vec_ints)_mm256_permute2x128_si256((__m256i)v, (__m256i)v, 1));
    v = avx2_max_ints(v, (vec_ints)_mm256_shuffle_epi32((__m256i)v, 0x4e));
    return avx2_max_ints(v, (vec_ints)_mm256_shuffle_epi32((__m256i)v, 0xb1))[0];
}

SIMD_INLINE vec_floats avx2_load_halves(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

SIMD_INLINE vec_words avx2_load_u16(const void *from) {
    return (vec_words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

SIMD_INLINE vec_words avx2_load_u8(const void *from) {
    return (vec_words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

SIMD_INLINE void avx2_store_halves(void *to, vec_floats v) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

SIMD_INLINE void avx2_store_u16(void *to, vec_words v) {
    const __m256i low = (__m256i)(v & 0xffff);
    _mm_storeu_si128(
        to, _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

// Packing works within 128-bit halves, so the words come out of order.
SIMD_INLINE void avx2_store_bytes(void *to, const vec_words v[4]) {
    __m256i first = _mm256_packus_epi32((__m256i)(v[0] & 255), (__m256i)(v[1] & 255));
    __m256i second = _mm256_packus_epi32((__m256i)(v[2] & 255), (__m256i)(v[3] & 255));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order));
}

SIMD_INLINE int avx2_sum_bytes(const void *from) {
    __m128i raised = _mm_xor_si128(_mm_loadu_si128(from), _mm_set1_epi8(-128));
    __m128i sums = _mm_sad_epu8(raised, _mm_setzero_si128());
    return (int)(sums[0] + sums[1]) - 16 * 128;
}

SIMD_INLINE vec_words avx2_lookup(const void *table, vec_words indices) {
    __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128(table));
    return (vec_words)_mm256_shuffle_epi8(both, (__m256i)indices);
}

SIMD_INLINE vec_words avx2_shuffle(vec_words bytes, vec_words indices) {
    return (vec_words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)indices);
}

SIMD_INLINE vec_words avx2_nibbles(vec_words bytes, int high) {
    return bytes >> 4 * high & 0x0f0f0f0f;
}

SIMD_INLINE vec_words avx2_negate_codes(vec_words codes, vec_words flags, uint32_t bits) {
    __m256i clear = _mm256_cmpeq_epi8((__m256i)(flags & bits), _mm256_setzero_si256());
    return (vec_words)_mm256_blendv_epi8((__m256i)(0x80808080 - codes), (__m256i)codes, clear);
}

SIMD_INLINE void avx2_find_entries(vec_words *indices, size_t n, codebook book) {
    simd_find_entries(indices, n * LANES, book.entries);
}

SIMD_INLINE vec_words avx2_multiply_pairs(vec_words codes, vec_words values) {
    return (vec_words)_mm256_maddubs_epi16((__m256i)codes, (__m256i)values);
}

// The empty asm keeps a chain of these in order. Reassociated, its terms would spill.
SIMD_INLINE vec_words avx2_add_pairs(vec_words a, vec_words b) {
    __m256i sum = _mm256_add_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sum));
    return (vec_words)sum;
}

SIMD_INLINE vec_ints avx2_widen_pairs(vec_words pairs, short factor) {
    return (vec_ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(factor));
}

// Assembly keeps AVX-VNNI out of TIER_TARGET, so that both kinds of CPU share all other code.
#if TIER_DOT
SIMD_INLINE vec_ints avx2_dot(vec_ints sum, vec_words codes, vec_words values) {
    __asm__("%{vex%} vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(codes), "x"(values));
    return sum;
}
#endif

SIMD_INLINE vec_ints avx2_add_int16_products(vec_ints sum, vec_words a, vec_words b, bool dot) {
    if (!dot)
        return (vec_ints)((vec_words)sum + (vec_words)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#if TIER_DOT
    __asm__("%{vex%} vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(a), "x"(b));
#endif
    return sum;
}

SIMD_INLINE vec_ints avx2_int16_total(vec_ints sum) { return sum; }

#include "cpu/simd_rows.inc"
#include "cpu/simd_unpack.inc"

#include "cpu/simd_codebook.inc"
#include "cpu/simd_delta_rule.inc"
#include "cpu/simd_floats.inc"
#include "cpu/simd_int16.inc"
#include "cpu/simd_multiply.inc"

#include "cpu/avx2_winograd.inc"

SIMD void avx2_multiply(const product *p) {
    if (p->format->id == FORMAT_Q8_0 && p->n_tokens >= WINOGRAD_TOKENS)
        winograd_multiply(p);
    else
        avx2_multiply_any(p, false);
}

SIMD void avx_vnni_multiply(const product *p) { avx2_multiply_any(p, true); }
SIMD void avx_vnni_multiply_int16(const int16_product *p) { avx2_multiply_int16_panel(*p, true); }

const kernels *avx2_kernels(void) {
    static const kernels table = SIMD_KERNELS("avx2", avx2_multiply, avx2_multiply_int16);
    return &table;
}

const kernels *avx_vnni_kernels(void) {
    static const kernels table =
        SIMD_KERNELS("avx-vnni", avx_vnni_multiply, avx_vnni_multiply_int16);
    return TIER_DOT ? &table : NULL;
}

#undef TIER
#undef TIER_TARGET
#undef TIER_DOT
#undef TIER_ONLY_DOT
#undef LANES
#undef FLOAT_TOKENS
#undef INT16_TOKENS
#endif
