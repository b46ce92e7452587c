// remainders.c: more precise products for an encoder's first and last tokens, and short texts.
//
// BERT gives [CLS] and [SEP] a few activations that are 20 times the usual size, so the rest of
// their int8 groups keep only a few bits. That would be most of a short text's error in Q8_0. So
// what the rounding left over is quantized too, and its product is added: W x = W q + W (x - q).
#include "cpu/context.h"

enum { REMAINDERS_SHORT_TEXT = 8 }; // tokens, of which there are too few for errors to average out

// After the pooling, each row stands for a whole text.
static bool remainders_are_wanted(const cpu_job *j, int row) {
    if (j->op->outputs_only) return true;
    const struct row_place place = j->cpu->rows[row];
    const int n_rows = j->cpu->step->spans[place.span].n_rows;
    return n_rows <= REMAINDERS_SHORT_TEXT || place.position == 0 || place.position == n_rows - 1;
}

void cpu_load_remainders(const cpu_job *j, const operand *in, token_tile tile) {
    tile_remainders *r = &j->ws->remainders;
    r->n = 0;
    for (int t = 0; t < tile.n && in->groups; t++)
        if (remainders_are_wanted(j, tile.first + t)) r->tokens[r->n++] = t;
    for (int i = 0; i < r->n; i++) {
        const size_t row = (size_t)tile.first + (size_t)r->tokens[i];
        const activation_group *rounded = in->groups + row * in->group_stride;
        const float *x = job_row(j, j->op->in[0], (int)row);
        for (int g = 0; g < j->op->in[0].width / GROUP; g++, x += GROUP) {
            float rest[GROUP];
            for (int k = 0; k < GROUP; k++) rest[k] = rounded[g].values[k];
            j->kernels->blend(rest, -rounded[g].scale, x, 1, GROUP);
            j->kernels->quantize(&r->groups[g * r->n + i], rest, 1, in->rounding.headroom);
        }
    }
}

void cpu_add_remainders(const cpu_job *j, piece p, float *sums) {
    workspace *ws = j->ws;
    const tile_remainders *r = &ws->remainders;
    if (r->n == 0 || !p.matrix->format->code_bits) return;
    weight unbiased = *p.matrix;
    unbiased.bias = NULL;
    p.matrix = &unbiased;

    // The remainders take the place of the current tile for one product.
    const activation_group *tile_groups = ws->tile_groups;
    const size_t tile_group_stride = ws->tile_group_stride;
    ws->tile_groups = r->groups;
    ws->tile_group_stride = (size_t)r->n;
    cpu_multiply(j, p, NULL, r->n, ws->sums[1]);
    ws->tile_groups = tile_groups;
    ws->tile_group_stride = tile_group_stride;

    for (size_t i = 0; i < (size_t)r->n; i++)
        j->kernels->blend(sums + (size_t)r->tokens[i] * PANEL_ROWS, 1, ws->sums[1] + i * PANEL_ROWS,
                          1, PANEL_ROWS);
}
