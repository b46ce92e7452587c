// request.h: what a client asks for, in whichever API. Failures name the field.
#ifndef REQUEST_H
#define REQUEST_H

#include "chat/grammar/grammar.h"
#include "server/service.h"

enum { MAX_STOPS = 64, MAX_STOP_SIZE = 1024 };

// Start one as (request){0}. It points into `body`, which it owns.
typedef struct request {
    json *body;          // in OpenAI's form
    buffer origins;      // if it was translated: for each message, an int that indexes the client's
    const json *prefill; // a string that the reply goes on from, or NULL

    const json *messages, *tools, *kwargs;
    const char *effort;
    chat_thinking thinking;
    grammar_options rules; // its first two fields and its last depend on the prompt

    infer_sampler_options sampling;
    buffer biases; // of infer_logit_bias
    const json *stops[MAX_STOPS];
    int n_stops, max_tokens;
    bool is_streamed, wants_usage;
    bool is_only_counted; // so its prompt need not fit the context
} request;

// Each takes the parsed body, even if it fails.
bool request_read_completion(request *r, json *body, const service *s, infer_error *error);
bool request_read_chat(request *r, json *body, const service *s, infer_error *error);
bool request_read_anthropic(request *r, json *body, const service *s, infer_error *error);
void request_free(request *r);

// A member, or NULL if it is absent or null.
const json *request_field(const json *object, const char *key);

#endif
