// value.h: a template's values, which behave as Python's, and the state that pays for them.
// Values live until jinja_end. Failure is sticky: after one, every function returns at once with
// something harmless, so callers check `failed` only where they loop.
#ifndef JINJA_VALUE_H
#define JINJA_VALUE_H

#include "chat/jinja/origin.h"
#include "common/json.h"
#include "common/util.h"

#include <time.h>

typedef struct jinja_limits {
    size_t depth;  // of statements, expressions, calls and values within each other
    size_t steps;  // each is about an expression, an item of a list or 8 bytes of text
    size_t text;   // bytes of the output, and of any string
    size_t memory; // bytes
} jinja_limits;

// A string knows who supplied each of its bytes.
typedef struct str {
    const char *data;
    const char *origins; // a byte_origin for each byte; NULL: all are ORIGIN_REQUEST
    size_t size;
    struct builder *source; // if not NULL, a string that ends where this does can grow in place
} str;

typedef struct builder {
    char *data, *origins;
    size_t size, capacity;
} builder;

// A list only grows, so its slices share its items. A dict is a list of keys and values in turn.
typedef struct list {
    struct value *items; // NULL in a range, which is first, first + stride and so on
    size_t count, capacity;
    int64_t first, stride;
} list;

typedef enum value_type {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
} value_type;

typedef struct value {
    value_type type;
    union {
        str text;        // of a string; of what is undefined, its name
        int64_t integer; // booleans too
        struct {
            double real;
            const char *digits; // if it stands for an integer beyond 64 bits
        };
        struct {
            list *list;
            size_t index; // of a loop
        };
        struct {
            const struct node *macro;
            struct scope *scope;
        };
        struct {
            const struct builtin *builtin;
            const struct value *self; // of a method
        };
    };
} value;

// The items of a list, from `first` to before `end`, that have failed the test of a search loop.
typedef struct searched_items {
    const struct node *loop;
    const value *first, *end;
    bool is_unsure; // a namespace has been read, so the test may give another result next time
} searched_items;

typedef struct jinja {
    const heap_hooks *heap; // set it, if at all, before anything is made
    const struct tm *now;   // for strftime_now; NULL: the clock's
    byte_origin tag_origin; // the least that text must have for a search to find a tag in it

    jinja_limits limits, used;
    searched_items searched; // by the last such loop; forgotten when a list or a dict may change
    struct chunk *chunks;
    buffer documents;           // of the json roots that values point into
    list spare;                 // stands in for one that there was no memory for
    int line;                   // for messages; 0: none
    bool failed, is_over_limit; // the second: it failed for want of steps, text or memory
    infer_error *error;
} jinja;

// ---- The state

// NULL limits are those in docs/templates.md.
CHAT_PRIVATE jinja jinja_begin(const jinja_limits *limits, infer_error *error);
CHAT_PRIVATE void jinja_end(jinja *j);

// Keeps the first failure, and puts the line before it. Returns an undefined value.
CHAT_PRIVATE value jinja_fail(jinja *j, infer_status code, const char *pattern, ...) UTIL_PRINTF(3);
#define JINJA_WRONG(j, ...) jinja_fail(j, INFER_ERROR_ARGUMENT, __VA_ARGS__)

// The failure of a rendering that is too large.
#define JINJA_OVER(j, ...) ((j)->is_over_limit |= !(j)->failed, JINJA_WRONG(j, __VA_ARGS__))

// The failure of an operation that cannot take `v`: "cannot `action` a list".
CHAT_PRIVATE value jinja_refuse(jinja *j, const char *action, value v);

CHAT_PRIVATE bool jinja_budget(jinja *j, size_t count, size_t size); // counts memory from elsewhere
CHAT_PRIVATE void *jinja_allocate(jinja *j, size_t count, size_t size); // zeroed, or NULL
CHAT_PRIVATE bool jinja_spend(jinja *j, size_t steps);
CHAT_PRIVATE bool
jinja_enter(jinja *j); // one step, and a level of depth for jinja_leave to give back
CHAT_PRIVATE void jinja_leave(jinja *j);

// ---- Strings. Places are in bytes.

#define STR_ARGS(s) (s).size < 60 ? (int)(s).size : 60, (s).data // for "%.*s" in messages

