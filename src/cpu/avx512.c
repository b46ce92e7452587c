// avx512.c: the AVX-512 tiers: plain (Skylake), with VNNI (Cascade Lake and later), and for
// Zen 4 and later, which adds BF16 and Winograd's inner product.
#include "cpu/simd.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TIER(name) avx512_##name
#define TIER_TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#define TIER_DOT 1
#define TIER_ONLY_DOT (!WITH_ALL_KERNELS)
#define LANES 16
#define FLOAT_TOKENS 8
#define INT16_TOKENS 8

typedef float avx512_floats __attribute__((vector_size(64)));
typedef uint32_t avx512_words __attribute__((vector_size(64)));
typedef int32_t avx512_ints __attribute__((vector_size(64)));
typedef avx512_ints avx512_int16_sums;

SIMD_INLINE vec_floats avx512_splat(float x) { return _mm512_set1_ps(x); }
SIMD_INLINE vec_floats avx512_max(vec_floats a, vec_floats b) { return _mm512_max_ps(a, b); }
SIMD_INLINE vec_floats avx512_min(vec_floats a, vec_floats b) { return _mm512_min_ps(a, b); }

SIMD_INLINE vec_floats avx512_fma(vec_floats a, vec_floats b, vec_floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

SIMD_INLINE vec_words avx512_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vec_words)_mm512_set1_epi32(word);
}

SIMD_INLINE vec_ints avx512_max_ints(vec_ints a, vec_ints b) {
    return (vec_ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

SIMD_INLINE float avx512_largest(vec_floats v) { return _mm512_reduce_max_ps(v); }
SIMD_INLINE int avx512_largest_int(vec_ints v) { return _mm512_reduce_max_epi32((__m512i)v); }

SIMD_INLINE vec_floats avx512_load_halves(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

SIMD_INLINE vec_words avx512_load_u16(const void *from) {
    return (vec_words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

SIMD_INLINE vec_words avx512_load_u8(const void *from) {
    return (vec_words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

SIMD_INLINE void avx512_store_halves(void *to, vec_floats v) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

SIMD_INLINE void avx512_store_u16(void *to, vec_words v) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)v));
}

SIMD_INLINE void avx512_store_bytes(void *to, const vec_words v[2]) {
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v[0]));
    _mm_storeu_si128((__m128i *)to + 1, _mm512_cvtepi32_epi8((__m512i)v[1]));
}

SIMD_INLINE int avx512_sum_bytes(const void *from) {
    __m128i raised = _mm_xor_si128(_mm_loadu_si128(from), _mm_set1_epi8(-128));
    __m128i sums = _mm_sad_epu8(raised, _mm_setzero_si128());
    return (int)(sums[0] + sums[1]) - 16 * 128;
}

SIMD_INLINE vec_words avx512_lookup(const void *table, vec_words indices) {
    __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128(table));
    return (vec_words)_mm512_shuffle_epi8(all, (__m512i)indices);
}

SIMD_INLINE vec_words avx512_shuffle(vec_words bytes, vec_words indices) {
    return (vec_words)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)indices);
}

SIMD_INLINE vec_words avx512_nibbles(vec_words bytes, int high) {
    return bytes >> 4 * high & 0x0f0f0f0f;
}

SIMD_INLINE vec_words avx512_negate_codes(vec_words codes, vec_words flags, uint32_t bits) {
    __mmask64 set = _mm512_test_epi8_mask((__m512i)flags, _mm512_set1_epi32((int)bits));
    return (vec_words)_mm512_mask_sub_epi8((__m512i)codes, set, _mm512_set1_epi8(-128),
                                           (__m512i)codes);
}

// The low bytes of 32 indices choose from 256 entries: a permute reaches 64, and two bits the rest.
SIMD_INLINE __m512i avx512_find_in_page(const __m512i *page, __m512i indices) {
    __mmask32 odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
    __mmask32 upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
    __m512i found[4];
    unrolled_for (size_t i = 0; i < 4; i++)
        found[i] = _mm512_permutex2var_epi16(page[2 * i], indices, page[2 * i + 1]);
    return _mm512_mask_blend_epi16(upper, _mm512_mask_blend_epi16(odd, found[0], found[1]),
                                   _mm512_mask_blend_epi16(odd, found[2], found[3]));
}

