// formats.glsl: reads a group of 32 weights from a panel. src/model/format.c defines the formats,
// and interface.h the panels. Fetching is apart from decoding, so that loads can be issued early.
// `format` is always a constant, so a pipeline keeps only its own cases.

const uint F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11,
           Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19,
           IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, MXFP4 = 39,
           NVFP4 = 40, Q2_0 = 42;

layout(constant_id = GPU_ID_FORMAT) const uint FORMAT0 = GPU_NO_FORMAT;
layout(constant_id = GPU_ID_FORMAT + 1) const uint FORMAT1 = GPU_NO_FORMAT;
layout(constant_id = GPU_ID_FORMAT + 2) const uint FORMAT2 = GPU_NO_FORMAT;
layout(constant_id = GPU_ID_FORMAT + 3) const uint FORMAT3 = GPU_NO_FORMAT;

bool is_used(uint format) {
    return format == FORMAT0 || format == FORMAT1 || format == FORMAT2 || format == FORMAT3;
}

bool is_float(uint format) { return format == F32 || format == F16 || format == BF16; }

bool has_min(uint format) { return (format != Q8_0 && format != Q3_K && format <= Q5_K) || format == Q2_0; }

bool has_codebook(uint format) {
    return format >= IQ2_XXS && format <= IQ1_M && format != IQ4_NL && format != IQ4_XS;
}

bool has_two_scales(uint format) {
    return format == Q2_K || format == Q3_K || format == Q6_K || format == IQ2_XS ||
           format == IQ2_S || format == IQ1_M || format == NVFP4;
}

bool has_eight_groups(uint format) { return format >= Q2_K && format <= IQ1_M && format != IQ4_NL; }

uint block_groups(uint format) { return has_eight_groups(format) ? 8 : format == NVFP4 || format == Q2_0 ? 2 : 1; }

uint block_bytes(uint format) {
    switch (format) {
    case F32: return 128;
    case MXFP4: return 17;
    case Q2_0:
    case Q4_0:
    case IQ4_NL: return 18;
    case Q4_1: return 20;
    case Q5_0: return 22;
    case Q5_1: return 24;
    case Q8_0: return 34;
    case NVFP4: return 36;
    case Q2_K: return 84;
    case Q3_K:
    case IQ3_S: return 110;
    case Q4_K: return 144;
    case Q5_K: return 176;
    case Q6_K: return 210;
    case IQ1_S: return 50;
    case IQ1_M: return 56;
    case IQ2_XXS: return 66;
    case IQ2_XS: return 74;
    case IQ2_S: return 82;
    case IQ3_XXS: return 98;
    case IQ4_XS: return 136;
    default: return 64;
    }
}

// ---- The pieces

struct Row {
    uint64_t panel, codebook;
    uint lane;
};

// The parts of a block that one group needs.
struct Raw {
    uvec4 quads[8];
    uvec4 fields;
    uint64_t codebook;
};

// weight = scale * code + min, with signed bytes for codes, and a scale and a min for each half.
struct Group {
    uvec4 codes[2];
    vec2 scales, mins;
};

#define BYTES(byte) ((byte)*0x01010101u)

Row find_row(gpu_slab slab, uint row) {
    row %= GPU_SLAB_ROWS;
    return Row(slab.panels + uint64_t(row / GPU_PANEL_ROWS) * slab.panel_bytes, slab.codebook,
               row % GPU_PANEL_ROWS);
}

Row move_on(Row row, uint bytes) { return Row(row.panel + bytes, row.codebook, row.lane); }

// The row's quads from the ith on, GPU_PANEL_ROWS apart. A constant index into them costs no
// arithmetic on the address.
Quads find_quads(Row block, uint i) { return Quads(block.panel + 16 * block.lane + 16 * GPU_PANEL_ROWS * i); }

uvec4 fetch_quad(Row block, uint i) { return find_quads(block, i).at[0]; }

uint fetch_word(Row block, uint i) {
    return Words(block.panel + 16 * block.lane + (i / 4 * 16 * GPU_PANEL_ROWS + i % 4 * 4)).at[0];
}

uint fetch_field(Row block, uint bytes, uint i) {
    uint first = (bytes / 16 * 8 + i) * GPU_PANEL_ROWS;
    if (bytes % 2 == 0) return uint(Shorts(block.panel + 2 * block.lane + 2 * first).at[0]);
    return uint(Shorts(block.panel).at[first + block.lane / 2]) >> block.lane % 2 * 8 & 255;
}

float half_value(uint bits) { return unpackHalf2x16(bits).x; }

// Subtracts `zero` from each byte. The top bit keeps a borrow from crossing to the next byte.
uvec4 subtract_bytes(uvec4 bytes, uint zero) { return (bytes + BYTES(128 - zero)) ^ BYTES(128); }

#include "codebooks.glsl"

// ---- Fetching

void fetch_pair(inout Raw raw, uint to, Row block, uint from) {
    Quads pair = find_quads(block, from);
    raw.quads[to] = pair.at[0];
    raw.quads[to + 1] = pair.at[GPU_PANEL_ROWS];
}

