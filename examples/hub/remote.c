// remote.c: the requests to the site. Its replies are untrusted. A failure with the code
// INFER_ERROR_NETWORK is one that may pass, and the request is then made again.
#include "hub/remote.h"

#include "common/json.h"
#include "common/url.h"
#include "platform/platform.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_PAGES = 100, MAX_PAGE_BYTES = 1 << 24, MAX_FILES = 100000 };

void remote_report(const remote *r, const char *action, const char *subject, uint64_t done,
                   uint64_t total) {
    char label[300];
    snprintf(label, sizeof label, "%.40s %.250s", action, subject);
    if (r->progress) r->progress(r->user, label, done, total);
}

static bool check_status(const remote *r, int status, const char *what, infer_error *error) {
    const char *advice = "";
    switch (status) {
    case 200:
    case 206: return true;
    case 401:
        if (r->site.token)
            return FAILURE(error, INFER_ERROR_SYSTEM,
                           "HTTP 401 for %s: check the name, and that %s is valid", what,
                           r->site.token_source);
        advice = ": check the name; a private or gated model needs HF_TOKEN or `hf auth login`";
        break;
    case 403:
        advice = ": access is refused; if it is gated, accept its terms and set HF_TOKEN";
        break;
    case 404: advice = ": it does not exist"; break;
    case 429: advice = ": too many requests; try again later"; break;
    }
    bool may_pass = status == 408 || status == 429 || status / 100 == 5;
    return FAILURE(error, may_pass ? INFER_ERROR_NETWORK : INFER_ERROR_SYSTEM, "HTTP %d for %s%s",
                   status, what, advice);
}

// ---- Trying again

// With no reply yet there may be no network at all, which should be reported soon.
enum { MAX_RETRIES = 6, MAX_RETRIES_UNANSWERED = 2, MAX_WAIT_SECONDS = 600 };
enum { TICKS_PER_SECOND = 2 }; // the first wait is one tick, and each later one is twice as long

typedef struct retry {
    int n_failures;        // in a row
    int64_t asked_seconds; // the wait that the last reply asked for
} retry;

// From Retry-After, which holds seconds or a date, or else from Hugging Face's RateLimit, in which
// t is the time until the limit is lifted.
static int64_t asked_seconds(const http_response *response) {
    const char *after = http_header(response, "Retry-After");
    const char *reset = strstr(http_header(response, "RateLimit"), ";t=");
    time_t date;
    if (platform_parse_date(after, &date)) return date - time(NULL);
    if (*after) return strtoll(after, NULL, 10);
    return reset && response->status == 429 ? strtoll(reset + strlen(";t="), NULL, 10) : 0;
}

static bool send_request(remote *r, retry *attempts, http_response *response, const char *url,
                         const char *range, infer_error *error) {
    bool ok = http_get(response, &r->site, url, range, error);
    r->has_answered |= response->headers.size > 0;
    attempts->asked_seconds = asked_seconds(response);
    return ok;
}

// Waits for the next attempt after a failure, or returns false if there is to be none. The counts
// are for the progress hook.
static bool wait_to_retry(const remote *r, retry *attempts, uint64_t done, uint64_t total,
                          infer_error *error) {
    const infer_error cause = *error;
    if (cause.code != INFER_ERROR_NETWORK ||
        attempts->n_failures >= (r->has_answered ? MAX_RETRIES : MAX_RETRIES_UNANSWERED))
        return false;
    if (attempts->asked_seconds > MAX_WAIT_SECONDS)
        return FAILURE(error, cause.code, "%s (the server asks for a wait of %" PRId64 " seconds)",
                       cause.message, attempts->asked_seconds);
    int64_t n_ticks = 1 << attempts->n_failures++;
    if (attempts->asked_seconds > n_ticks / TICKS_PER_SECOND)
        n_ticks = attempts->asked_seconds * TICKS_PER_SECOND;
    for (; n_ticks > 0; n_ticks--) {
        remote_report(r, "waiting to try again after", cause.message, done, total);
        nanosleep(&(struct timespec){.tv_nsec = 1000000000 / TICKS_PER_SECOND}, NULL);
    }
    return true;
}

// ---- Listing

static bool add_entries(const json *page, listing *files, infer_error *error) {
    if (!json_is(page, JSON_ARRAY))
        return FAILURE(error, INFER_ERROR_FORMAT, "the server's reply is not a list of files");
    for (const json *entry = json_first(page); entry; entry = json_next(entry)) {
        const json *large = json_get(json_get(entry, "lfs"), "oid");
        const char *id = json_string(large ? large : json_get(entry, "oid"), "");
        int64_t size = json_natural(json_get(entry, "size"));
        if (!json_equals(json_get(entry, "type"), "file") || size < 0) continue;
        listed_file file = {.size = (uint64_t)size};
        listed_set_id(&file, id);
        if (!listing_add(files, json_string(json_get(entry, "path"), ""), file, error))
            return false;
    }
    return true;
}

static bool read_page(http_response *response, listing *files, infer_error *error) {
    buffer text = {0};
    size_t size;
    do {
        char chunk[1 << 14];
        size = fread(chunk, 1, sizeof chunk, response->body);
        buffer_add(&text, chunk, size);
    } while (size && text.size <= MAX_PAGE_BYTES);
    json *page = NULL;
    if (text.failed || size) {
        failure_set(error, INFER_ERROR_MEMORY, "the list of files is too long");
    } else if (http_finish(response, error)) {
        page = json_parse(text.data, text.size, error);
        if (!page) failure_prefix(error, "the list of files is not JSON");
    }
    bool ok = page && add_entries(page, files, error);
    json_free(page);
    buffer_free(&text);
    return ok;
}

