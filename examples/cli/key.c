// key.c: reads keys from files and the environment, and generates a worker's key.
#include "cli/key.h"

#include "cli/console.h"
#include "common/disk.h"
#include "common/text.h"
#include "platform/platform.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { KEY_RANDOM_BYTES = 16, KEY_MAX_FILE = 1 << 20 };

// The size of the blank that starts or ends a text, or 0. A key that was copied from a web page may
// come with a no-break or zero-width space, and files that were joined have a BOM in the middle.
static size_t blank_size(const char *text, size_t size, bool at_end) {
    static const char *const blanks[] = {" ",        "\t",           "\r",          "\n",
                                         "\xc2\xa0", "\xe2\x80\x8b", "\xef\xbb\xbf"};
    for (size_t i = 0; i < LENGTH_OF(blanks); i++) {
        size_t n = strlen(blanks[i]);
        if (n <= size && memcmp(at_end ? text + size - n : text, blanks[i], n) == 0) return n;
    }
    return 0;
}

static size_t leading_blanks(const char *text, size_t size) {
    for (size_t start = 0;;) {
        size_t n = blank_size(text + start, size - start, false);
        if (!n) return start;
        start += n;
    }
}

void key_add_line(buffer *keys, const char *text, size_t size) {
    size_t start = leading_blanks(text, size);
    text += start;
    size -= start;
    while (blank_size(text, size, true)) size -= blank_size(text, size, true);
    if (!size) return;
    if (keys->size) buffer_add_string(keys, "\n");
    buffer_add(keys, text, size);
}

// The size of a line without its comment, which starts the line or follows a blank.
static size_t size_before_comment(const char *line, size_t size) {
    for (size_t at = 0; at < size; at++) {
        bool is_marker = line[at] == '#' || line[at] == ';' || string_starts(line + at, "//");
        if (is_marker && (at == 0 || blank_size(line, at, true))) return at;
    }
    return size;
}

bool key_add_file(buffer *keys, const char *path, infer_error *error) {
    buffer text = {0};
    bool ok = text_read_file(&text, path, KEY_MAX_FILE, error);
    for (size_t at = 0; ok && at < text.size;) {
        const char *line = text.data + at;
        size_t size = strcspn(line, "\n");
        key_add_line(keys, line, size_before_comment(line, size));
        at += size + 1;
    }
    buffer_free(&text);
    return ok && (!keys->failed || FAILURE_MEMORY(error));
}

bool key_read(buffer *key, const char *path, infer_error *error) {
    if (path)
        return key_add_file(key, path, error) &&
               (key->size || FAILURE(error, INFER_ERROR_ARGUMENT, "%s holds no key", path));
    const char *given = getenv("INFER_KEY");
    buffer_add_string(key, "");
    if (given) key_add_line(key, given, strlen(given));
    return !key->failed || FAILURE_MEMORY(error);
}

static bool generate_key(buffer *key, infer_error *error) {
    unsigned char bytes[KEY_RANDOM_BYTES];
    if (!platform_random(bytes, sizeof bytes)) return FAILURE_ERRNO(error, "cannot make a key");
    for (size_t i = 0; i < sizeof bytes; i++) buffer_format(key, "%02x", bytes[i]);
    return !key->failed || FAILURE_MEMORY(error);
}

// Linking never replaces a file that another worker made.
static bool store_key(const buffer *key, const char *folder, const char *path, infer_error *error) {
    if (!disk_make_folders(folder, error)) return false;
    disk_path temporary = disk_join(folder, "key-XXXXXX", "");
    int fd = platform_create_private(temporary.text);
    bool ok = (fd >= 0 && write_fully(fd, key->data, key->size) && write_fully(fd, "\n", 1) &&
               platform_sync(fd) && (platform_link(temporary.text, path) || errno == EEXIST)) ||
              FAILURE_ERRNO(error, "cannot write %s", path);
    if (fd < 0) return false;
    close(fd);
    unlink(temporary.text);
    return ok;
}

bool key_provide(buffer *key, infer_error *error) {
    disk_path folder, path;
    infer_error cause = {.message = PLATFORM_CONFIG " is not set"};
    buffer_free(key);
    if (!generate_key(key, error)) return false;
    if (!disk_config_path(&folder, "") || !disk_config_path(&path, "key") ||
        (disk_file_size(path.text) < 0 && !store_key(key, folder.text, path.text, &cause))) {
        note("warning: this key lasts for one run only: %s", cause.message);
        return true;
    }
    buffer_free(key);
    platform_make_private(path.text);
    note("the key is kept in %s", path.text);
    return key_read(key, path.text, error);
}
