// coordinator.c: a model's machines while it loads: who they are, what they offer, and their
// weights.
#include "engine/engine.h"

enum { CLUSTER_DEFAULT_TIMEOUT = 10 };

static bool cluster_list_workers(infer_model *m, infer_error *err) {
    const char *given = m->options.workers;
    if (!given || !*given) return true;
    char *list = arena_copy_string(&m->arena, given, err), *rest = NULL;
    if (!list) return false;
    for (char *item; (item = strtok_r(list, ", \t\r\n", &rest)); list = NULL) {
        if (m->info.n_nodes == MAX_NODES)
            return FAIL(err, INFER_ERROR_ARGUMENT, "there are more than %d workers",
                        INFER_MAX_WORKERS);
        for (int i = 1; i < m->info.n_nodes; i++)
            if (strcmp(m->nodes[i].info.address, item) == 0)
                return FAIL(err, INFER_ERROR_ARGUMENT, "worker %.80s is listed twice", item);
        m->nodes[m->info.n_nodes++].info.address = item;
    }
    return m->info.n_nodes > 1 || FAIL(err, INFER_ERROR_ARGUMENT, "'%.80s' names no worker", given);
}

static bool cluster_check_options(const infer_model_options *o, int n_nodes, infer_error *err) {
    double timeout = o->worker_timeout * 1000, total = 0;
    if (timeout != 0 && !(timeout >= PROTOCOL_MIN_TIMEOUT_MS && timeout <= PROTOCOL_MAX_TIMEOUT_MS))
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "the workers' timeout is %g s; it must be from %g to %d", o->worker_timeout,
                    PROTOCOL_MIN_TIMEOUT_MS / 1000.0, PROTOCOL_MAX_TIMEOUT_MS / 1000);
    if (o->n_shares == 0) return true;
    if (o->n_shares != n_nodes || !o->shares)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "there are %d shares for %d machines; give this machine's, then each worker's",
                    o->shares ? o->n_shares : 0, n_nodes);
    for (int i = 0; i < n_nodes; i++) total += o->shares[i] >= 0 ? o->shares[i] : NAN;
    return (total > 0 && isfinite(total)) ||
           FAIL(err, INFER_ERROR_ARGUMENT, "no share may be negative, and not all may be 0");
}

static bool cluster_call(infer_model *m, node *n, infer_error *err) {
    remote *r = remote_new(&m->cluster, n->info.address, &m->arena, err);
    if (!r) return false;
    r->place = (uint32_t)(n - m->nodes);
    n->device = &r->device;
    if (m->options.transports && !(r->given = m->options.transports[r->place - 1]))
        return FAIL(err, INFER_ERROR_ARGUMENT, "the transport to worker %s is NULL", r->address);
    if (!remote_connect(r, err)) return false;
    n->info.round_trip = r->round_trip;
    n->info.link_rate = r->link_rate;
    log_line(&m->log, INFER_LOG_NOTICE, "worker %s: round trip %.0f us, %.0f MB/s", n->info.address,
             1e6 * r->round_trip, 1e-6 * r->link_rate);
    return true;
}

// Sampling a large model takes seconds, so a wrong address is found first. A worker times itself
// when it is called, so machines that share their cores are timed one after another.
static bool cluster_get_offers(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    remote_config *c = &m->cluster;
    node *end = m->nodes + m->info.n_nodes;
    *c = (remote_config){.plan = &m->plan,
                         .timeout = o->worker_timeout ? o->worker_timeout : CLUSTER_DEFAULT_TIMEOUT,
                         .n_workers = m->info.n_nodes - 1,
                         .log = &m->log,
                         .progress = o->progress};
    if (!(c->key = arena_copy_string(&m->arena, o->worker_key ? o->worker_key : "", err)) ||
        !(c->scratch = arena_reserve(&m->arena, PROTOCOL_CHUNK, 1, err)) ||
        !(m->nodes[0].offer.speed = local_speed(&m->local, err)))
        return false;
    for (node *n = m->nodes + 1; n < end; n++)
        if (!cluster_call(m, n, err)) return false;
    if (!manifest_make(&c->manifest, &m->gguf, &m->arena, err)) return false;
    c->cache_key = manifest_cache_key(&c->manifest, &m->gguf);
    c->revision = gguf_revision(&m->gguf);
    for (node *n = m->nodes + 1; n < end; n++) {
        if (!remote_get_offer((remote *)n->device, err)) return false;
        n->offer = ((remote *)n->device)->offer;
    }
    return true;
}

