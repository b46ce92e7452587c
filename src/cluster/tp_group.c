// tp_group.c: all the ranks of a tensor split, as one device of the coordinator. No rank can go on
// without the others, so any failure closes every connection, and `revive` opens them all again.
#include "cluster/coordinator.h"
#include "cluster/tp_rank.h"

typedef struct tp_group {
    device device;
    cluster *cluster;
    tp_rank tp_rank; // the coordinator's, which is rank 0
    uint8_t *state;  // one rank's part of one block of a state transfer
} tp_group;

// ---- Borrowing the workers' channels

// Returns the channels. After a `fault` it disconnects all workers, and the error names the one
// that failed.
static bool tp_group_release(tp_group *group, const infer_error *fault, infer_error *err) {
    mesh *links = &group->tp_rank.mesh;
    if (fault && err) *err = *fault;
    group->device.has_hung_up = false;
    for (int i = 1; i < links->n_ranks; i++) {
        remote *r = group->cluster->workers[i];
        bool has_failed = fault && i == links->failed_rank;
        if (links->links[i]) remote_return(r, has_failed ? fault : NULL, err);
        links->links[i] = NULL;
        if (has_failed) group->device.has_hung_up = r->device.has_hung_up;
        if (fault) remote_hang_up(r);
    }
    return !fault;
}

static bool tp_group_borrow(tp_group *group, infer_error *err) {
    mesh *links = &group->tp_rank.mesh;
    links->failed_rank = -1;
    for (int i = 1; i < links->n_ranks; i++) {
        links->links[i] = remote_lend(group->cluster->workers[i], err);
        if (!links->links[i]) return mesh_fail(links, i);
    }
    return true;
}

// ---- Steps

// Receives rank `from`'s slice of one row of logits into `all`, or discards it if `all` is NULL.
static bool tp_group_receive_logits(tp_rank *r, const step *s, int from, float *all,
                                    infer_error *err) {
    const int n_vocab = r->whole->net->n_vocab, n_ranks = r->mesh.n_ranks;
    const int first = shard_first_token(n_vocab, from, n_ranks);
    const int n = shard_first_token(n_vocab, from + 1, n_ranks) - first;
    const int k = tp_rank_candidates(s, n);
    channel *c = r->mesh.links[from];
    float *logits = all ? all + first : r->logits;
    c->spin = (spin_window){.until = thread_seconds() + CHANNEL_STEP_SPIN_SECONDS};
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
            return mesh_fail(links, i);
    if (!tp_rank_run_layers(r, s, err)) return false;
    for (int first = 0; first < s->n_outputs; first += TP_RANK_LM_HEAD_ROWS) {
        const int n = min_int(s->n_outputs - first, TP_RANK_LM_HEAD_ROWS);
        if (!tp_rank_run_lm_head(r, s, first, n, s->logits + first, s->hidden + first, err))
            return false;
        for (int row = first; row < first + n; row++)
            for (int i = 1; i < links->n_ranks; i++)
                if (!tp_group_receive_logits(r, s, i, s->logits[row], err))
                    return mesh_fail(links, i);
    }
    return true;
}

// `blocks` is either the whole model or, for a drafter, only the embedding.
static bool tp_group_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    tp_group *group = (tp_group *)d;
    tp_rank *r = &group->tp_rank;
    infer_error fault;
    if (blocks.end > 1) {
        bool ok = tp_group_borrow(group, &fault) && tp_group_step(r, s, &fault);
        return tp_group_release(group, ok ? NULL : &fault, err);
    }
    if (!tp_group_embed(r, s, err)) return false;
    for (size_t row = 0; row < (size_t)s->n_rows; row++)
        memcpy(s->residual + row * (size_t)r->whole->carried,
               r->rows + row * (size_t)r->plan->carried,
               (size_t)r->plan->net->n_embd * sizeof(float));
    return true;
}

// ---- State transfers

// Copies one block's state between group->state, as a rank has it, and `whole`. The state of an
// indexer or of a connection is not cut.
static void tp_group_move_state(const tp_group *group, const plan *shard, int block,
                                const state_transfer *x, uint8_t *whole) {
    const plan *all = group->tp_rank.whole;
    const op *o = shard->ops + shard->first_op[block],
             *end = shard->ops + shard->first_op[block + 1];
    const op *uncut = all->ops + all->first_op[block];
    for (uint8_t *own = group->state; o < end; o++) {
        const size_t size = transfer_op_bytes(x, o);
        if (size == 0) continue;
        while (!op_holds_state(uncut) || uncut->state.slot != o->state.slot) uncut++;
        if (o->state.kind == OP_STATE_RECURRENT)
            shard_move_delta_state(&o->block->delta_net, own, whole, x->is_inward);
        else if (o->attention == &o->block->attention)
            shard_move_kv_cache(o->attention, own, size, whole, x->is_inward);
        else
            memcpy(x->is_inward ? own : whole, x->is_inward ? whole : own, size);
        own += size;
        whole += transfer_op_bytes(x, uncut);
    }
}

// Moves one rank's attention heads of one block to or from `whole`, which is laid out as on a
// single machine.
static bool tp_group_transfer_part(tp_group *group, const state_transfer *x, int index,
                                   block_range one, uint8_t *whole, infer_error *err) {
    const node_shard *part = &group->cluster->shards[index];
    const size_t size = part->owned[one.first] ? transfer_bytes(x, &part->plan, one) : 0;
    if (size == 0) return true;
    device *own = group->tp_rank.device;
    channel *c = group->tp_rank.mesh.links[index];
    if (x->is_inward) tp_group_move_state(group, &part->plan, one.first, x, whole);
    bool ok;
    if (index == 0)
        ok = own->transfer_state(own, x, group->state, one, err);
    else if (x->is_inward)
        ok = channel_send(c, FRAME_STATE, group->state, size, err);
    else
        ok = channel_expect(c, FRAME_STATE, group->state, size, err);
    if (!ok) return mesh_fail(&group->tp_rank.mesh, index);
    if (!x->is_inward) tp_group_move_state(group, &part->plan, one.first, x, whole);
    return true;
}

