// formats.glsl: reads a group of 32 weights from a panel. src/model/format.c defines the formats,
// and interface.h the panels. Fetching is apart from decoding, so that loads can be issued early.
// `format` is always a constant, so a pipeline keeps only its own cases.

const uint F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q4_K = 12, Q5_K = 13,
           Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, BF16 = 30;

layout(constant_id = GPU_ID_FORMAT) const uint FORMAT0 = GPU_NO_FORMAT;
layout(constant_id = GPU_ID_FORMAT + 1) const uint FORMAT1 = GPU_NO_FORMAT;
layout(constant_id = GPU_ID_FORMAT + 2) const uint FORMAT2 = GPU_NO_FORMAT;
layout(constant_id = GPU_ID_FORMAT + 3) const uint FORMAT3 = GPU_NO_FORMAT;

bool is_used(uint format) {
    return format == FORMAT0 || format == FORMAT1 || format == FORMAT2 || format == FORMAT3;
}

bool is_float(uint format) { return format == F32 || format == F16 || format == BF16; }

// ---- Fetching

struct Row {
    uint64_t panel;
    uint lane;
};

Row find_row(gpu_slab slab, uint row) {
    row %= GPU_SLAB_ROWS;
    return Row(slab.panels + uint64_t(row / GPU_PANEL_ROWS) * slab.panel_bytes,
               row % GPU_PANEL_ROWS);
}

// The parts of a block that one group needs.
struct Raw {
    uvec4 quads[8];
    uvec4 fields;
};

Row find_block(Row row, uint index, uint bytes) {
    return Row(row.panel + index * (bytes * GPU_PANEL_ROWS), row.lane);
}

uvec4 fetch_quad(Row block, uint i) { return Quads(block.panel).at[i * GPU_PANEL_ROWS + block.lane]; }

uint fetch_field(Row block, uint bytes, uint i) {
    return uint(Shorts(block.panel).at[(bytes / 16 * 8 + i) * GPU_PANEL_ROWS + block.lane]);
}

uint block_bytes(uint format) {
    switch (format) {
    case F32: return 128;
    case Q4_0:
    case IQ4_NL: return 18;
    case Q4_1: return 20;
    case Q5_0: return 22;
    case Q5_1: return 24;
    case Q8_0: return 34;
    case Q4_K: return 144;
    case Q5_K: return 176;
    case Q6_K: return 210;
    case IQ4_XS: return 136;
    default: return 64;
    }
}

bool has_eight_groups(uint format) { return block_bytes(format) > 128; }

void fetch_pair(inout Raw raw, uint to, Row block, uint from) {
    raw.quads[to] = fetch_quad(block, from);
    raw.quads[to + 1] = fetch_quad(block, from + 1);
}

Raw fetch(uint format, Row row, uint group) {
    const uint bytes = block_bytes(format), n = group % 8;
    Row block = find_block(row, has_eight_groups(format) ? group / 8 : group, bytes);
    Raw raw;
    [[unroll]] for (uint i = 0; i < 4; i++)
        if (2 * i < bytes % 16) raw.fields[i] = fetch_field(block, bytes, i);
    switch (format) {
    case Q5_K: fetch_pair(raw, 3, block, 1); // and the rest as Q4_K
    case Q4_K:
        fetch_pair(raw, 0, block, bytes / 16 - 8 + n / 2 * 2);
        raw.quads[2] = fetch_quad(block, 0);
        break;
    case Q6_K:
        fetch_pair(raw, 0, block, n / 4 * 4 + n % 2 * 2);
        fetch_pair(raw, 3, block, 8 + n / 4 * 2);
        raw.quads[2] = fetch_quad(block, 12);
        break;
    case IQ4_XS: raw.quads[0] = fetch_quad(block, n); break;
    default:
        [[unroll]] for (uint i = 0; i < 8; i++)
            if (i < bytes / 16) raw.quads[i] = fetch_quad(block, i);
    }
    return raw;
}

// ---- Decoding

// weight = scale * code + min, with signed bytes for codes, and a scale for each half.
struct Group {
    uvec4 codes[2];
    vec2 scales;
    float min;
};

#define BYTES(byte) ((byte)*0x01010101u)

// The levels of a byte's two nibbles, at bits 0 and 16.
shared uint level_pairs[256];

uint iq4_level(uint nibble) {
    const uvec4 levels = uvec4(0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535);
    return levels[nibble / 4] >> nibble % 4 * 8 & 255;
}

