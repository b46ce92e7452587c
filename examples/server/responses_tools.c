// responses_tools.c: writes the tools in the form of chat completions. Beside that list it writes
// another, "declared", with each tool's name, namespace and type as the client gave them.
#include "server/responses_tools.h"

#include "chat/prompt/parts.h"
#include "chat/reply/key_set.h"
#include "common/schema.h"

#include <string.h>

enum { MAX_NAMESPACE_SIZE = 128 };     // it is repeated in each of its tools' names
enum { JOINED_NAMES, DECLARED_NAMES }; // the two objects of the key_set

typedef struct tool_writer {
    buffer tools, declared; // JSON lists
    key_set seen;
    uint32_t count;
    infer_error *error;
} tool_writer;

void responses_join_name(buffer *out, const char *space, const char *name) {
    if (space && *space) buffer_format(out, "%s%s", space, string_ends(space, "__") ? "" : "__");
    buffer_add_string(out, name);
}

bool responses_is_reply_item(const json *item) {
    return json_equals(json_get(item, "role"), "assistant") || part_is(item, "reasoning") ||
           string_ends(json_string(json_get(item, "type"), ""), "_call");
}

// ---- Tools

// The grammar of a custom tool is shown to the model, and is not enforced.
static void write_custom(tool_writer *w, const char *name, const json *tool) {
    const json *format = json_get(tool, "format");
    const char *grammar = json_string(json_get(format, "definition"), NULL);
    buffer about = {0}, text = {0};
    buffer_add_string(&about, "The tool's whole input, as free text.");
    if (grammar)
        buffer_format(&about, " It must fit this %s grammar:\n%s",
                      json_string(json_get(format, "syntax"), "formal"), grammar);
    buffer_add_string(
        &text,
        "{\"type\":\"object\",\"properties\":{\"input\":{\"type\":\"string\",\"description\":");
    json_write_string(&text, about.data, about.size);
    buffer_add_string(&text, "}},\"required\":[\"input\"]}");
    json *parameters = json_parse_buffer(&text, NULL);
    request_open_tool(&w->tools, name, tool, parameters);
    w->tools.failed |= about.failed || !parameters;
    json_free(parameters);
    buffer_free(&about);
}

static void write_tool(tool_writer *w, const char *joined, const json *tool, const json *space) {
    if (part_is(tool, "custom"))
        write_custom(w, joined, tool);
    else
        request_open_tool(&w->tools, joined, tool, json_get(tool, "parameters"));
    buffer_add_string(&w->tools, "}");
    json_write_comma(&w->declared);
    json_write_after(&w->declared, "{\"name\":", json_get(tool, "name"));
    json_write_after(&w->declared, ",\"type\":", json_get(tool, "type"));
    json_write_after(&w->declared, ",\"namespace\":", space);
    buffer_add_string(&w->declared, "}");
    w->count++;
}

// A tool that is declared again is passed over. Two that would get one name are refused.
static bool add_function(tool_writer *w, const json *tool, const json *space) {
    const char *name = json_string(json_get(tool, "name"), NULL);
    if (!name) return BAD_REQUEST(w->error, "each of tools needs a name");
    buffer joined = {0}, own = {0};
    responses_join_name(&joined, json_string(space, NULL), name);
    buffer_format(&own, "%s\n%s", json_string(space, ""), name);
    bool ok = !(joined.failed || own.failed) || FAILURE_MEMORY(w->error);
    if (ok && !key_set_has(&w->seen, DECLARED_NAMES, own.data, own.size)) {
        ok = !key_set_has(&w->seen, JOINED_NAMES, joined.data, joined.size) ||
             BAD_REQUEST(w->error, "tools: two of them would both be called %.200s", joined.data);
        key_set_add(&w->seen, DECLARED_NAMES, own.data, own.size);
        key_set_add(&w->seen, JOINED_NAMES, joined.data, joined.size);
        write_tool(w, joined.data, tool, space);
    }
    buffer_free(&joined);
    buffer_free(&own);
    return ok;
}

static bool add_tools(tool_writer *w, const json *tools, const json *space) {
    if (tools && tools->type != JSON_ARRAY) return BAD_REQUEST(w->error, "tools must be a list");
    bool ok = true;
    for (const json *tool = json_first(tools); ok && tool; tool = json_next(tool)) {
        const json *name = json_get(tool, "name");
        if (!json_get(tool, "type") || part_is(tool, "function") || part_is(tool, "custom"))
            ok = add_function(w, tool, space);
        else if (!part_is(tool, "namespace"))
            continue;
        else if (space || !json_is(name, JSON_STRING) || name->size > MAX_NAMESPACE_SIZE)
            ok = BAD_REQUEST(
                w->error,
                "tools: a namespace needs a name of up to %d bytes, and cannot be in another",
                MAX_NAMESPACE_SIZE);
        else
            ok = add_tools(w, json_field(tool, "tools"), name);
    }
    return ok;
}

