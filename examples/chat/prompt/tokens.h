// tokens.h: a growing list of tokens.
#ifndef TOKENS_H
#define TOKENS_H

#include "common/util.h"

// Start one zeroed, or with only its heap. A failed call leaves the list as it was.
typedef struct token_list {
    infer_token *ids;
    int count, capacity;
    const heap_hooks *heap;
} token_list;

CHAT_PRIVATE bool tokens_add(token_list *list, const infer_token *ids, int count,
                             infer_error *error);

// Appends the tokens of a text. `flags` are those of infer_tokenize.
CHAT_PRIVATE bool tokens_add_text(token_list *list, const infer_model *model, const char *text,
                                  size_t size, unsigned flags, infer_error *error);

CHAT_PRIVATE void tokens_free(token_list *list); // leaves it empty and usable

// The BOS token if the model expects one, or -1.
CHAT_PRIVATE infer_token tokens_expected_bos(const infer_model *model);

#endif
