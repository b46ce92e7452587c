// operators.c: arithmetic, comparisons, and looking inside values, as in Python.
#include "chat/jinja/builtins.h"

#include <math.h>

// ---- Arithmetic

static value operate_on_reals(operation op, double a, double b) {
    switch (op) {
    case OP_ADD: return value_real(a + b);
    case OP_SUBTRACT: return value_real(a - b);
    case OP_MULTIPLY: return value_real(a * b);
    case OP_DIVIDE: return value_real(a / b);
    case OP_POWER: return value_real(pow(a, b));
    default: break;
    }
    double rest = fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return value_real(op == OP_REMAINDER ? rest : round((a - rest) / b));
}

// Returns false if the result does not fit. Division rounds down.
static bool operate_on_integers(operation op, int64_t a, int64_t b, int64_t *result) {
    switch (op) {
    case OP_ADD: return !__builtin_add_overflow(a, b, result);
    case OP_SUBTRACT: return !__builtin_sub_overflow(a, b, result);
    case OP_MULTIPLY: return !__builtin_mul_overflow(a, b, result);
    case OP_POWER:
        for (*result = 1; b; b /= 2)
            if ((b % 2 && __builtin_mul_overflow(*result, a, result)) ||
                (b > 1 && __builtin_mul_overflow(a, a, &a)))
                return false;
        return true;
    default: break;
    }
    if (b == 0 || (a == INT64_MIN && b == -1)) return false;
    bool rounded_up = a % b && (a < 0) != (b < 0);
    *result = op == OP_REMAINDER ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return true;
}

static value operate_on_numbers(jinja *j, operation op, value a, value b) {
    if (op >= OP_DIVIDE && op <= OP_REMAINDER && !value_truth(b))
        return JINJA_WRONG(j, "division by zero");
    if (a.type == VALUE_REAL || b.type == VALUE_REAL || op == OP_DIVIDE ||
        (op == OP_POWER && b.integer < 0))
        return operate_on_reals(op, value_as_real(a), value_as_real(b));
    int64_t result;
    if (operate_on_integers(op, a.integer, b.integer, &result)) return value_integer(result);
    return jinja_fail(j, INFER_ERROR_UNSUPPORTED, "integers beyond 64 bits are not supported");
}

static bool is_sequence(value v) { return v.type == VALUE_STRING || value_is_list(v); }

static value repeat(jinja *j, value v, int64_t times) {
    builder text = {0};
    list items = {0};
    for (int64_t i = 0; i < times && jinja_spend(j, 1); i++) {
        if (v.type == VALUE_STRING)
            builder_add(j, &text, v.text);
        else
            list_add_all(j, &items, v.list);
    }
    return v.type == VALUE_STRING ? builder_value(&text) : value_container(j, v.type, items);
}

static value calculate(jinja *j, operation op, value a, value b) {
    static const char *const signs[] = {[OP_ADD] = "+", "-", "*", "/", "//", "%", "**"};
    if (value_is_number(a) && value_is_number(b)) return operate_on_numbers(j, op, a, b);
    if (op == OP_ADD && a.type == VALUE_STRING && b.type == VALUE_STRING)
        return value_string(str_join(j, a.text, b.text));
    if (op == OP_ADD && value_is_list(a) && a.type == b.type) {
        list items = {0};
        list_add_all(j, &items, a.list);
        list_add_all(j, &items, b.list);
        return value_container(j, a.type, items);
    }
    if (op == OP_MULTIPLY && is_sequence(a)) return repeat(j, a, value_as_integer(j, b));
    if (op == OP_MULTIPLY && is_sequence(b)) return repeat(j, b, value_as_integer(j, a));
    if (op == OP_REMAINDER && a.type == VALUE_STRING) return str_percent(j, a.text, b);
    if (a.type == VALUE_UNDEFINED || b.type == VALUE_UNDEFINED)
        return jinja_refuse(j, "calculate with", a.type == VALUE_UNDEFINED ? a : b);
    return JINJA_WRONG(j, "cannot work out %s %s %s", value_type_name(a), signs[op],
                       value_type_name(b));
}

// ---- Comparisons

static bool contains(jinja *j, value whole, value part) {
    if (whole.type == VALUE_STRING)
        return str_find(j, whole.text, value_as_str(j, part), 0) != SIZE_MAX;
    if (whole.type == VALUE_DICT) return dict_find(j, whole.list, part) != NULL;
    if (!value_is_list(whole) && whole.type != VALUE_UNDEFINED) jinja_refuse(j, "search", whole);
    list items = value_items(j, whole);
    for (size_t i = 0; i < items.count && jinja_spend(j, 1); i++)
        if (value_equal(j, list_at(&items, i), part)) return true;
    return false;
}

value value_operate(jinja *j, operation op, value a, value b) {
    switch (op) {
    case OP_EQUAL: return value_boolean(value_equal(j, a, b));
    case OP_UNEQUAL: return value_boolean(!value_equal(j, a, b));
    case OP_LESS: return value_boolean(value_less(j, a, b));
    case OP_AT_MOST: return value_boolean(value_less(j, a, b) || value_equal(j, a, b));
    case OP_GREATER: return value_boolean(value_less(j, b, a));
    case OP_AT_LEAST: return value_boolean(value_less(j, b, a) || value_equal(j, a, b));
    case OP_IN: return value_boolean(contains(j, b, a));
    case OP_JOIN: return value_string(str_join(j, value_text(j, a), value_text(j, b)));
    default: return calculate(j, op, a, b);
    }
}

