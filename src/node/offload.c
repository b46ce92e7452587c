// offload.c: which of a node's blocks its GPU runs.
#include "node/node.h"

// Whether a block counts toward `-ngl`, `--n-cpu-moe` and the evictions. Under tensor parallelism a
// rank also counts the blocks that it has no part of, so that all ranks put a block on the same
// kind of device.
static bool offload_counts(const node_config *config, const bool *blocks, int index) {
    return blocks[index] || config->cpu.plan->net->is_shard;
}

// As in llama.cpp, `-ngl` gives the GPU the last layers, of which the LM head counts as one. The
// embedding goes with the first layer.
static void offload_mark_layers(const node_config *config, bool *on_gpu) {
    const network *net = config->cpu.plan->net;
    const bool *owned = config->cpu.blocks;
    int n_left = config->gpu.n_layers > 0 ? config->gpu.n_layers : INT_MAX;
    for (int i = net->n_blocks - 1; i >= 0 && n_left > 0; i--) {
        on_gpu[i] = owned[i] && gpu_can_run(config->cpu.plan, i);
        bool starts_layer = i > 1 && net->blocks[i].layer != net->blocks[i - 1].layer;
        if (starts_layer && offload_counts(config, owned, i)) n_left--;
    }
}

// `--n-cpu-moe` keeps the MoE blocks of the node's first layers on the CPU.
static void offload_unmark_moe(const node_config *config, bool *on_gpu) {
    const network *net = config->cpu.plan->net;
    int n_layers = 0, last_layer = -1;
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = &net->blocks[i];
        if (b->layer < 0 || !offload_counts(config, config->cpu.blocks, i)) continue;
        if (b->layer != last_layer) n_layers++;
        last_layer = b->layer;
        if (n_layers <= config->gpu.n_cpu_moe && block_is_routed(b)) on_gpu[i] = false;
    }
}

// The order of eviction, from 0: the embedding, of which little is read; MoE blocks, of whose
// experts a token reads a few; and then the rest.
static int offload_eviction_round(const residual_block *b) {
    if (b->kind == BLOCK_EMBEDDING) return 0;
    return block_is_routed(b) ? 1 : 2;
}

// If the options say what the GPU runs, only the embedding may be evicted.
static void offload_evict(const node_config *config, bool *on_gpu, bool *is_evicted) {
    const network *net = config->cpu.plan->net;
    const int n_rounds = config->gpu.n_layers || config->gpu.n_cpu_moe ? 1 : 3;
    int n_left = config->n_evicted;
    for (int round = 0; round < n_rounds; round++) {
        for (int i = 0; i < net->n_blocks && n_left > 0; i++) {
            if (offload_eviction_round(&net->blocks[i]) != round) continue;
            if (!offload_counts(config, on_gpu, i)) continue;
            is_evicted[i] = on_gpu[i];
            on_gpu[i] = false;
            n_left--;
        }
    }
}

uint64_t offload_mark(const node_config *config, bool *on_gpu) {
    const network *net = config->cpu.plan->net;
    memset(on_gpu, 0, NETWORK_MAX_BLOCKS);
    if (config->gpu.free_bytes == 0) return 0;
    offload_mark_layers(config, on_gpu);
    offload_unmark_moe(config, on_gpu);
    if (config->n_evicted == 0) return 0;

    bool is_evicted[NETWORK_MAX_BLOCKS] = {false};
    offload_evict(config, on_gpu, is_evicted);
    uint64_t bytes = 0; // the embedding costs no speed on the CPU, so it is not counted
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (w->block > 0 && is_evicted[w->block]) bytes += weight_bytes(w);
    return bytes;
}

void offload_explain(const node_config *config, const char *node_name) {
    const network *net = config->cpu.plan->net;
    if (config->gpu.free_bytes == 0) return;
    bool on_gpu[NETWORK_MAX_BLOCKS], is_listed[NETWORK_MAX_BLOCKS];
    uint64_t evicted = offload_mark(config, on_gpu);
    for (int i = 0; i < net->n_blocks; i++) is_listed[i] = on_gpu[i] || !config->cpu.blocks[i];

    // Each kind of block is listed once, with its count.
    char list[256] = "";
    for (int first = 0; first < net->n_blocks; first++) {
        if (is_listed[first]) continue;
        const char *kind = block_name(&net->blocks[first]);
        int count = 0;
        for (int i = first; i < net->n_blocks; i++) {
            if (is_listed[i] || strcmp(block_name(&net->blocks[i]), kind) != 0) continue;
            is_listed[i] = true;
            count++;
        }
        char item[48];
        snprintf(item, sizeof item, count > 1 ? "%s x %d" : "%s", kind, count);
        list_append(list, sizeof list, item);
    }
    if (*list)
        log_line(config->log, evicted ? INFER_LOG_WARNING : INFER_LOG_NOTICE,
                 "%s runs these blocks on its CPU%s: %s", node_name,
                 evicted ? ", as they do not fit its GPU" : "", list);
}