CHAT_PRIVATE str str_of(const char *text);            // not a copy, and not the template's own
CHAT_PRIVATE str str_own(jinja *j, const char *text); // a copy, with a NUL after it
CHAT_PRIVATE str str_from(jinja *j, str s, byte_origin origin); // a copy, with a NUL after it
CHAT_PRIVATE str str_slice(str s, size_t start, size_t end);
CHAT_PRIVATE str str_join(jinja *j, str left, str right);
CHAT_PRIVATE bool str_is(str s, const char *text);

// Whether `part` is a tag, such as <think>, which `s` spells at `at` but only as text. A template
// that looks for its tags must not take a user's words for them.
CHAT_PRIVATE bool str_only_quotes(const jinja *j, str s, size_t at, str part);

// The place of the first `part` from `start` on that is not only quoted, or SIZE_MAX.
CHAT_PRIVATE size_t str_find(jinja *j, str s, str part, size_t start);

// The character at *at, which moves past it. Any bytes decode to something.
CHAT_PRIVATE uint32_t str_next(str s, size_t *at);

// Drops `characters`, or white space if that is NULL, from the ends named.
enum { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = 3 };
CHAT_PRIVATE str str_strip(jinja *j, str s, const str *characters, int ends);
CHAT_PRIVATE bool is_white_space(uint32_t code);

CHAT_PRIVATE void builder_add(jinja *j, builder *b, str s);
CHAT_PRIVATE void builder_add_code(jinja *j, builder *b, uint32_t code, byte_origin origin);
CHAT_PRIVATE value builder_value(const builder *b);

// ---- Lists and dicts

CHAT_PRIVATE value list_at(const list *l, size_t index);
CHAT_PRIVATE void list_add(jinja *j, list *l, value item);
CHAT_PRIVATE void list_add_all(jinja *j, list *l, const list *items);
CHAT_PRIVATE list list_slice(const list *l, size_t start, size_t end);

CHAT_PRIVATE value *dict_find(jinja *j, const list *dict, value key); // NULL if it is not there
CHAT_PRIVATE value dict_get(jinja *j, value dict,
                            const char *key); // undefined if not, or if it is no dict
CHAT_PRIVATE void dict_set(jinja *j, list *dict, value key, value item);

// Returns a copy in the order of the keys, which may repeat. Equal ones keep their order.
CHAT_PRIVATE list dict_sorted(jinja *j, const list *dict, bool reverse);

// ---- Values

#define VALUE_OF_NONE ((value){.type = VALUE_NONE})

CHAT_PRIVATE value value_undefined(str name);
CHAT_PRIVATE value value_boolean(bool truth);
CHAT_PRIVATE value value_integer(int64_t integer);
CHAT_PRIVATE value value_real(double real);
CHAT_PRIVATE value value_string(str s);
CHAT_PRIVATE value value_container(jinja *j, value_type type, list items);
CHAT_PRIVATE value value_from_json(jinja *j,
                                   const json *source);  // its strings point into the source
CHAT_PRIVATE value value_parse_json(jinja *j, str text); // undefined if it is not JSON

CHAT_PRIVATE bool value_is_number(value v);
CHAT_PRIVATE bool value_is_list(value v); // or tuple
CHAT_PRIVATE bool value_truth(value v);
CHAT_PRIVATE double value_as_real(value v);
CHAT_PRIVATE const char *value_type_name(value v); // "a list"

// These fail on a value of the wrong type.
CHAT_PRIVATE str value_as_str(jinja *j, value v);
CHAT_PRIVATE int64_t value_as_integer(jinja *j, value v);
CHAT_PRIVATE size_t value_length(jinja *j, value v);
CHAT_PRIVATE list value_items(jinja *j, value v); // what a loop takes: items, keys or characters

CHAT_PRIVATE bool value_equal(jinja *j, value a, value b);
CHAT_PRIVATE bool value_less(jinja *j, value a, value b);

// ---- Printing, in print.c

typedef struct json_style {
    const str *indent; // NULL: one line
    str comma, colon;
    bool ascii, sorted;
} json_style;

CHAT_PRIVATE str value_text(jinja *j, value v); // Python's str()
CHAT_PRIVATE value value_to_json(jinja *j, value v, const json_style *style);

#endif
