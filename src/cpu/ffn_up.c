// ffn_up.c: OP_FFN_UP, the first half of a feed-forward block, dense or MoE. A task is one panel of
// an expert's gate and up matrices times one tile of its tokens, or one piece of that. A panel's
// activations are one group, so for MoE they are quantized at once, in the order that OP_FFN_DOWN
// reads.
#include "cpu/context.h"

// How a node's work is cut. The routed experts and the dense branch each have a list of tasks, by
// tile, then panel, then piece.
typedef struct ffn_up_tasks {
    panel_run routed, dense;
    int n_routed, n_dense;
    int n_pieces; // of a panel: the gate's parts, and then the up's; or 1 for all of them together
} ffn_up_tasks;

typedef struct ffn_up_task {
    const expert_tile *tile;
    piece piece;
    int index;       // in the two lists, one after the other
    int first_piece; // the index of its panel's first piece
} ffn_up_task;

// Rewrites a panel's products so that the activation is values * sigmoid(gates), which the gate
// kernel computes. SwiGLU needs nothing here, since that kernel has it built in.
INFER_HOT static void ffn_activate(const feed_forward *f, float *restrict gates,
                                   float *restrict values, int n_tokens) {
    const activation kind = f->activation;
    if (kind == ACTIVATION_GELU) {
        for (int i = 0; i < n_tokens * PANEL_ROWS; i++) {
            values[i] *= gates[i];
            gates[i] = cpu_gelu_argument(gates[i]);
        }
    } else if (WITH_LARGE_MODELS && kind == ACTIVATION_CLAMPED) {
        for (int i = 0; i < n_tokens * PANEL_ROWS; i++) {
            float g = gates[i] > 7 ? 7 : gates[i], u = values[i] > 7 ? 7 : values[i];
            values[i] = g * ((u < -7 ? -7 : u) + 1);
            gates[i] = 1.702F * g;
        }
    } else if (WITH_LARGE_MODELS && kind == ACTIVATION_LIMITED) {
        const float most_gate = f->gate_limit, most = f->up_limit;
        for (int i = 0; i < n_tokens * PANEL_ROWS; i++) {
            float g = gates[i] > most_gate ? most_gate : gates[i];
            float u = values[i] > most ? most : values[i];
            values[i] = g * (u < -most ? -most : u);
            gates[i] = g;
        }
    }
}

// The same for ACTIVATION_CAPPED.
static void ffn_apply_caps(const cpu_job *j, const float *gates, float *values, int n) {
    const feed_forward *f = j->op->feed_forward;
    float *capped = memcpy(j->ws->sums[2], gates, (size_t)n * sizeof *gates);
    cpu_softcap(j, capped, f->gate_limit, n);
    cpu_softcap(j, values, f->up_limit, n);
    j->kernels->scale(values, values, 1, capped, n);
}

// Turns the products in ws->sums into activations, and stores them as the down matrix wants them.
INFER_HOT static void ffn_up_store(const cpu_job *j, const expert_tile *tile, int panel) {
    const activation kind = j->op->feed_forward->activation;
    const weight *down = tile->branch->down;
    const input_rounding rounding = job_rounding(j, &down, 1);
    const int n = tile->tokens.n;
    float *gates = j->ws->sums[0], *values = j->ws->sums[1];
    ffn_activate(j->op->feed_forward, gates, values, n);
    if (WITH_LARGE_MODELS && kind == ACTIVATION_CAPPED)
        ffn_apply_caps(j, gates, values, n * PANEL_ROWS);
    j->kernels->gate(values, values, gates, kind == ACTIVATION_SILU, n * PANEL_ROWS);
    // Without experts, an OP_MATMUL follows.
    const bool is_moe = WITH_LARGE_MODELS && j->op->feed_forward->n_used > 0;
    if (is_moe && down->format->code_bits) {
        j->kernels->quantize(j->cpu->activations + tile->first_group + (size_t)panel * (size_t)n,
                             values, n, rounding.headroom);
        if (!j->cpu->is_traced) return;
    }
    if (is_moe && rounding.is_bf16) j->kernels->round_to_bf16(values, values, n * PANEL_ROWS);
    for (const expert_choice *c = tile->tokens.choices; c < tile->tokens.choices + n; c++) {
        float *out = job_row(j, j->op->out[0], c->row) + c->column + (size_t)panel * PANEL_ROWS;
        prefetch_floats(out + PANEL_ROWS, PANEL_ROWS);
        memcpy(out, values, PANEL_ROWS * sizeof *out);
        values += PANEL_ROWS;
    }
}

