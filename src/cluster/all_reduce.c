// all_reduce.c: see all_reduce.h. The loops over a group are written for the compiler to use
// vectors.
#include "cluster/all_reduce.h"

#include "base/number.h"

// The exponents are biased, as in a float's bits. The lower bound keeps products from being
// denormal.
enum { ALL_REDUCE_LEAST_EXPONENT = 40, ALL_REDUCE_NOT_FINITE = 255, ALL_REDUCE_BITS = 14 };

static void all_reduce_pack_group(sum_group *g, const float *after, const float *before) {
    float x[GROUP];
    int16_t exponents[GROUP], exponent = ALL_REDUCE_LEAST_EXPONENT;
    int32_t bits[GROUP];
    for (int i = 0; i < GROUP; i++) x[i] = after[i] - before[i];
    memcpy(bits, x, sizeof bits);
    for (int i = 0; i < GROUP; i++) exponents[i] = (int16_t)(bits[i] >> 23 & 255);
    for (int i = 0; i < GROUP; i++) exponent = (int16_t)max_int(exponent, exponents[i]);
    if (exponent == ALL_REDUCE_NOT_FINITE) { // so that damaged weights are noticed
        *g = (sum_group){.scale = NAN};
        return;
    }
    float inverse = float_from_bits((uint32_t)(2 * 127 + ALL_REDUCE_BITS - exponent) << 23);
    g->scale = float_from_bits((uint32_t)(exponent - ALL_REDUCE_BITS) << 23);
    for (int i = 0; i < GROUP; i++) x[i] = x[i] * inverse + ROUNDER;
    memcpy(bits, x, sizeof bits);
    int32_t zero = (int32_t)float_to_bits(ROUNDER);
    for (int i = 0; i < GROUP; i++)
        g->values[i] = (int16_t)max_int(min_int(bits[i] - zero, INT16_MAX), -INT16_MAX);
}

void all_reduce_pack(sum_group *groups, const float *after, const float *before, size_t n_groups) {
    static const float zeros[GROUP];
    for (size_t i = 0; i < n_groups; i++)
        all_reduce_pack_group(&groups[i], after + i * GROUP, before ? before + i * GROUP : zeros);
}

void all_reduce_add(float *x, const sum_group *const *parts, int n_parts, size_t n_groups) {
    for (size_t at = 0; at < n_groups; at++, x += GROUP) {
        float sum[GROUP];
        memcpy(sum, x, sizeof sum);
        for (int part = 0; part < n_parts; part++) {
            const sum_group *g = &parts[part][at];
            for (int i = 0; i < GROUP; i++) sum[i] += g->scale * (float)g->values[i];
        }
        memcpy(x, sum, sizeof sum);
    }
}

static bool candidates_is_worse(logit_candidate a, logit_candidate b) {
    return a.logit < b.logit || (a.logit == b.logit && a.token > b.token);
}

// Sifts `c` down from index `at` of a heap whose root is the worst candidate.
static void candidates_sift_down(logit_candidate *heap, int n, int at, logit_candidate c) {
    while (2 * at + 1 < n) {
        int child = 2 * at + 1;
        if (child + 1 < n && candidates_is_worse(heap[child + 1], heap[child])) child++;
        if (!candidates_is_worse(heap[child], c)) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = c;
}

// A NaN is never a candidate, as in the sampler.
void candidates_find_best(logit_candidate *best, int k, const float *logits, int n) {
    for (int i = k - 1; i >= 0; i--)
        candidates_sift_down(best, k, i,
                             (logit_candidate){fmaxf(logits[i], -INFINITY), (uint32_t)i});
    for (int i = k; i < n; i++)
        if (logits[i] > best->logit)
            candidates_sift_down(best, k, 0, (logit_candidate){logits[i], (uint32_t)i});
}
