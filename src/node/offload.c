// offload.c: which of a node's blocks its GPU runs, and which of those have their experts stored on
// its CPU.
#include "node/node.h"

// Whether a block counts toward `-ngl`, `--n-cpu-moe` and the evictions. Under tensor parallelism a
// rank also counts the blocks that it has no part of, so that all ranks put a block on the same
// kind of device. A block that has a lender does not count, as it goes where that goes.
static bool offload_counts(const node_config *config, const bool *blocks, int index) {
    const network *net = config->cpu.plan->net;
    return (blocks[index] || net->is_shard) && !net->blocks[index].lender;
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
    if (!WITH_GPU || config->gpu.free_bytes == 0) return;
    offload_mark_layers(config, m->on_gpu);
    offload_mark_cpu_moe(config, m);
}

int offload_count_evictions(const node_config *config, eviction_round last) {
    offload_marks m;
    offload_mark_wanted(config, &m);
    return offload_evict(config, &m, INT_MAX, last);
}

// The bytes of a weight that a token reads on the GPU, if experts are chosen evenly.
static double offload_gpu_bytes(const network *net, const offload_marks *m, int n_slots,
                                const weight *w) {
    if (!m->on_gpu[w->block]) return 0;
    const residual_block *b = &net->blocks[w->block];
    const double bytes = (double)weight_bytes(w);
    if (!block_is_routed(b) || w->role != WEIGHT_MATRIX || w->n_experts == 1) return bytes;
    const feed_forward *f = &b->feed_forward;
    const int n_held =
        m->has_stored_experts[w->block] ? min_int(n_slots, gpu_most_expert_slots(f)) : f->n_experts;
    return bytes * n_held / f->n_experts * f->n_used / f->n_experts;
}

void offload_mark(const node_config *config, offload_marks *marks) {
    const network *net = config->cpu.plan->net;
    offload_mark_wanted(config, marks);
    const offload_marks wanted = *marks;
    if (WITH_GPU) offload_evict(config, marks, config->fit.n_evicted, EVICT_THE_REST);
    for (int i = 0; i < net->n_blocks; i++) {
        const int lender = net->blocks[i].lender;
        if (lender) {
            marks->on_gpu[i] = marks->on_gpu[lender];
            marks->has_stored_experts[i] = marks->has_stored_experts[lender];
        }
        marks->on_cpu[i] =
            config->cpu.blocks[i] && (!marks->on_gpu[i] || marks->has_stored_experts[i]);
        if (marks->has_stored_experts[i] && !lender) marks->n_with_stored_experts++;
    }
    if (!WITH_GPU || config->fit.n_evicted == 0) return;

    // Copies of experts do not make up for a layer, which prefill needs too. The embedding costs no
    // speed on the CPU, so it is not counted.
    const bool has_all_layers =
        config->fit.n_evicted <= offload_count_evictions(config, EVICT_LM_HEAD);
    const int n_slots = has_all_layers ? config->fit.n_expert_slots : 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (w->block > 0)
            marks->evicted += (uint64_t)ceil(offload_gpu_bytes(net, &wanted, 0, w) -
                                             offload_gpu_bytes(net, marks, n_slots, w));
}

static void offload_explain_experts(const node_config *config, const offload_marks *m,
                                    const char *node_name) {
    const network *net = config->cpu.plan->net;
    if (m->n_with_stored_experts == 0) return;
    int first = 0;
    while (!m->has_stored_experts[first]) first++;
    const feed_forward *f = &net->blocks[first].feed_forward;
    const int n_slots = min_int(config->fit.n_expert_slots, gpu_most_expert_slots(f));
    char rest[128] = "Long prompts stream the experts to it";
    if (n_slots == f->n_experts)
        snprintf(rest, sizeof rest, "It also has room for a copy of each");
    else if (n_slots > 0)
        snprintf(rest, sizeof rest,
                 "It also keeps the %d most used of each layer's %d experts, and long prompts "
                 "stream the others to it",
                 n_slots, f->n_experts);
    const bool is_forced = m->evicted > 0 && n_slots < f->n_experts;
    log_line(config->log, is_forced ? INFER_LOG_WARNING : INFER_LOG_NOTICE,
             "%s keeps the experts of %d layer%s on its CPU%s. The GPU runs the routers and any "
             "shared experts. %s",
             node_name, m->n_with_stored_experts, m->n_with_stored_experts == 1 ? "" : "s",
             is_forced ? ", as they do not fit its GPU" : "", rest);
}

void offload_explain(const node_config *config, const char *node_name) {
    const network *net = config->cpu.plan->net;
    if (!WITH_GPU || config->gpu.free_bytes == 0) return;
    offload_marks m;
    offload_mark(config, &m);
    offload_explain_experts(config, &m, node_name);
    bool is_listed[NETWORK_MAX_BLOCKS];
    for (int i = 0; i < net->n_blocks; i++) is_listed[i] = m.on_gpu[i] || !config->cpu.blocks[i];

    bool is_forced = false; // the embedding is as fast on the CPU
    for (int i = 1; i < net->n_blocks; i++) is_forced |= !is_listed[i] && m.evicted > 0;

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
        log_line(config->log, is_forced ? INFER_LOG_WARNING : INFER_LOG_NOTICE,
                 "%s runs these blocks on its CPU%s: %s", node_name,
                 is_forced ? ", as they do not fit its GPU" : "", list);
}
