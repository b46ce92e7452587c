// worker_load.c: a worker learns of a model, offers what it has, and loads the part it is given.
#include "cluster/worker_connection.h"
#include "model/manifest.h"

// Only the tensors come from the worker's own file. The metadata stays the coordinator's, which may
// have overrides.
static bool connection_open_own_copy(worker_connection *conn, uint64_t fingerprint,
                                     infer_error *err) {
    const gguf sent = conn->gguf;
    if (!gguf_open(&conn->gguf, &(gguf_source){.path = conn->options->model_path}, &conn->arena,
                   err))
        return false;
    conn->gguf.values = sent.values;
    conn->gguf.n_values = sent.n_values;
    manifest own;
    if (!manifest_make(&own, &conn->gguf, &conn->arena, err)) return false;
    if (own.fingerprint != fingerprint)
        return FAIL(err, INFER_ERROR_FORMAT,
                    "its model file has other weights or shapes than the first machine's; copy the "
                    "same file there, or start it with none");
    return !conn->options->mmap || gguf_map(&conn->gguf, err);
}

bool connection_offer(worker_connection *conn, frame f, infer_error *err) {
    const infer_worker_options *o = conn->options;
    wire_model model;
    size_t size = f.size - sizeof model;
    uint8_t *header = arena_reserve(&conn->arena, size + 1, 1, err);
    if (!header || !channel_read(conn->channel, &model, sizeof model, err) ||
        !channel_read(conn->channel, header, size, err))
        return false;
    const weight_cache cache = {.folder = o->weight_cache,
                                .cache_key = model.cache_key,
                                .limit = o->weight_cache_limit,
                                .revision = model.revision};
    conn->history = (load_history){
        .cache = cache, .memory = conn->history_memory, .worker_number = model.worker_number};
    conn->shared_history = conn->history;
    conn->shared_history.cache.cache_key = model.fingerprint;
    conn->weight_fetch = (weight_fetch){.channel = conn->channel,
                                        .cache = cache,
                                        .log = conn->log,
                                        .scratch = conn->scratch,
                                        .memory = {.allocator = conn->arena.allocator}};
    if (!gguf_adopt_header(&conn->gguf, header, size, false, &conn->arena, err)) return false;
    if (o->model_path) {
        if (!connection_open_own_copy(conn, model.fingerprint, err)) return false;
    } else {
        if (!gguf_sort_tensors(&conn->gguf, err)) return false;
        weight_fetch_attach(&conn->weight_fetch, &conn->gguf);
    }
    const char *const cache_types[2] = {0}; // they come only with LOAD
    if (!o->device) gpu_trial(&conn->config, &conn->gguf, cache_types, o->gpu_verdict_folder);
    conn->resources = node_find_resources(&conn->config, o->memory_limit);
    conn->resources.has_file = o->model_path != NULL;
    conn->resources.maps_file = o->mmap;
    wire_offer offer = protocol_make_offer(&conn->resources);
    load_history_read(&conn->history, LOAD_HISTORY_LAYERS, &offer.last_load,
                      sizeof offer.last_load);
    load_history_read(&conn->shared_history, LOAD_HISTORY_SPLIT, &offer.last_split,
                      sizeof offer.last_split);
    return channel_send(conn->channel, FRAME_OFFER, &offer, sizeof offer, err);
}

bool connection_remember_split(worker_connection *conn, infer_error *err) {
    split_history choice;
    if (!channel_read(conn->channel, &choice, sizeof choice, err)) return false;
    load_history_write(&conn->shared_history, LOAD_HISTORY_SPLIT, &choice, sizeof choice);
    return channel_send(conn->channel, FRAME_DONE, NULL, 0, err);
}

bool connection_calibrate(worker_connection *conn, frame f, infer_error *err) {
    calibration_request wanted;
    node_speed times;
    if (!channel_read(conn->channel, &wanted, sizeof wanted, err)) return false;
    bool ok = wanted.n_bytes <=
              min_u64(CALIBRATION_MAX_BYTES, machine_free_bytes(conn->resources.pools) / 4);
    for (int i = 0; i < COUNT_OF(wanted.formats); i++) ok = ok && format_find(wanted.formats[i]);
    if (!ok) return protocol_unexpected(f, err);
    return calibration_run(&conn->calibration, &conn->config, wanted, &times, err) &&
           channel_send(conn->channel, FRAME_SPEED, &times, sizeof times, err);
}

