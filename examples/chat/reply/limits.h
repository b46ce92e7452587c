// limits.h: passes on a reply's events until its content reaches a stop string, or until it
// has made the one call that it may. Reasoning and arguments are not searched for stop strings.
#ifndef REPLY_LIMITS_H
#define REPLY_LIMITS_H

#include "chat/reply/parser.h"

// The caller sets the first group of fields and the heap of `held`, and zeroes the rest.
typedef struct reply_limits {
    const json *const *stops; // strings that are not empty
    int n_stops;
    bool single_call;
    reply_hook *hook; // its text is not followed by a NUL
    void *user;

    bool is_reached;         // later events are dropped
    const json *stop_string; // that was reached, if one was
    buffer held;             // content that may be the start of a stop string
} reply_limits;

// A reply_hook, whose `user` is the limits.
CHAT_PRIVATE void reply_limits_hear(void *user, reply_event event, const char *text, size_t size);

// Passes on what was held back. Returns false if memory ran out at any time.
CHAT_PRIVATE bool reply_limits_finish(reply_limits *limits);
CHAT_PRIVATE void reply_limits_free(reply_limits *limits);

#endif
