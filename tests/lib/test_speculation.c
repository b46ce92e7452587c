// Speculation: the text is that of plain decoding whatever is drafted, and good drafts are
// accepted.
#include "backends.h"

#include "draft_cases.h"
#include "engine/engine.h"
#include "failing_allocator.h"
#include "scratch.h"
#include "variants.h"

enum { N_PROMPT = 40, N_REPLY = 150, N_ALL = N_PROMPT + N_REPLY };

// These keep histories of their last rows.
static const char *const history_paths[] = {
    FIXTURES "models/deepseek4.gguf", FIXTURES "models/inkling2_loop.gguf",
    FIXTURES "models/qwen4exp.gguf",  FIXTURES "models/glm5-next.gguf",
    FIXTURES "models/lfm2.gguf",      FIXTURES "models/lfm3.gguf"};

static test_worker *worker;

typedef struct transcript {
    infer_token tokens[N_ALL];
    infer_session_info info;
} transcript;

static infer_sampler *new_sampler(const infer_model *model, bool is_greedy) {
    const infer_sampler_options seeded = {0.9F, 20, .repeat_penalty = 1.1F, .seed = 7};
    return infer_sampler_new(model, is_greedy ? NULL : &seeded, NULL);
}

static transcript generate(infer_model *model, const infer_token *prompt, int n_prompt,
                           bool is_greedy) {
    transcript t = {0};
    infer_session *s = model_session(model);
    infer_sampler *sampler = new_sampler(model, is_greedy);
    infer_error error;
    memcpy(t.tokens, prompt, (size_t)n_prompt * sizeof *prompt);
    model_expect(infer_session_sync(s, prompt, n_prompt, &error) >= 0 ? s : NULL, &error);
    for (int i = n_prompt; i < N_ALL; i++)
        model_expect((t.tokens[i] = infer_session_generate(s, sampler, &error)) >= 0 ? s : NULL,
                     &error);
    t.info = *infer_session_describe(s);
    infer_sampler_free(sampler);
    infer_session_free(s);
    return t;
}

static infer_model *open_plain(const char *path) {
    return model_open(
        path, (infer_model_options){.n_threads = 1, .device = "cpu", .speculation = "none"});
}

static transcript generate_plainly(const char *path, bool is_greedy) {
    infer_model *model = open_plain(path);
    infer_token prompt[N_PROMPT];
    model_random_tokens(model, &(uint64_t){1}, prompt, N_PROMPT);
    transcript t = generate(model, prompt, N_PROMPT, is_greedy);
    infer_model_free(model);
    return t;
}

static bool same_text(const transcript *a, const transcript *b) {
    return memcmp(a->tokens, b->tokens, sizeof a->tokens) == 0;
}

// ---- A drafter that knows the text, and is wrong at each position in turn

static struct {
    const transcript *truth;
    drafter_propose *inner; // is run, and overruled
    int n_calls, n_right;
} oracle;

static bool oracle_propose(const draft_network *d, draft_session *ds, int n_tokens, token_draft *g,
                           int n, infer_error *err) {
    if (oracle.inner && !oracle.inner(d, ds, n_tokens, g, n, err)) return false;
    int wrong = oracle.n_calls++ % (n + 1);
    for (g->n = 0; g->n < n && n_tokens + g->n < N_ALL; g->n++)
        g->tokens[g->n] = oracle.truth->tokens[n_tokens + g->n] ^ (g->n == wrong);
    oracle.n_right += min_int(wrong, g->n);
    return true;
}

static void consult_oracle(infer_model *model, const transcript *truth) {
    drafter *d = model->speculator.drafters;
    oracle.truth = truth;
    oracle.inner = d[DRAFTER_NETWORK].propose;
    oracle.n_calls = oracle.n_right = 0;
    d[DRAFTER_LOOKUP] = (drafter){0};
    d[DRAFTER_NETWORK] = (drafter){
        oracle_propose, .n_most = oracle.inner ? d[DRAFTER_NETWORK].n_most : INFER_MAX_DRAFT};
}

