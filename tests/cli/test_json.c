// test_json.c: the JSON parser, against the grammar of RFC 8259.
#include "check.h"
#include "common/json.h"

#include <string.h>

// From a block of the exact size, so that a sanitizer sees any read past the end.
static json *parse_bytes(const char *source, size_t size, infer_error *error) {
    char *copy = check_alloc(size, 1);
    memcpy(copy, source, size);
    json *root = json_parse(copy, size, error);
    free(copy);
    return root;
}

static json *parse(const char *source, infer_error *error) {
    return parse_bytes(source, strlen(source), error);
}

static void test_strings_and_numbers(void) {
    static const struct {
        const char *source, *text;
        size_t size;
    } cases[] = {
        {"\"\"", "", 0},
        {"\"\\\"\\\\\\/\\b\\f\\n\\r\\t\"", "\"\\/\b\f\n\r\t", 8},
        {"\"a\\u0000b\"", "a\0b", 3},
        {"\"\\u007f\\u0080\\u07FF\\u0800\\uffff\"", "\x7f\xc2\x80\xdf\xbf\xe0\xa0\x80\xef\xbf\xbf",
         11},
        {"\"\\ud83d\\ude00\"", "😀", 4},
        {"\"é€😀\"", "é€😀", 9},
        {"\"\\ud83d\\u0021\"", "\xef\xbf\xbd!", 4},
        {"\"\\ude00\"", "\xef\xbf\xbd", 3},
        {"\xef\xbb\xbf \r\n\t\"x\"\r\n", "x", 1},
        {"0", "0", 1},
        {"-0.50E+03", "-0.50E+03", 9},
        {"1000000000000000019884624838656", "1000000000000000019884624838656", 31},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        json *root = parse(cases[i].source, NULL);
        CHECK(root && root->size == cases[i].size &&
                  memcmp(root->text, cases[i].text, cases[i].size + 1) == 0,
              "%s", cases[i].source);
        json_free(root);
    }
}

static void test_faults(void) {
    static const struct {
        const char *source, *message;
    } cases[] = {
        {"", "line 1, column 1: expected a value, but the text ends"},
        {"{\r\n \"é\": tru}", "line 2, column 7: expected a value"},
        {"[1,]", "column 4: expected a value"},
        {"[1 2]", "expected , or ]"},
        {"{\"a\":1,}", "expected a key"},
        {"{\"a\" 1}", "expected :"},
        {"{\"a\":1]", "expected , or }"},
        {"{'a':1}", "expected a key"},
        {"1 // one", "more text"},
        {"01", "more text"},
        {"1.", "expected a digit"},
        {"1e+", "expected a digit"},
        {".5", "expected a value"},
        {"+1", "expected a value"},
        {"NaN", "expected a value"},
        {"\"a", "closing quote"},
        {"\"a\nb\"", "control character"},
        {"\"\\x41\"", "unknown escape"},
        {"\"\\u12g4\"", "hexadecimal"},
        {"\"\x80\"", "UTF-8"},
        {"\"\xc0\xaf\"", "UTF-8"},
        {"\"\xe0\x9f\xbf\"", "UTF-8"},
        {"\"\xed\xa0\x80\"", "UTF-8"},
        {"\"\xf4\x90\x80\x80\"", "UTF-8"},
        {"\"\xe2\x82\"", "UTF-8"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        infer_error error = {0};
        json *root = parse(cases[i].source, &error);
        CHECK(!root && error.code == INFER_ERROR_FORMAT && strstr(error.message, cases[i].message),
              "%s: %s", cases[i].source, error.message);
        json_free(root);
    }
}

static const char sample[] = "{\"z\": [1, {\"deep\": [[], {}]}, 2.5e1], \"a\": true, \"n\": null, "
                             "\"a\\u0000\": \"\\ud83d\\ude00é\", \"a\": false, \"big\": 1e16}";

static void test_reading(void) {
    json *root = parse(sample, NULL);
    REQUIRE(root, "the sample");
    char initials[8] = "";
    int count = 0;
    for (const json *member = json_first(root); member && count < 7; member = json_next(member))
        initials[count++] = member->key[0];
    CHECK(strcmp(initials, "zanaab") == 0 && root->size == 6, "order of keys: %s", initials);

    const json *first = json_first(json_get(root, "z")), *third = json_next(json_next(first));
    CHECK(json_natural(first) == 1 && json_number(third, 0) == 25 && !json_next(third), "items");
    CHECK(!json_first(json_first(json_get(json_next(first), "deep"))), "an empty array");
    CHECK(!json_bool(json_get(root, "a"), true), "the last of two equal keys");
    CHECK(json_bool(json_get(root, "n"), true) && json_is(json_get(root, "n"), JSON_NULL), "null");
    CHECK(!json_get(json_get(root, "absent"), "z") && !json_get(root, "deep"), "absent keys");
    CHECK(json_natural(json_get(root, "big")) == -1, "past 2^53");
    CHECK(!json_string(first, NULL) && !json_equals(first, "1"), "a number is not a string");
    json_free(root);
}

static void test_depth(void) {
    static const int depths[] = {JSON_MAX_DEPTH, JSON_MAX_DEPTH + 1, 1000000};
    for (size_t i = 0; i < sizeof depths / sizeof *depths; i++) {
        size_t depth = (size_t)depths[i];
        char *source = check_alloc(2 * depth + 1, 1);
        memset(source, '[', depth);
        memset(source + depth, ']', depth);
        json *root = parse(source, NULL);
        CHECK((root != NULL) == (depth <= JSON_MAX_DEPTH), "depth %zu", depth);
        json_free(root);
        free(source);
    }
}

static void test_damage(void) {
    for (size_t size = 0; size < sizeof sample - 1; size++) {
        json *root = parse_bytes(sample, size, NULL);
        CHECK(!root, "cut to %zu bytes", size);
        json_free(root);
    }
    uint64_t seed = 1;
    for (int round = 0; round < 5000; round++) {
        char source[sizeof sample];
        memcpy(source, sample, sizeof sample);
        for (int i = 0; i < 2; i++)
            source[check_below(&seed, sizeof sample - 1)] = (char)check_random(&seed);
        infer_error error = {0};
        json *root = parse_bytes(source, sizeof sample - 1, &error);
        CHECK(root || strstr(error.message, "column"), "round %d: %s", round, error.message);
        json_free(root);
    }
}

int main(void) {
    RUN(test_strings_and_numbers);
    RUN(test_faults);
    RUN(test_reading);
    RUN(test_depth);
    RUN(test_damage);
    return check_summary();
}