static tool_writer writer_begin(infer_error *error) {
    tool_writer w = {.error = error};
    buffer_add_string(&w.tools, "[");
    buffer_add_string(&w.declared, "[");
    return w;
}

static void writer_end(tool_writer *w, buffer *out) {
    out->failed |= w->tools.failed || w->declared.failed || w->seen.failed;
    buffer_free(&w->tools);
    buffer_free(&w->declared);
    key_set_free(&w->seen);
}

static void add_list(buffer *out, const char *before, const buffer *open_list) {
    buffer_add_string(out, before);
    buffer_add(out, open_list->data, open_list->size);
    buffer_add_string(out, "]");
}

bool responses_describe_tools(buffer *out, const json *tools, infer_error *error) {
    tool_writer w = writer_begin(error);
    bool ok = add_tools(&w, tools, NULL);
    add_list(out, "", &w.tools);
    writer_end(&w, out);
    return ok;
}

// With no other tool the template would not say how to call one, so then none is deferred.
static bool add_all_tools(tool_writer *w, request *r) {
    if (!add_tools(w, json_field(r->body, "tools"), NULL)) return false;
    uint32_t n_listed = w->count;
    bool follows_reply = false;
    for (const json *item = json_first(json_get(r->body, "input")); item; item = json_next(item)) {
        follows_reply |= responses_is_reply_item(item);
        if (!part_is(item, "additional_tools")) continue;
        if (!add_tools(w, json_field(item, "tools"), NULL)) return false;
        if (!follows_reply || !n_listed) n_listed = w->count;
    }
    r->chat.n_deferred = w->count - n_listed;
    return true;
}

// ---- The choice

static void write_named(buffer *out, const json *tool) {
    buffer name = {0};
    responses_join_name(&name, json_string(json_get(tool, "namespace"), NULL),
                        json_string(json_get(tool, "name"), ""));
    buffer_add_string(out, "{\"function\":{\"name\":");
    json_write_string(out, name.data, name.size);
    buffer_add_string(out, "}}");
    out->failed |= name.failed;
    buffer_free(&name);
}

static void write_choice(buffer *out, const json *choice) {
    const json *allowed = json_get(choice, "tools");
    if (part_is(choice, "function") || part_is(choice, "custom")) {
        write_named(out, choice);
    } else if (part_is(choice, "allowed_tools") && json_is(allowed, JSON_ARRAY)) {
        json_write_after(out, "{\"type\":\"allowed_tools\",\"allowed_tools\":{\"mode\":",
                         json_get(choice, "mode"));
        buffer_add_string(out, ",\"tools\":[");
        for (const json *tool = json_first(allowed); tool; tool = json_next(tool)) {
            json_write_comma(out);
            write_named(out, tool);
        }
        buffer_add_string(out, "]}}");
    } else {
        json_write(out, choice);
    }
}

bool responses_read_tools(request *r, infer_error *error) {
    tool_writer w = writer_begin(error);
    buffer text = {0};
    bool ok = add_all_tools(&w, r);
    add_list(&text, "{\"tools\":", &w.tools);
    add_list(&text, ",\"declared\":", &w.declared);
    writer_end(&w, &text);
    json_write_after(&text, ",\"parallel_tool_calls\":", json_get(r->body, "parallel_tool_calls"));
    buffer_add_string(&text, ",\"tool_choice\":");
    write_choice(&text, json_get(r->body, "tool_choice"));
    buffer_add_string(&text, "}");
    ok = ok && request_take_toolset(r, &text, error);
    buffer_free(&text);
    return ok;
}

client_tool responses_find_tool(const request *r, const char *called) {
    const json *declared = json_first(json_get(r->toolset, "declared"));
    for (const json *tool = json_first(r->chat.tools); tool; tool = json_next(tool)) {
        if (json_equals(tool_name(tool), called))
            return (client_tool){json_string(json_get(declared, "name"), called),
                                 json_string(json_get(declared, "namespace"), NULL),
                                 part_is(declared, "custom")};
        declared = json_next(declared);
    }
    return (client_tool){.name = called};
}
