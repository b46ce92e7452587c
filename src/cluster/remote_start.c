// remote_start.c: takes a worker from an address to a device with its weights loaded.
#include "cluster/remote.h"
#include "os/os.h"

enum { REMOTE_PINGS = 4, REMOTE_PING_BYTES = 128 << 10, REMOTE_PRECISE_ROUNDS = 16 };

// The hooks are polled this often while a worker loads.
#define REMOTE_REPORT_SECONDS 0.1

static bool remote_check_keys(const handshake *h, bool is_loopback, infer_error *err) {
    if (h->worker.has_key && !h->coordinator.has_key)
        return FAIL(err, INFER_ERROR_AUTHENTICATION, "it needs a key, and none is set here");
    if (h->worker.has_key || (!h->coordinator.has_key && is_loopback)) return true;
    return FAIL(err, INFER_ERROR_AUTHENTICATION, "it has no key, %s",
                h->coordinator.has_key ? "but one is set here; start it with the same one"
                                       : "which only loopback allows");
}

bool remote_handshake(channel *c, const char *key, uint64_t client_id, int rank_index,
                      bool is_loopback, infer_error *err) {
    handshake h;
    uint8_t payload[PROTOCOL_MAX_HELLO], proof[SHA256_BYTES];
    frame f;
    if (!protocol_make_hello(&h.coordinator, key, err)) return false;
    h.coordinator.timeout_ms = (uint32_t)thread_milliseconds(c->timeout);
    h.coordinator.client = client_id;
    h.coordinator.rank = (uint16_t)rank_index;
    if (!channel_send(c, FRAME_HELLO, &h.coordinator, sizeof h.coordinator, err) ||
        channel_await(c, &f, INFINITY, err) != ARRIVAL_HERE)
        return false;
    if (f.type != FRAME_HELLO) return protocol_unexpected(f, err);
    if (!channel_read(c, payload, f.size, err) ||
        !protocol_read_hello(&h.worker, payload, f.size, err) ||
        !remote_check_keys(&h, is_loopback, err))
        return false;
    protocol_prove(proof, &h, key, false);
    return channel_send(c, FRAME_PROOF, proof, sizeof proof, err) &&
           channel_expect(c, FRAME_PROOF, proof, sizeof proof, err) &&
           protocol_verify(proof, &h, key, true, err);
}

// Returns the seconds of the quickest of a few pings with this payload size, or 0 on failure.
static double remote_ping(remote *r, size_t size) {
    double best = INFINITY;
    memset(r->config->scratch, 0, size);
    for (int i = 0; i < REMOTE_PINGS; i++) {
        double began = thread_seconds();
        if (!remote_ask(r, FRAME_PING, r->config->scratch, size)) return 0;
        best = fmin(best, fmax(thread_seconds() - began, 1e-9));
    }
    return best;
}

// Keeps the best figures of `n_rounds`, or of as many as a second allows.
static bool remote_measure(remote *r, int n_rounds) {
    size_t size = REMOTE_PING_BYTES / (size_t)r->config->n_workers;
    double empty = INFINITY, loaded = INFINITY, deadline = thread_seconds() + 1;
    for (int i = 0; i < n_rounds && loaded > 0 && (i == 0 || thread_seconds() < deadline); i++) {
        empty = fmin(empty, remote_ping(r, 0));
        loaded = empty > 0 ? fmin(loaded, remote_ping(r, size)) : 0;
    }
    r->round_trip = empty;
    r->link_rate = (double)size / fmax(loaded - empty, 1e-6);
    return loaded > 0;
}

bool remote_measure_again(remote *r, infer_error *err) {
    return remote_unlock(r, remote_lock(r) && remote_measure(r, REMOTE_PRECISE_ROUNDS), err);
}

static void remote_clean_name(char *name, size_t capacity) {
    for (name[capacity - 1] = 0; *name; name++)
        if (*name < ' ' || *name > '~') *name = '?';
}

static bool remote_describe(remote *r, infer_error *err) {
    const manifest *m = &r->config->manifest;
    wire_model model = {m->fingerprint, r->config->cache_key, r->worker_number,
                        r->config->revision};
    const infer_bytes pieces[] = {{&model, sizeof model}, {m->bytes, m->size}};
    if (!channel_send_pieces(&r->channel, FRAME_MODEL, pieces, COUNT_OF(pieces), err) ||
        !channel_expect(&r->channel, FRAME_OFFER, &r->offer, sizeof r->offer, err))
        return false;
    remote_clean_name(r->offer.gpu.name, sizeof r->offer.gpu.name);
    remote_clean_name(r->offer.isa, sizeof r->offer.isa);
    bool is_valid = r->offer.gpu.own <= r->offer.gpu.free_bytes && r->offer.n_threads > 0 &&
                    r->offer.n_threads <= POOL_MAX_THREADS;
    return is_valid || protocol_unexpected((frame){sizeof r->offer, FRAME_OFFER}, err);
}

void remote_attach(remote *r, transport *t) {
    channel_open(&r->channel, t, r->config->timeout);
    r->channel.drain = remote_drain;
    r->fault.code = INFER_OK;
    r->n_submitted = r->n_answered = r->n_collected = 0;
    r->is_loading = r->is_answer_due = r->is_timing = false;
    r->device.n_starts++;
    r->device.has_hung_up = false;
}

bool remote_authenticate(remote *r, transport *t, bool is_loopback) {
    remote_attach(r, t);
    return remote_handshake(&r->channel, r->config->key, r->client, 0, is_loopback, &r->fault) &&
           remote_measure(r, 1);
}

