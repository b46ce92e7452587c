// server.h: an HTTP server for one model. It listens while the model loads, so that a taken port is
// found at once and /health can answer. Each connection has a thread.
#ifndef SERVER_H
#define SERVER_H

#include "server/connection.h"
#include "server/limits.h"
#include "server/service.h"

#include <stdatomic.h>

enum { SERVER_MAX_SLOTS = 64, SERVER_MAX_QUEUE = 64 };

typedef struct server server;

// Answers in place of a model, once a request's origin and key are checked. `usual_method` is
// the one that a model's server takes on that path. The hook sets `is_working` when the request is
// whole.
typedef struct server_front {
    bool (*serve)(struct server_front *front, connection *c, const char *usual_method,
                  atomic_bool *is_working, refusal *refused);
    int n_clients;
} server_front;

// Strings must outlive the server.
typedef struct server_options {
    const char *host;
    int port;            // 0 takes a free one
    const char *keys;    // one to a line; NULL: no key is needed
    const char *origins; // of the web pages that may call, separated by commas, or "*"; NULL: none
    double timeout;      // seconds for a request to arrive, for a write, and between requests
    double keep_alive;   // the longest silence in a stream
    infer_log_hook *log; // called from many threads
    void *user;

    server_front *front; // NULL: server_load gives it a model

    // With `accept`, the server has no address. That gives it a connection, or -1, whenever
    // `listener` can be read. The server closes both.
    int (*accept)(int listener);
    int listener;
} server_options;

server *server_new(const server_options *options, infer_error *error);
void server_free(server *s); // closes every connection; accepts NULL

const char *server_address(const server *s); // "HOST:PORT" in numbers
bool server_is_exposed(const server *s);     // other machines can use it without a key

// Gets ready to answer for a model, which must outlive the server.
bool server_load(server *s, const service *offered, const server_limits *limits,
                 infer_error *error);

// Runs the model on this thread until server_stop, which any thread or signal handler may call.
bool server_run(server *s, infer_error *error);
void server_stop(server *s);

#endif
