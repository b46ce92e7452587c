// strict_rules.c: leaves a reply free until it opens a call of a strict tool, and then holds the
// call to that tool's schema.
//
// Three kinds of goal run side by side: free text, a watcher for each way in which the parser sees
// such a call open, and the calls themselves. When a watcher has seen its opening, it cuts off the
// free text, so only the call can go on. After the call, the text is free again.
#include "chat/grammar/rules.h"

static goal_id strict_calls(reply_rules *r, const char *opening) {
    return rule_goal(r, (goal){opening, .kind = RULE_STRICT_CALLS});
}

goal_id rule_watched_text(reply_rules *r) {
    static const char *const no_signs[] = {NULL};
    goal_id calls = strict_calls(r, r->dialect->call_open);
    return rule_goal(r, (goal){no_signs, calls, .kind = GOAL_FREE, .is_watcher = true});
}

static goal_id watched_markup(reply_rules *r, const char *markup, goal_id next) {
    r->makes_watchers = true;
    goal_id watcher = rule_pattern(r, markup, 0, next);
    r->makes_watchers = false;
    return watcher;
}

// In a list of calls, a later one has no marker. So it is watched for only until the list ends, and
// after the bracket that closes some arguments.
static goal_id watched_list(reply_rules *r) {
    goal_id later =
        watched_markup(r, MARKER_CLOSE_ROUND "~", strict_calls(r, r->dialect->next_open));
    return rule_goal(r, (goal){r->list_signs, later, .kind = GOAL_FREE, .is_watcher = true});
}

// What follows the arguments of a strict call. A list may go on with a call of any tool.
static goal_id after_strict_call(reply_rules *r) {
    const chat_dialect *d = r->dialect;
    goal_id after = rule_pattern(r, d->call_close, 0, rule_watched_text(r));
    if (d->next_open) {
        goal_id other =
            watched_markup(r, ",", rule_either(r, watched_list(r), rule_watched_text(r)));
        after = rule_either(r, after, rule_either(r, strict_calls(r, d->next_open), other));
    }
    return d->arguments == STYLE_TAGS ? after : rule_marker_blanks(r, after);
}

static void offer_watcher(reply_rules *r, const char *opening, pattern_reading reading,
                          const char *name) {
    r->makes_watchers = true;
    goal_id cut = rule_goal(r, (goal){.kind = GOAL_CUT});
    rule_offer(r, rule_pattern_as(r, reading, opening, rule_text(r, name, 0), cut));
    r->makes_watchers = false;
}

// The sooner the cut, the less of a wrong call can be written. But the start of a loose call is
// also the start of a parameter that has the tool's name, so there all of the lookahead must come.
void expand_strict_calls(reply_rules *r, const char *opening) {
    const chat_dialect *d = r->dialect;
    goal_id after = after_strict_call(r);
    if (opening == d->call_open) {
        rule_offer(r, rule_end(r));
        if (d->next_open) rule_offer(r, watched_markup(r, d->call_signs[0], watched_list(r)));
    }
    for (const callable_tool *tool = r->tools; tool < r->tools + r->n_tools; tool++) {
        goal_id name = rule_text(r, tool->name, 0), arguments = rule_arguments(r, tool, after);
        offer_watcher(r, opening, READING_ONE_AHEAD, tool->name);
        rule_offer(r, rule_pattern_as(r, READING_LENIENT, opening, name, arguments));
        if (!d->loose_open) continue;
        offer_watcher(r, d->loose_open, READING_WHOLE, tool->name);
        rule_offer(r, rule_pattern_as(r, READING_LENIENT, d->loose_open, name, arguments));
    }
}
