// pooling.h: what the files of sentence-transformers say of an embedding model, and whether a BERT
// is a reranker.
#ifndef POOLING_H
#define POOLING_H

#include "convert/config.h"

// Sets c->pooling, and shortens the context to the longest text that the model was made for. The
// settings of config.json must have been read.
bool pooling_read(model_config *c, const char *folder, infer_error *error);

#endif
