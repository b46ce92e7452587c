// divergence.h: the KL divergence of a model's predictions from those of a base model.
// The base model runs first, and its logits wait in a temporary file. So only one of the two is
// ever in memory, or on a worker.
#ifndef DIVERGENCE_H
#define DIVERGENCE_H

#include "common/util.h"

typedef struct divergence {
    int fd;
    size_t n_vocab;
    float *base;  // one position's logits
    double *nats; // the divergence at each position that was compared
    size_t n_compared, n_same_top;
} divergence;

// Makes room for the logits of `n_positions`. Close it whether or not this succeeds.
bool divergence_open(divergence *d, int n_vocab, size_t n_positions, infer_error *error);
void divergence_close(divergence *d);

// Record each position of the base model. Then compare the other model's, in the same order.
bool divergence_record(divergence *d, const float *logits, infer_error *error);
bool divergence_compare(divergence *d, const float *logits, infer_error *error);

// Prints the mean with its standard error, the 99th percentile, and how often the top token agrees.
void divergence_print(divergence *d);

#endif
