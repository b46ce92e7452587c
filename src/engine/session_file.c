// session_file.c: a session as a file of records: its history, its pages, perhaps its checkpoint,
// and the snapshot that it goes on from.
#include "engine/engine.h"

#include <unistd.h>

static bool session_file_move(infer_session *s, const state_record *m, transfer_kind kind,
                              bool is_inward, infer_error *err) {
    unsigned n_starts = s->n_starts;
    fair_lock_acquire(&s->model->lock);
    bool ok = step_attach(s, err) &&
              (s->n_starts == n_starts ||
               FAIL(err, INFER_ERROR_DEVICE, "a device started afresh meanwhile")) &&
              state_move(s, m, kind, is_inward, err);
    fair_lock_release(&s->model->lock);
    return ok;
}

static bool session_file_attach(infer_session *s, infer_error *err) {
    fair_lock_acquire(&s->model->lock);
    bool ok = step_attach(s, err);
    fair_lock_release(&s->model->lock);
    return ok;
}

// ---- Saving

static bool session_file_put(infer_session *s, store_writer *w, record_header h, transfer_kind kind,
                             infer_error *err) {
    arena a = {.allocator = s->arena.allocator};
    const state_record m = {h, s->tokens + h.start,
                            arena_reserve(&a, record_state_bytes(&h), 1, err)};
    bool ok = m.bytes && session_file_move(s, &m, kind, false, err);
    if (ok) record_write(&m, w);
    arena_free(&a);
    return ok && !w->failure;
}

static bool session_file_write(infer_session *s, store_writer *w, infer_error *err) {
    const infer_model *m = s->model;
    const network *net = &m->net;
    const int n = s->n_evaluated - s->n_replayed;
    state_record history = {{RECORD_MAGIC, RECORD_VERSION, m->identity, .kind = RECORD_HISTORY,
                             .first = n, s->n_tokens},
                            s->tokens,
                            (uint8_t *)s->logits};
    history.header.digest = digest_get(&s->model->digest);
    history.header.revision = m->digest.revision;
    fair_lock_acquire(&s->model->lock);
    history.header.rounding = s->is_imported ? ROUNDING_MIXED : state_rounding(m);
    fair_lock_release(&s->model->lock);
    if (s->has_logits && !s->n_candidates && n == s->n_tokens)
        history.header.size = (uint64_t)net->n_vocab * sizeof(float);
    record_write(&history, w);
    for (int at = 0; at < n; at += RECORD_PAGE_TOKENS)
        if (!session_file_put(
                s, w, state_describe(m, RECORD_PAGE, at, min_int(at + RECORD_PAGE_TOKENS, n)),
                TRANSFER_PAGE, err))
            return false;
    if (n == 0 || !network_needs_snapshots(net)) return true;
    if (net->is_recurrent && s->checkpoint > 0 &&
        !session_file_put(s, w, state_describe(m, RECORD_CHECKPOINT, s->checkpoint, s->checkpoint),
                          TRANSFER_CHECKPOINT, err))
        return false;
    int first =
        max_int(state_window_start(net, n, attention_window_slack(0)),
                state_window_start(net, s->n_written, attention_window_slack(m->info.n_batch)) *
                    (net->window > 0));
    return session_file_put(s, w, state_describe(m, RECORD_SNAPSHOT, first, n),
                            s->restore ? TRANSFER_CHECKPOINT : TRANSFER_LIVE, err);
}

bool infer_session_save(infer_session *session, const char *path, infer_error *error) {
    if (!argument_is_given(session, "session", error) ||
        !argument_is_given(path, "the session's path", error))
        return false;
    if (!session_file_attach(session, error)) return false;
    store_writer w;
    store_begin(&w, path);
    bool ok = !w.failure && session_file_write(session, &w, error);
    if (ok && !w.failure && fsync(w.descriptor) != 0) w.failure = errno;
    ok = store_finish(&w, ok, "save the session", error);
    if (ok)
        close(w.descriptor);
    else
        error_prefix(error, path);
    return ok;
}

// ---- Loading

static bool session_file_get(state_record *m, const file *f, uint64_t *offset, arena *a,
                             infer_error *err) {
    bool ok = (m->tokens = arena_reserve(a, record_token_bytes(&m->header), 1, err)) &&
              (m->bytes = arena_reserve(a, record_state_bytes(&m->header), 1, err)) &&
              record_read(m, f, *offset, err);
    *offset += record_file_bytes(&m->header);
    return ok;
}

static bool session_file_get_history(infer_session *s, state_record *m, const file *f,
                                     uint64_t *offset, arena *a, infer_error *err) {
    const record_header *h = &m->header;
    if (!record_read_header(&m->header, f, 0, s->model->identity, err)) return false;
    if (h->kind != RECORD_HISTORY || h->start != 0 ||
        (h->size > 0 &&
         (h->size != (uint64_t)s->model->net.n_vocab * sizeof(float) || h->first != h->end)))
        return FAIL(err, INFER_ERROR_FORMAT, "it does not begin with a history");
    return session_check_room(s, 0, h->end, err) && session_file_get(m, f, offset, a, err) &&
           session_check_tokens(s, 0, m->tokens, h->end, err);
}

