// budget.c: the memory of one candidate placement. Nodes that are really processes on one host, or
// in one cgroup, must fit its memory together.
#include "placement/solver.h"

// Each expert sees only a few of a batch's tokens, so an MoE model needs a larger batch.
enum { BUDGET_DENSE_BATCH = 512, BUDGET_MOE_BATCH = 2048 };

// Experts that are streamed to a GPU cross the bus once for each batch.
enum { BUDGET_STREAMING_BATCH = 4096 };

// ---- What each node needs

node_config placement_config(const placement_request *r, const placement *p, int node,
                             bool *owned) {
    const node_assignment *assigned = &p->nodes[node];
    const network *net = r->plan->net;
    node_config config = r->config;
    if (WITH_CLUSTER && p->splits_tensors) {
        memcpy(owned, r->shards[node].owned, (size_t)net->n_blocks);
        config.cpu.plan = &r->shards[node].plan;
    } else {
        node_mark_layers(owned, net, assigned->first_layer, assigned->n_layers, node == 0);
        config.cpu.plan = r->plan;
    }
    config.cpu.blocks = owned;
    config.cpu.n_ctx = p->n_ctx;
    config.cpu.n_batch = p->n_batch;
    config.cpu.mapped = r->nodes[node].resources.maps_file;
    config.gpu = assigned->gpu;
    config.fit = assigned->fit;
    if (node > 0)
        config.cpu.n_threads = config.cpu.n_threads_batch = r->nodes[node].resources.n_threads;
    return config;
}

// What a node needs, with sessions of `n_ctx` tokens.
static memory_need budget_measure(const placement_request *r, const placement *p, int node,
                                  int n_ctx) {
    if (node > 0 && p->nodes[node].n_layers == 0) return (memory_need){0};
    bool owned[NETWORK_MAX_BLOCKS];
    const node_config config = node_config_for_session(placement_config(r, p, node, owned), n_ctx);
    const memory_overhead overhead =
        p->splits_tensors ? r->shard_overheads[node] : r->overheads[node];
    if (!WITH_CLUSTER || node == 0) return memory_of_coordinator(&config, &r->drafter, overhead);
    return memory_of_worker(&config, r->nodes[node].resources.has_file, overhead);
}

// Processes on one GPU get equal parts of it. Beside a mapped model, which may be larger than
// memory, a GPU with unified memory must leave some for the file's pages.
static node_gpu budget_share_gpu(const placement_request *r, int node) {
    const node_resources *resources = &r->nodes[node].resources;
    node_gpu share = resources->gpu;
    uint64_t n_sharing = 1;
    for (int other = 0; other < r->n_nodes; other++)
        if (other != node && share.id && r->nodes[other].resources.gpu.id == share.id) n_sharing++;
    if (resources->maps_file)
        share.free_bytes =
            min_u64(share.free_bytes, share.own + machine_free_bytes(resources->pools) / 4 * 3);
    share.free_bytes /= n_sharing;
    share.own /= n_sharing;
    return share;
}

// A node's config with nothing evicted. The coordinator's drafter gets its part of the GPU first.
static node_config budget_config_to_fit(const placement_request *r, const placement *p, int node,
                                        bool *owned) {
    node_config config = placement_config(r, p, node, owned);
    config.fit = (gpu_fit){0};
    if (node == 0 && r->drafter.plan && config.gpu.free_bytes > 0) {
        const node_config drafting = node_config_for_drafter(&config, &r->drafter);
        double taken = memory_total(memory_of_device(&drafting), r->n_sessions).gpu;
        config.gpu.free_bytes = (uint64_t)fmax((double)config.gpu.free_bytes - taken, 1);
    }
    return config;
}

