// state.h: sessions' state outside the devices: stored records, and the prompt cache.
//
// A record (record.h) is a page of the KV caches or a snapshot of windowed and recurrent state,
// with its tokens. A saved session is a file of records, and the prompt cache is a list of them.
// A page is named by a hash of all the tokens before it, so histories share what they have in
// common. prompt_search.c finds the entries that serve a prompt, and prompt_cache.c keeps the most
// useful in memory. The rest go through prompt_disk.c to files in a folder, for later runs too, or
// else to one temporary file. This folder knows no device: the engine moves the bytes, and holds
// the model's lock for every call.
#ifndef INFER_STATE_H
#define INFER_STATE_H

#include "state/record.h"

// ---- session_reader.c

typedef struct session_reader {
    const file *file;
    const record_layout *layout;
    uint64_t offset; // of the next record
    int n_saved;     // tokens whose state the file has
    int n_paged;     // of those, whose pages have been read
    bool is_done;
} session_reader;

// Reads a saved session's history into the arena.
INFER_PRIVATE bool session_reader_open(session_reader *in, const file *f,
                                       const record_layout *layout, int n_ctx, int n_vocab,
                                       state_record *history, arena *a, infer_error *err);

// Reads the next record into the arena. Call it until `is_done`.
INFER_PRIVATE bool session_reader_next(session_reader *in, state_record *r, arena *a,
                                       infer_error *err);

// ---- The prompt cache

enum { PROMPT_CACHE_MAX_FILES = 16384 };

// Which weights made an entry.
typedef enum prompt_origin {
    ORIGIN_OURS,
    ORIGIN_CLAIMED,  // it has a digest, which is yet to be compared with ours
    ORIGIN_UNPROVEN, // it has no digest, so it counts only once this model has reproduced it
    ORIGIN_FOREIGN,  // another model's or version's: it is listed only to bound the folder
} prompt_origin;

typedef struct prompt_entry {
    struct prompt_entry *next;
    arena arena;  // holds the entry
    arena memory; // holds its record's bytes, which are NULL while it is only on disk
    state_record record;
    prompt_origin origin;
    uint64_t rounding;
    uint64_t used;   // in microseconds; 0: a snapshot that its history has outgrown
    uint64_t filed;  // `used` as it was last written to disk; 0: it is not on disk
    bool is_marked;  // a snapshot that is never outgrown
    bool is_needed;  // a page, or a snapshot that its history would resume from
    bool is_pending; // its bytes are still on their way from the devices
    int n_matched;   // how far it agreed with the tokens of the last search; -1: it is of no use

    uint64_t file_id, file_bytes;
    uint64_t overflow_offset;
    struct prompt_entry *next_in_overflow;
    infer_token tokens[RECORD_PAGE_TOKENS];
} prompt_entry;

enum { PROMPT_CACHE_ENTRY_BYTES = sizeof(prompt_entry) + 4 * (size_t)CACHE_LINE };

typedef struct prompt_cache_options {
    record_layout layout;
    int n_ctx, n_sessions;
    uint64_t memory_limit, disk_limit;    // in bytes; for the disk, 0 is the default
    const char *folder, *overflow_folder; // as in infer_model_options

    const logger *log;
    uint64_t revision;                  // of the model's files
    uint64_t (*get_digest)(void *user); // of the model's weights; it may have to read them
    void *user;
} prompt_cache_options;

// A zeroed one is not in use, and can be closed.
typedef struct prompt_cache {
    allocator allocator;
    const logger *log;
    record_layout layout;
    int n_ctx;
    uint64_t revision;
    uint64_t (*get_digest)(void *user);
    void *user;
    uint64_t memory_limit, disk_limit;
    int max_files;
    bool is_too_small;                    // its memory cannot hold a page and a snapshot
    const char *folder, *overflow_folder; // at most one is set

    prompt_entry *entries;
    uint64_t memory_bytes, disk_bytes;
    file overflow;
    prompt_entry *first_in_overflow;

    // These are times, as in an entry's `used`.
    uint64_t now;       // of this use of the cache
    uint64_t lost;      // the latest use of a needed entry that was dropped since the last save
    uint64_t saved_at;  // of the last save that succeeded
    uint64_t warned_at; // when a failure to write was last logged

    // The last search: each page's key, the best entry for each page, and the snapshot that
    // prompt_search_snapshot found. An entry that is dropped becomes NULL here.
    uint8_t (*keys)[SHA256_BYTES];
    prompt_entry **pages;
    int n_pages;
    prompt_entry *snapshot;
} prompt_cache;

