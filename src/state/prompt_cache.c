// prompt_cache.c: see state.h. An entry goes to disk when it leaves memory, or on request.
#include "state/state.h"

#include <time.h>

static uint64_t prompt_cache_memory_cost(const record_header *h) {
    return record_state_bytes(h) + PROMPT_CACHE_ENTRY_BYTES;
}

// A file counts as large enough to bound their number.
static uint64_t prompt_cache_disk_cost(const prompt_cache *c, const prompt_entry *e) {
    return max_u64(e->file_bytes, c->disk_limit / (uint64_t)c->max_files);
}

void prompt_cache_tick(prompt_cache *c) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    c->now = max_u64(c->now + 1, (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000);
}

// ---- Entries

// It is not yet in the list.
static prompt_entry *prompt_cache_new_entry(const prompt_cache *c) {
    arena a = {.allocator = c->allocator};
    prompt_entry *e = arena_reserve(&a, 1, sizeof *e, NULL);
    if (e)
        *e = (prompt_entry){.arena = a,
                            .memory = {.allocator = c->allocator},
                            .state_record = {.tokens = e->tokens}};
    return e;
}

static void prompt_cache_release(prompt_cache *c, prompt_entry *e) {
    if (e->state_record.bytes) c->memory_bytes -= prompt_cache_memory_cost(&e->state_record.header);
    e->state_record.bytes = NULL;
    arena_free(&e->memory);
}

static void prompt_cache_unfile(prompt_cache *c, prompt_entry *e, bool with_file) {
    if (!e->filed) return;
    if (!c->folder)
        prompt_overflow_remove(c, e);
    else if (with_file)
        prompt_folder_remove(c, e);
    c->disk_bytes -= prompt_cache_disk_cost(c, e);
    e->filed = 0;
}

void prompt_cache_drop(prompt_cache *c, prompt_entry *e, bool with_file) {
    prompt_entry **link = &c->entries;
    while (*link != e) link = &(*link)->next;
    *link = e->next;
    for (int i = 0; i < c->n_found; i++)
        if (c->found[i] == e) c->found[i] = NULL;
    prompt_cache_unfile(c, e, with_file);
    prompt_cache_release(c, e);
    arena_free(&e->arena);
}

// Drops an entry that is neither in memory nor on disk any longer.
static void prompt_cache_drop_if_empty(prompt_cache *c, prompt_entry *e) {
    if (e->state_record.bytes || e->filed) return;
    if (e->origin == ORIGIN_OURS) c->lost = max_u64(c->lost, e->used);
    prompt_cache_drop(c, e, false);
}

void prompt_cache_close(prompt_cache *c) {
    c->n_found = 0;
    while (c->entries) prompt_cache_drop(c, c->entries, false);
    file_close(&c->overflow);
}

void prompt_cache_commit(prompt_cache *c, bool have_arrived) {
    // They were added last, so they come first.
    while (!have_arrived && c->entries && c->entries->is_pending)
        prompt_cache_drop(c, c->entries, false);
    for (prompt_entry *e = c->entries; e && e->is_pending; e = e->next) e->is_pending = false;
}

// ---- The folder, which other models and other processes may share

static bool prompt_cache_has_file(const prompt_entry *first, prompt_name name) {
    const prompt_entry *e = first;
    while (e && !(e->filed && e->file_id == name.id && e->state_record.header.model == name.model))
        e = e->next;
    return e != NULL;
}

// Whether the folder has a file that no entry stands for, or lacks one.
static bool prompt_cache_folder_differs(const prompt_cache *c, DIR *folder) {
    uint64_t difference = 0;
    for (prompt_name name; prompt_folder_next(folder, &name);) difference += name.model + name.id;
    for (const prompt_entry *e = c->entries; e; e = e->next)
        if (e->filed) difference -= e->state_record.header.model + e->file_id;
    return difference != 0;
}

