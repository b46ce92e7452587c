// terminal.c: the terminal stays in our mode between messages too. In its own, it would echo what
// is typed during a reply, and cut a line that is pasted then at 4,095 bytes.
#include "cli/terminal.h"

#include "cli/console.h"
#include "common/disk.h"
#include "platform/platform.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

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
    int screen;         // the descriptor to draw on
    terminal_size size; // as last reported
    unsigned char input[4096];
    size_t n_read, n_taken;
    bool has_ended;
    bool follows_return; // the last byte was CR, so an LF is part of the same line end
} terminal;

bool terminal_is_capable(int fd) {
    const char *name = getenv("TERM");
    return platform_follows_escapes(fd) && !(name && strcmp(name, "dumb") == 0);
}

terminal_size terminal_size_of(int fd) {
    terminal_size size = {24, 80};
    platform_measure_terminal(fd, &size.rows, &size.columns);
    return size;
}

terminal_size terminal_measure(void) { return terminal_size_of(terminal.screen); }

void terminal_write(const char *bytes, size_t size) { write_fully(terminal.screen, bytes, size); }

void terminal_open(void) {
    terminal.screen = STDERR_FILENO; // unless that is redirected
    while (terminal.screen > STDIN_FILENO && !platform_is_terminal(terminal.screen))
        terminal.screen--;
    terminal.size = terminal_measure();
    platform_begin_raw_mode(terminal.screen, BRACKETED_PASTE_ON, BRACKETED_PASTE_OFF ERASE_BELOW);
}

void terminal_close(void) { platform_end_raw_mode(); }

// ---- Bytes

// The next byte, which stays unread, or NO_BYTE if none comes in time.
static int peek_byte(int patience_ms) {
    if (terminal.n_taken == terminal.n_read) {
        if (!platform_await_keys(patience_ms)) return NO_BYTE;
        ssize_t size = platform_read(STDIN_FILENO, terminal.input, sizeof terminal.input);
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
        if (interrupt_pending(NULL)) {
            terminal.n_taken = terminal.n_read; // the terminal drops what it holds, too
            return KEY_INTERRUPT;
        }
        if (terminal.has_ended) return KEY_END;
        if (platform_resume_raw_mode()) return KEY_RESUME;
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
