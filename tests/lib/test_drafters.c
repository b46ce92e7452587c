// Drafters with weights: their logits against other implementations', and how often they are right.
#include "backends.h"

#include "decode/drafters.h"
#include "draft_cases.h"
#include "engine/engine.h"
#include "variants.h"

static test_worker *worker;

// Of `n_rows` drafts after the prompt, for the caller to free.
static float *draft_logits(infer_session *s, const infer_token *tokens, int n_tokens, int n_rows,
                           int *n_reused) {
    const draft_network *d = s->model->speculator.network;
    const size_t n_vocab = (size_t)d->net.n_vocab;
    float *logits = check_alloc((size_t)n_rows * n_vocab, sizeof(float));
    infer_error error;
    *n_reused = infer_session_prepare(s, tokens, n_tokens, NULL, 0, &error);
    int n_pending = infer_session_describe(s)->n_pending;
    CHECK(n_pending == 1 || infer_advance(&s, 1, n_pending - 1, &error), "%s", error.message);
    bool is_block = d->net.draft.kind == DRAFT_DFLASH;
    for (int n = is_block ? n_rows : 1; n <= n_rows; n++) { // a chain keeps only its last
        CHECK(drafting_propose(d, &s->draft, n_tokens, &(token_draft){0}, n, &error), "%s",
              error.message);
        memcpy(logits + (is_block ? 0 : (size_t)(n - 1) * n_vocab), d->logits,
               (is_block ? (size_t)n : 1) * n_vocab * sizeof(float));
    }
    return logits;
}

static void check_reference(const draft_case *c, backend p, int n_batch) {
    size_t size = 0;
    int n_reused = 0;
    float *expected = check_read_file(c->logits, &size);
    infer_model *model = model_open(
        c->target,
        backend_options(p, worker,
                        (infer_model_options){.n_batch = n_batch, .draft_path = c->draft}));
    infer_session *s = model_session(model);
    REQUIRE(model->speculator.network && size == (size_t)c->n_rows * model_row_bytes(model), "%s",
            c->name);
    float *actual = draft_logits(s, c->tokens, c->n_tokens, c->n_rows, &n_reused);
    double error = model_nmse(actual, expected, size / sizeof(float));
    CHECK(error < (p < BACKEND_GPU ? 1e-5 : 1e-3), "%s on %s: NMSE %.3g", c->name, backend_names[p],
          error);
    token_draft draft = {0};
    CHECK(!c->path || (drafting_propose(model->speculator.network, &s->draft, c->n_tokens, &draft,
                                        c->n_rows, NULL) &&
                       memcmp(draft.tokens, c->path, (size_t)c->n_rows * sizeof *c->path) == 0),
          "%s on %s: the selector's path", c->name, backend_names[p]);
    if (check_full()) printf("%s on %s: NMSE %.2g\n", c->name, backend_names[p], error);
    infer_session_free(s);
    backend_free_model(model, p, worker);
    free(actual);
    free(expected);
}

static void test_logits(void) {
    for (int i = 0; i < COUNT_OF(draft_cases); i++) {
        check_reference(&draft_cases[i], BACKEND_CPU, 0);
        check_reference(&draft_cases[i], BACKEND_WORKER, 7);
    }
}

static void test_logits_on_a_gpu(void) {
    if (!backend_exists(BACKEND_GPU)) {
        check_skip("there is no Vulkan device");
        return;
    }
    for (int i = 0; i < COUNT_OF(draft_cases); i++)
        if (check_full() || i == 0 || i == 4 || strcmp(draft_cases[i].name, "dflash2-qwen35") == 0)
            check_reference(&draft_cases[i], BACKEND_GPU, 0);
    if (check_full()) check_reference(&draft_cases[3], BACKEND_GPU_AND_CPU, 0);
}

