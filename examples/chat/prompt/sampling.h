// sampling.h: how a chat samples unless it is told otherwise.
#ifndef CHAT_SAMPLING_H
#define CHAT_SAMPLING_H

#include "common/util.h"

// The model's general.sampling keys, or else llama.cpp's defaults, with zeros as users mean them.
// A key that is out of range is ignored and is described in `ignored`, which may be NULL.
CHAT_PRIVATE infer_sampler_options sampling_of_model(const infer_model *model,
                                                     infer_error *ignored);

// To users a top_p or a penalty window of 0 means none, and in infer.h off or the default. This
// turns the one into the other.
CHAT_PRIVATE void sampling_take_zeros(infer_sampler_options *options);

#endif
