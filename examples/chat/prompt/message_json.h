// message_json.h: messages in the form of OpenAI's chat completions, read and written.
#ifndef MESSAGE_JSON_H
#define MESSAGE_JSON_H

#include "chat/prompt/messages.h"

// Appends the messages of a JSON list, and finishes the last.
CHAT_PRIVATE bool messages_read_json(message_list *list, const json *given, infer_error *error);

// Appends the list as JSON that messages_read_json reads back.
CHAT_PRIVATE void messages_write_json(buffer *out, const message_list *list);

// Finds the role of a name. "developer" is the system's.
CHAT_PRIVATE bool message_role_find(message_role *role, const char *name);

#endif
