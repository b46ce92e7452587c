// routes.h: answers one request: checks who is asking, finds the route and logs the outcome.
#ifndef ROUTES_H
#define ROUTES_H

#include "server/body.h"
#include "server/server.h"

#include <pthread.h>
#include <stdatomic.h>

// What all connections share.
typedef struct router {
    server_options options;
    const service *_Atomic service; // NULL while the model loads
    allowance allowance;
    // One long and one short request are rendered at a time, which bounds their memory.
    pthread_mutex_t rendering, rendering_short;
} router;

// `is_working` is set from when a request is whole until it is answered.
void routes_serve(router *r, connection *c, atomic_bool *is_working);

#endif
