// channel.c: see channel.h. A channel always tries to read before it reports a timeout, so a delay
// in this process is never taken for a silent peer.
#include "cluster/channel.h"

static const frame channel_heartbeat = {0, FRAME_HEARTBEAT}; // all zeros

void channel_open(channel *c, transport *t, double timeout) {
    double now = thread_seconds();
    *c = (channel){.transport = t,
                   .timeout = timeout,
                   .heard_at = now,
                   .sending = PTHREAD_MUTEX_INITIALIZER,
                   .sent_at = now};
}

void channel_close(channel *c) { pthread_mutex_destroy(&c->sending); }

bool channel_beat(channel *c, double quiet) {
    if (pthread_mutex_trylock(&c->sending) != 0) return true;
    double now = thread_seconds();
    ptrdiff_t n_sent = 0;
    if (now - c->sent_at >= quiet) {
        infer_bytes zeros = {&channel_heartbeat, c->n_unsent ? c->n_unsent : sizeof(frame)};
        n_sent = c->transport->send(c->transport, &zeros, 1, NULL);
        if (n_sent > 0) c->n_unsent = zeros.size - (size_t)n_sent;
        c->sent_at = now;
    }
    pthread_mutex_unlock(&c->sending);
    return n_sent >= 0;
}

bool channel_check_silence(const channel *c, double seconds, infer_error *err) {
    return seconds < c->timeout ||
           FAIL(err, INFER_ERROR_NETWORK, "it has been silent for %g s", c->timeout);
}

void channel_begin_send(channel *c, pending_send *pending, frame_type type,
                        const infer_bytes *pieces, int n_pieces) {
    pthread_mutex_lock(&c->sending);
    *pending = (pending_send){
        .header = {.type = type},
        .pieces = {{&channel_heartbeat, c->n_unsent}, {&pending->header, sizeof pending->header}},
        .next = pending->pieces,
        .n_left = 2,
    };
    for (int i = 0; i < n_pieces; i++) {
        pending->pieces[pending->n_left++] = pieces[i];
        pending->header.size += (uint32_t)pieces[i].size;
    }
    c->n_unsent = 0;
    c->sent_at = thread_seconds();
}

bool channel_push(channel *c, pending_send *pending, infer_error *err) {
    ptrdiff_t n_sent = c->transport->send(c->transport, pending->next, pending->n_left, err);
    if (n_sent <= 0) return n_sent == 0;
    c->sent_at = thread_seconds();
    size_t n = (size_t)n_sent;
    while (pending->n_left > 0 && n >= pending->next->size) {
        n -= pending->next->size;
        pending->next++;
        pending->n_left--;
    }
    if (pending->n_left > 0)
        *pending->next =
            (infer_bytes){(const char *)pending->next->data + n, pending->next->size - n};
    return true;
}

void channel_end_send(channel *c, const pending_send *pending) {
    if (pending->n_left > 0) c->transport->cut(c->transport); // nothing may follow part of a frame
    pthread_mutex_unlock(&c->sending);
}

static bool channel_write(channel *c, pending_send *pending, infer_error *err) {
    transport *t = c->transport;
    for (;;) {
        double now = thread_seconds();
        if (!channel_push(c, pending, err)) {
            if (c->drain) c->drain(c, err); // the other side may have said why it left
            return false;
        }
        if (pending->n_left == 0) return true;
        if (c->drain) { // a full send buffer is not a timeout while heartbeats arrive
            if (!c->drain(c, err)) return false;
            t->wait(t, INFER_CAN_RECEIVE | INFER_CAN_SEND,
                    c->heard_at + c->timeout - thread_seconds());
        } else {
            if (!channel_check_silence(c, now - c->sent_at, err)) return false;
            t->wait(t, INFER_CAN_SEND, c->sent_at + c->timeout - thread_seconds());
        }
    }
}

bool channel_send_pieces(channel *c, frame_type type, const infer_bytes *pieces, int n_pieces,
                         infer_error *err) {
    pending_send pending;
    channel_begin_send(c, &pending, type, pieces, n_pieces);
    bool ok = channel_write(c, &pending, err);
    if (type == FRAME_STEP || type == FRAME_ROWS || type == FRAME_LOGITS)
        c->spin = (spin_window){.until = c->sent_at + CHANNEL_STEP_SPIN_SECONDS};
    else // an earlier pause goes on, so that pings time the link and not other programs
        c->spin.until = c->sent_at + CHANNEL_SPIN_SECONDS;
    channel_end_send(c, &pending);
    return ok;
}

