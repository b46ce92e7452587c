// http.h: GET requests, made by running curl.
#ifndef HTTP_H
#define HTTP_H

#include "common/util.h"
#include "platform/platform.h"

#include <stdio.h>

typedef struct http_site {
    const char *url;   // http:// or https://
    const char *token; // NULL, or sent to the scheme, host and port of `url` and nowhere else
    const char *token_source; // for messages: the flag, variable or file that gave the token
} http_site;

typedef struct http_response {
    int status;
    buffer url;     // after redirects
    buffer headers; // lines that end in NULs; those of redirects come first
    size_t last_headers;
    FILE *body;
    platform_child curl; // `body` owns its output
} http_response;

// Follows redirects and reads the headers; any final status is a success. `url` may be a path on
// the site. `range` is NULL, "FIRST-" or "FIRST-LAST". Close it whether or not this succeeds.
// Here and in http_finish, a connection that fails is INFER_ERROR_NETWORK.
bool http_get(http_response *r, const http_site *site, const char *url, const char *range,
              infer_error *error);

// A header of the final response, or of any on the way to it; "" if there is none.
const char *http_header(const http_response *r, const char *name);
const char *http_earliest_header(const http_response *r, const char *name);

// Call at the end of the body, to learn whether it was whole.
bool http_finish(http_response *r, infer_error *error);

void http_close(http_response *r);

#endif
