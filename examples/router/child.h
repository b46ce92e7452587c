// child.h: another process of this program. No shell starts it, and it dies with the thread that
// did.
#ifndef CHILD_H
#define CHILD_H

#include "common/util.h"

#include <sys/types.h>

typedef struct child {
    pid_t pid;
    int control, log; // neither blocks; -1: closed
    char line[1200];  // of the log, so far
    size_t line_size;
} child;

// Arguments are kept in a buffer, each ended by a NUL. Splitting gives an argv that points into the
// buffer, for the caller to free, or NULL. `count` may be NULL.
void arguments_add(buffer *arguments, const char *argument);
char **arguments_split(const buffer *arguments, int *count);

bool child_start(child *c, const buffer *arguments, infer_error *error);

// Returns the next whole line that it printed, or NULL if there is none yet.
const char *child_read_line(child *c);

void child_close_control(child *c);
void child_kill(const child *c);

// Whether it has ended, and so given its memory back. A signal's code is 128 more than its number.
bool child_reap(const child *c, int *exit_code);
void child_close(child *c);

#endif
