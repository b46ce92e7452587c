// trial.h: renders small conversations, to find out how a template behaves.
#ifndef TRIAL_H
#define TRIAL_H

#include "chat/prompt/template.h"

// The one tool of a trial is named ZqTool, and is described as ZqPurpose.
#define TRIAL_USER "{\"role\":\"user\",\"content\":\"ZqUser\"}"
#define TRIAL_PARAMETER "\"properties\":{\"ZqParameter\":{\"type\":\"string\"}}"

// Set the input's other fields as the trials need them, and zero the rest.
typedef struct trials {
    const jinja_template *parsed;
    template_input input;        // without messages and tools
    chat_prompt latest, earlier; // the last rendering, and the one before
    bool is_out_of_memory;       // so no trial's result counts
} trials;

// `messages` are the items of a JSON list. `parameters` are members of the tool's schema; with NULL
// there is no tool. Returns the prompt, which lasts until the next rendering but one, and is empty
// if the template fails.
CHAT_PRIVATE const char *trial_render(trials *t, const char *messages, const char *parameters);

// Frees the renderings, and fails if memory ran out in any.
CHAT_PRIVATE bool trials_end(trials *t, infer_error *error);

#endif
