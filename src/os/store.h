// store.h: the library's cache folders, and atomic writes of the files in them.
#ifndef INFER_STORE_H
#define INFER_STORE_H

#include "os/system.h"

enum { STORE_PATH_BYTES = SYSTEM_PATH_BYTES, STORE_NAME_BYTES = 64 };

// Makes the folder and its parents, and fails if the folder cannot be written to. The message is
// then "cannot `action`".
INFER_PRIVATE bool store_prepare(const char *folder, const char *action, infer_error *err);

// Returns the bytes that may still be written to the folder's disk, which leaves a twentieth of the
// disk free, or 4 GiB if that is less.
INFER_PRIVATE double store_free_bytes(const char *folder);

// Returns whether `suffix`, the end of a file's name, marks a file that is still being written.
INFER_PRIVATE bool store_is_partial(const char *suffix);

// Gives the path of a file in the folder, or "" if that is too long.
INFER_PRIVATE void store_join(char path[STORE_PATH_BYTES], const locked_folder *folder,
                              const char *name);

// Removes a partial file that is not locked, which means that its writer died. Returns whether it
// did.
INFER_PRIVATE bool store_remove_if_abandoned(const locked_folder *folder, const char *name);

// Writes one file. After a failure, later calls do nothing and store_finish reports the error.
typedef struct store_writer {
    char path[STORE_PATH_BYTES], partial[STORE_PATH_BYTES + 32];
    system_handle descriptor;
    uint64_t size; // of what has been appended
    int failure;   // an error number, or 0
} store_writer;

INFER_PRIVATE void store_begin(store_writer *w, const char *path);
INFER_PRIVATE void store_append(store_writer *w, const void *data, size_t size);

// If `keeps` is set and nothing failed, renames the file to its path, leaves it open and returns
// true. Otherwise removes the file. A failure's message is "cannot `action`".
INFER_PRIVATE bool store_finish(store_writer *w, bool keeps, const char *action, infer_error *err);

#endif
