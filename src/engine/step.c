// step.c: cuts the unevaluated tokens of some sessions into batches, and runs them.
// Hooks are called between batches, outside the model's lock.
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

static step step_fill(infer_model *m, infer_session *first) {
    batch *b = &m->batch;
    step st = {.spans = b->spans, .tokens = b->tokens, .logits = b->logits, .hidden = b->hidden};
    for (infer_session *s = first; s; s = s->request.next) {
        int n_rows = min_int(s->n_tokens - s->n_evaluated, m->info.n_batch - st.n_rows);
        if (n_rows == 0) continue;
        int checkpoint = max_int(s->request.checkpoint - s->n_evaluated, 0);
        step_span span = {
            .session = s->id,
            .position = s->n_evaluated,
            .n_rows = n_rows,
            .n_outputs = step_set_outputs(s, s->n_evaluated + n_rows, b->logits + st.n_outputs,
                                          b->hidden + st.n_outputs),
            .checkpoint = s->request.checkpoint && checkpoint < n_rows ? checkpoint : -1,
            .restore = s->restore,
        };
        memcpy(b->tokens + st.n_rows, s->tokens + span.position,
               (size_t)n_rows * sizeof *b->tokens);
        b->sessions[st.n_spans] = s;
        b->spans[st.n_spans++] = span;
        st.n_rows += n_rows;
        st.n_outputs += span.n_outputs;
    }
    return st;
}

static void step_commit(infer_session *s, const step_span *span) {
    request *r = &s->request;
    size_t n_vocab = (size_t)s->model->net.n_vocab;
    s->n_evaluated += span->n_rows;
    s->restore = false;
    s->has_logits = s->n_evaluated == s->n_tokens;
    if (span->checkpoint >= 0) {
        s->checkpoint = span->position + span->checkpoint;
        r->checkpoint = 0;
    }
    if (s->has_logits && r->logits && r->n_outputs > 0)
        memcpy(r->logits + (size_t)(r->n_outputs - 1) * n_vocab, s->logits,
               n_vocab * sizeof(float));
}

static bool step_run_batch(infer_session *first, infer_error *err) {
    infer_model *m = first->model;
    pthread_mutex_lock(&m->lock);
    step st = step_fill(m, first);
    bool ok = m->device->run(m->device, &st, (block_range){0, m->net.n_blocks}, err);
    for (int i = 0; ok && i < st.n_spans; i++) step_commit(m->batch.sessions[i], &st.spans[i]);
    pthread_mutex_unlock(&m->lock);
    return ok;
}

// Tells each session that has work how far it is, and says whether any is left.
static bool step_report(infer_session *first, bool *finished, infer_error *err) {
    *finished = true;
    for (infer_session *s = first; s; s = s->request.next) {
        request *r = &s->request;
        int n_left = s->n_tokens - s->n_evaluated;
        *finished &= n_left == 0;
        if (r->n_to_do > 0 && !monitor_report(&s->monitor, (uint64_t)(r->n_to_do - n_left),
                                              (uint64_t)r->n_to_do, err))
            return false;
        if (n_left == 0) r->n_to_do = 0;
    }
    return true;
}

bool step_evaluate(infer_session *first, infer_error *err) {
    for (infer_session *s = first; s; s = s->request.next)
        s->request.n_to_do = s->n_tokens - s->n_evaluated;
    for (bool finished = false; step_report(first, &finished, err);) {
        if (finished) return true;
        if (!step_run_batch(first, err)) break;
    }
    for (infer_session *s = first; s; s = s->request.next)
        s->n_tokens = max_int(s->n_evaluated, s->request.n_tokens_before);
    return false;
}
