// embedders.h: the fixtures' embedding models and reranker, and what transformers gives for them.
#ifndef EMBEDDERS_H
#define EMBEDDERS_H

#include "common/disk.h"
#include "models.h"

#define EMBEDDERS FIXTURES "embed"
#define EMBEDDER_NAMES                                                                             \
    { "bert-mean", "bert-cls", "bert-rank", "qwen3-last", "qwen3-mean" }

enum { EMBEDDER_MAX_TEXTS = 16, EMBEDDER_MAX_FLOATS = 64 * EMBEDDER_MAX_TEXTS };

// The texts of a fixture, and room for their results.
typedef struct embedder_case {
    json *rows; // each text, with its expected ids and result
    infer_bytes texts[EMBEDDER_MAX_TEXTS];
    float results[EMBEDDER_MAX_FLOATS];
    int n_tokens[EMBEDDER_MAX_TEXTS];
    int width; // of one result
    infer_embed_batch batch;
} embedder_case;

// The caller calls embedder_case_free.
embedder_case *embedder_case_new(const char *name);
void embedder_case_free(embedder_case *c);

// Checks a model's ids and results against those of the fixture `name`.
void embedder_check(const char *path, const char *name, double tolerance);

#endif
