// prompt_disk.h: the prompt cache's side on disk, as the files of state/ share it.
#ifndef INFER_PROMPT_DISK_H
#define INFER_PROMPT_DISK_H

#include "state/state.h"

// ---- prompt_cache.c

// An entry that is not yet in the list, or NULL.
INFER_PRIVATE prompt_entry *prompt_cache_new_entry(const prompt_cache *c);

// Drops an entry if it is neither in memory nor on disk any longer.
INFER_PRIVATE void prompt_cache_drop_if_empty(prompt_cache *c, prompt_entry *e);

// Whether `a` should leave the cache before `b`.
INFER_PRIVATE bool prompt_cache_is_worth_less(const prompt_entry *a, const prompt_entry *b);

// The entry that is worth least of those on disk, or else of those in memory. NULL if there is
// none.
INFER_PRIVATE prompt_entry *prompt_cache_least(const prompt_cache *c, bool on_disk,
                                               const prompt_entry *spared);

// ---- prompt_disk.c

// Keeps other processes from writing to the folder, and brings the entries into line with its
// files. `spared` stays in the list even if its file is gone. The caller then calls folder_unlock,
// whether or not the cache has a folder.
INFER_PRIVATE void prompt_disk_lock(prompt_cache *c, const prompt_entry *spared,
                                    locked_folder *folder);

// Whether an entry would not be worth its place in the temporary file. One that ends within the
// first page is of a conversation too short to matter, many of which could push out a long one.
INFER_INLINE bool prompt_disk_skips(const prompt_cache *c, const prompt_entry *e) {
    return c->overflow_folder && e->record.header.end < RECORD_PAGE_TOKENS;
}

// Puts an entry on disk, if it is worth that and the limit allows. It fails if the disk is full.
INFER_PRIVATE bool prompt_disk_put(prompt_cache *c, prompt_entry *e, const prompt_entry *spared,
                                   infer_error *err);

// Stops counting an entry as on disk. Its file in a folder is removed only `with_file`.
INFER_PRIVATE void prompt_disk_forget(prompt_cache *c, prompt_entry *e, bool with_file);

// Removes the files that are worth least until the folder is within its limit.
INFER_PRIVATE void prompt_disk_trim(prompt_cache *c);

// ---- prompt_folder.c: an entry's own file

typedef struct prompt_name {
    uint64_t model, id;
} prompt_name;

// Steps to the next file of any prompt cache, and removes those that a dead writer left unfinished.
INFER_PRIVATE bool prompt_folder_next(locked_folder *folder, prompt_name *name);

// Fills in a new entry from its file. False if there is none, or it was damaged and is now removed.
INFER_PRIVATE bool prompt_folder_describe(const prompt_cache *c, prompt_name name, prompt_entry *e);

INFER_PRIVATE bool prompt_folder_has(const prompt_cache *c, const prompt_entry *e);
INFER_PRIVATE bool prompt_folder_write(const prompt_cache *c, prompt_entry *e, infer_error *err);
INFER_PRIVATE bool prompt_folder_read(const prompt_cache *c, const prompt_entry *e,
                                      infer_error *err);

// Sets the file's time to when the entry was used, for a later run.
INFER_PRIVATE void prompt_folder_touch(const prompt_cache *c, const prompt_entry *e);
INFER_PRIVATE void prompt_folder_remove(const prompt_cache *c, const prompt_entry *e);

// ---- prompt_overflow.c: an entry's part of the temporary file

INFER_PRIVATE bool prompt_overflow_write(prompt_cache *c, prompt_entry *e, infer_error *err);
INFER_PRIVATE bool prompt_overflow_read(const prompt_cache *c, const prompt_entry *e,
                                        infer_error *err);
INFER_PRIVATE void prompt_overflow_remove(prompt_cache *c, const prompt_entry *e);

#endif
