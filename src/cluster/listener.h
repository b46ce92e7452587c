// listener.h: accepts a worker's connections. The listener's thread authenticates clients, refuses
// other coordinators while the worker is busy, and sends heartbeats however long a step takes. It
// never blocks on any one client. A client is a coordinator, or a peer: another rank of a tensor
// split.
#ifndef INFER_LISTENER_H
#define INFER_LISTENER_H

#include "cluster/channel.h"

#include <stdatomic.h>

enum { LISTENER_MAX_CLIENTS = 32 };

typedef enum client_state {
    CLIENT_ABSENT,   // the slot is free
    CLIENT_GREETING, // its HELLO is expected
    CLIENT_PROVING,  // its PROOF is expected
    CLIENT_WAITING,  // authenticated; waits for the worker to be free or, if a peer, to be claimed
    CLIENT_ADMITTED, // ready for listener_next
    CLIENT_SERVED,   // the worker's thread is using its channel
    CLIENT_EVICTED,  // its stream is closed, but the worker's thread has not noticed yet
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
    } incoming; // the handshake frame that is arriving
    size_t n_received;
} client;

typedef struct listener {
    tcp_socket socket;
    const char *key; // "": none
    const logger *log;
    wakeup wakeup;
    atomic_bool is_closing;
    pthread_t thread;

    pthread_mutex_t mutex; // guards the clients
    pthread_cond_t changed;
    client clients[LISTENER_MAX_CLIENTS];
} listener;

// With no address, the only client is at the other end of `given`. Call listener_free after a
// failure too.
INFER_PRIVATE bool listener_init(listener *l, const char *address, transport *given,
                                 const char *key, const logger *log, infer_error *err);
INFER_PRIVATE void listener_free(listener *l);

// Starts the thread. After that, call listener_next until it returns NULL.
INFER_PRIVATE bool listener_start(listener *l, infer_error *err);

// Waits for an authenticated coordinator. Its channel is the worker's until listener_dismiss.
INFER_PRIVATE client *listener_next(listener *l);
INFER_PRIVATE void listener_dismiss(listener *l, client *c);

// Like listener_next, for the peer that has connected as this rank of the group. NULL if none has.
INFER_PRIVATE client *listener_claim(listener *l, uint64_t group_id, int rank_index);

// Advances one client's handshake, admission or heartbeat. Returns the seconds until it is next
// due.
INFER_PRIVATE double listener_poll_client(listener *l, client *c);

// Stops the listener. It is safe to call from a signal handler.
INFER_PRIVATE void listener_close(listener *l);

#endif
