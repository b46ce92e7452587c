// files_windows.c: files.h on Windows. Files are opened with every kind of sharing, so that they
// can be renamed and removed while they are open, as on POSIX.
#include "platform/files.h"

#ifdef _WIN32
#include "platform/process.h"
#include "platform/win32.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATH_BYTES = 4096, SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE };

// ---- Handles

int win32_descriptor(HANDLE handle, int flags) {
    if (!win32_check(handle != INVALID_HANDLE_VALUE)) return -1;
    const int fd = _open_osfhandle((intptr_t)handle, flags | O_NOINHERIT);
    if (fd < 0) CloseHandle(handle);
    return fd;
}

// Opens a file or a folder, for its attributes and whatever else `rights` names.
static HANDLE open_existing(const char *path, DWORD rights, DWORD flags) {
    HANDLE handle = CreateFileA(path, rights | FILE_READ_ATTRIBUTES, SHARE_ALL, NULL, OPEN_EXISTING,
                                flags | FILE_FLAG_BACKUP_SEMANTICS, NULL);
    return win32_check(handle != INVALID_HANDLE_VALUE) ? handle : NULL;
}

// ---- Paths

static bool is_slash(char c) { return c == '/' || c == '\\'; }

size_t platform_root_size(const char *path) {
    size_t size = path[0] && path[1] == ':' ? 2 : 0;
    if (is_slash(path[0]) && is_slash(path[1])) {
        size = 2 + strcspn(path + 2, "/\\");
        if (path[size]) size += 1 + strcspn(path + size + 1, "/\\");
    }
    return size + is_slash(path[size]);
}

// Windows answers with \\?\C:\name, or \\?\UNC\server\share\name.
static bool find_path(HANDLE handle, char *path, size_t room) {
    static const char local[] = "//?/", remote[] = "//?/UNC/";
    char found[PATH_BYTES];
    const DWORD size = GetFinalPathNameByHandleA(handle, found, sizeof found, 0);
    if (!win32_check(size > 0)) return false;
    errno = ENAMETOOLONG;
    if (size >= sizeof found) return false;
    for (char *slash = found; (slash = strchr(slash, '\\'));) *slash = '/';
    const bool is_remote = strncmp(found, remote, strlen(remote)) == 0;
    const char *rest = found + strlen(is_remote ? remote : local);
    return (size_t)snprintf(path, room, "%s%s", is_remote ? "//" : "", rest) < room;
}

static bool follow_path(const char *path, char *target, size_t room) {
    HANDLE handle = open_existing(path, 0, 0);
    if (!handle) return false;
    const bool ok = find_path(handle, target, room);
    CloseHandle(handle);
    return ok;
}

char *platform_real_path(const char *path) {
    char real[PATH_BYTES];
    return follow_path(path, real, sizeof real) ? strdup(real) : NULL;
}

const char *platform_temporary_folder(void) {
    const char *folder = getenv("TEMP");
    if (!folder || !*folder) folder = getenv("TMP");
    return folder && *folder ? folder : ".";
}

// ---- What is at a path

// Windows counts ticks of 100 ns from 1601.
static struct timespec translate_time(LARGE_INTEGER ticks) {
    const int64_t per_second = 10000000, seconds_to_1970 = 11644473600;
    return (struct timespec){ticks.QuadPart / per_second - seconds_to_1970,
                             (long)(ticks.QuadPart % per_second * 100)};
}

static bool describe_handle(HANDLE handle, platform_status *status) {
    *status = (platform_status){.kind = ENTRY_OTHER};
    if (GetFileType(handle) != FILE_TYPE_DISK) return true;
    BY_HANDLE_FILE_INFORMATION found;
    FILE_BASIC_INFO times;
    if (!win32_check(GetFileInformationByHandle(handle, &found) &&
                     GetFileInformationByHandleEx(handle, FileBasicInfo, &times, sizeof times)))
        return false;
    *status = (platform_status){
        .kind = found.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY ? ENTRY_FOLDER : ENTRY_FILE,
        .size = (int64_t)found.nFileSizeHigh << 32 | found.nFileSizeLow,
        .device = found.dwVolumeSerialNumber,
        .index = (uint64_t)found.nFileIndexHigh << 32 | found.nFileIndexLow,
        .modified = translate_time(times.LastWriteTime),
        .changed = translate_time(times.ChangeTime),
    };
    return true;
}

