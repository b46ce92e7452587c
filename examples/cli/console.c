// console.c: messages, progress and Ctrl-C. The state is global, as stderr and signals are.
#include "cli/console.h"

#include "cli/terminal.h"
#include "platform/platform.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

static struct {
    char label[160]; // empty: nothing is in progress
    const char *unit;
    bool terminal;
    bool showing;   // the terminal's last line is the progress line
    double due;     // the time of the next update
    double started; // when `first_done` was reported; 0: not yet
    uint64_t first_done;
} progress;

static atomic_bool interrupted;

static pthread_mutex_t console = PTHREAD_MUTEX_INITIALIZER; // guards `showing` and whole lines

// Replaces the progress line, if one is showing, with `line`, or erases it for NULL.
static void show_progress(const char *line) {
    pthread_mutex_lock(&console);
    if (line || progress.showing) fprintf(stderr, "\r%s\033[K", line ? line : "");
    progress.showing = line != NULL;
    pthread_mutex_unlock(&console);
}

void note(const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    show_progress(NULL);
    pthread_mutex_lock(&console);
    vfprintf(stderr, pattern, arguments);
    fputc('\n', stderr);
    pthread_mutex_unlock(&console);
    va_end(arguments);
}

bool flush_results(infer_error *error) {
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           FAILURE_ERRNO(error, "cannot write to stdout");
}

short_text size_text(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    static const int decimals[] = {0, 0, 1, 2, 2};
    double size = (double)bytes;
    size_t unit = 0;
    for (; size >= 1024 && unit + 1 < LENGTH_OF(units); unit++) size /= 1024;
    short_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", decimals[unit], size, units[unit]);
    return result;
}

short_text part_text(const infer_model_info *info, const infer_node_info *n) {
    if (strcmp(info->split, "tensor") == 0) return (short_text){"a part of each layer"};
    short_text result = {"no layers"};
    if (n->n_layers > 0)
        snprintf(result.text, sizeof result.text, n->n_layers > 1 ? "layers %d-%d" : "layer %d",
                 n->first_layer, n->first_layer + n->n_layers - 1);
    return result;
}

const char *node_name(const infer_node_info *n) { return n->address ? n->address : "this machine"; }

// ---- Progress

void progress_begin(const char *label, const char *unit) {
    show_progress(NULL);
    snprintf(progress.label, sizeof progress.label, "%s", label);
    progress.unit = unit;
    progress.terminal = terminal_is_capable(STDERR_FILENO);
    progress.due = seconds_now() + (progress.terminal ? 0.5 : 3);
    progress.started = 0;
}

static void describe_progress(buffer *line, uint64_t done, uint64_t total, double now) {
    buffer_format(line, "%s: ", progress.label);
    if (total) buffer_format(line, "%.0f%%, ", floor(100 * (double)done / (double)total));
    if (progress.unit) {
        buffer_format(line, "%" PRIu64 " of %" PRIu64 " %s", done, total, progress.unit);
    } else {
        buffer_format(line, "%s", size_text(done).text);
        if (total) buffer_format(line, " of %s", size_text(total).text);
    }
    if (done <= progress.first_done || done >= total) return;
    double left =
        (now - progress.started) * (double)(total - done) / (double)(done - progress.first_done);
    buffer_format(line, left < 100 ? ", %.0f s left" : ", %.0f min left",
                  left < 100 ? left : left / 60);
}

void progress_report(void *user, uint64_t done, uint64_t total) {
    (void)user;
    if (!progress.label[0]) return;
    double now = seconds_now();
    if (progress.started == 0) { // a resumed download does not start from nothing
        progress.started = now;
        progress.first_done = done;
    }
    if (now < progress.due) return;
    progress.due = now + (progress.terminal ? 0.1 : 10);
    buffer line = {0};
    describe_progress(&line, done, total, now);
    if (!line.failed && progress.terminal) {
        // A line that wraps cannot be rewritten, so a long one loses its start.
        const size_t room = (size_t)terminal_size_of(STDERR_FILENO).columns - 1;
        show_progress(line.data + (line.size > room ? line.size - room : 0));
    } else if (!line.failed) {
        note("%s", line.data);
    }
    buffer_free(&line);
}

void progress_end(void) {
    show_progress(NULL);
    progress.label[0] = '\0';
}

void progress_follow(const char *label, const char *unit, uint64_t done, uint64_t total) {
    if (strncmp(progress.label, label, sizeof progress.label - 1) != 0) progress_begin(label, unit);
    progress_report(NULL, done, total);
    if (total && done == total) progress_end();
}

// ---- Ctrl-C

static void on_interrupt(void) { interrupted = true; }

void interrupt_catch(bool breaks_reads) {
    interrupted = false;
    platform_catch_interrupt(on_interrupt, breaks_reads);
}

bool interrupt_pending(void *user) {
    (void)user;
    return interrupted;
}

static void (*_Atomic terminate)(void);

static void on_termination(void) {
    on_interrupt();
    terminate();
}

void termination_catch(void (*stop)(void)) {
    terminate = stop;
    platform_catch_termination(on_termination);
}
