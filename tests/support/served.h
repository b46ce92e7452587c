// served.h: a service with a template and the bundled vocabulary, for making prompts.
#ifndef SERVED_H
#define SERVED_H

#include "server/answer.h"

#include <string.h>

#define TOOLS_TEMPLATE "tests/fixtures/tools.jinja"

typedef struct served {
    service service;
    chat_format format;
} served;

bool served_open(served *s, const char *template_path, infer_error *error);
void served_close(served *s);
bool served_prompt(token_prompt *p, const served *s, const api *through, const char *body,
                   size_t size, infer_error *error);

#endif
