// simd_codebook.inc: format_decode for a whole block of a panel in one of CODEBOOK_FORMATS. Looking
// up entries is the slow part, and must run well ahead of their use, so the groups are left in
// memory for an inner product that these formats share. Included once for each tier; see simd.h,
// and format.c for the layouts.

// Shuffles bytes within each lane. Each byte of `order` names a byte of the lane's own word.
SIMD_INLINE vec_words TIER(pick_bytes)(vec_words words, uint32_t order) {
    vec_words indices = {0};
    unrolled_for (uint32_t lane = 0; lane < LANES; lane++)
        indices[lane] = order + BYTES(lane % 4 * 4);
    return vec_shuffle(words, indices);
}

// Builds two 16-bit indices in each lane. Their low bytes are bytes 2 * pair and 2 * pair + 1 of
// `low`. Their high parts are `n_bits` each of `high`, where such fields are `stride` bits apart.
SIMD_INLINE vec_words TIER(index_pair)(vec_words low, int pair, vec_words high, int n_bits,
                                       int stride) {
    const uint32_t mask = (1U << n_bits) - 1;
    high >>= 2 * pair * stride;
    return (TIER(pick_bytes)(low, pair ? 0x03030202 : 0x01010000) & 0x00ff00ff) |
           (high << 8 & mask << 8) | (high << (24 - stride) & mask << 24);
}

// Adds the eighth sign to each byte of 7 signs: their parity.
SIMD_INLINE vec_words TIER(complete_signs)(vec_words signs) {
    static const uint8_t parity[] = {0,   128, 128, 0,   128, 0,   0,   128,
                                     128, 0,   0,   128, 0,   128, 128, 0};
    return signs | vec_lookup(parity, vec_nibbles(signs ^ signs >> 4, 0));
}

SIMD_INLINE vec_words TIER(spread_signs)(vec_words w) {
    return TIER(complete_signs)((w & 0x7f) | (w << 1 & 0x7f00) | (w << 2 & 0x7f0000) |
                                (w << 3 & 0x7f000000));
}

SIMD_INLINE vec_floats TIER(iq1m_unit)(const uint8_t *fields, size_t row) {
    vec_words d = (WORD(48) >> 12 & 0xf) | (WORD(48) >> 24 & 0xf0) | (WORD(52) >> 4 & 0xf00) |
                  (WORD(52) >> 16 & 0xf000);
    typedef uint16_t narrowed __attribute__((vector_size(2 * LANES)));
    narrowed packed = __builtin_convertvector(d, narrowed);
    return vec_load_halves(&packed) / 8;
}

// Reads group `n`: its indices, two to a word, and its scales. Returns its signs, a byte for each 8
// weights. IQ1 has format_octet.lowered instead: as a mask of the whole lane in IQ1_S, and as the
// top bit of each nibble in IQ1_M.
SIMD_INLINE vec_words TIER(read_indices)(vec_words *indices, vec_floats scales[2], format f,
                                         vec_floats unit, const uint8_t *fields, size_t row,
                                         int n) {
    const vec_words none = {0};
    vec_words signs, multiples, high;
    switch (f.id) {
    case FORMAT_IQ1_S:
        high = WORD(34 + n / 2 * 4) >> n % 2 * 16;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 4 * n), i, high, 3, 3);
        signs = (vec_words)((vec_ints)(high << 16) >> 31);
        multiples = high >> 12 & 7;
        break;
    case FORMAT_IQ1_M:
        signs = high = WORD(32 + n / 2 * 4) >> n % 2 * 16;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(4 * n), i, high, 3, 4);
        multiples = WORD(48 + n / 4 * 4) >> (n / 2 % 2 * 16 + n % 2 * 6);
        multiples = (multiples & 7) | (multiples << 1 & 0x70);
        break;
    case FORMAT_IQ2_XXS:
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 8 * n), i, none, 0, 0);
        signs = TIER(spread_signs)(WORD(6 + 8 * n));
        multiples = WORD(6 + 8 * n) >> 28;
        break;
    case FORMAT_IQ2_XS:
        unrolled_for (int i = 0; i < 2; i++) indices[i] = WORD(2 + 8 * n + 4 * i) & 0x01ff01ff;
        signs = (TIER(pick_bytes)(WORD(2 + 8 * n), 0x03010301) >> 1 & 0x7f7f) |
                (TIER(pick_bytes)(WORD(6 + 8 * n), 0x03010301) >> 1 & 0x7f7f0000);
        signs = TIER(complete_signs)(signs);
        multiples = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        break;
    case FORMAT_IQ2_S:
        high = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 4 * n), i, high, 2, 2);
        signs = WORD(34 + 4 * n);
        multiples = WORD(74 + n / 4 * 4) >> n % 4 * 8;
        break;
    case FORMAT_IQ3_XXS:
        unrolled_for (int i = 0; i < 4; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 8 * n + i / 2 * 4), i % 2, none, 0, 0);
        signs = TIER(spread_signs)(WORD(66 + 4 * n));
        multiples = WORD(66 + 4 * n) >> 28;
        break;
    default: // IQ3_S
        high = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        unrolled_for (int i = 0; i < 4; i++)
            indices[i] =
                TIER(index_pair)(WORD(2 + 8 * n + i / 2 * 4), i % 2, high >> i / 2 * 4, 1, 1);
        signs = WORD(74 + 4 * n);
        multiples = WORD(106) >> 4 * n;
        break;
    }
    unrolled_for (int half = 0; half < 1 + f.fine; half++)
        scales[half] = unit * FLOATS(2 * (multiples >> 4 * half & 15) + 1);
    return signs;
}

