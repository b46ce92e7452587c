// prefix_reuse.c: what a session puts into the prompt cache, and what it takes from it.
// A page is named by a hash of all the tokens before it, so histories share what they have in
// common. The caller holds the model's lock.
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
    record_header page = state_describe(m, RECORD_PAGE, 0, RECORD_PAGE_TOKENS),
                  snapshot = state_describe(m, RECORD_SNAPSHOT, 0, max_int(m->net.window, 1));
    return record_state_bytes(&page) + record_state_bytes(&snapshot) +
           2 * (uint64_t)PROMPT_CACHE_ENTRY_BYTES;
}

static bool reuse_overflows(const infer_model_options *o) {
    return !o->prompt_folder && o->prompt_overflow_folder && o->prompt_cache_limit > 0;
}

// The temporary file has room for one more full conversation than there are sessions.
static int reuse_max_files(const infer_model *m) {
    enum { SNAPSHOTS_KEPT = 8 };
    uint64_t n = ((uint64_t)m->info.n_sessions + 1) *
                 (uint64_t)(divide_up(m->info.n_ctx, RECORD_PAGE_TOKENS) + SNAPSHOTS_KEPT);
    if (m->options.prompt_folder) return PROMPT_CACHE_MAX_FILES;
    return reuse_overflows(&m->options) ? (int)min_u64(n, PROMPT_CACHE_MAX_FILES) : 0;
}

static uint64_t reuse_index_bytes(const infer_model *m) {
    return (uint64_t)reuse_max_files(m) * PROMPT_CACHE_ENTRY_BYTES;
}

uint64_t reuse_wanted_bytes(const infer_model *m) {
    uint64_t bytes = min_u64(m->options.prompt_cache_limit, UINT64_C(1) << 60);
    return reuse_max_files(m) ? max_u64(bytes, reuse_least_bytes(m) + reuse_index_bytes(m)) : bytes;
}

static uint64_t reuse_get_digest(void *digest) { return digest_get(digest); }

bool reuse_open(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    prompt_cache *c = &m->prompts;
    uint64_t bytes = m->info.prompt_cache_bytes;
    if (reuse_wanted_bytes(m) == 0) return true;
    *c = (prompt_cache){
        .allocator = m->arena.allocator,
        .log = &m->log,
        .model = m->identity,
        .revision = m->digest.revision,
        .get_digest = reuse_get_digest,
        .user = &m->digest,
        .memory_limit = bytes - min_u64(bytes, reuse_index_bytes(m)),
        .disk_limit = o->prompt_folder_limit ? o->prompt_folder_limit : UINT64_C(64) << 30,
        .max_files = reuse_max_files(m),
    };
    if (c->memory_limit < reuse_least_bytes(m))
        log_line(&m->log, INFER_LOG_WARNING,
                 "the prompt cache has %.1f MiB, and needs %.1f MiB to be of use; give it more, or "
                 "shorten the context",
                 in_mib(bytes), in_mib(reuse_least_bytes(m) + reuse_index_bytes(m)));
    size_t n_found = (size_t)(m->info.n_ctx / RECORD_PAGE_TOKENS) + 2;
    if ((o->prompt_folder && !(c->folder = arena_copy_string(&m->arena, o->prompt_folder, err))) ||
        (reuse_overflows(o) &&
         !(c->overflow_folder = arena_copy_string(&m->arena, o->prompt_overflow_folder, err))) ||
        !(m->keys = arena_alloc(&m->arena, n_found, sizeof *m->keys, err)) ||
        !(c->found = arena_alloc(&m->arena, n_found, sizeof(prompt_entry *), err)))
        return false;
    c->n_found = (int)n_found;
    if (!prompt_cache_open(c, err)) return false;
    for (const prompt_entry *e = c->entries; e; e = e->next)
        digest_adopt(&m->digest, e->state_record.header.revision, e->state_record.header.digest);
    return true;
}

