// sampling.c: see sampling.h.
#include "chat/prompt/sampling.h"

#include <limits.h>
#include <stdio.h>

static double sampling_key(const infer_model *model, const char *name, double fallback, double min,
                           double max, infer_error *ignored) {
    char key[64];
    snprintf(key, sizeof key, "general.sampling.%s", name);
    double number = infer_model_number(model, key, fallback);
    if (number >= min && number <= max) return number;
    failure_set(ignored, INFER_ERROR_FORMAT,
                "the model's %s is %g, which is out of range; its default is %g", key, number,
                fallback);
    return fallback;
}

infer_sampler_options sampling_of_model(const infer_model *model, infer_error *ignored) {
    return (infer_sampler_options){
        .temperature = (float)sampling_key(model, "temp", 0.8, 0, 1000, ignored),
        .top_k = (int)sampling_key(model, "top_k", 40, -1, INT_MAX, ignored),
        .top_p = (float)sampling_key(model, "top_p", 0.95, 0, 1, ignored),
        .min_p = (float)sampling_key(model, "min_p", 0.05, 0, 1, ignored),
        .repeat_penalty = (float)sampling_key(model, "penalty_repeat", 1, 0.001, 1000, ignored),
        .penalty_window = (int)sampling_key(model, "penalty_last_n", 64, -1, INT_MAX, ignored),
    };
}

void sampling_take_zeros(infer_sampler_options *options) {
    if (options->top_k < 0) options->top_k = 0;
    if (options->top_p == 0) options->top_k = 1;
    if (!options->penalty_window)
        options->repeat_penalty = options->presence_penalty = options->frequency_penalty = 0;
}
