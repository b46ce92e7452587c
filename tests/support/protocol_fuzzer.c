#include "protocol_fuzzer.h"

#define FUZZ_MODEL HYBRID_MODEL

fuzz_state fuzz;

static ptrdiff_t fuzz_send(transport *t, const infer_bytes *pieces, int n, infer_error *err) {
    (void)t, (void)err;
    size_t size = 0;
    for (int i = 0; i < n; i++) size += pieces[i].size;
    return (ptrdiff_t)size;
}

static ptrdiff_t fuzz_receive(transport *t, void *to, size_t size, infer_error *err) {
    (void)t;
    size = min_u64(min_u64(size, fuzz.piece), fuzz.script.size - fuzz.script.pos);
    if (size == 0) return error_set(err, INFER_ERROR_NETWORK, "the script is over"), -1;
    memcpy(to, reader_take(&fuzz.script, size), size);
    return (ptrdiff_t)size;
}

static int fuzz_wait(transport *t, int events, double seconds) {
    (void)t, (void)seconds;
    return events;
}

static void fuzz_cut(transport *t) { (void)t; }

static transport fuzz_transport = {fuzz_send, fuzz_receive, fuzz_wait, fuzz_cut};
static const logger fuzz_log = {0};

void fuzz_add(buffer *b, frame_type type, const void *prefix, size_t prefix_size, const void *rest,
              size_t rest_size) {
    buffer_add(b, &(frame){(uint32_t)(prefix_size + rest_size), type}, sizeof(frame));
    if (prefix_size) buffer_add(b, prefix, prefix_size);
    if (rest_size) buffer_add(b, rest, rest_size);
}

static void fuzz_add_load(buffer *b, bool is_shard) {
    const manifest *o = &fuzz.config.manifest;
    wire_load load = {1 << 24,
                      .first_layer = !is_shard,
                      .n_layers = (uint32_t)fuzz.net.n_layers - !is_shard,
                      16,
                      4,
                      .key_format = FORMAT_F16,
                      .value_format = FORMAT_F16,
                      .is_shard = is_shard};
    fuzz_add(b, FRAME_MODEL, &(wire_model){o->fingerprint, 0, 1, 0}, sizeof(wire_model), o->bytes,
             o->size);
    if (is_shard)
        fuzz_add(b, FRAME_RENDEZVOUS, &(wire_rendezvous){.rank = 1, .n_ranks = 2},
                 sizeof(wire_rendezvous), NULL, 0);
    fuzz_add(b, FRAME_LOAD, &load, sizeof load, NULL, 0);
}

void fuzz_add_step(buffer *b, step_span span) {
    static const float zeros[1024];
    uint32_t prefix[1 + sizeof span / sizeof(uint32_t)] = {1};
    memcpy(prefix + 1, &span, sizeof span);
    size_t n_floats = (size_t)min_int(max_int(span.n_rows, 0), 5) * (size_t)fuzz.net.n_embd;
    fuzz_add(b, FRAME_STEP, prefix, sizeof prefix, zeros, n_floats * sizeof(float));
}

