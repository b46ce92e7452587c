// disk.c: paths, folders and files that appear whole or not at all.
#include "common/disk.h"

#include "common/text.h"
#include "platform/platform.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_BYTES = 1 << 30 }; // in one read or write, since macOS and Windows count in an int

static size_t one_call(size_t size) { return size < MOST_BYTES ? size : MOST_BYTES; }

UTIL_PRINTF(1) static disk_path format_path(const char *pattern, ...) {
    disk_path path;
    va_list arguments;
    va_start(arguments, pattern);
    int size = vsnprintf(path.text, sizeof path.text, pattern, arguments);
    va_end(arguments);
    // A truncated path might name some other file, so it is replaced by one that is invalid.
    if ((size_t)size >= sizeof path.text) memset(path.text, '.', sizeof path.text - 1);
    return path;
}

disk_path disk_join(const char *folder, const char *name, const char *suffix) {
    return format_path("%s%s%s%s", folder, string_ends(folder, "/") ? "" : "/", name, suffix);
}

disk_path disk_expand_home(const char *path) {
    const char *home = getenv(PLATFORM_HOME);
    if (home && *home && string_starts(path, "~/")) return disk_join(home, path + strlen("~/"), "");
    return format_path("%s", path);
}

const char *disk_base_name(const char *path) {
    for (const char *separator; (separator = strpbrk(path, PLATFORM_SEPARATORS));)
        path = separator + 1;
    return path;
}

const char *disk_temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : platform_temporary_folder();
}

static bool under_variable(disk_path *path, const char *variable, const char *folder,
                           const char *name) {
    const char *value = getenv(variable);
    if (!value || !*value) return false;
    *path = disk_join(value, folder, name);
    return true;
}

bool disk_cache_path(disk_path *path, const char *name) {
    return under_variable(path, "INFER_CACHE", "", name) ||
           under_variable(path, "XDG_CACHE_HOME", "infer/", name) ||
           under_variable(path, PLATFORM_CACHE, PLATFORM_CACHE_FOLDER "infer/", name);
}

bool disk_config_path(disk_path *path, const char *name) {
    return under_variable(path, "XDG_CONFIG_HOME", "infer/", name) ||
           under_variable(path, PLATFORM_CONFIG, PLATFORM_CONFIG_FOLDER "infer/", name);
}

int64_t disk_file_size(const char *path) {
    platform_status status;
    return platform_describe(path, &status) && status.kind == ENTRY_FILE ? status.size : -1;
}

bool disk_is_gguf(const char *path) {
    char magic[4];
    int fd = disk_file_size(path) > 0 ? platform_open(path, O_RDONLY) : -1;
    bool has_magic = fd >= 0 && read(fd, magic, 4) == 4 && memcmp(magic, "GGUF", 4) == 0;
    if (fd >= 0) close(fd);
    return has_magic;
}

bool disk_is_same_file(const char *a, const char *b) {
    platform_status sa, sb;
    return platform_describe(a, &sa) && platform_describe(b, &sb) && sa.kind == ENTRY_FILE &&
           sa.device == sb.device && sa.index == sb.index;
}

bool disk_make_folders(const char *path, infer_error *error) {
    disk_path folder = disk_join(path, "", "");
    char *end = folder.text + platform_root_size(folder.text);
    for (; (end = strpbrk(end, PLATFORM_SEPARATORS)); end++) {
        const char separator = *end;
        *end = '\0';
        if (access(folder.text, F_OK) != 0 && !platform_make_folder(folder.text) && errno != EEXIST)
            return FAILURE_ERRNO(error, "cannot create the folder %s", folder.text);
        *end = separator;
    }
    return true;
}

bool disk_require_space(const char *folder, uint64_t bytes, infer_error *error) {
    uint64_t available;
    if (!platform_free_bytes(folder, &available) || bytes <= available) return true;
    return FAILURE(error, INFER_ERROR_SYSTEM,
                   "not enough disk space in %s: %.1f MB are needed and %.1f MB are free", folder,
                   (double)bytes / 1e6, (double)available / 1e6);
}

int disk_open_temporary(uint64_t size, infer_error *error) {
    const char *folder = disk_temporary_folder();
    disk_path path = disk_join(folder, "infer-XXXXXX", "");
    int fd = -1;
    if (disk_require_space(folder, size, error)) {
        fd = platform_create_temporary(path.text);
        if (fd < 0) failure_set_errno(error, "cannot create a file in %s", folder);
    }
    if (fd < 0) failure_prefix(error, "TMPDIR names the folder for temporary files");
    return fd;
}

