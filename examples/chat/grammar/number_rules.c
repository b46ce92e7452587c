// number_rules.c: numbers, with and without bounds. For one with bounds, every place that its first
// digit may have is tried at once. Each later digit is then limited only while all before it have
// been those of a bound.
#include "chat/grammar/rules.h"

enum { MAX_EXPONENT_DIGITS = 2, UNITS_PLACE = WHOLE_PLACES - 1 };

// The `types` of a RULE_DIGIT.
enum { ON_LOW_BOUND = 1, ON_HIGH_BOUND = 2, MAY_HAVE_FRACTION = 4, IS_SCIENTIFIC = 8 };

static goal_id any_number(reply_rules *r, bool may_have_fraction, goal_id next) {
    if (may_have_fraction) {
        goal_id power = rule_run(r, DIGITS, 1, MAX_EXPONENT_DIGITS, next);
        next = rule_either(r, next, rule_run(r, "eE", 1, 1, rule_run(r, "+-", 0, 1, power)));
        next = rule_either(r, next, rule_text(r, ".", rule_run(r, DIGITS, 1, WHOLE_PLACES, next)));
    }
    goal_id digits = rule_run(r, "1-9", 1, 1, rule_run(r, DIGITS, 0, WHOLE_PLACES - 1, next));
    return rule_run(r, "-", 0, 1, rule_either(r, rule_text(r, "0", next), digits));
}

static goal_id exact_exponent(reply_rules *r, int power, goal_id next) {
    int size = power < 0 ? -power : power;
    next = rule_byte(r, (char)('0' + size % 10), next);
    next = size < 10 ? rule_run(r, "0", 0, 1, next) : rule_byte(r, (char)('0' + size / 10), next);
    next = power < 0 ? rule_text(r, "-", next) : rule_run(r, "+", 0, 1, next);
    return rule_run(r, "eE", 1, 1, next);
}

// Offers the digits from `first` to `last`, which must all stand alike to the bounds.
static void offer_digits(reply_rules *r, goal g, int first, int last) {
    const digit_range *range = g.subject;
    bool follows_point = g.index == (g.types & IS_SCIENTIFIC ? g.count + 1 : WHOLE_PLACES);
    if (first != range->low[g.index]) g.types &= ~ON_LOW_BOUND;
    if (last != range->high[g.index]) g.types &= ~ON_HIGH_BOUND;
    g.index++;
    goal_id digit = rule_range(r, '0' + first, '0' + last, rule_goal(r, g));
    rule_offer(r, rule_text(r, follows_point ? "." : "", digit));
}

void expand_digit(reply_rules *r, goal g) {
    const digit_range *range = g.subject;
    int place = g.index;
    bool is_first = place == g.count, is_scientific = g.types & IS_SCIENTIFIC;
    bool is_enough =
        !(g.types & ON_LOW_BOUND) || digits_next_nonzero(range->low, place) == ALL_PLACES;
    if (is_enough && is_scientific && !is_first)
        rule_offer(r, exact_exponent(r, UNITS_PLACE - g.count, g.next));
    if (is_enough && !is_scientific && place >= WHOLE_PLACES) rule_offer(r, g.next);
    if (place == (g.types & MAY_HAVE_FRACTION ? ALL_PLACES : WHOLE_PLACES)) return;

    int least = g.types & ON_LOW_BOUND ? range->low[place] : 0;
    int most = g.types & ON_HIGH_BOUND ? range->high[place] : 9;
    if (!least && is_first && (is_scientific || place < UNITS_PLACE)) least = 1;
    if (least <= most) offer_digits(r, g, least, least);
    if (least + 1 < most) offer_digits(r, g, least + 1, most - 1);
    if (least < most) offer_digits(r, g, most, most);
}

static goal_id bounded_magnitude(reply_rules *r, const digit_range *range, bool may_have_fraction,
                                 goal_id next) {
    int first_of_high = digits_next_nonzero(range->high, 0);
    int first_of_low = digits_next_nonzero(range->low, 0);
    goal_id all = 0;
    for (int place = 0; place <= first_of_low && place < ALL_PLACES; place++) {
        if (place < first_of_high && place != UNITS_PLACE) continue;
        goal g = {range, next, .index = place, .count = place, .kind = RULE_DIGIT};
        g.types = ON_LOW_BOUND | (place <= first_of_high ? ON_HIGH_BOUND : 0) |
                  (may_have_fraction ? MAY_HAVE_FRACTION : 0);
        if (place <= UNITS_PLACE) all = rule_either(r, all, rule_goal(r, g));
        g.types |= IS_SCIENTIFIC;
        if (may_have_fraction) all = rule_either(r, all, rule_goal(r, g));
    }
    return all;
}

void offer_number(reply_rules *r, const shape *s, bool may_have_fraction, goal_id next) {
    if (!s->bounds) {
        rule_offer(r, any_number(r, may_have_fraction, next));
        return;
    }
    const number_range *range = may_have_fraction ? &s->bounds->reals : &s->bounds->integers;
    if (!range->positive.is_empty)
        rule_offer(r, bounded_magnitude(r, &range->positive, may_have_fraction, next));
    if (!range->negative.is_empty)
        rule_offer(
            r, rule_text(r, "-", bounded_magnitude(r, &range->negative, may_have_fraction, next)));
}