// Whether a session may resume from an entry: only the same weights on the same kind of devices
// give the same text.
static bool reuse_trusts(const infer_session *s, prompt_entry *e, uint64_t rounding) {
    if (e->origin == ORIGIN_CLAIMED && e->rounding == rounding) {
        uint64_t digest = digest_get(&s->model->digest);
        e->origin = digest == e->state_record.header.digest ? ORIGIN_OURS
                    : digest                                ? ORIGIN_FOREIGN
                                                            : ORIGIN_UNPROVEN;
    }
    if (e->origin == ORIGIN_UNPROVEN) return s->is_proving;
    return e->origin == ORIGIN_OURS && e->rounding == rounding;
}

// Sets each entry's n_matched to how far it agrees with the first n tokens, or to -1 if it is of no
// use for them, and finds the best pages.
static void reuse_search(const infer_session *s, const infer_token *tokens, int n) {
    infer_model *m = s->model;
    prompt_cache *c = &m->prompts;
    const size_t page_bytes = RECORD_PAGE_TOKENS * sizeof *s->tokens;
    for (size_t i = 0; i < (size_t)n / RECORD_PAGE_TOKENS; i++)
        hash_hmac(m->keys[i + 1], (text){(const char *)m->keys[i], SHA256_BYTES},
                  (text){(const char *)tokens + i * page_bytes, page_bytes});
    const uint64_t rounding = state_rounding(m);
    memset(c->found, 0, (size_t)c->n_found * sizeof(prompt_entry *));
    for (prompt_entry *e = c->entries; e; e = e->next) {
        const record_header *h = &e->state_record.header;
        int place = h->start / RECORD_PAGE_TOKENS, at = h->start;
        e->n_matched = -1;
        if (at > n || h->end > s->n_ctx || memcmp(h->key, m->keys[place], SHA256_BYTES) != 0 ||
            !state_is_sound(m, h))
            continue;
        while (at < min_int(h->end, n) && e->tokens[at - h->start] == tokens[at]) at++;
        if (!reuse_trusts(s, e, rounding)) continue;
        e->n_matched = at;
        if (h->kind == RECORD_PAGE && (!c->found[place] || at > c->found[place]->n_matched))
            c->found[place] = e;
    }
}

static bool reuse_is_snapshot(const prompt_entry *e) {
    return e->state_record.header.kind == RECORD_SNAPSHOT &&
           e->n_matched == e->state_record.header.end;
}

// After a search: how many of its tokens the pages that were found hold without a gap.
static int reuse_reach(const prompt_cache *c) {
    int reach = 0;
    for (int place = 0; reach == place * RECORD_PAGE_TOKENS && c->found[place]; place++)
        reach = c->found[place]->n_matched;
    return reach;
}

// After a search: the last snapshot at or before `limit`, or NULL.
static prompt_entry *reuse_last_snapshot(const prompt_cache *c, int limit) {
    prompt_entry *last = NULL;
    for (prompt_entry *e = c->entries; e; e = e->next)
        if (reuse_is_snapshot(e) && e->n_matched <= limit &&
            (!last || e->n_matched > last->n_matched))
            last = e;
    return last;
}

// After a search: whether resuming its tokens could use an entry.
static bool reuse_serves(const prompt_cache *c, const prompt_entry *e) {
    const record_header *h = &e->state_record.header;
    if (h->kind != RECORD_PAGE) return reuse_is_snapshot(e);
    return e->n_matched > h->start && e == c->found[h->start / RECORD_PAGE_TOKENS];
}

// ---- Putting in

static prompt_entry *reuse_add(const infer_session *s, record_kind kind, int first, int end) {
    record_header h = state_describe(s->model, kind, first, end);
    memcpy(h.key, s->model->keys[h.start / RECORD_PAGE_TOKENS], sizeof h.key);
    h.rounding = state_rounding(s->model);
    return prompt_cache_add(&s->model->prompts, &h, s->tokens + h.start);
}

static bool reuse_wait(infer_model *m, infer_error *err) {
    bool ok = pipeline_wait(&m->pipeline, 0, err);
    prompt_cache_commit(&m->prompts, ok);
    return ok;
}

static bool reuse_is_marked(const infer_session *s, int at) {
    for (int i = 0; i < s->n_marks; i++)
        if (s->marks[i] == at) return true;
    return false;
}

