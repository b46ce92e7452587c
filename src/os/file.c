// file.c: reads a file unless asked to map it, so one that shrinks is an error, not a SIGBUS.
#include "os/file.h"

#include "base/hash.h"
#include "os/thread.h"

// Hashes the inode, size and times of a file. A file system's clock moves in steps: milliseconds,
// or two seconds on FAT. A file that was changed within the current step can change again with the
// same times, so its revision also includes the present time and never repeats.
static uint64_t file_revision(const system_status *status) {
    const uint64_t now = thread_calendar_nanoseconds();
    uint64_t clock_step = status->touched % 1000000000 ? 20000000 : 2000000000;
    bool is_recent = now - status->touched < clock_step;
    const uint64_t facts[] = {status->id, status->size, status->modified, status->touched,
                              is_recent ? now : 0};
    return hash_checksum(0, facts, sizeof facts);
}

static bool file_check(int number, const char *action, infer_error *err) {
    if (number) error_set_system(err, action, number);
    return !number;
}

bool file_open(file *f, const char *path, infer_error *err) {
    *f = (file){.name = path};
    const int number = system_open(&f->descriptor, path, false);
    f->is_open = !number;
    f->is_missing = number == ENOENT;
    system_status status;
    if (!file_check(number, "open it", err) ||
        !file_check(system_describe(f->descriptor, &status), "open it", err))
        return false;
    if (!status.is_regular)
        return FAIL(err, INFER_ERROR_FORMAT, "it is %s, not a GGUF file",
                    status.is_folder ? "a folder" : "a pipe or a device");
    f->size = status.size;
    f->modified = status.modified;
    f->touched = status.touched;
    f->revision = file_revision(&status);
    return true;
}

bool file_has_changed(const file *f) {
    system_status now;
    return f->is_open && (system_describe(f->descriptor, &now) || now.modified != f->modified);
}

// Deleting a file, or renaming another over it, changes its ctime but not its bytes.
bool file_may_have_changed(const file *f) {
    system_status now;
    if (file_has_changed(f)) return true;
    if (!f->is_open || system_describe(f->descriptor, &now)) return false;
    return now.has_name && now.touched != f->touched;
}

bool file_map(file *f, infer_error *err) {
    if (f->memory) return true;
    f->is_mapped = file_check(system_map(f->descriptor, f->size, &f->memory), "map it", err);
    return f->is_mapped;
}

bool file_read(const file *f, void *to, uint64_t offset, size_t size, infer_error *err) {
    if (f->memory && !f->is_open) {
        memcpy(to, f->memory + offset, size);
        return true;
    }
    for (size_t done = 0; done < size;) {
        size_t n = (size_t)min_u64(size - done, SYSTEM_MAX_TRANSFER);
        const int number = system_read(f->descriptor, (char *)to + done, offset + done, &n);
        if (!file_check(number, "read it", err)) return false;
        if (n == 0) return FAIL(err, INFER_ERROR_SYSTEM, "it shrank while it was being read");
        done += n;
    }
    return true;
}

bool file_open_temporary(file *f, const char *folder, infer_error *err) {
    char path[SYSTEM_PATH_BYTES];
    bool fits = (size_t)snprintf(path, sizeof path, "%s/infer-XXXXXX", folder) < sizeof path;
    *f = (file){.name = folder};
    const int number = fits ? system_create(&f->descriptor, path, true) : ENAMETOOLONG;
    f->is_open = file_check(number, "make it", err);
    return f->is_open;
}

int file_write_all(system_handle h, const void *from, uint64_t offset, size_t size) {
    for (size_t done = 0; done < size;) {
        size_t n = (size_t)min_u64(size - done, SYSTEM_MAX_TRANSFER);
        const int number = system_write(h, (const char *)from + done, offset + done, &n);
        if (number) return number;
        done += n;
    }
    return 0;
}

bool file_write(const file *f, const void *from, uint64_t offset, size_t size, infer_error *err) {
    return file_check(file_write_all(f->descriptor, from, offset, size), "write to it", err);
}

void file_read_ahead(const file *f, uint64_t offset, uint64_t size) {
    if (f->is_open) system_advise(f->descriptor, offset, size, true);
}

void file_forget(const file *f, uint64_t offset, uint64_t size) {
    if (f->is_open) system_advise(f->descriptor, offset, size, false);
}

void file_close(file *f) {
    if (f->is_mapped) system_unmap(f->memory, f->size);
    if (f->is_open) system_close(f->descriptor);
    *f = (file){.name = f->name, .size = f->size};
}

const char *file_base_name(const char *path) {
    for (const char *slash; (slash = strpbrk(path, SYSTEM_SEPARATORS));) path = slash + 1;
    return path;
}
