// json.c: parses JSON into one array of values, in the order of the text, and one block of strings.
#include "common/json.h"

#include "common/scan.h"
#include "common/text.h"

#include <stdlib.h>
#include <string.h>

typedef struct json_document {
    const heap_hooks *heap;
    char *strings;
    json values[];
} json_document;

typedef struct json_parser {
    const heap_hooks *heap;
    const char *at, *end;
    // The next free byte of the string block. Strings are never longer than the text that they came
    // from, so the block cannot overflow.
    char *out;
    json_document *document;
    uint32_t n_values, capacity;
    const char *fault; // why parsing failed; NULL after a failure means out of memory
} json_parser;

static bool refuse(json_parser *p, const char *fault) {
    p->fault = fault;
    return false;
}

static int peek(const json_parser *p) { return p->at < p->end ? (unsigned char)*p->at : -1; }

static bool take(json_parser *p, char c) {
    if (peek(p) != c) return false;
    p->at++;
    return true;
}

static bool take_word(json_parser *p, const char *word) {
    size_t size = strlen(word);
    if ((size_t)(p->end - p->at) < size || memcmp(p->at, word, size) != 0) return false;
    p->at += size;
    return true;
}

static bool take_digits(json_parser *p) {
    const char *start = p->at;
    while (peek(p) >= '0' && peek(p) <= '9') p->at++;
    return p->at > start;
}

static void skip_blanks(json_parser *p) {
    while (take(p, ' ') || take(p, '\n') || take(p, '\r') || take(p, '\t')) continue;
}

static void copy_since(json_parser *p, const char *start) {
    memcpy(p->out, start, (size_t)(p->at - start));
    p->out += p->at - start;
}

// ---- Strings and numbers

static bool take_code_unit(json_parser *p, uint32_t *unit) {
    *unit = 0;
    for (int i = 0; i < 4; i++, p->at++) {
        int c = peek(p), letter = c | 0x20;
        bool is_digit = c >= '0' && c <= '9';
        if (!is_digit && (letter < 'a' || letter > 'f')) return false;
        *unit = *unit << 4 | (uint32_t)(is_digit ? c - '0' : letter - 'a' + 10);
    }
    return true;
}

static bool parse_escape(json_parser *p) {
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    for (int i = 0; names[i]; i++) {
        if (!take(p, names[i])) continue;
        *p->out++ = meanings[i];
        return true;
    }
    uint32_t code, low;
    if (!take(p, 'u')) return refuse(p, "unknown escape");
    if (!take_code_unit(p, &code)) return refuse(p, "expected four hexadecimal digits");
    const char *after = p->at;
    // A high surrogate (0xd800 to 0xdbff) and a low one (0xdc00 to 0xdfff) make one character.
    if (code >> 10 == 0x36 && take_word(p, "\\u") && take_code_unit(p, &low) && low >> 10 == 0x37)
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
    else
        p->at = after;
    p->out += utf8_encode(code >= 0xd800 && code <= 0xdfff ? 0xfffd : code, p->out);
    return true;
}

static bool parse_multibyte(json_parser *p) {
    const char *start = p->at;
    while (peek(p) >= 0x80) p->at++;
    size_t size = (size_t)(p->at - start), n_valid = utf8_valid_size(start, size);
    p->at = start + n_valid;
    copy_since(p, start);
    return n_valid == size || refuse(p, "invalid UTF-8");
}

// Parses a string whose opening quote has been taken.
static bool parse_string(json_parser *p, const char **text, uint32_t *size) {
    *text = p->out;
    while (!take(p, '"')) {
        if (peek(p) < 0) return refuse(p, "expected a closing quote");
        if (peek(p) < ' ') return refuse(p, "control character in a string");
        if (take(p, '\\')) {
            if (!parse_escape(p)) return false;
        } else if (peek(p) >= 0x80) {
            if (!parse_multibyte(p)) return false;
        } else {
            *p->out++ = *p->at++;
        }
    }
    *size = (uint32_t)(p->out - *text);
    *p->out++ = '\0';
    return true;
}

