// profile.h: adds up the library's reports of ops, for bench.
#ifndef PROFILE_H
#define PROFILE_H

#include "infer.h"

infer_profile_hook profile_record;

// Starts or pauses the profile. Reports are ignored while it is paused.
void profile_resume(bool is_running);

void profile_clear(void);

// The bytes and multiply-adds of all the reports.
infer_op_info profile_total(void);

// Prints a table on stderr. The reports cover `n_calls` that took `seconds`.
void profile_print(const char *title, double seconds, int n_calls);

// Prints a table on stdout, with each op's share of the limit that it comes nearer to.
void profile_print_limits(const char *title, const infer_peaks *peaks);

#endif
