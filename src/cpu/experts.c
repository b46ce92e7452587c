// experts.c: feed-forward blocks. Tokens are sorted by expert, so each expert is read once for all
// the tokens that chose it. The dense branch is one more expert, which every token chooses.
#include "cpu/context.h"

static int experts_per_row(const feed_forward *f) { return f->n_used + (f->dense.up != NULL); }

// The router's scores are every thread's to read, so they are scaled into `scores`.
static void experts_find_scores(const cpu_job *j, const feed_forward *f, int row, float *scores) {
    int n = round_up(f->n_experts, SUM_LANES);
    j->kernels->scale(scores, job_row(j, j->op->in[2], row), f->score_scale, NULL, n);
    float ones[GROUP];
    for (int i = 0; i < GROUP; i++) ones[i] = 1;
    for (int i = 0; i < n && f->has_sigmoid; i += SUM_LANES)
        j->kernels->gate(scores + i, ones, scores + i, false, SUM_LANES);
}

// A softmax that is renormalised over the chosen experts is a softmax of their scores alone.
static void experts_choose(const cpu_job *j, const feed_forward *f, int row,
                           expert_choice *chosen) {
    const float *bias = job_vector(j, f->choice_bias), *scales = job_vector(j, f->expert_scales);
    float *scores = j->ws->scores, sum = 0;
    experts_find_scores(j, f, row, scores);
    for (int expert = 0, n = 0; expert < f->n_experts; expert++) {
        float score = bias ? scores[expert] + bias[expert] : scores[expert];
        if (n == f->n_used && !(score > chosen[n - 1].weight)) continue;
        int at = n < f->n_used ? n++ : n - 1;
        for (; at > 0 && score > chosen[at - 1].weight; at--) chosen[at] = chosen[at - 1];
        chosen[at] = (expert_choice){.row = row, .expert = expert, .weight = score};
    }
    for (expert_choice *c = chosen; c < chosen + f->n_used; c++)
        sum += c->weight = f->has_sigmoid ? scores[c->expert]
                                          : exponential(scores[c->expert] - scores[chosen->expert]);
    for (int i = 0; i < f->n_used; i++) {
        chosen[i].weight *=
            f->routed_scale / fmaxf(sum, 0x1p-14F) * (scales ? scales[chosen[i].expert] : 1);
        chosen[i].column = plan_expert_column(f, i);
    }
    if (!f->dense.up) return;
    float gate = f->dense_gate ? times_sigmoid(1, *job_row(j, j->op->in[3], row)) : 1;
    chosen[f->n_used] = (expert_choice){.row = row, .expert = f->n_experts, .weight = gate};
}

// A counting sort into tiles. It is so quick that each thread makes its own.
static void experts_sort(workspace *ws, const expert_choice *choices, int n_choices,
                         int n_experts) {
    int *ends = ws->expert_ends;
    memset(ends, 0, ((size_t)n_experts + 2) * sizeof *ends);
    for (int i = 0; i < n_choices; i++) ends[choices[i].expert + 1]++;
    for (int e = 0; e < n_experts; e++) ends[e + 1] += ends[e];
    for (int i = 0; i < n_choices; i++) ws->sorted[ends[choices[i].expert]++] = choices[i];
    ws->n_tiles = 0;
    for (int e = 0, first = 0; e <= n_experts; first = ends[e++]) {
        ws->n_routed_tiles = ws->n_tiles;
        int n = ends[e] - first, size = n ? cpu_tile_size(n, 1) : 0;
        for (int at = 0; at < n; at += size)
            ws->tiles[ws->n_tiles++] =
                (token_tile){ws->sorted + first + at, at, min_int(size, n - at)};
    }
}

// Leaves x and y such that x sigmoid(y) is the activation.
static void experts_activate(activation kind, float *restrict gates, float *restrict values) {
    for (int i = 0; i < PANEL_ROWS && kind == ACTIVATION_GELU; i++) {
        float g = gates[i];
        values[i] *= g;
        gates[i] = (float)((double)g * g + 22.3638602) * g * 0.0713548163F;
    }
    for (int i = 0; i < PANEL_ROWS && kind == ACTIVATION_CLAMPED; i++) {
        float g = gates[i] > 7 ? 7 : gates[i], u = values[i] > 7 ? 7 : values[i];
        values[i] = g * ((u < -7 ? -7 : u) + 1);
        gates[i] = 1.702F * g;
    }
}

static void experts_expand_panel(const cpu_job *j, const glu *g, int expert, int panel,
                                 token_tile tile) {
    float *gates = j->ws->sums[0], *values = j->ws->sums[1];
    cpu_multiply(j, g->gate, expert, panel, tile.n, gates);
    cpu_multiply(j, g->up, expert, panel, tile.n, values);
    for (int t = 0; t < tile.n; t++, gates += PANEL_ROWS, values += PANEL_ROWS) {
        float *out = job_row(j, j->op->out[0], tile.choices[t].row) + tile.choices[t].column;
        prefetch_floats(out + (size_t)(panel + 1) * PANEL_ROWS, PANEL_ROWS);
        activation kind = j->op->feed_forward->activation;
        experts_activate(kind, gates, values);
        j->kernels->gate(out + (size_t)panel * PANEL_ROWS, values, gates, kind == ACTIVATION_SILU,
                         PANEL_ROWS);
    }
}