static ffn_up_tasks ffn_up_cut(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    const panel_run routed = job_panels(j, f->routed.up), dense = job_panels(j, f->dense.up);
    const int n_routed = j->ws->n_routed_tiles * routed.n;
    const int n_dense = (j->ws->n_tiles - j->ws->n_routed_tiles) * dense.n;
    int n_pieces = 2 * cpu_n_parts(j, f->n_used ? f->routed.up : f->dense.up);
    if (!cpu_shares_pieces(j, n_routed + n_dense, (n_routed + n_dense) * n_pieces)) n_pieces = 1;
    return (ffn_up_tasks){routed, dense, n_routed * n_pieces, n_dense * n_pieces, n_pieces};
}

// In decode the dense branch's tasks are spread evenly among the others, since its weights are
// often twice as large. In prefill they come last, so that a thread stays with one tile.
static int ffn_up_order(const cpu_job *j, const ffn_up_tasks *tasks, int turn) {
    const int64_t n = tasks->n_routed + tasks->n_dense;
    if (j->n_rows > FEW_ROWS || n == 0) return turn;
    const int n_dense_before = (int)((int64_t)turn * tasks->n_dense / n);
    const bool is_dense = (int64_t)(turn + 1) * tasks->n_dense / n > n_dense_before;
    return is_dense ? tasks->n_routed + n_dense_before : turn - n_dense_before;
}

static ffn_up_task ffn_up_find_task(const cpu_job *j, const ffn_up_tasks *tasks, int turn) {
    const int index = ffn_up_order(j, tasks, turn);
    const bool is_routed = index < tasks->n_routed;
    const panel_run run = is_routed ? tasks->routed : tasks->dense;
    const int panel = (is_routed ? index : index - tasks->n_routed) / tasks->n_pieces;
    const expert_tile *tile =
        j->ws->tiles + (is_routed ? 0 : j->ws->n_routed_tiles) + panel / max_int(run.n, 1);
    piece p = {tile->branch->gate, tile->expert, run.first + panel % max_int(run.n, 1), ALL_PARTS};
    const int within = index % tasks->n_pieces, n_parts = tasks->n_pieces / 2;
    if (n_parts > 0) {
        if (within >= n_parts) p.matrix = tile->branch->up;
        p.part = within % n_parts;
    }
    return (ffn_up_task){tile, p, index, index - within};
}

// Returns whether the panel's products with the gate and up matrices are complete, in ws->sums.
static bool ffn_up_multiply(const cpu_job *j, ffn_up_task task, int n_pieces, const uint8_t *next) {
    const int n = task.tile->tokens.n;
    float *const *sums = j->ws->sums;
    if (n_pieces == 1) {
        piece up = task.piece;
        up.matrix = task.tile->branch->up;
        cpu_multiply(j, task.piece, cpu_piece_start(j, up), n, sums[0]);
        cpu_multiply(j, up, next, n, sums[1]);
        return true;
    }
    shared_sums *pieces = cpu_shared_sums(j, task.first_piece);
    cpu_multiply(j, task.piece, next, n, cpu_shared_sums(j, task.index)->sums);
    if (!cpu_finish_piece(pieces, n_pieces)) return false;
    const shared_sums *ups = cpu_add_parts(j, pieces, n_pieces / 2, n, sums[0]);
    cpu_add_parts(j, ups, n_pieces / 2, n, sums[1]);
    return true;
}

void cpu_ffn_up(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    const weight *const matrices[] = {f->dense.gate, f->dense.up, f->routed.gate, f->routed.up};
    operand in;
    cpu_choose_experts(j);
    if (!cpu_prepare(j, matrices, 4, &in)) return;
    cpu_sort_choices(j);

    const ffn_up_tasks tasks = ffn_up_cut(j);
    const int n_tasks = tasks.n_routed + tasks.n_dense;
    const expert_tile *loaded = NULL;
    for_each_node_task (turn, j->thread, n_tasks) {
        const ffn_up_task task = ffn_up_find_task(j, &tasks, turn);
        const uint8_t *next = cpu_takes_next_task(j, turn, n_tasks)
                                  ? cpu_piece_start(j, ffn_up_find_task(j, &tasks, turn + 1).piece)
                                  : cpu_next_op_start(j);
        if (task.tile != loaded) cpu_load_tile(j, &in, task.tile->tokens, j->op->in[0].width);
        loaded = task.tile;
        if (ffn_up_multiply(j, task, tasks.n_pieces, next))
            ffn_up_store(j, task.tile, task.piece.panel);
    }
}
