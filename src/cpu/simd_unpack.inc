// simd_unpack.inc: format_decode for a vector of a panel's rows. A lane holds a 32-bit word of its
// row's block, so each step here is the scalar step on four codes at once. Included once for each
// tier; see simd.h, and format.c for the layouts.

typedef struct {
    vec_words codes[GROUP / 4];
    vec_floats scales[2], mins[2];
} vec_group;

// `fields` is the start of a block in the panel, and `row` the first row of this vector.
// simd_codebook.inc uses these too, and undefines them.
#define WORD(offset) vec_load_words(fields + (size_t)(offset)*PANEL_ROWS + row * 4)
#define HALF_AT(offset) (fields + (size_t)(offset)*PANEL_ROWS + row * 2)
#define HALF(offset) vec_load_halves(HALF_AT(offset))
#define FLOATS(words) __builtin_convertvector((vec_ints)(words), vec_floats)
#define BYTES(byte) ((byte)*0x01010101U)

// Moves bit `from` of each word to bit `to`.
SIMD_INLINE vec_words TIER(move_bit)(vec_words words, int from, int to) {
    return from > to ? words >> (from - to) : words << (to - from);
}

SIMD_INLINE void TIER(unpack_nibbles)(vec_group *g, const uint8_t *fields, size_t row, int at) {
    unrolled_for (int i = 0; i < 4; i++) {
        g->codes[i] = vec_nibbles(WORD(at + 4 * i), 0);
        g->codes[i + 4] = vec_nibbles(WORD(at + 4 * i), 1);
    }
}

SIMD_INLINE void TIER(unpack_iq4)(vec_group *g, const uint8_t *fields, size_t row, int at) {
    static const uint8_t levels[] = {IQ4_LEVELS};
    TIER(unpack_nibbles)(g, fields, row, at);
    unrolled_for (int i = 0; i < 8; i++) g->codes[i] = vec_lookup(levels, g->codes[i]);
}

SIMD_INLINE void TIER(unpack_q4_q5)(vec_group *g, format f, const uint8_t *fields, size_t row) {
    TIER(unpack_nibbles)(g, fields, row, f.block_bytes - 16);
    // The product puts a copy of four bits every seven, which leaves one at bit 4 of each byte.
    unrolled_for (int i = 0; i < 8; i++)
        if (f.code_bits == 5)
            g->codes[i] |= (WORD(f.head_bytes) >> 4 * i & 15) * 0x02040810 & BYTES(16);
    if (f.has_min) g->mins[0] = HALF(2);
}

SIMD_INLINE void TIER(unpack_q4k_q5k)(vec_group *g, format f, const uint8_t *fields, size_t row,
                                      int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        g->codes[i] = vec_nibbles(WORD(f.block_bytes - 128 + n / 2 * 32 + 4 * i), n % 2);
        if (f.code_bits == 5) g->codes[i] |= TIER(move_bit)(WORD(16 + 4 * i), n, 4) & BYTES(16);
    }
    int shift = n % 4 * 8;
    vec_words scale = WORD(4) >> shift, min = WORD(8) >> shift, low = WORD(12) >> shift;
    scale = n < 4 ? scale & 63 : (low & 15) | (scale >> 2 & 48);
    min = n < 4 ? min & 63 : (low >> 4 & 15) | (min >> 2 & 48);
    g->scales[0] *= FLOATS(scale);
    g->mins[0] = HALF(2) * FLOATS(-min);
}

SIMD_INLINE void TIER(unpack_q6k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words low = WORD(n / 4 * 64 + n % 2 * 32 + 4 * i) >> (n & 2) * 2;
        vec_words high = TIER(move_bit)(WORD(128 + n / 4 * 32 + 4 * i), n % 4 * 2, 4);
        g->codes[i] = (low & BYTES(15)) | (high & BYTES(48));
    }
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words on_top = WORD(192 + n / 2 * 4) << (24 - n % 2 * 16 - half * 8);
        g->scales[half] = HALF(208) * FLOATS((vec_ints)on_top >> 24);
    }
}

SIMD_INLINE void TIER(unpack_iq4xs)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    vec_words low = WORD(4) >> 4 * n & 15, high = vec_load_u16(HALF_AT(2)) >> 2 * n & 3;
    TIER(unpack_iq4)(g, fields, row, 8 + n * 16);
    g->scales[0] *= FLOATS((low | high << 4) - 32);
}

SIMD_INLINE void TIER(unpack_mxfp4)(vec_group *g, const uint8_t *fields, size_t row) {
    static const uint8_t levels[] = {MXFP4_LEVELS};
    vec_words exponent = vec_load_u8(fields + row);
    TIER(unpack_nibbles)(g, fields, row, 1);
    unrolled_for (int i = 0; i < 8; i++) g->codes[i] = vec_lookup(levels, g->codes[i]);
    g->scales[0] = (vec_floats)vec_max_ints((vec_ints)((exponent + 1) << 21),
                                            (vec_ints)((exponent - 1) << 23));
}

