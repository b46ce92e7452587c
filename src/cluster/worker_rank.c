// worker_rank.c: a worker as one rank of a tensor split: its links to the others, and its steps.
#include "cluster/worker_connection.h"
#include "cluster/remote.h"

static bool visit_link(visit *v, int index, infer_error *err) {
    const infer_worker_options *o = v->options;
    visit_peer *p = &v->peers[index];
    channel **link = &v->runner.mesh.links[index];
    if (o->transports) {
        if (index >= o->n_transports || !o->transports[index])
            return FAIL(err, INFER_ERROR_ARGUMENT, "there is no transport to it");
        channel_open(*link = &p->channel, o->transports[index], v->channel->timeout);
        return true;
    }
    if (index > (int)v->meet.rank) {
        p->caller = v->door ? door_claim(v->door, v->meet.meeting, index) : NULL;
        if (p->caller) *link = &p->caller->channel;
        return p->caller || FAIL(err, INFER_ERROR_NETWORK, "it has not called");
    }
    if (!v->door) return FAIL(err, INFER_ERROR_NETWORK, "it cannot be called from here");
    if (!tcp_connect(&p->socket, v->meet.addresses[index - 1], v->channel->timeout, err))
        return false;
    channel_open(*link = &p->channel, &p->socket.transport, v->channel->timeout);
    return remote_shake_hands(*link, o->key, v->meet.meeting, (int)v->meet.rank,
                              p->socket.is_loopback, err);
}

bool visit_meet(visit *v, frame f, infer_error *err) {
    wire_meet *meet = &v->meet;
    mesh *links = &v->runner.mesh;
    if (!channel_read(v->channel, meet, sizeof *meet, err)) return false;
    if (meet->rank == 0 || meet->rank >= meet->n_ranks || meet->n_ranks > SHARD_MAX_RANKS)
        return protocol_unexpected(f, err);
    *links = (mesh){(int)meet->rank, (int)meet->n_ranks, {v->channel}, .culprit = -1};
    for (int i = 1; i < links->n_ranks; i++) {
        meet->addresses[i - 1][TCP_NAME_BYTES - 1] = 0;
        if (i != links->own && !visit_link(v, i, err)) return mesh_blame(links, i);
    }
    return channel_send(v->channel, FRAME_DONE, NULL, 0, err);
}

void visit_leave(visit *v) {
    mesh *links = &v->runner.mesh;
    runner_stop(&v->runner);
    for (int i = 1; i < links->n_ranks; i++) {
        visit_peer *p = &v->peers[i];
        if (p->caller) {
            door_dismiss(v->door, p->caller);
        } else if (links->links[i]) {
            p->channel.transport->cut(p->channel.transport);
            channel_close(&p->channel);
            tcp_close(&p->socket);
        }
    }
    links->n_ranks = 0;
}

static bool visit_send_logits(const visit *v, const step *s, const float *logits,
                              infer_error *err) {
    sum_candidate *best = v->runner.candidates;
    int n = v->net.n_vocab, k = runner_candidates(s, n);
    if (k == 0)
        return channel_send(v->channel, FRAME_LOGITS, logits, (size_t)n * sizeof *logits, err);
    sums_find_best(best, k, logits, n);
    return channel_send(v->channel, FRAME_LOGITS, best, (size_t)k * sizeof *best, err);
}

bool visit_run_rank(visit *v, const step *s, infer_error *err) {
    runner *r = &v->runner;
    float *logits[RUNNER_HEAD_ROWS], *hidden[RUNNER_HEAD_ROWS] = {NULL};
    for (int i = 0; i < min_int(s->n_outputs, RUNNER_HEAD_ROWS); i++)
        logits[i] = r->logits + (size_t)i * (size_t)v->net.n_vocab;
    bool ok = runner_run_layers(r, s, err);
    for (int row = 0; ok && row < s->n_outputs; row++)
        ok = (row % RUNNER_HEAD_ROWS ||
              runner_run_head(r, s, row, min_int(s->n_outputs - row, RUNNER_HEAD_ROWS), logits,
                              hidden, err)) &&
             visit_send_logits(v, s, logits[row % RUNNER_HEAD_ROWS], err);
    return ok;
}
