// bounds.h: a schema's minimum and maximum, as the decimal digits that a number is compared with
// while it is written. They are read from their text, so no binary rounding moves them.
#ifndef BOUNDS_H
#define BOUNDS_H

#include "common/json.h"

// A number has places for this many digits before its point, and as many after it.
enum { WHOLE_PLACES = 20, ALL_PLACES = 2 * WHOLE_PLACES };

// The magnitudes from `low` to `high`, with the most significant digit first.
typedef struct digit_range {
    bool is_empty;
    uint8_t low[ALL_PLACES], high[ALL_PLACES];
} digit_range;

typedef struct number_range {
    digit_range positive, negative; // zero is in the first
} number_range;

typedef struct number_bounds {
    number_range integers, reals;
} number_bounds;

CHAT_PRIVATE bool bounds_are_given(const json *schema);
CHAT_PRIVATE number_bounds bounds_read(const json *schema);
CHAT_PRIVATE bool bounds_allow_any(const number_range *range);

// The place of the first digit from `place` on that is not 0, or ALL_PLACES.
CHAT_PRIVATE int digits_next_nonzero(const uint8_t *digits, int place);

#endif
