// worker_load.c: a worker learns of a model, offers what it has, and loads the part it is given.
#include "cluster/worker_connection.h"
#include "model/manifest.h"

static bool connection_open_own_copy(worker_connection *v, uint64_t fingerprint, infer_error *err) {
    manifest own;
    if (!gguf_open(&v->gguf, &(gguf_source){.path = v->options->model_path}, &v->arena, err) ||
        !manifest_make(&own, &v->gguf, &v->arena, err))
        return false;
    if (own.fingerprint != fingerprint)
        return FAIL(err, INFER_ERROR_FORMAT,
                    "its model file has other weights or shapes than the first machine's; copy the "
                    "same file there, or start it with none");
    return !v->options->mmap || gguf_map(&v->gguf, err);
}

bool connection_offer(worker_connection *v, frame f, infer_error *err) {
    const infer_worker_options *o = v->options;
    wire_model model;
    size_t size = f.size - sizeof model;
    uint8_t *header = arena_reserve(&v->arena, size + 1, 1, err);
    if (!header || !channel_read(v->channel, &model, sizeof model, err) ||
        !channel_read(v->channel, header, size, err))
        return false;
    const weight_cache cache = {.folder = o->weight_cache,
                                .cache_key = model.cache_key,
                                .limit = o->weight_cache_limit,
                                .revision = model.revision};
    v->notes = (notebook){.cache = cache, .memory = v->note_memory, .place = model.place};
    v->split_notes = v->notes;
    v->split_notes.cache.cache_key = model.fingerprint;
    v->weight_fetch = (weight_fetch){.channel = v->channel,
                                     .cache = cache,
                                     .log = v->log,
                                     .scratch = v->scratch,
                                     .memory = {.allocator = v->arena.allocator}};
    if (o->model_path) {
        if (!connection_open_own_copy(v, model.fingerprint, err)) return false;
    } else {
        if (!gguf_adopt_header(&v->gguf, header, size, false, &v->arena, err) ||
            !gguf_sort_tensors(&v->gguf, err))
            return false;
        weight_fetch_attach(&v->weight_fetch, &v->gguf);
    }
    v->resources = node_find_resources(&v->config, o->memory_limit);
    v->resources.has_file = o->model_path != NULL;
    v->resources.maps_file = o->mmap;
    wire_offer offer = protocol_make_offer(&v->resources);
    notes_read(&v->notes, NOTE_LAYERS, &offer.last_load, sizeof offer.last_load);
    notes_read(&v->split_notes, NOTE_CHOICE, &offer.last_split, sizeof offer.last_split);
    return channel_send(v->channel, FRAME_OFFER, &offer, sizeof offer, err);
}

bool connection_note_choice(worker_connection *v, infer_error *err) {
    split_history choice;
    if (!channel_read(v->channel, &choice, sizeof choice, err)) return false;
    notes_write(&v->split_notes, NOTE_CHOICE, &choice, sizeof choice);
    return channel_send(v->channel, FRAME_DONE, NULL, 0, err);
}

bool connection_calibrate(worker_connection *v, frame f, infer_error *err) {
    calibration_request wanted;
    node_speed times;
    if (!channel_read(v->channel, &wanted, sizeof wanted, err)) return false;
    bool ok = wanted.n_bytes <=
              min_u64(CALIBRATION_MAX_BYTES, machine_free_bytes(v->resources.pools) / 4);
    for (int i = 0; i < COUNT_OF(wanted.formats); i++) ok = ok && format_find(wanted.formats[i]);
    if (!ok) return protocol_unexpected(f, err);
    return calibration_run(&v->calibration, &v->config, wanted, &times, err) &&
           channel_send(v->channel, FRAME_SPEED, &times, sizeof times, err);
}

