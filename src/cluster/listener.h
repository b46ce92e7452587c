// listener.h: a worker's listener. Its thread checks callers' keys, turns them away while the worker is
// taken, and sends heartbeats however long a step takes. It never waits for any one caller.
#ifndef INFER_LISTENER_H
#define INFER_LISTENER_H

#include "cluster/channel.h"

#include <stdatomic.h>

enum { DOOR_MAX_CALLERS = 32 };

typedef enum caller_state {
    CALLER_ABSENT,
    CALLER_GREETING, // its hello is due
    CALLER_PROVING,  // its proof is due
    CALLER_WAITING,  // to see whether the one before it is still alive; a peer, to be claimed
    CALLER_ADMITTED,
    CALLER_SERVED,
    CALLER_EVICTED, // its stream is over, but the worker has not noticed yet
} caller_state;

typedef struct caller {
    caller_state state;
    tcp_socket socket;
    channel channel;
    handshake handshake;
    double deadline;
    struct {
        frame header;
        uint8_t payload[PROTOCOL_MAX_HELLO];
    } inbox;
    size_t n_received;
} caller;

typedef struct door {
    tcp_socket listener;
    const char *key; // "": none
    const logger *log;
    bell bell;
    atomic_bool is_closing;
    pthread_t thread;

    pthread_mutex_t mutex; // guards the callers
    pthread_cond_t changed;
    caller callers[DOOR_MAX_CALLERS];
} door;

// With no address, its one caller is at the other end of `given`. Call door_free after a failure
// too.
INFER_PRIVATE bool door_init(door *d, const char *address, transport *given, const char *key,
                             const logger *log, infer_error *err);
INFER_PRIVATE void door_free(door *d);

// Starts the thread. After that, call door_next until it returns NULL.
INFER_PRIVATE bool door_start(door *d, infer_error *err);

// Waits for a caller who has proved the key. Its channel is the worker's until door_dismiss.
INFER_PRIVATE caller *door_next(door *d);
INFER_PRIVATE void door_dismiss(door *d, caller *c);

// Takes the worker that has called as this rank of a meeting, as door_next does; or NULL.
INFER_PRIVATE caller *door_claim(door *d, uint64_t meeting, int rank_index);

// The thread's work for one caller. Returns the seconds until more is due.
INFER_PRIVATE double door_attend(door *d, caller *c);

// Safe in a signal handler.
INFER_PRIVATE void door_close(door *d);

#endif
