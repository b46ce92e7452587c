#include "served.h"

bool served_open(served *s, const char *template_path, infer_error *error) {
    *s = (served){0};
    if (!text_read_file(&s->source, template_path, JINJA_MAX_SOURCE, error)) return false;
    s->parsed = jinja_parse(s->source.data, s->source.size, error);
    infer_model_options options = {.scope = INFER_LOAD_VOCABULARY};
    s->service = (service){.model = infer_model_load("models/bundled.gguf", &options, error),
                           .parsed = s->parsed,
                           .source = s->source.data};
    return s->parsed && s->service.model && service_prepare(&s->service, error);
}

void served_close(served *s) {
    service_release(&s->service);
    infer_model_free(s->service.model);
    jinja_free(s->parsed);
    buffer_free(&s->source);
}

bool served_prompt(prompt *p, const served *s, const api *through, const char *body, size_t size,
                   infer_error *error) {
    request r = {0};
    json *parsed = json_parse(body, size, error);
    bool ok = parsed && through->read(&r, parsed, &s->service, error) &&
              through->make_prompt(p, &r, &s->service, error);
    request_free(&r);
    return ok;
}