static void check_rejections(const char *path, infer_model_options o, backend p) {
    for (int is_greedy = 0; is_greedy < 2; is_greedy++) {
        const transcript plain = generate_plainly(path, is_greedy);
        o.n_draft = is_greedy ? INFER_MAX_DRAFT : 4;
        o.n_threads = 1 + is_greedy;
        infer_model *model = model_open(path, backend_options(p, worker, o));
        transcript t = generate(model, plain.tokens, N_PROMPT, is_greedy);
        CHECK(same_text(&t, &plain) && t.info.n_drafted > 0, "%s with %s on %s", path,
              model->info.drafters, backend_names[p]);
        consult_oracle(model, &plain);
        t = generate(model, plain.tokens, N_PROMPT, is_greedy);
        CHECK(same_text(&t, &plain), "%s on %s, with rejections everywhere", path,
              backend_names[p]);
        CHECK(oracle.n_calls > INFER_MAX_DRAFT && t.info.n_accepted == (uint64_t)oracle.n_right,
              "%s: %d of %d", path, (int)t.info.n_accepted, oracle.n_right);
        backend_free_model(model, p, worker);
    }
}

static void test_lookup_keeps_the_text(void) {
    static const char *const paths[] = {HYBRID_MODEL,
                                        WINDOWED_MODEL,
                                        SPLIT_MODEL,
                                        FIXTURES "models/gemma4-e2b.gguf",
                                        FIXTURES "models/qwen2.gguf",
                                        DENSE_MODEL,
                                        INDEXED_MODEL,
                                        FIXTURES "models/qwen3next.gguf",
                                        FIXTURES "models/gemma4-routed.gguf"};
    for (int i = 0; i < (check_full() ? COUNT_OF(paths) : 4); i++)
        for (backend p = BACKEND_CPU; p <= BACKEND_WORKER; p++)
            check_rejections(paths[i], (infer_model_options){.speculation = "ngram"}, p);
}

static void test_histories_undo_rejected_rows(void) {
    for (int i = 0; i < COUNT_OF(history_paths); i++)
        for (backend p = BACKEND_CPU; p <= BACKEND_WORKER; p++)
            if (check_full() || (int)p == i % 2)
                check_rejections(
                    history_paths[i],
                    (infer_model_options){.speculation = "draft", .draft_path = DENSE_MODEL}, p);
}

static void test_a_small_model_keeps_the_text(void) {
    static const char *const pairs[][2] = {
        {HYBRID_MODEL, DENSE_MODEL}, {WINDOWED_MODEL, HYBRID_MODEL}, {SPLIT_MODEL, WINDOWED_MODEL}};
    for (int i = 0; i < COUNT_OF(pairs); i++)
        for (backend p = BACKEND_CPU; p <= BACKEND_WORKER; p++)
            if (check_full() || (int)p == i % 2)
                check_rejections(
                    pairs[i][0],
                    (infer_model_options){.speculation = "draft", .draft_path = pairs[i][1]}, p);
}

// A drafter that lacked its per-layer inputs, or its convolutions' histories, would go astray.
static void test_a_model_agrees_with_itself(void) {
    static const char *const paths[] = {FIXTURES "models/gemma4-e2b.gguf",
                                        FIXTURES "models/lfm2.gguf"};
    for (int i = 0; i < COUNT_OF(paths); i++) {
        const transcript plain = generate_plainly(paths[i], true);
        infer_model *model = model_open(paths[i], (infer_model_options){.n_threads = 1,
                                                                        .device = "cpu",
                                                                        .speculation = "draft",
                                                                        .draft_path = paths[i],
                                                                        .n_draft = 4});
        const transcript t = generate(model, plain.tokens, N_PROMPT, true);
        CHECK(same_text(&t, &plain) && t.info.n_accepted > 0 &&
                  t.info.n_accepted + 4 >= t.info.n_drafted,
              "%s: %d of %d", paths[i], (int)t.info.n_accepted, (int)t.info.n_drafted);
        infer_model_free(model);
    }
}

static void test_heads_keep_the_text(void) {
    for (int i = 0; i < COUNT_OF(draft_cases); i++)
        for (backend p = BACKEND_CPU; p <= BACKEND_WORKER; p++)
            if (check_full() || (int)p == i % 2)
                check_rejections(
                    draft_cases[i].target,
                    (infer_model_options){
                        .speculation = strstr(draft_cases[i].name, "dflash") ? "dflash" : "mtp",
                        .draft_path = draft_cases[i].draft},
                    p);
}

