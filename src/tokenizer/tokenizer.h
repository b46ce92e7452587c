// tokenizer.h: text to tokens and back, and the only header of this folder that other folders
// include.
//
// vocabulary.c loads the tokens and merges from a GGUF file's metadata and stores each token as
// plain bytes, so decoding is a look-up. Encoding has three stages. tokenizer.c cuts out the
// special tokens. pretokenizer.c splits the text between them into pieces, as the model's regex
// would, with the character classes of unicode.c. merge.c then runs byte-pair encoding (BPE) on
// each piece. SentencePiece vocabularies take the same path, with no splitting and with merges
// ranked by score. For BERT, wordpiece.c takes the place of the last two stages.
#ifndef INFER_TOKENIZER_H
#define INFER_TOKENIZER_H

#include "model/gguf.h"

typedef struct tokenizer tokenizer;

typedef struct tokenizer_info {
    int n_tokens;
    infer_token bos, eos; // -1: none
} tokenizer_info;

// The tokenizer is allocated in the arena, may point into the GGUF metadata, and never changes.
INFER_PRIVATE const tokenizer *tokenizer_load(const gguf *g, arena *a, tokenizer_info *info,
                                              infer_error *err);

// The next three functions implement infer_tokenize, infer_token_text and infer_token_flags.
INFER_PRIVATE int tokenizer_encode(const tokenizer *t, text input, unsigned flags,
                                   infer_token *tokens, int capacity, infer_error *err);
INFER_PRIVATE text tokenizer_text(const tokenizer *t, infer_token token);
INFER_PRIVATE unsigned tokenizer_flags(const tokenizer *t, infer_token token);

// Returns the token that ends a text which is to be embedded, such as [SEP], or -1.
INFER_PRIVATE infer_token tokenizer_added_eos(const tokenizer *t);

// Returns the tokens that must never be sampled (tokenizer.ggml.suppress_tokens).
INFER_PRIVATE const infer_token *tokenizer_suppressed(const tokenizer *t, int *n_tokens);

#endif
