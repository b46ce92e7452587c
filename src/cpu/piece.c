// piece.c: multiplies one panel of a matrix by a tile of tokens, whole or in parts.
//
// In decode a matrix may have fewer panels than a large machine has threads. So a long row is
// summed in parts (split-K), which are added in a fixed order. One thread usually does all of a
// panel's parts. If that would leave threads idle, each part is a task, and whichever thread
// finishes the last adds them up. The bits are the same either way.
#include "cpu/context.h"

enum { PIECE_MIN_INPUTS = 1024, PIECE_MAX_PARTS = 8 };

bool cpu_is_router(const op *o) {
    if (o->kind != OP_MATMUL || !o->feed_forward) return false;
    for (int i = 0; i < o->n_matrices; i++)
        if (o->matrices[i]->format->code_bits) return false;
    return true;
}

// A router has very few panels, so it always has the most parts. The LM head has thousands, and
// needs none.
int cpu_n_parts(const cpu_job *j, const weight *w) {
    if (cpu_is_router(j->op)) return PIECE_MAX_PARTS;
    if (j->is_version_1 || j->op->out[0].buffer == BUFFER_LOGITS) return 1;
    return min_int(max_int(w->n_in / PIECE_MIN_INPUTS, 1), PIECE_MAX_PARTS);
}

// Parts are made of whole units, each of some inputs and of their bytes in a panel. Decode cuts
// parts for every panel, so that must take few divisions.
typedef struct piece_cut {
    int n_parts, n_units, unit_inputs;
    size_t unit_bytes;
} piece_cut;

static piece_cut piece_cut_of(const cpu_job *j, const weight *w) {
    const format *f = w->format;
    const int n_blocks = f->code_bits || cpu_is_router(j->op) ? 1 : GROUP;
    const int n_inputs = n_blocks * f->block_weights;
    return (piece_cut){cpu_n_parts(j, w), w->n_in / n_inputs, n_inputs,
                       (size_t)n_blocks * (size_t)f->block_bytes * PANEL_ROWS};
}

static int piece_first_unit(const piece_cut *cut, int part) {
    if (part == 0 || part == cut->n_parts) return part ? cut->n_units : 0;
    return cut->n_units * part / cut->n_parts;
}

// ---- What a thread reads next

const uint8_t *cpu_piece_start(const cpu_job *j, piece p) {
    const weight *w = p.matrix;
    const uint8_t *panel = cpu_stored_panel(j->cpu, w, p.expert, p.panel);
    if (!panel || p.part <= 0) return panel;
    const piece_cut cut = piece_cut_of(j, w);
    return panel + (size_t)piece_first_unit(&cut, p.part) * cut.unit_bytes;
}

// This compares with the bounds that pool_node_share gives, without dividing.
bool cpu_takes_next_task(const cpu_job *j, int task, int n_tasks) {
    const int64_t n_threads = j->thread->n_node_threads, rank = j->thread->node_rank;
    return (task + 1) * n_threads > n_tasks * rank &&
           (task + 2) * n_threads <= n_tasks * (rank + 1);
}

const uint8_t *cpu_next_op_start(const cpu_job *j) {
    cpu_job next = *j;
    for (next.op++; next.op < j->cpu->end_op; next.op++) {
        next.n_rows = step_op_rows(j->cpu->step, next.op);
        if (next.op->kind == OP_MATMUL) return cpu_matmul_start(&next);
        if (WITH_LARGE_MODELS && next.op->kind == OP_FFN_DOWN) return cpu_ffn_down_start(&next);
        if (next.op->kind == OP_FFN_UP) break; // its experts have not been chosen
    }
    return NULL;
}

// ---- Multiplying

// sums = scale * sums + bias, for each token. `bias` may be NULL.
static void piece_scale(const cpu_job *j, float *sums, int n_tokens, float scale,
                        const float *bias) {
    j->kernels->scale(sums, sums, scale, NULL, n_tokens * PANEL_ROWS);
    for (int t = 0; t < n_tokens && bias; t++)
        j->kernels->blend(sums + (size_t)t * PANEL_ROWS, 1, bias, 1, PANEL_ROWS);
}

