// format.h: the chat format that the flags and the model ask for, and the turns of run and chat.
#ifndef FORMAT_H
#define FORMAT_H

#include "chat/prompt/prompt.h"
#include "cli/flags.h"

typedef struct cli_format {
    chat_format chat;
    json *kwargs;
    chat_thinking thinking;
    reasoning_budget budget;
    const char *system;
    bool in_reasoning;  // the last turn's prompt ends in it,
    bool opens_thought; // and more exactly in <think>
} cli_format;

// `model` may be NULL if a flag gives the template. Call format_close afterwards either way.
bool format_open(cli_format *f, const cli_options *options, const infer_model *model,
                 infer_error *error);
void format_close(cli_format *f);

// Fails if the template cannot render a first turn, and warns if --reasoning changes nothing.
bool format_check(const cli_format *f, const infer_model *model, infer_error *error);

// Appends a user's message and the start of the reply to `history`, which is empty or ends in a
// reply without its stop token. A failure leaves `history` as it was.
bool format_add_turn(cli_format *f, token_list *history, const infer_model *model,
                     const char *message, infer_error *error);

#endif
