// test_scan.c: the chat library's own numbers, searches, dates and case, against the C library's.
#include "chat/jinja/render.h"
#include "check.h"
#include "common/scan.h"

#include <locale.h>
#include <math.h>
#include <string.h>

static void check_number(const char *text) {
    char *expected_end;
    const char *end;
    const double expected = strtod(text, &expected_end), found = real_read(text, &end);
    const bool is_same = found == expected && !signbit(found) == !signbit(expected);
    CHECK((is_same || (isnan(found) && isnan(expected))) && end == expected_end, "%.40s gives %a",
          text, found);
}

static void test_numbers(void) {
    static const char *const cases[] = {"0",
                                        "-0.0",
                                        ".5",
                                        "5.",
                                        "+1.25e+2x",
                                        "1e",
                                        "1e+",
                                        "1.2.3",
                                        "1,5",
                                        ".",
                                        "-",
                                        "",
                                        "e5",
                                        "inf",
                                        "-Infinity",
                                        "nan",
                                        "0.000123",
                                        "4.9e-324",
                                        "1.7976931348623157e308",
                                        "1e99999999999999999999",
                                        "1e-99999999999999999999",
                                        "0e99999999999999999999"};
    for (size_t i = 0; i < LENGTH_OF(cases); i++) check_number(cases[i]);
    char text[2100];
    // 2^53 + 1 lies halfway between two doubles, so its last digit decides.
    for (int last = 0; last < 2; last++) {
        snprintf(text, sizeof text, "9007199254740993.%02000d", last);
        check_number(text);
        snprintf(text, sizeof text, "9007199254740993%02000de-2000", last);
        check_number(text);
        snprintf(text, sizeof text, "0.%02000de2000", last);
        check_number(text);
    }
    uint64_t seed = 1;
    for (int i = 0; i < 5000; i++) {
        snprintf(text, sizeof text, "%.*g", 1 + check_below(&seed, 20),
                 ldexp(check_uniform(&seed), check_below(&seed, 200) - 100));
        check_number(text);
    }
}

static void test_decimal_points(void) {
    static const char *const cases[][2] = {
        {"-1,25e+03", "-1.25e+03"}, {"10\u066b5", "10.5"}, {"1e+03", "1e+03"}, {"7", "7"}};
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        char text[16];
        snprintf(text, sizeof text, "%s", cases[i][0]);
        real_mend_point(text);
        CHECK(strcmp(text, cases[i][1]) == 0, "%s", text);
    }
}

static void test_searches(void) {
    uint64_t seed = 2;
    for (int i = 0; i < 200000; i++) {
        char text[40], part[10];
        const size_t size = (size_t)check_below(&seed, sizeof text + 1);
        const size_t part_size = (size_t)check_below(&seed, sizeof part + 1);
        for (size_t k = 0; k < size; k++) text[k] = "\0a\xff"[check_below(&seed, 2 + i % 2)];
        for (size_t k = 0; k < part_size; k++) part[k] = "\0a\xff"[check_below(&seed, 2 + i % 2)];
        CHECK(bytes_find(text, size, part, part_size) == memmem(text, size, part, part_size),
              "case %d", i);
    }
}

// A plain search would compare 4e12 bytes.
static void test_a_search_takes_linear_time(void) {
    enum { SIZE = 4 << 20 };
    char *text = memset(check_alloc(SIZE, 1), 'a', SIZE), *part = check_alloc(SIZE / 2, 1);
    for (size_t odd = 0; odd < SIZE / 2; odd += SIZE / 4 - 1) {
        memset(part, 'a', SIZE / 2);
        part[odd] = 'b';
        CHECK(!bytes_find(text, SIZE, part, SIZE / 2), "b at %zu", odd);
    }
    free(text);
    free(part);
}

static bool renders(const char *source, const struct tm *now, const char *expected) {
    jinja_template *parsed = jinja_parse(source, strlen(source), NULL, NULL);
    if (!parsed) return false;
    jinja j = jinja_begin(NULL, &(infer_error){0});
    j.now = now;
    const str output = jinja_render(&j, parsed, (list){0});
    const bool is_same = !j.failed && output.size == strlen(expected) &&
                         (!output.size || memcmp(output.data, expected, output.size) == 0);
    jinja_end(&j);
    jinja_free(parsed);
    return is_same;
}

static void test_dates(void) {
#ifdef __GLIBC__
    static const char *const flags[] = {"", "-", "_", "0"};
    for (time_t t = 1700000000; t < 1740000000; t += 2718281) {
        struct tm date;
        localtime_r(&t, &date);
        for (const char *c = "aAbBcCdDeFgGhHIjklmMpPrRsStTuUVwWxXyYzZ%Q"; *c; c++) {
            for (size_t f = 0; f < (strchr("deHIjklmMSy", *c) ? LENGTH_OF(flags) : 1); f++) {
                char pattern[16], source[64], expected[128];
                snprintf(pattern, sizeof pattern, "<%%%s%c %%^b>%%", flags[f], *c);
                snprintf(source, sizeof source, "{{ strftime_now('%s') }}", pattern);
                strftime(expected, sizeof expected, pattern, &date);
                CHECK(renders(source, &date, expected), "%s is not %s", pattern, expected);
            }
        }
    }
#else
    check_skip("it compares with glibc's strftime");
#endif
}

static void test_the_local_time(void) {
    static const char *const zones[] = {"UTC0", "EST5EDT,M3.2.0,M11.1.0", "NPT-5:45",
                                        "NZST-12NZDT,M9.5.0,M4.1.0/3"};
    for (size_t i = 0; i < LENGTH_OF(zones); i++) {
        setenv("TZ", zones[i], 1);
        tzset();
        time_t before;
        bool is_same;
        char expected[64];
        do { // again if the minute has changed meanwhile
            before = time(NULL);
            strftime(expected, sizeof expected, "%a %F %R %z", localtime(&before));
            is_same = renders("{{ strftime_now('%a %F %R %z') }}", NULL, expected);
        } while (time(NULL) / 60 != before / 60);
        CHECK(is_same, "%s in %s", expected, zones[i]);
    }
}

static void test_case_beyond_ascii(void) {
    CHECK(renders("{{ '\u00e9\u0101\u0100\u0436\u03c2\u00df\u6a21\U00010428'.upper() }}", NULL,
                  "\u00c9\u0100\u0100\u0416\u03a3\u00df\u6a21\U00010400"),
          "upper");
    CHECK(renders("{{ '\u00c9\u0101\u0100\u0416\u00d7\u0130\U00010400'.lower() }}", NULL,
                  "\u00e9\u0101\u0101\u0436\u00d7i\U00010428"),
          "lower");
}

static void test_a_locale_with_a_comma(void) {
    if (!setlocale(LC_ALL, "de_DE.UTF-8")) {
        check_skip("the locale de_DE.UTF-8 is not installed");
        return;
    }
    const struct tm march = {.tm_year = 125, .tm_mon = 2, .tm_mday = 1};
    CHECK(renders("{{ 1.25 + '0.5' | float }} {{ 1.5e20 }} {{ strftime_now('%B') }}", &march,
                  "1.75 1.5e+20 March"),
          "in German");
    setlocale(LC_ALL, "C");
}

int main(void) {
    RUN(test_numbers);
    RUN(test_decimal_points);
    RUN(test_searches);
    RUN(test_a_search_takes_linear_time);
    RUN(test_dates);
    RUN(test_the_local_time);
    RUN(test_case_beyond_ascii);
    RUN(test_a_locale_with_a_comma);
    return check_summary();
}