// Leaves in `url` the address in `<address>; rel="next"`, or nothing.
static void find_next_page(const char *links, buffer *url) {
    const char *relation = strstr(links, "rel=\"next\""), *start = NULL;
    for (const char *c = links; relation && c < relation; c++)
        if (*c == '<') start = c + 1;
    url->size = 0;
    if (start) buffer_add(url, start, strcspn(start, ">"));
}

// Leaves the address of the next page in `url`.
static bool list_page(remote *r, buffer *url, listing *files, infer_error *error) {
    for (retry attempts = {0};;) {
        http_response response;
        bool ok = send_request(r, &attempts, &response, url->data, NULL, error) &&
                  check_status(r, response.status, "the repository", error) &&
                  read_page(&response, files, error);
        if (ok) find_next_page(http_header(&response, "Link"), url);
        http_close(&response);
        if (ok || !wait_to_retry(r, &attempts, 0, 0, error)) return ok;
    }
}

bool remote_list(remote *r, listing *files, infer_error *error) {
    buffer url = {0};
    buffer_format(&url, "%s/api/models/%s/tree/main?recursive=true", r->site.url, r->repository);
    bool ok = true;
    for (int page = 0; ok && url.size && !url.failed; page++)
        ok = page < MAX_PAGES && files->count <= MAX_FILES
                 ? list_page(r, &url, files, error)
                 : FAILURE(error, INFER_ERROR_FORMAT, "the list of files is too long");
    if (ok && url.failed) ok = FAILURE_MEMORY(error);
    buffer_free(&url);
    return ok;
}

// ---- Reading a file

typedef struct transfer {
    const listed_file *file;
    uint64_t at, end; // the bytes that are still to come
    bool is_open_ended;
    remote_sink *sink;
    void *user;
} transfer;

// The reply must be of the file that was listed, from the byte that was asked for or, if the server
// ignores ranges, from its start.
static bool check_reply(const transfer *t, const http_response *response, infer_error *error) {
    const listed_file *file = t->file;
    char first[32], total[32];
    snprintf(first, sizeof first, "bytes %" PRIu64 "-", t->at);
    snprintf(total, sizeof total, "/%" PRIu64, file->size);
    const char *range = http_header(response, "Content-Range");
    const char *length = http_header(response, "Content-Length");
    const char *hash = http_earliest_header(response, "X-Linked-ETag");
    bool fits = response->status == 206 ? string_starts(range, first) && string_ends(range, total)
                                        : !*length || strtoull(length, NULL, 10) == file->size;
    return (fits && (!listed_has_sha256(file) || !*hash || platform_contains(hash, file->id))) ||
           FAILURE(error, INFER_ERROR_FORMAT,
                   "%s is not the file that was listed; if it has just changed, try again",
                   file->path);
}

static bool copy_body(transfer *t, http_response *response, infer_error *error) {
    char chunk[1 << 16];
    for (uint64_t at = response->status == 206 ? t->at : 0; at < t->end;) {
        bool is_wanted = at == t->at; // what comes earlier has been passed on before
        uint64_t left = (is_wanted ? t->end : t->at) - at;
        size_t size = fread(chunk, 1, left < sizeof chunk ? left : sizeof chunk, response->body);
        if (size == 0)
            return http_finish(response, error) &&
                   FAILURE(error, INFER_ERROR_NETWORK,
                           "%s ended after %" PRIu64 " of %" PRIu64 " bytes", t->file->path, at,
                           t->file->size);
        if (is_wanted && !t->sink(t->user, chunk, size, error)) return false;
        at += size;
        if (is_wanted) t->at = at;
    }
    return t->end < t->file->size || getc(response->body) == EOF ||
           FAILURE(error, INFER_ERROR_FORMAT,
                   "the server sent more than the %" PRIu64 " bytes of %s", t->file->size,
                   t->file->path);
}

// Even a whole file is asked for by range: without one, the storage refuses the very large ones.
static bool receive(remote *r, transfer *t, const char *url, infer_error *error) {
    for (retry attempts = {0}; t->at < t->end;) {
        const uint64_t before = t->at;
        char range[48];
        int size = snprintf(range, sizeof range, "%" PRIu64 "-", t->at);
        if (!t->is_open_ended)
            snprintf(range + size, sizeof range - (size_t)size, "%" PRIu64, t->end - 1);
        http_response response;
        bool ok = send_request(r, &attempts, &response, url, range, error) &&
                  check_status(r, response.status, t->file->path, error) &&
                  check_reply(t, &response, error) && copy_body(t, &response, error);
        http_close(&response);
        if (t->at > before) attempts.n_failures = 0;
        if (!ok && !wait_to_retry(r, &attempts, t->at, t->file->size, error)) return false;
    }
    return true;
}

bool remote_read(remote *r, const listed_file *file, uint64_t start, uint64_t end,
                 remote_sink *sink, void *user, infer_error *error) {
    if (r->is_offline) return FAILURE(error, INFER_ERROR_SYSTEM, "%s is not on disk", file->path);
    transfer t = {file, start, end < file->size ? end : file->size, end == REMOTE_TO_END,
                  sink, user};
    buffer url = {0};
    buffer_format(&url, "%s/%s/resolve/main/", r->site.url, r->repository);
    url_encode(&url, file->path, "/");
    bool ok = url.failed ? FAILURE_MEMORY(error) : receive(r, &t, url.data, error);
    buffer_free(&url);
    return ok;
}
