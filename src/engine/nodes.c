// nodes.c: a model's machines. It states the request for placement, applies the solution, and
// starts the devices.
#include "engine/engine.h"

// ---- The request

static bool nodes_configure_own(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    node_config *config = &m->request.config;
    *config = (node_config){
        .cpu = {.allocator = m->arena.allocator,
                .profiler = {o->user, o->profile},
                .threads = &m->threads},
        .can_reload = m->gguf.files[0].is_open || o->mmap || (o->workers && *o->workers),
        .log = &m->log,
    };
    const cpu_options for_cpu = {o->isa, o->n_threads, o->n_threads_batch, o->numa};
    gpu_options for_gpu = {o->device, o->n_gpu_layers, o->n_cpu_moe, o->gpu_memory_limit,
                           .verdict_folder = o->gpu_verdict_folder};
    for_gpu.model_bytes = gguf_bytes(&m->gguf);
    if (!cpu_configure(&config->cpu, for_cpu, &m->log, err) || !node_find_gpu(config, for_gpu, err))
        return false;
    const char *const cache_types[] = {o->key_cache_type, o->value_cache_type};
    if (WITH_GPU && !o->device) gpu_trial(config, &m->gguf, cache_types, o->gpu_verdict_folder);
    node_resources *own = &m->request.nodes[0].resources;
    *own = node_find_resources(config, o->memory_limit);
    own->has_file = true;
    own->maps_file = o->mmap;
    return true;
}

bool nodes_gather(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    placement_request *r = &m->request;
    r->plan = &m->plan;
    if (!nodes_configure_own(m, err)) return false;
    m->cluster = cluster_new(o, &m->plan, &m->log, &m->arena, err);
    return m->cluster && placement_read_options(r, o, cluster_n_workers(m->cluster), err) &&
           cluster_connect(m->cluster, r->nodes, err);
}

static void nodes_drop_shards(infer_model *m) {
    m->request.shards = NULL;
    arena_free(&m->shards);
}

// Only a lack of memory is a failure. Anything else is an obstacle to tensor parallelism.
static bool nodes_cut_shards(infer_model *m, infer_error *err) {
    placement_request *r = &m->request;
    nodes_drop_shards(m);
    if (!WITH_CLUSTER || !placement_considers_tensors(r) ||
        !placement_check_tensors(r, &r->tensor_obstacle))
        return true;
    r->shards = node_cut_shards(&m->net, r->n_nodes, &m->shards, &r->tensor_obstacle);
    if (r->shards || r->tensor_obstacle.code != INFER_ERROR_MEMORY) return true;
    return FAIL(err, INFER_ERROR_MEMORY, "%s", r->tensor_obstacle.message);
}

// What the engine, the drafter and the cluster need beside the devices.
static void nodes_state_overheads(infer_model *m) {
    placement_request *r = &m->request;
    const uint64_t n_logit_rows = 1 + (uint64_t)m->net.draft_inputs.n_tentative;
    memory_overhead own = {
        .fixed = m->arena.bytes,
        .per_session =
            sizeof(infer_session) + n_logit_rows * (uint64_t)m->net.n_vocab * sizeof(float),
        .per_token = sizeof(infer_token),
    };
    const draft_network *d = m->speculator.network;
    if (WITH_DRAFT_NETWORKS && d)
        own = memory_overhead_add(own, draft_network_overhead(d, &m->plan));
    r->drafter = draft_network_describe(d);
    r->overheads[0] = memory_overhead_add(own, pipeline_overhead(&m->plan, r->n_nodes - 1));
    for (int i = 1; WITH_CLUSTER && i < r->n_nodes; i++)
        r->overheads[i] = cluster_worker_overhead(&m->plan);

    const prompt_cache_options cache = load_prompt_cache_options(
        m, r->n_ctx ? r->n_ctx : min_int(m->net.n_ctx_train, MAX_CONTEXT));
    r->prompt_cache_least = prompt_cache_least_bytes(&cache);
    r->prompt_cache_most = prompt_cache_wanted_bytes(&cache);
    if (!WITH_CLUSTER || !r->shards) return;

    own.fixed += m->shards.bytes;
    own = memory_overhead_add(own, pipeline_overhead(&m->plan, 0));
    r->shard_overheads[0] = memory_overhead_add(own, tp_group_overhead(r->shards, r->n_nodes));
    for (int i = 1; i < r->n_nodes; i++)
        r->shard_overheads[i] = cluster_worker_overhead(&r->shards[i].plan);
}

static bool nodes_calibrate(infer_model *m, infer_error *err) {
    placement_request *r = &m->request;
    if (!WITH_CLUSTER || r->n_nodes == 1 || r->nodes[0].speed.multiply_adds > 0) return true;
    if (!cluster_calibrate(m->cluster, &r->config, placement_predicts(r), r->nodes, err))
        return false;
    placement_copy_coordinator(r);
    return true;
}

// ---- The solution

static bool nodes_solve(infer_model *m, infer_error *err) {
    bool ok = placement_solve(&m->request, &m->solution, err);
    if (ok && *m->solution.reason) log_line(&m->log, INFER_LOG_NOTICE, "%s", m->solution.reason);
    return ok;
}

