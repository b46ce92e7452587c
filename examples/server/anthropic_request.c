// anthropic_request.c: reads a request of Anthropic's Messages API.
//
// A tool with `defer_loading` is not in the prompt's list of tools. The model is shown it where a
// result first refers to it, so loading one changes nothing of the prompt before that place.
#include "chat/prompt/parts.h"
#include "common/schema.h"
#include "server/request.h"

#include <stdlib.h>
#include <string.h>

typedef struct deferred_tool {
    const char *name;
    const json *tool;
    bool is_shown;
} deferred_tool;

typedef struct message_reader {
    message_list *list;
    buffer deferred; // of deferred_tool, in the order of their names
    infer_error *error;
} message_reader;

// ---- Tools

// Tools that run on Anthropic's servers have a type of their own and no schema.
static bool is_function(const json *tool) {
    return !json_field(tool, "type") || part_is(tool, "custom");
}

static bool asks_to_defer(const json *tool) {
    return json_bool(json_get(tool, "defer_loading"), false);
}

// A deferred tool can be found only by another of the client's. A hosted search is never run here.
static bool can_defer(const json *tools) {
    bool has_searcher = false;
    for (const json *tool = json_first(tools); tool; tool = json_next(tool)) {
        if (string_starts(json_string(json_get(tool, "type"), ""), "tool_search_tool"))
            return false;
        has_searcher |= is_function(tool) && !asks_to_defer(tool);
    }
    return has_searcher;
}

static bool write_tools(buffer *out, request *r, infer_error *error) {
    const json *tools = json_field(r->body, "tools");
    const char *chosen = json_string(json_get(json_get(r->body, "tool_choice"), "name"), "");
    if (tools && tools->type != JSON_ARRAY) return BAD_REQUEST(error, "tools must be a list");
    bool defers = can_defer(tools);
    buffer_add_string(out, "\"tools\":[");
    for (int is_deferring = 0; is_deferring <= defers; is_deferring++) {
        for (const json *tool = json_first(tools); tool; tool = json_next(tool)) {
            const char *name = json_string(json_get(tool, "name"), NULL);
            if (!is_function(tool)) continue;
            if (!name) return BAD_REQUEST(error, "each of tools needs a name");
            bool is_deferred = defers && asks_to_defer(tool) && strcmp(name, chosen) != 0;
            if (is_deferred != is_deferring) continue;
            request_open_tool(out, name, tool, json_get(tool, "input_schema"));
            buffer_add_string(out, "}");
            r->chat.n_deferred += is_deferred;
        }
    }
    buffer_add_string(out, "]");
    return true;
}

static bool write_tool_choice(buffer *out, const json *choice, infer_error *error) {
    if (json_bool(json_get(choice, "disable_parallel_tool_use"), false))
        buffer_add_string(out, ",\"parallel_tool_calls\":false");
    if (part_is(choice, "tool")) {
        json_write_after(out,
                         ",\"tool_choice\":{\"function\":{\"name\":", json_get(choice, "name"));
        buffer_add_string(out, "}}");
    } else if (part_is(choice, "any")) {
        buffer_add_string(out, ",\"tool_choice\":\"required\"");
    } else if (part_is(choice, "none")) {
        buffer_add_string(out, ",\"tool_choice\":\"none\"");
    } else if (choice && !part_is(choice, "auto")) {
        return BAD_REQUEST(error, "tool_choice.type must be auto, any, tool or none");
    }
    return true;
}

static bool read_tools(request *r, infer_error *error) {
    buffer text = {0};
    buffer_add_string(&text, "{");
    bool ok = write_tools(&text, r, error) &&
              write_tool_choice(&text, json_field(r->body, "tool_choice"), error);
    buffer_add_string(&text, "}");
    ok = ok && request_take_toolset(r, &text, error);
    buffer_free(&text);
    return ok;
}

// ---- References to tools

static int compare_deferred(const void *a, const void *b) {
    return strcmp(((const deferred_tool *)a)->name, ((const deferred_tool *)b)->name);
}

static bool list_deferred(message_reader *m, const chat_request *r) {
    uint32_t n_left = r->tools->size;
    for (const json *tool = json_first(r->tools); tool; tool = json_next(tool))
        if (n_left-- <= r->n_deferred)
            buffer_add(&m->deferred, &(deferred_tool){tool_name(tool)->text, tool, false},
                       sizeof(deferred_tool));
    if (m->deferred.failed) return FAILURE_MEMORY(m->error);
    if (m->deferred.data)
        qsort(m->deferred.data, r->n_deferred, sizeof(deferred_tool), compare_deferred);
    return true;
}

