// sampling.h: how tokens are picked, by the flags and then by the model's file.
#ifndef SAMPLING_H
#define SAMPLING_H

#include "cli/flags.h"

// Fails if --logit-bias names a token that the model lacks.
bool sampling_check(const cli_options *options, const infer_model *model, infer_error *error);

// Returns the options with zeros as users mean them; sampling_take_zeros converts those for the
// library. The biases point into `options`, and do not include those of --ignore-eos.
infer_sampler_options sampling_options(const cli_options *options, const infer_model *model);

#endif
