// record.h: a piece of a session's state with the tokens that it stands for, in memory and as the
// record of docs/formats.md. Files are untrusted.
#ifndef INFER_RECORD_H
#define INFER_RECORD_H

#include "base/hash.h"
#include "os/os.h"

#include <stddef.h>

enum { RECORD_VERSION = 2, RECORD_MAGIC = 0x53464e49 }; // "INFS"
enum { RECORD_PAGE_TOKENS = 256 };

typedef enum record_kind {
    RECORD_PAGE,       // up to 256 positions of the KV caches that keep every position
    RECORD_SNAPSHOT,   // the sliding windows and the recurrent state, at one position
    RECORD_CHECKPOINT, // a snapshot at a saved session's checkpoint
    RECORD_HISTORY,    // a saved session's tokens, and perhaps its logits
} record_kind;

// A header's `rounding` says which devices computed the state, since they round differently. It is
// 0 for one CPU or a layer split of CPUs. A tensor split adds the number of its ranks. Any KV cache
// type but i16 adds ROUNDING_FLOAT_ATTENTION.
enum { ROUNDING_GPU = 1 << 8, ROUNDING_MIXED = 1 << 9, ROUNDING_FLOAT_ATTENTION = 1 << 10 };

typedef struct record_header {
    uint32_t magic, version;
    uint64_t model, drafter;   // hashes that identify the model and the drafter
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

// The facts about a model that fix the sizes of its records.
typedef struct record_layout {
    uint64_t model, drafter;      // as in the header; drafter is 0 unless its state is stored
    uint64_t page_position_bytes; // of one position in a page
    uint64_t draft_position_bytes;
    uint64_t window_position_bytes; // of one position in a snapshot
    uint64_t recurrent_bytes;       // in each snapshot
    int window;                     // positions that the longest sliding window sees; 0: none
    int most_spare;                 // the most positions before the window that a snapshot holds
} record_layout;

INFER_INLINE bool record_has_snapshots(const record_layout *l) {
    return l->window > 0 || l->recurrent_bytes > 0;
}

// The header of a record of positions [first, end), without its key, digest and rounding.
INFER_PRIVATE record_header record_describe(const record_layout *l, record_kind kind, int first,
                                            int end);

// The first position of a snapshot at `end`, from which a session could go back by `n_spare`.
INFER_PRIVATE int record_window_start(const record_layout *l, int end, int n_spare);

// Whether this model could have made the header of a page, a snapshot or a checkpoint.
INFER_PRIVATE bool record_is_sound(const record_layout *l, const record_header *h);

// The checksum of the header and the tokens.
INFER_PRIVATE uint64_t record_id(const state_record *record);

INFER_PRIVATE void record_write(const state_record *record, store_writer *w);

// Reads the header at `offset`. Fails unless the record is of this model and fits in the file.
INFER_PRIVATE bool record_read_header(record_header *h, const file *f, uint64_t offset,
                                      uint64_t model, infer_error *err);

// Reads the tokens and state of a record whose header has been read, and verifies the checksum.
INFER_PRIVATE bool record_read(const state_record *record, const file *f, uint64_t offset,
                               infer_error *err);

#endif