static bool tp_group_transfer_all(tp_group *group, const state_transfer *x, uint8_t *bytes,
                                  block_range blocks, infer_error *err) {
    mesh *links = &group->tp_rank.mesh;
    for (int i = 1; i < links->n_ranks; i++)
        if (!channel_send(links->links[i], FRAME_TRANSFER, x, sizeof *x, err))
            return mesh_fail(links, i);
    for (int block = blocks.first; block < blocks.end; block++) {
        const block_range one = {block, block + 1};
        for (int i = 0; i < links->n_ranks; i++)
            if (!tp_group_transfer_part(group, x, i, one, bytes, err)) return false;
        bytes += transfer_bytes(x, group->tp_rank.whole, one);
    }
    for (int i = 1; i < links->n_ranks; i++)
        if (!channel_expect(links->links[i], FRAME_ROWS, NULL, 0, err)) return mesh_fail(links, i);
    return true;
}

static bool tp_group_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                    block_range blocks, infer_error *err) {
    tp_group *group = (tp_group *)d;
    infer_error fault;
    bool ok =
        tp_group_borrow(group, &fault) && tp_group_transfer_all(group, x, bytes, blocks, &fault);
    return tp_group_release(group, ok ? NULL : &fault, err);
}

// ---- Sessions, and starting again

static device *tp_group_rank_device(const tp_group *group, int index) {
    return index == 0 ? group->tp_rank.device : cluster_device(group->cluster, index);
}

static void tp_group_close_session(device *d, int session) {
    const tp_group *group = (tp_group *)d;
    for (int i = 0; i < group->cluster->n_nodes; i++) {
        device *part = tp_group_rank_device(group, i);
        part->close_session(part, session);
    }
}

static bool tp_group_open_session(device *d, int session, int n_ctx, infer_error *err) {
    const tp_group *group = (tp_group *)d;
    for (int i = 0; i < group->cluster->n_nodes; i++) {
        device *part = tp_group_rank_device(group, i);
        if (!part->open_session(part, session, n_ctx, err)) return false;
    }
    return true;
}

// A worker may have come back with other flags.
static bool tp_group_check_workers(const cluster *c, infer_error *err) {
    for (int i = 1; i < c->n_nodes; i++) {
        const node_resources theirs = protocol_read_resources(&c->workers[i]->offer);
        if (!node_check_alike(&c->own, &theirs, c->addresses[i], err)) return false;
    }
    return true;
}

static bool tp_group_restart(cluster *c, const monitor *hooks, infer_error *err) {
    if (cluster_reconnect(c, err) && tp_group_check_workers(c, err) && cluster_rendezvous(c, err) &&
        remote_reload(c->workers + 1, c->n_nodes - 1, hooks, err))
        return true;
    for (int i = 1; i < c->n_nodes; i++) remote_hang_up(c->workers[i]);
    return false;
}

static bool tp_group_revive(device *d, const monitor *hooks, infer_error *err) {
    const tp_group *group = (tp_group *)d;
    device *own = group->tp_rank.device;
    bool ok = !own->revive || own->revive(own, hooks, err);
    if (ok && !cluster_check(group->cluster, NULL))
        ok = tp_group_restart(group->cluster, hooks, err);
    d->n_starts = 0;
    for (int i = 0; i < group->cluster->n_nodes; i++)
        d->n_starts += tp_group_rank_device(group, i)->n_starts;
    return ok;
}

static void tp_group_free(device *d) { tp_rank_stop(&((tp_group *)d)->tp_rank); }

static size_t tp_group_state_bytes(const node_shard *shards, int n_ranks) {
    size_t most = 0;
    for (int i = 0; i < n_ranks; i++)
        most = max_u64(most, memory_of_transfer(&shards[i].plan, shards[i].owned));
    return most;
}

memory_overhead tp_group_overhead(const node_shard *shards, int n_ranks) {
    memory_overhead overhead = tp_rank_overhead(&shards[0].plan);
    overhead.fixed += sizeof(tp_group) + tp_group_state_bytes(shards, n_ranks);
    return overhead;
}

device *tp_group_new(cluster *c, device *own, int n_batch, infer_error *err) {
    tp_group *group = arena_alloc(c->arena, 1, sizeof *group, err);
    if (!group) return NULL;
    group->state = arena_reserve(c->arena, tp_group_state_bytes(c->shards, c->n_nodes), 1, err);
    if (!group->state) return NULL;
    group->device = (device){
        .open_session = tp_group_open_session,
        .close_session = tp_group_close_session,
        .submit = tp_group_submit,
        .transfer_state = tp_group_transfer_state,
        .revive = tp_group_revive,
        .free = tp_group_free,
    };
    group->cluster = c;
    group->tp_rank = (tp_rank){
        .plan = &c->shards[0].plan,
        .owned = c->shards[0].owned,
        .device = own,
        .mesh = {.n_ranks = c->n_nodes},
        .whole = c->config.plan,
    };
    if (tp_rank_start(&group->tp_rank, n_batch, c->arena, err)) return &group->device;
    tp_rank_stop(&group->tp_rank);
    return NULL;
}