static bool connection_set_draft_inputs(network *net, const network_draft_inputs *t,
                                        infer_error *err) {
    bool ok = t->n_tentative <= INFER_MAX_DRAFT && t->keeps_rows <= 1 &&
              t->n_taps <= NETWORK_MAX_TAPS * t->keeps_rows &&
              (t->n_taps == 0 || net->n_embd % GROUP == 0);
    for (int i = 1; ok && i < t->n_taps; i++) ok = t->taps[i] > t->taps[i - 1];
    net->draft_inputs = *t;
    return ok || FAIL(err, INFER_ERROR_ARGUMENT, "it cannot serve the drafter that was described");
}

static bool connection_cut(worker_connection *v, bool *owned, infer_error *err) {
    const mesh *links = &v->tp_rank.mesh;
    return shard_cut(&v->net, links->own, links->n_ranks, owned, &v->arena, err) &&
           (v->options->model_path ||
            weight_fetch_attach_shard(&v->weight_fetch, &v->net, links->own, links->n_ranks,
                                      &v->arena, err));
}

static bool connection_plan(worker_connection *v, const wire_load *load, infer_error *err) {
    const network *net = &v->net;
    const format *keys = format_find(load->key_format), *values = format_find(load->value_format);
    bool *owned = arena_alloc(&v->arena, NETWORK_MAX_BLOCKS, sizeof *owned, err);
    if (!owned || !network_load(&v->net, &v->gguf, &v->arena, err) ||
        !network_set_cache(&v->net, keys ? keys->name : "", values ? values->name : "", err) ||
        !connection_set_draft_inputs(&v->net, &load->draft_inputs, err) ||
        (load->is_shard && !connection_cut(v, owned, err)) ||
        !plan_build(&v->plan, net, &v->arena, err))
        return false;
    uint64_t step_bytes = (uint64_t)load->n_batch * (uint64_t)v->plan.carried * sizeof(float);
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
    v->blocks =
        (block_range){network_layer_start(net, first), network_layer_start(net, first + n_layers)};
    v->config.cpu.plan = &v->plan;
    v->config.cpu.blocks = owned;
    v->config.cpu.n_ctx = (int)load->n_ctx;
    v->config.cpu.n_batch = (int)load->n_batch;
    v->config.cpu.mapped = v->resources.maps_file;

    v->config.n_evicted = (int)min_u64(load->n_evicted, NETWORK_MAX_BLOCKS);

    const memory_need need =
        memory_of_worker(&v->config, v->resources.has_file, cluster_worker_overhead(&v->plan));
    const memory_used needed = memory_total(need, 1);
    v->memory_used = memory_total(need, 0);
    v->memory_limit = min_u64(load->memory_limit, machine_free_bytes(v->resources.pools));
    if (needed.gpu > (double)v->config.gpu.free_bytes)
        return FAIL(err, INFER_ERROR_MEMORY,
                    "its %d layers need %.1f MiB of its GPU, which has %.1f MiB", n_layers,
                    needed.gpu / (1 << 20), in_mib(v->config.gpu.free_bytes));
    return connection_has_room(v, needed) ||
           FAIL(err, INFER_ERROR_MEMORY, "its %d layers need %.1f MiB, and it has %.1f MiB",
                n_layers, memory_on_host(needed, &v->config.gpu) / (1 << 20),
                in_mib(v->memory_limit));
}

// Nothing but heartbeats is due from the coordinator, and this is where their absence is noticed.
static void connection_report(void *user, uint64_t done, uint64_t total) {
    worker_connection *v = user;
    frame f;
    if (v->options->progress) v->options->progress(v->options->user, NULL, done, total);
    if (channel_await(v->channel, &f, 0, &v->fault) == ARRIVAL_HERE)
        protocol_unexpected(f, &v->fault);
    if (!v->fault.code)
        channel_send(v->channel, FRAME_PROGRESS, &(wire_progress){done, total},
                     sizeof(wire_progress), &v->fault);
}

static bool connection_has_failed(void *user) {
    return ((worker_connection *)user)->fault.code != INFER_OK;
}