void cpu_expand(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    workspace *ws = j->ws;
    bool few = j->n_rows <= FEW_ROWS;
    expert_choice *choices = few ? ws->choices : j->cpu->choices;
    int first = few ? 0 : job_first_row(j, 0), end = few ? j->n_rows : job_first_row(j, 1);
    for (int row = first; row < end; row++)
        experts_choose(j, f, row, choices + (size_t)row * (size_t)experts_per_row(f));
    const weight *const matrices[] = {f->dense.gate, f->dense.up, f->routed.gate, f->routed.up};
    operand in = cpu_prepare(j, matrices, COUNT_OF(matrices)); // its barrier covers the choices too
    experts_sort(ws, choices, j->n_rows * experts_per_row(f), f->n_experts);

    const panel_run runs[] = {job_panels(j, f->dense.up), job_panels(j, f->routed.up)};
    int n_routed = ws->n_routed_tiles * runs[1].n, loaded = -1;
    int n_dense = (ws->n_tiles - ws->n_routed_tiles) * runs[0].n;
    for (int task; (task = pool_next_in_node(j->thread, n_routed + n_dense)) >= 0;) {
        bool routed = task < n_routed;
        int within = routed ? task : task - n_routed, n_panels = max_int(runs[routed].n, 1);
        int index = (routed ? 0 : ws->n_routed_tiles) + within / n_panels;
        token_tile tile = ws->tiles[index];
        if (index != loaded) cpu_load_tile(j, &in, tile, j->op->in[0].width, false);
        loaded = index;
        experts_expand_panel(j, routed ? &f->routed : &f->dense, routed ? tile.choices->expert : 0,
                             runs[routed].first + within % n_panels, tile);
    }
}

// Adds every expert in turn to panels [first, end) of rows [from, to).
static void experts_combine_block(const cpu_job *j, const operand *in, int first, int end, int from,
                                  int to) {
    const feed_forward *f = j->op->feed_forward;
    const workspace *ws = j->ws;
    for (int row = from; row < to && !j->op->adds; row++)
        memset(job_row(j, j->op->out[0], row) + (size_t)first * PANEL_ROWS, 0,
               (size_t)(end - first) * PANEL_ROWS * sizeof(float));
    for (int i = 0; i < ws->n_tiles; i++) {
        token_tile tile = ws->tiles[i]; // its rows ascend
        while (tile.n > 0 && tile.choices->row < from) tile.choices++, tile.n--;
        while (tile.n > 0 && tile.choices[tile.n - 1].row >= to) tile.n--;
        if (tile.n == 0) continue;
        bool routed = i < ws->n_routed_tiles;
        const weight *down = routed ? f->routed.down : f->dense.down;
        operand used = *in;
        if (!down->format->code_bits) used.groups = NULL;
        cpu_load_tile(j, &used, tile, down->n_in, true);
        for (int p = first; p < end; p++) {
            cpu_multiply(j, down, routed ? tile.choices->expert : 0, p, tile.n, ws->sums[0]);
            for (int t = 0; t < tile.n; t++) {
                float *out = job_row(j, j->op->out[0], tile.choices[t].row);
                prefetch_floats(out + (size_t)(p + 1) * PANEL_ROWS, PANEL_ROWS);
                j->kernels->blend(out + (size_t)p * PANEL_ROWS, 1,
                                  ws->sums[0] + (size_t)t * PANEL_ROWS, tile.choices[t].weight,
                                  PANEL_ROWS);
            }
        }
    }
}

// A task owns some columns of the residual, so the order of the sum is fixed and no second pass is
// needed. If the columns do not give each thread two tasks, the rows are cut into bands too.
void cpu_combine(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    const weight *const matrices[] = {f->dense.down, f->routed.down};
    operand in = cpu_prepare(j, matrices, COUNT_OF(matrices));
    panel_run run = job_panels(j, f->routed.down);
    if (run.n == 0) return;
    int wanted = 2 * j->thread->n_node_threads, n_strips = min_int(run.n, wanted);
    int n_bands = min_int(divide_up(wanted, n_strips), j->n_rows);
    for (int task; (task = pool_next_in_node(j->thread, n_strips * n_bands)) >= 0;) {
        int strip = task / n_bands, band = task % n_bands;
        experts_combine_block(j, &in, run.first + run.n * strip / n_strips,
                              run.first + run.n * (strip + 1) / n_strips,
                              j->n_rows * band / n_bands, j->n_rows * (band + 1) / n_bands);
    }
}

uint64_t cpu_routing(const cpu *c) {
    const workspace *ws = c->workspaces;
    uint64_t sum = 0;
    for (const token_tile *t = ws->tiles; t < ws->tiles + ws->n_routed_tiles; t++)
        for (int i = 0; i < t->n; i++) sum += step_route(t->choices[i].row, t->choices[i].expert);
    return sum;
}
