// session_state.c: a session's state on the devices: opening it, giving it up, and copying it to
// and from records.
#include "engine/engine.h"

_Static_assert((int)RECORD_PAGE_TOKENS <= (int)NODE_MAX_PAGE, "a page is one state transfer");

void session_rewind(infer_session *s, int n) {
    drafting_rewind(s->model->speculator.network, &s->draft, n);
    speculation_discard(&s->draft.stats);
    cursor_rewind(&s->cursor, n);
}

void session_forget(infer_session *s) {
    cursor_forget(&s->cursor);
    drafting_forget(&s->draft);
    s->n_starts = 0;
    s->request.n_reused = s->request.n_draft = 0;
    s->request.n_to_do = s->request.end;
}

// ---- Opening

void session_detach(infer_session *s) {
    const pipeline *p = &s->model->pipeline;
    for (int i = 0; i < p->n_devices; i++) p->devices[i]->close_session(p->devices[i], s->id);
}

bool session_attach_ready(infer_session *s, unsigned n_starts, infer_error *err) {
    const pipeline *p = &s->model->pipeline;
    if (s->n_starts == n_starts) return true;
    session_forget(s);
    session_detach(s);
    for (int i = 0; i < p->n_devices; i++) {
        device *d = p->devices[i];
        int n_ctx = s->cursor.limits.n_ctx;
        if (p->drafter && d == p->drafter->device) n_ctx = draft_network_context(p->drafter, n_ctx);
        if (!d->open_session(d, s->id, n_ctx, err)) return false;
    }
    s->n_starts = n_starts;
    return true;
}

bool session_attach(infer_session *s, infer_error *err) {
    unsigned n_starts = pipeline_revive(&s->model->pipeline, &s->monitor, err);
    return n_starts > 0 && session_attach_ready(s, n_starts, err);
}

// ---- Copying

static state_transfer session_describe_transfer(const infer_session *s, const record_header *h,
                                                transfer_kind kind, bool is_inward) {
    return (state_transfer){s->id, kind, h->first, h->end, is_inward, s->proves_version_1};
}

static bool session_launch_transfer(infer_session *s, state_transfer x, uint8_t *bytes,
                                    infer_error *err) {
    pending_step *slot = pipeline_reserve(&s->model->pipeline, err);
    if (!slot) return false;
    slot->transfer = x;
    slot->transfer_bytes = bytes;
    return pipeline_launch(&s->model->pipeline, err);
}

bool session_begin_export(infer_session *s, const state_record *snapshot, transfer_kind kind,
                          infer_error *err) {
    const state_transfer x = session_describe_transfer(s, &snapshot->header, kind, false);
    return session_launch_transfer(s, x, snapshot->bytes, err);
}

// A page holds the drafter's KV caches after the model's. One that was made with another drafter,
// or with none, gives this drafter zeros.
static bool session_transfer_draft_page(infer_session *s, const state_transfer *x,
                                        const state_record *r, infer_error *err) {
    const infer_model *m = s->model;
    if (x->kind != TRANSFER_PAGE || !m->net.draft_inputs.keeps_rows) return true;
    arena zeros = {.allocator = s->arena.allocator};
    uint8_t *bytes = r->bytes + r->header.size;
    if (r->header.drafter != m->records.drafter)
        bytes = arena_alloc(&zeros, (size_t)(x->end - x->first),
                            (size_t)m->records.draft_position_bytes, err);
    bool ok = WITH_DRAFT_NETWORKS && bytes &&
              drafting_transfer_page(m->speculator.network, &s->draft, x, bytes, err);
    arena_free(&zeros);
    return ok;
}

static bool session_transfer(infer_session *s, const state_record *r, transfer_kind kind,
                             bool is_inward, infer_error *err) {
    const state_transfer x = session_describe_transfer(s, &r->header, kind, is_inward);
    if (session_launch_transfer(s, x, r->bytes, err) && pipeline_drain(&s->model->pipeline, err) &&
        session_transfer_draft_page(s, &x, r, err))
        return true;
    session_forget(s);
    return false;
}

bool session_export(infer_session *s, const state_record *r, transfer_kind kind, infer_error *err) {
    return session_transfer(s, r, kind, false, err);
}

bool session_import(infer_session *s, const state_record *r, transfer_kind kind, infer_error *err) {
    if (!session_transfer(s, r, kind, true, err)) return false;
    if (kind != TRANSFER_PAGE)
        cursor_resume_snapshot(&s->cursor, r->header.first, r->header.end,
                               kind == TRANSFER_CHECKPOINT);
    return true;
}
