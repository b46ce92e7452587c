// node.h: one machine's blocks, divided between its CPU and its GPU.
#ifndef INFER_NODE_H
#define INFER_NODE_H

#include "cluster/protocol.h"
#include "cpu/cpu.h"
#include "vulkan/gpu.h"

typedef struct node_config {
    cpu_config cpu; // with all of the machine's blocks
    gpu_adapter adapter;
    node_gpu gpu;    // what is on offer of it
    int n_evicted;   // blocks that make way for the CPU, since they do not fit
    bool can_reload; // the weights can be read again, should the GPU be lost
    const logger *log;
    int n_ctx_loaded; // see node_config_for_session
} node_config;

// For measuring a session that may be shorter than the model's.
INFER_INLINE node_config node_config_for_session(node_config config, int n_ctx) {
    config.n_ctx_loaded = config.cpu.n_ctx;
    config.cpu.n_ctx = n_ctx;
    return config;
}

// What a machine would take of each kind of memory.
typedef struct memory_need {
    footprint host, gpu;
    uint64_t evicted; // bytes of weights
} memory_need;

// What it has taken.
typedef struct memory_used {
    double host, gpu;
} memory_used;

INFER_INLINE memory_used memory_used_add(memory_used l, memory_need d, bool with_fixed,
                                         double n_sessions) {
    l.host += n_sessions * (double)d.host.session +
              with_fixed * (double)(d.host.weights + d.host.buffers);
    l.gpu +=
        n_sessions * (double)d.gpu.session + with_fixed * (double)(d.gpu.weights + d.gpu.buffers);
    return l;
}

// Unified memory comes out of the host's.
INFER_INLINE double memory_used_on_host(memory_used l, const node_gpu *g) {
    return l.host + fmax(fmin(l.gpu, (double)g->free_bytes) - (double)g->own, 0);
}

// The options of a model or of a worker that concern its GPU.
typedef struct offload_options {
    const char *device;
    int n_gpu_layers, n_cpu_moe;
    uint64_t memory_limit;
} offload_options;

// ---- offload.c

// Sets the config's adapter and gpu.
INFER_PRIVATE bool offload_find(node_config *config, offload_options options, infer_error *err);

// Flags the blocks that go to the GPU, of NETWORK_MAX_BLOCKS. Returns the bytes of the weights that
// were evicted.
INFER_PRIVATE uint64_t offload_mark(const node_config *config, bool *on_gpu);

INFER_PRIVATE memory_need offload_measure(const node_config *config);

// The fewest evictions that make the rest fit the GPU, as far as the options allow any.
INFER_PRIVATE int offload_fit(const node_config *config, int n_sessions);

// Logs what is on the GPU, and what is not.
INFER_PRIVATE void offload_explain(const node_config *config, const char *machine_name);

// ---- local.c

// Multiply-adds a second: the CPU's from a trial, or a GPU's from its kind. 0 on failure.
INFER_PRIVATE uint64_t local_speed(const node_config *config, infer_error *err);

INFER_PRIVATE device *node_device_new(const node_config *config, const monitor *m,
                                      infer_error *err);

INFER_INLINE gpu_config node_gpu_config(const node_config *config, const bool *on_gpu) {
    const cpu_config *c = &config->cpu;
    return (gpu_config){c->plan,
                        on_gpu,
                        &config->adapter,
                        c->allocator,
                        c->n_ctx,
                        c->n_batch,
                        c->n_threads_batch,
                        c->profiler,
                        config->n_ctx_loaded};
}

#endif
