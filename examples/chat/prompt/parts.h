// parts.h: reads the parts of a message's content, by the names that any of the APIs gives them.
// Text, reasoning and documents that are text go into the open message. Any other part becomes a
// note, because clients send their whole history each time, and a refusal would repeat for ever.
#ifndef PARTS_H
#define PARTS_H

#include "chat/prompt/messages.h"

// `given` is a string, a list of parts or NULL.
CHAT_PRIVATE bool parts_add_all(message_list *list, const json *given, infer_error *error);
CHAT_PRIVATE bool parts_add(message_list *list, const json *part, infer_error *error);

CHAT_PRIVATE bool part_is(const json *part, const char *type);

#endif
