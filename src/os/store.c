// store.c: a file is written under a temporary name, locked with flock, and renamed when complete.
#include "os/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

bool store_prepare(const char *folder, const char *action, infer_error *err) {
    char path[STORE_PATH_BYTES - STORE_NAME_BYTES];
    bool fits = (size_t)snprintf(path, sizeof path, "%s/", folder) < sizeof path;
    int number = 0; // an errno value
    if (!fits) number = ENAMETOOLONG;
    if (!*folder) number = ENOENT;
    for (char *slash = strchr(path + 1, '/'); slash && !number; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        if (mkdir(path, 0700) != 0 && errno != EEXIST) number = errno;
        *slash = '/';
    }
    if (!number && access(path, W_OK | X_OK) != 0) number = errno;
    if (!number) return true;
    error_set_system(err, action, number);
    error_prefix(err, folder);
    return false;
}

double store_free_bytes(const char *folder) {
    struct statvfs disk;
    if (statvfs(folder, &disk) != 0) return INFINITY;
    double block = (double)disk.f_frsize;
    return block * (double)disk.f_bavail - fmin(block * (double)disk.f_blocks / 20, 0x1p32);
}

bool store_is_partial(const char *suffix) { return strncmp(suffix, ".part-", 6) == 0; }

bool store_remove_if_abandoned(DIR *folder, const char *name) {
    int descriptor = openat(dirfd(folder), name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_abandoned = descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) == 0;
    if (is_abandoned) unlinkat(dirfd(folder), name, 0);
    if (descriptor >= 0) close(descriptor);
    return is_abandoned;
}

void store_begin(store_writer *w, const char *path) {
    bool fits = (size_t)snprintf(w->path, sizeof w->path, "%s", path) < sizeof w->path;
    snprintf(w->partial, sizeof w->partial, "%s.part-XXXXXX", w->path);
    if (!fits) {
        w->descriptor = -1;
        w->failure = ENAMETOOLONG;
        return;
    }
    w->descriptor = mkostemp(w->partial, O_CLOEXEC);
    w->failure = w->descriptor < 0 ? errno : 0;
    if (!w->failure) flock(w->descriptor, LOCK_EX);
}

void store_append(store_writer *w, const void *data, size_t size) {
    for (size_t done = 0; done < size && !w->failure;) {
        ssize_t n = write(w->descriptor, (const char *)data + done, size - done);
        if (n < 0 && errno != EINTR) w->failure = errno;
        if (n > 0) done += (size_t)n;
    }
}

bool store_finish(store_writer *w, bool keeps, const char *action, infer_error *err) {
    if (keeps && !w->failure && rename(w->partial, w->path) != 0) w->failure = errno;
    if (keeps && !w->failure) return true;
    if (w->failure) error_set_system(err, action, w->failure);
    if (w->descriptor >= 0) {
        unlink(w->partial);
        close(w->descriptor);
    }
    return false;
}