static bool parse_number(json_parser *p, json *value) {
    const char *start = p->at;
    take(p, '-');
    if (!take(p, '0') && !take_digits(p)) return refuse(p, "expected a value");
    if (take(p, '.') && !take_digits(p)) return refuse(p, "expected a digit");
    if (take(p, 'e') || take(p, 'E')) {
        if (!take(p, '+')) take(p, '-');
        if (!take_digits(p)) return refuse(p, "expected a digit");
    }
    value->text = p->out;
    value->size = (uint32_t)(p->at - start);
    copy_since(p, start);
    *p->out++ = '\0';
    return true;
}

// ---- Values. The array moves as it grows, so containers hold on to indexes.

static bool parse_value(json_parser *p, bool is_member, int depth);

static bool parse_members(json_parser *p, uint32_t parent, bool is_object, int depth) {
    if (depth == JSON_MAX_DEPTH) return refuse(p, "nested too deeply");
    char closer = is_object ? '}' : ']';
    skip_blanks(p);
    if (take(p, closer)) return true;
    for (;;) {
        uint32_t item = p->n_values;
        if (!parse_value(p, is_object, depth + 1)) return false;
        p->document->values[parent].size++;
        skip_blanks(p);
        if (take(p, closer)) return true;
        if (!take(p, ',')) return refuse(p, is_object ? "expected , or }" : "expected , or ]");
        p->document->values[item].skip = p->n_values - item;
    }
}

static bool parse_key(json_parser *p, json *value) {
    skip_blanks(p);
    if (!take(p, '"')) return refuse(p, "expected a key in double quotes");
    if (!parse_string(p, &value->key, &value->key_size)) return false;
    skip_blanks(p);
    return take(p, ':') || refuse(p, "expected :");
}

static json *add_value(json_parser *p) {
    if (p->n_values == p->capacity) {
        p->capacity = p->capacity ? 2 * p->capacity : 16;
        if ((uint64_t)p->capacity * sizeof(json) > SIZE_MAX / 2) return NULL;
        size_t used = p->document ? sizeof(json_document) + p->n_values * sizeof(json) : 0;
        json_document *grown =
            heap_resize(p->heap, p->document, used, sizeof *grown + p->capacity * sizeof(json));
        if (!grown) return NULL;
        p->document = grown;
    }
    json *value = &p->document->values[p->n_values++];
    *value = (json){0};
    return value;
}

// Takes a value's opening character or its keyword. Anything else is left for parse_number.
static json_type take_value_start(json_parser *p) {
    if (take(p, '"')) return JSON_STRING;
    if (take(p, '[')) return JSON_ARRAY;
    if (take(p, '{')) return JSON_OBJECT;
    if (take_word(p, "true")) return JSON_TRUE;
    if (take_word(p, "false")) return JSON_FALSE;
    if (take_word(p, "null")) return JSON_NULL;
    return JSON_NUMBER;
}

static bool parse_value(json_parser *p, bool is_member, int depth) {
    json *value = add_value(p);
    if (!value || (is_member && !parse_key(p, value))) return false;
    skip_blanks(p);
    value->type = take_value_start(p);
    switch (value->type) {
    case JSON_STRING: return parse_string(p, &value->text, &value->size);
    case JSON_NUMBER: return parse_number(p, value);
    case JSON_ARRAY:
    case JSON_OBJECT: return parse_members(p, p->n_values - 1, value->type == JSON_OBJECT, depth);
    default: return true;
    }
}

// Columns count characters, as editors do.
static void report_fault(const json_parser *p, const char *start, infer_error *error) {
    size_t line = 1, column = 1;
    for (const char *c = start; c < p->at; c++) {
        if (*c == '\n') {
            line++;
            column = 1;
        } else if ((*c & 0xc0) != 0x80) {
            column++;
        }
    }
    failure_set(error, INFER_ERROR_FORMAT, "line %zu, column %zu: %s%s", line, column, p->fault,
                p->at == p->end ? ", but the text ends" : "");
}

json *json_parse_in(const heap_hooks *heap, const char *text, size_t size, infer_error *error) {
    if (size > JSON_MAX_BYTES) {
        failure_set(error, INFER_ERROR_FORMAT, "the JSON is over %d bytes long", JSON_MAX_BYTES);
        return NULL;
    }
    const char *start = text + bom_size(text, size);
    char *strings = heap_allocate(heap, size + 1);
    json_parser p = {.heap = heap, .at = start, .end = text + size, .out = strings};
    if (strings && parse_value(&p, false, 0)) {
        skip_blanks(&p);
        p.document->heap = heap;
        p.document->strings = strings;
        if (p.at == p.end) return p.document->values;
        p.fault = "more text after the value";
    }
    if (p.fault)
        report_fault(&p, start, error);
    else
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    heap_free(heap, p.document);
    heap_free(heap, strings);
    return NULL;
}

