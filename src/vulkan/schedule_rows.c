// schedule_rows.c: the dispatches of the ops that work on each row alone: those of connections, and
// those that have a history. Their shaders all take the op's slices and vectors as they are.
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

enum { ROW_OP_THREADS = 256 }; // of a workgroup

// Returns how many values of a row the op reads and writes.
static int row_op_add_slices(gpu_scheduler *s, gpu_dispatch *d) {
    gpu_row_op *a = &d->arguments.row_op;
    int n_values = 0;
    for (int i = 0; i < COUNT_OF(a->slices); i++) {
        const bool is_output = i >= GPU_ROW_OP_INPUTS;
        const slice x = is_output ? s->op->out[i - GPU_ROW_OP_INPUTS] : s->op->in[i];
        a->slices[i] = schedule_slice(s, x, is_output);
        a->strides[i] = schedule_stride(s, x);
        d->variant.widths[i] = x.width;
        if (gpu_is_compact(&s->places->layout, x.buffer, s->n_rows)) d->variant.compact |= 1U << i;
        n_values += x.width;
    }
    return n_values;
}

static void row_op_add_history(gpu_scheduler *s, gpu_dispatch *d) {
    const op *o = s->op;
    const int slot = o->history.slot;
    schedule_access(s, (gpu_access){GPU_STATE, slot, slot + 1, o->kind == OP_REMEMBER});
    d->arguments.row_op.history = s->places->layout.offsets[slot];
    d->variant.history_depth = o->history.depth;
    d->variant.history_length = op_history_length(s->plan, o);
}

// Sets what only one of the shaders needs. Each says what its constants mean.
static void row_op_specialize(const gpu_scheduler *s, gpu_dispatch *d) {
    const op *o = s->op;
    const attention *a = o->attention;
    gpu_variant *v = &d->variant;
    if (o->kind == OP_SHORT_CONV) {
        v->mode = o->adds ? GPU_ADD : GPU_STORE;
        v->activation = (o->conv->adds_input ? GPU_ADDS_INPUT : 0) |
                        (o->conv->has_silu ? GPU_HAS_SILU : 0) |
                        (o->conv->is_within_span ? GPU_WITHIN_SPAN : 0) |
                        (o->conv->is_stacked ? GPU_STACKED_TAPS : 0);
        v->size = o->conv->n_taps;
        v->tokens = o->conv->dilation;
        gpu_variant_set_parameters(v, o->conv->scale, 0, 0);
        d->count[0] = divide_up(o->in[0].width, 4 * ROW_OP_THREADS);
    } else if (o->kind == OP_GATE) {
        v->mode = o->gate;
        d->count[0] = divide_up(o->in[0].width, 4 * ROW_OP_THREADS);
    } else if (o->kind == OP_POOL) {
        v->tokens = a->pooling.ratio;
    } else if (o->kind == OP_REMEMBER) {
        d->count[0] = divide_up(o->in[0].width, 4 * ROW_OP_THREADS);
        d->count[1] = s->pass.n_spans;
    } else if (o->kind == OP_RELATIVE_BIAS) {
        v->size = a->relative.table->n_experts;
        gpu_variant_set_parameters(v, a->relative.clip, a->log_floor, a->log_gain);
        d->count[0] = a->n_heads;
    } else if (o->kind == OP_WEIGH_STREAMS) {
        v->tokens = o->block->connection.n_iterations;
        gpu_variant_set_parameters(v, o->block->connection.epsilon, 0, 0);
    }
}

void schedule_row_op(gpu_scheduler *s, gpu_shader shader) {
    const op *o = s->op;
    gpu_dispatch d = {.variant = gpu_variant_of(shader), .count = {1, s->n_rows, 1}};
    d.variant.size = s->plan->net->n_embd;
    d.arguments.row_op = (gpu_row_op){.rows = schedule_reads_all(s, GPU_ROWS),
                                      .spans = schedule_reads_all(s, GPU_SPANS),
                                      .epsilon = s->plan->net->norm_epsilon};
    for (int i = 0; i < OP_MAX_VECTORS; i++)
        d.arguments.row_op.vectors[i] = schedule_vector(s, o->vectors[i]);
    d.load = schedule_load(s, 0, 16.0 * s->n_rows * row_op_add_slices(s, &d));
    if (o->history.depth) row_op_add_history(s, &d);
    row_op_specialize(s, &d);
    schedule_dispatch(s, d);
}

#endif
