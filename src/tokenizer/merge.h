// merge.h: byte-pair encoding of one piece of text.
#ifndef INFER_MERGE_H
#define INFER_MERGE_H

#include "tokenizer/vocabulary.h"

// A symbol is a span of merger.bytes. It is stored in merger.symbols at the index where it starts.
typedef struct merge_symbol {
    int previous, next; // where its neighbours start; next is -1 once it has been absorbed
    infer_token token;  // -1 for a character that the vocabulary lacks
} merge_symbol;

// Working memory for any number of pieces. Set the first two fields, and free `scratch` at the end.
typedef struct merger {
    const vocabulary *vocabulary;
    arena scratch;
    int capacity, size, n_candidates;
    char *bytes;
    merge_symbol *symbols;
    struct merge_candidate *heap;
} merger;

// Encodes one piece. The result is the linked list in m->symbols from index 0 up to m->size.
INFER_PRIVATE bool merge_piece(merger *m, text piece, bool add_space_prefix, infer_error *err);

#endif
