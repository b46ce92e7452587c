// convert.h: --requantize-dense.
#ifndef CLI_CONVERT_H
#define CLI_CONVERT_H

#include "cli/flags.h"
#include "convert/requantize.h"

// Makes the copy of the dense tensors that the flag asks for, if it does, and points `wanted` at
// it. Start the copy zeroed, and close it after the load, whether or not this succeeds.
bool requantize_for_load(dense_copy *copy, const cli_options *options, infer_model_options *wanted,
                         infer_error *error);

#endif
