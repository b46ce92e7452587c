// cost.c: what an op reads and multiplies, worked out from its shape. The profile hook reports it,
// and placement predicts speeds from it.
#include "plan/device.h"

// Each row uses `n_used` of the matrix's experts. The bytes are those that even routing would read.
static void cost_add_matrix(op_cost *cost, const weight *w, int n_rows, int n_used) {
    if (!w) return;
    double touched = 1 - pow(1 - (double)n_used / w->n_experts, n_rows);
    cost->bytes += (double)weight_bytes(w) * touched;
    cost->multiply_adds += (double)w->n_in * w->n_out * n_used * n_rows;
}

static void cost_add_branch(op_cost *cost, const op *o, const glu *g, int n_rows, int n_used) {
    if (o->kind == OP_FFN_UP) {
        cost_add_matrix(cost, g->gate, n_rows, n_used);
        cost_add_matrix(cost, g->up, n_rows, n_used);
    } else if (o->kind == OP_FFN_DOWN) {
        cost_add_matrix(cost, g->down, n_rows, n_used);
    }
}

static void cost_add_state(op_cost *cost, const op *o, const step_span *span) {
    if (o->kind == OP_ATTEND || o->kind == OP_INDEX) {
        const attention *a = o->attention;
        const int n_before = attention_count_keys(a, span->position);
        const int middle = span->position + (span->n_rows + 1) / 2; // the average query
        double n_read = n_before + (double)span->n_rows / attention_ratio(a);
        double n_seen = attention_count_keys(a, middle);
        cost->bytes += (double)attention_row_bytes(a) * a->n_kv_heads * n_read;
        cost->multiply_adds +=
            (double)(a->head_dim + a->value_head_dim) * a->n_heads * span->n_rows * n_seen;
    } else if (o->kind == OP_ATTEND_TEXT) {
        cost->multiply_adds += 2.0 * o->in[0].width * span->n_rows * span->n_rows;
    } else if (o->kind == OP_DELTA_RULE) {
        double n_floats = (double)o->out[0].width * o->block->delta_net.head_size;
        cost->bytes += 2 * sizeof(float) * n_floats;
        cost->multiply_adds += 3 * n_floats * span->n_rows;
    }
}

// The multiply-adds for each row, of an op that has vectors or a history but no matrix.
static double cost_of_row(const op *o) {
    const double width = o->out[0].width;
    if (o->kind == OP_SHORT_CONV) return width * o->conv->n_taps;
    if (o->kind == OP_RELATIVE_BIAS) return width * o->attention->relative.table->n_experts;
    if (o->kind == OP_POOL) return width * (o->history.depth + 1) / attention_ratio(o->attention);
    if (o->kind == OP_DEPTH_MIX) return 3.0 * o->in[0].width; // its norms, scores and sum
    return 0;
}

op_cost cost_of_op(const op *o, const step *s) {
    const int n_rows = step_op_rows(s, o);
    op_cost cost = {.multiply_adds = cost_of_row(o) * n_rows};
    cost.is_float = o->kind == OP_ATTEND || o->kind == OP_DELTA_RULE || cost.multiply_adds > 0;
    if (n_rows == 0) return cost;
    for (int i = 0; i < OP_MAX_VECTORS; i++)
        if (o->vectors[i])
            cost.bytes += (double)sizeof(float) * o->vectors[i]->n_out * o->vectors[i]->n_experts;
    for (int i = 0; i < OP_MAX_SLICES; i++)
        cost.bytes += (double)sizeof(float) * n_rows * (o->in[i].width + o->out[i].width);
    for (int i = 0; i < o->n_matrices; i++)
        cost_add_matrix(&cost, o->matrices[i], n_rows, o->matrices[i]->n_experts);
    for (int i = 0; i < s->n_spans; i++) cost_add_state(&cost, o, &s->spans[i]);
    if (o->feed_forward) {
        cost_add_branch(&cost, o, &o->feed_forward->dense, n_rows, 1);
        cost_add_branch(&cost, o, &o->feed_forward->routed, n_rows, o->feed_forward->n_used);
    }
    return cost;
}

void profiler_report(const profiler *p, const char *device_name, const op *o, const step *s,
                     double seconds) {
    const op_cost cost = cost_of_op(o, s);
    const infer_op_info info = {
        .name = op_name(o),
        .block = block_name(o->block),
        .device = device_name,
        .layer = o->block->layer,
        .n_rows = step_op_rows(s, o),
        .seconds = seconds,
        .bytes = cost.bytes,
        .multiply_adds = cost.multiply_adds,
    };
    if (info.n_rows > 0) p->hook(p->user, &info);
}
