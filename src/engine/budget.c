// budget.c: the one memory budget, worked out before any weight is read. Machines that are really
// processes on one host, or in one cgroup, must fit its memory together.
#include "engine/engine.h"

// Experts see only a few of a batch's tokens, so a routed model needs a larger one.
enum { BUDGET_DENSE_BATCH = 512, BUDGET_ROUTED_BATCH = 2048 };

enum { BUDGET_HANDLE_BYTES = 1024 }; // the small structs behind a device, a thread or a session

void budget_mark_blocks(bool *owned, const network *net, int first_layer, int n_layers,
                        bool is_first) {
    for (int i = 0; i < net->n_blocks; i++) {
        int layer = net->blocks[i].layer;
        owned[i] = layer < 0 ? is_first : layer >= first_layer && layer < first_layer + n_layers;
    }
}

static footprint budget_device(const cpu_config *config) {
    footprint f = cpu_measure(config);
    int n_threads = max_int(config->n_threads, config->n_threads_batch);
    f.buffers += (uint64_t)(2 + n_threads) * BUDGET_HANDLE_BYTES;
    f.session += BUDGET_HANDLE_BYTES;
    return f;
}

// A tensor that is not cached passes through memory, before any session has taken its part.
footprint budget_worker(const cpu_config *config, uint32_t flags) {
    const network *net = config->plan->net;
    footprint f = budget_device(config);
    uint64_t row = sizeof(step_span) + (uint64_t)net->width * sizeof(float), largest = 0;
    uint64_t tables = (uint64_t)net->gguf->n_tensors * BUDGET_HANDLE_BYTES;
    f.buffers += (uint64_t)config->n_batch * row + tables + 2 * (uint64_t)PROTOCOL_CHUNK;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (!(flags & OFFER_HAS_FILE) && network_uses(net, config->blocks, w))
            largest = max_u64(largest, w->tensor->size);
    f.buffers += largest - min_u64(largest, f.session);
    return f;
}

static footprint budget_measure(const infer_model *m, const node *n, int n_ctx) {
    bool is_first = n == m->nodes, owned[NETWORK_MAX_BLOCKS];
    if (!is_first && n->info.n_layers == 0) return (footprint){0};
    cpu_config config = m->cpu;
    budget_mark_blocks(owned, &m->net, n->info.first_layer, n->info.n_layers, is_first);
    config.blocks = owned;
    config.n_ctx = n_ctx;
    if (!is_first) {
        config.n_threads = config.n_threads_batch = n->info.n_threads;
        config.mapped = n->offer.flags & OFFER_MAPS_FILE;
        return budget_worker(&config, n->offer.flags);
    }
    footprint f = budget_device(&config);
    f.buffers += m->arena.bytes + pipeline_bytes(m);
    f.session += (uint64_t)n_ctx * sizeof(infer_token) + (uint64_t)m->net.n_vocab * sizeof(float);
    return f;
}

static double budget_total(const node *n) {
    return (double)n->info.weight_bytes + (double)n->info.state_bytes +
           (double)n->info.buffer_bytes;
}

// The node's even share of what would be left of one of its pools; negative if it is overrun.
static double budget_slack(const infer_model *m, const node *n, int index) {
    double room = INFINITY, taken = 0, n_sharing = 0;
    uint64_t id = n->offer.pools[index].id;
    for (const node *other = m->nodes; other < m->nodes + m->info.n_nodes; other++) {
        if (other != n && (!id || other->offer.pools[index].id != id || budget_total(other) == 0))
            continue;
        room = fmin(room, (double)other->offer.pools[index].room);
        taken += budget_total(other);
        n_sharing++;
    }
    return (room - taken) / n_sharing;
}