// Reads all of the worker's own copy, unless neither machine's files have changed since it last
// did.
static bool connection_check_own_copy(worker_connection *v, infer_error *err) {
    const uint64_t revisions[2] = {gguf_revision(&v->gguf), v->notes.cache.revision};
    uint64_t checked[2];
    notes_read(&v->notes, NOTE_OWN_COPY, checked, sizeof checked);
    if (memcmp(checked, revisions, sizeof checked) == 0) return true;
    log_line(v->log, INFER_LOG_NOTICE, "comparing %s with the first machine's copy, this once",
             v->options->model_path);
    for (int i = 0; i < v->gguf.n_tensors; i++)
        if (!weight_fetch_compare_tensor(&v->weight_fetch, &v->gguf, i, err)) return false;
    notes_write(&v->notes, NOTE_OWN_COPY, revisions, sizeof revisions);
    return true;
}

static bool connection_read_weights(worker_connection *v, const wire_load *load, infer_error *err) {
    weight_fetch *s = &v->weight_fetch;
    if (!weight_fetch_expect(s, &v->net, v->config.cpu.blocks, &v->arena, err)) return false;
    if (v->options->model_path && !connection_check_own_copy(v, err)) return false;
    if (load->n_machines) notes_write(&v->notes, NOTE_LAYERS, load, sizeof *load);
    v->device =
        node_device_new(&v->config, &(monitor){v, connection_report, connection_has_failed}, err);
    weight_fetch_release(s);
    if (v->fault.code) *err = v->fault;
    if (!v->device || v->fault.code) return false;
    memory_need d = memory_of_device(&v->config);
    offload_explain(&v->config, "this worker");
    char part[48] = "";
    if (load->is_shard)
        snprintf(part, sizeof part, "part %" PRIu32 " of %" PRIu32 " of ", v->rendezvous.rank + 1,
                 v->rendezvous.n_ranks);
    log_line(v->log, INFER_LOG_NOTICE,
             "running %slayers %" PRIu32 "-%" PRIu32
             " for %s on %s: %.1f MiB of weights, %.1f MiB received",
             part, load->first_layer, load->first_layer + load->n_layers - 1, v->name,
             d.gpu.weights ? v->config.gpu.name : "the CPU", in_mib(d.host.weights + d.gpu.weights),
             in_mib(s->n_received));
    if (s->cache.folder && s->n_not_kept > 0)
        log_line(
            v->log, INFER_LOG_WARNING,
            "%.1f MiB did not fit the weight cache or its disk, and will be sent at each start",
            in_mib(s->n_not_kept));
    return true;
}

static bool connection_start_rank(worker_connection *v, infer_error *err) {
    tp_rank *r = &v->tp_rank;
    r->plan = &v->plan;
    r->owned = v->config.cpu.blocks;
    r->device = v->device;
    v->channel->drain =
        channel_skip_beats; // the coordinator may be long in coming to read its logits
    if (!tp_rank_start(r, v->config.cpu.n_batch, &v->arena, err)) return false;
    v->residual = r->rows;
    return true;
}

bool connection_load(worker_connection *v, infer_error *err) {
    wire_load load;
    calibration_close(&v->calibration);
    if (!channel_read(v->channel, &load, sizeof load, err) || !connection_plan(v, &load, err))
        return false;
    v->spans = arena_reserve(&v->arena, load.n_batch, sizeof *v->spans, err);
    v->residual = arena_reserve(&v->arena, load.is_shard ? 0 : load.n_batch,
                                (size_t)v->plan.carried * sizeof(float), err);
    v->state = arena_reserve(&v->arena, memory_of_transfer(&v->plan, v->config.cpu.blocks), 1, err);
    return v->spans && v->residual && v->state && connection_read_weights(v, &load, err) &&
           (!load.is_shard || connection_start_rank(v, err)) &&
           channel_send(v->channel, FRAME_DONE, NULL, 0, err);
}
