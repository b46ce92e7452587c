// bench_acceptance.c: how often a draft network's first token is the one that is sampled, with the
// sampler's noise and without. Both drafts are made at every position of the same ChatML replies.
#include "decode/drafters.h"
#include "engine/engine.h"
#include "models.h"

enum { N_REPLY = 256, MAX_PROMPT = 128 };

static infer_token shared_draft, greedy_draft;

// Notes both drafts and proposes neither, so that no position is skipped.
static bool propose_both(const draft_network *d, draft_session *ds, int n_tokens,
                         token_draft *draft, int n, infer_error *err) {
    token_draft shared = {0}, greedy = {0};
    (void)draft, (void)n;
    if (!drafting_propose(d, ds, n_tokens, &shared, 1, err)) return false;
    const float temperature = ds->sampling.options.temperature;
    ds->sampling.options.temperature = 0;
    greedy_draft = sampler_draft(d->sampler, ds, n_tokens, &greedy); // from the same logits
    ds->sampling.options.temperature = temperature;
    shared_draft = shared.tokens[0];
    return true;
}

static void measure(infer_model *model, const char *request, infer_sampler_options options) {
    char prompt[256];
    infer_token tokens[MAX_PROMPT];
    infer_error error;
    snprintf(prompt, sizeof prompt, "<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n",
             request);
    const int n_prompt = infer_tokenize(model, prompt, strlen(prompt), INFER_TOKENIZE_SPECIAL,
                                        tokens, MAX_PROMPT, &error);
    infer_session *s = model_session(model);
    infer_sampler *sampler = infer_sampler_new(model, &options, &error);
    bool ok = n_prompt > 0 && sampler && infer_session_sync(s, tokens, n_prompt, &error) >= 0 &&
              infer_session_generate(s, sampler, &error) >= 0; // the first token has no draft
    int n = 0, n_shared = 0, n_greedy = 0;
    for (bool has_ended = false; ok && !has_ended && n < N_REPLY; n++) {
        const infer_token token = infer_session_generate(s, sampler, &error);
        ok = token >= 0;
        n_shared += token == shared_draft;
        n_greedy += token == greedy_draft;
        has_ended = infer_token_flags(model, token) & INFER_TOKEN_STOP;
    }
    model_expect(ok ? s : NULL, &error);
    printf("temperature %.1f: of %3d tokens, %3d with the noise and %3d without: %s\n",
           options.temperature, n, n_shared, n_greedy, request);
    fflush(stdout);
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
    model->speculator.drafters[DRAFTER_NETWORK].propose = propose_both;
    for (int i = 0; i < COUNT_OF(settings); i++)
        for (int j = 0; j < COUNT_OF(requests); j++) measure(model, requests[j], settings[i]);
    infer_model_free(model);
    return 0;
}