// Workers that the coordinator can reach may be unable to reach each other. `-sm auto` then splits
// by layers, unless the host gave the transports, which cannot be connected again.
static bool nodes_rendezvous(infer_model *m, infer_error *err) {
    placement_request *r = &m->request;
    infer_error *cause = &r->tensor_obstacle;
    if (cluster_rendezvous(m->cluster, cause)) return true;
    if (m->options.transports)
        return FAIL(err, cause->code, "%s; a split by layers needs no links between workers",
                    cause->message);
    if (r->split == SPLIT_TENSORS) return FAIL(err, cause->code, "%s", cause->message);
    nodes_drop_shards(m);
    return cluster_reconnect(m->cluster, err) && nodes_solve(m, err);
}

static bool nodes_remember_split(infer_model *m, infer_error *err) {
    for (int i = 1; i < m->request.n_nodes; i++)
        if (!cluster_remember_split(m->cluster, i,
                                    placement_history(&m->request, &m->solution.chosen, i), err))
            return false;
    return true;
}

bool nodes_place(infer_model *m, infer_error *err) {
    const placement *chosen = &m->solution.chosen;
    if (!nodes_cut_shards(m, err) || !nodes_calibrate(m, err)) return false;
    nodes_state_overheads(m);
    if (!nodes_solve(m, err)) return false;
    if (WITH_CLUSTER && m->options.scope == INFER_LOAD_ALL) {
        if (chosen->splits_tensors && !nodes_rendezvous(m, err)) return false;
        if (m->solution.is_new_choice && !nodes_remember_split(m, err)) return false;
    }
    if (!chosen->splits_tensors) nodes_drop_shards(m);
    placement_start_accounts(&m->request, chosen, m->memory_used);
    if (WITH_CLUSTER || WITH_GPU) placement_explain(&m->request, chosen, &m->log);
    placement_describe(&m->request, &m->solution, &m->info, m->node_infos, m->block_infos);
    for (int i = 0; i < m->request.n_nodes; i++) m->node_list[i] = &m->node_infos[i];
    m->info.nodes = m->node_list;
    return true;
}

// ---- The devices

// The hooks of the coordinator's load, which also stop it if a worker has failed meanwhile.
typedef struct nodes_watch {
    const infer_model *model;
    infer_error fault;
} nodes_watch;

static void nodes_report_progress(void *user, uint64_t done, uint64_t total) {
    const infer_model_options *o = &((const nodes_watch *)user)->model->options;
    if (o->progress) o->progress(o->user, NULL, done, total);
}

static bool nodes_should_stop(void *user) {
    nodes_watch *watch = user;
    const infer_model_options *o = &watch->model->options;
    if (!cluster_check(watch->model->cluster, &watch->fault)) return true;
    return o->cancel && o->cancel(o->user);
}

// Workers that have their weights at hand read them while the coordinator reads its own.
static bool nodes_load(infer_model *m, const monitor *hooks, infer_error *err) {
    const placement_request *r = &m->request;
    const placement *chosen = &m->solution.chosen;
    const cluster_layout layout = {
        .nodes = chosen->nodes,
        .shards = r->shards,
        .n_ctx = chosen->n_ctx,
        .n_batch = chosen->n_batch,
        .remembers_layers = !r->shares && !chosen->splits_tensors,
    };
    if (!cluster_begin_load(m->cluster, &layout, err)) return false;
    const node_config config = placement_config(r, chosen, 0, m->owned);
    m->device = node_device_new(&config, hooks, err);
    if (!m->device || !cluster_finish_load(m->cluster, hooks, err)) return false;
    if (WITH_CLUSTER && chosen->splits_tensors) {
        m->tp_group = tp_group_new(m->cluster, m->device, chosen->n_batch, err);
        if (!m->tp_group) return false;
    }
    draft_network *d = m->speculator.network;
    device *target = m->tp_group ? m->tp_group : m->device;
    return !WITH_DRAFT_NETWORKS || !d ||
           draft_network_load(d, &m->plan, &config, target, hooks, &m->arena, err);
}

bool nodes_start(infer_model *m, infer_error *err) {
    nodes_watch watch = {.model = m};
    if (!nodes_load(m, &(monitor){&watch, nodes_report_progress, nodes_should_stop}, err)) {
        if (watch.fault.code && err) *err = watch.fault;
        return false;
    }
    const placement *chosen = &m->solution.chosen;
    pipeline_layout layout = {
        .plan = &m->plan,
        .splits_tensors = chosen->splits_tensors,
        .n_nodes = chosen->splits_tensors ? 1 : m->request.n_nodes,
        .devices = {m->tp_group ? m->tp_group : m->device},
        .nodes = chosen->nodes,
        .drafter = m->speculator.network,
        .n_batch = chosen->n_batch,
        .lag = chosen->lag,
    };
    for (int i = 1; i < layout.n_nodes; i++) layout.devices[i] = cluster_device(m->cluster, i);
    return pipeline_build(&m->pipeline, &layout, &m->arena, err);
}

// The drafter's device may have borrowed the threads of the coordinator's, so it goes first.
void nodes_stop(infer_model *m) {
    if (m->tp_group) m->tp_group->free(m->tp_group);
    speculator_close(&m->speculator);
    if (m->device) m->device->free(m->device);
    cluster_close(m->cluster);
    m->tp_group = m->device = NULL;
}

uint64_t nodes_rounding(const infer_model *m) {
    const placement *chosen = &m->solution.chosen;
    uint64_t rounding = chosen->splits_tensors ? (uint64_t)m->request.n_nodes : 0;
    if (chosen->nodes[0].need.gpu.buffers > 0 || cluster_has_gpu(m->cluster))
        rounding |= ROUNDING_GPU;
    return m->net.has_int16_cache ? rounding : rounding | ROUNDING_FLOAT_ATTENTION;
}
