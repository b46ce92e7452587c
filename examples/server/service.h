// service.h: the model that is served, and the defaults of its requests. It never changes.
#ifndef SERVICE_H
#define SERVICE_H

#include "chat/prompt/gaps.h"
#include "chat/reply/dialect.h"
#include "server/dates.h"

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
    const char *cache_folder; // where they are saved, or NULL
    size_t template_bytes;    // that one rendering may use; 0: PROMPT_MAX_MEMORY
    size_t template_steps;    // that one rendering may take; 0: the default
    size_t history_bytes;     // of the rewritten messages; 0: HISTORY_MAX_BYTES

    // These are filled in by service_prepare,
    const chat_dialect *dialect;
    template_gaps gaps;
    dates *dates; // NULL if the template prints none

    // and these by server_load.
    const struct grammar_vocabulary *vocabulary;
    struct scheduler *scheduler;
} service;

// Call service_release afterwards either way.
bool service_prepare(service *s, infer_error *error);
void service_release(service *s);

bool service_is_harmony(const service *s); // its format is gpt-oss's

#endif
