// store.h: folders of our own, and files that appear in them whole or not at all.
#ifndef INFER_STORE_H
#define INFER_STORE_H

#include "base/base.h"

#include <dirent.h>

enum { STORE_PATH_BYTES = 4096, STORE_NAME_BYTES = 64 };

// Makes the folder and its parents, and fails if it cannot be written to. `action` is for that.
INFER_PRIVATE bool store_prepare(const char *folder, const char *action, infer_error *err);

// The disk is never filled: a twentieth of it stays free, or 4 GiB if that is less.
INFER_PRIVATE double store_free_bytes(const char *folder);

// Whether a name ends as those of files that are being written do, from `suffix` on.
INFER_PRIVATE bool store_is_partial(const char *suffix);

// A writer locks its file, so one that is not locked was left by a writer that died.
INFER_PRIVATE bool store_remove_if_abandoned(DIR *folder, const char *name);

// Failure is sticky until store_finish.
typedef struct store_writer {
    char path[STORE_PATH_BYTES], partial[STORE_PATH_BYTES + 32];
    int descriptor, failure; // an errno value
} store_writer;

INFER_PRIVATE void store_begin(store_writer *w, const char *path);
INFER_PRIVATE void store_append(store_writer *w, const void *data, size_t size);

// Gives the file its name and leaves it open, or else removes it. `action` is for the message.
INFER_PRIVATE bool store_finish(store_writer *w, bool keeps, const char *action, infer_error *err);

#endif
