// connection.c: reads and writes a socket within the timeout, and frames responses.
#include "server/connection.h"

#include "platform/platform.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static const char RESPONSE_START[] = "HTTP/1.1 ";

static int milliseconds(double seconds) { return (int)ceil(fmin(fmax(seconds, 0), 3600) * 1000); }

static bool wait_until(const connection *c, bool is_for_sending, double deadline) {
    while (seconds_now() < deadline)
        if (platform_await_socket(c->socket, is_for_sending,
                                  milliseconds(deadline - seconds_now())))
            return true;
    return false;
}

// ---- Reading

static ssize_t receive(void *user, char *bytes, size_t room) {
    connection *c = user;
    while (wait_until(c, false, c->deadline)) {
        ssize_t size = platform_receive(c->socket, bytes, room);
        if (size >= 0) return size;
        if (errno != EAGAIN && errno != EINTR) return 0;
    }
    return -1;
}

void connection_open(connection *c, int socket, double timeout) {
    *c = (connection){socket, timeout, .reader = {.receive = receive, .user = c}};
}

// Closing a socket with unread bytes resets it, and the client might never see why it was refused.
static void drain(connection *c) {
    platform_shut_down(c->socket, false);
    c->deadline = seconds_now() + fmin(c->timeout, 5);
    while (receive(c, c->reader.bytes, sizeof c->reader.bytes) > 0) {
    }
}

bool connection_await(connection *c) {
    if (c->has_body_left && !c->is_lost) drain(c);
    if (c->has_body_left || c->is_lost || c->head.is_last) return false;
    c->deadline = seconds_now() + c->timeout;
    return http_await(&c->reader);
}

bool connection_read_head(connection *c, refusal *refused) {
    c->deadline = seconds_now() + c->timeout;
    c->allowed_origin = NULL;
    c->is_streaming = false;
    bool ok = http_read_head(&c->reader, &c->head, refused);
    c->has_body_left = !ok || c->head.body_size;
    return ok;
}

void connection_send(connection *c, const char *bytes, size_t size) {
    double deadline = seconds_now() + c->timeout;
    while (size && !c->is_lost) {
        ssize_t sent = platform_send(c->socket, bytes, size);
        if (sent < 0) {
            c->is_lost = (errno != EAGAIN && errno != EINTR) || !wait_until(c, true, deadline);
        } else {
            bytes += sent;
            size -= (size_t)sent;
        }
    }
}

bool connection_read_body(connection *c, buffer *body, refusal *refused) {
    static const char go_on[] = "HTTP/1.1 100 Continue\r\n\r\n";
    if (c->head.expects_continue && !c->head.is_old) connection_send(c, go_on, strlen(go_on));
    c->has_body_left = !http_read_body(&c->reader, &c->head, body, refused);
    return !c->has_body_left;
}

// A client that has shut its side may still be reading, or may be gone. Only a write tells, since a
// closed socket answers it with a reset. A stream gets a comment each second. Any other response
// gets the bytes that all start with, one at a time and at growing intervals.
static void probe(connection *c) {
    if (seconds_now() < c->next_probe) return;
    c->next_probe = seconds_now() + (1 << c->n_sent_ahead);
    if (c->is_streaming) {
        buffer comment = {0};
        buffer_add_string(&comment, ":\n\n");
        connection_send_events(c, &comment);
    } else if (RESPONSE_START[c->n_sent_ahead]) {
        connection_send(c, &RESPONSE_START[c->n_sent_ahead++], 1);
    }
}

void connection_watch(connection *c, int event, double seconds) {
    const peer_state known = c->is_half_closed ? PEER_HALF_CLOSED : PEER_PRESENT;
    const int patience = milliseconds(c->is_half_closed ? fmin(seconds, 1) : seconds);
    const peer_state found = platform_watch_peer(c->socket, known, event, patience);
    c->is_lost |= found == PEER_GONE;
    c->is_half_closed = found != PEER_PRESENT;
    if (c->is_half_closed) probe(c);
}

// ---- Writing

static const char *status_text(int status) {
    switch (status) {
    case 200: return "OK";
    case 204: return "No Content";
    case 400: return "Bad Request";
    case 401: return "Unauthorized";
    case 403: return "Forbidden";
    case 404: return "Not Found";
    case 405: return "Method Not Allowed";
    case 408: return "Request Timeout";
    case 413: return "Content Too Large";
    case 415: return "Unsupported Media Type";
    case 431: return "Request Header Fields Too Large";
    case 501: return "Not Implemented";
    case 503: return "Service Unavailable";
    case 505: return "HTTP Version Not Supported";
    default: return "Internal Server Error";
    }
}

static void add_head(buffer *out, connection *c, int status) {
    buffer_format(out, "%s%d %s\r\n", &RESPONSE_START[c->n_sent_ahead], status,
                  status_text(status));
    c->n_sent_ahead = 0;
    buffer_add_string(out, "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n");
    if (c->has_body_left || c->head.is_last) buffer_add_string(out, "Connection: close\r\n");
    if (status == 401) buffer_add_string(out, "WWW-Authenticate: Bearer\r\n");
    if (status == 503) buffer_add_string(out, "Retry-After: 2\r\n");
    if (!c->allowed_origin) return;
    buffer_format(out, "Access-Control-Allow-Origin: %s\r\n", c->allowed_origin);
    if (c->head.wanted_headers)
        buffer_format(out, "Access-Control-Allow-Headers: %s\r\n", c->head.wanted_headers);
}

static void send_and_free(connection *c, buffer *out) {
    c->is_lost |= out->failed;
    connection_send(c, out->data, out->size);
    buffer_free(out);
}

static void respond_as(connection *c, int status, const buffer *body, const char *type) {
    buffer out = {.failed = body && body->failed};
    add_head(&out, c, status);
    if (body) buffer_format(&out, "Content-Type: %s\r\nContent-Length: %zu\r\n", type, body->size);
    buffer_add_string(&out, "\r\n");
    if (body && !(c->head.method && strcmp(c->head.method, "HEAD") == 0))
        buffer_add(&out, body->data, body->size);
    send_and_free(c, &out);
}

void connection_respond(connection *c, int status, const buffer *body) {
    respond_as(c, status, body, "application/json");
}

void connection_respond_text(connection *c, const buffer *body) {
    respond_as(c, 200, body, "text/plain; charset=utf-8");
}

void connection_begin_events(connection *c) {
    buffer out = {0};
    add_head(&out, c, 200);
    buffer_format(&out, "Content-Type: text/event-stream\r\nX-Accel-Buffering: no\r\n%s\r\n",
                  c->head.is_old ? "" : "Transfer-Encoding: chunked\r\n");
    send_and_free(c, &out);
    c->is_streaming = true;
}

static void send_chunk(connection *c, const buffer *events) {
    buffer out = {.failed = events->failed};
    if (!c->head.is_old) buffer_format(&out, "%zx\r\n", events->size);
    buffer_add(&out, events->data, events->size);
    if (!c->head.is_old) buffer_add_string(&out, "\r\n");
    send_and_free(c, &out);
}

void connection_send_events(connection *c, buffer *events) {
    if (events->size || events->failed) send_chunk(c, events);
    buffer_free(events);
}

void connection_end_events(connection *c) { send_chunk(c, &(buffer){0}); }

// ---- Addresses

socket_address socket_own_address(int socket) {
    const platform_address bound = platform_own_address(socket);
    const char *host = bound.host, *port = bound.port;
    socket_address own = {.is_loopback = string_starts(host, "127.") || strcmp(host, "::1") == 0};
    snprintf(own.text, sizeof own.text, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
    return own;
}
