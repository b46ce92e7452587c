// step.c: cuts the unevaluated tokens of some sessions into batches, and runs them.
// A session counts a batch as evaluated once it is launched. If it never lands, the session's state
// is given up, and rebuilt from its history when it is next needed.
#include "engine/engine.h"

// Points the span's output rows at the caller's memory. A history's last row is always an output,
// which gives the session its logits, and so is each draft.
static int step_set_outputs(const infer_session *s, int end, float **logits, float **hidden) {
    const request *r = &s->request;
    const network *net = &s->model->net;
    int n_wanted = r->logits || r->hidden ? r->n_outputs : 0, n = 0;
    for (int at = max_int(s->n_evaluated, s->n_tokens - max_int(n_wanted, 1)); at < end;
         at++, n++) {
        int index = at - (s->n_tokens - n_wanted);
        bool wanted = n_wanted > 0;
        logits[n] = wanted && r->logits ? r->logits + (size_t)index * (size_t)net->n_vocab : NULL;
        hidden[n] = wanted && r->hidden ? r->hidden + (size_t)index * (size_t)net->n_embd : NULL;
        if (at >= s->n_tokens - 1)
            logits[n] = s->rows + (size_t)(at - s->n_tokens + 1) * (size_t)net->n_vocab;
    }
    return n;
}

// Takes a session's next rows into the step, and after them some of its drafts.
static void step_add_span(pending_step *f, infer_session *s, int n_rows, int n_draft) {
    step *st = &f->step;
    if (s->checkpoint && s->next_checkpoint < s->n_evaluated) s->next_checkpoint = 0; // too late
    int checkpoint = max_int(s->next_checkpoint - s->n_evaluated, 0);
    step_span span = {
        .session = s->id,
        .position = s->n_evaluated,
        .n_rows = n_rows + n_draft,
        .n_outputs = step_set_outputs(s, s->n_evaluated + n_rows + n_draft,
                                      f->logits + st->n_outputs, f->hidden + st->n_outputs),
        .checkpoint = s->next_checkpoint && checkpoint < n_rows ? checkpoint : -1,
        .restore = s->restore,
        .n_tentative = n_draft,
        .n_replayed = s->n_replayed,
    };
    memcpy(f->tokens + st->n_rows, s->tokens + span.position,
           (size_t)span.n_rows * sizeof *f->tokens);
    s->n_candidates = s->model->tp_group ? s->request.n_candidates : 0;
    if (span.n_outputs > 0 && (st->n_outputs == 0 || st->n_candidates > 0))
        st->n_candidates = s->n_candidates ? max_int(st->n_candidates, s->n_candidates) : 0;
    f->sessions[st->n_spans] = s;
    f->spans[st->n_spans++] = span;
    st->n_rows += span.n_rows;
    st->n_outputs += span.n_outputs;

    s->n_evaluated += n_rows;
    s->n_written = max_int(span.position > 0 ? s->n_written : 0, span.position + span.n_rows);
    s->is_imported &= span.position > 0;
    s->restore = false;
    s->has_logits = s->n_evaluated == s->n_tokens;
    s->logits = s->rows;
    s->n_replayed = s->request.n_draft = 0;
    s->n_verified = n_draft;
    s->info.n_drafted += (uint64_t)n_draft;
    if (span.checkpoint >= 0) {
        s->checkpoint = span.position + span.checkpoint;
        s->next_checkpoint = 0;
    }
}

static int step_pending(const infer_session *s) {
    return max_int(s->request.end - s->n_evaluated, 0);
}

static double step_rows_left(const infer_session *first) {
    double n = 0;
    for (const infer_session *s = first; s; s = s->request.next)
        n += step_pending(s) + s->request.n_draft;
    return n;
}

static bool step_launch(infer_session *first, int n_rows, infer_error *err) {
    pipeline *p = &first->model->pipeline;
    if (!pipeline_wait(p, p->n_slots - 1, err)) return false;
    pending_step *f = pipeline_next(p);
    f->bytes = NULL;
    f->step.n_spans = f->step.n_rows = f->step.n_outputs = f->step.n_candidates = 0;
    for (infer_session *s = first; s; s = s->request.next) {
        int room = n_rows - f->step.n_rows,
            n = reuse_rows_to_snapshot(s, min_int(step_pending(s), room));
        if (n > 0) step_add_span(f, s, n, min_int(s->request.n_draft, room - n));
    }
    bool ok = pipeline_launch(p, err);
    for (int i = 0, n = f->step.n_spans; ok && i < n; i++) ok = reuse_follow(f->sessions[i], err);
    return ok;
}

// Tells each session that has work how far it is.
static bool step_report(infer_session *first, infer_error *err) {
    bool has_landed = first->model->pipeline.n_slots == 1 || step_rows_left(first) == 0;
    for (infer_session *s = first; s; s = s->request.next) {
        request *r = &s->request;
        int n_left = max_int(step_pending(s), !has_landed);
        if (r->n_to_do > 0 && !monitor_report(&s->monitor, (uint64_t)(r->n_to_do - n_left),
                                              (uint64_t)r->n_to_do, err))
            return false;
        if (n_left == 0) r->n_to_do = 0;
    }
    return true;
}

