// all_reduce.h: the arithmetic of tensor parallelism: quantizing and adding the partial sums of an
// all-reduce, and choosing the top-k logits that a rank sends to the coordinator.
#ifndef INFER_ALL_REDUCE_H
#define INFER_ALL_REDUCE_H

#include "base/base.h"
#include "model/format.h"

// GROUP values of a rank's partial sum, quantized to int16 because f16 would overflow. The scale is
// a power of two, so products are exact and a sum has the same bits with or without FMA.
typedef struct sum_group {
    float scale;
    int16_t values[GROUP];
} sum_group;

// Quantizes what a block added to the residual: groups = after - before, which may be NULL.
INFER_PRIVATE void all_reduce_pack(sum_group *groups, const float *after, const float *before,
                                   size_t n_groups);

// Adds the partial sums to x in the order given, so that every rank gets the same bits.
INFER_PRIVATE void all_reduce_add(float *x, const sum_group *const *parts, int n_parts,
                                  size_t n_groups);

typedef struct logit_candidate {
    float logit;
    uint32_t token;
} logit_candidate;

// Finds the top k of n >= k logits, in no order. In a tie the lower token id wins.
INFER_PRIVATE void candidates_find_best(logit_candidate *best, int k, const float *logits, int n);

#endif
