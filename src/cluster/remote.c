// remote.c: sessions, steps and state transfers on a worker. Steps are sent without waiting for
// earlier ones, and whichever thread holds the lock receives the replies as they arrive.
#include "cluster/remote.h"

#include <stddef.h>

static bool remote_handle_frame(remote *r, frame f, infer_error *err) {
    channel *c = &r->channel;
    struct remote_step *oldest = &r->steps[r->n_answered % DEVICE_MAX_STEPS];
    bool is_due = r->n_answered < r->n_submitted;
    if (f.type == FRAME_STATE && is_due && f.size <= oldest->n_state_bytes) {
        uint8_t *to = oldest->state;
        oldest->n_state_bytes -= f.size;
        oldest->state += f.size;
        return channel_read(c, to, f.size, err);
    }
    if (f.type == FRAME_ROWS && is_due && f.size == oldest->size && oldest->n_state_bytes == 0) {
        r->n_answered++;
        return channel_read(c, oldest->rows, f.size, err);
    }
    if (f.type == FRAME_DONE && r->is_answer_due) {
        r->is_answer_due = r->is_loading = false;
        return true;
    }
    if (f.type == FRAME_SPEED && r->is_timing) {
        r->is_timing = false;
        return channel_read(c, &r->speed, f.size, err);
    }
    if (f.type == FRAME_PROGRESS && r->is_loading)
        return channel_read(c, &r->progress, f.size, err);
    if ((f.type != FRAME_WANT && f.type != FRAME_CHECK) || !r->is_loading || r->wanted >= 0)
        return protocol_unexpected(f, err);
    wire_check asked = {0}; // a WANT's payload fills only the low 32 bits of `index`
    if (!channel_read(c, &asked, f.size, err)) return false;
    int n_known = r->config->plan->net->gguf->n_tensors + (r->shard ? r->shard->n_weights : 0);
    if (asked.index >= (uint64_t)n_known) return protocol_unexpected(f, err);
    r->wanted = (int64_t)asked.index;
    r->wants_checksum = f.type == FRAME_CHECK;
    r->checksum = asked.seed;
    return true;
}

bool remote_receive(remote *r, double seconds) {
    frame f;
    arrival a = channel_await(&r->channel, &f, seconds, &r->fault);
    return a == ARRIVAL_PENDING || (a == ARRIVAL_HERE && remote_handle_frame(r, f, &r->fault));
}

bool remote_drain(channel *c, infer_error *err) {
    remote *r = (remote *)((char *)c - offsetof(remote, channel));
    for (;;) {
        frame f;
        arrival a = channel_await(c, &f, 0, err);
        if (a != ARRIVAL_HERE) return a == ARRIVAL_PENDING;
        if (!remote_handle_frame(r, f, err)) return false;
    }
}

bool remote_lock(remote *r) {
    pthread_mutex_lock(&r->lock);
    return r->fault.code == INFER_OK;
}

bool remote_unlock(remote *r, bool ok, infer_error *err) {
    if (!ok) {
        if (r->channel.transport) {
            r->device.has_hung_up = thread_seconds() - r->channel.heard_at < r->channel.timeout;
            if (r->given) r->given->cut(r->given);
            channel_close(&r->channel);
        }
        r->channel.transport = NULL;
        tcp_close(&r->socket);
        error_set(err, r->fault.code, "worker %s: %s", r->address, r->fault.message);
    }
    pthread_mutex_unlock(&r->lock);
    return ok;
}

bool remote_check(remote *r, infer_error *err) {
    bool ok = remote_lock(r) && (r->is_lent || remote_drain(&r->channel, &r->fault));
    if (ok) channel_beat(&r->channel, r->config->timeout / CHANNEL_BEATS / 2);
    return remote_unlock(r, ok, err);
}

void remote_hang_up(remote *r) {
    remote_lock(r);
    error_set(&r->fault, INFER_ERROR_NETWORK, "it is not connected");
    remote_unlock(r, false, NULL);
}

channel *remote_lend(remote *r, infer_error *err) {
    bool ok = remote_lock(r);
    r->is_lent = ok;
    if (ok) r->channel.drain = channel_skip_beats;
    return remote_unlock(r, ok, err) ? &r->channel : NULL;
}

void remote_return(remote *r, const infer_error *fault, infer_error *err) {
    remote_lock(r);
    r->is_lent = false;
    r->channel.drain = remote_drain;
    if (fault) r->fault = *fault;
    remote_unlock(r, !fault, err);
}

static void *remote_heartbeat_main(void *argument) {
    remote *r = argument;
    while (!wakeup_wait(&r->wakeup, r->config->timeout / CHANNEL_BEATS)) remote_check(r, NULL);
    return NULL;
}

bool remote_ask(remote *r, frame_type type, const void *payload, size_t size) {
    r->is_answer_due = true;
    bool ok = channel_send(&r->channel, type, payload, size, &r->fault);
    while (ok && r->is_answer_due) ok = remote_receive(r, INFINITY);
    return ok;
}

bool remote_request(remote *r, frame_type type, const void *payload, size_t size,
                    infer_error *err) {
    bool ok = remote_lock(r) && remote_ask(r, type, payload, size);
    return remote_unlock(r, ok, err);
}

