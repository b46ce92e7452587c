// amend.h: makes up for a template's gaps, first in the messages and then in the rendered prompt.
#ifndef AMEND_H
#define AMEND_H

#include "chat/prompt/format.h"

// Takes what history_rewrite made, and frees it. Returns another such object, or NULL, and brings
// `origins` up to date.
CHAT_PRIVATE json *amend_history(json *history, buffer *origins, const chat_format *f,
                                 size_t max_bytes, infer_error *error);

// Adds what no message could make the template write. `amended` is from amend_history.
CHAT_PRIVATE bool amend_prompt(chat_prompt *rendered, const json *amended, const chat_format *f,
                               bool opens_reply, infer_error *error);

#endif
