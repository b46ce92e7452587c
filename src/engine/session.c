// session.c: the public calls on a session. Each edits the history, then has what is new evaluated.
#include "engine/engine.h"
#include "engine/sampler.h"

// A prompt ends with the opening of the reply, which the next prompt may spell differently.
enum { SESSION_CHECKPOINT_DISTANCE = 8 };

static bool session_open(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    s->tokens = arena_reserve(&s->arena, (size_t)s->n_ctx, sizeof *s->tokens, err);
    s->logits = arena_reserve(&s->arena, (size_t)m->net.n_vocab, sizeof *s->logits, err);
    if (!s->tokens || !s->logits) return false;
    turnstile_enter(&m->turn);
    s->id = m->n_sessions_made = m->n_sessions_made % INT_MAX + 1;
    bool ok = budget_admit(s, err) && step_attach(s, err);
    turnstile_leave(&m->turn);
    return ok;
}

infer_session *infer_session_new(infer_model *model, const infer_session_options *options,
                                 infer_error *error) {
    const infer_session_options o = options ? *options : (infer_session_options){0};
    if (!model || model->pipeline.n_stages == 0) {
        error_set(error, INFER_ERROR_ARGUMENT, "a session needs a model with its weights loaded");
        return NULL;
    }
    if (o.n_ctx < 0 || o.n_ctx > model->info.n_ctx) {
        error_set(error, INFER_ERROR_ARGUMENT, "n_ctx is %d; it must be from 0 to the model's %d",
                  o.n_ctx, model->info.n_ctx);
        return NULL;
    }
    arena a = {.allocator = model->arena.allocator};
    infer_session *s = arena_alloc(&a, 1, sizeof *s, error);
    if (!s) return NULL;
    *s = (infer_session){.arena = a,
                         .model = model,
                         .monitor = {o.user, o.progress, o.cancel},
                         .n_ctx = o.n_ctx ? o.n_ctx : model->info.n_ctx};
    if (session_open(s, error)) return s;
    infer_session_free(s);
    return NULL;
}

void infer_session_free(infer_session *session) {
    if (!session) return;
    infer_model *m = session->model;
    turnstile_enter(&m->turn);
    step_detach(session);
    budget_dismiss(session);
    turnstile_leave(&m->turn);
    arena_free(&session->arena);
}

static bool session_check_room(const infer_session *s, int n_kept, int n_new, infer_error *err) {
    return n_new <= s->n_ctx - n_kept ||
           FAIL(err, INFER_ERROR_CONTEXT_FULL, "%lld tokens do not fit the context of %d",
                (long long)n_kept + n_new, s->n_ctx);
}

static bool session_check_tokens(const infer_session *s, int n_kept, const infer_token *tokens,
                                 int n_tokens, infer_error *err) {
    if (n_tokens < 0 || (n_tokens > 0 && !tokens))
        return FAIL(err, INFER_ERROR_ARGUMENT, "the tokens are NULL, or their count is negative");
    if (!session_check_room(s, n_kept, n_tokens, err)) return false;
    for (int i = 0; i < n_tokens; i++)
        if (tokens[i] < 0 || tokens[i] >= s->model->net.n_vocab)
            return FAIL(err, INFER_ERROR_ARGUMENT, "token %d is %d; the vocabulary has %d", i,
                        tokens[i], s->model->net.n_vocab);
    return true;
}

// Forgets the evaluation of all but at most `n` tokens.
static void session_rewind(infer_session *s, int n) {
    if (n >= s->n_evaluated) return;
    const network *net = &s->model->net;
    int slack = attention_window_slack(s->model->info.n_batch);
    if (net->window && s->n_written - slack > max_int(n, net->window - 1)) n = 0;
    if (s->checkpoint > n) s->checkpoint = 0;
    s->restore = s->model->net.is_recurrent;
    s->n_evaluated = s->restore ? s->checkpoint : n;
    s->has_logits = false;
}

// Brings the logits up to the end of the history. Returns how many tokens that did not evaluate.
static int session_catch_up(infer_session *s, request r, infer_error *err) {
    if (!s->has_logits && s->n_tokens > 0) session_rewind(s, s->n_tokens - 1);
    s->request = r;
    return step_evaluate(s, err) ? s->request.n_reused : -1;
}

