// terminal.c: the terminal stays in our mode between messages too. In its own, it would echo what
// is typed during a reply, and cut a line that is pasted then at 4,095 bytes.
#include "cli/terminal.h"

#include "cli/console.h"
#include "common/disk.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

// With bracketed paste, a terminal sends a paste between two marks.
#define BRACKETED_PASTE_ON "\033[?2004h"
#define BRACKETED_PASTE_OFF "\033[?2004l"
#define PASTE_END "\033[201~"
#define ERASE_BELOW "\033[J"

enum { ESCAPE = 0x1b };
enum { WATCH_MS = 100 };    // between looks at the window's size, and at what signals have done
enum { SEQUENCE_MS = 500 }; // a longer pause after ESCAPE means that it was a key by itself
enum { NO_BYTE = -1 };

static struct {
    int screen; // the descriptor to draw on
    struct termios original;
    atomic_bool is_open, is_raw, has_resumed;
    terminal_size size; // as last reported
    unsigned char input[4096];
    size_t n_read, n_taken;
    bool has_ended;
    bool follows_return; // the last byte was CR, so an LF is part of the same line end
} terminal;

bool terminal_is_capable(int fd) {
    const char *name = getenv("TERM");
    return isatty(fd) && !(name && strcmp(name, "dumb") == 0);
}

terminal_size terminal_measure(void) {
    struct winsize window = {0};
    ioctl(terminal.screen, TIOCGWINSZ, &window);
    return (terminal_size){window.ws_row ? window.ws_row : 24, window.ws_col ? window.ws_col : 80};
}

void terminal_write(const char *bytes, size_t size) { write_fully(terminal.screen, bytes, size); }

// ---- Modes. Signal handlers call these.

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
    terminal_write(BRACKETED_PASTE_ON, strlen(BRACKETED_PASTE_ON));
}

static void leave_raw_mode(void) {
    if (!terminal.is_raw || !is_in_foreground()) return;
    tcsetattr(STDIN_FILENO, TCSANOW, &terminal.original);
    terminal.is_raw = false;
    terminal_write(BRACKETED_PASTE_OFF ERASE_BELOW, strlen(BRACKETED_PASTE_OFF ERASE_BELOW));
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

void terminal_open(void) {
    terminal.screen = STDERR_FILENO; // unless that is redirected
    while (terminal.screen > STDIN_FILENO && !isatty(terminal.screen)) terminal.screen--;
    terminal.size = terminal_measure();
    terminal.is_open = true;
    for (int number = 1; number < NSIG; number++)
        if (is_disruptive(number)) catch_signal(number, on_signal);
    catch_signal(SIGCONT, on_continue);
    enter_raw_mode();
}

void terminal_close(void) {
    terminal.is_open = false;
    leave_raw_mode();
}

// ---- Bytes

// The next byte, which stays unread, or NO_BYTE if none comes in time.
static int peek_byte(int patience_ms) {
    if (terminal.n_taken == terminal.n_read) {
        if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, patience_ms) <= 0)
            return NO_BYTE;
        ssize_t size = read(STDIN_FILENO, terminal.input, sizeof terminal.input);
        terminal.has_ended = size == 0 || (size < 0 && errno != EINTR && errno != EAGAIN);
        if (size <= 0) return NO_BYTE;
        terminal.n_read = (size_t)size;
        terminal.n_taken = 0;
    }
    return terminal.input[terminal.n_taken];
}

// Like peek_byte, but CR, LF and CRLF are each one '\n'.
static int peek(int patience_ms) {
    int byte = peek_byte(patience_ms);
    if (byte == '\n' && terminal.follows_return) {
        terminal.n_taken++;
        terminal.follows_return = false;
        byte = peek_byte(patience_ms);
    }
    return byte == '\r' ? '\n' : byte;
}

static int take(int patience_ms) {
    int byte = peek(patience_ms);
    if (byte != NO_BYTE) terminal.follows_return = terminal.input[terminal.n_taken++] == '\r';
    return byte;
}

bool terminal_has_input(void) { return peek(0) != NO_BYTE; }

// ---- Keys

