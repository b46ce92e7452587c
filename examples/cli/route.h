// route.h: serve as a router, which runs each model in a process of its own.
#ifndef ROUTE_H
#define ROUTE_H

#include "cli/flags.h"
#include "server/server.h"

// Answers on the address of `wanted` until a signal stops it. `only_name` is that of the model that
// -m or -hf names, or NULL.
bool route_models(const cli_options *options, server_options wanted, const char *only_name,
                  infer_error *error);

#endif
