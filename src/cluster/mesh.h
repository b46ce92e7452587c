// mesh.h: the ranks of a tensor split, each with a channel to every other. In a swap all send to
// all at once, with no request before it, and keep receiving while they send, so none can block
// another.
#ifndef INFER_MESH_H
#define INFER_MESH_H

#include "cluster/channel.h"
#include "model/shard.h"

typedef struct mesh {
    int own, n_ranks;
    channel *links[SHARD_MAX_RANKS]; // to the others
    int culprit;                     // of the last failure; -1: none of them
} mesh;

// What a rank says in a swap. A rank that has no part in the block sends only the wire_sum.
typedef struct mesh_message {
    wire_sum *sum; // the values follow it
    size_t size;   // of both
} mesh_message;

// Sends the rank's own message, and fills in the others, which may have `most` bytes. With `spins`
// it polls for them, which is quicker but takes a CPU.
INFER_PRIVATE bool mesh_all_gather(mesh *m, mesh_message messages[SHARD_MAX_RANKS], size_t most,
                                   bool spins, infer_error *err);

// For `return mesh_blame(...)`.
INFER_INLINE bool mesh_blame(mesh *m, int culprit) {
    m->culprit = culprit;
    return false;
}

#endif
