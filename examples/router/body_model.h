// body_model.h: finds the model that a request's body names, without parsing the rest of it.
#ifndef BODY_MODEL_H
#define BODY_MODEL_H

#include "common/util.h"

// Appends the string that a JSON object has under "model". Returns false if there is none. Whether
// the rest is valid JSON is left to the model's own server.
bool body_find_model(buffer *name, const char *text, size_t size);

#endif