// The most used experts of all layers serve more rows than all the experts of a few. But every
// layer then costs a round trip, so they are spread only if most of the layers do not fit anyway.
static gpu_fit budget_fit_gpu(const placement_request *r, const placement *p, int node,
                              bool spreads) {
    bool owned[NETWORK_MAX_BLOCKS];
    node_config config = budget_config_to_fit(r, p, node, owned);
    config.fit.n_evicted = memory_count_evictions(&config, r->n_sessions);
    if (config.fit.n_evicted == 0) return config.fit;
    const int all_experts = offload_count_evictions(&config, EVICT_EXPERTS);
    if (spreads && 2 * config.fit.n_evicted > all_experts + 1)
        config.fit.n_evicted = max_int(config.fit.n_evicted, all_experts);
    config.fit.n_expert_slots = memory_count_expert_slots(&config, r->n_sessions);
    return config.fit;
}

// Under tensor parallelism all ranks must route to experts on one kind of device, so they all evict
// as much as the rank with the smallest GPU.
static void budget_fit_gpus(const placement_request *r, placement *p, bool spreads) {
    int most = 0;
    for (int i = 0; i < r->n_nodes; i++) {
        p->nodes[i].gpu = budget_share_gpu(r, i);
        p->nodes[i].fit = budget_fit_gpu(r, p, i, spreads);
        most = max_int(most, p->nodes[i].fit.n_evicted);
    }
    if (!p->splits_tensors || !r->plan->net->is_routed) return;
    for (int i = 0; i < r->n_nodes; i++) p->nodes[i].fit.n_evicted = most;
}

// ---- Whether that fits

static double budget_host_bytes(const placement_request *r, const placement *p, int node) {
    const node_assignment *n = &p->nodes[node];
    double bytes = memory_on_host(memory_total(n->need, r->n_sessions), &n->gpu);
    return node == 0 ? bytes + (double)p->prompt_cache_bytes : bytes;
}

static double budget_gpu_overrun(const placement_request *r, const node_assignment *n) {
    return fmax(memory_total(n->need, r->n_sessions).gpu - (double)n->gpu.free_bytes, 0);
}

// The node's even share of what would be left of one of its pools; negative if that is overrun.
static double budget_slack(const placement_request *r, const placement *p, int node,
                           int pool_index) {
    const uint64_t id = r->nodes[node].resources.pools[pool_index].id;
    double free_bytes = INFINITY, taken = 0;
    int n_sharing = 0;
    for (int other = 0; other < r->n_nodes; other++) {
        const memory_pool *theirs = &r->nodes[other].resources.pools[pool_index];
        double bytes = budget_host_bytes(r, p, other);
        bool shares = other == node || (id && theirs->id == id && bytes > 0);
        if (!shares) continue;
        free_bytes = fmin(free_bytes, (double)theirs->free_bytes);
        taken += bytes;
        n_sharing++;
    }
    return (free_bytes - taken) / n_sharing;
}

static int budget_batch(const placement_request *r, int usual, int n_ctx) {
    int n_batch = r->n_batch ? min_int(r->n_batch, DEVICE_MAX_BATCH) : usual;
    if (r->plan->net->is_encoder) return max_int(n_batch, n_ctx); // a text is never cut up
    return (int)min_u64((uint64_t)n_batch, (uint64_t)n_ctx * (uint64_t)r->n_sessions);
}

static placement budget_try(const placement_request *r, placement candidate, int n_ctx,
                            int usual_batch, bool spreads) {
    placement *p = &candidate;
    p->n_ctx = n_ctx;
    p->n_batch = budget_batch(r, usual_batch, n_ctx);
    if (WITH_GPU) budget_fit_gpus(r, p, spreads);
    uint64_t session_bytes = 0;
    for (int i = 0; i < r->n_nodes; i++) {
        p->nodes[i].need = budget_measure(r, p, i, n_ctx);
        session_bytes += p->nodes[i].need.host.session + p->nodes[i].need.gpu.session;
    }

    // A context that is chosen here leaves the prompt cache a quarter of a session's size, and as
    // much as it needs to be of use unless that dwarfs the session.
    uint64_t reserve =
        max_u64(session_bytes / 4, min_u64(r->prompt_cache_least, 4 * session_bytes));
    p->prompt_cache_bytes = r->n_ctx ? 0 : min_u64(r->prompt_cache_most, reserve);

    p->overrun = 0;
    for (int i = 0; i < r->n_nodes; i++) {
        p->overrun += budget_gpu_overrun(r, &p->nodes[i]);
        if (budget_host_bytes(r, p, i) == 0) continue;
        for (int k = 0; k < N_POOLS; k++) p->overrun += fmax(-budget_slack(r, p, i, k), 0);
    }
    return candidate;
}

