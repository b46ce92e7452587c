// http_reader.c: the request line, the headers and the body, each within its limit.
#include "server/http_reader.h"

#include "common/text.h"
#include "platform/platform.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

// ---- Bytes and lines

static bool fill(http_reader *r, refusal *refused) {
    if (r->start < r->end) return true;
    ssize_t size = r->receive(r->user, r->bytes, sizeof r->bytes);
    if (size < 0) return REFUSE(refused, 408, "the request did not arrive within --timeout");
    if (size == 0) return REFUSE(refused, 400, "the request ends early");
    r->start = 0;
    r->end = (size_t)size;
    return true;
}

bool http_await(http_reader *reader) { return fill(reader, &(refusal){0}); }

// Stores a line at *at, without its end, and moves *at past its NUL.
static bool read_line(http_reader *r, char **at, const char *limit, refusal *refused) {
    for (bool is_ending = false; fill(r, refused);) {
        char byte = r->bytes[r->start++];
        if (*at == limit)
            return REFUSE(refused, 431, "the headers exceed %d KiB", HTTP_MAX_HEAD >> 10);
        if (byte == '\n') {
            *(*at)++ = '\0';
            return true;
        }
        if (is_ending || ((unsigned char)byte < ' ' && byte != '\t' && byte != '\r'))
            return REFUSE(refused, 400, "this is not plain HTTP; the address starts with http://");
        is_ending = byte == '\r';
        if (!is_ending) *(*at)++ = byte;
    }
    return false;
}

static bool read_bytes(http_reader *r, size_t size, buffer *body, refusal *refused) {
    while (size) {
        if (!fill(r, refused)) return false;
        size_t part = size < r->end - r->start ? size : r->end - r->start;
        buffer_add(body, r->bytes + r->start, part);
        r->start += part;
        size -= part;
    }
    return true;
}

static bool refuse_size(size_t limit, refusal *refused) {
    if (limit == HTTP_MAX_BODY)
        return REFUSE(refused, 413, "the body exceeds %d MiB", HTTP_MAX_BODY >> 20);
    return REFUSE(refused, 413, "the body exceeds %zu KiB, the most that --memory has room for",
                  limit >> 10);
}

// ---- The head

static bool parse_request_line(http_head *h, char *line, refusal *refused) {
    char *target = strchr(line, ' '), *version = target ? strchr(target + 1, ' ') : NULL;
    if (!version || target == line || target[1] != '/' || strchr(line, '\t'))
        return REFUSE(refused, 400, "the first line is not METHOD /PATH HTTP/1.1");
    *target++ = *version++ = '\0';
    char *mark = target + strcspn(target, "?");
    h->query = *mark ? mark + 1 : "";
    *mark = '\0';
    h->method = line;
    h->path = target;
    h->is_last = h->is_old = strcmp(version, "HTTP/1.0") == 0;
    return h->is_old || strcmp(version, "HTTP/1.1") == 0 ||
           REFUSE(refused, 505, "only HTTP/1.1 and HTTP/1.0 are spoken here");
}

// `is_framed` says that a header has given the body's size, which a second could contradict.
static bool parse_header(http_head *h, char *name, bool *is_framed, refusal *refused) {
    size_t name_size = strcspn(name, ": \t");
    if (!name_size || name[name_size] != ':')
        return REFUSE(refused, 400, "a header is not NAME: VALUE");
    name[name_size] = '\0';
    const char *text = text_trim(name + name_size + 1);
    if (!strcasecmp(name, "Authorization")) h->authorization = text;
    if (!strcasecmp(name, "X-Api-Key")) h->api_key = text;
    if (!strcasecmp(name, "Origin")) h->origin = text;
    if (!strcasecmp(name, "Access-Control-Request-Headers")) h->wanted_headers = text;
    if (!strcasecmp(name, "Expect")) h->expects_continue = !strcasecmp(text, "100-continue");
    if (!strcasecmp(name, "Connection") && platform_contains(text, "close")) h->is_last = true;
    if (!strcasecmp(name, "Content-Encoding") && strcasecmp(text, "identity") != 0)
        return REFUSE(refused, 415, "Content-Encoding is not supported; send the body as it is");

    bool is_coding = !strcasecmp(name, "Transfer-Encoding");
    if (!is_coding && strcasecmp(name, "Content-Length") != 0) return true;
    if (*is_framed) return REFUSE(refused, 400, "two headers give the size of the body");
    *is_framed = true;
    if (is_coding) {
        h->is_chunked = true;
        h->body_size = HTTP_MAX_BODY;
        return !strcasecmp(text, "chunked") ||
               REFUSE(refused, 400, "Transfer-Encoding can only be chunked");
    }
    if (!*text || text[strspn(text, "0123456789")])
        return REFUSE(refused, 400, "Content-Length is not a number");
    unsigned long long size = strtoull(text, NULL, 10);
    h->body_size = (size_t)size;
    return size <= HTTP_MAX_BODY || refuse_size(HTTP_MAX_BODY, refused);
}

bool http_read_head(http_reader *reader, http_head *head, refusal *refused) {
    memset(head, 0, offsetof(http_head, text));
    bool is_framed = false;
    for (char *at = head->text;;) {
        char *line = at;
        if (!read_line(reader, &at, head->text + sizeof head->text, refused)) return false;
        if (!*line && head->method) return true;
        if (*line && !(head->method ? parse_header(head, line, &is_framed, refused)
                                    : parse_request_line(head, line, refused)))
            return false;
    }
}

// ---- The body

bool http_limit_body(http_head *head, size_t limit, refusal *refused) {
    if (head->is_chunked && head->body_size > limit) head->body_size = limit;
    return head->body_size <= limit || refuse_size(limit, refused);
}

static bool read_chunk_line(http_reader *r, char *line, size_t room, refusal *refused) {
    return read_line(r, &line, line + room, refused) ||
           (refused->status != 408 && REFUSE(refused, 400, "a chunk of the body is malformed"));
}

static bool read_chunks(http_reader *r, size_t limit, buffer *body, refusal *refused) {
    char line[1024];
    for (size_t total = 0;;) {
        if (!read_chunk_line(r, line, sizeof line, refused)) return false;
        size_t n_digits = strspn(line, "0123456789abcdefABCDEF");
        if (!n_digits || !strchr("; \t", line[n_digits]))
            return REFUSE(refused, 400, "a chunk of the body has no size");
        unsigned long long size = strtoull(line, NULL, 16);
        if (size > limit - total) return refuse_size(limit, refused);
        if (!size) break;
        total += (size_t)size;
        if (!read_bytes(r, (size_t)size, body, refused) || !read_chunk_line(r, line, 2, refused))
            return false;
        if (*line) return REFUSE(refused, 400, "a chunk of the body is longer than its size");
    }
    while (read_chunk_line(r, line, sizeof line, refused)) // trailers
        if (!*line) return true;
    return false;
}

bool http_read_body(http_reader *reader, const http_head *head, buffer *body, refusal *refused) {
    buffer_add(body, "", 0);
    return (head->is_chunked ? read_chunks(reader, head->body_size, body, refused)
                             : read_bytes(reader, head->body_size, body, refused)) &&
           (!body->failed || FAILURE_MEMORY(&refused->cause));
}
