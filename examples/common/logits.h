// logits.h: what perplexity and the server's logprobs share.
#ifndef LOGITS_H
#define LOGITS_H

#include <stddef.h>

// Returns the logarithm of the sum of e^logit, which turns logits into log-probabilities.
double log_sum_exp(const float *logits, size_t n_vocab);

#endif
