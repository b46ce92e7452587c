// http_reader.h: reads HTTP/1.1 requests from an untrusted stream of bytes.
#ifndef HTTP_READER_H
#define HTTP_READER_H

#include "server/refusal.h"

#include <sys/types.h>

enum { HTTP_MAX_HEAD = 32 << 10, HTTP_MAX_BODY = 16 << 20 };

// Start one with its first two fields.
typedef struct http_reader {
    // Returns how many bytes it stored, 0 at the end of the stream, or -1 if time ran out.
    ssize_t (*receive)(void *user, char *bytes, size_t room);
    void *user;
    size_t start, end; // of what is received and not yet read
    char bytes[4096];
} http_reader;

// Strings point into `text`, hold no control characters, and are NULL for an absent header.
typedef struct http_head {
    const char *method, *path; // without the query
    const char *query;         // what follows the "?" as it came, or ""
    const char *authorization, *api_key, *origin, *wanted_headers;
    size_t body_size; // or the most that it may have, if it is chunked
    bool is_chunked, expects_continue;
    bool is_old;  // HTTP/1.0, which has no chunks
    bool is_last; // the connection is to close after the response
    char text[HTTP_MAX_HEAD];
} http_head;

// Waits for the first byte of a request. False means that none came.
bool http_await(http_reader *reader);

// Lowers the limit on the body's size from HTTP_MAX_BODY.
bool http_limit_body(http_head *head, size_t limit, refusal *refused);

// After a failure the stream is of no more use.
bool http_read_head(http_reader *reader, http_head *head, refusal *refused);
bool http_read_body(http_reader *reader, const http_head *head, buffer *body, refusal *refused);

#endif
