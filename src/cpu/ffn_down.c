// ffn_down.c: OP_FFN_DOWN, the second half of an MoE block. Each expert's down projection
// is weighted and added to the output, in order of expert.
//
// A task usually owns a strip of the output's columns, so the order of the sum is fixed and no
// second pass is needed. If the strips do not give each thread two tasks, the rows are cut into
// bands too. Decode on many threads has a task for each piece of each expert instead.
#include "cpu/context.h"

// How a node's work is cut. Tasks are numbered by strip and then band, or by panel and then piece.
typedef struct ffn_down_tasks {
    panel_run panels;
    int n_strips, n_bands;
    int n_pieces; // of a panel: each part of each tile's matrix; 0: the tasks are strips
    int n;
} ffn_down_tasks;

// The tokens of an expert's tile that are being multiplied, and where their results go.
typedef struct ffn_down_rows {
    float *outputs[TILE_TOKENS], weights[TILE_TOKENS];
    int n;
} ffn_down_rows;

static piece ffn_down_piece(const expert_tile *tile, int panel, int part) {
    return (piece){tile->branch->down, tile->expert, panel, part};
}

// Makes the tokens of a tile that are in these rows the current tile. A tile's rows ascend.
static void ffn_down_load(const cpu_job *j, const expert_tile *tile, row_range rows,
                          ffn_down_rows *to) {
    workspace *ws = j->ws;
    const expert_choice *first = tile->tokens.choices, *end = first + tile->tokens.n;
    while (first < end && first->row < rows.first) first++;
    while (first < end && end[-1].row >= rows.end) end--;
    to->n = (int)(end - first);
    ws->tile_groups = j->cpu->activations + tile->first_group + (first - tile->tokens.choices);
    ws->tile_group_stride = (size_t)tile->tokens.n;
    ws->tile_rounding = job_rounding(j, &tile->branch->down, 1);
    for (int t = 0; t < to->n; t++) {
        ws->tile_floats[t] = job_row(j, j->op->in[0], first[t].row) + first[t].column;
        to->outputs[t] = job_row(j, j->op->out[0], first[t].row);
        to->weights[t] = first[t].weight;
    }
}

static void ffn_down_add(const cpu_job *j, const ffn_down_rows *rows, int panel) {
    j->kernels->add_to_rows(rows->outputs, (size_t)panel * PANEL_ROWS, j->ws->sums[0],
                            rows->weights, rows->n);
}

// Zeroes a part of the output, unless the op adds to it.
static void ffn_down_clear(const cpu_job *j, panel_run strip, row_range rows) {
    if (j->op->adds) return;
    for (int row = rows.first; row < rows.end; row++)
        memset(job_row(j, j->op->out[0], row) + (size_t)strip.first * PANEL_ROWS, 0,
               (size_t)strip.n * PANEL_ROWS * sizeof(float));
}

// ---- By strip

static panel_run ffn_down_strip(const ffn_down_tasks *tasks, int task) {
    const int strip = task / tasks->n_bands, n = tasks->panels.n;
    const int first = n * strip / tasks->n_strips, end = n * (strip + 1) / tasks->n_strips;
    return (panel_run){tasks->panels.first + first, end - first};
}

// `last` is where the thread will read after this task.
static void ffn_down_by_strip(const cpu_job *j, const ffn_down_tasks *tasks, int task,
                              const uint8_t *last) {
    const panel_run strip = ffn_down_strip(tasks, task);
    const int band = task % tasks->n_bands, end = strip.first + strip.n;
    const row_range band_rows = {j->n_rows * band / tasks->n_bands,
                                 j->n_rows * (band + 1) / tasks->n_bands};
    const expert_tile *end_tile = j->ws->tiles + j->ws->n_tiles;
    ffn_down_rows rows;
    ffn_down_clear(j, strip, band_rows);
    for (const expert_tile *tile = j->ws->tiles; tile < end_tile; tile++) {
        ffn_down_load(j, tile, band_rows, &rows);
        for (int panel = strip.first; panel < end && rows.n > 0; panel++) {
            const uint8_t *next = last;
            if (panel + 1 < end)
                next = cpu_piece_start(j, ffn_down_piece(tile, panel + 1, 0));
            else if (tile + 1 < end_tile)
                next = cpu_piece_start(j, ffn_down_piece(tile + 1, strip.first, 0));
            cpu_multiply(j, ffn_down_piece(tile, panel, ALL_PARTS), next, rows.n, j->ws->sums[0]);
            ffn_down_add(j, &rows, panel);
        }
    }
}

