// state.h: the prompt cache: records under a limit on bytes in memory, and another on disk.
// On disk they are files in a folder, for later runs too, or else parts of one temporary file.
// It decides only what to keep. Whoever calls it holds the model's lock.
#ifndef INFER_STATE_H
#define INFER_STATE_H

#include "state/record.h"

enum { PROMPT_CACHE_MAX_FILES = 16384 };

// Which weights made an entry.
typedef enum prompt_origin {
    ORIGIN_OURS,
    ORIGIN_CLAIMED,  // it has a digest, which is yet to be compared with ours
    ORIGIN_UNPROVEN, // it has none, so it counts only once this model has reproduced it
    ORIGIN_FOREIGN,  // another model's or version's: it is listed only to bound the folder
} prompt_origin;

typedef struct prompt_entry {
    struct prompt_entry *next;
    arena arena, memory; // of itself, and of its record's bytes, which are NULL if only on disk
    state_record state_record;
    prompt_origin origin;
    uint64_t rounding;
    bool is_marked;       // a snapshot that is never outgrown
    uint64_t used, filed; // in microseconds; the latter is its file's time, or 0 if it has none
    bool is_pending;      // its bytes are still on their way
    int n_matched;        // see reuse_search

    uint64_t file_id, file_bytes;
    uint64_t overflow_offset;
    struct prompt_entry *next_in_overflow;
    infer_token tokens[RECORD_PAGE_TOKENS];
} prompt_entry;

enum { PROMPT_CACHE_ENTRY_BYTES = sizeof(prompt_entry) + 4 * (size_t)CACHE_LINE };

// Fill in the first group, and zero the rest.
typedef struct prompt_cache {
    allocator allocator;
    const logger *log;
    uint64_t model, revision;
    uint64_t (*get_digest)(void *user); // of the model's weights; it may have to read them
    void *user;
    uint64_t memory_limit, disk_limit;
    int max_files;
    const char *folder, *overflow_folder; // at most one is set

    prompt_entry *entries;
    uint64_t memory_bytes, disk_bytes;
    uint64_t now;       // what is used gets this time; an entry with 0 is not worth a file
    uint64_t lost;      // the latest time at which anything was used that had to be dropped
    uint64_t listed_at; // when the folder was last compared with the entries
    uint64_t warned_at; // when a failure to write was last logged

    file overflow;
    prompt_entry *first_in_overflow;

    // What the last search found: the best page at each place, then a snapshot. Entries that are
    // dropped leave it.
    prompt_entry **found;
    int n_found;
} prompt_cache;

// ---- prompts.c

// Reads the headers of the folder's files.
INFER_PRIVATE bool prompt_cache_open(prompt_cache *c, infer_error *err);
INFER_PRIVATE void prompt_cache_close(prompt_cache *c);

// Starts a use of the cache, whose entries do not push each other out.
INFER_PRIVATE void prompt_cache_tick(prompt_cache *c);

// A pending entry with room for its bytes, or NULL if there is none.
INFER_PRIVATE prompt_entry *prompt_cache_add(prompt_cache *c, const record_header *h,
                                             const infer_token *tokens);

// The pending entries have their bytes, or else they never will.
INFER_PRIVATE void prompt_cache_commit(prompt_cache *c, bool have_arrived);

// Brings an entry's bytes into memory. If it cannot, the entry is gone.
INFER_PRIVATE bool prompt_cache_fetch(prompt_cache *c, prompt_entry *e);
INFER_PRIVATE void prompt_cache_drop(prompt_cache *c, prompt_entry *e, bool with_file);

// Gives a file to each entry that is worth one. It fails if the disk is full, or if the latest
// conversation does not fit the limit.
INFER_PRIVATE bool prompt_cache_file_all(prompt_cache *c, infer_error *err);

// ---- prompt_folder.c: an entry's own file

typedef struct prompt_name {
    uint64_t model, id;
} prompt_name;

// Steps to the next file of any prompt cache, and removes those that a dead writer left unfinished.
INFER_PRIVATE bool prompt_folder_next(DIR *folder, prompt_name *name);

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
