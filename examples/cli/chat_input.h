// chat_input.h: reads the chat's messages, from a terminal or from a pipe.
#ifndef CHAT_INPUT_H
#define CHAT_INPUT_H

#include "cli/editor.h"

typedef struct chat_input {
    bool is_typed;  // stdin is a terminal,
    bool is_edited; // and one that the line editor can use
    editor editor;
} chat_input;

void chat_input_open(chat_input *in);
void chat_input_close(chat_input *in);

// Reads the bytes of one message into an empty `message`.
input_end chat_input_read(chat_input *in, message_text *message, infer_error *error);

#endif
