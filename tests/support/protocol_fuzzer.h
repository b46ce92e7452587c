// protocol_fuzzer.h: plays any bytes to each reader of frames, over a transport in memory. The
// first byte of an input picks the reader, and the second how finely the rest is cut up.
#ifndef PROTOCOL_FUZZER_H
#define PROTOCOL_FUZZER_H

#include "cluster/listener.h"
#include "cluster/remote.h"
#include "cluster/worker_connection.h"

#include "common/util.h"
#include "models.h"

typedef enum fuzz_reader {
    FUZZ_LISTENER,             // an unauthenticated client
    FUZZ_NEW_WORKER,           // from MODEL on
    FUZZ_LOADED_WORKER,        // sessions and steps
    FUZZ_GREETING_COORDINATOR, // the worker's side of the handshake
    FUZZ_LOADING_COORDINATOR,  // requests for weights
    FUZZ_STEPPING_COORDINATOR, // answers to steps
    FUZZ_RANK,                 // steps and sums of a tensor split
    N_FUZZ_READERS
} fuzz_reader;

// The script is what the other side says. What is said to it is dropped.
typedef struct fuzz_state {
    reader script;
    size_t piece;
    arena arena;
    gguf gguf;
    network net;
    plan plan;
    remote_config config;
    remote *remote;
    worker_connection loaded[2], *loading; // with some layers, and with a shard
    channel channel;
} fuzz_state;

extern fuzz_state fuzz;

void fuzz_add(buffer *b, frame_type type, const void *prefix, size_t prefix_size, const void *rest,
              size_t rest_size);
void fuzz_add_step(buffer *b, step_span span);

// A well-formed input for a reader, for the caller to free.
buffer fuzz_seed(fuzz_reader which);
void fuzz_start(void);

// Every input ends in an error, if only because it runs out.
infer_error fuzz_one(const uint8_t *data, size_t size);

#endif
