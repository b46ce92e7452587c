// scratch.h: a temporary folder for tests that make files.
#ifndef SCRATCH_H
#define SCRATCH_H

#include "check.h"
#include "common/disk.h"

#include <ftw.h>
#include <glob.h>
#include <string.h>

CHECK_HELPER disk_path scratch_make(void) {
    const char *parent = getenv("TMPDIR");
    disk_path path = disk_join(parent && *parent ? parent : "/tmp", "infer-test-XXXXXX", "");
    if (!mkdtemp(path.text)) abort();
    return path;
}

CHECK_HELPER int scratch_remove_entry(const char *path, const struct stat *status, int kind,
                                      struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

CHECK_HELPER void scratch_remove(const char *path) {
    nftw(path, scratch_remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

CHECK_HELPER void scratch_write(const char *path, const void *bytes, size_t size) {
    FILE *stream = fopen(path, "wb");
    if (!stream || fwrite(bytes, 1, size, stream) != size || fclose(stream) != 0) abort();
}

CHECK_HELPER void scratch_copy_files(const char *from, const char *to) {
    glob_t found = {0};
    if (!disk_make_folders(to, NULL) || glob(disk_join(from, "*", "").text, 0, NULL, &found) != 0)
        abort();
    for (size_t i = 0; i < found.gl_pathc; i++) {
        size_t size = 0;
        void *bytes = check_read_file(found.gl_pathv[i], &size);
        scratch_write(disk_join(to, strrchr(found.gl_pathv[i], '/') + 1, "").text, bytes, size);
        free(bytes);
    }
    globfree(&found);
}

CHECK_HELPER bool scratch_holds(const char *path, const void *bytes, size_t size) {
    size_t actual_size;
    void *actual = path ? check_read_file(path, &actual_size) : NULL;
    bool is_equal = actual && actual_size == size && memcmp(actual, bytes, size) == 0;
    free(actual);
    return is_equal;
}

#endif
