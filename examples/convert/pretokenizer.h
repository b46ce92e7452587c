// pretokenizer.h: finds the GGUF pre-tokenizer that matches a tokenizer.json.
#ifndef PRETOKENIZER_H
#define PRETOKENIZER_H

#include "common/json.h"

typedef struct pretokenizer {
    const char *steps; // what tokenizer.json does to text before merging
    const char *pre;   // tokenizer.ggml.pre
    bool is_sentencepiece, adds_space, is_wordpiece;
} pretokenizer;

// Returns NULL if no pre-tokenizer matches; the error then lists the file's steps.
const pretokenizer *pretokenizer_recognise(const json *tokenizer, infer_error *error);

#endif
