// solver.h: what the files of placement/ share.
#ifndef INFER_SOLVER_H
#define INFER_SOLVER_H

#include "placement/placement.h"

// Up to this length, a context may push weights off the GPUs, or shrink the batch.
enum { USEFUL_CONTEXT = 32768 };

// ---- budget.c

// Completes a candidate whose split, layers and paces are set: its batch, each node's evictions and
// memory need, and its overrun.
INFER_PRIVATE placement budget_evaluate(const placement_request *r, placement candidate, int n_ctx);

// The bytes that a token reads of weights that do not fit the GPUs.
INFER_PRIVATE double budget_evicted_bytes(const placement_request *r, const placement *p);

// Gives each node its limit and the prompt cache what is left, or refuses with the figures.
// `largest_ctx` is the context that would fit, or 0.
INFER_PRIVATE bool budget_finish(const placement_request *r, placement *p, int largest_ctx,
                                 infer_error *err);

// ---- layers.c

// Divides the layers, unless the tensors are split, and settles the context and the budget.
INFER_PRIVATE bool layers_solve(const placement_request *r, bool splits_tensors, placement *p,
                                infer_error *err);

// ---- prediction.c

// The multiply-adds of a batch of a prompt in a node's layers.
INFER_PRIVATE double prediction_prefill_work(const plan *p, const node_assignment *node);

INFER_PRIVATE speed_prediction prediction_alone(const placement_request *r, int n_batch);
INFER_PRIVATE speed_prediction prediction_by_layers(const placement_request *r, const placement *p);
INFER_PRIVATE speed_prediction prediction_by_tensors(const placement_request *r, int n_batch);

INFER_INLINE block_range placement_layer_blocks(const network *net, const node_assignment *node) {
    return (block_range){network_layer_start(net, node->first_layer),
                         network_layer_start(net, node->first_layer + node->n_layers)};
}

#endif
