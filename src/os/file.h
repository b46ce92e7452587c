// file.h: bytes to read, from a path or from the caller's memory, and temporary files.
#ifndef INFER_FILE_H
#define INFER_FILE_H

#include "os/system.h"

typedef struct file {
    const char *name; // for messages
    uint64_t size;
    uint64_t modified;     // mtime in nanoseconds, when the file was opened
    uint64_t touched;      // ctime, which unlike mtime no program can set
    uint64_t revision;     // differs after any write to the file, and between copies; 0 for memory
    const uint8_t *memory; // the caller's bytes, or the mapping; else NULL
    system_handle descriptor;
    bool is_open, is_mapped;
    bool is_missing; // file_open failed because there is no such file
} file;

// `path` must outlive the file. Error messages do not name the file: the caller adds the name.
INFER_PRIVATE bool file_open(file *f, const char *path, infer_error *err);
INFER_PRIVATE bool file_map(file *f, infer_error *err);

// Returns whether the file's mtime has changed since it was opened.
INFER_PRIVATE bool file_has_changed(const file *f);

// Like file_has_changed, but also true after a change that may have hidden a write, such as setting
// the mtime back.
INFER_PRIVATE bool file_may_have_changed(const file *f);

// The range must lie within the file. Safe from several threads.
INFER_PRIVATE bool file_read(const file *f, void *to, uint64_t offset, size_t size,
                             infer_error *err);

// Makes a file with no name, which is gone once it is closed.
INFER_PRIVATE bool file_open_temporary(file *f, const char *folder, infer_error *err);

// The file must be open for writing.
INFER_PRIVATE bool file_write(const file *f, const void *from, uint64_t offset, size_t size,
                              infer_error *err);

// Like file_write, but returns 0 or an error number.
INFER_PRIVATE int file_write_all(system_handle h, const void *from, uint64_t offset, size_t size);

// Has the system start to read a range of the file into the page cache.
INFER_PRIVATE void file_read_ahead(const file *f, uint64_t offset, uint64_t size);

// Lets the system drop a range of the file from the page cache.
INFER_PRIVATE void file_forget(const file *f, uint64_t offset, uint64_t size);
INFER_PRIVATE void file_close(file *f);

// Returns the part of a path after its folders.
INFER_PRIVATE const char *file_base_name(const char *path);

#endif
