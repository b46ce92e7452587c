// requantize.h: makes a GGUF file from another, with tensors of other types.
#ifndef REQUANTIZE_H
#define REQUANTIZE_H

#include "convert/gguf_input.h"
#include "convert/mix.h"

// Writes the whole model, in one file.
bool requantize_model(const char *path, const char *out_path, const type_mix *mix,
                      const convert_options *options, infer_error *error);

// A temporary GGUF file with only the dense matrices of a model, in a smaller type. It is for
// infer_model_options.replacement_path, has no name on the disk, and lasts while a model uses it.
typedef struct dense_copy {
    gguf_input input;
    gguf_output output;
    uint64_t old_bytes; // what the copied tensors take in the model's file; 0: none would shrink
    int fd;
    char path[4096]; // empty while there is no file
} dense_copy;

// Writes the header alone, which is enough to plan a load. Start the copy zeroed, and close it
// whether or not this succeeds.
bool dense_copy_open(dense_copy *copy, const char *model_path, const char *type,
                     infer_error *error);
bool dense_copy_fill(dense_copy *copy, const convert_options *options, infer_error *error);
void dense_copy_close(dense_copy *copy);

#endif
