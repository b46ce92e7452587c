// state_transfer.c: turns a session's state into records, and back. The caller holds the model's
// lock, and has attached the session. After a failure the session's state is given up.
#include "engine/engine.h"

_Static_assert((int)RECORD_PAGE_TOKENS <= (int)PROTOCOL_MAX_PAGE, "a page is one parcel");

static state_transfer state_transfer_of(int session, const record_header *h, transfer_kind kind,
                                        bool is_inward) {
    return (state_transfer){session, kind, h->first, h->end, is_inward};
}

static size_t state_bytes(const plan *p, const record_header *h) {
    const state_transfer x =
        state_transfer_of(0, h, h->kind == RECORD_PAGE ? TRANSFER_PAGE : TRANSFER_LIVE, false);
    return transfer_bytes(&x, p, (block_range){0, p->net->n_blocks});
}

uint64_t state_rounding(const infer_model *m) {
    bool has_gpu = m->nodes[0].memory_need.gpu.buffers > 0;
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        has_gpu |= n->device && ((const remote *)n->device)->offer.gpu.free_bytes > 0;
    return (has_gpu ? ROUNDING_GPU : 0) + (model_splits_tensors(m) ? (uint64_t)m->info.n_nodes : 0);
}

record_header state_describe(const infer_model *m, record_kind kind, int first, int end) {
    record_header h = {RECORD_MAGIC,
                       RECORD_VERSION,
                       m->identity,
                       .kind = kind,
                       .start = (end - 1) / RECORD_PAGE_TOKENS * RECORD_PAGE_TOKENS,
                       first,
                       end};
    h.size = state_bytes(&m->plan, &h);
    if (kind == RECORD_PAGE && m->net.draft_inputs.keeps_rows) {
        h.drafter = m->drafter->identity;
        h.draft_size = state_bytes(&m->drafter->plan, &h);
    }
    return h;
}

int state_window_start(const network *net, int end, int n_spare) {
    return net->window ? max_int(end - (net->window - 1) - n_spare, 0) : end;
}

bool state_is_sound(const infer_model *m, const record_header *h) {
    if (h->kind >= RECORD_HISTORY || h->end < 1) return false;
    record_header ours = state_describe(m, (record_kind)h->kind, h->first, h->end);
    bool is_placed =
        h->kind == RECORD_PAGE
            ? h->first == h->start
            : h->first <= state_window_start(&m->net, h->end, 0) &&
                  h->first >= state_window_start(&m->net, h->end, attention_window_slack(0));
    return is_placed && h->start == ours.start && h->size == ours.size &&
           (h->drafter != ours.drafter || h->draft_size == ours.draft_size);
}

bool state_launch(infer_session *s, const state_record *m, transfer_kind kind, bool is_inward,
                  infer_error *err) {
    pipeline *p = &s->model->pipeline;
    if (!pipeline_wait(p, p->n_slots - 1, err)) return false;
    pending_step *f = pipeline_next(p);
    f->state_transfer = state_transfer_of(s->id, &m->header, kind, is_inward);
    f->bytes = m->bytes;
    return pipeline_launch(p, err);
}

// A page that was made with another drafter, or with none, leaves this one zeros.
static bool state_move_draft(infer_session *s, const state_record *m, bool is_inward,
                             infer_error *err) {
    const draft_network *d = s->model->drafter;
    const record_header *h = &m->header;
    const state_transfer x = state_transfer_of(s->id, h, TRANSFER_PAGE, is_inward);
    arena zeros = {.allocator = s->arena.allocator};
    uint8_t *bytes = h->drafter == d->identity
                         ? m->bytes + h->size
                         : arena_alloc(&zeros, state_bytes(&d->plan, h), 1, err);
    bool ok =
        bytes && drafter_catch_up(s, is_inward ? h->first : h->end, err) &&
        d->device->transfer_state(d->device, &x, bytes, (block_range){0, d->net.n_blocks}, err);
    if (is_inward) s->draft.n_filled = h->end;
    arena_free(&zeros);
    return ok;
}

bool state_move(infer_session *s, const state_record *m, transfer_kind kind, bool is_inward,
                infer_error *err) {
    const network *net = &s->model->net;
    const record_header *h = &m->header;
    if (!state_launch(s, m, kind, is_inward, err) || !pipeline_wait(&s->model->pipeline, 0, err) ||
        (kind == TRANSFER_PAGE && net->draft_inputs.keeps_rows &&
         !state_move_draft(s, m, is_inward, err))) {
        step_forget(s);
        return false;
    }
    if (!is_inward || kind == TRANSFER_PAGE) return true;
    s->n_evaluated = h->end;
    s->n_replayed = 0;
    s->restore = kind == TRANSFER_CHECKPOINT;
    if (s->restore) s->checkpoint = h->end;
    s->n_written = h->first > 0
                       ? h->first + net->window - 1 + attention_window_slack(s->model->info.n_batch)
                       : h->end;
    return true;
}