buffer fuzz_seed(fuzz_reader which) {
    static const float zeros[1024];
    const wire_hello hello = {PROTOCOL_MAGIC, PROTOCOL_VERSION, .timeout_ms = 1000};
    buffer b = {0};
    buffer_add(&b, (uint8_t[]){(uint8_t)which, 0}, 2);
    if (which == FUZZ_LISTENER || which == FUZZ_GREETING_COORDINATOR) {
        fuzz_add(&b, FRAME_HELLO, &hello, sizeof hello, NULL, 0);
        fuzz_add(&b, FRAME_PROOF, zeros, SHA256_BYTES, NULL, 0);
    } else if (which == FUZZ_NEW_WORKER) {
        fuzz_add(&b, FRAME_PING, zeros, 9, NULL, 0);
        fuzz_add_load(&b, false);
        fuzz_add(&b, FRAME_WEIGHTS, zeros, (size_t)fuzz.net.n_embd * sizeof(float), NULL, 0);
    } else if (which == FUZZ_LOADED_WORKER) {
        fuzz_add(&b, FRAME_OPEN, &(wire_open){1, 8}, sizeof(wire_open), NULL, 0);
        fuzz_add_step(&b, (step_span){1, 0, 3, 1, 2, false, 0, 0, 0});
        fuzz_add(&b, FRAME_HEARTBEAT, NULL, 0, NULL, 0);
        fuzz_add_step(&b, (step_span){1, 2, 1, 1, -1, true, 0, 0, 0});
        fuzz_add(&b, FRAME_TRANSFER, &(state_transfer){1, TRANSFER_PAGE, 0, 3, false, false},
                 sizeof(state_transfer), NULL, 0);
        fuzz_add(&b, FRAME_TRANSFER, &(state_transfer){1, TRANSFER_CHECKPOINT, 2, 2, false, false},
                 sizeof(state_transfer), NULL, 0);
        fuzz_add(&b, FRAME_CLOSE, &(int32_t){1}, sizeof(int32_t), NULL, 0);
    } else if (which == FUZZ_RANK) {
        fuzz_add(&b, FRAME_OPEN, &(wire_open){1, 8}, sizeof(wire_open), NULL, 0);
        fuzz_add_step(&b, (step_span){1, 0, 1, 1, -1, false, 0, 0, 0});
        for (uint32_t i = 1; i < (uint32_t)fuzz.net.n_blocks - 1; i++)
            fuzz_add(&b, FRAME_SUM, &(wire_sum){i, 1, 0}, sizeof(wire_sum), zeros,
                     (size_t)fuzz.net.n_embd / GROUP * sizeof(sum_group));
        fuzz_add(&b, FRAME_TRANSFER, &(state_transfer){1, TRANSFER_LIVE, 1, 1, false, false},
                 sizeof(state_transfer), NULL, 0);
    } else if (which == FUZZ_LOADING_COORDINATOR) {
        fuzz_add(&b, FRAME_WANT, &(uint32_t){3}, sizeof(uint32_t), NULL, 0);
        fuzz_add(&b, FRAME_CHECK, &(wire_check){4, 0}, sizeof(wire_check), NULL, 0);
        fuzz_add(&b, FRAME_PROGRESS, &(wire_progress){1, 2}, sizeof(wire_progress), NULL, 0);
        fuzz_add(&b, FRAME_ERROR, &(uint32_t){INFER_ERROR_NETWORK}, 4, "the script is over", 18);
    } else {
        fuzz_add(&b, FRAME_ROWS, zeros, (size_t)fuzz.net.n_embd * sizeof(float), NULL, 0);
    }
    return b;
}

static worker_connection fuzz_connection(const infer_worker_options *options) {
    channel_open(&fuzz.channel, &fuzz_transport, 1000);
    cpu_config cpu = {.kernels = scalar_kernels(), .n_threads = 1, .n_threads_batch = 1};
    return (worker_connection){.options = options,
                               .log = &fuzz_log,
                               .name = "the fuzzer",
                               .channel = &fuzz.channel,
                               .config = {.cpu = cpu, .log = &fuzz_log}};
}

static void fuzz_play(const void *script, size_t size, size_t piece) {
    fuzz.script = (reader){script, .size = size};
    fuzz.piece = piece ? piece : SIZE_MAX;
}

// With the worker's own file, loading needs no weights from the script, only heartbeats.
static ptrdiff_t fuzz_receive_patiently(transport *t, void *to, size_t size, infer_error *err) {
    bool is_loading = fuzz.script.pos == fuzz.script.size && !fuzz.loading->device;
    return is_loading ? 0 : fuzz_receive(t, to, size, err);
}

