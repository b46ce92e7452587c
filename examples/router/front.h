// front.h: the router's side of HTTP. It answers the routes that concern all models, and relays any
// other request to the model that it names. fleet.h says how models come and go.
#ifndef FRONT_H
#define FRONT_H

#include "router/fleet.h"
#include "server/body.h"
#include "server/server.h"

typedef struct front {
    server_front hook; // for server_options
    allowance bodies;
    uint64_t own_bytes; // the most that the router's process takes

    // The caller sets the rest.
    fleet *fleet;
    bool autoloads;
    bool has_keys;
    bool is_single; // there is one model, and any name means it
} front;

// Chooses limits that suit `memory`, which the router shares with its models.
void front_open(front *f, uint64_t memory);

#endif
