// reply_rules.c: the order of reasoning, content and calls, generated from a dialect's patterns.
#include "chat/grammar/rules.h"

#include <stdlib.h>
#include <string.h>

// Blanks are counted, or a model that is denied its favourite token could write them for ever.
enum { MAX_MARKER_BLANKS = 4, MAX_CALL_DIGITS = 6, MAX_TOOLS = 1024 };

// ---- Making goals

goal_id rule_text(reply_rules *r, const char *text, goal_id next) {
    return *text ? automaton_goal(r->automaton, (goal){text, next, .kind = RULE_TEXT}) : next;
}

goal_id rule_pattern(reply_rules *r, const char *pattern, goal_id name, goal_id next) {
    if (!pattern) return next;
    return automaton_goal(r->automaton, (goal){pattern, next, name, .kind = RULE_PATTERN});
}

goal_id rule_run(reply_rules *r, const char *byte_class, int least, int most, goal_id next) {
    goal run = {byte_class, next, .index = least, .count = most, .kind = GOAL_RUN};
    return most > 0 ? automaton_goal(r->automaton, run) : next;
}

goal_id rule_free(reply_rules *r, const char *const *signs, goal_id next) {
    return automaton_goal(r->automaton, (goal){signs, next, .kind = GOAL_FREE});
}

goal_id rule_either(reply_rules *r, goal_id one, goal_id other) {
    return automaton_goal(r->automaton, (goal){.next = one, .other = other, .kind = GOAL_EITHER});
}

static goal_id blanks(reply_rules *r, goal_id next) {
    return rule_run(r, WHITESPACE, 0, MAX_MARKER_BLANKS, next);
}

static goal_id the_end(reply_rules *r) {
    return automaton_goal(r->automaton, (goal){.kind = GOAL_END});
}

static goal_id any_call(reply_rules *r) {
    return automaton_goal(r->automaton, (goal){.kind = RULE_CALL});
}

static goal_id one_byte(reply_rules *r, char byte, goal_id next) {
    goal g = {.next = next, .index = (unsigned char)byte, .kind = GOAL_BYTE};
    return automaton_goal(r->automaton, g);
}

// ---- Expanding them

static goal_id begin_pattern(reply_rules *r, const char *pattern, goal_id name, goal_id next) {
    if (!*pattern || *pattern == '^') return next;
    if (*pattern == ';') return rule_pattern(r, marker_choice_end(pattern + 1), name, next);
    goal_id rest = rule_pattern(r, pattern + 1, name, next);
    switch (*pattern) {
    case '(':
        while (*(pattern = marker_choice_end(pattern + 1)) == ';')
            rest = rule_either(r, rest, rule_pattern(r, pattern + 1, name, next));
        return rest;
    case '[':
    case ']':
    case ')': return rest;
    case '~': return blanks(r, rest);
    case '$': return rule_run(r, "\n", 0, MAX_MARKER_BLANKS, rest);
    case '#': return rule_run(r, DIGITS, 1, MAX_CALL_DIGITS, rest);
    case '*': {
        goal g = *automaton_get(r->automaton, name);
        g.next = rest;
        return automaton_goal(r->automaton, g);
    }
    default: return one_byte(r, *pattern, rest);
    }
}

static void offer_calls(reply_rules *r) {
    const chat_dialect *d = r->dialect;
    goal_id after = rule_pattern(r, d->calls_close, 0, the_end(r));
    if (!r->single_call) after = rule_either(r, after, any_call(r));
    after = rule_pattern(r, d->call_close, 0, blanks(r, after));
    if (d->arguments != STYLE_TAGS) after = blanks(r, after);
    for (const callable_tool *tool = r->tools; tool < r->tools + r->n_tools; tool++) {
        goal_id name = rule_text(r, tool->name, 0);
        goal_id arguments =
            rule_value(r, tool->arguments, d->arguments, TYPE_OBJECT, SHAPE_MAX_DEPTH, after);
        automaton_offer(r->automaton, rule_pattern(r, d->call_open, name, arguments));
    }
}

static void expand(void *user, const goal *rule) {
    reply_rules *r = user;
    const char *text = rule->subject;
    if (rule->kind == RULE_TEXT)
        automaton_offer(r->automaton, one_byte(r, *text, rule_text(r, text + 1, rule->next)));
    else if (rule->kind == RULE_PATTERN)
        automaton_offer(r->automaton, begin_pattern(r, text, rule->other, rule->next));
    else if (rule->kind == RULE_CALL)
        offer_calls(r);
    else
        expand_value_rule(r, rule);
}

// ---- The whole reply

static void list_signs(reply_rules *r, bool has_tools) {
    const chat_dialect *d = r->dialect;
    const char **thought = r->thought_signs, **draft = r->draft_signs;
    *thought++ = *draft++ = d->think_end;
    for (size_t i = 0; i < LENGTH_OF(d->markup_signs) && d->markup_signs[i]; i++)
        *thought++ = *draft++ = d->markup_signs[i];
    for (size_t i = 0; has_tools && i < LENGTH_OF(d->call_signs); i++)
        *thought++ = r->text_signs[i] = d->call_signs[i];
    r->string_signs[0] = d->arguments == STYLE_BARE ? d->quote : d->value_end;
}

