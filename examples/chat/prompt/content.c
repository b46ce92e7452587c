// content.c: writes calls, results and tools as text, in the notation that replies are parsed in.
// The tags are markup, which counts as the template's own text. All that a client sent stays text.
#include "chat/prompt/content.h"

#include "common/schema.h"

#include <string.h>

// A call is: open, its name, after_name, its arguments, close. The arguments are JSON, or else each
// is: before_key, its key, before_value, its value, after_value.
typedef struct call_notation {
    const char *dialect;
    const char *open, *after_name, *close;
    const char *before_key, *before_value, *after_value;
} call_notation;

static const call_notation notations[] = {
    {"qwen3", "<tool_call>\n{\"name\": \"", "\", \"arguments\": ", .close = "}\n</tool_call>"},
    {"qwen-xml", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>",
     "<parameter=", ">\n", "\n</parameter>\n"},
    {"glm", "<tool_call>", "\n", "</tool_call>", "<arg_key>", "</arg_key>\n<arg_value>",
     "</arg_value>\n"},
    {"minimax", "<minimax:tool_call>\n<invoke name=\"", "\">\n", "</invoke>\n</minimax:tool_call>",
     "<parameter name=\"", "\">", "</parameter>\n"},
    {"kimi", "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
     ":0<|tool_call_argument_begin|>", .close = "<|tool_call_end|><|tool_calls_section_end|>"},
};

static const call_notation *notation_of(const chat_dialect *dialect) {
    for (size_t i = 0; i < LENGTH_OF(notations); i++)
        if (strcmp(notations[i].dialect, dialect_name(dialect)) == 0) return &notations[i];
    return notations;
}

// ---- Parts

static void add_part(content *c, const char *type, const char *text, size_t size) {
    buffer_format(&c->parts, "%s{\"type\":\"%s\",\"text\":", c->parts.size ? "," : "", type);
    json_write_string(&c->parts, text, size);
    buffer_add_string(&c->parts, "}");
    buffer_add(&c->text, text, size);
}

static void add_markup(content *c, const char *markup) {
    add_part(c, "markup", markup, strlen(markup));
    c->has_markup = true;
}

static void separate(content *c, const char *separator) {
    if (c->text.size) add_part(c, "text", separator, strlen(separator));
}

// With Python's spaces, as models are trained to write it.
static void write_spaced(buffer *out, const json *value) {
    if (value->type < JSON_ARRAY) {
        json_write(out, value);
        return;
    }
    buffer_add_string(out, value->type == JSON_ARRAY ? "[" : "{");
    for (const json *item = json_first(value); item; item = json_next(item)) {
        if (item->key) {
            json_write_string(out, item->key, item->key_size);
            buffer_add_string(out, ": ");
        }
        write_spaced(out, item);
        if (json_next(item)) buffer_add_string(out, ", ");
    }
    buffer_add_string(out, value->type == JSON_ARRAY ? "]" : "}");
}

// A string is added as it is, and any other value as JSON.
static void add_data(content *c, const json *value) {
    buffer text = {0};
    if (value->type == JSON_STRING)
        buffer_add(&text, value->text, value->size);
    else
        write_spaced(&text, value);
    add_part(c, "data", text.data, text.size);
    c->parts.failed |= text.failed;
    buffer_free(&text);
}

// ---- What they make up

void content_add_text(content *c, const json *string) {
    if (!string->size) return;
    separate(c, "\n\n");
    add_part(c, "text", string->text, string->size);
}

void content_add_named_text(content *c, const json *name, const json *string) {
    content_add_text(c, name);
    add_part(c, "text", ": ", strlen(": "));
    add_part(c, "text", string->text, string->size);
}

void content_add_call(content *c, const json *call, const chat_dialect *dialect) {
    const call_notation *n = notation_of(dialect);
    const json *arguments = json_get(json_get(call, "function"), "arguments");
    separate(c, "\n");
    add_markup(c, n->open);
    add_data(c, tool_name(call));
    add_markup(c, n->after_name);
    if (!n->before_key) add_data(c, arguments);
    for (const json *given = json_first(arguments); n->before_key && given;
         given = json_next(given)) {
        add_markup(c, n->before_key);
        add_part(c, "data", given->key, given->key_size);
        add_markup(c, n->before_value);
        add_data(c, given);
        add_markup(c, n->after_value);
    }
    add_markup(c, n->close);
}

void content_add_result(content *c, const json *string) {
    separate(c, "\n");
    add_markup(c, "<tool_response>\n");
    add_data(c, string);
    add_markup(c, "\n</tool_response>");
}

void content_add_tools(content *c, const json *tools, const chat_dialect *dialect) {
    const call_notation *n = notation_of(dialect);
    separate(c, "\n\n");
    add_markup(c, "# Tools\n\nThese functions are at your disposal:\n<tools>\n");
    for (const json *tool = json_first(tools); tool; tool = json_next(tool)) {
        add_data(c, tool);
        add_markup(c, "\n");
    }
    add_markup(c, "</tools>\n\nTo call one, write:\n");
    const char *const as_json[] = {n->open,  "NAME", n->after_name, "{\"PARAMETER\": \"VALUE\"}",
                                   n->close, NULL};
    const char *const as_tags[] = {
        n->open,         "NAME",  n->after_name,  n->before_key, "PARAMETER",
        n->before_value, "VALUE", n->after_value, n->close,      NULL};
    for (const char *const *piece = n->before_key ? as_tags : as_json; *piece; piece++)
        add_markup(c, *piece);
}

void content_write(content *c, buffer *out) {
    if (c->has_markup) {
        buffer_add_string(out, "[");
        buffer_add(out, c->parts.data, c->parts.size);
        buffer_add_string(out, "]");
    } else {
        json_write_string(out, c->text.data, c->text.size);
    }
    out->failed |= c->parts.failed || c->text.failed;
    content_free(c);
}

void content_free(content *c) {
    buffer_free(&c->parts);
    buffer_free(&c->text);
    c->has_markup = false;
}
