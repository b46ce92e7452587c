// format.c: see format.h.
#include "chat/prompt/format.h"

#include "chat/jinja/jinja.h"

#include <string.h>

const char *chat_format_of_model(const infer_model *model) {
    const char *source = infer_model_string(model, "tokenizer.chat_template");
    return source && *source ? source : NULL;
}

bool chat_format_open(chat_format *f, const char *source, const json *kwargs,
                      const infer_model *model, const heap_hooks *heap, infer_error *error) {
    *f = (chat_format){.heap = heap, .kwargs = kwargs};
    f->parsed = jinja_parse(source, strlen(source), heap, error);
    if (!f->parsed) return false;
    f->source = jinja_source(f->parsed);
    f->dialect = dialect_detect(f->source);
    trials t = {f->parsed, .input = {.default_kwargs = kwargs, .heap = heap}};
    f->gaps = gaps_find(&t, f->dialect->preamble[0] != NULL);
    f->efforts = effort_find(&t, f->dialect->efforts);
    if (!trials_end(&t, error)) return false;
    if (f->gaps.drops_tools && !f->dialect->call_open) f->dialect = dialect_for_any_model();
    if (model) f->marked = dialect_with_tokens(f->dialect, model, heap, error);
    return !model || f->marked;
}

void chat_format_close(chat_format *f) {
    jinja_free(f->parsed);
    heap_free(f->heap, f->marked);
    *f = (chat_format){0};
}
