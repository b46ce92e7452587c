// models.h: the fixture models, and the ways in which tests run them.
#ifndef MODELS_H
#define MODELS_H

#include "check.h"
#include "infer.h"

#include <math.h>
#include <string.h>

#define FIXTURES "tests/fixtures/"
#define DENSE_MODEL FIXTURES "models/llama.gguf"
#define HYBRID_MODEL FIXTURES "models/qwen35.gguf"
#define SPLIT_MODEL FIXTURES "models/qwen35moe-00001-of-00003.gguf"

enum { FIXTURE_MAX_TOKENS = 1024 };

// A row of manifest.tsv.
typedef struct fixture {
    char name[64], path[256], logits_path[256];
    double tolerance;
    infer_token tokens[FIXTURE_MAX_TOKENS];
    int n_tokens;
} fixture;

// Calls `test` with each fixture of " name ... ", or of all if that is NULL, as a test of its own.
void fixtures_run_some(const char *label, const char *names, void (*test)(const fixture *f));
// Takes all fixtures, or every Nth if the variable FIXTURE_STRIDE is N and CHECK_FULL is not set.
void fixtures_run(const char *label, void (*test)(const fixture *f));

// Returns `result`. If that is NULL, prints the error and ends the program.
void *model_expect(void *result, const infer_error *error);
infer_model *model_open(const char *path, infer_model_options options);
infer_session *model_session(infer_model *model);
size_t model_row_bytes(const infer_model *model);

// The logits of every position, from a new session, for the caller to free.
float *model_logits(infer_model *model, const infer_token *tokens, int n_tokens);

// The normalised mean squared error.
double model_nmse(const float *actual, const float *expected, size_t n);

// Whether the session's next logits are, to the bit, those of a new one with the same history.
bool model_agrees(infer_model *reference, infer_session *session);
void model_random_tokens(const infer_model *model, uint64_t *seed, infer_token *tokens,
                         int n_tokens);

#endif
