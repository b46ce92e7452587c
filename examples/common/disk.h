// disk.h: paths, folders and files that appear whole or not at all.
#ifndef DISK_H
#define DISK_H

#include "infer.h"

typedef struct disk_path {
    char text[4096];
} disk_path;

// `folder`/`name``suffix`. A path too long to hold comes back as one that the system refuses as too
// long, so the call that uses it reports the fault.
disk_path disk_join(const char *folder, const char *name, const char *suffix);

// `name` in infer's folders for this user. False if the environment names no such folder.
bool disk_cache_path(disk_path *path, const char *name);
bool disk_config_path(disk_path *path, const char *name);

// The size of a regular file, or -1.
int64_t disk_file_size(const char *path);

bool disk_is_gguf(const char *path);

bool disk_make_folders(const char *path, infer_error *error);

// Fails at once where writing `bytes` would fail later.
bool disk_require_space(const char *folder, uint64_t bytes, infer_error *error);

// A file that takes the place of `path` when it is committed, and vanishes otherwise.
typedef struct disk_draft {
    int fd;
    const char *path;
    disk_path folder, temporary;
    bool is_named;
} disk_draft;

// `size` is the room that it will need. Close it whether or not this succeeds.
bool disk_draft_open(disk_draft *draft, const char *path, uint64_t size, infer_error *error);
bool disk_draft_write(disk_draft *draft, const void *data, size_t size, infer_error *error);
bool disk_draft_commit(disk_draft *draft, infer_error *error);
void disk_draft_close(disk_draft *draft);

// A small file, by way of a draft.
bool disk_write_text(const char *path, const char *text, infer_error *error);

#endif
