// messages.h: a conversation as one list of messages, which every API and the command line fill.
// A message is opened, is given its parts, and ends when the next is opened. Running out of memory
// is sticky, and messages_finish reports it.
#ifndef MESSAGES_H
#define MESSAGES_H

#include "common/json.h"

enum { MAX_MESSAGE_CALLS = 1024 }; // among which each result looks for its own

typedef enum message_role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } message_role;

// Valid UTF-8 in a list's text. What is absent has the size 0.
typedef struct text_span {
    size_t start, size;
} text_span;

typedef struct message_call {
    text_span id, name, arguments; // the last is a JSON object
} message_call;

typedef struct chat_message {
    message_role role;
    int origin; // its index in the client's request; -1 for a system text that stands apart
    text_span content, reasoning, name;
    text_span call_id;    // of the call that a tool's message answers
    text_span unreadable; // the type of the first part that became a note
    size_t text_start, first_call, n_calls;
    bool is_error; // a tool's message says why the call failed
    bool has_text; // besides notes
} chat_message;

// Start one zeroed, or with messages_begin.
typedef struct message_list {
    const char *field; // the client's name for the list, for errors; NULL: "messages"
    buffer messages, calls, text;
    bool is_open;
    chat_message open;         // the caller may set its name, call_id and is_error
    buffer content, reasoning; // of the open message
} message_list;

CHAT_PRIVATE message_list messages_begin(const heap_hooks *heap);
CHAT_PRIVATE void messages_free(message_list *list);

// ---- Filling

CHAT_PRIVATE void messages_open(message_list *list, message_role role, int origin);

// These add to the open message. An empty line sets each part apart from the one before.
CHAT_PRIVATE void messages_add_text(message_list *list, const char *text, size_t size);
CHAT_PRIVATE void messages_add_reasoning(message_list *list, const char *text, size_t size);

// Stands in for a part that the model cannot read, and tells the model so.
CHAT_PRIVATE void messages_add_note(message_list *list, const char *type);

// `arguments` is an object, a string that spells one, or NULL. Anything else, such as the broken
// JSON of a call that was cut off, is wrapped in an object.
CHAT_PRIVATE void messages_add_call(message_list *list, text_span id, text_span name,
                                    const json *arguments);

// These copy text into the list. The second gives an absent span unless it has a string.
CHAT_PRIVATE text_span messages_keep(message_list *list, const char *text, size_t size);
CHAT_PRIVATE text_span messages_keep_string(message_list *list, const json *string);

// Ends the open message, if there is one, and fails if memory ran out since the last truncation.
CHAT_PRIVATE bool messages_finish(message_list *list, infer_error *error);

// Keeps the first `count` messages that have ended, and forgets any failure.
CHAT_PRIVATE void messages_truncate(message_list *list, size_t count);

// Fails if the newest message of the user's has a part that the model cannot read, unless it has
// been answered. Only there can the user do something about it. Beside tools' results it passes,
// since clients send a tool's image in such a message.
CHAT_PRIVATE bool messages_check_newest(const message_list *list, infer_error *error);

// Fails with "FIELD[N]" and then the complaint, for the open message.
CHAT_PRIVATE bool messages_refuse(const message_list *list, const char *complaint,
                                  infer_error *error);

// ---- Reading. Pointers last until the list changes.

CHAT_PRIVATE size_t messages_count(const message_list *list);
CHAT_PRIVATE const chat_message *messages_at(const message_list *list,
                                             size_t index); // NULL after the last
CHAT_PRIVATE const message_call *messages_call(const message_list *list, const chat_message *m,
                                               size_t index);
CHAT_PRIVATE const char *messages_text(const message_list *list,
                                       text_span span); // followed by a NUL
CHAT_PRIVATE const char *messages_field(const message_list *list);
CHAT_PRIVATE const char *message_role_name(message_role role);

// Appends `before`, and then the span as a JSON string.
CHAT_PRIVATE void messages_write_span(buffer *out, const char *before, const message_list *list,
                                      text_span span);

#endif
