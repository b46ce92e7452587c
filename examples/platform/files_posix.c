// files_posix.c: files.h on Linux and macOS.
#include "platform/files.h"

#ifndef _WIN32
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#ifdef __APPLE__
#define st_atim st_atimespec
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

// ---- Paths

size_t platform_root_size(const char *path) { return *path == '/'; }

char *platform_real_path(const char *path) { return realpath(path, NULL); }

const char *platform_temporary_folder(void) { return "/var/tmp"; } // /tmp is often held in memory

// ---- What is at a path

static bool translate(const struct stat *found, platform_status *status) {
    *status = (platform_status){.kind = ENTRY_OTHER,
                                .size = found->st_size,
                                .device = (uint64_t)found->st_dev,
                                .index = found->st_ino,
                                .modified = found->st_mtim,
                                .changed = found->st_ctim};
    if (S_ISREG(found->st_mode)) status->kind = ENTRY_FILE;
    if (S_ISDIR(found->st_mode)) status->kind = ENTRY_FOLDER;
    if (S_ISLNK(found->st_mode)) status->kind = ENTRY_LINK;
    return true;
}

bool platform_describe(const char *path, platform_status *status) {
    struct stat found;
    return stat(path, &found) == 0 && translate(&found, status);
}

bool platform_describe_link(const char *path, platform_status *status) {
    struct stat found;
    return lstat(path, &found) == 0 && translate(&found, status);
}

bool platform_describe_open(int fd, platform_status *status) {
    struct stat found;
    return fstat(fd, &found) == 0 && translate(&found, status);
}

bool platform_read_link(const char *path, char *target, size_t room) {
    const ssize_t size = readlink(path, target, room - 1);
    if (size > 0) target[size] = '\0';
    return size > 0;
}

bool platform_free_bytes(const char *folder, uint64_t *bytes) {
    struct statvfs status;
    if (statvfs(folder, &status) != 0 || status.f_blocks == 0) return false;
    *bytes = (uint64_t)status.f_bavail * status.f_frsize;
    return true;
}

// ---- Names

bool platform_make_folder(const char *path) { return mkdir(path, 0777) == 0; }

bool platform_rename(const char *from, const char *to) { return rename(from, to) == 0; }

bool platform_link(const char *existing, const char *path) { return link(existing, path) == 0; }

bool platform_link_symbolic(const char *existing, const char *path) {
    return symlink(existing, path) == 0;
}

// ---- Open files

int platform_open(const char *path, int flags) { return open(path, flags | O_CLOEXEC, 0666); }

int platform_create_private(char *path) { return mkostemp(path, O_CLOEXEC); }

int platform_create_temporary(char *path) {
    const int fd = platform_create_private(path);
    if (fd >= 0) unlink(path);
    return fd;
}

void platform_make_private(const char *path) { chmod(path, S_IRUSR | S_IWUSR); }

bool platform_path_of(int fd, char *path, size_t room) {
    return (size_t)snprintf(path, room, "/dev/fd/%d", fd) < room;
}

int platform_create_unnamed(const char *folder) {
#ifdef O_TMPFILE
    if (access("/proc/self/fd", X_OK) == 0) return platform_open(folder, O_TMPFILE | O_WRONLY);
#endif
    (void)folder;
    errno = ENOSYS;
    return -1;
}

bool platform_give_name(int fd, const char *path) {
    char self[32];
    snprintf(self, sizeof self, "/proc/self/fd/%d", fd);
    return linkat(AT_FDCWD, self, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

ssize_t platform_read_at(int fd, void *bytes, size_t size, uint64_t offset) {
    return pread(fd, bytes, size, (off_t)offset);
}

ssize_t platform_write_at(int fd, const void *bytes, size_t size, uint64_t offset) {
    return pwrite(fd, bytes, size, (off_t)offset);
}

bool platform_resize(int fd, uint64_t size) { return ftruncate(fd, (off_t)size) == 0; }

bool platform_sync(int fd) { return fsync(fd) == 0; }

bool platform_copy_times(int from, int to) {
    struct stat source;
    return fstat(from, &source) == 0 &&
           futimens(to, (struct timespec[]){source.st_atim, source.st_mtim}) == 0;
}

bool platform_lock(int fd, bool waits) { return flock(fd, LOCK_EX | (waits ? 0 : LOCK_NB)) == 0; }
#endif
