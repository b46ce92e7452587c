// vocabulary.h: the tokens of a GGUF file as plain bytes, with the indexes that encoding needs.
#ifndef INFER_VOCABULARY_H
#define INFER_VOCABULARY_H

#include "model/gguf.h"

#define VOCABULARY_KEY(name) "tokenizer.ggml." name
#define VOCABULARY_SPACE_MARK "\xe2\x96\x81" // U+2581, which SentencePiece writes for a space

enum { VOCABULARY_MAX_TOKENS = 1 << 24, VOCABULARY_MAX_TOKEN_BYTES = 4096 };

typedef struct vocabulary_style {
    bool byte_level; // merges start from bytes; if not, from characters, with <0xNN> for the rest
    bool scored;     // merges are ranked by their result's score; if not, by a list of pairs
    bool wordpiece;  // there are no merges; see wordpiece.h
    const char *stops[3]; // stop tokens that are particular to this model family
    const char *not_stop; // a token that never stops generation, whatever the file says
} vocabulary_style;

typedef struct vocabulary {
    vocabulary_style style;
    int n_tokens;
    struct vocabulary_entry *entries;
    uint8_t *flags;               // INFER_TOKEN_ bits
    char *bytes;                  // each token's bytes, followed by a NUL
    infer_token byte_tokens[256]; // -1: none

    uint32_t *slots; // a hash table of the tokens that merges can make
    uint32_t slot_mask;
    struct vocabulary_pair *pairs;
    struct vocabulary_node *nodes; // a trie of the special tokens
} vocabulary;

// The vocabulary's tables are allocated in the arena.
INFER_PRIVATE bool vocabulary_load(vocabulary *v, const gguf *g, vocabulary_style style, arena *a,
                                   infer_error *err);

INFER_PRIVATE text vocabulary_text(const vocabulary *v, infer_token token);

// Returns the ordinary token with these bytes, or -1. Special tokens are never returned, so merging
// plain text cannot produce one.
INFER_PRIVATE infer_token vocabulary_find(const vocabulary *v, text bytes);

// The token made by merging the first `left_size` bytes of `joined` with the rest, or -1.
// Merges of lower rank come first.
INFER_PRIVATE infer_token vocabulary_merge(const vocabulary *v, text joined, size_t left_size,
                                           uint32_t *rank);

// Returns the longest special token that `rest` begins with, or -1. User-defined tokens always
// match, and control tokens only if `with_control` is set.
INFER_PRIVATE infer_token vocabulary_match_special(const vocabulary *v, text rest,
                                                   bool with_control);

#endif
