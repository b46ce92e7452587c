// process_windows.c: process.h on Windows.
#define _CRT_RAND_S // NOLINT(bugprone-reserved-identifier): stdlib.h then declares rand_s
#include "platform/process.h"

#ifdef _WIN32
#include "platform/win32.h"

#include <fcntl.h>
#include <psapi.h>
#include <stdio.h>
#include <string.h>

bool win32_check(bool has_succeeded) {
    static const struct {
        DWORD code;
        int number;
    } errors[] = {
        {ERROR_FILE_NOT_FOUND, ENOENT},
        {ERROR_PATH_NOT_FOUND, ENOENT},
        {ERROR_INVALID_DRIVE, ENOENT},
        {ERROR_BAD_NETPATH, ENOENT},
        {ERROR_BAD_NET_NAME, ENOENT},
        {ERROR_DIRECTORY, ENOTDIR},
        {ERROR_INVALID_NAME, EINVAL},
        {ERROR_INVALID_PARAMETER, EINVAL},
        {ERROR_INVALID_HANDLE, EBADF},
        {ERROR_FILENAME_EXCED_RANGE, ENAMETOOLONG},
        {ERROR_ACCESS_DENIED, EACCES},
        {ERROR_WRITE_PROTECT, EROFS},
        {ERROR_SHARING_VIOLATION, EBUSY},
        {ERROR_LOCK_VIOLATION, EWOULDBLOCK},
        {ERROR_FILE_EXISTS, EEXIST},
        {ERROR_ALREADY_EXISTS, EEXIST},
        {ERROR_DISK_FULL, ENOSPC},
        {ERROR_HANDLE_DISK_FULL, ENOSPC},
        {ERROR_NOT_ENOUGH_MEMORY, ENOMEM},
        {ERROR_BROKEN_PIPE, EPIPE},
        {ERROR_OPERATION_ABORTED, EINTR},
        {WSAEWOULDBLOCK, EAGAIN},
        {WSAEACCES, EACCES},
        {WSAEMFILE, EMFILE},
        {WSAEADDRINUSE, EADDRINUSE},
        {WSAEADDRNOTAVAIL, EADDRNOTAVAIL},
        {WSAEAFNOSUPPORT, EAFNOSUPPORT},
    };
    if (has_succeeded) return true;
    const DWORD code = GetLastError();
    errno = EIO;
    for (size_t i = 0; i < ARRAYSIZE(errors); i++)
        if (errors[i].code == code) errno = errors[i].number;
    return false;
}

const char *platform_start(void) {
    // In another code page, arguments and paths would silently be other text.
    if (GetACP() != CP_UTF8)
        return "UTF-8 needs Windows 10 version 1903 or later, and infer.manifest in the program";
    // Text mode would change the line ends in results, and take Ctrl-Z for the end of a file.
    for (int fd = 0; fd < 3; fd++) _setmode(fd, O_BINARY);
    setvbuf(stderr, NULL, _IONBF, 0);
    win32_prepare_console();
    return WSAStartup(MAKEWORD(2, 2), &(WSADATA){0}) == 0 ? NULL : "cannot start Winsock";
}

bool platform_name(char *name, size_t room) {
    OSVERSIONINFOA version = {.dwOSVersionInfoSize = sizeof version};
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    const bool is_arm = system.wProcessorArchitecture == PROCESSOR_ARCHITECTURE_ARM64;
    return win32_check(GetVersionExA(&version)) &&
           snprintf(name, room, "Windows %lu.%lu.%lu, %s", version.dwMajorVersion,
                    version.dwMinorVersion, version.dwBuildNumber, is_arm ? "arm64" : "x86_64") > 0;
}

void platform_sleep(int milliseconds) { Sleep((DWORD)milliseconds); }

bool platform_random(void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) {
        unsigned number;
        if (rand_s(&number) != 0) return false;
        ((unsigned char *)bytes)[i] = (unsigned char)number;
    }
    return true;
}

bool platform_random_at_once(void *bytes, size_t size) { return platform_random(bytes, size); }

int platform_count_free_descriptors(int enough) { return enough; } // only memory limits sockets

// ---- Scheduling

bool platform_set_priority(int level) {
    static const DWORD classes[] = {BELOW_NORMAL_PRIORITY_CLASS, NORMAL_PRIORITY_CLASS,
                                    ABOVE_NORMAL_PRIORITY_CLASS, HIGH_PRIORITY_CLASS,
                                    REALTIME_PRIORITY_CLASS};
    return win32_check(SetPriorityClass(GetCurrentProcess(), classes[level + 1]));
}

// A process's mask covers one processor group, which has at most 64 CPUs.
bool platform_set_affinity(const uint64_t *words, size_t n_words) {
    DWORD_PTR own, all;
    if (!win32_check(GetProcessAffinityMask(GetCurrentProcess(), &own, &all))) return false;
    errno = ERANGE;
    for (size_t i = 1; i < n_words; i++)
        if (words[i]) return false;
    errno = EINVAL;
    return words[0] & all &&
           win32_check(SetProcessAffinityMask(GetCurrentProcess(), words[0] & all));
}

// ---- Memory

