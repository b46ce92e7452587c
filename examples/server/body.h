// body.h: reads and parses a request's body, within the memory that all requests share.
#ifndef BODY_H
#define BODY_H

#include "common/json.h"
#include "server/connection.h"

#include <stdatomic.h>

// What the requests in hand may take together, and what they have taken.
typedef struct allowance {
    size_t max_body; // an eighth of the next, or less
    size_t max_bytes;
    int max_requests;
    atomic_size_t n_bytes;
    atomic_int n_requests;
} allowance;

// Takes the bytes if they fit, without waiting. The caller subtracts them from n_bytes later.
bool allowance_try(allowance *a, size_t bytes);

// Returns a JSON object, or NULL. Either way `*share`, which starts as 0, is what the request has
// taken of the allowance, and must be given back once the request is freed.
json *body_read(connection *c, allowance *a, size_t *share, refusal *refused);

// Reads the body into an empty buffer without parsing it. The share is as for body_read.
bool body_read_text(connection *c, allowance *a, size_t *share, buffer *text, refusal *refused);

// Adds to the share what the request holds while it waits for its answer.
bool body_take_more(allowance *a, size_t *share, size_t bytes, refusal *refused);
void body_give_back(allowance *a, size_t share);

#endif
