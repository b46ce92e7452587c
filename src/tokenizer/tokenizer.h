// tokenizer.h: text to tokens and back, with the vocabulary in a GGUF file's metadata.
#ifndef INFER_TOKENIZER_H
#define INFER_TOKENIZER_H

#include "model/gguf.h"

typedef struct tokenizer tokenizer;

typedef struct tokenizer_info {
    int n_tokens;
    infer_token bos, eos; // -1: none
} tokenizer_info;

// The result lives in the arena, may point into the metadata, and never changes.
INFER_PRIVATE const tokenizer *tokenizer_load(const gguf *g, arena *a, tokenizer_info *info,
                                              infer_error *err);

// These behave as infer_tokenize, infer_token_text and infer_token_flags.
INFER_PRIVATE int tokenizer_encode(const tokenizer *t, text input, unsigned flags,
                                   infer_token *tokens, int capacity, infer_error *err);
INFER_PRIVATE text tokenizer_text(const tokenizer *t, infer_token token);
INFER_PRIVATE unsigned tokenizer_flags(const tokenizer *t, infer_token token);

// The tokens that the file forbids the model to write.
INFER_PRIVATE const infer_token *tokenizer_suppressed(const tokenizer *t, int *n_tokens);

#endif
