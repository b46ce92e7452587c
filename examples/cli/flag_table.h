// flag_table.h: the rows that flags.c, flag_names.c and flag_values.c work from.
#ifndef FLAG_TABLE_H
#define FLAG_TABLE_H

#include "cli/flags.h"

typedef enum flag_kind {
    FLAG_HEADING,  // not a flag: starts a section of the help
    FLAG_ON,       // sets a bool; if it has a value, to that
    FLAG_OFF,      // clears a bool
    FLAG_TEXT,     // any string
    FLAG_TEXTS,    // a text_list: one string for each time that it is given
    FLAG_FILE,     // a string, which is read from the file that is named
    FLAG_MODEL,    // a GGUF file's path; that of a later part becomes the first's
    FLAG_JOINED,   // a string of items with commas between; giving it again adds to them
    FLAG_OBJECT,   // a JSON object as a string; giving it again adds to its members
    FLAG_MEMBER,   // a string, which joins such an object under the flag's own name
    FLAG_CHOICE,   // one of the strings in `value`
    FLAG_DRAFTERS, // some of those, which add up to one
    FLAG_INT,      // an int from min to max
    FLAG_LIST,     // an int_list, each item from min to max
    FLAG_PAIR,     // two more items of an int_list
    FLAG_COUNT,    // a whole number from min to max, kept as a double
    FLAG_REAL,     // a double from min to max
    FLAG_SIZE,     // bytes from min to max, with a unit, kept as a double
    FLAG_SHARES,   // a share_list
    FLAG_MASK,     // hexadecimal digits, as a string
    FLAG_CPUS,     // a range of CPUs, kept as such a mask
    FLAG_SEED,
    FLAG_BIAS,
    FLAG_OVERRIDES,

    // These set no field, and the help leaves them out.
    FLAG_MEANS,    // stands for the FLAG=VALUE in `help`
    FLAG_ACCEPTED, // infer does that anyway, or it cannot change the answer; `help` is a warning,
                   // unless one of the strings in `value` is given
    FLAG_FIXED,    // accepted with one of the strings in `value`; `help` says why no other is
    FLAG_REFUSED,  // `help` says why, and what to do instead
} flag_kind;

typedef struct flag {
    // Spaces separate a flag's names, and commas the flags that share a row. A flag's variable is
    // LLAMA_ARG_ and its long name in capitals; any other is listed here, without that prefix.
    const char *names;
    // For the help, or choices separated by '|'. In brackets: it may be left out. NULL: none.
    const char *value;
    unsigned commands;
    flag_kind kind;
    const char *help;
    size_t offset; // of the flag's field in cli_options
    double min, max;
} flag;

// Another spelling of a value.
typedef struct flag_synonym {
    const char *name;  // one of the flag's
    const char *typed; // separated by '|'
    const char *meant; // NULL: it is refused
    const char *reason;
} flag_synonym;

extern const flag flag_table[];
extern const flag_synonym flag_synonyms[];
extern const size_t flag_count, flag_synonym_count;
extern const cli_options flag_defaults;

#endif
