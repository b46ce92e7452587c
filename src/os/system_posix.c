// system_posix.c: system.h on Linux, macOS and other POSIX systems.
#include "os/system.h"

#ifndef _WIN32
#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

// strerror_r returns the description in glibc, and a status elsewhere.
static const char *error_from_gnu(const char *result, const char *buffer) {
    return result ? result : buffer;
}

static const char *error_from_posix(int result, const char *buffer) {
    return result == 0 ? buffer : "unknown error";
}

void error_set_system(infer_error *err, const char *action, int number) {
    char buffer[128] = "";
    const char *description =
        _Generic(strerror_r(number, buffer, sizeof buffer), int
                 : error_from_posix, default
                 : error_from_gnu)(strerror_r(number, buffer, sizeof buffer), buffer);
    error_set(err, INFER_ERROR_SYSTEM, "cannot %s: %s", action, description);
}

static int posix_outcome(ptrdiff_t result) { return result < 0 ? errno : 0; }

// ---- Files

// Without O_NONBLOCK, opening a pipe would wait for its other end.
int system_open(system_handle *h, const char *path, bool is_for_writing) {
    *h = open(path, (is_for_writing ? O_WRONLY : O_RDONLY) | O_CLOEXEC | O_NONBLOCK);
    return posix_outcome(*h);
}

int system_create(system_handle *h, char *path, bool is_temporary) {
    *h = mkostemp(path, O_CLOEXEC);
    if (*h < 0) return errno;
    if (is_temporary) unlink(path);
    return 0;
}

void system_close(system_handle h) { close(h); }

static uint64_t posix_nanoseconds(struct timespec t) {
    return (uint64_t)t.tv_sec * 1000000000 + (uint64_t)t.tv_nsec;
}

static system_status posix_status(const struct stat *found) {
#ifdef __APPLE__
    const struct timespec modified = found->st_mtimespec, touched = found->st_ctimespec;
#else
    const struct timespec modified = found->st_mtim, touched = found->st_ctim;
#endif
    return (system_status){.is_regular = S_ISREG(found->st_mode),
                           .is_folder = S_ISDIR(found->st_mode),
                           .has_name = found->st_nlink > 0,
                           .id = found->st_ino,
                           .size = (uint64_t)found->st_size,
                           .modified = posix_nanoseconds(modified),
                           .touched = posix_nanoseconds(touched)};
}

int system_describe(system_handle h, system_status *status) {
    struct stat found = {0};
    const int number = posix_outcome(fstat(h, &found));
    *status = posix_status(&found);
    return number;
}

int system_describe_path(const char *path, system_status *status) {
    struct stat found = {0};
    const int number = posix_outcome(stat(path, &found));
    *status = posix_status(&found);
    return number;
}

int system_read(system_handle h, void *to, uint64_t offset, size_t *size) {
    ssize_t n;
    do n = pread(h, to, *size, (off_t)offset);
    while (n < 0 && errno == EINTR);
    *size = n < 0 ? 0 : (size_t)n;
    return posix_outcome(n);
}

int system_write(system_handle h, const void *from, uint64_t offset, size_t *size) {
    ssize_t n;
    do n = pwrite(h, from, *size, (off_t)offset);
    while (n < 0 && errno == EINTR);
    *size = n < 0 ? 0 : (size_t)n;
    return posix_outcome(n);
}

int system_resize(system_handle h, uint64_t size) {
    return posix_outcome(ftruncate(h, (off_t)size));
}

int system_sync(system_handle h) {
#ifdef F_FULLFSYNC
    if (fcntl(h, F_FULLFSYNC) == 0) return 0; // on macOS, fsync leaves data in the drive's cache
#endif
    return posix_outcome(fsync(h));
}

bool system_lock(system_handle h, bool waits) {
    return flock(h, waits ? LOCK_EX : LOCK_EX | LOCK_NB) == 0;
}

int system_map(system_handle h, uint64_t size, const uint8_t **memory) {
    void *mapping = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, h, 0);
    if (mapping == MAP_FAILED) return errno;
    *memory = mapping;
    return 0;
}

void system_unmap(const uint8_t *memory, uint64_t size) { munmap((void *)memory, (size_t)size); }

// Linux cuts each request to read down to the disk's read-ahead window, which may be this small.
void system_advise(system_handle h, uint64_t offset, uint64_t size, bool is_needed) {
#ifdef POSIX_FADV_WILLNEED
    enum { WINDOW = 128 << 10 };
    if (!is_needed) posix_fadvise(h, (off_t)offset, (off_t)size, POSIX_FADV_DONTNEED);
    for (uint64_t at = 0; is_needed && at < size; at += WINDOW)
        posix_fadvise(h, (off_t)(offset + at), (off_t)min_u64(WINDOW, size - at),
                      POSIX_FADV_WILLNEED);
#else
    (void)h, (void)offset, (void)size, (void)is_needed;
#endif
}

int system_rename(const char *from, const char *to) { return posix_outcome(rename(from, to)); }

int system_remove(const char *path) { return posix_outcome(unlink(path)); }

int system_set_time(const char *path, uint64_t modified) {
    const struct timespec t = {(time_t)(modified / 1000000000), (long)(modified % 1000000000)};
    const struct timespec both[] = {t, t};
    return posix_outcome(utimensat(AT_FDCWD, path, modified ? both : NULL, 0));
}

// ---- Folders

int system_make_folder(const char *path) {
    return mkdir(path, 0700) == 0 || errno == EEXIST ? 0 : errno;
}

int system_check_folder(const char *path) { return posix_outcome(access(path, W_OK | X_OK)); }

int system_measure_disk(const char *path, double *free_bytes, double *total_bytes) {
    struct statvfs disk = {0};
    const int number = posix_outcome(statvfs(path, &disk));
    *free_bytes = (double)disk.f_frsize * (double)disk.f_bavail;
    *total_bytes = (double)disk.f_frsize * (double)disk.f_blocks;
    return number;
}

bool folder_lock(locked_folder *f, const char *path) {
    DIR *listing = opendir(path);
    *f = (locked_folder){listing ? path : NULL, listing};
    if (listing) system_lock(dirfd(listing), true);
    return listing != NULL;
}

const char *folder_next(locked_folder *f) {
    const struct dirent *found = readdir(f->listing);
    return found ? found->d_name : NULL;
}

void folder_rewind(locked_folder *f) { rewinddir(f->listing); }

void folder_unlock(locked_folder *f) {
    if (f->path) closedir(f->listing);
    f->path = NULL;
}

// ---- Shared libraries

#ifdef INFER_VULKAN
#include <dlfcn.h>

system_function *system_load_function(const char *library, const char *name) {
    void *loaded = dlopen(library, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!loaded) return NULL;
    void *address = dlsym(loaded, name);
    system_function *function = NULL;
    memcpy(&function, &address, sizeof address);
    dlclose(loaded);
    return function;
}

void system_keep_library(system_function *function) {
    void *address = NULL;
    Dl_info found;
    memcpy(&address, &function, sizeof address);
    if (!dladdr(address, &found)) return;
    void *loaded = dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    if (loaded) dlclose(loaded);
}
#endif

#endif
