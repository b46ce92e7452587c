// flag_names.h: finds the row of flag_table that a name or a variable stands for.
#ifndef FLAG_NAMES_H
#define FLAG_NAMES_H

#include "cli/flag_table.h"

// The row that has this name for any of the commands, or NULL.
const flag *flag_find(const char *name, unsigned commands);

bool flag_is(const flag *f, const char *name);

// A variable's name after its prefix, or NULL if it is not of the kind that stands for a flag.
const char *flag_variable_stem(const char *name);

// Does what flags_lookup does, for any of the commands.
const flag *flag_spell(const char *key, unsigned commands, flag_spelling *spelling);

// Fails, and suggests a flag if one is near.
bool flag_refuse_unknown(const char *typed, unsigned command, infer_error *error);

#endif
