// proof.c: checks stored state that has no digest of its weights, as in version 1 of the format.
// The model computes some of that state again, and it must have the same bits.
#include "engine/engine.h"

// Evaluates the record's history afresh from before the record, resuming from unproven entries too.
static bool proof_evaluate(infer_session *s, const infer_token *before, const state_record *m,
                           infer_error *err) {
    infer_model *model = s->model;
    const record_header *h = &m->header;
    fair_lock_acquire(&model->lock);
    bool ok = step_attach(s, err);
    session_rewind(s, 0);
    memmove(s->tokens, before, (size_t)h->start * sizeof *before);
    memcpy(s->tokens + h->start, m->tokens, record_token_bytes(h));
    s->n_tokens = h->kind == RECORD_PAGE ? h->start + 1 : h->end; // it resumes before the last
    s->next_checkpoint = 0;
    s->has_lost_state = false;
    ok = ok && (h->start == 0 || reuse_resume(s, 0, err));
    fair_lock_release(&model->lock);
    s->n_prompt = s->n_tokens = ok ? h->end : 0;
    s->request = (request){.end = h->end};
    return ok && step_evaluate(s, err);
}

bool proof_check_record(infer_session *s, const infer_token *before, const state_record *m,
                        bool *holds, infer_error *err) {
    const record_header *h = &m->header;
    arena a = {.allocator = s->arena.allocator};
    state_record ours = {state_describe(s->model, (record_kind)h->kind, h->first, h->end), NULL,
                         NULL};
    s->is_proving = true;
    bool ok = (ours.bytes = arena_reserve(&a, record_state_bytes(&ours.header), 1, err)) &&
              proof_evaluate(s, before, m, err);
    fair_lock_acquire(&s->model->lock);
    ok = ok &&
         state_move(s, &ours, h->kind == RECORD_PAGE ? TRANSFER_PAGE : TRANSFER_LIVE, false, err);
    fair_lock_release(&s->model->lock);
    *holds = ok && memcmp(ours.bytes, m->bytes, (size_t)h->size) == 0;
    session_rewind(s, 0);
    s->n_prompt = s->n_tokens = 0;
    s->is_proving = false;
    arena_free(&a);
    return ok;
}

// Copies an entry, since the cache may drop it while the session evaluates. Without the memory for
// that, or if the entry proves damaged, the copy has no bytes.
static state_record proof_copy_entry(prompt_cache *c, prompt_entry *e, arena *a) {
    state_record copy = {e->state_record.header, NULL, NULL};
    const record_header *h = &copy.header;
    if (!prompt_cache_fetch(c, e) ||
        !(copy.tokens = arena_reserve(a, record_token_bytes(h), 1, NULL)) ||
        !(copy.bytes = arena_reserve(a, (size_t)h->size, 1, NULL)))
        return copy;
    memcpy(copy.tokens, e->tokens, record_token_bytes(h));
    memcpy(copy.bytes, e->state_record.bytes, (size_t)h->size);
    return copy;
}

// Checks the first unproven entry of a prompt, or the last. `*holds` stays true if it has none.
static bool proof_check_end(infer_session *s, const infer_token *tokens, int n_tokens, int which,
                            bool *holds, infer_error *err) {
    infer_model *m = s->model;
    arena a = {.allocator = s->arena.allocator};
    prompt_entry *ends[2];
    fair_lock_acquire(&m->lock);
    bool is_due = reuse_find_unproven(s, tokens, n_tokens, ends) && (!which || ends[1] != ends[0]);
    state_record copy = is_due ? proof_copy_entry(&m->prompts, ends[which], &a) : (state_record){0};
    fair_lock_release(&m->lock);
    *holds = !is_due;
    bool ok = !copy.bytes || proof_check_record(s, tokens, &copy, holds, err);
    arena_free(&a);
    return ok;
}

// The first and the last entry stand for those between. Several models may have added to one
// history, since they shared its identity.
bool proof_check_prompt(infer_session *s, const infer_token *tokens, int n_tokens,
                        infer_error *err) {
    infer_model *m = s->model;
    prompt_entry *ends[2];
    fair_lock_acquire(&m->lock);
    bool is_due = m->prompts.folder && reuse_find_unproven(s, tokens, n_tokens, ends);
    bool ok = !is_due || (step_attach(s, err) && reuse_remember(s, tokens, n_tokens, err));
    fair_lock_release(&m->lock);
    if (!ok || !is_due) return ok;

    // The prompt may be the session's own history, which the checks overwrite.
    arena a = {.allocator = s->arena.allocator};
    infer_token *prompt = arena_reserve(&a, (size_t)n_tokens, sizeof *tokens, err);
    if (!prompt) return false;
    memcpy(prompt, tokens, (size_t)n_tokens * sizeof *tokens);
    bool holds = true;
    for (int which = 0; ok && holds && which < 2; which++)
        ok = proof_check_end(s, prompt, n_tokens, which, &holds, err);
    fair_lock_acquire(&m->lock);
    if (ok) reuse_judge_unproven(s, prompt, n_tokens, holds ? ORIGIN_OURS : ORIGIN_FOREIGN);
    fair_lock_release(&m->lock);
    if (ok && !holds)
        log_line(&m->log, INFER_LOG_NOTICE,
                 "ignoring a conversation in %s, which other weights or other devices computed",
                 m->prompts.folder);
    memcpy(s->tokens, prompt, (size_t)n_tokens * sizeof *tokens); // for a caller that passed them
    arena_free(&a);
    return ok;
}
