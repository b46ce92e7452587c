// device.c: a node's CPU and GPU as one device, which hands the residual from one to the other.
#include "node/node.h"

enum { NODE_CPU, NODE_GPU, N_NODE_PARTS };

typedef struct node_device {
    device device;
    node_config config;
    arena arena;
    device *parts[N_NODE_PARTS]; // NULL: the CPU has no blocks, or the GPU was lost
    offload_marks marks;
    expert_store store;
    float *residual;
} node_device;

static void node_close_session(device *d, int session) {
    device **parts = ((node_device *)d)->parts;
    for (int i = 0; i < N_NODE_PARTS; i++)
        if (parts[i]) parts[i]->close_session(parts[i], session);
}

static bool node_open_session(device *d, int session, int n_ctx, infer_error *err) {
    device **parts = ((node_device *)d)->parts;
    for (int i = 0; i < N_NODE_PARTS; i++) {
        if (!parts[i] || parts[i]->open_session(parts[i], session, n_ctx, err)) continue;
        node_close_session(d, session);
        return false;
    }
    return true;
}

static device *node_part_of(const node_device *n, int block) {
    return n->parts[n->marks.on_gpu[block] ? NODE_GPU : NODE_CPU];
}

// The blocks from `first` on, and before `end`, that the same part runs.
static block_range node_run_from(const node_device *n, int first, int end) {
    const bool *on_gpu = n->marks.on_gpu;
    block_range run = {first, first + 1};
    while (run.end < end && on_gpu[run.end] == on_gpu[first]) run.end++;
    return run;
}

static bool node_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    node_device *n = (node_device *)d;
    const plan *p = n->config.cpu.plan;
    step own = *s;
    // A step through the whole model brings no buffer for the residual.
    if (blocks.first == 0 && blocks.end == p->net->n_blocks) own.residual = n->residual;
    for (int first = blocks.first; first < blocks.end;) {
        const block_range run = node_run_from(n, first, blocks.end);
        device *part = node_part_of(n, first);
        if (step_rows_at(s, p, first) > 0 && !part->submit(part, &own, run, err)) return false;
        first = run.end;
    }
    return true;
}

static bool node_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                block_range blocks, infer_error *err) {
    node_device *n = (node_device *)d;
    for (int first = blocks.first; first < blocks.end;) {
        const block_range run = node_run_from(n, first, blocks.end);
        device *part = node_part_of(n, first);
        size_t size = transfer_bytes(x, n->config.cpu.plan, run);
        if (size > 0 && !part->transfer_state(part, x, bytes, run, err)) return false;
        bytes += size;
        first = run.end;
    }
    return true;
}

static bool node_start_gpu(node_device *n, const monitor *m, infer_error *err) {
    gpu_config config = offload_gpu_config(&n->config, &n->marks);
    config.store = &n->store;
    n->parts[NODE_GPU] = gpu_new(&config, m, err);
    return n->parts[NODE_GPU] != NULL;
}

// All that a lost GPU held is gone, so its weights are loaded again.
static bool node_revive(device *d, const monitor *m, infer_error *err) {
    node_device *n = (node_device *)d;
    const gguf *g = n->config.cpu.plan->net->gguf;
    const char *name = n->config.adapter.name;
    device *old = n->parts[NODE_GPU];
    if (old && old->revive(old, m, err)) return true;
    if (!n->config.can_reload)
        return FAIL(err, INFER_ERROR_DEVICE, "%s was lost with its weights; load the model again",
                    name);
    for (const file *f = g->files; f < g->files + g->n_files; f++)
        if (file_has_changed(f))
            return FAIL(err, INFER_ERROR_DEVICE,
                        "%s was lost, and %s has changed since it was loaded", name, f->name);
    if (old) old->free(old);
    d->n_starts++;
    log_line(n->config.log, INFER_LOG_NOTICE,
             "%s was lost; it will load its weights, and each history is evaluated again", name);
    return node_start_gpu(n, &(monitor){.user = m->user, .cancel = m->cancel}, err);
}

static void node_free(device *d) {
    node_device *n = (node_device *)d;
    for (int i = 0; i < N_NODE_PARTS; i++)
        if (n->parts[i]) n->parts[i]->free(n->parts[i]);
    arena_free(&n->arena);
}

// The GPU's load and the CPU's, reported as one.
typedef struct node_load {
    const monitor *monitor;
    uint64_t before, total; // bytes
} node_load;

static void node_load_progress(void *user, uint64_t done, uint64_t total) {
    const node_load *load = user;
    const monitor *m = load->monitor;
    (void)total;
    if (m->progress)
        m->progress(m->user, min_u64(load->before + done, load->total - 1), load->total);
}

static bool node_load_cancel(void *user) {
    const monitor *m = ((const node_load *)user)->monitor;
    return m->cancel && m->cancel(m->user);
}

static bool node_start(node_device *n, const monitor *m, infer_error *err) {
    cpu_config config = n->config.cpu;
    bool uses_cpu = false;
    offload_mark(&n->config, &n->marks);
    for (int i = 0; i < config.plan->net->n_blocks; i++) uses_cpu |= n->marks.on_cpu[i];
    config.blocks = n->marks.on_cpu;
    n->residual = arena_reserve(&n->arena, (size_t)config.n_batch,
                                (size_t)config.plan->carried * sizeof(float), err);
    if (!n->residual) return false;

    const memory_need need = memory_of_device(&n->config);
    node_load load = {.monitor = m, .total = need.gpu.weights + need.host.weights};
    const monitor hooks = {&load, node_load_progress, node_load_cancel};
    if (!node_start_gpu(n, &hooks, err)) return false;
    load.before = need.gpu.weights;
    if (uses_cpu) {
        n->parts[NODE_CPU] = cpu_new(&config, &hooks, err);
        if (!n->parts[NODE_CPU]) return false;
        n->store = cpu_expert_store(n->parts[NODE_CPU]);
    }
    return monitor_report(m, load.total, load.total, err);
}

device *node_device_new(const node_config *config, const monitor *m, infer_error *err) {
    bool uses_gpu = WITH_GPU && memory_of_device(config).gpu.buffers > 0;
    if (!uses_gpu) return cpu_new(&config->cpu, m, err);
    arena a = {.allocator = config->cpu.allocator};
    node_device *n = arena_alloc(&a, 1, sizeof *n, err);
    if (!n) return NULL;
    n->device = (device){
        .open_session = node_open_session,
        .close_session = node_close_session,
        .submit = node_submit,
        .transfer_state = node_transfer_state,
        .revive = node_revive,
        .free = node_free,
    };
    n->config = *config;
    n->arena = a;
    if (node_start(n, m, err)) return &n->device;
    node_free(&n->device);
    return NULL;
}
