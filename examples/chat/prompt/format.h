// format.h: a chat template, and all that is found out about it once. Threads may share one.
#ifndef CHAT_FORMAT_H
#define CHAT_FORMAT_H

#include "chat/prompt/effort.h"
#include "chat/prompt/gaps.h"
#include "chat/reply/markers.h"

typedef struct chat_format {
    const heap_hooks *heap; // for all that is made with the format
    jinja_template *parsed;
    const char *source;
    const json *kwargs; // the defaults of the template's variables, or NULL
    template_gaps gaps;
    effort_levels efforts;
    const chat_dialect *dialect; // the row of the table
    chat_dialect *marked;        // its copy with the vocabulary's tokens; NULL without a model
} chat_format;

// The template that the model's file has, or NULL.
CHAT_PRIVATE const char *chat_format_of_model(const infer_model *model);

// `kwargs` and `heap` must outlive the format. `model` may be NULL, and is needed only during the
// call. Call chat_format_close afterwards either way.
CHAT_PRIVATE bool chat_format_open(chat_format *f, const char *source, const json *kwargs,
                                   const infer_model *model, const heap_hooks *heap,
                                   infer_error *error);
CHAT_PRIVATE void chat_format_close(chat_format *f);

#endif
