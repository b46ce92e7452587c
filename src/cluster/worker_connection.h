// worker_connection.h: all that a worker does for one coordinator, from its first request to the
// end of its connection. The coordinator has proved the key, but what it sends is still checked.
#ifndef INFER_WORKER_CONNECTION_H
#define INFER_WORKER_CONNECTION_H

#include "cluster/listener.h"
#include "cluster/load_history.h"
#include "cluster/tp_rank.h"
#include "cluster/weight_fetch.h"

// What the worker tracks of a session, so that it can refuse a step that would read unwritten
// state.
typedef struct connection_session {
    session_link link;
    int n_ctx, n_evaluated, n_tentative;
    bool has_state, has_checkpoint;
    memory_need memory_need;
    uint64_t last_step;
} connection_session;

// Another worker of a tensor split.
typedef struct connection_peer {
    client *client; // if the peer connected to this worker; otherwise the fields below are used
    tcp_socket socket;
    channel channel;
} connection_peer;

// Set the fields down to `history_memory`, and zero the rest.
typedef struct worker_connection {
    const infer_worker_options *options;
    const logger *log;
    const char *name; // of the coordinator
    channel *channel;
    node_config config; // with its allocator, tier, threads and GPU
    arena arena;
    listener *listener;
    load_history_memory *history_memory; // or NULL

    uint8_t *scratch;
    node_resources resources; // as offered; n_threads is 0 before the offer
    gguf gguf;
    weight_fetch weight_fetch;
    load_history history;        // keyed by the model's cache key
    load_history shared_history; // keyed by its fingerprint, which all copies of the model share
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
    wire_rendezvous rendezvous; // this and the fields below are for a tensor split
    connection_peer peers[SHARD_MAX_RANKS];
    tp_rank tp_rank;
} worker_connection;

INFER_INLINE bool connection_has_room(const worker_connection *conn, memory_used used) {
    return used.gpu <= (double)conn->config.gpu.free_bytes &&
           memory_on_host(used, &conn->config.gpu) <= (double)conn->memory_limit;
}

// Serves requests until something ends the connection, which `cause` then describes.
INFER_PRIVATE void connection_serve(worker_connection *conn, infer_error *cause);
INFER_PRIVATE void connection_free(worker_connection *conn);

// ---- worker_load.c

// Each of these reads the payload of its frame and sends the reply.
INFER_PRIVATE bool connection_offer(worker_connection *conn, frame f, infer_error *err);
INFER_PRIVATE bool connection_remember_split(worker_connection *conn, infer_error *err);
INFER_PRIVATE bool connection_calibrate(worker_connection *conn, frame f, infer_error *err);
INFER_PRIVATE bool connection_load(worker_connection *conn, infer_error *err);

// ---- worker_rank.c

INFER_PRIVATE bool connection_rendezvous(worker_connection *conn, frame f, infer_error *err);

// Runs a step whose input is in tp_rank.rows, and sends this rank's logits.
INFER_PRIVATE bool connection_run_rank(worker_connection *conn, const step *s, infer_error *err);

// Stops the comm thread, which also uses the coordinator's channel, and closes the links to peers.
INFER_PRIVATE void connection_leave_group(worker_connection *conn);

#endif
