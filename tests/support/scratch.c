#include "scratch.h"

#include "os/os.h"

#include <unistd.h>

disk_path scratch_make(void) {
#ifdef _WIN32
    const char *parent = getenv("TEMP");
#else
    const char *parent = getenv("TMPDIR");
#endif
    disk_path path = disk_join(parent && *parent ? parent : "/tmp", "infer-test-XXXXXX", "");
    if (!mkdtemp(path.text)) abort();
    return path;
}

void scratch_remove(const char *path) {
    locked_folder listed;
    if (system_remove(path) == 0 || !folder_lock(&listed, path)) return;
    for (const char *name; (name = folder_next(&listed));)
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            scratch_remove(disk_join(path, name, "").text);
    folder_unlock(&listed);
    rmdir(path);
}

void scratch_write(const char *path, const void *bytes, size_t size) {
    FILE *stream = fopen(path, "wb");
    if (!stream || fwrite(bytes, 1, size, stream) != size || fclose(stream) != 0) abort();
}

void scratch_copy_files(const char *from, const char *to) {
    glob_t found = {0};
    if (!disk_make_folders(to, NULL) || glob(disk_join(from, "*", "").text, 0, NULL, &found) != 0)
        abort();
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const disk_path copy = disk_join(to, strrchr(found.gl_pathv[i], '/') + 1, "");
        if (disk_file_size(found.gl_pathv[i]) < 0) { // a folder
            scratch_copy_files(found.gl_pathv[i], copy.text);
            continue;
        }
        size_t size = 0;
        void *bytes = check_read_file(found.gl_pathv[i], &size);
        scratch_write(copy.text, bytes, size);
        free(bytes);
    }
    globfree(&found);
}

bool scratch_holds(const char *path, const void *bytes, size_t size) {
    size_t actual_size;
    void *actual = path ? check_read_file(path, &actual_size) : NULL;
    bool is_equal = actual && actual_size == size && memcmp(actual, bytes, size) == 0;
    free(actual);
    return is_equal;
}

glob_t scratch_list(const char *folder, const char *pattern) {
    glob_t found = {0};
    glob(disk_join(folder, pattern, "").text, 0, NULL, &found);
    return found;
}

uint64_t scratch_total_bytes(const char *folder, const char *pattern) {
    glob_t found = scratch_list(folder, pattern);
    uint64_t total = 0;
    for (size_t i = 0; i < found.gl_pathc; i++)
        total += (uint64_t)disk_file_size(found.gl_pathv[i]);
    globfree(&found);
    return total;
}
