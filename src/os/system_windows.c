// system_windows.c: system.h on Windows 10 and later.
//
// Every file is opened with all three kinds of sharing, so that others may rename or remove it as
// on POSIX. Its I/O is overlapped, since Windows would otherwise serve one thread at a time.
#include "os/machine.h"
#include "os/win32.h"

#ifdef _WIN32
#include <wchar.h>

// ---- Errors

// The C library has no words for the errors of sockets. Those without words here are strerror's.
static const struct {
    DWORD code;
    int number;
    const char *description;
} windows_errors[] = {
    {ERROR_FILE_NOT_FOUND, ENOENT, NULL},
    {ERROR_PATH_NOT_FOUND, ENOENT, NULL},
    {ERROR_DIRECTORY, ENOTDIR, NULL},
    {ERROR_ACCESS_DENIED, EACCES, NULL},
    {ERROR_FILE_EXISTS, EEXIST, NULL},
    {ERROR_ALREADY_EXISTS, EEXIST, NULL},
    {ERROR_DISK_FULL, ENOSPC, NULL},
    {ERROR_FILENAME_EXCED_RANGE, ENAMETOOLONG, "File name too long"},
    {ERROR_NO_UNICODE_TRANSLATION, EILSEQ, "The path is not UTF-8"},
    {WSAEWOULDBLOCK, EAGAIN, NULL},
    {WSAEADDRINUSE, EADDRINUSE, "Address already in use"},
    {WSAECONNREFUSED, ECONNREFUSED, "Connection refused"},
    {WSAECONNRESET, ECONNRESET, "Connection reset by peer"},
    {WSAETIMEDOUT, ETIMEDOUT, "Connection timed out"},
};

int windows_error(DWORD code) {
    for (int i = 0; i < COUNT_OF(windows_errors); i++)
        if (windows_errors[i].code == code) return windows_errors[i].number;
    return code > 0 && code <= INT_MAX ? -(int)code : EIO;
}

// Writes the system's own sentence for a code, in the user's language, or else the code.
static void windows_describe(char *description, int capacity, DWORD code) {
    const DWORD flags =
        FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
    wchar_t wide[256];
    DWORD size = FormatMessageW(flags, NULL, code, 0, wide, COUNT_OF(wide), NULL);
    while (size > 0 && wcschr(L" .\r\n", wide[size - 1])) size--;
    wide[size] = 0;
    if (!size || !WideCharToMultiByte(CP_UTF8, 0, wide, -1, description, capacity, NULL, NULL))
        snprintf(description, (size_t)capacity, "Windows error %lu", code);
}

void error_set_system(infer_error *err, const char *action, int number) {
    char buffer[512];
    const char *description = buffer;
    if (number < 0)
        windows_describe(buffer, sizeof buffer, (DWORD)-number);
    else
        strerror_s(buffer, sizeof buffer, number);
    for (int i = 0; i < COUNT_OF(windows_errors); i++)
        if (windows_errors[i].number == number && windows_errors[i].description)
            description = windows_errors[i].description;
    error_set(err, INFER_ERROR_SYSTEM, "cannot %s: %s", action, description);
}

// ---- Paths

typedef struct windows_path {
    wchar_t text[SYSTEM_PATH_BYTES + 16]; // with room for a prefix, and for \* after it
} windows_path;

// Converts a path to UTF-16 and makes it absolute. A long one gets the prefix \\?\, which lifts the
// limit of MAX_PATH.
static int windows_widen(windows_path *wide, const char *path) {
    enum { LONGEST_PLAIN = MAX_PATH - 13 }; // a folder must leave room for an 8.3 name
    wchar_t given[SYSTEM_PATH_BYTES], *full = wide->text;
    if (!*path) return ENOENT;
    if (strlen(path) >= SYSTEM_PATH_BYTES) return ENAMETOOLONG;
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, given, SYSTEM_PATH_BYTES))
        return EILSEQ;
    const DWORD size = GetFullPathNameW(given, SYSTEM_PATH_BYTES, full, NULL);
    if (size == 0) return windows_outcome(false);
    if (size >= SYSTEM_PATH_BYTES) return ENAMETOOLONG;
    const bool is_remote = full[0] == L'\\'; // \\server\share, unless it has a prefix already
    if (size <= LONGEST_PLAIN || (is_remote && (full[2] == L'?' || full[2] == L'.'))) return 0;
    const wchar_t *prefix = is_remote ? L"\\\\?\\UNC" : L"\\\\?\\";
    wmemmove(full + wcslen(prefix), full + is_remote, size + 1 - is_remote);
    wmemcpy(full, prefix, wcslen(prefix));
    return 0;
}

