// sampling.c: takes each sampling option from its flag, the model's file or the default.
#include "cli/sampling.h"

#include "cli/console.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>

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

// The flag if it was given, or else the file's value if it is in range, or else the default.
static double setting(const infer_model *model, double given, const char *name, double fallback,
                      double min, double max) {
    if (!isnan(given)) return given;
    char key[64];
    snprintf(key, sizeof key, "general.sampling.%s", name);
    double value = infer_model_number(model, key, fallback);
    if (value >= min && value <= max) return value;
    note("warning: the model's %s is %g, which is out of range; using %g", key, value, fallback);
    return fallback;
}

infer_sampler_options sampling_options(const cli_options *options, const infer_model *model) {
    const cli_options *o = options;
    return (infer_sampler_options){
        .temperature = (float)setting(model, o->temperature, "temp", 0.8, 0, 1000),
        .top_k = (int)setting(model, o->top_k, "top_k", 40, -1, INT_MAX),
        .top_p = (float)setting(model, o->top_p, "top_p", 0.95, 0, 1),
        .min_p = (float)setting(model, o->min_p, "min_p", 0.05, 0, 1),
        .penalty_window = (int)setting(model, o->repeat_last_n, "penalty_last_n", 64, -1, INT_MAX),
        .seed = o->has_seed ? o->seed : random_bits() >> 33, // short enough to type again
        .biases = (const infer_logit_bias *)o->biases.data,
        .n_biases = (int)(o->biases.size / sizeof(infer_logit_bias)),
        .repeat_penalty =
            (float)setting(model, o->repeat_penalty, "penalty_repeat", 1, 0.001, 1000),
        .presence_penalty = (float)o->presence_penalty,
        .frequency_penalty = (float)o->frequency_penalty,
    };
}
