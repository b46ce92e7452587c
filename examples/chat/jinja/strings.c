// strings.c: the filters and methods of strings. A filter takes any value as its text.
#include "chat/jinja/builtins.h"
#include "chat/jinja/case_table.h"
#include "common/scan.h"

#include <stdlib.h>
#include <string.h>

static str text_of(const call *c) { return value_text(c->j, c->self); }

static size_t limit_of(const call *c, value count) {
    int64_t limit = is_given(count) ? value_as_integer(c->j, count) : -1;
    return limit < 0 ? SIZE_MAX : (size_t)limit;
}

// ---- Case

static int compare_with_run(const void *code, const void *run) {
    const uint32_t sought = *(const uint32_t *)code;
    const case_run *r = run;
    return (sought > r->last) - (sought < r->first);
}

static uint32_t with_case(uint32_t code, bool upper) {
    if (code < 0x80)
        return !ascii_is_letter((int)code) ? code : upper ? code & ~0x20U : code | 0x20;
    const case_run *runs = upper ? runs_to_upper : runs_to_lower;
    const size_t n_runs = upper ? LENGTH_OF(runs_to_upper) : LENGTH_OF(runs_to_lower);
    const case_run *r = bsearch(&code, runs, n_runs, sizeof *runs, compare_with_run);
    return r && (code - r->first) % r->stride == 0 ? code + (uint32_t)r->shift : code;
}

value str_change_case(jinja *j, str s, letter_case wanted) {
    builder b = {0};
    bool in_word = false;
    for (size_t at = 0, start = 0; at < s.size && !j->failed; start = at) {
        uint32_t code = str_next(s, &at);
        uint32_t upper = with_case(code, true), lower = with_case(code, false);
        bool is_upper = wanted == CASE_UPPER || (wanted != CASE_LOWER && !in_word);
        bool is_whole = s.origins && s.origins[start] == s.origins[at - 1];
        builder_add_code(j, &b, is_upper ? upper : lower,
                         is_whole ? (byte_origin)s.origins[start] : ORIGIN_REQUEST);
        if (wanted == CASE_WORDS)
            in_word = !is_white_space(code) && !(code && code < 0x80 && strchr("-({[<", (int)code));
        else
            in_word = wanted == CASE_CAPITAL || upper != lower;
    }
    return builder_value(&b);
}

static value change_case(const call *c) { return str_change_case(c->j, text_of(c), c->variant); }

// ---- Searching

enum { FROM_LEFT, FROM_RIGHT };

static size_t find_last(jinja *j, str s, str part) {
    for (size_t end = s.size + 1; end-- > part.size && jinja_spend(j, 1 + part.size / 64);)
        if (memcmp(s.data + end - part.size, part.data, part.size) == 0 &&
            !str_only_quotes(j, s, end - part.size, part))
            return end - part.size;
    return SIZE_MAX;
}

static value find(const call *c) {
    str s = text_of(c), part = value_as_str(c->j, c->at[0]);
    size_t at = c->variant == FROM_RIGHT ? find_last(c->j, s, part) : str_find(c->j, s, part, 0);
    if (at == SIZE_MAX) return value_integer(-1);
    return value_integer((int64_t)value_length(c->j, value_string(str_slice(s, 0, at))));
}

static value count_parts(const call *c) {
    str s = text_of(c), part = value_as_str(c->j, c->at[0]);
    if (!part.size) return value_integer((int64_t)value_length(c->j, c->self) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = str_find(c->j, s, part, at)) != SIZE_MAX; at += part.size) count++;
    return value_integer(count);
}

static bool has_affix(const call *c, value affix) {
    str s = text_of(c), part = value_as_str(c->j, affix);
    if (part.size > s.size) return false;
    size_t start = c->variant == FROM_RIGHT ? s.size - part.size : 0;
    return value_equal(c->j, value_string(str_slice(s, start, start + part.size)), affix) &&
           !str_only_quotes(c->j, s, start, part);
}

static value has_any_affix(const call *c) {
    if (c->at[0].type != VALUE_TUPLE) return value_boolean(has_affix(c, c->at[0]));
    for (size_t i = 0; i < c->at[0].list->count && jinja_spend(c->j, 1); i++)
        if (has_affix(c, list_at(c->at[0].list, i))) return value_boolean(true);
    return value_boolean(false);
}

// ---- Cutting

static value remove_affix(const call *c) {
    str s = text_of(c);
    size_t size = has_affix(c, c->at[0]) ? c->at[0].text.size : 0;
    return value_string(c->variant == FROM_RIGHT ? str_slice(s, 0, s.size - size)
                                                 : str_slice(s, size, s.size));
}

