// status.h: what the server says about its model and its work, in llama.cpp's words. None of it
// waits for a step, and none of it has a request's text.
#ifndef STATUS_H
#define STATUS_H

#include "server/service.h"

void status_write_model(buffer *out, const service *s);
void status_write_props(buffer *out, const service *s);

// Returns how many of the slots are free.
int status_write_slots(buffer *out, const service *s);

// In Prometheus's text format.
void status_write_metrics(buffer *out, const service *s);

#endif
