// sweep.c: collects the values of swept flags, and picks one combination of them by its index.
#include "cli/sweep.h"

#include <string.h>
#include <unistd.h>

// The flags that can be swept, by their first names, from the one that changes fastest.
static const char *const swept[] = {"-t ",   "-tb ",    "-C ",   "--isa", "-ctv ",
                                    "-ctk ", "-ub ",    "-b ",   "-ts ",  "-dev ",
                                    "-sm ",  "-ncmoe ", "-ngl ", "-hf ",  "-m "};

bool sweep_takes(const flag *f) {
    for (size_t i = 0; i < LENGTH_OF(swept); i++)
        if (string_starts(f->names, swept[i])) return true;
    return false;
}

// The commas of -ts are between its shares, and a file's name may have some of its own.
static bool is_one_value(const flag *f, const char *text) {
    return f->kind == FLAG_SHARES || (string_starts(f->names, "-m ") && access(text, F_OK) == 0);
}

bool sweep_add(sweep *s, const flag *f, const char *text, infer_error *error) {
    const char *separators = is_one_value(f, text) ? "" : ",";
    for (const char *at = text;; at++) {
        if (s->count == SWEEP_MAX_VALUES)
            return FAILURE(error, INFER_ERROR_ARGUMENT, "the flags have over %d values in all",
                           SWEEP_MAX_VALUES);
        size_t size = strcspn(at, separators);
        s->values[s->count++] = (sweep_value){.flag = f, .text = at, .size = size};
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
