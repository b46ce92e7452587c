// prefix_reuse.c: what a session puts into the prompt cache, and what it takes from it.
#include "engine/engine.h"

// Prompts change most near their end, so snapshots are closer there than the usual interval.
enum { REUSE_NEAR_INTERVAL = 1024, REUSE_NEAR_TOKENS = 5 * REUSE_NEAR_INTERVAL };
enum { REUSE_DEFAULT_INTERVAL = 8192 };

bool reuse_check_options(const infer_model_options *o, infer_error *err) {
    return (o->snapshot_interval >= 0 && o->snapshot_interval % REUSE_NEAR_INTERVAL == 0) ||
           FAIL(err, INFER_ERROR_ARGUMENT,
                "the snapshot interval is %d; it must be a multiple of %d", o->snapshot_interval,
                REUSE_NEAR_INTERVAL);
}

prompt_query reuse_query(const infer_session *s, const infer_token *tokens, int n_tokens) {
    return (prompt_query){.tokens = tokens,
                          .n_tokens = n_tokens,
                          .rounding = nodes_rounding(s->model),
                          .takes_unproven = s->is_proving};
}

// State that this model did not compute by itself must not pass for its own.
static bool reuse_may_keep(const infer_session *s) {
    return !s->cursor.is_imported && !s->is_proving;
}

static prompt_entry *reuse_add(const infer_session *s, record_kind kind, int first, int end) {
    infer_model *m = s->model;
    return prompt_cache_add(&m->prompt_cache, kind, first, end, s->tokens, nodes_rounding(m));
}

// ---- Snapshots

static bool reuse_takes_snapshots(const infer_session *s) {
    const infer_model *m = s->model;
    return prompt_cache_is_open(&m->prompt_cache) && record_has_snapshots(&m->records) &&
           reuse_may_keep(s);
}

static bool reuse_is_marked(const infer_session *s, int position) {
    for (int i = 0; i < s->n_marks; i++)
        if (s->marks[i] == position) return true;
    return false;
}

// Whether the history as it is now wants a snapshot at a position. Near the end of the prompt only
// sliding windows need one, since recurrent state has its checkpoint there.
static bool reuse_wants_snapshot(const infer_session *s, int position) {
    const session_cursor *c = &s->cursor;
    if (reuse_is_marked(s, position)) return true;
    if (c->limits.window && position == c->n_prompt - CURSOR_CHECKPOINT_DISTANCE) return true;
    if (position + REUSE_NEAR_TOKENS > c->n_tokens) return position % REUSE_NEAR_INTERVAL == 0;
    const int interval = s->model->options.snapshot_interval;
    return position % (interval ? interval : REUSE_DEFAULT_INTERVAL) == 0;
}

int reuse_rows_to_snapshot(const infer_session *s, int most) {
    if (!s->cursor.limits.is_recurrent || !reuse_takes_snapshots(s)) return most;
    for (int n = 1; n < most; n++)
        if (reuse_wants_snapshot(s, s->cursor.n_evaluated + n)) return n;
    return most;
}

static bool reuse_await_snapshots(infer_model *m, infer_error *err) {
    bool ok = pipeline_drain(&m->pipeline, err);
    prompt_cache_commit(&m->prompt_cache, ok);
    return ok;
}

// Starts a snapshot at `end`, unless the last search, which must have reached there, found one.
// `is_needed` is as in its entry.
static bool reuse_begin_snapshot(infer_session *s, int end, transfer_kind kind, bool is_needed,
                                 infer_error *err) {
    prompt_cache *c = &s->model->prompt_cache;
    if (prompt_search_snapshot(c, end) == end) {
        c->snapshot->used = max_u64(c->snapshot->used, c->now);
        c->snapshot->is_needed |= is_needed;
        return true;
    }
    const int first = record_window_start(&c->layout, end, 0);
    prompt_entry *e = reuse_add(s, RECORD_SNAPSHOT, first, end);
    if (!e && c->entries && c->entries->is_pending) { // those can make room once they have arrived
        if (!reuse_await_snapshots(s->model, err)) return false;
        e = reuse_add(s, RECORD_SNAPSHOT, first, end);
    }
    if (!e) {
        if (is_needed) c->lost = max_u64(c->lost, c->now);
        return true;
    }
    e->is_marked = reuse_is_marked(s, end);
    e->is_needed = is_needed;
    return session_begin_export(s, &e->record, kind, err);
}

