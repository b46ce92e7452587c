// template.h: from a chat request to a prompt, and from the prompt to tokens.
#ifndef TEMPLATE_H
#define TEMPLATE_H

#include "chat/jinja/origin.h"
#include "chat/prompt/tokens.h"
#include "common/json.h"
#include "common/util.h"

#include <time.h>

typedef struct jinja_template jinja_template; // made by jinja_parse, in jinja.h

// The source, for a model that has none.
#define CHATML_TEMPLATE                                                                            \
    "{% for message in messages %}"                                                                \
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"              \
    "{% endfor %}"                                                                                 \
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"

typedef enum chat_thinking { THINKING_AUTO, THINKING_ON, THINKING_OFF } chat_thinking;

// Only `messages` is needed. Of the three that set variables, the later wins.
typedef struct template_input {
    const json *messages, *tools; // lists, as in OpenAI's API
    const json *default_kwargs;   // an object of variables for the template
    chat_thinking thinking;
    const json *kwargs; // another
    bool no_generation_prompt;
    const struct tm *now;            // the date that the template is told; NULL: today's
    size_t memory_limit, step_limit; // of the rendering; 0: the default

    // The messages are history_rewrite's work. Its replies have their reasoning apart, unless they
    // begin with <think>. A part of a content may be of the type "markup", which counts as the
    // template's own text, or "data", which counts as a user's even in a reply.
    bool is_rewritten;
    bool wants_tool_list; // with no tools, the template gets an empty list in place of none
    const heap_hooks *heap;
} template_input;

// Start one as (chat_prompt){0}.
typedef struct chat_prompt {
    buffer text;
    buffer origins;     // a byte_origin for each byte of the text
    buffer source;      // of the template, which tells its tags
    bool is_over_limit; // after a failure: the rendering needs more steps or memory than it had
} chat_prompt;

// Renders into an empty prompt. `model` spells BOS and EOS, and may be NULL. A request that the
// template refuses or cannot render is INFER_ERROR_ARGUMENT.
CHAT_PRIVATE bool chat_render(chat_prompt *prompt, const jinja_template *parsed,
                              const infer_model *model, const template_input *request,
                              infer_error *error);
CHAT_PRIVATE void chat_prompt_add(chat_prompt *prompt, const char *text, size_t size,
                                  byte_origin origin);
CHAT_PRIVATE bool chat_prompt_check(const chat_prompt *prompt,
                                    infer_error *error); // memory has sufficed
CHAT_PRIVATE void chat_prompt_free(chat_prompt *prompt); // leaves it empty and usable

// Appends the tokens of the prompt from byte `start` on. origin.h says which bytes make tags.
// An empty list gets one BOS, if the model expects it. A failure leaves the list as it was.
CHAT_PRIVATE bool chat_tokenize(token_list *tokens, const chat_prompt *prompt, size_t start,
                                const infer_model *model, infer_error *error);

#endif
