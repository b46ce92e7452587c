// listener.c: see listener.h. An unauthenticated client costs one slot, and no allocation.
#include "cluster/listener.h"

#define LISTENER_HANDSHAKE_SECONDS 10.0

// It takes two heartbeats to find that the current coordinator has died, so a new one waits this
// long before it is refused.
#define LISTENER_WAITING_SECONDS 0.5
#define LISTENER_PROBE_SECONDS 0.02

bool listener_init(listener *l, const char *address, transport *given, const char *key,
                   const logger *log, infer_error *err) {
    *l = (listener){.key = key,
                    .log = log,
                    .mutex = PTHREAD_MUTEX_INITIALIZER,
                    .changed = PTHREAD_COND_INITIALIZER};
    if (!address) {
        l->clients[0] = (client){
            .state = CLIENT_GREETING,
            .socket = {.name = "the first machine"},
            .deadline = INFINITY,
        };
        channel_open(&l->clients[0].channel, given, LISTENER_HANDSHAKE_SECONDS);
        return wakeup_open(&l->wakeup, err);
    }
    bool ok = tcp_bind(&l->socket, address, err);
    if (ok && !*key && !l->socket.is_loopback)
        ok = FAIL(err, INFER_ERROR_AUTHENTICATION, "any address but loopback needs a key");
    if (ok) ok = tcp_listen(&l->socket, err);
    if (!ok) error_prefix(err, address);
    return ok && wakeup_open(&l->wakeup, err);
}

void listener_free(listener *l) {
    tcp_close(&l->socket);
    wakeup_close(&l->wakeup);
    pthread_mutex_destroy(&l->mutex);
    pthread_cond_destroy(&l->changed);
}

static void listener_drop(client *c) {
    if (!c->socket.is_open) c->channel.transport->cut(c->channel.transport);
    channel_close(&c->channel);
    tcp_close(&c->socket);
    c->state = CLIENT_ABSENT;
}

static void listener_refuse(const listener *l, client *c, const infer_error *cause) {
    log_line(l->log, INFER_LOG_WARNING, "refused %s: %s", c->socket.name, cause->message);
    if (c->state >= CLIENT_PROVING) channel_send_error(&c->channel, cause);
    listener_drop(c);
}

static void listener_evict(client *c) {
    if (c->state < CLIENT_SERVED) {
        listener_drop(c);
        return;
    }
    c->channel.transport->cut(c->channel.transport);
    c->state = CLIENT_EVICTED;
}

// If no slot is free, the oldest client that is still in its handshake is dropped.
static bool listener_accept(listener *l) {
    tcp_socket arrived;
    if (!tcp_accept(&l->socket, &arrived)) return false;
    client *slot = NULL;
    for (client *c = l->clients; c < l->clients + LISTENER_MAX_CLIENTS; c++) {
        if (c->state == CLIENT_ABSENT) c->deadline = -INFINITY;
        if (c->state < CLIENT_WAITING && (!slot || c->deadline < slot->deadline)) slot = c;
    }
    if (!slot) {
        tcp_close(&arrived);
        return true;
    }
    if (slot->state != CLIENT_ABSENT) listener_drop(slot);
    *slot = (client){.state = CLIENT_GREETING,
                     .socket = arrived,
                     .deadline = thread_seconds() + LISTENER_HANDSHAKE_SECONDS};
    channel_open(&slot->channel, &slot->socket.transport, LISTENER_HANDSHAKE_SECONDS);
    return true;
}

// Reads the available bytes of a frame of this type without blocking, and nothing past the frame.
static arrival listener_receive(client *c, frame_type type, infer_error *err) {
    transport *t = c->channel.transport;
    const frame *f = &c->incoming.header;
    for (;;) {
        bool has_header = c->n_received >= sizeof *f;
        if (has_header && !protocol_check(*f, err)) return ARRIVAL_FAILED;
        if (has_header && f->type == FRAME_HEARTBEAT && type == FRAME_PROOF) {
            c->n_received = 0; // the client has waited long for this worker's HELLO
            return ARRIVAL_PENDING;
        }
        if (has_header && f->type != type) {
            protocol_unexpected(*f, err);
            return ARRIVAL_FAILED;
        }
        size_t n_missing = sizeof *f + (has_header ? f->size : 0) - c->n_received;
        if (n_missing == 0) break;
        ptrdiff_t n = t->receive(t, (char *)&c->incoming + c->n_received, n_missing, err);
        if (n <= 0) return n < 0 ? ARRIVAL_FAILED : ARRIVAL_PENDING;
        c->n_received += (size_t)n;
    }
    c->n_received = 0;
    return ARRIVAL_HERE;
}

