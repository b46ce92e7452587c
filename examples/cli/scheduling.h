// scheduling.h: --cpu-mask and --prio. They are set on the main thread, whose mask the library
// reads and whose priority its threads inherit.
#ifndef SCHEDULING_H
#define SCHEDULING_H

#include "cli/flags.h"

bool scheduling_apply(const cli_options *options, infer_error *error);

#endif
