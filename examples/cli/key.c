// key.c: see key.h.
#include "cli/key.h"

#include "cli/console.h"
#include "common/disk.h"
#include "common/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { KEY_RANDOM_BYTES = 16, KEY_MAX_FILE = 4096 };

static bool trim(buffer *key, infer_error *error) {
    static const char blanks[] = " \t\r\n";
    if (key->failed) return FAILURE_MEMORY(error);
    size_t start = strspn(key->data, blanks);
    while (key->size > start && strchr(blanks, key->data[key->size - 1])) key->size--;
    memmove(key->data, key->data + start, key->size -= start);
    key->data[key->size] = '\0';
    return true;
}

bool key_read(buffer *key, const char *path, infer_error *error) {
    if (path)
        return text_read_file(key, path, KEY_MAX_FILE, error) && trim(key, error) &&
               (key->size || FAILURE(error, INFER_ERROR_ARGUMENT, "%s holds no key", path));
    const char *given = getenv("INFER_KEY");
    buffer_add_string(key, given ? given : "");
    return trim(key, error);
}

static bool invent(buffer *key, infer_error *error) {
    unsigned char bytes[KEY_RANDOM_BYTES];
    if (getentropy(bytes, sizeof bytes) != 0) return FAILURE_ERRNO(error, "cannot make a key");
    for (size_t i = 0; i < sizeof bytes; i++) buffer_format(key, "%02x", bytes[i]);
    return !key->failed || FAILURE_MEMORY(error);
}

// mkstemp makes a file for its owner only, and link never replaces one that another worker made.
static bool store(const buffer *key, const char *folder, const char *path, infer_error *error) {
    if (!disk_make_folders(folder, error)) return false;
    disk_path temporary = disk_join(folder, "key-XXXXXX", "");
    int fd = mkstemp(temporary.text);
    bool ok = (fd >= 0 && write_fully(fd, key->data, key->size) && write_fully(fd, "\n", 1) &&
               fsync(fd) == 0 && (link(temporary.text, path) == 0 || errno == EEXIST)) ||
              FAILURE_ERRNO(error, "cannot write %s", path);
    if (fd < 0) return false;
    close(fd);
    unlink(temporary.text);
    return ok;
}

bool key_provide(buffer *key, infer_error *error) {
    disk_path folder, path;
    infer_error cause = {.message = "HOME is not set"};
    buffer_free(key);
    if (!invent(key, error)) return false;
    if (!disk_config_path(&folder, "") || !disk_config_path(&path, "key") ||
        (disk_file_size(path.text) < 0 && !store(key, folder.text, path.text, &cause))) {
        note("warning: this key lasts for one run only: %s", cause.message);
        return true;
    }
    buffer_free(key);
    chmod(path.text, S_IRUSR | S_IWUSR);
    note("the key is kept in %s", path.text);
    return key_read(key, path.text, error);
}