// `*is_proven` is false if either side lacks a digest.
static bool session_file_check_weights(infer_session *s, const record_header *h, bool *is_proven,
                                       infer_error *err) {
    weight_digest *d = &s->model->digest;
    digest_adopt(d, h->revision, h->digest);
    *is_proven = h->digest && digest_get(d);
    return !*is_proven || h->digest == digest_get(d) ||
           FAIL(err, INFER_ERROR_ARGUMENT, "it is of another model, whose weights differ");
}

// Pages must come in order, and the snapshot last.
static bool session_file_is_due(const infer_session *s, const record_header *h, int n_paged,
                                int n) {
    if (!state_is_sound(s->model, h)) return false;
    if (n_paged < n)
        return h->kind == RECORD_PAGE && h->first == n_paged &&
               h->end == min_int(n_paged + RECORD_PAGE_TOKENS, n);
    return h->kind == RECORD_CHECKPOINT ? s->model->net.is_recurrent && h->end <= n
                                        : h->kind == RECORD_SNAPSHOT && h->end == n;
}

// Whether this model computes the file's first page, bit for bit.
static bool session_file_prove(infer_session *s, int n, const file *f, uint64_t offset, bool *holds,
                               infer_error *err) {
    arena a = {.allocator = s->arena.allocator};
    state_record page;
    bool ok = record_read_header(&page.header, f, offset, s->model->identity, err) &&
              (session_file_is_due(s, &page.header, 0, n) ||
               FAIL(err, INFER_ERROR_FORMAT, "it is damaged at byte %" PRIu64, offset)) &&
              session_file_get(&page, f, &offset, &a, err) &&
              proof_check_record(s, page.tokens, &page, holds, err);
    *holds = ok && *holds && page.header.size > 0;
    arena_free(&a);
    return ok;
}

static bool session_file_get_state(infer_session *s, int n, const file *f, uint64_t offset,
                                   infer_error *err) {
    bool ok = true;
    for (int n_paged = 0, is_whole = n == 0; ok && !is_whole;) {
        arena a = {.allocator = s->arena.allocator};
        state_record m;
        const record_header *h = &m.header;
        ok = record_read_header(&m.header, f, offset, s->model->identity, err) &&
             (session_file_is_due(s, h, n_paged, n) ||
              FAIL(err, INFER_ERROR_FORMAT, "it is damaged at byte %" PRIu64, offset)) &&
             session_file_get(&m, f, &offset, &a, err) &&
             session_file_move(s, &m, (transfer_kind)h->kind, true, err);
        arena_free(&a);
        n_paged = max_int(n_paged, h->end);
        is_whole =
            network_needs_snapshots(&s->model->net) ? h->kind == RECORD_SNAPSHOT : n_paged == n;
    }
    return ok;
}

bool infer_session_restore(infer_session *session, const char *path, infer_error *error) {
    if (!argument_is_given(session, "session", error) ||
        !argument_is_given(path, "the session's path", error))
        return false;
    infer_session *s = session;
    arena a = {.allocator = s->arena.allocator};
    file f = {0};
    state_record history;
    const record_header *h = &history.header;
    uint64_t offset = 0;
    bool is_proven = false;
    bool ok = file_open(&f, path, error) &&
              session_file_get_history(s, &history, &f, &offset, &a, error) &&
              session_file_check_weights(s, h, &is_proven, error) && session_file_attach(s, error);
    if (ok) {
        // State of unknown weights is taken if its start can be reproduced. Otherwise the history
        // is evaluated again. Its logits are never taken, as they depend on later weights too.
        bool has_state = is_proven || h->first == 0;
        ok = has_state || session_file_prove(s, h->first, &f, offset, &has_state, error);
        const int n_evaluated = has_state ? h->first : 0;
        session_rewind(s, 0);
        memcpy(s->tokens, history.tokens, record_token_bytes(h));
        memcpy(s->logits, history.bytes, (size_t)h->size);
        ok = ok && session_file_get_state(s, n_evaluated, &f, offset, error);
        s->n_prompt = s->n_tokens = ok ? h->end : 0;
        s->n_evaluated = s->last_snapshot = n_evaluated;
        s->has_logits = is_proven && h->size > 0;
        s->next_checkpoint = s->n_marks = s->n_candidates = 0;
        fair_lock_acquire(&s->model->lock);
        s->is_imported = n_evaluated > 0 && is_proven && h->rounding != state_rounding(s->model);
        fair_lock_release(&s->model->lock);
        if (!ok) step_forget(s);
    }
    if (!ok) error_prefix(error, path);
    file_close(&f);
    arena_free(&a);
    return ok;
}
