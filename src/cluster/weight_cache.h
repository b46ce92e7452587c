// weight_cache.h: a worker's folder of weights, with a file for each tensor. An entry is its bytes, then a
// trailer with a version, a checksum and the revision of the head's files that it agrees with. It
// appears whole or not at all, and is checked on each use.
#ifndef INFER_WEIGHT_CACHE_H
#define INFER_WEIGHT_CACHE_H

#include "os/file.h"
#include "os/store.h"

enum { CACHE_PIECE = 1 << 20 };

// The entries of one model, numbered from 0.
typedef struct cache {
    const char *folder;
    uint64_t stamp, limit;
    const bool *wanted; // of the first n_wanted entries: which are in use
    int n_wanted;
    uint64_t revision; // of the head's files
} cache;

// What an entry says of itself.
typedef struct cache_receipt {
    uint64_t checksum;
    bool is_current; // it is known to agree with this revision
} cache_receipt;

typedef struct cache_writer {
    store_writer store;
    uint64_t checksum, revision;
} cache_writer;

// Makes the folder and its parents, and fails if it cannot be written to.
INFER_PRIVATE bool cache_prepare(const char *folder, infer_error *err);

// Brings the folder under its limit, which may have been lowered.
INFER_PRIVATE void cache_trim(const cache *c);

// Opens an entry if it is there and sound. `scratch` holds CACHE_PIECE bytes.
INFER_PRIVATE bool cache_open(const cache *c, int index, uint64_t size, uint8_t *scratch, file *f,
                              cache_receipt *receipt);

// An entry's checksum starts from this, so one under another's name fails it.
INFER_INLINE uint64_t cache_seed(const cache *c, int index) { return c->stamp + (uint64_t)index; }

// Chains a checksum over a range of a file, piece by piece.
INFER_PRIVATE bool cache_add_to_checksum(uint64_t *checksum, const file *f, uint64_t offset,
                                         uint64_t size, uint8_t *scratch, infer_error *err);

// Notes that an entry agrees with this revision. If that fails, it is compared again next time.
INFER_PRIVATE void cache_confirm(const cache *c, int index, uint64_t size, uint64_t checksum);

// False if there is no room, even without the entries that are not wanted. Other failures are
// sticky until cache_finish, which opens the entry, or drops it if `f` is NULL. All pieces but the
// last must be CACHE_PIECE bytes.
INFER_PRIVATE bool cache_begin(const cache *c, int index, uint64_t size, cache_writer *w);
INFER_PRIVATE void cache_append(cache_writer *w, const void *piece, size_t size);
INFER_PRIVATE bool cache_finish(cache_writer *w, file *f, infer_error *err);

#endif
