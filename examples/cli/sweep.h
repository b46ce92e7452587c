// sweep.h: flags that bench is given several values of. As llama-bench does, it runs its tests for
// every combination of them.
#ifndef SWEEP_H
#define SWEEP_H

#include "cli/flag_table.h"

enum { SWEEP_MAX_VALUES = 512, SWEEP_MAX_COMBINATIONS = 4096 };

typedef struct sweep_value {
    const flag *flag;
    const char *text; // not terminated by a NUL; NULL: the value is `number`, from a range
    size_t size;
    int number;
    bool varies; // the flag has other values too
} sweep_value;

// Start one as (sweep){0}.
typedef struct sweep {
    sweep_value values[SWEEP_MAX_VALUES];
    int count;
} sweep;

// The numbers of FIRST, FIRST-LAST, FIRST-LAST+STEP or FIRST-LAST*STEP. They are doubles so that a
// step cannot overflow.
typedef struct sweep_range {
    double next, last, step;
    bool multiplies;
} sweep_range;

// Reads a range that ends at a comma or with the text. Returns its end, or NULL if there is none,
// or it has no numbers, or they never rise.
const char *sweep_scan_range(const char *text, sweep_range *range);

// Returns the next number. There is one while `next` is at most `last`.
int sweep_take(sweep_range *range);

bool sweep_takes(const flag *f);

// Adds a flag's values or ranges, which have commas between them. `text` must outlive the sweep.
bool sweep_add(sweep *s, const flag *f, const char *text, infer_error *error);

// Reduces the sweep to the values of one combination. Returns how many combinations there are, or 0
// if there are too many. The model changes slowest.
int sweep_choose(sweep *s, int combination, infer_error *error);

#endif
