// limits.c: finds stop strings in content that comes in pieces.
#include "chat/reply/limits.h"

#include <string.h>

// Passes on the first `size` bytes that are held.
static void release(reply_limits *limits, size_t size) {
    buffer *held = &limits->held;
    if (!size) return;
    limits->hook(limits->user, REPLY_CONTENT, held->data, size);
    held->size -= size;
    memmove(held->data, held->data + size, held->size);
}

// The place of the first whole stop string, which it sets, or else of the first that may grow
// whole.
static size_t find_stop(reply_limits *limits) {
    const buffer *held = &limits->held;
    size_t first_partial = held->size;
    for (size_t at = 0; at < held->size; at++) {
        for (int i = 0; i < limits->n_stops; i++) {
            const json *stop = limits->stops[i];
            size_t left = held->size - at, size = stop->size;
            if (memcmp(held->data + at, stop->text, size < left ? size : left) != 0) continue;
            if (size <= left) {
                limits->stop_string = stop;
                return at;
            }
            if (at < first_partial) first_partial = at;
        }
    }
    return first_partial;
}

void reply_limits_hear(void *user, reply_event event, const char *text, size_t size) {
    reply_limits *limits = user;
    if (limits->is_reached) return;
    if (event == REPLY_CONTENT) {
        buffer_add(&limits->held, text, size);
        release(limits, find_stop(limits));
        limits->is_reached = limits->stop_string;
    } else {
        release(limits, limits->held.size);
        limits->hook(limits->user, event, text, size);
        limits->is_reached = limits->single_call && event == REPLY_CALL_END;
    }
}

bool reply_limits_finish(reply_limits *limits) {
    if (!limits->is_reached) release(limits, limits->held.size);
    return !limits->held.failed;
}

void reply_limits_free(reply_limits *limits) { buffer_free(&limits->held); }
