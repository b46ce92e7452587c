// wordpiece.h: BERT's tokenizer, as Hugging Face runs it. Text is normalized and split into words,
// and each word is covered from the left with the longest tokens that match.
#ifndef INFER_WORDPIECE_H
#define INFER_WORDPIECE_H

#include "tokenizer/vocabulary.h"

// As in SentencePiece, a token that begins a word has a leading space. The others are those that
// BERT spells with "##".
typedef struct wordpiece {
    const vocabulary *vocabulary;
    infer_token start, separator, unknown; // [CLS], [SEP] and [UNK]
    bool lowers_case, strips_accents;
    size_t longest_token; // in bytes
} wordpiece;

INFER_PRIVATE bool wordpiece_load(wordpiece *w, const vocabulary *v, const gguf *g,
                                  infer_error *err);

// Passes each token of the text to `emit`. Bytes that are not UTF-8 are dropped.
INFER_PRIVATE void wordpiece_encode(const wordpiece *w, text input,
                                    void emit(void *user, infer_token token), void *user);

#endif