// After a search that reached `end`. The snapshot is pending until the pipeline has landed.
static bool reuse_launch_snapshot(infer_session *s, int end, transfer_kind kind, infer_error *err) {
    prompt_cache *c = &s->model->prompts;
    for (prompt_entry *e = c->entries; e; e = e->next) {
        if (!reuse_is_snapshot(e) || e->n_matched != end) continue;
        e->used = max_u64(e->used, c->now);
        return true;
    }
    int first = state_window_start(&s->model->net, end, 0);
    prompt_entry *e = reuse_add(s, RECORD_SNAPSHOT, first, end);
    if (!e && c->entries && c->entries->is_pending) { // those can make room once they are here
        if (!reuse_wait(s->model, err)) return false;
        e = reuse_add(s, RECORD_SNAPSHOT, first, end);
    }
    if (!e) return true;
    e->n_matched = end;
    e->is_marked = reuse_is_marked(s, end);
    return state_launch(s, &e->state_record, kind, false, err);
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

// State that this model did not compute by itself must not pass for its own.
static bool reuse_may_keep(const infer_session *s) { return !s->is_imported && !s->is_proving; }

static bool reuse_takes_snapshots(const infer_session *s) {
    return s->model->prompts.found && network_needs_snapshots(&s->model->net) && reuse_may_keep(s);
}

int reuse_rows_to_snapshot(const infer_session *s, int most) {
    if (!reuse_takes_snapshots(s) || !s->model->net.is_recurrent) return most;
    int n = 1;
    while (n < most && !reuse_wants(s, s->n_evaluated + n)) n++;
    return min_int(n, most);
}

bool reuse_follow(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    int first = m->net.is_recurrent ? s->n_evaluated : s->last_snapshot + 1;
    s->last_snapshot = s->n_evaluated;
    for (int at = first; at <= s->n_evaluated && reuse_takes_snapshots(s); at++) {
        if (!reuse_wants(s, at) || !session_can_rewind(s, at)) continue;
        prompt_cache_tick(&m->prompts);
        reuse_search(s, s->tokens, at);
        if (!reuse_launch_snapshot(s, at, TRANSFER_LIVE, err)) return false;
    }
    return true;
}

static bool reuse_keep_snapshots(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    bool ok = (!m->net.is_recurrent || s->checkpoint == 0 ||
               reuse_launch_snapshot(s, s->checkpoint, TRANSFER_CHECKPOINT, err)) &&
              (s->restore ||
               reuse_launch_snapshot(s, s->n_evaluated - s->n_replayed, TRANSFER_LIVE, err)) &&
              reuse_wait(m, err);
    if (ok) return true;
    prompt_cache_commit(&m->prompts, false);
    step_forget(s);
    return false;
}

// The bytes that a history of `n` tokens needs to resume at its end: its pages, and the snapshots
// at its end and at its checkpoint.
static uint64_t reuse_needed_bytes(const infer_model *m, int n) {
    record_header page = state_describe(m, RECORD_PAGE, 0, RECORD_PAGE_TOKENS);
    uint64_t page_bytes = record_state_bytes(&page) + PROMPT_CACHE_ENTRY_BYTES;
    uint64_t snapshot_bytes = reuse_least_bytes(m) - page_bytes;
    return (uint64_t)divide_up(n, RECORD_PAGE_TOKENS) * page_bytes +
           (network_needs_snapshots(&m->net) ? 2 * snapshot_bytes : 0);
}

// After a search: counts what serves it as used at `time`. Snapshots before `first_kept` count as a
// little older than any that this use of the cache touches, so that they make way first.
static void reuse_touch(prompt_cache *c, uint64_t time, int first_kept) {
    for (prompt_entry *e = c->entries; e; e = e->next) {
        const record_header *h = &e->state_record.header;
        if (!reuse_serves(c, e) || e->used == 0) continue;
        bool is_spare = h->kind == RECORD_SNAPSHOT && h->end < first_kept;
        e->used = max_u64(e->used, is_spare ? c->now - 1 : time);
    }
}

// Ranks what the next prompt will resume from above the session's history, and both above the rest.
// A history that fits needs only its latest snapshots. One that does not is shortened from its end,
// and then needs the earlier ones.
static void reuse_rank(const infer_session *s, const infer_token *next, int n_next) {
    prompt_cache *c = &s->model->prompts;
    uint64_t room = max_u64(c->memory_limit, c->max_files ? c->disk_limit : 0);
    reuse_search(s, next, n_next);
    const int reach = reuse_reach(c);
    const prompt_entry *resumed = reuse_last_snapshot(c, min_int(reach, n_next - 1));
    reuse_touch(c, c->now + 1, resumed ? resumed->n_matched : 0);
    if (reach >= RECORD_PAGE_TOKENS) room -= min_u64(room, reuse_needed_bytes(s->model, reach));

    reuse_search(s, s->tokens, s->n_evaluated);
    int latest = s->checkpoint ? s->checkpoint : s->n_prompt - SESSION_CHECKPOINT_DISTANCE;
    reuse_touch(c, c->now, reuse_needed_bytes(s->model, s->n_evaluated) <= room ? latest : 0);
}

static bool reuse_keep_pages(infer_session *s, infer_error *err) {
    prompt_cache *c = &s->model->prompts;
    for (int first = 0; first < s->n_evaluated; first += RECORD_PAGE_TOKENS) {
        int end = min_int(first + RECORD_PAGE_TOKENS, s->n_evaluated);
        prompt_entry *const *old = &c->found[first / RECORD_PAGE_TOKENS];
        if (*old && (*old)->n_matched == end) continue;
        prompt_entry *e = reuse_add(s, RECORD_PAGE, first, end);
        if (!e) {
            c->lost = max_u64(c->lost, c->now);
            break;
        }
        bool ok = state_move(s, &e->state_record, TRANSFER_PAGE, false, err);
        prompt_cache_commit(c, ok);
        if (!ok) return false;
        if (*old && (*old)->n_matched == (*old)->state_record.header.end)
            prompt_cache_drop(c, *old, true); // it has grown
    }
    return true;
}

bool reuse_remember(infer_session *s, const infer_token *next, int n_next, infer_error *err) {
    prompt_cache *c = &s->model->prompts;
    const int n = s->n_evaluated;
    if (n == 0 || !reuse_may_keep(s)) return true;
    prompt_cache_tick(c);
    reuse_rank(s, next, n_next);
    if ((network_needs_snapshots(&s->model->net) && !reuse_keep_snapshots(s, err)) ||
        !reuse_keep_pages(s, err))
        return false;
    if (c->lost >= c->now)
        log_line(c->log, INFER_LOG_WARNING,
                 "the prompt cache has no room for all of a conversation of %d tokens, so a part "
                 "of it will be read again if it goes on",
                 n);
    return true;
}

// ---- Taking out

// Returns the furthest that the session could resume from, and leaves the snapshot for that last
// among what was found. Its own caches are right for `n_valid` tokens.
static int reuse_choose(infer_session *s, int n_valid) {
    prompt_cache *c = &s->model->prompts;
    int reach = n_valid;
    reuse_search(s, s->tokens, s->n_tokens);
    for (int place = n_valid / RECORD_PAGE_TOKENS;
         reach >= place * RECORD_PAGE_TOKENS && c->found[place]; place++) {
        reach = max_int(reach, c->found[place]->n_matched);
        if (c->found[place]->n_matched < s->info.n_matched) continue;
        s->info.n_known = max_int(reach == s->info.n_matched ? s->info.n_known : 0,
                                  c->found[place]->state_record.header.end);
        s->info.n_matched = reach;
    }
    reach = min_int(reach, s->n_tokens - 1);
    if (!network_needs_snapshots(&s->model->net)) return reach;
    const prompt_entry *snapshot = c->found[c->n_found - 1] = reuse_last_snapshot(c, reach);
    return snapshot ? snapshot->n_matched : 0;
}

// Snapshots that this prompt has outgrown will be the first to go.
static void reuse_weigh(const infer_session *s, int resumed) {
    prompt_cache *c = &s->model->prompts;
    for (prompt_entry *e = c->entries; e; e = e->next) {
        if (!reuse_serves(c, e)) continue;
        if (e->state_record.header.kind == RECORD_PAGE || e->n_matched >= resumed ||
            reuse_wants(s, e->n_matched))
            e->used = c->now;
        else if (!e->is_marked)
            e->used = 0;
    }
}

// An entry that proves damaged is dropped, and the search starts again.
bool reuse_resume(infer_session *s, int n_valid, infer_error *err) {
    const network *net = &s->model->net;
    prompt_cache *c = &s->model->prompts;
    s->has_lost_state = false;
    if (s->is_imported && s->n_evaluated == 0) n_valid = 0;
    if (n_valid == 0) s->is_imported = false;
    prompt_cache_tick(c);
    for (;;) {
        int goal = reuse_choose(s, n_valid);
        reuse_weigh(s, max_int(goal, s->n_evaluated));
        if (goal <= s->n_evaluated) return true;
        for (prompt_entry *e; n_valid < goal && (e = c->found[n_valid / RECORD_PAGE_TOKENS]) &&
                              prompt_cache_fetch(c, e);
             n_valid = e->n_matched) {
            if (!state_move(s, &e->state_record, TRANSFER_PAGE, true, err)) return false;
            drafter_rewind(s, e->n_matched);
        }
        prompt_entry *snapshot = c->found[c->n_found - 1];
        if (n_valid < goal) continue;
        s->has_logits = false;
        if (!network_needs_snapshots(net))
            s->n_evaluated = goal;
        else if (snapshot && prompt_cache_fetch(c, snapshot))
            return state_move(s, &snapshot->state_record,
                              net->is_recurrent ? TRANSFER_CHECKPOINT : TRANSFER_LIVE, true, err);
    }
}

// ---- Entries of unknown weights

static void reuse_search_unproven(infer_session *s, const infer_token *tokens, int n_tokens) {
    s->is_proving = true;
    reuse_search(s, tokens, n_tokens);
    s->is_proving = false;
}

bool reuse_find_unproven(infer_session *s, const infer_token *tokens, int n_tokens,
                         prompt_entry *ends[2]) {
    const prompt_cache *c = &s->model->prompts;
    reuse_search_unproven(s, tokens, n_tokens);
    const int reach = reuse_reach(c);
    ends[0] = ends[1] = NULL;
    for (int place = 0; place * RECORD_PAGE_TOKENS < reach; place++) {
        if (c->found[place]->origin != ORIGIN_UNPROVEN) continue;
        ends[1] = c->found[place];
        if (!ends[0]) ends[0] = ends[1];
    }
    prompt_entry *snapshot = reuse_last_snapshot(c, min_int(reach, n_tokens - 1));
    if (snapshot && snapshot->origin == ORIGIN_UNPROVEN) ends[1] = snapshot;
    if (!ends[0]) ends[0] = ends[1];
    return ends[0] != NULL;
}

void reuse_judge_unproven(infer_session *s, const infer_token *tokens, int n_tokens,
                          prompt_origin origin) {
    const prompt_cache *c = &s->model->prompts;
    reuse_search_unproven(s, tokens, n_tokens);
    for (prompt_entry *e = c->entries; e; e = e->next) {
        if (e->origin != ORIGIN_UNPROVEN || !reuse_serves(c, e)) continue;
        e->origin = origin;
        e->rounding = state_rounding(s->model);
    }
}

bool infer_session_remember(infer_session *session, infer_error *error) {
    if (!argument_is_given(session, "session", error)) return false;
    infer_model *m = session->model;
    if (!m->prompts.found) return true;
    fair_lock_acquire(&m->lock);
    bool ok = step_attach(session, error) && reuse_remember(session, NULL, 0, error);
    fair_lock_release(&m->lock);
    return ok;
}

bool infer_model_save_prompts(infer_model *model, infer_error *error) {
    if (!argument_is_given(model, "model", error)) return false;
    fair_lock_acquire(&model->lock);
    bool ok = prompt_cache_file_all(&model->prompts, error);
    fair_lock_release(&model->lock);
    return ok;
}
