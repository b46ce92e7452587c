// listener.h: a worker's listener. Its thread checks callers' keys, turns them away while the
// worker is taken, and sends heartbeats however long a step takes. It never waits for any one
// caller.
#ifndef INFER_LISTENER_H
#define INFER_LISTENER_H

#include "cluster/channel.h"

#include <stdatomic.h>

enum { LISTENER_MAX_CLIENTS = 32 };

typedef enum client_state {
    CLIENT_ABSENT,
    CLIENT_GREETING, // its hello is due
    CLIENT_PROVING,  // its proof is due
    CLIENT_WAITING,  // to see whether the one before it is still alive; a peer, to be claimed
    CLIENT_ADMITTED,
    CLIENT_SERVED,
    CLIENT_EVICTED, // its stream is over, but the worker has not noticed yet
} client_state;

typedef struct client {
    client_state state;
    tcp_socket socket;
    channel channel;
    handshake handshake;
    double deadline;
    struct {
        frame header;
        uint8_t payload[PROTOCOL_MAX_HELLO];
    } inbox;
    size_t n_received;
} client;

typedef struct listener {
    tcp_socket socket;
    const char *key; // "": none
    const logger *log;
    wakeup wakeup;
    atomic_bool is_closing;
    pthread_t thread;

    pthread_mutex_t mutex; // guards the callers
    pthread_cond_t changed;
    client clients[LISTENER_MAX_CLIENTS];
} listener;

// With no address, its one caller is at the other end of `given`. Call listener_free after a
// failure too.
INFER_PRIVATE bool listener_init(listener *d, const char *address, transport *given,
                                 const char *key, const logger *log, infer_error *err);
INFER_PRIVATE void listener_free(listener *d);

// Starts the thread. After that, call listener_next until it returns NULL.
INFER_PRIVATE bool listener_start(listener *d, infer_error *err);

// Waits for a caller who has proved the key. Its channel is the worker's until listener_dismiss.
INFER_PRIVATE client *listener_next(listener *d);
INFER_PRIVATE void listener_dismiss(listener *d, client *c);

// Takes the worker that has called as this rank of a meeting, as listener_next does; or NULL.
INFER_PRIVATE client *listener_claim(listener *d, uint64_t group_id, int rank_index);

// The thread's work for one caller. Returns the seconds until more is due.
INFER_PRIVATE double listener_attend(listener *d, client *c);

// Safe in a signal handler.
INFER_PRIVATE void listener_close(listener *d);

#endif
