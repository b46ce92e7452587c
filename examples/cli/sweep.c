// sweep.c: collects the values of swept flags, and picks one combination of them by its index.
#include "cli/sweep.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// ---- Ranges

// Reads digits, and moves *at past them. Returns -1 if there are none, or too many for an int.
static double scan_whole(const char **at) {
    char *end;
    if (!isdigit((unsigned char)**at)) return -1;
    const long long number = strtoll(*at, &end, 10);
    *at = end;
    return number <= INT_MAX ? (double)number : -1;
}

const char *sweep_scan_range(const char *text, sweep_range *range) {
    const double first = scan_whole(&text);
    *range = (sweep_range){.next = first, .last = first, .step = 1};
    if (*text == '-') {
        text++;
        range->last = scan_whole(&text);
        if (*text == '+' || *text == '*') {
            range->multiplies = *text++ == '*';
            range->step = scan_whole(&text);
        }
    }
    const bool rises = range->multiplies ? first > 0 && range->step > 1 : range->step > 0;
    return first >= 0 && first <= range->last && rises && (!*text || *text == ',') ? text : NULL;
}

int sweep_take(sweep_range *range) {
    const double number = range->next;
    range->next = range->multiplies ? number * range->step : number + range->step;
    return (int)number;
}

// ---- Flags

// The flags that can be swept, by their first names, from the one that changes fastest.
static const char *const swept[] = {"-t ",
                                    "-tb ",
                                    "-C ",
                                    "--isa",
                                    "-ctv ",
                                    "-ctk ",
                                    "-ub ",
                                    "-b ",
                                    "-mmp ",
                                    "-lm ",
                                    "-ot ",
                                    "-ts ",
                                    "-dev ",
                                    "-sm ",
                                    "-ncmoe ",
                                    "-ngl ",
                                    "--requantize-dense",
                                    "-hff ",
                                    "-hf ",
                                    "-m "};

bool sweep_takes(const flag *f) {
    for (size_t i = 0; i < LENGTH_OF(swept); i++)
        if (string_starts(f->names, swept[i])) return true;
    return false;
}

// The commas of -ts are between its shares unless slashes are, and a file's name may have some of
// its own.
static bool is_one_value(const flag *f, const char *text) {
    if (f->kind == FLAG_SHARES) return !strchr(text, '/');
    return f->kind == FLAG_MODEL && access(text, F_OK) == 0;
}

static bool add_value(sweep *s, sweep_value value, infer_error *error) {
    if (s->count == SWEEP_MAX_VALUES)
        return FAILURE(error, INFER_ERROR_ARGUMENT, "the flags have over %d values in all",
                       SWEEP_MAX_VALUES);
    s->values[s->count++] = value;
    return true;
}

bool sweep_add(sweep *s, const flag *f, const char *text, infer_error *error) {
    const char *separators = is_one_value(f, text) ? "" : ",";
    for (const char *at = text;; at++) {
        const size_t size = strcspn(at, separators);
        sweep_range range;
        if (f->kind == FLAG_INT && sweep_scan_range(at, &range)) {
            while (range.next <= range.last)
                if (!add_value(s, (sweep_value){.flag = f, .number = sweep_take(&range)}, error))
                    return false;
        } else if (!add_value(s, (sweep_value){.flag = f, .text = at, .size = size}, error)) {
            return false;
        }
        at += size;
        if (!*at) return true;
    }
}

int sweep_choose(sweep *s, int combination, infer_error *error) {
    sweep chosen = {0};
    int n_combinations = 1;
    for (size_t i = 0; i < LENGTH_OF(swept); i++) {
        const sweep_value *own[SWEEP_MAX_VALUES];
        int n_own = 0;
        for (const sweep_value *v = s->values; v < s->values + s->count; v++)
            if (string_starts(v->flag->names, swept[i])) own[n_own++] = v;
        if (!n_own) continue;
        chosen.values[chosen.count] = *own[combination / n_combinations % n_own];
        chosen.values[chosen.count++].varies = n_own > 1;
        n_combinations *= n_own;
        if (n_combinations > SWEEP_MAX_COMBINATIONS) {
            failure_set(error, INFER_ERROR_ARGUMENT, "the flags' values make over %d combinations",
                        SWEEP_MAX_COMBINATIONS);
            return 0;
        }
    }
    *s = chosen;
    return n_combinations;
}
