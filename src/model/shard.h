// shard.h: cuts a network down to one rank's part of a tensor split. What is left is an ordinary
// network with fewer heads and narrower feed-forwards, whose blocks' results add up over the ranks.
#ifndef INFER_SHARD_H
#define INFER_SHARD_H

#include "model/network.h"

enum { SHARD_MAX_RANKS = 4 };

// Of the cuts and of the order of a network's weights, which workers cache their parts by.
enum { SHARD_VERSION = 1 };

// Fails, with the reason, unless the network can be cut for this many.
INFER_PRIVATE bool shard_check(const network *net, int n_ranks, infer_error *err);

// Flags in `owned` the blocks that the rank has a part of. A block with too few heads, or too few
// blocks of a weight format, leaves some ranks out. Only rank 0 has the embedding.
INFER_PRIVATE bool shard_cut(network *net, int rank_index, int n_ranks, bool *owned, arena *a,
                             infer_error *err);

// The first token whose logit a rank computes.
INFER_INLINE int shard_first_token(int n_vocab, int rank_index, int n_ranks) {
    return (int)((int64_t)n_vocab * rank_index / n_ranks);
}

// Copies the state of a cut block between its own state transfer of `size` bytes and the whole
// block's.
INFER_PRIVATE void shard_move_state(const residual_block *b, uint8_t *own, size_t size,
                                    uint8_t *whole, bool is_inward);

#endif
