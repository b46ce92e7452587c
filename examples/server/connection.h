// connection.h: one client's socket, and the responses that are written to it. A write that fails
// or outlasts the timeout sets `is_lost`, after which writes do nothing.
#ifndef CONNECTION_H
#define CONNECTION_H

#include "server/http_reader.h"

typedef struct connection {
    int socket;
    double timeout;             // in seconds, for a whole request to arrive and for each write
    double deadline;            // of what is being read
    const char *allowed_origin; // of the request in hand, or NULL
    bool has_body_left;         // so the next request cannot be found
    bool is_streaming, is_lost;
    bool is_half_closed; // the client will send no more, but may still be reading
    int n_sent_ahead;    // bytes of the response, sent to find out whether it is
    double next_probe;   // when to send another
    http_reader reader;
    http_head head;
} connection;

// Takes a socket that does not block, and that the caller closes.
void connection_open(connection *c, int socket, double timeout);

// Waits for another request. False means that the connection is finished.
bool connection_await(connection *c);
bool connection_read_head(connection *c, refusal *refused);
bool connection_read_body(connection *c, buffer *body, refusal *refused);

// Sends bytes as they are, with no framing.
void connection_send(connection *c, const char *bytes, size_t size);

// A whole response. The body is JSON, or NULL.
void connection_respond(connection *c, int status, const buffer *body);
void connection_respond_text(connection *c, const buffer *body); // plain text, with the status 200

// A response of server-sent events. Sending empties the buffer.
void connection_begin_events(connection *c);
void connection_send_events(connection *c, buffer *events);
void connection_end_events(connection *c);

// Waits until the event is set, the client has left, which sets is_lost, or the time has passed. It
// may return sooner.
void connection_watch(connection *c, int event, double seconds);

// This end of a socket, in numbers. For a connection, it is the address that the client reached.
typedef struct socket_address {
    char text[96]; // "HOST:PORT", or "[HOST]:PORT"
    bool is_loopback;
} socket_address;

socket_address socket_own_address(int socket);

#endif
