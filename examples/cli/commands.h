// commands.h: the commands of build/infer, and how they get their model.
#ifndef COMMANDS_H
#define COMMANDS_H

#include "cli/flags.h"

// A command prints its results on stdout, and leaves its failure for main to print.
typedef bool command_function(const cli_options *options, infer_error *error);

command_function command_run, command_chat, command_bench, command_logits, command_tokenize,
    command_template, command_perplexity, command_info, command_convert, command_worker,
    command_serve, command_embed;

// Gets the model that -hf names. Returns its path, for the caller to free.
char *load_fetch(const cli_options *options, infer_error *error);

// Loads options->model. `n_needed` is the context that the command will fill, or 0 if it cannot
// tell. With INFER_LOAD_ALL it also prints the kernel tier, the threads and the memory budget.
// The vocabulary loads in a moment, so commands check their input with it before any long wait.
infer_model *load_model(const cli_options *options, infer_load_scope scope, int n_needed,
                        infer_error *error);

// Prints a warning if this CPU runs only the scalar kernels, which are some thirty times slower.
void warn_without_simd(const cli_options *options);

// Shows a line of the library's log. `user` is the cli_options.
infer_log_hook show_log;

// Returns whether to retry after a failure, and pauses first if so. Only a worker's failures are
// retried, for --rpc-wait seconds from the first. Start `since` at 0.
bool await_worker(const cli_options *options, double *since, infer_error *error);

#endif
