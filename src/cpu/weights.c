// weights.c: hands out the weights' panels and the embedding's rows. load_weights.c has stored most
// of them. A mapped matrix is packed into a thread's staging area each time that it is used.
#include "cpu/context.h"

uint8_t *cpu_stored_panel(const cpu *c, const weight *w, int expert, int panel) {
    const weight_part *part = cpu_parts(c, w);
    while (panel >= part->panels.first + part->panels.n) part++;
    size_t index = (size_t)expert * (size_t)part->panels.n + (size_t)(panel - part->panels.first);
    return part->data ? part->data + index * cpu_panel_bytes(w) : NULL;
}

const uint8_t *cpu_panel(const cpu_job *j, const weight *w, int expert, int panel) {
    const uint8_t *packed = cpu_stored_panel(j->cpu, w, expert, panel);
    if (packed) return packed;
    const uint8_t *rows[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) {
        int row = min_int(panel * PANEL_ROWS + r, w->n_out - 1);
        rows[r] = w->tensor->file->memory + weight_row_offset(w, expert, row);
    }
    panel_pack(j->ws->staging, rows, w->format, weight_row_bytes(w));
    return j->ws->staging;
}

_Static_assert((int)EXPERT_STORE_ROWS == (int)PANEL_ROWS, "a GPU reads one panel at a time");

void cpu_read_rows(void *user, const weight *w, int expert, int first, uint8_t *rows,
                   size_t stride) {
    const uint8_t *packed = cpu_stored_panel(user, w, expert, first / PANEL_ROWS);
    uint8_t *to[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) to[r] = rows + (size_t)r * stride;
    if (packed) {
        panel_unpack(to, packed, w->format, weight_row_bytes(w));
        return;
    }
    for (int r = 0; r < PANEL_ROWS; r++) {
        const uint64_t offset = weight_row_offset(w, expert, min_int(first + r, w->n_out - 1));
        memcpy(to[r], w->tensor->file->memory + offset, weight_row_bytes(w));
    }
}

static const uint8_t *weights_row(const cpu_job *j, const weight *w, int row) {
    const uint8_t *data = cpu_stored_panel(j->cpu, w, 0, row / PANEL_ROWS);
    if (!data) return w->tensor->file->memory + weight_row_offset(w, 0, row);
    if (w->role == WEIGHT_TABLE) return data + (size_t)(row % PANEL_ROWS) * weight_row_bytes(w);
    panel_extract(j->ws->staging, data, row % PANEL_ROWS, w->format, 0, weight_row_bytes(w));
    return j->ws->staging;
}

// x += a row of a table. The scratch is as wide as x, for the LayerNorm that follows.
static void weights_add_row(const cpu_job *j, float *x, const weight *table, int row) {
    float *values = j->ws->prepared.floats;
    format_to_floats(table->format, weights_row(j, table, row), values, table->n_in);
    j->kernels->combine(x, (const float *[]){x, values}, (const float[]){1, 1}, 2, table->n_in);
}

void cpu_embed(const cpu_job *j) {
    const weight *table = j->op->block->vocabulary;
    const encoder_parts *e = &j->cpu->net->encoder;
    int n_carried = j->cpu->config.plan->widths[BUFFER_RESIDUAL];
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        float *x = job_row(j, j->op->out[0], row);
        format_to_floats(table->format, weights_row(j, table, j->cpu->step->tokens[row]), x,
                         table->n_in);
        memset(x + table->n_in, 0, (size_t)(n_carried - table->n_in) * sizeof *x);
        j->kernels->scale(x, x, j->cpu->net->embedding_scale, NULL,
                          round_up(table->n_in, SUM_LANES));
        if (e->token_types) weights_add_row(j, x, e->token_types, j->cpu->step->token_types[row]);
        if (e->positions) weights_add_row(j, x, e->positions, j->cpu->rows[row].position);
        if (j->op->out[1].width) *job_row(j, j->op->out[1], row) = (float)j->cpu->step->tokens[row];
    }
}
