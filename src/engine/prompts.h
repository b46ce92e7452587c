// prompts.h: the prompt cache: memos under a limit on bytes in memory, and another in a folder.
// It decides only what to keep. Whoever calls it has the model's turn.
#ifndef INFER_PROMPTS_H
#define INFER_PROMPTS_H

#include "engine/memo.h"

enum { PROMPTS_MAX_FILES = 16384 };

typedef struct prompt_entry {
    struct prompt_entry *next;
    arena arena, memory; // of itself, and of its memo's bytes, which are NULL if only filed
    memo memo;
    bool is_marked;       // a snapshot that is never outgrown
    uint64_t used, filed; // in microseconds; the latter is its file's time, or 0 if it has none
    bool is_pending;      // its bytes are still on their way
    int n_matched;        // see reuse_search
    infer_token tokens[MEMO_PAGE_TOKENS];
} prompt_entry;

enum { PROMPTS_ENTRY_BYTES = sizeof(prompt_entry) + 4 * (size_t)CACHE_LINE };

// Fill in the first group, and zero the rest.
typedef struct prompt_cache {
    allocator allocator;
    const logger *log;
    uint64_t model;
    uint64_t memory_limit, folder_limit;
    const char *folder; // or NULL

    prompt_entry *entries;
    uint64_t memory_bytes, folder_bytes;
    uint64_t now; // what is used gets this time; an entry with 0 is not worth a file

    // What the last search found: the best page at each place, then a snapshot. Entries that are
    // dropped leave it.
    prompt_entry **found;
    int n_found;
} prompt_cache;

// Reads the headers of the folder's files.
INFER_PRIVATE bool prompts_open(prompt_cache *c, infer_error *err);
INFER_PRIVATE void prompts_close(prompt_cache *c);

// Starts a use of the cache, whose entries do not push each other out.
INFER_PRIVATE void prompts_tick(prompt_cache *c);

// A pending entry with room for its bytes, or NULL if there is none.
INFER_PRIVATE prompt_entry *prompts_add(prompt_cache *c, const memo_header *h,
                                        const infer_token *tokens);

// The pending entries have their bytes, or else they never will.
INFER_PRIVATE void prompts_settle(prompt_cache *c, bool have_arrived);

// Brings an entry's bytes into memory. If it cannot, the entry is gone.
INFER_PRIVATE bool prompts_fetch(prompt_cache *c, prompt_entry *e);
INFER_PRIVATE void prompts_drop(prompt_cache *c, prompt_entry *e, bool with_file);

// Gives each entry that is worth it a file.
INFER_PRIVATE bool prompts_file_all(prompt_cache *c, infer_error *err);

#endif