static value strip(const call *c) {
    str characters = is_given(c->at[0]) ? value_as_str(c->j, c->at[0]) : (str){0};
    return value_string(
        str_strip(c->j, text_of(c), characters.data ? &characters : NULL, c->variant));
}

static list split_words(jinja *j, str s, size_t most) {
    list words = {0};
    while (!j->failed && (s = str_strip(j, s, NULL, STRIP_LEFT)).size) {
        size_t end = words.count == most ? s.size : 0;
        for (size_t at = end; at < s.size && !is_white_space(str_next(s, &at));) end = at;
        jinja_spend(j, end / 8);
        list_add(j, &words, value_string(str_slice(s, 0, end)));
        s = str_slice(s, end, s.size);
    }
    return words;
}

static value split(const call *c) {
    jinja *j = c->j;
    str s = text_of(c);
    size_t most = limit_of(c, c->at[1]);
    bool from_right = c->variant == FROM_RIGHT;
    if (!is_given(c->at[0]) && from_right && most != SIZE_MAX)
        return jinja_fail(j, INFER_ERROR_UNSUPPORTED, "rsplit is supported only with a separator");
    if (!is_given(c->at[0])) return value_container(j, VALUE_LIST, split_words(j, s, most));
    str mark = value_as_str(j, c->at[0]);
    if (!mark.size) return JINJA_WRONG(j, "cannot split at an empty string");
    list parts = {0};
    while (parts.count < most) {
        size_t at = from_right ? find_last(j, s, mark) : str_find(j, s, mark, 0);
        if (at == SIZE_MAX) break;
        str before = str_slice(s, 0, at), after = str_slice(s, at + mark.size, s.size);
        list_add(j, &parts, value_string(from_right ? after : before));
        s = from_right ? before : after;
    }
    list_add(j, &parts, value_string(s));
    return value_slice(j, value_container(j, VALUE_LIST, parts), VALUE_OF_NONE, VALUE_OF_NONE,
                       value_integer(from_right ? -1 : 1));
}

