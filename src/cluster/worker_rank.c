// worker_rank.c: a worker as one rank of a tensor split: its links to the others, and its steps.
#include "cluster/remote.h"
#include "cluster/worker_connection.h"

static bool connection_link(worker_connection *v, int index, infer_error *err) {
    const infer_worker_options *o = v->options;
    connection_peer *p = &v->peers[index];
    channel **link = &v->tp_rank.mesh.links[index];
    if (o->transports) {
        if (index >= o->n_transports || !o->transports[index])
            return FAIL(err, INFER_ERROR_ARGUMENT, "there is no transport to it");
        channel_open(*link = &p->channel, o->transports[index], v->channel->timeout);
        return true;
    }
    if (index > (int)v->rendezvous.rank) {
        p->client = v->listener ? listener_claim(v->listener, v->rendezvous.group_id, index) : NULL;
        if (p->client) *link = &p->client->channel;
        return p->client || FAIL(err, INFER_ERROR_NETWORK, "it has not called");
    }
    if (!v->listener) return FAIL(err, INFER_ERROR_NETWORK, "it cannot be called from here");
    if (!tcp_connect(&p->socket, v->rendezvous.addresses[index - 1], v->channel->timeout, err))
        return false;
    channel_open(*link = &p->channel, &p->socket.transport, v->channel->timeout);
    return remote_shake_hands(*link, o->key, v->rendezvous.group_id, (int)v->rendezvous.rank,
                              p->socket.is_loopback, err);
}

bool connection_rendezvous(worker_connection *v, frame f, infer_error *err) {
    wire_rendezvous *rendezvous = &v->rendezvous;
    mesh *links = &v->tp_rank.mesh;
    if (!channel_read(v->channel, rendezvous, sizeof *rendezvous, err)) return false;
    if (rendezvous->rank == 0 || rendezvous->rank >= rendezvous->n_ranks ||
        rendezvous->n_ranks > SHARD_MAX_RANKS)
        return protocol_unexpected(f, err);
    *links = (mesh){(int)rendezvous->rank, (int)rendezvous->n_ranks, {v->channel}, .culprit = -1};
    for (int i = 1; i < links->n_ranks; i++) {
        rendezvous->addresses[i - 1][TCP_NAME_BYTES - 1] = 0;
        if (i != links->own && !connection_link(v, i, err)) return mesh_blame(links, i);
    }
    return channel_send(v->channel, FRAME_DONE, NULL, 0, err);
}

void connection_leave(worker_connection *v) {
    mesh *links = &v->tp_rank.mesh;
    tp_rank_stop(&v->tp_rank);
    for (int i = 1; i < links->n_ranks; i++) {
        connection_peer *p = &v->peers[i];
        if (p->client) {
            listener_dismiss(v->listener, p->client);
        } else if (links->links[i]) {
            p->channel.transport->cut(p->channel.transport);
            channel_close(&p->channel);
            tcp_close(&p->socket);
        }
    }
    links->n_ranks = 0;
}

static bool connection_send_logits(const worker_connection *v, const step *s, const float *logits,
                                   infer_error *err) {
    logit_candidate *best = v->tp_rank.candidates;
    int n = v->net.n_vocab, k = tp_rank_candidates(s, n);
    if (k == 0)
        return channel_send(v->channel, FRAME_LOGITS, logits, (size_t)n * sizeof *logits, err);
    candidates_find_best(best, k, logits, n);
    return channel_send(v->channel, FRAME_LOGITS, best, (size_t)k * sizeof *best, err);
}

bool connection_run_rank(worker_connection *v, const step *s, infer_error *err) {
    tp_rank *r = &v->tp_rank;
    float *logits[TP_RANK_LM_HEAD_ROWS], *hidden[TP_RANK_LM_HEAD_ROWS] = {NULL};
    for (int i = 0; i < min_int(s->n_outputs, TP_RANK_LM_HEAD_ROWS); i++)
        logits[i] = r->logits + (size_t)i * (size_t)v->net.n_vocab;
    bool ok = tp_rank_run_layers(r, s, err);
    for (int row = 0; ok && row < s->n_outputs; row++)
        ok = (row % TP_RANK_LM_HEAD_ROWS ||
              tp_rank_run_lm_head(r, s, row, min_int(s->n_outputs - row, TP_RANK_LM_HEAD_ROWS),
                                  logits, hidden, err)) &&
             connection_send_logits(v, s, logits[row % TP_RANK_LM_HEAD_ROWS], err);
    return ok;
}
