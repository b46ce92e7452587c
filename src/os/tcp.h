// tcp.h: TCP, which is the one infer_transport that the library has.
#ifndef INFER_TCP_H
#define INFER_TCP_H

#include "os/thread.h"

typedef infer_transport transport;

enum { TRANSPORT_MAX_PIECES = 5 }; // the most buffers that the library passes to one send

enum { TCP_DEFAULT_PORT = 50052, TCP_NAME_BYTES = 272, TCP_MAX_WATCHED = 64 };

typedef struct tcp_socket {
    transport transport;
    system_handle descriptor;
    bool is_open, is_loopback;
    char name[TCP_NAME_BYTES]; // the numeric address of the peer, or a listener's own
} tcp_socket;

// An address is HOST, HOST:PORT, IPV6 or [IPV6]:PORT.
INFER_PRIVATE bool tcp_connect(tcp_socket *s, const char *address, double seconds,
                               infer_error *err);

// Binds the socket. Connections are refused until tcp_listen is called.
INFER_PRIVATE bool tcp_bind(tcp_socket *s, const char *address, infer_error *err);
INFER_PRIVATE bool tcp_listen(const tcp_socket *s, infer_error *err);

// Accepts a connection without blocking. Returns false if none is waiting.
INFER_PRIVATE bool tcp_accept(const tcp_socket *bound, tcp_socket *s);
INFER_PRIVATE void tcp_close(tcp_socket *s);

// Sleeps until the wakeup is signalled, an open one of up to TCP_MAX_WATCHED sockets has bytes or a
// connection to take, or `seconds` pass. It leaves the signal. Returns whether sockets[0] is ready.
INFER_PRIVATE bool tcp_wait_for_any(const wakeup *b, const tcp_socket *const *sockets, int n,
                                    double seconds);

#endif
