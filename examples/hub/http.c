// http.c: runs curl, with no shell, and reads the response from a pipe. The address and the token
// reach curl on its standard input, where ps cannot show them. Redirects are followed here and not
// by curl, whose older versions would pass the token on.
#include "hub/http.h"

#include "common/disk.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_REDIRECTS = 10, MAX_HEADER_BYTES = 1 << 18 };

static const char curl_options[] = "silent\nshow-error\ninclude\nsuppress-connect-headers\n"
                                   "no-buffer\ngloboff\nproto = \"=http,https\"\n"
                                   "connect-timeout = 10\nspeed-limit = 1\nspeed-time = 60\n"
                                   "user-agent = \"infer/" INFER_VERSION "\"\n";

// ---- Addresses

// The length of "scheme://host:port", or 0 for anything but HTTP and HTTPS.
static size_t origin_size(const char *url) {
    size_t scheme = string_starts(url, "https://") ? 8 : string_starts(url, "http://") ? 7 : 0;
    return scheme ? scheme + strcspn(url + scheme, "/?#") : 0;
}

static bool same_origin(const char *a, const char *b) {
    return origin_size(a) == origin_size(b) && strncasecmp(a, b, origin_size(a)) == 0;
}

// What curl's configuration can hold between double quotes without escapes.
static bool is_plain(const char *text) {
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        if (*c <= ' ' || *c == 0x7f || *c == '"' || *c == '\\') return false;
    return true;
}

// Moves r->url to `target`, a whole address or a path.
static bool resolve(http_response *r, const char *base, const char *target, infer_error *error) {
    buffer url = {0};
    if (target[0] == '/')
        buffer_add(&url, base, target[1] == '/' ? strcspn(base, "/") : origin_size(base));
    buffer_add_string(&url, target);
    bool was_secure = string_starts(base, "https:");
    buffer_free(&r->url);
    r->url = url;
    if (url.failed) return FAILURE_MEMORY(error);
    if (!origin_size(url.data) || !is_plain(url.data))
        return FAILURE(error, INFER_ERROR_FORMAT, "\"%.200s\" is not an HTTP address", url.data);
    if (was_secure && !string_starts(url.data, "https:"))
        return FAILURE(error, INFER_ERROR_FORMAT, "the server points to %.200s, which is not HTTPS",
                       url.data);
    return true;
}

// ---- The curl process

static bool refuse_missing_curl(infer_error *error) {
    return FAILURE(error, INFER_ERROR_SYSTEM, "downloads need curl, which is not on the PATH");
}

static bool start_curl(http_response *r, const buffer *options, infer_error *error) {
    static char *const arguments[] = {"curl", "--disable", "--config", "-", NULL};
    if (!platform_run(&r->curl, arguments, options->data, options->size))
        return errno == ENOENT ? refuse_missing_curl(error)
                               : FAILURE_ERRNO(error, "cannot run curl");
    r->body = fdopen(r->curl.output, "rb");
    if (r->body) return true;
    failure_set_errno(error, "cannot run curl");
    close(r->curl.output);
    return false;
}

static void stop_curl(http_response *r) {
    if (r->curl.id) {
        platform_kill(&r->curl);
        platform_wait(&r->curl);
    }
    if (r->body) fclose(r->body);
    if (r->curl.errors >= 0) close(r->curl.errors);
    r->body = NULL;
    r->curl.errors = -1;
}

bool http_finish(http_response *r, infer_error *error) {
    if (ferror(r->body)) return FAILURE_ERRNO(error, "cannot read from curl");
    buffer message = {0};
    if (!buffer_read(&message, r->curl.errors, "curl", 1 << 16, NULL)) platform_kill(&r->curl);
    int status = platform_wait(&r->curl);
    const char *cause = message.size ? message.data : "curl was stopped";
    if (status == 127)
        refuse_missing_curl(error);
    else if (status != 0)
        failure_set(error, INFER_ERROR_NETWORK, "%s %.*s: %.*s",
                    r->status ? "lost the connection to" : "cannot reach",
                    (int)origin_size(r->url.data), r->url.data, (int)strcspn(cause, "\r\n"), cause);
    buffer_free(&message);
    return status == 0;
}

// ---- Responses

// Reads up to the empty line after the final status; 1xx responses may come before it.
static bool read_headers(http_response *r, infer_error *error) {
    buffer *headers = &r->headers;
    r->last_headers = headers->size;
    for (size_t line = headers->size; headers->size < MAX_HEADER_BYTES;) {
        int c = getc(r->body);
        if (c == EOF)
            return http_finish(r, error) &&
                   FAILURE(error, INFER_ERROR_NETWORK, "the reply is empty");
        if (c != '\r') buffer_add(headers, &(char){(char)(c == '\n' ? 0 : c)}, 1);
        if (headers->failed) return FAILURE_MEMORY(error);
        if (c != '\n') continue;
        if (headers->size == line + 1) {
            const char *first = headers->data + r->last_headers;
            long status = strtol(first + strcspn(first, " "), NULL, 10);
            if (status < 100 || status > 999) break;
            if (status >= 200) {
                r->status = (int)status;
                return true;
            }
            r->last_headers = headers->size;
        }
        line = headers->size;
    }
    return FAILURE(error, INFER_ERROR_FORMAT, "the reply's headers are malformed or too long");
}

static const char *find_header(const buffer *headers, size_t at, const char *name) {
    size_t size = strlen(name);
    for (; at < headers->size; at += strlen(headers->data + at) + 1) {
        const char *line = headers->data + at;
        if (strncasecmp(line, name, size) == 0 && line[size] == ':')
            return line + size + 1 + strspn(line + size + 1, " \t");
    }
    return "";
}

const char *http_header(const http_response *r, const char *name) {
    return find_header(&r->headers, r->last_headers, name);
}

const char *http_earliest_header(const http_response *r, const char *name) {
    return find_header(&r->headers, 0, name);
}

static bool request(http_response *r, const http_site *site, const char *range,
                    infer_error *error) {
    buffer options = {0};
    buffer_format(&options, "%surl = \"%s\"\n", curl_options, r->url.data);
    if (range) buffer_format(&options, "range = \"%s\"\n", range);
    if (site->token && same_origin(site->url, r->url.data))
        buffer_format(&options, "header = \"Authorization: Bearer %s\"\n", site->token);
    r->status = 0;
    bool ok = options.failed ? FAILURE_MEMORY(error)
                             : start_curl(r, &options, error) && read_headers(r, error);
    buffer_free(&options);
    return ok;
}

bool http_get(http_response *r, const http_site *site, const char *url, const char *range,
              infer_error *error) {
    *r = (http_response){.curl.errors = -1};
    if (site->token && !is_plain(site->token))
        return FAILURE(error, INFER_ERROR_ARGUMENT, "%s holds a line break, a space or a quote",
                       site->token_source);
    if (!resolve(r, site->url, url, error)) return false;
    for (int i = 0; i <= MAX_REDIRECTS; i++) {
        if (!request(r, site, range, error)) return false;
        const char *location = http_header(r, "Location");
        if (r->status / 100 != 3 || !*location) return true;
        stop_curl(r);
        if (!resolve(r, r->url.data, location, error)) return false;
    }
    return FAILURE(error, INFER_ERROR_SYSTEM, "the server redirects over %d times", MAX_REDIRECTS);
}

void http_close(http_response *r) {
    stop_curl(r);
    buffer_free(&r->url);
    buffer_free(&r->headers);
}
