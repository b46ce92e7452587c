// dates.h: remembers when each conversation began. A template that prints the date does so near the
// prompt's start, so a conversation that was told the next day's would have to be read again.
#ifndef DATES_H
#define DATES_H

#include "common/json.h"

#include <time.h>

enum {
    DATES_MAX_ENTRIES = 2048,   // two for a conversation; those that were used longest ago give way
    DATES_RETRY_SECONDS = 3600, // until then, a first request may be repeated or added to
};

// A moment, and how many seconds the local time was ahead of UTC.
typedef struct moment {
    int64_t time, offset;
} moment;

typedef struct dates dates; // threads may share one

// With a folder, they are kept in a file there for later runs.
dates *dates_open(const char *folder, infer_error *error);
void dates_close(dates *d);

moment moment_now(void);

// The local time at which the conversation of these messages began, which is `now` for a new one.
// The messages are as history_rewrite gives them.
struct tm dates_find(dates *d, const json *messages, moment now);

#endif
