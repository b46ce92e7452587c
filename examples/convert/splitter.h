// splitter.h: tells which of GGUF's tokenizers does what a tokenizer.json describes.
#ifndef SPLITTER_H
#define SPLITTER_H

#include "common/json.h"

typedef struct splitter {
    const char *steps; // what tokenizer.json does to text before merging
    const char *pre;   // tokenizer.ggml.pre
    bool is_sentencepiece, adds_space;
} splitter;

// NULL, and the steps in the message, if there is none.
const splitter *splitter_recognise(const json *tokenizer, infer_error *error);

#endif