// Recurrent state can be copied only where it stands. A window can be copied from a little before.
bool reuse_take_snapshots(infer_session *s, infer_error *err) {
    prompt_cache *c = &s->model->prompt_cache;
    const int end = s->cursor.n_evaluated;
    const int first = s->cursor.limits.is_recurrent ? end : s->cursor.last_snapshot + 1;
    cursor_note_snapshots(&s->cursor);
    if (!reuse_takes_snapshots(s)) return true;
    for (int at = first; at <= end; at++) {
        if (!reuse_wants_snapshot(s, at) || !cursor_can_rewind(&s->cursor, at)) continue;
        prompt_cache_tick(c);
        prompt_search(c, reuse_query(s, s->tokens, at));
        if (!reuse_begin_snapshot(s, at, TRANSFER_LIVE, false, err)) return false;
    }
    return true;
}

// ---- Putting a history in

// A history resumes from its end, or if the next prompt changes its last reply, from its
// checkpoint.
static bool reuse_keep_snapshots(infer_session *s, infer_error *err) {
    const session_cursor *c = &s->cursor;
    bool ok = true;
    if (c->limits.is_recurrent && c->checkpoint > 0 && cursor_can_rewind(c, c->checkpoint))
        ok = reuse_begin_snapshot(s, c->checkpoint, TRANSFER_CHECKPOINT, true, err);
    if (ok && !c->restore)
        ok = reuse_begin_snapshot(s, c->n_evaluated - c->n_replayed, TRANSFER_LIVE, true, err);
    if (ok && reuse_await_snapshots(s->model, err)) return true;
    prompt_cache_commit(&s->model->prompt_cache, false);
    session_forget(s);
    return false;
}

static bool reuse_keep_pages(infer_session *s, infer_error *err) {
    prompt_cache *c = &s->model->prompt_cache;
    const int n_tokens = s->cursor.n_evaluated;
    for (int i = 0; i * RECORD_PAGE_TOKENS < n_tokens; i++) {
        const int first = i * RECORD_PAGE_TOKENS;
        const int end = min_int(first + RECORD_PAGE_TOKENS, n_tokens);
        if (c->pages[i] && c->pages[i]->n_matched == end) continue;
        prompt_entry *e = reuse_add(s, RECORD_PAGE, first, end);
        if (!e) {
            c->lost = max_u64(c->lost, c->now);
            return true;
        }
        bool ok = session_export(s, &e->record, TRANSFER_PAGE, err);
        prompt_cache_commit(c, ok);
        if (!ok) return false;
        prompt_entry *shorter = c->pages[i]; // the new page holds all of it
        if (shorter && shorter->n_matched == shorter->record.header.end)
            prompt_cache_drop(c, shorter, true);
    }
    return true;
}

bool reuse_remember(infer_session *s, const infer_token *next, int n_next, infer_error *err) {
    prompt_cache *c = &s->model->prompt_cache;
    const int n_tokens = s->cursor.n_evaluated;
    if (n_tokens == 0 || !reuse_may_keep(s)) return true;
    int first_needed = s->cursor.checkpoint;
    if (!first_needed) first_needed = s->cursor.n_prompt - CURSOR_CHECKPOINT_DISTANCE;
    prompt_cache_tick(c);
    prompt_search_rank(c, reuse_query(s, s->tokens, n_tokens), first_needed,
                       reuse_query(s, next, n_next));
    if (record_has_snapshots(&c->layout) && !reuse_keep_snapshots(s, err)) return false;
    if (!reuse_keep_pages(s, err)) return false;
    if (c->lost >= c->now)
        log_line(c->log, INFER_LOG_WARNING,
                 "the prompt cache has no room for all of a conversation of %d tokens, so a part "
                 "of it will be read again if it goes on",
                 n_tokens);
    return true;
}

