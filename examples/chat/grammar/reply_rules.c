// reply_rules.c: the order of reasoning, content and calls, generated from a dialect's patterns.
#include "chat/grammar/rules.h"

#include <string.h>

// A strict tool has several goals in a state, so fewer of those fit.
enum { MAX_TOOLS = 1024, MAX_WATCHED_TOOLS = 512, MAX_DECLARED_TOOLS = 16384 };

// ---- Making goals

goal_id rule_goal(reply_rules *r, goal g) {
    g.is_watcher |= r->makes_watchers;
    return automaton_goal(r->automaton, g);
}

void rule_offer(reply_rules *r, goal_id id) { automaton_offer(r->automaton, id); }

goal_id rule_either(reply_rules *r, goal_id one, goal_id other) {
    return rule_goal(r, (goal){.next = one, .other = other, .kind = GOAL_EITHER});
}

goal_id rule_end(reply_rules *r) { return rule_goal(r, (goal){.kind = GOAL_END}); }

goal_id rule_byte(reply_rules *r, char byte, goal_id next) {
    return rule_goal(r, (goal){.next = next, .index = (unsigned char)byte, .kind = GOAL_BYTE});
}

goal_id rule_range(reply_rules *r, int first_byte, int last_byte, goal_id next) {
    return rule_goal(
        r, (goal){.next = next, .index = first_byte, .count = last_byte, .kind = GOAL_RANGE});
}

goal_id rule_text(reply_rules *r, const char *text, goal_id next) {
    return *text ? rule_goal(r, (goal){text, next, .kind = RULE_TEXT}) : next;
}

goal_id rule_run(reply_rules *r, const char *byte_class, int least, int most, goal_id next) {
    goal run = {byte_class, next, .index = least, .count = most, .kind = GOAL_RUN};
    return most > 0 ? rule_goal(r, run) : next;
}

goal_id rule_free(reply_rules *r, const char *const *signs, goal_id next) {
    return rule_goal(r, (goal){signs, next, .kind = GOAL_FREE});
}

goal_id rule_marker_blanks(reply_rules *r, goal_id next) {
    return rule_run(r, WHITESPACE, 0, MAX_MARKER_BLANKS, next);
}

goal_id rule_arguments(reply_rules *r, const callable_tool *tool, goal_id next) {
    return rule_value(r, tool->arguments, r->dialect->arguments, TYPE_OBJECT, SHAPE_MAX_DEPTH,
                      next);
}

static goal_id any_call(reply_rules *r, const char *opening) {
    return rule_goal(r, (goal){opening, .kind = RULE_CALL});
}

// ---- Expanding them

static void offer_calls(reply_rules *r, const char *opening) {
    const chat_dialect *d = r->dialect;
    goal_id after = rule_pattern(r, d->calls_close, 0, rule_end(r));
    if (!r->single_call && !d->next_open) after = rule_either(r, after, any_call(r, d->call_open));
    after = rule_pattern(r, d->call_close, 0, rule_marker_blanks(r, after));
    if (!r->single_call && d->next_open) after = rule_either(r, after, any_call(r, d->next_open));
    if (d->arguments != STYLE_TAGS) after = rule_marker_blanks(r, after);
    for (const callable_tool *tool = r->tools; tool < r->tools + r->n_tools; tool++) {
        goal_id name = rule_text(r, tool->name, 0);
        rule_offer(r, rule_pattern(r, opening, name, rule_arguments(r, tool, after)));
    }
}

static void expand_rule(void *user, const goal *rule) {
    reply_rules *r = user;
    const char *text = rule->subject;
    r->makes_watchers = rule->is_watcher;
    switch (rule->kind) {
    case RULE_TEXT: rule_offer(r, rule_byte(r, *text, rule_text(r, text + 1, rule->next))); break;
    case RULE_PATTERN: rule_offer(r, begin_pattern(r, rule)); break;
    case RULE_CALL: offer_calls(r, text); break;
    case RULE_STRICT_CALLS: expand_strict_calls(r, text); break;
    default: expand_value_rule(r, rule);
    }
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
    r->list_signs[0] = d->last_close;
}

// Reasoning that holds a draft of a call must be closed, since the parser takes a draft for text
// only if more follows it. Other reasoning may run straight into the calls.
static goal_id thought_before(reply_rules *r, goal_id answer, goal_id calls) {
    goal_id closing = rule_pattern(r, r->dialect->think_close, 0, answer);
    if (!calls) return rule_free(r, r->thought_signs, closing);
    return rule_either(r, rule_free(r, r->draft_signs, closing),
                       rule_free(r, r->thought_signs, calls));
}

// Whether all that the options ask is that calls of strict tools fit their schemas.
static bool only_watches(const grammar_options *o) {
    return o->choice == TOOL_CHOICE_AUTO && !o->json_content && !o->allowed_tools;
}

