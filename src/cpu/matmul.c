// matmul.c: OP_MATMUL, for mat-vecs and GEMMs alike. A task is one panel times one tile of tokens,
// or one part of that. A NUMA node's panels of all the op's matrices form one list of tasks, so q,
// k and v need only one stage.
#include "cpu/context.h"

// How a node's work is cut. Tasks are numbered by tile, then panel, then part.
typedef struct matmul_tasks {
    panel_run runs[OP_MAX_SLICES];
    int n_panels, tile_size;
    int n_parts; // 1: a task has all of a panel's parts
    int n;
} matmul_tasks;

typedef struct matmul_task {
    piece piece;
    slice out;
    token_tile tile;
} matmul_task;

INFER_HOT static void matmul_store(const cpu_job *j, slice out, int panel, token_tile tile) {
    const int column = panel * PANEL_ROWS, n = min_int(PANEL_ROWS, out.width - column);
    const float cap = op_cap(j->cpu->config.plan, j->op);
    if (j->op->function == FUNCTION_GELU) j->kernels->gelu(j->ws->sums[0], tile.n * PANEL_ROWS);
    for (int t = 0; t < tile.n; t++) {
        float *row = job_row(j, out, tile.first + t);
        if (!row) continue; // only its hidden state is wanted
        float *to = row + column;
        prefetch_floats(to + PANEL_ROWS, PANEL_ROWS);
        float *sums = j->ws->sums[0] + (size_t)t * PANEL_ROWS;
        if (cap > 0) cpu_softcap(j, sums, cap, PANEL_ROWS);
        if (j->op->adds)
            j->kernels->blend(to, 1, sums, 1, PANEL_ROWS);
        else if (n == PANEL_ROWS) // a constant size, so that the copy is inlined
            memcpy(to, sums, PANEL_ROWS * sizeof *to);
        else
            memcpy(to, sums, (size_t)n * sizeof *to);
    }
}

// MLA's absorb and restore, where each attention head has its own matrix. A task is one head and
// one tile, over this NUMA node's panels or, if that would leave threads idle, a strip of them.
static void matmul_heads(const cpu_job *j, const operand *in) {
    const weight *w = j->op->matrices[0];
    const panel_run all = job_panels(j, w);
    const int size = cpu_tile_size(j->n_rows, 1), n_tiles = divide_up(j->n_rows, size);
    const int n_whole = w->n_experts * n_tiles;
    const int n_strips = min_int(divide_up(4 * j->thread->n_node_threads, n_whole), all.n);
    for_each_node_task (task, j->thread, n_whole * n_strips) {
        const int head = task / n_strips / n_tiles, first = task / n_strips % n_tiles * size;
        const int strip = task % n_strips, start = all.n * strip / n_strips;
        const panel_run run = {all.first + start, all.n * (strip + 1) / n_strips - start};
        token_tile tile = {NULL, first, min_int(size, j->n_rows - first)};
        operand own = *in;
        own.floats += (size_t)head * (size_t)w->n_in;
        if (own.groups) own.groups += (size_t)head * (size_t)w->n_in / GROUP;
        cpu_load_tile(j, &own, tile, w->n_in);
        slice out = {j->op->out[0].buffer, j->op->out[0].first + head * w->n_out, w->n_out};
        for (int panel = run.first; panel < run.first + run.n; panel++) {
            const bool is_last = panel + 1 == all.first + all.n;
            const piece next = {w, min_int(head + is_last, w->n_experts - 1),
                                is_last ? all.first : panel + 1, 0};
            cpu_multiply(j, (piece){w, head, panel, ALL_PARTS}, cpu_piece_start(j, next), tile.n,
                         j->ws->sums[0]);
            matmul_store(j, out, panel, tile);
        }
    }
}

