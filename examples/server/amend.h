// amend.h: makes up for a template's gaps, first in the messages and then in the rendered prompt.
#ifndef AMEND_H
#define AMEND_H

#include "server/service.h"

// Takes what history_rewrite made, and frees it. Returns another such object, or NULL, and brings
// `origins` up to date.
json *amend_history(json *history, buffer *origins, const service *s, infer_error *error);

// Adds what no message could make the template write. `amended` is from amend_history.
bool amend_prompt(chat_prompt *rendered, const json *amended, const service *s, infer_error *error);

#endif
