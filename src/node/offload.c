// offload.c: which of a node's blocks its GPU runs, and which of those have their experts stored on
// its CPU.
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

// Moves a block's routed experts to the CPU. Under tensor parallelism the whole block goes.
static void offload_store_experts(const node_config *config, offload_marks *m, int index) {
    if (config->cpu.plan->net->is_shard) m->on_gpu[index] = false;
    m->has_stored_experts[index] = m->on_gpu[index];
}

// `--n-cpu-moe` keeps the experts of the node's first layers on the CPU.
static void offload_mark_cpu_moe(const node_config *config, offload_marks *m) {
    const network *net = config->cpu.plan->net;
    int n_layers = 0, last_layer = -1;
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = &net->blocks[i];
        if (b->layer < 0 || !offload_counts(config, config->cpu.blocks, i)) continue;
        if (b->layer != last_layer) n_layers++;
        last_layer = b->layer;
        if (n_layers <= config->gpu.n_cpu_moe && block_is_routed(b))
            offload_store_experts(config, m, i);
    }
}

// The order of eviction. Little of the embedding is read, and a token reads only a few experts. The
// LM head costs as much as any other weights in decode, but nothing in prefill. It is large, so it
// goes early only where copies of experts can use the room that it leaves.
typedef enum eviction_round {
    EVICT_EMBEDDING,
    EVICT_EXPERTS,
    EVICT_LM_HEAD,
    EVICT_THE_REST,
} eviction_round;

static bool offload_is_in_round(const network *net, const residual_block *b, eviction_round round) {
    switch (round) {
    case EVICT_EMBEDDING: return b->kind == BLOCK_EMBEDDING;
    case EVICT_EXPERTS: return block_is_routed(b);
    case EVICT_LM_HEAD: return b->kind == BLOCK_LM_HEAD && net->is_routed && !net->is_shard;
    case EVICT_THE_REST: break;
    }
    return b->kind != BLOCK_EMBEDDING && !(net->is_shard && block_is_routed(b));
}

// Makes up to `most` evictions, in rounds up to `last`, and returns how many. If the options say
// what the GPU runs, only the embedding may be evicted.
static int offload_evict(const node_config *config, offload_marks *m, int most,
                         eviction_round last) {
    const network *net = config->cpu.plan->net;
    if (config->gpu.n_layers || config->gpu.n_cpu_moe) last = EVICT_EMBEDDING;
    int n = 0;
    for (eviction_round round = EVICT_EMBEDDING; round <= last; round++) {
        for (int i = 0; i < net->n_blocks && n < most; i++) {
            if (!offload_is_in_round(net, &net->blocks[i], round)) continue;
            if (!offload_counts(config, m->on_gpu, i)) continue;
            if (round == EVICT_EXPERTS)
                offload_store_experts(config, m, i);
            else
                m->on_gpu[i] = m->has_stored_experts[i] = false;
            n++;
        }
    }
    return n;
}

// Marks what the options give the GPU.
static void offload_mark_wanted(const node_config *config, offload_marks *m) {
    memset(m, 0, sizeof *m);
    if (config->gpu.free_bytes == 0) return;
    offload_mark_layers(config, m->on_gpu);
    offload_mark_cpu_moe(config, m);
}

static int offload_count_rounds(const node_config *config, eviction_round last) {
    offload_marks m;
    offload_mark_wanted(config, &m);
    return offload_evict(config, &m, INT_MAX, last);
}

int offload_count_all_experts(const node_config *config) {
    return offload_count_rounds(config, EVICT_EXPERTS);
}

int offload_count_all_but_layers(const node_config *config) {
    return offload_count_rounds(config, EVICT_LM_HEAD);
}

// The bytes of a weight that the marks put on the GPU.
static uint64_t offload_gpu_bytes(const node_config *config, const offload_marks *m,
                                  const weight *w) {
    if (!m->on_gpu[w->block]) return 0;
    if (!m->has_stored_experts[w->block] || w->role != WEIGHT_MATRIX) return weight_bytes(w);
    return weight_bytes(w) / (uint64_t)w->n_experts *
           (uint64_t)(w->n_experts > 1 ? min_int(config->fit.n_expert_slots, w->n_experts) : 1);
}

void offload_mark(const node_config *config, offload_marks *marks) {
    const network *net = config->cpu.plan->net;
    offload_mark_wanted(config, marks);
    const offload_marks wanted = *marks;
    offload_evict(config, marks, config->fit.n_evicted, EVICT_THE_REST);
    for (int i = 0; i < net->n_blocks; i++) {
        marks->on_cpu[i] =
            config->cpu.blocks[i] && (!marks->on_gpu[i] || marks->has_stored_experts[i]);
        if (marks->has_stored_experts[i]) marks->n_with_stored_experts++;
    }
    if (config->fit.n_evicted == 0) return;

    // The embedding costs no speed on the CPU, so it is not counted.
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (w->block > 0)
            marks->evicted +=
                offload_gpu_bytes(config, &wanted, w) - offload_gpu_bytes(config, marks, w);
}

static void offload_explain_experts(const node_config *config, const offload_marks *m,
                                    const char *node_name) {
    const network *net = config->cpu.plan->net;
    if (m->n_with_stored_experts == 0) return;
    int first = 0;
    while (!m->has_stored_experts[first]) first++;
    const int n_experts = net->blocks[first].feed_forward.n_experts;
    char copies[96] = "";
    if (config->fit.n_expert_slots > 0)
        snprintf(copies, sizeof copies, " and the %d most used of each layer's %d experts",
                 min_int(config->fit.n_expert_slots, n_experts), n_experts);
    log_line(config->log, m->evicted ? INFER_LOG_WARNING : INFER_LOG_NOTICE,
             "%s keeps the experts of %d layer%s on its CPU%s. The GPU has the routers, any shared "
             "experts%s, and long prompts stream the others to it",
             node_name, m->n_with_stored_experts, m->n_with_stored_experts == 1 ? "" : "s",
             m->evicted ? ", as they do not fit its GPU" : "", copies);
}

void offload_explain(const node_config *config, const char *node_name) {
    const network *net = config->cpu.plan->net;
    if (config->gpu.free_bytes == 0) return;
    offload_marks m;
    offload_mark(config, &m);
    offload_explain_experts(config, &m, node_name);
    bool is_listed[NETWORK_MAX_BLOCKS];
    for (int i = 0; i < net->n_blocks; i++) is_listed[i] = m.on_gpu[i] || !config->cpu.blocks[i];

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
        log_line(config->log, m.evicted ? INFER_LOG_WARNING : INFER_LOG_NOTICE,
                 "%s runs these blocks on its CPU%s: %s", node_name,
                 m.evicted ? ", as they do not fit its GPU" : "", list);
}
