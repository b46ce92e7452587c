// gguf_input.h: the keys and tensors of a GGUF file, or of all the parts of a split one, for
// writing them again. It knows no architecture. The file is untrusted: every size is checked here.
#ifndef GGUF_INPUT_H
#define GGUF_INPUT_H

#include "convert/writer.h"

enum { KEY_NAME_ROOM = 128 };

typedef struct input_key {
    char name[KEY_NAME_ROOM]; // cut short if it is longer
    size_t start, size;       // of its name and value, in gguf_input.header
    int64_t integer;          // its value or its largest item, of those from 0 to INT32_MAX
} input_key;

typedef struct input_part {
    char *path;
    int fd;
} input_part;

typedef struct input_tensor {
    tensor_entry entry; // its offset counts from the start of its file
    input_part part;
} input_tensor;

typedef struct gguf_input {
    buffer header;               // the bytes of the first part's
    buffer keys, tensors, parts; // arrays of input_key, input_tensor and input_part
} gguf_input;

// `path` is any part. Start `in` zeroed, and close it whether or not this succeeds.
bool gguf_input_open(gguf_input *in, const char *path, infer_error *error);
void gguf_input_close(gguf_input *in);

// The integer of the first key whose name matches a shell pattern, or 0.
int64_t gguf_input_integer(const gguf_input *in, const char *pattern);

// Reads for an output_tensor whose source is an input_tensor.
tensor_reader gguf_input_read;

#endif
