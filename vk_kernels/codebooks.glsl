// codebooks.glsl: the IQ1, IQ2 and IQ3 formats, for formats.glsl. The host expands each codebook to
// a byte for each weight, which is its code in src/model/format.c.

void fetch_codebook(inout Raw raw, uint format, Row block, uint n) {
    const uint bytes = block_bytes(format);
    const bool has_two_words = format != IQ1_S && format != IQ1_M && format != IQ2_S;
    raw.quads[0] = fetch_quad(block, has_two_words ? n / 2 : n / 4);
    switch (format) {
    case IQ1_S:
    case IQ1_M: raw.quads[1].x = fetch_word(block, 8 + n / 2); break;
    case IQ2_XS: raw.fields.y = fetch_field(block, bytes, 1 + n / 2); break;
    case IQ2_S:
        raw.quads[1].xyz = uvec3(fetch_word(block, 8 + n), fetch_word(block, 16 + n / 4),
                                 fetch_word(block, 18 + n / 4));
        break;
    case IQ3_XXS: raw.quads[1].x = fetch_word(block, 16 + n); break;
    case IQ3_S: // the last two words of signs are among the fields
        raw.quads[1].xy = uvec2(fetch_word(block, 18 + min(n, 5)), fetch_word(block, 16 + n / 4));
        raw.fields.yzw = uvec3(fetch_field(block, bytes, 1 + n % 2 * 2),
                               fetch_field(block, bytes, 2 + n % 2 * 2),
                               fetch_field(block, bytes, 5 + n / 4));
    }
}

// What a group stores for each of its four runs of 8 weights.
struct Octets {
    uvec4 indices, second_indices; // the second only if entries are 4 wide
    uvec4 signs;                   // for IQ1, whether its levels are lowered
    uvec2 multiples;               // a half's scale is unit * (2 * multiple + 1)
    float unit;
};

uvec4 bit_fields(uint word, uint size) {
    return uvec4(word) >> uvec4(0, 1, 2, 3) * size & (1u << size) - 1;
}

// The eighth sign makes the number of negative weights even.
uvec4 complete_signs(uvec4 seven) { return seven | uvec4(bitCount(seven) & 1) << 7; }

Octets read_octets(uint format, Raw raw, uint n) {
    const uvec2 pair = n % 2 == 0 ? raw.quads[0].xy : raw.quads[0].zw;
    const uvec4 shorts = uvec4(pair & 0xffff, pair >> 16).xzyw, more = raw.quads[1];
    const uint own_half = more.x >> n % 2 * 16 & 0xffff, own_byte = n % 4 * 8;
    Octets o = Octets(bit_fields(raw.quads[0][n % 4], 8), shorts >> 8, uvec4(0), uvec2(0),
                      half_value(raw.fields.x) / 8);
    switch (format) {
    case IQ1_S:
        o.indices |= bit_fields(own_half, 3) << 8;
        o.signs = uvec4(own_half >> 15);
        o.multiples = uvec2(own_half >> 12 & 7);
        break;
    case IQ1_M:
        uvec4 nibbles = raw.fields >> 12 << uvec4(0, 4, 8, 12);
        o.indices |= (bit_fields(own_half, 4) & 7) << 8;
        o.signs = bit_fields(own_half, 4) >> 3;
        o.multiples = bit_fields(raw.fields[n / 2] >> n % 2 * 6, 3).xy;
        o.unit = half_value(nibbles.x | nibbles.y | nibbles.z | nibbles.w) / 8;
        break;
    case IQ2_XXS:
        o.indices = bit_fields(pair.x, 8);
        o.signs = complete_signs(bit_fields(pair.y, 7));
        o.multiples = uvec2(pair.y >> 28);
        break;
    case IQ2_XS:
        o.indices = shorts & 511;
        o.signs = complete_signs(shorts >> 9);
        o.multiples = bit_fields(raw.fields.y >> n % 2 * 8, 4).xy;
        break;
    case IQ2_S:
        o.indices |= bit_fields(more.y >> own_byte, 2) << 8;
        o.signs = bit_fields(more.x, 8);
        o.multiples = bit_fields(more.z >> own_byte, 4).xy;
        break;
    case IQ3_XXS:
        o.indices = shorts & 255;
        o.signs = complete_signs(bit_fields(more.x, 7));
        o.multiples = uvec2(more.x >> 28);
        o.unit *= 2;
        break;
    case IQ3_S:
        uvec4 high = bit_fields(more.y >> own_byte, 2);
        o.indices = (shorts & 255) | (high & 1) << 8;
        o.second_indices |= high >> 1 << 8;
        o.signs = bit_fields(n < 6 ? more.x : raw.fields.y | raw.fields.z << 16, 8);
        o.multiples = uvec2(raw.fields.w >> n % 4 * 4 & 15);
        o.unit *= 8;
    }
    return o;
}

void decode_codebook(inout Group g, uint format, Raw raw, uint n) {
    Octets o = read_octets(format, raw, n);
    [[unroll]] for (uint h = 0; h < 2; h++) {
        uvec2 at = h == 0 ? o.indices.xy : o.indices.zw, signs = h == 0 ? o.signs.xy : o.signs.zw;
        uvec4 codes;
        if (format == IQ3_XXS || format == IQ3_S) {
            uvec2 next = h == 0 ? o.second_indices.xy : o.second_indices.zw;
            Words book = Words(raw.codebook);
            codes = uvec4(book.at[at.x], book.at[next.x], book.at[at.y], book.at[next.y]);
        } else {
            codes = uvec4(Pairs(raw.codebook).at[at.x], Pairs(raw.codebook).at[at.y]);
        }
        // No magnitude is 0, so negating a byte never carries.
        uvec4 negated = (signs.xxyy >> uvec4(0, 4, 0, 4) & 15) * 0x00204081 & BYTES(1);
        g.codes[h] = format == IQ1_S || format == IQ1_M
                         ? subtract_bytes(codes - signs.xxyy * BYTES(2), 64)
                         : (codes - BYTES(64) ^ negated * 255) + negated;
    }
    g.scales = o.unit * vec2(2 * o.multiples + 1);
}