void fuzz_start(void) {
    static const infer_worker_options with_file = {.model_path = FUZZ_MODEL,
                                                   .memory_limit = 1 << 24};
    static uint8_t scratch[PROTOCOL_CHUNK];
    infer_error error;
    fuzz.config = (remote_config){&fuzz.plan, .key = "", 1000, 1, scratch, &fuzz_log};
    bool ok = gguf_open(&fuzz.gguf, &(gguf_source){.path = FUZZ_MODEL}, &fuzz.arena, &error) &&
              network_load(&fuzz.net, &fuzz.gguf, &fuzz.arena, &error) &&
              plan_build(&fuzz.plan, &fuzz.net, &fuzz.arena, &error) &&
              manifest_make(&fuzz.config.manifest, &fuzz.gguf, &fuzz.arena, &error);
    fuzz.remote =
        model_expect(ok ? remote_new(&fuzz.config, "", &fuzz.arena, &error) : NULL, &error);
    for (int i = 0; i < 2; i++) {
        buffer b = {0};
        fuzz_add_load(&b, i);
        for (const gguf_tensor *t = fuzz.gguf.tensors; t < fuzz.gguf.tensors + fuzz.gguf.n_tensors;
             t++) {
            uint64_t checksum = 0;
            weight_cache_add_to_checksum(&checksum, t->file, t->offset, t->size, scratch, NULL);
            fuzz_add(&b, FRAME_CHECKSUM, &checksum, sizeof checksum, NULL, 0);
        }
        fuzz_play(b.data, b.size, 0);
        *(fuzz.loading = &fuzz.loaded[i]) = fuzz_connection(&with_file);
        fuzz_transport.receive = fuzz_receive_patiently;
        connection_serve(fuzz.loading, &error);
        fuzz_transport.receive = fuzz_receive;
        model_expect(fuzz.loading->device, &error);
        buffer_free(&b);
    }
}

static void fuzz_listener(infer_error *error) {
    static listener d = {.key = "", .log = &fuzz_log};
    client *c = d.clients;
    *c = (client){CLIENT_GREETING, .deadline = INFINITY};
    channel_open(&c->channel, &fuzz_transport, 1000);
    while (c->state == CLIENT_GREETING || c->state == CLIENT_PROVING) listener_poll_client(&d, c);
    if (c->state != CLIENT_ABSENT) abort(); // no script can know the nonce
    error_set(error, INFER_ERROR_AUTHENTICATION, "refused");
}

static void fuzz_loaded_worker(worker_connection *v, infer_error *error) {
    channel_open(&fuzz.channel, &fuzz_transport, 1000);
    connection_serve(v, error);
    buffer b = {0};
    for (const connection_session *s = (connection_session *)v->sessions; s;
         s = (connection_session *)s->link.next)
        fuzz_add(&b, FRAME_CLOSE, &s->link.id, sizeof s->link.id, NULL, 0);
    fuzz_play(b.data, b.size, 0);
    channel_open(&fuzz.channel, &fuzz_transport, 1000);
    connection_serve(v, &(infer_error){0});
    buffer_free(&b);
}

static void fuzz_coordinator(fuzz_reader which, infer_error *error) {
    remote *r = fuzz.remote;
    device *d = &r->device;
    remote_lock(r);
    if (which == FUZZ_GREETING_COORDINATOR) {
        if (remote_unlock(r, remote_authenticate(r, &fuzz_transport, true), error)) abort();
        return;
    }
    remote_attach(r, &fuzz_transport);
    remote_unlock(r, true, NULL);
    float *rows = check_alloc((size_t)fuzz.net.n_embd, sizeof *rows);
    step s = {&(step_span){1, 0, 1, 1, -1, false, 0, 0, 0}, 1, 1, 1, .residual = rows};
    if (which == FUZZ_LOADING_COORDINATOR
            ? remote_begin_load(r, error) && remote_finish_load(r, &(monitor){0}, error)
            : d->submit(d, &s, (block_range){1, 3}, error) &&
                  d->collect(d, true, error) == ARRIVAL_HERE)
        remote_check(r, error);
    remote_hang_up(r);
    free(rows);
}

infer_error fuzz_one(const uint8_t *data, size_t size) {
    static const infer_worker_options streaming = {.memory_limit = 1 << 24};
    infer_error error = {0};
    if (size < 2) return (infer_error){INFER_ERROR_ARGUMENT, "too short"};
    fuzz_reader which = data[0] % N_FUZZ_READERS;
    fuzz_play(data + 2, size - 2, data[1]);
    if (which == FUZZ_LISTENER) fuzz_listener(&error);
    if (which == FUZZ_LOADED_WORKER || which == FUZZ_RANK)
        fuzz_loaded_worker(&fuzz.loaded[which == FUZZ_RANK], &error);
    if (which >= FUZZ_GREETING_COORDINATOR && which <= FUZZ_STEPPING_COORDINATOR)
        fuzz_coordinator(which, &error);
    if (which == FUZZ_NEW_WORKER) {
        worker_connection v = fuzz_connection(&streaming);
        connection_serve(&v, &error);
        connection_free(&v);
    }
    return error;
}
