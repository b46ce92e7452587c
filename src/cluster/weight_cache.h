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

// What weight_cache_open found out about an entry.
typedef struct weight_cache_status {
    uint64_t checksum;
    bool is_current; // the entry is known to match the coordinator's current files
} weight_cache_status;

typedef struct weight_cache_writer {
    store_writer store;
    uint64_t checksum, revision;
} weight_cache_writer;

// Makes the folder and its parents, and fails if it cannot be written to.
INFER_PRIVATE bool weight_cache_prepare(const char *folder, infer_error *err);

// Brings the folder under its limit, which may have been lowered.
INFER_PRIVATE void weight_cache_trim(const weight_cache *c);

// Opens an entry if it exists and passes its checksum. `scratch` holds WEIGHT_CACHE_PIECE bytes.
INFER_PRIVATE bool weight_cache_open(const weight_cache *c, int index, uint64_t size,
                                     uint8_t *scratch, file *f, weight_cache_status *status);

// The seed of an entry's checksum, which makes a renamed entry fail the check.
INFER_INLINE uint64_t weight_cache_seed(const weight_cache *c, int index) {
    return c->cache_key + (uint64_t)index;
}

// Chains a checksum over a range of a file, piece by piece.
INFER_PRIVATE bool weight_cache_add_to_checksum(uint64_t *checksum, const file *f, uint64_t offset,
                                                uint64_t size, uint8_t *scratch, infer_error *err);

// Marks an entry as matching the current revision. If that fails, it is compared again next time.
INFER_PRIVATE void weight_cache_confirm(const weight_cache *c, int index, uint64_t size,
                                        uint64_t checksum);

// Writing an entry. weight_cache_begin returns false if there is no room, even after evicting all
// unwanted entries. Other failures are reported by weight_cache_finish, which opens the entry as
// `f`, or discards it if `f` is NULL. All pieces but the last must be WEIGHT_CACHE_PIECE bytes.
INFER_PRIVATE bool weight_cache_begin(const weight_cache *c, int index, uint64_t size,
                                      weight_cache_writer *w);
INFER_PRIVATE void weight_cache_append(weight_cache_writer *w, const void *bytes, size_t size);
INFER_PRIVATE bool weight_cache_finish(weight_cache_writer *w, file *f, infer_error *err);

#endif
