// eviction.h: which models must leave so that another fits.
#ifndef EVICTION_H
#define EVICTION_H

#include "router/model.h"

// What the models that have a process hold together, apart from `except`, which may be NULL.
resources resources_held(const routed_model *models, const routed_model *except);

// A model always fits what no other uses. If it is too large even for that, its own plan says so.
bool resources_fit(const resources *need, const resources *held, const resources *capacity);

// Sets `is_leaving` on every model, so that those that stay leave room for `wanted`, which may be
// NULL. Returns what they and `wanted` hold.
resources eviction_choose(routed_model *models, const routed_model *wanted,
                          const resources *capacity);

#endif
