// text.h: reads text and token ids as people save them, and finds the edges of UTF-8 characters.
#ifndef TEXT_H
#define TEXT_H

#include "chat/tokens.h"
#include "common/util.h"

typedef enum text_mode {
    TEXT_PROSE, // must be text; CRLF and CR become LF
    TEXT_EXACT, // any bytes, and line ends stay as they are
} text_mode;

// Makes the bytes of a file UTF-8: drops a byte order mark, and converts UTF-16 that has one.
// `name` is for messages.
bool text_decode(buffer *text, const char *name, text_mode mode, infer_error *error);

// Reads and decodes a file into an empty buffer. NULL or "-" is stdin.
bool text_read(buffer *text, const char *path, text_mode mode, infer_error *error);

// Reads decimal ids under `n_vocab`, with white space, commas or brackets between them.
bool text_read_ids(token_list *ids, const char *path, int n_vocab, infer_error *error);

// The size of `text` without a character that is cut short at its end.
size_t utf8_whole_size(const char *text, size_t size);

#endif
