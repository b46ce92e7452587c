// worker_rank.c: a worker as one rank of a tensor split: its links to the others, and its steps.
#include "cluster/remote.h"
#include "cluster/worker_connection.h"

// Sets up the channel to rank `index`. Over TCP, the higher rank of each pair connects to the
// lower.
static bool connection_link(worker_connection *conn, int index, infer_error *err) {
    const infer_worker_options *o = conn->options;
    connection_peer *p = &conn->peers[index];
    channel **link = &conn->tp_rank.mesh.links[index];
    if (o->transports) {
        if (index >= o->n_transports || !o->transports[index])
            return FAIL(err, INFER_ERROR_ARGUMENT, "there is no transport to it");
        *link = &p->channel;
        channel_open(*link, o->transports[index], conn->channel->timeout);
        return true;
    }
    if (index > (int)conn->rendezvous.rank) {
        p->client = conn->listener
                        ? listener_claim(conn->listener, conn->rendezvous.group_id, index)
                        : NULL;
        if (p->client) *link = &p->client->channel;
        return p->client || FAIL(err, INFER_ERROR_NETWORK, "it has not called");
    }
    if (!conn->listener) return FAIL(err, INFER_ERROR_NETWORK, "it cannot be called from here");
    if (!tcp_connect(&p->socket, conn->rendezvous.addresses[index - 1], conn->channel->timeout,
                     err))
        return false;
    *link = &p->channel;
    channel_open(*link, &p->socket.transport, conn->channel->timeout);
    return remote_handshake(*link, o->key, conn->rendezvous.group_id, (int)conn->rendezvous.rank,
                            p->socket.is_loopback, err);
}

bool connection_rendezvous(worker_connection *conn, frame f, infer_error *err) {
    wire_rendezvous *rendezvous = &conn->rendezvous;
    mesh *links = &conn->tp_rank.mesh;
    if (!channel_read(conn->channel, rendezvous, sizeof *rendezvous, err)) return false;
    if (rendezvous->rank == 0 || rendezvous->rank >= rendezvous->n_ranks ||
        rendezvous->n_ranks > SHARD_MAX_RANKS)
        return protocol_unexpected(f, err);
    *links = (mesh){
        .own = (int)rendezvous->rank,
        .n_ranks = (int)rendezvous->n_ranks,
        .links = {conn->channel},
        .failed_rank = -1,
    };
    for (int i = 1; i < links->n_ranks; i++) {
        rendezvous->addresses[i - 1][TCP_NAME_BYTES - 1] = 0;
        if (i != links->own && !connection_link(conn, i, err)) return mesh_fail(links, i);
    }
    return channel_send(conn->channel, FRAME_DONE, NULL, 0, err);
}

void connection_leave_group(worker_connection *conn) {
    mesh *links = &conn->tp_rank.mesh;
    tp_rank_stop(&conn->tp_rank);
    for (int i = 1; i < links->n_ranks; i++) {
        connection_peer *p = &conn->peers[i];
        if (p->client) {
            listener_dismiss(conn->listener, p->client);
        } else if (links->links[i]) {
            p->channel.transport->cut(p->channel.transport);
            channel_close(&p->channel);
            tcp_close(&p->socket);
        }
    }
    links->n_ranks = 0;
}

static bool connection_send_logits(const worker_connection *conn, const step *s,
                                   const float *logits, infer_error *err) {
    logit_candidate *best = conn->tp_rank.candidates;
    int n = conn->net.n_vocab, k = tp_rank_candidates(s, n);
    if (k == 0)
        return channel_send(conn->channel, FRAME_LOGITS, logits, (size_t)n * sizeof *logits, err);
    candidates_find_best(best, k, logits, n);
    return channel_send(conn->channel, FRAME_LOGITS, best, (size_t)k * sizeof *best, err);
}

bool connection_run_rank(worker_connection *conn, const step *s, infer_error *err) {
    tp_rank *r = &conn->tp_rank;
    float *logits[TP_RANK_LM_HEAD_ROWS], *hidden[TP_RANK_LM_HEAD_ROWS] = {NULL};
    for (int i = 0; i < min_int(s->n_outputs, TP_RANK_LM_HEAD_ROWS); i++)
        logits[i] = r->logits + (size_t)i * (size_t)conn->net.n_vocab;
    if (!tp_rank_run_layers(r, s, err)) return false;
    for (int first = 0; first < s->n_outputs; first += TP_RANK_LM_HEAD_ROWS) {
        const int n = min_int(s->n_outputs - first, TP_RANK_LM_HEAD_ROWS);
        if (!tp_rank_run_lm_head(r, s, first, n, logits, hidden, err)) return false;
        for (int i = 0; i < n; i++)
            if (!connection_send_logits(conn, s, logits[i], err)) return false;
    }
    return true;
}