// Every thread must call this before it decodes.
void load_tables() {
    if (!is_used(IQ4_NL) && !is_used(IQ4_XS)) return;
    for (uint i = thread; i < 256; i += THREADS)
        level_pairs[i] = iq4_level(i % 16) | iq4_level(i / 16) << 16;
    barrier();
}

void look_up_nibbles(inout Group g, uvec4 bytes) {
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint front = level_pairs[bytes[i] & 255] | level_pairs[bytes[i] >> 8 & 255] << 8;
        uint back = level_pairs[bytes[i] >> 16 & 255] | level_pairs[bytes[i] >> 24] << 8;
        g.codes[0][i] = (front & 0xffff) | back << 16;
        g.codes[1][i] = front >> 16 | (back & 0xffff0000);
    }
}

float half_value(uint bits) { return unpackHalf2x16(bits).x; }

// Subtracts from each byte. The top bit keeps a borrow from crossing to the next.
uvec4 subtract_bytes(uvec4 bytes, uint zero) { return (bytes + BYTES(128 - zero)) ^ BYTES(128); }

void decode_q4_q5(inout Group g, uint format, Raw raw) {
    const bool has_min = format == Q4_1 || format == Q5_1, has_fifth = format >= Q5_0;
    [[unroll]] for (uint h = 0; h < 2; h++) {
        g.codes[h] = raw.quads[0] >> 4 * h & BYTES(15);
        // The product puts a copy of four bits every seven, which leaves one at bit 4 of each byte.
        uvec4 fifths = uvec4(raw.fields[(has_min ? 2 : 1) + h]) >> uvec4(0, 4, 8, 12) & 15;
        if (has_fifth) g.codes[h] |= fifths * 0x02040810 & BYTES(16);
    }
    g.min = has_min ? half_value(raw.fields[1]) : g.scales.x * (has_fifth ? -16 : -8);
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
    g.min = -scale_and_min.y;
}

void decode_q6k(inout Group g, Raw raw, uint n) {
    [[unroll]] for (uint h = 0; h < 2; h++) {
        uvec4 high = raw.quads[3 + h] >> n % 4 * 2 & BYTES(3);
        g.codes[h] = subtract_bytes((raw.quads[h] >> (n & 2) * 2 & BYTES(15)) | high << 4, 32);
        g.scales[h] *= bitfieldExtract(int(raw.quads[2][n / 2]), int(n % 2 * 16 + h * 8), 8);
    }
}

Group decode(uint format, Raw raw, uint group) {
    const uint n = group % 8;
    Group g = Group(uvec4[](raw.quads[0], raw.quads[1]), vec2(half_value(raw.fields[0])), 0);
    switch (format) {
    case Q4_0:
    case Q4_1:
    case Q5_0:
    case Q5_1: decode_q4_q5(g, format, raw); break;
    case Q4_K:
    case Q5_K: decode_q4k_q5k(g, format, raw, n); break;
    case Q6_K: decode_q6k(g, raw, n); break;
    case IQ4_XS: // and the rest as IQ4_NL
        uint low = (raw.fields[2] | raw.fields[3] << 16) >> 4 * n & 15;
        g.scales *= int(low | (raw.fields[1] >> 2 * n & 3) << 4) - 32;
    case IQ4_NL: look_up_nibbles(g, raw.quads[0]);
    }
    return g;
}

bool has_min(uint format) { return format != Q8_0 && format <= Q5_K; }
bool has_two_scales(uint format) { return format == Q6_K; }

// Weights 4i to 4i + 3 of a float format.
vec4 float_weights(uint format, Raw raw, uint i) {
    if (format == F32) return uintBitsToFloat(raw.quads[i]);
    uvec2 bits = i % 2 == 0 ? raw.quads[i / 2].xy : raw.quads[i / 2].zw;
    if (format == F16) return unpack_halves(bits);
    return uintBitsToFloat(uvec4(bits << 16, bits & 0xffff0000).xzyw);
}

vec4[8] to_floats(uint format, Raw raw, uint group) {
    Group g = decode(format, raw, group);
    vec4 weights[8];
    [[unroll]] for (uint i = 0; i < 8; i++) {
        // As unsigned bytes they convert in one instruction each.
        uvec4 raised = uvec4(g.codes[i / 4][i % 4] ^ BYTES(128)) >> uvec4(0, 8, 16, 24) & 255;
        float scale = g.scales[i / 4];
        weights[i] = is_float(format) ? float_weights(format, raw, i)
                                      : vec4(raised) * scale + (g.min - 128 * scale);
    }
    return weights;
}
