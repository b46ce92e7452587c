// system.h: the calls on files, folders and shared libraries that differ between operating systems.
// system_posix.c and system_windows.c each define all of them.
//
// Paths are UTF-8 on Windows, and the system's own bytes elsewhere. A function that returns an int
// returns 0 or an error number: an errno value, or the negative of a Windows code that has none.
#ifndef INFER_SYSTEM_H
#define INFER_SYSTEM_H

#include "base/base.h"

#ifdef _WIN32
#ifndef __clang__
#error "on Windows, build infer with clang or zig cc: gcc misaligns AVX registers on the stack"
#endif
typedef intptr_t system_handle; // a HANDLE or a SOCKET
#define SYSTEM_SEPARATORS "/\\"
#else
typedef int system_handle;
#define SYSTEM_SEPARATORS "/"
#endif

// SYSTEM_MAX_TRANSFER is the most that one read or write may be asked to move.
enum { SYSTEM_NO_HANDLE = -1, SYSTEM_PATH_BYTES = 4096, SYSTEM_MAX_TRANSFER = 1 << 30 };

// Sets INFER_ERROR_SYSTEM with "cannot `action`: " and the description of an error number.
INFER_PRIVATE void error_set_system(infer_error *err, const char *action, int number);

// ---- Files. An open file may be renamed or removed, and no child process inherits it.

typedef struct system_status {
    bool is_regular, is_folder;
    bool has_name; // false once the file has been removed or replaced
    uint64_t id, size;
    uint64_t modified, touched; // mtime and ctime, in nanoseconds since 1970
} system_status;

INFER_PRIVATE int system_open(system_handle *h, const char *path, bool is_for_writing);

// Makes a new file to read and write, and replaces the XXXXXX that ends `path` to give it a name of
// its own. A temporary file is gone once it is closed, however the process ends.
INFER_PRIVATE int system_create(system_handle *h, char *path, bool is_temporary);
INFER_PRIVATE void system_close(system_handle h);

INFER_PRIVATE int system_describe(system_handle h, system_status *status);
INFER_PRIVATE int system_describe_path(const char *path, system_status *status);

// These may move fewer bytes than `*size`, which they update. A read moves none at the file's end.
// Several threads may call them at once.
INFER_PRIVATE int system_read(system_handle h, void *to, uint64_t offset, size_t *size);
INFER_PRIVATE int system_write(system_handle h, const void *from, uint64_t offset, size_t *size);

INFER_PRIVATE int system_resize(system_handle h, uint64_t size);
INFER_PRIVATE int system_sync(system_handle h);

// Takes an advisory lock until the file is closed. Without `waits`, returns false if it is taken.
INFER_PRIVATE bool system_lock(system_handle h, bool waits);

INFER_PRIVATE int system_map(system_handle h, uint64_t size, const uint8_t **memory);
INFER_PRIVATE void system_unmap(const uint8_t *memory, uint64_t size);

// Tells the page cache that a range will be needed soon, or not again. A system may ignore it.
INFER_PRIVATE void system_advise(system_handle h, uint64_t offset, uint64_t size, bool is_needed);

// Replaces any file at `to` in one step.
INFER_PRIVATE int system_rename(const char *from, const char *to);
INFER_PRIVATE int system_remove(const char *path);

// Sets a file's mtime, in nanoseconds since 1970. 0 means now.
INFER_PRIVATE int system_set_time(const char *path, uint64_t modified);

// ---- Folders

// Succeeds if the name exists already.
INFER_PRIVATE int system_make_folder(const char *path);

// Fails unless this process may make files in the folder.
INFER_PRIVATE int system_check_folder(const char *path);

// Gives the bytes of the folder's disk that this user may still write, and the size of that disk.
INFER_PRIVATE int system_measure_disk(const char *path, double *free_bytes, double *total_bytes);

// A folder that is open for listing. One thread of all processes has it at a time.
typedef struct locked_folder {
    const char *path; // NULL if it is not open
    void *listing;
#ifdef _WIN32
    void *mutex;
    char name[800]; // of the current entry
#endif
} locked_folder;

// Waits for the lock. `path` must last until folder_unlock, which the same thread must call.
INFER_PRIVATE bool folder_lock(locked_folder *f, const char *path);

// Returns the next name, which lasts until the following call, or NULL after the last.
INFER_PRIVATE const char *folder_next(locked_folder *f);
INFER_PRIVATE void folder_rewind(locked_folder *f);

// Does nothing if the folder is not open.
INFER_PRIVATE void folder_unlock(locked_folder *f);

// ---- Shared libraries

#ifdef INFER_VULKAN
#if defined(_WIN32)
#define SYSTEM_VULKAN_LOADER "vulkan-1.dll"
#elif defined(__APPLE__)
#define SYSTEM_VULKAN_LOADER "libvulkan.1.dylib"
#else
#define SYSTEM_VULKAN_LOADER "libvulkan.so.1"
#endif

typedef void system_function(void);

// Returns NULL if either is missing. The library stays loaded until the process ends.
INFER_PRIVATE system_function *system_load_function(const char *library, const char *name);

// Keeps the library that holds a function loaded until the process ends.
INFER_PRIVATE void system_keep_library(system_function *function);
#endif

#endif
