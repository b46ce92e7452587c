// body.c: takes memory from the allowance before each step that needs it: reading a body, parsing
// it, and parsing the JSON that its strings hold.
#include "server/body.h"

#include "platform/platform.h"

enum {
    LEAST_SHARE = 16 << 10,
    COPIES_OF_TEXT = 6, // the body and its parsed form, and the messages and tools made of it
    COPIES_OF_VALUE =
        4, // the parsed form, and the messages or tools, in arrays that grow by doubling
};

static bool refuse_busy(refusal *refused) {
    return REFUSE(refused, 503, "the server is busy: the requests in hand fill its memory");
}

bool allowance_try(allowance *a, size_t bytes) {
    size_t used = a->n_bytes;
    while (used + bytes <= a->max_bytes)
        if (atomic_compare_exchange_weak(&a->n_bytes, &used, used + bytes)) return true;
    return false;
}

// Makes the request's share `bytes`, which may be less than it was. It waits a moment for room,
// since a client's last request is freed only after its response is sent.
static bool set_share(allowance *a, size_t *share, size_t bytes, refusal *refused) {
    size_t wanted = LEAST_SHARE + bytes, more = wanted - *share; // wraps if it is less
    for (int n_waits = 0; !allowance_try(a, more); n_waits++) {
        if (n_waits == 200) return refuse_busy(refused);
        platform_sleep(5);
    }
    *share = wanted;
    return true;
}

// An upper bound: a value follows each comma and opening bracket outside a string.
static size_t count_values(const char *text, size_t size) {
    size_t n_values = 1;
    bool in_string = false;
    for (size_t i = 0; i < size; i++) {
        if (text[i] == '"')
            in_string = !in_string;
        else if (in_string)
            i += text[i] == '\\';
        else
            n_values += text[i] == ',' || text[i] == '[' || text[i] == '{';
    }
    return n_values;
}

// The arguments of a past tool call are a string of JSON, which is parsed in its turn.
static size_t count_argument_values(const json *container) {
    const json *arguments = json_get(container, "arguments");
    size_t n_values =
        json_is(arguments, JSON_STRING) ? count_values(arguments->text, arguments->size) : 0;
    for (const json *item = json_first(container); item; item = json_next(item))
        n_values += count_argument_values(item);
    return n_values;
}

static bool make_room(allowance *a, size_t *share, size_t size, size_t n_values, refusal *refused) {
    size_t for_text = COPIES_OF_TEXT * size, for_value = COPIES_OF_VALUE * sizeof(json);
    size_t most = (a->max_bytes - LEAST_SHARE - for_text) / for_value;
    if (n_values > most)
        return REFUSE(refused, 413, "the body has too many JSON values: %zu, where %zu fit",
                      n_values, most);
    return set_share(a, share, for_text + n_values * for_value, refused);
}

static bool read_text(connection *c, allowance *a, size_t *share, buffer *text, refusal *refused) {
    return set_share(a, share, 0, refused) &&
           (atomic_fetch_add(&a->n_requests, 1) < a->max_requests || refuse_busy(refused)) &&
           http_limit_body(&c->head, a->max_body, refused) &&
           set_share(a, share, 2 * c->head.body_size, refused) &&
           connection_read_body(c, text, refused);
}

bool body_read_text(connection *c, allowance *a, size_t *share, buffer *text, refusal *refused) {
    return read_text(c, a, share, text, refused) && set_share(a, share, text->size, refused);
}

json *body_read(connection *c, allowance *a, size_t *share, refusal *refused) {
    buffer text = {0};
    bool ok = read_text(c, a, share, &text, refused);
    size_t size = text.size, n_values = ok ? count_values(text.data, size) : 0;
    ok = ok && make_room(a, share, size, n_values, refused);
    json *body = ok ? json_parse(text.data, size, &refused->cause) : NULL;
    buffer_free(&text);
    if (ok && !body) failure_prefix(&refused->cause, "the body");
    ok = body &&
         (json_is(body, JSON_OBJECT) || REFUSE(refused, 400, "the body must be a JSON object")) &&
         make_room(a, share, size, n_values + count_argument_values(body), refused);
    if (!ok) json_free(body);
    return ok ? body : NULL;
}

bool body_take_more(allowance *a, size_t *share, size_t bytes, refusal *refused) {
    if (*share + bytes > a->max_bytes)
        return REFUSE(refused, 413, "the request needs more than --memory has room for");
    return set_share(a, share, *share + bytes - LEAST_SHARE, refused);
}

void body_give_back(allowance *a, size_t share) {
    if (!share) return;
    a->n_bytes -= share;
    a->n_requests--;
}
