// record.h: a piece of a session's state with the tokens that it stands for, in memory and as the
// record of docs/formats.md. Files are untrusted.
#ifndef INFER_RECORD_H
#define INFER_RECORD_H

#include "os/file.h"
#include "base/hash.h"
#include "os/store.h"

#include <stddef.h>

enum { MEMO_VERSION = 2, MEMO_MAGIC = 0x53464e49 }; // "INFS"
enum { MEMO_PAGE_TOKENS = 256 };

// The first three are those of parcels.
typedef enum memo_kind { MEMO_PAGE, MEMO_SNAPSHOT, MEMO_CHECKPOINT, MEMO_HISTORY } memo_kind;

// What computed some state. One machine's CPU, or a layer split of CPUs, is 0. A tensor split adds
// the number of its ranks.
enum { ROUNDING_GPU = 1 << 8, ROUNDING_MIXED = 1 << 9 };

typedef struct memo_header {
    uint32_t magic, version;
    uint64_t model, drafter;   // their identities
    uint8_t key[SHA256_BYTES]; // in the prompt cache: of the tokens before `start`
    uint32_t kind;
    int32_t start, first, end; // it has tokens [start, end), and the state of [first, end)
    uint64_t size, draft_size; // of the model's bytes, and of the drafter's after them

    // Version 1 lacks the rest, which then reads as zeros.
    uint64_t digest, revision; // as in weight_digest; with no digest, the weights are unknown
    uint64_t rounding;
} memo_header;

_Static_assert(sizeof(memo_header) == 112, "the stored layout");

INFER_INLINE size_t memo_header_bytes(const memo_header *h) {
    return h->version == 1 ? offsetof(memo_header, digest) : sizeof *h;
}

typedef struct memo {
    memo_header header;
    infer_token *tokens;
    uint8_t *bytes;
} memo;

INFER_INLINE size_t memo_token_bytes(const memo_header *h) {
    return (size_t)(h->end - h->start) * sizeof(infer_token);
}
INFER_INLINE size_t memo_state_bytes(const memo_header *h) {
    return (size_t)(h->size + h->draft_size);
}

INFER_INLINE uint64_t memo_file_bytes(const memo_header *h) {
    return memo_header_bytes(h) + memo_token_bytes(h) + memo_state_bytes(h) + sizeof(uint64_t);
}

// The checksum of the header and the tokens.
INFER_PRIVATE uint64_t memo_id(const memo *m);

INFER_PRIVATE void memo_write(const memo *m, store_writer *w);

// Fails unless the file holds all of a record of this model there.
INFER_PRIVATE bool memo_read_header(memo_header *h, const file *f, uint64_t offset, uint64_t model,
                                    infer_error *err);

// Reads the rest of that record, and checks all of it.
INFER_PRIVATE bool memo_read(const memo *m, const file *f, uint64_t offset, infer_error *err);

#endif
