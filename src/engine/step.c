// step.c: cuts the unevaluated tokens of some sessions into batches, and runs them.
// A session counts a batch as evaluated once it is launched. If the batch then fails, the session's
// state is given up, and rebuilt from its history when it is next needed.
#include "engine/engine.h"

static int step_pending(const infer_session *s) {
    return max_int(s->request.end - s->cursor.n_evaluated, 0);
}

static double step_rows_left(const infer_session *first) {
    double n = 0;
    for (const infer_session *s = first; s; s = s->request.next)
        n += step_pending(s) + s->request.n_draft;
    return n;
}

// ---- Drafts

static bool step_is_decoding(const infer_session *s) {
    return s->request.may_draft && s->request.end == s->cursor.n_tokens &&
           cursor_n_pending(&s->cursor) == 1;
}

// A snapshot copies recurrent state as a step leaves it, which is before the step's draft. So a
// draft must stop short enough for a later step to end exactly at the next snapshot.
static int step_longest_draft(const infer_session *s) {
    int to_snapshot = reuse_rows_to_snapshot(s, INFER_MAX_DRAFT + 2);
    int most = to_snapshot == 1 ? INFER_MAX_DRAFT : to_snapshot - 2;
    return min_int(most, s->cursor.limits.n_ctx - s->cursor.n_tokens);
}

// Writes a draft after the history of each session that is decoding.
static bool step_draft(infer_session *first, infer_error *err) {
    infer_model *m = first->model;
    int n_decoding = 0;
    for (const infer_session *s = first; s; s = s->request.next)
        if (step_is_decoding(s)) n_decoding++;
    const int n_rows = (int)fmin(step_rows_left(first), m->info.n_batch);
    speculation_step planned = speculation_begin(&m->speculator, n_rows, n_decoding);
    int n_free_rows = m->info.n_batch - n_decoding;
    for (infer_session *s = first; s && n_free_rows > 0; s = s->request.next) {
        if (!step_is_decoding(s)) continue;
        const int n_tokens = s->cursor.n_tokens;
        int n =
            speculation_draft(&m->speculator, &planned, &s->draft, n_tokens, s->tokens + n_tokens,
                              min_int(n_free_rows, step_longest_draft(s)), err);
        if (n < 0) return false;
        s->request.n_draft = n;
        n_free_rows -= n;
    }
    return true;
}

// ---- One batch

// Points the span's output rows at the caller's memory, and returns how many it has. A history's
// last token is always an output, which gives the session its logits, and so is each drafted token.
static int step_set_outputs(const infer_session *s, const step_span *span, float **logits,
                            float **hidden) {
    const session_request *r = &s->request;
    const size_t n_vocab = (size_t)s->model->net.n_vocab, n_embd = (size_t)s->model->net.n_embd;
    const int n_wanted = r->logits || r->hidden ? r->n_outputs : 0;
    const int first_wanted = s->cursor.n_tokens - n_wanted, last = s->cursor.n_tokens - 1;
    int n = 0;
    for (int at = max_int(span->position, min_int(first_wanted, last));
         at < span->position + span->n_rows; at++, n++) {
        const size_t index = (size_t)(at - first_wanted);
        logits[n] = n_wanted && r->logits ? r->logits + index * n_vocab : NULL;
        hidden[n] = n_wanted && r->hidden ? r->hidden + index * n_embd : NULL;
        if (at >= last) logits[n] = s->logits + (size_t)(at - last) * n_vocab;
    }
    return n;
}

// A step asks the ranks for as many candidates as any of its outputs needs. 0 stands for all.
static void step_add_candidates(step *st, int n_candidates) {
    if (st->n_outputs == 0)
        st->n_candidates = n_candidates;
    else if (st->n_candidates > 0)
        st->n_candidates = n_candidates ? max_int(st->n_candidates, n_candidates) : 0;
}

