#include "relay.h"

#include <time.h>

uint64_t relay_total(const relay *r) { return r->n_bytes[0] + r->n_bytes[1]; }

void relay_fail_after(relay *r, relay_fault fault, uint64_t n_bytes) {
    r->fault_at = relay_total(r) + n_bytes;
    r->fault = fault;
}

static bool relay_write(const relay *r, transport *to, const char *bytes, size_t size) {
    for (size_t done = 0; done < size && !r->is_stopping;) {
        ptrdiff_t n = to->send(to, &(infer_bytes){(bytes + done), size - done}, 1, NULL);
        if (n < 0) return false;
        done += (size_t)n;
        if (done < size) to->wait(to, INFER_CAN_SEND, 0.1);
    }
    return true;
}

static void *relay_carry(void *argument) {
    const relay_lane *lane = argument;
    relay *r = lane->relay;
    char *bytes = check_alloc(RELAY_BUFFER, 1);
    relay_fault fault = RELAY_SOUND;
    while (!fault) {
        lane->from->wait(lane->from, INFER_CAN_RECEIVE, 1);
        ptrdiff_t n = lane->from->receive(lane->from, bytes, RELAY_BUFFER, NULL);
        uint64_t size = n < 0 ? 0 : (uint64_t)n, total = relay_total(r);
        if (r->fault && total + size >= r->fault_at) {
            fault = r->fault;
            size = r->fault_at - min_u64(total, r->fault_at);
        }
        if (size > 0 && r->delay_microseconds)
            nanosleep(&(struct timespec){0, 1000 * r->delay_microseconds}, NULL);
        r->n_bytes[lane->direction] += size;
        r->n_reads[lane->direction] += size > 0;
        if ((!relay_write(r, lane->to, bytes, (size_t)size) || n < 0) && !fault) fault = RELAY_CUT;
    }
    if (fault == RELAY_CUT) lane->to->cut(lane->to);
    free(bytes);
    return NULL;
}

static void *relay_accept(void *argument) {
    relay *r = argument;
    while (!r->is_stopping && r->n_calls < RELAY_MAX_CALLS) {
        tcp_socket *ends = r->sockets[r->n_calls];
        r->listener.transport.wait(&r->listener.transport, INFER_CAN_RECEIVE, 1);
        if (!tcp_accept(&r->listener, &ends[0])) continue;
        if (--r->refused_call == 0 || !tcp_connect(&ends[1], r->target, 10, NULL)) {
            tcp_close(&ends[0]);
            continue;
        }
        for (int i = 0; i < 2; i++) {
            relay_lane *lane = &r->lanes[r->n_calls][i];
            *lane = (relay_lane){r, &ends[i].transport, &ends[1 - i].transport, .direction = i};
            if (pthread_create(&lane->thread, NULL, relay_carry, lane) != 0) abort();
        }
        r->n_calls++;
    }
    return NULL;
}

relay *relay_start(const char *target, long delay_microseconds) {
    relay *r = check_alloc(1, sizeof *r);
    r->target = target;
    r->delay_microseconds = delay_microseconds;
    if (!tcp_bind(&r->listener, "127.0.0.1:0", NULL) || !tcp_listen(&r->listener, NULL) ||
        pthread_create(&r->thread, NULL, relay_accept, r) != 0)
        abort();
    return r;
}

void relay_stop(relay *r) {
    r->is_stopping = true;
    r->listener.transport.cut(&r->listener.transport);
    pthread_join(r->thread, NULL);
    for (int call = 0; call < r->n_calls; call++) {
        tcp_socket *ends = r->sockets[call];
        for (int i = 0; i < 2; i++) ends[i].transport.cut(&ends[i].transport);
        for (int i = 0; i < 2; i++) pthread_join(r->lanes[call][i].thread, NULL);
        for (int i = 0; i < 2; i++) tcp_close(&ends[i]);
    }
    tcp_close(&r->listener);
    free(r);
}
