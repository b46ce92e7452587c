// lexer.c: cuts a template into tokens, and drops the white space that jinja2 does with
// trim_blocks and lstrip_blocks. Every scan stops at the NUL after the source.
#include "chat/jinja/syntax.h"
#include "common/scan.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define FAULT(l, ...) jinja_fail((l)->j, INFER_ERROR_FORMAT, __VA_ARGS__)

static const char *here(const lexer *l) { return l->source.data + l->at; }
static bool is_sign(char c) { return c == '-' || c == '+'; }

static void pass_bytes(lexer *l, size_t size) {
    for (; size; size--) l->line += l->source.data[l->at++] == '\n';
}

static void emit(lexer *l, token_kind kind, size_t size) {
    l->kind = kind;
    l->spelling = str_slice(l->source, l->at, l->at + size);
    pass_bytes(l, size);
}

static void skip_space(lexer *l) {
    str rest = str_slice(l->source, l->at, l->source.size);
    pass_bytes(l, rest.size - str_strip(l->j, rest, NULL, STRIP_LEFT).size);
}

// ---- Between tags

// What follows a tag that ended with `sign` before its closer.
static void trim_after(lexer *l, char sign, bool is_block) {
    if (sign == '-') skip_space(l);
    if (!is_sign(sign) && is_block && *here(l) == '\n') pass_bytes(l, 1);
}

// Emits the text up to `tag`, less the white space that the tag takes with it.
static void emit_text(lexer *l, const char *tag) {
    emit(l, TOKEN_TEXT, (size_t)(tag - here(l)));
    str text = l->spelling;
    if (*tag && (tag[2] == '-' || (tag[2] != '+' && tag[1] != '{'))) {
        size_t kept = str_strip(l->j, text, NULL, STRIP_RIGHT).size, line = text.size;
        while (line > kept && text.data[line - 1] != '\n') line--;
        bool starts_line = text.data + line == l->source.data || (text.data + line)[-1] == '\n';
        text.size = tag[2] == '-' ? kept : starts_line ? line : text.size;
    }
    l->literal = value_string(text);
}

// The size of the {% word %} at `tag`, or 0 if it is another.
static size_t bare_tag_size(const char *tag, const char *word) {
    if (!string_starts(tag, "{%")) return 0;
    const char *at = tag + 2 + is_sign(tag[2]);
    at += strspn(at, " \t\n");
    if (!string_starts(at, word)) return 0;
    at += strlen(word);
    at += strspn(at, " \t\n");
    at += is_sign(*at);
    return string_starts(at, "%}") ? (size_t)(at + 2 - tag) : 0;
}

static void read_raw(lexer *l) {
    pass_bytes(l, bare_tag_size(here(l), "raw"));
    trim_after(l, here(l)[-3], false);
    const char *end = here(l);
    while (*end && !(*end == '{' && bare_tag_size(end, "endraw"))) end++;
    if (!*end) FAULT(l, "the raw block is not closed");
    emit_text(l, end);
    pass_bytes(l, bare_tag_size(end, "endraw"));
    trim_after(l, here(l)[-3], true);
}

static void skip_comment(lexer *l) {
    pass_bytes(l, 2 + is_sign(here(l)[2]));
    const char *start = here(l), *end = start;
    while (*end && (end[0] != '#' || end[1] != '}')) end++;
    if (!*end) {
        FAULT(l, "the comment is not closed");
        return;
    }
    pass_bytes(l, (size_t)(end + 2 - start));
    trim_after(l, (char)(end > start ? end[-1] : 0), true);
}

static void read_outside(lexer *l) {
    while (!l->j->failed && string_starts(here(l), "{#")) {
        skip_comment(l);
        l->j->line = l->line;
    }
    const char *tag = here(l);
    while (*tag && !(*tag == '{' && tag[1] && strchr("{%#", tag[1]))) tag++;
    if (tag > here(l)) {
        emit_text(l, tag);
    } else if (bare_tag_size(tag, "raw")) {
        read_raw(l);
    } else if (*tag) {
        l->closer = tag[1] == '{' ? "}}" : "%}";
        emit(l, TOKEN_SYMBOL, 2);
        pass_bytes(l, is_sign(*here(l)));
    }
}

// ---- Inside a tag

