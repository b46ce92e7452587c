// disk.h: paths, folders and files that appear whole or not at all.
#ifndef DISK_H
#define DISK_H

#include "common/json.h"

typedef struct disk_path {
    char text[4096];
} disk_path;

// Returns folder/name followed by the suffix. A path that does not fit is replaced by one that the
// system refuses as too long, so the call that uses it reports the error.
disk_path disk_join(const char *folder, const char *name, const char *suffix);

// Replaces a leading "~/" by the user's folder, as a shell would have.
disk_path disk_expand_home(const char *path);

// The end of a path, after its last folder.
const char *disk_base_name(const char *path);

// $TMPDIR, or else the system's folder on disk for temporary files.
const char *disk_temporary_folder(void);

// These give the path of `name` in this user's cache or configuration folder for infer. They return
// false if the environment names no such folder.
bool disk_cache_path(disk_path *path, const char *name);
bool disk_config_path(disk_path *path, const char *name);

// The size of a regular file, or -1.
int64_t disk_file_size(const char *path);

bool disk_is_gguf(const char *path);

// Whether both paths lead to one regular file.
bool disk_is_same_file(const char *a, const char *b);

bool disk_make_folders(const char *path, infer_error *error);

// Fails if the folder's disk has fewer than `bytes` free.
bool disk_require_space(const char *folder, uint64_t bytes, infer_error *error);

// Opens a file with no name, which is gone once it is closed, in disk_temporary_folder. `size`
// is the disk space that it will need. Returns its descriptor, or -1.
int disk_open_temporary(uint64_t size, infer_error *error);

// A file that is written atomically: what is written to `fd` replaces `path` when it is committed,
// and is deleted otherwise.
typedef struct disk_atomic {
    int fd;
    const char *path;
    disk_path folder, temporary;
    bool is_named; // the file exists under the name `temporary`
} disk_atomic;

// `size` is the disk space that the file will need. Close the file whether or not this succeeds.
bool disk_atomic_open(disk_atomic *file, const char *path, uint64_t size, infer_error *error);
bool disk_atomic_commit(disk_atomic *file, infer_error *error);
void disk_atomic_close(disk_atomic *file);

// Writes a small file atomically.
bool disk_write_text(const char *path, const char *text, infer_error *error);

// Appends all that is left of a file or pipe, and fails if that is more than `limit` bytes.
// `name` is for messages.
bool buffer_read(buffer *b, int fd, const char *name, size_t limit, infer_error *error);
bool buffer_read_file(buffer *b, const char *path, size_t limit, infer_error *error);

// Reads a file of at most `limit` bytes into an empty buffer, and decodes it as TEXT_PROSE.
bool text_read_file(buffer *text, const char *path, size_t limit, infer_error *error);
json *json_parse_file(const char *path, infer_error *error);

// Like write(2), but repeats until every byte is written. Sets errno on failure.
bool write_fully(int fd, const void *data, size_t size);

// The same for pwrite(2).
bool write_at(int fd, const void *data, size_t size, uint64_t offset);

// Reads exactly `size` bytes. `name` is for messages.
bool read_at(int fd, const char *name, uint64_t offset, void *bytes, size_t size,
             infer_error *error);

#endif
