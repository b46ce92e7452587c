// dates.c: a small table from the hash of a conversation's start to a moment.
// A request is known by its messages through the last reply, or if it has none, by all of them. Its
// conversation is that of any request that was a start of it. Each conversation's first request is
// kept, and so is its second, since a later conversation may well open with the same words.
#include "server/dates.h"

#include "common/disk.h"
#include "platform/platform.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 64 * DATES_MAX_ENTRIES, MAX_SHORTER = 64 };

typedef struct entry {
    uint64_t key;
    size_t n_replies;
    bool is_first; // of its conversation's requests
    moment began;
    bool is_renewed; // since the file was last written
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
    renewed.is_renewed = true;
    add_entry(d, renewed);
}

// ---- The file, which has an entry on each line. Without it, conversations only get today's date.

// Replaces the table, if there is a file.
static void read_file(dates *d) {
    buffer text = {0};
    char *at = buffer_read_file(&text, d->path.text, MAX_FILE_BYTES, NULL) ? text.data : NULL;
    if (at) d->count = 0;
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

// Servers that share the folder, as a router's models do, may have written the file since this one
// did. So the table becomes the file's, with this server's changes on top.
static void merge_file(dates *d) {
    buffer changes = {0};
    for (const entry *e = d->entries; e < d->entries + d->count; e++)
        if (e->is_renewed) buffer_add(&changes, e, sizeof *e);
    if (!changes.failed) read_file(d);
    for (size_t i = 0; i < changes.size / sizeof(entry); i++)
        renew_entry(d, ((const entry *)changes.data)[i]);
    buffer_free(&changes);
}

static void write_file(dates *d) {
    merge_file(d);
    buffer text = {0};
    for (const entry *e = d->entries; e < d->entries + d->count; e++)
        buffer_format(&text, "%016" PRIx64 " %zu %d %" PRId64 " %" PRId64 "\n", e->key,
                      e->n_replies, e->is_first, e->began.time, e->began.offset);
    if (!text.failed && disk_write_text(d->path.text, text.data, NULL))
        for (entry *e = d->entries; e < d->entries + d->count; e++) e->is_renewed = false;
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

// FNV-1a.
static uint64_t hash_bytes(uint64_t hash, const char *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) hash = (hash ^ (uint8_t)bytes[i]) * 0x100000001b3;
    return hash;
}

static uint64_t hash_end_of_text(uint64_t hash) { return hash_bytes(hash, "", 1); }

// Hashes a value's strings and numbers. The JSON parser's depth limit bounds the recursion.
static uint64_t hash_value(uint64_t hash, const json *value) {
    if (value && value->text) hash = hash_end_of_text(hash_bytes(hash, value->text, value->size));
    for (const json *item = json_first(value); item; item = json_next(item))
        hash = hash_value(hash, item);
    return hash;
}

// The size of a message's text without the notes that an agent adds for one turn only: system
// messages, and <system-reminder> blocks after the user's words.
static size_t lasting_size(const json *message) {
    static const char open[] = "\n\n<system-reminder>", close[] = "</system-reminder>";
    const json *content = json_get(message, "content");
    int64_t own_size = json_natural(json_get(message, "own_size"));
    size_t size = own_size >= 0 && own_size < content->size ? (size_t)own_size : content->size;
    for (size_t at = size; at-- > 0;) {
        if (!string_starts(content->text + at, open)) continue;
        size_t end = size;
        while (end > at && content->text[end - 1] == '\n') end--;
        if (end - at < strlen(close) || !string_starts(content->text + end - strlen(close), close))
            break;
        size = at;
    }
    return size;
}

typedef struct request_keys {
    buffer turns; // the hashes of the messages before the first reply, and through each reply
    // The keys of shorter first requests that this one adds to: those that ended at one of its last
    // messages or paragraphs before the first reply. It is a ring.
    uint64_t shorter[MAX_SHORTER];
    size_t n_shorter;
} request_keys;

// Reasoning is left out, since some clients send it back only for the turn in progress.
static uint64_t hash_message(uint64_t hash, const json *message, request_keys *keys) {
    const char *text = json_get(message, "content")->text;
    size_t size = lasting_size(message);
    bool is_opening = !keys->turns.size && json_equals(json_get(message, "role"), "user");
    hash = hash_value(hash, json_get(message, "role"));
    for (size_t at = 0; at <= size; at++) {
        if (is_opening && (at == size || string_starts(text + at, "\n\n")))
            keys->shorter[keys->n_shorter++ % MAX_SHORTER] = hash_end_of_text(hash);
        if (at < size) hash = hash_bytes(hash, text + at, 1);
    }
    return hash_value(hash_end_of_text(hash), json_get(message, "tool_calls"));
}

moment moment_now(void) {
    time_t now = time(NULL);
    return (moment){now, platform_utc_offset(now)};
}

static void list_keys(request_keys *keys, const json *messages) {
    buffer *turns = &keys->turns;
    uint64_t hash = 0xcbf29ce484222325;
    for (const json *message = json_first(messages); message; message = json_next(message)) {
        bool is_reply = json_equals(json_get(message, "role"), "assistant");
        if (is_reply && !turns->size) buffer_add(turns, &hash, sizeof hash);
        hash = hash_message(hash, message, keys);
        if (is_reply) buffer_add(turns, &hash, sizeof hash);
    }
    if (!turns->size) buffer_add(turns, &hash, sizeof hash);
}

static bool is_recent(const entry *e, moment now) {
    return e && now.time - e->began.time <= DATES_RETRY_SECONDS;
}

// A recent first request that got no reply before the user added to it, or NULL.
static const entry *find_shorter(const dates *d, const request_keys *keys, moment now) {
    size_t n = keys->n_shorter < MAX_SHORTER ? keys->n_shorter : MAX_SHORTER;
    for (size_t e = d->count; e-- > 0;) {
        if (d->entries[e].n_replies || !is_recent(&d->entries[e], now)) continue;
        for (size_t i = 0; i < n; i++)
            if (keys->shorter[i] == d->entries[e].key) return &d->entries[e];
    }
    return NULL;
}

static moment find_beginning(dates *d, const request_keys *request, moment now) {
    const uint64_t *keys = (const uint64_t *)request->turns.data;
    size_t n_replies = request->turns.size / sizeof *keys - 1;
    const entry *earlier = NULL, *same = NULL;
    for (const entry *e = d->entries; e < d->entries + d->count; e++) {
        if (e->n_replies > n_replies || e->key != keys[e->n_replies]) continue;
        if (e->n_replies == n_replies)
            same = e;
        else if (!earlier || e->n_replies > earlier->n_replies)
            earlier = e;
    }
    const entry *source = earlier;
    if (!source) source = is_recent(same, now) ? same : find_shorter(d, request, now);
    entry found = {keys[n_replies], n_replies, .is_first = !earlier, .began = now};
    if (source) found.began = source->began;
    bool is_kept = !earlier || earlier->is_first;
    bool is_new = is_kept && !(same && same->began.time == found.began.time);
    if (earlier) renew_entry(d, *earlier);
    if (is_kept) renew_entry(d, found);
    if (is_new && *d->path.text) write_file(d);
    return found.began;
}

struct tm dates_find(dates *d, const json *messages, moment now) {
    request_keys keys = {0};
    list_keys(&keys, messages);
    moment began = now;
    pthread_mutex_lock(&d->lock);
    if (!keys.turns.failed) began = find_beginning(d, &keys, now);
    pthread_mutex_unlock(&d->lock);
    buffer_free(&keys.turns);
    struct tm local = {0};
    platform_split_time((time_t)(began.time + began.offset), &local);
    return local;
}
