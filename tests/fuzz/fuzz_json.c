// The JSON parser under libFuzzer. What it accepts must be written and read back unchanged.
#include "chat/jinja/value.h"
#include "fuzz_corpus.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    static const char *const seeds[] = {
        "{\"a\": [1, -2.5e+3, true, false, null], \"b\": {\"\": \"\\ud83d\\ude00 \\n\xc3\xa9\"}}",
        "\xef\xbb\xbf[[], {}, \"\\u0000\", 123456789012345678901234567890]\r\n",
    };
    for (size_t i = 0; i < LENGTH_OF(seeds); i++)
        corpus_add(*argc, *argv, i, seeds[i], strlen(seeds[i]));
    return 0;
}

static str rewritten(jinja *j, const json *root, bool ascii) {
    json_style style = {.comma = str_of(","), .colon = str_of(":"), .ascii = ascii};
    return value_to_json(j, value_from_json(j, root), &style).text;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    infer_error error = {0};
    json *root = json_parse((const char *)data, size, &error);
    if (!root == !error.code) abort();
    if (!root) return 0;
    jinja j = jinja_begin(NULL, NULL);
    str first = rewritten(&j, root, size % 2);
    json *again = json_parse(first.data, first.size, NULL);
    bool overflows = str_find(&j, first, str_of("Infinity"), 0) != SIZE_MAX;
    if (!overflows && !value_equal(&j, value_from_json(&j, root), value_from_json(&j, again)))
        abort();
    json_free(again);
    json_free(root);
    jinja_end(&j);
    return 0;
}
