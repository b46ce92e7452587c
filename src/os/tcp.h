// tcp.h: TCP, which is the one infer_transport that the library has.
#ifndef INFER_TCP_H
#define INFER_TCP_H

#include "base/base.h"

#include <poll.h>

typedef infer_transport transport;

enum { TRANSPORT_MAX_PIECES = 5 }; // the most buffers that the library passes to one send

enum { TCP_DEFAULT_PORT = 50052, TCP_NAME_BYTES = 272 };

typedef struct tcp_socket {
    transport transport;
    int descriptor;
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
INFER_PRIVATE bool tcp_accept(const tcp_socket *listener, tcp_socket *s);
INFER_PRIVATE void tcp_close(tcp_socket *s);

#endif
