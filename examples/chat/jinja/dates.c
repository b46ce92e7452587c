// dates.c: strftime_now. It writes what glibc's strftime does in the C locale, on every system and
// whatever the program's locale is.
#include "chat/jinja/builtins.h"

#include <stdio.h>
#include <string.h>

// localtime is not safe in threads, and mktime is. The first call takes the time in UTC for a local
// time, and the second corrects the error.
static bool date_find_local(struct tm *date) {
    enum { DAY = 24 * 60 * 60 };
    const time_t now = time(NULL);
    *date = (struct tm){
        .tm_year = 70, .tm_mday = 1 + (int)(now / DAY), .tm_sec = (int)(now % DAY), .tm_isdst = -1};
    const time_t guess = mktime(date);
    if (guess == (time_t)-1) return false;
    date->tm_sec += (int)difftime(now, guess);
    return mktime(date) != (time_t)-1;
}

// The pattern that a conversion stands for, or NULL.
static const char *date_expansion(char conversion) {
    switch (conversion) {
    case 'c': return "%a %b %e %H:%M:%S %Y";
    case 'D':
    case 'x': return "%m/%d/%y";
    case 'F': return "%Y-%m-%d";
    case 'r': return "%I:%M:%S %p";
    case 'R': return "%H:%M";
    case 'T':
    case 'X': return "%H:%M:%S";
    default: return NULL;
    }
}

// Writes a conversion with its usual padding. Returns false if there is none of that letter.
static bool date_convert(char *field, size_t capacity, char conversion, const struct tm *date) {
    static const char *const days[] = {"Sunday",   "Monday", "Tuesday", "Wednesday",
                                       "Thursday", "Friday", "Saturday"};
    static const char *const months[] = {"January",   "February", "March",    "April",
                                         "May",       "June",     "July",     "August",
                                         "September", "October",  "November", "December"};
    const bool is_morning = date->tm_hour < 12;
    *field = 0;
    switch (conversion) {
    case 'a': snprintf(field, capacity, "%.3s", days[date->tm_wday]); break;
    case 'A': snprintf(field, capacity, "%s", days[date->tm_wday]); break;
    case 'b':
    case 'h': snprintf(field, capacity, "%.3s", months[date->tm_mon]); break;
    case 'B': snprintf(field, capacity, "%s", months[date->tm_mon]); break;
    case 'p': snprintf(field, capacity, "%s", is_morning ? "AM" : "PM"); break;
    case 'P': snprintf(field, capacity, "%s", is_morning ? "am" : "pm"); break;
    case 'k': snprintf(field, capacity, "%2d", date->tm_hour); break;
    case 'l': snprintf(field, capacity, "%2d", (date->tm_hour + 11) % 12 + 1); break;
    case 's': snprintf(field, capacity, "%lld", (long long)mktime(&(struct tm[]){*date}[0])); break;
    default: // these are standard, and the same in all locales
        if (!conversion || !strchr("CdegGHIjmMnStuUVwWyYzZ%", conversion)) return false;
        if (!strftime(field, capacity, (char[]){'%', conversion, 0}, date)) *field = 0;
    }
    return true;
}

// A flag drops the padding (-), pads with spaces (_) or zeros (0), or makes capitals (^).
static const char *date_apply_flag(char *field, char flag) {
    for (char *c = field; flag == '^' && *c; c++)
        if (*c >= 'a' && *c <= 'z') *c -= 'a' - 'A';
    for (char *c = field; (*c == '0' || *c == ' ') && c[1]; c++) {
        if (flag == '-') field = c + 1;
        if (flag == '_') *c = ' ';
        if (flag == '0') *c = '0';
    }
    return field;
}

// What is not a conversion is written as it stands.
static void date_write(jinja *j, builder *b, const char *pattern, const struct tm *date) {
    for (const char *at = pattern; *at;) {
        const bool has_flag = at[0] == '%' && at[1] && strchr("-_0^", at[1]);
        const char *conversion = at + 1 + has_flag;
        char field[128];
        if (*at == '%' && date_expansion(*conversion)) {
            date_write(j, b, date_expansion(*conversion), date);
        } else if (*at == '%' && date_convert(field, sizeof field, *conversion, date)) {
            builder_add(j, b, str_of(has_flag ? date_apply_flag(field, at[1]) : field));
        } else {
            builder_add(j, b, (str){.data = at++, .size = 1});
            continue;
        }
        at = conversion + 1;
    }
}

value date_format_now(const call *c) {
    str given = value_as_str(c->j, c->at[0]);
    char pattern[256];
    if (given.size >= sizeof pattern) return JINJA_WRONG(c->j, "the time's format is too long");
    snprintf(pattern, sizeof pattern, "%.*s", (int)given.size, given.data);
    struct tm date = c->j->now ? *c->j->now : (struct tm){0};
    if (!c->j->now && !date_find_local(&date)) return JINJA_WRONG(c->j, "cannot tell the time");
    builder b = {0};
    jinja_spend(c->j, 100);
    date_write(c->j, &b, pattern, &date);
    return builder_value(&b);
}
