// embedding.h: what `infer embed` and the server share: which models serve them, and how an
// embedding is shortened and written.
#ifndef EMBEDDING_H
#define EMBEDDING_H

#include "common/util.h"

// A model's file makes it serve exactly one of these.
typedef enum model_purpose {
    PURPOSE_GENERATE = 1 << 0,
    PURPOSE_EMBED = 1 << 1,
    PURPOSE_RERANK = 1 << 2,
    PURPOSE_ANY = PURPOSE_GENERATE | PURPOSE_EMBED | PURPOSE_RERANK,
} model_purpose;

// The model must be planned or loaded.
model_purpose purpose_of(const infer_model *model);

// These need only the model's vocabulary, which loads in a moment.
bool purpose_is_generation(const infer_model *vocabulary);
bool model_is_encoder(const infer_model *vocabulary);

// Refuses an embedding model or a reranker, and says what to run instead.
bool purpose_check_generation(const infer_model *vocabulary, infer_error *error);

// Adds to the error of a text that is too long, if the limit is that of -c and not of the model.
void embedding_blame_context(const infer_model *model, infer_error *error);

enum { EMBEDDING_NUMBER_BYTES = 16 }; // the most that a float takes in a list, with its comma

// Makes an embedding of the first `n_kept` of its `n` floats, by scaling them to length 1.
void embedding_shorten(float *values, int n, int n_kept);

// Appends a JSON list, with enough digits to give back each float exactly.
void embedding_write(buffer *out, const float *values, int n);

// Appends a JSON string, which has the floats' little-endian bytes in base64.
void embedding_write_base64(buffer *out, const float *values, int n);

#endif
