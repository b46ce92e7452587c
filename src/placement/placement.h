// placement.h: decides how a model is divided among nodes, and how long its context can be.
//
// placement_solve is a pure function from a request, which is plain data, to a value. It reads no
// file, clock or socket. budget.c works out the memory of one candidate. layers.c searches for the
// division of layers and the context that fit and that balance prefill. prediction.c turns the
// plan's costs and the nodes' calibrated speeds into tokens a second, and split.c compares a layer
// split with tensor parallelism by those.
#ifndef INFER_PLACEMENT_H
#define INFER_PLACEMENT_H

#include "node/node.h"

typedef enum split_mode { SPLIT_AUTO, SPLIT_LAYERS, SPLIT_TENSORS } split_mode;

typedef struct placement_request {
    const plan *plan;
    node_drafter drafter;
    node_config config; // the coordinator's CPU and GPU; the workers are measured as if like it

    int n_nodes;
    node_description nodes[MAX_NODES]; // the coordinator first
    memory_overhead overheads[MAX_NODES];

    // Under tensor parallelism: each node's shard, and its overhead in place of the one above.
    const node_shard *shards; // NULL: `tensor_obstacle` says why there are none
    memory_overhead shard_overheads[MAX_NODES];
    infer_error tensor_obstacle;

    split_mode split;
    bool wants_predictions; // even if `split` leaves no choice
    const double *shares;   // of the layers, for each node; NULL: to fit and to balance
    int n_ctx, n_batch;     // 0: chosen here
    int n_sessions;
    uint64_t prompt_cache_least, prompt_cache_most; // bytes: to be of use, and that are wanted
} placement_request;

typedef struct placement {
    bool splits_tensors;
    int n_ctx, n_batch;
    node_assignment nodes[MAX_NODES];
    uint64_t prompt_cache_bytes;
    double overrun; // bytes by which the nodes exceed their memory; 0 in a solution
    double lag;     // how much longer the coordinator's prefill takes than a worker's, from -1 to 1
    bool is_uneven; // the layers are out of balance, to make room for the context
} placement;

typedef struct speed_prediction {
    double prefill, decode; // tokens a second; 0: not predicted
    infer_error obstacle;   // why the model cannot run this way, unless its code is INFER_OK
} speed_prediction;

typedef struct placement_solution {
    placement chosen;
    speed_prediction alone, by_layers, by_tensors;
    char reason[sizeof(infer_error) + 32]; // for what SPLIT_AUTO chose, or ""
    bool is_new_choice;                    // the workers should remember it: see placement_history
} placement_solution;

// ---- request.c

INFER_PRIVATE bool placement_check_options(const infer_model_options *o, infer_error *err);

// Fills in what the options decide. The coordinator's resources must be there already.
INFER_PRIVATE bool placement_read_options(placement_request *r, const infer_model_options *o,
                                          int n_workers, infer_error *err);

// Gives a hypothetical second node, if there is one, the coordinator's resources and speed.
INFER_PRIVATE void placement_copy_coordinator(placement_request *r);

// ---- split.c

// Whether solving will consider tensor parallelism. If so, the request needs shards or an obstacle.
INFER_PRIVATE bool placement_considers_tensors(const placement_request *r);

// Fails, with the obstacle, unless the model and the nodes suit tensor parallelism.
INFER_PRIVATE bool placement_check_tensors(const placement_request *r, infer_error *err);

// Whether solving will predict decode, for which the nodes must be calibrated in full.
INFER_PRIVATE bool placement_predicts(const placement_request *r);

// If the model does not fit, the error gives the figures and the largest context that would.
INFER_PRIVATE bool placement_solve(const placement_request *r, placement_solution *solution,
                                   infer_error *err);

// What a worker should remember of a placement, so that SPLIT_AUTO keeps to it.
INFER_PRIVATE split_history placement_history(const placement_request *r, const placement *p,
                                              int node);

// ---- report.c

// Fills in the parts of a model's public info that placement decides: `nodes` has room for each
// node, and `blocks` get their devices. The strings point into the request and the solution.
INFER_PRIVATE void placement_describe(const placement_request *r, const placement_solution *s,
                                      infer_model_info *info, infer_node_info *nodes,
                                      infer_block_info *blocks);

// Logs what a user may want to change.
INFER_PRIVATE void placement_explain(const placement_request *r, const placement *p,
                                     const logger *log);

// ---- budget.c

// The config of a node's device. `owned` gets its blocks, and must outlive the config.
INFER_PRIVATE node_config placement_config(const placement_request *r, const placement *p, int node,
                                           bool *owned);

// What each node uses with no session open.
INFER_PRIVATE void placement_start_accounts(const placement_request *r, const placement *p,
                                            memory_used *used);

// Counts a session of `n_ctx` tokens on every node, unless one of them has no room for it.
INFER_PRIVATE bool placement_add_session(const placement_request *r, const placement *p, int n_ctx,
                                         memory_used *used, infer_error *err);
INFER_PRIVATE void placement_remove_session(const placement_request *r, const placement *p,
                                            int n_ctx, memory_used *used);

#endif
