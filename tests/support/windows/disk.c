// The part of examples/common/disk.h that the library's tests use.
#include "scratch.h"

#include "os/os.h"

disk_path disk_join(const char *folder, const char *name, const char *suffix) {
    disk_path path;
    snprintf(path.text, sizeof path.text, "%s/%s%s", folder, name, suffix);
    return path;
}

int64_t disk_file_size(const char *path) {
    system_status status;
    return system_describe_path(path, &status) == 0 && status.is_regular ? (int64_t)status.size
                                                                         : -1;
}

json *json_parse_file(const char *path, infer_error *error) {
    size_t size = 0;
    char *content = check_read_file(path, &size);
    json *parsed = json_parse(content ? content : "", size, error);
    free(content);
    return parsed;
}

bool disk_make_folders(const char *path, infer_error *error) {
    return store_prepare(path, "make it", error);
}
