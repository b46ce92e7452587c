// routing.c: chooses each token's experts (MoE), and sorts the tokens by expert, so that each
// expert is read once for all the tokens that chose it. The dense branch is one more expert, which
// every token chooses.
#include "cpu/context.h"

static int routing_per_row(const feed_forward *f) {
    return f->dense.up ? f->n_used + 1 : f->n_used;
}

// Hash routing leaves only the token's own experts with any weight.
static void routing_keep_listed(const cpu_job *j, const feed_forward *f, int row, float *scores) {
    const int token =
        job_index(*job_row(j, j->op->in[4], row), f->token_experts->n_out / f->n_used);
    const float *listed = job_vector(j, f->token_experts) + (size_t)token * (size_t)f->n_used;
    for (int expert = 0; expert < f->n_experts; expert++) {
        int count = 0;
        for (int i = 0; i < f->n_used; i++) count += listed[i] == (float)expert;
        scores[expert] *= (float)count;
    }
}

// Writes a row's scaled router scores to `scores`; for any gating but a softmax, their weights. The
// op's input must stay as it is, since other threads read it too.
static void routing_find_scores(const cpu_job *j, const feed_forward *f, int row, float *scores) {
    int n = round_up(f->n_experts, SUM_LANES);
    j->kernels->scale(scores, job_row(j, j->op->in[2], row), f->score_scale, NULL, n);
    if (f->gating == GATING_SIGMOID) cpu_sigmoid(j, scores, 1, n);
    if (f->gating == GATING_SQRT_SOFTPLUS)
        for (int i = 0; i < f->n_experts; i++) scores[i] = sqrtf(softplus(scores[i]));
    if (f->token_experts) routing_keep_listed(j, f, row, scores);
}

// Picks a row's top n_used experts, by insertion sort, and weighs them. A softmax that is
// renormalised over the chosen experts is a softmax of their scores alone.
static void routing_choose(const cpu_job *j, const feed_forward *f, int row,
                           expert_choice *chosen) {
    const float *bias = job_vector(j, f->choice_bias), *scales = job_vector(j, f->expert_scales);
    float *scores = j->ws->scores, sum = 0;
    routing_find_scores(j, f, row, scores);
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
        c->weight =
            f->gating == GATING_SOFTMAX ? exponential(score - scores[chosen[0].expert]) : score;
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

// Takes a row's choices from a GPU. Those that it computes itself get an expert of -1.
static void routing_adopt(const expert_batch *b, const feed_forward *f, int row,
                          expert_choice *chosen) {
    const expert_pick *picks = b->picks + (size_t)row * (size_t)(f->n_used + 1);
    for (int i = 0; i < f->n_used; i++) {
        const int expert = (int)picks[i].expert;
        chosen[i] = (expert_choice){.row = row,
                                    .expert = b->slots[expert] < 0 ? expert : -1,
                                    .column = plan_expert_column(f, i),
                                    .weight = picks[i].weight};
    }
}

static expert_choice *routing_choices(const cpu_job *j) {
    return j->n_rows <= FEW_ROWS ? j->ws->choices : j->cpu->choices;
}

void cpu_choose_experts(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    const row_range rows = job_rows_to_prepare(j);
    for (int row = rows.first; row < rows.end; row++) {
        expert_choice *chosen = routing_choices(j) + (size_t)row * (size_t)routing_per_row(f);
        if (WITH_GPU && j->cpu->routed)
            routing_adopt(j->cpu->routed, f, row, chosen);
        else if (WITH_LARGE_MODELS && f->n_experts > 0)
            routing_choose(j, f, row, chosen);
        else
            *chosen = (expert_choice){.row = row, .weight = 1};
    }
}

// Cuts each expert's run of the sorted choices into tiles.
static void routing_cut_tiles(workspace *ws, const feed_forward *f) {
    size_t n_groups = 0;
    ws->n_tiles = 0;
    for (int e = 0, first = 0; e <= f->n_experts; first = ws->expert_ends[e++]) {
        const bool is_dense = e == f->n_experts;
        const glu *branch = is_dense ? &f->dense : &f->routed;
        const int n = ws->expert_ends[e] - first, size = n ? cpu_tile_size(n, 1) : 0;
        if (is_dense) ws->n_routed_tiles = ws->n_tiles;
        for (int at = 0; at < n; at += size) {
            const token_tile tokens = {ws->sorted + first + at, at, min_int(size, n - at)};
            ws->tiles[ws->n_tiles++] = (expert_tile){tokens, branch, is_dense ? 0 : e, n_groups};
            n_groups += (size_t)tokens.n * (size_t)(branch->down->n_in / GROUP);
        }
    }
}

// A counting sort is so quick that each thread repeats it rather than wait for one.
void cpu_sort_choices(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    const expert_choice *choices = routing_choices(j);
    const int n_choices = j->n_rows * routing_per_row(f);
    int *ends = j->ws->expert_ends;
    memset(ends, 0, ((size_t)f->n_experts + 2) * sizeof *ends);
    for (int i = 0; i < n_choices; i++)
        if (choices[i].expert >= 0) ends[choices[i].expert + 1]++;
    for (int e = 0; e < f->n_experts; e++) ends[e + 1] += ends[e];
    for (int i = 0; i < n_choices; i++)
        if (choices[i].expert >= 0) j->ws->sorted[ends[choices[i].expert]++] = choices[i];
    routing_cut_tiles(j->ws, f);
}

uint64_t cpu_routing(const cpu *c) {
    const workspace *ws = c->workspaces;
    uint64_t sum = 0;
    for (int i = 0; i < ws->n_routed_tiles; i++) {
        const token_tile tile = ws->tiles[i].tokens;
        for (int t = 0; t < tile.n; t++)
            sum += step_route(tile.choices[t].row, tile.choices[t].expert);
    }
    return sum;
}
