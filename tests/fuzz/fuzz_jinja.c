// The Jinja parser and renderer under libFuzzer, from the templates of fixtures/jinja.json.
#include "chat/jinja/render.h"
#include "common/disk.h"
#include "fuzz_corpus.h"

static json *fixture;

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    fixture = json_parse_file("tests/fixtures/jinja.json", NULL);
    if (!fixture) abort();
    size_t number = 0;
    for (const json *row = json_first(json_get(fixture, "cases")); row; row = json_next(row))
        corpus_add(*argc, *argv, number++, json_first(row)->text, json_first(row)->size);
    return 0;
}

// An input's size picks which limit is low, so that each is met at many places.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    jinja_limits limits = {.depth = 200, .steps = 20000, .text = 4096, .memory = 1 << 20};
    if (size % 8 == 1) limits.steps = 300 + size;
    if (size % 8 == 2) limits.memory = 6000 + 16 * size;
    infer_error error = {0};
    jinja_template *parsed = jinja_parse((const char *)data, size, NULL, &error);
    if (!parsed == !error.code) abort();
    if (!parsed) return 0;
    jinja j = jinja_begin(&limits, &error);
    j.tag_origin = size % 2 ? ORIGIN_REPLY : ORIGIN_REQUEST;
    value variables = value_from_json(&j, json_get(fixture, "variables"));
    str output = jinja_render(&j, parsed, *variables.list);
    if (j.failed == !error.code || j.used.depth || output.size > limits.text) abort();
    // Only the variables hold this byte, unless the template spells it in some way.
    bool is_spelled = memchr(data, '^', size) || memchr(data, '\\', size);
    for (size_t i = 0; !is_spelled && i < output.size; i++)
        if (output.data[i] == '^' && output.origins[i] != ORIGIN_REQUEST) abort();
    jinja_end(&j);
    jinja_free(parsed);
    return 0;
}
