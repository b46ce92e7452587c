// listener.c: see listener.h. Before its proof, a caller costs one slot and no memory.
#include "cluster/listener.h"

#define LISTENER_HANDSHAKE_SECONDS 10.0

// A coordinator that has just died is found out by its second heartbeat, so a newcomer waits a
// little.
#define LISTENER_WAITING_SECONDS 0.5
#define LISTENER_PROBE_SECONDS 0.02

bool listener_init(listener *d, const char *address, transport *given, const char *key,
                   const logger *log, infer_error *err) {
    *d = (listener){.key = key,
                    .log = log,
                    .mutex = PTHREAD_MUTEX_INITIALIZER,
                    .changed = PTHREAD_COND_INITIALIZER};
    if (!address) {
        d->socket.descriptor = -1;
        d->clients[0] = (client){
            CLIENT_GREETING, {.descriptor = -1, .name = "the first machine"}, .deadline = INFINITY};
        channel_open(&d->clients[0].channel, given, LISTENER_HANDSHAKE_SECONDS);
        return wakeup_open(&d->wakeup, err);
    }
    bool ok = tcp_bind(&d->socket, address, err) &&
              (*key || d->socket.is_loopback ||
               FAIL(err, INFER_ERROR_AUTHENTICATION, "any address but loopback needs a key")) &&
              tcp_listen(&d->socket, err);
    if (!ok) error_prefix(err, address);
    return ok && wakeup_open(&d->wakeup, err);
}

void listener_free(listener *d) {
    tcp_close(&d->socket);
    wakeup_close(&d->wakeup);
    pthread_mutex_destroy(&d->mutex);
    pthread_cond_destroy(&d->changed);
}

static void listener_drop(client *c) {
    if (!c->socket.is_open) c->channel.transport->cut(c->channel.transport);
    channel_close(&c->channel);
    tcp_close(&c->socket);
    c->state = CLIENT_ABSENT;
}

