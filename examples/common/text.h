// text.h: decodes text as people save it, and finds the edges of UTF-8 characters.
#ifndef TEXT_H
#define TEXT_H

#include "common/util.h"

typedef enum text_mode {
    TEXT_PROSE, // must be text; CRLF and CR become LF
    TEXT_EXACT, // any bytes, and line ends stay as they are
} text_mode;

// Converts a file's bytes to UTF-8 in place: drops a byte order mark, and converts UTF-16 that has
// one. `name` is for messages.
CHAT_PRIVATE bool text_decode(buffer *text, const char *name, text_mode mode, infer_error *error);

// Fails, naming the line, if decoded text has a NUL or is not UTF-8.
CHAT_PRIVATE bool text_check(const buffer *text, const char *name, infer_error *error);

// Cuts the spaces and tabs off the end of a string, and returns where those at its start end.
CHAT_PRIVATE char *text_trim(char *text);

// Writes a character of up to four bytes, and returns its size.
CHAT_PRIVATE size_t utf8_encode(uint32_t code, char *bytes);

// The size of `text` without a character that is cut short at its end.
CHAT_PRIVATE size_t utf8_whole_size(const char *text, size_t size);

// The size of the longest prefix of `text` that is valid UTF-8.
CHAT_PRIVATE size_t utf8_valid_size(const char *text, size_t size);

// Appends any bytes as valid UTF-8, with U+FFFD for each broken character.
CHAT_PRIVATE void utf8_add_valid(buffer *out, const char *text, size_t size);

#endif
