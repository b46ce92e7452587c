// routes.c: the guards, the table of routes and the log.
#include "server/routes.h"

#include "server/answer.h"
#include "server/history.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

typedef struct exchange {
    router *router;
    connection *connection;
    const service *service;
    const api *api;
    atomic_bool *is_working;
    size_t share; // of the allowance
    request request;
    prompt prompt;
    refusal refused;
} exchange;

UTIL_PRINTF(3) static void say(const exchange *x, infer_log_level level, const char *pattern, ...) {
    char line[1200];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(line, sizeof line, pattern, arguments);
    va_end(arguments);
    x->router->options.log(x->router->options.user, level, line);
}

// ---- Guards

// Takes a time that does not depend on how much of an item is right, since they may be keys.
static bool is_listed(const char *items, const char *separator, const char *given) {
    size_t given_size = strlen(given);
    bool found = false;
    while (*items) {
        size_t size = strcspn(items, separator);
        unsigned difference = size != given_size || !size;
        for (size_t i = 0; i < size && i < given_size; i++)
            difference |= (unsigned char)(items[i] ^ given[i]);
        found |= !difference;
        items += size + (items[size] != '\0');
    }
    return found;
}

// No page is served here, so any origin is another's, even one whose name leads to this address.
static bool check_origin(exchange *x) {
    const char *origin = x->connection->head.origin, *allowed = x->router->options.origins;
    if (origin && !(allowed && (is_listed(allowed, ",", "*") || is_listed(allowed, ",", origin))))
        return REFUSE(&x->refused, 403,
                      "requests from web pages are refused; --cors-origins can allow %.200s",
                      origin);
    x->connection->allowed_origin = origin;
    return true;
}

static bool has_key(const exchange *x) {
    const http_head *h = &x->connection->head;
    const char *keys = x->router->options.keys, *bearer = "";
    if (h->authorization && strncasecmp(h->authorization, "Bearer ", strlen("Bearer ")) == 0)
        bearer = h->authorization + strlen("Bearer ");
    return !keys || is_listed(keys, "\n", bearer) ||
           (h->api_key && is_listed(keys, "\n", h->api_key));
}

static bool check_key(exchange *x) {
    return has_key(x) || REFUSE(&x->refused, 401, "the API key is missing or wrong");
}

// ---- Routes

static bool make_prompt_in_turn(exchange *x, const service *s, pthread_mutex_t *turn) {
    pthread_mutex_lock(turn);
    bool ok = x->api->make_prompt(&x->prompt, &x->request, s, &x->refused.cause);
    pthread_mutex_unlock(turn);
    return ok;
}

// A short request never waits for a long one. It is tried under limits that keep it quick, and only
// if that fails does it join the long ones.
static bool make_prompt(exchange *x) {
    enum { SHORT_STEPS = 5000000 };
    const service *s = x->service;
    service limited = *s;
    limited.template_steps = SHORT_STEPS;
    limited.template_bytes =
        (s->template_bytes ? s->template_bytes : PROMPT_MAX_MEMORY) / PROMPT_SHORT_SHARE;
    limited.history_bytes = history_max_bytes(s) / PROMPT_SHORT_SHARE;
    if (x->share <= limited.template_bytes / 8 &&
        make_prompt_in_turn(x, &limited, &x->router->rendering_short))
        return true;
    prompt_free(&x->prompt);
    x->prompt = (prompt){0};
    return make_prompt_in_turn(x, s, &x->router->rendering);
}

static bool read_request(exchange *x) {
    infer_error *error = &x->refused.cause;
    json *body = body_read(x->connection, &x->router->allowance, &x->share, &x->refused);
    *x->is_working = body != NULL;
    return body && x->api->read(&x->request, body, x->service, error) && make_prompt(x);
}

static void log_miss(const exchange *x, const job_report *r) {
    const message_place *place = prompt_locate(&x->prompt, r->n_matched);
    char where[48] = "";
    if (place && place->origin >= 0)
        snprintf(where, sizeof where, ", in or after messages[%d]", place->origin);
    else if (x->request.messages)
        snprintf(where, sizeof where, ", in the system text or the tools");
    say(x, INFER_LOG_NOTICE,
        "the prompt differs from the nearest known one at token %d of %d%s; resuming from %d",
        r->n_matched, x->prompt.tokens.count, where, r->n_reused);
}

static void log_answer(const exchange *x, const job_report *r) {
    int n_read = x->prompt.tokens.count - r->n_reused;
    double reading = r->first_token - r->started, writing = r->last_token - r->first_token;
    say(x, INFER_LOG_NOTICE, "%s: %d tokens reused, %d read in %.2f s, %d written at %.1f a second",
        x->connection->head.path, r->n_reused, n_read, reading, r->n_generated,
        writing > 0 ? (r->n_generated - 1) / writing : 0);
}

// A request waits with its tokens, and with a grammar if it has tools or a format. One that is too
// long for the context is about to be refused.
static bool reserve_for_waiting(exchange *x) {
    enum { UNUSED_GRAMMAR_BYTES = 512 << 10 };
    const grammar_options *rules = &x->request.rules;
    int n_tokens = x->prompt.tokens.count;
    size_t bytes = (size_t)n_tokens * sizeof(infer_token);
    if (rules->tools || rules->json_content) bytes += UNUSED_GRAMMAR_BYTES;
    return n_tokens >= infer_model_describe(x->service->model)->n_ctx ||
           body_take_more(&x->router->allowance, &x->share, bytes, &x->refused);
}

