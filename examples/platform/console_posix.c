// console_posix.c: console.h on Linux and macOS.
#include "platform/console.h"

#ifndef _WIN32
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>

// ---- Ctrl-C

static platform_hook *_Atomic interrupt_hook, *_Atomic termination_hook;

static void on_interrupt(int number) {
    (void)number;
    interrupt_hook();
}

static void on_termination(int number) {
    (void)number;
    termination_hook();
}

void platform_catch_interrupt(platform_hook *hook, bool breaks_reads) {
    struct sigaction action = {.sa_handler = on_interrupt,
                               .sa_flags = breaks_reads ? 0 : SA_RESTART};
    sigemptyset(&action.sa_mask);
    interrupt_hook = hook;
    sigaction(SIGINT, &action, NULL);
}

void platform_catch_termination(platform_hook *hook) {
    struct sigaction action = {.sa_handler = on_termination, .sa_flags = (int)SA_RESETHAND};
    sigemptyset(&action.sa_mask);
    termination_hook = hook;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);

    // nohup starts a program with SIGHUP ignored. A terminal that closes may send SIGHUP twice, so
    // its handler is not reset.
    struct sigaction inherited;
    sigaction(SIGHUP, NULL, &inherited);
    action.sa_flags = 0;
    if (inherited.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, NULL);
}

// ---- Reading

ssize_t platform_read(int fd, void *bytes, size_t size) { return read(fd, bytes, size); }

ssize_t platform_read_line(char **line, size_t *capacity) { return getline(line, capacity, stdin); }

bool platform_await_keys(int milliseconds) {
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, milliseconds) > 0;
}

// ---- The terminal

bool platform_is_terminal(int fd) { return isatty(fd); }

bool platform_follows_escapes(int fd) { return isatty(fd); }

void platform_measure_terminal(int fd, int *rows, int *columns) {
    struct winsize window = {0};
    ioctl(fd, TIOCGWINSZ, &window);
    if (window.ws_row) *rows = window.ws_row;
    if (window.ws_col) *columns = window.ws_col;
}

// ---- Raw mode. Signal handlers call these.

static struct {
    int screen;
    const char *on_entry, *on_exit;
    struct termios original;
    atomic_bool is_open, is_raw, has_resumed;
} terminal;

static void write_to_screen(const char *text) {
    while (*text) {
        const ssize_t written = write(terminal.screen, text, strlen(text));
        if (written < 0 && errno != EINTR) return;
        if (written > 0) text += written;
    }
}

// A job in the background must leave the terminal to the shell.
static bool is_in_foreground(void) {
    pid_t group = tcgetpgrp(STDIN_FILENO);
    return group < 0 || group == getpgrp();
}

// Ctrl-C and Ctrl-Z still send their signals.
static void enter_raw_mode(void) {
    if (!terminal.is_open || !is_in_foreground()) return;
    if (!terminal.is_raw && tcgetattr(STDIN_FILENO, &terminal.original) != 0) return;
    struct termios raw = terminal.original;
    raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO | IEXTEN);
    raw.c_iflag &= ~(tcflag_t)ICRNL;
    raw.c_cc[VMIN] = 1;
    raw.c_cc[VTIME] = 0;
    terminal.is_raw = true;
    tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    write_to_screen(terminal.on_entry);
}

static void leave_raw_mode(void) {
    if (!terminal.is_raw || !is_in_foreground()) return;
    tcsetattr(STDIN_FILENO, TCSANOW, &terminal.original);
    terminal.is_raw = false;
    write_to_screen(terminal.on_exit);
}

static void on_continue(int number) {
    (void)number;
    int saved_errno = errno;
    enter_raw_mode();
    terminal.has_resumed = true;
    errno = saved_errno;
}

// Lets the signal do what it would have done. Only after a suspension does this return.
static void on_signal(int number) {
    int saved_errno = errno;
    leave_raw_mode();
    struct sigaction ours;
    sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, &ours);
    raise(number);
    sigaction(number, &ours, NULL);
    enter_raw_mode();
    errno = saved_errno;
}

// A signal that is ignored, or that has a handler already, is left as it is.
static void catch_signal(int number, void (*handler)(int)) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) != 0 || action.sa_handler != SIG_DFL) return;
    action = (struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART | SA_NODEFER};
    sigemptyset(&action.sa_mask);
    sigaction(number, &action, NULL);
}

// Whether a signal ends or suspends a process in the foreground, unless it is caught.
static bool is_disruptive(int number) {
    return number != SIGCHLD && number != SIGCONT && number != SIGURG && number != SIGWINCH &&
           number != SIGTTIN && number != SIGTTOU;
}

void platform_begin_raw_mode(int screen, const char *on_entry, const char *on_exit) {
    terminal.screen = screen;
    terminal.on_entry = on_entry;
    terminal.on_exit = on_exit;
    terminal.is_open = true;
    for (int number = 1; number < NSIG; number++)
        if (is_disruptive(number)) catch_signal(number, on_signal);
    catch_signal(SIGCONT, on_continue);
    enter_raw_mode();
}

void platform_end_raw_mode(void) {
    terminal.is_open = false;
    leave_raw_mode();
}

bool platform_resume_raw_mode(void) {
    if (!terminal.is_raw) enter_raw_mode();
    return terminal.is_raw && atomic_exchange(&terminal.has_resumed, false);
}
#endif
