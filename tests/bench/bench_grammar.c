// bench_grammar.c: what enforcing costs for each token. Its argument is a model or a vocabulary.
#include "chat/grammar/grammar.h"
#include "models.h"
#include "replies.h"

#include <time.h>

#define PROSE                                                                                      \
    "The miller had three sons, and when he died he left them nothing but a mill, a donkey and a " \
    "cat. The youngest got the cat, and wondered how the two of them would ever earn their bread."

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void measure(const char *name, const infer_model *model,
                    const grammar_vocabulary *vocabulary, grammar_options options,
                    const char *literal) {
    char *text = with_quotes(literal);
    infer_token tokens[FIXTURE_MAX_TOKENS];
    int n_tokens = infer_tokenize(model, text, strlen(text), 0, tokens, LENGTH_OF(tokens), NULL);
    int n_vocab = infer_model_describe(model)->n_vocab;
    float *logits = check_alloc((size_t)n_vocab, sizeof *logits);
    infer_error error = {0};
    reply_grammar *grammar;
    infer_sampler_options hooks = {0};
    grammar_new(&grammar, vocabulary, &options, &error);
    grammar_attach(model_expect(grammar, &error), &hooks);
    double total = 0, worst = 0;
    for (int i = 0; i < n_tokens; i++) {
        memset(logits, 0, (size_t)n_vocab * sizeof *logits);
        double start = milliseconds();
        hooks.mask(hooks.user, logits, n_vocab);
        hooks.accept(hooks.user, tokens[i]);
        double took = milliseconds() - start;
        total += took;
        worst = fmax(worst, took);
        if (logits[tokens[i]] != 0) printf("%s: token %d was not allowed\n", name, i), exit(1);
    }
    printf("%-24s %4d tokens, mean %.3f ms, worst %.2f ms\n", name, n_tokens, total / n_tokens,
           worst);
    grammar_free(grammar);
    free(logits);
    free(text);
}

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: bench_grammar MODEL\n", stderr), 2;
    infer_error error;
    infer_model *model = model_open(argv[1], (infer_model_options){.scope = INFER_LOAD_VOCABULARY});
    double start = milliseconds();
    grammar_vocabulary *vocabulary =
        model_expect(grammar_vocabulary_new(model, NULL, &error), &error);
    printf("%d tokens sorted in %.0f ms, into %zu bytes\n", infer_model_describe(model)->n_vocab,
           milliseconds() - start, grammar_vocabulary_bytes(vocabulary));

    json *tools = json_of(TOOLS), *limited = json_of("{`type`: `string`, `maxLength`: 1000}");
    const chat_dialect *qwen = family_dialect(QWEN_XML);
    measure("reasoning, then a call", model, vocabulary,
            (grammar_options){qwen, true, tools, .choice = TOOL_CHOICE_REQUIRED},
            PROSE "\n</think>\n\n<tool_call>\n<function=edit>\n<parameter=s>\n" PROSE
                  "\n</parameter>\n</function>\n</tool_call>");
    measure("any object", model, vocabulary, (grammar_options){qwen, .json_content = true},
            "{`tale`: `" PROSE
            "`, `sons`: [{`age`: 30, `gets`: `a mill`}, {`age`: 20, `gets`: `" PROSE "`}]}");
    measure("a string with maxLength", model, vocabulary,
            (grammar_options){qwen, .json_content = true, .schema = limited}, "`" PROSE "`");
    json_free(limited);
    json_free(tools);
    grammar_vocabulary_free(vocabulary);
    infer_model_free(model);
    return 0;
}
