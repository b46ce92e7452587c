// worker_connection.h: all that a worker does for one head, from its first request to the end of its
// connection. The head has proved the key, but what it sends is still checked.
#ifndef INFER_WORKER_CONNECTION_H
#define INFER_WORKER_CONNECTION_H

#include "node/calibration.h"
#include "cluster/tp_rank.h"
#include "cluster/listener.h"
#include "cluster/notes.h"
#include "cluster/weight_fetch.h"

// Enough to refuse a step that would read state that no step wrote.
typedef struct visit_session {
    session_link link;
    int n_ctx, n_evaluated, n_tentative;
    bool has_state, has_checkpoint;
    demand demand;
    uint64_t last_step;
} visit_session;

// Another worker of a tensor split.
typedef struct visit_peer {
    caller *caller; // if it called this one; otherwise the rest is used
    tcp_socket socket;
    channel channel;
} visit_peer;

// Fill in the first group, and zero the rest.
typedef struct visit {
    const infer_worker_options *options;
    const logger *log;
    const char *name; // of the head
    channel *channel;
    local_config local; // with its allocator, tier, threads and GPU
    arena arena;
    wire_offer offer; // with its speed
    door *door;
    note_memory *note_memory; // or NULL

    uint8_t *scratch;
    gguf gguf;
    supply supply;
    cache model_cache; // for notes, since a shard gives the supply's another stamp
    notebook notes;
    network net;
    plan plan;
    block_range blocks;
    device *device;
    infer_error fault; // of the connection, found while loading

    ledger ledger;
    uint64_t memory_limit;
    session_link *sessions;
    step_span *spans;
    float *residual;
    uint8_t *state; // one block's part of a parcel
    uint64_t n_steps;

    probe probe;    // until the load
    wire_meet meet; // this group is for a tensor split
    visit_peer peers[SHARD_MAX_RANKS];
    runner runner;
} visit;

INFER_INLINE bool visit_has_room(const visit *v, ledger l) {
    return l.gpu <= (double)v->local.gpu.room &&
           ledger_on_host(l, &v->local.gpu) <= (double)v->memory_limit;
}

// Serves requests until something ends the connection, which `cause` then describes.
INFER_PRIVATE void visit_serve(visit *v, infer_error *cause);
INFER_PRIVATE void visit_free(visit *v);

// ---- visit_load.c

// Each takes the payload of its frame and answers it.
INFER_PRIVATE bool visit_offer(visit *v, frame f, infer_error *err);
INFER_PRIVATE bool visit_note_choice(visit *v, infer_error *err);
INFER_PRIVATE bool visit_time(visit *v, frame f, infer_error *err);
INFER_PRIVATE bool visit_load(visit *v, infer_error *err);

// ---- visit_rank.c

INFER_PRIVATE bool visit_meet(visit *v, frame f, infer_error *err);

// Runs a step whose rows are the runner's, and sends its logits.
INFER_PRIVATE bool visit_run_rank(visit *v, const step *s, infer_error *err);

// Ends the links to the other workers, and all use of the one to the head.
INFER_PRIVATE void visit_leave(visit *v);

#endif
