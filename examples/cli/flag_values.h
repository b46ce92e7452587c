// flag_values.h: checks a flag's value, and stores it in the options.
#ifndef FLAG_VALUES_H
#define FLAG_VALUES_H

#include "cli/flag_table.h"

// `name` is the flag as it was typed, for messages. `text` is "" if the flag has no value, and must
// outlive the options.
bool flag_apply(const flag *f, const char *name, const char *text, cli_options *o,
                infer_error *error);

// Stores an allocated string in a field, and records it for flags_free. It may be NULL, which
// fails.
bool flag_own(cli_options *o, const char **field, char *string, infer_error *error);

#endif
