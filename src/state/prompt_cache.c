// prompt_cache.c: the prompt cache's list of entries, and which of them stay in memory.
#include "state/prompt_disk.h"

// ---- Sizes

static uint64_t prompt_cache_memory_cost(const record_header *h) {
    return record_state_bytes(h) + PROMPT_CACHE_ENTRY_BYTES;
}

static uint64_t prompt_cache_page_cost(const record_layout *l) {
    const record_header page = record_describe(l, RECORD_PAGE, 0, RECORD_PAGE_TOKENS);
    return prompt_cache_memory_cost(&page);
}

static uint64_t prompt_cache_snapshot_cost(const record_layout *l) {
    const record_header snapshot = record_describe(l, RECORD_SNAPSHOT, 0, max_int(l->window, 1));
    return prompt_cache_memory_cost(&snapshot);
}

uint64_t prompt_cache_history_bytes(const record_layout *l, int n_tokens) {
    uint64_t pages = (uint64_t)divide_up(n_tokens, RECORD_PAGE_TOKENS) * prompt_cache_page_cost(l);
    return record_has_snapshots(l) ? pages + 2 * prompt_cache_snapshot_cost(l) : pages;
}

static bool prompt_cache_overflows(const prompt_cache_options *o) {
    return WITH_STATE_FILES && !o->folder && o->overflow_folder && o->memory_limit > 0;
}

// The temporary file has room for this many full conversations.
static uint64_t prompt_cache_overflow_histories(const prompt_cache_options *o) {
    return (uint64_t)o->n_sessions + 3;
}

// An entry on disk still takes some memory. The temporary file gets as many as its conversations
// need, or as an eighth of `n_bytes` holds.
static int prompt_cache_count_files(const prompt_cache_options *o, uint64_t n_bytes) {
    enum { SNAPSHOTS_KEPT = 8 };
    if (o->folder) return PROMPT_CACHE_MAX_FILES;
    if (!prompt_cache_overflows(o)) return 0;
    uint64_t per_history = (uint64_t)divide_up(o->n_ctx, RECORD_PAGE_TOKENS) + SNAPSHOTS_KEPT;
    uint64_t n = max_u64(prompt_cache_overflow_histories(o) * per_history,
                         n_bytes / 8 / PROMPT_CACHE_ENTRY_BYTES);
    return (int)min_u64(n, PROMPT_CACHE_MAX_FILES);
}

// Whatever goes to disk passes through memory, so that must hold a page and a snapshot.
uint64_t prompt_cache_least_bytes(const prompt_cache_options *o) {
    if (!o->memory_limit && !o->folder) return 0;
    return prompt_cache_page_cost(&o->layout) + prompt_cache_snapshot_cost(&o->layout) +
           (uint64_t)prompt_cache_count_files(o, 0) * PROMPT_CACHE_ENTRY_BYTES;
}

uint64_t prompt_cache_wanted_bytes(const prompt_cache_options *o) {
    uint64_t n_bytes = min_u64(o->memory_limit, UINT64_C(1) << 60);
    bool uses_disk = o->folder || prompt_cache_overflows(o);
    return uses_disk ? max_u64(n_bytes, prompt_cache_least_bytes(o)) : n_bytes;
}

// ---- Entries

void prompt_cache_tick(prompt_cache *c) {
    uint64_t microseconds = thread_calendar_nanoseconds() / 1000;
    c->now = max_u64(c->now + 2, microseconds); // a use may rank entries 1 before or after its time
}

prompt_entry *prompt_cache_new_entry(const prompt_cache *c) {
    arena a = {.allocator = c->allocator};
    prompt_entry *e = arena_reserve(&a, 1, sizeof *e, NULL);
    if (!e) return NULL;
    *e = (prompt_entry){
        .arena = a,
        .memory = {.allocator = c->allocator},
        .record = {.tokens = e->tokens},
        .n_matched = -1,
    };
    return e;
}

static void prompt_cache_release(prompt_cache *c, prompt_entry *e) {
    if (e->record.bytes) c->memory_bytes -= prompt_cache_memory_cost(&e->record.header);
    e->record.bytes = NULL;
    arena_free(&e->memory);
}