// Reasoning that holds a draft of a call must be closed, since the parser takes a draft for text
// only if more follows it. Other reasoning may run straight into the calls.
static goal_id reasoning(reply_rules *r, goal_id answer, goal_id calls) {
    goal_id closing = rule_pattern(r, r->dialect->think_close, 0, answer);
    if (!calls) return rule_free(r, r->thought_signs, closing);
    return rule_either(r, rule_free(r, r->draft_signs, closing),
                       rule_free(r, r->thought_signs, calls));
}

static goal_id whole_reply(reply_rules *r, const grammar_options *o, const shape *content) {
    const chat_dialect *d = r->dialect;
    goal_id calls = 0, answer = 0;
    if (r->n_tools) calls = blanks(r, rule_pattern(r, d->calls_open, 0, blanks(r, any_call(r))));
    if (o->choice != TOOL_CHOICE_REQUIRED) {
        if (!content) return rule_free(r, r->text_signs, the_end(r)); // tool_choice is "none"
        unsigned types = o->schema ? TYPE_ANY : TYPE_OBJECT;
        answer = rule_value(r, content, STYLE_JSON, types, SHAPE_MAX_DEPTH, the_end(r));
        answer = rule_pattern(r, d->content_open, 0, blanks(r, answer));
    }
    answer = rule_either(r, answer, calls);
    goal_id thought = reasoning(r, answer, calls);
    if (o->in_reasoning) return thought;
    if (o->skips_reasoning) return answer;
    return rule_either(r, answer, blanks(r, rule_pattern(r, d->think_open, 0, thought)));
}

// ---- Setting up

// Agents' tools are full of patterns and ranges, so these are left to the tool itself.
static bool add_tool(reply_rules *r, const json *tool, infer_error *error) {
    const json *name = tool_name(tool), *schema = tool_parameters(tool);
    if (!marker_is_name(name->text, name->size) || strpbrk(name->text, WHITESPACE))
        return BAD_REQUEST(error, "this model cannot call a tool named \"%.200s\"", name->text);
    const shape *arguments = NULL;
    if (schema_check(schema, false, error))
        arguments = shape_compile(&r->shapes, schema, r->dialect->quote, error);
    if (!arguments) return failure_prefix(error, name->text), false;
    if (!(shape_types(arguments, SHAPE_MAX_DEPTH) & TYPE_OBJECT))
        return BAD_REQUEST(error, "no object fits the parameters of the tool \"%s\"", name->text);
    r->tools[r->n_tools++] = (callable_tool){name->text, arguments};
    return true;
}

static bool add_tools(reply_rules *r, const grammar_options *o, infer_error *error) {
    bool is_required = o->choice == TOOL_CHOICE_REQUIRED;
    const char *only = is_required ? o->tool_name : NULL;
    if (is_required && !r->dialect->call_open)
        return BAD_REQUEST(error,
                           "tool_choice: this model's template has no known form of tool call");
    if (o->choice == TOOL_CHOICE_NONE || !r->dialect->call_open) return true;
    r->tools = calloc(MAX_TOOLS, sizeof *r->tools);
    if (!r->tools) return FAILURE_MEMORY(error);
    r->single_call = o->single_call || only || !*r->dialect->call_close;
    for (const json *tool = json_first(o->tools); tool; tool = json_next(tool)) {
        const json *name = tool_name(tool);
        if (!name || (only && !json_equals(name, only))) continue;
        if (tool_find(o->tools, name->text, name->size) != tool) continue; // as the parser does
        if (r->n_tools == MAX_TOOLS)
            return BAD_REQUEST(error, "tools: there are over %d", MAX_TOOLS);
        if (!add_tool(r, tool, error)) return failure_prefix(error, "tools"), false;
    }
    if (r->n_tools || !is_required) return true;
    return only ? BAD_REQUEST(error, "tool_choice: there is no tool named \"%.200s\"", only)
                : BAD_REQUEST(error, "tool_choice: a call is required, but there are no tools");
}

static const shape *content_shape(reply_rules *r, const json *schema, infer_error *error) {
    const shape *s = NULL;
    if (schema_check(schema, true, error)) s = shape_compile(&r->shapes, schema, NULL, error);
    if (shape_types(s, SHAPE_MAX_DEPTH)) return s;
    if (s)
        (void)BAD_REQUEST(error, "no value of at most %d levels fits the schema", SHAPE_MAX_DEPTH);
    failure_prefix(error, "response_format");
    return NULL;
}

bool rules_begin(reply_rules *r, const grammar_options *options, state_id *start,
                 infer_error *error) {
    r->dialect = options->dialect;
    r->automaton = automaton_new(expand, r);
    if (!r->automaton) return FAILURE_MEMORY(error);
    r->anything = shape_compile(&r->shapes, NULL, NULL, error);
    if (!r->anything || !add_tools(r, options, error)) return false;
    const shape *content = options->json_content ? content_shape(r, options->schema, error) : NULL;
    if (options->json_content && !content) return false;
    list_signs(r, json_first(options->tools));
    *start = automaton_start(r->automaton, whole_reply(r, options, content));
    return *start || BAD_REQUEST(error, "the schemas are too large to enforce");
}

void rules_free(reply_rules *r) {
    automaton_free(r->automaton);
    shape_store_free(&r->shapes);
    free(r->tools);
}