// ---- Files

static int windows_open(system_handle *h, const char *path, DWORD rights, DWORD how, DWORD flags) {
    const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    windows_path wide;
    const int number = windows_widen(&wide, path);
    *h = SYSTEM_NO_HANDLE;
    if (number) return number;
    *h = (system_handle)CreateFileW(wide.text, rights, sharing, NULL, how,
                                    flags | FILE_FLAG_OVERLAPPED, NULL);
    return windows_outcome(*h != SYSTEM_NO_HANDLE);
}

// Backup semantics let a folder be opened too.
static int windows_open_existing(system_handle *h, const char *path, DWORD rights) {
    return windows_open(h, path, rights, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
}

int system_open(system_handle *h, const char *path, bool is_for_writing) {
    return windows_open_existing(h, path, is_for_writing ? GENERIC_WRITE : GENERIC_READ);
}

int system_create(system_handle *h, char *path, bool is_temporary) {
    enum { N_LETTERS = 6, MAX_TRIES = 100 };
    const DWORD flags = is_temporary ? FILE_FLAG_DELETE_ON_CLOSE : 0;
    char *letters = path + strlen(path) - N_LETTERS;
    int number = EEXIST;
    *h = SYSTEM_NO_HANDLE;
    for (int tries = 0; tries < MAX_TRIES && number == EEXIST; tries++) {
        uint8_t noise[N_LETTERS];
        if (!machine_random(noise, sizeof noise, NULL)) return EIO;
        for (int i = 0; i < N_LETTERS; i++) letters[i] = (char)('a' + noise[i] % 26);
        number = windows_open(h, path, GENERIC_READ | GENERIC_WRITE, CREATE_NEW, flags);
    }
    // Since Windows 10 version 1903, NTFS takes the name away at once.
    if (!number && is_temporary) system_remove(path);
    return number;
}

void system_close(system_handle h) { CloseHandle((HANDLE)h); }

// Windows counts ticks of 100 ns from 1601.
static const uint64_t windows_ticks_to_1970 = 116444736000000000;

static uint64_t windows_nanoseconds(LARGE_INTEGER ticks) {
    return ((uint64_t)ticks.QuadPart - windows_ticks_to_1970) * 100;
}

int system_describe(system_handle h, system_status *status) {
    BY_HANDLE_FILE_INFORMATION identity;
    FILE_STANDARD_INFO standard;
    FILE_BASIC_INFO times;
    *status = (system_status){0};
    if (GetFileType((HANDLE)h) != FILE_TYPE_DISK) return 0; // a pipe or a device
    if (!GetFileInformationByHandle((HANDLE)h, &identity) ||
        !GetFileInformationByHandleEx((HANDLE)h, FileStandardInfo, &standard, sizeof standard) ||
        !GetFileInformationByHandleEx((HANDLE)h, FileBasicInfo, &times, sizeof times))
        return windows_outcome(false);
    if (times.ChangeTime.QuadPart == 0) times.ChangeTime = times.LastWriteTime; // as on FAT
    *status = (system_status){
        .is_regular = !standard.Directory,
        .is_folder = standard.Directory,
        .has_name = standard.NumberOfLinks > 0 && !standard.DeletePending,
        .id = (uint64_t)(identity.nFileIndexHigh ^ identity.dwVolumeSerialNumber) << 32 |
              identity.nFileIndexLow,
        .size = (uint64_t)standard.EndOfFile.QuadPart,
        .modified = windows_nanoseconds(times.LastWriteTime),
        .touched = windows_nanoseconds(times.ChangeTime),
    };
    return 0;
}

int system_describe_path(const char *path, system_status *status) {
    system_handle h;
    *status = (system_status){0};
    int number = windows_open_existing(&h, path, FILE_READ_ATTRIBUTES);
    if (number) return number;
    number = system_describe(h, status);
    system_close(h);
    return number;
}

// Each request has an event of its own, since other threads have requests on the same file.
static bool windows_begin(OVERLAPPED *request, uint64_t offset) {
    *request = (OVERLAPPED){.Offset = (DWORD)offset,
                            .OffsetHigh = (DWORD)(offset >> 32),
                            .hEvent = CreateEventW(NULL, TRUE, FALSE, NULL)};
    return request->hEvent != NULL;
}

// Waits for a request, whose call returned `is_done`, and gives the bytes that it moved.
static int windows_finish(system_handle h, OVERLAPPED *request, bool is_done, size_t *size) {
    DWORD n_moved = 0;
    const bool ok = (is_done || GetLastError() == ERROR_IO_PENDING) &&
                    GetOverlappedResult((HANDLE)h, request, &n_moved, TRUE);
    const int number = windows_outcome(ok || GetLastError() == ERROR_HANDLE_EOF);
    if (request->hEvent) CloseHandle(request->hEvent);
    *size = n_moved;
    return number;
}

int system_read(system_handle h, void *to, uint64_t offset, size_t *size) {
    OVERLAPPED request;
    const bool is_done =
        windows_begin(&request, offset) && ReadFile((HANDLE)h, to, (DWORD)*size, NULL, &request);
    return windows_finish(h, &request, is_done, size);
}

int system_write(system_handle h, const void *from, uint64_t offset, size_t *size) {
    OVERLAPPED request;
    const bool is_done =
        windows_begin(&request, offset) && WriteFile((HANDLE)h, from, (DWORD)*size, NULL, &request);
    return windows_finish(h, &request, is_done, size);
}

int system_resize(system_handle h, uint64_t size) {
    FILE_END_OF_FILE_INFO end = {.EndOfFile.QuadPart = (LONGLONG)size};
    return windows_outcome(
        SetFileInformationByHandle((HANDLE)h, FileEndOfFileInfo, &end, sizeof end));
}

int system_sync(system_handle h) { return windows_outcome(FlushFileBuffers((HANDLE)h)); }

// A lock on Windows keeps others from reading its range, so it is on a byte that no file reaches.
bool system_lock(system_handle h, bool waits) {
    const DWORD flags = LOCKFILE_EXCLUSIVE_LOCK | (waits ? 0 : LOCKFILE_FAIL_IMMEDIATELY);
    OVERLAPPED request;
    const bool is_done = windows_begin(&request, UINT64_C(1) << 62) &&
                         LockFileEx((HANDLE)h, flags, 0, 1, 0, &request);
    return windows_finish(h, &request, is_done, &(size_t){0}) == 0;
}

int system_map(system_handle h, uint64_t size, const uint8_t **memory) {
    HANDLE section = CreateFileMappingW((HANDLE)h, NULL, PAGE_READONLY, 0, 0, NULL);
    const void *view = section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, size) : NULL;
    const int number = windows_outcome(view != NULL);
    if (section) CloseHandle(section); // the view keeps it
    *memory = view;
    return number;
}

