// console_windows.c: console.h on Windows. The console is read as UTF-16, since older ones lose
// every other character when they are read as UTF-8.
#include "platform/console.h"

#ifdef _WIN32
#include "platform/win32.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CONTROL_D = 4, CONTROL_Z = 26 };
enum { MAX_UNITS = 4096 }; // of UTF-16 that are read at once; each gives at most 4 bytes of UTF-8

// The console outlives the process, so whatever is changed here is put back.
static struct {
    UINT code_page;                 // 0: there is no console
    DWORD modes[STDERR_FILENO + 1]; // of each standard stream, as they were found
    int screen;
    const char *on_exit;
    atomic_bool is_raw;
} console;

// What has been read from stdin, and is still to be handed out.
static struct {
    char bytes[4 * MAX_UNITS];
    size_t size, n_taken;
    wchar_t high_surrogate; // waits for the other half of its character, or is 0
} input;

static bool get_mode(int fd, DWORD *mode) { return GetConsoleMode(win32_handle(fd), mode); }

static void restore_console(void) {
    platform_end_raw_mode();
    for (int fd = STDERR_FILENO; fd > STDIN_FILENO; fd--)
        if (platform_is_terminal(fd)) SetConsoleMode(win32_handle(fd), console.modes[fd]);
    if (console.code_page) SetConsoleOutputCP(console.code_page);
}

// ---- Ctrl-C

static platform_hook *_Atomic interrupt_hook, *_Atomic termination_hook;
static atomic_bool interrupt_breaks_reads, is_terminating;

static BOOL WINAPI on_event(DWORD event) {
    if (event == CTRL_LOGOFF_EVENT) return FALSE; // a service is told of every user's
    const bool is_key = event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
    if (termination_hook && (!atomic_exchange(&is_terminating, true) || !is_key)) {
        termination_hook();
        // After the console has closed, Windows ends the process when this returns, or in 5 s.
        if (!is_key) Sleep(INFINITE);
        return TRUE;
    }
    if (event == CTRL_C_EVENT && interrupt_hook && !termination_hook) {
        interrupt_hook();
        // The console ends a read by itself.
        if (interrupt_breaks_reads && !platform_is_terminal(STDIN_FILENO))
            CancelIoEx(win32_handle(STDIN_FILENO), NULL);
        return TRUE;
    }
    restore_console();
    return FALSE;
}

void platform_catch_interrupt(platform_hook *hook, bool breaks_reads) {
    interrupt_breaks_reads = breaks_reads;
    interrupt_hook = hook;
}

void platform_catch_termination(platform_hook *hook) { termination_hook = hook; }

static void finish_console(void) {
    fflush(stdout);
    restore_console();
}

void win32_prepare_console(void) {
    const DWORD escapes = ENABLE_PROCESSED_OUTPUT | ENABLE_VIRTUAL_TERMINAL_PROCESSING;
    console.code_page = GetConsoleOutputCP();
    SetConsoleOutputCP(CP_UTF8);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) get_mode(fd, &console.modes[fd]);
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
        if (platform_is_terminal(fd)) SetConsoleMode(win32_handle(fd), console.modes[fd] | escapes);
    atexit(finish_console);
    SetConsoleCtrlHandler(on_event, TRUE);
}

// ---- Reading

static void add_unit(wchar_t unit) {
    const wchar_t pair[] = {input.high_surrogate, unit};
    const int n_units = IS_SURROGATE_PAIR(pair[0], pair[1]) ? 2 : 1;
    input.high_surrogate = IS_HIGH_SURROGATE(unit) ? unit : 0;
    if (input.high_surrogate || sizeof input.bytes - input.size < 4) return;
    input.size += (size_t)WideCharToMultiByte(CP_UTF8, 0, pair + 2 - n_units, n_units,
                                              input.bytes + input.size,
                                              (int)(sizeof input.bytes - input.size), NULL, NULL);
}

// The character that an event types, or 0. One that is entered by its number comes as Alt goes up.
static wchar_t typed_unit(const INPUT_RECORD *record) {
    const KEY_EVENT_RECORD *key = &record->Event.KeyEvent;
    const bool types =
        record->EventType == KEY_EVENT && (key->bKeyDown || key->wVirtualKeyCode == VK_MENU);
    return types ? key->uChar.UnicodeChar : 0;
}

// Takes the keys that are waiting, in raw mode.
static bool read_keys(HANDLE handle) {
    INPUT_RECORD records[MAX_UNITS / 16];
    DWORD count;
    if (!win32_check(ReadConsoleInputW(handle, records, ARRAYSIZE(records), &count))) return false;
    for (DWORD i = 0; i < count; i++) {
        const wchar_t unit = typed_unit(&records[i]);
        for (int n = 0; unit && (n == 0 || n < records[i].Event.KeyEvent.wRepeatCount); n++)
            add_unit(unit);
    }
    errno = EAGAIN;
    return input.size > 0;
}

