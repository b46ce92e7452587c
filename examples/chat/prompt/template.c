// template.c: turns a request into the variables that chat templates expect, and renders it.
#include "chat/prompt/template.h"

#include "chat/jinja/render.h"
#include "common/scan.h"

#include <string.h>

static void set_key(jinja *j, list *dict, const char *key, value v) {
    dict_set(j, dict, value_string(str_of(key)), v);
}

static bool is_word(value v, const char *word) {
    return v.type == VALUE_STRING && str_is(v.text, word);
}

// ---- Messages

// Some templates make a control token of a role, as in '<|' + role + '|>'.
static void trust_role(jinja *j, value message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    for (size_t i = 0; i < LENGTH_OF(roles); i++)
        if (is_word(dict_get(j, message, "role"), roles[i]))
            set_key(j, message.list, "role", value_string(str_own(j, roles[i])));
}

// The markers have already been parsed out of a rewritten reply, so a tag that remains was only
// quoted. The exception is the pair around reasoning that a client has put back into the content.
static str reply_text(jinja *j, str text, bool is_rewritten) {
    static const char open[] = "<think>", close[] = "</think>";
    if (!is_rewritten) return str_from(j, text, ORIGIN_REPLY);
    str start = str_strip(j, text, NULL, STRIP_LEFT);
    if (start.size < strlen(open) || memcmp(start.data, open, strlen(open)) != 0) return text;

    size_t thought = text.size - start.size + strlen(open);
    const char *found = bytes_find(start.data, start.size, close, strlen(close));
    size_t thought_end = found ? (size_t)(found - text.data) : text.size;
    size_t answer = found ? thought_end + strlen(close) : text.size;
    builder whole = {0};
    builder_add(j, &whole, str_from(j, str_slice(text, 0, thought), ORIGIN_REPLY));
    builder_add(j, &whole, str_slice(text, thought, thought_end));
    builder_add(j, &whole, str_from(j, str_slice(text, thought_end, answer), ORIGIN_REPLY));
    builder_add(j, &whole, str_slice(text, answer, text.size));
    return builder_value(&whole).text;
}

static void mark_reply(jinja *j, value message, bool is_rewritten) {
    static const char *const keys[] = {"content", "reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < LENGTH_OF(keys); i++) {
        value given = dict_get(j, message, keys[i]);
        if (given.type == VALUE_STRING)
            set_key(j, message.list, keys[i],
                    value_string(reply_text(j, given.text, is_rewritten)));
    }
}

// Every template takes a string, but many fail on null or on a list of text parts, or print "None".
static void flatten_content(jinja *j, value message, bool is_reply, bool is_rewritten) {
    value content = dict_get(j, message, "content");
    if (content.type > VALUE_NONE && content.type != VALUE_LIST) return;
    builder whole = {0};
    for (size_t i = 0; content.type == VALUE_LIST && i < content.list->count; i++) {
        value part = list_at(content.list, i), text = dict_get(j, part, "text");
        value type = dict_get(j, part, "type");
        if (text.type != VALUE_STRING) return;
        if (is_word(type, "text"))
            builder_add(j, &whole, is_reply ? reply_text(j, text.text, is_rewritten) : text.text);
        else if (is_rewritten && is_word(type, "markup"))
            builder_add(j, &whole, str_from(j, text.text, ORIGIN_TEMPLATE));
        else if (is_rewritten && is_word(type, "data"))
            builder_add(j, &whole, text.text);
        else
            return;
    }
    set_key(j, message.list, "content", builder_value(&whole));
}

// Clients send a call's arguments as JSON in a string, and templates loop over an object.
static void parse_arguments(jinja *j, value message) {
    value calls = dict_get(j, message, "tool_calls");
    for (size_t i = 0; calls.type == VALUE_LIST && i < calls.list->count && !j->failed; i++) {
        value function = dict_get(j, list_at(calls.list, i), "function");
        value given = dict_get(j, function, "arguments");
        if (given.type != VALUE_STRING) continue;
        value parsed = value_parse_json(j, given.text.size ? given.text : str_of("{}"));
        if (parsed.type == VALUE_DICT) set_key(j, function.list, "arguments", parsed);
    }
}