void system_unmap(const uint8_t *memory, uint64_t size) {
    (void)size;
    UnmapViewOfFile(memory);
}

void system_advise(system_handle h, uint64_t offset, uint64_t size, bool is_needed) {
    (void)h, (void)offset, (void)size, (void)is_needed;
}

// NTFS can replace a file that is open, which MoveFileEx never asks it to.
static bool windows_rename_over_open_file(const char *from, const windows_path *to) {
    union {
        FILE_RENAME_INFO info;
        char bytes[sizeof(FILE_RENAME_INFO) + sizeof *to];
    } request = {
        .info = {.Flags = FILE_RENAME_FLAG_REPLACE_IF_EXISTS | FILE_RENAME_FLAG_POSIX_SEMANTICS,
                 .FileNameLength = (DWORD)(wcslen(to->text) * sizeof(wchar_t))}};
    memcpy(request.bytes + offsetof(FILE_RENAME_INFO, FileName), to, sizeof *to);
    system_handle h;
    if (windows_open_existing(&h, from, DELETE)) return false;
    bool ok = SetFileInformationByHandle((HANDLE)h, FileRenameInfoEx, &request, sizeof request);
    system_close(h);
    return ok;
}

int system_rename(const char *from, const char *to) {
    windows_path wide_from, wide_to;
    int number = windows_widen(&wide_from, from);
    if (!number) number = windows_widen(&wide_to, to);
    if (number) return number;
    number = windows_outcome(MoveFileExW(wide_from.text, wide_to.text, MOVEFILE_REPLACE_EXISTING));
    system_status target;
    if (number != EACCES || system_describe_path(to, &target)) return number;
    if (target.is_folder) return EISDIR;
    return windows_rename_over_open_file(from, &wide_to) ? 0 : number;
}

