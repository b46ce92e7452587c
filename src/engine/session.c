// session.c: the public calls on a session. Each edits the history, then has what is new evaluated.
#include "decode/sampler.h"
#include "engine/engine.h"

static bool session_open(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    s->tokens = arena_reserve(&s->arena, (size_t)s->n_ctx, sizeof *s->tokens, err);
    s->logits = s->rows = arena_reserve(&s->arena, 1 + (size_t)m->net.draft_inputs.n_tentative,
                                        (size_t)m->net.n_vocab * sizeof(float), err);
    if (!s->tokens || !s->rows) return false;
    if (m->drafter && !(s->draft.features = arena_reserve(
                            &s->arena, DRAFTING_ROWS,
                            (size_t)m->drafter->net.draft.n_features * sizeof(float), err)))
        return false;
    fair_lock_acquire(&m->lock);
    s->id = m->n_sessions_made = m->n_sessions_made % INT_MAX + 1;
    bool ok = budget_admit(s, err) && step_attach(s, err);
    fair_lock_release(&m->lock);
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
    fair_lock_acquire(&m->lock);
    step_detach(session);
    budget_dismiss(session);
    fair_lock_release(&m->lock);
    arena_free(&session->arena);
}

bool session_check_room(const infer_session *s, int n_kept, int n_new, infer_error *err) {
    return n_new <= s->n_ctx - n_kept ||
           FAIL(err, INFER_ERROR_CONTEXT_FULL, "%lld tokens do not fit the context of %d",
                (long long)n_kept + n_new, s->n_ctx);
}

