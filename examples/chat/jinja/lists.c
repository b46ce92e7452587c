// lists.c: the filters and methods of lists and dicts. Where jinja2 gives a generator or a
// view, these give a list.
#include "chat/jinja/builtins.h"

static value as_list(const call *c, list items) { return value_container(c->j, VALUE_LIST, items); }

// The items of a filter's subject, with the steps paid for a pass over them.
static list items_of(const call *c, value v) {
    list items = value_items(c->j, v);
    return jinja_spend(c->j, items.count) ? items : (list){0};
}

static value step_into(jinja *j, value item, value key, const value *fallback) {
    item = value_item(j, item, key);
    return fallback && item.type == VALUE_UNDEFINED ? *fallback : item;
}

// Follows a path such as "function.name" or "parts.0". With no path, it is the item itself.
static value follow(jinja *j, value item, value path, const value *fallback) {
    if (path.type != VALUE_STRING)
        return is_given(path) ? step_into(j, item, path, fallback) : item;
    for (size_t at = 0, end; at <= path.text.size && !j->failed; at = end + 1) {
        end = str_find(j, path.text, str_of("."), at);
        if (end == SIZE_MAX) end = path.text.size;
        str name = str_slice(path.text, at, end);
        bool is_digit = name.size == 1 && *name.data >= '0' && *name.data <= '9';
        value key = is_digit ? value_integer(*name.data - '0') : value_string(name);
        item = step_into(j, item, key, fallback);
    }
    return item;
}

// ---- Reading

static value length(const call *c) { return value_integer((int64_t)value_length(c->j, c->self)); }
static value to_list(const call *c) { return as_list(c, value_items(c->j, c->self)); }
static value end_item(const call *c) {
    return value_item(c->j, to_list(c), value_integer(c->variant));
}

static value reverse(const call *c) {
    value v = c->self.type == VALUE_STRING ? c->self : to_list(c);
    return value_slice(c->j, v, VALUE_OF_NONE, VALUE_OF_NONE, value_integer(-1));
}

static value join_items(const call *c, value v, value glue, value path) {
    list items = items_of(c, v);
    builder b = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (i) builder_add(c->j, &b, value_text(c->j, glue));
        builder_add(c->j, &b, value_text(c->j, follow(c->j, list_at(&items, i), path, NULL)));
    }
    return builder_value(&b);
}

static value join(const call *c) { return join_items(c, c->self, c->at[0], c->at[1]); }
static value join_with(const call *c) { return join_items(c, c->at[0], c->self, VALUE_OF_NONE); }

static value sum(const call *c) {
    list items = items_of(c, c->self);
    value total = is_given(c->at[1]) ? c->at[1] : value_integer(0);
    for (size_t i = 0; i < items.count; i++)
        total =
            value_operate(c->j, OP_ADD, total, follow(c->j, list_at(&items, i), c->at[0], NULL));
    return total;
}

static value index_of(const call *c) {
    list items = items_of(c, c->self);
    for (size_t i = 0; i < items.count; i++)
        if (value_equal(c->j, list_at(&items, i), c->at[0])) return value_integer((int64_t)i);
    return JINJA_WRONG(c->j, "the item is not in the list");
}

static value cycle(const call *c) {
    const list *choices = &c->rest.positional;
    if (!choices->count) return JINJA_WRONG(c->j, "cycle needs something to choose from");
    return list_at(choices, c->self.index % choices->count);
}

// ---- Mapping and selecting

// The filter or test that argument `at` names. Those after it become its own.
static const builtin *named_builtin(const call *c, size_t at, builtin_role role,
                                    call_arguments *rest) {
    const list *given = &c->rest.positional;
    if (at >= given->count) return NULL;
    *rest = (call_arguments){list_slice(given, at + 1, given->count), c->rest.named};
    str name = value_as_str(c->j, list_at(given, at));
    const builtin *b = builtin_find(name, role);
    if (!b)
        jinja_fail(c->j, INFER_ERROR_UNSUPPORTED, "the %s '%.*s' is not supported",
                   role == AS_TEST ? "test" : "filter", STR_ARGS(name));
    return b;
}