static goal_id whole_reply(reply_rules *r, const grammar_options *o, const shape *content) {
    const chat_dialect *d = r->dialect;
    if (only_watches(o)) return rule_watched_text(r);
    goal_id calls = 0, answer = 0;
    if (r->n_tools)
        calls = rule_marker_blanks(
            r, rule_pattern(r, d->calls_open, 0, rule_marker_blanks(r, any_call(r, d->call_open))));
    if (o->choice != TOOL_CHOICE_REQUIRED && !content) {
        answer = rule_free(r, r->text_signs, rule_either(r, rule_end(r), calls));
        // A header names its tool before any marker of a call, so it cannot be left free.
        if (d->header && !o->skips_reasoning)
            answer = rule_pattern(r, d->content_open, 0, answer);
        else if (!calls)
            return answer; // tool_choice is "none"
    } else if (o->choice != TOOL_CHOICE_REQUIRED) {
        unsigned types = o->schema ? TYPE_ANY : TYPE_OBJECT;
        goal_id end =
            rule_either(r, rule_end(r), rule_pattern(r, d->content_close, 0, rule_end(r)));
        answer = rule_value(r, content, STYLE_JSON, types, SHAPE_MAX_DEPTH, end);
        answer = rule_pattern(r, d->content_open, 0, rule_marker_blanks(r, answer));
    }
    answer = rule_either(r, answer, calls);
    goal_id thought = thought_before(r, answer, calls);
    if (o->in_reasoning) return thought;
    if (o->skips_reasoning) return answer;
    return rule_either(r, answer,
                       rule_marker_blanks(r, rule_pattern(r, d->think_open, 0, thought)));
}

// ---- Setting up

// Agents' tools have all manner of keywords. Unless the tool is strict, those that cannot be
// enforced are left to the tool itself.
static bool add_tool(reply_rules *r, const json *tool, infer_error *error) {
    const json *name = tool_name(tool), *schema = tool_parameters(tool);
    if (!marker_is_name(name->text, name->size) || strpbrk(name->text, WHITESPACE))
        return BAD_REQUEST(error, "this model cannot call a tool named \"%.200s\"", name->text);
    const shape *arguments = NULL;
    if (schema_check(schema, tool_is_strict(tool), r->shapes.heap, error))
        arguments = shape_compile(&r->shapes, schema, r->dialect, tool_is_strict(tool), error);
    if (!arguments) return failure_prefix(error, name->text), false;
    if (!(shape_types(arguments, SHAPE_MAX_DEPTH) & TYPE_OBJECT))
        return BAD_REQUEST(error, "no object fits the parameters of the tool \"%s\"", name->text);
    r->tools[r->n_tools++] = (callable_tool){name->text, arguments};
    return true;
}

static bool is_on_offer(const grammar_options *o, const json *tool, const char *only) {
    const json *name = tool_name(tool);
    if (!name || (only && !json_equals(name, only))) return false;
    if (only_watches(o) && !tool_is_strict(tool)) return false;
    if (o->allowed_tools && !tool_find(o->allowed_tools, name->text, name->size)) return false;
    return tool_find(o->tools, name->text, name->size) == tool; // as the parser does
}

static bool add_tools(reply_rules *r, const grammar_options *o, infer_error *error) {
    bool is_required = o->choice == TOOL_CHOICE_REQUIRED;
    const char *only = is_required ? o->tool_name : NULL;
    if (is_required && !r->dialect->call_open)
        return BAD_REQUEST(error,
                           "tool_choice: this model's template has no known form of tool call");
    if (o->choice == TOOL_CHOICE_NONE || !r->dialect->call_open) return true;
    if (o->tools && o->tools->size > MAX_DECLARED_TOOLS)
        return BAD_REQUEST(error, "tools: there are over %d", MAX_DECLARED_TOOLS);
    if (o->allowed_tools && o->allowed_tools->size > MAX_TOOLS)
        return BAD_REQUEST(error, "tool_choice: over %d tools are allowed", MAX_TOOLS);
    int max_tools = only_watches(o) ? MAX_WATCHED_TOOLS : MAX_TOOLS;
    r->tools = heap_zeroed(o->heap, MAX_TOOLS, sizeof *r->tools);
    if (!r->tools) return FAILURE_MEMORY(error);
    r->single_call = o->single_call || only || !*r->dialect->call_close;
    for (const json *tool = json_first(o->tools); tool; tool = json_next(tool)) {
        if (!is_on_offer(o, tool, only)) continue;
        if (r->n_tools == max_tools)
            return BAD_REQUEST(error, "tools: there are over %d to enforce", max_tools);
        if (!add_tool(r, tool, error)) return failure_prefix(error, "tools"), false;
    }
    if (r->n_tools || !is_required) return true;
    if (o->allowed_tools && !only)
        return BAD_REQUEST(error,
                           "tool_choice: a call is required, but no tool is among those allowed");
    return only ? BAD_REQUEST(error, "tool_choice: there is no tool named \"%.200s\"", only)
                : BAD_REQUEST(error, "tool_choice: a call is required, but there are no tools");
}

static const shape *content_shape(reply_rules *r, const json *schema, infer_error *error) {
    const shape *s = NULL;
    if (schema_check(schema, true, r->shapes.heap, error))
        s = shape_compile(&r->shapes, schema, NULL, true, error);
    if (shape_types(s, SHAPE_MAX_DEPTH)) return s;
    if (s)
        (void)BAD_REQUEST(error, "no value fits the schema, or none of at most %d levels",
                          SHAPE_MAX_DEPTH);
    failure_prefix(error, "response_format");
    return NULL;
}

bool rules_begin(reply_rules *r, const grammar_options *options, state_id *start,
                 infer_error *error) {
    r->dialect = options->dialect;
    r->shapes.heap = options->heap;
    r->automaton = automaton_new(expand_rule, r, options->heap);
    if (!r->automaton) return FAILURE_MEMORY(error);
    r->anything = shape_compile(&r->shapes, NULL, NULL, false, error);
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
    heap_free(r->shapes.heap, r->tools);
}
