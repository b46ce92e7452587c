// responses_request.c: reads a request of OpenAI's Responses API. The server keeps no responses, so
// the input must be the whole conversation, as Codex sends it.
#include "chat/prompt/message_json.h"
#include "chat/prompt/parts.h"
#include "server/responses_tools.h"

#include <string.h>

#define STORES_NOTHING "is not supported, since the server stores nothing; send the whole input"

typedef struct item_reader {
    message_list *list;
    int index;          // of the item in hand
    bool follows_reply; // the input has had a reply of the model's
    infer_error *error;
} item_reader;

// ---- Items

// Reasoning, text and calls that stand together were one reply, and the prompt must repeat it so.
static void continue_reply(item_reader *m) {
    if (!m->list->is_open || m->list->open.role != ROLE_ASSISTANT)
        messages_open(m->list, ROLE_ASSISTANT, m->index);
}

static bool read_message_item(item_reader *m, const json *item) {
    message_role role = ROLE_USER;
    if (!message_role_find(&role, json_string(json_get(item, "role"), "")) || role == ROLE_TOOL)
        return BAD_REQUEST(m->error, "input[%d].role must be system, developer, user or assistant",
                           m->index);
    if (role == ROLE_ASSISTANT)
        continue_reply(m);
    else
        messages_open(m->list, role, m->index);
    return parts_add_all(m->list, json_field(item, "content"), m->error);
}

// A summary is all that is left of another server's reasoning.
static void read_reasoning_item(item_reader *m, const json *item) {
    const json *first = json_first(json_get(item, "content"));
    if (!first) first = json_first(json_get(item, "summary"));
    for (const json *part = first; part; part = json_next(part)) {
        const json *text = json_get(part, "text");
        if (!json_is(text, JSON_STRING) || !text->size) continue;
        continue_reply(m);
        messages_add_reasoning(m->list, text->text, text->size);
    }
}

static bool read_call_item(item_reader *m, const json *item) {
    const char *own_name = json_string(json_get(item, "name"), NULL);
    if (!own_name) return BAD_REQUEST(m->error, "input[%d] is a call without a name", m->index);
    buffer name = {0}, wrapped = {0};
    responses_join_name(&name, json_string(json_get(item, "namespace"), NULL), own_name);
    const json *arguments = json_field(item, "arguments");
    json spelled = {.type = JSON_STRING};
    if (part_is(item, "custom_tool_call")) {
        json_write_after(&wrapped, "{\"input\":", json_get(item, "input"));
        buffer_add_string(&wrapped, "}");
        spelled.text = wrapped.data;
        spelled.size = (uint32_t)wrapped.size;
        arguments = &spelled;
    }
    continue_reply(m);
    text_span id = messages_keep_string(m->list, json_get(item, "call_id"));
    messages_add_call(m->list, id, messages_keep(m->list, name.data, name.size), arguments);
    bool ok = !(name.failed || wrapped.failed) || FAILURE_MEMORY(m->error);
    buffer_free(&name);
    buffer_free(&wrapped);
    return ok;
}

static bool read_output_item(item_reader *m, const json *item) {
    const json *output = json_field(item, "output");
    messages_open(m->list, ROLE_TOOL, m->index);
    m->list->open.call_id = messages_keep_string(m->list, json_get(item, "call_id"));
    if (output && output->type != JSON_STRING && output->type != JSON_ARRAY)
        return BAD_REQUEST(m->error, "input[%d].output must be a string or a list", m->index);
    return parts_add_all(m->list, output, m->error);
}

// Tools that come before any reply are in the prompt's own list.
static bool read_tools_item(item_reader *m, const json *item) {
    if (!m->follows_reply) return true;
    buffer text = {0};
    buffer_add_string(&text, "These tools can be called now: ");
    bool ok = responses_describe_tools(&text, json_field(item, "tools"), m->error) &&
              (!text.failed || FAILURE_MEMORY(m->error));
    messages_open(m->list, ROLE_SYSTEM, m->index);
    messages_add_text(m->list, text.data, text.size);
    buffer_free(&text);
    return ok;
}

// Such as the call of a hosted tool, in a conversation that began on another server.
static void read_unknown_item(item_reader *m, const json *item, const char *type) {
    if (responses_is_reply_item(item))
        continue_reply(m);
    else
        messages_open(m->list, ROLE_SYSTEM, m->index);
    messages_add_note(m->list, type);
}

static bool read_item(item_reader *m, const json *item) {
    const char *type = json_string(json_get(item, "type"), "message");
    m->follows_reply |= responses_is_reply_item(item);
    if (!strcmp(type, "message")) return read_message_item(m, item);
    if (!strcmp(type, "function_call") || !strcmp(type, "custom_tool_call"))
        return read_call_item(m, item);
    if (!strcmp(type, "function_call_output") || !strcmp(type, "custom_tool_call_output"))
        return read_output_item(m, item);
    if (!strcmp(type, "additional_tools")) return read_tools_item(m, item);
    if (!strcmp(type, "item_reference"))
        return BAD_REQUEST(m->error, "input[%d]: item_reference " STORES_NOTHING, m->index);
    if (!strcmp(type, "reasoning"))
        read_reasoning_item(m, item);
    else
        read_unknown_item(m, item, type);
    return true;
}

static bool read_input(request *r, infer_error *error) {
    const json *instructions = json_field(r->body, "instructions"),
               *input = json_field(r->body, "input");
    message_list *list = &r->messages;
    list->field = "input";
    if (instructions && instructions->type != JSON_STRING)
        return BAD_REQUEST(error, "instructions must be a string");
    if (!json_is(input, JSON_STRING) && !json_is(input, JSON_ARRAY))
        return BAD_REQUEST(error, "input must be a string or a list of items");
    if (instructions && instructions->size) {
        messages_open(list, ROLE_SYSTEM, -1);
        messages_add_text(list, instructions->text, instructions->size);
    }
    if (input->type == JSON_STRING) {
        messages_open(list, ROLE_USER, 0);
        messages_add_text(list, input->text, input->size);
    }
    item_reader m = {.list = list, .error = error};
    for (const json *item = json_first(input); item; item = json_next(item), m.index++)
        if (!read_item(&m, item)) return false;
    return messages_finish(list, error);
}

// ---- The whole

static bool refuse_stored_state(const json *body, infer_error *error) {
    static const char *const fields[] = {"previous_response_id", "conversation", "prompt",
                                         "background"};
    for (size_t i = 0; i < LENGTH_OF(fields); i++)
        if (json_field(body, fields[i]) && !json_is(json_get(body, fields[i]), JSON_FALSE))
            return BAD_REQUEST(error, "%s " STORES_NOTHING, fields[i]);
    return true;
}

bool request_read_responses(request *r, const service *s, infer_error *error) {
    const json *body = r->body, *format = json_field(json_get(body, "text"), "format");
    for (const json *item = json_first(json_get(body, "include")); item; item = json_next(item))
        r->wants_logprobs |= json_equals(item, "message.output_text.logprobs");
    return refuse_stored_state(body, error) && request_refuse_unsupported(body, error) &&
           request_read_logprobs(r, error) &&
           request_read_limit(&r->chat, body, (const char *const[]){"max_output_tokens", NULL}, 1,
                              error) &&
           request_read_sampling(&r->chat, body, &s->defaults, s->model, error) &&
           request_read_format(&r->chat, format, format, "text.format", error) &&
           request_read_thinking(&r->chat, body, error) && responses_read_tools(r, error) &&
           read_input(r, error);
}
