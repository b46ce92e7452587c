// content.h: puts a message's content together from text, and from the calls, results and tools
// that a template would not show.
#ifndef CONTENT_H
#define CONTENT_H

#include "chat/reply/markers.h"
#include "common/json.h"

// Start one zeroed but for the heap of its buffers.
typedef struct content_builder {
    buffer parts; // as JSON, of the types that template_input describes
    buffer text;  // of all of them
    bool has_markup;
} content_builder;

// Each of these first adds a line end or an empty line, if there is content already.
CHAT_PRIVATE void content_add_text(content_builder *c, const json *string);
CHAT_PRIVATE void content_add_named_text(content_builder *c, const json *name,
                                         const json *string); // "NAME: TEXT"
CHAT_PRIVATE void content_add_call(content_builder *c, const json *call,
                                   const chat_dialect *dialect);
CHAT_PRIVATE void content_add_result(content_builder *c, const json *string);
CHAT_PRIVATE void content_add_tools(content_builder *c, const json *tools,
                                    const chat_dialect *dialect);

// Appends it as a JSON string, or as a list of parts if it has markup, and leaves it empty.
CHAT_PRIVATE void content_write(content_builder *c, buffer *out);
CHAT_PRIVATE void content_free(content_builder *c);

#endif
