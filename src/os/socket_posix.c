// socket_posix.c: socket.h and wakeups on POSIX systems, where a wakeup is a pipe.
#include "os/socket.h"

#ifndef _WIN32
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#ifndef SOCK_CLOEXEC
// macOS cannot set these flags as it makes a descriptor.
static int socket_set_flags(int descriptor) {
    if (descriptor < 0) return descriptor;
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    fcntl(descriptor, F_SETFL, O_NONBLOCK);
    return descriptor;
}
#endif

// ---- Wakeups

bool wakeup_open(wakeup *b, infer_error *err) {
#ifdef SOCK_CLOEXEC
    b->is_open = pipe2(b->ends, O_CLOEXEC | O_NONBLOCK) == 0;
#else
    b->is_open = pipe(b->ends) == 0;
    for (int i = 0; i < 2 && b->is_open; i++) socket_set_flags(b->ends[i]);
#endif
    if (!b->is_open) error_set_system(err, "make a pipe", errno);
    return b->is_open;
}

void wakeup_signal(const wakeup *b) {
    int before = errno;
    if (write(b->ends[1], "", 1) < 0) errno = before; // a full pipe holds a signal already
}

bool wakeup_wait(const wakeup *b, double seconds) {
    char signals[64];
    poll(&(struct pollfd){b->ends[0], POLLIN, 0}, 1, thread_milliseconds(seconds));
    return read(b->ends[0], signals, sizeof signals) > 0;
}

void wakeup_close(wakeup *b) {
    for (int i = 0; i < 2 && b->is_open; i++) close(b->ends[i]);
    b->is_open = false;
}

bool tcp_wait_for_any(const wakeup *b, const tcp_socket *const *sockets, int n, double seconds) {
    struct pollfd watched[1 + TCP_MAX_WATCHED] = {{b->ends[0], POLLIN, 0}};
    for (int i = 0; i < n; i++)
        watched[1 + i] =
            (struct pollfd){sockets[i]->is_open ? sockets[i]->descriptor : -1, POLLIN, 0};
    poll(watched, 1 + (nfds_t)n, thread_milliseconds(seconds));
    return watched[1].revents != 0;
}

// ---- Sockets

#ifndef INFER_NO_NET
int socket_error(void) { return errno == EINTR ? EAGAIN : errno; }

struct addrinfo *socket_resolve(const char *host, const char *port, infer_error *err) {
    struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM}, *found = NULL;
    int status = getaddrinfo(host, port, &hints, &found);
    if (status == 0) return found;
    error_set(err, INFER_ERROR_NETWORK, "cannot find that host: %s", gai_strerror(status));
    return NULL;
}

#ifdef SOCK_CLOEXEC
enum { SOCKET_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC, SOCKET_SEND_FLAGS = MSG_NOSIGNAL };

system_handle socket_open(int family) { return socket(family, SOCK_STREAM | SOCKET_FLAGS, 0); }

system_handle socket_accept(system_handle bound, struct sockaddr *peer, socklen_t *size) {
    return accept4(bound, peer, size, SOCKET_FLAGS);
}
#else
enum { SOCKET_SEND_FLAGS = 0 };

// An accepted socket inherits SO_NOSIGPIPE from its listener.
system_handle socket_open(int family) {
    const int descriptor = socket_set_flags(socket(family, SOCK_STREAM, 0));
    if (descriptor >= 0) socket_set_option(descriptor, SOL_SOCKET, SO_NOSIGPIPE, 1);
    return descriptor;
}

system_handle socket_accept(system_handle bound, struct sockaddr *peer, socklen_t *size) {
    return socket_set_flags(accept(bound, peer, size));
}
#endif

void socket_close(system_handle h) { close(h); }

void socket_shut_down(system_handle h) { shutdown(h, SHUT_RDWR); }

void socket_allow_restart(system_handle h) { socket_set_option(h, SOL_SOCKET, SO_REUSEADDR, 1); }

int socket_start_connecting(system_handle h, const struct addrinfo *to) {
    return connect(h, to->ai_addr, to->ai_addrlen) == 0 || errno == EINPROGRESS ? 0 : errno;
}

int socket_finish_connecting(system_handle h) {
    int number = 0;
    socklen_t size = sizeof number;
    return getsockopt(h, SOL_SOCKET, SO_ERROR, &number, &size) == 0 ? number : errno;
}

ptrdiff_t socket_send(system_handle h, const infer_bytes *pieces, int n_pieces) {
    struct iovec vectors[TRANSPORT_MAX_PIECES];
    struct msghdr message = {.msg_iov = vectors};
    for (int i = 0; i < n_pieces; i++)
        vectors[message.msg_iovlen++] = (struct iovec){(void *)pieces[i].data, pieces[i].size};
    return sendmsg(h, &message, SOCKET_SEND_FLAGS);
}

ptrdiff_t socket_receive(system_handle h, void *to, size_t size) {
    return recv(h, to, (size_t)min_u64(size, SYSTEM_MAX_TRANSFER), 0);
}

int socket_wait(system_handle h, int events, double seconds) {
    int wanted =
        (events & INFER_CAN_RECEIVE ? POLLIN : 0) | (events & INFER_CAN_SEND ? POLLOUT : 0);
    struct pollfd watched = {h, (short)wanted, 0};
    if (poll(&watched, 1, thread_milliseconds(seconds)) <= 0) return 0;
    if (watched.revents & ~wanted) return events; // the next send or receive reports the error
    return (watched.revents & POLLIN ? INFER_CAN_RECEIVE : 0) |
           (watched.revents & POLLOUT ? INFER_CAN_SEND : 0);
}
#endif

#endif
