// overrides.h: the flags whose meaning depends on the model's file: --override-kv, --pooling,
// RoPE's and -ot.
#ifndef OVERRIDES_H
#define OVERRIDES_H

#include "cli/flags.h"

// What the options point to. Start one zeroed.
typedef struct override_list {
    buffer entries;     // of infer_override
    infer_model *file;  // its metadata, with --override-kv alone
    char keys[16][128]; // of those that other flags add
    int n_keys;
} override_list;

// Sets the overrides and n_cpu_moe of `wanted`, and warns through its log. Call overrides_free
// after the load, or after a failure.
bool overrides_apply(override_list *list, const cli_options *options, infer_model_options *wanted,
                     infer_error *error);
void overrides_free(override_list *list);

#endif
