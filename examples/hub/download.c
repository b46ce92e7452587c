// download.c: a download grows as NAME.part, and becomes NAME when it is whole and has the listed
// hash. NAME.id holds that hash, so bytes of two versions of a file are never joined. NAME.checked
// holds the size and the times that NAME had when its hash was found to be right. NAME may
// also be a link to another program's copy, which is never written to.
#include "hub/download.h"

#include "common/disk.h"
#include "platform/platform.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

// An open file, and the hash of what has been read from it or written to it.
typedef struct hashed_file {
    const remote *remote;
    const listed_file *listed;
    disk_path path;
    int fd;
    sha256_stream hash;
} hashed_file;

// ---- The small files beside a download

typedef struct record {
    char text[SHA256_DIGITS + 1];
} record;

// Empty if there is none.
static record read_record(const char *folder, const char *name, const char *suffix) {
    record r = {""};
    buffer bytes = {0};
    if (buffer_read_file(&bytes, disk_join(folder, name, suffix).text, SHA256_DIGITS, NULL))
        snprintf(r.text, sizeof r.text, "%s", bytes.data);
    buffer_free(&bytes);
    return r;
}

// A program can put back a file's modification time, but not its change time.
static record describe_file(const platform_status *status) {
    record r;
    snprintf(r.text, sizeof r.text, "%lld %lld.%09ld %lld.%09ld", (long long)status->size,
             (long long)status->modified.tv_sec, status->modified.tv_nsec,
             (long long)status->changed.tv_sec, status->changed.tv_nsec);
    return r;
}

// If this fails, as in a read-only cache, the file is only hashed again next time.
static void mark_checked(const char *folder, const char *name, const platform_status *status) {
    disk_write_text(disk_join(folder, name, ".checked").text, describe_file(status).text, NULL);
}

// ---- Checking

static bool remove_file(const char *path, infer_error *error) {
    return unlink(path) == 0 || errno == ENOENT || FAILURE_ERRNO(error, "cannot remove %s", path);
}

static bool hash_contents(hashed_file *f, infer_error *error) {
    char chunk[1 << 16];
    for (ssize_t size; (size = read(f->fd, chunk, sizeof chunk)) != 0;) {
        if (size < 0) return FAILURE_ERRNO(error, "cannot read %s", f->path.text);
        sha256_add(&f->hash, chunk, (size_t)size);
        remote_report(f->remote, "checking", f->listed->path, f->hash.size, f->listed->size);
    }
    return true;
}

static bool is_sound(const hashed_file *f) {
    char digits[SHA256_DIGITS + 1];
    sha256_finish(f->hash, digits);
    return !listed_has_sha256(f->listed) || strcasecmp(digits, f->listed->id) == 0;
}

static bool discard_damaged(const hashed_file *f, infer_error *error) {
    return remove_file(f->path.text, error) &&
           FAILURE(error, INFER_ERROR_FORMAT,
                   "%s did not have the SHA-256 that the repository listed, and was removed",
                   f->listed->path);
}

// Hashes the file unless `name`.checked describes it as it is. A wrong hash is INFER_ERROR_FORMAT.
static bool verify(hashed_file *f, const char *folder, const char *name, infer_error *error) {
    if (!listed_has_sha256(f->listed)) return true;
    f->fd = platform_open(f->path.text, O_RDONLY);
    if (f->fd < 0) return FAILURE_ERRNO(error, "cannot open %s", f->path.text);
    platform_status status;
    bool ok = platform_describe_open(f->fd, &status) ||
              FAILURE_ERRNO(error, "cannot read %s", f->path.text);
    if (ok &&
        strcmp(read_record(folder, name, ".checked").text, describe_file(&status).text) != 0) {
        ok = hash_contents(f, error) &&
             (is_sound(f) || FAILURE(error, INFER_ERROR_FORMAT,
                                     "%s does not have the SHA-256 that it should", f->path.text));
        if (ok && disk_make_folders(folder, NULL)) mark_checked(folder, name, &status);
    }
    close(f->fd);
    return ok;
}

bool download_verify(const remote *r, const char *folder, const char *name, infer_error *error) {
    const disk_path path = disk_join(folder, name, "");
    listed_file listed = {.size = (uint64_t)disk_file_size(path.text)};
    snprintf(listed.path, sizeof listed.path, "%s", name);
    listed_set_id(&listed, read_record(folder, name, ".id").text);
    hashed_file f = {r, &listed, path, .hash = sha256_start()};
    return verify(&f, folder, name, error) ||
           (error->code == INFER_ERROR_FORMAT && discard_damaged(&f, error));
}

bool download_verify_copy(const remote *r, const char *folder, const listed_file *file,
                          const char *path, infer_error *error) {
    hashed_file f = {r, file, .hash = sha256_start()};
    snprintf(f.path.text, sizeof f.path.text, "%s", path);
    return verify(&f, folder, file->id, error);
}

