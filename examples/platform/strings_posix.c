// strings_posix.c: strings.h on Linux and macOS.
#include "platform/strings.h"

#ifndef _WIN32
#include <fnmatch.h>
#include <locale.h>
#include <pthread.h>
#include <string.h>
#include <wchar.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

bool platform_matches(const char *pattern, const char *text) {
    return fnmatch(pattern, text, 0) == 0;
}

bool platform_contains(const char *text, const char *part) { return strcasestr(text, part); }

static locale_t utf8;

// The second name is macOS's.
static void open_utf8(void) {
    utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!utf8) utf8 = newlocale(LC_CTYPE_MASK, "UTF-8", (locale_t)0);
}

// Only this thread's locale changes, and only for this call.
int platform_character_width(uint32_t code) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_utf8);
    locale_t before = uselocale(utf8);
    const int width = wcwidth((wchar_t)code);
    uselocale(before);
    return width;
}

bool platform_parse_date(const char *text, time_t *time) {
    struct tm date = {0};
    if (!strptime(text, "%a, %d %b %Y %H:%M:%S GMT", &date)) return false;
    *time = timegm(&date);
    return true;
}

void platform_split_time(time_t time, struct tm *parts) { gmtime_r(&time, parts); }

int64_t platform_utc_offset(time_t time) {
    struct tm local = {0};
    localtime_r(&time, &local);
    return local.tm_gmtoff;
}
#endif
