// session_file.c: a session as a file of records: its history, its pages, perhaps its checkpoint,
// and the snapshot that it goes on from. The model's lock is taken for one record at a time.
#include "engine/engine.h"

// Attaches the session, and tells what would compute its state now.
static bool session_file_attach(infer_session *s, uint64_t *rounding, infer_error *err) {
    fair_lock_acquire(&s->model->lock);
    bool ok = session_attach(s, err);
    *rounding = nodes_rounding(s->model);
    fair_lock_release(&s->model->lock);
    return ok;
}

static bool session_file_transfer(infer_session *s, const state_record *r, transfer_kind kind,
                                  bool is_inward, infer_error *err) {
    const unsigned n_starts = s->n_starts;
    fair_lock_acquire(&s->model->lock);
    bool ok = session_attach(s, err);
    if (ok && s->n_starts != n_starts)
        ok = FAIL(err, INFER_ERROR_DEVICE, "a device started afresh meanwhile");
    if (ok) ok = is_inward ? session_import(s, r, kind, err) : session_export(s, r, kind, err);
    fair_lock_release(&s->model->lock);
    return ok;
}

// ---- Saving

static bool session_file_put(infer_session *s, store_writer *w, record_header h, transfer_kind kind,
                             infer_error *err) {
    arena a = {.allocator = s->arena.allocator};
    const state_record r = {.header = h,
                            .tokens = s->tokens + h.start,
                            .bytes = arena_reserve(&a, record_state_bytes(&h), 1, err)};
    bool ok = r.bytes && session_file_transfer(s, &r, kind, false, err);
    if (ok) record_write(&r, w);
    arena_free(&a);
    return ok && !w->failure;
}

// `n_saved` tokens will have their state in the file.
static void session_file_put_history(infer_session *s, store_writer *w, int n_saved,
                                     uint64_t rounding) {
    infer_model *m = s->model;
    const session_cursor *c = &s->cursor;
    const bool has_logits = c->has_logits && !s->n_candidates && n_saved == c->n_tokens;
    const record_header h = {
        .magic = RECORD_MAGIC,
        .version = RECORD_VERSION,
        .model = m->records.model,
        .kind = RECORD_HISTORY,
        .first = n_saved,
        .end = c->n_tokens,
        .size = has_logits ? (uint64_t)m->net.n_vocab * sizeof(float) : 0,
        .digest = digest_get(&m->digest),
        .revision = m->digest.revision,
        .rounding = c->is_imported ? ROUNDING_MIXED : rounding,
    };
    record_write(&(state_record){h, s->tokens, (uint8_t *)session_logits(s)}, w);
}

// The snapshot has as much of the sliding windows as the rings still hold, so that the restored
// session can go back a little too.
static bool session_file_put_snapshots(infer_session *s, store_writer *w, int end,
                                       infer_error *err) {
    const record_layout *layout = &s->model->records;
    const session_cursor *c = &s->cursor;
    if (c->limits.is_recurrent && c->checkpoint > 0 && cursor_can_rewind(c, c->checkpoint)) {
        record_header h = record_describe(layout, RECORD_CHECKPOINT, c->checkpoint, c->checkpoint);
        if (!session_file_put(s, w, h, TRANSFER_CHECKPOINT, err)) return false;
    }
    int first = record_window_start(layout, end, layout->most_spare);
    if (layout->window)
        first = max_int(first, record_window_start(layout, c->n_written, c->limits.window_slack));
    return session_file_put(s, w, record_describe(layout, RECORD_SNAPSHOT, first, end),
                            c->restore ? TRANSFER_CHECKPOINT : TRANSFER_LIVE, err);
}

static bool session_file_write(infer_session *s, store_writer *w, uint64_t rounding,
                               infer_error *err) {
    const record_layout *layout = &s->model->records;
    const int n_saved = s->cursor.n_evaluated - s->cursor.n_replayed;
    session_file_put_history(s, w, n_saved, rounding);
    for (int first = 0; first < n_saved; first += RECORD_PAGE_TOKENS) {
        const int end = min_int(first + RECORD_PAGE_TOKENS, n_saved);
        if (!session_file_put(s, w, record_describe(layout, RECORD_PAGE, first, end), TRANSFER_PAGE,
                              err))
            return false;
    }
    if (n_saved == 0 || !record_has_snapshots(layout)) return true;
    return session_file_put_snapshots(s, w, n_saved, err);
}