// Brings the entries into line with the folder, once in each use of the cache. New entries go
// after the pending ones, and `spared` stays in the list even if its file is gone.
static void prompt_cache_list_folder(prompt_cache *c, const prompt_entry *spared) {
    DIR *folder = c->folder && c->listed_at != c->now ? opendir(c->folder) : NULL;
    if (!folder) return;
    c->listed_at = c->now;
    if (prompt_cache_folder_differs(c, folder)) {
        prompt_entry **link = &c->entries;
        for (prompt_entry *e = c->entries, *next; e; e = next) {
            next = e->next;
            if (!e->filed || e == spared || prompt_folder_has(c, e)) continue;
            prompt_cache_unfile(c, e, false);
            prompt_cache_drop_if_empty(c, e);
        }
        while (*link && (*link)->is_pending) link = &(*link)->next;
        const prompt_entry *known = *link;
        rewinddir(folder);
        for (prompt_name name; prompt_folder_next(folder, &name);) {
            prompt_entry *e = prompt_cache_has_file(known, name) ? NULL : prompt_cache_new_entry(c);
            if (e && prompt_folder_describe(c, name, e)) {
                e->n_matched = -1;
                e->next = *link;
                *link = e;
                c->disk_bytes += prompt_cache_disk_cost(c, e);
            } else if (e) {
                arena_free(&e->arena);
            }
        }
    }
    closedir(folder);
}

// ---- Making room

// Nothing is of use without the pages before it, so a conversation is shortened from its end.
static bool prompt_cache_is_worth_less(const prompt_entry *a, const prompt_entry *b) {
    const record_header *x = &a->state_record.header, *y = &b->state_record.header;
    if (a->used != b->used) return a->used < b->used;
    return x->end != y->end ? x->end > y->end : x->kind > y->kind;
}

static prompt_entry *prompt_cache_least(const prompt_cache *c, bool of_files,
                                        const prompt_entry *spared) {
    prompt_entry *least = NULL;
    for (prompt_entry *e = c->entries; e; e = e->next)
        if (e != spared && !e->is_pending &&
            (of_files ? e->filed != 0 : e->state_record.bytes != NULL) &&
            (!least || prompt_cache_is_worth_less(e, least)))
            least = e;
    return least;
}

// Removes the least useful files until `limit` holds and `n_bytes` of the disk have been freed.
static void prompt_cache_trim_disk(prompt_cache *c, uint64_t limit, double n_bytes,
                                   const prompt_entry *spared) {
    for (prompt_entry *e;
         (c->disk_bytes > limit || n_bytes > 0) && (e = prompt_cache_least(c, true, spared));) {
        n_bytes -= (double)e->file_bytes;
        prompt_cache_unfile(c, e, true);
        prompt_cache_drop_if_empty(c, e);
    }
}

// Makes room for an entry's file, unless the files that are worth less could not free enough.
// Only a full disk is a failure.
static bool prompt_cache_clear_disk(prompt_cache *c, const prompt_entry *wanted,
                                    const prompt_entry *spared, bool *has_room, infer_error *err) {
    const char *folder = c->folder ? c->folder : c->overflow_folder;
    uint64_t cost = prompt_cache_disk_cost(c, wanted), spare_cost = 0, spare_bytes = 0;
    for (const prompt_entry *e = c->entries; e; e = e->next) {
        if (!e->filed || e == spared || !prompt_cache_is_worth_less(e, wanted)) continue;
        spare_cost += prompt_cache_disk_cost(c, e);
        spare_bytes += e->file_bytes;
    }
    double shortage = (double)wanted->file_bytes - store_free_bytes(folder);
    if (shortage > (double)spare_bytes)
        return FAIL(err, INFER_ERROR_SYSTEM, "the disk of %s is too full to keep prompts", folder);
    *has_room = c->disk_bytes - spare_cost + cost <= c->disk_limit;
    if (*has_room) prompt_cache_trim_disk(c, c->disk_limit - cost, shortage, spared);
    return true;
}

// Puts an entry on disk, if it is worth it and the limit allows.
static bool prompt_cache_file(prompt_cache *c, prompt_entry *e, const prompt_entry *spared,
                              infer_error *err) {
    if (e->used == 0 || e->filed == e->used || !(c->folder || c->overflow_folder)) return true;
    if (!e->filed) {
        bool has_room = false;
        e->file_bytes = record_file_bytes(&e->state_record.header);
        if (!prompt_cache_clear_disk(c, e, spared, &has_room, err)) return false;
        if (!has_room) return true;
        if (!(c->folder ? prompt_folder_write(c, e, err) : prompt_overflow_write(c, e, err)))
            return false;
        c->disk_bytes += prompt_cache_disk_cost(c, e);
    }
    if (c->folder) prompt_folder_touch(c, e);
    e->filed = e->used;
    return true;
}

