// convert.h: makes one GGUF file from a Hugging Face safetensors folder, or from a GGUF file.
#ifndef CONVERT_H
#define CONVERT_H

#include "infer.h"

// A zeroed struct, or NULL, means the defaults. The hooks run on the calling thread.
typedef struct convert_options {
    const char *type; // one of MIX_NAMES in mix.h; NULL: bf16, for a folder only
    int n_threads;    // 0: one for each CPU
    void *user;
    infer_progress_hook *progress; // counts bytes of the output
    infer_cancel_hook *cancel;
} convert_options;

// A failure leaves `out_path` as it was.
bool convert_model(const char *input, const char *out_path, const convert_options *options,
                   infer_error *error);

// Checks that a folder would give a model that runs by itself. Its weights need not be there yet.
bool convert_check_folder(const char *folder, infer_error *error);

#endif
