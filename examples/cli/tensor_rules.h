// tensor_rules.h: llama.cpp's -ot, whose rules are REGEX=DEVICE with commas or semicolons between.
// The first rule that matches a tensor's name places it. infer keeps experts on the CPU by whole
// layers, from the first, so the rules say only how many.
#ifndef TENSOR_RULES_H
#define TENSOR_RULES_H

#include "common/util.h"

// Fails for a rule that is malformed, or that asks for more than experts or embeddings on the CPU.
// `rules` may be NULL.
bool tensor_rules_check(const char *rules, infer_error *error);

// Counts how many layers' worth of experts the rules keep on the CPU, rounded up.
bool tensor_rules_count(const char *rules, int n_layers, int *n_cpu_moe, infer_error *error);

#endif
