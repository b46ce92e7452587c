// dates.c: a small table from the hash of a conversation's start to a moment.
// A request is known by its messages through the last reply, or if it has none, by all of them. Its
// conversation is that of any request that was a start of it. Each conversation's first request is
// kept, and so is its second, since a later conversation may well open with the same words.
#include "server/dates.h"

#include "common/disk.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 64 * DATES_MAX_ENTRIES };

typedef struct entry {
    uint64_t key;
    size_t n_replies;
    bool is_first; // of its conversation's requests
    moment began;
} entry;

struct dates {
    pthread_mutex_t lock;
    disk_path path;                   // empty: there is no file
    entry entries[DATES_MAX_ENTRIES]; // the last is the one that was used last
    size_t count;
};

// ---- The table

static void remove_entry(dates *d, size_t index) {
    d->count--;
    memmove(d->entries + index, d->entries + index + 1, (d->count - index) * sizeof(entry));
}

static void add_entry(dates *d, entry added) {
    if (d->count == DATES_MAX_ENTRIES) remove_entry(d, 0);
    d->entries[d->count++] = added;
}

static void renew_entry(dates *d, entry renewed) {
    for (size_t i = d->count; i-- > 0;)
        if (d->entries[i].key == renewed.key) remove_entry(d, i);
    add_entry(d, renewed);
}

// ---- The file, which has an entry on each line. Without it, conversations only get today's date.

static void read_file(dates *d) {
    buffer text = {0};
    char *at = buffer_read_file(&text, d->path.text, MAX_FILE_BYTES, NULL) ? text.data : NULL;
    while (at && *at) {
        entry e = {.key = strtoull(at, &at, 16)};
        e.n_replies = strtoul(at, &at, 10);
        e.is_first = strtol(at, &at, 10) != 0;
        e.began.time = (uint32_t)strtoul(at, &at, 10);
        e.began.offset = (int32_t)strtol(at, &at, 10);
        if (*at++ != '\n') break;
        add_entry(d, e);
    }
    buffer_free(&text);
}

static void write_file(const dates *d) {
    buffer text = {0};
    for (const entry *e = d->entries; e < d->entries + d->count; e++)
        buffer_format(&text, "%016" PRIx64 " %zu %d %" PRId64 " %" PRId64 "\n", e->key,
                      e->n_replies, e->is_first, e->began.time, e->began.offset);
    if (!text.failed) disk_write_text(d->path.text, text.data, NULL);
    buffer_free(&text);
}

dates *dates_open(const char *folder, infer_error *error) {
    dates *d = calloc(1, sizeof *d);
    if (!d) {
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
        return NULL;
    }
    pthread_mutex_init(&d->lock, NULL);
    if (folder) {
        d->path = disk_join(folder, "dates", ".txt");
        read_file(d);
    }
    return d;
}

void dates_close(dates *d) {
    if (d) pthread_mutex_destroy(&d->lock);
    free(d);
}

// ---- Conversations

// FNV-1a of a value's strings and numbers. The JSON parser's depth limit bounds the recursion.
static uint64_t hash_value(uint64_t hash, const json *value) {
    for (size_t i = 0; value && value->text && i <= value->size; i++)
        hash = (hash ^ (uint8_t)value->text[i]) * 0x100000001b3;
    for (const json *item = json_first(value); item; item = json_next(item))
        hash = hash_value(hash, item);
    return hash;
}

// Reasoning is left out, since some clients send it back only for the turn in progress.
static uint64_t hash_message(uint64_t hash, const json *message) {
    hash = hash_value(hash, json_get(message, "role"));
    hash = hash_value(hash, json_get(message, "content"));
    return hash_value(hash, json_get(message, "tool_calls"));
}

moment moment_now(void) {
    time_t now = time(NULL);
    struct tm local = {0};
    localtime_r(&now, &local);
    return (moment){now, local.tm_gmtoff};
}

// Lists the hashes of the messages before the first reply, and through each reply.
static void list_keys(buffer *keys, const json *messages) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const json *message = json_first(messages); message; message = json_next(message)) {
        bool is_reply = json_equals(json_get(message, "role"), "assistant");
        if (is_reply && !keys->size) buffer_add(keys, &hash, sizeof hash);
        hash = hash_message(hash, message);
        if (is_reply) buffer_add(keys, &hash, sizeof hash);
    }
    if (!keys->size) buffer_add(keys, &hash, sizeof hash);
}

static moment find_beginning(dates *d, const uint64_t *keys, size_t n_replies, moment now) {
    const entry *earlier = NULL, *same = NULL;
    for (const entry *e = d->entries; e < d->entries + d->count; e++) {
        if (e->n_replies > n_replies || e->key != keys[e->n_replies]) continue;
        if (e->n_replies == n_replies)
            same = e;
        else if (!earlier || e->n_replies > earlier->n_replies)
            earlier = e;
    }
    bool is_retry = same && now.time - same->began.time <= DATES_RETRY_SECONDS;
    entry found = {keys[n_replies], n_replies, .is_first = !earlier, .began = now};
    if (earlier || is_retry) found.began = earlier ? earlier->began : same->began;
    bool is_kept = !earlier || earlier->is_first;
    bool is_new = is_kept && !(same && same->began.time == found.began.time);
    if (earlier) renew_entry(d, *earlier);
    if (is_kept) renew_entry(d, found);
    if (is_new && *d->path.text) write_file(d);
    return found.began;
}

struct tm dates_find(dates *d, const json *messages, moment now) {
    buffer keys = {0};
    list_keys(&keys, messages);
    moment began = now;
    pthread_mutex_lock(&d->lock);
    if (!keys.failed)
        began =
            find_beginning(d, (const uint64_t *)keys.data, keys.size / sizeof(uint64_t) - 1, now);
    pthread_mutex_unlock(&d->lock);
    buffer_free(&keys);
    struct tm local = {0};
    gmtime_r(&(time_t){(time_t)(began.time + began.offset)}, &local);
    return local;
}
