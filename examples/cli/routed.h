// routed.h: what serve does differently in a process that the router started for one model.
#ifndef ROUTED_H
#define ROUTED_H

#include "cli/flags.h"
#include "router/control.h"
#include "server/server.h"

bool routed_is_model(void);

// Changes `options` as the router says. They then point into `orders`.
bool routed_take_orders(control_orders *orders, cli_options *options, infer_error *error);

// Does the work of serve_memory_divide, tells the router what the model needs, and waits until
// there is room for it.
bool routed_plan(server_limits *limits, cli_options *options, const control_orders *orders,
                 infer_error *error);

// Makes the server take its connections from the router. `stop` is called when that is to end.
void routed_attach(server_options *wanted, void (*stop)(void));
void routed_report_loaded(void);

#endif
