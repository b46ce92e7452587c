// safetensors.h: the tensors of a checkpoint, in one file or in the shards that an index names.
#ifndef SAFETENSORS_H
#define SAFETENSORS_H

#include "common/json.h"
#include "common/util.h"
#include "convert/encoding.h"

#define SAFETENSORS_SINGLE "model.safetensors"
#define SAFETENSORS_INDEX "model.safetensors.index.json"

enum { STORED_MAX_RANK = 3 };

typedef struct stored_tensor {
    const char *name; // without "model.", "language_model." and "bert."
    const char *full_name, *file_name;
    const encoding *encoding;
    int rank;
    int64_t shape[STORED_MAX_RANK]; // slowest first
    int fd;
    uint64_t offset, bytes; // in the file
    bool is_used;           // set by the caller, for checkpoint_first_unused
} stored_tensor;

typedef struct checkpoint {
    json *index;
    buffer shards, tensors; // arrays of shard and of stored_tensor
} checkpoint;

// Opens the files, checks every tensor's extent, and leaves out the vision tower. Close the
// checkpoint whether or not this succeeds.
bool checkpoint_open(checkpoint *c, const char *folder, infer_error *error);
void checkpoint_close(checkpoint *c);

// Both functions return NULL if there is no such tensor.
stored_tensor *checkpoint_find(const checkpoint *c, const char *name);
const stored_tensor *checkpoint_first_unused(const checkpoint *c);

// Whether the values are I64. The encoding of such a tensor does not decode.
bool stored_is_integer(const stored_tensor *t);

// Reads `count` values, from the `first` on, as they are stored.
bool stored_read(const stored_tensor *t, uint64_t first, size_t count, void *bytes,
                 infer_error *error);

#endif
