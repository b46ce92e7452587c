// tcp.c: the transport over sockets, none of which ever blocks or raises SIGPIPE.
#include "os/tcp.h"
#include "os/thread.h"

#ifdef INFER_NO_NET

static bool tcp_refuse(infer_error *err) {
    return FAIL(err, INFER_ERROR_UNSUPPORTED, "this build has no sockets (INFER_NO_NET)");
}

bool tcp_connect(tcp_socket *s, const char *address, double seconds, infer_error *err) {
    (void)s, (void)address, (void)seconds;
    return tcp_refuse(err);
}

bool tcp_bind(tcp_socket *s, const char *address, infer_error *err) {
    (void)s, (void)address;
    return tcp_refuse(err);
}

bool tcp_listen(const tcp_socket *s, infer_error *err) {
    (void)s;
    return tcp_refuse(err);
}

bool tcp_accept(const tcp_socket *listener, tcp_socket *s) {
    (void)listener, (void)s;
    return false;
}

void tcp_close(tcp_socket *s) { (void)s; }

#else

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TCP_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC, TCP_BACKLOG = 64 };

static bool tcp_fail(const char *action, int number, infer_error *err) {
    error_set_system(err, action, number);
    if (err) err->code = INFER_ERROR_NETWORK;
    return false;
}

// Turns the result of a socket call into a transport's: the bytes moved, 0 to try again, or -1.
static ptrdiff_t tcp_outcome(ptrdiff_t n_moved, const char *action, infer_error *err) {
    if (n_moved >= 0) return n_moved;
    if (errno == EAGAIN || errno == EINTR) return 0;
    tcp_fail(action, errno, err);
    return -1;
}

static ptrdiff_t tcp_send(transport *t, const infer_bytes *pieces, int n_pieces, infer_error *err) {
    struct iovec vectors[TRANSPORT_MAX_PIECES];
    for (int i = 0; i < n_pieces; i++)
        vectors[i] = (struct iovec){(void *)pieces[i].data, pieces[i].size};
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = (size_t)n_pieces};
    return tcp_outcome(sendmsg(((tcp_socket *)t)->descriptor, &message, MSG_NOSIGNAL), "send", err);
}

static ptrdiff_t tcp_receive(transport *t, void *to, size_t size, infer_error *err) {
    ptrdiff_t n_moved = recv(((tcp_socket *)t)->descriptor, to, size, 0);
    if (n_moved != 0) return tcp_outcome(n_moved, "receive", err);
    error_set(err, INFER_ERROR_NETWORK, "it closed the connection");
    return -1;
}

static int tcp_wait(transport *t, int events, double seconds) {
    int wanted =
        (events & INFER_CAN_RECEIVE ? POLLIN : 0) | (events & INFER_CAN_SEND ? POLLOUT : 0);
    struct pollfd watched = {((tcp_socket *)t)->descriptor, (short)wanted, 0};
    if (poll(&watched, 1, thread_milliseconds(seconds)) <= 0) return 0;
    if (watched.revents & ~wanted) return events; // the next send or receive reports the error
    return (watched.revents & POLLIN ? INFER_CAN_RECEIVE : 0) |
           (watched.revents & POLLOUT ? INFER_CAN_SEND : 0);
}

static void tcp_shutdown(transport *t) { shutdown(((tcp_socket *)t)->descriptor, SHUT_RDWR); }

static void tcp_set_option(const tcp_socket *s, int level, int option, int value) {
    setsockopt(s->descriptor, level, option, &value, sizeof value);
}

static bool tcp_adopt(tcp_socket *s, int descriptor) {
    *s = (tcp_socket){
        .transport = {.send = tcp_send,
                      .receive = tcp_receive,
                      .wait = tcp_wait,
                      .cut = tcp_shutdown},
        .descriptor = descriptor,
        .is_open = descriptor >= 0,
    };
    if (s->is_open) tcp_set_option(s, IPPROTO_TCP, TCP_NODELAY, 1);
    return s->is_open;
}

