// socket.h: the calls on sockets that differ between operating systems, for tcp.c. Its sockets
// never block or raise SIGPIPE, and no child process inherits them. Errors are numbered as in
// system.h.
#ifndef INFER_SOCKET_H
#define INFER_SOCKET_H

#include "os/tcp.h"
#include "os/win32.h"

#ifndef INFER_NO_NET
#ifndef _WIN32
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#endif

// The error of this thread's last call on a socket. EAGAIN means that the call would have blocked.
INFER_PRIVATE int socket_error(void);

// getaddrinfo for a stream. Returns NULL on failure, and otherwise a list for freeaddrinfo.
INFER_PRIVATE struct addrinfo *socket_resolve(const char *host, const char *port, infer_error *err);

// These return SYSTEM_NO_HANDLE on failure.
INFER_PRIVATE system_handle socket_open(int family);
INFER_PRIVATE system_handle socket_accept(system_handle bound, struct sockaddr *peer,
                                          socklen_t *size);

INFER_PRIVATE void socket_close(system_handle h);
INFER_PRIVATE void socket_shut_down(system_handle h);

// Lets a listener bind to a port on which connections of an earlier one still linger.
INFER_PRIVATE void socket_allow_restart(system_handle h);

// These return 0 or an error number. Between them, wait until the socket can send.
INFER_PRIVATE int socket_start_connecting(system_handle h, const struct addrinfo *to);
INFER_PRIVATE int socket_finish_connecting(system_handle h);

// These return the bytes moved, or -1. socket_receive returns 0 at the end of the stream.
INFER_PRIVATE ptrdiff_t socket_send(system_handle h, const infer_bytes *pieces, int n_pieces);
INFER_PRIVATE ptrdiff_t socket_receive(system_handle h, void *to, size_t size);

// Returns which of the `events` are worth trying, as infer_transport's wait does. It may return 0
// before `seconds` have passed.
INFER_PRIVATE int socket_wait(system_handle h, int events, double seconds);

INFER_INLINE void socket_set_option(system_handle h, int level, int option, int value) {
    setsockopt(h, level, option, (const void *)&value, sizeof value);
}
#endif

#endif