// The worker sends its HELLO before it checks the client's version, so that the client's error
// message can name both versions.
static bool listener_greet(const listener *l, client *c, infer_error *err) {
    handshake *h = &c->handshake;
    if (!protocol_make_hello(&h->worker, l->key, err) ||
        !channel_send(&c->channel, FRAME_HELLO, &h->worker, sizeof h->worker, err) ||
        !protocol_read_hello(&h->coordinator, c->incoming.payload, c->incoming.header.size, err))
        return false;
    c->state = CLIENT_PROVING;
    return true;
}

static bool listener_check_proof(const listener *l, client *c, infer_error *err) {
    uint8_t proof[SHA256_BYTES];
    if (!protocol_verify(c->incoming.payload, &c->handshake, l->key, false, err)) return false;
    protocol_prove(proof, &c->handshake, l->key, true);
    if (!channel_send(&c->channel, FRAME_PROOF, proof, sizeof proof, err)) return false;
    uint64_t timeout = max_u64(c->handshake.coordinator.timeout_ms, PROTOCOL_MIN_TIMEOUT_MS);
    c->channel.timeout = (double)min_u64(timeout, PROTOCOL_MAX_TIMEOUT_MS) / 1000;
    bool is_peer = c->handshake.coordinator.rank != 0;
    double max_wait = is_peer ? SHARD_MAX_RANKS * c->channel.timeout
                              : fmin(LISTENER_WAITING_SECONDS, c->channel.timeout / 2);
    c->deadline = thread_seconds() + max_wait;
    c->state = CLIENT_WAITING;
    return true;
}

static bool listener_handshake(const listener *l, client *c, infer_error *err) {
    bool is_new = c->state == CLIENT_GREETING;
    arrival a = listener_receive(c, is_new ? FRAME_HELLO : FRAME_PROOF, err);
    if (a == ARRIVAL_HERE)
        return is_new ? listener_greet(l, c, err) : listener_check_proof(l, c, err);
    if (a == ARRIVAL_FAILED) return false;
    return thread_seconds() < c->deadline ||
           FAIL(err, INFER_ERROR_NETWORK, "it did not finish the handshake in %g s",
                LISTENER_HANDSHAKE_SECONDS);
}

// Admits a waiting coordinator, unless another live one has the worker. Returns false once the
// client has waited too long. A coordinator that reconnects replaces its own old connection, which
// may be half open.
static bool listener_admit(listener *l, client *c, infer_error *err) {
    if (c->handshake.coordinator.rank)
        return thread_seconds() < c->deadline ||
               FAIL(err, INFER_ERROR_NETWORK, "it is part of no split that this worker is in");
    for (client *other = l->clients; other < l->clients + LISTENER_MAX_CLIENTS; other++) {
        bool is_active = other->state == CLIENT_ADMITTED || other->state == CLIENT_SERVED;
        if (!is_active || other->handshake.coordinator.rank) continue;
        bool is_same = other->handshake.coordinator.client == c->handshake.coordinator.client;
        if (!is_same && channel_beat(&other->channel, LISTENER_PROBE_SECONDS / 2))
            return thread_seconds() < c->deadline ||
                   FAIL(err, INFER_ERROR_NETWORK, "it is busy with %s", other->socket.name);
        listener_evict(other);
    }
    c->state = CLIENT_ADMITTED;
    pthread_cond_signal(&l->changed);
    return true;
}

