// history.h: rewrites the messages of a request so that every template takes them, loses none of
// them, and renders the same past in the same way from turn to turn.
#ifndef HISTORY_H
#define HISTORY_H

#include "chat/prompt/format.h"
#include "chat/prompt/request.h"

enum { HISTORY_MAX_BYTES = 32 << 20 }; // of the messages, as JSON

// Returns an object of "messages", "tools" and "kwargs" for the template, or NULL. `origins` gets
// an int for each of those messages: the index of the client's message that it starts with.
// A user's message has an "own_size": the bytes of its content before any system messages that were
// joined to its end.
CHAT_PRIVATE json *history_rewrite(const chat_request *r, const chat_format *f, size_t max_bytes,
                                   buffer *origins, infer_error *error);

CHAT_PRIVATE bool history_check_size(size_t size, size_t max_bytes, infer_error *error);

#endif
