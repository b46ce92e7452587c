// rules.h: what a reply may be, as goals for the automaton. reply_rules.c has reasoning and calls,
// value_rules.c the values within them, and the other files of rules have parts of those two.
#ifndef RULES_H
#define RULES_H

#include "chat/grammar/automaton.h"
#include "chat/grammar/grammar.h"
#include "chat/grammar/shape.h"

// Blanks are counted, or a model that is denied its favourite token could write them for ever.
enum { MAX_MARKER_BLANKS = 4 };

enum {
    RULE_VALUE = GOAL_NESTED,
    RULE_TEXT = GOAL_RULE,
    RULE_PATTERN,      // of markers.h, with the goal `other` in place of its *
    RULE_CALL,         // that opens with the pattern `subject`
    RULE_STRICT_CALLS, // likewise
    RULE_DIGIT,        // at the place `index`, of a number whose first was at the place `count`
    RULE_CLASSES,
    RULE_MATCHED_STRING, // in the state `index` of a DFA, after `count` characters
    RULE_STRING,         // after `count` characters
    RULE_RAW_STRING,
    RULE_ARRAY,        // after `count` items
    RULE_OBJECT,       // after the members in the list `other`; `count` is 0 before the first
    RULE_MEMBER,       // likewise, but one must come
    RULE_NAMED_MEMBER, // likewise, and the schema must name it
    RULE_OTHER_KEY,    // after `count` bytes, which are those of member `index`
};

// How much of a pattern is generated. From READING_LENIENT on, it is all that the parser accepts.
typedef enum pattern_reading {
    READING_PROPER,       // without the mistakes
    READING_FIRST_CHOICE, // and with only the first of each choice
    READING_LENIENT,
    READING_ONE_AHEAD, // through the first byte after the ^ that is not a blank
    READING_LAST_BYTE, // the part of that which follows the ^
    READING_WHOLE,     // through all that follows the ^
} pattern_reading;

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
    bool makes_watchers; // every goal that is made now is one
    // Each list ends in NULL. Reasoning that the model goes on to close has the signs of a draft.
    const char *text_signs[5], *thought_signs[8], *draft_signs[4], *string_signs[2];
    const char *list_signs[2]; // of the end of a list of calls
} reply_rules;

// Starts from zeroed rules, which must not move. Free them even if it fails.
CHAT_PRIVATE bool rules_begin(reply_rules *r, const grammar_options *options, state_id *start,
                              infer_error *error);
CHAT_PRIVATE void rules_free(reply_rules *r);

// ---- reply_rules.c

CHAT_PRIVATE goal_id rule_goal(reply_rules *r, goal g);
CHAT_PRIVATE void rule_offer(reply_rules *r, goal_id id);
CHAT_PRIVATE goal_id rule_either(reply_rules *r, goal_id one, goal_id other);
CHAT_PRIVATE goal_id rule_end(reply_rules *r);

// Here and below, a function with a `next` makes a goal that `next` follows.
CHAT_PRIVATE goal_id rule_byte(reply_rules *r, char byte, goal_id next);
CHAT_PRIVATE goal_id rule_range(reply_rules *r, int first_byte, int last_byte, goal_id next);
CHAT_PRIVATE goal_id rule_text(reply_rules *r, const char *text, goal_id next);
CHAT_PRIVATE goal_id rule_run(reply_rules *r, const char *byte_class, int least, int most,
                              goal_id next);
CHAT_PRIVATE goal_id rule_free(reply_rules *r, const char *const *signs, goal_id next);
CHAT_PRIVATE goal_id rule_marker_blanks(reply_rules *r, goal_id next);
CHAT_PRIVATE goal_id rule_arguments(reply_rules *r, const callable_tool *tool, goal_id next);

// ---- marker_rules.c

CHAT_PRIVATE goal_id rule_pattern(reply_rules *r, const char *pattern, goal_id name, goal_id next);
CHAT_PRIVATE goal_id rule_pattern_as(reply_rules *r, pattern_reading reading, const char *pattern,
                                     goal_id name, goal_id next);
CHAT_PRIVATE goal_id begin_pattern(reply_rules *r, const goal *g);

// ---- strict_rules.c

CHAT_PRIVATE goal_id rule_watched_text(reply_rules *r);
CHAT_PRIVATE void expand_strict_calls(reply_rules *r, const char *opening);

// ---- value_rules.c, number_rules.c and text_rules.c

CHAT_PRIVATE goal_id rule_value(reply_rules *r, const shape *s, value_style style, unsigned types,
                                int room, goal_id next);
CHAT_PRIVATE void expand_value_rule(reply_rules *r, const goal *rule);
CHAT_PRIVATE void offer_number(reply_rules *r, const shape *s, bool may_have_fraction,
                               goal_id next);
CHAT_PRIVATE void expand_digit(reply_rules *r, goal g);
CHAT_PRIVATE void expand_matched_string(reply_rules *r, goal g);

#endif
