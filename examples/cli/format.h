// format.h: the chat format that the flags and the model ask for, and the turns of run and chat.
#ifndef FORMAT_H
#define FORMAT_H

#include "chat/prompt/gaps.h"
#include "cli/flags.h"

typedef struct chat_format {
    buffer source;
    jinja_template *parsed;
    json *kwargs;
    chat_thinking thinking;
    const char *system;
    template_gaps gaps;
    bool opens_thought; // the last turn's prompt ends in <think>
} chat_format;

// `model` may be NULL if a flag gives the template. Call format_close afterwards either way.
bool format_open(chat_format *f, const cli_options *options, const infer_model *model,
                 infer_error *error);
void format_close(chat_format *f);

// Fails if the template cannot render a first turn, and warns if --reasoning changes nothing.
bool format_check(const chat_format *f, const infer_model *model, infer_error *error);

// Appends a user's message and the start of the reply to `history`, which is empty or ends in a
// reply without its stop token. A failure leaves `history` as it was.
bool format_add_turn(chat_format *f, token_list *history, const infer_model *model,
                     const char *message, infer_error *error);

#endif