// ---- Attributes and items. Each is what the other falls back on.

static value loop_attribute(value loop, str name) {
    int64_t index = (int64_t)loop.index, left = (int64_t)loop.list->count - index - 1;
    const struct {
        const char *name;
        int64_t number;
    } counts[] = {
        {"index0", index},      {"index", index + 1},         {"revindex0", left}, {"depth0", 0},
        {"revindex", left + 1}, {"length", index + left + 1}, {"depth", 1},
    };
    if (str_is(name, "first")) return value_boolean(!index);
    if (str_is(name, "last")) return value_boolean(!left);
    for (size_t i = 0; i < LENGTH_OF(counts); i++)
        if (str_is(name, counts[i].name)) return value_integer(counts[i].number);
    if (str_is(name, "previtem") && index) return list_at(loop.list, loop.index - 1);
    if (str_is(name, "nextitem") && left) return list_at(loop.list, loop.index + 1);
    return value_undefined(name);
}

static const builtin *find_method(value v, str name) {
    switch (v.type) {
    case VALUE_STRING: return builtin_find(name, OF_STRING);
    case VALUE_LIST: return builtin_find(name, OF_LIST);
    case VALUE_DICT: return builtin_find(name, OF_DICT);
    case VALUE_LOOP: return builtin_find(name, OF_LOOP);
    default: return NULL;
    }
}

value value_attribute(jinja *j, value v, str name) {
    if (v.type == VALUE_UNDEFINED) return jinja_refuse(j, "look inside", v);
    const builtin *method = find_method(v, name);
    value *self = method ? jinja_allocate(j, 1, sizeof *self) : NULL;
    if (self) {
        *self = v;
        return (value){.type = VALUE_BUILTIN, .builtin = method, .self = self};
    }
    if (v.type == VALUE_LOOP) return loop_attribute(v, name);
    if (v.type == VALUE_NAMESPACE) j->searched.is_unsure = true;
    bool has_keys = v.type == VALUE_DICT || v.type == VALUE_NAMESPACE;
    const value *found = has_keys ? dict_find(j, v.list, value_string(name)) : NULL;
    return found ? *found : value_undefined(name);
}

// Characters `start` to `end` of a string.
static value substring(str s, int64_t start, int64_t end) {
    size_t from = 0;
    for (int64_t i = 0; i < start; i++) str_next(s, &from);
    size_t to = from;
    for (int64_t i = start; i < end; i++) str_next(s, &to);
    return value_string(str_slice(s, from, to));
}

value value_item(jinja *j, value v, value key) {
    if (v.type == VALUE_UNDEFINED) return jinja_refuse(j, "look inside", v);
    const value *found = v.type == VALUE_DICT ? dict_find(j, v.list, key) : NULL;
    if (found) return *found;
    if (key.type == VALUE_STRING) return value_attribute(j, v, key.text);
    if (is_sequence(v) && (key.type == VALUE_INTEGER || key.type == VALUE_BOOLEAN)) {
        int64_t count = (int64_t)value_length(j, v);
        int64_t index = key.integer < 0 ? key.integer + count : key.integer;
        if (index >= 0 && index < count)
            return v.type == VALUE_STRING ? substring(v.text, index, index + 1)
                                          : list_at(v.list, (size_t)index);
    }
    return value_undefined(str_of(""));
}

static int64_t slice_bound(jinja *j, value bound, int64_t count, int64_t least, int64_t fallback) {
    if (bound.type == VALUE_NONE) return fallback;
    int64_t at = value_as_integer(j, bound);
    if (at < 0) at += count;
    return at < least ? least : at > least + count ? least + count : at;
}

value value_slice(jinja *j, value v, value start, value end, value stride) {
    if (!is_sequence(v)) return jinja_refuse(j, "slice", v);
    int64_t count = (int64_t)value_length(j, v);
    int64_t step = stride.type == VALUE_NONE ? 1 : value_as_integer(j, stride);
    if (!step) return JINJA_WRONG(j, "a slice cannot have a step of 0");
    int64_t least = step < 0 ? -1 : 0;
    int64_t from = slice_bound(j, start, count, least, step < 0 ? count - 1 : 0);
    int64_t to = slice_bound(j, end, count, least, step < 0 ? -1 : count);
    if (step == 1 && from <= to)
        return v.type == VALUE_STRING
                   ? substring(v.text, from, to)
                   : value_container(j, v.type, list_slice(v.list, (size_t)from, (size_t)to));

    list items = value_items(j, v), taken = {0};
    builder text = {0};
    for (int64_t i = from; (step < 0 ? i > to : i < to) && !j->failed;) {
        if (v.type == VALUE_STRING)
            builder_add(j, &text, list_at(&items, (size_t)i).text);
        else
            list_add(j, &taken, list_at(&items, (size_t)i));
        if (__builtin_add_overflow(i, step, &i)) break;
    }
    return v.type == VALUE_STRING ? builder_value(&text) : value_container(j, v.type, taken);
}
