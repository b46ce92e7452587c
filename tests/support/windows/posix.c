#include "scratch.h"

#include "os/os.h"
#include "os/win32.h"

#include <poll.h>

void *test_memmem(const void *haystack, size_t size, const void *part, size_t part_size) {
    for (size_t at = 0; at + part_size <= size; at++)
        if (memcmp((const char *)haystack + at, part, part_size) == 0) return (char *)haystack + at;
    return NULL;
}

char *test_mkdtemp(char *path) {
    uint32_t noise = 0;
    if (!machine_random(&noise, sizeof noise, NULL)) return NULL;
    snprintf(path + strlen(path) - 6, 7, "%06x", noise >> 8);
    return _mkdir(path) == 0 ? path : NULL;
}

int test_rmdir(const char *path) {
    wchar_t wide[SYSTEM_PATH_BYTES];
    return MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, COUNT_OF(wide)) ? _wrmdir(wide) : -1;
}

int test_truncate(const char *path, int64_t size) {
    system_handle h;
    if (system_open(&h, path, true)) return -1;
    const int number = system_resize(h, (uint64_t)size);
    system_close(h);
    return number ? -1 : 0;
}

int poll(void *no_descriptors, int zero, int milliseconds) {
    (void)no_descriptors, (void)zero;
    return nanosleep(&(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000}, NULL);
}

static bool glob_matches(const char *pattern, const char *name) {
    if (*pattern == '*')
        return glob_matches(pattern + 1, name) || (*name && glob_matches(pattern, name + 1));
    return *pattern == *name && (!*name || glob_matches(pattern + 1, name + 1));
}

static int glob_compare(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

int glob(const char *pattern, int no_flags, void *no_handler, glob_t *found) {
    (void)no_flags, (void)no_handler;
    const char *last = file_base_name(pattern);
    disk_path parent;
    locked_folder folder;
    snprintf(parent.text, sizeof parent.text, "%.*s", (int)(last - pattern - 1), pattern);
    *found = (glob_t){0};
    if (!folder_lock(&folder, parent.text)) return -1;
    for (const char *name; (name = folder_next(&folder));) {
        if (*name == '.' || !glob_matches(last, name)) continue;
        found->gl_pathv = realloc(found->gl_pathv, (found->gl_pathc + 1) * sizeof(char *));
        if (!found->gl_pathv) abort();
        found->gl_pathv[found->gl_pathc++] = strdup(disk_join(parent.text, name, "").text);
    }
    folder_unlock(&folder);
    if (found->gl_pathc == 0) return -1;
    qsort(found->gl_pathv, found->gl_pathc, sizeof(char *), glob_compare);
    return 0;
}

void globfree(glob_t *found) {
    for (size_t i = 0; i < found->gl_pathc; i++) free(found->gl_pathv[i]);
    free(found->gl_pathv);
}