// A history that was generated, with drafts, or taken from the prompt cache, gives the drafter the
// same as one that is read at once.
static void check_histories(const draft_case *c) {
    enum { N_PROMPT = 300, N_ALL = 450 };
    infer_model *model = model_open(c->target, (infer_model_options){.n_sessions = 2,
                                                                     .n_threads = 1,
                                                                     .device = "cpu",
                                                                     .prompt_cache_limit = 1 << 26,
                                                                     .draft_path = c->draft,
                                                                     .n_draft = 3});
    infer_model *cold = model_open(
        c->target, (infer_model_options){.n_threads = 1, .device = "cpu", .draft_path = c->draft});
    infer_session *sessions[] = {model_session(cold), model_session(model), model_session(model)};
    infer_sampler *sampler = infer_sampler_new(model, NULL, NULL);
    infer_token tokens[N_ALL];
    model_random_tokens(model, &(uint64_t){1}, tokens, N_PROMPT);
    infer_session_sync(sessions[1], tokens, N_PROMPT, NULL);
    int n = N_PROMPT, n_reused = 0;
    for (; n < N_ALL - 20 || infer_session_describe(sessions[1])->n_pending == 0; n++)
        tokens[n] = infer_session_generate(sessions[1], sampler, NULL);
    float *expected = draft_logits(sessions[0], tokens, n, 3, &n_reused);
    for (int i = 1; i < 3; i++) {
        if (i == 2) { // it resumes from the checkpoint
            tokens[N_PROMPT - 2] ^= 1;
            free(expected);
            infer_session_sync(sessions[0], NULL, 0, NULL);
            expected = draft_logits(sessions[0], tokens, n, 3, &n_reused);
        }
        float *actual = draft_logits(sessions[i], tokens, n, 3, &n_reused);
        bool lacks_a_row = i == 2 && !model->net.is_recurrent;
        CHECK(n_reused >= N_PROMPT - 8 &&
                  (lacks_a_row ? model_nmse(actual, expected,
                                            3 * model_row_bytes(model) / sizeof(float)) < 1e-2
                               : memcmp(actual, expected, 3 * model_row_bytes(model)) == 0),
              "%s, way %d, from %d", c->name, i, n_reused);
        CHECK(infer_session_remember(sessions[i], NULL), "%s", c->name);
        free(actual);
    }
    free(expected);
    infer_sampler_free(sampler);
    for (int i = 0; i < 3; i++) infer_session_free(sessions[i]);
    infer_model_free(model);
    infer_model_free(cold);
}

static void test_histories(void) {
    for (int i = 0; i < COUNT_OF(draft_cases); i++) check_histories(&draft_cases[i]);
}

// The share of its drafts that are accepted, in text that the drafter was not trained on.
static double bundled_acceptance(int n_draft, int n_vocab, float temperature,
                                 drafter_propose *propose) {
    static const char *const prompts[] = {"Tell me a story.", "What happened next?",
                                          "The king had a daughter"};
    infer_model *model = model_open(BUNDLED_MODEL, (infer_model_options){.device = "cpu",
                                                                         .speculation = "mtp",
                                                                         .draft_path = BUNDLED_MTP,
                                                                         .n_draft = n_draft,
                                                                         .n_draft_vocab = n_vocab});
    model->speculator.drafters[DRAFTER_NETWORK].propose = propose;
    infer_session *s = model_session(model);
    infer_sampler *sampler =
        infer_sampler_new(model, &(infer_sampler_options){.temperature = temperature}, NULL);
    for (int i = 0; i < COUNT_OF(prompts); i++) {
        infer_token tokens[64];
        infer_session_sync(s, tokens,
                           infer_tokenize(model, prompts[i], strlen(prompts[i]), INFER_TOKENIZE_BOS,
                                          tokens, 64, NULL),
                           NULL);
        for (int n = 0; n < 128; n++) infer_session_generate(s, sampler, NULL);
    }
    double share = (double)s->info.n_accepted / (double)s->info.n_drafted;
    if (check_full())
        printf("%d of %d drafts of %d, from %d tokens\n", (int)s->info.n_accepted,
               (int)s->info.n_drafted, n_draft, model->speculator.network->net.n_vocab);
    infer_sampler_free(sampler);
    infer_session_free(s);
    infer_model_free(model);
    return share;
}

static void test_the_bundled_head_is_accepted(void) {
    double first = bundled_acceptance(1, 0, 0, drafting_propose),
           three = bundled_acceptance(3, 0, 0, drafting_propose),
           partial = bundled_acceptance(1, 400, 0, drafting_propose);
    CHECK(first > 0.75 && three > 0.6, "%.2f of first drafts, and %.2f of three", first, three);
    CHECK(partial > 0.3 && partial < first, "%.2f from part of the vocabulary", partial);
}

static bool propose_greedily(const draft_network *d, draft_session *ds, int n_tokens,
                             token_draft *draft, int n, infer_error *err) {
    ds->sampling.options.temperature = 0;
    return drafting_propose(d, ds, n_tokens, draft, n, err);
}

static void test_shared_noise_is_accepted_more(void) {
    double shared = bundled_acceptance(1, 0, 1, drafting_propose),
           greedy = bundled_acceptance(1, 0, 1, propose_greedily);
    CHECK(shared > greedy + 0.15, "%.2f with the noise, and %.2f without", shared, greedy);
}