// If there are fewer panels than threads, the tiles get smaller. Only one thread takes a mapped
// panel, since each would have to pack it.
static matmul_tasks matmul_cut(const cpu_job *j) {
    const op *o = j->op;
    matmul_tasks tasks = {0};
    for (int i = 0; i < o->n_matrices; i++) {
        tasks.runs[i] = job_panels(j, o->matrices[i]);
        tasks.n_panels += tasks.runs[i].n;
    }
    if (tasks.n_panels == 0 || j->n_rows == 0) return tasks;
    const int n_sharers = j->cpu->config.mapped ? 1 : j->thread->n_node_threads / tasks.n_panels;
    const int n_parts = cpu_n_parts(j, o->matrices[0]);
    tasks.tile_size = cpu_tile_size(j->n_rows, n_sharers);
    tasks.n_parts = cpu_shares_pieces(j, tasks.n_panels, tasks.n_panels * n_parts) ? n_parts : 1;
    tasks.n = divide_up(j->n_rows, tasks.tile_size) * tasks.n_panels * tasks.n_parts;
    return tasks;
}

static matmul_task matmul_find_task(const cpu_job *j, const matmul_tasks *tasks, int index) {
    int part = ALL_PARTS, panel = index, first_row = 0, i = 0;
    if (tasks->n_parts > 1) {
        part = index % tasks->n_parts;
        panel = index / tasks->n_parts;
    }
    if (panel >= tasks->n_panels) {
        first_row = panel / tasks->n_panels * tasks->tile_size;
        panel %= tasks->n_panels;
    }
    for (; panel >= tasks->runs[i].n; i++) panel -= tasks->runs[i].n; // finds the matrix
    return (matmul_task){{j->op->matrices[i], 0, tasks->runs[i].first + panel, part},
                         j->op->out[i],
                         {NULL, first_row, min_int(tasks->tile_size, j->n_rows - first_row)}};
}

static const uint8_t *matmul_task_start(const cpu_job *j, const matmul_tasks *tasks, int index) {
    return cpu_piece_start(j, matmul_find_task(j, tasks, index).piece);
}

const uint8_t *cpu_matmul_start(const cpu_job *j) {
    const matmul_tasks tasks = matmul_cut(j);
    const int first = pool_node_share(j->thread, 0, tasks.n);
    if (j->op->matrices[0]->n_experts > 1 || first == pool_node_share(j->thread, 1, tasks.n))
        return NULL;
    return matmul_task_start(j, &tasks, first);
}

void cpu_matmul(const cpu_job *j) {
    const op *o = j->op;
    operand in;
    if (!cpu_prepare(j, o->matrices, o->n_matrices, &in)) return;
    const matmul_tasks tasks = matmul_cut(j);
    if (tasks.n == 0) return;
    if (WITH_LARGE_MODELS && o->matrices[0]->n_experts > 1) {
        matmul_heads(j, &in);
        return;
    }
    const bool is_encoder = j->cpu->net->is_encoder;
    int loaded = -1;
    for_each_node_task (index, j->thread, tasks.n) {
        const matmul_task task = matmul_find_task(j, &tasks, index);
        const uint8_t *next = cpu_takes_next_task(j, index, tasks.n)
                                  ? matmul_task_start(j, &tasks, index + 1)
                                  : cpu_next_op_start(j);
        if (task.tile.first != loaded) {
            cpu_load_tile(j, &in, task.tile, o->in[0].width);
            if (is_encoder) cpu_load_remainders(j, &in, task.tile);
        }
        loaded = task.tile.first;
        if (task.piece.part == ALL_PARTS) {
            cpu_multiply(j, task.piece, next, task.tile.n, j->ws->sums[0]);
        } else {
            shared_sums *parts = cpu_shared_sums(j, index - task.piece.part);
            cpu_multiply(j, task.piece, next, task.tile.n, parts[task.piece.part].sums);
            if (!cpu_finish_piece(parts, tasks.n_parts)) continue;
            cpu_add_parts(j, parts, tasks.n_parts, task.tile.n, j->ws->sums[0]);
        }
        if (is_encoder)
            cpu_add_remainders(j, (piece){task.piece.matrix, 0, task.piece.panel, ALL_PARTS},
                               j->ws->sums[0]);
        matmul_store(j, task.out, task.piece.panel, task.tile);
    }
}