bool infer_session_save(infer_session *session, const char *path, infer_error *error) {
    if (!WITH_STATE_FILES) return FAIL_LEFT_OUT(error, "saved sessions");
    uint64_t rounding = 0;
    if (!argument_is_given(session, "session", error) ||
        !argument_is_given(path, "the session's path", error) ||
        !session_file_attach(session, &rounding, error))
        return false;
    store_writer w;
    store_begin(&w, path);
    bool ok = !w.failure && session_file_write(session, &w, rounding, error);
    if (ok && !w.failure) w.failure = system_sync(w.descriptor);
    if (!store_finish(&w, ok, "save the session", error)) {
        error_prefix(error, path);
        return false;
    }
    system_close(w.descriptor);
    return true;
}

// ---- Restoring

// Whether this model computes the file's first page, bit for bit.
static bool session_file_prove(infer_session *s, session_reader in, bool *holds, infer_error *err) {
    arena a = {.allocator = s->arena.allocator};
    state_record page;
    bool ok = session_reader_next(&in, &page, &a, err) &&
              proof_check_record(s, page.tokens, &page, holds, err);
    *holds = ok && *holds && page.header.size > 0;
    arena_free(&a);
    return ok;
}

static bool session_file_import(infer_session *s, session_reader *in, infer_error *err) {
    static const transfer_kind transfers[] = {[RECORD_PAGE] = TRANSFER_PAGE,
                                              [RECORD_SNAPSHOT] = TRANSFER_LIVE,
                                              [RECORD_CHECKPOINT] = TRANSFER_CHECKPOINT};
    while (!in->is_done) {
        arena a = {.allocator = s->arena.allocator};
        state_record r;
        bool ok = session_reader_next(in, &r, &a, err) &&
                  session_file_transfer(s, &r, transfers[r.header.kind], true, err);
        arena_free(&a);
        if (!ok) return false;
    }
    if (!record_has_snapshots(in->layout)) cursor_resume(&s->cursor, in->n_saved);
    return true;
}

// State of unknown weights is taken if its start can be reproduced; otherwise the history will be
// evaluated again. Its logits are never taken, since they depend on later weights too.
static bool session_file_replace(infer_session *s, session_reader *in, const state_record *history,
                                 bool is_known, uint64_t rounding, infer_error *err) {
    const record_header *h = &history->header;
    bool has_state = !in->is_done;
    if (has_state && !is_known && !session_file_prove(s, *in, &has_state, err)) return false;
    session_rewind(s, 0);
    memcpy(s->tokens, history->tokens, record_token_bytes(h));
    memcpy(s->logits, history->bytes, (size_t)h->size);
    cursor_set_prompt(&s->cursor, h->end);
    s->n_marks = s->n_candidates = 0;
    if (!has_state) return true;
    if (!session_file_import(s, in, err)) return false;
    cursor_finish_restore(&s->cursor, is_known && h->size > 0, is_known && h->rounding != rounding);
    return true;
}

static bool session_file_read(infer_session *s, const file *f, arena *a, infer_error *err) {
    infer_model *m = s->model;
    session_reader in;
    state_record history;
    const record_header *h = &history.header;
    if (!session_reader_open(&in, f, &m->records, s->cursor.limits.n_ctx, m->net.n_vocab, &history,
                             a, err) ||
        !session_check_tokens(s, 0, history.tokens, h->end, err))
        return false;
    digest_adopt(&m->digest, h->revision, h->digest);
    const bool is_known = h->digest && digest_get(&m->digest);
    if (is_known && h->digest != digest_get(&m->digest))
        return FAIL(err, INFER_ERROR_ARGUMENT, "it is of another model, whose weights differ");
    uint64_t rounding = 0;
    if (!session_file_attach(s, &rounding, err)) return false;
    if (session_file_replace(s, &in, &history, is_known, rounding, err)) return true;
    session_forget(s);
    cursor_set_prompt(&s->cursor, 0);
    return false;
}

bool infer_session_restore(infer_session *session, const char *path, infer_error *error) {
    if (!WITH_STATE_FILES) return FAIL_LEFT_OUT(error, "saved sessions");
    if (!argument_is_given(session, "session", error) ||
        !argument_is_given(path, "the session's path", error))
        return false;
    file f;
    arena a = {.allocator = session->arena.allocator};
    bool ok = file_open(&f, path, error) && session_file_read(session, &f, &a, error);
    if (!ok) error_prefix(error, path);
    file_close(&f);
    arena_free(&a);
    return ok;
}