// A GPU's own text may differ, so it is made to follow the CPU's, and its logits are compared.
static void force_text(void *user, float *logits, int n_vocab) {
    infer_token next = oracle.truth->tokens[(*(infer_session **)user)->cursor.n_tokens];
    for (int i = 0; i < n_vocab; i++) logits[i] = i == next ? 0 : -INFINITY;
}

static void test_a_gpu_undoes_rejected_rows(void) {
    if (!backend_exists(BACKEND_GPU)) {
        check_skip("there is no Vulkan device");
        return;
    }
    for (int i = 0; i < (check_full() ? 3 : 1); i++) {
        const char *path = i < 2 ? HYBRID_MODEL : WINDOWED_MODEL;
        const transcript plain = generate_plainly(path, false);
        infer_model *cold = open_plain(path),
                    *model = model_open(
                        path, backend_options(i == 1 ? BACKEND_GPU_AND_CPU : BACKEND_GPU, worker,
                                              (infer_model_options){.n_draft = 11}));
        infer_session *s = model_session(model);
        infer_sampler *sampler = infer_sampler_new(
            model, &(infer_sampler_options){.user = &s, .mask = force_text}, NULL);
        consult_oracle(model, &plain);
        infer_session_sync(s, plain.tokens, N_PROMPT, NULL);
        for (int at = N_PROMPT; at < N_ALL - 20; at++) {
            infer_session_generate(s, sampler, NULL);
            if (infer_session_describe(s)->n_pending == 0)
                CHECK(agrees_with_cold_run(cold, s, false), "%s at %d", path, at);
        }
        CHECK(s->info.n_accepted > 60, "%d accepted", (int)s->info.n_accepted);
        infer_sampler_free(sampler);
        infer_session_free(s);
        infer_model_free(model);
        infer_model_free(cold);
    }
}

// These models meet near ties, which the CPU or a GEMM would break differently. So the reference is
// the same GPU with no drafts, and the drafts are short enough for mat-vecs.
static void check_histories_on_a_gpu(const char *path) {
    const transcript plain = generate_plainly(path, false);
    const infer_model_options o = {.n_draft = 7, .n_sessions = 2};
    infer_model *model = model_open(path, backend_options(BACKEND_GPU, worker, o));
    infer_session *s = model_session(model), *twin = model_session(model);
    infer_sampler *sampler =
        infer_sampler_new(model, &(infer_sampler_options){.user = &s, .mask = force_text}, NULL);
    consult_oracle(model, &plain);
    infer_session_sync(s, plain.tokens, N_PROMPT, NULL);
    infer_session_sync(twin, plain.tokens, N_PROMPT, NULL);
    for (int at = N_PROMPT; at < N_ALL - 20; at++) {
        infer_session_generate(s, sampler, NULL);
        infer_session_append(twin, plain.tokens + at, 1, NULL);
        const float *expected = infer_session_logits(twin, NULL);
        if (infer_session_describe(s)->n_pending > 0) continue;
        const double error = model_nmse(infer_session_logits(s, NULL), expected,
                                        model_row_bytes(model) / sizeof(float));
        CHECK(error < 1e-4, "%s at %d: NMSE %.3g", path, at, error);
    }
    CHECK(s->info.n_accepted > 60, "%d accepted", (int)s->info.n_accepted);
    infer_sampler_free(sampler);
    infer_session_free(s);
    infer_session_free(twin);
    infer_model_free(model);
}

static void test_a_gpu_undoes_histories(void) {
    if (!backend_exists(BACKEND_GPU)) {
        check_skip("there is no Vulkan device");
        return;
    }
    for (int i = 0; i < COUNT_OF(history_paths); i++) check_histories_on_a_gpu(history_paths[i]);
}

// ---- Acceptance

static infer_model *open_with_twin(const char *path, int n_sessions) {
    return model_open(path, (infer_model_options){.n_threads = 1,
                                                  .n_sessions = n_sessions,
                                                  .device = "cpu",
                                                  .speculation = "draft",
                                                  .draft_path = path,
                                                  .n_draft = 4});
}

