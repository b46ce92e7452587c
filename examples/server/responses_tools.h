// responses_tools.h: the tools of the Responses API, as the functions that a model can call.
//
// A namespace's functions are offered under joined names. A custom tool, which takes free text, is
// offered as a function of one string. Hosted tools, such as web search, are left out.
#ifndef RESPONSES_TOOLS_H
#define RESPONSES_TOOLS_H

#include "server/request.h"

// Reads tools, tool_choice, parallel_tool_calls, and the items of the type additional_tools. Those
// that come after a reply are deferred, so that they change nothing of the prompt before them.
bool responses_read_tools(request *r, infer_error *error);

// Whether an item of the input is part of a reply of the model's.
bool responses_is_reply_item(const json *item);

// Appends the functions that a list of tools declares, as JSON, for the model to read.
bool responses_describe_tools(buffer *out, const json *tools, infer_error *error);

// Appends the name that the model knows a call's or a choice's tool by.
void responses_join_name(buffer *out, const char *space, const char *name);

// How the client knows a tool that the model called. The strings last as long as the request and
// `called`. A tool that was not declared is a function.
typedef struct client_tool {
    const char *name, *space; // the second is NULL outside a namespace
    bool is_custom;
} client_tool;

client_tool responses_find_tool(const request *r, const char *called);

#endif
