// device.c: what all devices need: a list of sessions, the sizes of parcels, the figures of a
// profile.
#include "plan/device.h"

void *session_link_add(session_link **list, int id, size_t size, allocator host, infer_error *err) {
    arena a = {.allocator = host};
    session_link *s = arena_alloc(&a, 1, size, err);
    if (!s) return NULL;
    *s = (session_link){*list, id, a};
    return *list = s;
}

void *session_link_find(session_link *list, int id, infer_error *err) {
    while (list && list->id != id) list = list->next;
    if (!list) error_set(err, INFER_ERROR_ARGUMENT, "session %d is not open", id);
    return list;
}

void *session_link_take(session_link **list, int id) {
    while (*list && (*list)->id != id) list = &(*list)->next;
    session_link *s = *list;
    if (s) *list = s->next;
    return s;
}

op_range step_ops(const step *s, const plan *p, block_range blocks) {
    op_range all = {p->first_op[blocks.first], p->first_op[blocks.end]};
    if (s->part == STEP_WHOLE) return all;
    int middle = all.end;
    while (p->ops[middle - 1].kind != OP_SQUARES) middle--;
    return s->part == STEP_TO_SQUARES ? (op_range){all.first, middle} : (op_range){middle, all.end};
}

size_t parcel_op_bytes(const parcel *x, const op *o) {
    const attention *a = o->attention;
    if (!op_holds_state(o) || (x->kind == PARCEL_PAGE) != (a && !a->is_ring)) return 0;
    return a ? (size_t)(x->end - x->first) * (size_t)a->n_kv_heads * attention_row_bytes(a)
             : delta_net_floats(&o->block->delta_net) * sizeof(float);
}

size_t parcel_bytes(const parcel *x, const plan *p, block_range blocks) {
    size_t size = 0;
    for (int i = p->first_op[blocks.first]; i < p->first_op[blocks.end]; i++)
        size += parcel_op_bytes(x, &p->ops[i]);
    return size;
}

// Each row uses `n_used` of the experts, and even routing would touch this many of them.
static void profiler_count(infer_op_info *info, linear l, int n_used) {
    const weight *w = l.matrix;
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
        info->multiply_adds += (double)(a->key_size + a->value_size) * a->n_heads * span->n_rows *
                               fmin(span->position + (span->n_rows + 1) / 2.0, most);
    } else if (o->kind == OP_RECUR) {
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
        if (i < o->n_matrices)
            profiler_count(&info, o->matrices[i], o->matrices[i].matrix->n_experts);
    }
    for (int i = 0; i < s->n_spans; i++) profiler_count_state(&info, o, &s->spans[i]);
    for (int routed = 0; f && routed < 2; routed++) {
        const glu *g = routed ? &f->routed : &f->dense;
        if (o->kind == OP_EXPAND) profiler_count(&info, g->gate, routed ? f->n_used : 1);
        if (o->kind == OP_EXPAND) profiler_count(&info, g->up, routed ? f->n_used : 1);
        if (o->kind == OP_COMBINE) profiler_count(&info, g->down, routed ? f->n_used : 1);
    }
    p->hook(p->user, &info);
}
