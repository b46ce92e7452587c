// remote.c: a download grows as NAME.part and becomes NAME when it is whole. NAME.id holds the hash
// that the repository listed for it, so bytes of two versions of a file are never joined.
#include "hub/remote.h"

#include "common/disk.h"
#include "common/json.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_PAGES = 100, MAX_PAGE_BYTES = 1 << 24, MAX_FILES = 100000, MAX_ATTEMPTS = 20 };

static bool check_status(const remote *r, int status, const char *what, infer_error *error) {
    const char *advice = "";
    switch (status) {
    case 200:
    case 206: return true;
    case 401:
        advice = r->site.token ? ": check the name, and that HF_TOKEN is valid"
                               : ": check the name; a private or gated model needs HF_TOKEN";
        break;
    case 403:
        advice = ": access is refused; if it is gated, accept its terms and set HF_TOKEN";
        break;
    case 404: advice = ": it does not exist"; break;
    case 429: advice = ": too many requests; try again later"; break;
    }
    return FAILURE(error, INFER_ERROR_SYSTEM, "HTTP %d for %s%s", status, what, advice);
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
        listed_file file = {.size = (uint64_t)size, .is_large = large != NULL};
        if (!id[strspn(id, "0123456789abcdef")]) snprintf(file.id, sizeof file.id, "%s", id);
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

bool remote_list(const remote *r, listing *files, infer_error *error) {
    buffer url = {0};
    buffer_format(&url, "%s/api/models/%s/tree/main?recursive=true", r->site.url, r->repository);
    bool ok = true;
    for (int page = 0; ok && url.size && !url.failed; page++) {
        if (page == MAX_PAGES || files->count > MAX_FILES) {
            ok = FAILURE(error, INFER_ERROR_FORMAT, "the list of files is too long");
            break;
        }
        http_response response;
        ok = http_get(&response, &r->site, url.data, 0, error) &&
             check_status(r, response.status, "the repository", error) &&
             read_page(&response, files, error);
        find_next_page(http_header(&response, "Link"), &url);
        http_close(&response);
    }
    if (ok && url.failed) ok = FAILURE_MEMORY(error);
    buffer_free(&url);
    return ok;
}

// ---- Downloading

typedef struct transfer {
    const remote *remote;
    const listed_file *file;
    disk_path part;
    int fd;
    uint64_t size; // of the part
} transfer;

static void report(const transfer *t) {
    char label[sizeof t->file->path + 16];
    snprintf(label, sizeof label, "downloading %s", t->file->path);
    if (t->remote->progress) t->remote->progress(t->remote->user, label, t->size, t->file->size);
}

static bool restart(transfer *t, infer_error *error) {
    t->size = 0;
    return ftruncate(t->fd, 0) == 0 || FAILURE_ERRNO(error, "cannot write %s", t->part.text);
}

// The reply must be the file that was listed, from the byte that was asked for or from its start.
static bool check_reply(transfer *t, const http_response *response, infer_error *error) {
    const listed_file *file = t->file;
    if (!check_status(t->remote, response->status, file->path, error)) return false;
    char range[80];
    snprintf(range, sizeof range, "bytes %" PRIu64 "-%" PRIu64 "/%" PRIu64, t->size, file->size - 1,
             file->size);
    const char *hash = http_earliest_header(response, "X-Linked-ETag");
    const char *length = http_header(response, "Content-Length");
    bool fits = response->status == 206 ? strcmp(http_header(response, "Content-Range"), range) == 0
                                        : !*length || strtoull(length, NULL, 10) == file->size;
    if (!fits || (file->is_large && *hash && !strstr(hash, file->id)))
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "%s is not the file that was listed; if it has just changed, try again",
                       file->path);
    return response->status == 206 || restart(t, error);
}

static bool copy_body(transfer *t, FILE *body, infer_error *error) {
    char chunk[1 << 16];
    report(t);
    for (size_t size; (size = fread(chunk, 1, sizeof chunk, body)) > 0;) {
        if (size > t->file->size - t->size)
            return restart(t, error) &&
                   FAILURE(error, INFER_ERROR_FORMAT,
                           "the server sent more than the %" PRIu64 " bytes of %s", t->file->size,
                           t->file->path);
        if (!write_fully(t->fd, chunk, size))
            return FAILURE_ERRNO(error, "cannot write %s", t->part.text);
        t->size += size;
        report(t);
    }
    return true;
}

