// service.c: what the server finds out about its chat template, once.
#include "server/service.h"

#include <string.h>

bool service_prepare(service *s, infer_error *error) {
    s->dialect = dialect_detect(s->source);
    s->gaps = gaps_find(s->parsed, s->kwargs, service_is_harmony(s));
    // A template that knows nothing of tools has no notation for calls, so the server asks for one.
    if (s->gaps.drops_tools && strcmp(dialect_name(s->dialect), "plain") == 0)
        s->dialect = dialect_detect("<tool_call>");
    if (!strstr(s->source, "strftime_now")) return true;
    s->dates = dates_open(s->cache_folder, error);
    return s->dates != NULL;
}

void service_release(service *s) { dates_close(s->dates); }

bool service_is_harmony(const service *s) {
    return strcmp(dialect_name(s->dialect), "gpt-oss") == 0;
}
