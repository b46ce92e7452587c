// coordinator.c: takes a model's workers from a list of addresses to devices with their weights.
#include "cluster/coordinator.h"

#include "cluster/tp_rank.h"

enum { CLUSTER_DEFAULT_TIMEOUT = 10 }; // seconds
enum { CLUSTER_TENSOR_BYTES = 1024 };  // for each tensor, in a worker's tables

// ---- The list

static bool cluster_add_address(cluster *c, const char *address, infer_error *err) {
    if (c->n_nodes == MAX_NODES)
        return FAIL(err, INFER_ERROR_ARGUMENT, "there are more than %d workers", INFER_MAX_WORKERS);
    for (int i = 1; i < c->n_nodes; i++)
        if (strcmp(c->addresses[i], address) == 0)
            return FAIL(err, INFER_ERROR_ARGUMENT, "worker %.80s is listed twice", address);
    c->addresses[c->n_nodes++] = address;
    return true;
}

static bool cluster_read_addresses(cluster *c, const char *given, infer_error *err) {
    static const char separators[] = ", \t\r\n";
    if (!WITH_CLUSTER || !given || !*given) return true;
    char *list = arena_copy_string(c->arena, given, err), *rest = NULL;
    if (!list) return false;
    for (const char *address = strtok_r(list, separators, &rest); address;
         address = strtok_r(NULL, separators, &rest))
        if (!cluster_add_address(c, address, err)) return false;
    return c->n_nodes > 1 || FAIL(err, INFER_ERROR_ARGUMENT, "'%.80s' names no worker", given);
}

static bool cluster_check_timeout(double seconds, infer_error *err) {
    double milliseconds = 1000 * seconds;
    if (milliseconds >= PROTOCOL_MIN_TIMEOUT_MS && milliseconds <= PROTOCOL_MAX_TIMEOUT_MS)
        return true;
    return FAIL(err, INFER_ERROR_ARGUMENT, "the workers' timeout is %g s; it must be from %g to %d",
                seconds, PROTOCOL_MIN_TIMEOUT_MS / 1000.0, PROTOCOL_MAX_TIMEOUT_MS / 1000);
}

cluster *cluster_new(const infer_model_options *options, const plan *p, const logger *log, arena *a,
                     infer_error *err) {
    cluster *c = arena_alloc(a, 1, sizeof *c, err);
    if (!c) return NULL;
    *c = (cluster){.options = options, .arena = a, .n_nodes = 1};
    if (!cluster_read_addresses(c, options->workers, err)) return NULL;
    c->config = (remote_config){
        .plan = p,
        .timeout = options->worker_timeout ? options->worker_timeout : CLUSTER_DEFAULT_TIMEOUT,
        .n_workers = c->n_nodes - 1,
        .log = log,
        .progress = options->progress,
    };
    return cluster_check_timeout(c->config.timeout, err) ? c : NULL;
}

static void cluster_drop_worker(cluster *c, int node) {
    device *d = cluster_device(c, node);
    if (d) d->free(d);
    c->workers[node] = NULL;
}

void cluster_close(cluster *c) {
    for (int i = 1; c && i < c->n_nodes; i++) cluster_drop_worker(c, i);
}

int cluster_n_workers(const cluster *c) { return c->n_nodes - 1; }

device *cluster_device(const cluster *c, int node) {
    return c->workers[node] ? &c->workers[node]->device : NULL;
}

bool cluster_has_gpu(const cluster *c) {
    for (int i = 1; i < c->n_nodes; i++)
        if (c->workers[i] && c->workers[i]->offer.gpu.free_bytes > 0) return true;
    return false;
}

bool cluster_check(cluster *c, infer_error *err) {
    for (int i = 1; WITH_CLUSTER && i < c->n_nodes; i++)
        if (c->workers[i] && !remote_check(c->workers[i], err)) return false;
    return true;
}

memory_overhead cluster_worker_overhead(const plan *p) {
    const memory_overhead connection = {
        .fixed =
            (uint64_t)p->net->gguf->n_tensors * CLUSTER_TENSOR_BYTES + 2 * (uint64_t)PROTOCOL_CHUNK,
        .per_row = sizeof(step_span) + (uint64_t)p->carried * sizeof(float),
    };
    return p->net->is_shard ? memory_overhead_add(connection, tp_rank_overhead(p)) : connection;
}

