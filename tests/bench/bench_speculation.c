// What speculation costs on a model with random weights: bench_speculation MODEL [ROUNDS].
// Two sessions of one model take turns on a text that is forced on them. Two copies of a model
// would differ by more than what is measured, as their pages lie differently.
#include "engine/engine.h"
#include "models.h"
#include "os/thread.h"

enum { CONTEXT = 4096, PERIOD = 200, MAX_ROUNDS = 800 };

typedef struct tp_rank {
    infer_session *session;
    infer_sampler *sampler;
    infer_token text[CONTEXT];
} tp_rank;

static void force(void *user, float *logits, int n_vocab) {
    const tp_rank *r = user;
    int n = 0;
    infer_session_tokens(r->session, &n);
    (void)n_vocab;
    logits[r->text[n]] = 1e9F;
}

static void start(tp_rank *r, infer_model *model, int period) {
    if (!r->session) {
        r->session = model_session(model);
        r->sampler =
            infer_sampler_new(model, &(infer_sampler_options){.user = r, .mask = force}, NULL);
    }
    model_random_tokens(model, &(uint64_t){1}, r->text, period);
    for (int i = period; i < CONTEXT; i++) r->text[i] = r->text[i - period];
    infer_session_sync(r->session, r->text, PERIOD + 8, NULL);
}

// Asking for logits makes no draft.
static double time_step(tp_rank *r, bool speculates) {
    while (infer_session_describe(r->session)->n_pending == 0)
        infer_session_generate(r->session, r->sampler, NULL);
    double started = thread_seconds();
    if (speculates ? !infer_advance(&r->session, 1, 0, NULL)
                   : !infer_session_logits(r->session, NULL))
        abort();
    return thread_seconds() - started;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static tp_rank plain, drafting;
    static double ratios[MAX_ROUNDS];
    int n_rounds = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 256;
    if (argc < 2 || n_rounds < 4 || n_rounds > MAX_ROUNDS) {
        fprintf(stderr, "usage: bench_speculation MODEL [ROUNDS, from 4 to %d]\n", MAX_ROUNDS);
        return 2;
    }
    infer_model *model = model_open(
        argv[1], (infer_model_options){.n_ctx = CONTEXT, .n_sessions = 2, .speculation = "auto"});
    start(&plain, model, CONTEXT);
    start(&drafting, model, CONTEXT);
    double plain_total = 0, drafting_total = 0;
    for (int i = 0; i < n_rounds; i++) {
        plain_total += time_step(&plain, false);
        drafting_total += time_step(&drafting, true);
    }
    printf("a plain step: %.1f ms\nauto with %s, all wrong: %.3f times as long over %d tokens\n",
           1e3 * plain_total / n_rounds, infer_model_describe(model)->drafters,
           drafting_total / plain_total, n_rounds);

    model->speculator.n_fixed = 3;
    start(&plain, model, PERIOD);
    start(&drafting, model, PERIOD);
    uint64_t n_before = infer_session_describe(drafting.session)->n_drafted;
    int n = n_rounds / 4;
    for (int i = 0; i < n; i++) {
        double seconds = time_step(&plain, false);
        ratios[i] = time_step(&drafting, true) / seconds;
    }
    qsort(ratios, (size_t)n, sizeof *ratios, compare);
    printf("%.2f rows: %.3f steps (quartiles %.3f and %.3f)\n",
           1 + (double)(infer_session_describe(drafting.session)->n_drafted - n_before) / n,
           ratios[n / 2], ratios[n / 4], ratios[n * 3 / 4]);
    return 0;
}
