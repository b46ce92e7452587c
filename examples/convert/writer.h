// writer.h: writes a GGUF file, encoding its tensors on several threads. Each thread takes a chunk
// of a tensor, and writes it at its place in the file. So the bytes do not depend on the number of
// threads, and memory does not grow with the size of the weights.
#ifndef WRITER_H
#define WRITER_H

#include "convert/convert.h"
#include "convert/encoding.h"
#include "convert/metadata.h"

enum { TENSOR_MAX_RANK = 4, TENSOR_NAME_ROOM = 128 };

// A tensor as a GGUF header lists it.
typedef struct tensor_entry {
    char name[TENSOR_NAME_ROOM];
    uint32_t rank, type;
    uint64_t shape[TENSOR_MAX_RANK]; // the length of a row first; 1 past the rank
    uint64_t offset, bytes;
} tensor_entry;

typedef struct output_tensor {
    tensor_entry entry;
    const encoding *encoding; // NULL: its bytes are copied
    const void *source;       // for the reader
} output_tensor;

// Reads `count` values of a tensor, which are whole rows, from the `first` on, into `values`, and
// may use `scratch`. If the tensor is copied, it reads bytes instead, into `scratch`. Both have
// room for `count` floats. It is called from several threads.
typedef bool tensor_reader(const void *context, const output_tensor *t, uint64_t first,
                           size_t count, float *values, void *scratch, infer_error *error);

// Start it zeroed, but for the reader and its context.
typedef struct gguf_output {
    tensor_reader *read;
    const void *context;
    metadata metadata;
    buffer tensors; // of output_tensor
    uint64_t data_bytes;
    uint64_t data_start; // set with the header
} gguf_output;

// Appends a tensor, and sets its offset. If it has an encoding, that sets its type and size too.
void output_add(gguf_output *out, output_tensor t);

// Writes the header, and gives the file its size. Its weights are zeros that take no disk space.
// `name` is for messages.
bool output_write_header(gguf_output *out, int fd, const char *name, infer_error *error);
bool output_write_tensors(const gguf_output *out, int fd, const char *name,
                          const convert_options *options, infer_error *error);

// Writes the whole file atomically.
bool output_save(gguf_output *out, const char *path, const convert_options *options,
                 infer_error *error);

void output_free(gguf_output *out);

#endif