// ---- Connecting

static bool cluster_connect_worker(cluster *c, int node, infer_error *err) {
    remote *r = remote_new(&c->config, c->addresses[node], c->arena, err);
    if (!r) return false;
    c->workers[node] = r;
    r->worker_number = (uint32_t)node;
    if (c->options->transports) {
        r->given = c->options->transports[node - 1];
        if (!r->given)
            return FAIL(err, INFER_ERROR_ARGUMENT, "the transport to worker %s is NULL",
                        r->address);
    }
    if (!remote_connect(r, err)) return false;
    log_line(c->config.log, INFER_LOG_NOTICE, "worker %s: round trip %.0f us, %.0f MB/s",
             r->address, 1e6 * r->round_trip, 1e-6 * r->link_rate);
    return true;
}

static node_description cluster_describe(const remote *r) {
    return (node_description){
        .address = r->address,
        .resources = protocol_read_resources(&r->offer),
        .round_trip = r->round_trip,
        .link_rate = r->link_rate,
        .last_layers = protocol_read_layers(&r->offer.last_load),
        .last_split = r->offer.last_split,
    };
}

// Making the manifest of a large model takes seconds, so a wrong address is found first.
bool cluster_connect(cluster *c, node_description *nodes, infer_error *err) {
    if (!WITH_CLUSTER || c->n_nodes == 1) return true;
    remote_config *config = &c->config;
    const gguf *g = config->plan->net->gguf;
    const char *key = c->options->worker_key;
    c->own = nodes[0].resources;
    config->key = arena_copy_string(c->arena, key ? key : "", err);
    if (!config->key) return false;
    config->scratch = arena_reserve(c->arena, PROTOCOL_CHUNK, 1, err);
    if (!config->scratch) return false;
    for (int i = 1; i < c->n_nodes; i++)
        if (!cluster_connect_worker(c, i, err)) return false;

    if (!manifest_make(&config->manifest, g, c->arena, err)) return false;
    config->cache_key = manifest_cache_key(&config->manifest, g);
    config->revision = gguf_revision(g);
    for (int i = 1; i < c->n_nodes; i++) {
        if (!remote_get_offer(c->workers[i], err)) return false;
        nodes[i] = cluster_describe(c->workers[i]);
    }
    return true;
}

bool cluster_reconnect(cluster *c, infer_error *err) {
    for (int i = 1; i < c->n_nodes; i++) remote_hang_up(c->workers[i]);
    for (int i = 1; i < c->n_nodes; i++)
        if (!remote_reconnect(c->workers[i], err)) return false;
    return true;
}

bool cluster_remember_split(cluster *c, int node, split_history history, infer_error *err) {
    return remote_request(c->workers[node], FRAME_CHOICE, &history, sizeof history, err);
}

// The last rank is told first. It connects to the lower ranks, whose listeners hold the connection
// until those ranks are told in turn.
bool cluster_rendezvous(cluster *c, infer_error *err) {
    wire_rendezvous rendezvous = {.n_ranks = (uint32_t)c->n_nodes};
    if (!machine_random(&rendezvous.group_id, sizeof rendezvous.group_id, err)) return false;
    for (int i = 1; i < c->n_nodes; i++)
        snprintf(rendezvous.addresses[i - 1], TCP_NAME_BYTES, "%s", c->addresses[i]);
    for (int i = c->n_nodes - 1; i > 0; i--) {
        rendezvous.rank = (uint32_t)i;
        if (!remote_request(c->workers[i], FRAME_RENDEZVOUS, &rendezvous, sizeof rendezvous, err))
            return false;
    }
    return true;
}

// ---- Calibrating

