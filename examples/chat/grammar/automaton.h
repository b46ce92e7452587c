// automaton.h: follows every way in which a reply may go on, a byte at a time.
//
// A goal is some text that must come, and then another goal. A state is the set of goals of which
// any may come next. Equal goals and equal states have equal ids, so a move is worked out only
// once.
#ifndef AUTOMATON_H
#define AUTOMATON_H

#include "common/util.h"

typedef uint32_t goal_id, state_id; // the state 0 allows nothing

// Symbols are bytes, and these.
enum {
    SYMBOL_CONTROL = 256, // comes before the bytes of a control token
    SYMBOL_STOP,
    SYMBOL_CHARACTER, // is allowed only where any that needs no escape in JSON would do
    N_SYMBOLS
};

enum {
    GOAL_BYTE,   // `index`, which may also be SYMBOL_CHARACTER
    GOAL_RANGE,  // a byte from `index` to `count`, and no control token
    GOAL_RUN,    // from `index` to `count` bytes of a class such as "a-z_", and no control token
    GOAL_FREE,   // any text without one of a list of signs; `count` bytes of sign `index` are seen
    GOAL_END,    // a stop token
    GOAL_EITHER, // `other` or `next`
    GOAL_CUT,    // the move that reaches it is made again, without the goals that are watchers
    GOAL_LINK,   // of a list
    GOAL_NESTED, // a rule that can occur within itself
    GOAL_RULE,   // this and later kinds are the other rules, which the expander defines
};

typedef struct goal {
    const void *subject;
    goal_id next, other;
    int32_t index, count;
    uint16_t kind;
    uint8_t style, types;
    uint16_t room, is_watcher;
} goal;

typedef struct automaton automaton;

// Calls automaton_offer with each goal that a rule can begin with. Every one must be able to end.
typedef void goal_expander(void *user, const goal *rule);

// Returns NULL if memory ran out.
CHAT_PRIVATE automaton *automaton_new(goal_expander *expand, void *user, const heap_hooks *heap);
CHAT_PRIVATE void automaton_free(automaton *a);

CHAT_PRIVATE goal_id automaton_goal(automaton *a, goal g);
CHAT_PRIVATE const goal *automaton_get(const automaton *a, goal_id id);
CHAT_PRIVATE void automaton_offer(automaton *a, goal_id id);

CHAT_PRIVATE state_id automaton_start(automaton *a, goal_id first);

// If there is no room for more goals, a move that needs them gives 0 until the next tidying.
CHAT_PRIVATE state_id automaton_move(automaton *a, state_id from, int symbol);

// If room is short, forgets all but one state and returns true. Every id has then changed.
CHAT_PRIVATE bool automaton_tidy(automaton *a, state_id *kept);

#endif
