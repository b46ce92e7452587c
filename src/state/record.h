// record.h: a piece of a session's state with the tokens that it stands for, in memory and as the
// record of docs/formats.md. Files are untrusted.
#ifndef INFER_RECORD_H
#define INFER_RECORD_H

#include "base/hash.h"
#include "os/os.h"

#include <stddef.h>

enum { RECORD_VERSION = 2, RECORD_MAGIC = 0x53464e49 }; // "INFS"
enum { RECORD_PAGE_TOKENS = 256 };

// The first three are those of state transfers.
typedef enum record_kind {
    RECORD_PAGE,
    RECORD_SNAPSHOT,
    RECORD_CHECKPOINT,
    RECORD_HISTORY
} record_kind;

// What computed some state. One machine's CPU, or a layer split of CPUs, is 0. A tensor split adds
// the number of its ranks.
enum { ROUNDING_GPU = 1 << 8, ROUNDING_MIXED = 1 << 9 };

typedef struct record_header {
    uint32_t magic, version;
    uint64_t model, drafter;   // their identities
    uint8_t key[SHA256_BYTES]; // in the prompt cache: of the tokens before `start`
    uint32_t kind;
    int32_t start, first, end; // it has tokens [start, end), and the state of [first, end)
    uint64_t size, draft_size; // of the model's bytes, and of the drafter's after them

    // Version 1 lacks the rest, which then reads as zeros.
    uint64_t digest, revision; // as in weight_digest; with no digest, the weights are unknown
    uint64_t rounding;
} record_header;

_Static_assert(sizeof(record_header) == 112, "the stored layout");

INFER_INLINE size_t record_header_bytes(const record_header *h) {
    return h->version == 1 ? offsetof(record_header, digest) : sizeof *h;
}

typedef struct state_record {
    record_header header;
    infer_token *tokens;
    uint8_t *bytes;
} state_record;

INFER_INLINE size_t record_token_bytes(const record_header *h) {
    return (size_t)(h->end - h->start) * sizeof(infer_token);
}
INFER_INLINE size_t record_state_bytes(const record_header *h) {
    return (size_t)(h->size + h->draft_size);
}

INFER_INLINE uint64_t record_file_bytes(const record_header *h) {
    return record_header_bytes(h) + record_token_bytes(h) + record_state_bytes(h) +
           sizeof(uint64_t);
}

// The checksum of the header and the tokens.
INFER_PRIVATE uint64_t record_id(const state_record *m);

INFER_PRIVATE void record_write(const state_record *m, store_writer *w);

// Fails unless the file holds all of a record of this model there.
INFER_PRIVATE bool record_read_header(record_header *h, const file *f, uint64_t offset,
                                      uint64_t model, infer_error *err);

// Reads the rest of that record, and checks all of it.
INFER_PRIVATE bool record_read(const state_record *m, const file *f, uint64_t offset,
                               infer_error *err);

#endif
