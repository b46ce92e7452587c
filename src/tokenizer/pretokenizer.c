// pretokenizer.c: each model's splitting regex as a list of rules, one for each alternative. The
// first rule that matches wins. No rule backtracks, so each character is read a few times at most.
// The comment on each matcher gives the regex that it stands for.
#include "tokenizer/pretokenizer.h"

#include "tokenizer/unicode.h"

typedef struct pretokenizer_rule {
    size_t (*match)(const struct pretokenizer_rule *rule, text rest); // the bytes matched, or 0
    unsigned lead, body, tail;                                        // masks of UNICODE_ classes
    size_t max_length; // the most characters of `body`; 0: any number
    bool any_case;
} pretokenizer_rule;

// Returns the end of the run of characters of these classes that starts at `at`.
static size_t pretokenizer_skip(text t, size_t at, unsigned classes, size_t max_length) {
    for (size_t count = 0; classes && (!max_length || count < max_length); count++) {
        unicode_char c = unicode_at(t, at);
        if (!(c.class_bit & classes)) break;
        at += c.size;
    }
    return at;
}

// lead? body{1,max_length} tail*
static size_t pretokenizer_run(const pretokenizer_rule *rule, text rest) {
    unicode_char first = unicode_at(rest, 0);
    if (!(first.class_bit & (rule->lead | rule->body))) return 0;
    size_t start = first.class_bit & rule->body ? 0 : first.size;
    size_t end = pretokenizer_skip(rest, start, rule->body, rule->max_length);
    return end > start ? pretokenizer_skip(rest, end, rule->tail, 0) : 0;
}