json *json_parse(const char *text, size_t size, infer_error *error) {
    return json_parse_in(NULL, text, size, error);
}

json *json_parse_buffer(buffer *text, infer_error *error) {
    json *root = NULL;
    if (text->failed)
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    else
        root = json_parse_in(text->heap, text->data, text->size, error);
    buffer_free(text);
    return root;
}

void json_free(json *root) {
    if (!root) return;
    json_document *owner = (json_document *)((char *)root - offsetof(json_document, values));
    heap_free(owner->heap, owner->strings);
    heap_free(owner->heap, owner);
}

// ---- Reading

bool json_is(const json *value, json_type type) { return value && value->type == type; }

const json *json_first(const json *container) {
    bool has_items = json_is(container, JSON_ARRAY) || json_is(container, JSON_OBJECT);
    return has_items && container->size ? container + 1 : NULL;
}

const json *json_next(const json *item) { return item && item->skip ? item + item->skip : NULL; }

const json *json_get(const json *object, const char *key) {
    if (!json_is(object, JSON_OBJECT)) return NULL;
    size_t size = strlen(key);
    const json *found = NULL;
    for (const json *member = json_first(object); member; member = json_next(member))
        if (member->key_size == size && memcmp(member->key, key, size) == 0) found = member;
    return found;
}

const json *json_field(const json *object, const char *key) {
    const json *found = json_get(object, key);
    return json_is(found, JSON_NULL) ? NULL : found;
}

bool json_equals(const json *value, const char *string) {
    return json_is(value, JSON_STRING) && value->size == strlen(string) &&
           memcmp(value->text, string, value->size) == 0;
}

const char *json_string(const json *value, const char *fallback) {
    return json_is(value, JSON_STRING) ? value->text : fallback;
}

double json_number(const json *value, double fallback) {
    return json_is(value, JSON_NUMBER) ? real_read(value->text, NULL) : fallback;
}

bool json_bool(const json *value, bool fallback) {
    if (json_is(value, JSON_TRUE)) return true;
    if (json_is(value, JSON_FALSE)) return false;
    return fallback;
}

int64_t json_natural(const json *value) {
    double number = json_number(value, -1);
    bool is_natural = number >= 0 && number <= 0x1p53 && number == (double)(int64_t)number;
    return is_natural ? (int64_t)number : -1;
}

// ---- Writing

void json_write_string(buffer *out, const char *text, size_t size) {
    buffer_add_string(out, "\"");
    for (size_t at = 0; at < size; at++) {
        size_t start = at;
        while (at < size && text[at] != '"' && text[at] != '\\' && (unsigned char)text[at] >= ' ')
            at++;
        buffer_add(out, text + start, at - start);
        if (at < size) buffer_format(out, text[at] < ' ' ? "\\u%04x" : "\\%c", text[at]);
    }
    buffer_add_string(out, "\"");
}

void json_write_after(buffer *out, const char *before, const json *value) {
    buffer_add_string(out, before);
    json_write(out, value);
}

void json_write_comma(buffer *out) {
    if (out->size && !strchr("{[", out->data[out->size - 1])) buffer_add_string(out, ",");
}

void json_write_items(buffer *out, const json *container) {
    for (const json *item = json_first(container); item; item = json_next(item)) {
        if (item->key) {
            json_write_string(out, item->key, item->key_size);
            buffer_add_string(out, ":");
        }
        json_write(out, item);
        if (json_next(item)) buffer_add_string(out, ",");
    }
}

void json_write(buffer *out, const json *value) {
    static const char *const words[] = {"null", "false", "true"};
    if (!value || value->type <= JSON_TRUE) {
        buffer_add_string(out, words[value ? value->type : JSON_NULL]);
    } else if (value->type == JSON_NUMBER) {
        buffer_add_string(out, value->text);
    } else if (value->type == JSON_STRING) {
        json_write_string(out, value->text, value->size);
    } else {
        buffer_add_string(out, value->type == JSON_ARRAY ? "[" : "{");
        json_write_items(out, value);
        buffer_add_string(out, value->type == JSON_ARRAY ? "]" : "}");
    }
}