// Reads what follows a backslash, as Python does, and returns its size.
static size_t read_escape(lexer *l, const char *at, builder *text) {
    static const char names[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *named = *at ? strchr(names, *at) : NULL;
    size_t n_hex = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0, size = 0;
    char digits[9] = "";
    uint32_t code = '\\';
    if (*at == '\n') return 1;
    if (named) {
        code = (uint8_t)meanings[named - names];
        size = 1;
    } else if (n_hex) {
        while (size < n_hex && isxdigit((unsigned char)at[size + 1])) size++;
        code = (uint32_t)strtoul(memcpy(digits, at + 1, size), NULL, 16);
        if (size++ < n_hex || code > 0x10ffff || code >> 11 == 0x1b)
            FAULT(l, "'\\%c%s' names no character", *at, digits);
    } else {
        while (size < 3 && at[size] >= '0' && at[size] <= '7') size++;
        if (size) code = (uint32_t)strtoul(memcpy(digits, at, size), NULL, 8);
    }
    builder_add_code(l->j, text, code, ORIGIN_TEMPLATE);
    return size;
}

static void read_string(lexer *l) {
    const char *start = here(l), stops[] = {*start, '\\', 0};
    builder text = {0};
    size_t size = 1;
    while (!l->j->failed && start[size] != *start) {
        size_t plain = strcspn(start + size, stops);
        builder_add(l->j, &text, str_slice(l->source, l->at + size, l->at + size + plain));
        size += plain;
        if (!start[size]) FAULT(l, "the string is not closed");
        if (start[size] == '\\') size += 1 + read_escape(l, start + size + 1, &text);
    }
    l->literal = builder_value(&text);
    if (!l->j->failed) emit(l, TOKEN_LITERAL, size + 1);
}

static const char *after_digits(const char *at) {
    while (ascii_is_digit(*at) || (*at == '_' && ascii_is_digit(at[1]))) at++;
    return at;
}

// After a dot it is an index, so x.0.1 holds no fraction.
static void read_number(lexer *l) {
    const char *start = here(l), *whole = after_digits(start), *end = whole;
    if (start[-1] != '.') {
        if (*end == '.' && ascii_is_digit(end[1])) end = after_digits(end + 1);
        if ((*end | 0x20) == 'e' && ascii_is_digit(end[1 + is_sign(end[1])]))
            end = after_digits(end + 1 + is_sign(end[1]));
    }
    char digits[64] = "";
    for (size_t i = 0, size = 0; start + i < end && i < sizeof digits - 1; i++)
        if (start[i] != '_') digits[size++] = start[i];
    errno = 0;
    l->literal = end > whole ? value_real(real_read(digits, NULL))
                             : value_integer(strtoll(digits, NULL, 10));
    if ((errno && end == whole) || (size_t)(end - start) >= sizeof digits)
        jinja_fail(l->j, INFER_ERROR_UNSUPPORTED, "numbers beyond 64 bits are not supported");
    emit(l, TOKEN_LITERAL, (size_t)(end - start));
}

static void read_symbol(lexer *l) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    char first = *here(l);
    size_t size = strchr("+-*/%~<>=.,:|()[]{}", first) != NULL;
    for (size_t i = 0; i < LENGTH_OF(pairs); i++)
        if (string_starts(here(l), pairs[i])) size = 2;
    if (!size) {
        str rest = str_slice(l->source, l->at, l->source.size);
        str_next(rest, &size);
        FAULT(l, "unexpected '%.*s'", (int)size, rest.data);
    }
    l->n_brackets += (strchr("([{", first) != NULL) - (strchr(")]}", first) != NULL);
    emit(l, TOKEN_SYMBOL, size);
}

static void read_inside(lexer *l) {
    const char *at = here(l);
    bool is_block = *l->closer == '%', has_sign = *at == '-' || (*at == '+' && is_block);
    size_t name = 0;
    while (ascii_is_alphanumeric(at[name]) || at[name] == '_') name++;
    if (!l->n_brackets && string_starts(at + has_sign, l->closer)) {
        pass_bytes(l, has_sign);
        emit(l, TOKEN_SYMBOL, 2);
        trim_after(l, *at, is_block);
        l->closer = NULL;
    } else if (ascii_is_digit(*at)) {
        read_number(l);
    } else if (name) {
        emit(l, TOKEN_NAME, name);
    } else if (*at == '\'' || *at == '"') {
        read_string(l);
    } else if (*at) {
        read_symbol(l);
    }
}

void lexer_next(lexer *l) {
    l->kind = TOKEN_END;
    if (l->j->failed) return;
    if (l->closer) skip_space(l);
    l->j->line = l->line;
    if (l->closer)
        read_inside(l);
    else
        read_outside(l);
    if (l->j->failed) l->kind = TOKEN_END;
}
