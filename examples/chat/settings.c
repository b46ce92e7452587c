// settings.c: a chat's settings and tools. They are kept as one JSON object, which is read as the
// server reads a request. A change is tried on a copy, so one that fails changes nothing.
#include "chat/chat.h"
#include "chat/grammar/shape.h"
#include "chat/prompt/sampling.h"
#include "common/schema.h"

#include <string.h>

static const char *const setting_names[] = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "seed",
    "max_tokens",
    "max_completion_tokens",
    "stop",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "enable_thinking",
    "reasoning_effort",
    "reasoning_budget",
    "reasoning_budget_message",
    "chat_template",
    "chat_template_kwargs",
};

// ---- Reading

bool settings_read(infer_chat *chat, const json *settings, chat_request *r) {
    request_defaults defaults = {.sampling = sampling_of_model(chat->model, NULL)};
    *r = chat_request_begin(&defaults, chat->heap);
    r->messages = &chat->messages;
    return request_read_output(r, settings, &defaults, chat->model, &chat->error) &&
           request_read_tools(r, settings, &chat->error) &&
           request_read_thinking(r, settings, &chat->error);
}

bool settings_open_format(infer_chat *chat, const json *settings, chat_format *f) {
    const json *given = json_field(settings, "chat_template");
    const char *source = given ? json_string(given, NULL) : chat_format_of_model(chat->model);
    if (given && !source) return BAD_REQUEST(&chat->error, "chat_template must be a string");
    if (json_equals(given, "chatml")) source = NULL;
    if (given && source && !strchr(source, '{'))
        return BAD_REQUEST(&chat->error, "chat_template must be Jinja, or \"chatml\"");
    bool ok = chat_format_open(f, source ? source : CHATML_TEMPLATE, NULL, chat->model, chat->heap,
                               &chat->error);
    if (ok) return true;
    chat_format_close(f);
    failure_prefix(&chat->error,
                   given ? "chat_template"
                         : "the model's chat template, which chat_template can replace");
    return false;
}

// ---- Changing

static bool check_setting_names(infer_chat *chat, const json *changes) {
    for (const json *change = json_first(changes); change; change = json_next(change)) {
        size_t i = 0;
        while (i < LENGTH_OF(setting_names) && strcmp(setting_names[i], change->key) != 0) i++;
        if (i == LENGTH_OF(setting_names))
            return BAD_REQUEST(&chat->error, "there is no setting named \"%.100s\"", change->key);
    }
    return true;
}

static json *merge_settings(infer_chat *chat, const json *changes) {
    buffer text = {.heap = chat->heap};
    buffer_add_string(&text, "{");
    for (size_t i = 0; i < LENGTH_OF(setting_names); i++) {
        const char *name = setting_names[i];
        const json *setting = json_field(json_get(changes, name) ? changes : chat->settings, name);
        if (!setting) continue;
        json_write_comma(&text);
        buffer_format(&text, "\"%s\":", name);
        json_write(&text, setting);
    }
    buffer_add_string(&text, "}");
    return json_parse_buffer(&text, &chat->error);
}

static bool replace_format(infer_chat *chat, const json *settings) {
    chat_format opened = {0};
    if (!settings_open_format(chat, settings, &opened)) return false;
    chat_format_close(&chat->format);
    chat->format = opened;
    return true;
}

// Refuses now a schema that every later reply would refuse.
static bool check_enforceable(infer_chat *chat, const json *schema, bool is_of_arguments) {
    if (!schema) return true;
    shape_store store = {.heap = chat->heap};
    const shape *compiled = schema_check(schema, true, chat->heap, &chat->error)
                                ? shape_compile(&store, schema, NULL, true, &chat->error)
                                : NULL;
    unsigned types = shape_types(compiled, SHAPE_MAX_DEPTH);
    bool ok = compiled && ((is_of_arguments ? types & TYPE_OBJECT : types) ||
                           BAD_REQUEST(&chat->error, "no %s fits the schema",
                                       is_of_arguments ? "object" : "value"));
    shape_store_free(&store);
    return ok;
}

// Takes the changes, which are NULL after a failure to make them.
static bool apply_changes(infer_chat *chat, json *changes) {
    json *merged =
        changes && check_setting_names(chat, changes) ? merge_settings(chat, changes) : NULL;
    chat_request trial = {0};
    bool ok = merged && settings_read(chat, merged, &trial) &&
              (!json_get(changes, "response_format") ||
               check_enforceable(chat, trial.rules.schema, false)) &&
              (!json_get(changes, "chat_template") || replace_format(chat, merged));
    chat_request_free(&trial);
    json_free(changes);
    json_free(ok ? chat->settings : merged);
    if (ok) chat->settings = merged;
    return ok;
}

bool infer_chat_configure(infer_chat *chat, const char *settings, infer_error *error) {
    return chat_can_change(chat, error) &&
           chat_report(chat,
                       apply_changes(chat, chat_parse(chat, settings, JSON_OBJECT, "settings")),
                       error);
}

// ---- Tools

static bool check_tool(infer_chat *chat, const char *name, const char *description) {
    if (!chat_check_text(chat, name, "name") ||
        (description && !chat_check_text(chat, description, "description")))
        return false;
    if (!marker_is_name(name, strlen(name)) || strpbrk(name, WHITESPACE))
        return BAD_REQUEST(&chat->error, "a model cannot call a tool named \"%.200s\"", name);
    return !tool_find(json_get(chat->settings, "tools"), name, strlen(name)) ||
           BAD_REQUEST(&chat->error, "there is a tool named \"%s\" already", name);
}

// The change of settings that adds a tool.
static json *with_tool(infer_chat *chat, const char *name, const char *description,
                       const json *parameters, bool is_strict) {
    buffer text = {.heap = chat->heap};
    buffer_add_string(&text, "{\"tools\":[");
    json_write_items(&text, json_get(chat->settings, "tools"));
    json_write_comma(&text);
    buffer_add_string(&text, "{\"type\":\"function\",\"function\":{\"name\":");
    json_write_string(&text, name, strlen(name));
    if (description) {
        buffer_add_string(&text, ",\"description\":");
        json_write_string(&text, description, strlen(description));
    }
    json_write_after(&text, ",\"parameters\":", parameters);
    buffer_add_string(&text, is_strict ? ",\"strict\":true}}]}" : "}}]}");
    return json_parse_buffer(&text, &chat->error);
}

bool infer_chat_add_tool(infer_chat *chat, const char *name, const char *description,
                         const char *parameters, bool is_strict, infer_error *error) {
    if (!chat_can_change(chat, error)) return false;
    if (!parameters) parameters = "{\"type\":\"object\",\"properties\":{}}";
    json *schema = check_tool(chat, name, description)
                       ? chat_parse(chat, parameters, JSON_OBJECT, "parameters")
                       : NULL;
    bool ok = schema &&
              (is_strict ? check_enforceable(chat, schema, true)
                         : schema_check(schema, false, chat->heap, &chat->error)) &&
              apply_changes(chat, with_tool(chat, name, description, schema, is_strict));
    json_free(schema);
    return chat_report(chat, ok, error);
}