double listener_poll_client(listener *l, client *c) {
    infer_error cause;
    if (c->state == CLIENT_ABSENT || c->state == CLIENT_EVICTED) return INFINITY;
    bool ok = true;
    if (c->state < CLIENT_WAITING) ok = listener_handshake(l, c, &cause);
    if (ok && c->state == CLIENT_WAITING) ok = listener_admit(l, c, &cause);
    if (!ok) {
        listener_refuse(l, c, &cause);
        return INFINITY;
    }
    if (c->state < CLIENT_WAITING)
        return c->socket.is_open ? c->deadline - thread_seconds() : LISTENER_PROBE_SECONDS / 10;
    double beat = c->channel.timeout / CHANNEL_BEATS;
    if (!channel_beat(&c->channel, beat / 2)) listener_evict(c);
    return c->state == CLIENT_WAITING ? LISTENER_PROBE_SECONDS : beat;
}

static void *listener_main(void *argument) {
    listener *l = argument;
    _Static_assert(1 + LISTENER_MAX_CLIENTS <= TCP_MAX_WATCHED, "one wait takes all the sockets");
    const tcp_socket *watched[1 + LISTENER_MAX_CLIENTS] = {&l->socket};
    bool has_caller = false;
    while (!l->is_closing) {
        int n_watched = 1;
        double sleep_seconds = INFINITY;
        pthread_mutex_lock(&l->mutex);
        bool is_stuck = has_caller && !listener_accept(l); // as when descriptors run out
        for (client *c = l->clients; c < l->clients + LISTENER_MAX_CLIENTS; c++) {
            sleep_seconds = fmin(sleep_seconds, listener_poll_client(l, c));
            if (c->state == CLIENT_GREETING || c->state == CLIENT_PROVING)
                watched[n_watched++] = &c->socket;
        }
        if (!l->socket.is_open && l->clients->state == CLIENT_ABSENT) listener_close(l);
        pthread_mutex_unlock(&l->mutex);
        if (is_stuck) tcp_wait_for_any(&l->wakeup, watched, 0, LISTENER_PROBE_SECONDS);
        has_caller = tcp_wait_for_any(&l->wakeup, watched, n_watched, sleep_seconds);
    }
    pthread_mutex_lock(&l->mutex);
    for (client *c = l->clients; c < l->clients + LISTENER_MAX_CLIENTS; c++)
        if (c->state != CLIENT_ABSENT) listener_evict(c);
    pthread_cond_signal(&l->changed);
    pthread_mutex_unlock(&l->mutex);
    return NULL;
}

bool listener_start(listener *l, infer_error *err) {
    return thread_start(&l->thread, listener_main, l, err);
}

client *listener_next(listener *l) {
    client *next = NULL;
    pthread_mutex_lock(&l->mutex);
    while (!next && !l->is_closing) {
        for (client *c = l->clients; c < l->clients + LISTENER_MAX_CLIENTS; c++)
            if (c->state == CLIENT_ADMITTED) next = c;
        if (!next) pthread_cond_wait(&l->changed, &l->mutex);
    }
    if (next) next->state = CLIENT_SERVED;
    pthread_mutex_unlock(&l->mutex);
    if (!next) pthread_join(l->thread, NULL);
    return next;
}

client *listener_claim(listener *l, uint64_t group_id, int rank_index) {
    client *found = NULL;
    pthread_mutex_lock(&l->mutex);
    for (client *c = l->clients; c < l->clients + LISTENER_MAX_CLIENTS; c++)
        if (c->state == CLIENT_WAITING && c->handshake.coordinator.client == group_id &&
            c->handshake.coordinator.rank == rank_index)
            found = c;
    if (found) found->state = CLIENT_SERVED;
    pthread_mutex_unlock(&l->mutex);
    return found;
}

void listener_dismiss(listener *l, client *c) {
    pthread_mutex_lock(&l->mutex);
    listener_drop(c);
    pthread_mutex_unlock(&l->mutex);
}

void listener_close(listener *l) {
    l->is_closing = true;
    wakeup_signal(&l->wakeup);
}

#undef LISTENER_HANDSHAKE_SECONDS
#undef LISTENER_WAITING_SECONDS
#undef LISTENER_PROBE_SECONDS
