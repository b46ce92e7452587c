// weight_fetch.h: the weights of a worker that has no copy of the model. As the loader comes to
// each tensor, it is found in the cache, or asked for and cached, or failing that held in memory.
#ifndef INFER_WEIGHT_FETCH_H
#define INFER_WEIGHT_FETCH_H

#include "cluster/channel.h"
#include "cluster/weight_cache.h"

// Fill in the first group, and zero the rest.
typedef struct weight_fetch {
    channel *channel;
    weight_cache cache; // its folder may be NULL
    const logger *log;
    uint8_t *scratch; // PROTOCOL_CHUNK bytes
    arena memory;     // of a tensor that is not in the cache

    const gguf_tensor *tensors, *current;
    int n_tensors, first_index; // of the first, in a WANT
    file file;
    bool can_keep;                   // what is received
    uint64_t n_received, n_not_kept; // bytes
} weight_fetch;

// Makes it the source of all the tensors of `g`.
INFER_PRIVATE void weight_fetch_attach(weight_fetch *s, gguf *g);

// From now on each weight of this shard is a tensor of its own, which holds only what was cut out.
INFER_PRIVATE bool weight_fetch_attach_shard(weight_fetch *s, network *net, int rank_index,
                                             int n_ranks, arena *a, infer_error *err);

// Tells the cache which weights these blocks need. It keeps none before that.
INFER_PRIVATE bool weight_fetch_expect(weight_fetch *s, const network *net, const bool *blocks,
                                       arena *a, infer_error *err);
INFER_PRIVATE void weight_fetch_release(weight_fetch *s);

// Fails unless a tensor of the worker's own copy has the checksum of the coordinator's.
INFER_PRIVATE bool weight_fetch_compare_tensor(weight_fetch *s, const gguf *own, int index,
                                               infer_error *err);

#endif
