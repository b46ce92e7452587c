#include "served.h"

#include "chat/jinja/jinja.h"
#include "common/disk.h"

bool served_open(served *s, const char *template_path, infer_error *error) {
    *s = (served){0};
    infer_model_options options = {.scope = INFER_LOAD_VOCABULARY};
    infer_model *model = infer_model_load("models/bundled.gguf", &options, error);
    s->service = (service){.model = model, .name = "bundled", .format = &s->format};
    buffer source = {0};
    bool ok = model && text_read_file(&source, template_path, JINJA_MAX_SOURCE, error) &&
              chat_format_open(&s->format, source.data, NULL, model, NULL, error);
    buffer_free(&source);
    return ok;
}

void served_close(served *s) {
    chat_format_close(&s->format);
    infer_model_free(s->service.model);
}

bool served_prompt(token_prompt *p, const served *s, const api *through, const char *body,
                   size_t size, infer_error *error) {
    request r = {0};
    json *parsed = json_parse(body, size, error);
    bool ok = parsed && request_begin(&r, parsed, &s->service, error) &&
              through->read(&r, &s->service, error) &&
              through->make_prompt(p, &r, &s->service, error);
    request_free(&r);
    return ok;
}
