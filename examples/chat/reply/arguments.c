// arguments.c: turns the arguments of a call into JSON as they arrive. It mends only mistakes
// that have one reading; at any other the call is abandoned, since a wrong guess would be run.
#include "chat/reply/state.h"
#include "common/schema.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

enum { MAX_UNTYPED_BYTES = 1 << 20 }; // a longer value that may be a string is one

// A key is held until it is known to be new, and nothing of a repeated member is written.
static void write_bytes(reply_parser *p, const char *text, size_t size) {
    if (p->place == IN_JSON && p->json.place == AT_COLON)
        buffer_add(&p->key, text, size);
    else if (!p->dropped_level)
        reply_emit(p, REPLY_ARGUMENTS, text, size);
}

static void write_json(reply_parser *p, const char *text) { write_bytes(p, text, strlen(text)); }

static void write_escaped(reply_parser *p, const char *text, size_t size) {
    static const char specials[] = "\"\\\n\r\t", names[] = "\"\\nrt";
    for (const char *c = text; c < text + size; c++) {
        char written[8] = {reply_plain(c)};
        if (is_one_of(*c, specials))
            snprintf(written, sizeof written, "\\%c", names[strchr(specials, *c) - specials]);
        else if ((unsigned char)*c < ' ')
            snprintf(written, sizeof written, "\\u%04x", (unsigned char)*c);
        write_json(p, written);
    }
}

// The first value of a key may have been sent already, so it is the later ones that are dropped.
static void take_key(reply_parser *p, size_t object, const char *key, size_t size) {
    if (key_set_has(&p->keys, object, key, size) && !p->dropped_level)
        p->dropped_level = p->json.depth + 1;
    key_set_add(&p->keys, object, key, size);
}

static void end_member(reply_parser *p) {
    if (p->dropped_level == p->json.depth + 1) p->dropped_level = 0;
}

