// budget.c: the one memory budget, worked out before any weight is read. Machines that are really
// processes on one host, or in one cgroup, must fit its memory together.
#include "cluster/tp_rank.h"
#include "engine/engine.h"

// Experts see only a few of a batch's tokens, so a routed model needs a larger one.
enum { BUDGET_DENSE_BATCH = 512, BUDGET_ROUTED_BATCH = 2048 };

enum { BUDGET_TENSOR_BYTES = 1024 }; // in a worker's tables

void budget_mark_blocks(bool *owned, const network *net, int first_layer, int n_layers,
                        bool is_first) {
    for (int i = 0; i < net->n_blocks; i++) {
        int layer = net->blocks[i].layer;
        owned[i] = layer < 0 ? is_first : layer >= first_layer && layer < first_layer + n_layers;
    }
}

// A tensor that is not cached passes through memory, before any session has taken its part.
memory_need budget_worker(const node_config *config, uint32_t flags) {
    const network *net = config->cpu.plan->net;
    memory_need d = offload_measure(config);
    uint64_t row = sizeof(step_span) + (uint64_t)config->cpu.plan->carried * sizeof(float),
             largest = 0;
    uint64_t tables = (uint64_t)net->gguf->n_tensors * BUDGET_TENSOR_BYTES;
    d.host.buffers += (uint64_t)config->cpu.n_batch * row + tables + 2 * (uint64_t)PROTOCOL_CHUNK +
                      protocol_state_bytes(config->cpu.plan, config->cpu.blocks);
    if (net->is_shard) d.host.buffers += tp_rank_bytes(config->cpu.plan, config->cpu.n_batch);
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (!(flags & OFFER_HAS_FILE) && network_uses(net, config->cpu.blocks, w))
            largest = max_u64(largest, net->is_shard ? weight_bytes(w) : w->tensor->size);
    d.host.buffers += largest - min_u64(largest, d.host.session);
    return d;
}

node_config budget_config(const infer_model *m, const node *n, bool *owned) {
    node_config config = m->local;
    budget_mark_blocks(owned, &m->net, n->info.first_layer, n->info.n_layers, n == m->nodes);
    if (n->shard) memcpy(owned, n->shard->owned, (size_t)m->net.n_blocks);
    config.cpu.plan = n->shard ? &n->shard->plan : &m->plan;
    config.cpu.blocks = owned;
    config.gpu = n->offer.gpu;
    config.n_evicted = n->n_evicted;
    if (n != m->nodes) {
        config.cpu.n_threads = config.cpu.n_threads_batch = n->info.n_threads;
        config.cpu.mapped = n->offer.flags & OFFER_MAPS_FILE;
    }
    return config;
}

static memory_need budget_measure(const infer_model *m, const node *n, int n_ctx) {
    bool owned[NETWORK_MAX_BLOCKS];
    if (n != m->nodes && n->info.n_layers == 0) return (memory_need){0};
    node_config config = node_config_for_session(budget_config(m, n, owned), n_ctx);
    if (n != m->nodes) return budget_worker(&config, n->offer.flags);
    memory_need d = offload_measure(&config), drafting = drafter_measure(m, &config);
    d.host = footprint_add(d.host, drafting.host);
    d.gpu = footprint_add(d.gpu, drafting.gpu);
    d.host.buffers += m->arena.bytes + pipeline_bytes(m) + (n->shard ? tp_group_bytes(m) : 0);
    d.host.session +=
        (uint64_t)n_ctx * sizeof(infer_token) + sizeof(infer_session) +
        (1 + (uint64_t)m->net.draft_inputs.n_tentative) * (uint64_t)m->net.n_vocab * sizeof(float);
    return d;
}

static memory_used budget_planned(const infer_model *m, const node *n) {
    return memory_used_add((memory_used){0}, n->memory_need, true, m->info.n_sessions);
}

static double budget_total(const infer_model *m, const node *n) {
    return memory_used_on_host(budget_planned(m, n), &n->offer.gpu) +
           (n == m->nodes ? (double)m->info.prompt_cache_bytes : 0);
}

static double budget_gpu_overrun(const infer_model *m, const node *n) {
    return fmax(budget_planned(m, n).gpu - (double)n->offer.gpu.free_bytes, 0);
}

static uint64_t budget_state(const infer_model *m, footprint f) {
    return (uint64_t)fmin((double)f.session * m->info.n_sessions, 0x1p62);
}

