// worker_connection.h: all that a worker does for one coordinator, from its first request to the
// end of its connection. The coordinator has proved the key, but what it sends is still checked.
#ifndef INFER_WORKER_CONNECTION_H
#define INFER_WORKER_CONNECTION_H

#include "cluster/listener.h"
#include "cluster/notes.h"
#include "cluster/tp_rank.h"
#include "cluster/weight_fetch.h"

// Enough to refuse a step that would read state that no step wrote.
typedef struct connection_session {
    session_link link;
    int n_ctx, n_evaluated, n_tentative;
    bool has_state, has_checkpoint;
    memory_need memory_need;
    uint64_t last_step;
} connection_session;

// Another worker of a tensor split.
typedef struct connection_peer {
    client *client; // if it called this one; otherwise the rest is used
    tcp_socket socket;
    channel channel;
} connection_peer;

// Fill in the first group, and zero the rest.
typedef struct worker_connection {
    const infer_worker_options *options;
    const logger *log;
    const char *name; // of the coordinator
    channel *channel;
    node_config config; // with its allocator, tier, threads and GPU
    arena arena;
    listener *listener;
    note_memory *note_memory; // or NULL

    uint8_t *scratch;
    node_resources resources; // that it offered; n_threads is 0 until then
    gguf gguf;
    weight_fetch weight_fetch;
    notebook notes;       // of this revision of the model
    notebook split_notes; // of any copy of it
    network net;
    plan plan;
    block_range blocks;
    device *device;
    infer_error fault; // of the connection, found while loading

    memory_used memory_used;
    uint64_t memory_limit;
    session_link *sessions;
    step_span *spans;
    float *residual;
    uint8_t *state; // one block's part of a state transfer
    uint64_t n_steps;

    calibration calibration;    // until the load
    wire_rendezvous rendezvous; // this group is for a tensor split
    connection_peer peers[SHARD_MAX_RANKS];
    tp_rank tp_rank;
} worker_connection;

INFER_INLINE bool connection_has_room(const worker_connection *v, memory_used l) {
    return l.gpu <= (double)v->config.gpu.free_bytes &&
           memory_on_host(l, &v->config.gpu) <= (double)v->memory_limit;
}

// Serves requests until something ends the connection, which `cause` then describes.
INFER_PRIVATE void connection_serve(worker_connection *v, infer_error *cause);
INFER_PRIVATE void connection_free(worker_connection *v);

// ---- worker_load.c

// Each takes the payload of its frame and answers it.
INFER_PRIVATE bool connection_offer(worker_connection *v, frame f, infer_error *err);
INFER_PRIVATE bool connection_note_choice(worker_connection *v, infer_error *err);
INFER_PRIVATE bool connection_calibrate(worker_connection *v, frame f, infer_error *err);
INFER_PRIVATE bool connection_load(worker_connection *v, infer_error *err);

// ---- worker_rank.c

INFER_PRIVATE bool connection_rendezvous(worker_connection *v, frame f, infer_error *err);

// Runs a step whose rows are the rank's, and sends its logits.
INFER_PRIVATE bool connection_run_rank(worker_connection *v, const step *s, infer_error *err);

// Ends the links to the other workers, and all use of the one to the coordinator.
INFER_PRIVATE void connection_leave(worker_connection *v);

#endif