Row find_block(uint format, Row row, uint group) {
    return move_on(row, group / block_groups(format) * block_bytes(format) * GPU_PANEL_ROWS);
}

Raw fetch(uint format, Row row, uint group) {
    const uint bytes = block_bytes(format), n = group % block_groups(format);
    Row block = find_block(format, row, group);
    Raw raw;
    raw.codebook = row.codebook;
    [[unroll]] for (uint i = 0; i < 4; i++)
        if (2 * i < bytes % 16) raw.fields[i] = fetch_field(block, bytes, i);
    if (has_codebook(format)) {
        fetch_codebook(raw, format, block, n);
        return raw;
    }
    switch (format) {
    case Q2_K:
        fetch_pair(raw, 0, block, 1 + n / 4 * 2);
        raw.fields.z = fetch_word(block, n / 2);
        break;
    case Q3_K:
        fetch_pair(raw, 0, block, 2 + n / 4 * 2);
        fetch_pair(raw, 3, block, 0);
        raw.fields.xyz = uvec3(fetch_field(block, bytes, 6), fetch_field(block, bytes, n % 4),
                               fetch_field(block, bytes, 4 + n % 2));
        break;
    case Q5_K: fetch_pair(raw, 3, block, 1); // and the rest as Q4_K
    case Q4_K:
        fetch_pair(raw, 0, block, bytes / 16 - 8 + n / 2 * 2);
        raw.quads[2] = fetch_quad(block, 0);
        break;
    case Q6_K:
        fetch_pair(raw, 0, block, n / 4 * 4 + n % 2 * 2);
        fetch_pair(raw, 3, block, 8 + n / 4 * 2);
        raw.fields.y = fetch_word(block, 48 + n / 2);
        break;
    case NVFP4: raw.fields.x = fetch_field(block, bytes, n); // and its quad as IQ4_XS
    case IQ4_XS: raw.quads[0] = fetch_quad(block, n); break;
    default:
        [[unroll]] for (uint i = 0; i < 8; i++)
            if (i < bytes / 16) raw.quads[i] = fetch_quad(block, i);
    }
    return raw;
}

// ---- Decoding

// The levels of a byte's two nibbles, at bits 0 and 16: those of IQ4, then those of FP4.
shared uint level_pairs[512];

uint nibble_level(uint table, uint nibble) {
    uvec4 levels = table == 0 ? uvec4(0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535)
                              : uvec4(0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc);
    return levels[nibble / 4] >> nibble % 4 * 8 & 255;
}

// Fills level_pairs. Every thread must call this before it decodes.
void load_tables() {
    const bool has_fp4 = is_used(MXFP4) || is_used(NVFP4);
    if (!is_used(IQ4_NL) && !is_used(IQ4_XS) && !has_fp4) return;
    for (uint i = thread; i < (has_fp4 ? 512 : 256); i += THREADS)
        level_pairs[i] = nibble_level(i / 256, i % 16) | nibble_level(i / 256, i / 16 % 16) << 16;
    barrier();
}

void look_up_nibbles(inout Group g, uvec4 bytes, uint table) {
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 at = 256 * table + bit_fields(bytes[i], 8);
        uint front = level_pairs[at.x] | level_pairs[at.y] << 8;
        uint back = level_pairs[at.z] | level_pairs[at.w] << 8;
        g.codes[0][i] = (front & 0xffff) | back << 16;
        g.codes[1][i] = front >> 16 | (back & 0xffff0000);
    }
}

void decode_q4_q5(inout Group g, uint format, Raw raw) {
    const bool stores_min = format == Q4_1 || format == Q5_1, has_fifth = format >= Q5_0;
    [[unroll]] for (uint h = 0; h < 2; h++) {
        g.codes[h] = raw.quads[0] >> 4 * h & BYTES(15);
        // The multiplication repeats the four bits at steps of seven, which leaves one at bit 4 of
        // each byte.
        uvec4 fifths = bit_fields(raw.fields[(stores_min ? 2 : 1) + h], 4);
        if (has_fifth) g.codes[h] |= fifths * 0x02040810 & BYTES(16);
    }
    g.mins = stores_min ? vec2(half_value(raw.fields[1])) : g.scales * (has_fifth ? -16 : -8);
}

void decode_q2k_q3k(inout Group g, uint format, Raw raw, uint n) {
    [[unroll]] for (uint h = 0; h < 2; h++) {
        g.codes[h] = raw.quads[h] >> n % 4 * 2 & BYTES(3);
        if (format == Q3_K) g.codes[h] = subtract_bytes(g.codes[h] | (raw.quads[3 + h] >> n & BYTES(1)) << 2, 4);
    }
    if (format == Q2_K) {
        vec4 factors = vec4(bit_fields(raw.fields.z >> n % 2 * 16, 4));
        g.scales *= factors.xz;
        g.mins = -half_value(raw.fields.y) * factors.yw;
        return;
    }
    uvec2 low = raw.fields.yy >> uvec2(0, 8) + n / 4 * 4 & 15;
    uvec2 high = raw.fields.zz >> uvec2(0, 8) + n / 2 * 2 & 3;
    g.scales *= vec2(low | high << 4) - 32;
}