static value convert_messages(jinja *j, const json *source, bool is_rewritten) {
    if (!json_is(source, JSON_ARRAY)) return JINJA_WRONG(j, "messages must be a list");
    value messages = value_from_json(j, source);
    for (size_t i = 0; i < messages.list->count && !j->failed; i++) {
        value message = list_at(messages.list, i);
        if (dict_get(j, message, "role").type != VALUE_STRING)
            return JINJA_WRONG(j, "messages[%zu] must be an object with a role", i);
        trust_role(j, message);
        bool is_reply = is_word(dict_get(j, message, "role"), "assistant");
        if (is_reply) mark_reply(j, message, is_rewritten);
        flatten_content(j, message, is_reply, is_rewritten);
        parse_arguments(j, message);
    }
    return messages;
}

// ---- Variables

static void set_kwargs(jinja *j, list *variables, const json *kwargs) {
    value given = value_from_json(j, kwargs);
    if (given.type == VALUE_NONE) return;
    if (given.type != VALUE_DICT) JINJA_WRONG(j, "chat_template_kwargs must be an object");
    for (size_t i = 0; !j->failed && i < given.list->count; i += 2)
        dict_set(j, variables, given.list->items[i], given.list->items[i + 1]);
}

static list read_variables(jinja *j, const infer_model *model, const template_input *input) {
    list variables = {0};
    const infer_model_info *info = model ? infer_model_describe(model) : NULL;
    const char *bos = info ? infer_token_text(model, info->bos, NULL) : "";
    const char *eos = info ? infer_token_text(model, info->eos, NULL) : "";
    set_key(j, &variables, "bos_token", value_string(str_own(j, bos)));
    set_key(j, &variables, "eos_token", value_string(str_own(j, eos)));
    set_key(j, &variables, "documents", VALUE_OF_NONE);

    set_kwargs(j, &variables, input->default_kwargs);
    if (input->thinking != THINKING_AUTO) {
        value is_on = value_boolean(input->thinking == THINKING_ON);
        set_key(j, &variables, "enable_thinking", is_on);
        set_key(j, &variables, "thinking", is_on); // Kimi's and DeepSeek's name for it
    }
    set_kwargs(j, &variables, input->kwargs);

    value tools = value_from_json(j, input->tools);
    if (tools.type != VALUE_NONE && tools.type != VALUE_LIST)
        JINJA_WRONG(j, "tools must be a list");
    if (!value_truth(tools))
        tools = input->wants_tool_list ? value_container(j, VALUE_LIST, (list){0}) : VALUE_OF_NONE;
    set_key(j, &variables, "tools", tools);
    set_key(j, &variables, "messages", convert_messages(j, input->messages, input->is_rewritten));
    set_key(j, &variables, "add_generation_prompt", value_boolean(!input->no_generation_prompt));
    return variables;
}

bool chat_render(chat_prompt *prompt, const jinja_template *parsed, const infer_model *model,
                 const template_input *input, infer_error *error) {
    jinja j = jinja_begin(NULL, error);
    if (input->memory_limit) j.limits.memory = input->memory_limit;
    if (input->step_limit) j.limits.steps = input->step_limit;
    j.heap = prompt->text.heap = prompt->origins.heap = prompt->source.heap = input->heap;
    j.now = input->now;
    j.tag_origin = ORIGIN_REPLY;
    list variables = read_variables(&j, model, input);
    if (!j.failed) {
        str output = jinja_render(&j, parsed, variables);
        if (j.failed) failure_prefix(error, "the chat template");
        buffer_add(&prompt->text, output.data, output.size);
        buffer_add(&prompt->origins, output.origins, output.size);
        buffer_add_string(&prompt->source, jinja_source(parsed));
    }
    bool ok = !j.failed && chat_prompt_check(prompt, error);
    if (!ok) chat_prompt_free(prompt);
    prompt->is_over_limit = j.is_over_limit;
    jinja_end(&j);
    return ok;
}

void chat_prompt_add(chat_prompt *prompt, const char *text, size_t size, byte_origin origin) {
    buffer_add(&prompt->text, text, size);
    buffer_add(&prompt->origins, text, size);
    if (!prompt->origins.failed)
        memset(prompt->origins.data + prompt->origins.size - size, (int)origin, size);
}

bool chat_prompt_check(const chat_prompt *prompt, infer_error *error) {
    return !(prompt->text.failed || prompt->origins.failed || prompt->source.failed) ||
           FAILURE_MEMORY(error);
}

void chat_prompt_free(chat_prompt *prompt) {
    buffer_free(&prompt->text);
    buffer_free(&prompt->origins);
    buffer_free(&prompt->source);
}
