// edited_model.h: copies of a model whose weights differ where no fingerprint samples them.
#ifndef EDITED_MODEL_H
#define EDITED_MODEL_H

#include "model/gguf.h"
#include "scratch.h"

// Copies a model with its time, over any file that is there, and changes every second byte of
// `n_bytes` in one tensor. It then waits until the copy no longer counts as freshly written.
void edit_model(const char *source, const char *path, const char *tensor, size_t n_bytes);

#endif
