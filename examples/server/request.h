// request.h: what a client asks for, in whichever API. Each API's reader fills the same list of
// messages, and puts its tools into the form of OpenAI's chat completions.
#ifndef REQUEST_H
#define REQUEST_H

#include "server/service.h"

// Start one with request_begin. It owns its JSON, into which the rest points.
typedef struct request {
    json *body;
    json *toolset; // "tools", "tool_choice" and "parallel_tool_calls", if they had to be translated
    message_list messages;
    chat_request chat;
    buffer prefill;
    bool is_streamed, wants_usage, wants_progress;
    bool wants_logprobs, wants_prompt_text;
    int n_top_logprobs;
    bool is_only_counted; // so its prompt need not fit the context
} request;

// Takes the parsed body. The request must not move afterwards.
bool request_begin(request *r, json *body, const service *s, infer_error *error);
void request_free(request *r);

bool request_read_completion(request *r, const service *s, infer_error *error);
bool request_read_chat(request *r, const service *s, infer_error *error);
bool request_read_anthropic(request *r, const service *s, infer_error *error);
bool request_read_responses(request *r, const service *s, infer_error *error);

// ---- For those readers

// Fails at a field that would change the answer, and that infer cannot follow.
bool request_refuse_unsupported(const json *body, infer_error *error);

// Reads the fields of each API that ask for logprobs. It keeps wants_logprobs if that is set.
bool request_read_logprobs(request *r, infer_error *error);

// If the last message is the assistant's and has no calls, makes it the start of the reply.
bool request_take_prefill(request *r, infer_error *error);

// Appends a tool in OpenAI's form to a JSON list, without closing the tool's object. `declared` has
// its description and `strict`.
void request_open_tool(buffer *out, const char *name, const json *declared, const json *parameters);

// Parses the toolset from `text`, which it frees, and reads it.
bool request_take_toolset(request *r, buffer *text, infer_error *error);

// ---- Prompts

bool request_prompt_from_messages(token_prompt *p, const request *r, const service *s,
                                  infer_error *error);
bool request_prompt_from_text(token_prompt *p, const request *r, const service *s,
                              infer_error *error);

#endif
