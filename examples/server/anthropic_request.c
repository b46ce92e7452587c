// anthropic_request.c: translates a request of Anthropic's Messages API into OpenAI's form.
#include "server/refusal.h"
#include "server/request.h"

#include <stdio.h>
#include <string.h>

typedef struct translation {
    buffer out, *origins;
    int index; // of the client's message; -1 for the system text
    infer_error *error;
} translation;

static bool is_block(const json *block, const char *type) {
    return json_equals(json_get(block, "type"), type);
}

// Writes `before` and the value, which becomes null if it is absent.
static void put(translation *t, const char *before, const json *given) {
    buffer_add_string(&t->out, before);
    json_write(&t->out, given);
}

static void open_message(translation *t, const char *role) {
    buffer_format(&t->out, "%s{\"role\":\"%s\"", t->origins->size ? "," : "", role);
    buffer_add(t->origins, &t->index, sizeof t->index);
}

// ---- Messages

// Each block's type must be one of `types`, in which a space follows each.
static bool check_blocks(translation *t, const json *content, const char *types) {
    char place[48] = "system";
    if (t->index >= 0) snprintf(place, sizeof place, "messages[%d].content", t->index);
    if (content && content->type != JSON_STRING && content->type != JSON_ARRAY)
        return BAD_REQUEST(t->error, "%s must be a string or a list of blocks", place);
    for (const json *block = json_first(content); block; block = json_next(block)) {
        char type[64];
        const char *name = json_string(json_get(block, "type"), "(none)");
        snprintf(type, sizeof type, " %.60s ", name);
        if (!strstr(types, type))
            return BAD_REQUEST(t->error, "%s has a block of type %.60s, which is not supported",
                               place, name);
        if (is_block(block, "text") && !json_is(json_get(block, "text"), JSON_STRING))
            return BAD_REQUEST(t->error, "%s has a text block without text", place);
    }
    return true;
}

// Joins the blocks of one type, whose text is in the member of that name. A string is text.
static void put_joined(translation *t, const char *key, const json *content, const char *type) {
    buffer text = {0};
    if (content && content->type == JSON_STRING && !strcmp(type, "text"))
        buffer_add(&text, content->text, content->size);
    for (const json *block = json_first(content); block; block = json_next(block)) {
        const json *part = json_get(block, type);
        if (!is_block(block, type) || !json_is(part, JSON_STRING) || !part->size) continue;
        if (text.size) buffer_add_string(&text, "\n\n");
        buffer_add(&text, part->text, part->size);
    }
    buffer_format(&t->out, ",\"%s\":", key);
    json_write_string(&t->out, text.data, text.size);
    t->out.failed |= text.failed;
    buffer_free(&text);
}

static bool put_text_message(translation *t, const char *role, const json *content) {
    if (!check_blocks(t, content, " text ")) return false;
    open_message(t, role);
    put_joined(t, "content", content, "text");
    return true;
}

// Claude Code adds notices to tool results, which are not a new turn of the user's.
static bool has_only_notices(const json *content) {
    for (const json *block = json_first(content); block; block = json_next(block)) {
        const char *text = json_string(json_get(block, "text"), "");
        if (*text && !string_starts(text, "<system-reminder>")) return false;
    }
    return true;
}

// Tool results are messages of their own, and come before the user's text.
static bool put_user(translation *t, const json *content) {
    if (!check_blocks(t, content, " text tool_result ")) return false;
    uint32_t n_results = 0;
    for (const json *block = json_first(content); block; block = json_next(block)) {
        if (!is_block(block, "tool_result")) continue;
        if (!put_text_message(t, "tool", request_field(block, "content"))) return false;
        put(t, ",\"tool_call_id\":", json_get(block, "tool_use_id"));
        put(t, ",\"is_error\":", json_get(block, "is_error"));
        buffer_add_string(&t->out, "}");
        n_results++;
    }
    if (n_results && n_results == content->size) return true;
    open_message(t, n_results && has_only_notices(content) ? "system" : "user");
    put_joined(t, "content", content, "text");
    buffer_add_string(&t->out, "}");
    return true;
}

static bool put_assistant(translation *t, const json *content) {
    if (!check_blocks(t, content, " text thinking redacted_thinking tool_use ")) return false;
    open_message(t, "assistant");
    put_joined(t, "content", content, "text");
    put_joined(t, "reasoning_content", content, "thinking");
    buffer_add_string(&t->out, ",\"tool_calls\":[");
    const char *opening = "{\"id\":";
    for (const json *block = json_first(content); block; block = json_next(block)) {
        if (!is_block(block, "tool_use")) continue;
        put(t, opening, json_get(block, "id"));
        put(t, ",\"function\":{\"name\":", json_get(block, "name"));
        put(t, ",\"arguments\":", json_get(block, "input"));
        buffer_add_string(&t->out, "}}");
        opening = ",{\"id\":";
    }
    buffer_add_string(&t->out, "]}");
    return true;
}

