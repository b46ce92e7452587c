// mesh.c: see mesh.h.
#include "cluster/mesh.h"

enum { MESH_POLL_MICROSECONDS = 500 }; // the longest wait on one link of several

// The progress of an all-gather on one link.
typedef struct mesh_transfer {
    channel *channel;
    pending_send pending;
    mesh_message *in;
    size_t n_received;
    int events; // INFER_CAN_SEND and INFER_CAN_RECEIVE, each until that direction is done
} mesh_transfer;

static bool mesh_receive(mesh_transfer *transfer, size_t full_size, infer_error *err) {
    mesh_message *in = transfer->in;
    if (in->size == 0) {
        frame f;
        arrival a = channel_await(transfer->channel, &f, 0, err);
        if (a != ARRIVAL_HERE) return a == ARRIVAL_PENDING;
        if (f.type != FRAME_SUM || (f.size != full_size && f.size != sizeof *in->sum))
            return protocol_unexpected(f, err);
        in->size = f.size;
    }
    ptrdiff_t n = channel_receive(transfer->channel, (char *)in->sum + transfer->n_received,
                                  in->size - transfer->n_received, 0, err);
    if (n < 0) return false;
    transfer->n_received += (size_t)n;
    if (transfer->n_received == in->size) transfer->events &= ~INFER_CAN_RECEIVE;
    return true;
}

// After a failed send, looks for an ERROR frame from the peer, which may follow the peer's message.
static void mesh_find_cause(mesh_transfer *transfer, size_t full_size, infer_error *err) {
    infer_error cause = {0};
    frame f;
    bool ok = true;
    if (transfer->events & INFER_CAN_RECEIVE) ok = mesh_receive(transfer, full_size, &cause);
    if (ok && !(transfer->events & INFER_CAN_RECEIVE))
        channel_await(transfer->channel, &f, 0, &cause);
    if (cause.code && err) *err = cause;
}

static bool mesh_send(mesh_transfer *transfer, size_t full_size, infer_error *err) {
    channel *c = transfer->channel;
    if (!channel_push(c, &transfer->pending, err)) {
        mesh_find_cause(transfer, full_size, err);
        return false;
    }
    if (transfer->pending.n_left > 0) // a full send buffer is not a timeout while data arrives
        return transfer->events & INFER_CAN_RECEIVE ||
               channel_check_silence(c, thread_seconds() - fmax(c->sent_at, c->heard_at), err);
    channel_end_send(c, &transfer->pending);
    transfer->events &= ~INFER_CAN_SEND;
    return true;
}

// Returns the rank whose link failed, or -1 once all are done.
static int mesh_progress(mesh_transfer *transfers, int n_ranks, size_t full_size, bool spins,
                         infer_error *err) {
    spin_window spin = {.until = spins ? thread_seconds() + CHANNEL_STEP_SPIN_SECONDS : 0};
    for (int turn = 0;; turn++) {
        mesh_transfer *waiting[SHARD_MAX_RANKS];
        int n_waiting = 0;
        for (int i = 0; i < n_ranks; i++)
            if (transfers[i].events & INFER_CAN_SEND && !mesh_send(&transfers[i], full_size, err))
                return i;
        for (int i = 0; i < n_ranks; i++) {
            if (transfers[i].events & INFER_CAN_RECEIVE &&
                !mesh_receive(&transfers[i], full_size, err))
                return i;
            if (transfers[i].events) waiting[n_waiting++] = &transfers[i];
        }
        if (n_waiting == 0) return -1;
        if (channel_spin(&spin, thread_seconds())) continue;
        const mesh_transfer *transfer = waiting[turn % n_waiting];
        transport *t = transfer->channel->transport;
        t->wait(t, transfer->events,
                n_waiting > 1 ? 1e-6 * MESH_POLL_MICROSECONDS
                              : transfer->channel->timeout / CHANNEL_BEATS);
    }
}

bool mesh_all_gather(mesh *m, mesh_message messages[SHARD_MAX_RANKS], size_t full_size, bool spins,
                     infer_error *err) {
    const infer_bytes own = {messages[m->own].sum, messages[m->own].size};
    mesh_transfer transfers[SHARD_MAX_RANKS] = {{0}};
    double now = thread_seconds();
    for (int i = 0; i < m->n_ranks; i++) {
        if (i == m->own) continue;
        transfers[i] = (mesh_transfer){.channel = m->links[i],
                                       .in = &messages[i],
                                       .events = INFER_CAN_RECEIVE | INFER_CAN_SEND};
        messages[i].size = 0;
        m->links[i]->heard_at = now; // links are not read between all-gathers
        channel_begin_send(m->links[i], &transfers[i].pending, FRAME_SUM, &own, 1);
    }
    int failed = mesh_progress(transfers, m->n_ranks, full_size, spins, err);
    for (int i = 0; i < m->n_ranks; i++)
        if (transfers[i].events & INFER_CAN_SEND)
            channel_end_send(m->links[i], &transfers[i].pending);
    return failed < 0 || mesh_fail(m, failed);
}