// Whether some GPU has experts on its CPU, while none has lost a layer.
static bool budget_streams_experts(const placement_request *r, const placement *p) {
    bool streams = false;
    for (int i = 0; i < r->n_nodes; i++) {
        if (p->nodes[i].gpu.free_bytes == 0) continue;
        bool owned[NETWORK_MAX_BLOCKS];
        offload_marks marks;
        const node_config config = placement_config(r, p, i, owned);
        if (config.fit.n_evicted > offload_count_evictions(&config, EVICT_LM_HEAD)) return false;
        offload_mark(&config, &marks);
        streams |= marks.n_with_stored_experts > 0;
    }
    return streams;
}

// A GPU that streams experts gets a larger batch, and spreads its copies over all layers, as far as
// its memory and the host's allow.
placement budget_evaluate(const placement_request *r, placement candidate, int n_ctx) {
    static const struct {
        int batch;
        bool spreads;
    } ways[] = {
        {BUDGET_STREAMING_BATCH, true}, {BUDGET_STREAMING_BATCH, false}, {BUDGET_MOE_BATCH, true}};
    const int usual_batch = r->plan->net->is_routed ? BUDGET_MOE_BATCH : BUDGET_DENSE_BATCH;
    const placement plain = budget_try(r, candidate, n_ctx, usual_batch, false);
    if (!WITH_GPU || !r->plan->net->is_routed || !budget_streams_experts(r, &plain)) return plain;
    for (int i = 0; i < COUNT_OF(ways); i++) {
        const placement p = budget_try(r, candidate, n_ctx, ways[i].batch, ways[i].spreads);
        if (p.overrun == 0 && budget_streams_experts(r, &p)) return p;
    }

    // Where the options allow no eviction, a smaller batch leaves room for a useful context.
    if (plain.overrun == 0 || n_ctx > USEFUL_CONTEXT) return plain;
    const placement smaller = budget_try(r, candidate, n_ctx, BUDGET_DENSE_BATCH, false);
    return smaller.overrun == 0 ? smaller : plain;
}

double budget_evicted_bytes(const placement_request *r, const placement *p) {
    double bytes = 0;
    for (int i = 0; i < r->n_nodes; i++) bytes += (double)p->nodes[i].need.evicted;
    return bytes;
}

// ---- The limits, or a refusal

static void budget_name_node(const placement_request *r, const placement *p, int node, char *name,
                             size_t capacity) {
    const node_description *d = &r->nodes[node];
    const char *kind = node > 0 && !d->is_hypothetical ? "worker " : "";
    const char *address = node > 0 ? d->address : "this machine";
    if (p->splits_tensors)
        snprintf(name, capacity, "%s%s with its part of the tensors: ", kind, address);
    else if (r->n_nodes > 1)
        snprintf(name, capacity, "%s%s with %d of %d layers: ", kind, address,
                 p->nodes[node].n_layers, r->plan->net->n_layers);
}

static bool budget_refuse(const placement_request *r, const placement *p, int node, int largest_ctx,
                          infer_error *err) {
    const node_assignment *n = &p->nodes[node];
    char name[TCP_NAME_BYTES + 96] = "", where[96] = "", advice[96] = "no context fits";
    if (WITH_CLUSTER) budget_name_node(r, p, node, name, sizeof name);
    footprint needed = n->need.host;
    uint64_t available = n->memory_limit;
    const char *remedy =
        r->nodes[0].resources.maps_file ? "" : ", but mmap can run a model larger than memory";
    if (WITH_GPU && budget_gpu_overrun(r, n) > 0) {
        needed = n->need.gpu;
        available = n->gpu.free_bytes;
        remedy = " unless the GPU is given fewer layers";
        snprintf(where, sizeof where, " on %s", n->gpu.name);
    } else {
        bool is_unified = WITH_GPU && n->gpu.own < n->gpu.free_bytes;
        if (is_unified) {
            needed = footprint_add(needed, n->need.gpu);
            available += n->gpu.own;
        }
        if (WITH_CLUSTER &&
            n->memory_limit + 1 < machine_free_bytes(r->nodes[node].resources.pools))
            snprintf(where, sizeof where, ", its part of a host that it shares");
    }
    if (largest_ctx > 0) {
        snprintf(advice, sizeof advice, "the largest context that fits is %d", largest_ctx);
        remedy = "";
    }
    return FAIL(err, INFER_ERROR_MEMORY,
                "%s%.1f MiB of weights, %.1f MiB of state for %d x %d tokens and %.1f MiB of "
                "buffers do not fit in %.1f MiB%s; %s%s",
                name, in_mib(needed.weights), in_mib(needed.session) * r->n_sessions, r->n_sessions,
                p->n_ctx, in_mib(needed.buffers), in_mib(available), where, advice, remedy);
}

