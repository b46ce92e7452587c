// load_history.h: what a worker remembers about a model from one load to the next. Each item is
// stored as an entry of the weight cache. The latest are kept in memory too, for a worker with no
// cache.
#ifndef INFER_LOAD_HISTORY_H
#define INFER_LOAD_HISTORY_H

#include "cluster/weight_cache.h"

typedef enum load_history_kind {
    LOAD_HISTORY_LAYERS,     // wire_load: the last automatic division of the layers
    LOAD_HISTORY_SPLIT,      // split_history: the choice between a layer split and a tensor split
    LOAD_HISTORY_FILE_CHECK, // the revisions at which both machines' files last matched
} load_history_kind;

enum { LOAD_HISTORY_MAX_BYTES = 72, LOAD_HISTORY_IN_MEMORY = 32 };

// A ring of the latest items. It starts zeroed.
typedef struct load_history_memory {
    struct load_history_item {
        uint64_t cache_key;
        int index;
        uint8_t bytes[LOAD_HISTORY_MAX_BYTES];
    } items[LOAD_HISTORY_IN_MEMORY];
    int next; // the one to overwrite
} load_history_memory;

typedef struct load_history {
    weight_cache cache;          // of the model; its folder may be NULL
    load_history_memory *memory; // or NULL
    uint64_t worker_number;      // of the worker in the coordinator's list
} load_history;

// Reads zeros if nothing of this kind is stored.
INFER_PRIVATE void load_history_read(const load_history *history, load_history_kind kind, void *to,
                                     size_t size);
INFER_PRIVATE void load_history_write(const load_history *history, load_history_kind kind,
                                      const void *from, size_t size);

#endif
