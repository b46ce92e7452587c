// tp_group.c: all the ranks of a tensor split, as one device of the first machine. No rank can go on
// without the others, so any failure ends every connection, and revive makes them all again.
#include "engine/engine.h"
#include "cluster/tp_rank.h"

typedef struct team {
    device device;
    infer_model *model;
    runner runner;
    uint8_t *state; // one rank's part of one block of a parcel
} team;

static remote *team_worker(const infer_model *m, int index) {
    return (remote *)m->nodes[index].device;
}

// The later ranks call the earlier, which then find them waiting.
bool team_meet(const infer_model *m, infer_error *err) {
    wire_meet meet = {.n_ranks = (uint32_t)m->info.n_nodes};
    if (!machine_random(&meet.meeting, sizeof meet.meeting, err)) return false;
    for (int i = 1; i < m->info.n_nodes; i++)
        snprintf(meet.addresses[i - 1], TCP_NAME_BYTES, "%s", m->nodes[i].info.address);
    for (int i = m->info.n_nodes - 1; i > 0; i--) {
        remote *r = team_worker(m, i);
        meet.rank = (uint32_t)i;
        if (!remote_unlock(r, remote_lock(r) && remote_ask(r, FRAME_MEET, &meet, sizeof meet), err))
            return false;
    }
    return true;
}

// ---- Borrowing the workers' channels

// Returns them. After a `fault` all are hung up, and it is reported with the culprit's name.
static bool team_release(team *t, const infer_error *fault, infer_error *err) {
    mesh *links = &t->runner.mesh;
    if (fault && err) *err = *fault;
    t->device.has_hung_up = false;
    for (int i = 1; i < links->n_ranks; i++) {
        remote *r = team_worker(t->model, i);
        bool is_culprit = fault && i == links->culprit;
        if (links->links[i]) remote_return(r, is_culprit ? fault : NULL, err);
        links->links[i] = NULL;
        if (is_culprit) t->device.has_hung_up = r->device.has_hung_up;
        if (fault) remote_hang_up(r);
    }
    return !fault;
}

static bool team_borrow(team *t, infer_error *err) {
    mesh *links = &t->runner.mesh;
    links->culprit = -1;
    for (int i = 1; i < links->n_ranks; i++)
        if (!(links->links[i] = remote_lend(team_worker(t->model, i), err)))
            return mesh_blame(links, i);
    return true;
}

// ---- Steps

static bool team_take_logits(runner *r, const step *s, int from, float *all, infer_error *err) {
    const int n_vocab = r->whole->net->n_vocab, n_ranks = r->mesh.n_ranks;
    const int first = shard_first_token(n_vocab, from, n_ranks);
    const int n = shard_first_token(n_vocab, from + 1, n_ranks) - first,
              k = runner_candidates(s, n);
    channel *c = r->mesh.links[from];
    float *logits = all ? all + first : r->logits;
    c->spin_until = thread_seconds() + CHANNEL_STEP_SPIN_SECONDS;
    if (k == 0) return channel_expect(c, FRAME_LOGITS, logits, (size_t)n * sizeof *logits, err);
    const frame f = {(uint32_t)((size_t)k * sizeof *r->candidates), FRAME_LOGITS};
    for (int i = 0; i < n; i++) logits[i] = -INFINITY;
    if (!channel_expect(c, FRAME_LOGITS, r->candidates, f.size, err)) return false;
    for (const sum_candidate *x = r->candidates; x < r->candidates + k; x++) {
        if (x->token >= (uint32_t)n) return protocol_unexpected(f, err);
        logits[x->token] = x->logit;
    }
    return true;
}

static bool team_embed(const runner *r, const step *s, infer_error *err) {
    step own = *s;
    own.residual = r->rows;
    return r->device->submit(r->device, &own, (block_range){0, 1}, err);
}

static bool team_step(runner *r, const step *s, infer_error *err) {
    mesh *links = &r->mesh;
    step sent = *s;
    sent.residual = r->rows;
    if (!team_embed(r, s, err)) return false;
    for (int i = 1; i < links->n_ranks; i++)
        if (!remote_send_step(links->links[i], &sent, step_residual_bytes(s, r->plan, 1), err))
            return mesh_blame(links, i);
    if (!runner_run_layers(r, s, err)) return false;
    for (int first = 0, n; first < s->n_outputs; first += n) {
        n = min_int(s->n_outputs - first, RUNNER_HEAD_ROWS);
        if (!runner_run_head(r, s, first, n, s->logits + first, s->hidden + first, err))
            return false;
        for (int row = first; row < first + n; row++)
            for (int i = 1; i < links->n_ranks; i++)
                if (!team_take_logits(r, s, i, s->logits[row], err)) return mesh_blame(links, i);
    }
    return true;
}

// It runs all the blocks, or for a drafter only the embedding.
static bool team_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    team *t = (team *)d;
    runner *r = &t->runner;
    infer_error fault;
    if (blocks.end > 1)
        return team_release(t, team_borrow(t, &fault) && team_step(r, s, &fault) ? NULL : &fault,
                            err);
    if (!team_embed(r, s, err)) return false;
    for (size_t row = 0; row < (size_t)s->n_rows; row++)
        memcpy(s->residual + row * (size_t)r->whole->carried,
               r->rows + row * (size_t)r->plan->carried,
               (size_t)r->plan->net->width * sizeof(float));
    return true;
}

// ---- Parcels, which are put together head by head, so that they are the same as one machine's

