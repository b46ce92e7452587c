// serve_memory.h: divides --memory, or what is free, between a model and its server.
#ifndef SERVE_MEMORY_H
#define SERVE_MEMORY_H

#include "cli/flags.h"
#include "server/limits.h"

// Sets the server's `limits`, and changes `options` so that the model keeps to the rest. With
// `is_shared`, the server leaves more of it to other models.
bool serve_memory_divide(server_limits *limits, cli_options *options, bool is_shared,
                         infer_error *error);

#endif
