// history.c: merges system messages, and puts reasoning, calls and results as templates expect.
#include "server/history.h"

#include "common/schema.h"
#include "server/refusal.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_CALLS = 1024 }; // in one message, among which each result looks for its own

// A tool's message in the output.
typedef struct written_result {
    int position; // of its call
    int origin;
    size_t start, size;
} written_result;

typedef struct rewriter {
    buffer out, text; // the second is the content of the message in hand
    buffer results;   // of written_result, since the last message of another kind
    bool numbers_calls, restarts_numbers, is_harmony;
    int index;         // of the message in hand
    const json *calls; // of the last message that had any,
    int first_call;    // their first's number in the conversation,
    int n_results;     // and how many results have followed them
    int position;      // of the call that the last result belongs to
    const service *service;
    infer_error *error;
} rewriter;

static bool has_role(const json *message, const char *role) {
    return json_equals(json_get(message, "role"), role);
}

static bool is_system(const json *message) {
    return has_role(message, "system") || has_role(message, "developer");
}

static void put_text(rewriter *w, const char *key, const char *text, size_t size) {
    buffer_format(&w->out, ",\"%s\":", key);
    json_write_string(&w->out, text, size);
}

// ---- Content

// Adds a part of the message whose text begins at `start`. An empty line sets it apart, as it does
// the blocks of Anthropic's API.
static void add_part(rewriter *w, size_t start, const json *string) {
    if (string->size && w->text.size > start) buffer_add_string(&w->text, "\n\n");
    buffer_add(&w->text, string->text, string->size);
}

static bool add_content(rewriter *w, const json *message) {
    const json *content = request_field(message, "content");
    const json *declined = json_get(message, "refusal");
    size_t start = w->text.size;
    if (json_is(content, JSON_STRING))
        buffer_add(&w->text, content->text, content->size);
    else if (content && content->type != JSON_ARRAY)
        return BAD_REQUEST(w->error, "messages[%d].content must be a string or a list", w->index);
    for (const json *part = json_first(content); part; part = json_next(part)) {
        const char *type = json_string(json_get(part, "type"), "text");
        const json *text = json_get(part, type);
        if (strcmp(type, "text") != 0 && strcmp(type, "refusal") != 0)
            return BAD_REQUEST(
                w->error, "messages[%d].content has a part of type %.60s, which is not supported",
                w->index, type);
        if (!json_is(text, JSON_STRING))
            return BAD_REQUEST(w->error, "messages[%d].content has a part without text", w->index);
        add_part(w, start, text);
    }
    if (json_is(declined, JSON_STRING)) add_part(w, start, declined);
    return true;
}

// Claude Code's system text starts with fields such as " cch=fa690;". Some change with each request
// and some with each conversation, which would defeat the cache.
static void drop_billing_header(buffer *text) {
    static const char header[] = "x-anthropic-billing-header:";
    if (!text->size || !string_starts(text->data, header)) return;
    const char *end = text->data + strlen(header);
    while (*end == ' ') {
        end += 1 + strcspn(end + 1, "; \n");
        end += *end == ';';
    }
    end += strspn(end, "\n");
    text->size -= (size_t)(end - text->data);
    memmove(text->data, end, text->size + 1);
}

// ---- Calls and results

// Kimi is trained on ids that count its calls, and soon goes astray on any others.
static void put_call_id(rewriter *w, const char *key, const json *call, int position) {
    const json *id = json_get(call, "id");
    buffer text = {0};
    if (w->numbers_calls)
        buffer_format(&text, "functions.%s:%d", tool_name(call)->text, w->first_call + position);
    else if (json_is(id, JSON_STRING))
        buffer_add(&text, id->text, id->size);
    else
        buffer_format(&text, "call%05d", w->first_call + position);
    put_text(w, key, text.data, text.size);
    w->out.failed |= text.failed;
    buffer_free(&text);
}

// What is not an object, such as the broken JSON of a call that was cut off, is wrapped in one.
static void put_arguments(rewriter *w, const json *given) {
    json *parsed = json_is(given, JSON_STRING) ? json_parse(given->text, given->size, NULL) : NULL;
    const json *object = json_is(parsed, JSON_OBJECT) ? parsed : given;
    bool is_empty = !given || (given->type == JSON_STRING && !given->size);
    bool is_wrapped = !is_empty && !json_is(object, JSON_OBJECT);
    buffer_add_string(&w->out, is_empty ? "{}" : is_wrapped ? "{\"arguments\":" : "");
    if (!is_empty) json_write(&w->out, object);
    if (is_wrapped) buffer_add_string(&w->out, "}");
    json_free(parsed);
}