// A model is its own best drafter, if the drafter's state is put right after each round, and if it
// has the sampler's noise and penalties.
static void test_a_twin_is_always_right(void) {
    static const char *const paths[] = {HYBRID_MODEL, DENSE_MODEL, WINDOWED_MODEL};
    for (int i = 0; i < COUNT_OF(paths); i++) {
        infer_model *model = open_with_twin(paths[i], 1);
        for (int is_greedy = 0; is_greedy < 2; is_greedy++) {
            const transcript plain = generate_plainly(paths[i], is_greedy);
            transcript t = generate(model, plain.tokens, N_PROMPT, is_greedy);
            CHECK(same_text(&t, &plain) && t.info.n_accepted >= N_REPLY * 4 / 5 - 4 &&
                      t.info.n_accepted + 4 >= t.info.n_drafted,
                  "%s: %d of %d", paths[i], (int)t.info.n_accepted, (int)t.info.n_drafted);
        }
        infer_model_free(model);
    }
}

// Writes the dense model with a padded vocabulary, in which its tied embedding comes twice.
static void write_padded_model(const char *path) {
    const infer_bytes plain = variant_of("llama", "");
    arena a = {0};
    const gguf g = variant_tables(plain, &a);
    gguf_tensor *table = g.tensors + (gguf_find_tensor(&g, "token_embd.weight") - g.tensors);
    uint8_t *bytes = arena_alloc(&a, plain.size + 2 * table->size, 1, NULL);
    memcpy(bytes, plain.data, plain.size);
    for (size_t i = 0; i < 2; i++)
        memcpy(bytes + plain.size + i * table->size, bytes + table->offset, table->size);
    table->offset = plain.size;
    table->size *= 2;
    table->dims[1] *= 2;
    const infer_bytes padded =
        variant_with_tensors((infer_bytes){bytes, plain.size}, g.tensors, g.n_tensors);
    scratch_write(path, padded.data, padded.size);
    free((void *)padded.data);
    free((void *)plain.data);
    arena_free(&a);
}

// Noise goes by the target's ids, so a twin drafts every token that both of them have.
static void test_unequal_vocabularies(void) {
    enum { N_PLAIN = 301 };
    static const struct {
        bool is_target_padded;
        int n_draft_vocab;
        int gap, last; // the drafter lacks the tokens from the one up to the other
    } cases[] = {
        {false, 0, 0, 0},
        {false, 100, 100, N_PLAIN},
        {false, 200, 200, N_PLAIN},
        {true, 0, N_PLAIN, 2 * N_PLAIN},
        {true, 100, 100, N_PLAIN - 100},
    };
    const disk_path folder = scratch_make(), padded = disk_join(folder.text, "padded", ".gguf");
    write_padded_model(padded.text);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const bool is_padded = cases[i].is_target_padded;
        infer_model *model =
            model_open(is_padded ? padded.text : DENSE_MODEL,
                       (infer_model_options){.n_threads = 1,
                                             .device = "cpu",
                                             .speculation = "draft",
                                             .draft_path = is_padded ? DENSE_MODEL : padded.text,
                                             .n_draft = 1,
                                             .n_draft_vocab = cases[i].n_draft_vocab});
        infer_session *s = model_session(model);
        int n_common = 0;
        for (uint64_t seed = 0; seed < 60; seed++) {
            infer_sampler *sampler = infer_sampler_new(
                model, &(infer_sampler_options){.temperature = 5, .seed = seed}, NULL);
            infer_session_prepare(s, draft_prompt, 1, NULL, 0, NULL);
            const uint64_t n_before = s->info.n_accepted;
            const infer_token token = infer_session_generate(s, sampler, NULL);
            const bool is_common =
                token < N_PLAIN && (token < cases[i].gap || token >= cases[i].last);
            CHECK(s->info.n_accepted - n_before == is_common, "case %d, token %d", i, token);
            n_common += is_common;
            infer_sampler_free(sampler);
            infer_session_sync(s, NULL, 0, NULL);
        }
        CHECK(n_common > 5, "case %d: %d tokens in common", i, n_common);
        infer_session_free(s);
        infer_model_free(model);
    }
    scratch_remove(folder.text);
}

