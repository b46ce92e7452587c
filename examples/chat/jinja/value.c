// value.c: lists and dicts, and how values are made, converted and compared.
#include "chat/jinja/value.h"

#include "common/scan.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

// ---- Lists and dicts

value list_at(const list *l, size_t index) {
    return l->items ? l->items[index] : value_integer(l->first + (int64_t)index * l->stride);
}

static bool list_reserve(jinja *j, list *l, size_t count) {
    if (!jinja_spend(j, count)) return false;
    if (l->items && l->count + count <= l->capacity) return true;
    size_t capacity = 2 * l->count + count;
    value *items = jinja_allocate(j, capacity, sizeof *items);
    if (!items) return false;
    for (size_t i = 0; i < l->count; i++) items[i] = list_at(l, i);
    *l = (list){.items = items, .count = l->count, .capacity = capacity};
    return true;
}

void list_add(jinja *j, list *l, value item) {
    if (list_reserve(j, l, 1)) l->items[l->count++] = item;
}

void list_add_all(jinja *j, list *l, const list *items) {
    size_t count = items->count;
    if (!count || !list_reserve(j, l, count)) return;
    for (size_t i = 0; i < count; i++) l->items[l->count++] = list_at(items, i);
}

list list_slice(const list *l, size_t start, size_t end) {
    if (start == end) return (list){0};
    if (l->items) return (list){.items = l->items + start, .count = end - start};
    return (list){.count = end - start, .first = list_at(l, start).integer, .stride = l->stride};
}

value *dict_find(jinja *j, const list *dict, value key) {
    bool is_text = key.type == VALUE_STRING;
    for (size_t i = 0; i < dict->count; i += 2) {
        value *entry = &dict->items[i];
        if (is_text && (entry->type != VALUE_STRING || entry->text.size != key.text.size)) continue;
        if (value_equal(j, *entry, key)) return jinja_spend(j, i / 16) ? entry + 1 : NULL;
    }
    jinja_spend(j, dict->count / 16);
    return NULL;
}

value dict_get(jinja *j, value dict, const char *key) {
    value *found =
        dict.type == VALUE_DICT ? dict_find(j, dict.list, value_string(str_of(key))) : NULL;
    return found ? *found : value_undefined(str_of(key));
}

void dict_set(jinja *j, list *dict, value key, value item) {
    value *found = dict_find(j, dict, key);
    if (found)
        *found = item;
    else
        list_add_all(j, dict, &(list){.items = (value[]){key, item}, .count = 2});
}

// A merge sort, since qsort is not stable, and its comparisons cannot fail.
list dict_sorted(jinja *j, const list *dict, bool reverse) {
    list from = {0}, to = {0};
    list_add_all(j, &from, dict);
    list_add_all(j, &to, dict);
    size_t n = from.count;
    for (size_t width = 2; width < n && !j->failed; width *= 2) {
        for (size_t at = 0; at < n;) {
            size_t middle = at + width < n ? at + width : n;
            size_t end = middle + width < n ? middle + width : n;
            for (size_t left = at, right = middle; at < end; at += 2) {
                bool takes_right = left == middle ||
                                   (right < end && value_less(j, from.items[reverse ? left : right],
                                                              from.items[reverse ? right : left]));
                size_t *taken = takes_right ? &right : &left;
                memcpy(to.items + at, from.items + *taken, 2 * sizeof(value));
                *taken += 2;
            }
        }
        list merged = to;
        to = from;
        from = merged;
    }
    return from;
}

// ---- Making

value value_undefined(str name) { return (value){.type = VALUE_UNDEFINED, .text = name}; }
value value_boolean(bool truth) { return (value){.type = VALUE_BOOLEAN, .integer = truth}; }
value value_integer(int64_t integer) { return (value){.type = VALUE_INTEGER, .integer = integer}; }
value value_real(double real) { return (value){.type = VALUE_REAL, .real = real, .digits = NULL}; }
value value_string(str s) { return (value){.type = VALUE_STRING, .text = s}; }

value value_container(jinja *j, value_type type, list items) {
    list *l = jinja_allocate(j, 1, sizeof *l);
    if (l) *l = items;
    return (value){.type = type, .list = l ? l : &j->spare};
}

static value number_from_json(const char *text) {
    if (strpbrk(text, ".eE")) return value_real(real_read(text, NULL));
    errno = 0;
    int64_t integer = strtoll(text, NULL, 10);
    if (!errno) return value_integer(integer);
    return (value){.type = VALUE_REAL, .real = real_read(text, NULL), .digits = text};
}

// The JSON parser's depth limit bounds the recursion.
value value_from_json(jinja *j, const json *source) {
    if (!source || source->type == JSON_NULL) return VALUE_OF_NONE;
    switch (source->type) {
    case JSON_FALSE:
    case JSON_TRUE: return value_boolean(source->type == JSON_TRUE);
    case JSON_NUMBER: return number_from_json(source->text);
    case JSON_STRING: return value_string((str){.data = source->text, .size = source->size});
    default: break;
    }
    list items = {0};
    for (const json *item = json_first(source); item && !j->failed; item = json_next(item)) {
        value converted = value_from_json(j, item);
        if (item->key)
            dict_set(j, &items, value_string((str){.data = item->key, .size = item->key_size}),
                     converted);
        else
            list_add(j, &items, converted);
    }
    return value_container(j, source->type == JSON_OBJECT ? VALUE_DICT : VALUE_LIST, items);
}

