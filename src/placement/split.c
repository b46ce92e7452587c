// split.c: whether several nodes divide a model by layers or by tensors.
#include "placement/solver.h"

// A layer split keeps the bits of the logits and asks less of the link, so it is given up only for
// this gain in decode.
#define SPLIT_LEAST_GAIN 1.15

static bool split_has_choice(const placement_request *r) {
    return WITH_CLUSTER && r->n_nodes > 1 && r->split == SPLIT_AUTO && !r->shares;
}

bool placement_considers_tensors(const placement_request *r) {
    if (!WITH_CLUSTER) return false;
    return r->split == SPLIT_TENSORS || split_has_choice(r) ||
           (r->n_nodes > 1 && r->wants_predictions);
}

bool placement_predicts(const placement_request *r) {
    return WITH_CLUSTER && r->n_nodes > 1 &&
           (r->wants_predictions || (split_has_choice(r) && r->shards));
}

// ---- What stands in the way of tensor parallelism

bool placement_check_tensors(const placement_request *r, infer_error *err) {
    if (!shard_check(r->plan->net, r->n_nodes, err)) return false;
    for (const node_description *n = r->nodes + 1; n < r->nodes + r->n_nodes; n++)
        if (!node_check_alike(&r->nodes[0].resources, &n->resources, n->address, err)) return false;
    return true;
}

// A CPU and a GPU round differently, so they would not always route to the same experts.
static bool split_check_routers(const placement_request *r, const placement *p, infer_error *err) {
    const network *net = r->plan->net;
    bool is_on_a_cpu[NETWORK_MAX_BLOCKS] = {false}, is_on_a_gpu[NETWORK_MAX_BLOCKS] = {false};
    for (int node = 0; node < r->n_nodes; node++) {
        bool owned[NETWORK_MAX_BLOCKS];
        offload_marks marks;
        const node_config config = placement_config(r, p, node, owned);
        offload_mark(&config, &marks);
        for (int i = 0; i < net->n_blocks; i++) {
            is_on_a_gpu[i] |= marks.on_gpu[i];
            is_on_a_cpu[i] |= marks.on_cpu[i];
        }
    }
    for (int i = 0; i < net->n_blocks; i++)
        if (is_on_a_cpu[i] && is_on_a_gpu[i] && block_is_routed(&net->blocks[i]))
            return FAIL(err, INFER_ERROR_UNSUPPORTED,
                        "a tensor split needs one kind of device, but the experts of layer %d "
                        "would be on one machine's GPU and another's CPU; give all machines "
                        "the same n_gpu_layers and n_cpu_moe",
                        net->blocks[i].layer);
    return true;
}

static bool split_solve_tensors(const placement_request *r, placement *p, infer_error *err) {
    if (!r->shards) return FAIL(err, r->tensor_obstacle.code, "%s", r->tensor_obstacle.message);
    return layers_solve(r, true, p, err) && split_check_routers(r, p, err);
}

// Shards are equal, so the smallest node limits the context and what the GPUs hold, whereas layers
// can move to a larger node. Returns what tensors would lose beyond `tolerance`, or NULL.
static const char *split_find_loss(const placement_request *r, const placement *layers,
                                   const placement *tensors, double tolerance, char loss[128]) {
    if (tensors->n_ctx < (1 - tolerance) * layers->n_ctx) {
        snprintf(loss, 128, "a tensor split would cut the context from %d tokens to %d",
                 layers->n_ctx, tensors->n_ctx);
        return loss;
    }
    if (budget_evicted_bytes(r, tensors) > (1 + tolerance) * budget_evicted_bytes(r, layers))
        return "a tensor split would leave more of the weights off the GPUs";
    return NULL;
}

// ---- The choice that the workers remember

// A checksum of what the nodes are, which leaves out all that is measured.
static uint64_t split_identify_nodes(const placement_request *r) {
    uint64_t sum = 0;
    for (const node_description *n = r->nodes; n < r->nodes + r->n_nodes; n++) {
        const node_resources *has = &n->resources;
        const int32_t numbers[] = {has->n_threads, has->gpu.n_layers, has->gpu.n_cpu_moe};
        const char *names[] = {n->address ? n->address : "", has->isa, has->gpu.name};
        sum = hash_checksum(sum, numbers, sizeof numbers);
        for (int i = 0; i < COUNT_OF(names); i++)
            sum = hash_checksum(sum, names[i], strlen(names[i]));
    }
    return max_u64(sum, 1);
}

