// weight_fetch.h: the weights of a worker that has no copy of the model. Each tensor that the
// loader needs is read from the weight cache, or else requested from the coordinator and cached. A
// tensor that cannot be cached is held in memory until the next is fetched.
#ifndef INFER_WEIGHT_FETCH_H
#define INFER_WEIGHT_FETCH_H

#include "cluster/channel.h"
#include "cluster/weight_cache.h"

// Set the fields down to `memory`, and zero the rest.
typedef struct weight_fetch {
    channel *channel;
    weight_cache cache; // its folder may be NULL
    const logger *log;
    uint8_t *scratch; // PROTOCOL_CHUNK bytes
    arena memory;     // of a tensor that is not in the cache

    const gguf_tensor *tensors, *current;
    int n_tensors, first_index; // first_index is the index of tensors[0] in a WANT frame
    file file;
    bool can_keep;                   // received tensors can be written to the cache
    uint64_t n_received, n_not_kept; // bytes
} weight_fetch;

// Makes `fetch` the source of all the tensors of `g`.
INFER_PRIVATE void weight_fetch_attach(weight_fetch *fetch, gguf *g);

// Makes each weight of a shard a tensor of its own, so that only this rank's slice is fetched.
INFER_PRIVATE bool weight_fetch_attach_shard(weight_fetch *fetch, network *net, int rank_index,
                                             int n_ranks, arena *a, infer_error *err);

// Tells the cache which weights these blocks need. Nothing is cached before this call.
INFER_PRIVATE bool weight_fetch_expect(weight_fetch *fetch, const network *net, const bool *blocks,
                                       arena *a, infer_error *err);
INFER_PRIVATE void weight_fetch_release(weight_fetch *fetch);

// Fails unless a tensor of the worker's own copy has the checksum of the coordinator's.
INFER_PRIVATE bool weight_fetch_compare_tensor(weight_fetch *fetch, const gguf *own, int index,
                                               infer_error *err);

#endif
