// listener.c: see listener.h. Before its proof, a caller costs one slot and no memory.
#include "cluster/listener.h"

#define DOOR_HANDSHAKE_SECONDS 10.0

// A head that has just died is found out by its second heartbeat, so a newcomer waits a little.
#define DOOR_WAITING_SECONDS 0.5
#define DOOR_PROBE_SECONDS 0.02

bool door_init(door *d, const char *address, transport *given, const char *key, const logger *log,
               infer_error *err) {
    *d = (door){.key = key,
                .log = log,
                .mutex = PTHREAD_MUTEX_INITIALIZER,
                .changed = PTHREAD_COND_INITIALIZER};
    if (!address) {
        d->listener.descriptor = -1;
        d->callers[0] = (caller){
            CALLER_GREETING, {.descriptor = -1, .name = "the first machine"}, .deadline = INFINITY};
        channel_open(&d->callers[0].channel, given, DOOR_HANDSHAKE_SECONDS);
        return bell_open(&d->bell, err);
    }
    bool ok = tcp_bind(&d->listener, address, err) &&
              (*key || d->listener.is_loopback ||
               FAIL(err, INFER_ERROR_AUTHENTICATION, "any address but loopback needs a key")) &&
              tcp_listen(&d->listener, err);
    if (!ok) error_prefix(err, address);
    return ok && bell_open(&d->bell, err);
}

void door_free(door *d) {
    tcp_close(&d->listener);
    bell_close(&d->bell);
    pthread_mutex_destroy(&d->mutex);
    pthread_cond_destroy(&d->changed);
}

static void door_drop(caller *c) {
    if (!c->socket.is_open) c->channel.transport->cut(c->channel.transport);
    channel_close(&c->channel);
    tcp_close(&c->socket);
    c->state = CALLER_ABSENT;
}

static void door_refuse(const door *d, caller *c, const infer_error *cause) {
    log_line(d->log, INFER_LOG_WARNING, "refused %s: %s", c->socket.name, cause->message);
    if (c->state >= CALLER_PROVING) channel_send_error(&c->channel, cause);
    door_drop(c);
}

static void door_evict(caller *c) {
    if (c->state < CALLER_SERVED) {
        door_drop(c);
        return;
    }
    c->channel.transport->cut(c->channel.transport);
    c->state = CALLER_EVICTED;
}

// With no slot free, the one that has been proving nothing for longest is given up.
static bool door_accept(door *d) {
    tcp_socket arrived;
    if (!tcp_accept(&d->listener, &arrived)) return false;
    caller *slot = NULL;
    for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++) {
        if (c->state == CALLER_ABSENT) c->deadline = -INFINITY;
        if (c->state < CALLER_WAITING && (!slot || c->deadline < slot->deadline)) slot = c;
    }
    if (!slot) {
        tcp_close(&arrived);
        return true;
    }
    if (slot->state != CALLER_ABSENT) door_drop(slot);
    *slot =
        (caller){CALLER_GREETING, arrived, .deadline = thread_seconds() + DOOR_HANDSHAKE_SECONDS};
    channel_open(&slot->channel, &slot->socket.transport, DOOR_HANDSHAKE_SECONDS);
    return true;
}

