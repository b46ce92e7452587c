// mapping.h: which GGUF tensors a checkpoint gives, and where each of their values comes from.
#ifndef MAPPING_H
#define MAPPING_H

#include "convert/config.h"
#include "convert/ngrams.h"
#include "convert/safetensors.h"

typedef struct mapped_tensor {
    char name[64];
    int rank;
    int64_t shape[3];        // fastest first, as in GGUF
    int64_t n_rows, columns; // of one matrix, such as an expert's; a vector counts as one column
    int64_t n_matrices;

    const struct mapping_rule *rule;
    size_t first_source;   // an index into mapping.sources
    int64_t matrix_stride; // rows between matrices of one source; 0: each has its own source
} mapped_tensor;

typedef struct mapping {
    const model_config *config;
    const checkpoint *checkpoint;
    bool has_mtp_layer;
    ngram_hash hash; // if the model has an n-gram table
    buffer tensors;  // of mapped_tensor
    buffer sources;
} mapping;

// Fails, by name, on a tensor that is missing, unknown or of the wrong shape. Free the mapping
// whether or not this succeeds.
bool mapping_make(mapping *m, const model_config *config, const checkpoint *weights,
                  infer_error *error);
void mapping_free(mapping *m);

// Reads `count` rows of one matrix from row `first` on. `scratch` is as large as `values`.
bool mapping_read(const mapping *m, const mapped_tensor *t, int64_t matrix, int64_t first,
                  int64_t count, float *values, void *scratch, infer_error *error);

#endif
