// format.c: the scalar definition of each weight format. The layouts are ggml's.
#include "model/format.h"

#include "base/number.h"
#include "model/codebook_table.h"

#define FORMAT_ROW(name, id, ...) {#name, FORMAT_##name, __VA_ARGS__},
static const format format_table[] = {ALL_FORMATS(FORMAT_ROW)};
#undef FORMAT_ROW

const format *format_find(uint32_t id) {
    static const format integers = {"I32", FORMAT_I32, .block_weights = 1, .block_bytes = 4};
    if (id == FORMAT_I32) return &integers;
    for (int i = 0; i < COUNT_OF(format_table); i++)
        if ((uint32_t)format_table[i].id == id && FORMAT_IS_BUILT(id)) return &format_table[i];
    return NULL;
}

void format_refuse(uint32_t id, infer_error *err) {
    static const char names[][8] = {[34] = "TQ1_0", [35] = "TQ2_0", [41] = "Q1_0"};
    enum { IK_FIRST = 133, IK_LAST = 399 }; // the ids of the types that ik_llama.cpp adds
    const char *name = id >= IK_FIRST && id <= IK_LAST ? "only for ik_llama.cpp" : "unknown";
    if (id < (uint32_t)COUNT_OF(names) && *names[id]) name = names[id];
    char known[256] = "";
    for (const format *f = format_table; f < format_table + COUNT_OF(format_table); f++) {
        if (FORMAT_IS_BUILT(f->id)) list_append(known, sizeof known, f->name);
        if ((uint32_t)f->id != id) continue;
        error_set(err, INFER_ERROR_UNSUPPORTED, LEFT_OUT("weight type %s"), f->name);
        return;
    }
    error_set(err, INFER_ERROR_UNSUPPORTED, "weight type %" PRIu32 " (%s) is not one of %s", id,
              name, known);
}

const codebook *format_codebook(format_id id) {
    switch (id) {
    case FORMAT_IQ1_S:
    case FORMAT_IQ1_M: return &codebook_iq1_s;
    case FORMAT_IQ2_XXS: return &codebook_iq2_xxs;
    case FORMAT_IQ2_XS: return &codebook_iq2_xs;
    case FORMAT_IQ2_S: return &codebook_iq2_s;
    case FORMAT_IQ3_XXS: return &codebook_iq3_xxs;
    case FORMAT_IQ3_S: return &codebook_iq3_s;
    default: return NULL;
    }
}

// Reads `count` bits, at most 16, from bit `first` of little-endian bytes.
static int format_bits(const uint8_t *bytes, int first, int count) {
    int bits = 0;
    for (int i = (first + count - 1) / 8; i >= first / 8; i--) bits = bits << 8 | bytes[i];
    return bits >> first % 8 & ((1 << count) - 1);
}

static float format_half(const uint8_t *bytes) {
    return half_to_float((uint16_t)(bytes[0] | bytes[1] << 8));
}

// Unpacks 16 bytes whose low nibbles are codes 0 to 15, and whose high nibbles are the rest.
static void format_nibbles(uint8_t *codes, const uint8_t *bytes) {
    for (int i = 0; i < 16; i++) {
        codes[i] = bytes[i] & 15;
        codes[i + 16] = bytes[i] >> 4;
    }
}

// Takes one or two bits from each of 32 bytes, and puts them above the codes' low nibbles.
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
    if (f->has_min) g->mins[0] = format_half(block + 2);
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
    g->mins[0] = format_half(block + 2) * (float)-min;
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

