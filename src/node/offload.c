// offload.c: which of a machine's blocks its GPU runs.
#include "node/node.h"

enum { OFFLOAD_HANDLE_BYTES = 1024 }; // the small structs behind a device, a thread or a session

bool offload_find(node_config *config, offload_options options, infer_error *err) {
    const gpu_adapter *a = &config->adapter;
    if (options.n_gpu_layers < -1 || options.n_cpu_moe < 0)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "n_gpu_layers is %d and n_cpu_moe is %d; they must be at least -1 and 0",
                    options.n_gpu_layers, options.n_cpu_moe);
    if (!gpu_find(&config->adapter, options.device, config->log, err)) return false;
    uint64_t room =
        min_u64(a->free_bytes, options.memory_limit ? options.memory_limit : UINT64_MAX);
    config->gpu = (node_gpu){options.memory_limit ? 0 : a->id,
                             room,
                             min_u64(a->own, room),
                             options.n_gpu_layers,
                             options.n_cpu_moe,
                             ""};
    if (room > 0)
        snprintf(config->gpu.name, sizeof config->gpu.name, "%s (%.44s)", a->name, a->description);
    else if (!options.device && (options.n_gpu_layers || options.n_cpu_moe))
        log_line(config->log, INFER_LOG_WARNING,
                 "there is no GPU to use, so every layer runs on the CPU");
    return true;
}

// The ranks of a tensor split also count the blocks that they sit out, so that all count alike.
static bool offload_counts(const node_config *config, const bool *blocks, int index) {
    return blocks[index] || config->cpu.plan->net->is_shard;
}

// As in llama.cpp, the GPU has the last layers, of which the head counts as one, and the CPU has
// the experts of the first.
static void offload_mark_wanted(const node_config *config, bool *on_gpu) {
    const network *net = config->cpu.plan->net;
    const bool *owned = config->cpu.blocks;
    const node_gpu *g = &config->gpu;
    int n_left = g->n_layers > 0 ? g->n_layers : INT_MAX, n_moe = g->n_cpu_moe;
    for (int i = net->n_blocks - 1; i >= 0; i--) {
        on_gpu[i] = g->free_bytes > 0 && owned[i] && n_left > 0 && gpu_can_run(config->cpu.plan, i);
        // A layer's first block, or the head.
        n_left -= offload_counts(config, owned, i) && i % 2 == 1 && i > 1;
    }
    for (int i = 2; i < net->n_blocks; i += 2)
        if (offload_counts(config, owned, i) && n_moe-- > 0 && block_is_routed(&net->blocks[i]))
            on_gpu[i] = false;
}

// The embedding goes first, as little of it is read; then experts, of which a token reads a few.
uint64_t offload_mark(const node_config *config, bool *on_gpu) {
    const network *net = config->cpu.plan->net;
    bool is_evicted[NETWORK_MAX_BLOCKS] = {false};
    memset(on_gpu, 0, NETWORK_MAX_BLOCKS);
    offload_mark_wanted(config, on_gpu);
    for (int at = 0, n_left = config->n_evicted; at < 2 * net->n_blocks && n_left > 0; at++) {
        int i = at % net->n_blocks;
        bool goes_early = i == 0 || block_is_routed(&net->blocks[i]);
        if (goes_early != (at == i) || !offload_counts(config, on_gpu, i)) continue;
        if (i > 0 && (config->gpu.n_layers || config->gpu.n_cpu_moe)) break;
        is_evicted[i] = on_gpu[i];
        on_gpu[i] = false;
        n_left--;
    }
    uint64_t bytes = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights && config->n_evicted;
         w++)
        if (is_evicted[w->block] && w->block > 0) bytes += weight_bytes(w);
    return bytes;
}

memory_need offload_measure(const node_config *config) {
    const network *net = config->cpu.plan->net;
    bool on_gpu[NETWORK_MAX_BLOCKS], on_cpu[NETWORK_MAX_BLOCKS], uses_gpu = false, uses_cpu = false;
    memory_need d = {.evicted = offload_mark(config, on_gpu)};
    for (int i = 0; i < net->n_blocks; i++) {
        uses_gpu |= on_gpu[i];
        uses_cpu |= on_cpu[i] = config->cpu.blocks[i] && !on_gpu[i];
    }
    cpu_config c = config->cpu;
    c.blocks = on_cpu;
    if (uses_cpu) d.host = cpu_measure(&c);
    d.host.buffers +=
        (uint64_t)(2 + max_int(c.n_threads, c.n_threads_batch)) * OFFLOAD_HANDLE_BYTES;
    d.host.session += OFFLOAD_HANDLE_BYTES;
    if (!uses_gpu) return d;
    gpu_config g = node_gpu_config(config, on_gpu);
    uint64_t beside = 0;
    d.gpu = gpu_measure(&g, &beside);
    d.host.buffers +=
        beside + sizeof *config + (uint64_t)c.n_batch * (uint64_t)c.plan->carried * sizeof(float);
    return d;
}

int offload_fit(const node_config *config, int n_sessions) {
    node_config attempt = *config;
    int most = config->gpu.free_bytes ? config->cpu.plan->net->n_blocks : 0, least = 0;
    while (least < most) {
        attempt.n_evicted = least == 0 ? 0 : (least + most) / 2;
        if (memory_used_add((memory_used){0}, offload_measure(&attempt), true, n_sessions).gpu <=
            (double)config->gpu.free_bytes)
            most = attempt.n_evicted;
        else
            least = attempt.n_evicted + 1;
    }
    return least;
}

void offload_explain(const node_config *config, const char *machine_name) {
    const network *net = config->cpu.plan->net;
    bool on_gpu[NETWORK_MAX_BLOCKS];
    uint64_t evicted = offload_mark(config, on_gpu);
    char list[256] = "", item[48];
    for (int i = 0, n = 0; i < net->n_blocks; i++, n = 0) {
        const char *kind = block_name(&net->blocks[i]);
        for (int other = 0; other < net->n_blocks && (other <= i || n > 0); other++)
            if (config->cpu.blocks[other] && !on_gpu[other] &&
                block_name(&net->blocks[other]) == kind)
                n += other < i ? -NETWORK_MAX_BLOCKS : 1; // a kind is listed at its first block
        snprintf(item, sizeof item, n > 1 ? "%s x %d" : "%s", kind, n);
        if (n > 0) list_append(list, sizeof list, item);
    }
    if (config->gpu.free_bytes > 0 && *list)
        log_line(config->log, evicted ? INFER_LOG_WARNING : INFER_LOG_NOTICE,
                 "%s runs these blocks on its CPU%s: %s", machine_name,
                 evicted ? ", as they do not fit its GPU" : "", list);
}
