// front.c: see front.h. The server has checked the origin and the key before anything here runs.
#include "router/front.h"

#include "common/url.h"
#include "router/body_model.h"
#include "router/listing.h"
#include "router/relay.h"
#include "server/setup.h"

#include <string.h>

typedef struct call {
    front *front;
    connection *client;
    const char *item; // what follows the route's path and a slash, or ""
    buffer body, name;
    bool has_name;
    refusal *refused;
} call;

static bool respond(const call *c, buffer *body) {
    connection_respond(c->client, 200, body);
    buffer_free(body);
    return true;
}

static bool respond_with(const call *c, const char *text) {
    buffer body = {0};
    buffer_add_string(&body, text);
    return respond(c, &body);
}

// ---- Which model

// The commands of /setup spell a name as a URL would, so that spelling counts too.
static routed_model *find_spelled(routed_model *models, const char *name) {
    routed_model *m = model_find(models, name);
    buffer decoded = {0};
    url_decode(&decoded, name, strlen(name));
    if (!m && !decoded.failed) m = model_find(models, decoded.data);
    buffer_free(&decoded);
    return m;
}

static routed_model *find_model(const call *c, const char *name) {
    fleet *f = c->front->fleet;
    pthread_mutex_lock(&f->lock);
    routed_model *m = c->front->is_single ? f->models : find_spelled(f->models, name);
    if (!m) {
        fleet_refresh(f);
        m = find_spelled(f->models, name);
    }
    pthread_mutex_unlock(&f->lock);
    if (!m)
        (void)REFUSE(c->refused, 404, "there is no model '%.200s'; /v1/models lists them", name);
    return m;
}

static routed_model *named_model(const call *c) {
    if (c->has_name || c->front->is_single) return find_model(c, c->has_name ? c->name.data : "");
    const bool has_body = strcmp(c->client->head.method, "POST") == 0;
    (void)REFUSE(c->refused, 400, "name a model with %s; /v1/models lists them",
                 has_body ? "the string \"model\" in the body's JSON object" : "?model=NAME");
    return NULL;
}

// ---- Routes that go to a model

// The query's `autoload` decides whether a request may load its model, as in llama.cpp.
static bool may_load(const call *c, bool by_default) {
    buffer value = {0};
    bool may = c->front->autoloads && by_default;
    if (url_query_value(&value, c->client->head.query, "autoload") && !value.failed)
        may = strcmp(value.data, "true") == 0 || strcmp(value.data, "1") == 0;
    buffer_free(&value);
    return may;
}

// `if_asleep` is the body that answers for a sleeping model, or NULL.
static bool pass_on(const call *c, ticket_purpose purpose, bool loads, const char *if_asleep) {
    ticket t = {.model = named_model(c), .purpose = purpose, .may_load = may_load(c, loads)};
    if (!t.model) return false;
    bool ok = fleet_wait(c->front->fleet, &t, c->client, c->refused);
    if (ok && t.socket < 0)
        ok = if_asleep ? respond_with(c, if_asleep)
                       : REFUSE(c->refused, 503, "%.200s is asleep", t.model->name);
    else if (ok && !relay(c->client, &c->body, t.socket))
        ok = REFUSE(c->refused, 503, "%.200s stopped before it answered", t.model->name);
    fleet_leave(c->front->fleet, &t);
    return ok;
}

static bool serve_work(call *c) { return pass_on(c, TICKET_USE, true, NULL); }

// A monitor that polls every model must not swap them in and out.
static bool serve_watching(call *c) { return pass_on(c, TICKET_LOOK, false, NULL); }

static bool serve_props(call *c) {
    if (c->has_name || c->front->is_single)
        return pass_on(c, TICKET_LOOK, true, "{\"is_sleeping\":true}");
    buffer body = {0};
    buffer_format(&body,
                  "{\"role\":\"router\",\"max_instances\":%d,\"models_autoload\":%s,"
                  "\"build_info\":\"infer " INFER_VERSION "\"}",
                  c->front->fleet->options.max_models, c->front->autoloads ? "true" : "false");
    return respond(c, &body);
}

// ---- The router's own routes

static bool serve_health(call *c) {
    return c->front->fleet->is_ready ? respond_with(c, "{\"status\":\"ok\"}")
                                     : REFUSE(c->refused, 503, "the models are loading");
}

static bool serve_models(call *c) {
    fleet *f = c->front->fleet;
    const routed_model *m = *c->item ? find_model(c, c->item) : NULL;
    if (*c->item && !m) return false;
    buffer body = {0};
    pthread_mutex_lock(&f->lock);
    if (m) {
        listing_write_model(&body, m);
    } else {
        fleet_refresh(f);
        listing_write_all(&body, f->models);
    }
    pthread_mutex_unlock(&f->lock);
    return respond(c, &body);
}

static bool await_change(const call *c, routed_model *m, ticket_purpose purpose) {
    ticket t = {.model = m, .purpose = purpose, .may_load = true};
    if (!m) return false;
    bool ok = fleet_wait(c->front->fleet, &t, c->client, c->refused);
    fleet_leave(c->front->fleet, &t);
    return ok;
}

