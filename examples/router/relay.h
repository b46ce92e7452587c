// relay.h: passes a request to a model's process, and each byte of the response back as it comes.
#ifndef RELAY_H
#define RELAY_H

#include "server/connection.h"

// Sends the client's request on the socket `model`. Returns when the response is over or
// the client has left; closing the socket then cancels the request. False means that no response
// came, so the client can still be told why.
bool relay(connection *client, const buffer *body, int model);

#endif
