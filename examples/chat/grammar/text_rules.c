// text_rules.c: the characters of a string that follows a DFA. They are UTF-8, and in JSON they are
// escaped only where they must be.
#include "chat/grammar/rules.h"

#include <string.h>

// The characters from `low` to `high`, whose UTF-8 is a byte with the bits `lead` and then `n_tail`
// more. The first and the last value of that byte may be followed by only some values of the next.
static goal_id utf8_range(reply_rules *r, int lead, int n_tail, int low, int high, goal_id next) {
    if (!n_tail) return rule_range(r, lead | low, lead | high, next);
    int shift = 6 * n_tail, all = (1 << shift) - 1, first = low >> shift, last = high >> shift;
    goal_id tail =
        utf8_range(r, 0x80, n_tail - 1, low & all, first == last ? high & all : all, next);
    goal_id any = rule_range(r, lead | first, lead | first, tail);
    if (first == last) return any;
    tail = utf8_range(r, 0x80, n_tail - 1, 0, high & all, next);
    any = rule_either(r, any, rule_range(r, lead | last, lead | last, tail));
    if (first + 1 == last) return any;
    tail = utf8_range(r, 0x80, n_tail - 1, 0, all, next);
    return rule_either(r, any, rule_range(r, lead | (first + 1), lead | (last - 1), tail));
}

static void offer_unescaped(reply_rules *r, int low, int high, goal_id next) {
    static const int leads[] = {0, 0xc0, 0xe0, 0xf0};
    static const int starts[] = {0, 0x80, 0x800, 0x10000, CODE_LIMIT};
    for (int n_tail = 0; n_tail < 4; n_tail++) {
        int from = low > starts[n_tail] ? low : starts[n_tail];
        int to = high < starts[n_tail + 1] ? high : starts[n_tail + 1] - 1;
        if (from <= to) rule_offer(r, utf8_range(r, leads[n_tail], n_tail, from, to, next));
    }
}

static goal_id escaped_character(reply_rules *r, int code, goal_id next) {
    static const char meanings[] = "\"\\\b\f\n\r\t", names[] = "\"\\bfnrt";
    const char *named = code ? strchr(meanings, code) : NULL;
    if (named) return rule_text(r, "\\", rule_byte(r, names[named - meanings], next));
    next = rule_byte(r, "0123456789abcdef"[code % 16], next);
    return rule_text(r, code < 16 ? "\\u000" : "\\u001", next);
}

static void offer_codes(reply_rules *r, value_style style, int low, int high, goal_id next) {
    for (int code = low; style == STYLE_JSON && code <= high && code <= '\\'; code++) {
        if (code >= ' ' && code != '"' && code != '\\') continue;
        offer_unescaped(r, low, code - 1, next);
        rule_offer(r, escaped_character(r, code, next));
        low = code + 1;
    }
    offer_unescaped(r, low, high, next);
}

// The state that every character but the control characters leads to, or -1 if they differ.
static int common_move(const text_dfa *d, int state) {
    int common = dfa_move(d, state, d->n_classes - 1);
    for (int i = 0; i < d->n_classes; i++) {
        bool counts = d->class_starts[i + 1] > ' ' && !dfa_is_surrogate(d, i);
        if (counts && dfa_move(d, state, i) != common) return -1;
    }
    return common;
}

void expand_matched_string(reply_rules *r, goal g) {
    const text_dfa *d = g.subject;
    int state = g.index;
    if (dfa_accepts(d, state, g.count)) rule_offer(r, g.next);
    // Counting stops when it no longer matters, so that a long string has few states.
    if (g.count < d->min_length || d->max_length != SHAPE_NO_LIMIT) g.count++;
    for (int first = 0, end; first < d->n_classes; first = end) {
        end = first + 1;
        g.index = dfa_move(d, state, first);
        if (dfa_is_surrogate(d, first) || !dfa_can_finish(d, g.index, g.count)) continue;
        while (end < d->n_classes && !dfa_is_surrogate(d, end) &&
               dfa_move(d, state, end) == g.index)
            end++;
        offer_codes(r, g.style, (int)d->class_starts[first], (int)d->class_starts[end] - 1,
                    rule_goal(r, g));
    }
    g.index = common_move(d, state);
    if (g.index >= 0 && dfa_can_finish(d, g.index, g.count))
        rule_offer(r, rule_goal(r, (goal){.next = rule_goal(r, g),
                                          .index = SYMBOL_CHARACTER,
                                          .kind = GOAL_BYTE}));
}