// Takes a session's next `n_rows` into the step, and after them `n_draft` of its drafted tokens.
static void step_add_span(pending_step *slot, infer_session *s, int n_rows, int n_draft) {
    step *st = &slot->step;
    step_span span = cursor_advance(&s->cursor, n_rows, n_draft);
    span.session = s->id;
    span.is_version_1 = s->proves_version_1;
    span.n_outputs =
        step_set_outputs(s, &span, slot->logits + st->n_outputs, slot->hidden + st->n_outputs);
    memcpy(slot->tokens + st->n_rows, s->tokens + span.position,
           (size_t)span.n_rows * sizeof *slot->tokens);
    slot->contexts[st->n_spans] = (step_context){s->tokens, s->cursor.n_tokens};
    s->n_candidates = s->model->tp_group ? s->request.n_candidates : 0;
    if (span.n_outputs > 0) step_add_candidates(st, s->n_candidates);
    s->request.n_draft = 0;
    s->info.n_drafted += (uint64_t)n_draft;

    slot->drafts[st->n_spans] = &s->draft;
    slot->spans[st->n_spans] = span;
    st->n_spans++;
    st->n_rows += span.n_rows;
    st->n_outputs += span.n_outputs;
}

// A step with no outputs skips the layers that share KV caches, so a prompt's last token waits for
// the next step. That pays if the rows before it take longer than a decoded token.
static int step_rows_to_take(const infer_session *s, int n_free) {
    enum { LEAST_SKIPPED_ROWS = 32 };
    const int n = min_int(step_pending(s), n_free);
    const bool holds_last_back = s->model->plan.has_stateless_layers && n > LEAST_SKIPPED_ROWS &&
                                 n == cursor_n_pending(&s->cursor) && s->request.n_outputs <= 1;
    return reuse_rows_to_snapshot(s, holds_last_back ? n - 1 : n);
}

static bool step_launch(infer_session *first, int n_rows, infer_error *err) {
    pipeline *p = &first->model->pipeline;
    pending_step *slot = pipeline_reserve(p, err);
    if (!slot) return false;
    for (infer_session *s = first; s; s = s->request.next) {
        const int n_free = n_rows - slot->step.n_rows;
        const int n = step_rows_to_take(s, n_free);
        s->request.is_in_step = n > 0;
        if (n > 0) step_add_span(slot, s, n, min_int(s->request.n_draft, n_free - n));
    }
    if (!pipeline_launch(p, err)) return false;
    for (infer_session *s = first; s; s = s->request.next)
        if (s->request.is_in_step && !reuse_take_snapshots(s, err)) return false;
    return true;
}

// ---- All the batches

// Tells each session that has work how far it is. Fails if a hook cancels.
static bool step_report(infer_session *first, infer_error *err) {
    // While batches may still be on their way, no session is reported as done.
    const bool is_drained = first->model->pipeline.n_slots == 1 || step_rows_left(first) == 0;
    for (infer_session *s = first; s; s = s->request.next) {
        session_request *r = &s->request;
        const int n_left = max_int(step_pending(s), is_drained ? 0 : 1);
        if (r->n_to_do > 0 && !monitor_report(&s->monitor, (uint64_t)(r->n_to_do - n_left),
                                              (uint64_t)r->n_to_do, err))
            return false;
        if (n_left == 0) r->n_to_do = 0;
    }
    return true;
}

// The prompt cache may have some of the state that a session has lost, though not its outputs.
static bool step_recover(infer_session *s, infer_error *err) {
    session_request *r = &s->request;
    if (!s->cursor.has_lost_state || s->cursor.n_evaluated > 0) return true;
    bool may_resume = prompt_cache_is_open(&s->model->prompt_cache) && !r->logits && !r->hidden;
    if (may_resume && !s->is_proving && !reuse_resume(s, 0, err)) return false;
    r->n_reused = s->cursor.n_evaluated;
    if (r->n_most) r->end = min_int(r->end, s->cursor.n_evaluated + r->n_most);
    r->n_to_do = step_pending(s);
    return true;
}