// | an exponent byte | nibbles |
// The scale is 2^(exponent - 128), which for the two lowest is subnormal.
static void format_decode_mxfp4(weight_group *g, const uint8_t *block) {
    static const uint8_t levels[] = {MXFP4_LEVELS};
    uint32_t exponent = block[0];
    format_nibbles(g->codes, block + 1);
    for (int i = 0; i < GROUP; i++) g->codes[i] = levels[g->codes[i]];
    g->scales[0] = float_from_bits(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
}

// An unsigned 8-bit float: 4 bits of exponent, biased by 7, and 3 of mantissa. Its NaN reads as 0.
static float format_e4m3(uint8_t byte) {
    const int exponent = byte >> 3 & 15, mantissa = byte & 7;
    if (exponent == 15 && mantissa == 7) return 0;
    return (float)(exponent ? (8 + mantissa) << (exponent - 1) : mantissa) * 0x1p-9F;
}

// | 4 E4M3 scales | 4 x 8 bytes, whose low nibbles are 8 weights and high nibbles the next 8 |
static void format_decode_nvfp4(weight_group *g, const uint8_t *block, int n) {
    static const uint8_t levels[] = {MXFP4_LEVELS};
    for (int i = 0; i < GROUP; i++)
        g->codes[i] = levels[block[4 + 16 * n + i / 16 * 8 + i % 8] >> i / 8 % 2 * 4 & 15];
    for (int half = 0; half < 2; half++) g->scales[half] = format_e4m3(block[2 * n + half]) / 2;
}

// | d | 64 bit pairs, in order |
static void format_decode_q2(weight_group *g, const uint8_t *block, int n) {
    for (int i = 0; i < GROUP; i++) g->codes[i] = block[2 + 8 * n + i / 4] >> i % 4 * 2 & 3;
}

// Unpacks the 2-bit codes of group `n` from 64 bytes. Four groups share each 32 bytes.
static void format_bit_pairs(uint8_t *codes, const uint8_t *bytes, int n) {
    for (int i = 0; i < GROUP; i++) codes[i] = bytes[n / 4 * 32 + i] >> n % 4 * 2 & 3;
}

// | 16 bytes, each a 4-bit scale and min | 64 bytes of bit pairs | d | dmin |
static void format_decode_q2k(weight_group *g, const uint8_t *block, int n) {
    format_bit_pairs(g->codes, block + 16, n);
    for (int half = 0; half < 2; half++) {
        g->scales[half] = format_half(block + 80) * (float)(block[2 * n + half] & 15);
        g->mins[half] = format_half(block + 82) * (float)-(block[2 * n + half] >> 4);
    }
}

// | 32 bytes of third bits | 64 bytes of bit pairs | 16 scales' nibbles | their bit pairs | d |
static void format_decode_q3k(weight_group *g, const uint8_t *block, int n) {
    format_bit_pairs(g->codes, block + 32, n);
    for (int i = 0; i < GROUP; i++) g->codes[i] |= (uint8_t)((block[i] >> n & 1) << 2);
    for (int i = 2 * n; i < 2 * n + 2; i++) {
        int low = block[96 + i % 8] >> i / 8 * 4 & 15, high = block[104 + i % 4] >> i / 4 * 2 & 3;
        g->scales[i % 2] = format_half(block + 108) * (float)((low | high << 4) - 32);
    }
}

// What a codebook format stores for 8 weights, whose scale is unit * (2 * multiple + 1).
typedef struct format_octet {
    int indices[2]; // the second only if entries are 4 wide
    int signs;      // a set bit negates its weight
    int lowered;    // IQ1: 1 if the levels are moved down by an eighth, rather than up
    int multiple;
    float unit;
} format_octet;

// Reads seven sign bits. The eighth is implied: it makes the number of negative weights even.
static int format_seven_signs(const uint8_t *bytes, int first) {
    int signs = format_bits(bytes, first, 7);
    return signs | __builtin_parity((unsigned)signs) << 7;
}

// Reads octet `k` of group `n`, which is octet `i` of the block. In the layouts, "indices" are the
// low 8 bits of each index unless a size is given.
static format_octet format_read_octet(format_id id, const uint8_t *block, int n, int k) {
    const uint8_t *body = block + 2;
    const int i = 4 * n + k;
    float d = format_half(block);
    switch (id) {
    case FORMAT_IQ1_S: // | d | 32 indices | 8 x (4 x 3 high bits, 3-bit scale, lowered) |
        return (format_octet){{body[i] | format_bits(body + 32, 16 * n + 3 * k, 3) << 8},
                              .lowered = format_bits(body + 32, 16 * n + 15, 1),
                              format_bits(body + 32, 16 * n + 12, 3),
                              d / 8};
    case FORMAT_IQ1_M: // | 32 indices | 32 x (3 high bits, lowered) | 4 x (4 scales, 4 bits of d) |
        d = half_to_float((uint16_t)(block[49] >> 4 | (block[51] & 0xf0) | block[53] >> 4 << 8 |
                                     block[55] >> 4 << 12));
        return (format_octet){{block[i] | format_bits(block + 32, 4 * i, 3) << 8},
                              .lowered = format_bits(block + 32, 4 * i + 3, 1),
                              format_bits(block + 48, i / 8 * 16 + i / 2 % 4 * 3, 3),
                              d / 8};
    case FORMAT_IQ2_XXS: // | d | 8 x (4 indices, 4 x 7 signs, 4-bit scale) |
        return (format_octet){{body[8 * n + k]},
                              format_seven_signs(body, 64 * n + 32 + 7 * k),
                              .multiple = body[8 * n + 7] >> 4,
                              d / 8};
    case FORMAT_IQ2_XS: // | d | 32 x (9-bit index, 7 signs) | 16 4-bit scales |
        return (format_octet){{format_bits(body, 16 * i, 9)},
                              format_seven_signs(body, 16 * i + 9),
                              .multiple = format_bits(body + 64, i / 2 * 4, 4),
                              d / 8};
    case FORMAT_IQ2_S: // | d | 32 indices | 32 x 8 signs | 32 x 2 high bits | 16 4-bit scales |
        return (format_octet){{body[i] | format_bits(body + 64, 2 * i, 2) << 8},
                              body[32 + i],
                              .multiple = format_bits(body + 72, i / 2 * 4, 4),
                              d / 8};
    case FORMAT_IQ3_XXS: // | d | 64 indices | 8 x (4 x 7 signs, 4-bit scale) |
        return (format_octet){{format_bits(body, 16 * i, 8), body[2 * i + 1]},
                              format_seven_signs(body + 64, 32 * n + 7 * k),
                              .multiple = body[64 + 4 * n + 3] >> 4,
                              d / 4};
    default: // IQ3_S: | d | 64 indices | 64 high bits | 32 x 8 signs | 8 4-bit scales |
        return (format_octet){{format_bits(body, 16 * i, 8) | format_bits(body + 64, 2 * i, 1) << 8,
                               body[2 * i + 1] | format_bits(body + 64, 2 * i + 1, 1) << 8},
                              body[72 + i],
                              .multiple = format_bits(body + 104, 4 * n, 4),
                              d};
    }
}

static void format_decode_codebook(weight_group *g, const format *f, const uint8_t *block, int n) {
    const codebook *book = format_codebook(f->id);
    for (int k = 0; k < GROUP / 8; k++) {
        format_octet o = format_read_octet(f->id, block, n, k);
        for (int i = 0; i < 8; i++) {
            int code = codebook_code(book, o.indices[i >= book->width], i & (book->width - 1));
            g->codes[8 * k + i] =
                (uint8_t)(o.signs >> i & 1 ? 2 * f->zero - code : code - 2 * o.lowered);
        }
        g->scales[k / 2] = o.unit * (float)(2 * o.multiple + 1);
    }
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
    case FORMAT_Q2_K: format_decode_q2k(&g, block, index); break;
    case FORMAT_Q3_K: format_decode_q3k(&g, block, index); break;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K: format_decode_q4k_q5k(&g, f, block, index); break;
    case FORMAT_Q6_K: format_decode_q6k(&g, block, index); break;
    case FORMAT_IQ4_NL: format_iq4_codes(g.codes, block + 2); break;
    case FORMAT_IQ4_XS: format_decode_iq4xs(&g, block, index); break;
    case FORMAT_MXFP4: format_decode_mxfp4(&g, block); break;
    case FORMAT_NVFP4: format_decode_nvfp4(&g, block, index); break;
    case FORMAT_Q2_0: format_decode_q2(&g, block, index); break;
    case FORMAT_IQ1_S:
    case FORMAT_IQ1_M:
    case FORMAT_IQ2_XXS:
    case FORMAT_IQ2_XS:
    case FORMAT_IQ2_S:
    case FORMAT_IQ3_XXS:
    case FORMAT_IQ3_S:
        if (WITH_RARE_FORMATS) format_decode_codebook(&g, f, block, index);
        break;
    case FORMAT_I32:
    case FORMAT_F32:
    case FORMAT_F16:
    case FORMAT_BF16: break;
    }
    if (!f->fine) {
        g.scales[1] = g.scales[0];
        g.mins[1] = g.mins[0];
    }
    return g;
}

void format_to_floats(const format *f, const uint8_t *blocks, float *out, int n) {
    if (f->id == FORMAT_F32) {
        memcpy(out, blocks, (size_t)n * sizeof *out);
    } else if (f->id == FORMAT_I32) {
        for (int i = 0; i < n; i++, blocks += 4) {
            int32_t value;
            memcpy(&value, blocks, sizeof value);
            out[i] = (float)value;
        }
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
                out[at + i] =
                    fused(g.scales[i / 16], (float)(g.codes[i] - f->zero), g.mins[i / 16]);
        }
    }
}