static void tcp_set_name(tcp_socket *s, const struct sockaddr *address, socklen_t size) {
    static const char mapped[] = "::ffff:"; // how an IPv6 listener sees IPv4
    char numbers[128] = "?", port[8] = "?", *host = numbers;
    getnameinfo(address, size, numbers, sizeof numbers, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    if (strncmp(host, mapped, strlen(mapped)) == 0 && strchr(host, '.')) host += strlen(mapped);
    s->is_loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    snprintf(s->name, sizeof s->name, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
}

void tcp_close(tcp_socket *s) {
    if (s->is_open) close(s->descriptor);
    s->is_open = false;
}

// Splits HOST, HOST:PORT, IPV6 or [IPV6]:PORT. Returns false if the address is none of these.
static bool tcp_split_address(const char *address, text *host, uint16_t *port) {
    const char *rest;
    if (address[0] == '[') {
        *host = (text){address + 1, strcspn(address + 1, "]")};
        if (!host->data[host->size]) return false;
        rest = host->data + host->size + 1;
    } else {
        bool is_ipv6 = strchr(address, ':') != strrchr(address, ':');
        *host = (text){address, is_ipv6 ? strlen(address) : strcspn(address, ":")};
        rest = address + host->size;
    }
    if (host->size == 0 || host->size >= TCP_NAME_BYTES) return false;
    *port = TCP_DEFAULT_PORT;
    if (!*rest) return true;

    if (*rest != ':') return false;
    const char *digits = rest + 1;
    if (!*digits || digits[strspn(digits, "0123456789")]) return false;
    long number = strtol(digits, NULL, 10);
    *port = (uint16_t)number;
    return number <= UINT16_MAX;
}

static struct addrinfo *tcp_resolve(const char *address, infer_error *err) {
    text name;
    uint16_t number;
    if (!tcp_split_address(address, &name, &number)) {
        error_set(err, INFER_ERROR_ARGUMENT,
                  "it is not HOST, HOST:PORT or [IPV6]:PORT with a port up to 65535");
        return NULL;
    }
    char host[TCP_NAME_BYTES], port[8];
    snprintf(host, sizeof host, "%.*s", (int)name.size, name.data);
    snprintf(port, sizeof port, "%u", number);
    struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM}, *found = NULL;
    int status = getaddrinfo(host, port, &hints, &found);
    if (status == 0) return found;
    error_set(err, INFER_ERROR_NETWORK, "cannot find that host: %s", gai_strerror(status));
    return NULL;
}

// Connects to one resolved address. Returns 0 or an errno value.
static int tcp_connect_to(tcp_socket *s, const struct addrinfo *to, double deadline) {
    if (!tcp_adopt(s, socket(to->ai_family, SOCK_STREAM | TCP_FLAGS, 0))) return errno;
    tcp_set_name(s, to->ai_addr, to->ai_addrlen);
    if (connect(s->descriptor, to->ai_addr, to->ai_addrlen) != 0 && errno != EINPROGRESS)
        return errno;
    while (!tcp_wait(&s->transport, INFER_CAN_SEND, deadline - thread_seconds()))
        if (thread_seconds() >= deadline) return ETIMEDOUT;
    int number = 0;
    socklen_t size = sizeof number;
    return getsockopt(s->descriptor, SOL_SOCKET, SO_ERROR, &number, &size) == 0 ? number : errno;
}

// A host name may have several addresses. Each but the last gets half of the time that is left.
bool tcp_connect(tcp_socket *s, const char *address, double seconds, infer_error *err) {
    double deadline = thread_seconds() + seconds;
    struct addrinfo *found = tcp_resolve(address, err);
    if (!found) return false;
    int number = ENOENT;
    for (const struct addrinfo *to = found; to && number != 0; to = to->ai_next) {
        number = tcp_connect_to(s, to, to->ai_next ? (thread_seconds() + deadline) / 2 : deadline);
        if (number != 0) tcp_close(s);
    }
    freeaddrinfo(found);
    return number == 0 || tcp_fail("connect", number, err);
}

// Binds to one resolved address. Returns 0 or an errno value.
static int tcp_bind_to(tcp_socket *s, const struct addrinfo *to) {
    if (!tcp_adopt(s, socket(to->ai_family, SOCK_STREAM | TCP_FLAGS, 0))) return errno;
    tcp_set_option(s, SOL_SOCKET, SO_REUSEADDR, 1); // so that a worker can restart at once
    if (to->ai_family == AF_INET6) tcp_set_option(s, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    struct sockaddr_storage own;
    socklen_t size = sizeof own;
    if (bind(s->descriptor, to->ai_addr, to->ai_addrlen) != 0 ||
        getsockname(s->descriptor, (struct sockaddr *)&own, &size) != 0)
        return errno;
    tcp_set_name(s, (struct sockaddr *)&own, size);
    return 0;
}

bool tcp_bind(tcp_socket *s, const char *address, infer_error *err) {
    struct addrinfo *found = tcp_resolve(address, err);
    if (!found) return false;
    int number = ENOENT;
    for (const struct addrinfo *to = found; to && number != 0 && number != EADDRINUSE;
         to = to->ai_next) {
        number = tcp_bind_to(s, to);
        if (number != 0) tcp_close(s);
    }
    freeaddrinfo(found);
    return number == 0 || tcp_fail("listen", number, err);
}

bool tcp_listen(const tcp_socket *s, infer_error *err) {
    return listen(s->descriptor, TCP_BACKLOG) == 0 || tcp_fail("listen", errno, err);
}

bool tcp_accept(const tcp_socket *listener, tcp_socket *s) {
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    int descriptor = accept4(listener->descriptor, (struct sockaddr *)&peer, &size, TCP_FLAGS);
    if (!tcp_adopt(s, descriptor)) return false;
    tcp_set_name(s, (struct sockaddr *)&peer, size);
    return true;
}

#endif
