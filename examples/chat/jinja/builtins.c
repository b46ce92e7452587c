// builtins.c: finds and calls builtins, and has the tests, the functions, and the filters
// that take any value.
#include "chat/jinja/builtins.h"
#include "common/scan.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool is_given(value argument) { return argument.type > VALUE_NONE; }

// Unlike any undefined value that a template makes, it has no name at all.
bool is_omitted(value argument) { return argument.type == VALUE_UNDEFINED && !argument.text.data; }

// ---- Tests

#define TYPE(name) (1 << VALUE_##name)
enum {
    SEQUENCES = TYPE(UNDEFINED) | TYPE(STRING) | TYPE(LIST) | TYPE(TUPLE) | TYPE(DICT),
};

static value has_type(const call *c) { return value_boolean(c->variant >> c->self.type & 1); }
static value compares(const call *c) { return value_operate(c->j, c->variant, c->self, c->at[0]); }

static value is_constant(const call *c) {
    return value_boolean(c->self.type == VALUE_BOOLEAN && c->self.integer == c->variant);
}

static value is_same(const call *c) {
    value a = c->self, b = c->at[0];
    if (a.type != b.type) return value_boolean(false);
    return value_boolean(a.type == VALUE_LIST || a.type == VALUE_DICT ? a.list == b.list
                                                                      : value_equal(c->j, a, b));
}

static value leaves_remainder(const call *c) {
    value divisor = is_omitted(c->at[0]) ? value_integer(2) : c->at[0];
    value rest = value_operate(c->j, OP_REMAINDER, c->self, divisor);
    return value_operate(c->j, OP_EQUAL, rest, value_integer(c->variant));
}

// ---- Filters

static value with_default(const call *c) {
    bool stays = value_truth(c->at[1]) ? value_truth(c->self) : c->self.type != VALUE_UNDEFINED;
    return stays ? c->self : is_omitted(c->at[0]) ? value_string(str_of("")) : c->at[0];
}

static value to_string(const call *c) { return value_string(value_text(c->j, c->self)); }

static bool to_double(jinja *j, value v, double *real) {
    if (v.type == VALUE_UNDEFINED) jinja_refuse(j, "take a number from", v);
    if (value_is_number(v)) *real = value_as_real(v);
    if (v.type != VALUE_STRING) return value_is_number(v);
    str s = str_strip(j, v.text, NULL, STRIP_BOTH);
    char text[128];
    const char *end;
    if (s.size >= sizeof text || !jinja_spend(j, 10)) return false;
    snprintf(text, sizeof text, "%.*s", (int)s.size, s.data);
    *real = real_read(text, &end);
    return s.size && (size_t)(end - text) == s.size && !strchr(text, '(');
}

static value to_real(const call *c) {
    double real = 0;
    if (to_double(c->j, c->self, &real)) return value_real(real);
    return is_omitted(c->at[0]) ? value_real(0) : c->at[0];
}

static value to_integer(const call *c) {
    double real = 0;
    if (c->self.type == VALUE_INTEGER) return c->self;
    if (!to_double(c->j, c->self, &real) || !isfinite(real))
        return is_omitted(c->at[0]) ? value_integer(0) : c->at[0];
    if (fabs(real) < 0x1p53) return value_integer((int64_t)real);
    return jinja_fail(c->j, INFER_ERROR_UNSUPPORTED, "int is not supported beyond 53 bits");
}

static value absolute(const call *c) {
    bool is_negative = value_less(c->j, c->self, value_integer(0));
    return value_operate(c->j, OP_MULTIPLY, c->self, value_integer(is_negative ? -1 : 1));
}

// Hugging Face's, which is json.dumps, and not jinja2's own.
static value to_json(const call *c) {
    jinja *j = c->j;
    json_style style = {NULL, str_of(", "), str_of(": "), value_truth(c->at[0]),
                        value_truth(c->at[3])};
    value indent = c->at[1];
    if (is_given(indent)) {
        if (indent.type != VALUE_STRING)
            indent = value_operate(j, OP_MULTIPLY, value_string(str_of(" ")), indent);
        if (j->failed) return indent;
        style.indent = &indent.text;
        style.comma = str_of(",");
    }
    if (is_given(c->at[2])) {
        style.comma = value_as_str(j, value_item(j, c->at[2], value_integer(0)));
        style.colon = value_as_str(j, value_item(j, c->at[2], value_integer(1)));
    }
    return value_to_json(j, c->self, &style);
}

// Not in jinja2, but templates that were adapted for other runtimes use it.
static value from_json(const call *c) {
    value v = value_parse_json(c->j, value_as_str(c->j, c->self));
    return v.type != VALUE_UNDEFINED ? v : JINJA_WRONG(c->j, "the text for from_json is not JSON");
}

// ---- Functions

static value make_dict(const call *c) {
    list entries = {0};
    for (size_t i = 0; i < c->rest.positional.count; i++) {
        value source = list_at(&c->rest.positional, i);
        if (i || source.type != VALUE_DICT) return jinja_refuse(c->j, "take keys from", source);
        list_add_all(c->j, &entries, source.list);
    }
    const list *named = &c->rest.named;
    for (size_t i = 0; i < named->count; i += 2)
        dict_set(c->j, &entries, named->items[i], named->items[i + 1]);
    return value_container(c->j, c->variant, entries);
}