// 's|'t|'re|'ve|'m|'ll|'d
static size_t pretokenizer_suffix(const pretokenizer_rule *rule, text rest) {
    static const char *const suffixes[] = {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"};
    if (!rest.size || rest.data[0] != '\'') return 0;
    char start[4] = "";
    memcpy(start, rest.data, min_u64(rest.size, 3));
    if (rule->any_case) {
        if (strcmp(start, "'\xc5\xbf") == 0) return 3; // U+017F, the long s, folds to s
        for (char *c = start; *c; c++)
            if (*c >= 'A' && *c <= 'Z') *c += 'a' - 'A';
    }
    for (int i = 0; i < COUNT_OF(suffixes); i++)
        if (strncmp(start, suffixes[i], strlen(suffixes[i])) == 0) return strlen(suffixes[i]);
    return 0;
}

// Matches U* W+ at `at`, and returns its end or 0. U is upper case, W is lower case, and the
// classes in `caseless` belong to both.
static size_t pretokenizer_cased(text rest, size_t at, unsigned caseless) {
    size_t end = 0; // after the last character that U* could give back to W+
    unicode_char c = unicode_at(rest, at);
    while (c.class_bit & (UNICODE_UPPER | caseless)) {
        at += c.size;
        if (c.class_bit & caseless) end = at;
        c = unicode_at(rest, at);
    }
    if (!(c.class_bit & UNICODE_LOWER)) return end;
    return pretokenizer_skip(rest, at, UNICODE_LOWER | caseless, 0);
}

// lead? U* W+ suffix? | lead? U+ W* suffix?
// The classes of `body` belong to both U and W. A combining mark is in both `lead` and `body`. Once
// the first alternative has failed, the second can match only upper case.
static size_t pretokenizer_word(const pretokenizer_rule *rule, text rest) {
    unicode_char first = unicode_at(rest, 0);
    size_t start = first.class_bit & rule->lead ? first.size : 0;
    size_t end = pretokenizer_cased(rest, start, rule->body);
    if (!end && first.class_bit & rule->body) end = first.size;
    if (!end && unicode_at(rest, start).class_bit & UNICODE_UPPER)
        end = pretokenizer_skip(rest, start, UNICODE_UPPER, 0);
    return end ? end + pretokenizer_suffix(rule, (text){rest.data + end, rest.size - end}) : 0;
}

// \s*tail: white space up to its last character in `tail`.
static size_t pretokenizer_lines(const pretokenizer_rule *rule, text rest) {
    size_t at = 0, end = 0;
    unicode_char c = unicode_at(rest, at);
    while (c.class_bit & UNICODE_SPACE) {
        at += c.size;
        if (c.class_bit & rule->tail) end = at;
        c = unicode_at(rest, at);
    }
    return end;
}

// \s+(?!tail)|\s+: white space. If a `tail` character follows, the last space is left for the next
// piece.
static size_t pretokenizer_spaces(const pretokenizer_rule *rule, text rest) {
    size_t at = 0, last = 0;
    unicode_char c = unicode_at(rest, at);
    while (c.class_bit & UNICODE_SPACE) {
        last = at;
        at += c.size;
        c = unicode_at(rest, at);
    }
    return last && c.class_bit & rule->tail ? last : at;
}

// lead body+, all in ASCII
static size_t pretokenizer_ascii_word(const pretokenizer_rule *rule, text rest) {
    unicode_char c = unicode_at(rest, 0);
    if (c.size != 1 || !(c.class_bit & rule->lead)) return 0;
    size_t at = 1;
    while ((c = unicode_at(rest, at)).size == 1 && c.class_bit & rule->body) at++;
    return at > 1 ? at : 0;
}

// (body(?!tail))+: what a regex leaves between its matches, which is a piece too.
static size_t pretokenizer_gap(const pretokenizer_rule *rule, text rest) {
    size_t at = 0;
    for (unicode_char c; (c = unicode_at(rest, at)).class_bit & rule->body; at += c.size)
        if (unicode_at(rest, at + c.size).class_bit & rule->tail) break;
    return at;
}

enum {
    PRETOKENIZER_MAX_RULES = 6,
    PRETOKENIZER_SYMBOL = UNICODE_SYMBOL | UNICODE_MARK, // [^\s\p{L}\p{N}]
    PRETOKENIZER_LEAD =
        PRETOKENIZER_SYMBOL | UNICODE_BLANK | UNICODE_OTHER_SPACE, // [^\r\n\p{L}\p{N}]
    PRETOKENIZER_VISIBLE = PRETOKENIZER_SYMBOL | UNICODE_LETTER | UNICODE_NUMBER, // \S
    PRETOKENIZER_CASELESS = UNICODE_CASELESS | UNICODE_HAN_LETTER | UNICODE_MARK,
};

// clang-format off
static const pretokenizer_rule pretokenizer_rules[][PRETOKENIZER_MAX_RULES] = {
    [PRETOKENIZER_GPT2] = {
        {pretokenizer_suffix, .any_case = false},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = UNICODE_LETTER},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = UNICODE_NUMBER},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = PRETOKENIZER_SYMBOL},
        {pretokenizer_spaces, .tail = PRETOKENIZER_VISIBLE},
    },
    // SmolLM splits off each digit and then applies GPT-2's regex, so a digit acts like the end of
    // the text.
    [PRETOKENIZER_SMOLLM] = {
        {pretokenizer_suffix, .any_case = false},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = UNICODE_LETTER},
        {pretokenizer_run, .body = UNICODE_NUMBER, .max_length = 1},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = PRETOKENIZER_SYMBOL},
        {pretokenizer_spaces, .tail = PRETOKENIZER_VISIBLE & ~UNICODE_NUMBER},
    },
    [PRETOKENIZER_LLAMA3] = {
        {pretokenizer_suffix, .any_case = true},
        {pretokenizer_run, .lead = PRETOKENIZER_LEAD, .body = UNICODE_LETTER},
        {pretokenizer_run, .body = UNICODE_NUMBER, .max_length = 3},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = PRETOKENIZER_SYMBOL, .tail = UNICODE_LINE_END},
        {pretokenizer_lines, .tail = UNICODE_LINE_END},
        {pretokenizer_spaces, .tail = PRETOKENIZER_VISIBLE},
    },
    [PRETOKENIZER_QWEN2] = {
        {pretokenizer_suffix, .any_case = true},
        {pretokenizer_run, .lead = PRETOKENIZER_LEAD, .body = UNICODE_LETTER},
        {pretokenizer_run, .body = UNICODE_NUMBER, .max_length = 1},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = PRETOKENIZER_SYMBOL, .tail = UNICODE_LINE_END},
        {pretokenizer_lines, .tail = UNICODE_LINE_END},
        {pretokenizer_spaces, .tail = PRETOKENIZER_VISIBLE},
    },
    [PRETOKENIZER_QWEN35] = {
        {pretokenizer_suffix, .any_case = true},
        {pretokenizer_run, .lead = PRETOKENIZER_LEAD, .body = UNICODE_LETTER | UNICODE_MARK},
        {pretokenizer_run, .body = UNICODE_NUMBER, .max_length = 1},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = UNICODE_SYMBOL, .tail = UNICODE_LINE_END},
        {pretokenizer_lines, .tail = UNICODE_LINE_END},
        {pretokenizer_spaces, .tail = PRETOKENIZER_VISIBLE},
    },
    [PRETOKENIZER_GPT4O] = {
        {pretokenizer_word, .lead = PRETOKENIZER_LEAD, .body = PRETOKENIZER_CASELESS, .any_case = true},
        {pretokenizer_run, .body = UNICODE_NUMBER, .max_length = 3},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = PRETOKENIZER_SYMBOL,
                    .tail = UNICODE_LINE_END | UNICODE_SLASH},
        {pretokenizer_lines, .tail = UNICODE_LINE_END},
        {pretokenizer_spaces, .tail = PRETOKENIZER_VISIBLE},
    },
    [PRETOKENIZER_KIMI] = {
        {pretokenizer_run, .body = UNICODE_HAN},
        {pretokenizer_word, .lead = PRETOKENIZER_LEAD, .body = PRETOKENIZER_CASELESS & ~UNICODE_HAN, .any_case = true},
        {pretokenizer_run, .body = UNICODE_NUMBER, .max_length = 3},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = PRETOKENIZER_SYMBOL, .tail = UNICODE_LINE_END},
        {pretokenizer_lines, .tail = UNICODE_LINE_END},
        {pretokenizer_spaces, .tail = PRETOKENIZER_VISIBLE},
    },
    [PRETOKENIZER_DEEPSEEK] = {
        {pretokenizer_ascii_word, .lead = UNICODE_SIGN, .body = UNICODE_LETTER},
        {pretokenizer_run, .lead = PRETOKENIZER_LEAD & ~UNICODE_SIGN, .body = UNICODE_LETTER | UNICODE_MARK},
        {pretokenizer_run, .lead = UNICODE_BLANK, .body = UNICODE_SIGN, .tail = UNICODE_LINE_END},
        {pretokenizer_lines, .tail = UNICODE_LINE_END},
        {pretokenizer_spaces, .tail = PRETOKENIZER_VISIBLE},
        {pretokenizer_gap, .body = UNICODE_OTHER | UNICODE_NUMBER, .tail = UNICODE_LETTER | UNICODE_MARK},
    },
};
// clang-format on