// A document takes its text, and at most two slots for every other byte, or else its first 16.
value value_parse_json(jinja *j, str text) {
    value failure = value_undefined(str_of(""));
    if (!jinja_spend(j, text.size) || !jinja_budget(j, text.size + 16, 1 + sizeof(json)))
        return failure;
    infer_error fault = {0};
    void *root = json_parse_in(j->heap, text.data, text.size, &fault);
    j->documents.heap = j->heap;
    if (root) buffer_add(&j->documents, &root, sizeof root);
    if (!j->documents.failed && fault.code != INFER_ERROR_MEMORY)
        return root ? value_from_json(j, root) : failure;
    json_free(root);
    return jinja_fail(j, INFER_ERROR_MEMORY, "out of memory");
}

// ---- Reading

bool value_is_number(value v) { return v.type >= VALUE_BOOLEAN && v.type <= VALUE_REAL; }
bool value_is_list(value v) { return v.type == VALUE_LIST || v.type == VALUE_TUPLE; }
double value_as_real(value v) { return v.type == VALUE_REAL ? v.real : (double)v.integer; }

bool value_truth(value v) {
    if (value_is_number(v)) return value_as_real(v) != 0;
    if (value_is_list(v) || v.type == VALUE_DICT) return v.list->count != 0;
    return v.type == VALUE_STRING ? v.text.size != 0 : v.type > VALUE_NONE;
}

const char *value_type_name(value v) {
    static const char *const names[] = {
        "a missing value", "none",   "a boolean",   "an integer", "a float", "a string",   "a list",
        "a tuple",         "a dict", "a namespace", "a loop",     "a macro", "a function",
    };
    return names[v.type];
}

str value_as_str(jinja *j, value v) {
    if (v.type == VALUE_STRING) return v.text;
    jinja_refuse(j, "take a string from", v);
    return str_of("");
}

int64_t value_as_integer(jinja *j, value v) {
    if (v.type == VALUE_INTEGER || v.type == VALUE_BOOLEAN) return v.integer;
    jinja_refuse(j, "take an integer from", v);
    return 0;
}

size_t value_length(jinja *j, value v) {
    if (value_is_list(v) || v.type == VALUE_LOOP) return v.list->count;
    if (v.type == VALUE_DICT) return v.list->count / 2;
    size_t count = 0;
    if (v.type == VALUE_STRING && jinja_spend(j, v.text.size / 8))
        for (size_t at = 0; at < v.text.size; count++) str_next(v.text, &at);
    else if (v.type != VALUE_UNDEFINED)
        jinja_refuse(j, "take the length of", v);
    return count;
}

list value_items(jinja *j, value v) {
    list items = {0};
    if (value_is_list(v)) return list_slice(v.list, 0, v.list->count);
    if (v.type == VALUE_DICT) {
        for (size_t i = 0; i < v.list->count; i += 2) list_add(j, &items, v.list->items[i]);
    } else if (v.type == VALUE_STRING) {
        for (size_t at = 0, start = 0; at < v.text.size && !j->failed; start = at) {
            str_next(v.text, &at);
            list_add(j, &items, value_string(str_slice(v.text, start, at)));
        }
    } else if (v.type != VALUE_UNDEFINED) {
        jinja_refuse(j, "loop over", v);
    }
    return items;
}

// ---- Comparing

static int compare_strings(jinja *j, str a, str b) {
    size_t size = a.size < b.size ? a.size : b.size;
    int order = jinja_spend(j, 1 + size / 64) ? memcmp(a.data, b.data, size) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static size_t count_equal_items(jinja *j, const list *a, const list *b) {
    size_t i = 0;
    while (i < a->count && i < b->count && jinja_enter(j)) {
        bool equal = value_equal(j, list_at(a, i), list_at(b, i));
        jinja_leave(j);
        if (!equal) break;
        i++;
    }
    return i;
}

static bool dicts_equal(jinja *j, const list *a, const list *b) {
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && i < a->count && jinja_enter(j); i += 2) {
        const value *other = dict_find(j, b, a->items[i]);
        equal = other && value_equal(j, a->items[i + 1], *other);
        jinja_leave(j);
    }
    return equal;
}

bool value_equal(jinja *j, value a, value b) {
    if (value_is_number(a) && value_is_number(b))
        return a.type == VALUE_REAL || b.type == VALUE_REAL ? value_as_real(a) == value_as_real(b)
                                                            : a.integer == b.integer;
    if (a.type != b.type) return false;
    switch (a.type) {
    case VALUE_STRING: return a.text.size == b.text.size && !compare_strings(j, a.text, b.text);
    case VALUE_LIST:
    case VALUE_TUPLE:
        return a.list->count == b.list->count &&
               count_equal_items(j, a.list, b.list) == a.list->count;
    case VALUE_DICT: return dicts_equal(j, a.list, b.list);
    case VALUE_NAMESPACE:
    case VALUE_LOOP: return a.list == b.list;
    case VALUE_MACRO: return a.macro == b.macro;
    case VALUE_BUILTIN: return a.builtin == b.builtin;
    default: return true;
    }
}

bool value_less(jinja *j, value a, value b) {
    if (!jinja_enter(j)) return false;
    bool less = false;
    if (value_is_number(a) && value_is_number(b)) {
        less = a.type == VALUE_REAL || b.type == VALUE_REAL ? value_as_real(a) < value_as_real(b)
                                                            : a.integer < b.integer;
    } else if (a.type == VALUE_STRING && b.type == VALUE_STRING) {
        less = compare_strings(j, a.text, b.text) < 0;
    } else if (value_is_list(a) && a.type == b.type) {
        size_t i = count_equal_items(j, a.list, b.list);
        less = i < b.list->count &&
               (i == a.list->count || value_less(j, list_at(a.list, i), list_at(b.list, i)));
    } else {
        JINJA_WRONG(j, "cannot put %s and %s in order", value_type_name(a), value_type_name(b));
    }
    jinja_leave(j);
    return less;
}
