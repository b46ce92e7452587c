// panel.c: interleaves rows. With --mmap this runs on every token, so it uses 16-byte vectors,
// which every 64-bit CPU has.
#include "cpu/panel.h"

typedef uint32_t panel_words __attribute__((vector_size(16)));
typedef uint16_t panel_halves __attribute__((vector_size(16)));

#define PANEL_INLINE static inline __attribute__((always_inline))

// Alternates the fields of the first (or the second) half of two vectors.
PANEL_INLINE panel_words panel_zip(panel_words a, panel_words b, int field, int half) {
    int i = 2 * half, j = 4 * half;
    if (field == 4) return (panel_words){a[i], b[i], a[i + 1], b[i + 1]};
    panel_halves c = (panel_halves)a, d = (panel_halves)b;
    return (panel_words)(panel_halves){c[j],     d[j],     c[j + 1], d[j + 1],
                                       c[j + 2], d[j + 2], c[j + 3], d[j + 3]};
}

// A copy between a panel and its rows, in either direction.
typedef struct panel_copy {
    uint8_t *panel;
    uint8_t *const *rows;
    bool packs; // from the rows to the panel
} panel_copy;

PANEL_INLINE void panel_copy_field(panel_copy c, size_t row, size_t at, size_t size) {
    uint8_t *packed = c.panel + at * PANEL_ROWS + row * size, *plain = c.rows[row] + at;
    memcpy(c.packs ? packed : plain, c.packs ? plain : packed, size);
}

// Line `i` of a square of 16 bytes a side, which starts at byte `at` of row `first`.
PANEL_INLINE uint8_t *panel_line(panel_copy c, bool is_packed, size_t first, size_t at, int field,
                                 int i) {
    if (!is_packed) return c.rows[first + (size_t)i] + at;
    return c.panel + (at + (size_t)i * field) * PANEL_ROWS + first * (size_t)field;
}

// Transposes such a square; log2(n) rounds of zips do that to n rows.
PANEL_INLINE void panel_transpose(panel_copy c, size_t first, size_t at, int field) {
    const int n = 16 / field;
    panel_words v[8], zipped[8];
#pragma GCC unroll 8
    for (int i = 0; i < n; i++) memcpy(&v[i], panel_line(c, !c.packs, first, at, field, i), 16);
#pragma GCC unroll 3
    for (int round = 1; round < n; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < n; i++) zipped[i] = panel_zip(v[i / 2], v[i / 2 + n / 2], field, i % 2);
#pragma GCC unroll 8
        for (int i = 0; i < n; i++) v[i] = zipped[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < n; i++) memcpy(panel_line(c, c.packs, first, at, field, i), &v[i], 16);
}

// Copies bytes [from, to) of the rows, which the panel interleaves in fields of 2 or 4 bytes.
PANEL_INLINE void panel_copy_fields(panel_copy c, size_t from, size_t to, int field) {
    if (to - from < 16) {
        for (size_t at = from; at < to; at += (size_t)field)
#pragma GCC unroll 8
            for (size_t r = 0; r < PANEL_ROWS; r++) panel_copy_field(c, r, at, (size_t)field);
        return;
    }
    // Takes one cache line of each row at a time, as rows that share a cache set would evict each
    // other.
    for (size_t line = from; line < to; line += CACHE_LINE)
        for (size_t r = 0; r < PANEL_ROWS; r += (size_t)(16 / field))
            for (size_t at = line; at < min_u64(line + CACHE_LINE, to); at += 16)
                panel_transpose(c, r, min_u64(at, to - 16), field);
}

PANEL_INLINE void panel_copy_rows(panel_copy c, const format *f, size_t row_bytes) {
    // A row of floats has one kind of field, so it counts as one block.
    size_t size = f->code_bits ? (size_t)f->block_bytes : row_bytes;
    size_t head = f->head_bytes == f->block_bytes ? size : (size_t)f->head_bytes;
    for (size_t at = 0; at < row_bytes; at += size) {
        size_t tail = at + size - (size_t)f->tail_bytes;
        if (head == 1)
            for (size_t r = 0; r < PANEL_ROWS; r++) panel_copy_field(c, r, at, 1);
        else
            panel_copy_fields(c, at, at + head, 2);
        panel_copy_fields(c, at + head, tail, 4);
        panel_copy_fields(c, tail, at + size, 2);
    }
}

INFER_HOT void panel_pack(uint8_t *panel, const uint8_t *const rows[PANEL_ROWS], const format *f,
                          size_t row_bytes) {
    panel_copy_rows((panel_copy){panel, (uint8_t *const *)rows, true}, f, row_bytes);
}

void panel_unpack(uint8_t *const rows[PANEL_ROWS], const uint8_t *panel, const format *f,
                  size_t row_bytes) {
    panel_copy_rows((panel_copy){(uint8_t *)panel, rows, false}, f, row_bytes);
}

void panel_extract(uint8_t *out, const uint8_t *panel, int row, const format *f, size_t from,
                   size_t to) {
    for (size_t block = from; block < to; block += (size_t)f->block_bytes) {
        for (int at = 0; at < f->block_bytes;) {
            bool is_half = at < f->head_bytes || at >= f->block_bytes - f->tail_bytes;
            int size = is_half ? 2 : 4;
            if (f->head_bytes == 1 && at == 0) size = 1;
            const uint8_t *field = panel + (block + (size_t)at) * PANEL_ROWS + (size_t)row * size;
            if (size == 4)
                memcpy(out, field, 4);
            else if (size == 2)
                memcpy(out, field, 2);
            else
                *out = *field;
            at += size;
            out += size;
        }
    }
}

#undef PANEL_INLINE
