// What speculation costs on a model with random weights: bench_speculation MODEL [ROUNDS].
// Copies of the model take turns on a text that is forced on them.
#include "base/thread.h"
#include "models.h"

enum { CONTEXT = 4096, PERIOD = 200, BURST = 4, MAX_ROUNDS = 200 };

typedef struct runner {
    infer_model *model;
    infer_session *session;
    infer_sampler *sampler;
    const infer_token *text;
} runner;

static void force(void *user, float *logits, int n_vocab) {
    const runner *r = user;
    int n = 0;
    infer_session_tokens(r->session, &n);
    (void)n_vocab;
    logits[r->text[n]] = 1e9F;
}

static void start(runner *r, const char *path, const char *type, int n_draft, infer_token *tokens,
                  int period) {
    r->model = model_open(
        path, (infer_model_options){.n_ctx = CONTEXT, .speculation = type, .n_draft = n_draft});
    r->session = model_session(r->model);
    r->sampler =
        infer_sampler_new(r->model, &(infer_sampler_options){.user = r, .mask = force}, NULL);
    r->text = tokens;
    model_random_tokens(r->model, &(uint64_t){1}, tokens, period);
    for (int i = period; i < CONTEXT; i++) tokens[i] = tokens[i - period];
    infer_session_sync(r->session, tokens, PERIOD + 8, NULL);
}

static double time_steps(runner *r) {
    double seconds = 0;
    for (int i = 0; i < BURST; i++) {
        while (infer_session_describe(r->session)->n_pending == 0)
            infer_session_generate(r->session, r->sampler, NULL);
        seconds -= thread_seconds();
        if (!infer_advance(&r->session, 1, 0, NULL)) abort();
        seconds += thread_seconds();
    }
    return seconds;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static infer_token fresh[CONTEXT], repeated[CONTEXT];
    static double ratios[MAX_ROUNDS];
    int n_rounds = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 64;
    if (argc < 2 || n_rounds < 1 || n_rounds > MAX_ROUNDS) {
        fprintf(stderr, "usage: bench_speculation MODEL [ROUNDS, up to %d]\n", MAX_ROUNDS);
        return 2;
    }
    static runner plain, verifying, hopeless;
    start(&plain, argv[1], "none", 0, fresh, CONTEXT);
    start(&verifying, argv[1], "ngram", 3, repeated, PERIOD);
    start(&hopeless, argv[1], "auto", 0, fresh, CONTEXT);
    double plain_total = 0, hopeless_total = 0;
    for (int i = 0; i < n_rounds; i++) {
        double seconds = time_steps(&plain);
        ratios[i] = time_steps(&verifying) / seconds;
        hopeless_total += time_steps(&hopeless);
        plain_total += seconds;
    }
    qsort(ratios, (size_t)n_rounds, sizeof *ratios, compare);
    printf("a plain step: %.1f ms\n4 rows: %.3f steps (quartiles %.3f and %.3f)\n",
           1e3 * plain_total / (BURST * n_rounds), ratios[n_rounds / 2], ratios[n_rounds / 4],
           ratios[n_rounds * 3 / 4]);
    printf("auto with %s, all wrong: %.3f times as long over %d tokens; %d drafts\n",
           infer_model_describe(hopeless.model)->drafters, hopeless_total / plain_total,
           BURST * n_rounds, (int)infer_session_describe(hopeless.session)->n_drafted);
    return 0;
}
