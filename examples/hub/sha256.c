// sha256.c: see sha256.h. The SHA instructions of x86 and Arm are several times as fast as plain C,
// which would hold back a download on a fast link.
#include "hub/sha256.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

// ---- Plain C

static uint32_t rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void compress_plainly(uint32_t state[8], const uint8_t *block) {
    uint32_t w[64];
    for (int i = 0; i < 16; i++, block += 4)
        w[i] = (uint32_t)block[0] << 24 | (uint32_t)block[1] << 16 | block[2] << 8 | block[3];
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
#pragma GCC unroll 16
    for (int i = 0; i < 64; i++) {
        if (i >= 16) {
            uint32_t x = w[i - 15], y = w[i - 2];
            w[i] = w[i - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[i - 7] +
                   (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
        }
        uint32_t t1 = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (g ^ (e & (f ^ g))) +
                      round_constants[i] + w[i];
        uint32_t t2 = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + (b ^ ((a ^ b) & (b ^ c)));
        h = g;
        g = f;
        f = e;
        e = d + t1;
        d = c;
        c = b;
        b = a;
        a = t1 + t2;
    }
    const uint32_t sums[8] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; i++) state[i] += sums[i];
}

// ---- The CPU's instructions
//
// Each turn of the inner loops does four rounds. w[i % 4] holds their four words of the message
// schedule, which from the fifth turn on are made from the sixteen before them.

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

static bool has_instructions(void) {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA);
}

// The instructions keep the state in two vectors: words A, B, E and F, and words C, D, G and H.
__attribute__((target("sha,ssse3"))) static void
compress_by_instructions(uint32_t state[8], const uint8_t *blocks, size_t n_blocks) {
    const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    __m128i abef = _mm_set_epi32((int)state[0], (int)state[1], (int)state[4], (int)state[5]);
    __m128i cdgh = _mm_set_epi32((int)state[2], (int)state[3], (int)state[6], (int)state[7]);
    for (; n_blocks > 0; n_blocks--, blocks += SHA256_BLOCK_BYTES) {
        __m128i w[4], abef_before = abef, cdgh_before = cdgh;
#pragma GCC unroll 16
        for (size_t i = 0; i < 16; i++) {
            if (i < 4) {
                w[i] =
                    _mm_shuffle_epi8(_mm_loadu_si128((const void *)(blocks + 16 * i)), big_endian);
            } else {
                __m128i sum = _mm_add_epi32(_mm_sha256msg1_epu32(w[i % 4], w[(i + 1) % 4]),
                                            _mm_alignr_epi8(w[(i + 3) % 4], w[(i + 2) % 4], 4));
                w[i % 4] = _mm_sha256msg2_epu32(sum, w[(i + 3) % 4]);
            }
            __m128i input =
                _mm_add_epi32(w[i % 4], _mm_loadu_si128((const void *)(round_constants + 4 * i)));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, input);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(input, 8));
        }
        abef = _mm_add_epi32(abef, abef_before);
        cdgh = _mm_add_epi32(cdgh, cdgh_before);
    }
    static const int places[8] = {5, 4, 1, 0, 7, 6, 3, 2};
    uint32_t lanes[8];
    _mm_storeu_si128((void *)lanes, abef);
    _mm_storeu_si128((void *)(lanes + 4), cdgh);
    for (int i = 0; i < 8; i++) state[places[i]] = lanes[i];
}
#elif defined(__aarch64__) && defined(__linux__)
#include <arm_neon.h>
#include <sys/auxv.h>

static bool has_instructions(void) { return getauxval(AT_HWCAP) & HWCAP_SHA2; }

// In assembly, because Clang 14 has the intrinsics only if a flag turns them on for the whole file.
static void compress_by_instructions(uint32_t state[8], const uint8_t *blocks, size_t n_blocks) {
    uint32x4_t abcd = vld1q_u32(state), efgh = vld1q_u32(state + 4);
    for (; n_blocks > 0; n_blocks--, blocks += SHA256_BLOCK_BYTES) {
        uint32x4_t w[4], abcd_before = abcd, efgh_before = efgh;
#pragma GCC unroll 16
        for (size_t i = 0; i < 16; i++) {
            if (i < 4)
                w[i] = vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(blocks + 16 * i)));
            else
                __asm__(".arch_extension sha2\n"
                        "sha256su0 %0.4s, %1.4s\n"
                        "sha256su1 %0.4s, %2.4s, %3.4s"
                        : "+&w"(w[i % 4])
                        : "w"(w[(i + 1) % 4]), "w"(w[(i + 2) % 4]), "w"(w[(i + 3) % 4]));
            uint32x4_t input = vaddq_u32(w[i % 4], vld1q_u32(round_constants + 4 * i));
            uint32x4_t old_abcd = abcd;
            __asm__(".arch_extension sha2\n"
                    "sha256h %q0, %q1, %3.4s\n"
                    "sha256h2 %q1, %q2, %3.4s"
                    : "+&w"(abcd), "+&w"(efgh)
                    : "w"(old_abcd), "w"(input));
        }
        abcd = vaddq_u32(abcd, abcd_before);
        efgh = vaddq_u32(efgh, efgh_before);
    }
    vst1q_u32(state, abcd);
    vst1q_u32(state + 4, efgh);
}
#else
static bool has_instructions(void) { return false; }

static void compress_by_instructions(uint32_t state[8], const uint8_t *blocks, size_t n_blocks) {
    (void)state, (void)blocks, (void)n_blocks;
}
#endif

// ---- Streams

static void compress(sha256_stream *s, const uint8_t *blocks, size_t n_blocks) {
    if (s->uses_instructions) {
        compress_by_instructions(s->state, blocks, n_blocks);
        return;
    }
    for (size_t i = 0; i < n_blocks; i++)
        compress_plainly(s->state, blocks + i * SHA256_BLOCK_BYTES);
}

sha256_stream sha256_start(void) {
    return (sha256_stream){.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                                     0x9b05688c, 0x1f83d9ab, 0x5be0cd19},
                           .uses_instructions = has_instructions()};
}

void sha256_add(sha256_stream *s, const void *data, size_t size) {
    const uint8_t *bytes = data;
    while (size > 0) {
        size_t held = s->size % SHA256_BLOCK_BYTES, room = SHA256_BLOCK_BYTES - held, taken;
        if (held == 0 && size >= SHA256_BLOCK_BYTES) {
            taken = size - size % SHA256_BLOCK_BYTES;
            compress(s, bytes, taken / SHA256_BLOCK_BYTES);
        } else {
            taken = size < room ? size : room;
            memcpy(s->block + held, bytes, taken);
            if (taken == room) compress(s, s->block, 1);
        }
        s->size += taken;
        bytes += taken;
        size -= taken;
    }
}

void sha256_finish(sha256_stream s, char digits[SHA256_DIGITS + 1]) {
    uint8_t n_bits[8];
    for (int i = 0; i < 8; i++) n_bits[i] = (uint8_t)(s.size * 8 >> (56 - 8 * i));
    sha256_add(&s, &(uint8_t){0x80}, 1);
    while ((s.size + sizeof n_bits) % SHA256_BLOCK_BYTES) sha256_add(&s, &(uint8_t){0}, 1);
    sha256_add(&s, n_bits, sizeof n_bits);
    for (size_t i = 0; i < 8; i++) snprintf(digits + 8 * i, 9, "%08" PRIx32, s.state[i]);
}
