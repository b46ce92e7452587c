// jinja.h: Jinja as Hugging Face sets it up for chat templates. Templates are untrusted.
// A template is parsed once, into a tree, and render.h turns that and some variables into text.
#ifndef JINJA_H
#define JINJA_H

#include "common/util.h"

enum { JINJA_MAX_SOURCE = 1 << 20 };

typedef struct jinja_template jinja_template; // never changes, so threads may share one

// Takes a copy of the source, which may have a byte order mark and any kind of line ends. A fault,
// or a feature that is not supported, is named with its line.
CHAT_PRIVATE jinja_template *jinja_parse(const char *source, size_t size, const heap_hooks *heap,
                                         infer_error *error);
CHAT_PRIVATE const char *jinja_source(const jinja_template *parsed);
CHAT_PRIVATE void jinja_free(jinja_template *parsed);

#endif
