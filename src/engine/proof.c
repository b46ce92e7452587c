// proof.c: checks stored state that has no digest of its weights, as in version 1 of the format.
// The model computes some of that state again, and it must have the same bits.
#include "engine/engine.h"

// Evaluates a record's history from before the record, resuming from unproven entries too.
static bool proof_evaluate(infer_session *s, const infer_token *before, const state_record *r,
                           infer_error *err) {
    const record_header *h = &r->header;
    fair_lock_acquire(&s->model->lock);
    bool ok = session_attach(s, err);
    session_rewind(s, 0);
    memmove(s->tokens, before, (size_t)h->start * sizeof *before);
    memcpy(s->tokens + h->start, r->tokens, record_token_bytes(h));
    // A history resumes before its last token, so this one stops short of using the record.
    cursor_set_prompt(&s->cursor, h->kind == RECORD_PAGE ? h->start + 1 : h->end);
    if (ok && h->start > 0) ok = reuse_resume(s, 0, err);
    fair_lock_release(&s->model->lock);
    cursor_set_prompt(&s->cursor, h->end);
    s->request = (session_request){.end = h->end};
    return ok && step_evaluate(s, err);
}

bool proof_check_record(infer_session *s, const infer_token *before, const state_record *r,
                        bool *holds, infer_error *err) {
    infer_model *m = s->model;
    const record_header *h = &r->header;
    arena a = {.allocator = s->arena.allocator};
    state_record ours = {.header =
                             record_describe(&m->records, (record_kind)h->kind, h->first, h->end)};
    ours.bytes = arena_reserve(&a, record_state_bytes(&ours.header), 1, err);
    s->is_proving = true;
    s->proves_version_1 = h->version == 1;
    bool ok = ours.bytes && proof_evaluate(s, before, r, err);
    fair_lock_acquire(&m->lock);
    ok =
        ok && session_export(s, &ours, h->kind == RECORD_PAGE ? TRANSFER_PAGE : TRANSFER_LIVE, err);
    fair_lock_release(&m->lock);
    *holds = ok && memcmp(ours.bytes, r->bytes, (size_t)h->size) == 0;
    session_rewind(s, 0);
    cursor_set_prompt(&s->cursor, 0);
    s->is_proving = s->proves_version_1 = false;
    arena_free(&a);
    return ok;
}

// Copies an entry, since the cache may drop it while the session evaluates. Without the memory for
// that, or if the entry proves damaged, the copy has no bytes.
static state_record proof_copy_entry(prompt_cache *c, prompt_entry *e, arena *a) {
    state_record copy = {.header = e->record.header};
    const size_t token_bytes = record_token_bytes(&copy.header), size = (size_t)copy.header.size;
    if (!prompt_cache_fetch(c, e)) return copy;
    copy.tokens = arena_reserve(a, token_bytes, 1, NULL);
    copy.bytes = copy.tokens ? arena_reserve(a, size, 1, NULL) : NULL;
    if (!copy.bytes) return copy;
    memcpy(copy.tokens, e->tokens, token_bytes);
    memcpy(copy.bytes, e->record.bytes, size);
    return copy;
}

// Checks a prompt's first unproven entry, or its last if that is another.
static bool proof_check_end(infer_session *s, const infer_token *tokens, int n_tokens, bool is_last,
                            bool *holds, infer_error *err) {
    infer_model *m = s->model;
    arena a = {.allocator = s->arena.allocator};
    prompt_entry *ends[2];
    state_record copy = {0};
    fair_lock_acquire(&m->lock);
    bool is_due =
        prompt_search_unproven(&m->prompt_cache, reuse_query(s, tokens, n_tokens), ends) &&
        !(is_last && ends[1] == ends[0]);
    if (is_due) copy = proof_copy_entry(&m->prompt_cache, ends[is_last ? 1 : 0], &a);
    fair_lock_release(&m->lock);
    *holds = !is_due;
    bool ok = !copy.bytes || proof_check_record(s, tokens, &copy, holds, err);
    arena_free(&a);
    return ok;
}

// The first and the last entry stand for those between. Both are checked, since models that shared
// an identity may have added to one history.
static bool proof_judge(infer_session *s, const infer_token *tokens, int n_tokens,
                        infer_error *err) {
    infer_model *m = s->model;
    bool holds = false;
    if (!proof_check_end(s, tokens, n_tokens, false, &holds, err)) return false;
    if (holds && !proof_check_end(s, tokens, n_tokens, true, &holds, err)) return false;
    fair_lock_acquire(&m->lock);
    prompt_search_judge(&m->prompt_cache, reuse_query(s, tokens, n_tokens),
                        holds ? ORIGIN_OURS : ORIGIN_FOREIGN);
    fair_lock_release(&m->lock);
    if (!holds)
        log_line(&m->log, INFER_LOG_NOTICE,
                 "ignoring a conversation in %s, which other weights or other devices computed",
                 m->prompt_cache.folder);
    return true;
}

bool proof_check_prompt(infer_session *s, const infer_token *tokens, int n_tokens,
                        infer_error *err) {
    infer_model *m = s->model;
    if (!WITH_STATE_FILES || !m->prompt_cache.folder) return true;
    prompt_entry *ends[2];
    fair_lock_acquire(&m->lock);
    bool is_due = prompt_search_unproven(&m->prompt_cache, reuse_query(s, tokens, n_tokens), ends);
    bool ok = !is_due || (session_attach(s, err) && reuse_remember(s, tokens, n_tokens, err));
    fair_lock_release(&m->lock);
    if (!ok || !is_due) return ok;

    // The caller's tokens may be the session's own history, which the checks overwrite.
    arena a = {.allocator = s->arena.allocator};
    const size_t size = (size_t)n_tokens * sizeof *tokens;
    infer_token *prompt = arena_reserve(&a, size, 1, err);
    if (!prompt) return false;
    memcpy(prompt, tokens, size);
    ok = proof_judge(s, prompt, n_tokens, err);
    session_rewind(s, 0);
    cursor_set_prompt(&s->cursor, 0);
    memcpy(s->tokens, prompt, size);
    arena_free(&a);
    return ok;
}
