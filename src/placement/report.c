// report.c: a solution, as infer.h's structs and the log tell it.
#include "placement/placement.h"

static uint64_t report_state_bytes(const placement_request *r, footprint f) {
    return (uint64_t)fmin((double)f.session * r->n_sessions, 0x1p62);
}

static infer_node_info report_node(const placement_request *r, const placement *p, int node) {
    const node_description *d = &r->nodes[node];
    const node_assignment *n = &p->nodes[node];
    return (infer_node_info){
        .address = d->address,
        .first_layer = n->first_layer,
        .n_layers = n->n_layers,
        .n_threads = d->resources.n_threads,
        .weight_bytes = n->need.host.weights,
        .state_bytes = report_state_bytes(r, n->need.host),
        .buffer_bytes = n->need.host.buffers,
        .memory_limit = n->memory_limit,
        .speed = d->speed.multiply_adds,
        .round_trip = d->round_trip,
        .link_rate = d->link_rate,
        .gpu = n->gpu.free_bytes > 0 ? n->gpu.name : NULL,
        .gpu_weight_bytes = n->need.gpu.weights,
        .gpu_state_bytes = report_state_bytes(r, n->need.gpu),
        .gpu_buffer_bytes = n->need.gpu.buffers,
        .gpu_memory_limit = n->gpu.free_bytes,
        .read_rate = d->shared_read_rate,
        .hand_off = d->speed.hand_off_seconds,
    };
}

static infer_prediction report_prediction(const speed_prediction *p) {
    return (infer_prediction){.prefill = p->prefill,
                              .decode = p->decode,
                              .obstacle = p->obstacle.code ? p->obstacle.message : NULL};
}

static void report_devices(const placement_request *r, const placement *p,
                           infer_block_info *blocks) {
    const int n_blocks = r->plan->net->n_blocks;
    for (int node = 0; node < r->n_nodes; node++) {
        bool owned[NETWORK_MAX_BLOCKS];
        offload_marks marks;
        const node_config config = placement_config(r, p, node, owned);
        offload_mark(&config, &marks);
        for (int i = 0; i < n_blocks; i++) {
            if (p->splits_tensors && i > 0)
                blocks[i].device = "split";
            else if (owned[i] && node > 0)
                blocks[i].device = r->nodes[node].address;
            else if (marks.on_gpu[i] && !marks.has_stored_experts[i])
                blocks[i].device = r->config.adapter.name;
        }
    }
}

void placement_describe(const placement_request *r, const placement_solution *s,
                        infer_model_info *info, infer_node_info *nodes, infer_block_info *blocks) {
    const placement *p = &s->chosen;
    const cpu_config *config = &r->config.cpu;
    for (int i = 0; i < r->n_nodes; i++) nodes[i] = report_node(r, p, i);
    if (WITH_CLUSTER || WITH_GPU) report_devices(r, p, blocks);
    info->n_nodes = r->n_nodes;
    info->split = p->splits_tensors ? "tensor" : r->n_nodes > 1 ? "layer" : "none";
    info->n_ctx = p->n_ctx;
    info->n_batch = p->n_batch;
    info->n_sessions = r->n_sessions;

    info->isa = config->kernels->name;
    info->n_threads = config->n_threads;
    info->n_threads_batch = config->n_threads_batch;
    info->is_pinned = config->thread_layout.is_pinned;
    info->n_numa_nodes = config->thread_layout.n_nodes;

    info->weight_bytes = nodes[0].weight_bytes;
    info->state_bytes = nodes[0].state_bytes;
    info->buffer_bytes = nodes[0].buffer_bytes;
    info->memory_limit = nodes[0].memory_limit;
    info->prompt_cache_bytes = p->prompt_cache_bytes;

    info->alone = report_prediction(&s->alone);
    info->by_layers = report_prediction(&s->by_layers);
    info->by_tensors = report_prediction(&s->by_tensors);
}

void placement_explain(const placement_request *r, const placement *p, const logger *log) {
    if (p->is_uneven)
        log_line(log, INFER_LOG_NOTICE,
                 "the split is uneven to make room for the context; a smaller one would read "
                 "prompts faster");
    for (int node = 0; node < r->n_nodes; node++) {
        bool owned[NETWORK_MAX_BLOCKS];
        node_config config = placement_config(r, p, node, owned);
        config.log = log;
        offload_explain(&config, node > 0 ? r->nodes[node].address : "this machine");
    }
}