// Other kinds of reparse point, such as a file that OneDrive keeps, are ordinary files.
static bool is_link(HANDLE handle) {
    FILE_ATTRIBUTE_TAG_INFO found;
    return GetFileInformationByHandleEx(handle, FileAttributeTagInfo, &found, sizeof found) &&
           found.FileAttributes & FILE_ATTRIBUTE_REPARSE_POINT &&
           IsReparseTagNameSurrogate(found.ReparseTag);
}

static bool describe_path(const char *path, DWORD flags, platform_status *status) {
    HANDLE handle = open_existing(path, 0, flags);
    if (!handle) return false;
    const bool ok = describe_handle(handle, status);
    if (ok && is_link(handle)) status->kind = ENTRY_LINK;
    CloseHandle(handle);
    return ok;
}

bool platform_describe(const char *path, platform_status *status) {
    return describe_path(path, 0, status);
}

bool platform_describe_link(const char *path, platform_status *status) {
    return describe_path(path, FILE_FLAG_OPEN_REPARSE_POINT, status);
}

bool platform_describe_open(int fd, platform_status *status) {
    return describe_handle(win32_handle(fd), status);
}

bool platform_read_link(const char *path, char *target, size_t room) {
    platform_status status;
    if (!platform_describe_link(path, &status)) return false;
    errno = EINVAL;
    return status.kind == ENTRY_LINK && follow_path(path, target, room);
}

bool platform_free_bytes(const char *folder, uint64_t *bytes) {
    ULARGE_INTEGER available;
    if (!win32_check(GetDiskFreeSpaceExA(folder, &available, NULL, NULL))) return false;
    *bytes = available.QuadPart;
    return true;
}

// ---- Names

bool platform_make_folder(const char *path) { return win32_check(CreateDirectoryA(path, NULL)); }

// Unlike MoveFileEx, this can replace a file that is open. Only NTFS has it.
static bool rename_as_posix(const char *from, const char *to) {
    enum { REPLACE_IF_EXISTS = 1, POSIX_SEMANTICS = 2 };
    union {
        FILE_RENAME_INFO info;
        char room[sizeof(FILE_RENAME_INFO) + PATH_BYTES * sizeof(wchar_t)];
    } request = {.info.Flags = REPLACE_IF_EXISTS | POSIX_SEMANTICS};
    wchar_t wide[PATH_BYTES];
    if (!MultiByteToWideChar(CP_UTF8, 0, to, -1, wide, PATH_BYTES)) return false;
    const DWORD size = GetFullPathNameW(wide, PATH_BYTES, request.info.FileName, NULL);
    request.info.FileNameLength = size * sizeof(wchar_t);
    HANDLE handle = size && size < PATH_BYTES ? open_existing(from, DELETE, 0) : NULL;
    if (!handle) return false;
    const bool ok = SetFileInformationByHandle(handle, FileRenameInfoEx, &request, sizeof request);
    CloseHandle(handle);
    return ok;
}

bool platform_rename(const char *from, const char *to) {
    if (win32_check(MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING))) return true;
    return errno == EACCES && rename_as_posix(from, to);
}

bool platform_link(const char *existing, const char *path) {
    return win32_check(CreateHardLinkA(path, existing, NULL));
}

bool platform_link_symbolic(const char *existing, const char *path) {
    return platform_link(existing, path);
}

// ---- Private files

// A security descriptor that gives this user every right, and inherits none for anyone else.
typedef struct privacy {
    SECURITY_DESCRIPTOR descriptor;
    union {
        ACL list;
        char room[sizeof(ACL) + sizeof(ACCESS_ALLOWED_ACE) + SECURITY_MAX_SID_SIZE];
    };
} privacy;

static bool describe_privacy(privacy *p) {
    union {
        TOKEN_USER user;
        char room[sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE];
    } token;
    DWORD size;
    return win32_check(
        GetTokenInformation(GetCurrentProcessToken(), TokenUser, &token, sizeof token, &size) &&
        InitializeAcl(&p->list, sizeof p->room, ACL_REVISION) &&
        AddAccessAllowedAce(&p->list, ACL_REVISION, FILE_ALL_ACCESS, token.user.User.Sid) &&
        InitializeSecurityDescriptor(&p->descriptor, SECURITY_DESCRIPTOR_REVISION) &&
        SetSecurityDescriptorDacl(&p->descriptor, TRUE, &p->list, FALSE) &&
        SetSecurityDescriptorControl(&p->descriptor, SE_DACL_PROTECTED, SE_DACL_PROTECTED));
}

