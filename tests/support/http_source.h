// http_source.h: gives the HTTP reader bytes from memory, a few at a time.
#ifndef HTTP_SOURCE_H
#define HTTP_SOURCE_H

#include "server/http_reader.h"

#include <string.h>

typedef struct http_source {
    const char *bytes;
    size_t size, piece;
} http_source;

// Describes each request of a stream as "METHOD PATH [BODY];", and ends with any refusal's status.
// `last_body` keeps the body of the last.
buffer http_source_describe(const char *bytes, size_t size, size_t piece, buffer *last_body);

#endif