// A session that has nothing to do keeps its logits, whatever the devices have lost.
static bool step_attach_all(infer_session *first, infer_error *err) {
    unsigned n_starts = pipeline_revive(&first->model->pipeline, &first->monitor, err);
    if (n_starts == 0) return false;
    for (infer_session *s = first; s; s = s->request.next) {
        if (step_pending(s) == 0) continue;
        if (!session_attach_ready(s, n_starts, err) || !step_recover(s, err)) return false;
    }
    return true;
}

// Launches one batch. With workers it keeps the pipeline full, until the work is done, another
// thread wants the lock, or a hook cancels, which sets `cancelled`. Then it waits for them all.
static bool step_run_batches(infer_session *first, infer_error *cancelled, infer_error *err) {
    infer_model *m = first->model;
    pipeline *p = &m->pipeline;
    const bool drafts = m->net.draft_inputs.n_tentative > 0 && step_is_decoding(first);
    if (drafts && !step_draft(first, err)) return false;
    const double n_rows = step_rows_left(first), start = thread_seconds();
    do {
        int n_batch = pipeline_batch_rows(p, n_rows, n_rows - step_rows_left(first));
        if (!step_launch(first, n_batch, err)) return false;
    } while (p->n_slots > 1 && step_rows_left(first) > 0 && !fair_lock_has_queue(&m->lock) &&
             step_report(first, cancelled));
    if (!pipeline_drain(p, err)) return false;
    if (drafts && step_rows_left(first) == 0)
        speculation_time(&m->speculator, (int)n_rows, thread_seconds() - start);
    return true;
}

// One turn with the model's lock. A worker that hangs up may be there again at once, as when it
// took the coordinator for dead, so each call gets one retry.
static bool step_run_locked(infer_session *first, bool *may_retry, infer_error *err) {
    infer_model *m = first->model;
    if (!step_attach_all(first, err)) return false;
    if (step_rows_left(first) == 0) return true;
    infer_error fault, cancelled;
    cancelled.code = INFER_OK;
    const bool ok = step_run_batches(first, &cancelled, &fault);
    prompt_cache_commit(&m->prompt_cache, ok);
    if (ok) return !cancelled.code || FAIL(err, cancelled.code, "%s", cancelled.message);

    for (infer_session *s = first; s; s = s->request.next) session_forget(s);
    const bool retries = *may_retry && !cancelled.code && pipeline_has_hung_up(&m->pipeline);
    *may_retry = false;
    return retries || FAIL(err, fault.code, "%s", fault.message);
}

// The last token's logits went to the session, so the caller gets a copy.
static void step_copy_last_logits(const infer_session *s) {
    const session_request *r = &s->request;
    const size_t n_vocab = (size_t)s->model->net.n_vocab;
    if (r->logits && r->n_outputs > 0 && cursor_n_pending(&s->cursor) == 0)
        memcpy(r->logits + (size_t)(r->n_outputs - 1) * n_vocab, session_logits(s),
               n_vocab * sizeof(float));
}

bool step_evaluate(infer_session *first, infer_error *err) {
    infer_model *m = first->model;
    for (infer_session *s = first; s; s = s->request.next) {
        s->request.n_reused = s->cursor.n_evaluated;
        s->request.n_to_do = step_pending(s);
    }
    bool ok = step_report(first, err), may_retry = true;
    while (ok && step_rows_left(first) > 0) {
        fair_lock_acquire(&m->lock);
        ok = step_run_locked(first, &may_retry, err);
        fair_lock_release(&m->lock);
        ok = ok && step_report(first, err);
    }
    for (infer_session *s = first; s; s = s->request.next) {
        step_copy_last_logits(s);
        if (!ok) cursor_truncate(&s->cursor, s->request.n_tokens_before);
    }
    return ok;
}
