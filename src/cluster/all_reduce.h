// all_reduce.h: what the ranks of a tensor split send each other, and how each makes the same of
// it.
#ifndef INFER_ALL_REDUCE_H
#define INFER_ALL_REDUCE_H

#include "base/base.h"
#include "model/format.h"

// Some of what a block adds to the residual. The scale is a power of two, so its products are exact
// and a sum has the same bits whether or not a compiler fuses them. Halves would overflow.
typedef struct sum_group {
    float scale;
    int16_t values[GROUP];
} sum_group;

// groups = after - before
INFER_PRIVATE void all_reduce_pack(sum_group *groups, const float *after, const float *before,
                                   size_t n_groups);

// x += each of the parts, in order
INFER_PRIVATE void all_reduce_add(float *x, const sum_group *const *parts, int n_parts,
                                  size_t n_groups);

typedef struct logit_candidate {
    float logit;
    uint32_t token;
} logit_candidate;

// The `k` best of at least as many logits, in no order. Of equals, the first are the better.
INFER_PRIVATE void candidates_find_best(logit_candidate *best, int k, const float *logits, int n);

#endif
