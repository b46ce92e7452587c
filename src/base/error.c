// error.c: fills in infer_error, and writes the log.
#include "base/base.h"

static void error_make_printable(char *line) {
    for (char *c = line; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f) *c = '?';
}

void error_set(infer_error *err, infer_status code, const char *pattern, ...) {
    if (!err) return;
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(err->message, sizeof err->message, pattern, arguments);
    va_end(arguments);
    err->code = code;
    error_make_printable(err->message);
}

void log_line(const logger *l, infer_log_level level, const char *pattern, ...) {
    if (!l->hook) return;
    char line[sizeof(infer_error) + 256];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(line, sizeof line, pattern, arguments);
    va_end(arguments);
    error_make_printable(line);
    l->hook(l->user, level, line);
}

void error_prefix(infer_error *err, const char *context) {
    if (!err) return;
    // A long path is cut to its last bytes, to leave room for the cause.
    enum { MAX_CONTEXT = 300 };
    size_t size = strlen(context), cut = size > MAX_CONTEXT ? size - MAX_CONTEXT : 0;
    infer_error cause = *err;
    error_set(err, cause.code, "%s%s: %s", cut ? "..." : "", context + cut, cause.message);
}

void list_append(char *list, size_t capacity, const char *item) {
    size_t used = strlen(list);
    snprintf(list + used, capacity - used, "%s%s", used ? ", " : "", item);
}
