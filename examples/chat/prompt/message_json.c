// message_json.c: see message_json.h.
#include "chat/prompt/message_json.h"

#include "chat/prompt/parts.h"
#include "common/schema.h"

#include <string.h>

bool message_role_find(message_role *role, const char *name) {
    if (strcmp(name, "developer") == 0) name = "system";
    for (message_role known = ROLE_SYSTEM; known <= ROLE_TOOL; known++) {
        if (strcmp(name, message_role_name(known)) != 0) continue;
        *role = known;
        return true;
    }
    return false;
}

// ---- Reading

// Clients send reasoning under any of these names, and some in the content as well.
static void read_past_reasoning(message_list *list, const json *message) {
    static const char *const keys[] = {"reasoning_content", "reasoning", "reasoning_text",
                                       "thinking"};
    for (size_t i = 0; i < LENGTH_OF(keys) && !list->reasoning.size; i++) {
        const json *text = json_get(message, keys[i]);
        if (json_is(text, JSON_STRING)) messages_add_reasoning(list, text->text, text->size);
    }
}

static bool read_past_calls(message_list *list, const json *calls, infer_error *error) {
    if (calls && calls->type != JSON_ARRAY)
        return messages_refuse(list, ".tool_calls must be a list", error);
    for (const json *made = json_first(calls); made; made = json_next(made)) {
        if (!tool_name(made))
            return messages_refuse(list, " has a call without function.name", error);
        text_span id = messages_keep_string(list, json_get(made, "id"));
        messages_add_call(list, id, messages_keep_string(list, tool_name(made)),
                          json_field(json_get(made, "function"), "arguments"));
    }
    return true;
}

static bool read_message(message_list *list, const json *message, int index, infer_error *error) {
    message_role role = ROLE_USER;
    bool is_known = message_role_find(&role, json_string(json_get(message, "role"), ""));
    messages_open(list, role, index);
    if (!is_known)
        return messages_refuse(list, ".role must be system, developer, user, assistant or tool",
                               error);
    if (!parts_add_all(list, json_field(message, "content"), error)) return false;
    const json *declined = json_get(message, "refusal");
    if (json_is(declined, JSON_STRING)) messages_add_text(list, declined->text, declined->size);
    list->open.name = messages_keep_string(list, json_get(message, "name"));
    list->open.call_id = messages_keep_string(list, json_get(message, "tool_call_id"));
    list->open.is_error = role == ROLE_TOOL && json_bool(json_get(message, "is_error"), false);
    if (role != ROLE_ASSISTANT) return true;
    read_past_reasoning(list, message);
    return read_past_calls(list, json_field(message, "tool_calls"), error);
}

bool messages_read_json(message_list *list, const json *given, infer_error *error) {
    if (!json_is(given, JSON_ARRAY)) return BAD_REQUEST(error, "messages must be a list");
    int index = 0;
    for (const json *message = json_first(given); message; message = json_next(message))
        if (!read_message(list, message, index++, error)) return false;
    return messages_finish(list, error);
}

// ---- Writing

static void write_if_given(buffer *out, const char *before, const message_list *list,
                           text_span span) {
    if (span.size) messages_write_span(out, before, list, span);
}

static void write_past_calls(buffer *out, const message_list *list, const chat_message *m) {
    buffer_add_string(out, ",\"tool_calls\":[");
    for (size_t i = 0; i < m->n_calls; i++) {
        const message_call *made = messages_call(list, m, i);
        json_write_comma(out);
        messages_write_span(out, "{\"type\":\"function\",\"id\":", list, made->id);
        messages_write_span(out, ",\"function\":{\"name\":", list, made->name);
        messages_write_span(out, ",\"arguments\":", list, made->arguments);
        buffer_add_string(out, "}}");
    }
    buffer_add_string(out, "]");
}

void messages_write_json(buffer *out, const message_list *list) {
    buffer_add_string(out, "[");
    for (size_t i = 0; i < messages_count(list); i++) {
        const chat_message *m = messages_at(list, i);
        json_write_comma(out);
        buffer_format(out, "{\"role\":\"%s\"", message_role_name(m->role));
        messages_write_span(out, ",\"content\":", list, m->content);
        write_if_given(out, ",\"reasoning_content\":", list, m->reasoning);
        write_if_given(out, ",\"name\":", list, m->name);
        write_if_given(out, ",\"tool_call_id\":", list, m->call_id);
        if (m->is_error) buffer_add_string(out, ",\"is_error\":true");
        if (m->n_calls) write_past_calls(out, list, m);
        buffer_add_string(out, "}");
    }
    buffer_add_string(out, "]");
}
