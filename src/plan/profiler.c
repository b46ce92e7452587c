// profiler.c: what an op reads and multiplies, worked out from its shape, for the profile hook.
#include "plan/device.h"

// Each row uses `n_used` of the experts, and even routing would touch this many of them.
static void profiler_count(infer_op_info *info, const weight *l, int n_used) {
    const weight *w = l;
    if (!w) return;
    double touched = 1 - pow(1 - (double)n_used / w->n_experts, info->n_rows);
    info->bytes += (double)weight_bytes(w) * touched;
    info->multiply_adds += (double)w->n_in * w->n_out * n_used * info->n_rows;
}

static void profiler_count_state(infer_op_info *info, const op *o, const step_span *span) {
    if (o->kind == OP_ATTEND || o->kind == OP_INDEX) {
        const attention *a = o->attention;
        double most = a->window ? a->window : a->n_selected ? a->n_selected : INT_MAX;
        info->bytes += (double)attention_row_bytes(a) * a->n_kv_heads *
                       (fmin(span->position, most) + span->n_rows);
        info->multiply_adds += (double)(a->head_dim + a->value_head_dim) * a->n_heads *
                               span->n_rows * fmin(span->position + (span->n_rows + 1) / 2.0, most);
    } else if (o->kind == OP_DELTA_RULE) {
        double n_floats = (double)o->out[0].width * o->block->delta_net.head_size;
        info->bytes += 2 * sizeof(float) * n_floats;
        info->multiply_adds += 3 * n_floats * span->n_rows;
    }
}

void profiler_report(const profiler *p, const char *device_name, const op *o, const step *s,
                     double seconds) {
    const feed_forward *f = o->feed_forward;
    infer_op_info info = {op_name(o),
                          block_name(o->block),
                          device_name,
                          o->block->layer,
                          o->outputs_only ? s->n_outputs : s->n_rows,
                          .seconds = seconds};
    if (info.n_rows == 0) return;
    for (int i = 0; i < OP_MAX_SLICES; i++) {
        info.bytes += (double)sizeof(float) * info.n_rows * (o->in[i].width + o->out[i].width);
        if (i < o->n_matrices) profiler_count(&info, o->matrices[i], o->matrices[i]->n_experts);
    }
    for (int i = 0; i < s->n_spans; i++) profiler_count_state(&info, o, &s->spans[i]);
    for (int routed = 0; f && routed < 2; routed++) {
        const glu *g = routed ? &f->routed : &f->dense;
        if (o->kind == OP_FFN_UP) profiler_count(&info, g->gate, routed ? f->n_used : 1);
        if (o->kind == OP_FFN_UP) profiler_count(&info, g->up, routed ? f->n_used : 1);
        if (o->kind == OP_FFN_DOWN) profiler_count(&info, g->down, routed ? f->n_used : 1);
    }
    p->hook(p->user, &info);
}