static bool pretokenizer_is_han_or_kana(unicode_char c) {
    return (c.code >= 0x4e00 && c.code <= 0x9fa5) || (c.code >= 0x3040 && c.code <= 0x30ff);
}

// Only DeepSeek has several sections. Before its last regex, it splits off \p{N}{1,3}, and then
// runs of Han and kana.
size_t pretokenizer_section(pretokenizer kind, text rest) {
    if (kind != PRETOKENIZER_DEEPSEEK) return rest.size;
    unicode_char c = unicode_at(rest, 0);
    if (c.class_bit & UNICODE_NUMBER) return pretokenizer_skip(rest, 0, UNICODE_NUMBER, 3);
    bool is_han_or_kana = pretokenizer_is_han_or_kana(c);
    size_t at = 0;
    while (c.class_bit & ~UNICODE_NUMBER && pretokenizer_is_han_or_kana(c) == is_han_or_kana) {
        at += c.size;
        c = unicode_at(rest, at);
    }
    return at;
}

size_t pretokenizer_next(pretokenizer kind, text rest) {
    const pretokenizer_rule *rules = pretokenizer_rules[kind];
    for (int i = 0; rest.size && i < PRETOKENIZER_MAX_RULES && rules[i].match; i++) {
        size_t size = rules[i].match(&rules[i], rest);
        if (size) return size;
    }
    return rest.size;
}