// The indices into the levels of four weights, one to a byte. Those of 8-wide entries stay in bits
// 0-1 or in bits 2-3.
SIMD_INLINE vec_words TIER(choices)(const vec_words *entries, int width, int i) {
    if (width == 8) {
        vec_words twice = TIER(pick_bytes)(entries[i / 4], i & 2 ? 0x03020302 : 0x01000100);
        return twice >> i % 2 * 4 & 0x0c0c0303;
    }
    vec_words pair = entries[i / 2];
    return (pair >> i % 2 * 16 & 0x0f0f) | ((i % 2 ? pair >> 4 : pair << 12) & 0x0f0f0000);
}

SIMD_INLINE void TIER(expand_codes)(vec_words codes[8], format f, const vec_words *entries,
                                    int width, const uint8_t levels[16], vec_words signs) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words plain = vec_lookup(levels, TIER(choices)(entries, width, i));
        if (f.id == FORMAT_IQ1_S)
            codes[i] = plain - (signs & BYTES(2));
        else if (f.id == FORMAT_IQ1_M)
            codes[i] =
                plain - TIER(pick_bytes)(signs >> (2 + i / 2 % 2 * 4) & BYTES(2), BYTES(i / 4));
        else
            codes[i] = vec_negate_codes(plain, TIER(pick_bytes)(signs, BYTES(i / 2)),
                                        0x08040201U << i % 2 * 4);
    }
}

// A turn is one vector of rows of one group. Entries are looked up LEAD turns before they are used,
// so that scalar and vector work overlap, and no load waits for narrower stores.
SIMD_INLINE void TIER(unpack_block_of)(vec_group out[RUN_GROUPS][PANEL_ROWS / LANES], format f,
                                       const uint8_t *fields, read_order order) {
    enum { N_VECTORS = PANEL_ROWS / LANES, N_TURNS = RUN_GROUPS * N_VECTORS, LEAD = 3 };
    const codebook book = *format_codebook(f.id);
    const int width = f.id == FORMAT_IQ3_XXS || f.id == FORMAT_IQ3_S ? 4 : 8;
    const size_t n_pairs = GROUP / 2 / (size_t)width;
    vec_words entries[N_TURNS][4], signs[N_TURNS];
    vec_floats units[N_VECTORS];
    float fraction = width == 8 ? 0.125F : 1; // of d, as in format_read_octet
    if (f.id == FORMAT_IQ3_XXS) fraction = 0.25F;
    for (size_t v = 0, row = 0; v < N_VECTORS; v++, row += LANES)
        units[v] = f.id == FORMAT_IQ1_M ? TIER(iq1m_unit)(fields, row) : HALF(0) * fraction;
    for (int n = 0, turn = 0; n < RUN_GROUPS; n++)
        for (size_t v = 0; v < N_VECTORS; v++, turn++)
            signs[turn] = TIER(read_indices)(entries[turn], out[n][v].scales, f, units[v], fields,
                                             v * LANES, n);
    const uint8_t *ahead = simd_ahead(order, fields, f.block_bytes * PANEL_ROWS);
    for (unsigned turn = 0; turn < N_TURNS + LEAD; turn++) {
        if (turn < N_TURNS) vec_find_entries(entries[turn], n_pairs, book);
        if (turn < LEAD) continue;
        unsigned ready = turn - LEAD;
        simd_prefetch(ahead, f.block_bytes * PANEL_ROWS, (int)ready, N_TURNS);
        TIER(expand_codes)
        (out[ready / N_VECTORS][ready % N_VECTORS].codes, f, entries[ready], width, book.levels,
         signs[ready]);
    }
}

#define FORMAT_CASE(name, ...)                                                                     \
    case FORMAT_##name:                                                                            \
        TIER(unpack_block_of)(out, FORMAT_CONSTANTS(name, __VA_ARGS__), fields, order);            \
        break;

// Sets the codes and the scales; `scales[1]` only for a fine format.
SIMD_NOINLINE void TIER(unpack_block)(vec_group out[restrict RUN_GROUPS][PANEL_ROWS / LANES],
                                      format_id id, const uint8_t *fields, read_order order) {
    switch (id) {
        CODEBOOK_FORMATS(FORMAT_CASE)
    default: __builtin_unreachable();
    }
}

#undef FORMAT_CASE
#undef WORD
#undef HALF_AT
#undef HALF
#undef FLOATS
#undef BYTES
