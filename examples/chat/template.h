// template.h: from a chat request to a prompt, and from the prompt to tokens.
#ifndef TEMPLATE_H
#define TEMPLATE_H

#include "chat/tokens.h"
#include "common/json.h"
#include "common/util.h"

typedef struct jinja_template jinja_template; // made by jinja_parse, in jinja.h

extern const char chatml_template[]; // the source, for a model that has none

typedef enum chat_thinking { THINKING_AUTO, THINKING_ON, THINKING_OFF } chat_thinking;

// Only `messages` is needed. Of the three that set variables, the later wins.
typedef struct chat_request {
    const json *messages, *tools; // lists, as in OpenAI's API
    const json *default_kwargs;   // an object of variables for the template
    chat_thinking thinking;
    const json *kwargs; // another
    bool no_generation_prompt;
    size_t memory_limit; // of the rendering, in bytes; 0: the default
} chat_request;

// Start one as (chat_prompt){0}.
typedef struct chat_prompt {
    buffer text;
    buffer own; // a bool for each byte: it comes from the template, not from the request
} chat_prompt;

// Renders into an empty prompt. `model` spells BOS and EOS, and may be NULL. A request that the
// template refuses or cannot render is INFER_ERROR_ARGUMENT.
bool chat_render(chat_prompt *prompt, const jinja_template *parsed, const infer_model *model,
                 const chat_request *request, infer_error *error);
void chat_prompt_free(chat_prompt *prompt); // leaves it empty and usable

// Appends the tokens of the prompt from byte `start` on. Only the template's own text makes control
// tokens. An empty list gets one BOS, if the model expects it. A failure leaves the list as it was.
bool chat_tokenize(token_list *tokens, const chat_prompt *prompt, size_t start,
                   const infer_model *model, infer_error *error);

#endif
