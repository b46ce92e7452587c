// file.h: bytes to read, from a path or from the caller's memory, and temporary files.
#ifndef INFER_FILE_H
#define INFER_FILE_H

#include "base/base.h"

typedef struct file {
    const char *name; // for messages
    uint64_t size;
    uint64_t modified;     // the time of its last write, in nanoseconds, when it was opened
    uint64_t touched;      // the time of its last change of any kind, which no program can set
    uint64_t revision;     // differs after any write to the file, and between copies; 0 for memory
    const uint8_t *memory; // the caller's bytes, or the mapping; else NULL
    int descriptor;
    bool is_open, is_mapped;
    bool is_missing; // why it failed to open
} file;

// `path` must outlive the file. Messages leave the file's name to the caller.
INFER_PRIVATE bool file_open(file *f, const char *path, infer_error *err);
INFER_PRIVATE bool file_map(file *f, infer_error *err);

// Whether it has been written to since it was opened.
INFER_PRIVATE bool file_has_changed(const file *f);

// The same, but also true after a change that may have hidden a write, such as setting its time.
INFER_PRIVATE bool file_may_have_changed(const file *f);

// The range must lie within the file. Safe from several threads.
INFER_PRIVATE bool file_read(const file *f, void *to, uint64_t offset, size_t size,
                             infer_error *err);

// Makes a file with no name, which is gone once it is closed.
INFER_PRIVATE bool file_open_temporary(file *f, const char *folder, infer_error *err);

// The file must be open for writing.
INFER_PRIVATE bool file_write(const file *f, const void *from, uint64_t offset, size_t size,
                              infer_error *err);

// Lets the system drop its cached copy of a range.
INFER_PRIVATE void file_forget(const file *f, uint64_t offset, uint64_t size);
INFER_PRIVATE void file_close(file *f);

#endif
