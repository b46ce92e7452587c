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

// A router has very few panels, so it always has the most parts.
int cpu_n_parts(const cpu_job *j, const weight *w) {
    if (cpu_is_router(j->op)) return PIECE_MAX_PARTS;
    if (j->is_version_1) return 1;
    return min_int(max_int(w->n_in / PIECE_MIN_INPUTS, 1), PIECE_MAX_PARTS);
}

// The first input of a part, or for part `n_parts` the end of the last.
static int piece_first_input(const cpu_job *j, const weight *w, int part, int n_parts) {
    if (part == 0 || part == n_parts) return part ? w->n_in : 0;
    const int unit = cpu_is_router(j->op) ? 1 : max_int(w->format->block_weights, GROUP);
    return w->n_in / unit * part / n_parts * unit;
}

// ---- What a thread reads next

const uint8_t *cpu_piece_start(const cpu_job *j, piece p) {
    const weight *w = p.matrix;
    const uint8_t *panel = cpu_stored_panel(j->cpu, w, p.expert, p.panel);
    if (!panel || p.part <= 0) return panel;
    const int first = piece_first_input(j, w, p.part, cpu_n_parts(j, w));
    return panel + PANEL_ROWS * format_bytes(w->format, first);
}

bool cpu_takes_next_task(const cpu_job *j, int task, int n_tasks) {
    return task >= pool_node_share(j->thread, 0, n_tasks) &&
           task + 1 < pool_node_share(j->thread, 1, n_tasks);
}

const uint8_t *cpu_next_op_start(const cpu_job *j) {
    cpu_job next = *j;
    for (next.op++; next.op < j->cpu->end_op; next.op++) {
        next.n_rows = next.op->outputs_only ? j->cpu->step->n_outputs : j->cpu->step->n_rows;
        if (next.op->kind == OP_MATMUL) return cpu_matmul_start(&next);
        if (next.op->kind == OP_FFN_DOWN) return cpu_ffn_down_start(&next);
        if (next.op->kind == OP_FFN_UP) break; // its experts have not been chosen
    }
    return NULL;
}

// ---- Multiplying

// Multiplies inputs [first, end) of a panel's whole product.
static void piece_multiply_inputs(const cpu_job *j, product p, int first, int end) {
    const float *inputs[TILE_TOKENS];
    if (first > 0) p.bias = NULL;
    if (p.format->code_bits) {
        p.groups += (size_t)(first / GROUP) * p.group_stride;
    } else {
        for (int t = 0; t < p.n_tokens; t++) inputs[t] = p.floats[t] + first;
        p.floats = inputs;
    }
    p.panel += PANEL_ROWS * format_bytes(p.format, first);
    p.n_in = end - first;
    j->kernels->multiply(&p);
}

void cpu_multiply(const cpu_job *j, piece p, const uint8_t *next, int n_tokens, float *sums) {
    const workspace *ws = j->ws;
    const weight *w = p.matrix;
    const float *bias = job_vector(j, w->bias);
    const size_t row =
        ((size_t)p.expert * (size_t)divide_up(w->n_out, PANEL_ROWS) + (size_t)p.panel) * PANEL_ROWS;
    product whole = {.format = w->format,
                     .panel = cpu_panel(j, w, p.expert, p.panel),
                     .bias = bias ? bias + row : NULL,
                     .n_tokens = n_tokens,
                     .groups = ws->tile_groups,
                     .group_stride = ws->tile_group_stride,
                     .floats = ws->tile_floats,
                     .rounding = ws->tile_rounding,
                     .out_stride = PANEL_ROWS};
    const int n_parts = cpu_n_parts(j, w);
    const int first = max_int(p.part, 0), end = p.part == ALL_PARTS ? n_parts : p.part + 1;

    // With nothing to prefetch, the kernel is pointed at this piece again, not at another thread's.
    const int last_input = piece_first_input(j, w, end, n_parts);
    whole.order = (read_order){whole.panel + PANEL_ROWS * format_bytes(w->format, last_input),
                               next ? next : cpu_piece_start(j, p)};
    for (int part = first; part < end; part++) {
        whole.out = part == first ? sums : ws->sums[2];
        piece_multiply_inputs(j, whole, piece_first_input(j, w, part, n_parts),
                              piece_first_input(j, w, part + 1, n_parts));
        if (part > first) j->kernels->blend(sums, 1, whole.out, 1, n_tokens * PANEL_ROWS);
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
