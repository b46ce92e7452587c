// input.h: the text and the token ids that commands are given. A path of NULL or "-" is stdin.
#ifndef INPUT_H
#define INPUT_H

#include "chat/prompt/tokens.h"
#include "common/text.h"

// Reads and decodes a file into an empty buffer.
bool input_read(buffer *text, const char *path, text_mode mode, infer_error *error);

// Puts `prompt` in an empty buffer, or the file's text if it is NULL.
bool input_read_prompt(buffer *text, const char *prompt, const char *path, infer_error *error);

// Reads decimal ids under `n_vocab`, with white space, commas or brackets between them.
bool input_read_ids(token_list *ids, const char *path, int n_vocab, infer_error *error);

#endif