static bool ends_line(uint32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

static list lines_of(jinja *j, str s) {
    list lines = {0};
    size_t start = 0;
    jinja_spend(j, s.size / 8);
    for (size_t at = 0, end = 0; at < s.size && !j->failed; end = at) {
        uint32_t code = str_next(s, &at);
        if (!ends_line(code)) continue;
        at += code == '\r' && at < s.size && s.data[at] == '\n';
        list_add(j, &lines, value_string(str_slice(s, start, end)));
        start = at;
    }
    if (start < s.size) list_add(j, &lines, value_string(str_slice(s, start, s.size)));
    return lines;
}

static value split_lines(const call *c) {
    return value_container(c->j, VALUE_LIST, lines_of(c->j, text_of(c)));
}

// ---- Rewriting

static value replace(const call *c) {
    jinja *j = c->j;
    str s = text_of(c), old = value_text(j, c->at[0]), fresh = value_text(j, c->at[1]);
    builder b = {0};
    size_t done = 0, at = 0;
    for (size_t left = limit_of(c, c->at[2]); left; left--) {
        at = str_find(j, s, old, at);
        if (at == SIZE_MAX) break;
        builder_add(j, &b, str_slice(s, done, at));
        builder_add(j, &b, fresh);
        done = at += old.size;
        if (at == s.size && !old.size) break;
        if (!old.size) str_next(s, &at);
    }
    builder_add(j, &b, str_slice(s, done, s.size));
    return builder_value(&b);
}

static value indent(const call *c) {
    jinja *j = c->j;
    value width = is_given(c->at[0]) ? c->at[0] : value_integer(4);
    if (width.type != VALUE_STRING)
        width = value_operate(j, OP_MULTIPLY, value_string(str_of(" ")), width);
    str margin = value_as_str(j, width);
    list lines = lines_of(j, str_join(j, value_as_str(j, c->self), str_of("\n")));
    builder b = {0};
    for (size_t i = 0; i < lines.count; i++) {
        str line = lines.items[i].text;
        if (i) builder_add(j, &b, str_of("\n"));
        if (i ? line.size || value_truth(c->at[2]) : value_truth(c->at[1]))
            builder_add(j, &b, margin);
        builder_add(j, &b, line);
    }
    return builder_value(&b);
}

// ---- Formatting, without widths or precisions

static value refuse_format(jinja *j, str rest) {
    return jinja_fail(j, INFER_ERROR_UNSUPPORTED, "the format at '%.*s' is not supported",
                      STR_ARGS(rest));
}

value str_percent(jinja *j, str pattern, value operand) {
    list operands = operand.type == VALUE_TUPLE ? *operand.list : (list){&operand, .count = 1};
    builder b = {0};
    size_t n_used = 0;
    for (size_t at; (at = str_find(j, pattern, str_of("%"), 0)) != SIZE_MAX;) {
        int letter = at + 1 < pattern.size ? pattern.data[at + 1] : 0;
        if (letter != '%' && letter != 's' && letter != 'd')
            return refuse_format(j, str_slice(pattern, at, pattern.size));
        builder_add(j, &b, str_slice(pattern, 0, at + (letter == '%')));
        pattern = str_slice(pattern, at + 2, pattern.size);
        if (letter == '%' || n_used++ >= operands.count) continue;
        value v = list_at(&operands, n_used - 1);
        builder_add(j, &b,
                    value_text(j, letter == 'd' ? value_integer(value_as_integer(j, v)) : v));
    }
    if (n_used != operands.count)
        return JINJA_WRONG(j, "the format takes %zu values, not %zu", n_used, operands.count);
    builder_add(j, &b, pattern);
    return builder_value(&b);
}

static value format_percent(const call *c) {
    return str_percent(c->j, text_of(c), value_container(c->j, VALUE_TUPLE, c->rest.positional));
}

static const value *find_field(const call *c, str field, size_t *n_unnamed) {
    bool is_digit = field.size == 1 && *field.data >= '0' && *field.data <= '9';
    if (field.size && !is_digit) return dict_find(c->j, &c->rest.named, value_string(field));
    size_t index = is_digit ? (size_t)(*field.data - '0') : (*n_unnamed)++;
    return index < c->rest.positional.count ? &c->rest.positional.items[index] : NULL;
}

static value format_braces(const call *c) {
    jinja *j = c->j;
    str s = text_of(c);
    builder b = {0};
    for (size_t at = 0, n_unnamed = 0; at < s.size && !j->failed; at++) {
        char byte = s.data[at];
        bool is_brace = byte == '{' || byte == '}';
        if (!is_brace || (at + 1 < s.size && s.data[at + 1] == byte)) {
            builder_add(j, &b, str_slice(s, at, at + 1));
            at += is_brace;
            continue;
        }
        size_t end = byte == '{' ? str_find(j, s, str_of("}"), at) : SIZE_MAX;
        const value *v =
            end == SIZE_MAX ? NULL : find_field(c, str_slice(s, at + 1, end), &n_unnamed);
        if (!v) return refuse_format(j, str_slice(s, at, s.size));
        builder_add(j, &b, value_text(j, *v));
        at = end;
    }
    return builder_value(&b);
}

static const builtin string_builtin_table[] = {
    {"lower", change_case, "", AS_FILTER | OF_STRING, CASE_LOWER},
    {"upper", change_case, "", AS_FILTER | OF_STRING, CASE_UPPER},
    {"capitalize", change_case, "", AS_FILTER | OF_STRING, CASE_CAPITAL},
    {"title", change_case, "", AS_FILTER, CASE_WORDS},
    {"title", change_case, "", OF_STRING, CASE_TITLE},
    {"find", find, "sub", OF_STRING, FROM_LEFT},
    {"rfind", find, "sub", OF_STRING, FROM_RIGHT},
    {"count", count_parts, "sub", OF_STRING, 0},
    {"startswith", has_any_affix, "prefix", OF_STRING, FROM_LEFT},
    {"endswith", has_any_affix, "suffix", OF_STRING, FROM_RIGHT},
    {"removeprefix", remove_affix, "prefix", OF_STRING, FROM_LEFT},
    {"removesuffix", remove_affix, "suffix", OF_STRING, FROM_RIGHT},
    {"trim", strip, "chars", AS_FILTER, STRIP_BOTH},
    {"strip", strip, "chars", OF_STRING, STRIP_BOTH},
    {"lstrip", strip, "chars", OF_STRING, STRIP_LEFT},
    {"rstrip", strip, "chars", OF_STRING, STRIP_RIGHT},
    {"split", split, "sep maxsplit", OF_STRING, FROM_LEFT},
    {"rsplit", split, "sep maxsplit", OF_STRING, FROM_RIGHT},
    {"splitlines", split_lines, "", OF_STRING, 0},
    {"replace", replace, "old new count", AS_FILTER | OF_STRING, 0},
    {"indent", indent, "width first blank", AS_FILTER, 0},
    {"format", format_percent, NULL, AS_FILTER, 0},
    {"format", format_braces, NULL, OF_STRING, 0},
    {0},
};

const builtin *string_builtins(void) { return string_builtin_table; }