static void listener_refuse(const listener *d, client *c, const infer_error *cause) {
    log_line(d->log, INFER_LOG_WARNING, "refused %s: %s", c->socket.name, cause->message);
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

// With no slot free, the one that has been proving nothing for longest is given up.
static bool listener_accept(listener *d) {
    tcp_socket arrived;
    if (!tcp_accept(&d->socket, &arrived)) return false;
    client *slot = NULL;
    for (client *c = d->clients; c < d->clients + LISTENER_MAX_CLIENTS; c++) {
        if (c->state == CLIENT_ABSENT) c->deadline = -INFINITY;
        if (c->state < CLIENT_WAITING && (!slot || c->deadline < slot->deadline)) slot = c;
    }
    if (!slot) {
        tcp_close(&arrived);
        return true;
    }
    if (slot->state != CLIENT_ABSENT) listener_drop(slot);
    *slot = (client){CLIENT_GREETING, arrived,
                     .deadline = thread_seconds() + LISTENER_HANDSHAKE_SECONDS};
    channel_open(&slot->channel, &slot->socket.transport, LISTENER_HANDSHAKE_SECONDS);
    return true;
}

// Takes what has come of a frame of this type, and nothing past it.
static arrival listener_receive(client *c, frame_type type, infer_error *err) {
    transport *t = c->channel.transport;
    for (const frame *f = &c->inbox.header;;) {
        bool has_header = c->n_received >= sizeof *f;
        if (has_header &&
            !(protocol_check(*f, err) && (f->type == type || protocol_unexpected(*f, err))))
            return ARRIVAL_FAILED;
        size_t n_missing = sizeof *f + (has_header ? f->size : 0) - c->n_received;
        if (n_missing == 0) break;
        ptrdiff_t n = t->receive(t, (char *)&c->inbox + c->n_received, n_missing, err);
        if (n <= 0) return n < 0 ? ARRIVAL_FAILED : ARRIVAL_PENDING;
        c->n_received += (size_t)n;
    }
    c->n_received = 0;
    return ARRIVAL_HERE;
}

// The answer goes out whatever the caller's version, so that it can name ours.
static bool listener_greet(const listener *d, client *c, infer_error *err) {
    handshake *h = &c->handshake;
    if (!protocol_make_hello(&h->worker, d->key, err) ||
        !channel_send(&c->channel, FRAME_HELLO, &h->worker, sizeof h->worker, err) ||
        !protocol_read_hello(&h->coordinator, c->inbox.payload, c->inbox.header.size, err))
        return false;
    c->state = CLIENT_PROVING;
    return true;
}

static bool listener_check_proof(const listener *d, client *c, infer_error *err) {
    uint8_t proof[SHA256_BYTES];
    if (!protocol_verify(c->inbox.payload, &c->handshake, d->key, false, err)) return false;
    protocol_prove(proof, &c->handshake, d->key, true);
    if (!channel_send(&c->channel, FRAME_PROOF, proof, sizeof proof, err)) return false;
    uint64_t timeout = max_u64(c->handshake.coordinator.timeout_ms, PROTOCOL_MIN_TIMEOUT_MS);
    c->channel.timeout = (double)min_u64(timeout, PROTOCOL_MAX_TIMEOUT_MS) / 1000;
    c->deadline = thread_seconds() + (c->handshake.coordinator.rank
                                          ? SHARD_MAX_RANKS * c->channel.timeout
                                          : fmin(LISTENER_WAITING_SECONDS, c->channel.timeout / 2));
    c->state = CLIENT_WAITING;
    return true;
}

static bool listener_shake_hands(const listener *d, client *c, infer_error *err) {
    bool is_new = c->state == CLIENT_GREETING;
    arrival a = listener_receive(c, is_new ? FRAME_HELLO : FRAME_PROOF, err);
    if (a == ARRIVAL_HERE)
        return is_new ? listener_greet(d, c, err) : listener_check_proof(d, c, err);
    return a == ARRIVAL_PENDING &&
           (thread_seconds() < c->deadline ||
            FAIL(err, INFER_ERROR_NETWORK, "it did not finish the handshake in %g s",
                 LISTENER_HANDSHAKE_SECONDS));
}

// A coordinator that calls again has given up its last connection, which may never have seen an
// end.
static bool listener_admit(listener *d, client *c, infer_error *err) {
    if (c->handshake.coordinator.rank)
        return thread_seconds() < c->deadline ||
               FAIL(err, INFER_ERROR_NETWORK, "it is part of no split that this worker is in");
    for (client *other = d->clients; other < d->clients + LISTENER_MAX_CLIENTS; other++) {
        if ((other->state != CLIENT_ADMITTED && other->state != CLIENT_SERVED) ||
            other->handshake.coordinator.rank)
            continue;
        if (other->handshake.coordinator.client != c->handshake.coordinator.client &&
            channel_beat(&other->channel, LISTENER_PROBE_SECONDS / 2))
            return thread_seconds() < c->deadline ||
                   FAIL(err, INFER_ERROR_NETWORK, "it is busy with %s", other->socket.name);
        listener_evict(other);
    }
    c->state = CLIENT_ADMITTED;
    pthread_cond_signal(&d->changed);
    return true;
}

double listener_attend(listener *d, client *c) {
    infer_error cause;
    if (c->state == CLIENT_ABSENT || c->state == CLIENT_EVICTED) return INFINITY;
    if ((c->state < CLIENT_WAITING && !listener_shake_hands(d, c, &cause)) ||
        (c->state == CLIENT_WAITING && !listener_admit(d, c, &cause))) {
        listener_refuse(d, c, &cause);
        return INFINITY;
    }
    if (c->state < CLIENT_WAITING)
        return c->socket.is_open ? c->deadline - thread_seconds() : LISTENER_PROBE_SECONDS / 10;
    double beat = c->channel.timeout / CHANNEL_BEATS;
    if (!channel_beat(&c->channel, beat / 2)) listener_evict(c);
    return c->state == CLIENT_WAITING ? LISTENER_PROBE_SECONDS : beat;
}

static void *listener_main(void *argument) {
    listener *d = argument;
    struct pollfd watched[2 + LISTENER_MAX_CLIENTS] = {{d->wakeup.ends[0], POLLIN, 0},
                                                       {d->socket.descriptor, POLLIN, 0}};
    while (!d->is_closing) {
        nfds_t n_watched = 2;
        double sleep_seconds = INFINITY;
        pthread_mutex_lock(&d->mutex);
        bool is_stuck = watched[1].revents && !listener_accept(d); // as when descriptors run out
        for (client *c = d->clients; c < d->clients + LISTENER_MAX_CLIENTS; c++) {
            sleep_seconds = fmin(sleep_seconds, listener_attend(d, c));
            if (c->state == CLIENT_GREETING || c->state == CLIENT_PROVING)
                watched[n_watched++] = (struct pollfd){c->socket.descriptor, POLLIN, 0};
        }
        if (!d->socket.is_open && d->clients->state == CLIENT_ABSENT) listener_close(d);
        pthread_mutex_unlock(&d->mutex);
        if (is_stuck) poll(watched, 1, thread_milliseconds(LISTENER_PROBE_SECONDS));
        poll(watched, n_watched, thread_milliseconds(sleep_seconds));
    }
    pthread_mutex_lock(&d->mutex);
    for (client *c = d->clients; c < d->clients + LISTENER_MAX_CLIENTS; c++)
        if (c->state != CLIENT_ABSENT) listener_evict(c);
    pthread_cond_signal(&d->changed);
    pthread_mutex_unlock(&d->mutex);
    return NULL;
}

bool listener_start(listener *d, infer_error *err) {
    return thread_start(&d->thread, listener_main, d, err);
}

client *listener_next(listener *d) {
    client *next = NULL;
    pthread_mutex_lock(&d->mutex);
    while (!next && !d->is_closing) {
        for (client *c = d->clients; c < d->clients + LISTENER_MAX_CLIENTS; c++)
            if (c->state == CLIENT_ADMITTED) next = c;
        if (!next) pthread_cond_wait(&d->changed, &d->mutex);
    }
    if (next) next->state = CLIENT_SERVED;
    pthread_mutex_unlock(&d->mutex);
    if (!next) pthread_join(d->thread, NULL);
    return next;
}

client *listener_claim(listener *d, uint64_t group_id, int rank_index) {
    client *found = NULL;
    pthread_mutex_lock(&d->mutex);
    for (client *c = d->clients; c < d->clients + LISTENER_MAX_CLIENTS; c++)
        if (c->state == CLIENT_WAITING && c->handshake.coordinator.client == group_id &&
            c->handshake.coordinator.rank == rank_index)
            found = c;
    if (found) found->state = CLIENT_SERVED;
    pthread_mutex_unlock(&d->mutex);
    return found;
}

void listener_dismiss(listener *d, client *c) {
    pthread_mutex_lock(&d->mutex);
    listener_drop(c);
    pthread_mutex_unlock(&d->mutex);
}

void listener_close(listener *d) {
    d->is_closing = true;
    wakeup_signal(&d->wakeup);
}

#undef LISTENER_HANDSHAKE_SECONDS
#undef LISTENER_WAITING_SECONDS
#undef LISTENER_PROBE_SECONDS
