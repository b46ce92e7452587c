// listing.h: the router's answers to /v1/models. The caller holds the fleet's lock.
#ifndef LISTING_H
#define LISTING_H

#include "router/model.h"

void listing_write_model(buffer *out, const routed_model *m);
void listing_write_all(buffer *out, const routed_model *models);

#endif
