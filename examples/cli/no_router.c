// no_router.c: takes the place of route.c and routed.c, which the Makefile builds only for Linux.
// The router passes sockets to its processes, and has them die with it, by calls that only Linux
// has.
#include "cli/route.h"
#include "cli/routed.h"

#ifndef __linux__
static bool refuse(infer_error *error) {
    return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                   "the router runs only on Linux; name one model with -m or -hf, and leave out "
                   "--sleep-idle-seconds");
}

bool route_models(const cli_options *options, server_options wanted, const char *only_name,
                  infer_error *error) {
    (void)options, (void)wanted, (void)only_name;
    return refuse(error);
}

// No router starts this process, so serve calls none of the functions after this one.
bool routed_is_model(void) { return false; }

bool routed_take_orders(control_orders *orders, cli_options *options, infer_error *error) {
    (void)orders, (void)options;
    return refuse(error);
}

bool routed_plan(server_limits *limits, cli_options *options, const control_orders *orders,
                 infer_error *error) {
    (void)limits, (void)options, (void)orders;
    return refuse(error);
}

void routed_attach(server_options *wanted, void (*stop)(void)) { (void)wanted, (void)stop; }

void routed_report_loaded(void) {}
#endif
