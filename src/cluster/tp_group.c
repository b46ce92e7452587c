// tp_group.c: all the ranks of a tensor split, as one device of the first machine. No rank can go
// on without the others, so any failure ends every connection, and revive makes them all again.
#include "cluster/tp_rank.h"
#include "engine/engine.h"

typedef struct tp_group {
    device device;
    infer_model *model;
    tp_rank tp_rank;
    uint8_t *state; // one rank's part of one block of a state transfer
} tp_group;

static remote *tp_group_worker(const infer_model *m, int index) {
    return (remote *)m->nodes[index].device;
}

// The later ranks call the earlier, which then find them waiting.
bool tp_group_rendezvous(const infer_model *m, infer_error *err) {
    wire_rendezvous rendezvous = {.n_ranks = (uint32_t)m->info.n_nodes};
    if (!machine_random(&rendezvous.group_id, sizeof rendezvous.group_id, err)) return false;
    for (int i = 1; i < m->info.n_nodes; i++)
        snprintf(rendezvous.addresses[i - 1], TCP_NAME_BYTES, "%s", m->nodes[i].info.address);
    for (int i = m->info.n_nodes - 1; i > 0; i--) {
        remote *r = tp_group_worker(m, i);
        rendezvous.rank = (uint32_t)i;
        if (!remote_unlock(r,
                           remote_lock(r) &&
                               remote_ask(r, FRAME_RENDEZVOUS, &rendezvous, sizeof rendezvous),
                           err))
            return false;
    }
    return true;
}

// ---- Borrowing the workers' channels

// Returns them. After a `fault` all are hung up, and it is reported with the culprit's name.
static bool tp_group_release(tp_group *t, const infer_error *fault, infer_error *err) {
    mesh *links = &t->tp_rank.mesh;
    if (fault && err) *err = *fault;
    t->device.has_hung_up = false;
    for (int i = 1; i < links->n_ranks; i++) {
        remote *r = tp_group_worker(t->model, i);
        bool is_culprit = fault && i == links->culprit;
        if (links->links[i]) remote_return(r, is_culprit ? fault : NULL, err);
        links->links[i] = NULL;
        if (is_culprit) t->device.has_hung_up = r->device.has_hung_up;
        if (fault) remote_hang_up(r);
    }
    return !fault;
}

static bool tp_group_borrow(tp_group *t, infer_error *err) {
    mesh *links = &t->tp_rank.mesh;
    links->culprit = -1;
    for (int i = 1; i < links->n_ranks; i++)
        if (!(links->links[i] = remote_lend(tp_group_worker(t->model, i), err)))
            return mesh_blame(links, i);
    return true;
}

// ---- Steps

static bool tp_group_take_logits(tp_rank *r, const step *s, int from, float *all,
                                 infer_error *err) {
    const int n_vocab = r->whole->net->n_vocab, n_ranks = r->mesh.n_ranks;
    const int first = shard_first_token(n_vocab, from, n_ranks);
    const int n = shard_first_token(n_vocab, from + 1, n_ranks) - first,
              k = tp_rank_candidates(s, n);
    channel *c = r->mesh.links[from];
    float *logits = all ? all + first : r->logits;
    c->spin_until = thread_seconds() + CHANNEL_STEP_SPIN_SECONDS;
    if (k == 0) return channel_expect(c, FRAME_LOGITS, logits, (size_t)n * sizeof *logits, err);
    const frame f = {(uint32_t)((size_t)k * sizeof *r->candidates), FRAME_LOGITS};
    for (int i = 0; i < n; i++) logits[i] = -INFINITY;
    if (!channel_expect(c, FRAME_LOGITS, r->candidates, f.size, err)) return false;
    for (const logit_candidate *x = r->candidates; x < r->candidates + k; x++) {
        if (x->token >= (uint32_t)n) return protocol_unexpected(f, err);
        logits[x->token] = x->logit;
    }
    return true;
}

