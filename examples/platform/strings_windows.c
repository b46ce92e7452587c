// strings_windows.c: strings.h on Windows.
#include "platform/strings.h"

#ifdef _WIN32
#include "platform/win32.h"

#include <stdio.h>
#include <string.h>

// Returns what follows the pattern's first item if that matches the character, or else NULL.
static const char *match_one(const char *pattern, char c) {
    const char *end = *pattern == '[' ? strchr(pattern, ']') : NULL;
    if (!end) return *pattern == '?' || *pattern == c ? pattern + 1 : NULL;
    for (const char *first = pattern + 1; first < end;) {
        const char *last = first[1] == '-' && first + 2 < end ? first + 2 : first;
        if (c >= *first && c <= *last) return end + 1;
        first = last + 1;
    }
    return NULL;
}

// After a mismatch, the last star takes one more character.
bool platform_matches(const char *pattern, const char *text) {
    const char *after_star = NULL, *after_taken = NULL;
    while (*text) {
        const char *rest = match_one(pattern, *text);
        if (*pattern == '*') {
            after_star = ++pattern;
            after_taken = text;
        } else if (rest) {
            pattern = rest;
            text++;
        } else if (after_star) {
            pattern = after_star;
            text = ++after_taken;
        } else {
            return false;
        }
    }
    return !pattern[strspn(pattern, "*")];
}

bool platform_contains(const char *text, const char *part) {
    for (; _strnicmp(text, part, strlen(part)) != 0; text++)
        if (!*text) return false;
    return true;
}

// Windows has no function for this. The table has the large blocks of East Asian characters and
// emoji, and Windows knows the combining marks.
int platform_character_width(uint32_t code) {
    static const struct {
        uint32_t first, last;
        int width;
    } ranges[] = {
        {0x0000, 0x02ff, 1},   {0x1100, 0x115f, 2},   {0x200b, 0x200f, 0},   {0x2e80, 0x303e, 2},
        {0x3041, 0x3096, 2},   {0x309b, 0xa4cf, 2},   {0xac00, 0xd7a3, 2},   {0xf900, 0xfaff, 2},
        {0xfe00, 0xfe0f, 0},   {0xfe30, 0xfe6f, 2},   {0xff01, 0xff60, 2},   {0xffe0, 0xffe6, 2},
        {0x1f300, 0x1f64f, 2}, {0x1f680, 0x1f6ff, 2}, {0x1f900, 0x1faff, 2}, {0x20000, 0x3fffd, 2},
    };
    for (size_t i = 0; i < ARRAYSIZE(ranges); i++)
        if (code >= ranges[i].first && code <= ranges[i].last) return ranges[i].width;
    WORD type = 0;
    if (code <= 0xffff) GetStringTypeW(CT_CTYPE3, &(wchar_t){(wchar_t)code}, 1, &type);
    return type & C3_NONSPACING && !(type & C3_ALPHA) ? 0 : 1;
}

bool platform_parse_date(const char *text, time_t *time) {
    static const char months[] = "JanFebMarAprMayJunJulAugSepOctNovDec";
    struct tm date = {0};
    char month[4];
    const bool is_whole = sscanf(text, "%*3s, %2d %3s %4d %2d:%2d:%2d", &date.tm_mday, month,
                                 &date.tm_year, &date.tm_hour, &date.tm_min, &date.tm_sec) == 6;
    const char *found = is_whole ? strstr(months, month) : NULL;
    if (!found) return false;
    date.tm_mon = (int)(found - months) / 3;
    date.tm_year -= 1900;
    *time = _mkgmtime(&date);
    return true;
}

void platform_split_time(time_t time, struct tm *parts) { gmtime_s(parts, &time); }

int64_t platform_utc_offset(time_t time) {
    struct tm local;
    return localtime_s(&local, &time) == 0 ? _mkgmtime(&local) - time : 0;
}
#endif