static bool remote_open_session(device *d, int session, int n_ctx, infer_error *err) {
    const wire_open open = {session, n_ctx};
    return remote_request((remote *)d, FRAME_OPEN, &open, sizeof open, err);
}

static void remote_close_session(device *d, int session) {
    remote *r = (remote *)d;
    bool ok = remote_lock(r) &&
              channel_send(&r->channel, FRAME_CLOSE, &session, sizeof session, &r->fault);
    remote_unlock(r, ok, NULL);
}

bool remote_send_step(channel *c, const step *s, size_t n_residual_bytes, infer_error *err) {
    const wire_step header = {(uint16_t)s->n_spans, (uint16_t)s->n_candidates};
    const infer_bytes pieces[] = {{&header, sizeof header},
                                  {s->spans, header.n_spans * sizeof *s->spans},
                                  {s->residual, n_residual_bytes}};
    return channel_send_pieces(c, FRAME_STEP, pieces, COUNT_OF(pieces), err);
}

// The reply overwrites the step's rows, which is safe since it cannot come before all are sent.
static bool remote_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    remote *r = (remote *)d;
    const plan *p = r->config->plan;
    bool ok = remote_lock(r) &&
              remote_send_step(&r->channel, s, step_residual_bytes(s, p, blocks.first), &r->fault);
    if (ok)
        r->steps[r->n_submitted++ % DEVICE_MAX_STEPS] = (struct remote_step){
            .rows = s->residual, .size = step_residual_bytes(s, p, blocks.end)};
    return remote_unlock(r, ok, err);
}

// State travels block by block, so that the worker needs little room for it.
static bool remote_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                  block_range blocks, infer_error *err) {
    remote *r = (remote *)d;
    const plan *p = r->config->plan;
    bool ok = remote_lock(r) && channel_send(&r->channel, FRAME_TRANSFER, x, sizeof *x, &r->fault);
    for (int i = blocks.first; ok && x->is_inward && i < blocks.end; i++) {
        size_t size = transfer_bytes(x, p, (block_range){i, i + 1});
        ok = size == 0 || channel_send(&r->channel, FRAME_STATE, bytes, size, &r->fault);
        bytes += size;
    }
    if (ok)
        r->steps[r->n_submitted++ % DEVICE_MAX_STEPS] =
            (struct remote_step){.rows = bytes,
                                 .state = bytes,
                                 .n_state_bytes = x->is_inward ? 0 : transfer_bytes(x, p, blocks)};
    return remote_unlock(r, ok, err);
}

static arrival remote_collect(device *d, bool wait, infer_error *err) {
    remote *r = (remote *)d;
    bool ok = remote_lock(r) && (wait || remote_drain(&r->channel, &r->fault));
    while (ok && wait && r->n_collected == r->n_answered) ok = remote_receive(r, INFINITY);
    bool is_here = r->n_collected < r->n_answered;
    if (is_here) r->n_collected++;
    if (!remote_unlock(r, ok, err)) return ARRIVAL_FAILED;
    return is_here ? ARRIVAL_HERE : ARRIVAL_PENDING;
}

static void remote_abandon(device *d) {
    remote *r = (remote *)d;
    bool ok = remote_lock(r);
    for (uint64_t i = r->n_answered; i < r->n_submitted; i++)
        while (ok && r->steps[i % DEVICE_MAX_STEPS].n_state_bytes > 0)
            ok = remote_receive(r, INFINITY);
    remote_unlock(r, ok, NULL);
}

static bool remote_revive(device *d, const monitor *m, infer_error *err) {
    remote *r = (remote *)d;
    bool ok = remote_lock(r) && remote_drain(&r->channel, &r->fault);
    while (ok && r->n_answered < r->n_submitted) ok = remote_receive(r, INFINITY);
    r->n_collected = r->n_answered;
    if (remote_unlock(r, ok, NULL)) return true;
    return remote_reconnect(r, err) && remote_reload(&r, 1, m, err);
}

static void remote_free(device *d) {
    remote *r = (remote *)d;
    wakeup_signal(&r->wakeup);
    pthread_join(r->heartbeat_thread, NULL);
    remote_hang_up(r);
    wakeup_close(&r->wakeup);
    pthread_mutex_destroy(&r->lock);
}

remote *remote_new(const remote_config *config, const char *address, arena *a, infer_error *err) {
    remote *r = arena_alloc(a, 1, sizeof *r, err);
    if (!r) return NULL;
    *r = (remote){.config = config, .address = address, .lock = PTHREAD_MUTEX_INITIALIZER};
    r->device = (device){
        .open_session = remote_open_session,
        .close_session = remote_close_session,
        .submit = remote_submit,
        .transfer_state = remote_transfer_state,
        .collect = remote_collect,
        .revive = remote_revive,
        .abandon = remote_abandon,
        .free = remote_free,
    };
    remote_hang_up(r);
    if (machine_random(&r->client, sizeof r->client, err) && wakeup_open(&r->wakeup, err) &&
        thread_start(&r->heartbeat_thread, remote_heartbeat_main, r, err))
        return r;
    wakeup_close(&r->wakeup);
    return NULL;
}
