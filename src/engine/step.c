// step.c: cuts the unevaluated tokens of some sessions into batches, and runs them.
// A session counts a batch as evaluated once it is launched. If it never lands, the session's state
// is given up, and rebuilt from its history when it is next needed.
#include "engine/engine.h"

// Points the span's output rows at the caller's memory. A history's last row is always an output,
// which gives the session its logits.
static int step_set_outputs(const infer_session *s, int end, float **logits, float **hidden) {
    const request *r = &s->request;
    const network *net = &s->model->net;
    int n_wanted = r->logits || r->hidden ? r->n_outputs : 0, n = 0;
    for (int at = max_int(s->n_evaluated, s->n_tokens - max_int(n_wanted, 1)); at < end;
         at++, n++) {
        int index = at - (s->n_tokens - n_wanted);
        bool wanted = n_wanted > 0;
        logits[n] = wanted && r->logits ? r->logits + (size_t)index * (size_t)net->n_vocab : NULL;
        hidden[n] = wanted && r->hidden ? r->hidden + (size_t)index * (size_t)net->width : NULL;
        if (at == s->n_tokens - 1) logits[n] = s->logits;
    }
    return n;
}

// Takes a session's next rows into the step.
static void step_add_span(flight *f, infer_session *s, int n_rows) {
    step *st = &f->step;
    request *r = &s->request;
    if (s->checkpoint && r->checkpoint < s->n_evaluated) r->checkpoint = 0; // too late for it
    int checkpoint = max_int(r->checkpoint - s->n_evaluated, 0);
    step_span span = {
        .session = s->id,
        .position = s->n_evaluated,
        .n_rows = n_rows,
        .n_outputs = step_set_outputs(s, s->n_evaluated + n_rows, f->logits + st->n_outputs,
                                      f->hidden + st->n_outputs),
        .checkpoint = r->checkpoint && checkpoint < n_rows ? checkpoint : -1,
        .restore = s->restore,
    };
    memcpy(f->tokens + st->n_rows, s->tokens + span.position, (size_t)n_rows * sizeof *f->tokens);
    f->spans[st->n_spans++] = span;
    st->n_rows += n_rows;
    st->n_outputs += span.n_outputs;

    s->n_evaluated += n_rows;
    s->n_written = max_int(span.position > 0 ? s->n_written : 0, s->n_evaluated);
    s->restore = false;
    s->has_logits = s->n_evaluated == s->n_tokens;
    if (span.checkpoint >= 0) {
        s->checkpoint = span.position + span.checkpoint;
        r->checkpoint = 0;
    }
}

static double step_rows_left(const infer_session *first) {
    double n = 0;
    for (const infer_session *s = first; s; s = s->request.next) n += s->n_tokens - s->n_evaluated;
    return n;
}

static bool step_launch(infer_session *first, int n_rows, infer_error *err) {
    pipeline *p = &first->model->pipeline;
    if (!pipeline_land(p, p->n_slots - 1, err)) return false;
    flight *f = pipeline_next(p);
    f->step.n_spans = f->step.n_rows = f->step.n_outputs = 0;
    for (infer_session *s = first; s; s = s->request.next) {
        int n = min_int(s->n_tokens - s->n_evaluated, n_rows - f->step.n_rows);
        if (n > 0) step_add_span(f, s, n);
    }
    return pipeline_launch(p, err);
}

// Tells each session that has work how far it is.
static bool step_report(infer_session *first, infer_error *err) {
    bool has_landed = first->model->pipeline.n_slots == 1 || step_rows_left(first) == 0;
    for (infer_session *s = first; s; s = s->request.next) {
        request *r = &s->request;
        int n_left = max_int(s->n_tokens - s->n_evaluated, !has_landed);
        if (r->n_to_do > 0 && !monitor_report(&s->monitor, (uint64_t)(r->n_to_do - n_left),
                                              (uint64_t)r->n_to_do, err))
            return false;
        if (n_left == 0) r->n_to_do = 0;
    }
    return true;
}

void step_detach(infer_session *s) {
    for (node *n = s->model->nodes; n < s->model->nodes + s->model->info.n_nodes; n++)
        if (n->device) n->device->close_session(n->device, s->id);
}

static void step_forget(infer_session *s) {
    if (!s->request.checkpoint) s->request.checkpoint = s->checkpoint;
    s->n_evaluated = s->checkpoint = s->request.n_reused = 0;
    s->request.n_to_do = s->n_tokens;
    s->n_starts = 0;
    s->has_logits = s->restore = false;
}

bool step_attach(infer_session *first, infer_error *err) {
    infer_model *m = first->model;
    unsigned n_starts = pipeline_revive(&m->pipeline, &first->monitor, err);
    for (infer_session *s = first; s && n_starts > 0; s = s->request.next) {
        if (s->n_starts == n_starts || (s->has_logits && s->n_evaluated == s->n_tokens)) continue;
        step_forget(s);
        step_detach(s);
        for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
            if (n->device && !n->device->open_session(n->device, s->id, s->n_ctx, err))
                return false;
        s->n_starts = n_starts;
    }
    return n_starts > 0;
}

// Keeps the pipeline full until the work is done, a hook cancels, or another thread wants a turn.
// With one machine, that is one batch. A worker that hangs up may be there again at once, as when
// it took this machine for dead, so each call has one more try.
static bool step_take_turn(infer_session *first, bool *may_retry, infer_error *err) {
    infer_model *m = first->model;
    if (!step_attach(first, err)) return false;
    double n_rows = step_rows_left(first);
    infer_error fault;
    bool ok = true, is_wanted = true;
    do
        ok = step_launch(first, pipeline_batch_rows(m, n_rows, n_rows - step_rows_left(first)),
                         &fault);
    while (ok && m->pipeline.n_slots > 1 && step_rows_left(first) > 0 &&
           !turnstile_has_queue(&m->turn) && (is_wanted = step_report(first, err)));
    if (ok && pipeline_land(&m->pipeline, 0, &fault)) return is_wanted;
    for (infer_session *s = first; s; s = s->request.next) step_forget(s);
    bool retries = is_wanted && *may_retry && pipeline_has_hung_up(&m->pipeline);
    *may_retry = false;
    return retries || FAIL(err, fault.code, "%s", fault.message);
}

bool step_evaluate(infer_session *first, infer_error *err) {
    infer_model *m = first->model;
    for (infer_session *s = first; s; s = s->request.next) {
        s->request.n_reused = s->n_evaluated;
        s->request.n_to_do = s->n_tokens - s->n_evaluated;
    }
    bool ok = step_report(first, err), may_retry = true;
    while (ok && step_rows_left(first) > 0) {
        turnstile_enter(&m->turn);
        ok = step_take_turn(first, &may_retry, err);
        turnstile_leave(&m->turn);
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
