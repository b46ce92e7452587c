// operand.c: turns an op's input rows into what the matmul kernels read.
#include "cpu/context.h"

// Floats are rounded if all the float matrices are BF16. A router's are not, since that could
// change its choice.
input_rounding cpu_input_rounding(const op *o, const weight *const *matrices, int n) {
    int headroom = 0, n_floats = 0, n_bf16 = 0;
    for (int i = 0; i < n; i++) {
        if (!matrices[i]) continue;
        const format *f = matrices[i]->format;
        headroom = max_int(headroom, kernel_headroom(f));
        n_floats += f->code_bits == 0;
        n_bf16 += f->id == FORMAT_BF16;
    }
    return (input_rounding){headroom, n_bf16 > 0 && n_bf16 == n_floats && !cpu_is_router(o)};
}

static void operand_prepare_row(const cpu_job *j, const operand *to, int row, float *floats) {
    const op *o = j->op;
    const float *x = job_row(j, o->in[0], row);
    int width = o->in[0].width;
    if (o->norm) {
        for (int at = 0; at < width; at += o->norm->n_out)
            job_rms_norm(j, floats + at, x + at, o->norm);
        x = floats;
    }
    if (o->gate) {
        j->kernels->gate(floats, x, job_row(j, o->in[1], row), o->gate == GATE_SILU,
                         round_up(width, SUM_LANES));
        x = floats;
    }
    if (to->groups)
        j->kernels->quantize(to->groups + (size_t)row * to->group_stride, x, width / GROUP,
                             to->rounding.headroom);
    if (to->rounding.is_bf16) j->kernels->round_to_bf16(floats, x, round_up(width, SUM_LANES));
}

bool cpu_prepare(const cpu_job *j, const weight *const *matrices, int n_matrices,
                 operand *prepared) {
    bool few = j->n_rows <= FEW_ROWS, wants_floats = false, wants_groups = false;
    for (int i = 0; i < n_matrices; i++) {
        if (!matrices[i]) continue;
        if (matrices[i]->format->code_bits)
            wants_groups = true;
        else
            wants_floats = true;
    }
    operand result = few ? j->ws->prepared : j->cpu->prepared;
    if (!wants_groups) result.groups = NULL;
    result.rounding = job_rounding(j, matrices, n_matrices);
    const row_range rows = job_rows_to_prepare(j);
    for (int row = rows.first; row < rows.end; row++) {
        float *kept = result.floats + (size_t)row * result.float_stride;
        operand_prepare_row(j, &result, row, wants_floats ? kept : j->ws->prepared.floats);
    }
    if (!j->op->norm && !j->op->gate && !result.rounding.is_bf16) {
        result.floats = job_row(j, j->op->in[0], 0);
        result.float_stride = j->cpu->strides[j->op->in[0].buffer];
    }
    *prepared = result;
    j->thread->has_next_stage = !few && j->thread->stage == 0;
    return !j->thread->has_next_stage;
}

int cpu_tile_size(int n, int n_tiles) {
    return round_up(divide_up(n, max_int(divide_up(n, TILE_TOKENS), n_tiles)), 4);
}

INFER_HOT void cpu_load_tile(const cpu_job *j, const operand *in, token_tile tile, int n_in) {
    workspace *ws = j->ws;
    ws->tile_rounding = in->rounding;
    ws->tile_groups = ws->gathered;
    ws->tile_group_stride = (size_t)tile.n;
    for (int t = 0; t < tile.n; t++) {
        const size_t row = (size_t)(tile.choices ? tile.choices[t].row : tile.first + t);
        ws->tile_floats[t] = in->floats + row * in->float_stride;
        if (!in->groups) continue;
        const activation_group *groups = in->groups + row * in->group_stride;
        if (tile.n == 1)
            ws->tile_groups = groups; // one token's groups are already in the kernel's order
        else
            for (int g = 0; g < n_in / GROUP; g++) ws->gathered[g * tile.n + t] = groups[g];
    }
}
