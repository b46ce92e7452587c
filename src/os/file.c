// file.c: reads with pread unless asked to map, so a file that shrinks is an error, not a SIGBUS.
#include "os/file.h"

#include "base/hash.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static uint64_t file_time(struct timespec t) {
    return (uint64_t)t.tv_sec * 1000000000 + (uint64_t)t.tv_nsec;
}

// Hashes the inode, size and times of a file. A file system's clock moves in steps: milliseconds,
// or two seconds on FAT. A file that was changed within the current step can change again with the
// same times, so its revision also includes the present time and never repeats.
static uint64_t file_revision(const struct stat *status) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t touched = file_time(status->st_ctim);
    uint64_t clock_step = status->st_ctim.tv_nsec ? 20000000 : 2000000000;
    bool is_recent = file_time(now) - touched < clock_step;
    const uint64_t facts[] = {status->st_ino, (uint64_t)status->st_size, file_time(status->st_mtim),
                              touched, is_recent ? file_time(now) : 0};
    return hash_checksum(0, facts, sizeof facts);
}

bool file_open(file *f, const char *path, infer_error *err) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    *f = (file){.name = path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    f->is_open = f->descriptor >= 0;
    f->is_missing = !f->is_open && errno == ENOENT;
    struct stat status;
    if (!f->is_open || fstat(f->descriptor, &status) != 0) {
        error_set_system(err, "open it", errno);
        return false;
    }
    if (!S_ISREG(status.st_mode))
        return FAIL(err, INFER_ERROR_FORMAT, "it is %s, not a GGUF file",
                    S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
    f->size = (uint64_t)status.st_size;
    f->modified = file_time(status.st_mtim);
    f->touched = file_time(status.st_ctim);
    f->revision = file_revision(&status);
    return true;
}

bool file_has_changed(const file *f) {
    struct stat now;
    return f->is_open && (fstat(f->descriptor, &now) != 0 || file_time(now.st_mtim) != f->modified);
}

// Deleting a file, or renaming another over it, changes its ctime but not its bytes. Such a file
// has no links left.
bool file_may_have_changed(const file *f) {
    struct stat now;
    if (file_has_changed(f)) return true;
    if (!f->is_open || fstat(f->descriptor, &now) != 0) return false;
    return now.st_nlink > 0 && file_time(now.st_ctim) != f->touched;
}

bool file_map(file *f, infer_error *err) {
    if (f->memory) return true;
    void *mapping = mmap(NULL, (size_t)f->size, PROT_READ, MAP_SHARED, f->descriptor, 0);
    if (mapping == MAP_FAILED) {
        error_set_system(err, "map it", errno);
        return false;
    }
    f->memory = mapping;
    f->is_mapped = true;
    return true;
}

bool file_read(const file *f, void *to, uint64_t offset, size_t size, infer_error *err) {
    if (f->memory && !f->is_open) {
        memcpy(to, f->memory + offset, size);
        return true;
    }
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(f->descriptor, (char *)to + done, size - done, (off_t)(offset + done));
        if (got == 0) return FAIL(err, INFER_ERROR_SYSTEM, "it shrank while it was being read");
        if (got < 0 && errno != EINTR) {
            error_set_system(err, "read it", errno);
            return false;
        }
        if (got > 0) done += (size_t)got;
    }
    return true;
}

bool file_open_temporary(file *f, const char *folder, infer_error *err) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/infer-XXXXXX", folder);
    *f = (file){.name = folder, .descriptor = mkostemp(path, O_CLOEXEC)};
    f->is_open = f->descriptor >= 0;
    if (f->is_open)
        unlink(path);
    else
        error_set_system(err, "make it", errno);
    return f->is_open;
}

bool file_write(const file *f, const void *from, uint64_t offset, size_t size, infer_error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t put =
            pwrite(f->descriptor, (const char *)from + done, size - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR) {
            error_set_system(err, "write to it", errno);
            return false;
        }
        if (put > 0) done += (size_t)put;
    }
    return true;
}

// Linux cuts each request down to the disk's read-ahead window, which may be as small as this.
void file_read_ahead(const file *f, uint64_t offset, uint64_t size) {
#ifdef POSIX_FADV_WILLNEED
    enum { WINDOW = 128 << 10 };
    for (uint64_t at = 0; f->is_open && at < size; at += WINDOW)
        posix_fadvise(f->descriptor, (off_t)(offset + at), (off_t)min_u64(WINDOW, size - at),
                      POSIX_FADV_WILLNEED);
#else
    (void)f, (void)offset, (void)size;
#endif
}

void file_forget(const file *f, uint64_t offset, uint64_t size) {
#ifdef POSIX_FADV_DONTNEED
    if (f->is_open) posix_fadvise(f->descriptor, (off_t)offset, (off_t)size, POSIX_FADV_DONTNEED);
#else
    (void)f, (void)offset, (void)size;
#endif
}

void file_close(file *f) {
    if (f->is_mapped) munmap((void *)f->memory, (size_t)f->size);
    if (f->is_open) close(f->descriptor);
    *f = (file){.name = f->name, .size = f->size};
}
