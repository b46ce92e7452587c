// strings.h: the functions on text and dates that Windows' C library lacks.
#ifndef PLATFORM_STRINGS_H
#define PLATFORM_STRINGS_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

// Whether all of the text matches a pattern of *, ? and sets such as [a-cx].
bool platform_matches(const char *pattern, const char *text);

// Whether `part` occurs in the text, in any case of its ASCII letters.
bool platform_contains(const char *text, const char *part);

// The columns that a terminal gives a Unicode character, or -1 if that is unknown.
int platform_character_width(uint32_t code);

// Reads a date of HTTP, such as "Sun, 06 Nov 1994 08:49:37 GMT".
bool platform_parse_date(const char *text, time_t *time);

// Is gmtime_r.
void platform_split_time(time_t time, struct tm *parts);

// The seconds by which local time is ahead of UTC at that time.
int64_t platform_utc_offset(time_t time);

#endif
