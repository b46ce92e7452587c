// matrix.c: WMMA, which computes D = A B + C on matrices of 16 x 16.
//
// Lane n of the first 16 holds row n of A and column n of B, and the other lanes must repeat them.
// C and D lie row after row, 16 lanes each, across consecutive registers.
#include "report.h"
#include "wave.h"

enum { SIDE = 16 };

// The compilers do not vectorise the product by themselves.
typedef float half_row __attribute__((vector_size(SIDE / 2 * sizeof(float))));

typedef union matrix {
    float at[SIDE][SIDE];
    float flat[SIDE * SIDE];
    half_row halves[SIDE][2];
} matrix;

typedef struct matrix_row {
    const char *name;
    bool sums_halves; // C and D are f16, in the half of each word that op_sel names
} matrix_row;

// Rows k and k + 1 of the result have the low and high halves of register k / 2.
static void load_factor(wave *w, const operand *o, matrix *restrict m) {
    uint32_t words[SIDE / 2][SIDE];
    bool differs = false;
    for (size_t k = 0; k < SIDE / 2; k++) {
        const uint32_t *lanes = vgpr(w, o->index + (int)k);
        memcpy(words[k], lanes, sizeof words[k]);
        differs |= memcmp(lanes, lanes + SIDE, (size_t)(w->n_lanes - SIDE) * sizeof *lanes) != 0;
    }
    if (differs) report("the lanes of a matrix operand do not repeat each other");
    for (size_t k = 0; k < SIDE / 2; k++) {
        for (int n = 0; n < SIDE; n++) {
            m->at[2 * k][n] = from_half(words[k][n]);
            m->at[2 * k + 1][n] = from_half(words[k][n] >> 16);
        }
    }
}

static void load_sums(wave *w, const instruction *in, int shift, matrix *restrict m) {
    const operand *o = &in->operands[3];
    const uint32_t *words = vgpr(w, o->index);
    float *sums = m->flat;
    if (o->kind != VGPR)
        for (int n = 0; n < SIDE * SIDE; n++) sums[n] = float_of((uint32_t)o->value);
    else if (((const matrix_row *)in->row)->sums_halves)
        for (int n = 0; n < SIDE * SIDE; n++) sums[n] = from_half(words[n] >> shift);
    else
        memcpy(m, words, sizeof *m);
}

static void store_sums(wave *w, const instruction *in, int shift, const matrix *restrict m) {
    uint32_t *words = vgpr(w, in->operands[0].index);
    const float *sums = m->flat;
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
    for (int first = 0; first < SIDE; first += N_ROWS) {
        half_row rows[N_ROWS][2];
        for (int i = 0; i < 2 * N_ROWS; i++)
            rows[i / 2][i % 2] = sums->halves[first + i / 2][i % 2];
        for (int k = 0; k < SIDE; k++)
            for (int i = 0; i < 2 * N_ROWS; i++)
                rows[i / 2][i % 2] += a->at[k][first + i / 2] * b->halves[k][i % 2];
        for (int i = 0; i < 2 * N_ROWS; i++)
            sums->halves[first + i / 2][i % 2] = rows[i / 2][i % 2];
    }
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