static bool team_carry_part(team *t, const parcel *x, int index, block_range one, uint8_t *whole,
                            infer_error *err) {
    const node_shard *part = t->model->nodes[index].shard;
    const size_t size = part->owned[one.first] ? parcel_bytes(x, &part->plan, one) : 0;
    if (size == 0) return true;
    const residual_block *b = &part->net.blocks[one.first];
    device *own = t->runner.device;
    channel *c = t->runner.mesh.links[index];
    if (x->is_inward) shard_move_state(b, t->state, size, whole, true);
    if (!(index == 0     ? own->carry(own, x, t->state, one, err)
          : x->is_inward ? channel_send(c, FRAME_STATE, t->state, size, err)
                         : channel_expect(c, FRAME_STATE, t->state, size, err)))
        return mesh_blame(&t->runner.mesh, index);
    if (!x->is_inward) shard_move_state(b, t->state, size, whole, false);
    return true;
}

static bool team_carry_all(team *t, const parcel *x, uint8_t *bytes, block_range blocks,
                           infer_error *err) {
    mesh *links = &t->runner.mesh;
    for (int i = 1; i < links->n_ranks; i++)
        if (!channel_send(links->links[i], FRAME_PARCEL, x, sizeof *x, err))
            return mesh_blame(links, i);
    for (block_range one = {blocks.first, blocks.first + 1}; one.first < blocks.end;
         one.first = one.end++) {
        for (int i = 0; i < links->n_ranks; i++)
            if (!team_carry_part(t, x, i, one, bytes, err)) return false;
        bytes += parcel_bytes(x, t->runner.whole, one);
    }
    for (int i = 1; i < links->n_ranks; i++)
        if (!channel_expect(links->links[i], FRAME_ROWS, NULL, 0, err)) return mesh_blame(links, i);
    return true;
}

static bool team_carry(device *d, const parcel *x, uint8_t *bytes, block_range blocks,
                       infer_error *err) {
    team *t = (team *)d;
    infer_error fault;
    bool ok = team_borrow(t, &fault) && team_carry_all(t, x, bytes, blocks, &fault);
    return team_release(t, ok ? NULL : &fault, err);
}

// ---- Sessions, and starting again

static void team_close_session(device *d, int session) {
    const infer_model *m = ((team *)d)->model;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        n->device->close_session(n->device, session);
}

static bool team_open_session(device *d, int session, int n_ctx, infer_error *err) {
    const infer_model *m = ((team *)d)->model;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        if (!n->device->open_session(n->device, session, n_ctx, err)) return false;
    return true;
}

bool team_reconnect(const infer_model *m, infer_error *err) {
    for (int i = 1; i < m->info.n_nodes; i++) remote_hang_up(team_worker(m, i));
    for (int i = 1; i < m->info.n_nodes; i++)
        if (!remote_reconnect(team_worker(m, i), err)) return false;
    return true;
}

// A worker may have come back with other flags.
static bool team_restart(const infer_model *m, const monitor *hooks, infer_error *err) {
    remote *workers[SHARD_MAX_RANKS - 1];
    bool ok = team_reconnect(m, err);
    for (int i = 1; i < m->info.n_nodes; i++) {
        workers[i - 1] = team_worker(m, i);
        ok = ok && split_check_alike(m, &workers[i - 1]->offer, workers[i - 1]->address, err);
    }
    ok = ok && team_meet(m, err) && remote_reload(workers, m->info.n_nodes - 1, hooks, err);
    for (int i = 1; !ok && i < m->info.n_nodes; i++) remote_hang_up(workers[i - 1]);
    return ok;
}

static bool team_revive(device *d, const monitor *hooks, infer_error *err) {
    const infer_model *m = ((team *)d)->model;
    device *own = m->nodes[0].device;
    bool is_whole = true;
    for (int i = 1; i < m->info.n_nodes; i++) is_whole &= remote_check(team_worker(m, i), NULL);
    bool ok =
        (!own->revive || own->revive(own, hooks, err)) && (is_whole || team_restart(m, hooks, err));
    d->n_starts = 0;
    for (int i = 0; i < m->info.n_nodes; i++) d->n_starts += m->nodes[i].device->n_starts;
    return ok;
}

static void team_free(device *d) { runner_stop(&((team *)d)->runner); }

static size_t team_state_bytes(const infer_model *m) {
    size_t most = 0;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        most = max_u64(most, protocol_state_bytes(&n->shard->plan, n->shard->owned));
    return most;
}

uint64_t team_bytes(const infer_model *m) {
    return sizeof(team) + m->shards.bytes + team_state_bytes(m) +
           runner_bytes(&m->nodes[0].shard->plan, m->info.n_batch);
}

device *team_new(infer_model *m, infer_error *err) {
    const node *own = m->nodes;
    team *t = arena_alloc(&m->arena, 1, sizeof *t, err);
    if (!t || !(t->state = arena_reserve(&m->arena, team_state_bytes(m), 1, err))) return NULL;
    t->device = (device){team_open_session, team_close_session,    team_submit,
                         team_carry,        .revive = team_revive, .free = team_free};
    t->model = m;
    t->runner = (runner){&own->shard->plan, own->shard->owned, own->device,
                         .mesh = {.n_ranks = m->info.n_nodes}, &m->plan};
    if (runner_start(&t->runner, m->info.n_batch, &m->arena, err)) return &t->device;
    runner_stop(&t->runner);
    return NULL;
}