// ---- Taking a history out

// Updates the session's n_matched and n_known with the pages that were found from `n_valid` on.
static void reuse_note_match(infer_session *s, int n_valid, int reach) {
    const prompt_cache *c = &s->model->prompt_cache;
    infer_session_info *info = &s->info;
    for (int i = n_valid / RECORD_PAGE_TOKENS; i * RECORD_PAGE_TOKENS <= reach && c->pages[i];
         i++) {
        const prompt_entry *page = c->pages[i];
        if (page->n_matched < info->n_matched) continue;
        if (page->n_matched > info->n_matched) info->n_known = 0;
        info->n_matched = page->n_matched;
        info->n_known = max_int(info->n_known, page->record.header.end);
    }
}

// Searches for the history, and returns the furthest position that it could resume from. The last
// token is always left to evaluate, since its logits are wanted.
static int reuse_find_goal(infer_session *s, int n_valid) {
    prompt_cache *c = &s->model->prompt_cache;
    prompt_search(c, reuse_query(s, s->tokens, s->cursor.n_tokens));
    const int reach = prompt_search_reach(c, n_valid);
    reuse_note_match(s, n_valid, reach);
    const int most = min_int(reach, s->cursor.n_tokens - 1);
    return record_has_snapshots(&c->layout) ? prompt_search_snapshot(c, most) : most;
}

// Counts what the history may use as used now. Snapshots that it has outgrown will be the first to
// go, unless they were marked.
static void reuse_touch(const infer_session *s, int resumed) {
    prompt_cache *c = &s->model->prompt_cache;
    for (prompt_entry *e = c->entries; e; e = e->next) {
        if (!prompt_search_serves(c, e)) continue;
        bool is_current = e->record.header.kind == RECORD_PAGE || e->n_matched >= resumed;
        e->is_needed = is_current;
        if (is_current || reuse_wants_snapshot(s, e->n_matched))
            e->used = c->now;
        else if (!e->is_marked)
            e->used = 0;
    }
}

// Imports pages until `*n_valid` reaches the goal, or one of them proves damaged or gone.
static bool reuse_import_pages(infer_session *s, int *n_valid, int goal, infer_error *err) {
    prompt_cache *c = &s->model->prompt_cache;
    while (*n_valid < goal) {
        prompt_entry *page = c->pages[*n_valid / RECORD_PAGE_TOKENS];
        if (!page || !prompt_cache_fetch(c, page)) return true;
        if (!session_import(s, &page->record, TRANSFER_PAGE, err)) return false;
        drafting_rewind(s->model->speculator.network, &s->draft, page->n_matched);
        *n_valid = page->n_matched;
    }
    return true;
}

// An entry that proves damaged is dropped, and the search starts again.
bool reuse_resume(infer_session *s, int n_valid, infer_error *err) {
    prompt_cache *c = &s->model->prompt_cache;
    n_valid = cursor_begin_resume(&s->cursor, n_valid);
    prompt_cache_tick(c);
    for (;;) {
        const int goal = reuse_find_goal(s, n_valid);
        reuse_touch(s, max_int(goal, s->cursor.n_evaluated));
        if (goal <= s->cursor.n_evaluated) return true;
        if (!reuse_import_pages(s, &n_valid, goal, err)) return false;
        if (n_valid < goal) continue;
        if (!record_has_snapshots(&c->layout)) {
            cursor_resume(&s->cursor, goal);
            return true;
        }
        // Recurrent state goes to the checkpoint, so that the session can come back to it.
        const transfer_kind kind =
            s->cursor.limits.is_recurrent ? TRANSFER_CHECKPOINT : TRANSFER_LIVE;
        if (c->snapshot && prompt_cache_fetch(c, c->snapshot))
            return session_import(s, &c->snapshot->record, kind, err);
    }
}