static bool tp_group_embed(const tp_rank *r, const step *s, infer_error *err) {
    step own = *s;
    own.residual = r->rows;
    return r->device->submit(r->device, &own, (block_range){0, 1}, err);
}

static bool tp_group_step(tp_rank *r, const step *s, infer_error *err) {
    mesh *links = &r->mesh;
    step sent = *s;
    sent.residual = r->rows;
    if (!tp_group_embed(r, s, err)) return false;
    for (int i = 1; i < links->n_ranks; i++)
        if (!remote_send_step(links->links[i], &sent, step_residual_bytes(s, r->plan, 1), err))
            return mesh_blame(links, i);
    if (!tp_rank_run_layers(r, s, err)) return false;
    for (int first = 0, n; first < s->n_outputs; first += n) {
        n = min_int(s->n_outputs - first, TP_RANK_LM_HEAD_ROWS);
        if (!tp_rank_run_lm_head(r, s, first, n, s->logits + first, s->hidden + first, err))
            return false;
        for (int row = first; row < first + n; row++)
            for (int i = 1; i < links->n_ranks; i++)
                if (!tp_group_take_logits(r, s, i, s->logits[row], err))
                    return mesh_blame(links, i);
    }
    return true;
}

// It runs all the blocks, or for a drafter only the embedding.
static bool tp_group_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    tp_group *t = (tp_group *)d;
    tp_rank *r = &t->tp_rank;
    infer_error fault;
    if (blocks.end > 1)
        return tp_group_release(
            t, tp_group_borrow(t, &fault) && tp_group_step(r, s, &fault) ? NULL : &fault, err);
    if (!tp_group_embed(r, s, err)) return false;
    for (size_t row = 0; row < (size_t)s->n_rows; row++)
        memcpy(s->residual + row * (size_t)r->whole->carried,
               r->rows + row * (size_t)r->plan->carried,
               (size_t)r->plan->net->n_embd * sizeof(float));
    return true;
}

// ---- State transfers, which are put together head by head, so that they are the same as one
// machine's

static bool tp_group_transfer_part(tp_group *t, const state_transfer *x, int index, block_range one,
                                   uint8_t *whole, infer_error *err) {
    const node_shard *part = t->model->nodes[index].shard;
    const size_t size = part->owned[one.first] ? transfer_bytes(x, &part->plan, one) : 0;
    if (size == 0) return true;
    const residual_block *b = &part->net.blocks[one.first];
    device *own = t->tp_rank.device;
    channel *c = t->tp_rank.mesh.links[index];
    if (x->is_inward) shard_move_state(b, t->state, size, whole, true);
    if (!(index == 0     ? own->transfer_state(own, x, t->state, one, err)
          : x->is_inward ? channel_send(c, FRAME_STATE, t->state, size, err)
                         : channel_expect(c, FRAME_STATE, t->state, size, err)))
        return mesh_blame(&t->tp_rank.mesh, index);
    if (!x->is_inward) shard_move_state(b, t->state, size, whole, false);
    return true;
}

static bool tp_group_transfer_all(tp_group *t, const state_transfer *x, uint8_t *bytes,
                                  block_range blocks, infer_error *err) {
    mesh *links = &t->tp_rank.mesh;
    for (int i = 1; i < links->n_ranks; i++)
        if (!channel_send(links->links[i], FRAME_TRANSFER, x, sizeof *x, err))
            return mesh_blame(links, i);
    for (block_range one = {blocks.first, blocks.first + 1}; one.first < blocks.end;
         one.first = one.end++) {
        for (int i = 0; i < links->n_ranks; i++)
            if (!tp_group_transfer_part(t, x, i, one, bytes, err)) return false;
        bytes += transfer_bytes(x, t->tp_rank.whole, one);
    }
    for (int i = 1; i < links->n_ranks; i++)
        if (!channel_expect(links->links[i], FRAME_ROWS, NULL, 0, err)) return mesh_blame(links, i);
    return true;
}

