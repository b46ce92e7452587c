// strict_rules.c: leaves a reply free until it opens a call of a strict tool, and then holds the
// call to that tool's schema.
//
// Three kinds of goal run side by side: free text, a watcher for each way in which the parser sees
// such a call open, and the calls themselves. When a watcher has seen its opening, it cuts off the
// free text, so only the call can go on. After the call, the text is free again.
#include "chat/grammar/rules.h"

goal_id rule_watched_text(reply_rules *r) {
    static const char *const no_signs[] = {NULL};
    goal_id calls = rule_goal(r, (goal){.kind = RULE_STRICT_CALLS});
    return rule_goal(r, (goal){no_signs, calls, .kind = GOAL_FREE, .is_watcher = true});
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
void expand_strict_calls(reply_rules *r) {
    const chat_dialect *d = r->dialect;
    goal_id after = rule_pattern(r, d->call_close, 0, rule_watched_text(r));
    if (d->arguments != STYLE_TAGS) after = rule_marker_blanks(r, after);
    rule_offer(r, rule_end(r));
    for (const callable_tool *tool = r->tools; tool < r->tools + r->n_tools; tool++) {
        goal_id name = rule_text(r, tool->name, 0), arguments = rule_arguments(r, tool, after);
        offer_watcher(r, d->call_open, READING_ONE_AHEAD, tool->name);
        rule_offer(r, rule_pattern_as(r, READING_LENIENT, d->call_open, name, arguments));
        if (!d->loose_open) continue;
        offer_watcher(r, d->loose_open, READING_WHOLE, tool->name);
        rule_offer(r, rule_pattern_as(r, READING_LENIENT, d->loose_open, name, arguments));
    }
}