// Takes a line that the console has edited. It is empty at the end of the input.
static bool read_edited(HANDLE handle) {
    wchar_t units[MAX_UNITS - 1];
    DWORD count = 0;
    CONSOLE_READCONSOLE_CONTROL ends = {sizeof ends, .dwCtrlWakeupMask = 1 << CONTROL_D};
    if (!win32_check(ReadConsoleW(handle, units, ARRAYSIZE(units), &count, &ends))) return false;
    for (DWORD i = 0; i < count && units[i] != CONTROL_D && units[i] != CONTROL_Z; i++)
        if (units[i] != '\r') add_unit(units[i]);
    errno = EINTR; // Ctrl-C ends the call with nothing read
    return count > 0;
}

static bool read_stream(HANDLE handle) {
    DWORD count = 0;
    const bool ok = win32_check(ReadFile(handle, input.bytes, sizeof input.bytes, &count, NULL));
    input.size = count;
    return ok || errno == EPIPE;
}

static bool refill(void) {
    HANDLE handle = win32_handle(STDIN_FILENO);
    input.size = input.n_taken = 0;
    if (!platform_is_terminal(STDIN_FILENO)) return read_stream(handle);
    return console.is_raw ? read_keys(handle) : read_edited(handle);
}

ssize_t platform_read(int fd, void *bytes, size_t size) {
    if (fd != STDIN_FILENO) return read(fd, bytes, (unsigned)size);
    if (input.n_taken == input.size && !refill()) return -1;
    if (size > input.size - input.n_taken) size = input.size - input.n_taken;
    memcpy(bytes, input.bytes + input.n_taken, size);
    input.n_taken += size;
    return (ssize_t)size;
}

ssize_t platform_read_line(char **line, size_t *capacity) {
    ssize_t size = 0, n_read = 0;
    for (char byte = 0; byte != '\n' && (n_read = platform_read(STDIN_FILENO, &byte, 1)) > 0;) {
        if ((size_t)size + 2 > *capacity) {
            char *larger = realloc(*line, 2 * *capacity + 128);
            if (!larger) return -1;
            *line = larger;
            *capacity = 2 * *capacity + 128;
        }
        (*line)[size++] = byte;
        (*line)[size] = '\0';
    }
    if (n_read >= 0) errno = 0;
    return size > 0 ? size : -1;
}

// The console also reports keys that go up, the mouse and the focus. Those events are dropped.
bool platform_await_keys(int milliseconds) {
    if (input.n_taken < input.size) return true;
    HANDLE handle = win32_handle(STDIN_FILENO);
    const uint64_t deadline = GetTickCount64() + (uint64_t)milliseconds;
    for (;;) {
        INPUT_RECORD record;
        DWORD count;
        if (!PeekConsoleInputW(handle, &record, 1, &count)) return true; // a read will say why
        if (count && typed_unit(&record)) return true;
        const uint64_t now = GetTickCount64();
        if (count)
            ReadConsoleInputW(handle, &record, 1, &count);
        else if (now >= deadline || WaitForSingleObject(handle, (DWORD)(deadline - now)))
            return false;
    }
}

// ---- The terminal

// The C library's isatty would take NUL for a terminal too.
bool platform_is_terminal(int fd) { return get_mode(fd, &(DWORD){0}); }

// What is typed is drawn on stderr, or else on stdout.
bool platform_follows_escapes(int fd) {
    DWORD mode;
    if (!get_mode(fd, &mode)) return false;
    if (fd != STDIN_FILENO) return mode & ENABLE_VIRTUAL_TERMINAL_PROCESSING;
    return platform_follows_escapes(STDERR_FILENO) || platform_follows_escapes(STDOUT_FILENO);
}

void platform_measure_terminal(int fd, int *rows, int *columns) {
    CONSOLE_SCREEN_BUFFER_INFO found;
    if (!GetConsoleScreenBufferInfo(win32_handle(fd), &found)) return;
    *rows = found.srWindow.Bottom - found.srWindow.Top + 1;
    *columns = found.srWindow.Right - found.srWindow.Left + 1;
}

void platform_begin_raw_mode(int screen, const char *on_entry, const char *on_exit) {
    const DWORD kept =
        console.modes[STDIN_FILENO] & ~(DWORD)(ENABLE_LINE_INPUT | ENABLE_ECHO_INPUT);
    console.screen = screen;
    console.on_exit = on_exit;
    console.is_raw = true;
    SetConsoleMode(win32_handle(STDIN_FILENO),
                   kept | ENABLE_PROCESSED_INPUT | ENABLE_VIRTUAL_TERMINAL_INPUT);
    write(screen, on_entry, (unsigned)strlen(on_entry));
}

void platform_end_raw_mode(void) {
    if (!atomic_exchange(&console.is_raw, false)) return;
    write(console.screen, console.on_exit, (unsigned)strlen(console.on_exit));
    SetConsoleMode(win32_handle(STDIN_FILENO), console.modes[STDIN_FILENO]);
}

bool platform_resume_raw_mode(void) { return false; } // Windows has no job control
#endif
