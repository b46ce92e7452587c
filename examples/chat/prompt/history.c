// history.c: merges system messages, and puts reasoning, calls and results as templates expect.
#include "chat/prompt/history.h"

#include "common/schema.h"

#include <stdlib.h>
#include <string.h>

// A tool's message in the output.
typedef struct written_result {
    int position; // of its call
    int origin;
    size_t start, size;
} written_result;

typedef struct rewriter {
    const message_list *list;
    const chat_dialect *dialect;
    bool restarts_numbers;
    buffer out, text;           // the second is the content of the message in hand
    buffer results;             // of written_result, since the last message of another kind
    size_t index;               // of the next message
    const chat_message *caller; // the last message that had calls,
    size_t first_call;          // their first's number in the conversation,
    size_t n_results;           // and how many results have followed them
    int position;               // of the call that the last result belongs to
} rewriter;

static bool is_from(const chat_message *m, message_role role) { return m && m->role == role; }

static void put_text(rewriter *w, const char *key, const char *text, size_t size) {
    buffer_format(&w->out, ",\"%s\":", key);
    json_write_string(&w->out, text, size);
}

static void put_span(rewriter *w, const char *key, text_span span) {
    put_text(w, key, messages_text(w->list, span), span.size);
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

static void put_call_id(rewriter *w, const char *key, size_t position) {
    const message_call *made = messages_call(w->list, w->caller, position);
    size_t number = w->first_call + position;
    buffer text = {.heap = w->out.heap};
    if (w->dialect->numbers_calls)
        buffer_format(&text, "functions.%s:%zu", messages_text(w->list, made->name), number);
    else if (made->id.size)
        buffer_add(&text, messages_text(w->list, made->id), made->id.size);
    else
        buffer_format(&text, "call%05zu", number);
    put_text(w, key, text.data, text.size);
    w->out.failed |= text.failed;
    buffer_free(&text);
}

static void put_past_calls(rewriter *w, const chat_message *m) {
    if (w->caller && !w->restarts_numbers) w->first_call += w->caller->n_calls;
    w->caller = m;
    w->n_results = 0;
    buffer_add_string(&w->out, ",\"tool_calls\":[");
    for (size_t i = 0; i < m->n_calls; i++) {
        const message_call *made = messages_call(w->list, m, i);
        json_write_comma(&w->out);
        buffer_add_string(&w->out, "{\"type\":\"function\"");
        put_call_id(w, "id", i);
        messages_write_span(&w->out, ",\"function\":{\"name\":", w->list, made->name);
        buffer_format(&w->out, ",\"arguments\":%s}}", messages_text(w->list, made->arguments));
    }
    buffer_add_string(&w->out, "]");
}

static bool is_same_id(const message_list *list, text_span a, text_span b) {
    return a.size && a.size == b.size &&
           !memcmp(messages_text(list, a), messages_text(list, b), a.size);
}

// Results usually come in the order of their calls, which settles ids that are equal or unknown.
static void match_result(rewriter *w, const chat_message *result) {
    size_t n_calls = w->caller && w->n_results < MAX_MESSAGE_CALLS ? w->caller->n_calls : 0;
    int best_score = 0;
    w->position = MAX_MESSAGE_CALLS;
    for (size_t i = 0; i < n_calls; i++) {
        text_span id = messages_call(w->list, w->caller, i)->id;
        int score = 2 * is_same_id(w->list, id, result->call_id) + (i == w->n_results);
        if (score <= best_score) continue;
        w->position = (int)i;
        best_score = score;
    }
    w->n_results++;
    if (!best_score) {
        put_span(w, "tool_call_id", result->call_id);
        return;
    }
    put_call_id(w, "tool_call_id", (size_t)w->position);
    put_span(w, "name", messages_call(w->list, w->caller, (size_t)w->position)->name);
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
    buffer sorted = {.heap = w->out.heap};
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

// ---- Messages

// Templates raise on a late system message or drop it, and moving it up would change the whole
// prompt. So it joins the user's or the tool's text before it, or else the user's text after it.
// A user message of its own would make many templates drop the reasoning of the turn so far.
static bool joins(const chat_message *head, const chat_message *last, const chat_message *next,
                  bool is_first) {
    if (is_from(next, ROLE_SYSTEM)) return head->role != ROLE_ASSISTANT;
    return is_from(next, ROLE_USER) && last->role == ROLE_SYSTEM && head->role != ROLE_TOOL &&
           !(is_first && head->role == ROLE_SYSTEM);
}

// Gathers the text of the next message and of those that join it, and moves past them. Returns its
// size without the system messages that end it, and sets `name` to the last that a user gave.
static size_t join_texts(rewriter *w, text_span *name) {
    const chat_message *head = messages_at(w->list, w->index);
    bool is_first = w->index == 0;
    size_t own_size = 0;
    w->text.size = 0;
    // No template has a place for a result's is_error, so its text says it.
    if (head->is_error) buffer_add_string(&w->text, "Error: ");
    for (;;) {
        const chat_message *m = messages_at(w->list, w->index++);
        buffer_add(&w->text, messages_text(w->list, m->content), m->content.size);
        if (m->role != ROLE_SYSTEM) own_size = w->text.size;
        if (m->role == ROLE_USER && m->name.size) *name = m->name;
        if (!joins(head, m, messages_at(w->list, w->index), is_first)) break;
        if (w->text.size) buffer_add_string(&w->text, "\n\n");
    }
    if (is_first) drop_billing_header(&w->text);
    return own_size;
}

static void put_joined(rewriter *w, const chat_message *head) {
    const char *reasoning_key = w->dialect->reasoning_key;
    bool is_first = w->index == 0;
    text_span name = head->name;
    size_t own_size = join_texts(w, &name);
    message_role role = head->role == ROLE_SYSTEM && !is_first ? ROLE_USER : head->role;
    buffer_format(&w->out, "%s{\"role\":\"%s\"", is_first ? "" : ",", message_role_name(role));
    if (head->reasoning.size)
        put_span(w, reasoning_key ? reasoning_key : "reasoning_content", head->reasoning);
    if (head->n_calls) put_past_calls(w, head);
    if (head->role == ROLE_TOOL) match_result(w, head);
    if (head->role == ROLE_USER) buffer_format(&w->out, ",\"own_size\":%zu", own_size);
    // In a reply's header, a name would be taken for a tool's.
    bool has_name = head->role == ROLE_ASSISTANT ? !w->dialect->header : head->role != ROLE_TOOL;
    if (name.size && has_name) put_span(w, "name", name);
    put_text(w, "content", w->text.data, w->text.size);
    buffer_add_string(&w->out, "}");
}

static bool put_all_joined(rewriter *w, size_t max_bytes, buffer *origins, infer_error *error) {
    for (const chat_message *head; (head = messages_at(w->list, w->index));) {
        if (head->n_calls > MAX_MESSAGE_CALLS)
            return BAD_REQUEST(error, "a message has over %d calls", MAX_MESSAGE_CALLS);
        bool is_result = w->caller && head->role == ROLE_TOOL;
        size_t start = w->out.size;
        buffer_add(origins, &head->origin, sizeof head->origin);
        put_joined(w, head);
        // Results repeat their calls' names, so the output can be far larger than the request.
        if (!history_check_size(w->out.size, max_bytes, error)) return false;
        written_result written = {w->position, head->origin, start, w->out.size - start};
        if (is_result) buffer_add(&w->results, &written, sizeof written);
        if (!is_from(messages_at(w->list, w->index), ROLE_TOOL)) order_results(w, origins);
    }
    return true;
}

// ---- The whole

static void put_shown_tools(buffer *out, const chat_request *r) {
    const json *tool = json_first(r->tools);
    for (uint32_t i = 0; tool && i < r->tools->size - r->n_deferred; i++, tool = json_next(tool)) {
        if (!tool_name(tool)) continue;
        json_write_comma(out);
        // DeepSeek's template passes over a tool that has no type.
        buffer_add_string(out, json_get(tool, "type") ? "{" : "{\"type\":\"function\",");
        json_write_items(out, tool);
        buffer_add_string(out, "}");
    }
}

static bool is_thinking_off(const chat_request *r, const chat_format *f) {
    bool is_on = json_bool(json_get(f->kwargs, "enable_thinking"), true);
    if (r->thinking != THINKING_AUTO) is_on = r->thinking == THINKING_ON;
    return !json_bool(json_get(r->kwargs, "enable_thinking"), is_on);
}

static void put_kwargs(buffer *out, const chat_request *r, const chat_format *f) {
    const char *effort = effort_choose(f->efforts, f->source, r->effort);
    if (f->dialect->least_effort && is_thinking_off(r, f)) effort = f->dialect->least_effort;
    if (effort) {
        buffer_add_string(out, "\"reasoning_effort\":");
        json_write_string(out, effort, strlen(effort));
        if (json_first(r->kwargs)) buffer_add_string(out, ",");
    }
    json_write_items(out, r->kwargs);
}

bool history_check_size(size_t size, size_t max_bytes, infer_error *error) {
    return size <= max_bytes ||
           BAD_REQUEST(error, "the messages come to more than %zu MiB", max_bytes >> 20);
}

json *history_rewrite(const chat_request *r, const chat_format *f, size_t max_bytes,
                      buffer *origins, infer_error *error) {
    const char *own_numbers_sign = f->dialect->own_numbers_sign;
    rewriter w = {.list = r->messages,
                  .dialect = f->dialect,
                  .restarts_numbers = own_numbers_sign && strstr(f->source, own_numbers_sign),
                  .out.heap = f->heap,
                  .text.heap = f->heap,
                  .results.heap = f->heap};
    buffer_add_string(&w.out, "{\"messages\":[");
    bool ok = put_all_joined(&w, max_bytes, origins, error);
    buffer_add_string(&w.out, "],\"tools\":[");
    put_shown_tools(&w.out, r);
    buffer_add_string(&w.out, "],\"kwargs\":{");
    put_kwargs(&w.out, r, f);
    buffer_add_string(&w.out, "}}");
    w.out.failed |= w.text.failed || w.results.failed || origins->failed;
    json *rewritten = ok ? json_parse_buffer(&w.out, error) : NULL;
    buffer_free(&w.out);
    buffer_free(&w.text);
    buffer_free(&w.results);
    return rewritten;
}
