// render.h: renders a parsed template.
//
//     jinja j = jinja_begin(NULL, &error);
//     str output = jinja_render(&j, parsed, variables); // valid, unless j.failed, until
//     jinja_end(&j);
#ifndef JINJA_RENDER_H
#define JINJA_RENDER_H

#include "chat/jinja/jinja.h"
#include "chat/jinja/value.h"

// `variables` is a dict.
CHAT_PRIVATE str jinja_render(jinja *j, const jinja_template *parsed, list variables);

#endif
