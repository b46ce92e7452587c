// print.c: writes values as Python's str and json.dumps do.
#include "chat/jinja/value.h"
#include "common/scan.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct printer {
    jinja *j;
    builder out;
    const json_style *style;
    bool is_json;
    size_t level;
} printer;

static void put(printer *p, const char *text) { builder_add(p->j, &p->out, str_of(text)); }

// The fewest digits that read back as the same number.
static void print_real(printer *p, double real) {
    if (!isfinite(real)) {
        if (real < 0) put(p, "-");
        put(p, isnan(real) ? (p->is_json ? "NaN" : "nan") : (p->is_json ? "Infinity" : "inf"));
        return;
    }
    char text[48];
    int precision = -1;
    do {
        snprintf(text, sizeof text, "%.*e", ++precision, real);
        real_mend_point(text);
    } while (precision < 16 && real_read(text, NULL) != real);
    jinja_spend(p->j, 20 * (size_t)(precision + 1));
    int exponent = (int)strtol(text + strcspn(text, "e") + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", precision > exponent ? precision - exponent : 1, real);
    real_mend_point(text);
    put(p, text);
}

// Python also escapes the code points that are not assigned.
static bool is_printable(uint32_t code) {
    static const uint32_t hidden[][2] = {
        {0, 0x1f},        {0x7f, 0xa0},     {0xad, 0xad},       {0x600, 0x605},
        {0x61c, 0x61c},   {0x1680, 0x1680}, {0x180e, 0x180e},   {0x2000, 0x200f},
        {0x2028, 0x202f}, {0x205f, 0x206f}, {0x3000, 0x3000},   {0xd800, 0xf8ff},
        {0xfeff, 0xfeff}, {0xfff0, 0xfffb}, {0xe0000, 0xe00ff}, {0xe01f0, 0x10ffff},
    };
    for (size_t i = 0; i < LENGTH_OF(hidden) && code >= hidden[i][0]; i++)
        if (code <= hidden[i][1]) return false;
    return true;
}

static void print_escape(printer *p, uint32_t code) {
    const char *named = p->is_json ? "\"\\\n\r\t\b\f" : "'\\\n\r\t";
    const char *found = code && code < 0x80 ? strchr(named, (int)code) : NULL;
    char text[24];
    if (found)
        snprintf(text, sizeof text, "\\%c", found == named ? *named : " \\nrtbf"[found - named]);
    else if (code <= 0xffff)
        snprintf(text, sizeof text, code <= 0xff && !p->is_json ? "\\x%02x" : "\\u%04x", code);
    else if (p->is_json)
        snprintf(text, sizeof text, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + code % 1024);
    else
        snprintf(text, sizeof text, "\\U%08x", code);
    put(p, text);
}

static void print_quoted(printer *p, str s) {
    if (!jinja_spend(p->j, s.size / 4)) return;
    bool is_double = p->is_json || (memchr(s.data, '\'', s.size) && !memchr(s.data, '"', s.size));
    const char *quote = is_double ? "\"" : "'";
    put(p, quote);
    size_t done = 0;
    for (size_t at = 0; at < s.size && !p->j->failed;) {
        size_t start = at;
        uint32_t code = str_next(s, &at);
        bool is_plain =
            p->is_json ? code >= ' ' && (code < 0x7f || !p->style->ascii) : is_printable(code);
        if (is_plain && code != '\\' && code != (uint32_t)*quote) continue;
        builder_add(p->j, &p->out, str_slice(s, done, start));
        print_escape(p, code);
        done = at;
    }
    builder_add(p->j, &p->out, str_slice(s, done, s.size));
    put(p, quote);
}

static void print_value(printer *p, value v);

static void start_line(printer *p) {
    if (!p->style->indent) return;
    put(p, "\n");
    for (size_t i = 0; i < p->level; i++) builder_add(p->j, &p->out, *p->style->indent);
    jinja_spend(p->j, p->level);
}

static void print_key(printer *p, value key) {
    bool needs_quotes = p->is_json && key.type != VALUE_STRING;
    if (needs_quotes && key.type > VALUE_STRING) jinja_refuse(p->j, "make a JSON key of", key);
    if (needs_quotes) put(p, "\"");
    print_value(p, key);
    if (needs_quotes) put(p, "\"");
    builder_add(p->j, &p->out, p->style->colon);
}

static void print_container(printer *p, value v) {
    bool is_dict = v.type == VALUE_DICT, is_tuple = v.type == VALUE_TUPLE && !p->is_json;
    list items = is_dict && p->style->sorted ? dict_sorted(p->j, v.list, false) : *v.list;
    put(p, is_dict ? "{" : is_tuple ? "(" : "[");
    p->level++;
    for (size_t i = 0; i < items.count && !p->j->failed; i++) {
        if (i) builder_add(p->j, &p->out, p->style->comma);
        start_line(p);
        if (is_dict) print_key(p, list_at(&items, i++));
        print_value(p, list_at(&items, i));
    }
    p->level--;
    if (items.count) start_line(p);
    put(p, is_dict ? "}" : !is_tuple ? "]" : items.count == 1 ? ",)" : ")");
}

static void print_value(printer *p, value v) {
    static const char *const words[][3] = {{"False", "True", "None"}, {"false", "true", "null"}};
    if (!jinja_enter(p->j)) return;
    char digits[24];
    switch (v.type) {
    case VALUE_NONE: put(p, words[p->is_json][2]); break;
    case VALUE_BOOLEAN: put(p, words[p->is_json][v.integer]); break;
    case VALUE_INTEGER:
        snprintf(digits, sizeof digits, "%" PRId64, v.integer);
        put(p, digits);
        break;
    case VALUE_REAL: v.digits ? put(p, v.digits) : print_real(p, v.real); break;
    case VALUE_STRING: print_quoted(p, v.text); break;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT: print_container(p, v); break;
    default:
        if (v.type == VALUE_UNDEFINED && !p->is_json)
            put(p, "Undefined");
        else
            jinja_refuse(p->j, "print", v);
    }
    jinja_leave(p->j);
}

str value_text(jinja *j, value v) {
    if (v.type == VALUE_STRING) return v.text;
    json_style style = {.comma = str_of(", "), .colon = str_of(": ")};
    printer p = {.j = j, .style = &style};
    if (v.type != VALUE_UNDEFINED) print_value(&p, v);
    return builder_value(&p.out).text;
}

value value_to_json(jinja *j, value v, const json_style *style) {
    printer p = {.j = j, .style = style, .is_json = true};
    print_value(&p, v);
    return builder_value(&p.out);
}
