// prompt_disk.c: which entries of the prompt cache are on disk. Other models and other processes
// may share the folder, and its limit is for all of them together.
#include "state/prompt_disk.h"

// A file counts as large enough to bound their number.
static uint64_t prompt_disk_cost(const prompt_cache *c, const prompt_entry *e) {
    return max_u64(e->file_bytes, c->disk_limit / (uint64_t)c->max_files);
}

void prompt_disk_forget(prompt_cache *c, prompt_entry *e, bool with_file) {
    if (!WITH_STATE_FILES || !e->filed) return;
    if (!c->folder)
        prompt_overflow_remove(c, e);
    else if (with_file)
        prompt_folder_remove(c, e);
    c->disk_bytes -= prompt_disk_cost(c, e);
    e->filed = 0;
}

// ---- What other processes did to the folder

// Whether the folder has a file that no entry stands for, or lacks one. Sums of the names tell.
static bool prompt_disk_has_changed(const prompt_cache *c, locked_folder *folder) {
    uint64_t difference = 0;
    for (prompt_name name; prompt_folder_next(folder, &name);) difference += name.model + name.id;
    for (const prompt_entry *e = c->entries; e; e = e->next)
        if (e->filed) difference -= e->record.header.model + e->file_id;
    return difference != 0;
}

static void prompt_disk_forget_missing(prompt_cache *c, const prompt_entry *spared) {
    for (prompt_entry *e = c->entries, *next; e; e = next) {
        next = e->next;
        if (!e->filed || e == spared || prompt_folder_has(c, e)) continue;
        prompt_disk_forget(c, e, false);
        prompt_cache_drop_if_empty(c, e);
    }
}

static bool prompt_disk_is_listed(const prompt_entry *first, prompt_name name) {
    for (const prompt_entry *e = first; e; e = e->next)
        if (e->filed && e->file_id == name.id && e->record.header.model == name.model) return true;
    return false;
}

// New entries go after the pending ones, which must stay first.
static void prompt_disk_list_new(prompt_cache *c, locked_folder *folder) {
    prompt_entry **link = &c->entries;
    while (*link && (*link)->is_pending) link = &(*link)->next;
    const prompt_entry *known = *link;
    for (prompt_name name; prompt_folder_next(folder, &name);) {
        prompt_entry *e = prompt_disk_is_listed(known, name) ? NULL : prompt_cache_new_entry(c);
        if (!e) continue;
        if (!prompt_folder_describe(c, name, e)) {
            arena_free(&e->arena);
            continue;
        }
        e->next = *link;
        *link = e;
        c->disk_bytes += prompt_disk_cost(c, e);
    }
}

void prompt_disk_lock(prompt_cache *c, const prompt_entry *spared, locked_folder *folder) {
    *folder = (locked_folder){0};
    if (!WITH_STATE_FILES || !c->folder) return;
    if (!folder_lock(folder, c->folder) || !prompt_disk_has_changed(c, folder)) return;
    prompt_disk_forget_missing(c, spared);
    folder_rewind(folder);
    prompt_disk_list_new(c, folder);
}

// ---- Making room

// Removes the files that are worth least, until `limit` holds and `n_bytes` have been freed.
static void prompt_disk_remove(prompt_cache *c, uint64_t limit, double n_bytes,
                               const prompt_entry *spared) {
    while (c->disk_bytes > limit || n_bytes > 0) {
        prompt_entry *e = prompt_cache_least(c, true, spared);
        if (!e) return;
        n_bytes -= (double)e->file_bytes;
        prompt_disk_forget(c, e, true);
        prompt_cache_drop_if_empty(c, e);
    }
}

void prompt_disk_trim(prompt_cache *c) { prompt_disk_remove(c, c->disk_limit, 0, NULL); }

static bool prompt_disk_refuse(const char *folder, infer_error *err) {
    return FAIL(err, INFER_ERROR_SYSTEM, "the disk of %s is too full to keep prompts", folder);
}

