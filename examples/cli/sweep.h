// sweep.h: flags that bench is given several values of. As llama-bench does, it runs its tests for
// every combination of them.
#ifndef SWEEP_H
#define SWEEP_H

#include "cli/flag_table.h"

enum { SWEEP_MAX_VALUES = 128, SWEEP_MAX_COMBINATIONS = 4096 };

typedef struct sweep_value {
    const flag *flag;
    const char *text; // not terminated by a NUL
    size_t size;
    bool varies; // the flag has other values too
} sweep_value;

// Start one as (sweep){0}.
typedef struct sweep {
    sweep_value values[SWEEP_MAX_VALUES];
    int count;
} sweep;

bool sweep_takes(const flag *f);

// Adds a flag's values, which have commas between them. `text` must outlive the sweep.
bool sweep_add(sweep *s, const flag *f, const char *text, infer_error *error);

// Reduces the sweep to the values of one combination. Returns how many combinations there are, or 0
// if there are too many. The model changes slowest.
int sweep_choose(sweep *s, int combination, infer_error *error);

#endif
