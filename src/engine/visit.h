// visit.h: all that a worker does for one head, from its first request to the end of its
// connection. The head has proved the key, but what it sends is still checked.
#ifndef INFER_VISIT_H
#define INFER_VISIT_H

#include "cpu/cpu.h"
#include "net/supply.h"

// Enough to refuse a step that would read state that no step wrote.
typedef struct visit_session {
    struct visit_session *next;
    arena arena;
    int id, n_ctx, n_evaluated;
    bool has_checkpoint;
    uint64_t bytes, last_step;
} visit_session;

// Fill in the first group, and zero the rest.
typedef struct visit {
    const infer_worker_options *options;
    const logger *log;
    const char *name; // of the head
    channel *channel;
    cpu_config cpu; // with its allocator, tier and threads
    arena arena;
    wire_offer offer; // with its speed

    uint8_t *scratch;
    gguf gguf;
    supply supply;
    network net;
    plan plan;
    block_range blocks;
    device *device;
    infer_error fault; // of the connection, found while loading

    uint64_t room; // for sessions
    visit_session *sessions;
    step_span *spans;
    float *residual;
    uint64_t n_steps;
} visit;

// Serves requests until something ends the connection, which `cause` then describes.
INFER_PRIVATE void visit_serve(visit *v, infer_error *cause);
INFER_PRIVATE void visit_free(visit *v);

// ---- visit_load.c

// Each takes the payload of its frame and answers it.
INFER_PRIVATE bool visit_offer(visit *v, frame f, infer_error *err);
INFER_PRIVATE bool visit_load(visit *v, infer_error *err);

#endif
