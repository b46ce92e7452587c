// logits.c: see logits.h.
#include "common/logits.h"

#include <math.h>

double log_sum_exp(const float *logits, size_t n_vocab) {
    float most = -INFINITY;
    for (size_t i = 0; i < n_vocab; i++) most = logits[i] > most ? logits[i] : most;
    double sum = 0;
    for (size_t i = 0; i < n_vocab; i++) sum += expf(logits[i] - most);
    return most + log(sum);
}
