// console.h: the terminal, stdin and Ctrl-C. The state is global, as signals are.
#ifndef PLATFORM_CONSOLE_H
#define PLATFORM_CONSOLE_H

#include <stdbool.h>
#include <unistd.h>

// ---- Ctrl-C. A hook runs in a signal handler, or on Windows in a thread of its own.

typedef void platform_hook(void);

// With `breaks_reads`, Ctrl-C also makes a blocked read of stdin fail with EINTR.
void platform_catch_interrupt(platform_hook *hook, bool breaks_reads);

// Catches Ctrl-C, SIGTERM and the closing of the terminal, unless nohup has that ignored. A second
// Ctrl-C or SIGTERM ends the process.
void platform_catch_termination(platform_hook *hook);

// ---- Reading

// Is read(2). From Windows' console, it gives UTF-8 with "\n", and Ctrl-D or Ctrl-Z ends the input.
ssize_t platform_read(int fd, void *bytes, size_t size);

// Is getline(3) on stdin.
ssize_t platform_read_line(char **line, size_t *capacity);

// Whether the terminal on stdin has something to read, now or within that time.
bool platform_await_keys(int milliseconds);

// ---- The terminal

bool platform_is_terminal(int fd);
bool platform_follows_escapes(int fd);

// Leaves a size as it is if the terminal does not report it.
void platform_measure_terminal(int fd, int *rows, int *columns);

// In raw mode the terminal on stdin neither echoes nor edits, and sends keys as escape sequences.
// A signal that ends or suspends the process leaves the mode first. `on_entry` and `on_exit` are
// written to `screen` each time, and must last.
void platform_begin_raw_mode(int screen, const char *on_entry, const char *on_exit);
void platform_end_raw_mode(void);

// Enters raw mode again if the process has come to the foreground. Returns whether it was suspended
// since the last call.
bool platform_resume_raw_mode(void);

#endif
