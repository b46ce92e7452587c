// ngrams.h: qwen4exp's table of n-gram embeddings: its settings and its hash.
#ifndef NGRAMS_H
#define NGRAMS_H

#include "convert/config.h"
#include "convert/safetensors.h"

// Head h reads row hash % sizes[h] + offsets[h]. The hash is the XOR of each token of the n-gram
// times its multiplier.
typedef struct ngram_hash {
    int64_t multipliers[NGRAMS_MAX_SIZE];
    int64_t offsets[NGRAMS_MAX_HEADS], sizes[NGRAMS_MAX_HEADS];
    int64_t n_rows; // that the heads can reach
} ngram_hash;

// Completes c->ngrams, whose sizes have been read.
bool ngrams_read_settings(model_config *c, infer_error *error);

// Reads the hash's constants, which a checkpoint keeps as tensors, and marks those as used.
bool ngrams_read_hash(ngram_hash *hash, const model_config *c, const checkpoint *weights,
                      infer_error *error);

void ngrams_write(const ngram_hash *hash, const model_config *c, metadata *m);

#endif
