// cache.h: a worker's folder of weights, with a file for each tensor. An entry is its bytes, then a
// trailer with a version and a checksum. It appears whole or not at all, and is checked on each
// use.
#ifndef INFER_CACHE_H
#define INFER_CACHE_H

#include "base/file.h"

enum { CACHE_PATH_BYTES = 4096, CACHE_PIECE = 1 << 20 };

// The entries of one model, numbered from 0.
typedef struct cache {
    const char *folder;
    uint64_t stamp;
} cache;

typedef struct cache_writer {
    char path[CACHE_PATH_BYTES], partial[CACHE_PATH_BYTES + 32];
    int descriptor, failure; // an errno value
    uint64_t checksum;
} cache_writer;

// Makes the folder and its parents, and fails if it cannot be written to.
INFER_PRIVATE bool cache_prepare(const char *folder, infer_error *err);

// Clears space for entries of these sizes, where 0 is not wanted, by removing those used longest
// ago. `room` is how much may then be added, which falls short if they do not fit the limit.
INFER_PRIVATE bool cache_make_room(const cache *c, const uint64_t *sizes, int n_entries,
                                   uint64_t limit, allocator host, uint64_t *room,
                                   infer_error *err);

// What an entry takes on disk.
INFER_PRIVATE uint64_t cache_entry_bytes(uint64_t size);

// Opens an entry if it is there and sound. `scratch` holds CACHE_PIECE bytes.
INFER_PRIVATE bool cache_open(const cache *c, int index, uint64_t size, uint8_t *scratch, file *f);

// Failure is sticky until cache_finish, which opens the entry. All pieces but the last must be
// CACHE_PIECE bytes. With a NULL `f` the entry is dropped.
INFER_PRIVATE void cache_begin(const cache *c, int index, cache_writer *w);
INFER_PRIVATE void cache_append(cache_writer *w, const void *piece, size_t size);
INFER_PRIVATE bool cache_finish(cache_writer *w, file *f, infer_error *err);

#endif
