// platform.h: all that the CLI does differently on Linux, macOS and Windows. Each header below has
// a POSIX and a Windows source file, of which one compiles to nothing.
//
// Strings are UTF-8 on every system. On Windows, infer.manifest makes that the process's code page,
// so argv, getenv, opendir and the rest of the C library need no wrappers. A function that fails
// returns false, -1 or NULL, and sets errno.
#ifndef PLATFORM_H
#define PLATFORM_H

#include "platform/console.h"
#include "platform/files.h"
#include "platform/process.h"
#include "platform/sockets.h"
#include "platform/strings.h"

#endif