// A path is drawn with the sampler's noise, from the candidates alone, and by capped scores.
static void test_a_sampled_path(void) {
    enum { N_CANDIDATES = 5, N_SEEDS = 20 };
    const draft_case *c = &draft_cases[COUNT_OF(draft_cases) - 1];
    infer_model *model = model_open(
        c->target, (infer_model_options){.device = "cpu", .n_threads = 1, .draft_path = c->draft});
    const draft_network *d = model->speculator.network;
    const float cap = d->net.draft.selector.cap, *scores = sampler_draft_logits(d->sampler);
    REQUIRE(cap > 0, "%s caps its scores", c->name);
    infer_session *s = model_session(model);
    free(draft_logits(s, c->tokens, c->n_tokens, 1, &(int){0}));
    for (uint64_t seed = 1; seed <= N_SEEDS; seed++) {
        const infer_sampler_options o = {.temperature = 1, .seed = seed};
        infer_sampler *sampler = infer_sampler_new(model, &o, NULL);
        token_draft draft = {0};
        sampler_share(sampler, c->n_tokens, &s->draft.sampling);
        CHECK(drafting_propose(d, &s->draft, c->n_tokens, &draft, 1, NULL), "a draft");
        int n_capped = 0, n_ruled_out = 0;
        for (int i = 0; i < model->net.n_vocab; i++) {
            n_capped += fabsf(scores[i]) <= cap;
            n_ruled_out += scores[i] == -INFINITY;
        }
        CHECK(n_capped == N_CANDIDATES && n_capped + n_ruled_out == model->net.n_vocab &&
                  draft.tokens[0] == infer_sampler_pick(sampler, scores, NULL, 0, NULL),
              "seed %d: %d candidates", (int)seed, n_capped);
        infer_sampler_free(sampler);
    }
    infer_session_free(s);
    infer_model_free(model);
}

// ---- Suppressed tokens

enum { N_REPLY = 24 };

// A greedy reply to a prompt whose repeats tempt the lookup drafter.
static void reply_to_repeats(infer_bytes bytes, infer_model_options o, infer_sampler_options wanted,
                             infer_token reply[N_REPLY]) {
    infer_error error;
    o.n_ctx = 64;
    o.n_threads = 1;
    o.device = "cpu";
    infer_model *model = model_expect(infer_model_load_memory(&bytes, 1, &o, &error), &error);
    infer_session *s = model_session(model);
    infer_sampler *sampler = infer_sampler_new(model, &wanted, NULL);
    CHECK(infer_session_sync(s, (infer_token[]){5, 6, 7, 5, 6, 7, 5, 6}, 8, NULL) == 0, "a prompt");
    for (int i = 0; i < N_REPLY; i++) reply[i] = infer_session_generate(s, sampler, NULL);
    infer_sampler_free(sampler);
    infer_session_free(s);
    backend_free_model(model, o.workers ? BACKEND_WORKER : BACKEND_CPU, worker);
}

// The file's list does what a caller's bans do, with each drafter and with a tensor split.
static void test_suppressed_tokens(void) {
    static const struct {
        const char *speculation;
        int n_draft;
        bool is_split;
    } ways[] = {{"none", 0, false}, {"ngram", 4, false}, {"mtp", 4, false}, {"auto", 0, true}};
    const infer_bytes plain = variant_of("qwen35", "");
    infer_token unbanned[N_REPLY], expected[N_REPLY], actual[N_REPLY];
    reply_to_repeats(plain, (infer_model_options){0}, (infer_sampler_options){0}, unbanned);
    const infer_logit_bias bans[] = {
        {7, -INFINITY}, {unbanned[0], -INFINITY}, {unbanned[1], -INFINITY}};
    char edit[96];
    snprintf(edit, sizeof edit, "tokenizer.ggml.suppress_tokens={7,%d,%d,-1,9999}", unbanned[0],
             unbanned[1]);
    const infer_bytes listing = variant_of("qwen35", edit);
    for (int i = 0; i < COUNT_OF(ways); i++) {
        infer_model_options o =
            ways[i].is_split ? tensor_halves(worker->address) : (infer_model_options){0};
        o.speculation = ways[i].speculation;
        o.n_draft = ways[i].n_draft;
        reply_to_repeats(plain, o, (infer_sampler_options){.biases = bans, .n_biases = 3},
                         expected);
        reply_to_repeats(listing, o, (infer_sampler_options){0}, actual);
        CHECK(actual[0] >= 0 && actual[0] != unbanned[0] &&
                  memcmp(actual, expected, sizeof actual) == 0,
              "way %d", i);
    }
    free((void *)plain.data);
    free((void *)listing.data);
}

int main(void) {
    worker = worker_start((infer_worker_options){.device = "cpu"});
    RUN(test_logits);
    RUN(test_logits_on_a_gpu);
    RUN(test_histories);
    RUN(test_the_bundled_head_is_accepted);
    RUN(test_shared_noise_is_accepted_more);
    RUN(test_a_sampled_path);
    RUN(test_suppressed_tokens);
    worker_stop(worker);
    return check_summary();
}
