// content.h: puts a message's content together from text, and from the calls, results and tools
// that a template would not show.
#ifndef CONTENT_H
#define CONTENT_H

#include "chat/reply/dialect.h"
#include "common/json.h"

// Start one as (content){0}.
typedef struct content {
    buffer parts; // as JSON, of the types that chat_request describes
    buffer text;  // of all of them
    bool has_markup;
} content;

// Each of these first adds a line end or an empty line, if there is content already.
void content_add_text(content *c, const json *string);
void content_add_named_text(content *c, const json *name, const json *string); // "NAME: TEXT"
void content_add_call(content *c, const json *call, const chat_dialect *dialect);
void content_add_result(content *c, const json *string);
void content_add_tools(content *c, const json *tools, const chat_dialect *dialect);

// Appends it as a JSON string, or as a list of parts if it has markup, and leaves it empty.
void content_write(content *c, buffer *out);
void content_free(content *c);

#endif
