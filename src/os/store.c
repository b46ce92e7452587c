// store.c: a file is written under a temporary name, locked meanwhile, and renamed when complete.
#include "os/store.h"

#include "os/file.h"

// Makes each folder on a path that ends with a separator. Returns the first error. It may be of a
// part that is no folder, such as \\server on Windows, so the later parts are still tried.
static int store_make_folders(char *path) {
    int first_error = 0;
    for (char *end = path; (end = strpbrk(end + 1, SYSTEM_SEPARATORS));) {
        const char separator = *end;
        *end = 0;
        const int number = system_make_folder(path);
        *end = separator;
        if (!first_error) first_error = number;
    }
    return first_error;
}

bool store_prepare(const char *folder, const char *action, infer_error *err) {
    char path[STORE_PATH_BYTES - STORE_NAME_BYTES];
    bool fits = (size_t)snprintf(path, sizeof path, "%s/", folder) < sizeof path;
    int number = fits ? ENOENT : ENAMETOOLONG;
    if (fits && *folder) {
        const int of_making = store_make_folders(path), of_using = system_check_folder(path);
        if (!of_using) return true;
        number = of_making ? of_making : of_using;
    }
    error_set_system(err, action, number);
    error_prefix(err, folder);
    return false;
}

double store_free_bytes(const char *folder) {
    double free_bytes, total_bytes;
    if (system_measure_disk(folder, &free_bytes, &total_bytes)) return INFINITY;
    return free_bytes - fmin(total_bytes / 20, 0x1p32);
}

bool store_is_partial(const char *suffix) { return strncmp(suffix, ".part-", 6) == 0; }

void store_join(char path[STORE_PATH_BYTES], const locked_folder *folder, const char *name) {
    if (snprintf(path, STORE_PATH_BYTES, "%s/%s", folder->path, name) >= STORE_PATH_BYTES)
        *path = 0;
}

bool store_remove_if_abandoned(const locked_folder *folder, const char *name) {
    char path[STORE_PATH_BYTES];
    system_handle h;
    store_join(path, folder, name);
    if (system_open(&h, path, false)) return false;
    bool is_abandoned = system_lock(h, false);
    if (is_abandoned) system_remove(path);
    system_close(h);
    return is_abandoned;
}

void store_begin(store_writer *w, const char *path) {
    bool fits = (size_t)snprintf(w->path, sizeof w->path, "%s", path) < sizeof w->path;
    snprintf(w->partial, sizeof w->partial, "%s.part-XXXXXX", w->path);
    w->descriptor = SYSTEM_NO_HANDLE;
    w->size = 0;
    w->failure = fits ? system_create(&w->descriptor, w->partial, false) : ENAMETOOLONG;
    if (!w->failure) system_lock(w->descriptor, true);
}

void store_append(store_writer *w, const void *data, size_t size) {
    if (!w->failure) w->failure = file_write_all(w->descriptor, data, w->size, size);
    w->size += size;
}

bool store_finish(store_writer *w, bool keeps, const char *action, infer_error *err) {
    if (keeps && !w->failure) w->failure = system_rename(w->partial, w->path);
    if (keeps && !w->failure) return true;
    if (w->failure) error_set_system(err, action, w->failure);
    if (w->descriptor != SYSTEM_NO_HANDLE) {
        system_remove(w->partial);
        system_close(w->descriptor);
    }
    return false;
}
