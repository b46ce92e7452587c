// disk.c: paths, folders and files that appear whole or not at all.
#include "common/disk.h"

#include "common/util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

UTIL_PRINTF(1) static disk_path format_path(const char *pattern, ...) {
    disk_path path;
    va_list arguments;
    va_start(arguments, pattern);
    int size = vsnprintf(path.text, sizeof path.text, pattern, arguments);
    va_end(arguments);
    // A path that was merely cut short might name some other file.
    if ((size_t)size >= sizeof path.text) memset(path.text, '.', sizeof path.text - 1);
    return path;
}

disk_path disk_join(const char *folder, const char *name, const char *suffix) {
    return format_path("%s%s%s%s", folder, string_ends(folder, "/") ? "" : "/", name, suffix);
}

static bool under_variable(disk_path *path, const char *variable, const char *folder,
                           const char *name) {
    const char *value = getenv(variable);
    if (value && *value) *path = disk_join(value, folder, name);
    return value && *value;
}

bool disk_cache_path(disk_path *path, const char *name) {
    return under_variable(path, "INFER_CACHE", "", name) ||
           under_variable(path, "XDG_CACHE_HOME", "infer/", name) ||
           under_variable(path, "HOME", ".cache/infer/", name);
}

bool disk_config_path(disk_path *path, const char *name) {
    return under_variable(path, "XDG_CONFIG_HOME", "infer/", name) ||
           under_variable(path, "HOME", ".config/infer/", name);
}

int64_t disk_file_size(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : -1;
}

bool disk_is_gguf(const char *path) {
    char magic[4];
    int fd = disk_file_size(path) > 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    bool has_magic = fd >= 0 && read(fd, magic, 4) == 4 && memcmp(magic, "GGUF", 4) == 0;
    if (fd >= 0) close(fd);
    return has_magic;
}

bool disk_make_folders(const char *path, infer_error *error) {
    disk_path folder = disk_join(path, "", "");
    for (char *slash = folder.text; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (access(folder.text, F_OK) != 0 && mkdir(folder.text, 0777) != 0 && errno != EEXIST)
            return FAILURE_ERRNO(error, "cannot create the folder %s", folder.text);
        *slash = '/';
    }
    return true;
}

bool disk_require_space(const char *folder, uint64_t bytes, infer_error *error) {
    struct statvfs status;
    if (statvfs(folder, &status) != 0 || status.f_blocks == 0) return true; // it does not say
    uint64_t available = (uint64_t)status.f_bavail * status.f_frsize;
    if (bytes <= available) return true;
    return FAILURE(error, INFER_ERROR_SYSTEM,
                   "not enough disk space in %s: %.1f MB are needed and %.1f MB are free", folder,
                   (double)bytes / 1e6, (double)available / 1e6);
}

// Where the system allows it, a draft has no name until it is whole, so that even a process that
// is killed leaves nothing behind.
static int open_unnamed(const char *folder) {
#ifdef O_TMPFILE
    if (access("/proc/self/fd", X_OK) == 0)
        return open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
#endif
    (void)folder;
    return -1;
}

bool disk_draft_open(disk_draft *draft, const char *path, uint64_t size, infer_error *error) {
    const char *slash = strrchr(path, '/');
    draft->path = path;
    draft->folder = slash ? format_path("%.*s", (int)(slash - path + 1), path) : format_path(".");
    draft->temporary = format_path("%s.%ld.tmp", path, (long)getpid());
    draft->is_named = false;
    draft->fd = open_unnamed(draft->folder.text);
    if (draft->fd < 0) {
        draft->fd = open(draft->temporary.text, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
        if (draft->fd < 0) return FAILURE_ERRNO(error, "cannot create %s", path);
        draft->is_named = true;
    }
    return disk_require_space(draft->folder.text, size, error);
}

bool disk_draft_write(disk_draft *draft, const void *data, size_t size, infer_error *error) {
    return write_fully(draft->fd, data, size) ||
           FAILURE_ERRNO(error, "cannot write %s", draft->path);
}

bool disk_draft_commit(disk_draft *draft, infer_error *error) {
    if (fsync(draft->fd) != 0) return FAILURE_ERRNO(error, "cannot write %s", draft->path);
    if (!draft->is_named) {
        disk_path self = format_path("/proc/self/fd/%d", draft->fd);
        if (linkat(AT_FDCWD, self.text, AT_FDCWD, draft->temporary.text, AT_SYMLINK_FOLLOW) != 0)
            return FAILURE_ERRNO(error, "cannot create %s", draft->temporary.text);
        draft->is_named = true;
    }
    if (rename(draft->temporary.text, draft->path) != 0)
        return FAILURE_ERRNO(error, "cannot create %s", draft->path);
    draft->is_named = false;
    return true;
}

void disk_draft_close(disk_draft *draft) {
    if (draft->fd >= 0) close(draft->fd);
    if (draft->is_named) unlink(draft->temporary.text);
}

bool disk_write_text(const char *path, const char *text, infer_error *error) {
    disk_draft draft;
    bool ok = disk_draft_open(&draft, path, strlen(text), error) &&
              disk_draft_write(&draft, text, strlen(text), error) &&
              disk_draft_commit(&draft, error);
    disk_draft_close(&draft);
    return ok;
}
