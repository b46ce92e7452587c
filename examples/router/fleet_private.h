// fleet_private.h: what the fleet's three files share. The caller holds the lock.
#ifndef FLEET_PRIVATE_H
#define FLEET_PRIVATE_H

#include "router/eviction.h"
#include "router/fleet.h"

// Logs a line about a model.
void fleet_say(const fleet *f, const routed_model *m, const char *pattern, ...) UTIL_PRINTF(3);

// ---- tickets.c

void tickets_add(fleet *f, ticket *t);

// Answers every ticket that can be answered now.
void tickets_answer(fleet *f);

// Refuses those that wait for the model to load, with its failure.
void tickets_fail(fleet *f, const routed_model *m);

// The oldest ticket that waits for the model to take a request, or NULL.
const ticket *tickets_find(const fleet *f, const routed_model *m);

// ---- processes.c

void processes_start(fleet *f, routed_model *m);

// Takes the log, the messages and the end of the model's process, as far as they have come.
void processes_follow(fleet *f, routed_model *m);

#endif