// A connection that breaks is opened again, as long as each one gets further.
static bool receive(transfer *t, const char *url, infer_error *error) {
    for (int attempt = 1; t->size < t->file->size; attempt++) {
        uint64_t before = t->size;
        http_response response;
        bool ok = http_get(&response, &t->remote->site, url, t->size, error) &&
                  check_reply(t, &response, error) && copy_body(t, response.body, error);
        if (ok && t->size < t->file->size && (t->size <= before || attempt == MAX_ATTEMPTS))
            ok = http_finish(&response, error) &&
                 FAILURE(error, INFER_ERROR_SYSTEM,
                         "%s ended after %" PRIu64 " of %" PRIu64 " bytes", t->file->path, t->size,
                         t->file->size);
        http_close(&response);
        if (!ok) return false;
    }
    return true;
}

static bool download_file(const remote *r, const listed_file *file, const char *folder,
                          infer_error *error) {
    disk_path whole = disk_join(folder, file->name, "");
    if (disk_file_size(whole.text) >= 0) return true;
    transfer t = {.remote = r, .file = file, .part = disk_join(folder, file->name, ".part")};
    t.fd = open(t.part.text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (t.fd < 0) return FAILURE_ERRNO(error, "cannot create %s", t.part.text);
    t.size = (uint64_t)lseek(t.fd, 0, SEEK_END);

    buffer url = {0};
    buffer_format(&url, "%s/%s/resolve/main/", r->site.url, r->repository);
    for (const unsigned char *c = (const unsigned char *)file->path; *c; c++)
        buffer_format(&url, (*c < 0x80 && isalnum(*c)) || strchr("-._/", *c) ? "%c" : "%%%02X", *c);
    bool ok = url.failed ? FAILURE_MEMORY(error) : receive(&t, url.data, error);
    if (ok && (fsync(t.fd) != 0 || rename(t.part.text, whole.text) != 0))
        ok = FAILURE_ERRNO(error, "cannot write %s", whole.text);
    close(t.fd);
    buffer_free(&url);
    return ok;
}

static bool remove_file(const char *path, infer_error *error) {
    return unlink(path) == 0 || errno == ENOENT || FAILURE_ERRNO(error, "cannot remove %s", path);
}

// Removes what is left of another version of the file, and adds up the bytes still to come.
static bool prepare_file(const listed_file *file, const char *folder, uint64_t *missing,
                         infer_error *error) {
    disk_path whole = disk_join(folder, file->name, ""),
              part = disk_join(folder, file->name, ".part");
    disk_path stamp = disk_join(folder, file->name, ".id");
    buffer id = {0};
    bool is_same = *file->id && buffer_read_file(&id, stamp.text, sizeof file->id, NULL) &&
                   strcmp(id.data, file->id) == 0;
    buffer_free(&id);
    if (is_same && disk_file_size(whole.text) == (int64_t)file->size) return true;
    int64_t kept = disk_file_size(part.text);
    if (!is_same || kept < 0 || (uint64_t)kept > file->size) kept = 0;
    uint64_t rest = file->size - (uint64_t)kept;
    *missing = rest > UINT64_MAX - *missing ? UINT64_MAX : *missing + rest;
    return remove_file(whole.text, error) &&
           (kept ||
            (remove_file(part.text, error) && disk_write_text(stamp.text, file->id, error)));
}

bool remote_download(const remote *r, const listing *files, const char *folder,
                     uint64_t spare_bytes, infer_error *error) {
    // All are prepared first, so that the parts of a split model are never of two versions either.
    uint64_t needed = spare_bytes;
    for (size_t i = 0; i < files->count; i++)
        if (files->files[i].is_wanted && !prepare_file(&files->files[i], folder, &needed, error))
            return false;
    if (!disk_require_space(folder, needed, error)) return false;
    for (size_t i = 0; i < files->count; i++)
        if (files->files[i].is_wanted && !download_file(r, &files->files[i], folder, error))
            return false;
    return true;
}