// The node's even share of what would be left of one of its pools; negative if it is overrun.
static double budget_slack(const infer_model *m, const node *n, int index) {
    double room = INFINITY, taken = 0, n_sharing = 0;
    uint64_t id = n->offer.pools[index].id;
    for (const node *other = m->nodes; other < m->nodes + m->info.n_nodes; other++) {
        if (other != n &&
            (!id || other->offer.pools[index].id != id || budget_total(m, other) == 0))
            continue;
        room = fmin(room, (double)other->offer.pools[index].free_bytes);
        taken += budget_total(m, other);
        n_sharing++;
    }
    return (room - taken) / n_sharing;
}

static int budget_fit_gpu(const infer_model *m, const node *n) {
    bool owned[NETWORK_MAX_BLOCKS];
    node_config config = budget_config(m, n, owned);
    config.n_evicted = 0;
    if (n == m->nodes && config.gpu.free_bytes > 0) {
        double drafting =
            memory_used_add((memory_used){0}, drafter_measure(m, &config), true, m->info.n_sessions)
                .gpu;
        config.gpu.free_bytes = (uint64_t)fmax((double)config.gpu.free_bytes - drafting, 1);
    }
    return offload_fit(&config, m->info.n_sessions);
}

// The ranks of a tensor split must choose their experts on one kind of device, so all follow the
// one with the least room.
static void budget_fit_gpus(infer_model *m) {
    node *end = m->nodes + m->info.n_nodes;
    int most = 0;
    for (node *n = m->nodes; n < end; n++)
        most = max_int(most, n->n_evicted = budget_fit_gpu(m, n));
    for (node *n = m->nodes; n < end; n++)
        if (n->shard && m->net.is_routed) n->n_evicted = most;
}

double budget_try(infer_model *m, int n_ctx) {
    infer_model_info *info = &m->info;
    int usual = m->net.is_routed ? BUDGET_ROUTED_BATCH : BUDGET_DENSE_BATCH;
    int n_batch = m->options.n_batch ? min_int(m->options.n_batch, DEVICE_MAX_BATCH) : usual;
    info->n_ctx = m->local.cpu.n_ctx = n_ctx;
    info->n_batch = m->local.cpu.n_batch =
        (int)min_u64((uint64_t)n_batch, (uint64_t)n_ctx * (uint64_t)info->n_sessions);
    budget_fit_gpus(m);
    uint64_t session_bytes = 0;
    for (node *n = m->nodes; n < m->nodes + info->n_nodes; n++) {
        memory_need d = n->memory_need = budget_measure(m, n, n_ctx);
        session_bytes += d.host.session + d.gpu.session;
        n->info.weight_bytes = d.host.weights;
        n->info.buffer_bytes = d.host.buffers;
        n->info.state_bytes = budget_state(m, d.host);
        n->info.gpu_weight_bytes = d.gpu.weights;
        n->info.gpu_buffer_bytes = d.gpu.buffers;
        n->info.gpu_state_bytes = budget_state(m, d.gpu);
        n->info.gpu_memory_limit = n->offer.gpu.free_bytes;
    }
    // A context that is left to us leaves some room for the prompt cache.
    info->prompt_cache_bytes =
        m->options.n_ctx ? 0 : min_u64(reuse_wanted_bytes(m), session_bytes / 4);
    double overrun = 0;
    for (const node *n = m->nodes; n < m->nodes + info->n_nodes; n++) {
        overrun += budget_gpu_overrun(m, n);
        for (int i = 0; i < N_POOLS && budget_total(m, n) > 0; i++)
            overrun -= fmin(budget_slack(m, n, i), 0);
    }
    return overrun;
}

// Returns the first node that does not fit, or NULL.
static const node *budget_set_limits(infer_model *m) {
    const node *overrun = NULL;
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        double slack = INFINITY;
        for (int i = 0; i < N_POOLS; i++) slack = fmin(slack, budget_slack(m, n, i));
        n->info.memory_limit = (uint64_t)fmin(fmax(budget_total(m, n) + slack, 0), 0x1p62);
        n->memory_used = memory_used_add((memory_used){0}, n->memory_need, true, 0);
        if (!overrun && ((slack < 0 && budget_total(m, n) > 0) || budget_gpu_overrun(m, n) > 0))
            overrun = n;
    }
    return overrun;
}