static bool put_calls(rewriter *w, const json *calls) {
    if (calls->type != JSON_ARRAY || calls->size > MAX_CALLS)
        return BAD_REQUEST(w->error, "messages[%d].tool_calls must be a list of up to %d calls",
                           w->index, MAX_CALLS);
    if (!calls->size) return true;
    w->first_call += w->calls && !w->restarts_numbers ? (int)w->calls->size : 0;
    w->calls = calls;
    w->n_results = 0;
    int position = 0;
    for (const json *call = json_first(calls); call; call = json_next(call), position++) {
        if (!tool_name(call))
            return BAD_REQUEST(w->error, "messages[%d] has a call without function.name", w->index);
        buffer_format(&w->out, "%s{\"type\":\"function\"", position ? "," : ",\"tool_calls\":[");
        put_call_id(w, "id", call, position);
        buffer_add_string(&w->out, ",\"function\":{\"name\":");
        json_write(&w->out, tool_name(call));
        buffer_add_string(&w->out, ",\"arguments\":");
        put_arguments(w, request_field(json_get(call, "function"), "arguments"));
        buffer_add_string(&w->out, "}}");
    }
    buffer_add_string(&w->out, "]");
    return true;
}

// Results usually come in the order of their calls, which settles ids that are equal or unknown.
static void put_result(rewriter *w, const json *message) {
    const char *id = json_string(json_get(message, "tool_call_id"), "");
    const json *calls = w->n_results < MAX_CALLS ? w->calls : NULL, *found = NULL;
    int best_score = 0, position = 0;
    w->position = MAX_CALLS;
    for (const json *call = json_first(calls); call; call = json_next(call), position++) {
        int score = 2 * json_equals(json_get(call, "id"), id) + (position == w->n_results);
        if (score <= best_score) continue;
        found = call;
        w->position = position;
        best_score = score;
    }
    w->n_results++;
    if (!found) {
        put_text(w, "tool_call_id", id, strlen(id));
        return;
    }
    put_call_id(w, "tool_call_id", found, w->position);
    put_text(w, "name", tool_name(found)->text, tool_name(found)->size);
}

static int compare_results(const void *a, const void *b) {
    const written_result *x = a, *y = b;
    return x->position != y->position ? x->position - y->position : x->start < y->start ? -1 : 1;
}

// Most templates show no ids, so only its place says which call a result belongs to.
static void order_results(rewriter *w, buffer *origins) {
    written_result *results = (written_result *)w->results.data;
    size_t n = w->results.size / sizeof *results;
    w->results.size = 0;
    if (n < 2 || w->out.failed || w->results.failed || origins->failed) return;
    size_t start = results->start;
    buffer sorted = {0};
    qsort(results, n, sizeof *results, compare_results);
    origins->size -= n * sizeof(int);
    for (size_t i = 0; i < n; i++) {
        buffer_add(&sorted, w->out.data + results[i].start, results[i].size);
        buffer_add(origins, &results[i].origin, sizeof(int));
    }
    w->out.size = start;
    buffer_add(&w->out, sorted.data, sorted.size);
    w->out.failed |= sorted.failed;
    buffer_free(&sorted);
}

static bool put_assistant(rewriter *w, const json *message) {
    static const char *const keys[] = {"reasoning_content", "reasoning", "reasoning_text",
                                       "thinking"};
    const json *calls = request_field(message, "tool_calls"), *thought = NULL;
    for (size_t i = 0; i < LENGTH_OF(keys) && !thought; i++)
        if (*json_string(json_get(message, keys[i]), "")) thought = json_get(message, keys[i]);
    if (thought) put_text(w, w->is_harmony ? "thinking" : keys[0], thought->text, thought->size);
    return !calls || put_calls(w, calls);
}

// ---- Messages

// Templates raise on a late system message or drop it, and moving it up would change the whole
// prompt. So it joins the user's or the tool's text before it, or else the user's text after it.
// A user message of its own would make many templates drop the reasoning of the turn so far.
static bool joins(const json *head, const json *last, const json *next, bool is_first) {
    if (is_system(next)) return !has_role(head, "assistant");
    return has_role(next, "user") && is_system(last) && !has_role(head, "tool") &&
           !(is_first && is_system(head));
}

