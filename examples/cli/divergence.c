// divergence.c: see divergence.h.
#include "cli/divergence.h"

#include "common/disk.h"
#include "common/logits.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define BASE_NAME "the base model's logits"

static size_t top_token(const float *logits, size_t n_vocab) {
    size_t top = 0;
    for (size_t i = 1; i < n_vocab; i++)
        if (logits[i] > logits[top]) top = i;
    return top;
}

bool divergence_open(divergence *d, int n_vocab, size_t n_positions, infer_error *error) {
    *d = (divergence){.n_vocab = (size_t)n_vocab};
    d->fd = disk_open_temporary(n_positions * d->n_vocab * sizeof(float), error);
    if (d->fd < 0) {
        failure_prefix(error, "cannot keep " BASE_NAME ", which --chunks limits");
        return false;
    }
    d->base = calloc(d->n_vocab, sizeof *d->base);
    d->nats = calloc(n_positions, sizeof *d->nats);
    return (d->base && d->nats) || FAILURE_MEMORY(error);
}

void divergence_close(divergence *d) {
    if (d->fd >= 0) close(d->fd);
    free(d->base);
    free(d->nats);
}

bool divergence_record(divergence *d, const float *logits, infer_error *error) {
    return write_fully(d->fd, logits, d->n_vocab * sizeof *logits) ||
           FAILURE_ERRNO(error, "cannot write " BASE_NAME);
}

// KL = sum of p (log p - log q), where p is the base model's probability and q is the other's.
bool divergence_compare(divergence *d, const float *logits, infer_error *error) {
    const size_t n = d->n_vocab, size = n * sizeof *logits;
    if (!read_at(d->fd, BASE_NAME, d->n_compared * size, d->base, size, error)) return false;
    const double base_total = log_sum_exp(d->base, n), total = log_sum_exp(logits, n);
    double nats = 0;
    for (size_t i = 0; i < n; i++) {
        const double log_p = d->base[i] - base_total, p = expf((float)log_p);
        if (p > 0) nats += p * (log_p - (logits[i] - total));
    }
    d->nats[d->n_compared++] = nats;
    d->n_same_top += top_token(d->base, n) == top_token(logits, n);
    return true;
}

static int compare_doubles(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

void divergence_print(divergence *d) {
    const double count = (double)d->n_compared;
    double mean = 0, squares = 0;
    for (size_t i = 0; i < d->n_compared; i++) mean += d->nats[i] / count;
    for (size_t i = 0; i < d->n_compared; i++) squares += (d->nats[i] - mean) * (d->nats[i] - mean);
    qsort(d->nats, d->n_compared, sizeof *d->nats, compare_doubles);
    printf("Mean KLD: %.6f +/- %.6f\n", mean, count > 1 ? sqrt(squares / (count - 1) / count) : 0);
    printf("99.0%% KLD: %.6f\n", d->nats[(size_t)ceil(0.99 * count) - 1]);
    printf("Same top token: %.2f%%\n", 100 * (double)d->n_same_top / count);
}