static bool budget_refuse(const infer_model *m, const node *overrun, int largest,
                          infer_error *err) {
    const infer_node_info *n = &overrun->info;
    const node_gpu *g = &overrun->offer.gpu;
    char place[TCP_NAME_BYTES + 96] = "", advice[96], where[96] = "";
    const char *kind = overrun->device ? "worker " : "",
               *name = n->address ? n->address : "this machine";
    if (overrun->shard)
        snprintf(place, sizeof place, "%s%s with its part of the tensors: ", kind, name);
    else if (m->info.n_nodes > 1)
        snprintf(place, sizeof place, "%s%s with %d of %d layers: ", kind, name, n->n_layers,
                 m->info.n_layers);
    bool is_gpu = budget_gpu_overrun(m, overrun) > 0, on_host = !is_gpu,
         on_gpu = is_gpu || g->own < g->free_bytes;
    if (largest > 0)
        snprintf(advice, sizeof advice, "the largest context that fits is %d", largest);
    else
        snprintf(advice, sizeof advice, "no context fits%s",
                 is_gpu            ? " unless the GPU is given fewer layers"
                 : m->options.mmap ? ""
                                   : ", but mmap can run a model larger than memory");
    if (is_gpu)
        snprintf(where, sizeof where, " on %s", g->name);
    else if (n->memory_limit + 1 < machine_free_bytes(overrun->offer.pools))
        snprintf(where, sizeof where, ", its part of a host that it shares");
    return FAIL(err, INFER_ERROR_MEMORY,
                "%s%.1f MiB of weights, %.1f MiB of state for %d x %d tokens and %.1f MiB of "
                "buffers do not fit in %.1f MiB%s; %s",
                place, in_mib(on_host * n->weight_bytes + on_gpu * n->gpu_weight_bytes),
                in_mib(on_host * n->state_bytes + on_gpu * n->gpu_state_bytes), m->info.n_sessions,
                m->info.n_ctx, in_mib(on_host * n->buffer_bytes + on_gpu * n->gpu_buffer_bytes),
                in_mib(is_gpu ? g->free_bytes : n->memory_limit + on_gpu * g->own), where, advice);
}

bool budget_settle(infer_model *m, int largest, infer_error *err) {
    m->info.prompt_cache_bytes = 0;
    const node *overrun = budget_set_limits(m);
    const infer_node_info *own = &m->nodes[0].info;
    double left = fmax((double)own->memory_limit - budget_total(m, m->nodes) - 1, 0);
    m->info.prompt_cache_bytes = min_u64(reuse_wanted_bytes(m), (uint64_t)left);
    m->nodes[0].memory_used.host += (double)m->info.prompt_cache_bytes;
    m->info.weight_bytes = own->weight_bytes;
    m->info.state_bytes = own->state_bytes;
    m->info.buffer_bytes = own->buffer_bytes;
    m->info.memory_limit = own->memory_limit;
    return !overrun || budget_refuse(m, overrun, largest, err);
}

static void budget_count(infer_session *s, int n_sessions) {
    infer_model *m = s->model;
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        n->memory_used =
            memory_used_add(n->memory_used, budget_measure(m, n, s->n_ctx), false, n_sessions);
    s->is_counted = n_sessions > 0;
}

bool budget_admit(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        const node_gpu *g = &n->offer.gpu;
        memory_used after =
            memory_used_add(n->memory_used, budget_measure(m, n, s->n_ctx), false, 1);
        bool is_gpu = after.gpu > (double)g->free_bytes;
        double taken = is_gpu ? n->memory_used.gpu : memory_used_on_host(n->memory_used, g);
        double needed = (is_gpu ? after.gpu : memory_used_on_host(after, g)) - taken;
        double left = (double)(is_gpu ? g->free_bytes : n->info.memory_limit) - taken;
        if (needed > left)
            return FAIL(
                err, INFER_ERROR_MEMORY,
                "a session of %d tokens needs %.1f MiB%s%s%s%s, and the budget has %.1f MiB "
                "left; lower n_ctx, or load the model with more n_sessions",
                s->n_ctx, needed / (1 << 20), is_gpu ? " on " : "", is_gpu ? g->name : "",
                n->info.address ? " on " : "", n->info.address ? n->info.address : "",
                left / (1 << 20));
    }
    budget_count(s, 1);
    return true;
}

void budget_dismiss(infer_session *s) {
    if (s->is_counted) budget_count(s, -1);
}
