// split.c: whether several machines divide a model by layers or by tensors.
#include "engine/engine.h"

// A layer split keeps the bits, and asks less of the link, so it is given up only for this gain.
#define SPLIT_LEAST_GAIN 1.15

// What a split has room for, which its predicted speed leaves out.
typedef struct split_room {
    int n_ctx;
    double evicted; // bytes of weights, from the GPUs
} split_room;

bool split_check_options(const infer_model_options *o, infer_error *err) {
    const char *name = o->split ? o->split : "auto";
    if (strcmp(name, "auto") != 0 && strcmp(name, "layer") != 0 && strcmp(name, "tensor") != 0)
        return FAIL(err, INFER_ERROR_ARGUMENT, "split is '%.40s'; it must be auto, layer or tensor",
                    name);
    if (strcmp(name, "tensor") == 0 && o->n_shares)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "shares are of layers; a tensor split gives all machines equal parts");
    if (o->link_rate == 0 && o->link_round_trip == 0) return true;
    if (o->scope == INFER_LOAD_ALL || (o->workers && *o->workers))
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "a made-up link is for a plan without workers, whose own links are measured");
    return (o->link_rate > 0 && o->link_round_trip >= 0 && isfinite(o->link_round_trip)) ||
           FAIL(err, INFER_ERROR_ARGUMENT,
                "a link needs a rate above 0 and a round trip of at least 0");
}

// ---- What stands in the way of a tensor split

// A GPU's name starts with its number on its own machine.
static const char *split_device_kind(const wire_offer *offer) {
    const char *description = strchr(offer->gpu.name, '(');
    return offer->gpu.free_bytes == 0 ? "(the CPU)" : description ? description : offer->gpu.name;
}

bool split_check_alike(const infer_model *m, const wire_offer *offer, const char *address,
                       infer_error *err) {
    const wire_offer *own = &m->nodes[0].offer;
    if (strcmp(split_device_kind(offer), split_device_kind(own)) != 0)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "a tensor split needs one kind of device, but worker %s has one %s and this "
                    "machine another %s",
                    address, split_device_kind(offer), split_device_kind(own));
    return strcmp(offer->isa, own->isa) == 0 ||
           FAIL(err, INFER_ERROR_UNSUPPORTED,
                "a tensor split needs one kernel tier, but worker %s has %s and this machine %s",
                address, offer->isa, own->isa);
}

// A CPU and a GPU round differently, so they would not always choose the same experts.
static bool split_check_routers(const infer_model *m, infer_error *err) {
    bool owned[NETWORK_MAX_BLOCKS], on_gpu[NETWORK_MAX_BLOCKS];
    uint8_t places[NETWORK_MAX_BLOCKS] = {0};
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        node_config config = budget_config(m, n, owned);
        offload_mark(&config, on_gpu);
        for (int i = 0; i < m->net.n_blocks; i++) {
            const residual_block *b = &m->net.blocks[i];
            if (owned[i]) places[i] |= (uint8_t)(1 << on_gpu[i]);
            if (places[i] == 3 && block_is_routed(b))
                return FAIL(err, INFER_ERROR_UNSUPPORTED,
                            "a tensor split needs one kind of device, but the experts of layer %d "
                            "would be on one machine's GPU and another's CPU; give all machines "
                            "the same n_gpu_layers and n_cpu_moe",
                            b->layer);
        }
    }
    return true;
}

static bool split_cut_shard(infer_model *m, node *n, infer_error *err) {
    arena *a = &m->shards;
    node_shard *s = n->shard = arena_alloc(a, 1, sizeof *s, err);
    if (!s || !network_load(&s->net, &m->gguf, a, err)) return false;
    s->net.draft_inputs = m->net.draft_inputs;
    return network_set_cache(&s->net, m->net.key_format->name, m->net.value_format->name, err) &&
           shard_cut(&s->net, (int)(n - m->nodes), m->info.n_nodes, s->owned, a, err) &&
           plan_build(&s->plan, &s->net, a, err);
}

static void split_drop_shards(infer_model *m) {
    for (int i = 0; i < m->info.n_nodes; i++) m->nodes[i].shard = NULL;
    arena_free(&m->shards);
}

