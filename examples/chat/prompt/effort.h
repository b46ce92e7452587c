// effort.h: maps the reasoning effort that a client asks for to a level that the template takes.
// Each family knows a few levels, and some templates raise on any other.
#ifndef EFFORT_H
#define EFFORT_H

#include "chat/prompt/trial.h"

typedef struct effort_levels {
    unsigned taken; // a bit for each of the usual levels, from the lowest
    bool takes_any_word;
} effort_levels;

// Tries each level on the template. `trained` names the only ones that count, or is NULL.
CHAT_PRIVATE effort_levels effort_find(trials *t, const char *trained);

// The nearest level that is taken, and of two that are equally near the higher. NULL leaves the
// template's default. `source` is the template's.
CHAT_PRIVATE const char *effort_choose(effort_levels levels, const char *source, const char *asked);

#endif
