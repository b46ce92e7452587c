// console.h: what the commands say on stderr, progress, and Ctrl-C.
#ifndef CONSOLE_H
#define CONSOLE_H

#include "common/util.h"

// Prints one line on stderr, in place of the progress line if one is showing. Any thread may call
// it.
void note(const char *pattern, ...) UTIL_PRINTF(1);

// Fails if anything printed on stdout so far could not be written.
bool flush_results(infer_error *error);

// A string returned by value, for use within one expression: printf("%s", size_text(n).text).
typedef struct short_text {
    char text[32];
} short_text;
short_text size_text(uint64_t bytes);

// Describes the part of the model that a machine runs, such as "layers 0-15".
short_text part_text(const infer_model_info *info, const infer_node_info *n);
const char *node_name(const infer_node_info *n);

// One piece of work is in progress at a time. It shows once it has taken a while: as a line that
// is rewritten on a terminal, and as a plain line now and then elsewhere. A NULL `unit` is bytes.
void progress_begin(const char *label, const char *unit);
infer_progress_hook progress_report; // does nothing outside begin and end
void progress_end(void);

// Begins, reports and ends progress as needed, for work that may start at any time.
void progress_follow(const char *label, const char *unit, uint64_t done, uint64_t total);

// Clears the interrupt flag and makes Ctrl-C set it. With `breaks_reads`, Ctrl-C also makes a
// blocked read fail with EINTR; otherwise system calls restart.
void interrupt_catch(bool breaks_reads);
infer_cancel_hook interrupt_pending;

// Makes SIGINT, SIGTERM and SIGHUP set the interrupt flag and call `stop`. An ignored SIGHUP stays
// ignored. A second SIGINT or SIGTERM ends the process, even in the middle of a long step.
void termination_catch(void (*stop)(void));

#endif