// Sessions that step together each draft with their own sampler's noise.
static void test_each_user_has_its_noise(void) {
    enum { N_USERS = 3, N_ROUNDS = 10 };
    static const infer_logit_bias bias = {7, 3};
    const infer_sampler_options settings[N_USERS] = {
        {.temperature = 1, .top_p = 0.9F, .seed = 1},
        {.temperature = 1, .presence_penalty = 2, .seed = 2, .biases = &bias, .n_biases = 1},
        {.temperature = 0},
    };
    infer_model *model = open_with_twin(HYBRID_MODEL, N_USERS);
    infer_session *sessions[N_USERS];
    infer_sampler *samplers[N_USERS];
    for (int i = 0; i < N_USERS; i++) {
        sessions[i] = model_session(model);
        samplers[i] = infer_sampler_new(model, &settings[i], NULL);
        infer_session_sync(sessions[i], draft_prompt, 5 + 10 * i, NULL);
    }
    for (int round = 0; round <= N_ROUNDS; round++) {
        for (int i = 0; i < N_USERS; i++) {
            while (infer_session_describe(sessions[i])->n_pending == 0)
                infer_session_generate(sessions[i], samplers[i], NULL);
            if (round == N_ROUNDS) infer_sampler_free(samplers[i]); // a step may outlive it
        }
        REQUIRE(infer_advance(sessions, N_USERS, 0, NULL), "round %d", round);
    }
    for (int i = 0; i < N_USERS; i++) {
        CHECK(sessions[i]->info.n_accepted == (uint64_t)4 * N_ROUNDS, "user %d: %d accepted", i,
              (int)sessions[i]->info.n_accepted);
        infer_session_free(sessions[i]);
    }
    infer_model_free(model);
}

// The noise belongs to the sampler, so its text and its drafts go on in a restored session.
static void test_noise_after_a_restore(void) {
    const disk_path folder = scratch_make(), saved = disk_join(folder.text, "session", "");
    const transcript plain = generate_plainly(HYBRID_MODEL, false);
    infer_model *model = open_with_twin(HYBRID_MODEL, 2);
    infer_session *first = model_session(model), *second = model_session(model);
    infer_sampler *sampler = new_sampler(model, false);
    infer_session_sync(first, plain.tokens, N_PROMPT, NULL);
    for (int i = 0; i < 23; i++) infer_session_generate(first, sampler, NULL);
    CHECK(infer_session_save(first, saved.text, NULL) &&
              infer_session_restore(second, saved.text, NULL),
          "saving and restoring");
    for (int i = 23; i < N_REPLY; i++) infer_session_generate(second, sampler, NULL);
    CHECK(memcmp(second->tokens, plain.tokens, sizeof plain.tokens) == 0 &&
              second->info.n_accepted > N_REPLY / 2 &&
              second->info.n_accepted + 4 >= second->info.n_drafted,
          "%d of %d", (int)second->info.n_accepted, (int)second->info.n_drafted);
    infer_sampler_free(sampler);
    infer_session_free(first);
    infer_session_free(second);
    infer_model_free(model);
    scratch_remove(folder.text);
}

static void test_lookup_copies(void) {
    infer_model *model =
        model_open(BUNDLED_MODEL,
                   (infer_model_options){.device = "cpu", .speculation = "ngram", .n_draft = 8});
    transcript truth = {0};
    model_random_tokens(model, &(uint64_t){2}, truth.tokens, N_ALL / 2);
    memcpy(truth.tokens + N_ALL / 2, truth.tokens, N_ALL / 2 * sizeof *truth.tokens);
    truth.tokens[N_ALL * 3 / 4] ^= 1;
    oracle.truth = &truth;
    infer_session *s = model_session(model);
    infer_sampler *sampler =
        infer_sampler_new(model, &(infer_sampler_options){.user = &s, .mask = force_text}, NULL);
    infer_session_sync(s, truth.tokens, N_ALL / 2, NULL);
    for (int at = N_ALL / 2; at < N_ALL; at++)
        CHECK(infer_session_generate(s, sampler, NULL) == truth.tokens[at], "%d", at);
    CHECK(s->info.n_accepted >= N_ALL / 2 * 8 / 10, "%d of the copy's %d tokens",
          (int)s->info.n_accepted, N_ALL / 2);
    infer_sampler_free(sampler);
    infer_session_free(s);
    infer_model_free(model);
}

// ---- The length of drafts, for made-up times

static bool propose_zeros(const draft_network *d, draft_session *ds, int n_tokens, token_draft *g,
                          int n, infer_error *err) {
    (void)d, (void)ds, (void)n_tokens, (void)err;
    g->n = n;
    oracle.n_calls += n;
    return true;
}

