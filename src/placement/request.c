// request.c: the part of a request that comes from a model's options.
#include "placement/placement.h"

static const char request_split_names[][8] = {
    [SPLIT_AUTO] = "auto", [SPLIT_LAYERS] = "layer", [SPLIT_TENSORS] = "tensor"};

static bool request_read_split(const char *name, split_mode *mode, infer_error *err) {
    for (*mode = SPLIT_AUTO; *mode <= SPLIT_TENSORS; ++*mode)
        if (!name || strcmp(name, request_split_names[*mode]) == 0) return true;
    return FAIL(err, INFER_ERROR_ARGUMENT, "split is '%.40s'; it must be auto, layer or tensor",
                name);
}

bool placement_check_options(const infer_model_options *o, infer_error *err) {
    split_mode mode;
    if (!request_read_split(o->split, &mode, err)) return false;
    if (mode == SPLIT_TENSORS && o->n_shares)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "shares are of layers; a tensor split gives all machines equal parts");
    if (!WITH_CLUSTER || (o->link_rate == 0 && o->link_round_trip == 0)) return true;
    if (o->scope == INFER_LOAD_ALL || (o->workers && *o->workers))
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "a made-up link is for a plan without workers, whose own links are measured");
    return (o->link_rate > 0 && o->link_round_trip >= 0 && isfinite(o->link_round_trip)) ||
           FAIL(err, INFER_ERROR_ARGUMENT,
                "a link needs a rate above 0 and a round trip of at least 0");
}

static bool request_check_shares(const infer_model_options *o, int n_nodes, infer_error *err) {
    if (o->n_shares == 0) return true;
    if (o->n_shares != n_nodes || !o->shares)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "there are %d shares for %d machines; give this machine's, then each worker's",
                    o->shares ? o->n_shares : 0, n_nodes);
    double total = 0;
    for (int i = 0; i < n_nodes; i++) total += o->shares[i] >= 0 ? o->shares[i] : NAN;
    return (total > 0 && isfinite(total)) ||
           FAIL(err, INFER_ERROR_ARGUMENT, "no share may be negative, and not all may be 0");
}

bool placement_read_options(placement_request *r, const infer_model_options *o, int n_workers,
                            infer_error *err) {
    r->n_nodes = 1 + n_workers;
    r->wants_predictions = o->scope == INFER_LOAD_PLAN;
    r->shares = o->n_shares ? o->shares : NULL;
    r->n_ctx = o->n_ctx;
    r->n_batch = o->n_batch;
    r->n_sessions = max_int(o->n_sessions, 1);
    if (WITH_CLUSTER && o->link_rate > 0) {
        r->n_nodes = 2;
        r->nodes[1] = (node_description){.address = "a second machine",
                                         .is_hypothetical = true,
                                         .round_trip = o->link_round_trip,
                                         .link_rate = o->link_rate};
        placement_copy_coordinator(r);
    }
    return request_read_split(o->split, &r->split, err) && request_check_shares(o, r->n_nodes, err);
}

// The copy shares no memory and no GPU with the coordinator.
void placement_copy_coordinator(placement_request *r) {
    node_description *second = &r->nodes[1];
    if (!second->is_hypothetical) return;
    second->resources = r->nodes[0].resources;
    second->speed = r->nodes[0].speed;
    second->shared_read_rate = r->nodes[0].shared_read_rate;
    second->resources.gpu.id = 0;
    for (int i = 0; i < N_POOLS; i++) second->resources.pools[i].id = 0;
}
