// service.h: the model that is served, and the defaults of its requests. It never changes.
#ifndef SERVICE_H
#define SERVICE_H

#include "chat/prompt/prompt.h"
#include "server/dates.h"

// Short requests are rendered beside a long one, with this part of its memory.
enum { PROMPT_SHORT_SHARE = 16 };

typedef struct service {
    infer_model *model;
    const char *name, *path;
    const chat_format *format; // NULL for an embedding model or a reranker
    request_defaults defaults;
    int max_queue;
    bool saves_prompts;
    const char *cache_folder; // where they are saved, or NULL
    bool shows_slots, shows_metrics;

    // These are filled in by server_load. The first three are as in prompt_options.
    size_t history_bytes, template_bytes, template_steps;
    dates *dates; // NULL if the template prints none
    const grammar_vocabulary *vocabulary;
    struct scheduler *scheduler;
} service;

#endif
