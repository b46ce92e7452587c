// regex.c: parses a pattern into a tree by recursive descent, and then makes the NFA from the tree
// by Thompson's construction. Failure is sticky, and every loop ends at it.
#include "chat/grammar/regex.h"

#include <string.h>

enum { MAX_GROUP_DEPTH = 32, MAX_EMISSIONS = 16 * NFA_MAX_NODES, UNBOUNDED = -1 };

typedef enum term_kind {
    TERM_EMPTY,
    TERM_SET,
    TERM_AT_START,
    TERM_AT_END,
    TERM_SEQUENCE, // `left`, then `right`
    TERM_CHOICE,   // `left` or `right`
    TERM_REPEAT,   // `left`, from `least` to `most` times
} term_kind;

typedef struct regex_term {
    term_kind kind;
    int left, right; // indexes of terms
    int least, most;
    code_set set;
} regex_term;

typedef struct regex_parser {
    const char *at, *end;
    nfa *nfa;
    buffer terms;
    int depth, n_emissions;
    const char *fault; // the first
} regex_parser;

static bool regex_has_failed(const regex_parser *p) {
    return p->fault || p->terms.failed || p->nfa->nodes.failed || p->nfa->ranges.failed;
}

static void regex_refuse(regex_parser *p, const char *fault) {
    if (!p->fault) p->fault = fault;
}

static bool regex_take(regex_parser *p, const char *text) {
    size_t size = strlen(text);
    if ((size_t)(p->end - p->at) < size || memcmp(p->at, text, size) != 0) return false;
    p->at += size;
    return true;
}

static bool regex_is_at(const regex_parser *p, const char *bytes) {
    return p->at < p->end && *p->at && strchr(bytes, *p->at);
}

static uint32_t regex_take_code(regex_parser *p) {
    uint32_t lead = (uint8_t)*p->at++;
    int n_tail = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
    uint32_t code = n_tail ? lead & 0x3fU >> n_tail : lead;
    while (n_tail-- && p->at < p->end) code = code << 6 | (*p->at++ & 0x3f);
    return code;
}

static int regex_add(regex_parser *p, regex_term added) {
    buffer_add(&p->terms, &added, sizeof added);
    return (int)(p->terms.size / sizeof added) - 1;
}

// ---- Sets of characters

