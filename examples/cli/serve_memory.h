// serve_memory.h: divides --memory, or what is free, between a model and its server.
#ifndef SERVE_MEMORY_H
#define SERVE_MEMORY_H

#include "cli/flags.h"
#include "server/limits.h"

// Sets the server's `limits`, and changes `options` so that the model keeps to the rest.
bool serve_memory_divide(server_limits *limits, cli_options *options, infer_error *error);

#endif
