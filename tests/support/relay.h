// relay.h: stands between a coordinator and a worker on loopback. It counts what passes, and can
// delay it, or fail once a chosen number of bytes has gone by.
#ifndef RELAY_H
#define RELAY_H

#include "os/tcp.h"

#include "check.h"

#include <pthread.h>
#include <stdatomic.h>

typedef enum relay_fault {
    RELAY_SOUND,
    RELAY_CUT,       // as if the worker were killed; new connections are cut too
    RELAY_PARTITION, // nothing more passes, and neither side is told, even after it heals
} relay_fault;

enum { RELAY_MAX_CALLS = 32, RELAY_BUFFER = 4 << 20 };

typedef struct relay_lane {
    struct relay *relay;
    transport *from, *to;
    int direction; // 0: towards the worker
    pthread_t thread;
} relay_lane;

typedef struct relay {
    const char *target;
    _Atomic long delay_microseconds; // each way
    atomic_int refused_call;         // counted from 1
    _Atomic relay_fault fault;
    _Atomic uint64_t fault_at; // bytes in both directions
    _Atomic uint64_t n_bytes[2], n_reads[2];

    tcp_socket listener, sockets[RELAY_MAX_CALLS][2];
    relay_lane lanes[RELAY_MAX_CALLS][2];
    atomic_int n_calls;
    atomic_bool is_stopping;
    pthread_t thread;
} relay;

uint64_t relay_total(const relay *r);
void relay_fail_after(relay *r, relay_fault fault, uint64_t n_bytes);

// Starts a relay to `target`. The relay's own address is listener.name.
relay *relay_start(const char *target, long delay_microseconds);
void relay_stop(relay *r);

#endif