int system_remove(const char *path) {
    windows_path wide;
    const int number = windows_widen(&wide, path);
    return number ? number : windows_outcome(DeleteFileW(wide.text));
}

int system_set_time(const char *path, uint64_t modified) {
    const uint64_t ticks = modified / 100 + windows_ticks_to_1970;
    FILETIME when = {(DWORD)ticks, (DWORD)(ticks >> 32)};
    if (!modified) GetSystemTimePreciseAsFileTime(&when);
    system_handle h;
    int number = windows_open_existing(&h, path, FILE_WRITE_ATTRIBUTES);
    if (number) return number;
    number = windows_outcome(SetFileTime((HANDLE)h, NULL, &when, &when));
    system_close(h);
    return number;
}

// ---- Folders

int system_make_folder(const char *path) {
    windows_path wide;
    const int number = windows_widen(&wide, path);
    if (number || GetFileAttributesW(wide.text) != INVALID_FILE_ATTRIBUTES) return number;
    return windows_outcome(CreateDirectoryW(wide.text, NULL) ||
                           GetLastError() == ERROR_ALREADY_EXISTS);
}

int system_check_folder(const char *path) {
    system_handle h;
    system_status status;
    int number = windows_open_existing(&h, path, FILE_ADD_FILE);
    if (number) return number;
    number = system_describe(h, &status);
    system_close(h);
    return number || status.is_folder ? number : ENOTDIR;
}

// Gives the folder's path with a backslash at its end, and then `name`, of at most one letter.
static int windows_widen_folder(windows_path *wide, const char *path, const wchar_t *name) {
    const int number = windows_widen(wide, path);
    if (number) return number;
    if (wide->text[wcslen(wide->text) - 1] != L'\\') wcscat(wide->text, L"\\");
    wcscat(wide->text, name);
    return 0;
}

int system_measure_disk(const char *path, double *free_bytes, double *total_bytes) {
    windows_path wide;
    ULARGE_INTEGER left = {0}, total = {0};
    int number = windows_widen_folder(&wide, path, L"");
    if (!number) number = windows_outcome(GetDiskFreeSpaceExW(wide.text, &left, &total, NULL));
    *free_bytes = (double)left.QuadPart;
    *total_bytes = (double)total.QuadPart;
    return number;
}

// Windows cannot lock a folder, so the lock is a mutex with the folder's id in its name. It passes
// on if its holder dies.
bool folder_lock(locked_folder *f, const char *path) {
    system_status status;
    *f = (locked_folder){0};
    if (system_describe_path(path, &status) || !status.is_folder) return false;
    char name[64];
    snprintf(name, sizeof name, "Global\\infer-folder-%016" PRIx64, status.id);
    f->path = path;
    f->mutex = CreateMutexA(NULL, FALSE, name);
    if (f->mutex) WaitForSingleObject(f->mutex, INFINITE);
    return true;
}

const char *folder_next(locked_folder *f) {
    WIN32_FIND_DATAW found;
    if (f->listing) {
        if (!FindNextFileW(f->listing, &found)) return NULL;
    } else {
        windows_path pattern;
        if (windows_widen_folder(&pattern, f->path, L"*")) return NULL;
        HANDLE listing = FindFirstFileW(pattern.text, &found);
        if (listing == INVALID_HANDLE_VALUE) return NULL;
        f->listing = listing;
    }
    WideCharToMultiByte(CP_UTF8, 0, found.cFileName, -1, f->name, sizeof f->name, NULL, NULL);
    return f->name;
}

void folder_rewind(locked_folder *f) {
    if (f->listing) FindClose(f->listing);
    f->listing = NULL;
}

void folder_unlock(locked_folder *f) {
    folder_rewind(f);
    if (f->mutex) {
        ReleaseMutex(f->mutex);
        CloseHandle(f->mutex);
    }
    *f = (locked_folder){0};
}

// ---- Shared libraries

#ifdef INFER_VULKAN
// It looks beside the program and in System32, and never in the current folder.
system_function *system_load_function(const char *library, const char *name) {
    HMODULE loaded = LoadLibraryExA(library, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    if (!loaded) return NULL;
    system_function *function = (system_function *)GetProcAddress(loaded, name);
    if (function) system_keep_library(function);
    FreeLibrary(loaded);
    return function;
}

void system_keep_library(system_function *function) {
    const DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    GetModuleHandleExW(flags, (const wchar_t *)(void *)function, &(HMODULE){NULL});
}
#endif

#endif
