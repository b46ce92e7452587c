// manifest.h: a model without its weights or its vocabulary, which is all that another machine
// needs to plan its blocks, and the two numbers that say which weights belong to it.
#ifndef INFER_MANIFEST_H
#define INFER_MANIFEST_H

#include "model/gguf.h"

enum { MANIFEST_MAX_BYTES = 16 << 20 };

typedef struct manifest {
    // A GGUF header with the architecture's keys, and the tensors in order of name at offset 0.
    uint8_t *bytes;
    size_t size;
    uint64_t fingerprint; // of that and of samples of every tensor; all copies of a model share it
} manifest;

INFER_PRIVATE bool manifest_make(manifest *o, const gguf *g, arena *a, infer_error *err);

// A fingerprint from fewer samples, quick enough for every load. It tells most models apart, and
// digest.h the rest. Stored sessions are marked with it, so it must never change.
INFER_PRIVATE bool manifest_identify(uint64_t *identity, const gguf *g, allocator host,
                                     infer_error *err);

// The fingerprint with the files' sizes and times. It names the entries of a weight cache.
INFER_PRIVATE uint64_t manifest_cache_key(const manifest *o, const gguf *g);

#endif
