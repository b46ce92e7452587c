// node.c: what a node has, and the configs of what it runs.
#include "node/node.h"

void infer_machine_describe(infer_machine_info *info) {
    if (!info) return;
    thread_layout_describe(info, "");
    info->isa = kernels_find(NULL, NULL)->name;
}

bool node_find_gpu(node_config *config, gpu_options options, infer_error *err) {
    const gpu_adapter *adapter = &config->adapter;
    if (options.n_gpu_layers < -1 || options.n_cpu_moe < 0)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "n_gpu_layers is %d and n_cpu_moe is %d; they must be at least -1 and 0",
                    options.n_gpu_layers, options.n_cpu_moe);
    if (!gpu_find_for(&config->adapter, options.device, options.model_bytes, config->log, err))
        return false;
    if (WITH_GPU && gpu_recall_tuning(&config->adapter, options.verdict_folder))
        log_line(config->log, INFER_LOG_INFO, "%s uses its tuning in %s", adapter->name,
                 options.verdict_folder);
    uint64_t free_bytes = adapter->free_bytes;
    if (options.memory_limit) free_bytes = min_u64(free_bytes, options.memory_limit);
    config->gpu = (node_gpu){
        .id = options.memory_limit ? 0 : adapter->id,
        .free_bytes = free_bytes,
        .own = min_u64(adapter->own, free_bytes),
        .n_layers = options.n_gpu_layers,
        .n_cpu_moe = options.n_cpu_moe,
    };
    if (free_bytes > 0)
        snprintf(config->gpu.name, sizeof config->gpu.name, "%s (%.44s)", adapter->name,
                 adapter->description);
    else if (!options.device && (options.n_gpu_layers || options.n_cpu_moe))
        log_line(config->log, INFER_LOG_WARNING,
                 "there is no GPU to use, so every layer runs on the CPU");
    return true;
}

node_resources node_find_resources(const node_config *config, uint64_t memory_limit) {
    node_resources resources = {
        .gpu = config->gpu,
        .n_threads = max_int(config->cpu.n_threads, config->cpu.n_threads_batch),
    };
    snprintf(resources.isa, sizeof resources.isa, "%s", config->cpu.kernels->name);
    machine_find_pools(resources.pools, memory_limit, "");
    return resources;
}

// A GPU's name starts with its number on its own machine, which says nothing of its kind.
static const char *node_device_kind(const node_resources *resources) {
    if (resources->gpu.free_bytes == 0) return "(the CPU)";
    const char *description = strchr(resources->gpu.name, '(');
    return description ? description : resources->gpu.name;
}

// Tiers with vectors of one width count as alike, whatever further instructions they have.
static const char *node_tier_family(const node_resources *resources) {
    if (strncmp(resources->isa, "avx512", strlen("avx512")) == 0) return "avx512";
    return strcmp(resources->isa, "avx-vnni") == 0 ? "avx2" : resources->isa;
}

bool node_check_alike(const node_resources *coordinator, const node_resources *worker,
                      const char *address, infer_error *err) {
    if (strcmp(node_device_kind(worker), node_device_kind(coordinator)) != 0)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "a tensor split needs one kind of device, but worker %s has one %s and this "
                    "machine another %s",
                    address, node_device_kind(worker), node_device_kind(coordinator));
    if (strcmp(node_tier_family(worker), node_tier_family(coordinator)) != 0)
        return FAIL(
            err, INFER_ERROR_UNSUPPORTED,
            "a tensor split needs one kernel tier, but worker %s has %s and this machine %s",
            address, worker->isa, coordinator->isa);
    return true;
}

void node_mark_layers(bool *owned, const network *net, int first_layer, int n_layers,
                      bool is_coordinator) {
    for (int i = 0; i < net->n_blocks; i++) {
        int layer = net->blocks[i].layer;
        bool is_in_run = layer >= first_layer && layer < first_layer + n_layers;
        owned[i] = layer < 0 ? is_coordinator : is_in_run;
    }
}

node_shard *node_cut_shards(const network *whole, int n_ranks, arena *a, infer_error *err) {
    node_shard *shards = arena_alloc(a, (size_t)n_ranks, sizeof *shards, err);
    if (!shards) return NULL;
    for (int i = 0; i < n_ranks; i++) {
        node_shard *s = &shards[i];
        if (!network_load(&s->net, whole->gguf, a, err)) return NULL;
        s->net.draft_inputs = whole->draft_inputs;
        if (!network_set_cache(&s->net, network_cache_type(whole, false),
                               network_cache_type(whole, true), err) ||
            !shard_cut(&s->net, i, n_ranks, s->owned, a, err) ||
            !plan_build(&s->plan, &s->net, a, err))
            return NULL;
    }
    return shards;
}

// A drafter goes where its target's LM head is. Its blocks share KV caches, so a GPU gets all of
// them or none, except for experts if the options leave any of the target's to the CPU.
node_config node_config_for_drafter(const node_config *target, const node_drafter *drafter) {
    node_config config = *target;
    config.cpu.plan = drafter->plan;
    config.cpu.blocks = drafter->blocks;
    config.cpu.n_batch = drafter->n_batch;
    config.cpu.n_ctx = min_int(config.cpu.n_ctx, drafter->max_ctx);
    config.cpu.profiler = (profiler){0};
    config.n_ctx_loaded = min_int(config.n_ctx_loaded, drafter->max_ctx);
    config.fit = (gpu_fit){0};
    config.gpu.n_layers = 0;
    if (config.gpu.n_cpu_moe > 0) config.gpu.n_cpu_moe = INT_MAX;

    offload_marks marks;
    offload_mark(target, &marks);
    bool uses_gpu = marks.on_gpu[target->cpu.plan->net->n_blocks - 1];
    for (int i = 0; uses_gpu && i < drafter->plan->net->n_blocks; i++)
        uses_gpu = gpu_can_run(drafter->plan, i);
    if (!uses_gpu) config.gpu.free_bytes = 0;
    return config;
}
