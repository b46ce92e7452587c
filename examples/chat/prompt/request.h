// request.h: what one reply is asked to be, and the readers of the JSON fields that say so. The
// fields are those of OpenAI's chat completions and those that llama.cpp adds. Failures name them.
#ifndef CHAT_REQUEST_H
#define CHAT_REQUEST_H

#include "chat/grammar/grammar.h"
#include "chat/prompt/messages.h"
#include "chat/prompt/template.h"

enum { MAX_STOPS = 64, MAX_STOP_SIZE = 1024 };

// The tokens that a reply may spend on reasoning. The zero value is no limit.
typedef struct reasoning_budget {
    bool is_set;
    int n_tokens;
    const char *message; // written into reasoning that is cut short; may be NULL
} reasoning_budget;

// With a budget of 0 the template is asked for no reasoning, which is better than closing it.
CHAT_PRIVATE chat_thinking budget_thinking(reasoning_budget budget, chat_thinking asked);

// What a request gets where it says nothing. Its limits cannot be higher than these.
typedef struct request_defaults {
    infer_sampler_options sampling; // with zeros as users mean them
    bool has_seed;                  // otherwise each request draws one
    bool ignores_stop_tokens;
    int max_tokens; // 0 or less: no limit
    chat_thinking thinking;
    reasoning_budget budget;
} request_defaults;

// It points into the JSON that it was read from.
typedef struct chat_request {
    const message_list *messages;
    const char *prefill;       // text that the reply goes on from, or NULL
    bool no_generation_prompt; // the prompt ends with the last message

    const json *tools;   // a list in OpenAI's form, or NULL
    uint32_t n_deferred; // of the last tools, which can be called but are not in the prompt's list
    grammar_options rules; // without the fields that depend on the prompt and the model

    const json *kwargs;
    const char *effort;
    chat_thinking thinking;
    reasoning_budget budget;

    infer_sampler_options sampling;
    buffer biases; // of infer_logit_bias
    const json *stops[MAX_STOPS];
    int n_stops, max_tokens;
} chat_request;

CHAT_PRIVATE chat_request chat_request_begin(const request_defaults *defaults,
                                             const heap_hooks *heap);
CHAT_PRIVATE void chat_request_free(chat_request *r);

// Each of these leaves the request as it is where the fields are absent.

CHAT_PRIVATE bool request_read_sampling(chat_request *r, const json *body,
                                        const request_defaults *defaults, const infer_model *model,
                                        infer_error *error);
CHAT_PRIVATE bool request_read_stops(chat_request *r, const json *body, const char *key,
                                     infer_error *error);

// Reads the limit of the first of `keys` that is given and is not -1. The list ends in NULL.
CHAT_PRIVATE bool request_read_limit(chat_request *r, const json *body, const char *const *keys,
                                     int least, infer_error *error);

// `format` has the type, and `holder` has the schema. `field` is for errors.
CHAT_PRIVATE bool request_read_format(chat_request *r, const json *format, const json *holder,
                                      const char *field, infer_error *error);

// Reads tools, tool_choice and parallel_tool_calls.
CHAT_PRIVATE bool request_read_tools(chat_request *r, const json *body, infer_error *error);

// Reads every client's switch, effort and budget, and chat_template_kwargs.
CHAT_PRIVATE bool request_read_thinking(chat_request *r, const json *body, infer_error *error);

// Reads the sampling, `stop`, the limit and response_format, which text completions have too.
CHAT_PRIVATE bool request_read_output(chat_request *r, const json *body,
                                      const request_defaults *defaults, const infer_model *model,
                                      infer_error *error);

CHAT_PRIVATE bool request_read_bool(const json *body, const char *key, bool *result,
                                    infer_error *error);

#endif
