// jinja.h: Jinja as Hugging Face sets it up for chat templates. Templates are untrusted.
//
//     jinja j = jinja_begin(NULL, &error);
//     str output = jinja_render(&j, parsed, variables); // valid, unless j.failed, until
//     jinja_end(&j);
#ifndef JINJA_H
#define JINJA_H

#include "chat/jinja/value.h"

enum { JINJA_MAX_SOURCE = 1 << 20 };

typedef struct jinja_template jinja_template; // never changes, so threads may share one

// Takes a copy of the source, which may have a byte order mark and any kind of line ends. A fault,
// or a feature that is not supported, is named with its line.
jinja_template *jinja_parse(const char *source, size_t size, infer_error *error);
const char *jinja_source(const jinja_template *parsed);
void jinja_free(jinja_template *parsed);

// `variables` is a dict.
str jinja_render(jinja *j, const jinja_template *parsed, list variables);

#endif
