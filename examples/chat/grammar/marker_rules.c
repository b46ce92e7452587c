// marker_rules.c: the text that a pattern of markers.h stands for.
#include "chat/grammar/rules.h"

enum { MAX_CALL_DIGITS = 6 };

goal_id rule_pattern_as(reply_rules *r, pattern_reading reading, const char *pattern, goal_id name,
                        goal_id next) {
    if (!pattern) return next;
    return rule_goal(r,
                     (goal){pattern, next, name, .kind = RULE_PATTERN, .style = (uint8_t)reading});
}

goal_id rule_pattern(reply_rules *r, const char *pattern, goal_id name, goal_id next) {
    return rule_pattern_as(r, READING_PROPER, pattern, name, next);
}

// The goal for the same pattern, from `rest` on.
static goal_id pattern_from(reply_rules *r, const goal *g, const char *rest) {
    return rule_pattern_as(r, g->style, rest, g->other, g->next);
}

static goal_id begin_choices(reply_rules *r, const goal *g) {
    const char *choice = g->subject;
    bool takes_all = g->style >= READING_LENIENT || (*choice == '(' && g->style == READING_PROPER);
    goal_id any = pattern_from(r, g, choice + 1);
    while (takes_all && *(choice = marker_choice_end(choice + 1)) == ';')
        any = rule_either(r, any, pattern_from(r, g, choice + 1));
    return any;
}

static goal_id begin_lookahead(reply_rules *r, const goal *g) {
    const char *rest = (const char *)g->subject + 1;
    if (g->style == READING_WHOLE) return pattern_from(r, g, rest);
    if (g->style != READING_ONE_AHEAD) return g->next;
    return rule_pattern_as(r, READING_LAST_BYTE, rest, g->other, g->next);
}

goal_id begin_pattern(reply_rules *r, const goal *g) {
    const char *pattern = g->subject;
    if (!*pattern) return g->next;
    bool is_lenient = g->style >= READING_LENIENT;
    int max_blanks = is_lenient ? MARKER_MAX_RUN : MAX_MARKER_BLANKS;
    goal_id rest = pattern_from(r, g, pattern + 1);
    switch (*pattern) {
    case '^': return begin_lookahead(r, g);
    case '(':
    case '[': return begin_choices(r, g);
    case ';': return pattern_from(r, g, marker_choice_end(pattern + 1));
    case ']':
    case ')': return rest;
    case '~': return rule_run(r, WHITESPACE, 0, max_blanks, rest);
    case '$': return rule_run(r, "\n", 0, max_blanks, rest);
    case '#': return rule_run(r, DIGITS, 1, is_lenient ? MARKER_MAX_RUN : MAX_CALL_DIGITS, rest);
    case '*':
    case '&': {
        goal name = *automaton_get(r->automaton, g->other);
        name.next = rest;
        return rule_goal(r, name);
    }
    default:
        return rule_byte(r, marker_byte(*pattern), g->style == READING_LAST_BYTE ? g->next : rest);
    }
}