// ---- By piece

static int ffn_down_n_parts(const cpu_job *j, const expert_tile *tile) {
    return cpu_n_parts(j, tile->branch->down);
}

// Returns the task's tile, and sets its piece.
static const expert_tile *ffn_down_find_piece(const cpu_job *j, const ffn_down_tasks *tasks,
                                              int task, piece *p) {
    const expert_tile *tile = j->ws->tiles;
    int part = task % tasks->n_pieces;
    for (; part >= ffn_down_n_parts(j, tile); tile++) part -= ffn_down_n_parts(j, tile);
    *p = ffn_down_piece(tile, tasks->panels.first + task / tasks->n_pieces, part);
    return tile;
}

static void ffn_down_by_piece(const cpu_job *j, const ffn_down_tasks *tasks, int task,
                              const uint8_t *next) {
    const row_range all = {0, j->n_rows};
    piece p;
    ffn_down_rows rows;
    ffn_down_load(j, ffn_down_find_piece(j, tasks, task, &p), all, &rows);
    cpu_multiply(j, p, next, rows.n, cpu_shared_sums(j, task)->sums);
    shared_sums *first = cpu_shared_sums(j, task - task % tasks->n_pieces);
    if (!cpu_finish_piece(first, tasks->n_pieces)) return;

    const shared_sums *parts = first;
    ffn_down_clear(j, (panel_run){p.panel, 1}, all);
    for (const expert_tile *tile = j->ws->tiles; tile < j->ws->tiles + j->ws->n_tiles; tile++) {
        ffn_down_load(j, tile, all, &rows);
        parts = cpu_add_parts(j, parts, ffn_down_n_parts(j, tile), rows.n, j->ws->sums[0]);
        ffn_down_add(j, &rows, p.panel);
    }
}

// ---- The op

static ffn_down_tasks ffn_down_cut(const cpu_job *j) {
    ffn_down_tasks tasks = {.panels = job_panels(j, j->op->feed_forward->routed.down)};
    const int n_panels = tasks.panels.n, wanted = 2 * j->thread->n_node_threads;
    if (n_panels == 0 || j->n_rows == 0) return tasks;
    int n_pieces = 0;
    for (int i = 0; i < j->ws->n_tiles; i++) n_pieces += ffn_down_n_parts(j, &j->ws->tiles[i]);
    if (cpu_shares_pieces(j, n_panels, n_panels * n_pieces)) {
        tasks.n_pieces = n_pieces;
        tasks.n = n_panels * n_pieces;
    } else {
        tasks.n_strips = min_int(n_panels, wanted);
        tasks.n_bands = min_int(divide_up(wanted, tasks.n_strips), j->n_rows);
        tasks.n = tasks.n_strips * tasks.n_bands;
    }
    return tasks;
}

static const uint8_t *ffn_down_task_start(const cpu_job *j, const ffn_down_tasks *tasks, int task) {
    piece p;
    if (tasks->n_pieces)
        ffn_down_find_piece(j, tasks, task, &p);
    else
        p = ffn_down_piece(j->ws->tiles, ffn_down_strip(tasks, task).first, 0);
    return cpu_piece_start(j, p);
}

const uint8_t *cpu_ffn_down_start(const cpu_job *j) {
    const ffn_down_tasks tasks = ffn_down_cut(j);
    const int first = pool_node_share(j->thread, 0, tasks.n);
    return first < pool_node_share(j->thread, 1, tasks.n) ? ffn_down_task_start(j, &tasks, first)
                                                          : NULL;
}

void cpu_ffn_down(const cpu_job *j) {
    const ffn_down_tasks tasks = ffn_down_cut(j);
    if (tasks.n == 0) return;
    for_each_node_task (task, j->thread, tasks.n) {
        const uint8_t *next = cpu_takes_next_task(j, task, tasks.n)
                                  ? ffn_down_task_start(j, &tasks, task + 1)
                                  : cpu_next_op_start(j);
        if (tasks.n_pieces)
            ffn_down_by_piece(j, &tasks, task, next);
        else
            ffn_down_by_strip(j, &tasks, task, next);
    }
}
