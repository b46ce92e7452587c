// manifest.h: a model's header without its weights or its vocabulary, which is all that a worker
// needs to plan its blocks. Also the checksums that tell one model's weights from another's.
#ifndef INFER_MANIFEST_H
#define INFER_MANIFEST_H

#include "model/gguf.h"

enum { MANIFEST_MAX_BYTES = 16 << 20 };

typedef struct manifest {
    // A GGUF header with the architecture's keys, and the tensors in order of name at offset 0.
    uint8_t *bytes;
    size_t size;
    uint64_t fingerprint; // of the header and of samples of each tensor; equal for all copies
} manifest;

INFER_PRIVATE bool manifest_make(manifest *m, const gguf *g, arena *a, infer_error *err);

// A fingerprint from fewer samples, which is quick enough for every load. It tells most models
// apart; digest.h covers the rest. Stored sessions hold it, so its definition must never change.
INFER_PRIVATE bool manifest_identify(uint64_t *identity, const gguf *g, allocator host,
                                     infer_error *err);

// A checksum of the fingerprint and the files' sizes and times. It names a weight cache's entries.
INFER_PRIVATE uint64_t manifest_cache_key(const manifest *m, const gguf *g);

#endif