static bool serve_answer(exchange *x) {
    if (!read_request(x) || !reserve_for_waiting(x)) return false;
    answer a = {.api = x->api, .service = x->service, .request = &x->request, .prompt = &x->prompt};
    bool ok = answer_give(&a, x->connection, x->router->options.keep_alive, &x->refused.cause);
    if (a.report.n_matched < a.report.n_known && a.report.n_matched < x->prompt.tokens.count)
        log_miss(x, &a.report);
    if (ok) log_answer(x, &a.report);
    return ok;
}

static bool respond(exchange *x, buffer *body) {
    connection_respond(x->connection, 200, body);
    buffer_free(body);
    return true;
}

static bool serve_count(exchange *x) {
    x->request.is_only_counted = true;
    if (!read_request(x)) return false;
    buffer body = {0};
    buffer_format(&body, "{\"input_tokens\":%d}", x->prompt.tokens.count);
    return respond(x, &body);
}

// Clients look for the context under each of these names.
static bool serve_models(exchange *x) {
    int n_ctx = infer_model_describe(x->service->model)->n_ctx;
    buffer body = {0};
    buffer_add_string(&body, "{\"object\":\"list\",\"has_more\":false,\"data\":[{\"id\":");
    answer_write_text(&body, x->service->name);
    buffer_format(&body,
                  ",\"object\":\"model\",\"type\":\"model\",\"created\":0,\"owned_by\":\"infer\","
                  "\"context_length\":%d,\"max_model_len\":%d,\"meta\":{\"n_ctx\":%d}}]}",
                  n_ctx, n_ctx, n_ctx);
    return respond(x, &body);
}

// The cause names a worker's address, so only a client that may make requests is told it.
static bool serve_health(exchange *x) {
    infer_error cause;
    buffer body = {0};
    if (scheduler_is_healthy(x->service->scheduler, &cause)) {
        buffer_add_string(&body, "{\"status\":\"ok\"}");
        return respond(x, &body);
    }
    bool has_workers = infer_model_describe(x->service->model)->n_nodes > 1;
    buffer_format(&body, "{\"status\":\"degraded\",\"message\":\"%s is down\"",
                  has_workers ? "a worker" : "the GPU");
    if (has_key(x)) {
        buffer_add_string(&body, ",\"cause\":");
        answer_write_text(&body, cause.message);
    }
    buffer_add_string(&body, "}");
    return respond(x, &body);
}

static const struct route {
    const char *method, *path; // which may follow /v1
    bool (*serve)(exchange *x);
    const api *api;
} routes[] = {
    {"GET", "/health", serve_health, &openai_chat},
    {"GET", "/", serve_health, &openai_chat},
    {"GET", "/models", serve_models, &openai_chat},
    {"POST", "/chat/completions", serve_answer, &openai_chat},
    {"POST", "/completions", serve_answer, &openai_completion},
    {"POST", "/messages", serve_answer, &anthropic_messages},
    {"POST", "/messages/count_tokens", serve_count, &anthropic_messages},
};

static bool dispatch(exchange *x) {
    const http_head *h = &x->connection->head;
    const char *path = h->path + (string_starts(h->path, "/v1/") ? strlen("/v1") : 0);
    const struct route *found = NULL;
    for (size_t i = 0; i < LENGTH_OF(routes); i++)
        if (strcmp(path, routes[i].path) == 0) found = &routes[i];
    if (found) x->api = found->api;
    if (!check_origin(x)) return false;
    if (!found)
        return REFUSE(&x->refused, 404,
                      "there is no %.100s; try /v1/chat/completions, /v1/completions, "
                      "/v1/messages, /v1/models or /health",
                      h->path);
    if (strcmp(h->method, "OPTIONS") == 0) {
        connection_respond(x->connection, 204, NULL);
        return true;
    }
    if (strcmp(strcmp(h->method, "HEAD") == 0 ? "GET" : h->method, found->method) != 0)
        return REFUSE(&x->refused, 405, "%s takes %s", h->path, found->method);
    return (found->serve == serve_health || check_key(x)) &&
           (x->service || REFUSE(&x->refused, 503, "the model is loading")) && found->serve(x);
}

static void refuse(exchange *x) {
    connection *c = x->connection;
    int status = refusal_status(&x->refused);
    buffer body = {0};
    x->api->write_refusal(&body, &x->refused, c->is_streaming);
    if (c->is_streaming) {
        connection_send_events(c, &body);
        connection_end_events(c);
    } else {
        connection_respond(c, status, &body);
    }
    buffer_free(&body);
    infer_error line; // for its care with control characters
    failure_set(&line, INFER_OK, "%.100s: %s", c->head.path ? c->head.path : "a request",
                x->refused.cause.message);
    if (x->service) say(x, INFER_LOG_NOTICE, "%s", line.message);
}

void routes_serve(router *r, connection *c, atomic_bool *is_working) {
    exchange x = {.router = r, .connection = c, .api = &openai_chat, .is_working = is_working};
    bool ok = connection_read_head(c, &x.refused);
    x.service = r->service;
    if (!ok || !dispatch(&x)) refuse(&x);
    prompt_free(&x.prompt);
    request_free(&x.request);
    body_give_back(&r->allowance, x.share);
    *is_working = false;
}