static int create_unique(char *path, DWORD flags) {
    enum { N_LETTERS = 6, MAX_TRIES = 100 };
    privacy p;
    if (!describe_privacy(&p)) return -1;
    SECURITY_ATTRIBUTES security = {sizeof security, &p.descriptor, FALSE};
    char *letters = path + strlen(path) - N_LETTERS;
    for (int tries = 0; tries < MAX_TRIES; tries++) {
        unsigned char noise[N_LETTERS];
        if (!platform_random(noise, sizeof noise)) return -1;
        for (int i = 0; i < N_LETTERS; i++) letters[i] = (char)('a' + noise[i] % 26);
        HANDLE handle = CreateFileA(path, GENERIC_READ | GENERIC_WRITE, SHARE_ALL, &security,
                                    CREATE_NEW, flags, NULL);
        const int fd = win32_descriptor(handle, 0);
        if (fd >= 0 || errno != EEXIST) return fd;
    }
    return -1;
}

int platform_create_private(char *path) { return create_unique(path, FILE_ATTRIBUTE_NORMAL); }

int platform_create_temporary(char *path) { return create_unique(path, FILE_FLAG_DELETE_ON_CLOSE); }

void platform_make_private(const char *path) {
    const DWORD parts = DACL_SECURITY_INFORMATION | PROTECTED_DACL_SECURITY_INFORMATION;
    privacy p;
    if (describe_privacy(&p)) SetFileSecurityA(path, parts, &p.descriptor);
}

// ---- Open files

static DWORD choose_disposition(int flags) {
    if (!(flags & O_CREAT)) return flags & O_TRUNC ? TRUNCATE_EXISTING : OPEN_EXISTING;
    if (flags & O_EXCL) return CREATE_NEW;
    return flags & O_TRUNC ? CREATE_ALWAYS : OPEN_ALWAYS;
}

int platform_open(const char *path, int flags) {
    DWORD rights = flags & O_WRONLY ? GENERIC_WRITE | FILE_READ_ATTRIBUTES : GENERIC_READ;
    if (flags & O_RDWR) rights |= GENERIC_WRITE;
    HANDLE handle = CreateFileA(path, rights, SHARE_ALL, NULL, choose_disposition(flags),
                                FILE_ATTRIBUTE_NORMAL, NULL);
    const int fd = win32_descriptor(handle, flags & O_APPEND);
    platform_status status;
    if (fd < 0 && errno == EACCES)
        errno = platform_describe(path, &status) && status.kind == ENTRY_FOLDER ? EISDIR : EACCES;
    return fd;
}

bool platform_path_of(int fd, char *path, size_t room) {
    return find_path(win32_handle(fd), path, room);
}

int platform_create_unnamed(const char *folder) {
    (void)folder;
    errno = ENOSYS;
    return -1;
}

bool platform_give_name(int fd, const char *path) {
    (void)fd, (void)path;
    errno = ENOSYS;
    return false;
}

ssize_t platform_read_at(int fd, void *bytes, size_t size, uint64_t offset) {
    OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD done;
    if (win32_check(ReadFile(win32_handle(fd), bytes, (DWORD)size, &done, &place))) return done;
    return GetLastError() == ERROR_HANDLE_EOF ? 0 : -1;
}

ssize_t platform_write_at(int fd, const void *bytes, size_t size, uint64_t offset) {
    OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD done;
    if (win32_check(WriteFile(win32_handle(fd), bytes, (DWORD)size, &done, &place))) return done;
    return -1;
}

bool platform_resize(int fd, uint64_t size) {
    FILE_END_OF_FILE_INFO end = {{.QuadPart = (int64_t)size}};
    return win32_check(
        SetFileInformationByHandle(win32_handle(fd), FileEndOfFileInfo, &end, sizeof end));
}

bool platform_sync(int fd) { return win32_check(FlushFileBuffers(win32_handle(fd))); }

bool platform_copy_times(int from, int to) {
    FILETIME accessed, modified;
    return win32_check(GetFileTime(win32_handle(from), NULL, &accessed, &modified) &&
                       SetFileTime(win32_handle(to), NULL, &accessed, &modified));
}

bool platform_lock(int fd, bool waits) {
    const DWORD how = LOCKFILE_EXCLUSIVE_LOCK | (waits ? 0 : LOCKFILE_FAIL_IMMEDIATELY);
    return win32_check(LockFileEx(win32_handle(fd), how, 0, 1, 0, &(OVERLAPPED){0}));
}
#endif
