// mesh.c: see mesh.h.
#include "cluster/mesh.h"

enum { MESH_NAP_MICROSECONDS = 500 }; // on one link, while another may be ready

// One link's part in a swap.
typedef struct mesh_leg {
    channel *channel;
    pending_send pending;
    mesh_message *in;
    size_t n_received;
    int events; // that it still waits for
} mesh_leg;

static bool mesh_receive(mesh_leg *leg, size_t most, infer_error *err) {
    mesh_message *in = leg->in;
    if (in->size == 0) {
        frame f;
        arrival a = channel_await(leg->channel, &f, 0, err);
        if (a != ARRIVAL_HERE) return a == ARRIVAL_PENDING;
        if (f.type != FRAME_SUM || (f.size != most && f.size != sizeof *in->sum))
            return protocol_unexpected(f, err);
        in->size = f.size;
    }
    ptrdiff_t n = channel_receive(leg->channel, (char *)in->sum + leg->n_received,
                                  in->size - leg->n_received, 0, err);
    if (n < 0) return false;
    leg->n_received += (size_t)n;
    if (leg->n_received == in->size) leg->events &= ~INFER_CAN_RECEIVE;
    return true;
}

// A side that has left may have said why, behind its own part of this swap.
static void mesh_find_cause(mesh_leg *leg, size_t most, infer_error *err) {
    infer_error cause = {0};
    frame f;
    if (!(leg->events & INFER_CAN_RECEIVE) || mesh_receive(leg, most, &cause))
        if (!(leg->events & INFER_CAN_RECEIVE)) channel_await(leg->channel, &f, 0, &cause);
    if (cause.code && err) *err = cause;
}

static bool mesh_send(mesh_leg *leg, size_t most, infer_error *err) {
    channel *c = leg->channel;
    if (!channel_push(c, &leg->pending, err)) {
        mesh_find_cause(leg, most, err);
        return false;
    }
    if (leg->pending.n_left > 0) // a full stream is no fault while the other side is heard from
        return leg->events & INFER_CAN_RECEIVE ||
               channel_check_silence(c, thread_seconds() - fmax(c->sent_at, c->heard_at), err);
    channel_end_send(c, &leg->pending);
    leg->events &= ~INFER_CAN_SEND;
    return true;
}

// Returns the rank whose link failed, or -1 once all are done.
static int mesh_move(mesh_leg *legs, int n_ranks, size_t most, bool spins, infer_error *err) {
    double spin_until = spins ? thread_seconds() + CHANNEL_STEP_SPIN_SECONDS : 0;
    for (int turn = 0;; turn++) {
        mesh_leg *waiting[SHARD_MAX_RANKS];
        int n_waiting = 0;
        for (int i = 0; i < n_ranks; i++)
            if (legs[i].events & INFER_CAN_SEND && !mesh_send(&legs[i], most, err)) return i;
        for (int i = 0; i < n_ranks; i++) {
            if (legs[i].events & INFER_CAN_RECEIVE && !mesh_receive(&legs[i], most, err)) return i;
            if (legs[i].events) waiting[n_waiting++] = &legs[i];
        }
        if (n_waiting == 0) return -1;
        if (channel_spin(&spin_until, thread_seconds())) continue;
        const mesh_leg *leg = waiting[turn % n_waiting];
        transport *t = leg->channel->transport;
        t->wait(t, leg->events,
                n_waiting > 1 ? 1e-6 * MESH_NAP_MICROSECONDS
                              : leg->channel->timeout / CHANNEL_BEATS);
    }
}

bool mesh_all_gather(mesh *m, mesh_message messages[SHARD_MAX_RANKS], size_t most, bool spins,
                     infer_error *err) {
    const infer_bytes own = {messages[m->own].sum, messages[m->own].size};
    mesh_leg legs[SHARD_MAX_RANKS] = {{0}};
    double now = thread_seconds();
    for (int i = 0; i < m->n_ranks; i++) {
        if (i == m->own) continue;
        legs[i] = (mesh_leg){m->links[i], .in = &messages[i],
                             .events = INFER_CAN_RECEIVE | INFER_CAN_SEND};
        messages[i].size = 0;
        m->links[i]->heard_at = now; // nobody listens between swaps
        channel_begin_send(m->links[i], &legs[i].pending, FRAME_SUM, &own, 1);
    }
    int failed = mesh_move(legs, m->n_ranks, most, spins, err);
    for (int i = 0; i < m->n_ranks; i++)
        if (legs[i].events & INFER_CAN_SEND) channel_end_send(m->links[i], &legs[i].pending);
    return failed < 0 || mesh_blame(m, failed);
}