// ---- Downloading

static bool append(void *user, const void *bytes, size_t size, infer_error *error) {
    hashed_file *f = user;
    if (!write_fully(f->fd, bytes, size))
        return FAILURE_ERRNO(error, "cannot write %s", f->path.text);
    sha256_add(&f->hash, bytes, size);
    remote_report(f->remote, "downloading", f->listed->path, f->hash.size, f->listed->size);
    return true;
}

// The part that an earlier run left may be damaged, as after a power cut. Then it starts afresh.
static bool complete(remote *r, hashed_file *f, infer_error *error) {
    if (!hash_contents(f, error)) return false;
    if (f->hash.size > 0) {
        if (!remote_read(r, f->listed, f->hash.size, REMOTE_TO_END, append, f, error)) return false;
        if (is_sound(f)) return true;
        if (!platform_resize(f->fd, 0))
            return FAILURE_ERRNO(error, "cannot write %s", f->path.text);
        f->hash = sha256_start();
    }
    return remote_read(r, f->listed, 0, REMOTE_TO_END, append, f, error) &&
           (is_sound(f) || discard_damaged(f, error));
}

static bool download_file(remote *r, const listed_file *file, const char *folder,
                          infer_error *error) {
    disk_path whole = disk_join(folder, file->name, "");
    if (disk_file_size(whole.text) >= 0) return true;
    hashed_file f = {r, file, disk_join(folder, file->name, ".part"), .hash = sha256_start()};
    f.fd = platform_open(f.path.text, O_RDWR | O_CREAT | O_APPEND);
    if (f.fd < 0) return FAILURE_ERRNO(error, "cannot create %s", f.path.text);
    platform_status status;
    bool ok = complete(r, &f, error);
    // Renaming sets the change time, so the status is taken afterwards.
    if (ok && !(platform_sync(f.fd) && platform_rename(f.path.text, whole.text) &&
                platform_describe_open(f.fd, &status)))
        ok = FAILURE_ERRNO(error, "cannot write %s", whole.text);
    if (ok) mark_checked(folder, file->name, &status);
    close(f.fd);
    return ok;
}

// Links to another program's copy of the file, if there is a sound one. A file without a SHA-256 is
// small, and is downloaded if it can be.
static bool borrow_file(const remote *r, const listed_file *file, const char *folder) {
    disk_path copy, link = disk_join(folder, file->name, "");
    if (!(listed_has_sha256(file) || r->is_offline) || !foreign_find_copy(&r->foreign, file, &copy))
        return false;
    char *target = platform_real_path(copy.text);
    bool ok = target && platform_link_symbolic(target, link.text) &&
              download_verify(r, folder, file->name, &(infer_error){0});
    free(target);
    if (!ok) unlink(link.text);
    return ok;
}

// Removes what is damaged or left of another version, and adds up the bytes still to come.
static bool prepare_file(const remote *r, const listed_file *file, const char *folder,
                         uint64_t *missing, infer_error *error) {
    disk_path whole = disk_join(folder, file->name, "");
    disk_path part = disk_join(folder, file->name, ".part");
    bool is_same = *file->id && strcmp(read_record(folder, file->name, ".id").text, file->id) == 0;
    if (is_same && disk_file_size(whole.text) == (int64_t)file->size) {
        if (download_verify(r, folder, file->name, error)) return true;
        if (error->code != INFER_ERROR_FORMAT) return false;
    }
    // Without a SHA-256, damage to a partial file would go unnoticed.
    int64_t kept = is_same && listed_has_sha256(file) ? disk_file_size(part.text) : 0;
    if (kept < 0 || (uint64_t)kept > file->size) kept = 0;
    if (!remove_file(whole.text, error)) return false;
    if (!kept && !(remove_file(part.text, error) &&
                   disk_write_text(disk_join(folder, file->name, ".id").text, file->id, error)))
        return false;
    if (borrow_file(r, file, folder)) return remove_file(part.text, error);
    uint64_t rest = file->size - (uint64_t)kept;
    *missing = rest > UINT64_MAX - *missing ? UINT64_MAX : *missing + rest;
    return true;
}

bool download_files(remote *r, const listing *files, const char *folder, uint64_t spare_bytes,
                    infer_error *error) {
    // All are prepared first, so that the parts of a split model are never of two versions either.
    uint64_t needed = spare_bytes;
    for (size_t i = 0; i < files->count; i++)
        if (!prepare_file(r, &files->files[i], folder, &needed, error)) return false;
    if (!disk_require_space(folder, needed, error)) return false;
    for (size_t i = 0; i < files->count; i++)
        if (!download_file(r, &files->files[i], folder, error)) return false;
    return true;
}
