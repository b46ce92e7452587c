// quantize.c: for each quantized format, its grid and the packing of its blocks. The layouts are
// ggml's. A packer writes one block, and returns where it ends.
#include "convert/quantize.h"

#include "convert/half.h"
#include "convert/scale_search.h"

enum { GROUP = 32, N_GROUPS = SUPER_BLOCK / GROUP, MAX_IMPORTANCE = 256 };

typedef uint8_t *packer(const quantized_run *r, size_t block, uint8_t *to);

// ---- Fields

static uint8_t *put_half(uint8_t *to, float value) {
    const uint16_t half = half_from_float(value);
    memcpy(to, &half, sizeof half);
    return to + sizeof half;
}

// Byte i has the low nibbles of codes i and n + i.
static inline uint8_t *put_nibbles(uint8_t *restrict to, const uint8_t *restrict codes, int n) {
    for (int i = 0; i < n; i++) to[i] = (uint8_t)((codes[i] & 15) | codes[n + i] << 4);
    return to + n;
}

// A word with the fifth bit of each code of a group.
static uint8_t *put_fifth_bits(uint8_t *to, const uint8_t *codes) {
    uint32_t bits = 0;
    for (int i = 0; i < GROUP; i++) bits |= (uint32_t)(codes[i] >> 4) << i;
    memcpy(to, &bits, sizeof bits);
    return to + sizeof bits;
}

// Both units, and then 8 scales and 8 mins of 6 bits in 12 bytes. The first four of each have a
// byte to themselves, whose top bits go to the last four; those share the last 4 bytes.
static uint8_t *put_k_scales(uint8_t *to, const quantized_run *r) {
    to = put_half(put_half(to, r->scale_unit), -r->min_unit);
    for (int i = 0; i < 4; i++) {
        const int later_scale = (int)r->scales[i + 4], later_min = (int)r->mins[i + 4];
        to[i] = (uint8_t)((int)r->scales[i] | later_scale >> 4 << 6);
        to[i + 4] = (uint8_t)((int)r->mins[i] | later_min >> 4 << 6);
        to[i + 8] = (uint8_t)((later_scale & 15) | later_min << 4);
    }
    return to + 12;
}

static uint8_t *put_k_nibbles(uint8_t *to, const uint8_t *codes) {
    for (size_t at = 0; at < SUPER_BLOCK; at += 64) to = put_nibbles(to, codes + at, 32);
    return to;
}

// ---- Blocks of 32 weights

// | scale | nibbles |. IQ4_NL has this layout too.
static uint8_t *pack_q4_0(const quantized_run *r, size_t block, uint8_t *to) {
    return put_nibbles(put_half(to, r->scales[block]), r->codes + block * GROUP, GROUP / 2);
}

// | scale | fifth bits | nibbles |
static uint8_t *pack_q5_0(const quantized_run *r, size_t block, uint8_t *to) {
    const uint8_t *codes = r->codes + block * GROUP;
    to = put_half(to, r->scales[block]);
    return put_nibbles(put_fifth_bits(to, codes), codes, GROUP / 2);
}

// | scale | min | fifth bits | nibbles |
static uint8_t *pack_q5_1(const quantized_run *r, size_t block, uint8_t *to) {
    const uint8_t *codes = r->codes + block * GROUP;
    to = put_half(put_half(to, r->scales[block]), r->mins[block]);
    return put_nibbles(put_fifth_bits(to, codes), codes, GROUP / 2);
}

// ---- Blocks of 256 weights

// | units, scales and mins | nibbles |
static uint8_t *pack_q4_k(const quantized_run *r, size_t block, uint8_t *to) {
    (void)block;
    return put_k_nibbles(put_k_scales(to, r), r->codes);
}

// | units, scales and mins | 32 bytes of fifth bits, with a bit for each group | nibbles |
static uint8_t *pack_q5_k(const quantized_run *r, size_t block, uint8_t *to) {
    (void)block;
    uint8_t bits[GROUP] = {0};
    for (int group = 0; group < N_GROUPS; group++)
        for (int i = 0; i < GROUP; i++)
            bits[i] |= (uint8_t)(r->codes[group * GROUP + i] >> 4 << group);
    to = put_k_scales(to, r);
    memcpy(to, bits, sizeof bits);
    return put_k_nibbles(to + sizeof bits, r->codes);
}

// | nibbles | the top bit pairs, of codes 32 apart in each byte | 16 signed scales | unit |
static uint8_t *pack_q6_k(const quantized_run *r, size_t block, uint8_t *to) {
    (void)block;
    uint8_t pairs[2 * GROUP] = {0};
    for (int group = 0; group < N_GROUPS; group++)
        for (int i = 0; i < GROUP; i++)
            pairs[group / 4 * GROUP + i] |=
                (uint8_t)(r->codes[group * GROUP + i] >> 4 << group % 4 * 2);
    to = put_nibbles(put_nibbles(to, r->codes, 64), r->codes + 128, 64);
    memcpy(to, pairs, sizeof pairs);
    to += sizeof pairs;
    for (int i = 0; i < MAX_GROUPS; i++) *to++ = (uint8_t)(int)r->scales[i];
    return put_half(to, r->scale_unit);
}