// Writes one message, of `*at` and those that join it, and moves `*at` past them.
static bool put_message(rewriter *w, const json **at) {
    const json *head = *at, *role = json_get(head, "role"), *last;
    bool is_first = w->index == 0;
    if (!is_system(head) && !has_role(head, "user") && !has_role(head, "assistant") &&
        !has_role(head, "tool"))
        return BAD_REQUEST(w->error,
                           "messages[%d].role must be system, developer, user, assistant or tool",
                           w->index);
    w->text.size = 0;
    // No template has a place for a result's is_error, so its text says it.
    if (has_role(head, "tool") && json_bool(json_get(head, "is_error"), false))
        buffer_add_string(&w->text, "Error: ");
    const json *name = json_get(head, "name");
    size_t own_size = 0; // of the text, without the system messages that end it
    for (;; w->index++) {
        if (!add_content(w, *at)) return false;
        last = *at;
        if (!is_system(last)) own_size = w->text.size;
        if (has_role(last, "user") && json_get(last, "name")) name = json_get(last, "name");
        *at = json_next(last);
        if (!joins(head, last, *at, is_first)) break;
        if (w->text.size) buffer_add_string(&w->text, "\n\n");
    }
    if (is_first) drop_billing_header(&w->text);
    const char *new_role = role->text;
    if (is_system(head)) new_role = is_first ? "system" : "user";
    buffer_format(&w->out, "%s{\"role\":\"%s\"", is_first ? "" : ",", new_role);
    if (has_role(head, "assistant") && !put_assistant(w, head)) return false;
    if (has_role(head, "tool")) put_result(w, head);
    if (has_role(head, "user")) buffer_format(&w->out, ",\"own_size\":%zu", own_size);
    if (json_is(name, JSON_STRING) && !has_role(head, "tool"))
        put_text(w, "name", name->text, name->size);
    put_text(w, "content", w->text.data, w->text.size);
    buffer_add_string(&w->out, "}");
    w->index++;
    // Results repeat their calls' names, so the output can be far larger than the request.
    return history_check_size(w->out.size, w->service, w->error);
}

static void put_tools_and_kwargs(rewriter *w, const request *r) {
    buffer *out = &w->out;
    const char *comma = "";
    buffer_add_string(out, "],\"tools\":[");
    for (const json *tool = json_first(r->tools); tool; tool = json_next(tool)) {
        if (!tool_name(tool)) continue;
        buffer_add_string(out, comma);
        json_write(out, tool);
        comma = ",";
    }
    buffer_add_string(out, "],\"kwargs\":{");
    if (r->effort) {
        buffer_add_string(out, "\"reasoning_effort\":");
        json_write_string(out, r->effort, strlen(r->effort));
        if (json_first(r->kwargs)) buffer_add_string(out, ",");
    }
    json_write_items(out, r->kwargs);
    buffer_add_string(out, "}}");
}

size_t history_max_bytes(const service *s) {
    return s->history_bytes ? s->history_bytes : HISTORY_MAX_BYTES;
}

bool history_check_size(size_t size, const service *s, infer_error *error) {
    return size <= history_max_bytes(s) ||
           BAD_REQUEST(error, "the messages come to more than %zu MiB", history_max_bytes(s) >> 20);
}

json *history_rewrite(const request *r, const service *s, buffer *origins, infer_error *error) {
    rewriter w = {.service = s,
                  .numbers_calls = !strcmp(dialect_name(s->dialect), "kimi"),
                  .is_harmony = service_is_harmony(s),
                  .error = error};
    // Kimi's first template numbers each message's calls itself, and results must follow suit.
    w.restarts_numbers = w.numbers_calls && strstr(s->source, "':' + loop.index0");
    bool ok = true;
    buffer_add_string(&w.out, "{\"messages\":[");
    for (const json *at = json_first(r->messages); ok && at;) {
        int origin = r->origins.size ? ((const int *)r->origins.data)[w.index] : w.index;
        bool is_result = w.calls && has_role(at, "tool");
        size_t start = w.out.size;
        buffer_add(origins, &origin, sizeof origin);
        ok = put_message(&w, &at);
        written_result written = {w.position, origin, start, w.out.size - start};
        if (is_result) buffer_add(&w.results, &written, sizeof written);
        if (!has_role(at, "tool")) order_results(&w, origins);
    }
    put_tools_and_kwargs(&w, r);
    ok = ok && (!(w.out.failed || w.text.failed || w.results.failed || origins->failed) ||
                FAILURE_MEMORY(error));
    json *rewritten = ok ? json_parse(w.out.data, w.out.size, error) : NULL;
    buffer_free(&w.out);
    buffer_free(&w.text);
    buffer_free(&w.results);
    return rewritten;
}