void decode_q4k_q5k(inout Group g, uint format, Raw raw, uint n) {
    [[unroll]] for (uint h = 0; h < 2; h++) {
        g.codes[h] = raw.quads[h] >> n % 2 * 4 & BYTES(15);
        if (format == Q5_K) g.codes[h] |= (raw.quads[3 + h] >> n & BYTES(1)) << 4;
    }
    uvec3 six = raw.quads[2].yzw >> n % 4 * 8;
    uvec2 factors = n < 4 ? six.xy & 63 : (uvec2(six.z, six.z >> 4) & 15) | (six.xy >> 2 & 48);
    vec2 scale_and_min = unpackHalf2x16(raw.quads[2].x) * vec2(factors);
    g.scales = scale_and_min.xx;
    g.mins = -scale_and_min.yy;
}

void decode_q6k(inout Group g, Raw raw, uint n) {
    [[unroll]] for (uint h = 0; h < 2; h++) {
        uvec4 high = raw.quads[3 + h] >> n % 4 * 2 & BYTES(3);
        g.codes[h] = subtract_bytes((raw.quads[h] >> (n & 2) * 2 & BYTES(15)) | high << 4, 32);
        g.scales[h] *= bitfieldExtract(int(raw.fields.y), int(n % 2 * 16 + h * 8), 8);
    }
}

// simd_unpack.inc explains this function's scales, and the transposition in decode_q2.
void decode_nvfp4(inout Group g, Raw raw) {
    look_up_nibbles(g, raw.quads[0], 1);
    g.codes = uvec4[](uvec4(g.codes[0].xy, g.codes[1].xy), uvec4(g.codes[0].zw, g.codes[1].zw));
    const uvec2 bits = raw.fields.xx >> uvec2(0, 8) & 127;
    const vec2 x = uintBitsToFloat((bits << 20) + (127 - 8 << 23));
    g.scales = mix(min(x, 2 * x - 1.0 / 128), vec2(0), equal(bits, uvec2(127)));
}

uvec2 swap_bits(uvec2 words, uint mask, uint apart) {
    const uvec2 changed = (words ^ words >> apart) & mask;
    return words ^ changed ^ changed << apart;
}

void decode_q2(inout Group g, Raw raw, uint n) {
    const uvec2 words = n == 0 ? raw.quads[0].xy : raw.quads[0].zw;
    const uvec2 pairs = swap_bits(swap_bits(words, 0x00cc00cc, 6), 0x0000f0f0, 12);
    [[unroll]] for (uint h = 0; h < 2; h++) g.codes[h] = uvec4(pairs[h]) >> uvec4(0, 2, 4, 6) & BYTES(3);
    g.mins = -g.scales;
}

Group decode(uint format, Raw raw, uint group) {
    const uint n = group % block_groups(format);
    Group g = Group(uvec4[](raw.quads[0], raw.quads[1]), vec2(half_value(raw.fields[0])), vec2(0));
    if (has_codebook(format)) decode_codebook(g, format, raw, n);
    switch (format) {
    case Q4_0:
    case Q4_1:
    case Q5_0:
    case Q5_1: decode_q4_q5(g, format, raw); break;
    case Q2_K:
    case Q3_K: decode_q2k_q3k(g, format, raw, n); break;
    case Q4_K:
    case Q5_K: decode_q4k_q5k(g, format, raw, n); break;
    case Q6_K: decode_q6k(g, raw, n); break;
    case Q2_0: decode_q2(g, raw, n); break;
    case NVFP4: decode_nvfp4(g, raw); break;
    case MXFP4:
        g.scales = vec2(uintBitsToFloat(raw.fields.x << 23) / 2);
        look_up_nibbles(g, raw.quads[0], 1);
        break;
    case IQ4_XS: // and the rest as IQ4_NL
        uint low = (raw.fields[2] | raw.fields[3] << 16) >> 4 * n & 15;
        g.scales *= int(low | (raw.fields[1] >> 2 * n & 3) << 4) - 32;
    case IQ4_NL: look_up_nibbles(g, raw.quads[0], 0);
    }
    return g;
}

// Weights 4i to 4i + 3 of a float format.
vec4 float_weights(uint format, Raw raw, uint i) {
    if (format == F32) return uintBitsToFloat(raw.quads[i]);
    uvec2 bits = i % 2 == 0 ? raw.quads[i / 2].xy : raw.quads[i / 2].zw;
    if (format == F16) return unpack_halves(bits);
    return uintBitsToFloat(uvec4(bits << 16, bits & 0xffff0000).xzyw);
}

// The weights of four codes. Those are made unsigned, since an unsigned byte converts to float in
// one instruction.
vec4 code_weights(uint codes, float scale, float offset) {
    return vec4(bit_fields(codes ^ BYTES(128), 8)) * scale + (offset - 128 * scale);
}