// | unit | the top bit pairs of 8 scales plus 32 | their low nibbles | each group's nibbles |
static uint8_t *pack_iq4_xs(const quantized_run *r, size_t block, uint8_t *to) {
    (void)block;
    uint8_t scales[6] = {0};
    for (int i = 0; i < N_GROUPS; i++) {
        const int scale = (int)r->scales[i] + 32;
        scales[i / 4] |= (uint8_t)(scale >> 4 << i % 4 * 2);
        scales[2 + i / 2] |= (uint8_t)((scale & 15) << i % 2 * 4);
    }
    to = put_half(to, r->scale_unit);
    memcpy(to, scales, sizeof scales);
    to += sizeof scales;
    for (size_t at = 0; at < SUPER_BLOCK; at += GROUP)
        to = put_nibbles(to, r->codes + at, GROUP / 2);
    return to;
}

// ---- The importance of columns

// Guesses how much an error in each of `n` columns costs, without running the model. A few inputs
// of a trained matrix are far larger than the rest, and their columns stand out: their weights are
// much smaller, or much larger, than those of the columns around them. The constants were
// fitted to the activations of SmolLM2-1.7B.
static void judge_columns(const float *values, size_t n_rows, size_t columns, size_t n,
                          float *importance) {
    for (size_t at = 0; at < n; at += GROUP) {
        float sizes[GROUP] = {0}, mean = 0;
        for (size_t row = 0; row < n_rows; row++)
            for (int i = 0; i < GROUP; i++) sizes[i] += fabsf(values[row * columns + at + i]);
        for (int i = 0; i < GROUP; i++) mean += sizes[i] / GROUP;
        for (int i = 0; i < GROUP; i++) {
            const float ratio = sizes[i] > 0 ? sizes[i] / mean : 1;
            const float distance = ratio + 1 / ratio - 2; // the same for a ratio and its inverse
            const float by_chance = 3 / (float)n_rows;
            importance[at + i] = fminf(1 + 50 * fmaxf(distance - by_chance, 0), MAX_IMPORTANCE);
        }
    }
}

// ---- The formats

// The search takes 256 columns at a time, so the last small blocks of a row are padded with zeros.
static void quantize(const quant_grid *grid, packer *pack, size_t block_bytes, const float *values,
                     size_t n_rows, size_t columns, uint8_t *bytes) {
    const size_t block_size = grid->farthest_multiple ? SUPER_BLOCK : GROUP;
    for (size_t at = 0; at < columns; at += SUPER_BLOCK) {
        const size_t n = columns - at < SUPER_BLOCK ? columns - at : SUPER_BLOCK;
        float weights[SUPER_BLOCK] = {0}, importance[SUPER_BLOCK];
        for (int i = 0; i < SUPER_BLOCK; i++) importance[i] = 1;
        judge_columns(values + at, n_rows, columns, n, importance);
        for (size_t first = at; first < n_rows * columns; first += columns) {
            quantized_run run;
            memcpy(weights, values + first, n * sizeof *values);
            search_scales(grid, weights, importance, &run);
            uint8_t *to = bytes + first / block_size * block_bytes;
            for (size_t block = 0; block < n / block_size; block++) to = pack(&run, block, to);
        }
    }
}

#define QUANTIZER(name, pack, block_bytes, ...)                                                    \
    void quantize_##name(const float *values, size_t n_rows, size_t columns, void *bytes) {        \
        quantize(&(quant_grid){__VA_ARGS__}, pack, block_bytes, values, n_rows, columns, bytes);   \
    }

// clang-format off
//        name    packer    bytes group  levels     IQ4  multiple  tries first  step  reach
QUANTIZER(q4_0,   pack_q4_0,    18,  32,   -8,   7, false,    0,      3,  7.6F,  0.5F, 0)
QUANTIZER(q5_0,   pack_q5_0,    22,  32,  -16,  15, false,    0,     10, 14.4F, 0.25F, 0)
QUANTIZER(q5_1,   pack_q5_1,    24,  32,    0,  31, false,    0,     12, 29.5F, 0.25F, 0)
QUANTIZER(iq4_nl, pack_q4_0,    18,  32, -127, 113, true,     0,      8,   112,     5, 0)
QUANTIZER(q4_k,   pack_q4_k,   144,  32,    0,  15, false,   63,     12,    14, 0.25F, 1)
QUANTIZER(q5_k,   pack_q5_k,   176,  32,    0,  31, false,   63,     12, 29.5F, 0.25F, 1)
QUANTIZER(q6_k,   pack_q6_k,   210,  16,  -32,  31, false, -128,     14,    28, 0.35F, 1)
QUANTIZER(iq4_xs, pack_iq4_xs, 136,  32, -127, 113, true,   -32,      8,   112,     5, 1)
// clang-format on