double budget_try(infer_model *m, int n_ctx) {
    infer_model_info *info = &m->info;
    int usual = m->net.is_routed ? BUDGET_ROUTED_BATCH : BUDGET_DENSE_BATCH;
    int n_batch = m->options.n_batch ? min_int(m->options.n_batch, DEVICE_MAX_BATCH) : usual;
    info->n_ctx = m->cpu.n_ctx = n_ctx;
    info->n_batch = m->cpu.n_batch =
        (int)min_u64((uint64_t)n_batch, (uint64_t)n_ctx * (uint64_t)info->n_sessions);
    for (node *n = m->nodes; n < m->nodes + info->n_nodes; n++) {
        footprint f = budget_measure(m, n, n_ctx);
        n->info.weight_bytes = f.weights;
        n->info.buffer_bytes = f.buffers;
        if (__builtin_mul_overflow(f.session, info->n_sessions, &n->info.state_bytes))
            n->info.state_bytes = UINT64_MAX;
    }
    double overrun = 0;
    for (const node *n = m->nodes; n < m->nodes + info->n_nodes; n++)
        for (int i = 0; i < N_POOLS && budget_total(n) > 0; i++)
            overrun -= fmin(budget_slack(m, n, i), 0);
    return overrun;
}

// Returns the first node that does not fit, or NULL.
static const node *budget_set_limits(infer_model *m) {
    const node *overrun = NULL;
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        double slack = INFINITY;
        for (int i = 0; i < N_POOLS; i++) slack = fmin(slack, budget_slack(m, n, i));
        n->info.memory_limit = (uint64_t)fmin(fmax(budget_total(n) + slack, 0), 0x1p62);
        if (slack < 0 && budget_total(n) > 0 && !overrun) overrun = n;
    }
    return overrun;
}

bool budget_settle(infer_model *m, int largest, infer_error *err) {
    infer_model_info *info = &m->info;
    const node *overrun = budget_set_limits(m);
    const infer_node_info *n = overrun ? &overrun->info : &m->nodes[0].info;
    info->weight_bytes = n->weight_bytes;
    info->state_bytes = n->state_bytes;
    info->buffer_bytes = n->buffer_bytes;
    info->memory_limit = n->memory_limit;
    if (!overrun) return true;
    char place[TCP_NAME_BYTES + 96] = "", advice[96];
    if (info->n_nodes > 1)
        snprintf(place, sizeof place, "%s%s with %d of %d layers: ", n->address ? "worker " : "",
                 n->address ? n->address : "this machine", n->n_layers, info->n_layers);
    if (largest > 0)
        snprintf(advice, sizeof advice, "the largest context that fits is %d", largest);
    else
        snprintf(advice, sizeof advice, "no context fits%s",
                 m->options.mmap ? "" : ", but mmap can run a model larger than memory");
    bool is_shared = n->memory_limit + 1 < machine_room(overrun->offer.pools);
    return FAIL(err, INFER_ERROR_MEMORY,
                "%s%.1f MiB of weights, %.1f MiB of state for %d x %d tokens and %.1f MiB of "
                "buffers do not fit in %.1f MiB%s; %s",
                place, in_mib(n->weight_bytes), in_mib(n->state_bytes), info->n_sessions,
                info->n_ctx, in_mib(n->buffer_bytes), in_mib(n->memory_limit),
                is_shared ? ", its part of a host that it shares" : "", advice);
}

bool budget_admit(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        uint64_t taken = n->info.weight_bytes + n->info.buffer_bytes + n->session_bytes;
        uint64_t needed = budget_measure(m, n, s->n_ctx).session;
        if (needed > n->info.memory_limit - taken)
            return FAIL(err, INFER_ERROR_MEMORY,
                        "a session of %d tokens needs %.1f MiB%s%s, and the budget has %.1f MiB "
                        "left; lower n_ctx, or load the model with more n_sessions",
                        s->n_ctx, in_mib(needed), n->info.address ? " on " : "",
                        n->info.address ? n->info.address : "",
                        in_mib(n->info.memory_limit - taken));
    }
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        n->session_bytes += budget_measure(m, n, s->n_ctx).session;
    return s->is_counted = true;
}

void budget_dismiss(infer_session *s) {
    infer_model *m = s->model;
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes && s->is_counted; n++)
        n->session_bytes -= budget_measure(m, n, s->n_ctx).session;
}
