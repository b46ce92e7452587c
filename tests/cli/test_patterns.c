// test_patterns.c: the automata of `pattern`, against the C library's regular expressions.
#include "chat/grammar/dfa.h"
#include "check.h"

#include <regex.h>
#include <string.h>

enum { MAX_LENGTH = 5, N_LETTERS = 3 };

static text_dfa *compile(const char *pattern, int min_length, int max_length, infer_error *error) {
    nfa source;
    text_dfa *d = regex_compile(&source, pattern, strlen(pattern), NULL, NULL, error)
                      ? dfa_new(&source, min_length, max_length, &(dfa_costs){0}, NULL, error)
                      : NULL;
    nfa_free(&source);
    return d;
}

// The state after an ASCII text.
static int state_after(const text_dfa *d, const char *text) {
    int state = 0;
    for (; *text; text++) {
        int class_index = 0;
        while (d->class_starts[class_index + 1] <= (uint8_t)*text) class_index++;
        state = dfa_move(d, state, class_index);
    }
    return state;
}

// ---- Random patterns, in the syntax that ECMAScript and POSIX share

static void add_random_choice(buffer *pattern, int depth, uint64_t *seed);

static void add_random_term(buffer *pattern, int depth, uint64_t *seed) {
    static const char *const sets[] = {"a", "b", "c", ".", "[ab]", "[^a]", "[b-c]"};
    static const char *const quantifiers[] = {"", "", "", "*", "+", "?", "{2}", "{0,2}", "{2,}"};
    if (depth && check_below(seed, 3) == 0) {
        buffer_add_string(pattern, "(");
        add_random_choice(pattern, depth - 1, seed);
        buffer_add_string(pattern, ")");
    } else {
        buffer_add_string(pattern, sets[check_below(seed, LENGTH_OF(sets))]);
    }
    buffer_add_string(pattern, quantifiers[check_below(seed, LENGTH_OF(quantifiers))]);
}

static void add_random_choice(buffer *pattern, int depth, uint64_t *seed) {
    for (int n = 1 + check_below(seed, 2); n--;) {
        for (int k = 1 + check_below(seed, 2); k--;) add_random_term(pattern, depth, seed);
        if (n) buffer_add_string(pattern, "|");
    }
}

// Checks the text and all that continue it. Returns whether one of them fits.
static bool check_from(const text_dfa *d, const regex_t *reference, char *text,
                       const char *pattern) {
    int length = (int)strlen(text), state = state_after(d, text);
    bool fits = length >= d->min_length && !regexec(reference, text, 0, NULL, 0), can_fit = fits;
    CHECK(dfa_accepts(d, state, length) == fits, "%s on \"%s\"", pattern, text);
    for (int i = 0; i < N_LETTERS && length < d->max_length; i++) {
        text[length] = (char)('a' + i);
        can_fit |= check_from(d, reference, text, pattern);
        text[length] = '\0';
    }
    CHECK(dfa_can_finish(d, state, length) == can_fit, "%s after \"%s\"", pattern, text);
    return can_fit;
}

static void test_random_patterns(void) {
    uint64_t seed = 1;
    for (int i = 0; i < (check_full() ? 20000 : 300) && !check_state.failures; i++) {
        buffer pattern = {0};
        buffer_add_string(&pattern, i % 2 ? "^(" : "(");
        add_random_choice(&pattern, 1, &seed);
        buffer_add_string(&pattern, i % 3 ? ")$" : ")");
        int most = 1 + check_below(&seed, MAX_LENGTH), least = check_below(&seed, most + 1);
        infer_error error = {0};
        text_dfa *d = compile(pattern.data, least, most, &error);
        regex_t reference;
        if (regcomp(&reference, pattern.data, REG_EXTENDED | REG_NOSUB)) abort();
        CHECK(d, "%s: %s", pattern.data, error.message);
        if (d) check_from(d, &reference, (char[MAX_LENGTH + 1]){0}, pattern.data);
        regfree(&reference);
        heap_free(NULL, d);
        buffer_free(&pattern);
    }
}

// ---- What POSIX does not have

static void test_patterns_of_schemas(void) {
    static const struct {
        const char *pattern, *fitting, *unfitting;
    } cases[] = {
        {"^\\d{4}-\\d{2}-\\d{2}$", "2024-02-29", "2024-2-29"},
        {"^[\\da-f]{8}(?:-[\\da-f]{4}){3}-[\\da-f]{12}$", "0123abcd-0000-1111-2222-0123456789ab",
         "0123abcd-0000-1111-0123456789ab"},
        {"^(?!\\.)(?!.*\\.\\.)[\\w'+\\-.]*\\w@(?:[a-z\\d][a-z\\d-]*\\.)+[a-z]{2,}$", "a.b@c.org",
         "a..b@c.org"},
        {"^(?=.*\\d)(?=.*[A-Z])\\S{4,}$", "aB3d", "ab3d"},
        {"^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$", "-0.5", "-."},
        {"^(?P<one>a+?)(?<two>\\x62|\\u0063)$", "aac", "aa"},
        {"^[^\\s\\]]\\t[\\D]\\W\\/$", "a\tb /", "]\tb /"},
        {"^a.b$", "a b", "a\nb"},
        {"^a{,2}[a-]$", "a{,2}-", "aa-"},
        {"^a|b$", "ax", "xa"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        infer_error error = {0};
        text_dfa *d = compile(cases[i].pattern, 0, INT32_MAX, &error);
        const char *yes = cases[i].fitting, *no = cases[i].unfitting;
        CHECK(d && dfa_accepts(d, state_after(d, yes), (int)strlen(yes)) &&
                  !dfa_accepts(d, state_after(d, no), (int)strlen(no)),
              "%s: %s", cases[i].pattern, error.message);
        heap_free(NULL, d);
    }
}

static void test_refused_patterns(void) {
    static const char *const cases[][2] = {
        {"(a)\\1", "a backreference"},
        {"\\bword", "a word boundary"},
        {"\\p{L}", "a Unicode property"},
        {"(?<=a)b", "a lookbehind"},
        {"a(?=b)", "a lookahead"},
        {"(?i)a", "flags"},
        {"[[:alpha:]]", "a POSIX class"},
        {"[b-a]", "goes backwards"},
        {"a{3,2}", "go backwards"},
        {"(a", "not closed"},
        {"a)", "a stray )"},
        {"[a", "an early end"},
        {"*a", "nothing to repeat"},
        {"((a{999}){999}){999}", "too many parts"},
        {"a.{20}$", "too many states"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        infer_error error = {0};
        text_dfa *d = compile(cases[i][0], 0, INT32_MAX, &error);
        CHECK(!d && error.code == INFER_ERROR_ARGUMENT && strstr(error.message, cases[i][1]),
              "%s: %s", cases[i][0], error.message);
        heap_free(NULL, d);
    }
}

int main(void) {
    RUN(test_random_patterns);
    RUN(test_patterns_of_schemas);
    RUN(test_refused_patterns);
    return check_summary();
}
