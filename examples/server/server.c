// server.c: listens, gives each connection a thread, and shuts all of it down in order.
#include "server/server.h"

#include "chat/grammar/grammar.h"
#include "platform/platform.h"
#include "server/routes.h"
#include "server/scheduler.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SAVE_AFTER_SECONDS = 60,
    STACK_SIZE = 4 << 20,   // a template may nest deeply
    SPARE_DESCRIPTORS = 12, // for the prompt cache's files, and for connecting to workers again
};

// The accepting thread owns the socket, and closes it once it has joined the client's thread.
typedef struct client {
    server *server; // NULL: this entry is free
    pthread_t thread;
    int socket;
    atomic_bool is_working, has_ended;
    _Atomic double last_active;
} client;

struct server {
    router router;
    service service;
    grammar_vocabulary *vocabulary;
    int listener;
    int wake; // an event for the accepting thread
    atomic_bool is_stopping;
    pthread_t acceptor;
    bool is_accepting;
    socket_address address;
    atomic_int n_clients; // the entries that may be used, which only grow in number
    client clients[LIMITS_MAX_CLIENTS];
};

// ---- Clients

static void *serve_client(void *user) {
    client *c = user;
    connection talk;
    connection_open(&talk, c->socket, c->server->router.options.timeout);
    while (connection_await(&talk)) {
        routes_serve(&c->server->router, &talk, &c->is_working);
        c->last_active = seconds_now();
    }
    c->has_ended = true;
    platform_set_event(c->server->wake);
    return NULL;
}

static void close_client(client *c) {
    if (!c->has_ended) platform_shut_down(c->socket, true);
    pthread_join(c->thread, NULL);
    platform_close_socket(c->socket);
    c->server = NULL;
}

// How many of `wanted` clients the limit on open files allows. Each has a socket and an event.
static int count_affordable(int wanted) {
    const int n_free = platform_count_free_descriptors(SPARE_DESCRIPTORS + 2 * wanted);
    int n_clients = (n_free - SPARE_DESCRIPTORS) / 2;
    return n_clients > 2 ? n_clients : 2; // one for a request, and one for /health
}

static bool gives_way_before(const client *a, const client *b) {
    return b->is_working || (!a->is_working && a->last_active < b->last_active);
}

// When all are taken, the connection that has been idle longest gives way, so /health gets through.
static client *find_room(server *s) {
    client *oldest = s->clients;
    for (client *c = s->clients; c < s->clients + s->n_clients; c++) {
        if (!c->server) return c;
        if (gives_way_before(c, oldest)) oldest = c;
    }
    close_client(oldest);
    return oldest;
}

static void accept_client(server *s) {
    const server_options *options = &s->router.options;
    int socket = options->accept ? options->accept(s->listener) : platform_accept(s->listener);
    if (socket < 0) {
        if (errno == EMFILE || errno == ENFILE) platform_sleep(100); // it would fail again at once
        return;
    }
    platform_send_at_once(socket);
    client *c = find_room(s);
    *c = (client){.server = s, .socket = socket, .last_active = seconds_now()};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    if (pthread_create(&c->thread, &attributes, serve_client, c) != 0) {
        platform_close_socket(socket);
        c->server = NULL;
    }
    pthread_attr_destroy(&attributes);
}

static void *accept_clients(void *user) {
    server *s = user;
    while (!s->is_stopping) {
        const bool has_client = platform_await_client(s->listener, s->wake);
        platform_clear_event(s->wake);
        for (client *c = s->clients; c < s->clients + s->n_clients; c++)
            if (c->server && c->has_ended) close_client(c);
        if (has_client) accept_client(s);
    }
    const service *offered = s->router.service;
    if (offered) scheduler_stop(offered->scheduler);
    return NULL;
}

// Requests in hand get a moment to send their error.
static void close_clients(server *s) {
    double deadline = seconds_now() + 2;
    for (client *c = s->clients; c < s->clients + s->n_clients; c++) {
        while (c->server && c->is_working && seconds_now() < deadline) platform_sleep(5);
        if (c->server) close_client(c);
    }
}

// ---- Listening

