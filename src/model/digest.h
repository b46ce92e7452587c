// digest.h: a checksum of every byte of a model's tensors, which ties stored state to its weights.
// Reading a large model takes minutes, so loading never waits for the digest. It is computed when
// it is first needed or in the background, unless a stored record of the same revision has it.
#ifndef INFER_DIGEST_H
#define INFER_DIGEST_H

#include "model/gguf.h"
#include "os/os.h"

#include <stdatomic.h>

// digest_close also accepts a zeroed weight_digest.
typedef struct weight_digest {
    const gguf *gguf;  // its files must stay open until the digest is known or closed
    uint64_t revision; // from gguf_revision
    atomic_bool is_stopping;

    pthread_mutex_t lock; // guards what follows
    pthread_t thread;
    bool has_thread, is_known;
    uint64_t value;
} weight_digest;

INFER_PRIVATE void digest_open(weight_digest *d, const gguf *g);
INFER_PRIVATE void digest_close(weight_digest *d);

// Takes the digest from a stored record, if the record was made from this revision of the files.
INFER_PRIVATE void digest_adopt(weight_digest *d, uint64_t revision, uint64_t value);

// Starts computing the digest in the background, unless it is already known.
INFER_PRIVATE void digest_start(weight_digest *d);

// Waits for the digest. Returns 0 if a file cannot be read or may have changed since it was opened.
INFER_PRIVATE uint64_t digest_get(weight_digest *d);

#endif