// Processes on one GPU get equal parts of it. Beside a mapped model, which may be larger than
// memory, unified memory must leave some for the file's pages.
static void cluster_share_gpus(infer_model *m) {
    node *end = m->nodes + m->info.n_nodes;
    for (node *n = m->nodes; n < end; n++) {
        node_gpu *g = &n->offer.gpu;
        uint64_t n_sharing = 1;
        for (const node *other = m->nodes; other < end; other++)
            n_sharing += other != n && g->id && other->offer.gpu.id == g->id;
        if (n == m->nodes ? m->options.mmap : n->offer.flags & OFFER_MAPS_FILE)
            g->free_bytes =
                min_u64(g->free_bytes, g->own + machine_free_bytes(n->offer.pools) / 4 * 3);
        g->free_bytes /= n_sharing;
        g->own /= n_sharing;
        n->info.gpu = g->free_bytes > 0 ? g->name : NULL;
    }
}

// A machine like this one, which shares no memory with it and has the file.
static bool cluster_imagine(infer_model *m, infer_error *err) {
    node *twin = &m->nodes[m->info.n_nodes++];
    if (!(m->nodes[0].offer.speed = local_speed(&m->local, err))) return false;
    twin->offer = m->nodes[0].offer;
    twin->offer.flags = OFFER_HAS_FILE | (m->options.mmap ? OFFER_MAPS_FILE : 0);
    twin->offer.gpu.id = 0;
    for (int i = 0; i < N_POOLS; i++) twin->offer.pools[i].id = 0;
    twin->info = (infer_node_info){"a second machine", .round_trip = m->options.link_round_trip,
                                   m->options.link_rate};
    return true;
}

bool cluster_gather(infer_model *m, infer_error *err) {
    wire_offer *own = &m->nodes[0].offer;
    m->info.n_nodes = 1;
    m->info.nodes = m->node_infos;
    bool imagines = m->options.link_rate > 0;
    if (!cluster_list_workers(m, err) ||
        !cluster_check_options(&m->options, m->info.n_nodes + imagines, err) ||
        (m->info.n_nodes > 1 && !cluster_get_offers(m, err)))
        return false;
    own->n_threads = (uint32_t)max_int(m->local.cpu.n_threads, m->local.cpu.n_threads_batch);
    machine_find_pools(own->pools, m->options.memory_limit, "");
    own->gpu = m->local.gpu;
    snprintf(own->isa, sizeof own->isa, "%s", m->info.isa);
    if (imagines && !cluster_imagine(m, err)) return false;
    cluster_share_gpus(m);
    for (int i = 0; i < m->info.n_nodes; i++) {
        node *n = &m->nodes[i];
        n->info.speed = (double)n->offer.speed;
        n->info.n_threads = (int)n->offer.n_threads;
        m->node_infos[i] = &n->info;
    }
    return true;
}

// Stops a load if any worker has failed meanwhile.
typedef struct cluster_watch {
    const infer_model *model;
    infer_error fault;
} cluster_watch;

static void cluster_progress(void *user, uint64_t done, uint64_t total) {
    const infer_model_options *o = &((const cluster_watch *)user)->model->options;
    if (o->progress) o->progress(o->user, NULL, done, total);
}

static bool cluster_cancel(void *user) {
    cluster_watch *w = user;
    const infer_model *m = w->model;
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        if (n->device && !remote_check((remote *)n->device, &w->fault)) return true;
    return m->options.cancel && m->options.cancel(m->options.user);
}

static bool cluster_assign(infer_model *m, node *n, infer_error *err) {
    remote *r = (remote *)n->device;
    if (n->info.n_layers == 0) {
        log_line(&m->log, INFER_LOG_WARNING, "worker %s gets no layers", n->info.address);
        n->device->free(n->device);
        n->device = NULL;
        return true;
    }
    r->shard = n->shard ? &n->shard->net : NULL;
    r->load =
        (wire_load){.memory_limit = n->info.memory_limit,
                    .first_layer = (uint32_t)n->info.first_layer,
                    .n_layers = (uint32_t)n->info.n_layers,
                    .n_ctx = (uint32_t)m->info.n_ctx,
                    .n_batch = (uint32_t)m->info.n_batch,
                    .n_machines = m->options.n_shares || n->shard ? 0 : (uint32_t)m->info.n_nodes,
                    .pace = (float)placement_pace(m, n),
                    .n_evicted = (uint32_t)n->n_evicted,
                    .key_format = (uint16_t)m->net.key_format->id,
                    .value_format = (uint16_t)m->net.value_format->id,
                    .draft_inputs = m->net.draft_inputs,
                    .is_shard = n->shard != NULL};
    return remote_begin_load(r, err);
}

// Workers that have their weights at hand read them while this machine reads its own.
bool cluster_load(infer_model *m, infer_error *err) {
    for (node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        if (!cluster_assign(m, n, err)) return false;
    cluster_watch watch = {.model = m};
    const monitor hooks = {&watch, cluster_progress, cluster_cancel};
    bool ok = (m->nodes[0].device = node_device_new(&m->local, &hooks, err)) &&
              drafter_load(m, &hooks, err);
    for (node *n = m->nodes + 1; ok && n < m->nodes + m->info.n_nodes; n++)
        ok = !n->device || remote_finish_load((remote *)n->device, &hooks, err);
    if (watch.fault.code && err) *err = watch.fault;
    return ok;
}
