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

int main(void) {
    RUN(test_conversations);
    RUN(test_the_least_used_give_way);
    return check_summary();
}