INFER_INLINE bool prompt_cache_is_open(const prompt_cache *c) { return c->pages != NULL; }

// ---- prompt_cache.c

// The memory that a cache needs to be of use, and all that these options want. Both may be 0.
INFER_PRIVATE uint64_t prompt_cache_least_bytes(const prompt_cache_options *o);
INFER_PRIVATE uint64_t prompt_cache_wanted_bytes(const prompt_cache_options *o);

// What a history of `n_tokens` needs to resume at its end: its pages and two snapshots.
INFER_PRIVATE uint64_t prompt_cache_history_bytes(const record_layout *l, int n_tokens);

// Reads the headers of the folder's files. The cache keeps within `n_bytes` of memory.
INFER_PRIVATE bool prompt_cache_open(prompt_cache *c, const prompt_cache_options *o,
                                     uint64_t n_bytes, arena *a, infer_error *err);
INFER_PRIVATE void prompt_cache_close(prompt_cache *c);

// Starts a use of the cache. Entries of one use rank alike.
INFER_PRIVATE void prompt_cache_tick(prompt_cache *c);

// A pending entry for positions [first, end) of the tokens that were last searched for, with room
// for its bytes. NULL if there is no room.
INFER_PRIVATE prompt_entry *prompt_cache_add(prompt_cache *c, record_kind kind, int first, int end,
                                             const infer_token *tokens, uint64_t rounding);

// The pending entries have their bytes, or else they never will.
INFER_PRIVATE void prompt_cache_commit(prompt_cache *c, bool have_arrived);

// Brings an entry's bytes into memory. If it cannot, the entry is gone.
INFER_PRIVATE bool prompt_cache_fetch(prompt_cache *c, prompt_entry *e);
INFER_PRIVATE void prompt_cache_drop(prompt_cache *c, prompt_entry *e, bool with_file);

// ---- prompt_disk.c

// Gives a file to each entry that is worth one. It fails if the disk or the folder's limit has no
// room for what was used since the last save.
INFER_PRIVATE bool prompt_cache_save(prompt_cache *c, infer_error *err);

// ---- prompt_search.c

typedef struct prompt_query {
    const infer_token *tokens;
    int n_tokens;
    uint64_t rounding;   // of the devices that will go on from what is found
    bool takes_unproven; // entries of ORIGIN_UNPROVEN too
} prompt_query;

// Sets each entry's n_matched, and finds the best pages. The calls below go by the last search.
INFER_PRIVATE void prompt_search(prompt_cache *c, prompt_query query);

// Whether resuming the tokens could use an entry.
INFER_PRIVATE bool prompt_search_serves(const prompt_cache *c, const prompt_entry *e);

// How far the pages that were found hold the tokens without a gap, going on from `n_held`.
INFER_PRIVATE int prompt_search_reach(const prompt_cache *c, int n_held);

// Finds the last snapshot at or before `limit`. Returns its position, or 0 if there is none.
INFER_PRIVATE int prompt_search_snapshot(prompt_cache *c, int limit);

// Ranks a history that a session is leaving above the rest of the cache, and what its next prompt
// will resume from above both. `first_needed` is the earliest snapshot that the history needs if
// all of it can be kept. The last search is then that for the history.
INFER_PRIVATE void prompt_search_rank(prompt_cache *c, prompt_query leaving, int first_needed,
                                      prompt_query next);

// Finds the first and the last unproven entry that the tokens would resume from, if there is any.
INFER_PRIVATE bool prompt_search_unproven(prompt_cache *c, prompt_query query,
                                          prompt_entry *ends[2]);

// Settles the origin of all the unproven entries that serve the tokens.
INFER_PRIVATE void prompt_search_judge(prompt_cache *c, prompt_query query, prompt_origin origin);

#endif
