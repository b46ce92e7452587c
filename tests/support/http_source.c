#include "http_source.h"

static ssize_t source_receive(void *user, char *bytes, size_t room) {
    http_source *s = user;
    size_t size = s->size < s->piece ? s->size : s->piece;
    if (size > room) size = room;
    memcpy(bytes, s->bytes, size);
    s->bytes += size;
    s->size -= size;
    return (ssize_t)size;
}

buffer http_source_describe(const char *bytes, size_t size, size_t piece, buffer *last_body) {
    static http_head head;
    http_source source = {bytes, size, piece};
    http_reader reader = {.receive = source_receive, .user = &source};
    buffer out = {0};
    buffer_add(&out, "", 0);
    for (refusal refused = {0}; !refused.status && http_await(&reader);) {
        buffer_free(last_body);
        if (!http_read_head(&reader, &head, &refused) ||
            !http_read_body(&reader, &head, last_body, &refused))
            buffer_format(&out, "%d", refused.status);
        else
            buffer_format(&out, "%s %s [%s];", head.method, head.path, last_body->data);
    }
    return out;
}
