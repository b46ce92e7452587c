// transport.h: a reliable stream of bytes. TCP is the one that the library has; tests bring others.
#ifndef INFER_TRANSPORT_H
#define INFER_TRANSPORT_H

#include "base/base.h"

#include <poll.h>
#include <sys/types.h>
#include <sys/uio.h>

typedef struct transport transport;

// One thread may send while another receives.
struct transport {
    // Neither waits. They return the bytes moved, which may be 0, or -1 once the stream is over.
    ssize_t (*send)(transport *t, const struct iovec *pieces, int n_pieces, infer_error *err);
    ssize_t (*receive)(transport *t, void *to, size_t size, infer_error *err);

    // Returns those of POLLIN and POLLOUT that are worth trying, or 0 if none is within `seconds`.
    int (*wait)(transport *t, int events, double seconds);

    // Ends the stream, and any thread's wait on it.
    void (*cut)(transport *t);
};

// ---- tcp.c

enum { TCP_DEFAULT_PORT = 50052, TCP_NAME_BYTES = 272 };

typedef struct tcp_socket {
    transport transport;
    int descriptor;
    bool is_open, is_loopback;
    char name[TCP_NAME_BYTES]; // in numbers: the peer's address, or a listener's own
} tcp_socket;

// An address is HOST, HOST:PORT, IPV6 or [IPV6]:PORT.
INFER_PRIVATE bool tcp_connect(tcp_socket *s, const char *address, double seconds,
                               infer_error *err);

// Binds, but nobody can connect until tcp_listen.
INFER_PRIVATE bool tcp_bind(tcp_socket *s, const char *address, infer_error *err);
INFER_PRIVATE bool tcp_listen(const tcp_socket *s, infer_error *err);

// False if nobody is waiting.
INFER_PRIVATE bool tcp_accept(const tcp_socket *listener, tcp_socket *s);
INFER_PRIVATE void tcp_close(tcp_socket *s);

#endif
