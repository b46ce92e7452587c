// win32.h: what the Windows files of this folder share.
#ifndef PLATFORM_WIN32_H
#define PLATFORM_WIN32_H

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <winsock2.h>

#include <errno.h>
#include <io.h>
#include <stdbool.h>
#include <windows.h>

// Returns whether a call of Windows succeeded, and sets errno from its error if it did not.
bool win32_check(bool has_succeeded);

static inline HANDLE win32_handle(int fd) { return (HANDLE)_get_osfhandle(fd); }

// Makes a descriptor that owns the handle. After a failure the handle is closed.
int win32_descriptor(HANDLE handle, int flags);

// Sets the console to UTF-8 and escape sequences, until the process ends.
void win32_prepare_console(void);
#endif

#endif