// Writes text as the JSON value that it spells if that has one of the types, or else as a string.
static void write_typed(reply_parser *p, const char *text, size_t size, unsigned types) {
    static const char *const python[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    const char *start = text, *end = text + size;
    while (start < end && is_one_of(*start, WHITESPACE)) start++;
    while (start < end && is_one_of(end[-1], WHITESPACE)) end--;
    size_t length = (size_t)(end - start);
    for (size_t i = 0; i < LENGTH_OF(python); i++)
        if (length == strlen(python[i][0]) && memcmp(start, python[i][0], length) == 0)
            start = python[i][1]; // of the same length

    infer_error error = {0};
    json *value = types && !bom_size(start, length)
                      ? json_parse_in(p->options.heap, start, length, &error)
                      : NULL;
    if (error.code == INFER_ERROR_MEMORY) p->value.failed = true;
    if (value && (schema_type_of(value) & types)) {
        write_bytes(p, start, length);
    } else {
        write_json(p, "\"");
        write_escaped(p, text, size);
        write_json(p, "\"");
    }
    json_free(value);
}

// ---- JSON, also as Python and Gemma write it

#define PUNCTUATION ",:{}[]<\"" MARKER_TOKEN

static void begin_json(reply_parser *p) {
    p->place = IN_JSON;
    p->json.place = AT_VALUE;
}

// What closes the innermost container, or 0. Python's keyword arguments are an object that ends in
// ).
static char json_closer(const reply_parser *p) {
    return (char)(p->json.depth ? p->json.closers[p->json.depth - 1] : 0);
}

static void write_comma(reply_parser *p) {
    if (p->json.owes_comma) write_json(p, ",");
    p->json.owes_comma = false;
}

static void begin_item(reply_parser *p) {
    if (p->json.place != AT_KEY) write_comma(p);
    p->json.place = p->json.place == AT_KEY ? AT_COLON : AT_COMMA;
    p->key.size = 0;
    p->tags = (value_tags){0};
}

static void read_colon(reply_parser *p) {
    json *key =
        p->key.failed ? NULL : json_parse_in(p->options.heap, p->key.data, p->key.size, NULL);
    if (!key) { // what was written is a valid string, so only memory can have failed
        p->key.failed = true;
        return;
    }
    take_key(p, p->json.objects[p->json.depth - 1], key->text, key->size);
    json_free(key);
    p->json.place = AT_VALUE;
    write_comma(p);
    write_bytes(p, p->key.data, p->key.size);
    write_json(p, ":");
    p->at++;
}

static void expect_item(reply_parser *p) {
    p->json.place = json_closer(p) == ']' ? AT_VALUE : AT_KEY;
}

// The size of the valid escape at the backslash, or 0.
static size_t escape_size(reply_parser *p) {
    size_t left = (size_t)(p->scan.end - p->at), size = left > 1 && p->at[1] == 'u' ? 6 : 2;
    for (size_t i = 1; i < size; i++) {
        p->is_waiting = i == left && !p->scan.is_final;
        if (i == left) return 0;
        if (i == 1 ? !is_one_of(p->at[i], "\"\\/bfnrtu") : !isxdigit((unsigned char)p->at[i]))
            return 0;
    }
    return size;
}

// Whether what may follow a string comes at `at`. Code in a string often has a quote before a ), so
// that counts only if the call can end there.
static bool may_end_string(reply_parser *p, const char *at) {
    const char *sequels = ",:}]";
    if (!reply_see(p, &at, "~")) return false;
    if (json_closer(p) == ')' && p->json.place == AT_COLON)
        sequels = "=";
    else if (json_closer(p) == ')')
        sequels = reply_see(p, &at, MARKER_CLOSE_ROUND "~") ? ",]<" MARKER_TOKEN : ",";
    if (p->is_waiting) return false;
    return at == p->scan.end || is_one_of(*at, sequels) || is_one_of(*at, WHITESPACE);
}

// A quote ends a string only if what may follow a string does. Quote markers have no escapes, so
// those of a call that the string holds are taken in pairs.
static bool read_closing_quote(reply_parser *p) {
    const char *at = p->at;
    if (!reply_see(p, &at, p->json.quote)) return false;
    if (may_end_string(p, at) && !p->tags.is_inner_string) {
        p->at = at;
        return true;
    }
    if (p->is_waiting) return false;
    p->tags.is_inner_string =
        !p->tags.is_inner_string && p->tags.depth.calls && p->json.quote == p->dialect->quote;
    return false;
}

// Whether a quote marker at `at` opens a string, though the one before it was never closed.
static bool see_second_opening(reply_parser *p, const char *at) {
    if (p->json.quote != p->dialect->quote || p->tags.depth.calls) return false;
    return reply_see(p, &at, p->json.quote) && !may_end_string(p, at) && !p->is_waiting;
}

// Whether the next argument begins at p->at, in a string that lacks its closing quote marker.
static bool see_next_argument(reply_parser *p) {
    bool is_argument = p->json.depth == 1 && p->json.place == AT_COMMA;
    if (*p->at != ',' || !is_argument || p->json.quote != p->dialect->quote) return false;
    const char *start = p->at;
    if (!reply_see(p, &start, ",~")) return false;
    const char *end = start;
    while (end < p->scan.end && end - start < MARKER_MAX_RUN && marker_is_word(end, 1)) end++;
    char key[MARKER_MAX_RUN + 1] = {0};
    memcpy(key, start, (size_t)(end - start));
    return reply_see(p, &end, ":~") && *key && see_second_opening(p, end) &&
           value_is_expected(p, p->json.objects[0], key);
}

static void step_string(reply_parser *p) {
    value_count_calls(p);
    if (see_next_argument(p) || read_closing_quote(p)) {
        write_json(p, "\"");
        p->json.quote = NULL;
        return;
    }
    // Any other string that opens here may be the next item, or an example within this one.
    if (is_one_of(p->at[-1], ":,[") && see_second_opening(p, p->at)) {
        reply_abandon_call(p);
        return;
    }
    bool is_escape = *p->at == '\\' && p->json.quote != p->dialect->quote;
    size_t size = is_escape ? escape_size(p) : 0;
    if (p->is_waiting) return;
    if (size) {
        write_bytes(p, p->at, size);
        p->at += size;
        return;
    }
    if (is_escape && p->at + 1 < p->scan.end && p->at[1] == *p->json.quote) p->at++;
    write_escaped(p, p->at++, 1);
}

// A number, a word such as true, or a key or a string without its quotes.
static bool read_word(reply_parser *p) {
    bool is_key = p->json.place == AT_KEY;
    const char *end = p->at, *stops = is_key ? "\n=" PUNCTUATION : WHITESPACE PUNCTUATION;
    const char *brackets = p->dialect->arguments == STYLE_PYTHON ? "()" : "";
    for (; end < p->scan.end && !is_one_of(*end, stops) && !is_one_of(*end, brackets); end++)
        if (end - p->at == MARKER_MAX_RUN) return false;
    p->is_waiting = end == p->scan.end && !p->scan.is_final;
    if (p->is_waiting || end == p->at) return false;
    while (is_one_of(end[-1], WHITESPACE)) end--;
    begin_item(p);
    write_typed(p, p->at, (size_t)(end - p->at), is_key ? 0 : TYPE_ANY);
    p->at = end;
    return true;
}

static bool read_item(reply_parser *p) {
    const bool is_python = p->dialect->arguments == STYLE_PYTHON;
    const char *quotes[] = {is_python ? "\"\"\"" : NULL, is_python ? "'''" : NULL, "\"", "'",
                            p->dialect->quote};
    for (size_t i = 0; i < LENGTH_OF(quotes); i++) {
        if (!reply_see(p, &p->at, quotes[i])) continue;
        begin_item(p);
        write_json(p, "\"");
        p->json.quote = quotes[i];
        return true;
    }
    if (p->is_waiting) return false;
    const char *openers = is_python && !p->json.depth ? "(" : "{[";
    if (p->json.place == AT_KEY || !is_one_of(*p->at, openers)) return read_word(p);
    if (p->json.depth == (int)sizeof p->json.closers) return false;
    begin_item(p);
    p->json.objects[p->json.depth] = ++p->n_objects;
    p->json.closers[p->json.depth++] = (char)(*p->at == '(' ? ')' : *p->at == '{' ? '}' : ']');
    write_json(p, *p->at++ == '[' ? "[" : "{");
    expect_item(p);
    return true;
}

static void close_container(reply_parser *p) {
    end_member(p);
    write_json(p, *p->at++ == ']' ? "]" : "}");
    p->json.owes_comma = false;
    p->json.place = AT_COMMA;
    if (--p->json.depth) return;
    p->tags = (value_tags){.start = reply_offset(p, p->at)};
    if (p->has_tags)
        p->place = AFTER_JSON_VALUE;
    else
        reply_end_call(p);
}

static void step_json(reply_parser *p) {
    char c = *p->at;
    json_place place = p->json.place;
    bool may_close = place == AT_COMMA || place == (c == ']' ? AT_VALUE : AT_KEY);
    if (p->json.quote) {
        step_string(p);
    } else if (is_one_of(c, WHITESPACE)) {
        p->at++;
    } else if (may_close && p->json.depth && c == json_closer(p)) {
        close_container(p);
    } else if (place == AT_COLON && is_one_of(c, ":=")) {
        read_colon(p);
    } else if (place == AT_COMMA && c == ',') {
        end_member(p);
        p->at++;
        p->json.owes_comma = true;
        expect_item(p);
    } else if (place == AT_COLON || place == AT_COMMA || (!read_item(p) && !p->is_waiting)) {
        reply_abandon_call(p);
    }
}

// ---- Tags, whose values have neither types nor escapes

// The types of the member that opens at p->at. A tag that says whether it is a string picks among
// those of the schema. If it says JSON, then null and a quoted string are JSON in any case.
static unsigned read_member_types(reply_parser *p, const char *key) {
    unsigned types = schema_member_types(p->schema, key);
    const char *at = p->at;
    if (reply_see(p, &at, p->dialect->string_key_open))
        return types & TYPE_STRING ? TYPE_STRING : types;
    bool is_json = reply_see(p, &at, p->dialect->json_key_open) &&
                   (types != TYPE_STRING || reply_see(p, &at, "(\";null)"));
    return is_json ? TYPE_ANY & ~(unsigned)TYPE_STRING : types;
}

static void step_before_key(reply_parser *p) {
    const char *at = p->at;
    if (is_one_of(*at, WHITESPACE)) {
        p->at++;
    } else if (reply_see(p, &at, p->dialect->key_open)) {
        char *key = p->member_key;
        memcpy(key, p->scan.name, p->scan.name_size);
        key[p->scan.name_size] = '\0';
        p->types = read_member_types(p, key);
        if (p->is_waiting) return;
        take_key(p, p->tagged_object, key, strlen(key));
        if (p->n_members) write_json(p, ",");
        write_typed(p, key, strlen(key), 0);
        write_json(p, ":");
        p->n_members++;
        p->value.size = 0;
        p->tags = (value_tags){.start = reply_offset(p, at)};
        p->place = IN_UNTYPED_VALUE;
        p->at = at;
    } else if (reply_see(p, &at, p->dialect->call_close)) {
        write_json(p, "}");
        reply_end_call(p);
    } else if (!p->is_waiting) {
        reply_abandon_call(p);
    }
}

// A tentative value that holds the start of a call is half a draft, and what closes it is the end
// of that other call.
static void end_value(reply_parser *p) {
    end_member(p);
    if (p->tentative.is_open && p->tags.depth.calls) reply_abandon_call(p);
}

// The types other than string that a value with this first character could have.
static unsigned types_begun_by(char c) {
    if (is_one_of(c, "-" DIGITS)) return TYPE_INTEGER | TYPE_FRACTION;
    if (is_one_of(c, "tTfF")) return TYPE_BOOLEAN;
    if (is_one_of(c, "nN")) return TYPE_NULL;
    return c == '[' ? TYPE_ARRAY : c == '{' ? TYPE_OBJECT : 0;
}

// Holds a value back only while it could still be either a string or something else.
static void step_untyped_value(reply_parser *p) {
    bool may_be_string = p->types & TYPE_STRING;
    unsigned others = may_be_string ? p->types & ~(unsigned)TYPE_STRING : TYPE_ANY;
    buffer_add(&p->value, "", 0);
    if (p->value.failed) return;
    value_verdict verdict = value_end_read(p);
    if (verdict == VALUE_ENDS) {
        write_typed(p, p->value.data, p->value.size, others);
        end_value(p);
    }
    if (verdict != VALUE_GOES_ON) return;
    size_t n_blanks = 0;
    while (n_blanks < MARKER_MAX_RUN && is_one_of(p->value.data[n_blanks], WHITESPACE)) n_blanks++;
    char first = *(n_blanks < p->value.size ? p->value.data + n_blanks : p->at);
    unsigned begun = types_begun_by(first) & others;
    bool is_container = begun & (TYPE_ARRAY | TYPE_OBJECT);
    bool is_open =
        begun || (others && is_one_of(first, WHITESPACE)) || (!may_be_string && first == '"');
    size_t max_size = is_container || first == '"' ? MAX_UNTYPED_BYTES : MARKER_MAX_RUN;
    if (is_container && !may_be_string) {
        begin_json(p);
    } else if (is_open && p->value.size < max_size) {
        buffer_add(&p->value, &(char){reply_plain(p->at++)}, 1);
    } else {
        write_json(p, "\"");
        write_escaped(p, p->value.data, p->value.size);
        p->place = IN_STRING_VALUE;
    }
}

static void step_string_value(reply_parser *p) {
    value_verdict verdict = value_end_read(p);
    if (verdict == VALUE_ENDS) {
        write_json(p, "\"");
        end_value(p);
    } else if (verdict == VALUE_GOES_ON) {
        write_escaped(p, p->at++, 1);
    }
}

static void step_after_json_value(reply_parser *p) {
    value_verdict verdict = value_end_read(p);
    if (verdict == VALUE_ENDS)
        end_value(p);
    else if (verdict == VALUE_GOES_ON && is_one_of(*p->at, WHITESPACE))
        p->at++;
    else if (verdict == VALUE_GOES_ON)
        reply_abandon_call(p);
}

// ---- Either

void arguments_begin(reply_parser *p) {
    memset(&p->json, 0, sizeof p->json); // a tentative call may have ended anywhere
    p->dropped_level = 0;
    p->call_start = reply_offset(p, p->at);
    p->has_tags = p->dialect->arguments == STYLE_TAGS && *p->at != '{';
    if (p->has_tags) {
        write_json(p, "{");
        p->n_members = 0;
        p->tagged_object = ++p->n_objects;
        p->place = BEFORE_KEY;
    } else if (*p->at == '{' || p->dialect->arguments == STYLE_PYTHON) {
        begin_json(p);
    } else {
        write_json(p, "{}");
        reply_end_call(p);
    }
}

void arguments_step(reply_parser *p) {
    switch (p->place) {
    case BEFORE_KEY: step_before_key(p); break;
    case IN_UNTYPED_VALUE: step_untyped_value(p); break;
    case IN_STRING_VALUE: step_string_value(p); break;
    case AFTER_JSON_VALUE: step_after_json_value(p); break;
    default: step_json(p);
    }
}
