// value_rules.c: the values that fit a shape, in each style. Keys may come in any order.
#include "chat/grammar/rules.h"

#include <string.h>

enum { MAX_BLANKS = 40, MAX_BARE_KEY = 64 };

#define HEX "0-9a-fA-F"
#define TAIL "\x80-\xbf"
#define WORD "a-zA-Z0-9_.-"

// A character of a JSON string is one of these sequences of classes.
enum { FIRST_WIDE_CHARACTER = 5 };
static const char *const character_forms[][13] = {
    {" !#-[]-\x7f" MARKER_TOKEN},
    {"\\", "\"\\/bfnrt"},
    {"\\", "u", "0-9a-cefA-CEF", HEX, HEX, HEX},
    {"\\", "u", "dD", "0-7", HEX, HEX},
    {"\\", "u", "dD", "89abAB", HEX, HEX, "\\", "u", "dD", "c-fC-F", HEX, HEX},
    {"\xc2-\xdf", TAIL},
    {"\xe0", "\xa0-\xbf", TAIL},
    {"\xe1-\xec\xee\xef", TAIL, TAIL},
    {"\xed", "\x80-\x9f", TAIL},
    {"\xf0", "\x90-\xbf", TAIL, TAIL},
    {"\xf1-\xf3", TAIL, TAIL, TAIL},
    {"\xf4", "\x80-\x8f", TAIL, TAIL},
};

static goal_id value_blanks(reply_rules *r, goal_id next) {
    return rule_run(r, WHITESPACE, 0, MAX_BLANKS, next);
}

goal_id rule_value(reply_rules *r, const shape *s, value_style style, unsigned types, int room,
                   goal_id next) {
    return rule_goal(r, (goal){s, next, .kind = RULE_VALUE, .style = (uint8_t)style,
                               .types = (uint8_t)types, .room = (uint16_t)room});
}

// ---- Strings

static goal_id class_sequence(reply_rules *r, const char *const *sequence, goal_id next) {
    return *sequence ? rule_goal(r, (goal){sequence, next, .kind = RULE_CLASSES}) : next;
}

static void offer_characters(reply_rules *r, size_t first, goal_id next) {
    for (size_t i = first; i < LENGTH_OF(character_forms); i++)
        rule_offer(r, class_sequence(r, character_forms[i], next));
}

static goal_id json_characters(reply_rules *r, const shape *s, goal_id next) {
    return rule_goal(r, (goal){s, next, .kind = RULE_STRING});
}

// Counting stops when it no longer matters, so that a long string is one state.
static void expand_string(reply_rules *r, goal g) {
    const shape *s = g.subject;
    if (g.count >= s->min_length) rule_offer(r, g.next);
    if (g.count == s->max_length) return;
    if (g.count < s->min_length || s->max_length != SHAPE_NO_LIMIT) g.count++;
    goal_id next = rule_goal(r, g);
    offer_characters(r, 0, next);
    rule_offer(r, rule_goal(r, (goal){.next = next, .index = SYMBOL_CHARACTER, .kind = GOAL_BYTE}));
}

// A string in tags may hold a closing tag only to close a key of its own, as the parser reads it.
static void expand_raw_string(reply_rules *r, const goal *g) {
    goal_id closing = rule_text(r, r->dialect->value_end, rule_goal(r, *g));
    goal_id inner = rule_pattern(r, r->dialect->key_open, rule_run(r, WORD, 1, MAX_BARE_KEY, 0),
                                 rule_free(r, r->string_signs, closing));
    rule_offer(r, rule_free(r, r->string_signs, rule_either(r, g->next, inner)));
}

static goal_id string_characters(reply_rules *r, const goal *g, goal_id next) {
    const shape *s = g->subject;
    if (s->text)
        return rule_goal(r, (goal){s->text, next, .kind = RULE_MATCHED_STRING, .style = g->style});
    if (g->style == STYLE_JSON) return json_characters(r, s, next);
    if (g->style == STYLE_RAW) return rule_goal(r, (goal){.next = next, .kind = RULE_RAW_STRING});
    return rule_free(r, r->string_signs, next);
}

static goal_id string_value(reply_rules *r, const goal *g) {
    if (g->style == STYLE_RAW) return string_characters(r, g, g->next);
    const char *quote = g->style == STYLE_JSON ? "\"" : r->dialect->quote;
    return rule_text(r, quote, string_characters(r, g, rule_text(r, quote, g->next)));
}

// ---- Arrays

static void expand_array(reply_rules *r, goal g) {
    const shape *s = g.subject, *item = shape_of_item(s, g.count);
    bool is_first = !g.count;
    if (g.count >= s->min_items) rule_offer(r, value_blanks(r, rule_text(r, "]", g.next)));
    if (g.count == s->max_items || !shape_types(item, g.room)) return;
    bool is_counted = g.count < s->min_items || g.count < s->first_items.count;
    if (is_first || is_counted || s->max_items != SHAPE_NO_LIMIT) g.count++;
    goal_id value = rule_value(r, item, g.style, TYPE_ANY, g.room, rule_goal(r, g));
    rule_offer(r, rule_text(r, is_first ? "" : ",", value_blanks(r, value)));
}

