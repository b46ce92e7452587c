// flag_table.h: the rows that flags.c works from.
#ifndef FLAG_TABLE_H
#define FLAG_TABLE_H

#include "cli/flags.h"

typedef enum flag_kind {
    FLAG_HEADING, // not a flag: starts a section of the help
    FLAG_ON,      // sets a bool
    FLAG_OFF,     // clears a bool
    FLAG_TEXT,    // any string
    FLAG_TEXTS,   // a text_list: one string for each time that it is given
    FLAG_JOINED,  // a string of items with commas between; giving it again adds to them
    FLAG_OBJECT,  // a JSON object as a string; giving it again adds to its members
    FLAG_CHOICE,  // one of the strings in `value`
    FLAG_ONCE,    // like FLAG_CHOICE, but two different values are refused
    FLAG_INT,     // an int from min to max
    FLAG_LIST,    // an int_list, each item from min to max
    FLAG_COUNT,   // a whole number from min to max, kept as a double
    FLAG_REAL,    // a double from min to max
    FLAG_LAYERS,  // an int, or "auto" or "all"
    FLAG_SIZE,    // bytes from min to max, with a unit, kept as a double
    FLAG_SHARES,  // a share_list
    FLAG_MASK,    // hexadecimal digits, as a string
    FLAG_SEED,
    FLAG_BIAS,
    FLAG_FIXED, // accepted if it asks for what infer always does: a string in `value`, if any
    FLAG_REFUSED,
} flag_kind;

typedef struct flag {
    const char *names; // separated by spaces
    const char *value; // for the help, or choices separated by '|'; NULL: it takes none
    unsigned commands;
    flag_kind kind;
    const char *help; // for FLAG_FIXED and FLAG_REFUSED, the reason for a refusal
    size_t offset;    // of the flag's field in cli_options
    double min, max;
} flag;

extern const flag flag_table[];
extern const size_t flag_count;
extern const cli_options flag_defaults;

#endif
