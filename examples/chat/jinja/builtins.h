// builtins.h: the operators, filters, tests, methods and functions that templates can use.
#ifndef JINJA_BUILTINS_H
#define JINJA_BUILTINS_H

#include "chat/jinja/value.h"

// ---- Operators, in operators.c

typedef enum operation {
    OP_EQUAL,
    OP_UNEQUAL,
    OP_LESS,
    OP_AT_MOST,
    OP_GREATER,
    OP_AT_LEAST,
    OP_IN,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_REMAINDER,
    OP_POWER,
    OP_JOIN,
    OP_AND, // these two are the renderer's, as they may skip an operand
    OP_OR,
} operation;

CHAT_PRIVATE value value_operate(jinja *j, operation op, value a, value b);
CHAT_PRIVATE value value_attribute(jinja *j, value v, str name); // v.name
CHAT_PRIVATE value value_item(jinja *j, value v, value key);     // v[key]
CHAT_PRIVATE value value_slice(jinja *j, value v, value start, value end, value stride);

// ---- Calls

typedef enum builtin_role {
    AS_FILTER = 1 << 0,
    AS_TEST = 1 << 1,
    AS_FUNCTION = 1 << 2,
    OF_STRING = 1 << 3, // a method
    OF_LIST = 1 << 4,
    OF_DICT = 1 << 5,
    OF_LOOP = 1 << 6,
    AS_METHOD = OF_STRING | OF_LIST | OF_DICT | OF_LOOP,
} builtin_role;

typedef struct call_arguments {
    list positional, named; // the second is a dict
} call_arguments;

typedef struct call {
    jinja *j;
    value self;          // what is filtered or tested, or has the method
    value at[4];         // in the order of the parameters; zeroed if not given
    call_arguments rest; // all of them, for a builtin that has no list of parameters
    int variant;
} call;

typedef struct builtin {
    const char *name;
    value (*function)(const call *c);
    const char *parameters; // separated by spaces; NULL: it takes any
    unsigned roles;
    int variant; // for a function that serves several rows
} builtin;

// Each table ends with a row that has no name.
CHAT_PRIVATE const builtin *string_builtins(void);
CHAT_PRIVATE const builtin *list_builtins(void);

CHAT_PRIVATE const builtin *builtin_find(str name, unsigned roles); // NULL if there is none
CHAT_PRIVATE value builtin_call(jinja *j, const builtin *b, value self,
                                const call_arguments *given);

CHAT_PRIVATE bool is_omitted(value argument);
CHAT_PRIVATE bool is_given(value argument); // and is neither none nor undefined

// ---- What the files of builtins share

typedef enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITAL,
    CASE_TITLE, // Python's: a word is a run of letters
    CASE_WORDS, // jinja2's: a word follows white space, a hyphen or an opening bracket
} letter_case;

CHAT_PRIVATE value str_change_case(jinja *j, str s, letter_case wanted);
CHAT_PRIVATE value str_percent(jinja *j, str pattern, value operand); // pattern % operand
CHAT_PRIVATE value date_format_now(const call *c);

#endif
