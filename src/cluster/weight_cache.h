// weight_cache.h: a worker's folder of weights, with a file for each tensor. An entry is its bytes,
// then a trailer with a version, a checksum and the revision of the coordinator's files that it
// agrees with. It appears whole or not at all, and is checked on each use.
#ifndef INFER_WEIGHT_CACHE_H
#define INFER_WEIGHT_CACHE_H

#include "os/os.h"

enum { WEIGHT_CACHE_PIECE = 1 << 20 };

// The entries of one model, numbered from 0.
typedef struct weight_cache {
    const char *folder;
    uint64_t cache_key, limit;
    const bool *wanted; // of the first n_wanted entries: which are in use
    int n_wanted;
    uint64_t revision; // of the coordinator's files
} weight_cache;

// What an entry says of itself.
typedef struct weight_cache_receipt {
    uint64_t checksum;
    bool is_current; // it is known to agree with this revision
} weight_cache_receipt;

typedef struct weight_cache_writer {
    store_writer store;
    uint64_t checksum, revision;
} weight_cache_writer;

// Makes the folder and its parents, and fails if it cannot be written to.
INFER_PRIVATE bool weight_cache_prepare(const char *folder, infer_error *err);

// Brings the folder under its limit, which may have been lowered.
INFER_PRIVATE void weight_cache_trim(const weight_cache *c);

// Opens an entry if it is there and sound. `scratch` holds WEIGHT_CACHE_PIECE bytes.
INFER_PRIVATE bool weight_cache_open(const weight_cache *c, int index, uint64_t size,
                                     uint8_t *scratch, file *f, weight_cache_receipt *receipt);

// An entry's checksum starts from this, so one under another's name fails it.
INFER_INLINE uint64_t weight_cache_seed(const weight_cache *c, int index) {
    return c->cache_key + (uint64_t)index;
}

// Chains a checksum over a range of a file, piece by piece.
INFER_PRIVATE bool weight_cache_add_to_checksum(uint64_t *checksum, const file *f, uint64_t offset,
                                                uint64_t size, uint8_t *scratch, infer_error *err);

// Notes that an entry agrees with this revision. If that fails, it is compared again next time.
INFER_PRIVATE void weight_cache_confirm(const weight_cache *c, int index, uint64_t size,
                                        uint64_t checksum);

// False if there is no room, even without the entries that are not wanted. Other failures are
// sticky until weight_cache_finish, which opens the entry, or drops it if `f` is NULL. All pieces
// but the last must be WEIGHT_CACHE_PIECE bytes.
INFER_PRIVATE bool weight_cache_begin(const weight_cache *c, int index, uint64_t size,
                                      weight_cache_writer *w);
INFER_PRIVATE void weight_cache_append(weight_cache_writer *w, const void *piece, size_t size);
INFER_PRIVATE bool weight_cache_finish(weight_cache_writer *w, file *f, infer_error *err);

#endif