static bool tp_group_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                    block_range blocks, infer_error *err) {
    tp_group *t = (tp_group *)d;
    infer_error fault;
    bool ok = tp_group_borrow(t, &fault) && tp_group_transfer_all(t, x, bytes, blocks, &fault);
    return tp_group_release(t, ok ? NULL : &fault, err);
}

// ---- Sessions, and starting again

static void tp_group_close_session(device *d, int session) {
    const infer_model *m = ((tp_group *)d)->model;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        n->device->close_session(n->device, session);
}

static bool tp_group_open_session(device *d, int session, int n_ctx, infer_error *err) {
    const infer_model *m = ((tp_group *)d)->model;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        if (!n->device->open_session(n->device, session, n_ctx, err)) return false;
    return true;
}

bool tp_group_reconnect(const infer_model *m, infer_error *err) {
    for (int i = 1; i < m->info.n_nodes; i++) remote_hang_up(tp_group_worker(m, i));
    for (int i = 1; i < m->info.n_nodes; i++)
        if (!remote_reconnect(tp_group_worker(m, i), err)) return false;
    return true;
}

// A worker may have come back with other flags.
static bool tp_group_restart(const infer_model *m, const monitor *hooks, infer_error *err) {
    remote *workers[SHARD_MAX_RANKS - 1];
    bool ok = tp_group_reconnect(m, err);
    for (int i = 1; i < m->info.n_nodes; i++) {
        workers[i - 1] = tp_group_worker(m, i);
        ok = ok && split_check_alike(m, &workers[i - 1]->offer, workers[i - 1]->address, err);
    }
    ok = ok && tp_group_rendezvous(m, err) &&
         remote_reload(workers, m->info.n_nodes - 1, hooks, err);
    for (int i = 1; !ok && i < m->info.n_nodes; i++) remote_hang_up(workers[i - 1]);
    return ok;
}

static bool tp_group_revive(device *d, const monitor *hooks, infer_error *err) {
    const infer_model *m = ((tp_group *)d)->model;
    device *own = m->nodes[0].device;
    bool is_whole = true;
    for (int i = 1; i < m->info.n_nodes; i++) is_whole &= remote_check(tp_group_worker(m, i), NULL);
    bool ok = (!own->revive || own->revive(own, hooks, err)) &&
              (is_whole || tp_group_restart(m, hooks, err));
    d->n_starts = 0;
    for (int i = 0; i < m->info.n_nodes; i++) d->n_starts += m->nodes[i].device->n_starts;
    return ok;
}

static void tp_group_free(device *d) { tp_rank_stop(&((tp_group *)d)->tp_rank); }

static size_t tp_group_state_bytes(const infer_model *m) {
    size_t most = 0;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        most = max_u64(most, protocol_state_bytes(&n->shard->plan, n->shard->owned));
    return most;
}

uint64_t tp_group_bytes(const infer_model *m) {
    return sizeof(tp_group) + m->shards.bytes + tp_group_state_bytes(m) +
           tp_rank_bytes(&m->nodes[0].shard->plan, m->info.n_batch);
}

device *tp_group_new(infer_model *m, infer_error *err) {
    const node *own = m->nodes;
    tp_group *t = arena_alloc(&m->arena, 1, sizeof *t, err);
    if (!t || !(t->state = arena_reserve(&m->arena, tp_group_state_bytes(m), 1, err))) return NULL;
    t->device = (device){tp_group_open_session,   tp_group_close_session,    tp_group_submit,
                         tp_group_transfer_state, .revive = tp_group_revive, .free = tp_group_free};
    t->model = m;
    t->tp_rank = (tp_rank){&own->shard->plan, own->shard->owned, own->device,
                           .mesh = {.n_ranks = m->info.n_nodes}, &m->plan};
    if (tp_rank_start(&t->tp_rank, m->info.n_batch, &m->arena, err)) return &t->device;
    tp_rank_stop(&t->tp_rank);
    return NULL;
}
