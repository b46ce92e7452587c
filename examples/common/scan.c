// scan.c: reads numbers and searches bytes.
#include "common/scan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// ---- Numbers

// A double's rounding depends on at most 768 significant digits, and on whether any later one is
// not 0.
enum { REAL_MAX_DIGITS = 768 };

// Reads an exponent such as e-7, if there is one. A huge one is cut to what gives the same number.
static const char *real_read_exponent(const char *text, long long *exponent) {
    const long long limit = 1LL << 60;
    if (*text != 'e' && *text != 'E') return text;
    if (!ascii_is_digit(text[1 + (text[1] == '+' || text[1] == '-')])) return text;
    char *end;
    const long long stated = strtoll(text + 1, &end, 10);
    *exponent += stated > limit ? limit : stated < -limit ? -limit : stated;
    return end;
}

// The locale changes only the decimal point, so strtod is given the number without one: 1.25
// becomes 125e-2.
double real_read(const char *text, const char **end) {
    const char *at = text + (*text == '+' || *text == '-');
    if (!ascii_is_digit(at[*at == '.'])) {
        char *word_end = (char *)text;
        const double named = ascii_is_letter(*at) ? strtod(text, &word_end) : 0;
        if (end) *end = word_end;
        return named;
    }
    char plain[REAL_MAX_DIGITS + 32];
    size_t n_digits = 0;
    long long exponent = 0;
    bool is_fraction = false, is_inexact = false;
    for (; ascii_is_digit(*at) || (*at == '.' && !is_fraction); at++) {
        if (*at == '.') {
            is_fraction = true;
            continue;
        }
        if (is_fraction) exponent--;
        if (n_digits == REAL_MAX_DIGITS) {
            exponent++;
            is_inexact |= *at != '0';
        } else if (n_digits > 0 || *at != '0') {
            plain[n_digits++] = *at;
        }
    }
    at = real_read_exponent(at, &exponent);
    if (end) *end = at;
    snprintf(plain + n_digits, sizeof plain - n_digits, "%de%lld", is_inexact, exponent - 1);
    const double magnitude = strtod(plain, NULL);
    return *text == '-' ? -magnitude : magnitude;
}

void real_mend_point(char *text) {
    char *point = text + strspn(text, "-0123456789");
    if (!*point || *point == 'e') return;
    const char *fraction = point + strcspn(point, "0123456789");
    *point = '.';
    memmove(point + 1, fraction, strlen(fraction) + 1);
}

// ---- Searching, by the two-way algorithm of Crochemore and Perrin

typedef struct greatest_suffix {
    size_t start, period;
} greatest_suffix;

// Finds the suffix that sorts last, in the usual order of bytes or in its reverse.
static greatest_suffix find_greatest_suffix(const char *part, size_t size, bool is_reversed) {
    greatest_suffix best = {0, 1};
    for (size_t rival = 1, n_equal = 0; rival + n_equal < size;) {
        const char theirs = part[rival + n_equal], ours = part[best.start + n_equal];
        if (theirs == ours && ++n_equal < best.period) continue;
        if (theirs == ours) {
            rival += best.period;
        } else if ((theirs < ours) != is_reversed) {
            rival += n_equal + 1;
            best.period = rival - best.start;
        } else {
            best = (greatest_suffix){rival++, 1};
        }
        n_equal = 0;
    }
    return best;
}

// The part is cut in two, at a place that lets a mismatch in the right half skip all that matched.
const char *bytes_find(const char *text, size_t size, const char *part, size_t part_size) {
    if (part_size == 0) return text;
    if (part_size > size) return NULL;
    const greatest_suffix usual = find_greatest_suffix(part, part_size, false);
    const greatest_suffix reversed = find_greatest_suffix(part, part_size, true);
    const greatest_suffix right = usual.start > reversed.start ? usual : reversed;
    const size_t cut = right.start, last = size - part_size;
    size_t skip = right.period; // after a mismatch in the left half
    if (memcmp(part, part + right.period, cut) != 0)
        skip = (cut > part_size - cut ? cut : part_size - cut) + 1;
    for (size_t at = 0; at <= last;) {
        const char *candidate = memchr(text + at + cut, part[cut], last - at + 1);
        if (!candidate) break;
        at = (size_t)(candidate - text) - cut;
        size_t end = cut + 1;
        while (end < part_size && text[at + end] == part[end]) end++;
        if (end == part_size && memcmp(text + at, part, cut) == 0) return text + at;
        at += end < part_size ? end - cut + 1 : skip;
    }
    return NULL;
}