// Where it can, the file has no name until it is complete, so even a process that is killed leaves
// nothing behind.
bool disk_atomic_open(disk_atomic *file, const char *path, uint64_t size, infer_error *error) {
    const int folder_size = (int)(disk_base_name(path) - path);
    file->path = path;
    file->folder = folder_size ? format_path("%.*s", folder_size, path) : format_path(".");
    file->temporary = format_path("%s.%ld.tmp", path, (long)getpid());
    file->is_named = false;
    file->fd = platform_create_unnamed(file->folder.text);
    if (file->fd < 0) {
        file->fd = platform_open(file->temporary.text, O_CREAT | O_EXCL | O_WRONLY);
        if (file->fd < 0) return FAILURE_ERRNO(error, "cannot create %s", path);
        file->is_named = true;
    }
    return disk_require_space(file->folder.text, size, error);
}

bool disk_atomic_commit(disk_atomic *file, infer_error *error) {
    if (!platform_sync(file->fd)) return FAILURE_ERRNO(error, "cannot write %s", file->path);
    if (!file->is_named) {
        if (!platform_give_name(file->fd, file->temporary.text))
            return FAILURE_ERRNO(error, "cannot create %s", file->temporary.text);
        file->is_named = true;
    }
    if (!platform_rename(file->temporary.text, file->path))
        return FAILURE_ERRNO(error, "cannot create %s", file->path);
    file->is_named = false;
    return true;
}

void disk_atomic_close(disk_atomic *file) {
    if (file->fd >= 0) close(file->fd);
    if (file->is_named) unlink(file->temporary.text);
}

bool disk_write_text(const char *path, const char *text, infer_error *error) {
    disk_atomic file;
    bool ok = disk_atomic_open(&file, path, strlen(text), error) &&
              (write_fully(file.fd, text, strlen(text)) ||
               FAILURE_ERRNO(error, "cannot write %s", path)) &&
              disk_atomic_commit(&file, error);
    disk_atomic_close(&file);
    return ok;
}

// ---- Reading and writing whole files

bool buffer_read(buffer *b, int fd, const char *name, size_t limit, infer_error *error) {
    for (size_t total = 0;;) {
        char chunk[1 << 14];
        ssize_t size = platform_read(fd, chunk, sizeof chunk);
        if (size < 0 && errno == EINTR) continue;
        if (size < 0) return FAILURE_ERRNO(error, "cannot read %s", name);
        total += (size_t)size;
        if (total > limit)
            return FAILURE(error, INFER_ERROR_FORMAT, "%s is over %zu bytes long", name, limit);
        buffer_add(b, chunk, (size_t)size);
        if (b->failed) return FAILURE_MEMORY(error);
        if (size == 0) return true;
    }
}

bool buffer_read_file(buffer *b, const char *path, size_t limit, infer_error *error) {
    int fd = platform_open(path, O_RDONLY);
    if (fd < 0) return FAILURE_ERRNO(error, "cannot open %s", path);
    bool ok = buffer_read(b, fd, path, limit, error);
    close(fd);
    return ok;
}

bool write_fully(int fd, const void *data, size_t size) {
    for (const char *next = data; size;) {
        ssize_t written = write(fd, next, one_call(size));
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return false;
        next += written;
        size -= (size_t)written;
    }
    return true;
}

bool text_read_file(buffer *text, const char *path, size_t limit, infer_error *error) {
    return buffer_read_file(text, path, limit, error) && text_decode(text, path, TEXT_PROSE, error);
}

json *json_parse_file(const char *path, infer_error *error) {
    buffer text = {0};
    json *root = NULL;
    if (text_read_file(&text, path, JSON_MAX_BYTES, error)) {
        root = json_parse(text.data, text.size, error);
        if (!root) failure_prefix(error, path);
    }
    buffer_free(&text);
    return root;
}

// ---- Reading and writing at an offset

bool read_at(int fd, const char *name, uint64_t offset, void *bytes, size_t size,
             infer_error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t n =
            platform_read_at(fd, (char *)bytes + done, one_call(size - done), offset + done);
        if (n < 0 && errno == EINTR) continue;
        if (n < 0) return FAILURE_ERRNO(error, "cannot read %s", name);
        if (n == 0) return FAILURE(error, INFER_ERROR_FORMAT, "%s is cut short", name);
        done += (size_t)n;
    }
    return true;
}

bool write_at(int fd, const void *data, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t n =
            platform_write_at(fd, (const char *)data + done, one_call(size - done), offset + done);
        if (n < 0 && errno != EINTR) return false;
        if (n > 0) done += (size_t)n;
    }
    return true;
}
