// notes.h: small facts that a worker remembers about a model from one start to the next. They are
// entries of its weight cache, and the latest are in its memory too, for a worker with no cache.
#ifndef INFER_NOTES_H
#define INFER_NOTES_H

#include "cluster/weight_cache.h"

typedef enum note_kind {
    NOTE_LAYERS,   // the last automatic division of the layers, as a wire_load
    NOTE_CHOICE,   // between a layer split and a tensor split, as a split_history
    NOTE_OWN_COPY, // the revisions of its own file and the coordinator's, which were found to agree
} note_kind;

enum { NOTES_MAX_BYTES = 72, NOTES_IN_MEMORY = 32 };

// It starts zeroed.
typedef struct note_memory {
    struct note {
        uint64_t cache_key;
        int index;
        uint8_t bytes[NOTES_MAX_BYTES];
    } notes[NOTES_IN_MEMORY];
    int next; // the one to overwrite
} note_memory;

typedef struct notebook {
    weight_cache cache;  // of the model; its folder may be NULL
    note_memory *memory; // or NULL
    uint64_t place;      // of the worker in the coordinator's list
} notebook;

// Gives zeros if there is no such note.
INFER_PRIVATE void notes_read(const notebook *n, note_kind kind, void *to, size_t size);
INFER_PRIVATE void notes_write(const notebook *n, note_kind kind, const void *from, size_t size);

#endif
