// file.h: read-only bytes, from a path or from the caller's memory.
#ifndef INFER_FILE_H
#define INFER_FILE_H

#include "base/base.h"

typedef struct file {
    const char *name; // for messages
    uint64_t size;
    uint64_t modified;     // in nanoseconds, when it was opened
    const uint8_t *memory; // the caller's bytes, or the mapping; else NULL
    int descriptor;
    bool is_open, is_mapped;
    bool is_missing; // why it failed to open
} file;

// `path` must outlive the file. Messages leave the file's name to the caller.
INFER_PRIVATE bool file_open(file *f, const char *path, infer_error *err);
INFER_PRIVATE bool file_map(file *f, infer_error *err);

INFER_PRIVATE bool file_has_changed(const file *f);

// The range must lie within the file. Safe from several threads.
INFER_PRIVATE bool file_read(const file *f, void *to, uint64_t offset, size_t size,
                             infer_error *err);

// Lets the system drop its cached copy of a range.
INFER_PRIVATE void file_forget(const file *f, uint64_t offset, uint64_t size);
INFER_PRIVATE void file_close(file *f);

#endif
