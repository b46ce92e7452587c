// sockets.c: sockets.h on every system, since all three have BSD's sockets. The first part hides
// Winsock's spelling, and the last has the calls that only Linux has, and what stands in for them.
#include "platform/sockets.h"

#include <errno.h>
#include <stdint.h>

#ifdef _WIN32
#include "platform/win32.h"

#include <ws2tcpip.h>

enum { SHUT_WR = SD_SEND, SHUT_RDWR = SD_BOTH, MSG_NOSIGNAL = 0 };

// Windows' SO_REUSEADDR would let two servers have one port, and none is needed for a restart.
enum { PORT_OPTION = SO_EXCLUSIVEADDRUSE };

// A wait does not notice when another thread shuts the socket down, so it is kept this short.
enum { LONGEST_WAIT_MS = 200 };

// Returns the result of a call, and sets errno if that failed. A socket's handle fits in an int.
static int outcome(int64_t result) { return win32_check(result >= 0) ? (int)result : -1; }

static int poll(struct pollfd *watched, ULONG count, int milliseconds) {
    return WSAPoll(watched, count, milliseconds);
}

static bool set_flags(int socket) {
    SetHandleInformation((HANDLE)(intptr_t)socket, HANDLE_FLAG_INHERIT, 0);
    return outcome(ioctlsocket(socket, FIONBIO, &(u_long){1})) == 0;
}

void platform_close_socket(int socket) { closesocket(socket); }
#else
#include <arpa/inet.h>
#include <fcntl.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PORT_OPTION = SO_REUSEADDR, LONGEST_WAIT_MS = INT_MAX };

static int outcome(int64_t result) { return (int)result; }

static bool set_flags(int socket) {
    return fcntl(socket, F_SETFD, FD_CLOEXEC) == 0 && fcntl(socket, F_SETFL, O_NONBLOCK) == 0;
}

void platform_close_socket(int socket) { close(socket); }
#endif

// ---- Sockets

enum { MOST_BYTES = 1 << 30 }; // in one call

// Returns the socket, or closes it and returns -1.
static int keep_if(bool ok, int socket) {
    if (ok) return socket;
    const int cause = errno;
    if (socket >= 0) platform_close_socket(socket);
    errno = cause;
    return -1;
}

// Makes a new socket one that does not block, and that other programs do not inherit.
static int adopt(int socket) { return keep_if(socket >= 0 && set_flags(socket), socket); }

static bool set_option(int socket, int level, int name, int value) {
    return outcome(setsockopt(socket, level, name, (const char *)&value, sizeof value)) == 0;
}

typedef union any_address {
    struct sockaddr_in6 six;
    struct sockaddr_in four;
    struct sockaddr any;
} any_address;

// Returns the size of the address, or 0 if the text is none.
static socklen_t parse_address(any_address *a, const char *host, int port) {
    *a = (any_address){.six = {.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)port)}};
    if (inet_pton(AF_INET6, host, &a->six.sin6_addr) == 1) return sizeof a->six;
    a->four = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    return inet_pton(AF_INET, host, &a->four.sin_addr) == 1 ? sizeof a->four : 0;
}

bool platform_is_address(const char *host) {
    any_address address;
    return parse_address(&address, host, 0) > 0;
}

int platform_listen(const char *host, int port, int backlog) {
    any_address address;
    const socklen_t size = parse_address(&address, host, port);
    const int listener = adopt(outcome(socket(address.any.sa_family, SOCK_STREAM, 0)));
    if (listener < 0) return -1;
#ifdef _WIN32
    set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0); // "::" takes IPv4 too, as it does elsewhere
#endif
    return keep_if(set_option(listener, SOL_SOCKET, PORT_OPTION, 1) &&
                       outcome(bind(listener, &address.any, size)) == 0 &&
                       outcome(listen(listener, backlog)) == 0,
                   listener);
}

void platform_send_at_once(int socket) { set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1); }

ssize_t platform_receive(int socket, char *bytes, size_t room) {
    return outcome(recv(socket, bytes, room < MOST_BYTES ? room : MOST_BYTES, 0));
}