static int read_paste(buffer *pasted) {
    const size_t mark_size = strlen(PASTE_END);
    char last[sizeof PASTE_END] = "";
    while (memcmp(last, PASTE_END, mark_size) != 0) {
        if (interrupt_pending(NULL)) return KEY_INTERRUPT;
        if (terminal.has_ended) return KEY_END;
        int byte = take(WATCH_MS);
        if (byte == NO_BYTE) continue;
        memmove(last, last + 1, mark_size);
        last[mark_size - 1] = (char)byte;
        buffer_add(pasted, &last[mark_size - 1], 1);
    }
    if (!pasted->failed) pasted->size -= mark_size;
    return KEY_PASTE;
}

// Reads what follows "ESCAPE [" or "ESCAPE O": parameters, and then a letter or a tilde.
static int read_sequence(buffer *pasted) {
    static const struct {
        const char *sequence;
        int key;
    } keys[] = {
        {"A", KEY_CONTROL('P')},  {"B", KEY_CONTROL('N')},  // Up, Down
        {"C", KEY_CONTROL('F')},  {"D", KEY_CONTROL('B')},  // Right, Left
        {"H", KEY_CONTROL('A')},  {"F", KEY_CONTROL('E')},  // Home and End, in xterm,
        {"1~", KEY_CONTROL('A')}, {"4~", KEY_CONTROL('E')}, // in tmux and on Linux's console,
        {"7~", KEY_CONTROL('A')}, {"8~", KEY_CONTROL('E')}, // and in rxvt
        {"1;5C", KEY_ALT | 'f'},  {"1;5D", KEY_ALT | 'b'},  // Right and Left, with Ctrl
        {"1;3C", KEY_ALT | 'f'},  {"1;3D", KEY_ALT | 'b'},  // and with Alt
        {"3~", KEY_DELETE},
    };
    char sequence[32] = "";
    for (size_t size = 0; size + 1 < sizeof sequence; size++) {
        int byte = take(SEQUENCE_MS);
        if (byte == NO_BYTE) return KEY_UNKNOWN;
        sequence[size] = (char)byte;
        if (byte >= '@') break;
    }
    if (strcmp(sequence, "200~") == 0) return read_paste(pasted);
    for (size_t i = 0; i < LENGTH_OF(keys); i++)
        if (strcmp(sequence, keys[i].sequence) == 0) return keys[i].key;
    return KEY_UNKNOWN;
}

static int read_escaped(buffer *pasted) {
    int byte = peek(SEQUENCE_MS);
    if (byte == NO_BYTE || byte == ESCAPE || byte > KEY_BACKSPACE) return KEY_UNKNOWN;
    take(0);
    return byte == '[' || byte == 'O' ? read_sequence(pasted) : KEY_ALT | byte;
}

// Without bracketed paste, all that marks a pasted line end is that more text follows at once.
static int read_line_end(buffer *pasted) {
    int next = peek(PASTE_GAP_MS);
    if (next != '\n' && next != '\t' && next < ' ') return KEY_ENTER;
    buffer_add_string(pasted, "\n");
    return KEY_PASTE;
}

int terminal_read_key(buffer *pasted) {
    pasted->size = 0;
    for (;;) {
        if (!terminal.is_raw) enter_raw_mode(); // it may have come to the foreground
        if (interrupt_pending(NULL)) {
            terminal.n_taken = terminal.n_read; // the terminal drops what it holds, too
            return KEY_INTERRUPT;
        }
        if (terminal.has_ended) return KEY_END;
        if (terminal.is_raw && atomic_exchange(&terminal.has_resumed, false)) return KEY_RESUME;
        if (terminal.n_taken == terminal.n_read) {
            const terminal_size before = terminal.size;
            terminal.size = terminal_measure();
            if (memcmp(&before, &terminal.size, sizeof before) != 0) return KEY_RESIZE;
        }
        int byte = take(WATCH_MS);
        if (byte == ESCAPE) return read_escaped(pasted);
        if (byte == '\n') return read_line_end(pasted);
        if (byte != NO_BYTE) return byte;
    }
}
