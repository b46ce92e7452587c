// experts.c: feed-forward blocks, dense or MoE. Tokens are sorted by expert, so each expert is read
// once for all the tokens that chose it. The dense branch is one more expert, which every token
// chooses.
#include "cpu/context.h"

static int experts_per_row(const feed_forward *f) {
    return f->dense.up ? f->n_used + 1 : f->n_used;
}

// Writes a row's scaled router scores, or their sigmoids, to `scores`. The op's input must stay as
// it is, since other threads read it too.
static void experts_find_scores(const cpu_job *j, const feed_forward *f, int row, float *scores) {
    int n = round_up(f->n_experts, SUM_LANES);
    j->kernels->scale(scores, job_row(j, j->op->in[2], row), f->score_scale, NULL, n);
    if (!f->has_sigmoid) return;
    float ones[SUM_LANES];
    for (int i = 0; i < SUM_LANES; i++) ones[i] = 1;
    for (int i = 0; i < n; i += SUM_LANES)
        j->kernels->gate(scores + i, ones, scores + i, false, SUM_LANES);
}

// Picks a row's top n_used experts, by insertion sort, and weighs them. A softmax that is
// renormalised over the chosen experts is a softmax of their scores alone.
static void experts_choose(const cpu_job *j, const feed_forward *f, int row,
                           expert_choice *chosen) {
    const float *bias = job_vector(j, f->choice_bias), *scales = job_vector(j, f->expert_scales);
    float *scores = j->ws->scores, sum = 0;
    experts_find_scores(j, f, row, scores);
    for (int expert = 0, n = 0; expert < f->n_experts; expert++) {
        float score = bias ? scores[expert] + bias[expert] : scores[expert];
        if (n == f->n_used && !(score > chosen[n - 1].weight)) continue;
        if (n < f->n_used) n++;
        int at = n - 1;
        for (; at > 0 && score > chosen[at - 1].weight; at--) chosen[at] = chosen[at - 1];
        chosen[at] = (expert_choice){.row = row, .expert = expert, .weight = score};
    }
    for (expert_choice *c = chosen; c < chosen + f->n_used; c++) {
        const float score = scores[c->expert];
        c->weight = f->has_sigmoid ? score : exponential(score - scores[chosen[0].expert]);
        sum += c->weight;
    }
    for (int i = 0; i < f->n_used; i++) {
        chosen[i].weight *=
            f->routed_scale / fmaxf(sum, 0x1p-14F) * (scales ? scales[chosen[i].expert] : 1);
        chosen[i].column = plan_expert_column(f, i);
    }
    if (!f->dense.up) return;
    float gate = f->dense_gate ? times_sigmoid(1, *job_row(j, j->op->in[3], row)) : 1;
    chosen[f->n_used] = (expert_choice){.row = row, .expert = f->n_experts, .weight = gate};
}

// Sorts the choices by expert, with a counting sort, and cuts them into tiles. This is so quick
// that each thread repeats it rather than wait for one.
static void experts_sort(workspace *ws, const expert_choice *choices, int n_choices,
                         int n_experts) {
    int *ends = ws->expert_ends;
    memset(ends, 0, ((size_t)n_experts + 2) * sizeof *ends);
    for (int i = 0; i < n_choices; i++) ends[choices[i].expert + 1]++;
    for (int e = 0; e < n_experts; e++) ends[e + 1] += ends[e];
    for (int i = 0; i < n_choices; i++) ws->sorted[ends[choices[i].expert]++] = choices[i];
    ws->n_tiles = 0;
    for (int e = 0; e <= n_experts; e++) {
        if (e == n_experts) ws->n_routed_tiles = ws->n_tiles;
        const int first = e > 0 ? ends[e - 1] : 0;
        int n = ends[e] - first, size = n ? cpu_tile_size(n, 1) : 0;
        for (int at = 0; at < n; at += size)
            ws->tiles[ws->n_tiles++] =
                (token_tile){ws->sorted + first + at, at, min_int(size, n - at)};
    }
}

