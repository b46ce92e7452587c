// routes.c: the guards, the table of routes and the log.
#include "server/routes.h"

#include "common/embedding.h"
#include "server/answer.h"
#include "server/search.h"
#include "server/setup.h"
#include "server/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct exchange {
    router *router;
    connection *connection;
    const service *service;
    const api *api;
    const char *item; // what follows the route's path and a slash, or ""
    atomic_bool *is_working;
    size_t share; // of the allowance
    request request;
    token_prompt prompt;
    answer answer;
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
    limited.template_bytes /= PROMPT_SHORT_SHARE;
    limited.history_bytes /= PROMPT_SHORT_SHARE;
    if (x->share <= limited.template_bytes / 8 &&
        make_prompt_in_turn(x, &limited, &x->router->rendering_short))
        return true;
    prompt_free(&x->prompt);
    x->prompt = (token_prompt){0};
    return make_prompt_in_turn(x, s, &x->router->rendering);
}

static bool read_request(exchange *x, bool is_only_counted) {
    infer_error *error = &x->refused.cause;
    json *body = body_read(x->connection, &x->router->allowance, &x->share, &x->refused);
    *x->is_working = body != NULL;
    if (!body || !request_begin(&x->request, body, x->service, error)) return false;
    x->request.is_only_counted = is_only_counted;
    return x->api->read(&x->request, x->service, error) && make_prompt(x);
}

static void log_miss(const exchange *x, const job_report *r) {
    const message_place *place = prompt_locate(&x->prompt, r->n_matched);
    const message_list *messages = &x->request.messages;
    char where[48] = "";
    if (place && place->origin >= 0)
        snprintf(where, sizeof where, ", in or after %s[%d]", messages_field(messages),
                 place->origin);
    else if (messages_count(messages))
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
    enum { UNUSED_GRAMMAR_BYTES = 640 << 10 };
    const grammar_options *rules = &x->request.chat.rules;
    int n_tokens = x->prompt.tokens.count;
    size_t bytes = (size_t)n_tokens * sizeof(infer_token);
    if (rules->tools || rules->json_content) bytes += UNUSED_GRAMMAR_BYTES;
    return n_tokens >= infer_model_describe(x->service->model)->n_ctx ||
           body_take_more(&x->router->allowance, &x->share, bytes, &x->refused);
}

static bool serve_answer(exchange *x) {
    answer *a = &x->answer;
    *a = answer_begin(x->api, x->service, &x->request, &x->prompt);
    if (!read_request(x, false) || !reserve_for_waiting(x)) return false;
    if (x->request.chat.rules.tools && !x->service->format->dialect->call_open)
        say(x, INFER_LOG_WARNING,
            "the chat template has a form of tool call that infer does not know, so calls will "
            "come back as text");
    bool ok = answer_give(a, x->connection, x->router->options.keep_alive, &x->router->allowance,
                          &x->refused.cause);
    if (a->report.n_matched < a->report.n_known && a->report.n_matched < x->prompt.tokens.count)
        log_miss(x, &a->report);
    if (ok) log_answer(x, &a->report);
    return ok;
}

static bool respond(exchange *x, buffer *body) {
    connection_respond(x->connection, 200, body);
    buffer_free(body);
    return true;
}

static bool serve_count(exchange *x) {
    if (!read_request(x, true)) return false;
    buffer body = {0};
    buffer_format(&body, "{\"input_tokens\":%d}", x->prompt.tokens.count);
    return respond(x, &body);
}

// The allocator for a response that may be far larger than its request. What it takes stays in the
// request's share until the end.
static void *allocate_in_share(void *user, size_t size) {
    exchange *x = user;
    if (x->refused.status) return NULL;
    return body_take_more(&x->router->allowance, &x->share, size, &x->refused) ? malloc(size)
                                                                               : NULL;
}

static void release_in_share(void *user, void *memory) {
    (void)user;
    free(memory);
}

// Answers with the prompt itself, as tokens or as text. The response is copied as it is sent.
static bool serve_prompt(exchange *x) {
    answer *a = &x->answer;
    *a = answer_begin(x->api, x->service, &x->request, &x->prompt);
    if (!read_request(x, true)) return false;
    const heap_hooks heap = {x, allocate_in_share, release_in_share};
    buffer *out = &a->out;
    out->heap = &heap;
    x->api->write_whole(a);
    if (out->failed && !x->refused.status)
        failure_set(&x->refused.cause, INFER_ERROR_MEMORY, "out of memory");
    bool ok =
        !out->failed && body_take_more(&x->router->allowance, &x->share, out->size, &x->refused);
    if (ok) connection_respond(x->connection, 200, out);
    buffer_free(out);
    out->heap = NULL;
    return ok;
}