void prompt_cache_drop(prompt_cache *c, prompt_entry *e, bool with_file) {
    prompt_entry **link = &c->entries;
    while (*link != e) link = &(*link)->next;
    *link = e->next;
    int page = e->record.header.start / RECORD_PAGE_TOKENS;
    if (page < c->n_pages && c->pages[page] == e) c->pages[page] = NULL;
    if (c->snapshot == e) c->snapshot = NULL;
    prompt_disk_forget(c, e, with_file);
    prompt_cache_release(c, e);
    arena_free(&e->arena);
}

void prompt_cache_drop_if_empty(prompt_cache *c, prompt_entry *e) {
    if (e->record.bytes || e->filed) return;
    if (e->is_needed && !prompt_disk_skips(c, e)) c->lost = max_u64(c->lost, e->used);
    prompt_cache_drop(c, e, false);
}

void prompt_cache_commit(prompt_cache *c, bool have_arrived) {
    // Pending entries were added last, so they come first in the list.
    while (!have_arrived && c->entries && c->entries->is_pending)
        prompt_cache_drop(c, c->entries, false);
    for (prompt_entry *e = c->entries; e && e->is_pending; e = e->next) e->is_pending = false;
}

// ---- Making room in memory

// Nothing is of use without the pages before it, so a conversation is shortened from its end.
bool prompt_cache_is_worth_less(const prompt_entry *a, const prompt_entry *b) {
    const record_header *x = &a->record.header, *y = &b->record.header;
    if (a->used != b->used) return a->used < b->used;
    if (x->end != y->end) return x->end > y->end;
    return x->kind == RECORD_SNAPSHOT && y->kind == RECORD_PAGE;
}

prompt_entry *prompt_cache_least(const prompt_cache *c, bool on_disk, const prompt_entry *spared) {
    prompt_entry *least = NULL;
    for (prompt_entry *e = c->entries; e; e = e->next) {
        bool is_there = on_disk ? e->filed != 0 : e->record.bytes != NULL;
        if (!is_there || e == spared || e->is_pending) continue;
        if (!least || prompt_cache_is_worth_less(e, least)) least = e;
    }
    return least;
}

// Takes the entry that is worth least out of memory. A new entry pushes out one that is worth more
// only if that can go to disk.
static bool prompt_cache_evict(prompt_cache *c, const prompt_entry *wanted) {
    prompt_entry *e = prompt_cache_least(c, false, wanted);
    if (!e) return false;
    infer_error cause;
    if (!prompt_disk_put(c, e, wanted, &cause) && c->warned_at != c->now) {
        log_line(c->log, INFER_LOG_WARNING, "%s", cause.message);
        c->warned_at = c->now;
    }
    bool is_safe = e->filed || prompt_disk_skips(c, e);
    if (!is_safe && wanted->is_pending && !prompt_cache_is_worth_less(e, wanted)) return false;
    prompt_cache_release(c, e);
    prompt_cache_drop_if_empty(c, e);
    return true;
}

static bool prompt_cache_allocate(prompt_cache *c, prompt_entry *wanted) {
    const uint64_t cost = prompt_cache_memory_cost(&wanted->record.header);
    if (cost > c->memory_limit) return false;
    if (c->memory_bytes + cost > c->memory_limit) {
        locked_folder folder;
        prompt_disk_lock(c, wanted, &folder);
        bool ok = true;
        while (ok && c->memory_bytes + cost > c->memory_limit) ok = prompt_cache_evict(c, wanted);
        folder_unlock(&folder);
        if (!ok) return false;
    }
    wanted->record.bytes =
        arena_reserve(&wanted->memory, record_state_bytes(&wanted->record.header), 1, NULL);
    if (!wanted->record.bytes) return false;
    c->memory_bytes += cost;
    return true;
}

prompt_entry *prompt_cache_add(prompt_cache *c, record_kind kind, int first, int end,
                               const infer_token *tokens, uint64_t rounding) {
    prompt_entry *e = prompt_cache_new_entry(c);
    if (!e) return NULL;
    record_header *h = &e->record.header;
    *h = record_describe(&c->layout, kind, first, end);
    h->rounding = e->rounding = rounding;
    memcpy(h->key, c->keys[h->start / RECORD_PAGE_TOKENS], sizeof h->key);
    memcpy(e->tokens, tokens + h->start, record_token_bytes(h));
    e->used = c->now;
    e->n_matched = end;
    e->is_needed = kind == RECORD_PAGE;
    e->is_pending = true;
    e->next = c->entries;
    c->entries = e;
    if (prompt_cache_allocate(c, e)) return e;
    prompt_cache_drop(c, e, false);
    return NULL;
}