// It takes numbers only, since a static binary may have no resolver.
static bool listen_on(server *s, const char *host, int port, infer_error *error) {
    char bare[64];
    const char *start = strcmp(host, "localhost") == 0 ? "127.0.0.1" : host + (*host == '[');
    snprintf(bare, sizeof bare, "%.*s", (int)strcspn(start, "]"), start);
    if (!platform_is_address(bare))
        return FAILURE(error, INFER_ERROR_ARGUMENT,
                       "--host takes an address such as 127.0.0.1, 0.0.0.0 or ::, not '%s'", host);
    s->listener = platform_listen(bare, port, LIMITS_MAX_CLIENTS);
    if (s->listener < 0 && (errno == EADDRINUSE || errno == EADDRNOTAVAIL))
        return FAILURE(error, INFER_ERROR_SYSTEM, "cannot listen on %s, port %d: %s", host, port,
                       errno == EADDRINUSE ? "it is in use; choose another with --port"
                                           : "this machine has no such address");
    if (s->listener < 0) return FAILURE_ERRNO(error, "cannot listen on %s, port %d", host, port);
    s->address = socket_own_address(s->listener);
    return true;
}

server *server_new(const server_options *options, infer_error *error) {
    server *s = calloc(1, sizeof *s);
    if (!s) {
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
        return NULL;
    }
    s->router.options = *options;
    pthread_mutex_init(&s->router.rendering, NULL);
    pthread_mutex_init(&s->router.rendering_short, NULL);
    s->listener = options->accept ? options->listener : -1;
    s->n_clients =
        count_affordable(options->front ? options->front->n_clients : LIMITS_LEAST_CLIENTS);
    s->wake = platform_open_event();
    s->is_accepting = (s->wake >= 0 || FAILURE_ERRNO(error, "cannot start the server")) &&
                      (options->accept || listen_on(s, options->host, options->port, error)) &&
                      (pthread_create(&s->acceptor, NULL, accept_clients, s) == 0 ||
                       FAILURE(error, INFER_ERROR_SYSTEM, "cannot start the server's thread"));
    if (s->is_accepting) return s;
    server_free(s);
    return NULL;
}

const char *server_address(const server *s) { return s->address.text; }

bool server_is_exposed(const server *s) {
    return !s->address.is_loopback && !s->router.options.keys;
}

// ---- Serving

static bool prepare_replies(server *s, const service *offered, infer_error *error) {
    if (strstr(offered->format->source, "strftime_now")) {
        s->service.dates = dates_open(offered->cache_folder, error);
        if (!s->service.dates) return false;
    }
    s->service.vocabulary = s->vocabulary = grammar_vocabulary_new(offered->model, NULL, error);
    return s->vocabulary != NULL;
}

bool server_load(server *s, const service *offered, const server_limits *limits,
                 infer_error *error) {
    s->service = *offered;
    s->service.template_bytes = limits->template_bytes;
    s->service.history_bytes = limits->history_bytes;
    if (offered->format && !prepare_replies(s, offered, error)) return false;
    int n_clients = count_affordable(limits->n_clients);
    if (n_clients > s->n_clients) s->n_clients = n_clients;
    s->router.allowance.max_body = limits->body_bytes;
    s->router.allowance.max_bytes = limits->request_bytes;
    s->router.allowance.max_requests = n_clients * 3 / 4; // so some client can always give way
    scheduler_options scheduling = {.max_queue = offered->max_queue,
                                    .saves_prompts = offered->saves_prompts,
                                    .save_after = SAVE_AFTER_SECONDS,
                                    .log = s->router.options.log,
                                    .user = s->router.options.user};
    s->service.scheduler = scheduler_new(offered->model, &scheduling, error);
    if (s->service.scheduler) s->router.service = &s->service;
    return s->service.scheduler != NULL;
}

bool server_run(server *s, infer_error *error) {
    if (s->is_stopping) scheduler_stop(s->service.scheduler); // the accepting thread may be gone
    return scheduler_run(s->service.scheduler, error);
}

void server_stop(server *s) {
    s->is_stopping = true;
    platform_set_event(s->wake);
}

void server_free(server *s) {
    if (!s) return;
    if (s->is_accepting) {
        server_stop(s);
        pthread_join(s->acceptor, NULL);
    }
    if (s->listener >= 0) platform_close_socket(s->listener);
    close_clients(s);
    if (s->wake >= 0) platform_close_socket(s->wake);
    scheduler_free(s->service.scheduler);
    grammar_vocabulary_free(s->vocabulary);
    dates_close(s->service.dates);
    pthread_mutex_destroy(&s->router.rendering);
    pthread_mutex_destroy(&s->router.rendering_short);
    free(s);
}
