// chat_input.c: a pipe, or a terminal that follows no escape sequences, is read by lines.
#include "cli/chat_input.h"

#include "cli/console.h"
#include "cli/terminal.h"
#include "platform/platform.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { TERMINAL_LINE_BYTES = 4096 }; // a terminal drops what is typed beyond this

void chat_input_open(chat_input *in) {
    *in = (chat_input){platform_is_terminal(STDIN_FILENO),
                       .is_edited = terminal_is_capable(STDIN_FILENO)};
    if (in->is_edited) terminal_open();
}

void chat_input_close(chat_input *in) {
    if (in->is_edited) terminal_close();
    editor_free(&in->editor);
}

// Appends a line without its line end. Returns false at the end of the input, or with errno set.
static bool read_line(const chat_input *in, buffer *message) {
    char *line = NULL;
    size_t capacity = 0;
    errno = 0;
    ssize_t size = platform_read_line(&line, &capacity);
    if (in->is_typed && size >= TERMINAL_LINE_BYTES)
        note("warning: the terminal may have cut that line at %zd bytes; break it up", size - 1);
    if (size > 0 && line[size - 1] == '\n') size--;
    if (size > 0 && line[size - 1] == '\r') size--;
    if (size >= 0) buffer_add(message, line, (size_t)size);
    free(line);
    return size >= 0;
}

// Reads a message, which is one line, or several if they were pasted or end in a backslash.
static bool read_lines(const chat_input *in, buffer *message) {
    if (in->is_typed) fputs("\n> ", stderr);
    while (read_line(in, message)) {
        bool pasted = in->is_typed && platform_await_keys(PASTE_GAP_MS);
        bool continued = !pasted && message->size && message->data[message->size - 1] == '\\';
        if (!pasted && !continued) return true;
        if (continued) message->size--;
        buffer_add_string(message, "\n");
    }
    return !errno && message->size;
}

input_end chat_input_read(chat_input *in, message_text *message, infer_error *error) {
    interrupt_catch(true);
    if (in->is_edited) return editor_read(&in->editor, message, error);
    if (read_lines(in, &message->text)) return INPUT_MESSAGE;
    if (errno && errno != EINTR) {
        failure_set_errno(error, "cannot read stdin");
        return INPUT_FAILED;
    }
    const input_end end = errno ? INPUT_INTERRUPTED : INPUT_CLOSED;
    clearerr(stdin);
    if (in->is_typed) note("%s", "");
    return end;
}
