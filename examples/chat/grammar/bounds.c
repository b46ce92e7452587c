// bounds.c: rounds each bound inwards, to the nearest number that can be written. An upper bound on
// x is read as a lower bound on -x, so only lower bounds need rounding.
#include "chat/grammar/bounds.h"

#include <stdlib.h>
#include <string.h>

// Clients compare doubles, which have this many significant digits. A number that differs from an
// exclusive bound only in later ones would be equal to it.
enum { DOUBLE_DIGITS = 15 };

typedef struct decimal {
    uint8_t digits[ALL_PLACES];
    bool is_negative;
    bool is_huge;    // its magnitude is too large for the places
    bool is_inexact; // it has digits after the last place
} decimal;

int digits_next_nonzero(const uint8_t *digits, int place) {
    while (place < ALL_PLACES && !digits[place]) place++;
    return place;
}

static bool is_zero(const uint8_t *digits) { return digits_next_nonzero(digits, 0) == ALL_PLACES; }

// Reads a JSON number into the first `n_places` places.
static decimal decimal_read(const char *text, int n_places) {
    enum { MAX_EXPONENT = 1 << 29 }; // beyond the length of any JSON text
    decimal d = {.is_negative = *text == '-'};
    text += d.is_negative;
    const char *end = text + strcspn(text, "eE");
    long exponent = *end ? strtol(end + 1, NULL, 10) : 0;
    if (exponent > MAX_EXPONENT) exponent = MAX_EXPONENT;
    if (exponent < -MAX_EXPONENT) exponent = -MAX_EXPONENT;
    long place = WHOLE_PLACES - (long)strcspn(text, ".eE") - exponent;
    for (; text < end; text++) {
        if (*text == '.') continue;
        if (place < 0)
            d.is_huge |= *text != '0';
        else if (place >= n_places)
            d.is_inexact |= *text != '0';
        else
            d.digits[place] = (uint8_t)(*text - '0');
        place++;
    }
    return d;
}

static void add_one_at(decimal *d, int place) {
    for (; place >= 0 && d->digits[place] == 9; place--) d->digits[place] = 0;
    if (place < 0)
        d->is_huge = true;
    else
        d->digits[place]++;
}

// The magnitude must have a digit at or before the place.
static void subtract_one_at(decimal *d, int place) {
    for (; place > 0 && d->digits[place] == 0; place--) d->digits[place] = 9;
    d->digits[place]--;
}

static decimal decimal_lowest(int n_places) {
    decimal d = {.is_negative = true};
    memset(d.digits, 9, (size_t)n_places);
    return d;
}

// The least number of `n_places` places that the bound allows. It is huge if there is none.
static decimal round_inwards(const json *bound, bool negates, bool is_exclusive, int n_places) {
    if (!json_is(bound, JSON_NUMBER)) return decimal_lowest(n_places);
    decimal d = decimal_read(bound->text, n_places);
    bool is_exactly_zero = is_zero(d.digits) && !d.is_inexact && !d.is_huge;
    d.is_negative = d.is_negative != negates && !is_exactly_zero;
    if (d.is_huge) return d.is_negative ? decimal_lowest(n_places) : d;

    int place = n_places - 1, last_seen = digits_next_nonzero(d.digits, 0) + DOUBLE_DIGITS - 1;
    bool keeps_distance = is_exclusive && n_places == ALL_PLACES && last_seen < place;
    if (keeps_distance) place = last_seen;
    if (!d.is_negative && (is_exclusive || d.is_inexact))
        add_one_at(&d, place);
    else if (keeps_distance || (is_exclusive && !d.is_inexact))
        subtract_one_at(&d, place);
    return d;
}

static decimal decimal_larger(decimal a, decimal b) {
    if (a.is_huge || b.is_huge) return a.is_huge ? a : b;
    if (a.is_negative != b.is_negative) return a.is_negative ? b : a;
    return (memcmp(a.digits, b.digits, ALL_PLACES) > 0) != a.is_negative ? a : b;
}

// The least x that the schema allows, or with `negates` the least -x.
static decimal read_least(const json *schema, bool negates, int n_places) {
    const json *bound = json_get(schema, negates ? "maximum" : "minimum");
    const json *exclusive = json_get(schema, negates ? "exclusiveMaximum" : "exclusiveMinimum");
    return decimal_larger(round_inwards(bound, negates, json_bool(exclusive, false), n_places),
                          round_inwards(exclusive, negates, true, n_places));
}

// The magnitudes m for which m >= least and -m >= opposite.
static digit_range range_between(decimal least, decimal opposite) {
    digit_range range = {0};
    if (!least.is_negative) memcpy(range.low, least.digits, ALL_PLACES);
    memcpy(range.high, opposite.digits, ALL_PLACES);
    range.is_empty = least.is_huge || opposite.is_huge ||
                     (!opposite.is_negative && !is_zero(opposite.digits)) ||
                     memcmp(range.low, range.high, ALL_PLACES) > 0;
    return range;
}

static number_range read_range(const json *schema, int n_places) {
    decimal least = read_least(schema, false, n_places);
    decimal least_negated = read_least(schema, true, n_places);
    decimal above_zero = {0};
    add_one_at(&above_zero, n_places - 1);
    return (number_range){range_between(least, least_negated),
                          range_between(decimal_larger(least_negated, above_zero), least)};
}

bool bounds_are_given(const json *schema) {
    return json_get(schema, "minimum") || json_get(schema, "exclusiveMinimum") ||
           json_get(schema, "maximum") || json_get(schema, "exclusiveMaximum");
}

number_bounds bounds_read(const json *schema) {
    return (number_bounds){read_range(schema, WHOLE_PLACES), read_range(schema, ALL_PLACES)};
}

bool bounds_allow_any(const number_range *range) {
    return !range->positive.is_empty || !range->negative.is_empty;
}
