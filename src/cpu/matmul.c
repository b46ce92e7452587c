// matmul.c: OP_MATMUL, for mat-vecs and GEMMs alike. A task is one panel times one tile of tokens.
#include "cpu/context.h"

static void matmul_prepare_row(const cpu_job *j, const operand *to, int row, float *floats) {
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
        j->kernels->quantize(to->groups + (size_t)row * to->group_stride, x, width / GROUP);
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
    const row_range rows = job_rows_to_prepare(j);
    for (int row = rows.first; row < rows.end; row++) {
        float *kept = result.floats + (size_t)row * result.float_stride;
        matmul_prepare_row(j, &result, row, wants_floats ? kept : j->ws->prepared.floats);
    }
    if (!j->op->norm && !j->op->gate) {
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

void cpu_load_tile(const cpu_job *j, const operand *in, token_tile tile, int n_in,
                   bool at_columns) {
    workspace *ws = j->ws;
    ws->tile_groups = ws->gathered;
    for (int t = 0; t < tile.n; t++) {
        size_t row = (size_t)(tile.choices ? tile.choices[t].row : tile.first + t);
        size_t column = tile.choices && at_columns ? (size_t)tile.choices[t].column : 0;
        ws->tile_floats[t] = in->floats + row * in->float_stride + column;
        if (!in->groups) continue;
        const activation_group *groups = in->groups + row * in->group_stride + column / GROUP;
        if (tile.n == 1)
            ws->tile_groups = groups; // one token's groups are already in the kernel's order
        else
            for (int g = 0; g < n_in / GROUP; g++) ws->gathered[g * tile.n + t] = groups[g];
    }
}

void cpu_multiply(const cpu_job *j, const weight *w, int expert, int panel, int n_tokens,
                  float *sums) {
    const float *bias = job_vector(j, w->bias);
    j->kernels->multiply(&(product){
        .format = w->format,
        .panel = cpu_panel(j, w, expert, panel),
        .bias = bias ? bias + (size_t)expert * (size_t)round_up(w->n_out, PANEL_ROWS) +
                           (size_t)panel * PANEL_ROWS
                     : NULL,
        .n_in = w->n_in,
        .n_tokens = n_tokens,
        .groups = j->ws->tile_groups,
        .floats = j->ws->tile_floats,
        .out = sums,
        .out_stride = PANEL_ROWS,
    });
}

// The softcap of logits: cap tanh(x / cap) = 2 cap sigmoid(2 x / cap) - cap
static void matmul_cap(const cpu_job *j, float *sums, float cap) {
    float tops[PANEL_ROWS];
    for (int i = 0; i < PANEL_ROWS; i++) tops[i] = 2 * cap;
    j->kernels->scale(sums, sums, 2 / cap, NULL, PANEL_ROWS);
    j->kernels->gate(sums, tops, sums, false, PANEL_ROWS);
    j->kernels->blend(sums, 1, tops, -0.5F, PANEL_ROWS);
}

static void matmul_store(const cpu_job *j, slice out, int panel, token_tile tile) {
    int column = panel * PANEL_ROWS, n = min_int(PANEL_ROWS, out.width - column);
    for (int t = 0; t < tile.n; t++) {
        float *row = job_row(j, out, tile.first + t);
        if (!row) continue; // only its hidden state is wanted
        float *to = row + column;
        prefetch_floats(to + PANEL_ROWS, PANEL_ROWS);
        float *sums = j->ws->sums[0] + (size_t)t * PANEL_ROWS;
        float cap = op_cap(j->cpu->config.plan, j->op);
        if (cap > 0) matmul_cap(j, sums, cap);
        if (j->op->adds)
            j->kernels->blend(to, 1, sums, 1, PANEL_ROWS);
        else if (n == PANEL_ROWS) // a constant size, so that the copy is inlined
            memcpy(to, sums, PANEL_ROWS * sizeof *to);
        else
            memcpy(to, sums, (size_t)n * sizeof *to);
    }
}

// MLA's absorb and restore, where each attention head has its own matrix. A task is one head and
// one tile, over all of this NUMA node's panels.
static void matmul_heads(const cpu_job *j, const operand *in) {
    const weight *w = j->op->matrices[0];
    panel_run run = job_panels(j, w);
    int size = cpu_tile_size(j->n_rows, 1), n_tiles = divide_up(j->n_rows, size);
    for_each_node_task (task, j->thread, w->n_experts * n_tiles) {
        int head = task / n_tiles, first = task % n_tiles * size;
        token_tile tile = {NULL, first, min_int(size, j->n_rows - first)};
        operand own = *in;
        own.floats += (size_t)head * (size_t)w->n_in;
        if (own.groups) own.groups += (size_t)head * (size_t)w->n_in / GROUP;
        cpu_load_tile(j, &own, tile, w->n_in, false);
        slice out = {j->op->out[0].buffer, j->op->out[0].first + head * w->n_out, w->n_out};
        for (int panel = run.first; panel < run.first + run.n; panel++) {
            cpu_multiply(j, w, head, panel, tile.n, j->ws->sums[0]);
            matmul_store(j, out, panel, tile);
        }
    }
}

// A NUMA node's panels of all the op's matrices form one list of tasks, so q, k and v need only one
// stage. If there are fewer panels than threads, the tiles get smaller, and a router's parts
// become separate tasks.
void cpu_matmul(const cpu_job *j) {
    const op *o = j->op;
    operand in;
    if (!cpu_prepare(j, o->matrices, o->n_matrices, &in)) return;
    panel_run runs[OP_MAX_SLICES] = {{0}};
    int n_panels = 0, loaded = -1;
    for (int i = 0; i < o->n_matrices; i++) {
        runs[i] = job_panels(j, o->matrices[i]);
        n_panels += runs[i].n;
    }
    if (n_panels == 0 || j->n_rows == 0) return;
    if (o->matrices[0]->n_experts > 1) {
        matmul_heads(j, &in);
        return;
    }
    // The threads for each panel. Only one takes a mapped panel, since each would have to pack it.
    int n_sharers = j->cpu->config.mapped ? 1 : j->thread->n_node_threads / n_panels;
    int size = cpu_tile_size(j->n_rows, n_sharers);
    bool is_router = cpu_is_router(o);
    bool by_part = is_router && j->n_rows <= FEW_ROWS && n_sharers > 1;
    int n_tasks = n_panels * (by_part ? ROUTER_PARTS : divide_up(j->n_rows, size));
    for_each_node_task (task, j->thread, n_tasks) {
        int first = by_part ? 0 : task / n_panels * size, panel = task % n_panels, i = 0;
        token_tile tile = {NULL, first, min_int(size, j->n_rows - first)};
        if (first != loaded) cpu_load_tile(j, &in, tile, o->in[0].width, false);
        loaded = first;
        for (; panel >= runs[i].n; i++) panel -= runs[i].n; // finds the matrix
        panel += runs[i].first;
        if (!is_router)
            cpu_multiply(j, o->matrices[i], 0, panel, tile.n, j->ws->sums[0]);
        else if (!by_part)
            cpu_route(j, i, panel, tile.n);
        else if (!cpu_route_part(j, i, panel, task / n_panels))
            continue;
        matmul_store(j, o->out[i], panel, tile);
    }
}
