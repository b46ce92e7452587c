// mesh.h: the ranks of a tensor split, each with a channel to every other. In an all-gather every
// rank sends to all others at once, and keeps receiving while it sends, so that none can deadlock.
#ifndef INFER_MESH_H
#define INFER_MESH_H

#include "cluster/channel.h"
#include "model/shard.h"

typedef struct mesh {
    int own, n_ranks;                // `own` is this machine's rank
    channel *links[SHARD_MAX_RANKS]; // to the other ranks
    int failed_rank;                 // the rank whose link caused the last failure; -1: none
} mesh;

// One rank's message in an all-gather. A rank with no share of the block sends only the wire_sum.
typedef struct mesh_message {
    wire_sum *sum; // the values follow it
    size_t size;   // of the wire_sum and the values together
} mesh_message;

// Sends this rank's message and receives the others, each of `full_size` bytes or with no values.
// With `spins` it busy-polls, which lowers the latency but occupies a CPU.
INFER_PRIVATE bool mesh_all_gather(mesh *m, mesh_message messages[SHARD_MAX_RANKS],
                                   size_t full_size, bool spins, infer_error *err);

// Records the rank that failed, and returns false.
INFER_INLINE bool mesh_fail(mesh *m, int failed_rank) {
    m->failed_rank = failed_rank;
    return false;
}

#endif
