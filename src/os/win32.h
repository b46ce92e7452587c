// win32.h: Windows' own headers, for the files of this folder that call it. Their macros take many
// plain names, so this folder comes last in infer.c.
#ifndef INFER_WIN32_H
#define INFER_WIN32_H

#include "os/system.h"

#ifdef _WIN32
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#define GROUP WINSOCK_GROUP // Winsock has a type with the name of a constant of ours
#include <winsock2.h>
#include <ws2tcpip.h>
#undef GROUP

// Turns the result of GetLastError or WSAGetLastError into an error number as system.h has them.
INFER_PRIVATE int windows_error(DWORD code);

INFER_INLINE int windows_outcome(bool ok) { return ok ? 0 : windows_error(GetLastError()); }
#endif

#endif