static bool split_can_cut(const infer_model *m, infer_error *err) {
    bool ok = shard_check(&m->net, m->info.n_nodes, err);
    for (const node *n = m->nodes + 1; ok && n < m->nodes + m->info.n_nodes; n++)
        ok = split_check_alike(m, &n->offer, n->info.address, err);
    return ok;
}

// ---- The choice that the workers remember

// A checksum of what the machines are, which leaves out all that is measured.
static uint64_t split_describe_machines(const infer_model *m) {
    uint64_t sum = 0;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        const wire_offer *o = &n->offer;
        const int32_t facts[] = {(int32_t)o->n_threads, o->gpu.n_layers, o->gpu.n_cpu_moe};
        const char *names[] = {n->info.address ? n->info.address : "", o->isa, o->gpu.name};
        sum = hash_checksum(sum, facts, sizeof facts);
        for (int i = 0; i < COUNT_OF(names); i++)
            sum = hash_checksum(sum, names[i], strlen(names[i]));
    }
    return max_u64(sum, 1);
}

// Timings wander, so only one that is several times what it was tells of another link.
static bool split_times_differ(double a, double b) { return fmax(a, b) > 4 * fmin(a, b) + 200e-6; }

static bool split_is_same_link(const wire_choice *last, const infer_node_info *now) {
    const double n_bytes = 128 << 10;
    return !split_times_differ(last->round_trip, now->round_trip) &&
           !split_times_differ(n_bytes / last->link_rate, n_bytes / now->link_rate);
}

// The choice that all workers remember for these machines and links, or NULL.
static const wire_choice *split_recall(const infer_model *m) {
    const wire_choice *first = &m->nodes[1].offer.choice;
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++) {
        const wire_choice *last = &n->offer.choice;
        if (last->machines != split_describe_machines(m) ||
            last->takes_tensors != first->takes_tensors || !split_is_same_link(last, &n->info))
            return NULL;
    }
    return first;
}

static bool split_measure_links(infer_model *m, infer_error *err) {
    for (node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes && n->device; n++) {
        remote *r = (remote *)n->device;
        if (!remote_measure_again(r, err)) return false;
        n->info.round_trip = r->round_trip;
        n->info.link_rate = r->link_rate;
    }
    return true;
}

static bool split_remember(const infer_model *m, infer_error *err) {
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++) {
        const wire_choice choice = {split_describe_machines(m), model_splits_tensors(m),
                                    (float)n->info.round_trip, (float)n->info.link_rate};
        if (!remote_tell_choice((remote *)n->device, choice, err)) return false;
    }
    return true;
}

// ---- Choosing

static bool split_by_layers(infer_model *m, infer_error *err) {
    split_drop_shards(m);
    m->info.split = m->info.n_nodes > 1 ? "layer" : "none";
    return placement_choose(m, err);
}

static bool split_by_tensors(infer_model *m, infer_error *err) {
    split_drop_shards(m);
    m->info.split = "tensor";
    bool ok = split_can_cut(m, err);
    for (node *n = m->nodes; ok && n < m->nodes + m->info.n_nodes; n++)
        ok = split_cut_shard(m, n, err);
    return ok && placement_choose(m, err) && split_check_routers(m, err);
}

// Each way is tried in silence. Only a failed allocation leaves a shard without its plan.
static bool split_predict(infer_model *m, split_room rooms[2], infer_error *err) {
    infer_model_info *info = &m->info;
    infer_error *by_layers = &m->obstacles[0], *by_tensors = &m->obstacles[1];
    if (!prediction_measure(m, err)) return false;
    const logger log = m->log;
    m->log.hook = NULL;
    info->by_layers = split_by_layers(m, by_layers)
                          ? prediction_by_layers(m)
                          : (infer_prediction){.obstacle = by_layers->message};
    rooms[0] = (split_room){info->n_ctx, placement_evicted(m)};
    info->alone = prediction_alone(m);
    info->by_tensors = split_by_tensors(m, by_tensors)
                           ? prediction_by_tensors(m)
                           : (infer_prediction){.obstacle = by_tensors->message};
    rooms[1] = (split_room){info->n_ctx, placement_evicted(m)};
    m->log = log;
    const node_shard *last = m->nodes[info->n_nodes - 1].shard;
    bool is_starved = info->by_tensors.obstacle && by_tensors->code == INFER_ERROR_MEMORY &&
                      !(last && last->plan.n_ops);
    return !is_starved || FAIL(err, by_tensors->code, "%s", by_tensors->message);
}

