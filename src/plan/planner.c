// planner.c: see planner.h.
#include "plan/planner.h"

// ---- Adding slices and ops

slice plan_slice(planner *p, buffer_id buffer, int width) {
    const slice s = {buffer, p->used[buffer], width};
    p->used[buffer] += round_up(width, GROUP);
    p->plan->widths[buffer] = max_int(p->plan->widths[buffer], p->used[buffer]);
    return s;
}

op *plan_add(planner *p, op o) {
    op *added = &p->plan->ops[p->plan->n_ops++];
    *added = o;
    added->block = p->block;
    added->outputs_only = p->outputs_only;
    added->is_past_state = p->is_past_state;
    return added;
}

op *plan_matmul(planner *p, slice in, const weight *norm) {
    return plan_add(p, (op){.kind = OP_MATMUL, .in = {in}, .norm = norm});
}

slice plan_product(planner *p, op *matmul, const weight *matrix, buffer_id buffer) {
    if (!matrix) return (slice){0};
    const int index = matmul->n_matrices++;
    matmul->matrices[index] = matrix;
    matmul->out[index] = plan_slice(p, buffer, matrix->n_out * matrix->n_experts);
    return matmul->out[index];
}

op *plan_matmul_into(planner *p, slice out, const weight *matrix, slice in) {
    return plan_add(
        p,
        (op){.kind = OP_MATMUL, .in = {in}, .out = {out}, .matrices = {matrix}, .n_matrices = 1});
}

op *plan_norm(planner *p, slice out, slice in, const weight *norm) {
    return plan_add(p, (op){.kind = OP_NORM, .in = {in}, .out = {out}, .norm = norm});
}

void plan_gate(planner *p, slice out, slice in, op_gate gate, slice gates) {
    plan_add(p, (op){.kind = OP_GATE, .in = {in, gates}, .out = {out}, .gate = gate});
}

// ---- Ops that look back

op *plan_with_history(planner *p, op o, op_history history) {
    const slice x = o.in[0];
    const size_t bytes = (size_t)history.depth * (size_t)x.width * sizeof(float);
    o.history = history;
    op *added = plan_add(p, o);
    plan_add(p, (op){.kind = OP_REMEMBER,
                     .in = {x},
                     .history = history,
                     .state = {OP_STATE_HISTORY, history.slot, bytes}});
    return added;
}

// With x[i] as the input of the token i * dilation places back, or 0 before the start:
//
//   sum = the sum over i of (taps[n_taps - 1 - i] + dynamic[head][i]) * x[i]
//   out = scale * (sum + x[0]), or without adds_input scale * sum; with has_silu, silu of that
//
// Within a span, the start is the span's, and the dynamic taps are laid out as dynamic[i][head].
op *plan_short_conv(planner *p, const short_conv *c, slice out, slice in, slice dynamic) {
    op o = {.kind = OP_SHORT_CONV, .in = {in, dynamic}, .out = {out}, .conv = c};
    const int n_vectors = c->is_stacked ? 1 : c->n_taps;
    for (int i = 0; i < n_vectors; i++) o.vectors[i] = c->taps[n_vectors - 1 - i];
    if (c->is_within_span) return plan_add(p, o);
    return plan_with_history(p, o, (op_history){c->state_slot, (c->n_taps - 1) * c->dilation});
}

// ---- The two ends of a block

// h = in_conv(rmsnorm(x)). The dynamic taps of both convolutions are products of that rmsnorm(x).
block_input plan_input(planner *p) {
    const residual_block *b = p->block;
    if (!b->in_conv.taps[0]) return (block_input){p->residual, b->norm};
    op *products = plan_matmul(p, p->residual, b->norm);
    const slice in_taps = plan_product(p, products, b->in_conv.dynamic, BUFFER_PRECISE);
    p->out_taps = plan_product(p, products, b->out_conv.dynamic, BUFFER_PRECISE);
    const slice normed = plan_slice(p, BUFFER_PRECISE, p->residual.width);
    const slice h = plan_slice(p, BUFFER_PRECISE, p->residual.width);
    plan_norm(p, normed, p->residual, b->norm);
    plan_short_conv(p, &b->in_conv, h, normed, in_taps);
    return (block_input){h, NULL};
}

slice plan_result(planner *p) {
    const bool needs_slice = p->block->out_norm || p->block->out_conv.taps[0];
    return needs_slice ? plan_slice(p, BUFFER_PRECISE, p->residual.width) : p->residual;
}

bool plan_adds(const planner *p, slice result) {
    return result.buffer == BUFFER_RESIDUAL && p->plan->net->residual == RESIDUAL_PLAIN;
}

// x = out_scale * (x + rmsnorm(y, out_norm)), or else out_conv(y) takes the place of y
void plan_finish(planner *p, slice result) {
    const residual_block *b = p->block;
    if (b->out_conv.taps[0]) {
        op *conv = plan_short_conv(p, &b->out_conv, p->residual, result, p->out_taps);
        conv->adds = plan_adds(p, p->residual);
    }
    if (!b->out_norm) return;
    op *sum = plan_norm(p, p->residual, result, b->out_norm);
    sum->adds = true;
    sum->factor = b->out_scale;
}

void plan_output(planner *p, const weight *out, slice heads, const weight *norm, op_gate gate,
                 slice gates) {
    if (gates.width && gates.width < heads.width) {
        plan_gate(p, heads, heads, gate, gates);
        gates = (slice){0};
    }
    const slice result = plan_result(p);
    op *projection = plan_matmul_into(p, result, out, heads);
    projection->norm = norm;
    projection->in[1] = gates;
    projection->gate = gates.width ? gate : GATE_NONE;
    projection->adds = plan_adds(p, result);
    plan_finish(p, result);
}