void step_detach(infer_session *s) {
    const pipeline *p = &s->model->pipeline;
    for (int i = 0; i < p->n_devices; i++) p->devices[i]->close_session(p->devices[i], s->id);
}

void step_forget(infer_session *s) {
    if (!s->next_checkpoint) s->next_checkpoint = s->checkpoint;
    s->n_evaluated = s->checkpoint = s->last_snapshot = s->n_verified = s->n_replayed = 0;
    s->request.n_reused = s->request.n_draft = 0;
    s->request.n_to_do = s->request.end;
    s->n_starts = 0;
    s->has_lost_state = true;
    s->has_logits = s->restore = s->is_imported = false;
    s->draft = (draft_session){.features = s->draft.features};
}

static bool step_open(infer_session *s, unsigned n_starts, infer_error *err) {
    const infer_model *m = s->model;
    if (s->n_starts == n_starts) return true;
    step_forget(s);
    step_detach(s);
    for (int i = 0; i < m->pipeline.n_devices; i++) {
        device *d = m->pipeline.devices[i];
        bool drafts = m->drafter && d == m->drafter->device;
        if (!d->open_session(d, s->id, drafts ? drafter_context(m->drafter, s->n_ctx) : s->n_ctx,
                             err))
            return false;
    }
    s->n_starts = n_starts;
    return true;
}

bool step_attach(infer_session *s, infer_error *err) {
    unsigned n_starts = pipeline_revive(&s->model->pipeline, &s->monitor, err);
    return n_starts > 0 && step_open(s, n_starts, err);
}

// The prompt cache may have some of what a session has lost, but it has no outputs.
static bool step_recover(infer_session *s, infer_error *err) {
    request *r = &s->request;
    if (!s->has_lost_state || s->n_evaluated > 0) return true;
    if (s->model->prompts.found && !r->logits && !r->hidden && !reuse_resume(s, 0, err))
        return false;
    r->n_reused = s->last_snapshot = s->n_evaluated;
    if (r->n_most) r->end = min_int(r->end, s->n_evaluated + r->n_most);
    r->n_to_do = step_pending(s);
    return true;
}

// A session that has nothing to do keeps its logits, whatever the devices have lost.
static bool step_attach_all(infer_session *first, infer_error *err) {
    unsigned n_starts = pipeline_revive(&first->model->pipeline, &first->monitor, err);
    for (infer_session *s = first; s && n_starts > 0; s = s->request.next)
        if (step_pending(s) > 0 && !(step_open(s, n_starts, err) && step_recover(s, err)))
            return false;
    return n_starts > 0;
}

// Keeps the pipeline full until the work is done, a hook cancels, or another thread wants a turn.
// With one machine, that is one batch. A worker that hangs up may be there again at once, as when
// it took this machine for dead, so each call has one more try.
static bool step_run_locked(infer_session *first, bool *may_retry, infer_error *err) {
    infer_model *m = first->model;
    if (!step_attach_all(first, err)) return false;
    if (step_rows_left(first) == 0) return true;
    infer_error fault;
    bool speculates = m->net.draft_inputs.n_tentative > 0 && session_is_generating(first),
         is_wanted = true;
    bool ok = !speculates ||
              speculation_plan(first, (int)fmin(step_rows_left(first), m->info.n_batch), &fault);
    double n_rows = step_rows_left(first), start = thread_seconds();
    do
        ok =
            ok && step_launch(first, pipeline_batch_rows(m, n_rows, n_rows - step_rows_left(first)),
                              &fault);
    while (ok && m->pipeline.n_slots > 1 && step_rows_left(first) > 0 &&
           !fair_lock_has_queue(&m->lock) && (is_wanted = step_report(first, err)));
    ok = ok && pipeline_wait(&m->pipeline, 0, &fault);
    prompt_cache_commit(&m->prompts, ok);
    if (ok && speculates && step_rows_left(first) == 0)
        speculation_time(m, (int)n_rows, thread_seconds() - start);
    if (ok) return is_wanted;
    for (infer_session *s = first; s; s = s->request.next) step_forget(s);
    bool retries = is_wanted && *may_retry && pipeline_has_hung_up(&m->pipeline);
    *may_retry = false;
    return retries || FAIL(err, fault.code, "%s", fault.message);
}

bool step_evaluate(infer_session *first, infer_error *err) {
    infer_model *m = first->model;
    for (infer_session *s = first; s; s = s->request.next) {
        s->request.n_reused = s->n_evaluated;
        s->request.n_to_do = step_pending(s);
    }
    bool ok = step_report(first, err), may_retry = true;
    while (ok && step_rows_left(first) > 0) {
        fair_lock_acquire(&m->lock);
        ok = step_run_locked(first, &may_retry, err);
        fair_lock_release(&m->lock);
        ok = ok && step_report(first, err);
    }
    size_t n_vocab = (size_t)m->net.n_vocab;
    for (infer_session *s = first; s; s = s->request.next) {
        const request *r = &s->request;
        if (s->n_evaluated == s->n_tokens && r->logits && r->n_outputs > 0)
            memcpy(r->logits + (size_t)(r->n_outputs - 1) * n_vocab, s->logits,
                   n_vocab * sizeof(float));
        if (!ok) s->n_tokens = max_int(s->n_evaluated, r->n_tokens_before);
    }
    return ok;
}