static bool serve_search(exchange *x) {
    const char *path = x->connection->head.path;
    allowance *memory = &x->router->allowance;
    infer_error *error = &x->refused.cause;
    x->request.body = body_read(x->connection, memory, &x->share, &x->refused);
    *x->is_working = x->request.body != NULL;
    search s = {.service = x->service,
                .body = x->request.body,
                .is_bare_list = string_ends(path, "/embedding")};
    const double start = seconds_now();
    buffer body = {0};
    bool ok = s.body && search_read(&s, error) &&
              body_take_more(memory, &x->share, search_bytes(&s), &x->refused) &&
              search_run(&s, x->connection, error);
    if (ok) search_write(&s, &body);
    ok = ok && (!body.failed || FAILURE_MEMORY(error));
    if (ok) {
        say(x, INFER_LOG_NOTICE, "%s: %d text%s, %zu tokens read in %.2f s", path, s.n_texts,
            s.n_texts == 1 ? "" : "s", s.n_all_tokens, seconds_now() - start);
        connection_respond(x->connection, 200, &body);
    }
    buffer_free(&body);
    search_free(&s);
    return ok;
}

// Any name is the model's here, as it is in a request.
static bool serve_models(exchange *x) {
    buffer body = {0};
    if (!*x->item) buffer_add_string(&body, "{\"object\":\"list\",\"has_more\":false,\"data\":[");
    status_write_model(&body, x->service);
    if (!*x->item) buffer_add_string(&body, "]}");
    return respond(x, &body);
}

static bool serve_props(exchange *x) {
    buffer body = {0};
    status_write_props(&body, x->service);
    return respond(x, &body);
}

// A load balancer asks with fail_on_no_slot, to learn from the status alone whether there is room.
static bool serve_slots(exchange *x) {
    if (!x->service->shows_slots)
        return REFUSE(&x->refused, 501, "--no-slots has turned /slots off");
    buffer body = {0};
    int n_free = status_write_slots(&body, x->service);
    if (n_free || !strstr(x->connection->head.query, "fail_on_no_slot=")) return respond(x, &body);
    buffer_free(&body);
    return REFUSE(&x->refused, 503, "no slot is free");
}

static bool serve_metrics(exchange *x) {
    if (!x->service->shows_metrics)
        return REFUSE(&x->refused, 501, "--no-metrics has turned /metrics off");
    buffer body = {0};
    status_write_metrics(&body, x->service);
    connection_respond_text(x->connection, &body);
    buffer_free(&body);
    return true;
}

// The address is the one that this client reached, so it works wherever the server listens.
static bool serve_setup(exchange *x) {
    socket_address reached = socket_own_address(x->connection->socket);
    setup_facts facts = {reached.text, infer_model_describe(x->service->model)->n_ctx,
                         x->router->options.keys != NULL, "local"};
    buffer body = {0};
    if (!setup_write(&body, x->item, &facts))
        return REFUSE(&x->refused, 404, "there are commands for " SETUP_AGENTS ", not %.100s",
                      x->item);
    connection_respond_text(x->connection, &body);
    buffer_free(&body);
    return true;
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
    model_purpose purpose; // of the models that have the route
    bool has_items;        // a slash and a name may follow the path
} routes[] = {
    {"GET", "/health", serve_health, &openai_chat, PURPOSE_ANY, false},
    {"GET", "/", serve_health, &openai_chat, PURPOSE_ANY, false},
    {"GET", "/models", serve_models, &openai_chat, PURPOSE_ANY, true},
    {"GET", "/setup", serve_setup, &openai_chat, PURPOSE_GENERATE, true},
    {"GET", "/props", serve_props, &openai_chat, PURPOSE_ANY, false},
    {"GET", "/slots", serve_slots, &openai_chat, PURPOSE_ANY, false},
    {"GET", "/metrics", serve_metrics, &openai_chat, PURPOSE_ANY, false},
    {"POST", "/tokenize", serve_prompt, &llama_tokenize, PURPOSE_ANY, false},
    {"POST", "/detokenize", serve_prompt, &llama_detokenize, PURPOSE_ANY, false},
    {"POST", "/apply-template", serve_prompt, &llama_apply_template, PURPOSE_GENERATE, false},
    {"POST", "/chat/completions", serve_answer, &openai_chat, PURPOSE_GENERATE, false},
    {"POST", "/completions", serve_answer, &openai_completion, PURPOSE_GENERATE, false},
    {"POST", "/responses", serve_answer, &openai_responses, PURPOSE_GENERATE, false},
    {"POST", "/messages", serve_answer, &anthropic_messages, PURPOSE_GENERATE, false},
    {"POST", "/messages/count_tokens", serve_count, &anthropic_messages, PURPOSE_GENERATE, false},
    {"POST", "/embeddings", serve_search, &openai_chat, PURPOSE_EMBED, false},
    {"POST", "/embedding", serve_search, &openai_chat, PURPOSE_EMBED, false},
    {"POST", "/rerank", serve_search, &openai_chat, PURPOSE_RERANK, false},
    {"POST", "/reranking", serve_search, &openai_chat, PURPOSE_RERANK, false},
};