static void add_reference(message_reader *m, const json *block) {
    deferred_tool sought = {.name = json_string(json_get(block, "tool_name"), "")}, *found = NULL;
    size_t n_deferred = m->deferred.size / sizeof sought;
    if (n_deferred)
        found = bsearch(&sought, m->deferred.data, n_deferred, sizeof sought, compare_deferred);
    buffer text = {0};
    buffer_format(&text, "The tool %s can be called now.", sought.name);
    if (found && !found->is_shown) {
        json_write_after(&text, " Its definition: ", json_get(found->tool, "function"));
        found->is_shown = true;
    }
    messages_add_text(m->list, text.data, text.size);
    m->list->text.failed |= text.failed;
    buffer_free(&text);
}

// ---- Messages

static bool add_use(message_reader *m, const json *block) {
    const json *name = json_get(block, "name");
    if (!json_is(name, JSON_STRING))
        return messages_refuse(m->list, " has a tool_use without a name", m->error);
    text_span id = messages_keep_string(m->list, json_get(block, "id"));
    messages_add_call(m->list, id, messages_keep_string(m->list, name), json_field(block, "input"));
    return true;
}

// A user's results are left out, since they are messages of their own.
static bool add_message(message_reader *m, message_role role, int origin, const json *content) {
    messages_open(m->list, role, origin);
    if (!json_is(content, JSON_ARRAY)) return parts_add_all(m->list, content, m->error);
    bool ok = true;
    for (const json *block = json_first(content); ok && block; block = json_next(block)) {
        if (part_is(block, "tool_reference"))
            add_reference(m, block);
        else if (role == ROLE_ASSISTANT && part_is(block, "tool_use"))
            ok = add_use(m, block);
        else if (role == ROLE_ASSISTANT || role == ROLE_TOOL || !part_is(block, "tool_result"))
            ok = parts_add(m->list, block, m->error);
    }
    return ok;
}

// Claude Code adds notices and a tool's documents to results, and they are no turn of the user's.
static bool has_only_notices(const json *content) {
    for (const json *block = json_first(content); block; block = json_next(block)) {
        const char *text = json_string(json_get(block, "text"), "");
        if (*text && !string_starts(text, "<system-reminder>")) return false;
    }
    return true;
}

// Results come before the user's text.
static bool add_user(message_reader *m, int origin, const json *content) {
    uint32_t n_results = 0;
    for (const json *block = json_first(content); block; block = json_next(block)) {
        if (!part_is(block, "tool_result")) continue;
        if (!add_message(m, ROLE_TOOL, origin, json_field(block, "content"))) return false;
        m->list->open.call_id = messages_keep_string(m->list, json_get(block, "tool_use_id"));
        m->list->open.is_error = json_bool(json_get(block, "is_error"), false);
        n_results++;
    }
    if (n_results && n_results == content->size) return true;
    return add_message(m, n_results && has_only_notices(content) ? ROLE_SYSTEM : ROLE_USER, origin,
                       content);
}

static bool add_turn(message_reader *m, int origin, const json *message) {
    const json *role = json_get(message, "role"), *content = json_field(message, "content");
    if (json_equals(role, "user")) return add_user(m, origin, content);
    if (json_equals(role, "assistant")) return add_message(m, ROLE_ASSISTANT, origin, content);
    if (json_equals(role, "system")) return add_message(m, ROLE_SYSTEM, origin, content);
    return BAD_REQUEST(m->error, "messages[%d].role must be user or assistant", origin);
}

static bool read_messages(request *r, infer_error *error) {
    const json *messages = json_get(r->body, "messages"), *system = json_field(r->body, "system");
    if (!json_is(messages, JSON_ARRAY) || !messages->size)
        return BAD_REQUEST(error, "messages must be a list of at least one message");
    message_reader m = {.list = &r->messages, .error = error};
    bool ok = list_deferred(&m, &r->chat) && (!system || add_message(&m, ROLE_SYSTEM, -1, system));
    int origin = 0;
    for (const json *message = json_first(messages); ok && message; message = json_next(message))
        ok = add_turn(&m, origin++, message);
    buffer_free(&m.deferred);
    return ok && messages_finish(&r->messages, error);
}

// ---- The whole

// With a limit of 0, the prompt is read into the cache and nothing is written.
static bool read_settings(request *r, const service *s, infer_error *error) {
    const json *body = r->body, *format = json_field(json_get(body, "output_config"), "format");
    if (!format) format = json_field(body, "output_format");
    return request_read_stops(&r->chat, body, "stop_sequences", error) &&
           request_read_limit(&r->chat, body, (const char *const[]){"max_tokens", NULL}, 0,
                              error) &&
           request_read_sampling(&r->chat, body, &s->defaults, s->model, error) &&
           request_read_format(&r->chat, format, format, "output_config.format", error) &&
           request_read_thinking(&r->chat, body, error);
}

bool request_read_anthropic(request *r, const service *s, infer_error *error) {
    return read_settings(r, s, error) && read_tools(r, error) && read_messages(r, error) &&
           request_take_prefill(r, error);
}