// For a small codebook, permutes are faster than scalar loads. Gathers are slower still.
SIMD_INLINE void avx512_find_entries(vec_words *indices, size_t n, codebook book) {
    if (book.n_entries > 1024) {
        simd_find_entries(indices, n * LANES, book.entries);
        return;
    }
    const __m512i *pages = (const __m512i *)book.entries;
    __m512i found[4];
    unrolled_for (size_t v = 0; v < n; v++)
        found[v] = avx512_find_in_page(pages, (__m512i)indices[v]);
    for (int first = 256; first < book.n_entries; first += 256) {
        unrolled_for (size_t v = 0; v < n; v++) {
            __mmask32 reached =
                _mm512_cmpge_epu16_mask((__m512i)indices[v], _mm512_set1_epi16((short)first));
            found[v] = _mm512_mask_blend_epi16(
                reached, found[v], avx512_find_in_page(pages + first / 32, (__m512i)indices[v]));
        }
    }
    unrolled_for (size_t v = 0; v < n; v++) indices[v] = (vec_words)found[v];
}

SIMD_INLINE vec_words avx512_multiply_pairs(vec_words codes, vec_words values) {
    return (vec_words)_mm512_maddubs_epi16((__m512i)codes, (__m512i)values);
}

// The empty asm keeps a chain of these in order. Reassociated, its terms would spill.
SIMD_INLINE vec_words avx512_add_pairs(vec_words a, vec_words b) {
    __m512i sum = _mm512_add_epi16((__m512i)a, (__m512i)b);
    __asm__("" : "+v"(sum));
    return (vec_words)sum;
}

SIMD_INLINE vec_ints avx512_widen_pairs(vec_words pairs, short factor) {
    return (vec_ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(factor));
}

// Assembly keeps VNNI out of TIER_TARGET, so that both kinds of CPU share all other code.
SIMD_INLINE vec_ints avx512_dot(vec_ints sum, vec_words codes, vec_words values) {
    __asm__("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(codes), "v"(values));
    return sum;
}

SIMD_INLINE vec_ints avx512_add_int16_products(vec_ints sum, vec_words a, vec_words b, bool dot) {
    if (!dot)
        return (vec_ints)((vec_words)sum + (vec_words)_mm512_madd_epi16((__m512i)a, (__m512i)b));
    __asm__("vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

SIMD_INLINE vec_ints avx512_int16_total(vec_ints sum) { return sum; }

#include "cpu/simd_rows.inc"
#include "cpu/simd_unpack.inc"

#include "cpu/simd_codebook.inc"
#include "cpu/simd_delta_rule.inc"
#include "cpu/simd_floats.inc"
#include "cpu/simd_int16.inc"
#include "cpu/simd_multiply.inc"

#include "cpu/avx512_bf16.inc"
#include "cpu/avx512_winograd.inc"

SIMD void avx512_multiply(const product *p) { avx512_multiply_any(p, false); }
SIMD void avx512_vnni_multiply(const product *p) { avx512_multiply_any(p, true); }
SIMD void avx512_vnni_multiply_int16(const int16_product *p) {
    avx512_multiply_int16_panel(*p, true);
}

SIMD void avx512_bf16_multiply(const product *p) {
    const int headroom = kernel_headroom(p->format);
    if (p->format->id == FORMAT_BF16 && p->rounding.is_bf16 && p->n_in % GROUP == 0)
        bf16_multiply(p);
    else if (headroom > 0 && p->rounding.headroom >= headroom && p->n_tokens >= PAIRED_MIN_TOKENS)
        paired_multiply(p);
    else
        avx512_vnni_multiply(p);
}

const kernels *avx512_kernels(void) {
    static const kernels table = SIMD_KERNELS("avx512", avx512_multiply, avx512_multiply_int16);
    return &table;
}

const kernels *avx512_vnni_kernels(void) {
    static const kernels table =
        SIMD_KERNELS("avx512-vnni", avx512_vnni_multiply, avx512_vnni_multiply_int16);
    return &table;
}

const kernels *avx512_bf16_kernels(void) {
    static const kernels table =
        SIMD_KERNELS("avx512-bf16", avx512_bf16_multiply, avx512_vnni_multiply_int16);
    return &table;
}

#undef TIER
#undef TIER_TARGET
#undef TIER_DOT
#undef TIER_ONLY_DOT
#undef LANES
#undef FLOAT_TOKENS
#undef INT16_TOKENS
#endif