split_history placement_history(const placement_request *r, const placement *p, int node) {
    return (split_history){
        .machines = split_identify_nodes(r),
        .takes_tensors = p->splits_tensors,
        .round_trip = (float)r->nodes[node].round_trip,
        .link_rate = (float)r->nodes[node].link_rate,
    };
}

// Timings wander, so only one that is several times what it was tells of another link.
static bool split_times_differ(double a, double b) { return fmax(a, b) > 4 * fmin(a, b) + 200e-6; }

// A link's rate comes from the difference of two timings, which on a busy machine is mostly noise.
// So this compares whole round trips: an empty one, and one with a payload.
static bool split_has_same_link(const node_description *n) {
    const double n_bytes = 128 << 10;
    const split_history *last = &n->last_split;
    return !split_times_differ(last->round_trip, n->round_trip) &&
           !split_times_differ(last->round_trip + n_bytes / last->link_rate,
                               n->round_trip + n_bytes / n->link_rate);
}

// The choice that all workers remember for these nodes and links, or NULL.
static const split_history *split_recall(const placement_request *r) {
    const split_history *first = &r->nodes[1].last_split;
    for (const node_description *n = r->nodes + 1; n < r->nodes + r->n_nodes; n++)
        if (n->last_split.machines != split_identify_nodes(r) ||
            n->last_split.takes_tensors != first->takes_tensors || !split_has_same_link(n))
            return NULL;
    return first;
}

// ---- Choosing

static bool split_because(placement_solution *s, bool takes_tensors, const char *cause) {
    snprintf(s->reason, sizeof s->reason, "splitting by %s, as %s",
             takes_tensors ? "tensors" : "layers", cause);
    return takes_tensors;
}

// Returns whether SPLIT_AUTO takes tensors, and writes the reason. Free memory varies from start to
// start, so a tensor split that was chosen before may lose more than a new one.
static bool split_choose(const placement_request *r, const placement *layers,
                         const placement *tensors, const split_history *last,
                         placement_solution *s) {
    if (s->by_tensors.obstacle.code) return split_because(s, false, s->by_tensors.obstacle.message);
    if (s->by_layers.obstacle.code) return split_because(s, true, "the layers do not fit");
    bool takes_tensors = last ? last->takes_tensors != 0
                              : s->by_tensors.decode >= SPLIT_LEAST_GAIN * s->by_layers.decode;
    char cause[128];
    const char *loss = split_find_loss(r, layers, tensors, last ? 0.5 : 0.25, cause);
    if (takes_tensors && loss) return split_because(s, false, loss);
    if (last)
        return split_because(s, takes_tensors,
                             "was chosen before for this model and these machines");
    snprintf(cause, sizeof cause,
             "decoding is predicted at %.1f tokens a second by layers and %.1f by tensors",
             s->by_layers.decode, s->by_tensors.decode);
    return split_because(s, takes_tensors, cause);
}

bool placement_solve(const placement_request *r, placement_solution *s, infer_error *err) {
    *s = (placement_solution){0};
    placement layers = {0}, tensors = {0};
    bool layers_work = layers_solve(r, false, &layers, &s->by_layers.obstacle);
    bool tensors_work =
        placement_considers_tensors(r) && split_solve_tensors(r, &tensors, &s->by_tensors.obstacle);
    if (placement_predicts(r)) {
        s->alone = prediction_alone(r, layers.n_batch);
        if (layers_work) s->by_layers = prediction_by_layers(r, &layers);
        if (tensors_work) s->by_tensors = prediction_by_tensors(r, tensors.n_batch);
    }

    bool takes_tensors = r->split == SPLIT_TENSORS;
    if (split_has_choice(r)) {
        const split_history *last = split_recall(r);
        takes_tensors = split_choose(r, &layers, &tensors, last, s);
        s->is_new_choice = r->shards && (!last || (last->takes_tensors != 0) != takes_tensors);
    }
    s->chosen = takes_tensors ? tensors : layers;
    const infer_error *obstacle = takes_tensors ? &s->by_tensors.obstacle : &s->by_layers.obstacle;
    return !obstacle->code || FAIL(err, obstacle->code, "%s", obstacle->message);
}

#undef SPLIT_LEAST_GAIN
