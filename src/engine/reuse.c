// reuse.c: what a session puts into the prompt cache, and what it takes from it.
// A page is named by a hash of all the tokens before it, so histories share what they have in
// common. The caller has the turn.
#include "engine/engine.h"

// Prompts change most near their end, so there snapshots are closer than the interval.
enum { REUSE_NEAR_INTERVAL = 1024, REUSE_NEAR_TOKENS = 5 * REUSE_NEAR_INTERVAL };
enum { REUSE_DEFAULT_INTERVAL = 8192 };

bool reuse_check_options(const infer_model_options *o, infer_error *err) {
    return (o->snapshot_interval >= 0 && o->snapshot_interval % REUSE_NEAR_INTERVAL == 0) ||
           FAIL(err, INFER_ERROR_ARGUMENT,
                "the snapshot interval is %d; it must be a multiple of %d", o->snapshot_interval,
                REUSE_NEAR_INTERVAL);
}

// Whatever is filed passes through memory.
static uint64_t reuse_least_bytes(const infer_model *m) {
    memo_header page = state_describe(m, MEMO_PAGE, 0, MEMO_PAGE_TOKENS),
                snapshot = state_describe(m, MEMO_SNAPSHOT, 0, max_int(m->net.window, 1));
    return memo_state_bytes(&page) + memo_state_bytes(&snapshot) +
           2 * (uint64_t)PROMPTS_ENTRY_BYTES;
}

static uint64_t reuse_index_bytes(const infer_model *m) {
    return m->options.prompt_folder ? (uint64_t)PROMPTS_MAX_FILES * PROMPTS_ENTRY_BYTES : 0;
}

uint64_t reuse_wanted_bytes(const infer_model *m) {
    uint64_t bytes = min_u64(m->options.prompt_cache_limit, UINT64_C(1) << 60);
    return m->options.prompt_folder ? max_u64(bytes, reuse_least_bytes(m) + reuse_index_bytes(m))
                                    : bytes;
}

bool reuse_open(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    prompt_cache *c = &m->prompts;
    uint64_t bytes = m->info.prompt_cache_bytes;
    if (reuse_wanted_bytes(m) == 0) return true;
    *c = (prompt_cache){
        m->arena.allocator, &m->log, m->identity, bytes - min_u64(bytes, reuse_index_bytes(m)),
        .folder_limit = o->prompt_folder_limit ? o->prompt_folder_limit : UINT64_C(64) << 30};
    if (c->memory_limit < reuse_least_bytes(m))
        log_line(&m->log, INFER_LOG_WARNING,
                 "the prompt cache has %.1f MiB, and needs %.1f MiB to be of use; give it more, or "
                 "shorten the context",
                 in_mib(bytes), in_mib(reuse_least_bytes(m) + reuse_index_bytes(m)));
    c->n_found = m->info.n_ctx / MEMO_PAGE_TOKENS + 2;
    return (!o->prompt_folder ||
            (c->folder = arena_copy_string(&m->arena, o->prompt_folder, err))) &&
           (m->keys = arena_alloc(&m->arena, (size_t)c->n_found, sizeof *m->keys, err)) &&
           (c->found = arena_alloc(&m->arena, (size_t)c->n_found, sizeof(prompt_entry *), err)) &&
           prompts_open(c, err);
}

// Sets each entry's n_matched to how far it agrees with the first n tokens, or to -1 if it follows
// other tokens, and finds the best pages.
static void reuse_search(const infer_session *s, const infer_token *tokens, int n) {
    infer_model *m = s->model;
    prompt_cache *c = &m->prompts;
    const size_t page_bytes = MEMO_PAGE_TOKENS * sizeof *s->tokens;
    for (size_t i = 0; i < (size_t)n / MEMO_PAGE_TOKENS; i++)
        hash_hmac(m->keys[i + 1], (text){(const char *)m->keys[i], SHA256_BYTES},
                  (text){(const char *)tokens + i * page_bytes, page_bytes});
    memset(c->found, 0, (size_t)c->n_found * sizeof(prompt_entry *));
    for (prompt_entry *e = c->entries; e; e = e->next) {
        const memo_header *h = &e->memo.header;
        int place = h->start / MEMO_PAGE_TOKENS, at = h->start;
        e->n_matched = -1;
        if (at > n || h->end > s->n_ctx || memcmp(h->key, m->keys[place], SHA256_BYTES) != 0 ||
            !state_is_sound(m, h))
            continue;
        while (at < min_int(h->end, n) && e->tokens[at - h->start] == tokens[at]) at++;
        e->n_matched = at;
        if (h->kind == MEMO_PAGE && (!c->found[place] || at > c->found[place]->n_matched))
            c->found[place] = e;
    }
}

