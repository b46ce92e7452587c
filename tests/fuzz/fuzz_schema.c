// Schemas under libFuzzer, as a response_format and as a tool's parameters. One that is not refused
// must never leave the sampler without a token.
#include "chat/grammar/grammar.h"
#include "fuzz_corpus.h"
#include "models.h"
#include "replies.h"

enum { N_STEPS = 40, N_VOCAB = 2048 };

static infer_model *model;
static grammar_vocabulary *vocabulary;

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    static const char *const seeds[] = {
        "{`properties`: {`a`: {`$ref`: `#/$defs/a`}, `b`: {`enum`: [1, `x`, {`k`: []}]}},"
        "`required`: [`a`, `c`], `$defs`: {`a`: {`anyOf`: [{`const`: null}, {`$ref`: `#`}]}}}",
        "{`type`: [`array`, `object`], `prefixItems`: [true], `items`: {`maxLength`: 2},"
        "`minItems`: 2, `additionalProperties`: {`allOf`: [{`type`: `number`, `nullable`: true}]}}",
        "{`properties`: {`a`: {`type`: `string`, `minLength`: 2, `maxLength`: 9, `pattern`: "
        "`^(?!ab)(?=.*\\\\d)(?<n>[^a-f\\\\s]|\\\\u00e9{2,3}?|(?:x\\\\.)+)*$`}}, `required`: [`a`]}",
        "{`properties`: {`a`: {`type`: `integer`, `minimum`: -15, `exclusiveMaximum`: 1e3}, `b`: "
        "{`type`: `number`, `exclusiveMinimum`: 0.25, `maximum`: 7.5e-1}}, `required`: [`a`, `b`]}",
    };
    for (size_t i = 0; i < LENGTH_OF(seeds); i++) {
        char *seed = with_quotes(seeds[i]);
        corpus_add(*argc, *argv, i, seed, strlen(seed));
        free(seed);
    }
    infer_error error;
    infer_model_options options = {.scope = INFER_LOAD_VOCABULARY};
    model = model_open("models/bundled.gguf", options);
    vocabulary = model_expect(grammar_vocabulary_new(model, NULL, &error), &error);
    return 0;
}

static void walk(const grammar_options *options, uint64_t seed) {
    reply_grammar *grammar;
    infer_error error = {0};
    if (grammar_new(&grammar, vocabulary, options, &error) == !!error.code) abort();
    infer_sampler_options hooks = {0};
    grammar_attach(grammar, &hooks);
    // A strict tool constrains nothing until its call opens.
    const char *sign = options->choice == TOOL_CHOICE_AUTO ? options->dialect->call_signs[0] : NULL;
    for (int step = 0; grammar && step < N_STEPS; step++) {
        float logits[N_VOCAB] = {0};
        hooks.mask(hooks.user, logits, N_VOCAB);
        int first = check_below(&seed, N_VOCAB), n = 0;
        if (sign && *sign) infer_tokenize(model, sign++, 1, 0, &first, 1, NULL);
        while (logits[(first + n) % N_VOCAB] != 0)
            if (++n == N_VOCAB) abort();
        hooks.accept(hooks.user, (first + n) % N_VOCAB);
    }
    grammar_free(grammar);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text =
        string_format("[{\"function\": {\"name\": \"f\", \"strict\": %s, \"parameters\": %.*s}}]",
                      size % 3 ? "true" : "false", (int)size, size ? (const char *)data : "");
    json *tools = json_parse(text, strlen(text), NULL);
    const json *schema = json_get(json_get(json_first(tools), "function"), "parameters");
    if (schema) {
        const chat_dialect *dialect = family_dialect((int)(size % N_FAMILIES));
        walk(&(grammar_options){family_dialect(PLAIN), .json_content = true, schema, true}, size);
        walk(&(grammar_options){dialect, false, tools, TOOL_CHOICE_REQUIRED,
                                .skips_reasoning = true},
             size);
        walk(&(grammar_options){dialect, false, tools, .skips_reasoning = true}, size);
    }
    json_free(tools);
    free(text);
    return 0;
}
