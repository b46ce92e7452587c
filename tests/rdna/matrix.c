// matrix.c: WMMA, which computes D = A B + C on matrices of 16 x 16.
//
// Lane n of the first 16 holds row n of A and column n of B, and the other lanes must repeat them.
// C and D lie row after row, 16 lanes each, across consecutive registers.
#include "report.h"
#include "wave.h"

enum { SIDE = 16 };

typedef struct matrix {
    _Alignas(32) float at[SIDE][SIDE];
} matrix;

typedef struct matrix_row {
    const char *name;
    bool sums_halves; // C and D are f16, in the half of each word that op_sel names
} matrix_row;

// Returns the halves with the index that is summed over first.
static void load_factor(wave *w, const operand *o, matrix *restrict m) {
    uint32_t differences = 0;
    for (size_t k = 0; k < SIDE / 2; k++) {
        const uint32_t *words = vgpr(w, o->index + (int)k);
        for (int n = 0; n < SIDE; n++) {
            m->at[2 * k][n] = from_half(words[n]);
            m->at[2 * k + 1][n] = from_half(words[n] >> 16);
        }
        for (int first = SIDE; first < w->n_lanes; first += SIDE)
            for (int n = 0; n < SIDE; n++) differences |= words[n] ^ words[first + n];
    }
    if (differences) report("the lanes of a matrix operand do not repeat each other");
}

static void load_sums(wave *w, const instruction *in, int shift, matrix *restrict m) {
    const operand *o = &in->operands[3];
    const uint32_t *words = vgpr(w, o->index);
    float *sums = &m->at[0][0];
    if (o->kind != VGPR)
        for (int n = 0; n < SIDE * SIDE; n++) sums[n] = float_of((uint32_t)o->value);
    else if (((const matrix_row *)in->row)->sums_halves)
        for (int n = 0; n < SIDE * SIDE; n++) sums[n] = from_half(words[n] >> shift);
    else
        memcpy(m, words, sizeof *m);
}

static void store_sums(wave *w, const instruction *in, int shift, const matrix *restrict m) {
    uint32_t *words = vgpr(w, in->operands[0].index);
    const float *sums = &m->at[0][0];
    if (!((const matrix_row *)in->row)->sums_halves) {
        memcpy(words, m, sizeof *m);
        return;
    }
    for (int n = 0; n < SIDE * SIDE; n++)
        words[n] = (words[n] & ~(0xffffU << shift)) | to_half(sums[n], false) << shift;
}

// Four rows at a time keep the CPU's multipliers busy.
static void multiply(matrix *restrict sums, const matrix *a, const matrix *b) {
    enum { N_ROWS = 4 };
    for (int first = 0; first < SIDE; first += N_ROWS)
        for (int k = 0; k < SIDE; k++)
            for (int row = first; row < first + N_ROWS; row++)
                for (int n = 0; n < SIDE; n++)
                    sums->at[row][n] = fmaf(a->at[k][row], b->at[k][n], sums->at[row][n]);
}

static void run(wave *w, const instruction *in) {
    const int shift = in->words[0] >> 13 & 1 ? 16 : 0;
    matrix a, b, sums;
    if (read_mask(w, EXEC) != all_lanes(w)) report("a matrix product has inactive lanes");
    load_factor(w, &in->operands[1], &a);
    load_factor(w, &in->operands[2], &b);
    load_sums(w, in, shift, &sums);
    multiply(&sums, &a, &b);
    store_sums(w, in, shift, &sums);
}

static const matrix_row rows[] = {
    {"v_wmma_f32_16x16x16_f16", false},
    {"v_wmma_f16_16x16x16_f16", true},
};

bool matrix_bind(instruction *in) {
    const bool negates = in->words[1] >> 29 || in->words[0] >> 8 & 7;
    for (size_t i = 0; i < LENGTH_OF(rows) && !negates; i++) {
        if (strcmp(rows[i].name, in->name) != 0) continue;
        in->run = run;
        in->row = &rows[i];
        in->unit = UNIT_MATRIX;
        return true;
    }
    return false;
}