// One node after another, since they may be processes that share their cores.
static bool cluster_time_each(cluster *c, calibration *own, const node_config *config,
                              calibration_request wanted, node_description *nodes,
                              infer_error *err) {
    if (!calibration_run(own, config, wanted, &nodes[0].speed, err)) return false;
    for (int i = 1; i < c->n_nodes; i++)
        if (!remote_begin_calibration(c->workers[i], wanted, err) ||
            !remote_finish_calibration(c->workers[i], &nodes[i].speed, err))
            return false;
    return true;
}

// All nodes at once, since processes on one host share its memory bus.
static bool cluster_time_together(cluster *c, calibration *own, const node_config *config,
                                  calibration_request wanted, node_description *nodes,
                                  infer_error *err) {
    wanted.is_decode_only = true;
    for (int i = 1; i < c->n_nodes; i++)
        if (!remote_begin_calibration(c->workers[i], wanted, err)) return false;
    for (int i = 0; i < c->n_nodes; i++) {
        node_speed together;
        bool ok = i == 0 ? calibration_run(own, config, wanted, &together, err)
                         : remote_finish_calibration(c->workers[i], &together, err);
        if (!ok) return false;
        nodes[i].shared_read_rate = fminf(together.read_rate, nodes[i].speed.read_rate);
    }
    return true;
}

static bool cluster_time_links(cluster *c, node_description *nodes, infer_error *err) {
    for (int i = 1; i < c->n_nodes; i++) {
        if (!remote_measure_again(c->workers[i], err)) return false;
        nodes[i].round_trip = c->workers[i]->round_trip;
        nodes[i].link_rate = c->workers[i]->link_rate;
    }
    return true;
}

bool cluster_calibrate(cluster *c, const node_config *own, bool predicts_decode,
                       node_description *nodes, infer_error *err) {
    const calibration_request wanted =
        calibration_choose(c->config.plan->net, nodes, c->n_nodes, predicts_decode);
    calibration model = {0};
    bool ok = cluster_time_each(c, &model, own, wanted, nodes, err);
    if (ok && predicts_decode)
        ok = cluster_time_together(c, &model, own, wanted, nodes, err) &&
             cluster_time_links(c, nodes, err);
    calibration_close(&model);
    return ok;
}

// ---- Loading

static wire_load cluster_describe_load(const cluster *c, const cluster_layout *layout, int node) {
    const node_assignment *assigned = &layout->nodes[node];
    const network *net = c->config.plan->net;
    return (wire_load){
        .memory_limit = assigned->memory_limit,
        .first_layer = (uint32_t)assigned->first_layer,
        .n_layers = (uint32_t)assigned->n_layers,
        .n_ctx = (uint32_t)layout->n_ctx,
        .n_batch = (uint32_t)layout->n_batch,
        .n_machines = layout->remembers_layers ? (uint32_t)c->n_nodes : 0,
        .pace = (float)assigned->pace,
        .n_evicted = (uint16_t)assigned->fit.n_evicted,
        .n_expert_slots = (uint16_t)assigned->fit.n_expert_slots,
        .key_format = net->has_int16_cache ? WIRE_CACHE_I16 : (uint16_t)net->key_format->id,
        .value_format = net->has_int16_cache ? WIRE_CACHE_I16 : (uint16_t)net->value_format->id,
        .draft_inputs = net->draft_inputs,
        .is_shard = layout->shards != NULL,
    };
}

bool cluster_begin_load(cluster *c, const cluster_layout *layout, infer_error *err) {
    c->shards = layout->shards;
    for (int i = 1; WITH_CLUSTER && i < c->n_nodes; i++) {
        remote *r = c->workers[i];
        if (layout->nodes[i].n_layers == 0) {
            log_line(c->config.log, INFER_LOG_WARNING, "worker %s gets no layers", r->address);
            cluster_drop_worker(c, i);
            continue;
        }
        r->shard = c->shards ? &c->shards[i].net : NULL;
        r->load = cluster_describe_load(c, layout, i);
        if (!remote_begin_load(r, err)) return false;
    }
    return true;
}

bool cluster_finish_load(cluster *c, const monitor *m, infer_error *err) {
    for (int i = 1; WITH_CLUSTER && i < c->n_nodes; i++)
        if (c->workers[i] && !remote_finish_load(c->workers[i], m, err)) return false;
    return true;
}