static bool split_give_up(infer_model *m, const char *obstacle, infer_error *err) {
    log_line(&m->log, INFER_LOG_NOTICE, "splitting by layers, as %s", obstacle);
    return split_by_layers(m, err);
}

// Equal parts let the smallest machine set the context and what the GPUs hold, where layers can
// move to a larger one. `tolerance` is the part of either that tensors may lose.
static bool split_check_room(split_room layers, split_room tensors, double tolerance,
                             infer_error *err) {
    if (tensors.n_ctx < (1 - tolerance) * layers.n_ctx)
        return FAIL(err, INFER_ERROR_MEMORY,
                    "a tensor split would cut the context from %d tokens to %d", layers.n_ctx,
                    tensors.n_ctx);
    return tensors.evicted <= (1 + tolerance) * layers.evicted ||
           FAIL(err, INFER_ERROR_MEMORY,
                "a tensor split would leave more of the weights off the GPUs");
}

// Workers that this machine can reach may be unable to reach each other.
static bool split_meet_or_give_up(infer_model *m, infer_error *err) {
    infer_error *cause = &m->obstacles[1];
    if (tp_group_rendezvous(m, cause)) return true;
    if (m->options.transports) // which cannot be connected again
        return FAIL(err, cause->code, "%s; a split by layers needs no links between workers",
                    cause->message);
    m->info.by_tensors = (infer_prediction){.obstacle = cause->message};
    return tp_group_reconnect(m, err) && split_give_up(m, cause->message, err);
}

// Free memory varies too, so a tensor split that was chosen before may lose more of it.
static bool split_take_faster(infer_model *m, const split_room rooms[2], const wire_choice *last,
                              infer_error *err) {
    const infer_prediction *layers = &m->info.by_layers, *tensors = &m->info.by_tensors;
    if (tensors->obstacle) return split_give_up(m, tensors->obstacle, err);
    bool takes_tensors =
        layers->obstacle ||
        (last ? last->takes_tensors : tensors->decode >= SPLIT_LEAST_GAIN * layers->decode);
    infer_error lack;
    if (takes_tensors && !layers->obstacle &&
        !split_check_room(rooms[0], rooms[1], last ? 0.5 : 0.25, &lack))
        return split_give_up(m, lack.message, err);
    if (layers->obstacle)
        log_line(&m->log, INFER_LOG_NOTICE, "splitting by tensors, as the layers do not fit");
    else if (last)
        log_line(&m->log, INFER_LOG_NOTICE,
                 "splitting by %s, as was chosen before for this model and these machines",
                 takes_tensors ? "tensors" : "layers");
    else
        log_line(&m->log, INFER_LOG_NOTICE,
                 "splitting by %s, as decoding is predicted at %.1f tokens a second by layers and "
                 "%.1f by tensors",
                 takes_tensors ? "tensors" : "layers", layers->decode, tensors->decode);
    if (!takes_tensors) return split_by_layers(m, err);
    return split_by_tensors(m, err) &&
           (m->options.scope != INFER_LOAD_ALL || split_meet_or_give_up(m, err));
}

bool split_choose(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    const char *name = o->split ? o->split : "auto";
    const bool is_plan = o->scope == INFER_LOAD_PLAN, is_several = m->info.n_nodes > 1;
    const bool is_open = is_several && strcmp(name, "auto") == 0 && !o->n_shares;
    if (is_open && !is_plan && !split_can_cut(m, &m->obstacles[1]))
        return split_give_up(m, m->obstacles[1].message, err);
    split_room rooms[2] = {{0}};
    if (is_several && (is_plan || is_open) &&
        !(split_measure_links(m, err) && split_predict(m, rooms, err)))
        return false;
    if (is_open) {
        const wire_choice *last = split_recall(m);
        const bool was_by_tensors = last && last->takes_tensors;
        if (!split_take_faster(m, rooms, last, err)) return false;
        bool is_new = !last || was_by_tensors != model_splits_tensors(m);
        return is_plan || !is_new || split_remember(m, err);
    }
    if (strcmp(name, "tensor") != 0) return split_by_layers(m, err);
    return split_by_tensors(m, err) && (is_plan || tp_group_rendezvous(m, err));
}

#undef SPLIT_LEAST_GAIN
