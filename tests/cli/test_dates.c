// test_dates.c: which day each request is told that it is.
#include "check.h"
#include "scratch.h"
#include "server/dates.h"

#include <string.h>

#define MINUTE INT64_C(60)
#define HOUR (60 * MINUTE)
#define DAY (24 * HOUR)

// Each letter is a message: the user's and the model's in turn. Times count from the 1st, at 0:00.
static int day_of(dates *d, const char *letters, int64_t time) {
    buffer text = {0};
    for (size_t i = 0; letters[i]; i++)
        buffer_format(&text, "%s{\"role\":\"%s\",\"content\":\"%c\"}", i ? "," : "[",
                      i % 2 ? "assistant" : "user", letters[i]);
    buffer_add_string(&text, "]");
    json *messages = json_parse(text.data, text.size, NULL);
    int day = dates_find(d, messages, (moment){time + HOUR, -HOUR}).tm_mday;
    json_free(messages);
    buffer_free(&text);
    return day;
}

static void test_conversations(void) {
    static const struct {
        const char *name, *letters;
        int64_t time;
        int day;
    } steps[] = {
        {"a first request", "a", DAY - MINUTE, 1},
        {"its retry after midnight", "a", DAY + MINUTE, 1},
        {"another conversation", "b", DAY + MINUTE, 2},
        {"the second turn", "aAc", DAY + 2 * HOUR, 1},
        {"the first words again, days later", "a", 5 * DAY, 6},
        {"the old conversation goes on", "aAcBd", 5 * DAY, 1},
        {"and so does the new one", "aCc", 6 * DAY, 6},
        {"a message is edited", "aAeDd", 7 * DAY, 1},
        {"a prompt with an example", "xXa", 8 * DAY, 9},
        {"another with that example, a day later", "xXb", 9 * DAY, 10},
        {"which goes on", "xXbBc", 10 * DAY, 10},
    };
    disk_path folder = scratch_make();
    const char *folders[] = {NULL, folder.text};
    for (size_t k = 0; k < LENGTH_OF(folders); k++) {
        dates *d = dates_open(folders[k], NULL);
        for (size_t i = 0; i < LENGTH_OF(steps); i++) {
            int day = day_of(d, steps[i].letters, steps[i].time);
            CHECK(day == steps[i].day, "%s: day %d", steps[i].name, day);
            if (!folders[k]) continue;
            dates_close(d); // a restart
            d = dates_open(folders[k], NULL);
        }
        dates_close(d);
    }
    scratch_remove(folder.text);
}

// Each pair of requests stands on either side of midnight.
static void test_first_requests_that_change(void) {
#define USER(text) "{\"role\":\"user\",\"content\":\"" text "\"}"
#define NOTED "{\"role\":\"user\",\"content\":\"a\\n\\nnote\",\"own_size\":1}"
#define REMINDER "\\n\\n<system-reminder>b\\n\\nc</system-reminder>"
#define TURN ",{\"role\":\"assistant\",\"content\":\"A\"}," USER("z")
    static const struct {
        const char *name, *before, *after;
        int64_t pause;
        int day;
    } cases[] = {
        {"a second message", USER("a"), USER("a") "," USER("b"), MINUTE, 1},
        {"a second block", USER("a"), USER("a\\n\\nb"), MINUTE, 1},
        {"a second message and a reply", USER("a"), USER("a") "," USER("b") TURN, MINUTE, 1},
        {"a note is gone", NOTED, USER("a") TURN, 9 * HOUR, 1},
        {"a note has come", USER("a"), NOTED TURN, 9 * HOUR, 1},
        {"reminders are gone", USER("a" REMINDER REMINDER), USER("a") TURN, 9 * HOUR, 1},
        {"a reminder before the words", USER("a" REMINDER "b"), USER("a" REMINDER "c"), MINUTE, 2},
        {"a longer word", USER("a"), USER("ab"), MINUTE, 2},
        {"another question", USER("a") "," USER("b"), USER("a") "," USER("c"), MINUTE, 2},
        {"the same opening, much later", USER("a"), USER("a\\n\\nb"), 9 * HOUR, 2},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        dates *d = dates_open(NULL, NULL);
        int day = 0;
        for (int is_after = 0; is_after < 2; is_after++) {
            char *text = string_format("[%s]", is_after ? cases[i].after : cases[i].before);
            json *messages = json_parse(text, strlen(text), NULL);
            moment now = {is_after ? DAY + cases[i].pause : DAY - MINUTE, 0};
            day = dates_find(d, messages, now).tm_mday;
            json_free(messages);
            free(text);
        }
        CHECK(day == cases[i].day, "%s: day %d", cases[i].name, day);
        dates_close(d);
    }
}

static void test_the_least_used_give_way(void) {
    dates *d = dates_open(NULL, NULL);
    CHECK(day_of(d, "a", 0) == 1 && day_of(d, "b", 0) == 1, "two begin");
    for (int i = 0; i < DATES_MAX_ENTRIES; i++) {
        char letters[] = {
            (char)('c' + i % 16), (char)('A' + i / 16 % 16), 'c', (char)('A' + i / 256), 'c', 0};
        day_of(d, letters, DAY);
        if (i % 100 == 0) day_of(d, "aAc", DAY);
    }
    CHECK(day_of(d, "aAcBd", DAY) == 1, "the one that went on is kept");
    CHECK(day_of(d, "bAc", DAY) == 2, "the other is not");
    dates_close(d);
}

static void test_servers_share_a_folder(void) {
    disk_path folder = scratch_make();
    dates *one = dates_open(folder.text, NULL), *other = dates_open(folder.text, NULL);
    CHECK(day_of(one, "a", 0) == 1 && day_of(other, "b", 0) == 1, "each begins a conversation");
    dates_close(one);
    dates_close(other);
    dates *later = dates_open(folder.text, NULL);
    CHECK(day_of(later, "aAc", DAY) == 1 && day_of(later, "bAc", DAY) == 1, "both are kept");
    dates_close(later);
    scratch_remove(folder.text);
}

int main(void) {
    RUN(test_conversations);
    RUN(test_first_requests_that_change);
    RUN(test_the_least_used_give_way);
    RUN(test_servers_share_a_folder);
    return check_summary();
}