bool channel_send(channel *c, frame_type type, const void *payload, size_t size, infer_error *err) {
    return channel_send_pieces(c, type, &(infer_bytes){payload, size}, 1, err);
}

void channel_send_error(channel *c, const infer_error *cause) {
    uint32_t code = cause->code;
    infer_bytes pieces[] = {{&code, sizeof code}, {cause->message, strlen(cause->message)}};
    if (c->transport->wait(c->transport, INFER_CAN_SEND, 0))
        channel_send_pieces(c, FRAME_ERROR, pieces, COUNT_OF(pieces), NULL);
}

bool channel_spin(spin_window *window, double now) {
    if (now < window->from || now >= window->until) return false;
    sched_yield();
    const double lost = thread_seconds() - now, longest_pause = 0.2;
    if (lost > CHANNEL_SPIN_SECONDS / 2)
        window->from = now + lost + fmin(CHANNEL_PAUSE_FACTOR * lost, longest_pause);
    return true;
}

ptrdiff_t channel_receive(channel *c, void *to, size_t size, double deadline, infer_error *err) {
    transport *t = c->transport;
    const double beat = c->timeout / CHANNEL_BEATS;
    for (;;) {
        double now = thread_seconds(); // first, as this process may be suspended at any point
        ptrdiff_t n_received = t->receive(t, to, size, err);
        if (n_received > 0) c->heard_at = thread_seconds();
        if (n_received != 0) return n_received;
        if (!channel_check_silence(c, now - c->heard_at, err)) return -1;
        if (now >= deadline) return 0;
        channel_beat(c, beat);
        if (!channel_spin(&c->spin, now))
            t->wait(t, INFER_CAN_RECEIVE,
                    fmin(fmin(deadline, c->heard_at + c->timeout) - now, beat));
    }
}

bool channel_read(channel *c, void *to, size_t size, infer_error *err) {
    for (size_t done = 0; done < size;) {
        ptrdiff_t n = channel_receive(c, (char *)to + done, size - done, INFINITY, err);
        if (n < 0) return false;
        done += (size_t)n;
    }
    return true;
}

static void channel_read_error(channel *c, frame f, infer_error *err) {
    uint32_t code = 0;
    char message[sizeof err->message] = "";
    if (!channel_read(c, &code, sizeof code, err) ||
        !channel_read(c, message, f.size - sizeof code, err))
        return;
    bool is_known = code > INFER_OK && code <= INFER_ERROR_DEVICE && code != INFER_ERROR_CANCELLED;
    error_set(err, is_known ? (infer_status)code : INFER_ERROR_NETWORK, "%s", message);
}

arrival channel_await(channel *c, frame *f, double seconds, infer_error *err) {
    double deadline = thread_seconds() + seconds;
    do {
        while (c->n_header_bytes < sizeof *f) {
            ptrdiff_t n = channel_receive(c, (char *)&c->header + c->n_header_bytes,
                                          sizeof *f - c->n_header_bytes, deadline, err);
            if (n <= 0) return n < 0 ? ARRIVAL_FAILED : ARRIVAL_PENDING;
            c->n_header_bytes += (size_t)n;
        }
        *f = c->header;
        c->n_header_bytes = 0;
        if (!protocol_check(*f, err)) return ARRIVAL_FAILED;
    } while (f->type == FRAME_HEARTBEAT);
    if (f->type != FRAME_ERROR) return ARRIVAL_HERE;
    channel_read_error(c, *f, err);
    return ARRIVAL_FAILED;
}

bool channel_skip_beats(channel *c, infer_error *err) {
    frame f;
    arrival a = channel_await(c, &f, 0, err);
    if (a == ARRIVAL_HERE) return protocol_unexpected(f, err);
    return a == ARRIVAL_PENDING;
}

bool channel_expect(channel *c, frame_type type, void *payload, size_t size, infer_error *err) {
    frame f;
    if (channel_await(c, &f, INFINITY, err) != ARRIVAL_HERE) return false;
    if (f.type != type || f.size != size) return protocol_unexpected(f, err);
    return channel_read(c, payload, size, err);
}