bool remote_connect(remote *r, infer_error *err) {
    remote_lock(r);
    bool ok;
    if (r->given) // a host's transport cannot be opened a second time
        ok = r->device.n_starts == 0 && remote_authenticate(r, r->given, true);
    else
        ok = tcp_connect(&r->socket, r->address, r->config->timeout, &r->fault) &&
             remote_authenticate(r, &r->socket.transport, r->socket.is_loopback);
    return remote_unlock(r, ok, err);
}

bool remote_get_offer(remote *r, infer_error *err) {
    return remote_unlock(r, remote_lock(r) && remote_describe(r, &r->fault), err);
}

bool remote_begin_calibration(remote *r, calibration_request wanted, infer_error *err) {
    bool ok = remote_lock(r);
    r->is_timing = true;
    ok = ok && channel_send(&r->channel, FRAME_CALIBRATE, &wanted, sizeof wanted, &r->fault);
    return remote_unlock(r, ok, err);
}

static bool remote_is_sound_speed(node_speed s) {
    return s.read_rate > 0 && s.multiply_adds > 0 && s.hand_off_seconds >= 0 &&
           s.block_seconds >= 0 &&
           isfinite(s.read_rate + s.multiply_adds + s.hand_off_seconds + s.block_seconds);
}

bool remote_finish_calibration(remote *r, node_speed *speed, infer_error *err) {
    bool ok = remote_lock(r);
    while (ok && r->is_timing) ok = remote_receive(r, INFINITY);
    *speed = r->speed;
    if (ok && !remote_is_sound_speed(*speed))
        ok = protocol_unexpected((frame){sizeof *speed, FRAME_SPEED}, &r->fault);
    return remote_unlock(r, ok, err);
}

bool remote_begin_load(remote *r, infer_error *err) {
    bool ok = remote_lock(r);
    r->is_loading = r->is_answer_due = true;
    r->progress = (wire_progress){0, 0};
    r->wanted = -1;
    ok = ok && channel_send(&r->channel, FRAME_LOAD, &r->load, sizeof r->load, &r->fault);
    return remote_unlock(r, ok, err);
}

// Sends the chunk at `*at` of the wanted tensor, or adds it to the checksum that is wanted. A file
// that has changed must not reach the cache.
static bool remote_send_chunk(remote *r, uint64_t *at, infer_error *err) {
    const gguf *g = r->config->plan->net->gguf;
    const weight *w =
        r->wanted < g->n_tensors ? NULL : &r->shard->weights[r->wanted - g->n_tensors];
    const gguf_tensor *t = w ? w->tensor : &g->tensors[r->wanted];
    const uint64_t total = w ? weight_bytes(w) : t->size;
    size_t size = (size_t)min_u64(total - *at, PROTOCOL_CHUNK);
    if (w && !weight_read_bytes(w, r->config->scratch, *at, size, err)) return false;
    bool ok = w || file_read(t->file, r->config->scratch, t->offset + *at, size, err);
    if (ok && file_has_changed(t->file))
        ok = FAIL(err, INFER_ERROR_SYSTEM, "it has changed since the model was loaded");
    if (!ok) {
        error_prefix(err, t->file->name);
        return false;
    }
    *at = (*at + size) % total;
    if (*at == 0) r->wanted = -1;
    if (!r->wants_checksum)
        return channel_send(&r->channel, FRAME_WEIGHTS, r->config->scratch, size, err);
    r->checksum = hash_checksum(r->checksum, r->config->scratch, size);
    channel_beat(&r->channel, r->config->timeout / CHANNEL_BEATS);
    return *at > 0 ||
           channel_send(&r->channel, FRAME_CHECKSUM, &r->checksum, sizeof r->checksum, err);
}

bool remote_finish_load(remote *r, const monitor *m, infer_error *err) {
    uint64_t at = 0, done = 0;
    for (;;) {
        bool ok = remote_lock(r);
        if (ok && r->is_loading)
            ok = r->wanted >= 0 ? remote_send_chunk(r, &at, &r->fault)
                                : remote_receive(r, REMOTE_REPORT_SECONDS);
        bool is_loading = r->is_loading;
        uint64_t total = max_u64(r->progress.total, 1);
        uint64_t reached = r->progress.done + (r->wants_checksum ? 0 : at);
        // Progress never goes back, and reaches the total only when the load is over.
        done = is_loading ? min_u64(max_u64(done, reached), total - 1) : total;
        if (!remote_unlock(r, ok, err)) return false;
        if (r->config->progress) r->config->progress(r->config->log->user, r->address, done, total);
        if (!monitor_report(&(monitor){.user = m->user, .cancel = m->cancel}, done, total, err))
            break;
        if (!is_loading) return true;
    }
    remote_hang_up(r);
    return false;
}

bool remote_reconnect(remote *r, infer_error *err) {
    bool had_gpu = r->offer.gpu.free_bytes > 0;
    if (!remote_connect(r, err) || !remote_get_offer(r, err)) return false;
    if (had_gpu && r->offer.gpu.free_bytes == 0)
        log_line(r->config->log, INFER_LOG_WARNING, "worker %s no longer has a GPU", r->address);
    return true;
}

bool remote_reload(remote *const *remotes, int n, const monitor *m, infer_error *err) {
    bool ok = true;
    for (int i = 0; ok && i < n; i++) {
        log_line(remotes[i]->config->log, INFER_LOG_NOTICE,
                 "worker %s is back; it will load its part, and each history is evaluated again",
                 remotes[i]->address);
        ok = remote_begin_load(remotes[i], err);
    }
    for (int i = 0; ok && i < n; i++) ok = remote_finish_load(remotes[i], m, err);
    if (ok) return true;
    // The parts fitted before, so a shortage of memory may pass: let the caller try again.
    if (err && err->code == INFER_ERROR_MEMORY) err->code = INFER_ERROR_NETWORK;
    return false;
}

#undef REMOTE_REPORT_SECONDS