bool session_check_tokens(const infer_session *s, int n_kept, const infer_token *tokens,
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

bool session_can_rewind(const infer_session *s, int n) {
    int window = s->model->net.window, slack = attention_window_slack(s->model->info.n_batch);
    return !window || s->n_written - slack <= max_int(n, window - 1);
}

void session_rewind(infer_session *s, int n) {
    drafter_rewind(s, n);
    memset(s->record.guesses, 0, sizeof s->record.guesses);
    s->n_verified = 0;
    if (n >= s->n_evaluated) return;
    if (!session_can_rewind(s, n)) n = 0;
    if (s->checkpoint > n) s->checkpoint = 0;
    int n_noted = s->n_replayed - (s->n_evaluated - n);
    s->restore = s->model->net.is_recurrent && n_noted < 0;
    s->n_replayed = max_int(n_noted, 0);
    s->n_evaluated = s->restore ? s->checkpoint : n;
    s->last_snapshot = min_int(s->last_snapshot, s->n_evaluated);
    s->has_logits = false;
}

static bool session_lacks_logits(const infer_session *s) {
    return !s->has_logits && s->n_evaluated == s->n_tokens && s->n_tokens > 0;
}

// The last token must be evaluated again if its logits are gone.
static void session_reopen(infer_session *s) {
    if (session_lacks_logits(s)) session_rewind(s, s->n_tokens - 1);
}

// Brings the logits up to the end of the history. Returns how many tokens that did not evaluate.
static int session_catch_up(infer_session *s, request r, infer_error *err) {
    session_reopen(s);
    r.end = s->n_tokens;
    s->request = r;
    return step_evaluate(s, err) ? s->request.n_reused : -1;
}

// Returns how many tokens the session's caches hold of the new history.
static int session_replace(infer_session *s, const infer_token *tokens, int n_tokens, int n_same) {
    int n_valid = min_int(n_same, s->n_evaluated);
    s->info.n_matched = n_same;
    s->info.n_known = s->n_tokens;
    session_rewind(s, n_same);
    if (n_tokens > 0) memmove(s->tokens, tokens, (size_t)n_tokens * sizeof *tokens);
    s->n_prompt = s->n_tokens = n_tokens;
    s->n_next_candidates = s->needs_all_logits = 0;
    s->next_checkpoint = max_int(n_tokens - SESSION_CHECKPOINT_DISTANCE, 1);
    session_reopen(s);
    return n_valid;
}

static int session_count_same(const infer_session *s, const infer_token *tokens, int n_tokens) {
    int n = 0;
    while (n < min_int(n_tokens, s->n_tokens) && tokens[n] == s->tokens[n]) n++;
    return n;
}

// What differs only in the last reply is the same conversation, and is not worth keeping.
int infer_session_prepare(infer_session *session, const infer_token *tokens, int n_tokens,
                          const int *marks, int n_marks, infer_error *error) {
    if (!argument_is_given(session, "session", error)) return -1;
    infer_session *s = session;
    infer_model *m = s->model;
    if (n_marks < 0 || n_marks > INFER_MAX_MARKS || (n_marks > 0 && !marks)) {
        error_set(error, INFER_ERROR_ARGUMENT, "the marks are NULL, or are not from 0 to %d",
                  INFER_MAX_MARKS);
        return -1;
    }
    if (!session_check_tokens(s, 0, tokens, n_tokens, error) ||
        (m->prompts.found && !proof_check_prompt(s, tokens, n_tokens, error)))
        return -1;
    for (s->n_marks = 0; s->n_marks < n_marks; s->n_marks++)
        s->marks[s->n_marks] = marks[s->n_marks];
    int n_same = session_count_same(s, tokens, n_tokens);
    if (!m->prompts.found) {
        session_replace(s, tokens, n_tokens, n_same);
        return s->n_evaluated;
    }
    fair_lock_acquire(&m->lock);
    bool ok = step_attach(s, error);
    bool leaves =
        n_same < min_int(max_int(s->n_prompt - SESSION_CHECKPOINT_DISTANCE, 1), s->n_evaluated);
    if (leaves && s->is_imported) n_same = 0; // what follows is then fit for the prompt cache
    ok = ok && (!leaves || reuse_remember(s, tokens, n_tokens, error)) &&
         reuse_resume(s, session_replace(s, tokens, n_tokens, n_same), error);
    s->last_snapshot = s->n_evaluated;
    fair_lock_release(&m->lock);
    return ok ? s->n_evaluated : -1;
}

int infer_session_sync(infer_session *session, const infer_token *tokens, int n_tokens,
                       infer_error *error) {
    if (!argument_is_given(session, "session", error) ||
        !session_check_tokens(session, 0, tokens, n_tokens, error))
        return -1;
    int n_same = session_count_same(session, tokens, n_tokens);
    if (infer_session_prepare(session, tokens, n_tokens, NULL, 0, error) < 0) return -1;
    return session_catch_up(session, (request){.n_tokens_before = n_same}, error);
}

bool infer_session_append(infer_session *session, const infer_token *tokens, int n_tokens,
                          infer_error *error) {
    return infer_step(&(infer_span){session, tokens, n_tokens, .n_outputs = 0}, 1, error);
}

// If the logits at hand have too few candidates, their token is evaluated again. That can be dear,
// so it happens once to a prompt at most.
static bool session_find_logits(infer_session *s, bool speculates, int n_candidates,
                                infer_error *err) {
    if (s->n_tokens == 0)
        return FAIL(err, INFER_ERROR_ARGUMENT, "the history is empty, so nothing follows from it");
    if (s->n_evaluated == s->n_tokens && s->n_candidates &&
        (n_candidates == 0 || n_candidates > s->n_candidates)) {
        s->has_logits = false;
        s->needs_all_logits = true;
    }
    s->needs_all_logits |= n_candidates == 0;
    s->n_next_candidates = s->needs_all_logits ? 0 : n_candidates;
    return session_catch_up(s,
                            (request){.n_tokens_before = s->n_tokens,
                                      .speculates = speculates,
                                      .n_candidates = s->n_next_candidates},
                            err) >= 0;
}

const float *infer_session_logits(infer_session *session, infer_error *error) {
    if (!argument_is_given(session, "session", error)) return NULL;
    return session_find_logits(session, false, 0, error) ? session->logits : NULL;
}

// The sampler has seen only true logits, so a draft that it happens to pick changes nothing but
// that the next logits are already there.
static void session_accept(infer_session *s, infer_token token) {
    bool was_drafted = s->n_verified > 0 && s->tokens[s->n_tokens] == token;
    speculation_score(&s->record, token);
    s->tokens[s->n_tokens++] = token;
    s->n_verified = was_drafted ? s->n_verified - 1 : 0;
    if (!was_drafted) return;
    s->n_evaluated++;
    s->n_replayed++;
    s->logits += s->model->net.n_vocab;
    s->info.n_accepted++;
}

// The new token is evaluated by the next call that needs it, so the last one of a reply is free.
infer_token infer_session_generate(infer_session *session, infer_sampler *sampler,
                                   infer_error *error) {
    if (!argument_is_given(session, "session", error)) return -1;
    if (!sampler || sampler_vocabulary_size(sampler) != session->model->net.n_vocab) {
        error_set(error, INFER_ERROR_ARGUMENT, "the sampler is NULL, or is for another vocabulary");
        return -1;
    }
    if (!session_check_room(session, session->n_tokens, 1, error)) return -1;
    if (!session_find_logits(session, true, sampler_candidates(sampler, PROTOCOL_MAX_CANDIDATES),
                             error))
        return -1;
    infer_token token =
        infer_sampler_pick(sampler, session->logits, session->tokens, session->n_tokens, error);
    if (token >= 0) session_accept(session, token);
    return token;
}

const infer_session_info *infer_session_describe(infer_session *session) {
    if (!session) return NULL;
    session->info.n_pending =
        session->n_tokens - session->n_evaluated + session_lacks_logits(session);
    return &session->info;
}

const infer_token *infer_session_tokens(const infer_session *session, int *n_tokens) {
    if (n_tokens) *n_tokens = session ? session->n_tokens : 0;
    return session ? session->tokens : NULL;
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
        if (span->n_tokens > 0) session_rewind(s, s->n_tokens);
        s->request =
            (request){span->n_outputs, span->logits,
                      span->hidden,    s->n_tokens + span->n_tokens,
                      s->n_tokens,     .next = i + 1 < n_spans ? spans[i + 1].session : NULL};
        for (int t = 0; t < span->n_tokens; t++) s->tokens[s->n_tokens++] = span->tokens[t];
    }
    return n_spans == 0 || step_evaluate(spans[0].session, error);
}

