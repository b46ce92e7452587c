// variants.h: fixture models with changed keys, tensors or weights, in memory.
#ifndef VARIANTS_H
#define VARIANTS_H

#include "model/gguf.h"
#include "models.h"

enum { VARIANT_TENSOR_COUNT = 8, VARIANT_KEY_COUNT = 16, VARIANT_HEADER = 24 }; // offsets in a GGUF
enum { VARIANT_ROOM = 1024 }; // for new keys; it keeps the alignment
enum { VARIANT_U8 = 0, VARIANT_U32 = 4, VARIANT_I32 = 5, VARIANT_F32 = 6, VARIANT_STRING = 8 };

uint8_t *variant_put(uint8_t *to, uint64_t value, size_t size);
uint8_t *variant_put_text(uint8_t *to, const char *letters);

// Parses the keys and tensors of a model. The caller keeps its bytes until the arena is freed.
gguf variant_tables(infer_bytes model, arena *a);

// `edits` is a list of KEY=VALUE, or of KEY= to remove one. A KEY that starts with a dot follows
// the architecture's name. `name` is a path from fixtures/models. The caller frees the data.
infer_bytes variant_of(const char *name, const char *edits);

// Sets one value of an F32 tensor.
void variant_set(infer_bytes model, const char *tensor, size_t index, float value);

// A model with the keys of `model` and these tensors, whose data lies in `model`. The caller frees
// the result's data.
infer_bytes variant_with_tensors(infer_bytes model, const gguf_tensor *tensors, int n);

// The logits of `n_tokens` seeded tokens, for the caller to free; NULL if the model is refused.
float *variant_logits(infer_bytes bytes, infer_model_options o, int n_tokens, infer_error *error);

// The number of logits for `n_tokens`, in every fixture model but the bundled one.
size_t variant_logit_count(int n_tokens);

#endif