// A scale's bits are moved into a float, x. If it is subnormal, x has a leading 1 too many, and
// 2 x - 2^-7 is the right value. That is less than x in no other case.
SIMD_INLINE void TIER(unpack_nvfp4)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    static const uint8_t levels[] = {MXFP4_LEVELS};
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words bytes = WORD(4 + 16 * n + i / 4 * 8 + i % 2 * 4);
        g->codes[i] = vec_lookup(levels, vec_nibbles(bytes, i / 2 % 2));
    }
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words bits = vec_load_u16(HALF_AT(2 * n)) << (20 - 8 * half) & 127 << 20;
        vec_floats x = (vec_floats)(bits + ((127 - 8) << 23));
        x = vec_min(x, vec_fma(x, vec_splat(2), vec_splat(-0x1p-7F)));
        g->scales[half] = (vec_floats)((vec_ints)x & (bits != 127 << 20));
    }
}

// Exchanges the bits of `mask` with those `distance` above them.
SIMD_INLINE vec_words TIER(swap_bits)(vec_words words, uint32_t mask, int distance) {
    vec_words changed = (words ^ words >> distance) & mask;
    return words ^ changed ^ changed << distance;
}

// A word is a 4 x 4 matrix of bit pairs. Once it is transposed, consecutive codes are a byte apart.
SIMD_INLINE void TIER(unpack_q2)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words pairs = TIER(swap_bits)(WORD(2 + 8 * n + 4 * half), 0x00cc00cc, 6);
        pairs = TIER(swap_bits)(pairs, 0x0000f0f0, 12);
        unrolled_for (int i = 0; i < 4; i++) g->codes[4 * half + i] = pairs >> 2 * i & BYTES(3);
    }
}

SIMD_INLINE void TIER(unpack_q2k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++)
        g->codes[i] = WORD(16 + n / 4 * 32 + 4 * i) >> n % 4 * 2 & BYTES(3);
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words both = WORD(n / 2 * 4) >> (n % 2 * 16 + half * 8);
        g->scales[half] = HALF(80) * FLOATS(both & 15);
        g->mins[half] = HALF(82) * FLOATS(-(both >> 4 & 15));
    }
}

SIMD_INLINE void TIER(unpack_q3k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words low = WORD(32 + n / 4 * 32 + 4 * i) >> n % 4 * 2;
        g->codes[i] = (low & BYTES(3)) | (TIER(move_bit)(WORD(4 * i), n, 2) & BYTES(4));
    }
    vec_words scales = vec_nibbles(WORD(96 + n / 2 % 2 * 4), n / 4) |
                       (TIER(move_bit)(WORD(104), n / 2 * 2, 4) & BYTES(48));
    unrolled_for (int half = 0; half < 2; half++)
        g->scales[half] = HALF(108) * FLOATS((scales >> (n % 2 * 16 + half * 8) & 63) - 32);
}

// Unpacks group `index` of a block in one of DIRECT_FORMATS.
SIMD_INLINE vec_group TIER(unpack)(format f, const uint8_t *fields, size_t row, int index) {
    vec_group g = {.scales = {HALF(0)}};
    switch (f.id) {
    case FORMAT_Q8_0:
        unrolled_for (int i = 0; i < 8; i++) g.codes[i] = WORD(2 + 4 * i) ^ BYTES(128);
        break;
    case FORMAT_Q4_0:
    case FORMAT_Q4_1:
    case FORMAT_Q5_0:
    case FORMAT_Q5_1: TIER(unpack_q4_q5)(&g, f, fields, row); break;
    case FORMAT_Q2_K: TIER(unpack_q2k)(&g, fields, row, index); break;
    case FORMAT_Q3_K: TIER(unpack_q3k)(&g, fields, row, index); break;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K: TIER(unpack_q4k_q5k)(&g, f, fields, row, index); break;
    case FORMAT_Q6_K: TIER(unpack_q6k)(&g, fields, row, index); break;
    case FORMAT_IQ4_NL: TIER(unpack_iq4)(&g, fields, row, 2); break;
    case FORMAT_IQ4_XS: TIER(unpack_iq4xs)(&g, fields, row, index); break;
    case FORMAT_MXFP4: TIER(unpack_mxfp4)(&g, fields, row); break;
    case FORMAT_NVFP4: TIER(unpack_nvfp4)(&g, fields, row, index); break;
    case FORMAT_Q2_0: TIER(unpack_q2)(&g, fields, row, index); break;
    default: break;
    }
    return g;
}

// Loads one column of a panel of floats.
SIMD_INLINE vec_floats TIER(unpack_floats)(format f, const uint8_t *fields, size_t row) {
    if (f.id == FORMAT_F16) return HALF(0);
    return (vec_floats)(f.id == FORMAT_F32 ? WORD(0) : vec_load_u16(HALF_AT(0)) << 16);
}
