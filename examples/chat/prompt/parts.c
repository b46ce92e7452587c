// parts.c: see parts.h. The JSON parser's depth limit bounds the recursion.
#include "chat/prompt/parts.h"

#include "common/text.h"

#include <string.h>

bool part_is(const json *part, const char *type) {
    return json_equals(json_get(part, "type"), type);
}

static void add_if_string(message_list *list, const json *string) {
    if (json_is(string, JSON_STRING)) messages_add_text(list, string->text, string->size);
}

// ---- Documents

static bool decode_base64(buffer *out, const char *text) {
    static const char symbols[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint32_t bits = 0;
    for (int n_bits = 0; *text; text++) {
        if (strchr("=\r\n", *text)) continue;
        const char *symbol = strchr(symbols, *text);
        if (!symbol) return false;
        bits = bits << 6 | (uint32_t)(symbol - symbols);
        n_bits += 6;
        if (n_bits < 8) continue;
        n_bits -= 8;
        buffer_add(out, &(char){(char)(bits >> n_bits)}, 1);
    }
    return true;
}

static bool is_text_type(const char *media_type) {
    return string_starts(media_type, "text/") || string_starts(media_type, "application/json");
}

// Adds the title and the document, unless that is not text.
static bool add_encoded(message_list *list, const json *title, const char *media_type,
                        const char *base64) {
    buffer text = {.heap = list->text.heap};
    infer_error fault = {0};
    bool is_text = base64 && is_text_type(media_type) && decode_base64(&text, base64) &&
                   text_decode(&text, "the document", TEXT_PROSE, &fault);
    list->text.failed |= fault.code == INFER_ERROR_MEMORY;
    if (is_text) {
        add_if_string(list, title);
        messages_add_text(list, text.data, text.size);
    }
    buffer_free(&text);
    return is_text;
}

// OpenAI's files come as data URLs.
static void add_file(message_list *list, const json *file, const char *type) {
    const char *url = json_string(json_get(file, "file_data"), "");
    const char *data = string_starts(url, "data:") ? strstr(url, ";base64,") : NULL;
    if (!data || !add_encoded(list, json_get(file, "filename"), url + strlen("data:"),
                              data + strlen(";base64,")))
        messages_add_note(list, type);
}

static bool add_document(message_list *list, const json *part, infer_error *error) {
    const json *source = json_get(part, "source"), *title = json_get(part, "title");
    const json *data = json_get(source, "data");
    if (part_is(source, "text") || part_is(source, "content")) {
        add_if_string(list, title);
        if (!parts_add_all(list, data ? data : json_field(source, "content"), error)) return false;
    } else if (!add_encoded(list, title, json_string(json_get(source, "media_type"), ""),
                            json_string(data, NULL))) {
        messages_add_note(list, "document");
    }
    add_if_string(list, json_get(part, "context"));
    return true;
}

// ---- Any part

static bool add_text_part(message_list *list, const json *text, infer_error *error) {
    add_if_string(list, text);
    return json_is(text, JSON_STRING) ||
           messages_refuse(list, ".content has a part without text", error);
}

static void add_thought(message_list *list, const json *part) {
    const json *text = json_get(part, "thinking");
    if (!text) text = json_get(part, "text");
    if (json_is(text, JSON_STRING)) messages_add_reasoning(list, text->text, text->size);
}

bool parts_add(message_list *list, const json *part, infer_error *error) {
    const char *type = json_string(json_get(part, "type"), "text");
    if (!strcmp(type, "text") || !strcmp(type, "input_text") || !strcmp(type, "output_text"))
        return add_text_part(list, json_get(part, "text"), error);
    if (!strcmp(type, "refusal")) return add_text_part(list, json_get(part, "refusal"), error);
    if (!strcmp(type, "document")) return add_document(list, part, error);
    if (!strcmp(type, "search_result")) {
        add_if_string(list, json_get(part, "title"));
        add_if_string(list, json_get(part, "source"));
        return parts_add_all(list, json_field(part, "content"), error);
    }
    bool is_thought = !strcmp(type, "thinking") || !strcmp(type, "redacted_thinking") ||
                      !strcmp(type, "reasoning");
    if (is_thought && list->open.role == ROLE_ASSISTANT)
        add_thought(list, part);
    else if (!strcmp(type, "file"))
        add_file(list, json_get(part, "file"), type);
    else if (!strcmp(type, "input_file"))
        add_file(list, part, type);
    else
        messages_add_note(list, type);
    return true;
}

static bool parts_check(const message_list *list, const json *given, infer_error *error) {
    return !given || given->type == JSON_STRING || given->type == JSON_ARRAY ||
           messages_refuse(list, ".content must be a string or a list", error);
}

bool parts_add_all(message_list *list, const json *given, infer_error *error) {
    if (!parts_check(list, given, error)) return false;
    add_if_string(list, given);
    for (const json *part = json_first(given); part; part = json_next(part))
        if (!parts_add(list, part, error)) return false;
    return true;
}
