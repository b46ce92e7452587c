// bench_acceptance.c: how often a draft network's first token is the one that is sampled, with the
// sampler's noise and without. Both are tried with many draws at each position of ChatML replies.
#include "decode/drafters.h"
#include "engine/engine.h"
#include "models.h"

enum { N_REPLY = 256, MAX_PROMPT = 128, N_DRAWS = 32 };

typedef struct tally {
    infer_sampler *judge;   // has the settings of the reply's sampler, and other noise
    infer_sampler *chooser; // holds the draft network's latest logits
    int n_draws, n_shared, n_greedy;
} tally;

// Runs the draft network but proposes nothing, so that no position is skipped.
static bool propose_nothing(const draft_network *d, draft_session *ds, int n_tokens,
                            token_draft *draft, int n, infer_error *err) {
    (void)draft;
    return drafting_propose(d, ds, n_tokens, &(token_draft){0}, n, err);
}

// A mask hook, which sees the model's logits before each pick.
static void compare_drafts(void *user, float *logits, int n_vocab) {
    tally *t = user;
    const token_draft none = {0};
    draft_session ds = {0};
    const infer_token greedy = sampler_draft(t->chooser, &ds, 0, &none);
    (void)n_vocab;
    for (int i = 0; i < N_DRAWS; i++) {
        sampler_share(t->judge, 0, &ds.sampling);
        const infer_token token = infer_sampler_pick(t->judge, logits, NULL, 0, NULL);
        t->n_shared += token == sampler_draft(t->chooser, &ds, 0, &none);
        t->n_greedy += token == greedy;
        t->n_draws++;
    }
}

static void measure(infer_model *model, const char *request, infer_sampler_options options) {
    char prompt[256];
    infer_token tokens[MAX_PROMPT];
    infer_error error;
    snprintf(prompt, sizeof prompt, "<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n",
             request);
    const int n_prompt = infer_tokenize(model, prompt, strlen(prompt), INFER_TOKENIZE_SPECIAL,
                                        tokens, MAX_PROMPT, &error);
    tally t = {.judge = model_expect(infer_sampler_new(model, &options, &error), &error),
               .chooser = model->speculator.network->sampler};
    options.seed++;
    options.user = &t;
    options.mask = compare_drafts;
    infer_sampler *sampler = model_expect(infer_sampler_new(model, &options, &error), &error);
    infer_session *s = model_session(model);

    // The prompt's last token stays pending, so that the reply's first token has a draft too.
    bool ok = n_prompt > 0 && infer_session_sync(s, tokens, n_prompt - 1, &error) >= 0 &&
              infer_session_prepare(s, tokens, n_prompt, NULL, 0, &error) >= 0;
    for (int n = 0; ok && n < N_REPLY; n++) {
        const infer_token token = infer_session_generate(s, sampler, &error);
        ok = token >= 0;
        if (infer_token_flags(model, token) & INFER_TOKEN_STOP) break;
    }
    model_expect(ok ? s : NULL, &error);
    printf("temperature %.1f, %3d tokens: %.3f with the noise, %.3f without: %s\n",
           options.temperature, t.n_draws / N_DRAWS, (double)t.n_shared / t.n_draws,
           (double)t.n_greedy / t.n_draws, request);
    fflush(stdout);
    infer_sampler_free(t.judge);
    infer_sampler_free(sampler);
    infer_session_free(s);
}

int main(int argc, char **argv) {
    static const char *const requests[] = {
        "Write a Python class for an LRU cache, with get, put and unit tests.",
        "Explain in a few paragraphs why the seasons change.",
        "Write a short story about a lighthouse keeper.",
    };
    static const infer_sampler_options settings[] = {
        {.temperature = 0},
        {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F},
        {.temperature = 1},
    };
    if (argc < 3) return fputs("usage: bench_acceptance MODEL DRAFTER [THREADS]\n", stderr), 2;
    infer_model *model = model_open(
        argv[1], (infer_model_options){.n_ctx = MAX_PROMPT + N_REPLY + 2,
                                       .n_threads = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 0,
                                       .draft_path = argv[2],
                                       .n_draft = 1});
    model->speculator.drafters[DRAFTER_LOOKUP] = (drafter){0};
    model->speculator.drafters[DRAFTER_NETWORK].propose = propose_nothing;
    for (int i = 0; i < COUNT_OF(settings); i++)
        for (int j = 0; j < COUNT_OF(requests); j++) measure(model, requests[j], settings[i]);
    infer_model_free(model);
    return 0;
}