static const struct route *find_route(exchange *x, const char *path) {
    if (string_starts(path, "/v1/")) path += strlen("/v1");
    for (const struct route *r = routes; r < routes + LENGTH_OF(routes); r++) {
        if (!string_starts(path, r->path)) continue;
        const char *rest = path + strlen(r->path);
        if (*rest && !(r->has_items && *rest == '/')) continue;
        x->api = r->api;
        x->item = rest + (*rest == '/');
        return r;
    }
    return NULL;
}

static bool check_model(exchange *x, const struct route *r) {
    if (!x->service) return REFUSE(&x->refused, 503, "the model is loading");
    const model_purpose purpose = purpose_of(x->service->model);
    const char *advice = "generates text; use /v1/chat/completions";
    if (purpose == PURPOSE_EMBED) advice = "makes embeddings; use /v1/embeddings";
    if (purpose == PURPOSE_RERANK) advice = "is a reranker; use /v1/rerank";
    return (r->purpose & purpose) ||
           REFUSE(&x->refused, 400, "%.100s needs another model: %.200s %s",
                  x->connection->head.path, x->service->name, advice);
}

static bool dispatch(exchange *x) {
    const http_head *h = &x->connection->head;
    const struct route *found = find_route(x, h->path);
    server_front *front = x->router->options.front;
    if (!check_origin(x)) return false;
    if (!found)
        return REFUSE(&x->refused, 404,
                      "there is no %.100s; try /v1/chat/completions, /v1/completions, "
                      "/v1/responses, /v1/messages, /v1/embeddings, /v1/rerank, /v1/models, "
                      "/setup or /health",
                      h->path);
    if (strcmp(h->method, "OPTIONS") == 0) {
        connection_respond(x->connection, 204, NULL);
        return true;
    }
    if (front)
        return (found->serve == serve_health || check_key(x)) &&
               front->serve(front, x->connection, found->method, x->is_working, &x->refused);
    if (strcmp(strcmp(h->method, "HEAD") == 0 ? "GET" : h->method, found->method) != 0)
        return REFUSE(&x->refused, 405, "%s takes %s", h->path, found->method);
    return (found->serve == serve_health || check_key(x)) && check_model(x, found) &&
           found->serve(x);
}

static void refuse(exchange *x) {
    connection *c = x->connection;
    bool overflows = x->refused.cause.code == INFER_ERROR_CONTEXT_FULL;
    if (overflows && x->api->streams_overflow && x->request.is_streamed && !c->is_streaming)
        connection_begin_events(c);
    if (c->is_streaming) {
        x->api->stream_failure(&x->answer, &x->refused);
        connection_send_events(c, &x->answer.out);
        connection_end_events(c);
    } else {
        buffer body = {0};
        x->api->write_refusal(&body, &x->refused);
        connection_respond(c, refusal_status(&x->refused), &body);
        buffer_free(&body);
    }
    infer_error line; // for its care with control characters
    failure_set(&line, INFER_OK, "%.100s: %s", c->head.path ? c->head.path : "a request",
                x->refused.cause.message);
    if (x->service || x->router->options.front) say(x, INFER_LOG_NOTICE, "%s", line.message);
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
