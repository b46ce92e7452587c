// sampling.c: takes each sampling option from its flag, the model's file or the default.
#include "cli/sampling.h"

#include "chat/prompt/sampling.h"
#include "cli/console.h"

#include <math.h>

bool sampling_check(const cli_options *options, const infer_model *model, infer_error *error) {
    int n_vocab = infer_model_describe(model)->n_vocab;
    const infer_logit_bias *biases = (const infer_logit_bias *)options->biases.data;
    for (size_t i = 0; i < options->biases.size / sizeof *biases; i++)
        if (biases[i].token >= n_vocab)
            return FAILURE(error, INFER_ERROR_ARGUMENT,
                           "--logit-bias names token %d, and the model's last is %d",
                           biases[i].token, n_vocab - 1);
    return true;
}

static double flag_or(double given, double fallback) { return isnan(given) ? fallback : given; }

infer_sampler_options sampling_options(const cli_options *options, const infer_model *model) {
    const cli_options *o = options;
    infer_error ignored = {0};
    infer_sampler_options own = sampling_of_model(model, &ignored);
    if (ignored.code) note("warning: %s", ignored.message);
    return (infer_sampler_options){
        .temperature = (float)flag_or(o->temperature, own.temperature),
        .top_k = (int)flag_or(o->top_k, own.top_k),
        .top_p = (float)flag_or(o->top_p, own.top_p),
        .min_p = (float)flag_or(o->min_p, own.min_p),
        .penalty_window = (int)flag_or(o->repeat_last_n, own.penalty_window),
        .seed = o->has_seed ? o->seed : random_bits() >> 33, // short enough to type again
        .biases = (const infer_logit_bias *)o->biases.data,
        .n_biases = (int)(o->biases.size / sizeof(infer_logit_bias)),
        .repeat_penalty = (float)flag_or(o->repeat_penalty, own.repeat_penalty),
        .presence_penalty = (float)o->presence_penalty,
        .frequency_penalty = (float)o->frequency_penalty,
    };
}