bool budget_finish(const placement_request *r, placement *p, int largest_ctx, infer_error *err) {
    p->prompt_cache_bytes = 0;
    for (int i = 0; i < r->n_nodes; i++) {
        node_assignment *n = &p->nodes[i];
        double bytes = budget_host_bytes(r, p, i), slack = INFINITY;
        for (int k = 0; k < N_POOLS; k++) slack = fmin(slack, budget_slack(r, p, i, k));
        n->memory_limit = (uint64_t)fmin(fmax(bytes + slack, 0), 0x1p62);
        if ((slack < 0 && bytes > 0) || budget_gpu_overrun(r, n) > 0)
            return budget_refuse(r, p, i, largest_ctx, err);
    }
    double left = (double)p->nodes[0].memory_limit - budget_host_bytes(r, p, 0);
    p->prompt_cache_bytes = min_u64(r->prompt_cache_most, (uint64_t)fmax(left - 1, 0));
    p->overrun = 0;
    return true;
}

// ---- Sessions, which may be more and shorter than were planned for

void placement_start_accounts(const placement_request *r, const placement *p, memory_used *used) {
    for (int i = 0; i < r->n_nodes; i++) used[i] = memory_total(p->nodes[i].need, 0);
    used[0].host += (double)p->prompt_cache_bytes;
}

static bool budget_check_session(const node_assignment *n, const char *address, int n_ctx,
                                 memory_used before, memory_used after, infer_error *err) {
    const bool overruns_gpu = WITH_GPU && after.gpu > (double)n->gpu.free_bytes;
    double taken = overruns_gpu ? before.gpu : memory_on_host(before, &n->gpu);
    double needed = (overruns_gpu ? after.gpu : memory_on_host(after, &n->gpu)) - taken;
    double left = (double)(overruns_gpu ? n->gpu.free_bytes : n->memory_limit) - taken;
    if (needed <= left) return true;
    return FAIL(err, INFER_ERROR_MEMORY,
                "a session of %d tokens needs %.1f MiB%s%s%s%s, and the budget has %.1f MiB left; "
                "lower n_ctx, or load the model with more n_sessions",
                n_ctx, needed / (1 << 20), overruns_gpu ? " on " : "",
                overruns_gpu ? n->gpu.name : "", address ? " on " : "", address ? address : "",
                left / (1 << 20));
}

bool placement_add_session(const placement_request *r, const placement *p, int n_ctx,
                           memory_used *used, infer_error *err) {
    memory_used after[MAX_NODES];
    for (int i = 0; i < r->n_nodes; i++) {
        after[i] = memory_add_sessions(used[i], budget_measure(r, p, i, n_ctx), 1);
        if (!budget_check_session(&p->nodes[i], r->nodes[i].address, n_ctx, used[i], after[i], err))
            return false;
    }
    memcpy(used, after, (size_t)r->n_nodes * sizeof *used);
    return true;
}

void placement_remove_session(const placement_request *r, const placement *p, int n_ctx,
                              memory_used *used) {
    for (int i = 0; i < r->n_nodes; i++)
        used[i] = memory_add_sessions(used[i], budget_measure(r, p, i, n_ctx), -1);
}
