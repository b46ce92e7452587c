// tokens.h: a growing list of tokens.
#ifndef TOKENS_H
#define TOKENS_H

#include "infer.h"

// Start one as (token_list){0}. A failed call leaves the list as it was.
typedef struct token_list {
    infer_token *ids;
    int count, capacity;
} token_list;

bool tokens_add(token_list *list, const infer_token *ids, int count, infer_error *error);

// Appends the tokens of a text. `flags` are those of infer_tokenize.
bool tokens_add_text(token_list *list, const infer_model *model, const char *text, size_t size,
                     unsigned flags, infer_error *error);

void tokens_free(token_list *list); // leaves it empty and usable

// The BOS token if the model expects one, or -1.
infer_token tokens_expected_bos(const infer_model *model);

// To users a top_p or a penalty window of 0 means none, and in infer.h off or the default. This
// turns the one into the other.
void sampling_take_zeros(infer_sampler_options *options);

#endif
