// session.c: the public calls on a session. Each edits the history, then has what is new evaluated.
#include "engine/engine.h"

// ---- Making and freeing

static bool session_open(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    const int n_ctx = s->cursor.limits.n_ctx;
    s->tokens = arena_reserve(&s->arena, (size_t)n_ctx, sizeof *s->tokens, err);
    s->logits = arena_reserve(&s->arena, 1 + (size_t)m->net.draft_inputs.n_tentative,
                              (size_t)m->net.n_vocab * sizeof(float), err);
    if (!s->tokens || !s->logits) return false;
    s->draft = (draft_session){.n_ctx = n_ctx, .tokens = s->tokens};
    const draft_network *d = m->speculator.network;
    if (WITH_DRAFT_NETWORKS && d && !drafting_open_session(d, &s->draft, &s->arena, err))
        return false;

    fair_lock_acquire(&m->lock);
    m->last_session_id = m->last_session_id % INT_MAX + 1;
    s->id = s->draft.id = m->last_session_id;
    s->is_counted =
        placement_add_session(&m->request, &m->solution.chosen, n_ctx, m->memory_used, err);
    bool ok = s->is_counted && session_attach(s, err);
    fair_lock_release(&m->lock);
    return ok;
}

infer_session *infer_session_new(infer_model *model, const infer_session_options *options,
                                 infer_error *error) {
    const infer_session_options o = options ? *options : (infer_session_options){0};
    if (!model || !model->device) {
        error_set(error, INFER_ERROR_ARGUMENT, "a session needs a model with its weights loaded");
        return NULL;
    }
    if (model->net.is_encoder) {
        error_set(error, INFER_ERROR_UNSUPPORTED, "this model %s, and cannot generate text",
                  model->net.pooling == TEXT_POOLING_RANK ? "is a reranker" : "makes embeddings");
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
    *s = (infer_session){
        .arena = a,
        .model = model,
        .monitor = {o.user, o.progress, o.cancel},
        .cursor = cursor_start((cursor_limits){
            .n_ctx = o.n_ctx ? o.n_ctx : model->info.n_ctx,
            .window = model->net.window,
            .window_slack = attention_window_slack(model->info.n_batch),
            .is_recurrent = model->net.is_recurrent,
        }),
    };
    if (session_open(s, error)) return s;
    infer_session_free(s);
    return NULL;
}

void infer_session_free(infer_session *session) {
    if (!session) return;
    infer_model *m = session->model;
    fair_lock_acquire(&m->lock);
    session_detach(session);
    if (session->is_counted)
        placement_remove_session(&m->request, &m->solution.chosen, session->cursor.limits.n_ctx,
                                 m->memory_used);
    fair_lock_release(&m->lock);
    arena_free(&session->arena);
}

const infer_session_info *infer_session_describe(infer_session *session) {
    if (!session) return NULL;
    const session_cursor *c = &session->cursor;
    session->info.n_pending = cursor_lacks_logits(c) ? 1 : cursor_n_pending(c);
    return &session->info;
}

const infer_token *infer_session_tokens(const infer_session *session, int *n_tokens) {
    if (n_tokens) *n_tokens = session ? session->cursor.n_tokens : 0;
    return session ? session->tokens : NULL;
}

// ---- Prompts

static bool session_check_room(const infer_session *s, int n_kept, int n_new, infer_error *err) {
    const int n_ctx = s->cursor.limits.n_ctx;
    return n_new <= n_ctx - n_kept ||
           FAIL(err, INFER_ERROR_CONTEXT_FULL, "%lld tokens do not fit the context of %d",
                (long long)n_kept + n_new, n_ctx);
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

// If the logits after the history are gone, its last token becomes pending again.
static void session_reopen(infer_session *s) {
    if (cursor_lacks_logits(&s->cursor)) session_rewind(s, s->cursor.n_tokens - 1);
}

// Evaluates the history to its end, and returns how many tokens needed no evaluating, or -1.
static int session_catch_up(infer_session *s, session_request request, infer_error *err) {
    session_reopen(s);
    s->request = request;
    s->request.end = s->cursor.n_tokens;
    return step_evaluate(s, err) ? s->request.n_reused : -1;
}

static int session_count_same(const infer_session *s, const infer_token *tokens, int n_tokens) {
    int n = 0;
    while (n < min_int(n_tokens, s->cursor.n_tokens) && tokens[n] == s->tokens[n]) n++;
    return n;
}

// Makes the prompt the history, of which the first `n_same` tokens stay. Returns how many positions
// of the KV caches are right for it.
static int session_set_prompt(infer_session *s, const infer_token *tokens, int n_tokens,
                              int n_same) {
    const int n_valid = min_int(n_same, s->cursor.n_evaluated);
    s->info.n_matched = n_same;
    s->info.n_known = s->cursor.n_tokens;
    session_rewind(s, n_same);
    if (n_tokens > 0) memmove(s->tokens, tokens, (size_t)n_tokens * sizeof *tokens);
    cursor_set_prompt(&s->cursor, n_tokens);
    s->n_next_candidates = 0;
    s->needs_all_logits = false;
    session_reopen(s);
    return n_valid;
}

// The same with a prompt cache. A prompt that differs only in the last reply goes on with the same
// conversation. Any other leaves it, so the conversation is put into the cache first.
static bool session_switch_prompt(infer_session *s, const infer_token *tokens, int n_tokens,
                                  infer_error *err) {
    if (!session_attach(s, err)) return false;
    const session_cursor *c = &s->cursor;
    int n_same = session_count_same(s, tokens, n_tokens);
    const int reply_start = max_int(c->n_prompt - CURSOR_CHECKPOINT_DISTANCE, 1);
    if (n_same < min_int(reply_start, c->n_evaluated)) {
        if (!reuse_remember(s, tokens, n_tokens, err)) return false;
        if (c->is_imported) n_same = 0; // so that the new conversation is fit for the cache
    }
    bool ok = reuse_resume(s, session_set_prompt(s, tokens, n_tokens, n_same), err);
    cursor_note_snapshots(&s->cursor);
    return ok;
}

int infer_session_prepare(infer_session *session, const infer_token *tokens, int n_tokens,
                          const int *marks, int n_marks, infer_error *error) {
    infer_session *s = session;
    if (!argument_is_given(s, "session", error)) return -1;
    if (n_marks < 0 || n_marks > INFER_MAX_MARKS || (n_marks > 0 && !marks)) {
        error_set(error, INFER_ERROR_ARGUMENT, "the marks are NULL, or are not from 0 to %d",
                  INFER_MAX_MARKS);
        return -1;
    }
    if (!session_check_tokens(s, 0, tokens, n_tokens, error)) return -1;
    for (int i = 0; i < n_marks; i++) s->marks[i] = marks[i];
    s->n_marks = n_marks;

    infer_model *m = s->model;
    if (!prompt_cache_is_open(&m->prompt_cache)) {
        session_set_prompt(s, tokens, n_tokens, session_count_same(s, tokens, n_tokens));
        return s->cursor.n_evaluated;
    }
    if (!proof_check_prompt(s, tokens, n_tokens, error)) return -1;
    fair_lock_acquire(&m->lock);
    bool ok = session_switch_prompt(s, tokens, n_tokens, error);
    fair_lock_release(&m->lock);
    return ok ? s->cursor.n_evaluated : -1;
}

int infer_session_sync(infer_session *session, const infer_token *tokens, int n_tokens,
                       infer_error *error) {
    if (!argument_is_given(session, "session", error) ||
        !session_check_tokens(session, 0, tokens, n_tokens, error))
        return -1;
    const int n_same = session_count_same(session, tokens, n_tokens);
    if (infer_session_prepare(session, tokens, n_tokens, NULL, 0, error) < 0) return -1;
    return session_catch_up(session, (session_request){.n_tokens_before = n_same}, error);
}

bool infer_session_remember(infer_session *session, infer_error *error) {
    if (!argument_is_given(session, "session", error)) return false;
    infer_model *m = session->model;
    if (!prompt_cache_is_open(&m->prompt_cache)) return true;
    fair_lock_acquire(&m->lock);
    bool ok = session_attach(session, error) && reuse_remember(session, NULL, 0, error);
    fair_lock_release(&m->lock);
    return ok;
}

// ---- Generating

// Gets the logits after the history, of which the best `n_candidates` must be right, or with 0 all.
// If those at hand have too few, their token is evaluated again. That can be dear, so all logits
// are fetched from then on, until the next prompt.
static bool session_find_logits(infer_session *s, bool may_draft, int n_candidates,
                                infer_error *err) {
    if (s->cursor.n_tokens == 0)
        return FAIL(err, INFER_ERROR_ARGUMENT, "the history is empty, so nothing follows from it");
    bool has_too_few = s->n_candidates && (n_candidates == 0 || n_candidates > s->n_candidates);
    if (has_too_few && cursor_n_pending(&s->cursor) == 0) {
        cursor_drop_logits(&s->cursor);
        s->needs_all_logits = true;
    }
    if (n_candidates == 0) s->needs_all_logits = true;
    s->n_next_candidates = s->needs_all_logits ? 0 : n_candidates;
    const session_request request = {.n_tokens_before = s->cursor.n_tokens,
                                     .n_candidates = s->n_next_candidates,
                                     .may_draft = may_draft};
    return session_catch_up(s, request, err) >= 0;
}

const float *infer_session_logits(infer_session *session, infer_error *error) {
    if (!argument_is_given(session, "session", error)) return NULL;
    return session_find_logits(session, false, 0, error) ? session_logits(session) : NULL;
}

// The sampler has seen only the model's own logits. If it happens to pick the drafted token, that
// changes nothing but that the next logits are already there.
static void session_accept(infer_session *s, infer_token token) {
    infer_token *next = &s->tokens[s->cursor.n_tokens];
    const bool was_drafted = s->cursor.n_verified > 0 && *next == token;
    speculation_score(&s->draft.stats, token);
    *next = token;
    cursor_accept(&s->cursor, was_drafted);
    if (was_drafted) s->info.n_accepted++;
}

// The new token is evaluated by the next call that needs it, so the last one of a reply is free.
infer_token infer_session_generate(infer_session *session, infer_sampler *sampler,
                                   infer_error *error) {
    infer_session *s = session;
    if (!argument_is_given(s, "session", error)) return -1;
    if (!sampler || sampler_vocabulary_size(sampler) != s->model->net.n_vocab) {
        error_set(error, INFER_ERROR_ARGUMENT, "the sampler is NULL, or is for another vocabulary");
        return -1;
    }
    sampler_share(sampler, s->cursor.n_tokens, &s->draft.sampling);
    if (!session_check_room(s, s->cursor.n_tokens, 1, error) ||
        !session_find_logits(s, true, sampler_candidates(sampler, CLUSTER_MAX_CANDIDATES), error))
        return -1;
    infer_token token =
        infer_sampler_pick(sampler, session_logits(s), s->tokens, s->cursor.n_tokens, error);
    if (token >= 0) session_accept(s, token);
    return token;
}

// ---- Several sessions in one step

static bool session_check_span(const infer_span *spans, int index, infer_error *err) {
    const infer_span *span = &spans[index];
    const infer_session *s = span->session;
    if (!s || s->model != spans[0].session->model)
        return FAIL(err, INFER_ERROR_ARGUMENT, "span %d has no session, or one of another model",
                    index);
    for (int i = 0; i < index; i++)
        if (spans[i].session == s)
            return FAIL(err, INFER_ERROR_ARGUMENT, "spans %d and %d have the same session", i,
                        index);
    if (!session_check_tokens(s, s->cursor.n_tokens, span->tokens, span->n_tokens, err))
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
        const int n_before = s->cursor.n_tokens;
        s->request = (session_request){
            .end = n_before + span->n_tokens,
            .n_tokens_before = n_before,
            .n_outputs = span->n_outputs,
            .logits = span->logits,
            .hidden = span->hidden,
            .next = i + 1 < n_spans ? spans[i + 1].session : NULL,
        };
        if (span->n_tokens == 0) continue;
        session_rewind(s, n_before);
        memmove(s->tokens + n_before, span->tokens, (size_t)span->n_tokens * sizeof *s->tokens);
        cursor_append(&s->cursor, span->n_tokens);
    }
    return n_spans == 0 || step_evaluate(spans[0].session, error);
}

bool infer_session_append(infer_session *session, const infer_token *tokens, int n_tokens,
                          infer_error *error) {
    const infer_span span = {.session = session, .tokens = tokens, .n_tokens = n_tokens};
    return infer_step(&span, 1, error);
}

static bool session_check_list(infer_session *const *sessions, int n_sessions, infer_error *err) {
    for (int i = 0; i < n_sessions; i++) {
        if (!sessions[i] || sessions[i]->model != sessions[0]->model)
            return FAIL(err, INFER_ERROR_ARGUMENT, "session %d is NULL, or is of another model", i);
        for (int before = 0; before < i; before++)
            if (sessions[before] == sessions[i])
                return FAIL(err, INFER_ERROR_ARGUMENT, "sessions %d and %d are the same", before,
                            i);
    }
    return true;
}

// Sessions that are decoding come first in the step, and those that are in prefill after them.
bool infer_advance(infer_session *const *sessions, int n_sessions, int max_tokens,
                   infer_error *error) {
    if (n_sessions < 0 || (n_sessions > 0 && !sessions) || max_tokens < 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the sessions are NULL, or a count is negative");
    if (!session_check_list(sessions, n_sessions, error)) return false;
    infer_session *decoding = NULL, **decoding_end = &decoding;
    infer_session *prefilling = NULL, **prefilling_end = &prefilling;
    int n_left = max_tokens;
    for (int i = 0; i < n_sessions; i++) {
        infer_session *s = sessions[i];
        session_reopen(s);
        const int n_pending = cursor_n_pending(&s->cursor), n_rows = min_int(n_pending, n_left);
        s->request = (session_request){.n_tokens_before = s->cursor.n_tokens};
        if (n_pending == 1) {
            s->request.end = s->cursor.n_tokens;
            s->request.n_most = max_int(max_tokens, 1);
            s->request.n_candidates = s->n_next_candidates;
            s->request.may_draft = true;
            *decoding_end = s;
            decoding_end = &s->request.next;
        } else if (n_rows > 0) {
            s->request.end = s->cursor.n_evaluated + n_rows;
            s->request.n_most = n_rows;
            n_left -= n_rows;
            *prefilling_end = s;
            prefilling_end = &s->request.next;
        }
    }
    *decoding_end = prefilling;
    return !decoding || step_evaluate(decoding, error);
}