static value map(const call *c) {
    jinja *j = c->j;
    call_arguments rest;
    const builtin *filter = named_builtin(c, 0, AS_FILTER, &rest);
    const value *path = dict_find(j, &c->rest.named, value_string(str_of("attribute")));
    const value *fallback = dict_find(j, &c->rest.named, value_string(str_of("default")));
    if (!filter && !path) return JINJA_WRONG(j, "map needs a filter or an attribute");
    list items = value_truth(c->self) ? items_of(c, c->self) : (list){0}, mapped = {0};
    for (size_t i = 0; i < items.count && jinja_enter(j); i++) {
        value item = list_at(&items, i);
        list_add(j, &mapped,
                 filter ? builtin_call(j, filter, item, &rest) : follow(j, item, *path, fallback));
        jinja_leave(j);
    }
    return as_list(c, mapped);
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static value choose(const call *c) {
    bool has_path = c->variant & BY_ATTRIBUTE, rejects = c->variant & REJECTS;
    if (has_path && !c->rest.positional.count) return JINJA_WRONG(c->j, "no attribute is named");
    call_arguments rest;
    const builtin *test = named_builtin(c, has_path, AS_TEST, &rest);
    value path = has_path ? list_at(&c->rest.positional, 0) : VALUE_OF_NONE;
    list items = value_truth(c->self) ? items_of(c, c->self) : (list){0}, chosen = {0};
    for (size_t i = 0; i < items.count; i++) {
        value item = list_at(&items, i), subject = follow(c->j, item, path, NULL);
        if (value_truth(test ? builtin_call(c->j, test, subject, &rest) : subject) != rejects)
            list_add(c->j, &chosen, item);
    }
    return as_list(c, chosen);
}

// ---- Ordering

// Each item after the key that it is compared by.
static list keyed(const call *c, value v, value case_sensitive, value path) {
    list items = items_of(c, v), pairs = {0};
    for (size_t i = 0; i < items.count; i++) {
        value pair[2] = {follow(c->j, list_at(&items, i), path, NULL), list_at(&items, i)};
        if (pair->type == VALUE_STRING && !value_truth(case_sensitive))
            *pair = str_change_case(c->j, pair->text, CASE_LOWER);
        list_add_all(c->j, &pairs, &(list){pair, .count = 2});
    }
    return pairs;
}

enum { KEYS, VALUES, PAIRS };

static value entries(const call *c, list dict, int part) {
    list items = {0};
    for (size_t i = 0; i < dict.count && !c->j->failed; i += 2) {
        list pair = {0};
        if (part == PAIRS) list_add_all(c->j, &pair, &(list){dict.items + i, .count = 2});
        list_add(c->j, &items,
                 part == PAIRS ? value_container(c->j, VALUE_TUPLE, pair) : dict.items[i + part]);
    }
    return as_list(c, items);
}

static value sort(const call *c) {
    list pairs = keyed(c, c->self, c->at[1], c->at[2]);
    return entries(c, dict_sorted(c->j, &pairs, value_truth(c->at[0])), VALUES);
}

static value extreme(const call *c) {
    list pairs = keyed(c, c->self, c->at[0], c->at[1]);
    pairs = dict_sorted(c->j, &pairs, c->variant);
    return pairs.count ? pairs.items[1] : value_undefined(str_of(""));
}

static value unique(const call *c) {
    list pairs = keyed(c, c->self, c->at[0], c->at[1]), seen = {0};
    for (size_t i = 0; i < pairs.count && !c->j->failed; i += 2)
        if (!dict_find(c->j, &seen, pairs.items[i]))
            list_add_all(c->j, &seen, &(list){pairs.items + i, .count = 2});
    return entries(c, seen, VALUES);
}

// ---- Dicts

static value view(const call *c) {
    if (c->self.type == VALUE_UNDEFINED) return as_list(c, (list){0});
    if (c->self.type != VALUE_DICT) return jinja_refuse(c->j, "take the keys of", c->self);
    return entries(c, *c->self.list, c->variant);
}

static value sort_dict(const call *c) {
    if (c->self.type != VALUE_DICT) return jinja_refuse(c->j, "take the keys of", c->self);
    bool by_value = is_given(c->at[1]) && str_is(value_as_str(c->j, c->at[1]), "value");
    list pairs = keyed(c, entries(c, *c->self.list, PAIRS), c->at[0], value_integer(by_value));
    return entries(c, dict_sorted(c->j, &pairs, value_truth(c->at[2])), VALUES);
}

static value get(const call *c) {
    const value *found = dict_find(c->j, c->self.list, c->at[0]);
    return found ? *found : is_omitted(c->at[1]) ? VALUE_OF_NONE : c->at[1];
}

// ---- Changes in place

static value copy(const call *c) {
    list items = {0};
    list_add_all(c->j, &items, c->self.list);
    return value_container(c->j, c->self.type, items);
}

// Slices share the old items, so the list gets new ones.
static void splice(jinja *j, list *l, size_t start, size_t end, list inserted) {
    list before = list_slice(l, 0, start), after = list_slice(l, end, l->count), items = {0};
    list_add_all(j, &items, &before);
    list_add_all(j, &items, &inserted);
    list_add_all(j, &items, &after);
    *l = items;
}

static value append(const call *c) {
    list_add(c->j, c->self.list, c->at[0]);
    return VALUE_OF_NONE;
}

static value extend(const call *c) {
    list items = value_items(c->j, c->at[0]);
    list_add_all(c->j, c->self.list, &items);
    return VALUE_OF_NONE;
}

static value insert(const call *c) {
    value before = value_slice(c->j, c->self, VALUE_OF_NONE, c->at[0], VALUE_OF_NONE);
    size_t at = value_length(c->j, before);
    splice(c->j, c->self.list, at, at, (list){(value[]){c->at[1]}, .count = 1});
    return VALUE_OF_NONE;
}

static value pop_item(const call *c) {
    int64_t count = (int64_t)c->self.list->count;
    int64_t at = is_omitted(c->at[0]) ? -1 : value_as_integer(c->j, c->at[0]);
    if (at < 0) at += count;
    if (at < 0 || at >= count) return JINJA_WRONG(c->j, "the list has no such item to pop");
    value item = list_at(c->self.list, (size_t)at);
    splice(c->j, c->self.list, (size_t)at, (size_t)at + 1, (list){0});
    return item;
}

static value pop_key(const call *c) {
    const value *found = dict_find(c->j, c->self.list, c->at[0]);
    if (!found)
        return is_omitted(c->at[1]) ? JINJA_WRONG(c->j, "the dict has no such key to pop")
                                    : c->at[1];
    size_t at = (size_t)(found - c->self.list->items);
    splice(c->j, c->self.list, at - 1, at + 1, (list){0});
    return *found;
}

static value update(const call *c) {
    value more = builtin_call(c->j, builtin_find(str_of("dict"), AS_FUNCTION), c->self, &c->rest);
    for (size_t i = 0; !c->j->failed && i < more.list->count; i += 2)
        dict_set(c->j, c->self.list, more.list->items[i], more.list->items[i + 1]);
    return VALUE_OF_NONE;
}

static const builtin list_builtin_table[] = {
    {"length", length, "", AS_FILTER, 0},
    {"count", length, "", AS_FILTER, 0},
    {"list", to_list, "", AS_FILTER, 0},
    {"first", end_item, "", AS_FILTER, 0},
    {"last", end_item, "", AS_FILTER, -1},
    {"reverse", reverse, "", AS_FILTER, 0},
    {"join", join, "d attribute", AS_FILTER, 0},
    {"join", join_with, "iterable", OF_STRING, 0},
    {"sum", sum, "attribute start", AS_FILTER, 0},
    {"index", index_of, "value", OF_LIST, 0},
    {"cycle", cycle, NULL, OF_LOOP, 0},
    {"map", map, NULL, AS_FILTER, 0},
    {"select", choose, NULL, AS_FILTER, 0},
    {"reject", choose, NULL, AS_FILTER, REJECTS},
    {"selectattr", choose, NULL, AS_FILTER, BY_ATTRIBUTE},
    {"rejectattr", choose, NULL, AS_FILTER, BY_ATTRIBUTE | REJECTS},
    {"sort", sort, "reverse case_sensitive attribute", AS_FILTER, 0},
    {"min", extreme, "case_sensitive attribute", AS_FILTER, false},
    {"max", extreme, "case_sensitive attribute", AS_FILTER, true},
    {"unique", unique, "case_sensitive attribute", AS_FILTER, 0},
    {"keys", view, "", OF_DICT, KEYS},
    {"values", view, "", OF_DICT, VALUES},
    {"items", view, "", AS_FILTER | OF_DICT, PAIRS},
    {"dictsort", sort_dict, "case_sensitive by reverse", AS_FILTER, 0},
    {"get", get, "key default", OF_DICT, 0},
    {"copy", copy, "", OF_LIST | OF_DICT, 0},
    {"append", append, "object", OF_LIST, 0},
    {"extend", extend, "iterable", OF_LIST, 0},
    {"insert", insert, "index object", OF_LIST, 0},
    {"pop", pop_item, "index", OF_LIST, 0},
    {"pop", pop_key, "key default", OF_DICT, 0},
    {"update", update, NULL, OF_DICT, 0},
    {0},
};

const builtin *list_builtins(void) { return list_builtin_table; }
