// convert.h: turns a Hugging Face safetensors folder into one GGUF file.
#ifndef CONVERT_H
#define CONVERT_H

#include "infer.h"

// `type` is "bf16", "f16", "q8_0", or NULL for bf16; anything else is INFER_ERROR_ARGUMENT.
// `progress`, which may be NULL, counts bytes of the output. A failure leaves `out_path` as it was.
bool convert_folder(const char *folder, const char *out_path, const char *type,
                    infer_progress_hook *progress, void *user, infer_error *error);

// Checks that a folder would give a model that runs by itself. Its weights need not be there yet.
bool convert_check_folder(const char *folder, infer_error *error);

#endif
