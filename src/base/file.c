// file.c: reads with pread unless asked to map, so a file that shrinks is an error, not a SIGBUS.
#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t file_time(const struct stat *status) {
    return (uint64_t)status->st_mtim.tv_sec * 1000000000 + (uint64_t)status->st_mtim.tv_nsec;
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
    f->modified = file_time(&status);
    return true;
}

bool file_has_changed(const file *f) {
    struct stat now;
    return f->is_open && (fstat(f->descriptor, &now) != 0 || file_time(&now) != f->modified);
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
