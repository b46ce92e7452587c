// sampler.h: what the engine needs of a sampler beyond infer.h.
#ifndef INFER_SAMPLER_H
#define INFER_SAMPLER_H

#include "base/base.h"

// infer_sampler_new, for any vocabulary. It never picks a suppressed token, and copies their list.
INFER_PRIVATE infer_sampler *sampler_new(allocator host, int n_vocab, const infer_token *suppressed,
                                         int n_suppressed, const infer_sampler_options *options,
                                         infer_error *err);

INFER_PRIVATE int sampler_vocabulary_size(const infer_sampler *sampler);

// How many of the best logits decide its picks, whatever the others are; 0 if that is over `most`.
INFER_PRIVATE int sampler_candidates(const infer_sampler *sampler, int most);

#endif
