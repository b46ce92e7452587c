// device.c: helpers for all devices: the list of sessions, a step's ops, and transfer sizes.
#include "plan/device.h"

void *session_link_add(session_link **list, int id, size_t size, allocator host, infer_error *err) {
    arena a = {.allocator = host};
    session_link *s = arena_alloc(&a, 1, size, err);
    if (!s) return NULL;
    *s = (session_link){.next = *list, .id = id, .arena = a};
    *list = s;
    return s;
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

size_t transfer_op_bytes(const state_transfer *x, const op *o) {
    const bool is_page = x->kind == TRANSFER_PAGE;
    const size_t n_positions = (size_t)(x->end - x->first);
    switch (o->state.kind) {
    case OP_STATE_NONE: break;
    case OP_STATE_FULL_KV: return is_page ? n_positions * o->state.bytes : 0;
    case OP_STATE_WINDOW_KV: return is_page ? 0 : n_positions * o->state.bytes;
    case OP_STATE_RECURRENT:
    case OP_STATE_HISTORY: return is_page ? 0 : o->state.bytes;
    }
    return 0;
}

size_t transfer_bytes(const state_transfer *x, const plan *p, block_range blocks) {
    size_t size = 0;
    for (int i = p->first_op[blocks.first]; i < p->first_op[blocks.end]; i++)
        size += transfer_op_bytes(x, &p->ops[i]);
    return size;
}
