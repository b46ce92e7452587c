// rules.h: what a reply may be, as goals for the automaton. reply_rules.c has reasoning and calls,
// and value_rules.c the values within them.
#ifndef RULES_H
#define RULES_H

#include "chat/grammar/automaton.h"
#include "chat/grammar/grammar.h"
#include "chat/grammar/shape.h"

enum {
    RULE_VALUE = GOAL_NESTED,
    RULE_TEXT = GOAL_RULE,
    RULE_PATTERN, // of markers.h, with the goal `other` in place of its *
    RULE_CALL,
    RULE_CLASSES,
    RULE_STRING, // after `count` characters
    RULE_RAW_STRING,
    RULE_ARRAY,        // after `count` items
    RULE_OBJECT,       // after the members in the list `other`; `count` is 0 before the first
    RULE_MEMBER,       // likewise, but one must come
    RULE_NAMED_MEMBER, // likewise, and the schema must name it
    RULE_OTHER_KEY,    // after `count` bytes, which are those of member `index`
};

typedef struct callable_tool {
    const char *name;
    const shape *arguments;
} callable_tool;

typedef struct reply_rules {
    automaton *automaton;
    const chat_dialect *dialect;
    shape_store shapes;
    const shape *anything;
    callable_tool *tools;
    int n_tools;
    bool single_call;
    // Each list ends in NULL. Reasoning that the model goes on to close has the signs of a draft.
    const char *text_signs[5], *thought_signs[8], *draft_signs[4], *string_signs[2];
} reply_rules;

// Starts from zeroed rules, which must not move. Free them even if it fails.
bool rules_begin(reply_rules *r, const grammar_options *options, state_id *start,
                 infer_error *error);
void rules_free(reply_rules *r);

// Each of these makes a goal that `next` follows.
goal_id rule_text(reply_rules *r, const char *text, goal_id next);
goal_id rule_pattern(reply_rules *r, const char *pattern, goal_id name, goal_id next);
goal_id rule_run(reply_rules *r, const char *byte_class, int least, int most, goal_id next);
goal_id rule_free(reply_rules *r, const char *const *signs, goal_id next);
goal_id rule_value(reply_rules *r, const shape *s, value_style style, unsigned types, int room,
                   goal_id next);

goal_id rule_either(reply_rules *r, goal_id one, goal_id other);

void expand_value_rule(reply_rules *r, const goal *rule);

#endif
