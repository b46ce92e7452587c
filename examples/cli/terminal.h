// terminal.h: reads keys from the terminal on stdin, and draws on it. The state is global, as
// signals are.
#ifndef TERMINAL_H
#define TERMINAL_H

#include "common/util.h"

// A key is a byte, a byte with KEY_ALT, or one of these. Arrows and the like are given as the Emacs
// keys that do the same: Left is KEY_CONTROL('B').
enum {
    KEY_ALT = 0x100,
    KEY_DELETE = 0x200,
    KEY_PASTE,     // its text is given with it
    KEY_UNKNOWN,   // an escape sequence that means nothing here
    KEY_RESIZE,    // the window has another size
    KEY_RESUME,    // the process was suspended, and what it drew is gone
    KEY_INTERRUPT, // Ctrl-C, given interrupt_catch
    KEY_END,       // the terminal was closed
};
#define KEY_CONTROL(letter) ((letter)&0x1f)
enum { KEY_ENTER = '\n', KEY_BACKSPACE = 0x7f };

// The next line of a paste arrives within this time, which is sooner than anyone types one.
enum { PASTE_GAP_MS = 30 };

// Whether the descriptor is a terminal that follows escape sequences.
bool terminal_is_capable(int fd);

// Turns off the terminal's own echo and line editing, until terminal_close. Its settings are also
// put back when a signal ends or suspends the process.
void terminal_open(void);
void terminal_close(void);

// Waits for a key. For KEY_PASTE, `pasted` is set to the text, with "\n" for each line end.
int terminal_read_key(buffer *pasted);
bool terminal_has_input(void);

typedef struct terminal_size {
    int rows, columns;
} terminal_size;

terminal_size terminal_size_of(int fd);
terminal_size terminal_measure(void); // of the screen
void terminal_write(const char *bytes, size_t size);

#endif