// Returns the tokens for each unit of time, where a row adds `row_cost` and a guess costs 0.15.
static double simulate(double chance, double row_cost, int n_tokens) {
    speculator sp = {.drafters[DRAFTER_NETWORK] = {propose_zeros, .n_most = INFER_MAX_DRAFT}};
    draft_session session = {0};
    uint64_t seed = 3;
    double time = 0;
    int n_made = 0;
    while (n_made < n_tokens) {
        infer_token draft[INFER_MAX_DRAFT];
        oracle.n_calls = 0;
        sp.drafters[DRAFTER_NETWORK].seconds = 0.15 * sp.seconds;
        speculation_step planned = speculation_begin(&sp, 1, 1);
        int n_draft = speculation_draft(&sp, &planned, &session, 1, draft, INFER_MAX_DRAFT, NULL);
        double cost = 1 + row_cost * n_draft;
        speculation_time(&sp, 1 + n_draft, cost * (1 + 0.2 * check_uniform(&seed)));
        time += cost + 0.15 * oracle.n_calls;
        bool is_right = true;
        for (int i = 0; is_right && i <= n_draft; i++) {
            is_right = check_below(&seed, 1000) < 1000 * chance;
            speculation_score(&session.stats, is_right ? 0 : 1);
            n_made++;
        }
    }
    return n_made / time;
}

static void test_the_length_follows_what_pays(void) {
    static const double chances[] = {0, 0.3, 0.6, 0.8, 0.95}, row_costs[] = {0.01, 0.1, 0.3, 1};
    for (int i = 0; i < COUNT_OF(chances) * COUNT_OF(row_costs); i++) {
        double chance = chances[i % COUNT_OF(chances)], row_cost = row_costs[i / COUNT_OF(chances)],
               best = 1;
        for (int n = 1; n <= INFER_MAX_DRAFT; n++)
            best =
                fmax(best, (1 - pow(chance, n + 1)) / (1 - chance) / (1 + (row_cost + 0.15) * n));
        double rate = simulate(chance, row_cost, 1000);
        CHECK(rate > best * (chance == 0 ? 0.97 : 0.88),
              "a chance of %g, rows at %g: %.3f, not %.3f", chance, row_cost, rate, best);
    }
}

// ---- With the rest of the library

static void test_several_users(void) {
    enum { N_USERS = 4 };
    for (backend p = BACKEND_CPU; p <= BACKEND_WORKER; p++) {
        infer_model *plain = open_plain(BUNDLED_MODEL);
        infer_model *model = model_open(
            BUNDLED_MODEL, backend_options(p, worker,
                                           (infer_model_options){.n_sessions = N_USERS,
                                                                 .n_batch = 24,
                                                                 .draft_path = BUNDLED_MTP,
                                                                 .n_draft = 7,
                                                                 .prompt_cache_limit = 1 << 24}));
        transcript alone[N_USERS];
        infer_session *sessions[N_USERS];
        infer_sampler *samplers[N_USERS];
        for (int i = 0; i < N_USERS; i++) {
            infer_token prompt[N_ALL];
            model_random_tokens(model, &(uint64_t){(uint64_t)i}, prompt, N_ALL);
            alone[i] = generate(plain, prompt, 1 + 30 * i, i % 2);
            samplers[i] = new_sampler(model, i % 2);
            CHECK(infer_session_prepare(sessions[i] = model_session(model), prompt, 1 + 30 * i,
                                        NULL, 0, NULL) == 0,
                  "user %d", i);
        }
        for (int n_busy = N_USERS, round = 0; n_busy > 0; round++) {
            infer_session *busy[N_USERS];
            n_busy = 0;
            for (int i = 0; i < N_USERS; i++) {
                infer_session *s = sessions[i];
                while (s->cursor.n_tokens < N_ALL && infer_session_describe(s)->n_pending == 0)
                    infer_session_generate(s, samplers[i], NULL);
                if (s->cursor.n_tokens < N_ALL) busy[n_busy++] = s;
            }
            if (round == 2)
                CHECK(sessions[0]->cursor.n_tokens >= 3 && sessions[3]->cursor.n_evaluated == 0,
                      "prompts wait their turn");
            REQUIRE(infer_advance(busy, n_busy, 20, NULL), "round %d", round);
        }
        for (int i = 0; i < N_USERS; i++) {
            CHECK(memcmp(sessions[i]->tokens, alone[i].tokens, sizeof alone[i].tokens) == 0 &&
                      sessions[i]->info.n_accepted > 0,
                  "user %d", i);
            infer_sampler_free(samplers[i]);
            infer_session_free(sessions[i]);
        }
        backend_free_model(model, p, worker);
        infer_model_free(plain);
    }
}