uint64_t platform_resident_bytes(void) {
    PROCESS_MEMORY_COUNTERS counters = {0};
    K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
    return counters.WorkingSetSize;
}

bool platform_lock_memory(void) {
    errno = ENOSYS;
    return false;
}

void platform_release_large_blocks(void) {} // Windows' heap does so already

char *platform_map_zeros(uint64_t size) {
    char *mapping = VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READONLY);
    return win32_check(mapping) ? mapping : NULL;
}

bool platform_make_writable(char *start, uint64_t size) {
    return !size || win32_check(VirtualProtect(start, size, PAGE_READWRITE, &(DWORD){0}));
}

void platform_unmap(const void *mapping, uint64_t size) {
    (void)size;
    VirtualFree((void *)mapping, 0, MEM_RELEASE);
}

// ---- Other programs

enum { PIPE_BYTES = 1 << 16, LINE_BYTES = 4096 };

// Only the PATH is searched. CreateProcess would look in the current folder first.
static bool find_program(const char *name, char *path) {
    const char *folders = getenv("PATH");
    const DWORD size =
        folders && *folders ? SearchPathA(folders, name, ".exe", LINE_BYTES, path, NULL) : 0;
    errno = ENOENT;
    return size > 0 && size < LINE_BYTES;
}

// A program splits its own command line, by rules of its own, so nothing that needs quotes is sent.
static bool join_arguments(char *const *arguments, char *line) {
    errno = EINVAL;
    for (size_t size = 0; *arguments; arguments++) {
        if (!**arguments || strpbrk(*arguments, " \t\n\"")) return false;
        size += (size_t)snprintf(line + size, LINE_BYTES - size, size ? " %s" : "%s", *arguments);
        if (size >= LINE_BYTES) return false;
    }
    return true;
}

// The input waits in the pipe before the program starts, so it must fit.
static bool fill_pipe(HANDLE pipe, const char *input, size_t size) {
    errno = EAGAIN;
    return size <= PIPE_BYTES &&
           win32_check(WriteFile(pipe, input, (DWORD)size, &(DWORD){0}, NULL));
}

// Returns the process, or NULL. It inherits the three streams, and no other handle.
static HANDLE spawn(char *const *arguments, HANDLE streams[3]) {
    char path[LINE_BYTES], line[LINE_BYTES];
    if (!find_program(arguments[0], path) || !join_arguments(arguments, line)) return NULL;
    _Alignas(void *) char attributes[256];
    STARTUPINFOEXA startup = {{.cb = sizeof startup,
                               .dwFlags = STARTF_USESTDHANDLES,
                               .hStdInput = streams[0],
                               .hStdOutput = streams[1],
                               .hStdError = streams[2]},
                              (LPPROC_THREAD_ATTRIBUTE_LIST)attributes};
    if (!win32_check(InitializeProcThreadAttributeList(startup.lpAttributeList, 1, 0,
                                                       &(SIZE_T){sizeof attributes})))
        return NULL;
    for (int i = 0; i < 3; i++)
        SetHandleInformation(streams[i], HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
    PROCESS_INFORMATION started;
    const bool ok = win32_check(
        UpdateProcThreadAttribute(startup.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST,
                                  streams, 3 * sizeof *streams, NULL, NULL) &&
        CreateProcessA(path, line, NULL, NULL, TRUE, EXTENDED_STARTUPINFO_PRESENT, NULL, NULL,
                       &startup.StartupInfo, &started));
    DeleteProcThreadAttributeList(startup.lpAttributeList);
    if (!ok) return NULL;
    CloseHandle(started.hThread);
    return started.hProcess;
}

// Opens a pipe that the program writes. Returns this process's end, or -1.
static int open_output(HANDLE *theirs) {
    HANDLE ours;
    if (!win32_check(CreatePipe(&ours, theirs, NULL, PIPE_BYTES))) return -1;
    return win32_descriptor(ours, O_RDONLY);
}

bool platform_run(platform_child *child, char *const *arguments, const char *input, size_t size) {
    HANDLE theirs[3] = {0}, feed = NULL;
    const int output = open_output(&theirs[1]), errors = open_output(&theirs[2]);
    const bool is_ready = output >= 0 && errors >= 0 &&
                          win32_check(CreatePipe(&theirs[0], &feed, NULL, PIPE_BYTES)) &&
                          fill_pipe(feed, input, size);
    HANDLE process = is_ready ? spawn(arguments, theirs) : NULL;
    if (feed) CloseHandle(feed);
    for (int i = 0; i < 3; i++)
        if (theirs[i]) CloseHandle(theirs[i]);
    *child = (platform_child){(intptr_t)process, output, errors};
    if (process) return true;
    if (output >= 0) close(output);
    if (errors >= 0) close(errors);
    *child = (platform_child){0, -1, -1};
    return false;
}

void platform_kill(const platform_child *child) { TerminateProcess((HANDLE)child->id, (UINT)-1); }

int platform_wait(platform_child *child) {
    HANDLE process = (HANDLE)child->id;
    DWORD status = (DWORD)-1;
    WaitForSingleObject(process, INFINITE);
    GetExitCodeProcess(process, &status);
    CloseHandle(process);
    child->id = 0;
    return (int)status;
}
#endif
