// content.c: writes calls, results and tools as text, in the notation that replies are parsed in.
// The tags are markup, which counts as the template's own text. All that a client sent stays text.
#include "chat/prompt/content.h"

#include "common/schema.h"

#include <string.h>

static const call_notation *notation_of(const chat_dialect *dialect) {
    return dialect->notation ? dialect->notation : dialect_for_any_model()->notation;
}

// ---- Parts

static void add_content_part(content_builder *c, const char *type, const char *text, size_t size) {
    buffer_format(&c->parts, "%s{\"type\":\"%s\",\"text\":", c->parts.size ? "," : "", type);
    json_write_string(&c->parts, text, size);
    buffer_add_string(&c->parts, "}");
    buffer_add(&c->text, text, size);
}

static void add_markup(content_builder *c, const char *markup) {
    add_content_part(c, "markup", markup, strlen(markup));
    c->has_markup = true;
}

static void separate(content_builder *c, const char *separator) {
    if (c->text.size) add_content_part(c, "text", separator, strlen(separator));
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

static void add_json_data(content_builder *c, const json *value) {
    buffer text = {.heap = c->text.heap};
    write_spaced(&text, value);
    add_content_part(c, "data", text.data, text.size);
    c->parts.failed |= text.failed;
    buffer_free(&text);
}

// A string is added as it is, and any other value as JSON.
static void add_data(content_builder *c, const json *value) {
    if (value->type == JSON_STRING)
        add_content_part(c, "data", value->text, value->size);
    else
        add_json_data(c, value);
}

// ---- What they make up

void content_add_text(content_builder *c, const json *string) {
    if (!string->size) return;
    separate(c, "\n\n");
    add_content_part(c, "text", string->text, string->size);
}

void content_add_named_text(content_builder *c, const json *name, const json *string) {
    content_add_text(c, name);
    add_content_part(c, "text", ": ", strlen(": "));
    add_content_part(c, "text", string->text, string->size);
}

void content_add_call(content_builder *c, const json *call, const chat_dialect *dialect) {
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
        add_content_part(c, "data", given->key, given->key_size);
        add_markup(c, n->before_value);
        if (n->between)
            add_json_data(c, given);
        else
            add_data(c, given);
        add_markup(c, n->after_value);
        if (n->between && json_next(given)) add_markup(c, n->between);
    }
    add_markup(c, n->close);
}

void content_add_result(content_builder *c, const json *string) {
    separate(c, "\n");
    add_markup(c, "<tool_response>\n");
    add_data(c, string);
    add_markup(c, "\n</tool_response>");
}

void content_add_tools(content_builder *c, const json *tools, const chat_dialect *dialect) {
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

void content_write(content_builder *c, buffer *out) {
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

void content_free(content_builder *c) {
    buffer_free(&c->parts);
    buffer_free(&c->text);
    c->has_markup = false;
}