// The most is that of jinja2's sandbox.
static value make_range(const call *c) {
    enum { MOST = 100000 };
    jinja *j = c->j;
    bool has_start = !is_omitted(c->at[1]);
    int64_t start = has_start ? value_as_integer(j, c->at[0]) : 0, span;
    int64_t end = value_as_integer(j, c->at[has_start]);
    int64_t step = is_omitted(c->at[2]) ? 1 : value_as_integer(j, c->at[2]);
    if (!step) return JINJA_WRONG(j, "a range cannot have a step of 0");
    if (step > 0 ? end <= start : end >= start) return value_container(j, VALUE_LIST, (list){0});
    bool is_wide = __builtin_sub_overflow(end, start, &span);
    int64_t last = is_wide ? MOST : (span - (step > 0 ? 1 : -1)) / step;
    if (last >= MOST) return JINJA_OVER(j, "a range has at most %d items", MOST);
    return value_container(j, VALUE_LIST,
                           (list){.count = (size_t)last + 1, .first = start, .stride = step});
}

static value raise_exception(const call *c) {
    str message = value_text(c->j, c->at[0]);
    return JINJA_WRONG(c->j, "%.*s", (int)message.size, message.data);
}

static const builtin general_builtins[] = {
    {"defined", has_type, "", AS_TEST, ~TYPE(UNDEFINED)},
    {"undefined", has_type, "", AS_TEST, TYPE(UNDEFINED)},
    {"none", has_type, "", AS_TEST, TYPE(NONE)},
    {"boolean", has_type, "", AS_TEST, TYPE(BOOLEAN)},
    {"integer", has_type, "", AS_TEST, TYPE(INTEGER)},
    {"float", has_type, "", AS_TEST, TYPE(REAL)},
    {"number", has_type, "", AS_TEST, TYPE(BOOLEAN) | TYPE(INTEGER) | TYPE(REAL)},
    {"string", has_type, "", AS_TEST, TYPE(STRING)},
    {"mapping", has_type, "", AS_TEST, TYPE(DICT)},
    {"sequence", has_type, "", AS_TEST, SEQUENCES},
    {"iterable", has_type, "", AS_TEST, SEQUENCES | TYPE(LOOP)},
    {"callable", has_type, "", AS_TEST, TYPE(UNDEFINED) | TYPE(LOOP) | TYPE(MACRO) | TYPE(BUILTIN)},
    {"true", is_constant, "", AS_TEST, true},
    {"false", is_constant, "", AS_TEST, false},
    {"sameas", is_same, "other", AS_TEST, 0},
    {"even", leaves_remainder, "", AS_TEST, 0},
    {"odd", leaves_remainder, "", AS_TEST, 1},
    {"divisibleby", leaves_remainder, "num", AS_TEST, 0},
    {"eq", compares, "b", AS_TEST, OP_EQUAL},
    {"equalto", compares, "b", AS_TEST, OP_EQUAL},
    {"==", compares, "b", AS_TEST, OP_EQUAL},
    {"ne", compares, "b", AS_TEST, OP_UNEQUAL},
    {"!=", compares, "b", AS_TEST, OP_UNEQUAL},
    {"lt", compares, "b", AS_TEST, OP_LESS},
    {"<", compares, "b", AS_TEST, OP_LESS},
    {"le", compares, "b", AS_TEST, OP_AT_MOST},
    {"<=", compares, "b", AS_TEST, OP_AT_MOST},
    {"gt", compares, "b", AS_TEST, OP_GREATER},
    {">", compares, "b", AS_TEST, OP_GREATER},
    {"ge", compares, "b", AS_TEST, OP_AT_LEAST},
    {">=", compares, "b", AS_TEST, OP_AT_LEAST},
    {"in", compares, "seq", AS_TEST, OP_IN},

    {"default", with_default, "default_value boolean", AS_FILTER, 0},
    {"d", with_default, "default_value boolean", AS_FILTER, 0},
    {"string", to_string, "", AS_FILTER, 0},
    {"safe", to_string, "", AS_FILTER, 0},
    {"float", to_real, "default", AS_FILTER, 0},
    {"int", to_integer, "default", AS_FILTER, 0},
    {"abs", absolute, "", AS_FILTER, 0},
    {"tojson", to_json, "ensure_ascii indent separators sort_keys", AS_FILTER, 0},
    {"from_json", from_json, "", AS_FILTER, 0},

    {"dict", make_dict, NULL, AS_FUNCTION, VALUE_DICT},
    {"namespace", make_dict, NULL, AS_FUNCTION, VALUE_NAMESPACE},
    {"range", make_range, "start stop step", AS_FUNCTION, 0},
    {"raise_exception", raise_exception, "message", AS_FUNCTION, 0},
    {"strftime_now", date_format_now, "format", AS_FUNCTION, 0},
    {0},
};

// ---- Calling

const builtin *builtin_find(str name, unsigned roles) {
    const builtin *const tables[] = {list_builtins(), string_builtins(), general_builtins, NULL};
    for (size_t i = 0; name.size && tables[i]; i++)
        for (const builtin *b = tables[i]; b->name; b++)
            if (b->roles & roles && *b->name == *name.data && str_is(name, b->name)) return b;
    return NULL;
}

value builtin_call(jinja *j, const builtin *b, value self, const call_arguments *given) {
    call c = {.j = j, .self = self, .rest = *given, .variant = b->variant};
    size_t n_bound = 0;
    const char *names = b->parameters;
    for (size_t i = 0; names && *names; i++) {
        str name = {.data = names, .size = strcspn(names, " ")};
        names += name.size + (names[name.size] == ' ');
        const value *argument = i < given->positional.count
                                    ? &given->positional.items[i]
                                    : dict_find(j, &given->named, value_string(name));
        if (argument) c.at[i] = *argument;
        n_bound += argument != NULL;
    }
    if (names && n_bound != given->positional.count + given->named.count / 2)
        return jinja_fail(j, INFER_ERROR_UNSUPPORTED, "%s takes %s%s", b->name,
                          *b->parameters ? "only these arguments: " : "no arguments",
                          b->parameters);
    return jinja_spend(j, 1) ? b->function(&c) : (value){0};
}