static bool serve_load(call *c) {
    return await_change(c, named_model(c), TICKET_LOAD) && respond_with(c, "{\"success\":true}");
}

static bool serve_unload(call *c) {
    return await_change(c, named_model(c), TICKET_UNLOAD) && respond_with(c, "{\"success\":true}");
}

static int planned_context(fleet *f, const routed_model *m) {
    pthread_mutex_lock(&f->lock);
    int n_ctx = m->n_ctx;
    pthread_mutex_unlock(&f->lock);
    return n_ctx;
}

// The commands need the model's context, so one that has never been planned is loaded first.
static bool serve_setup(call *c) {
    fleet *f = c->front->fleet;
    routed_model *m = named_model(c);
    if (!m || (!planned_context(f, m) && !await_change(c, m, TICKET_LOAD))) return false;
    buffer name = {0}, body = {0};
    url_encode(&name, m->name, "");
    const socket_address reached = socket_own_address(c->client->socket);
    const setup_facts facts = {reached.text, planned_context(f, m), c->front->has_keys, name.data};
    bool ok =
        (name.data || FAILURE_MEMORY(&c->refused->cause)) &&
        (setup_write(&body, c->item, &facts) ||
         REFUSE(c->refused, 404, "there are commands for " SETUP_AGENTS ", not %.100s", c->item));
    if (ok) connection_respond_text(c->client, &body);
    buffer_free(&name);
    buffer_free(&body);
    return ok;
}

// ---- Dispatch

typedef bool route_function(call *c);

// Any other request that a model's server would know is work for that model.
static route_function *find_route(call *c, const char *method) {
    static const struct {
        const char *method, *path; // which may follow /v1
        route_function *serve;
    } routes[] = {
        {"GET", "/health", serve_health},         {"GET", "/", serve_health},
        {"GET", "/models", serve_models},         {"GET", "/setup", serve_setup},
        {"GET", "/props", serve_props},           {"GET", "/slots", serve_watching},
        {"GET", "/metrics", serve_watching},      {"POST", "/models/load", serve_load},
        {"POST", "/models/unload", serve_unload},
    };
    const char *path = c->client->head.path;
    if (string_starts(path, "/v1/")) path += strlen("/v1");
    for (size_t i = 0; i < LENGTH_OF(routes); i++) {
        if (strcmp(method, routes[i].method) != 0 || !string_starts(path, routes[i].path)) continue;
        const char *rest = path + strlen(routes[i].path);
        if (*rest && *rest != '/') continue;
        c->item = rest + (*rest == '/');
        return routes[i].serve;
    }
    return NULL;
}

static bool read_name(call *c, bool has_body, size_t *share) {
    if (has_body && !body_read_text(c->client, &c->front->bodies, share, &c->body, c->refused))
        return false;
    c->has_name = (has_body && body_find_model(&c->name, c->body.data, c->body.size)) ||
                  url_query_value(&c->name, c->client->head.query, "model");
    return !c->name.failed || FAILURE_MEMORY(&c->refused->cause);
}

static bool front_serve(server_front *hook, connection *client, const char *usual_method,
                        atomic_bool *is_working, refusal *refused) {
    call c = {.front = (front *)hook, .client = client, .refused = refused};
    const char *method = strcmp(client->head.method, "HEAD") == 0 ? "GET" : client->head.method;
    route_function *serve = find_route(&c, method);
    if (!serve && strcmp(method, usual_method) != 0)
        return REFUSE(refused, 405, "%s takes %s", client->head.path, usual_method);
    size_t share = 0;
    bool ok = read_name(&c, strcmp(method, "POST") == 0, &share);
    *is_working = ok;
    ok = ok && (serve ? serve : serve_work)(&c);
    buffer_free(&c.body);
    buffer_free(&c.name);
    body_give_back(&c.front->bodies, share);
    return ok;
}

static uint64_t clamp(uint64_t value, uint64_t least, uint64_t most) {
    return value < least ? least : value > most ? most : value;
}

// A model's server needs over a hundred bytes for each byte of a body, so the router takes any body
// that a model in this memory could.
void front_open(front *f, uint64_t memory) {
    enum { PROGRAM_BYTES = 4 << 20, CLIENT_BYTES = 128 << 10, LEAST_BODY = 256 << 10 };
    const size_t max_body = clamp(memory / 100, LEAST_BODY, HTTP_MAX_BODY);
    const int n_clients =
        (int)clamp(memory >> 23, 2 * (uint64_t)LIMITS_LEAST_CLIENTS, LIMITS_MAX_CLIENTS);
    *f = (front){
        .hook = {front_serve, n_clients},
        .bodies = {.max_body = max_body,
                   .max_bytes = 4 * max_body,
                   .max_requests = n_clients * 3 / 4},
        .own_bytes = PROGRAM_BYTES + 4 * max_body + (uint64_t)n_clients * CLIENT_BYTES,
    };
}
