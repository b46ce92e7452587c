#include "tiny_transport.h"

#include "os/socket.h"

static ptrdiff_t tiny_outcome(ptrdiff_t n, infer_error *error) {
    if (n > 0 || (n < 0 && socket_error() == EAGAIN)) return n > 0 ? n : 0;
    error_set(error, INFER_ERROR_NETWORK, "the transport is shut down");
    return -1;
}

static ptrdiff_t tiny_send(infer_transport *t, const infer_bytes *pieces, int n,
                           infer_error *error) {
    tiny_transport *s = (tiny_transport *)t;
    uint8_t bytes[1000] = {0};
    size_t size = 0;
    for (int i = 0; i < n; i++) {
        size_t part = min_u64(pieces[i].size, sizeof bytes - size);
        if (part > 0) memcpy(bytes + size, pieces[i].data, part);
        size += part;
    }
    if (s->corrupts_routing && n == 3 && bytes[4] == FRAME_SUM)
        bytes[sizeof(frame) + offsetof(wire_sum, routing)] ^= 1;
    return tiny_outcome(socket_send(s->descriptor, &(infer_bytes){bytes, size}, 1), error);
}

static ptrdiff_t tiny_receive(infer_transport *t, void *to, size_t size, infer_error *error) {
    return tiny_outcome(socket_receive(((tiny_transport *)t)->descriptor, to, size), error);
}

static int tiny_wait(infer_transport *t, int events, double seconds) {
    return socket_wait(((tiny_transport *)t)->descriptor, events, seconds) ? events : 0;
}

static void tiny_shutdown(infer_transport *t) {
    socket_shut_down(((tiny_transport *)t)->descriptor);
}

static bool tiny_make_pair(system_handle ends[2]) {
#ifdef __linux__
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0;
#else
    tcp_socket bound = {0}, caller = {0}, called = {0};
    bool ok = tcp_bind(&bound, "127.0.0.1:0", NULL) && tcp_listen(&bound, NULL) &&
              tcp_connect(&caller, bound.name, 20, NULL);
    while (ok && !tcp_accept(&bound, &called)) pause_briefly();
    tcp_close(&bound);
    ends[0] = caller.descriptor;
    ends[1] = called.descriptor;
    return ok;
#endif
}

infer_model_options tiny_cluster_start(tiny_cluster *b, int n, int n_links) {
    *b = (tiny_cluster){.n = n};
    for (int i = 0; i < n * n; i++) {
        int from = i / n, to = i % n;
        system_handle ends[2];
        if (from >= to) continue;
        if (!tiny_make_pair(ends)) abort();
        for (int side = 0; side < 2; side++, from = i % n, to = i / n) {
            socket_set_option(ends[side], SOL_SOCKET, SO_SNDBUF, 1);
            b->links[from][to] = (tiny_transport){
                {tiny_send, tiny_receive, tiny_wait, tiny_shutdown}, ends[side], false};
            b->transports[from][to] = &b->links[from][to].transport;
        }
    }
    for (int i = 1; i < n; i++)
        b->workers[i] = worker_start(
            (infer_worker_options){.transports = b->transports[i], .n_transports = n_links});
    infer_model_options o = tensor_halves(n == 2 ? "one" : "one,two,three");
    o.transports = b->transports[0] + 1;
    return o;
}

void tiny_cluster_stop(tiny_cluster *b) {
    for (int i = 1; i < b->n; i++) worker_stop(b->workers[i]);
    for (int i = 0; i < b->n * b->n; i++)
        if (i / b->n != i % b->n) socket_close(b->links[i / b->n][i % b->n].descriptor);
}