// Another session takes the history over from a file, and then from the prompt cache.
static void check_handing_over(infer_model *cold, infer_session *s, const char *saved) {
    const session_cursor *c = &s->cursor;
    const int n_settled = c->n_evaluated - c->n_replayed;
    infer_session *other = model_session(s->model);
    infer_error error = {0};
    CHECK(infer_session_save(s, saved, &error) && infer_session_restore(other, saved, &error) &&
              other->cursor.n_evaluated == n_settled && agrees_with_cold_run(cold, other, true),
          "%s, a file of %d: %s", cold->info.architecture, n_settled, error.message);
    infer_session_free(other);
    other = model_session(s->model);
    CHECK(infer_session_remember(s, NULL) &&
              infer_session_sync(other, oracle.truth->tokens, n_settled + 1, NULL) == n_settled &&
              agrees_with_cold_run(cold, other, true),
          "%s, a cached prompt of %d", cold->info.architecture, n_settled);
    infer_session_free(other);
}

// Whatever follows a round finds the history that was generated, and not the one that was drafted.
static void check_edits_between_rounds(const char *path, bool has_cache, int n_turns) {
    const disk_path folder = scratch_make(), saved = disk_join(folder.text, "session", "");
    const transcript plain = generate_plainly(path, false);
    infer_model *cold = open_plain(path),
                *model = model_open(
                    path, (infer_model_options){.n_ctx = N_ALL,
                                                .n_sessions = 2,
                                                .device = "cpu",
                                                .prompt_cache_limit = has_cache ? 1 << 26 : 0,
                                                .n_draft = 6});
    infer_session *s = model_session(model);
    infer_sampler *sampler =
        infer_sampler_new(model, &(infer_sampler_options){.user = &s, .mask = force_text}, NULL);
    uint64_t seed = 4;
    int n_with_replays = 0;
    consult_oracle(model, &plain);
    for (int turn = 0, n = N_PROMPT; turn < n_turns; turn++) {
        if (turn % 2) n = max_int(n - check_below(&seed, 6), 1);
        if (n >= N_ALL - 1) n = N_PROMPT;
        if (turn % 2 || n != s->cursor.n_tokens)
            infer_session_sync(s, plain.tokens, n, NULL);
        else
            infer_session_append(s, plain.tokens + n++, 1, NULL);
        for (int left = check_below(&seed, 12); left > 0 && n < N_ALL; left--, n++)
            infer_session_generate(s, sampler, NULL);
        n_with_replays += s->cursor.n_replayed > 0;
        if (has_cache && s->cursor.n_replayed > 0) check_handing_over(cold, s, saved.text);
        if (turn % 3 == 0)
            CHECK(s->cursor.n_tokens == n && agrees_with_cold_run(cold, s, true), "%s, turn %d",
                  path, turn);
    }
    CHECK(n_with_replays >= 4, "%s: %d turns ended in a draft", path, n_with_replays);
    infer_sampler_free(sampler);
    infer_session_free(s);
    infer_model_free(model);
    infer_model_free(cold);
    scratch_remove(folder.text);
}

static void test_edits_between_rounds(void) {
    check_edits_between_rounds(HYBRID_MODEL, false, 150);
    for (int i = 0; i < COUNT_OF(history_paths); i++) {
        check_edits_between_rounds(history_paths[i], true, check_full() ? 150 : 12);
        if (check_full()) check_edits_between_rounds(history_paths[i], false, 150);
    }
}