// ---- Objects

// The first member that begins as the key does and goes on with `byte`; otherwise -1.
static int member_going_on(const goal *key, int byte) {
    const shape_list *members = &((const shape *)key->subject)->members;
    for (int i = key->index; i < members->count; i++) {
        const char *name = members->parts[i].key;
        if (strncmp(name, members->parts[key->index].key, (size_t)key->count) == 0 &&
            (unsigned char)name[key->count] == byte)
            return i;
    }
    return -1;
}

// A key that is no member's, or its value would escape that member's schema.
static void expand_other_key(reply_rules *r, const goal *g) {
    bool is_json = g->style == STYLE_JSON, may_be_wide = is_json;
    goal_id rest = is_json ? json_characters(r, r->anything, g->next)
                           : rule_run(r, WORD, 0, MAX_BARE_KEY - g->count, g->next);
    if ((is_json || g->count) && member_going_on(g, '\0') < 0) rule_offer(r, g->next);
    for (int byte = ' '; byte < 0x7f; byte++) {
        if (is_json ? is_one_of(byte, "\"\\") : !marker_is_word(&(char){(char)byte}, 1)) continue;
        goal longer = *g;
        longer.index = member_going_on(g, byte);
        longer.count++;
        goal_id next = longer.index < 0 ? rest : rule_goal(r, longer);
        rule_offer(r, rule_goal(r, (goal){.next = next, .index = byte, .kind = GOAL_BYTE}));
    }
    for (int byte = 0x80; byte < 0x100 && may_be_wide; byte++)
        may_be_wide = member_going_on(g, byte) < 0;
    if (may_be_wide) offer_characters(r, FIRST_WIDE_CHARACTER, rest);
}

// As in the parser, the key of a named member may end a value that is not closed. But a string that
// follows a DFA is closed in full, since the parser would take its last newline for the framing.
static goal_id tagged_value_end(reply_rules *r, goal object, const shape *value) {
    const char *close = r->dialect->value_close;
    goal_id next = rule_goal(r, object);
    if (value->has_text_rules) return rule_pattern_as(r, READING_FIRST_CHOICE, close, 0, next);
    object.kind = RULE_NAMED_MEMBER;
    return rule_either(r, rule_pattern(r, close, 0, next),
                       rule_pattern(r, r->dialect->before_key, 0, rule_goal(r, object)));
}

// A key in tags, and a value of these types.
static void offer_tagged(reply_rules *r, const char *key_open, goal_id name, const shape *value,
                         unsigned types, int room, goal_id next) {
    if (!(shape_types(value, room) & types)) return;
    next = rule_value(r, value, STYLE_RAW, types, room, next);
    rule_offer(r, rule_pattern(r, key_open, name, next));
}

// A keyword argument. Its value is JSON, or a truth as Python writes it.
static goal_id keyword_argument(reply_rules *r, goal key, const shape_part *member,
                                const shape *value, int room, goal_id next) {
    goal_id written = rule_value(r, value, STYLE_JSON, TYPE_ANY, room, next);
    if (!value->branches.count && !value->constants.count &&
        (shape_types(value, room) & TYPE_BOOLEAN))
        written = rule_either(r, written, rule_pattern(r, "(True;False)", 0, next));
    key.next = rule_text(r, "=", written);
    if (!member) return rule_goal(r, key);
    bool is_word = marker_is_word(member->key, strlen(member->key));
    return rule_text(r, is_word ? member->key : member->spelling, key.next);
}

// `member` is NULL for a key that the schema does not name.
static void offer_member(reply_rules *r, goal object, const shape_part *member) {
    const shape *s = object.subject, *value = member ? member->shape : s->other_members;
    object.kind = RULE_OBJECT;
    object.count = 1;
    if (member) object.other = rule_goal(r, (goal){member, object.other, .kind = GOAL_LINK});
    goal key = {s, .kind = RULE_OTHER_KEY, .style = object.style};
    goal_id next = rule_goal(r, object);
    if (object.style == STYLE_TAGS) {
        next = tagged_value_end(r, object, value);
        goal_id name = member ? rule_text(r, member->key, 0) : rule_goal(r, key);
        const chat_dialect *d = r->dialect;
        const char *for_others = d->json_key_open ? d->json_key_open : d->key_open;
        unsigned apart = d->string_key_open ? TYPE_STRING : 0;
        offer_tagged(r, d->string_key_open, name, value, apart, object.room, next);
        offer_tagged(r, for_others, name, value, TYPE_ANY & ~apart, object.room, next);
        return;
    }
    if (object.style == STYLE_PYTHON) {
        rule_offer(r, keyword_argument(r, key, member, value, object.room, next));
        return;
    }
    next = rule_value(r, value, object.style, TYPE_ANY, object.room, next);
    next = rule_text(r, ":", rule_run(r, " ", 0, 1, next));
    const char *quote = object.style == STYLE_JSON ? "\"" : "";
    if (!member) key.next = rule_text(r, quote, next);
    rule_offer(r, member ? rule_text(r, member->spelling, next)
                         : rule_text(r, quote, rule_goal(r, key)));
}