static bool connection_set_draft_inputs(network *net, const network_draft_inputs *t,
                                        infer_error *err) {
    bool ok = t->n_tentative <= INFER_MAX_DRAFT && t->keeps_rows <= 1 &&
              t->n_taps <= NETWORK_MAX_TAPS * t->keeps_rows &&
              (t->n_taps == 0 || net->n_embd % GROUP == 0);
    for (int i = 1; ok && i < t->n_taps; i++) ok = t->taps[i] > t->taps[i - 1];
    ok = ok &&
         (t->n_taps == 0 || t->taps[t->n_taps - 1] <= network_count_visits(net, net->n_blocks));
    net->draft_inputs = *t;
    return ok || FAIL(err, INFER_ERROR_ARGUMENT, "it cannot serve the drafter that was described");
}

static bool connection_cut_shard(worker_connection *conn, bool *owned, infer_error *err) {
    const mesh *links = &conn->tp_rank.mesh;
    if (!shard_cut(&conn->net, links->own, links->n_ranks, owned, &conn->arena, err)) return false;
    if (conn->options->model_path) return true;
    return weight_fetch_attach_shard(&conn->weight_fetch, &conn->net, links->own, links->n_ranks,
                                     &conn->arena, err);
}

static const char *connection_cache_type(uint16_t id) {
    if (id == WIRE_CACHE_I16) return "i16";
    return format_find(id) ? format_find(id)->name : "";
}

static bool connection_plan(worker_connection *conn, const wire_load *load, infer_error *err) {
    const network *net = &conn->net;
    bool *owned = arena_alloc(&conn->arena, NETWORK_MAX_BLOCKS, sizeof *owned, err);
    if (!owned || !network_load(&conn->net, &conn->gguf, &conn->arena, err)) return false;
    if (net->is_encoder) return FAIL(err, INFER_ERROR_UNSUPPORTED, "a worker runs no encoder");
    if (!network_set_cache(&conn->net, connection_cache_type(load->key_format),
                           connection_cache_type(load->value_format), err))
        return false;
    if (!connection_set_draft_inputs(&conn->net, &load->draft_inputs, err)) return false;
    if (load->is_shard && !connection_cut_shard(conn, owned, err)) return false;
    if (!plan_build(&conn->plan, net, &conn->arena, err)) return false;
    uint64_t step_bytes = (uint64_t)load->n_batch * (uint64_t)conn->plan.carried * sizeof(float);
    if (load->n_layers == 0 || (load->is_shard && load->n_layers != (uint32_t)net->n_layers) ||
        (uint64_t)load->first_layer + load->n_layers > (uint64_t)net->n_layers ||
        load->n_ctx == 0 || load->n_ctx > MAX_CONTEXT || load->n_batch == 0 ||
        load->n_batch > DEVICE_MAX_BATCH || step_bytes > INT32_MAX)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "it cannot run %" PRIu32 " layers from %" PRIu32 " with a context of %" PRIu32
                    " and a batch of %" PRIu32,
                    load->n_layers, load->first_layer, load->n_ctx, load->n_batch);
    int first = (int)load->first_layer, n_layers = (int)load->n_layers;
    if (!load->is_shard) node_mark_layers(owned, net, first, n_layers, false);
    conn->blocks =
        (block_range){network_layer_start(net, first), network_layer_start(net, first + n_layers)};
    conn->config.cpu.plan = &conn->plan;
    conn->config.cpu.blocks = owned;
    conn->config.cpu.n_ctx = (int)load->n_ctx;
    conn->config.cpu.n_batch = (int)load->n_batch;
    conn->config.cpu.mapped = conn->resources.maps_file;
    conn->config.fit = (gpu_fit){load->n_evicted, load->n_expert_slots};

    const memory_need need = memory_of_worker(&conn->config, conn->resources.has_file,
                                              cluster_worker_overhead(&conn->plan));
    const memory_used needed = memory_total(need, 1);
    conn->memory_used = memory_total(need, 0);
    conn->memory_limit = min_u64(load->memory_limit, machine_free_bytes(conn->resources.pools));
    if (needed.gpu > (double)conn->config.gpu.free_bytes)
        return FAIL(err, INFER_ERROR_MEMORY,
                    "its %d layers need %.1f MiB of its GPU, which has %.1f MiB", n_layers,
                    needed.gpu / (1 << 20), in_mib(conn->config.gpu.free_bytes));
    return connection_has_room(conn, needed) ||
           FAIL(err, INFER_ERROR_MEMORY, "its %d layers need %.1f MiB, and it has %.1f MiB",
                n_layers, memory_on_host(needed, &conn->config.gpu) / (1 << 20),
                in_mib(conn->memory_limit));
}

// The load's progress hook. It also reads the coordinator's heartbeats, to notice if they stop.
static void connection_report(void *user, uint64_t done, uint64_t total) {
    worker_connection *conn = user;
    frame f;
    if (conn->options->progress) conn->options->progress(conn->options->user, NULL, done, total);
    if (channel_await(conn->channel, &f, 0, &conn->fault) == ARRIVAL_HERE)
        protocol_unexpected(f, &conn->fault);
    if (!conn->fault.code)
        channel_send(conn->channel, FRAME_PROGRESS, &(wire_progress){done, total},
                     sizeof(wire_progress), &conn->fault);
}