static void test_refusals(void) {
    static const struct {
        const char *path, *type, *draft_path, *message;
    } cases[] = {
        {FIXTURES "drafts/dflash.gguf", NULL, NULL, "it is a drafter"},
        {FIXTURES "drafts/qwen4exp-mtp-shared.gguf", NULL, NULL, "it is a drafter"},
        {HYBRID_MODEL, "eagle", NULL, "not one of auto"},
        {DENSE_MODEL, "mtp", NULL, "has no MTP head"},
        {HYBRID_MODEL, "dflash", NULL, "no drafter was given"},
        {HYBRID_MODEL, "dflash", DENSE_MODEL, "is a draft model, not a DFlash model"},
        {HYBRID_MODEL, NULL, BUNDLED_MODEL, "vocabulary"},
        {HYBRID_MODEL, NULL, BUNDLED_MTP, "a model of"},
        {FIXTURES "models/inkling2_loop.gguf", NULL, FIXTURES "drafts/dflash2-qwen35.gguf",
         "dflash.target_visits must name"},
        {FIXTURES "models/qwen4exp.gguf", NULL, FIXTURES "drafts/dflash.gguf", "only DFlash 2"},
        {FIXTURES "models/qwen4exp.gguf", NULL, FIXTURES "drafts/dflash2-qwen35.gguf",
         "takes in n-grams"},
        {HYBRID_MODEL, NULL, "nowhere.gguf", "nowhere.gguf"},
        {FIXTURES "models/deepseek4.gguf", NULL, FIXTURES "drafts/qwen4exp-mtp.gguf",
         "cannot draft for this model"},
        {HYBRID_MODEL, "draft", FIXTURES "models/inkling2_loop.gguf", "cannot be a drafter"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error = {0};
        infer_model *model = infer_model_load(
            cases[i].path,
            &(infer_model_options){.speculation = cases[i].type, .draft_path = cases[i].draft_path},
            &error);
        CHECK(!model && strstr(error.message, cases[i].message), "%s: %s", cases[i].message,
              error.message);
        infer_model_free(model);
    }
}

static void test_each_allocation_fails(void) {
    disk_path folder = scratch_make(), saved = disk_join(folder.text, "session", "");
    const infer_token tokens[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
    failing_allocator b = {-1, 0};
    for (int n = 0; b.left < 0; n++) {
        b.left = n;
        infer_error error = {0};
        const infer_model_options o = {.n_ctx = 64,
                                       .n_threads = 1,
                                       .user = &b,
                                       failing_allocate,
                                       failing_release,
                                       .device = "cpu",
                                       .prompt_folder = folder.text,
                                       .draft_path = BUNDLED_MTP,
                                       .n_draft = 2};
        infer_model *model = infer_model_load(BUNDLED_MODEL, &o, &error);
        infer_session *s = model ? infer_session_new(model, NULL, &error) : NULL;
        infer_sampler *sampler = s ? infer_sampler_new(model, NULL, &error) : NULL;
        bool ok = sampler && infer_session_sync(s, tokens, 12, &error) >= 0 &&
                  infer_session_generate(s, sampler, &error) >= 0 &&
                  infer_session_generate(s, sampler, &error) >= 0 &&
                  infer_session_save(s, saved.text, &error) &&
                  infer_session_sync(s, tokens + 1, 11, &error) >= 0 &&
                  infer_session_restore(s, saved.text, &error) &&
                  (infer_session_remember(s, &error) && infer_model_save_prompts(model, &error));
        infer_sampler_free(sampler);
        infer_session_free(s);
        infer_model_free(model);
        CHECK(b.live == 0 && (ok || (b.left < 0 && error.code == INFER_ERROR_MEMORY)),
              "allocation %d: %s", n, error.message);
    }
    scratch_remove(folder.text);
}

int main(void) {
    worker = worker_start((infer_worker_options){.device = "cpu"});
    RUN(test_lookup_keeps_the_text);
    RUN(test_histories_undo_rejected_rows);
    RUN(test_a_small_model_keeps_the_text);
    RUN(test_a_model_agrees_with_itself);
    RUN(test_heads_keep_the_text);
    RUN(test_a_gpu_undoes_rejected_rows);
    if (check_full()) RUN(test_a_gpu_undoes_histories);
    RUN(test_a_twin_is_always_right);
    RUN(test_unequal_vocabularies);
    RUN(test_each_user_has_its_noise);
    RUN(test_noise_after_a_restore);
    RUN(test_lookup_copies);
    RUN(test_the_length_follows_what_pays);
    RUN(test_edits_between_rounds);
    RUN(test_several_users);
    RUN(test_refusals);
    RUN(test_each_allocation_fails);
    worker_stop(worker);
    return check_summary();
}
