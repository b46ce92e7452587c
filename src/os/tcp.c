// tcp.c: the transport over sockets, none of which ever blocks or raises SIGPIPE.
#include "os/tcp.h"

#include "os/socket.h"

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

bool tcp_accept(const tcp_socket *bound, tcp_socket *s) {
    (void)bound, (void)s;
    return false;
}

void tcp_close(tcp_socket *s) { (void)s; }

#else

enum { TCP_BACKLOG = 64 };

static bool tcp_fail(const char *action, int number, infer_error *err) {
    error_set_system(err, action, number);
    if (err) err->code = INFER_ERROR_NETWORK;
    return false;
}

// Turns the result of a socket call into a transport's: the bytes moved, 0 to try again, or -1.
static ptrdiff_t tcp_outcome(ptrdiff_t n_moved, const char *action, infer_error *err) {
    if (n_moved >= 0) return n_moved;
    const int number = socket_error();
    if (number == EAGAIN) return 0;
    tcp_fail(action, number, err);
    return -1;
}

static ptrdiff_t tcp_send(transport *t, const infer_bytes *pieces, int n_pieces, infer_error *err) {
    return tcp_outcome(socket_send(((tcp_socket *)t)->descriptor, pieces, n_pieces), "send", err);
}

static ptrdiff_t tcp_receive(transport *t, void *to, size_t size, infer_error *err) {
    ptrdiff_t n_moved = socket_receive(((tcp_socket *)t)->descriptor, to, size);
    if (n_moved != 0) return tcp_outcome(n_moved, "receive", err);
    error_set(err, INFER_ERROR_NETWORK, "it closed the connection");
    return -1;
}

static int tcp_wait(transport *t, int events, double seconds) {
    return socket_wait(((tcp_socket *)t)->descriptor, events, seconds);
}

static void tcp_shutdown(transport *t) { socket_shut_down(((tcp_socket *)t)->descriptor); }

static bool tcp_adopt(tcp_socket *s, system_handle descriptor) {
    *s = (tcp_socket){
        .transport = {.send = tcp_send,
                      .receive = tcp_receive,
                      .wait = tcp_wait,
                      .cut = tcp_shutdown},
        .descriptor = descriptor,
        .is_open = descriptor != SYSTEM_NO_HANDLE,
    };
    if (s->is_open) socket_set_option(s->descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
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
    if (s->is_open) socket_close(s->descriptor);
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
    return socket_resolve(host, port, err);
}

// Connects to one resolved address. Returns 0 or an error number.
static int tcp_connect_to(tcp_socket *s, const struct addrinfo *to, double deadline) {
    if (!tcp_adopt(s, socket_open(to->ai_family))) return socket_error();
    tcp_set_name(s, to->ai_addr, (socklen_t)to->ai_addrlen);
    int number = socket_start_connecting(s->descriptor, to);
    if (number) return number;
    while (!tcp_wait(&s->transport, INFER_CAN_SEND, deadline - thread_seconds()))
        if (thread_seconds() >= deadline) return ETIMEDOUT;
    return socket_finish_connecting(s->descriptor);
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

// Binds to one resolved address. Returns 0 or an error number.
static int tcp_bind_to(tcp_socket *s, const struct addrinfo *to) {
    if (!tcp_adopt(s, socket_open(to->ai_family))) return socket_error();
    socket_allow_restart(s->descriptor);
    if (to->ai_family == AF_INET6) socket_set_option(s->descriptor, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    struct sockaddr_storage own;
    socklen_t size = sizeof own;
    if (bind(s->descriptor, to->ai_addr, (socklen_t)to->ai_addrlen) != 0 ||
        getsockname(s->descriptor, (struct sockaddr *)&own, &size) != 0)
        return socket_error();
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
    return listen(s->descriptor, TCP_BACKLOG) == 0 || tcp_fail("listen", socket_error(), err);
}

bool tcp_accept(const tcp_socket *bound, tcp_socket *s) {
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    if (!tcp_adopt(s, socket_accept(bound->descriptor, (struct sockaddr *)&peer, &size)))
        return false;
    tcp_set_name(s, (struct sockaddr *)&peer, size);
    return true;
}

#endif