bool prompt_cache_file_all(prompt_cache *c, infer_error *err) {
    if (!c->folder) return true;
    prompt_cache_tick(c);
    prompt_cache_list_folder(c, NULL);
    prompt_cache_trim_disk(c, c->disk_limit, 0, NULL);
    for (prompt_entry *e = c->entries; e; e = e->next)
        if (!prompt_cache_file(c, e, NULL, err)) return false;
    uint64_t latest = c->lost, latest_unsaved = c->lost;
    for (const prompt_entry *e = c->entries; e; e = e->next) {
        if (e->origin == ORIGIN_OURS) latest = max_u64(latest, e->used);
        if (!e->filed) latest_unsaved = max_u64(latest_unsaved, e->used);
    }
    return latest_unsaved < latest || latest == 0 ||
           FAIL(err, INFER_ERROR_MEMORY,
                "the latest conversation does not fit the %.1f MiB that %s may hold",
                in_mib(c->disk_limit), c->folder);
}

// A new entry pushes out those that are worth more only if they can go to disk.
static bool prompt_cache_allocate(prompt_cache *c, prompt_entry *wanted) {
    uint64_t cost = prompt_cache_memory_cost(&wanted->state_record.header);
    if (cost > c->memory_limit) return false;
    if (c->memory_bytes + cost > c->memory_limit) prompt_cache_list_folder(c, wanted);
    while (c->memory_bytes + cost > c->memory_limit) {
        prompt_entry *e = prompt_cache_least(c, false, wanted);
        infer_error cause;
        if (!e) return false;
        if (!prompt_cache_file(c, e, wanted, &cause) && c->warned_at != c->now) {
            log_line(c->log, INFER_LOG_WARNING, "%s", cause.message);
            c->warned_at = c->now;
        }
        if (!e->filed && wanted->is_pending && !prompt_cache_is_worth_less(e, wanted)) return false;
        prompt_cache_release(c, e);
        prompt_cache_drop_if_empty(c, e);
    }
    wanted->state_record.bytes =
        arena_reserve(&wanted->memory, record_state_bytes(&wanted->state_record.header), 1, NULL);
    if (wanted->state_record.bytes) c->memory_bytes += cost;
    return wanted->state_record.bytes != NULL;
}

prompt_entry *prompt_cache_add(prompt_cache *c, const record_header *h, const infer_token *tokens) {
    prompt_entry *e = prompt_cache_new_entry(c);
    if (!e) return NULL;
    e->state_record.header = *h;
    memcpy(e->tokens, tokens, record_token_bytes(h));
    e->rounding = h->rounding;
    e->used = c->now;
    e->is_pending = true;
    e->next = c->entries;
    c->entries = e;
    if (prompt_cache_allocate(c, e)) return e;
    prompt_cache_drop(c, e, false);
    return NULL;
}

// ---- Reading

bool prompt_cache_fetch(prompt_cache *c, prompt_entry *e) {
    if (e->state_record.bytes) return true;
    infer_error cause = {INFER_ERROR_MEMORY, "an entry that the prompt cache has no memory for"};
    if (prompt_cache_allocate(c, e) &&
        (c->folder ? prompt_folder_read(c, e, &cause) : prompt_overflow_read(c, e, &cause)))
        return true;
    log_line(c->log, INFER_LOG_WARNING, "ignoring %s", cause.message);
    prompt_cache_drop(c, e, cause.code == INFER_ERROR_FORMAT);
    return false;
}

bool prompt_cache_open(prompt_cache *c, infer_error *err) {
    if (!c->folder) return true;
    if (!store_prepare(c->folder, "keep prompts there", err)) return false;
    prompt_cache_tick(c);
    prompt_cache_list_folder(c, NULL);
    prompt_cache_trim_disk(c, c->disk_limit, 0, NULL);
    int n_foreign = 0;
    for (const prompt_entry *e = c->entries; e; e = e->next) {
        n_foreign += e->origin == ORIGIN_FOREIGN;
        c->now = max_u64(c->now, e->used);
    }
    if (n_foreign > 0)
        log_line(c->log, INFER_LOG_NOTICE,
                 "ignoring %d files in %s, which are of another model or of other KV cache types",
                 n_foreign, c->folder);
    return true;
}