static bool connection_has_failed(void *user) {
    return ((worker_connection *)user)->fault.code != INFER_OK;
}

// Compares every tensor of the worker's own file with the coordinator's, unless neither file has
// changed since the last comparison.
static bool connection_check_own_copy(worker_connection *conn, infer_error *err) {
    const uint64_t revisions[2] = {gguf_revision(&conn->gguf), conn->history.cache.revision};
    uint64_t checked[2];
    load_history_read(&conn->history, LOAD_HISTORY_FILE_CHECK, checked, sizeof checked);
    if (memcmp(checked, revisions, sizeof checked) == 0) return true;
    log_line(conn->log, INFER_LOG_NOTICE, "comparing %s with the first machine's copy, this once",
             conn->options->model_path);
    for (int i = 0; i < conn->gguf.n_tensors; i++)
        if (!weight_fetch_compare_tensor(&conn->weight_fetch, &conn->gguf, i, err)) return false;
    load_history_write(&conn->history, LOAD_HISTORY_FILE_CHECK, revisions, sizeof revisions);
    return true;
}

static bool connection_read_weights(worker_connection *conn, const wire_load *load,
                                    infer_error *err) {
    weight_fetch *fetch = &conn->weight_fetch;
    if (!weight_fetch_expect(fetch, &conn->net, conn->config.cpu.blocks, &conn->arena, err))
        return false;
    if (conn->options->model_path && !connection_check_own_copy(conn, err)) return false;
    if (load->n_machines)
        load_history_write(&conn->history, LOAD_HISTORY_LAYERS, load, sizeof *load);
    conn->device = node_device_new(&conn->config,
                                   &(monitor){conn, connection_report, connection_has_failed}, err);
    weight_fetch_release(fetch);
    if (conn->fault.code) *err = conn->fault;
    if (!conn->device || conn->fault.code) return false;
    memory_need device_need = memory_of_device(&conn->config);
    offload_explain(&conn->config, "this worker");
    char part[48] = "";
    if (load->is_shard)
        snprintf(part, sizeof part, "part %" PRIu32 " of %" PRIu32 " of ",
                 conn->rendezvous.rank + 1, conn->rendezvous.n_ranks);
    log_line(conn->log, INFER_LOG_NOTICE,
             "running %slayers %" PRIu32 "-%" PRIu32
             " for %s on %s: %.1f MiB of weights, %.1f MiB received",
             part, load->first_layer, load->first_layer + load->n_layers - 1, conn->name,
             device_need.gpu.weights ? conn->config.gpu.name : "the CPU",
             in_mib(device_need.host.weights + device_need.gpu.weights), in_mib(fetch->n_received));
    if (fetch->cache.folder && fetch->n_not_kept > 0)
        log_line(
            conn->log, INFER_LOG_WARNING,
            "%.1f MiB did not fit the weight cache or its disk, and will be sent at each start",
            in_mib(fetch->n_not_kept));
    return true;
}

static bool connection_start_rank(worker_connection *conn, infer_error *err) {
    tp_rank *r = &conn->tp_rank;
    r->plan = &conn->plan;
    r->owned = conn->config.cpu.blocks;
    r->device = conn->device;
    // Sending logits may block for long, while the coordinator computes or reads other ranks'
    // logits.
    conn->channel->drain = channel_skip_beats;
    if (!tp_rank_start(r, conn->config.cpu.n_batch, &conn->arena, err)) return false;
    conn->residual = r->rows;
    return true;
}

bool connection_load(worker_connection *conn, infer_error *err) {
    wire_load load;
    calibration_close(&conn->calibration);
    if (!channel_read(conn->channel, &load, sizeof load, err) || !connection_plan(conn, &load, err))
        return false;
    conn->spans = arena_reserve(&conn->arena, load.n_batch, sizeof *conn->spans, err);
    conn->residual = arena_reserve(&conn->arena, load.is_shard ? 0 : load.n_batch,
                                   (size_t)conn->plan.carried * sizeof(float), err);
    conn->state = arena_reserve(&conn->arena,
                                memory_of_transfer(&conn->plan, conn->config.cpu.blocks), 1, err);
    if (!conn->spans || !conn->residual || !conn->state) return false;
    if (!connection_read_weights(conn, &load, err)) return false;
    if (load.is_shard && !connection_start_rank(conn, err)) return false;
    return channel_send(conn->channel, FRAME_DONE, NULL, 0, err);
}
