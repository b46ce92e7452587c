// device.c: a machine's CPU and GPU as one device, which hands the rows from one to the other.
#include "node/node.h"

typedef struct local {
    device device;
    node_config config;
    arena arena;
    device *parts[2]; // the CPU and the GPU; NULL: it has no blocks, or it was lost
    bool blocks[2][NETWORK_MAX_BLOCKS];
    float *residual;
} local;

uint64_t local_speed(const node_config *config, infer_error *err) {
    if (config->gpu.free_bytes == 0 || config->adapter.is_software)
        return cpu_speed(&config->cpu, err);
    return config->adapter.has_matrix ? UINT64_C(10000000000000) : UINT64_C(1000000000000);
}

static void local_close_session(device *d, int session) {
    device **parts = ((local *)d)->parts;
    for (int i = 0; i < 2; i++)
        if (parts[i]) parts[i]->close_session(parts[i], session);
}

static bool local_open_session(device *d, int session, int n_ctx, infer_error *err) {
    device **parts = ((local *)d)->parts;
    for (int i = 0; i < 2; i++) {
        if (!parts[i] || parts[i]->open_session(parts[i], session, n_ctx, err)) continue;
        local_close_session(d, session);
        return false;
    }
    return true;
}

// The blocks after `last` that one part runs. They are empty at `end`.
static block_range local_next_run(const local *l, block_range last, int end) {
    block_range run = {last.end, last.end};
    while (run.end < end && l->blocks[1][run.end] == l->blocks[1][run.first]) run.end++;
    return run;
}

static bool local_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    local *l = (local *)d;
    step own = *s;
    if (blocks.first == 0 && blocks.end == l->config.cpu.plan->net->n_blocks)
        own.residual = l->residual;
    for (block_range run = {0, blocks.first};
         (run = local_next_run(l, run, blocks.end)).first < blocks.end;) {
        device *part = l->parts[l->blocks[1][run.first]];
        if (step_rows_at(s, l->config.cpu.plan, run.first) > 0 &&
            !part->submit(part, &own, run, err))
            return false;
    }
    return true;
}

static bool local_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                 block_range blocks, infer_error *err) {
    local *l = (local *)d;
    for (block_range run = {0, blocks.first};
         (run = local_next_run(l, run, blocks.end)).first < blocks.end;) {
        device *part = l->parts[l->blocks[1][run.first]];
        size_t size = transfer_bytes(x, l->config.cpu.plan, run);
        if (size > 0 && !part->transfer_state(part, x, bytes, run, err)) return false;
        bytes += size;
    }
    return true;
}

static bool local_start_gpu(local *l, const monitor *m, infer_error *err) {
    gpu_config config = node_gpu_config(&l->config, l->blocks[1]);
    return (l->parts[1] = gpu_new(&config, m, err)) != NULL;
}

// All that a lost GPU held is gone, weights included.
static bool local_revive(device *d, const monitor *m, infer_error *err) {
    local *l = (local *)d;
    const gguf *g = l->config.cpu.plan->net->gguf;
    device *old = l->parts[1];
    if (old && old->revive(old, m, err)) return true;
    if (!l->config.can_reload)
        return FAIL(err, INFER_ERROR_DEVICE, "%s was lost with its weights; load the model again",
                    l->config.adapter.name);
    for (const file *f = g->files; f < g->files + g->n_files; f++)
        if (file_has_changed(f))
            return FAIL(err, INFER_ERROR_DEVICE,
                        "%s was lost, and %s has changed since it was loaded",
                        l->config.adapter.name, f->name);
    if (old) old->free(old);
    d->n_starts++;
    log_line(l->config.log, INFER_LOG_NOTICE,
             "%s was lost; it will load its weights, and each history is evaluated again",
             l->config.adapter.name);
    return local_start_gpu(l, &(monitor){m->user, NULL, m->cancel}, err);
}

static void local_free(device *d) {
    local *l = (local *)d;
    for (int i = 0; i < 2; i++)
        if (l->parts[i]) l->parts[i]->free(l->parts[i]);
    arena_free(&l->arena);
}

// The two loads, reported as one.
typedef struct local_load {
    const monitor *monitor;
    uint64_t before, total;
} local_load;

static void local_progress(void *user, uint64_t done, uint64_t total) {
    const local_load *load = user;
    const monitor *m = load->monitor;
    (void)total;
    if (m->progress)
        m->progress(m->user, min_u64(load->before + done, load->total - 1), load->total);
}

static bool local_cancel(void *user) {
    const monitor *m = ((const local_load *)user)->monitor;
    return m->cancel && m->cancel(m->user);
}

static bool local_start(local *l, const monitor *m, infer_error *err) {
    cpu_config config = l->config.cpu;
    const network *net = config.plan->net;
    bool uses_cpu = false;
    offload_mark(&l->config, l->blocks[1]);
    for (int i = 0; i < net->n_blocks; i++)
        uses_cpu |= l->blocks[0][i] = config.blocks[i] && !l->blocks[1][i];
    config.blocks = l->blocks[0];
    memory_need d = offload_measure(&l->config);
    local_load load = {m, 0, d.gpu.weights + d.host.weights};
    const monitor hooks = {&load, local_progress, local_cancel};
    l->residual = arena_reserve(&l->arena, (size_t)config.n_batch,
                                (size_t)config.plan->carried * sizeof(float), err);
    if (!l->residual || !local_start_gpu(l, &hooks, err)) return false;
    load.before = d.gpu.weights;
    return (!uses_cpu || (l->parts[0] = cpu_new(&config, &hooks, err))) &&
           monitor_report(m, load.total, load.total, err);
}

device *node_device_new(const node_config *config, const monitor *m, infer_error *err) {
    if (offload_measure(config).gpu.buffers == 0) return cpu_new(&config->cpu, m, err);
    arena a = {.allocator = config->cpu.allocator};
    local *l = arena_alloc(&a, 1, sizeof *l, err);
    if (!l) return NULL;
    l->device = (device){local_open_session,   local_close_session,    local_submit,
                         local_transfer_state, .revive = local_revive, .free = local_free};
    l->config = *config;
    l->arena = a;
    if (local_start(l, m, err)) return &l->device;
    local_free(&l->device);
    return NULL;
}
