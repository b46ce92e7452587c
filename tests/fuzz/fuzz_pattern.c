// Regular expressions under libFuzzer. A string that the table says can be finished must have a way
// on, or the sampler would be left without a token.
#include "chat/grammar/dfa.h"
#include "common/text.h"
#include "fuzz_corpus.h"

#include <string.h>

enum { N_STEPS = 40 };

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    static const char *const seeds[] = {
        "^(?!\\.)(?!.*\\.\\.)([\\w'+\\-.]*)[a-z]@([a-z][a-z\\d-]*\\.)+[a-z]{2,}$",
        "(?=.*\\s)(?<name>\\x41|\\u00e9|[^\\D\\n]){1,3}?(?:a|\\ud83d\\ude00|)+$",
    };
    for (size_t i = 0; i < LENGTH_OF(seeds); i++)
        corpus_add(*argc, *argv, i, seeds[i], strlen(seeds[i]));
    return 0;
}

// A class of characters after which the string can still be finished, or -1.
static int find_way_on(const text_dfa *d, int state, int length, uint64_t *seed) {
    int first = check_below(seed, d->n_classes);
    for (int i = 0; i < d->n_classes; i++) {
        int class_index = (first + i) % d->n_classes;
        if (dfa_is_surrogate(d, class_index)) continue;
        if (dfa_can_finish(d, dfa_move(d, state, class_index), length + 1)) return class_index;
    }
    return -1;
}

static void walk(const text_dfa *d, uint64_t seed) {
    int state = 0;
    for (int length = 0; length < N_STEPS; length++) {
        int class_index = find_way_on(d, state, length, &seed);
        bool has_ending = class_index >= 0 || dfa_accepts(d, state, length);
        if (has_ending != dfa_can_finish(d, state, length)) abort();
        if (class_index < 0) return;
        state = dfa_move(d, state, class_index);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    // A pattern comes from the JSON reader, which gives only UTF-8.
    buffer pattern = {0};
    buffer_add(&pattern, "", 0);
    utf8_add_valid(&pattern, (const char *)data, size);
    int min_length = (int)(size % 4), max_length = size % 5 ? INT32_MAX : 12;
    nfa source;
    text_dfa *d = NULL;
    infer_error error = {0};
    if (regex_compile(&source, pattern.data, pattern.size, size % 2 ? "</a>" : NULL, NULL, &error))
        d = dfa_new(&source, min_length, max_length, &(dfa_costs){0}, NULL, &error);
    if (error.code != (d ? INFER_OK : INFER_ERROR_ARGUMENT)) abort();
    if (d) walk(d, size);
    heap_free(NULL, d);
    nfa_free(&source);
    buffer_free(&pattern);
    return 0;
}