ssize_t platform_send(int socket, const char *bytes, size_t size) {
    return outcome(send(socket, bytes, size < MOST_BYTES ? size : MOST_BYTES, MSG_NOSIGNAL));
}

void platform_shut_down(int socket, bool both_ways) {
    shutdown(socket, both_ways ? SHUT_RDWR : SHUT_WR);
}

platform_address platform_own_address(int socket) {
    struct sockaddr_storage bound = {0};
    socklen_t size = sizeof bound;
    platform_address own = {"", ""};
    getsockname(socket, (struct sockaddr *)&bound, &size);
    getnameinfo((struct sockaddr *)&bound, size, own.host, sizeof own.host, own.port,
                sizeof own.port, NI_NUMERICHOST | NI_NUMERICSERV);
    return own;
}

// ---- Waiting

bool platform_await_socket(int socket, bool is_for_sending, int milliseconds) {
    struct pollfd watched = {socket, is_for_sending ? POLLOUT : POLLIN, 0};
    const bool is_cut_short = milliseconds > LONGEST_WAIT_MS;
    return poll(&watched, 1, is_cut_short ? LONGEST_WAIT_MS : milliseconds) > 0 || is_cut_short;
}

bool platform_await_client(int listener, int event) {
    struct pollfd watched[] = {{listener, POLLIN, 0}, {event, POLLIN, 0}};
    poll(watched, 2, -1);
    return watched[0].revents != 0;
}

// ---- What Linux has calls for

#ifdef __linux__
#include <sys/eventfd.h>

int platform_accept(int listener) {
    return accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

int platform_open_event(void) { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); }

void platform_set_event(int event) { eventfd_write(event, 1); }

void platform_clear_event(int event) { eventfd_read(event, &(eventfd_t){0}); }

peer_state platform_watch_peer(int socket, peer_state known, int event, int milliseconds) {
    // A reset is reported whatever is asked for.
    struct pollfd watched[] = {{socket, known == PEER_PRESENT ? POLLRDHUP : 0, 0},
                               {event, POLLIN, 0}};
    poll(watched, 2, milliseconds);
    if (watched[0].revents & (POLLERR | POLLHUP)) return PEER_GONE;
    return watched[0].revents ? PEER_HALF_CLOSED : known;
}
#else
int platform_accept(int listener) { return adopt(outcome(accept(listener, NULL, NULL))); }

// An event is a UDP socket on the loopback address. It is connected to itself, so nothing else can
// reach it.
int platform_open_event(void) {
    any_address own;
    socklen_t size = parse_address(&own, "127.0.0.1", 0);
    const int event = adopt(outcome(socket(AF_INET, SOCK_DGRAM, 0)));
    return keep_if(event >= 0 && outcome(bind(event, &own.any, size)) == 0 &&
                       outcome(getsockname(event, &own.any, &size)) == 0 &&
                       outcome(connect(event, &own.any, size)) == 0,
                   event);
}

void platform_set_event(int event) { send(event, "", 1, 0); }

void platform_clear_event(int event) {
    while (recv(event, &(char){0}, 1, 0) > 0) continue;
}

// Without POLLRDHUP, a peer that has closed its side only makes the socket readable. A socket that
// stays readable cannot be waited for, so it is looked at a few times a second.
peer_state platform_watch_peer(int socket, peer_state known, int event, int milliseconds) {
    enum { LOOK_MS = 200 };
    struct pollfd watched[] = {{event, POLLIN, 0}, {socket, POLLIN, 0}};
    const bool is_readable = poll(&watched[1], 1, 0) > 0;
    poll(watched, is_readable ? 1 : 2, milliseconds < LOOK_MS ? milliseconds : LOOK_MS);
    if (watched[1].revents & POLLERR) return PEER_GONE;
    const int size = outcome(recv(socket, &(char){0}, 1, MSG_PEEK));
    if (size < 0 && errno != EAGAIN && errno != EINTR) return PEER_GONE;
    return size == 0 ? PEER_HALF_CLOSED : known;
}
#endif