bool prompt_cache_fetch(prompt_cache *c, prompt_entry *e) {
    if (e->record.bytes) return true;
    infer_error cause = {INFER_ERROR_MEMORY, "an entry that the prompt cache has no memory for"};
    if (WITH_STATE_FILES && prompt_cache_allocate(c, e) &&
        (c->folder ? prompt_folder_read(c, e, &cause) : prompt_overflow_read(c, e, &cause)))
        return true;
    log_line(c->log, INFER_LOG_WARNING, "ignoring %s", cause.message);
    prompt_cache_drop(c, e, cause.code == INFER_ERROR_FORMAT);
    return false;
}

// ---- Opening and closing

static bool prompt_cache_open_folder(prompt_cache *c, infer_error *err) {
    if (!store_prepare(c->folder, "keep prompts there", err)) return false;
    locked_folder folder;
    prompt_disk_lock(c, NULL, &folder);
    prompt_disk_trim(c);
    folder_unlock(&folder);
    int n_foreign = 0;
    for (const prompt_entry *e = c->entries; e; e = e->next) {
        if (e->origin == ORIGIN_FOREIGN) n_foreign++;
        c->now = max_u64(c->now, e->used);
    }
    c->saved_at = c->now;
    if (n_foreign > 0)
        log_line(c->log, INFER_LOG_NOTICE,
                 "ignoring %d files in %s, which are of another model or of other KV cache types",
                 n_foreign, c->folder);
    return true;
}

bool prompt_cache_open(prompt_cache *c, const prompt_cache_options *o, uint64_t n_bytes, arena *a,
                       infer_error *err) {
    if (prompt_cache_wanted_bytes(o) == 0) return true;
    const uint64_t least_bytes = prompt_cache_least_bytes(o);
    if (n_bytes < least_bytes)
        log_line(o->log, INFER_LOG_WARNING,
                 "the prompt cache has %.1f MiB, and needs %.1f MiB to be of use; give it more, or "
                 "shorten the context",
                 in_mib(n_bytes), in_mib(least_bytes));
    const int max_files = prompt_cache_count_files(o, n_bytes - min_u64(n_bytes, least_bytes));
    *c = (prompt_cache){
        .allocator = a->allocator,
        .log = o->log,
        .layout = o->layout,
        .n_ctx = o->n_ctx,
        .revision = o->revision,
        .get_digest = o->get_digest,
        .user = o->user,
        .memory_limit = n_bytes - min_u64(n_bytes, (uint64_t)max_files * PROMPT_CACHE_ENTRY_BYTES),
        .disk_limit = o->disk_limit ? o->disk_limit : UINT64_C(64) << 30,
        .max_files = max_files,
        .is_too_small = n_bytes < least_bytes,
    };
    const size_t n_pages = (size_t)(o->n_ctx / RECORD_PAGE_TOKENS) + 2;
    c->keys = arena_alloc(a, n_pages, sizeof *c->keys, err);
    c->pages = c->keys ? arena_alloc(a, n_pages, sizeof(prompt_entry *), err) : NULL;
    if (!c->pages) return false;
    c->n_pages = (int)n_pages;
    if (WITH_STATE_FILES && o->folder) {
        c->folder = arena_copy_string(a, o->folder, err);
        return c->folder && prompt_cache_open_folder(c, err);
    }
    if (!prompt_cache_overflows(o)) return true;
    double most = (double)prompt_cache_overflow_histories(o) *
                  (double)prompt_cache_history_bytes(&o->layout, o->n_ctx);
    c->disk_limit = (uint64_t)fmin((double)c->disk_limit, fmax(most, 1 << 30));
    c->overflow_folder = arena_copy_string(a, o->overflow_folder, err);
    return c->overflow_folder != NULL;
}

void prompt_cache_close(prompt_cache *c) {
    while (c->entries) prompt_cache_drop(c, c->entries, false);
    file_close(&c->overflow);
}