static void expand_object(reply_rules *r, goal g) {
    const shape *s = g.subject;
    bool is_done[SHAPE_MAX_MEMBERS] = {0}, is_tagged = g.style == STYLE_TAGS;
    for (const goal *link = automaton_get(r->automaton, g.other); link->subject;
         link = automaton_get(r->automaton, link->next))
        is_done[(const shape_part *)link->subject - s->members.parts] = true;

    bool may_close = true, may_go_on = shape_types(s->other_members, g.room);
    if (g.kind == RULE_MEMBER && may_go_on) offer_member(r, g, NULL);
    for (int i = 0; i < s->members.count; i++) {
        const shape_part *member = &s->members.parts[i];
        if (is_done[i] || !shape_types(member->shape, g.room)) continue;
        if (is_tagged && !marker_is_name(member->key, strlen(member->key))) continue;
        may_close &= !member->is_required;
        may_go_on = true;
        if (g.kind != RULE_OBJECT) offer_member(r, g, member);
    }
    if (g.kind != RULE_OBJECT) return;
    const char *closing = is_tagged ? "" : g.style == STYLE_PYTHON ? ")" : "}";
    if (may_close) rule_offer(r, value_blanks(r, rule_text(r, closing, g.next)));
    g.kind = RULE_MEMBER;
    if (may_go_on)
        rule_offer(
            r, rule_text(r, g.count && !is_tagged ? "," : "", value_blanks(r, rule_goal(r, g))));
}

// ---- Any value

static goal_id container_value(reply_rules *r, const goal *value, uint16_t kind,
                               const char *opening) {
    goal g = {value->subject, value->next, .kind = kind, .room = (uint16_t)(value->room - 1)};
    g.style = value->style == STYLE_RAW ? STYLE_JSON : value->style;
    if (g.style == STYLE_PYTHON) opening = "(";
    return rule_text(r, g.style == STYLE_TAGS ? "" : opening, rule_goal(r, g));
}

static goal_id constant_value(reply_rules *r, const goal *g, const shape_part *part) {
    // No tool has constant parameters, and these two styles could not spell them.
    if (g->style == STYLE_TAGS || g->style == STYLE_PYTHON)
        return rule_value(r, r->anything, g->style, TYPE_OBJECT, g->room, g->next);
    bool is_raw = g->style == STYLE_RAW && part->constant->type == JSON_STRING;
    return rule_text(r, is_raw ? part->constant->text : part->spelling, g->next);
}

static void expand_value(reply_rules *r, const goal *g) {
    const shape *s = g->subject;
    unsigned types = g->types & shape_types(s, g->room);
    for (int i = 0; types && i < s->branches.count; i++)
        rule_offer(r, rule_value(r, s->branches.parts[i].shape, g->style, types, g->room, g->next));
    for (int i = 0; i < s->constants.count; i++)
        if (types & schema_type_of(s->constants.parts[i].constant))
            rule_offer(r, constant_value(r, g, &s->constants.parts[i]));
    if (s->branches.count || s->constants.count) return;
    const char *truths = g->style == STYLE_RAW ? "(true;false;True;False)" : "(true;false)";
    if (types & TYPE_NULL) rule_offer(r, rule_text(r, "null", g->next));
    if (types & TYPE_BOOLEAN) rule_offer(r, rule_pattern(r, truths, 0, g->next));
    if (types & (TYPE_INTEGER | TYPE_FRACTION)) offer_number(r, s, types & TYPE_FRACTION, g->next);
    if (types & TYPE_STRING) rule_offer(r, string_value(r, g));
    if (types & TYPE_ARRAY) rule_offer(r, container_value(r, g, RULE_ARRAY, "["));
    if (types & TYPE_OBJECT) rule_offer(r, container_value(r, g, RULE_OBJECT, "{"));
}

void expand_value_rule(reply_rules *r, const goal *rule) {
    const char *const *sequence = rule->subject;
    switch (rule->kind) {
    case RULE_VALUE: expand_value(r, rule); break;
    case RULE_DIGIT: expand_digit(r, *rule); break;
    case RULE_MATCHED_STRING: expand_matched_string(r, *rule); break;
    case RULE_STRING: expand_string(r, *rule); break;
    case RULE_RAW_STRING: expand_raw_string(r, rule); break;
    case RULE_ARRAY: expand_array(r, *rule); break;
    case RULE_OTHER_KEY: expand_other_key(r, rule); break;
    case RULE_CLASSES:
        rule_offer(r, rule_run(r, *sequence, 1, 1, class_sequence(r, sequence + 1, rule->next)));
        break;
    default: expand_object(r, *rule);
    }
}