int infer_session_sync(infer_session *session, const infer_token *tokens, int n_tokens,
                       infer_error *error) {
    if (!session_check_tokens(session, 0, tokens, n_tokens, error)) return -1;
    int n_same = 0, n_both = min_int(n_tokens, session->n_tokens);
    while (n_same < n_both && tokens[n_same] == session->tokens[n_same]) n_same++;
    session_rewind(session, n_same);
    if (n_tokens > 0) memmove(session->tokens, tokens, (size_t)n_tokens * sizeof *tokens);
    session->n_tokens = n_tokens;
    int checkpoint = max_int(n_tokens - SESSION_CHECKPOINT_DISTANCE, 1);
    return session_catch_up(session, (request){.checkpoint = checkpoint, .n_tokens_before = n_same},
                            error);
}

bool infer_session_append(infer_session *session, const infer_token *tokens, int n_tokens,
                          infer_error *error) {
    return infer_step(&(infer_span){session, tokens, n_tokens, .n_outputs = 0}, 1, error);
}

const float *infer_session_logits(infer_session *session, infer_error *error) {
    if (session->n_tokens == 0) {
        error_set(error, INFER_ERROR_ARGUMENT, "the history is empty, so nothing follows from it");
        return NULL;
    }
    request r = {.n_tokens_before = session->n_tokens};
    return session_catch_up(session, r, error) >= 0 ? session->logits : NULL;
}

// The new token is evaluated by the next call that needs it, so the last one of a reply is free.
infer_token infer_session_generate(infer_session *session, infer_sampler *sampler,
                                   infer_error *error) {
    if (!sampler || sampler_vocabulary_size(sampler) != session->model->net.n_vocab) {
        error_set(error, INFER_ERROR_ARGUMENT, "the sampler is NULL, or is for another vocabulary");
        return -1;
    }
    if (!session_check_room(session, session->n_tokens, 1, error)) return -1;
    const float *logits = infer_session_logits(session, error);
    if (!logits) return -1;
    infer_token token =
        infer_sampler_pick(sampler, logits, session->tokens, session->n_tokens, error);
    if (token >= 0) session->tokens[session->n_tokens++] = token;
    return token;
}

const infer_token *infer_session_tokens(const infer_session *session, int *n_tokens) {
    if (n_tokens) *n_tokens = session->n_tokens;
    return session->tokens;
}

static bool session_check_span(const infer_span *spans, int index, infer_error *err) {
    const infer_span *span = &spans[index];
    if (!span->session || span->session->model != spans[0].session->model)
        return FAIL(err, INFER_ERROR_ARGUMENT, "span %d has no session, or one of another model",
                    index);
    for (int i = 0; i < index; i++)
        if (spans[i].session == span->session)
            return FAIL(err, INFER_ERROR_ARGUMENT, "spans %d and %d have the same session", i,
                        index);
    if (!session_check_tokens(span->session, span->session->n_tokens, span->tokens, span->n_tokens,
                              err))
        return false;
    return (span->n_outputs >= 0 && span->n_outputs <= span->n_tokens) ||
           FAIL(err, INFER_ERROR_ARGUMENT, "span %d wants %d outputs of %d tokens", index,
                span->n_outputs, span->n_tokens);
}

bool infer_step(const infer_span *spans, int n_spans, infer_error *error) {
    if (n_spans < 0 || (n_spans > 0 && !spans))
        return FAIL(error, INFER_ERROR_ARGUMENT, "the spans are NULL, or their count is negative");
    for (int i = 0; i < n_spans; i++)
        if (!session_check_span(spans, i, error)) return false;
    for (int i = 0; i < n_spans; i++) {
        const infer_span *span = &spans[i];
        infer_session *s = span->session;
        s->request =
            (request){span->n_outputs, span->logits, span->hidden, .n_tokens_before = s->n_tokens,
                      .next = i + 1 < n_spans ? spans[i + 1].session : NULL};
        for (int t = 0; t < span->n_tokens; t++) s->tokens[s->n_tokens++] = span->tokens[t];
    }
    return n_spans == 0 || step_evaluate(spans[0].session, error);
}