void cpu_multiply(const cpu_job *j, piece p, const uint8_t *next, int n_tokens, float *sums) {
    const workspace *ws = j->ws;
    const weight *w = p.matrix;
    const piece_cut cut = piece_cut_of(j, w);
    const int first = max_int(p.part, 0), end = p.part == ALL_PARTS ? cut.n_parts : p.part + 1;
    const uint8_t *panel = cpu_panel(j, w, p.expert, p.panel);
    const float *bias = job_vector(j, w->bias), *inputs[TILE_TOKENS];
    if (bias)
        bias += ((size_t)p.expert * (size_t)divide_up(w->n_out, PANEL_ROWS) + (size_t)p.panel) *
                PANEL_ROWS;

    // With nothing to prefetch, the kernel is pointed at this piece again, not at another thread's.
    const read_order order = {panel + (size_t)piece_first_unit(&cut, end) * cut.unit_bytes,
                              next ? next : cpu_piece_start(j, p)};
    for (int part = first, unit = piece_first_unit(&cut, first); part < end; part++) {
        const int end_unit = piece_first_unit(&cut, part + 1), input = unit * cut.unit_inputs;
        const int end_input = part + 1 == cut.n_parts ? w->n_in : end_unit * cut.unit_inputs;
        float *out = part == first ? sums : ws->sums[2];
        if (!w->format->code_bits)
            for (int t = 0; t < n_tokens; t++) inputs[t] = ws->tile_floats[t] + input;
        j->kernels->multiply(&(product){
            .format = w->format,
            .panel = panel + (size_t)unit * cut.unit_bytes,
            .bias = part == 0 && !w->scales ? bias : NULL,
            .n_in = end_input - input,
            .n_tokens = n_tokens,
            .groups = w->format->code_bits
                          ? ws->tile_groups + (size_t)(input / GROUP) * ws->tile_group_stride
                          : NULL,
            .group_stride = ws->tile_group_stride,
            .floats = inputs,
            .rounding = ws->tile_rounding,
            .order = order,
            .out = out,
            .out_stride = PANEL_ROWS,
        });
        if (w->scales) piece_scale(j, out, n_tokens, w->scales[p.expert], part == 0 ? bias : NULL);
        if (part > first) j->kernels->blend(sums, 1, out, 1, n_tokens * PANEL_ROWS);
        unit = end_unit;
    }
}

// ---- Pieces as tasks

// The share of a node's threads that `n` equal tasks keep busy.
static float piece_balance(const cpu_job *j, int n) {
    return (float)n / (float)round_up(n, j->thread->n_node_threads);
}

// A mapped panel is never shared, since each thread would have to pack it.
bool cpu_shares_pieces(const cpu_job *j, int n_whole, int n_pieces) {
    if (j->n_rows > FEW_ROWS || j->cpu->config.mapped || n_whole == 0) return false;
    return n_pieces <= SHARED_SUMS * j->thread->n_node_threads &&
           piece_balance(j, n_pieces) > 1.05F * piece_balance(j, n_whole);
}

shared_sums *cpu_shared_sums(const cpu_job *j, int index) {
    const int node_first = j->thread->rank - j->thread->node_rank;
    return j->cpu->shared_sums + (size_t)node_first * SHARED_SUMS + index;
}

bool cpu_finish_piece(shared_sums *first, int n) {
    if (atomic_fetch_add(&first->n_done, 1) + 1 < n) return false;
    atomic_store_explicit(&first->n_done, 0, memory_order_relaxed);
    return true;
}

const shared_sums *cpu_add_parts(const cpu_job *j, const shared_sums *parts, int n_parts,
                                 int n_tokens, float *sums) {
    const int n = n_tokens * PANEL_ROWS;
    memcpy(sums, parts[0].sums, (size_t)n * sizeof *sums);
    for (int i = 1; i < n_parts; i++) j->kernels->blend(sums, 1, parts[i].sums, 1, n);
    return parts + n_parts;
}