static bool reuse_is_snapshot(const prompt_entry *e) {
    return e->memo.header.kind == MEMO_SNAPSHOT && e->n_matched == e->memo.header.end;
}

// ---- Putting in

static prompt_entry *reuse_add(const infer_session *s, memo_kind kind, int first, int end) {
    memo_header h = state_describe(s->model, kind, first, end);
    memcpy(h.key, s->model->keys[h.start / MEMO_PAGE_TOKENS], sizeof h.key);
    return prompts_add(&s->model->prompts, &h, s->tokens + h.start);
}

static bool reuse_land(infer_model *m, infer_error *err) {
    bool ok = pipeline_land(&m->pipeline, 0, err);
    prompts_settle(&m->prompts, ok);
    return ok;
}

static bool reuse_is_marked(const infer_session *s, int at) {
    for (int i = 0; i < s->n_marks; i++)
        if (s->marks[i] == at) return true;
    return false;
}

// After a search that reached `end`. The snapshot is pending until the pipeline has landed.
static bool reuse_launch_snapshot(infer_session *s, int end, parcel_kind kind, infer_error *err) {
    prompt_cache *c = &s->model->prompts;
    for (prompt_entry *e = c->entries; e; e = e->next) {
        if (!reuse_is_snapshot(e) || e->n_matched != end) continue;
        e->used = max_u64(e->used, c->now);
        return true;
    }
    int first = state_window_start(&s->model->net, end, 0);
    prompt_entry *e = reuse_add(s, MEMO_SNAPSHOT, first, end);
    if (!e && c->entries && c->entries->is_pending) { // those can make room once they are here
        if (!reuse_land(s->model, err)) return false;
        e = reuse_add(s, MEMO_SNAPSHOT, first, end);
    }
    if (!e) return true;
    e->n_matched = end;
    e->is_marked = reuse_is_marked(s, end);
    return state_launch(s, &e->memo, kind, false, err);
}

// Whether the history as it is now wants a snapshot there. Recurrent state has its checkpoint at
// the end of the prompt.
static bool reuse_wants(const infer_session *s, int at) {
    const infer_model *m = s->model;
    int interval =
        m->options.snapshot_interval ? m->options.snapshot_interval : REUSE_DEFAULT_INTERVAL;
    if (reuse_is_marked(s, at)) return true;
    if (!m->net.is_recurrent && at == s->n_prompt - SESSION_CHECKPOINT_DISTANCE) return true;
    return at % (at + REUSE_NEAR_TOKENS > s->n_tokens ? REUSE_NEAR_INTERVAL : interval) == 0;
}

static bool reuse_takes_snapshots(const infer_model *m) {
    return m->prompts.found && network_needs_snapshots(&m->net);
}

int reuse_rows_to_snapshot(const infer_session *s, int most) {
    if (!reuse_takes_snapshots(s->model) || !s->model->net.is_recurrent) return most;
    int n = 1;
    while (n < most && !reuse_wants(s, s->n_evaluated + n)) n++;
    return min_int(n, most);
}

bool reuse_follow(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    int first = m->net.is_recurrent ? s->n_evaluated : s->last_snapshot + 1;
    s->last_snapshot = s->n_evaluated;
    for (int at = first; at <= s->n_evaluated && reuse_takes_snapshots(m); at++) {
        if (!reuse_wants(s, at) || !session_can_rewind(s, at)) continue;
        prompts_tick(&m->prompts);
        reuse_search(s, s->tokens, at);
        if (!reuse_launch_snapshot(s, at, PARCEL_LIVE, err)) return false;
    }
    return true;
}

static bool reuse_keep_snapshots(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    bool ok = (!m->net.is_recurrent || s->checkpoint == 0 ||
               reuse_launch_snapshot(s, s->checkpoint, PARCEL_CHECKPOINT, err)) &&
              (s->restore ||
               reuse_launch_snapshot(s, s->n_evaluated - s->n_replayed, PARCEL_LIVE, err)) &&
              reuse_land(m, err);
    if (ok) return true;
    prompts_settle(&m->prompts, false);
    step_forget(s);
    return false;
}

// Counts what the cache has of these tokens as used at `time`.
static void reuse_touch(const infer_session *s, const infer_token *tokens, int n, uint64_t time) {
    prompt_cache *c = &s->model->prompts;
    reuse_search(s, tokens, n);
    for (prompt_entry *e = c->entries; e; e = e->next) {
        const memo_header *h = &e->memo.header;
        bool serves = h->kind == MEMO_PAGE
                          ? e->n_matched > h->start && e == c->found[h->start / MEMO_PAGE_TOKENS]
                          : reuse_is_snapshot(e) && e->used > 0;
        if (serves) e->used = max_u64(e->used, time);
    }
}

