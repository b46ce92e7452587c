// shard.h: cuts a network down to one rank's part, for tensor parallelism. A shard is an ordinary
// network with fewer attention heads and narrower feed-forwards. An all-reduce of a block's results
// over the ranks gives the result of the whole block.
#ifndef INFER_SHARD_H
#define INFER_SHARD_H

#include "model/network.h"

enum { SHARD_MAX_RANKS = 4 };

// Raise this when the cuts or the order of a network's weights change: weight caches depend on it.
enum { SHARD_VERSION = 1 };

// Fails, with the reason, unless the network can be cut for `n_ranks` ranks.
INFER_PRIVATE bool shard_check(const network *net, int n_ranks, infer_error *err);

// Cuts `net` in place, and flags in `owned` the blocks that this rank has a part of. Some ranks get
// none of a block that has too few heads or quantization blocks. Only rank 0 has the embedding.
INFER_PRIVATE bool shard_cut(network *net, int rank_index, int n_ranks, bool *owned, arena *a,
                             infer_error *err);

// The first token whose logit a rank computes.
INFER_INLINE int shard_first_token(int n_vocab, int rank_index, int n_ranks) {
    return (int)((int64_t)n_vocab * rank_index / n_ranks);
}

// These copy a block's state between a shard's state transfer (`own`, of `size` bytes) and that of
// the whole block. Inward is from `whole` to `own`.
INFER_PRIVATE void shard_move_kv_cache(const attention *a, uint8_t *own, size_t size,
                                       uint8_t *whole, bool is_inward);
INFER_PRIVATE void shard_move_delta_state(const delta_net *d, uint8_t *own, uint8_t *whole,
                                          bool is_inward);

#endif
