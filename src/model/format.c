// format.c: the scalar definition of each weight format. The layouts are ggml's.
#include "model/format.h"

#include "base/number.h"

#define FORMAT_ROW(name, id, ...) {#name, FORMAT_##name, __VA_ARGS__},
static const format format_table[] = {ALL_FORMATS(FORMAT_ROW)};
#undef FORMAT_ROW

const format *format_find(uint32_t id) {
    for (int i = 0; i < COUNT_OF(format_table); i++)
        if ((uint32_t)format_table[i].id == id) return &format_table[i];
    return NULL;
}

void format_refuse(uint32_t id, infer_error *err) {
    static const char names[][8] = {
        [10] = "Q2_K",  [11] = "Q3_K",  [16] = "IQ2_XXS", [17] = "IQ2_XS", [18] = "IQ3_XXS",
        [19] = "IQ1_S", [21] = "IQ3_S", [22] = "IQ2_S",   [29] = "IQ1_M",  [34] = "TQ1_0",
        [35] = "TQ2_0", [39] = "MXFP4", [40] = "NVFP4",   [41] = "Q1_0",   [42] = "Q2_0",
    };
    const char *name = id < (uint32_t)COUNT_OF(names) && *names[id] ? names[id] : "unknown";
    char known[256] = "";
    for (int i = 0; i < COUNT_OF(format_table); i++)
        list_append(known, sizeof known, format_table[i].name);
    error_set(err, INFER_ERROR_UNSUPPORTED, "weight type %" PRIu32 " (%s) is not one of %s", id,
              name, known);
}

static float format_half(const uint8_t *bytes) {
    return half_to_float((uint16_t)(bytes[0] | bytes[1] << 8));
}

// 16 bytes whose low nibbles are codes 0 to 15, and whose high nibbles are the rest.
static void format_nibbles(uint8_t *codes, const uint8_t *bytes) {
    for (int i = 0; i < 16; i++) {
        codes[i] = bytes[i] & 15;
        codes[i + 16] = bytes[i] >> 4;
    }
}

// A bit from each of 32 bytes, or two, placed above the nibbles.
static void format_high_bits(uint8_t *codes, const uint8_t *bytes, int shift, int mask) {
    for (int i = 0; i < GROUP; i++) codes[i] |= (uint8_t)((bytes[i] >> shift & mask) << 4);
}

static void format_iq4_codes(uint8_t *codes, const uint8_t *bytes) {
    static const uint8_t levels[] = {IQ4_LEVELS};
    format_nibbles(codes, bytes);
    for (int i = 0; i < GROUP; i++) codes[i] = levels[codes[i]];
}

// | d | min, if any | a word of fifth bits, if any | nibbles |
static void format_decode_q4_q5(weight_group *g, const format *f, const uint8_t *block) {
    const uint8_t *fifth_bits = block + f->head_bytes;
    format_nibbles(g->codes, block + f->block_bytes - 16);
    for (int i = 0; i < GROUP && f->code_bits == 5; i++)
        g->codes[i] |= (uint8_t)((fifth_bits[i / 8] >> i % 8 & 1) << 4);
    if (f->has_min) g->min = format_half(block + 2);
}

// | d | dmin | 12 bytes of 6-bit scales and mins | 32 bytes of fifth bits, if any | 128 bytes |
// Two groups share 32 bytes, a nibble each.
static void format_decode_q4k_q5k(weight_group *g, const format *f, const uint8_t *block, int n) {
    const uint8_t *six = block + 4, *bytes = block + f->block_bytes - 128 + (size_t)n / 2 * 32;
    int scale = n < 4 ? six[n] & 63 : (six[n + 4] & 15) | six[n - 4] >> 6 << 4;
    int min = n < 4 ? six[n + 4] & 63 : six[n + 4] >> 4 | six[n] >> 6 << 4;
    for (int i = 0; i < GROUP; i++) g->codes[i] = bytes[i] >> n % 2 * 4 & 15;
    if (f->code_bits == 5) format_high_bits(g->codes, block + 16, n, 1);
    g->scales[0] *= (float)scale;
    g->min = format_half(block + 2) * (float)-min;
}

// | 128 bytes of nibbles | 64 bytes of bit pairs | 16 signed scales | d |
static void format_decode_q6k(weight_group *g, const uint8_t *block, int n) {
    const uint8_t *bytes = block + (size_t)n / 4 * 64 + (size_t)n % 2 * 32;
    for (int i = 0; i < GROUP; i++) g->codes[i] = bytes[i] >> (n & 2) * 2 & 15;
    format_high_bits(g->codes, block + 128 + (size_t)n / 4 * 32, n % 4 * 2, 3);
    for (int half = 0; half < 2; half++)
        g->scales[half] = format_half(block + 208) * (float)(int8_t)block[192 + 2 * n + half];
}

// | d | the high bit pairs of 8 scales | their low nibbles | 128 bytes of nibbles |
static void format_decode_iq4xs(weight_group *g, const uint8_t *block, int n) {
    int low = block[4 + n / 2] >> n % 2 * 4 & 15, high = block[2 + n / 4] >> n % 4 * 2 & 3;
    format_iq4_codes(g->codes, block + 8 + (size_t)n * 16);
    g->scales[0] *= (float)((low | high << 4) - 32);
}

weight_group format_decode(const format *f, const uint8_t *block, int index) {
    weight_group g = {.scales = {format_half(block)}};
    switch (f->id) {
    case FORMAT_Q8_0:
        for (int i = 0; i < GROUP; i++) g.codes[i] = block[2 + i] ^ 128;
        break;
    case FORMAT_Q4_0:
    case FORMAT_Q4_1:
    case FORMAT_Q5_0:
    case FORMAT_Q5_1: format_decode_q4_q5(&g, f, block); break;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K: format_decode_q4k_q5k(&g, f, block, index); break;
    case FORMAT_Q6_K: format_decode_q6k(&g, block, index); break;
    case FORMAT_IQ4_NL: format_iq4_codes(g.codes, block + 2); break;
    case FORMAT_IQ4_XS: format_decode_iq4xs(&g, block, index); break;
    case FORMAT_F32:
    case FORMAT_F16:
    case FORMAT_BF16: break;
    }
    if (!f->fine) g.scales[1] = g.scales[0];
    return g;
}

void format_to_floats(const format *f, const uint8_t *blocks, float *out, int n) {
    if (f->id == FORMAT_F32) {
        memcpy(out, blocks, (size_t)n * sizeof *out);
    } else if (f->id == FORMAT_F16) {
        for (int i = 0; i < n; i++, blocks += 2) out[i] = format_half(blocks);
    } else if (f->id == FORMAT_BF16) {
        for (int i = 0; i < n; i++, blocks += 2)
            out[i] = float_from_bits((uint32_t)blocks[0] << 16 | (uint32_t)blocks[1] << 24);
    } else {
        for (int at = 0; at < n; at += GROUP) {
            weight_group g =
                format_decode(f, blocks + format_bytes(f, at), at % f->block_weights / GROUP);
            for (int i = 0; i < GROUP; i++)
                out[at + i] = fused(g.scales[i / 16], (float)(g.codes[i] - f->zero), g.min);
        }
    }
}