// Makes room for an entry, unless the files that are worth less could not free enough. Only a full
// disk is a failure.
static bool prompt_disk_make_room(prompt_cache *c, const prompt_entry *wanted,
                                  const prompt_entry *spared, bool *has_room, infer_error *err) {
    const char *folder = c->folder ? c->folder : c->overflow_folder;
    uint64_t cost = prompt_disk_cost(c, wanted), spare_cost = 0, spare_bytes = 0;
    for (const prompt_entry *e = c->entries; e; e = e->next) {
        if (!e->filed || e == spared || !prompt_cache_is_worth_less(e, wanted)) continue;
        spare_cost += prompt_disk_cost(c, e);
        spare_bytes += e->file_bytes;
    }
    double shortage = (double)wanted->file_bytes - store_free_bytes(folder);
    if (shortage > (double)spare_bytes) return prompt_disk_refuse(folder, err);
    *has_room = c->disk_bytes - spare_cost + cost <= c->disk_limit;
    if (*has_room) prompt_disk_remove(c, c->disk_limit - cost, shortage, spared);
    return true;
}

bool prompt_disk_put(prompt_cache *c, prompt_entry *e, const prompt_entry *spared,
                     infer_error *err) {
    if (!WITH_STATE_FILES || c->max_files == 0 || e->used == 0 || e->filed == e->used ||
        prompt_disk_skips(c, e))
        return true;
    if (!e->filed) {
        bool has_room = false;
        e->file_bytes = record_file_bytes(&e->record.header);
        if (!prompt_disk_make_room(c, e, spared, &has_room, err)) return false;
        if (!has_room) return true;
        if (!(c->folder ? prompt_folder_write(c, e, err) : prompt_overflow_write(c, e, err)))
            return false;
        c->disk_bytes += prompt_disk_cost(c, e);
    }
    if (c->folder) prompt_folder_touch(c, e);
    e->filed = e->used;
    return true;
}

// ---- Saving

static bool prompt_disk_is_unsaved(const prompt_cache *c, const prompt_entry *e) {
    return e->is_needed && !e->filed && e->used > c->saved_at;
}

// A save that the disk cannot hold even without the older files must not remove those in vain.
static bool prompt_disk_check_space(const prompt_cache *c, infer_error *err) {
    double needed = 0, removable = 0;
    for (const prompt_entry *e = c->entries; e; e = e->next) {
        if (prompt_disk_is_unsaved(c, e)) needed += (double)record_file_bytes(&e->record.header);
        if (e->filed && e->used <= c->saved_at) removable += (double)e->file_bytes;
    }
    needed = fmin(needed, (double)c->disk_limit);
    if (needed == 0 || needed <= store_free_bytes(c->folder) + removable) return true;
    return prompt_disk_refuse(c->folder, err);
}

static bool prompt_disk_put_all(prompt_cache *c, infer_error *err) {
    prompt_disk_trim(c);
    if (!prompt_disk_check_space(c, err)) return false;
    for (prompt_entry *e = c->entries; e; e = e->next)
        if (!prompt_disk_put(c, e, NULL, err)) return false;
    bool is_whole = c->lost <= c->saved_at;
    for (const prompt_entry *e = c->entries; e; e = e->next)
        if (prompt_disk_is_unsaved(c, e)) is_whole = false;
    c->lost = 0;
    if (!is_whole && c->is_too_small)
        return FAIL(err, INFER_ERROR_MEMORY,
                    "the latest conversations do not fit the prompt cache's memory, which they "
                    "must pass through; raise the memory limit, or shorten the context");
    return is_whole || FAIL(err, INFER_ERROR_MEMORY,
                            "the latest conversations do not fit the %.1f MiB that %s may hold",
                            in_mib(c->disk_limit), c->folder);
}

bool prompt_cache_save(prompt_cache *c, infer_error *err) {
    if (!WITH_STATE_FILES || !c->folder) return true;
    prompt_cache_tick(c);
    locked_folder folder;
    prompt_disk_lock(c, NULL, &folder);
    bool ok = prompt_disk_put_all(c, err);
    folder_unlock(&folder);
    if (ok) c->saved_at = c->now;
    return ok;
}