static bool put_system(translation *t, const json *content) {
    if (!put_text_message(t, "system", content)) return false;
    buffer_add_string(&t->out, "}");
    return true;
}

// A last message from the assistant is the start of the reply.
static bool put_messages(translation *t, const json *body) {
    const json *messages = json_get(body, "messages"), *prefill = NULL;
    if (!json_is(messages, JSON_ARRAY) || !messages->size)
        return BAD_REQUEST(t->error, "messages must be a list of at least one message");
    buffer_add_string(&t->out, "{\"messages\":[");
    bool ok = !request_field(body, "system") || put_system(t, json_get(body, "system"));
    for (const json *m = json_first(messages); ok && m; m = json_next(m)) {
        const json *role = json_get(m, "role"), *content = request_field(m, "content");
        t->index++;
        if (json_equals(role, "assistant") && !json_next(m)) prefill = content;
        ok = prefill                          ? check_blocks(t, content, " text ")
             : json_equals(role, "user")      ? put_user(t, content)
             : json_equals(role, "assistant") ? put_assistant(t, content)
             : json_equals(role, "system")
                 ? put_system(t, content)
                 : BAD_REQUEST(t->error, "messages[%d].role must be user or assistant", t->index);
    }
    buffer_add_string(&t->out, "]");
    put_joined(t, "prefill", prefill, "text");
    return ok;
}

// ---- The other fields

// Tools that run on Anthropic's servers have a type of their own and no schema.
static bool put_tools(translation *t, const json *tools) {
    if (tools && tools->type != JSON_ARRAY) return BAD_REQUEST(t->error, "tools must be a list");
    const char *comma = "";
    buffer_add_string(&t->out, ",\"tools\":[");
    for (const json *tool = json_first(tools); tool; tool = json_next(tool)) {
        if (request_field(tool, "type") && !is_block(tool, "custom")) continue;
        buffer_format(&t->out, "%s{\"type\":\"function\",\"function\":", comma);
        put(t, "{\"name\":", json_get(tool, "name"));
        if (request_field(tool, "description"))
            put(t, ",\"description\":", json_get(tool, "description"));
        put(t, ",\"parameters\":", json_get(tool, "input_schema"));
        buffer_add_string(&t->out, "}}");
        comma = ",";
    }
    buffer_add_string(&t->out, "]");
    return true;
}

static bool put_tool_choice(translation *t, const json *choice) {
    if (json_bool(json_get(choice, "disable_parallel_tool_use"), false))
        buffer_add_string(&t->out, ",\"parallel_tool_calls\":false");
    if (is_block(choice, "tool")) {
        put(t, ",\"tool_choice\":{\"function\":{\"name\":", json_get(choice, "name"));
        buffer_add_string(&t->out, "}}");
    } else if (is_block(choice, "any")) {
        buffer_add_string(&t->out, ",\"tool_choice\":\"required\"");
    } else if (is_block(choice, "none")) {
        buffer_add_string(&t->out, ",\"tool_choice\":\"none\"");
    } else if (choice && !is_block(choice, "auto")) {
        return BAD_REQUEST(t->error, "tool_choice.type must be auto, any, tool or none");
    }
    return true;
}

static void put_settings(translation *t, const json *body) {
    static const char *const shared[] = {
        "max_tokens", "temperature", "top_p", "top_k",
        "stream",     "thinking",    "seed",  "chat_template_kwargs"};
    for (size_t i = 0; i < LENGTH_OF(shared); i++) {
        buffer_format(&t->out, ",\"%s\":", shared[i]);
        json_write(&t->out, json_get(body, shared[i]));
    }
    put(t, ",\"stop\":", json_get(body, "stop_sequences"));
    const json *format = request_field(json_get(body, "output_config"), "format");
    if (!format) format = request_field(body, "output_format");
    if (format) {
        put(t, ",\"response_format\":{\"type\":\"json_schema\",\"json_schema\":", format);
        buffer_add_string(&t->out, "}");
    }
    buffer_add_string(&t->out, "}");
}

bool request_read_anthropic(request *r, json *body, const service *s, infer_error *error) {
    translation t = {.origins = &r->origins, .index = -1, .error = error};
    bool ok = put_messages(&t, body) && put_tools(&t, request_field(body, "tools")) &&
              put_tool_choice(&t, request_field(body, "tool_choice"));
    if (ok) put_settings(&t, body);
    json_free(body);
    ok = ok && (!(t.out.failed || r->origins.failed) || FAILURE_MEMORY(error));
    json *translated = ok ? json_parse(t.out.data, t.out.size, error) : NULL;
    buffer_free(&t.out);
    if (!translated || !request_read_chat(r, translated, s, error)) return false;
    const json *prefill = json_get(translated, "prefill");
    r->prefill = prefill->size ? prefill : NULL;
    return true;
}