// Takes what has come of a frame of this type, and nothing past it.
static arrival door_receive(caller *c, frame_type type, infer_error *err) {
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
static bool door_greet(const door *d, caller *c, infer_error *err) {
    handshake *h = &c->handshake;
    if (!protocol_make_hello(&h->worker, d->key, err) ||
        !channel_send(&c->channel, FRAME_HELLO, &h->worker, sizeof h->worker, err) ||
        !protocol_read_hello(&h->head, c->inbox.payload, c->inbox.header.size, err))
        return false;
    c->state = CALLER_PROVING;
    return true;
}

static bool door_check_proof(const door *d, caller *c, infer_error *err) {
    uint8_t proof[SHA256_BYTES];
    if (!protocol_verify(c->inbox.payload, &c->handshake, d->key, false, err)) return false;
    protocol_prove(proof, &c->handshake, d->key, true);
    if (!channel_send(&c->channel, FRAME_PROOF, proof, sizeof proof, err)) return false;
    uint64_t timeout = max_u64(c->handshake.head.timeout_ms, PROTOCOL_MIN_TIMEOUT_MS);
    c->channel.timeout = (double)min_u64(timeout, PROTOCOL_MAX_TIMEOUT_MS) / 1000;
    c->deadline = thread_seconds() + (c->handshake.head.rank
                                          ? SHARD_MAX_RANKS * c->channel.timeout
                                          : fmin(DOOR_WAITING_SECONDS, c->channel.timeout / 2));
    c->state = CALLER_WAITING;
    return true;
}

static bool door_shake_hands(const door *d, caller *c, infer_error *err) {
    bool is_new = c->state == CALLER_GREETING;
    arrival a = door_receive(c, is_new ? FRAME_HELLO : FRAME_PROOF, err);
    if (a == ARRIVAL_HERE) return is_new ? door_greet(d, c, err) : door_check_proof(d, c, err);
    return a == ARRIVAL_PENDING &&
           (thread_seconds() < c->deadline ||
            FAIL(err, INFER_ERROR_NETWORK, "it did not finish the handshake in %g s",
                 DOOR_HANDSHAKE_SECONDS));
}

// A head that calls again has given up its last connection, which may never have seen an end.
static bool door_admit(door *d, caller *c, infer_error *err) {
    if (c->handshake.head.rank)
        return thread_seconds() < c->deadline ||
               FAIL(err, INFER_ERROR_NETWORK, "it is part of no split that this worker is in");
    for (caller *other = d->callers; other < d->callers + DOOR_MAX_CALLERS; other++) {
        if ((other->state != CALLER_ADMITTED && other->state != CALLER_SERVED) ||
            other->handshake.head.rank)
            continue;
        if (other->handshake.head.caller != c->handshake.head.caller &&
            channel_beat(&other->channel, DOOR_PROBE_SECONDS / 2))
            return thread_seconds() < c->deadline ||
                   FAIL(err, INFER_ERROR_NETWORK, "it is busy with %s", other->socket.name);
        door_evict(other);
    }
    c->state = CALLER_ADMITTED;
    pthread_cond_signal(&d->changed);
    return true;
}

double door_attend(door *d, caller *c) {
    infer_error cause;
    if (c->state == CALLER_ABSENT || c->state == CALLER_EVICTED) return INFINITY;
    if ((c->state < CALLER_WAITING && !door_shake_hands(d, c, &cause)) ||
        (c->state == CALLER_WAITING && !door_admit(d, c, &cause))) {
        door_refuse(d, c, &cause);
        return INFINITY;
    }
    if (c->state < CALLER_WAITING)
        return c->socket.is_open ? c->deadline - thread_seconds() : DOOR_PROBE_SECONDS / 10;
    double beat = c->channel.timeout / CHANNEL_BEATS;
    if (!channel_beat(&c->channel, beat / 2)) door_evict(c);
    return c->state == CALLER_WAITING ? DOOR_PROBE_SECONDS : beat;
}

static void *door_main(void *argument) {
    door *d = argument;
    struct pollfd watched[2 + DOOR_MAX_CALLERS] = {{d->bell.ends[0], POLLIN, 0},
                                                   {d->listener.descriptor, POLLIN, 0}};
    while (!d->is_closing) {
        nfds_t n_watched = 2;
        double sleep_seconds = INFINITY;
        pthread_mutex_lock(&d->mutex);
        bool is_stuck = watched[1].revents && !door_accept(d); // as when descriptors run out
        for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++) {
            sleep_seconds = fmin(sleep_seconds, door_attend(d, c));
            if (c->state == CALLER_GREETING || c->state == CALLER_PROVING)
                watched[n_watched++] = (struct pollfd){c->socket.descriptor, POLLIN, 0};
        }
        if (!d->listener.is_open && d->callers->state == CALLER_ABSENT) door_close(d);
        pthread_mutex_unlock(&d->mutex);
        if (is_stuck) poll(watched, 1, thread_milliseconds(DOOR_PROBE_SECONDS));
        poll(watched, n_watched, thread_milliseconds(sleep_seconds));
    }
    pthread_mutex_lock(&d->mutex);
    for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++)
        if (c->state != CALLER_ABSENT) door_evict(c);
    pthread_cond_signal(&d->changed);
    pthread_mutex_unlock(&d->mutex);
    return NULL;
}

bool door_start(door *d, infer_error *err) { return thread_start(&d->thread, door_main, d, err); }

caller *door_next(door *d) {
    caller *next = NULL;
    pthread_mutex_lock(&d->mutex);
    while (!next && !d->is_closing) {
        for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++)
            if (c->state == CALLER_ADMITTED) next = c;
        if (!next) pthread_cond_wait(&d->changed, &d->mutex);
    }
    if (next) next->state = CALLER_SERVED;
    pthread_mutex_unlock(&d->mutex);
    if (!next) pthread_join(d->thread, NULL);
    return next;
}

caller *door_claim(door *d, uint64_t meeting, int rank_index) {
    caller *found = NULL;
    pthread_mutex_lock(&d->mutex);
    for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++)
        if (c->state == CALLER_WAITING && c->handshake.head.caller == meeting &&
            c->handshake.head.rank == rank_index)
            found = c;
    if (found) found->state = CALLER_SERVED;
    pthread_mutex_unlock(&d->mutex);
    return found;
}

void door_dismiss(door *d, caller *c) {
    pthread_mutex_lock(&d->mutex);
    door_drop(c);
    pthread_mutex_unlock(&d->mutex);
}

void door_close(door *d) {
    d->is_closing = true;
    bell_ring(&d->bell);
}

#undef DOOR_HANDSHAKE_SECONDS
#undef DOOR_WAITING_SECONDS
#undef DOOR_PROBE_SECONDS