static const code_range digit_codes[] = {{'0', '9'}};
static const code_range word_codes[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
static const code_range line_end_codes[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
static const code_range space_codes[] = {
    {'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},     {0x1680, 0x1680}, {0x2000, 0x200a},
    {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff},
};

static int count_ranges(const regex_parser *p) {
    return (int)(p->nfa->ranges.size / sizeof(code_range));
}

static void add_range(regex_parser *p, uint32_t low, uint32_t high) {
    buffer_add(&p->nfa->ranges, &(code_range){low, high}, sizeof(code_range));
}

// Adds the ranges of a sorted table, or else the gaps between them.
static void add_table(regex_parser *p, const code_range *table, size_t count, bool takes_gaps) {
    uint32_t gap = 0;
    for (const code_range *range = table; range < table + count; range++) {
        if (takes_gaps)
            add_range(p, gap, range->low - 1);
        else
            add_range(p, range->low, range->high);
        gap = range->high + 1;
    }
    if (takes_gaps) add_range(p, gap, CODE_LIMIT - 1);
}

// Takes \d, \w, \s or the opposite of one, and adds its ranges.
static bool take_class_escape(regex_parser *p) {
    bool is_opposite = p->end - p->at > 1 && p->at[1] < 'a';
    if (regex_take(p, "\\d") || regex_take(p, "\\D"))
        add_table(p, digit_codes, LENGTH_OF(digit_codes), is_opposite);
    else if (regex_take(p, "\\w") || regex_take(p, "\\W"))
        add_table(p, word_codes, LENGTH_OF(word_codes), is_opposite);
    else if (regex_take(p, "\\s") || regex_take(p, "\\S"))
        add_table(p, space_codes, LENGTH_OF(space_codes), is_opposite);
    else
        return false;
    return true;
}

static uint32_t take_hexadecimal(regex_parser *p, int n_digits) {
    uint32_t code = 0;
    for (; n_digits && regex_is_at(p, "0123456789abcdefABCDEF"); n_digits--) {
        char digit = *p->at++;
        code = code << 4 | (uint32_t)(digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    if (n_digits) regex_refuse(p, "an escape with too few digits");
    if (code >= 0xd800 && code <= 0xdfff) regex_refuse(p, "an escaped surrogate");
    return code;
}

// Takes one character, which may be escaped.
static uint32_t take_character(regex_parser *p) {
    static const char names[] = "nrtfv0", meanings[] = "\n\r\t\f\v";
    bool is_escaped = regex_take(p, "\\");
    if (p->at == p->end) {
        regex_refuse(p, "an early end");
        return 0;
    }
    if (!is_escaped) return regex_take_code(p);
    if (regex_take(p, "x")) return take_hexadecimal(p, 2);
    if (regex_take(p, "u")) return take_hexadecimal(p, 4);
    if (regex_is_at(p, names)) return (uint32_t)meanings[strchr(names, *p->at++) - names];
    if (regex_is_at(p, "123456789k")) regex_refuse(p, "a backreference");
    if (regex_is_at(p, "bB")) regex_refuse(p, "a word boundary");
    if (regex_is_at(p, "pP")) regex_refuse(p, "a Unicode property");
    uint32_t code = regex_take_code(p);
    if ((code | 0x20) >= 'a' && (code | 0x20) <= 'z') regex_refuse(p, "an unknown escape");
    return code;
}

static void take_class_item(regex_parser *p) {
    if (take_class_escape(p)) return;
    if (regex_take(p, "[:")) regex_refuse(p, "a POSIX class");
    uint32_t low = take_character(p), high = low;
    bool is_range = p->end - p->at > 1 && p->at[1] != ']' && regex_take(p, "-");
    if (is_range && take_class_escape(p))
        add_range(p, '-', '-'); // as in [a-\d], where the hyphen stands for itself
    else if (is_range)
        high = take_character(p);
    if (high < low) regex_refuse(p, "a range that goes backwards");
    add_range(p, low, high);
}

static int add_set_since(regex_parser *p, int first, bool is_negated) {
    return regex_add(p,
                     (regex_term){TERM_SET, .set = {first, count_ranges(p) - first, is_negated}});
}

static int add_single(regex_parser *p, uint32_t code) {
    int first = count_ranges(p);
    add_range(p, code, code);
    return add_set_since(p, first, false);
}

static int read_set(regex_parser *p) {
    int first = count_ranges(p);
    bool is_negated = false;
    if (regex_take(p, "[")) {
        is_negated = regex_take(p, "^");
        while (!regex_has_failed(p) && !regex_take(p, "]")) take_class_item(p);
    } else if (regex_take(p, ".")) {
        add_table(p, line_end_codes, LENGTH_OF(line_end_codes), true);
    } else if (!take_class_escape(p)) {
        return add_single(p, take_character(p));
    }
    return add_set_since(p, first, is_negated);
}

// ---- The tree

static int read_choice(regex_parser *p);

// Reads from after a group's opening through its ).
static int read_group_body(regex_parser *p) {
    if (++p->depth > MAX_GROUP_DEPTH) regex_refuse(p, "groups that nest too deeply");
    int body = regex_has_failed(p) ? 0 : read_choice(p);
    if (!regex_take(p, ")")) regex_refuse(p, "a group that is not closed");
    p->depth--;
    return body;
}

static int read_group(regex_parser *p) {
    if (regex_take(p, "?<=") || regex_take(p, "?<!")) {
        regex_refuse(p, "a lookbehind");
    } else if (regex_take(p, "?=") || regex_take(p, "?!")) {
        regex_refuse(p, "a lookahead that does not follow the first ^");
    } else if (regex_take(p, "?<") || regex_take(p, "?P<")) {
        while (p->at < p->end && *p->at++ != '>') continue; // the group's name
    } else if (!regex_take(p, "?:") && regex_take(p, "?")) {
        regex_refuse(p, "flags");
    }
    return read_group_body(p);
}

// Returns `fallback` if there are no digits. A count beyond any NFA's size stays beyond it.
static int take_count(regex_parser *p, int fallback) {
    if (!regex_is_at(p, "0123456789")) return fallback;
    int count = 0;
    for (; regex_is_at(p, "0123456789"); p->at++)
        if (count <= MAX_EMISSIONS) count = 10 * count + (*p->at - '0');
    return count;
}

// A brace that begins no {N}, {N,} or {N,M} is an ordinary character.
static bool take_braces(regex_parser *p, regex_term *repeat) {
    const char *start = p->at;
    if (!regex_take(p, "{")) return false;
    repeat->least = take_count(p, UNBOUNDED);
    repeat->most = regex_take(p, ",") ? take_count(p, UNBOUNDED) : repeat->least;
    if (repeat->least != UNBOUNDED && regex_take(p, "}")) return true;
    p->at = start;
    return false;
}

static bool take_quantifier(regex_parser *p, regex_term *repeat) {
    if (!regex_is_at(p, "*+?")) return take_braces(p, repeat);
    repeat->least = *p->at == '+';
    repeat->most = *p->at == '?' ? 1 : UNBOUNDED;
    p->at++;
    return true;
}

static int read_repeat(regex_parser *p) {
    regex_term repeat = {.kind = TERM_REPEAT};
    if (regex_take(p, "^")) return regex_add(p, (regex_term){.kind = TERM_AT_START});
    if (regex_take(p, "$")) return regex_add(p, (regex_term){.kind = TERM_AT_END});
    if (take_quantifier(p, &repeat)) regex_refuse(p, "a quantifier with nothing to repeat");
    repeat.left = regex_take(p, "(") ? read_group(p) : read_set(p);
    if (!take_quantifier(p, &repeat)) return repeat.left;
    regex_take(p, "?"); // a lazy quantifier matches the same texts
    if (repeat.most != UNBOUNDED && repeat.most < repeat.least)
        regex_refuse(p, "counts that go backwards");
    return regex_add(p, repeat);
}

static int add_sequence(regex_parser *p, int left, int right) {
    return regex_add(p, (regex_term){TERM_SEQUENCE, .left = left, .right = right});
}

static int read_sequence(regex_parser *p) {
    int whole = regex_add(p, (regex_term){.kind = TERM_EMPTY});
    while (!regex_has_failed(p) && p->at < p->end && !regex_is_at(p, "|)"))
        whole = add_sequence(p, whole, read_repeat(p));
    return whole;
}

static int read_choice(regex_parser *p) {
    int whole = read_sequence(p);
    while (!regex_has_failed(p) && regex_take(p, "|")) {
        int right = read_sequence(p);
        whole = regex_add(p, (regex_term){TERM_CHOICE, .left = whole, .right = right});
    }
    return whole;
}

// ---- The NFA, which is made from its end to its start

static int emit_node(regex_parser *p, nfa_node added) {
    int index = (int)(p->nfa->nodes.size / sizeof added);
    if (index == NFA_MAX_NODES)
        regex_refuse(p, "too many parts");
    else
        buffer_add(&p->nfa->nodes, &added, sizeof added);
    return index;
}

static int emit_split(regex_parser *p, int one, int other) {
    return emit_node(p, (nfa_node){NFA_SPLIT, .next = one, .other = other});
}

// Makes the split at `loop` lead to `body`, which was made to lead back to it.
static int close_loop(regex_parser *p, int loop, int body) {
    if (!regex_has_failed(p)) ((nfa_node *)p->nfa->nodes.data)[loop].other = body;
    return loop;
}

static int emit_any_text(regex_parser *p, int next) {
    int loop = emit_split(p, next, next);
    return close_loop(p, loop,
                      emit_node(p, (nfa_node){NFA_CHARACTER, loop, .set.is_negated = true}));
}

static int emit_term(regex_parser *p, int index, int next);

static int emit_repeat(regex_parser *p, regex_term repeat, int next) {
    int start = next;
    if (repeat.most == UNBOUNDED) {
        int loop = emit_split(p, next, next);
        start = close_loop(p, loop, emit_term(p, repeat.left, loop));
    }
    for (int i = repeat.least; i < repeat.most && !regex_has_failed(p); i++)
        start = emit_split(p, next, emit_term(p, repeat.left, start));
    for (int i = 0; i < repeat.least && !regex_has_failed(p); i++)
        start = emit_term(p, repeat.left, start);
    return start;
}

static regex_term term_at(const regex_parser *p, int index) {
    return regex_has_failed(p) ? (regex_term){0} : ((const regex_term *)p->terms.data)[index];
}

// Returns the node at which the term starts. Long sequences and choices nest to the left, so that
// side is followed by a loop, and the recursion is only as deep as the groups.
static int emit_term(regex_parser *p, int index, int next) {
    if (++p->n_emissions > MAX_EMISSIONS) regex_refuse(p, "too many parts");
    regex_term t = term_at(p, index);
    int start = next;
    switch (t.kind) {
    case TERM_SET: return emit_node(p, (nfa_node){NFA_CHARACTER, next, .set = t.set});
    case TERM_AT_START: return emit_node(p, (nfa_node){NFA_AT_START, .next = next});
    case TERM_AT_END: return emit_node(p, (nfa_node){NFA_AT_END, .next = next});
    case TERM_REPEAT: return emit_repeat(p, t, next);
    case TERM_SEQUENCE:
        for (; t.kind == TERM_SEQUENCE; t = term_at(p, t.left))
            start = emit_term(p, t.right, start);
        return start; // every sequence begins with the empty term
    case TERM_CHOICE:
        start = emit_term(p, t.right, next);
        for (; term_at(p, t.left).kind == TERM_CHOICE; t = term_at(p, t.left))
            start = emit_split(p, start, emit_term(p, term_at(p, t.left).right, next));
        return emit_split(p, start, emit_term(p, t.left, next));
    default: return next;
    }
}

// Adds an automaton that reaches a node of the kind `verdict` once the term has matched.
static void emit_search(regex_parser *p, int term, bool is_anchored, nfa_kind verdict) {
    nfa *n = p->nfa;
    if (n->n_starts == NFA_MAX_STARTS) {
        regex_refuse(p, "too many lookaheads");
        return;
    }
    int start = emit_term(p, term, emit_any_text(p, emit_node(p, (nfa_node){.kind = verdict})));
    n->starts[n->n_starts++] = is_anchored ? start : emit_any_text(p, start);
    n->n_required += verdict == NFA_REQUIRED;
}

// ---- The whole pattern

// Takes ^(?=...)(?!...), in which passwords and email addresses are often described.
static bool read_lookaheads(regex_parser *p) {
    const char *start = p->at;
    bool has_any = regex_take(p, "^(?=") || regex_take(p, "^(?!");
    p->at = start + has_any;
    while (has_any && !regex_has_failed(p) && (regex_take(p, "(?=") || regex_take(p, "(?!"))) {
        nfa_kind verdict = p->at[-1] == '=' ? NFA_REQUIRED : NFA_FORBIDDEN;
        emit_search(p, read_group_body(p), true, verdict);
    }
    return has_any;
}

static void read_pattern(regex_parser *p, const char *forbidden) {
    bool has_lookaheads = read_lookaheads(p);
    int whole = has_lookaheads ? read_sequence(p) : read_choice(p);
    if (p->at < p->end)
        regex_refuse(p, *p->at == '|' ? "a | outside a group, after a lookahead" : "a stray )");
    emit_search(p, whole, has_lookaheads, NFA_REQUIRED);
    if (!forbidden) return;
    int text = regex_add(p, (regex_term){.kind = TERM_EMPTY});
    p->end = forbidden + strlen(forbidden);
    for (p->at = forbidden; p->at < p->end;)
        text = add_sequence(p, text, add_single(p, regex_take_code(p)));
    emit_search(p, text, false, NFA_FORBIDDEN);
}

bool regex_compile(nfa *out, const char *pattern, size_t size, const char *forbidden,
                   const heap_hooks *heap, infer_error *error) {
    *out = (nfa){.nodes.heap = heap, .ranges.heap = heap};
    if (size > REGEX_MAX_SIZE)
        return BAD_REQUEST(error, "it is over %d bytes long", REGEX_MAX_SIZE);
    regex_parser p = {pattern, pattern + size, out, .terms.heap = heap};
    read_pattern(&p, forbidden);
    bool has_memory = !p.terms.failed && !out->nodes.failed && !out->ranges.failed;
    buffer_free(&p.terms);
    if (!has_memory) return FAILURE_MEMORY(error);
    return !p.fault || BAD_REQUEST(error, "it has %s", p.fault);
}

void nfa_free(nfa *n) {
    buffer_free(&n->nodes);
    buffer_free(&n->ranges);
}

bool nfa_set_has(const nfa *n, code_set set, uint32_t code) {
    const code_range *ranges = (const code_range *)n->ranges.data;
    for (int i = set.first; i < set.first + set.count; i++)
        if (code >= ranges[i].low && code <= ranges[i].high) return !set.is_negated;
    return set.is_negated;
}