// Those that are generating come first in the step.
bool infer_advance(infer_session *const *sessions, int n_sessions, int max_tokens,
                   infer_error *error) {
    if (n_sessions < 0 || (n_sessions > 0 && !sessions) || max_tokens < 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the sessions are NULL, or a count is negative");
    for (int i = 0; i < n_sessions; i++) {
        if (!sessions[i] || sessions[i]->model != sessions[0]->model)
            return FAIL(error, INFER_ERROR_ARGUMENT, "session %d is NULL, or is of another model",
                        i);
        for (int before = 0; before < i; before++)
            if (sessions[before] == sessions[i])
                return FAIL(error, INFER_ERROR_ARGUMENT, "sessions %d and %d are the same", before,
                            i);
    }
    infer_session *first = NULL, **last = &first;
    for (int i = 0; i < 2 * n_sessions; i++) {
        infer_session *s = sessions[i % n_sessions];
        session_reopen(s);
        int n = s->n_tokens - s->n_evaluated;
        bool is_generating = n == 1;
        if (is_generating != (i < n_sessions)) continue;
        if (!is_generating) max_tokens -= n = min_int(n, max_tokens);
        if (n == 0) continue;
        s->request = (request){.end = s->n_evaluated + n,
                               s->n_tokens,
                               is_generating,
                               .n_most = is_generating ? max_int(max_tokens, 1) : n,
                               .n_candidates = is_generating ? s->n_next_candidates : 0};
        *last = s;
        last = &s->request.next;
    }
    return !first || step_evaluate(first, error);
}
