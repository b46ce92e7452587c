// tool_schema.h: writes a tool so that a template that knows only some of JSON Schema loses
// nothing.
#ifndef TOOL_SCHEMA_H
#define TOOL_SCHEMA_H

#include "chat/prompt/gaps.h"

// Appends the tool as JSON. Its parameters keep what the template shows, with each $ref replaced by
// its target. The rest of them follows its description.
CHAT_PRIVATE bool tool_schema_write(buffer *out, const json *tool, const template_gaps *gaps,
                                    infer_error *error);

#endif
