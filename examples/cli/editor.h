// editor.h: the line editor of the chat, with Emacs's keys and a history. It needs terminal_open.
#ifndef EDITOR_H
#define EDITOR_H

#include "common/util.h"

typedef struct message_text {
    buffer text;
    bool is_pasted; // its first character was, so it is not a command
} message_text;

// What lasts from one message to the next. Start it zeroed.
typedef struct editor {
    buffer history; // of editor_entry, the oldest first
    buffer killed;  // what Ctrl-Y puts back
} editor;

typedef enum input_end {
    INPUT_MESSAGE,
    INPUT_INTERRUPTED, // by Ctrl-C
    INPUT_CLOSED,
    INPUT_FAILED,
} input_end;

// Lets the user write one message, and appends it to `message`.
input_end editor_read(editor *e, message_text *message, infer_error *error);
void editor_free(editor *e);

#endif