// Rewrites a panel's products so that the activation is values * sigmoid(gates), which the gate
// kernel computes. SwiGLU needs nothing here, since that kernel has it built in.
static void experts_activate(activation kind, float *restrict gates, float *restrict values) {
    if (kind == ACTIVATION_GELU) {
        for (int i = 0; i < PANEL_ROWS; i++) {
            float g = gates[i];
            values[i] *= g;
            gates[i] = (float)((double)g * g + 22.3638602) * g *
                       0.0713548163F; // 1.5958 (g + 0.044715 g^3)
        }
    } else if (kind == ACTIVATION_CLAMPED) {
        for (int i = 0; i < PANEL_ROWS; i++) {
            float g = gates[i] > 7 ? 7 : gates[i], u = values[i] > 7 ? 7 : values[i];
            values[i] = g * ((u < -7 ? -7 : u) + 1);
            gates[i] = 1.702F * g;
        }
    }
}

static void experts_up_panel(const cpu_job *j, const glu *g, int expert, int panel,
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

void cpu_ffn_up(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    workspace *ws = j->ws;
    expert_choice *choices = j->n_rows <= FEW_ROWS ? ws->choices : j->cpu->choices;
    const row_range rows = job_rows_to_prepare(j);
    for (int row = rows.first; row < rows.end; row++)
        experts_choose(j, f, row, choices + (size_t)row * (size_t)experts_per_row(f));
    const weight *const matrices[] = {f->dense.gate, f->dense.up, f->routed.gate, f->routed.up};
    operand in;
    if (!cpu_prepare(j, matrices, 4, &in)) return;
    experts_sort(ws, choices, j->n_rows * experts_per_row(f), f->n_experts);

    // A task is one panel of one tile: first the routed experts' tiles, then the dense branch's.
    const panel_run dense_run = job_panels(j, f->dense.up),
                    routed_run = job_panels(j, f->routed.up);
    const int n_routed = ws->n_routed_tiles * routed_run.n;
    const int n_dense = (ws->n_tiles - ws->n_routed_tiles) * dense_run.n;
    int loaded = -1;
    for_each_node_task (task, j->thread, n_routed + n_dense) {
        bool routed = task < n_routed;
        const panel_run run = routed ? routed_run : dense_run;
        int within = routed ? task : task - n_routed, n_panels = max_int(run.n, 1);
        int index = (routed ? 0 : ws->n_routed_tiles) + within / n_panels;
        token_tile tile = ws->tiles[index];
        if (index != loaded) cpu_load_tile(j, &in, tile, j->op->in[0].width, false);
        loaded = index;
        experts_up_panel(j, routed ? &f->routed : &f->dense, routed ? tile.choices->expert : 0,
                         run.first + within % n_panels, tile);
    }
}

// Adds each expert's weighted down projection, in order of expert, to the output columns of panels
// [first, end) in rows [from, to).
static void experts_down_block(const cpu_job *j, const operand *in, int first, int end, int from,
                               int to) {
    const feed_forward *f = j->op->feed_forward;
    const workspace *ws = j->ws;
    if (!j->op->adds)
        for (int row = from; row < to; row++)
            memset(job_row(j, j->op->out[0], row) + (size_t)first * PANEL_ROWS, 0,
                   (size_t)(end - first) * PANEL_ROWS * sizeof(float));
    for (int i = 0; i < ws->n_tiles; i++) {
        token_tile tile = ws->tiles[i]; // its rows ascend
        while (tile.n > 0 && tile.choices->row < from) {
            tile.choices++;
            tile.n--;
        }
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
// needed. If the columns do not give each thread two tasks, the rows are divided too.
void cpu_ffn_down(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    const weight *const matrices[] = {f->dense.down, f->routed.down};
    operand in;
    if (!cpu_prepare(j, matrices, 2, &in)) return;
    panel_run run = job_panels(j, f->routed.down);
    if (run.n == 0) return;
    int wanted = 2 * j->thread->n_node_threads, n_strips = min_int(run.n, wanted);
    int n_bands = min_int(divide_up(wanted, n_strips), j->n_rows);
    for_each_node_task (task, j->thread, n_strips * n_bands) {
        int strip = task / n_bands, band = task % n_bands;
        experts_down_block(j, &in, run.first + run.n * strip / n_strips,
                           run.first + run.n * (strip + 1) / n_strips, j->n_rows * band / n_bands,
                           j->n_rows * (band + 1) / n_bands);
    }
}

uint64_t cpu_routing(const cpu *c) {
    const workspace *ws = c->workspaces;
    uint64_t sum = 0;
    for (const token_tile *t = ws->tiles; t < ws->tiles + ws->n_routed_tiles; t++)
        for (int i = 0; i < t->n; i++) sum += step_route(t->choices[i].row, t->choices[i].expert);
    return sum;
}
