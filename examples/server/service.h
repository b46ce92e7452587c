// service.h: the model that is served, and the defaults of its requests. It never changes.
#ifndef SERVICE_H
#define SERVICE_H

#include "chat/template.h"
#include "server/dialect.h"

typedef struct service {
    infer_model *model;
    const char *name;
    const jinja_template *parsed;
    const char *source; // of that template
    const json *kwargs;
    chat_thinking thinking;
    infer_sampler_options sampling;
    bool has_seed; // otherwise each request draws one
    bool ignores_stop_tokens;
    int max_tokens; // in any reply; negative: no limit
    int max_queue;
    bool saves_prompts;
    size_t template_bytes; // that one rendering may use; 0: PROMPT_MAX_MEMORY
    size_t history_bytes;  // of the rewritten messages; 0: HISTORY_MAX_BYTES

    // These are filled in by server_load.
    const chat_dialect *dialect;
    const struct grammar_vocabulary *vocabulary;
    struct scheduler *scheduler;
} service;

#endif
