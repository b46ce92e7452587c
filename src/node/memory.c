// memory.c: what a node needs of its host's memory and of its GPU's, before any weight is read.
#include "node/node.h"

enum { MEMORY_HANDLE_BYTES = 1024 }; // for the small structs behind a device, a thread or a session

memory_need memory_of_device(const node_config *config) {
    const network *net = config->cpu.plan->net;
    offload_marks marks;
    offload_mark(config, &marks);
    memory_need need = {.evicted = marks.evicted};
    bool uses_gpu = false, uses_cpu = false;
    for (int i = 0; i < net->n_blocks; i++) {
        uses_gpu |= marks.on_gpu[i];
        uses_cpu |= marks.on_cpu[i];
    }
    cpu_config on_host = config->cpu;
    on_host.blocks = marks.on_cpu;
    if (uses_cpu) need.host = cpu_measure(&on_host);
    int n_threads = max_int(on_host.n_threads, on_host.n_threads_batch);
    need.host.buffers += (uint64_t)(2 + n_threads) * MEMORY_HANDLE_BYTES;
    need.host.session += MEMORY_HANDLE_BYTES;
    if (!WITH_GPU || !uses_gpu) return need;

    const gpu_config on_device = offload_gpu_config(config, &marks);
    uint64_t host_bytes = 0;
    need.gpu = gpu_measure(&on_device, &host_bytes);
    uint64_t residual_bytes =
        (uint64_t)on_host.n_batch * (uint64_t)on_host.plan->carried * sizeof(float);
    need.host.buffers += host_bytes + sizeof *config + sizeof marks + residual_bytes;
    return need;
}

static memory_need memory_with_overhead(const node_config *config, memory_overhead overhead) {
    memory_need need = memory_of_device(config);
    need.host.buffers += overhead.fixed + overhead.per_row * (uint64_t)config->cpu.n_batch;
    need.host.session += overhead.per_session + overhead.per_token * (uint64_t)config->cpu.n_ctx;
    return need;
}

memory_need memory_of_coordinator(const node_config *config, const node_drafter *drafter,
                                  memory_overhead overhead) {
    memory_need need = memory_with_overhead(config, overhead);
    if (!WITH_DRAFT_NETWORKS || !drafter->plan) return need;
    const node_config drafting = node_config_for_drafter(config, drafter);
    const memory_need more = memory_of_device(&drafting);
    need.host = footprint_add(need.host, more.host);
    need.gpu = footprint_add(need.gpu, more.gpu);
    return need;
}

// A tensor that a worker is sent may have to pass through its memory. No session is open then, so
// the tensor can use the room of one.
memory_need memory_of_worker(const node_config *config, bool has_file, memory_overhead overhead) {
    const network *net = config->cpu.plan->net;
    memory_need need = memory_with_overhead(config, overhead);
    need.host.buffers += memory_of_transfer(config->cpu.plan, config->cpu.blocks);
    if (has_file) return need;
    uint64_t largest = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (network_uses(net, config->cpu.blocks, w))
            largest = max_u64(largest, net->is_shard ? weight_bytes(w) : w->tensor->size);
    need.host.buffers += largest - min_u64(largest, need.host.session);
    return need;
}

size_t memory_of_transfer(const plan *p, const bool *blocks) {
    const state_transfer page = {.kind = TRANSFER_PAGE, .end = NODE_MAX_PAGE};
    const state_transfer snapshot = {.kind = TRANSFER_LIVE,
                                     .end = p->net->window - 1 + attention_window_slack(0)};
    size_t most = 0;
    for (int i = 0; i < p->net->n_blocks; i++) {
        if (!blocks[i]) continue;
        const block_range one = {i, i + 1};
        most = max_u64(most, transfer_bytes(&page, p, one));
        most = max_u64(most, transfer_bytes(&snapshot, p, one));
    }
    return most;
}

static bool memory_fits_gpu(node_config config, gpu_fit fit, int n_sessions) {
    config.fit = fit;
    return memory_total(memory_of_device(&config), n_sessions).gpu <= (double)config.gpu.free_bytes;
}

int memory_count_evictions(const node_config *config, int n_sessions) {
    if (config->gpu.free_bytes == 0 || memory_fits_gpu(*config, (gpu_fit){0}, n_sessions)) return 0;
    int most = offload_count_evictions(config, EVICT_THE_REST), least = min_int(most, 1);
    while (least < most) {
        int middle = (least + most) / 2;
        if (memory_fits_gpu(*config, (gpu_fit){.n_evicted = middle}, n_sessions))
            most = middle;
        else
            least = middle + 1;
    }
    return least;
}

// Options that say what the GPU runs leave the rest of its memory free.
int memory_count_expert_slots(const node_config *config, int n_sessions) {
    const network *net = config->cpu.plan->net;
    if (config->fit.n_evicted == 0 || config->gpu.n_layers || config->gpu.n_cpu_moe) return 0;
    offload_marks marks;
    offload_mark(config, &marks);
    int least = 0, most = 0;
    for (int i = 0; i < net->n_blocks; i++)
        if (marks.has_stored_experts[i])
            most = max_int(most, gpu_most_expert_slots(&net->blocks[i].feed_forward));
    while (least < most) {
        const int middle = most - (most - least) / 2;
        if (memory_fits_gpu(*config, (gpu_fit){config->fit.n_evicted, middle}, n_sessions))
            least = middle;
        else
            most = middle - 1;
    }
    return least;
}