bool reuse_remember(infer_session *s, const infer_token *next, int n_next, infer_error *err) {
    prompt_cache *c = &s->model->prompts;
    const int n = s->n_evaluated;
    if (n == 0) return true;
    prompts_tick(c);
    if (n_next > 0) reuse_touch(s, next, n_next, c->now + 1);
    reuse_touch(s, s->tokens, n, c->now);
    if (network_needs_snapshots(&s->model->net) && !reuse_keep_snapshots(s, err)) return false;
    for (int first = 0; first < n; first += MEMO_PAGE_TOKENS) {
        int end = min_int(first + MEMO_PAGE_TOKENS, n);
        prompt_entry *const *old = &c->found[first / MEMO_PAGE_TOKENS];
        if (*old && (*old)->n_matched == end) continue;
        prompt_entry *e = reuse_add(s, MEMO_PAGE, first, end);
        if (!e) break;
        bool ok = state_move(s, &e->memo, PARCEL_PAGE, false, err);
        prompts_settle(c, ok);
        if (!ok) return false;
        if (*old && (*old)->n_matched == (*old)->memo.header.end)
            prompts_drop(c, *old, true); // it has grown
    }
    return true;
}

// ---- Taking out

// Returns the furthest that the session could resume from, and leaves the snapshot for that last
// among what was found. Its own caches are right for `n_valid` tokens.
static int reuse_choose(infer_session *s, int n_valid) {
    prompt_cache *c = &s->model->prompts;
    int reach = n_valid, best = 0;
    reuse_search(s, s->tokens, s->n_tokens);
    for (int place = n_valid / MEMO_PAGE_TOKENS;
         reach >= place * MEMO_PAGE_TOKENS && c->found[place]; place++) {
        reach = max_int(reach, c->found[place]->n_matched);
        if (c->found[place]->n_matched < s->info.n_matched) continue;
        s->info.n_known = max_int(reach == s->info.n_matched ? s->info.n_known : 0,
                                  c->found[place]->memo.header.end);
        s->info.n_matched = reach;
    }
    reach = min_int(reach, s->n_tokens - 1);
    if (!network_needs_snapshots(&s->model->net)) return reach;
    for (prompt_entry *e = c->entries; e; e = e->next)
        if (reuse_is_snapshot(e) && e->n_matched <= reach && e->n_matched > best)
            best = (c->found[c->n_found - 1] = e)->n_matched;
    return best;
}

// Snapshots that this prompt has outgrown will be the first to go.
static void reuse_weigh(const infer_session *s, int resumed) {
    prompt_cache *c = &s->model->prompts;
    for (prompt_entry *e = c->entries; e; e = e->next) {
        if (e->n_matched <= e->memo.header.start) continue;
        if (e->memo.header.kind == MEMO_PAGE
                ? e == c->found[e->memo.header.start / MEMO_PAGE_TOKENS]
                : reuse_is_snapshot(e) && (e->n_matched >= resumed || reuse_wants(s, e->n_matched)))
            e->used = c->now;
        else if (reuse_is_snapshot(e) && !e->is_marked)
            e->used = 0;
    }
}

// An entry that proves damaged is dropped, and the search starts again.
bool reuse_resume(infer_session *s, int n_valid, infer_error *err) {
    const network *net = &s->model->net;
    prompt_cache *c = &s->model->prompts;
    s->has_lost_state = false;
    prompts_tick(c);
    for (;;) {
        int goal = reuse_choose(s, n_valid);
        reuse_weigh(s, max_int(goal, s->n_evaluated));
        if (goal <= s->n_evaluated) return true;
        for (prompt_entry *e;
             n_valid < goal && (e = c->found[n_valid / MEMO_PAGE_TOKENS]) && prompts_fetch(c, e);
             n_valid = e->n_matched) {
            if (!state_move(s, &e->memo, PARCEL_PAGE, true, err)) return false;
            drafter_rewind(s, e->n_matched);
        }
        prompt_entry *snapshot = c->found[c->n_found - 1];
        if (n_valid < goal) continue;
        s->has_logits = false;
        if (!network_needs_snapshots(net))
            s->n_evaluated = goal;
        else if (snapshot && prompts_fetch(c, snapshot))
            return state_move(s, &snapshot->memo,
                              net->is_recurrent ? PARCEL_CHECKPOINT : PARCEL_LIVE, true, err);
    }
}

bool infer_session_remember(infer_session *session, infer_error *error) {
    infer_model *m = session->model;
    if (!m->prompts.found) return true;
    turnstile_enter(&m->turn);
    bool ok = step_attach(session, error) && reuse_remember(session, NULL, 0, error);
    turnstile_leave(&m->turn);
    return ok;
}

bool infer_model_save_prompts(infer_model *model, infer_error *error) {
    turnstile_enter(&model->turn);
    bool ok = prompts_file_all(&model->prompts, error);
    turnstile_leave(&model->turn);
    return ok;
}
