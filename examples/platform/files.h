// files.h: paths and files. A descriptor is the C library's, so read, write and close take it.
#ifndef PLATFORM_FILES_H
#define PLATFORM_FILES_H

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

// ---- Paths. '/' separates folders on every system.

#ifdef _WIN32
#define PLATFORM_SEPARATORS "/\\:"     // what may come before a file's name in a path
#define PLATFORM_PROGRAM_ENDING ".exe" // of a program's file name
#define PLATFORM_HOME "USERPROFILE"    // the variable that names the user's folder
#define PLATFORM_CACHE "LOCALAPPDATA"  // a variable, and the folder for caches under it
#define PLATFORM_CACHE_FOLDER ""
#define PLATFORM_CONFIG "APPDATA" // the same for settings
#define PLATFORM_CONFIG_FOLDER ""
#define O_NONBLOCK 0 // opening a file never waits here
#else
#define PLATFORM_SEPARATORS "/"
#define PLATFORM_PROGRAM_ENDING ""
#define PLATFORM_HOME "HOME"
#define PLATFORM_CACHE "HOME"
#define PLATFORM_CACHE_FOLDER ".cache/"
#define PLATFORM_CONFIG "HOME"
#define PLATFORM_CONFIG_FOLDER ".config/"
#endif

// The size of the start of a path that no program can create, such as "/", "C:\" or
// "\\server\share\".
size_t platform_root_size(const char *path);

// The absolute path of an existing file, with no links and with '/'. The caller frees it.
char *platform_real_path(const char *path);

// A folder on disk for temporary files, where TMPDIR names none.
const char *platform_temporary_folder(void);

// ---- What is at a path

typedef enum platform_kind { ENTRY_FILE, ENTRY_FOLDER, ENTRY_LINK, ENTRY_OTHER } platform_kind;

typedef struct platform_status {
    platform_kind kind;
    int64_t size;
    uint64_t device, index;            // together they identify the file
    struct timespec modified, changed; // mtime and ctime
} platform_status;

// These are stat, lstat and fstat.
bool platform_describe(const char *path, platform_status *status);
bool platform_describe_link(const char *path, platform_status *status);
bool platform_describe_open(int fd, platform_status *status);

// Writes where a symbolic link leads, with '/'.
bool platform_read_link(const char *path, char *target, size_t room);

// Fails if the file system does not report its size.
bool platform_free_bytes(const char *folder, uint64_t *bytes);

// ---- Names

bool platform_make_folder(const char *path);

// Replaces `to` atomically. Either file may be open.
bool platform_rename(const char *from, const char *to);

// These give a file a second name, which must be new. Windows lets few users make symbolic links,
// so there both links are hard.
bool platform_link(const char *existing, const char *path);
bool platform_link_symbolic(const char *existing, const char *path);

// ---- Open files. Other programs do not inherit them.

// Takes the flags of open(2) that Windows has too, and O_NONBLOCK.
int platform_open(const char *path, int flags);

// These create a file that only this user can read, and replace the XXXXXX that `path` ends in. A
// temporary file is gone once it is closed.
int platform_create_private(char *path);
int platform_create_temporary(char *path);
void platform_make_private(const char *path);

// Writes a path by which this process can open a temporary file again.
bool platform_path_of(int fd, char *path, size_t room);

// Creates a file with no name, for writing, and names it later. Only Linux can.
int platform_create_unnamed(const char *folder);
bool platform_give_name(int fd, const char *path);

// These are pread and pwrite, except that they may move the file's position.
ssize_t platform_read_at(int fd, void *bytes, size_t size, uint64_t offset);
ssize_t platform_write_at(int fd, const void *bytes, size_t size, uint64_t offset);

bool platform_resize(int fd, uint64_t size);
bool platform_sync(int fd);
bool platform_copy_times(int from, int to);

// Locks a file until it is closed. Without `waits`, a file that is locked gives EWOULDBLOCK.
bool platform_lock(int fd, bool waits);

#endif
