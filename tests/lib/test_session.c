// Sessions: whatever is done to one, its logits are those of a new session with its history.
#include "models.h"

#include <fenv.h>
#include <pthread.h>

enum { CONTEXT = 300 };
static const char *const paths[] = {DENSE_MODEL,
                                    FIXTURES "models/glm4moe.gguf",
                                    HYBRID_MODEL,
                                    SPLIT_MODEL,
                                    FIXTURES "models/qwen4exp.gguf",
                                    FIXTURES "models/deepseek4.gguf",
                                    FIXTURES "models/glm5-next.gguf",
                                    FIXTURES "models/inkling2_loop.gguf",
                                    FIXTURES "models/lfm3.gguf"};
enum { N_PATHS = sizeof paths / sizeof *paths, FIRST_RECURRENT = 2 };

static infer_model *open_small(const char *path) {
    return model_open(path,
                      (infer_model_options){.n_ctx = CONTEXT, .n_batch = 16, .n_sessions = 4});
}

static void test_sync_reuses(void) {
    static const struct {
        const char *name;
        int length, changed_at; // of the second prompt; the first has 40 tokens
        int reused[2];          // without recurrent state, and with it
    } cases[] = {
        {"the same", 40, -1, {40, 40}},
        {"longer", 50, -1, {40, 40}},
        {"another ending", 50, 37, {37, 32}},
        {"changed at the checkpoint", 50, 32, {32, 32}},
        {"changed before it", 50, 31, {31, 0}},
        {"shorter", 35, -1, {34, 32}},
        {"cut at the checkpoint", 32, -1, {31, 0}},
        {"all new", 20, 0, {0, 0}},
    };
    for (int p = 0; p < N_PATHS; p++) {
        infer_model *model = open_small(paths[p]);
        for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
            infer_token tokens[50];
            model_random_tokens(model, &(uint64_t){i}, tokens, 50);
            infer_session *s = model_session(model);
            CHECK(infer_session_sync(s, tokens, 40, NULL) == 0, "%s", cases[i].name);
            if (cases[i].changed_at >= 0) tokens[cases[i].changed_at] ^= 1;
            int reused = infer_session_sync(s, tokens, cases[i].length, NULL);
            CHECK(reused == cases[i].reused[p >= FIRST_RECURRENT], "%s: reused %d", cases[i].name,
                  reused);
            CHECK(model_agrees(model, s), "%s of %s", cases[i].name, paths[p]);
            infer_session_free(s);
        }
        infer_model_free(model);
    }
}

static void count_rows(void *user, const infer_op_info *info) {
    if (strcmp(info->name, "attend") == 0) *(int *)user += info->n_rows;
}

// The fixture's last three layers share the KV caches of earlier ones.
static void test_a_prompt_skips_stateless_layers(void) {
    enum { N_TOKENS = 100, N_OWN = 4, N_SHARING = 3 };
    static const int batches[] = {1, 60, N_TOKENS};
    for (size_t i = 0; i < sizeof batches / sizeof *batches; i++) {
        int n_rows = 0;
        const infer_model_options options = {.n_ctx = CONTEXT,
                                             .n_batch = batches[i],
                                             .n_sessions = 2,
                                             .user = &n_rows,
                                             .profile = count_rows};
        infer_model *model = model_open(FIXTURES "models/gemma4-e2b.gguf", options);
        infer_session *s = model_session(model);
        infer_token tokens[N_TOKENS];
        model_random_tokens(model, &(uint64_t){i}, tokens, N_TOKENS);
        CHECK(infer_session_sync(s, tokens, N_TOKENS, NULL) == 0, "the prompt");
        CHECK(n_rows == N_OWN * N_TOKENS + N_SHARING, "batches of %d: %d rows", batches[i], n_rows);
        CHECK(model_agrees(model, s), "batches of %d", batches[i]);
        infer_session_free(s);
        infer_model_free(model);
    }
}

static void test_a_small_addition_keeps_the_checkpoint(void) {
    infer_model *model = open_small(HYBRID_MODEL);
    infer_session *s = model_session(model);
    infer_token tokens[50];
    model_random_tokens(model, &(uint64_t){1}, tokens, 50);
    CHECK(infer_session_sync(s, tokens, 40, NULL) == 0, "the prompt");
    CHECK(infer_session_sync(s, tokens, 43, NULL) == 40, "three more");
    tokens[38] ^= 1;
    CHECK(infer_session_sync(s, tokens, 43, NULL) == 32 && model_agrees(model, s), "an edit");
    infer_session_free(s);
    infer_model_free(model);
}

// Cancels the nth poll from now.
static bool count_down(void *user) { return --*(int *)user == 0; }

static void test_random_edits(void) {
    for (int p = 0; p < N_PATHS; p++) {
        infer_model *model = open_small(paths[p]);
        infer_sampler *sampler = infer_sampler_new(model, NULL, NULL);
        int polls = 0, n = 0;
        infer_session_options options = {.user = &polls, .cancel = count_down};
        infer_session *s = infer_session_new(model, &options, NULL);
        uint64_t seed = (uint64_t)p;
        for (int turn = 0; turn < (check_full() ? 600 : 60); turn++) {
            infer_token tokens[CONTEXT];
            const infer_token *history = infer_session_tokens(s, &n);
            int kind = n == 0 || n > CONTEXT - 60 ? 0 : check_below(&seed, 4);
            int n_new = check_below(&seed, 40), n_kept = check_below(&seed, n + 1);
            if (kind == 1) n_kept = n - check_below(&seed, n < 10 ? n : 10);
            memcpy(tokens, history, (size_t)n_kept * sizeof *tokens);
            if (n_kept + n_new > CONTEXT) n_new = 0;
            model_random_tokens(model, &seed, tokens + n_kept, n_new);
            infer_error error = {0};
            polls = check_below(&seed, 8);
            if (kind < 2) infer_session_sync(s, tokens, n_kept + n_new, &error);
            if (kind == 2) infer_session_append(s, tokens + n_kept, n_new, &error);
            if (kind == 3) infer_session_generate(s, sampler, &error);
            CHECK(!error.code || error.code == INFER_ERROR_CANCELLED, "%s", error.message);
            polls = 0;
            infer_session_tokens(s, &n);
            if (n > 0 && check_below(&seed, 2))
                CHECK(model_agrees(model, s), "turn %d of %s", turn, paths[p]);
        }
        infer_session_free(s);
        infer_sampler_free(sampler);
        infer_model_free(model);
    }
}

static void test_cancel_keeps_the_work(void) {
    infer_model *model = open_small(HYBRID_MODEL);
    int polls = 3, n = 0;
    infer_token tokens[100];
    infer_error error = {0};
    model_random_tokens(model, &(uint64_t){1}, tokens, 100);
    infer_session_options options = {.user = &polls, .cancel = count_down};
    infer_session *s = infer_session_new(model, &options, NULL);
    CHECK(infer_session_sync(s, tokens, 100, &error) == -1 && error.code == INFER_ERROR_CANCELLED,
          "%s", error.message);
    infer_session_tokens(s, &n);
    CHECK(n == 32, "two batches were done, and the history has %d", n);
    CHECK(infer_session_sync(s, tokens, 100, NULL) == 32 && model_agrees(model, s), "resumed");
    infer_session_free(s);
    infer_model_free(model);
}

static void test_sessions_share_a_step(void) {
    static const int rounds[][3] = {{20, 1, 7}, {1, 1, 1}, {0, 33, 2}, {250, 1, 1}, {1, 2, 1}};
    for (int p = 0; p < N_PATHS; p++) {
        infer_model *model = open_small(paths[p]);
        infer_token tokens[3][CONTEXT];
        size_t row = model_row_bytes(model);
        infer_span spans[3];
        char *expected[3];
        for (int i = 0; i < 3; i++) {
            model_random_tokens(model, &(uint64_t){(uint64_t)i}, tokens[i], CONTEXT);
            expected[i] = (char *)model_logits(model, tokens[i], CONTEXT);
            spans[i] = (infer_span){model_session(model), tokens[i], .logits = check_alloc(3, row)};
        }
        for (size_t round = 0; round < sizeof rounds / sizeof *rounds; round++) {
            for (int i = 0; i < 3; i++) {
                spans[i].n_tokens = rounds[round][i];
                spans[i].n_outputs = spans[i].n_tokens < 3 ? spans[i].n_tokens : 3;
            }
            CHECK(infer_step(spans, 3, NULL), "round %zu", round);
            for (int i = 0; i < 3; i++) {
                spans[i].tokens += spans[i].n_tokens;
                size_t first = (size_t)(spans[i].tokens - tokens[i] - spans[i].n_outputs);
                CHECK(!memcmp(spans[i].logits, expected[i] + first * row,
                              (size_t)spans[i].n_outputs * row),
                      "span %d in round %zu of %s", i, round, paths[p]);
            }
        }
        for (int i = 0; i < 3; i++) {
            infer_session_free(spans[i].session);
            free(spans[i].logits);
            free(expected[i]);
        }
        infer_model_free(model);
    }
}

// The LM head is linear, so among n_hidden + 1 positions, whatever mix of their hidden states gives
// zero must give zero logits too. Elimination finds that mix.
static void test_hidden_states_feed_the_lm_head(void) {
    infer_model *model = open_small(DENSE_MODEL);
    infer_session *s = model_session(model);
    size_t width = (size_t)infer_model_describe(model)->n_hidden, n = width + 1, side = width + 1;
    infer_token tokens[CONTEXT];
    model_random_tokens(model, &(uint64_t){1}, tokens, (int)n);
    float *hidden = check_alloc(n, width * sizeof(float));
    float *logits = model_logits(model, tokens, (int)n);
    double *rows = check_alloc(n * side, sizeof *rows), power = 0;
    CHECK(infer_step(&(infer_span){s, tokens, (int)n, (int)n, NULL, hidden}, 1, NULL), "the step");
    for (size_t r = 0; r < n; r++) {
        for (size_t i = 0; i < width; i++) rows[r * side + i] = hidden[r * width + i];
        rows[r * side + width] = logits[r * model_row_bytes(model) / sizeof(float)];
        power += pow(rows[r * side + width], 2) / (double)n;
    }
    for (size_t column = 0; column < width; column++) {
        for (size_t r = column + 1; r < n; r++) { // a Givens rotation clears this row's column
            double *a = rows + column * side, *b = rows + r * side;
            double length = hypot(a[column], b[column]);
            double cosine = a[column] / length, sine = b[column] / length;
            for (size_t i = 0; i < side; i++) {
                double upper = cosine * a[i] + sine * b[i];
                b[i] = cosine * b[i] - sine * a[i];
                a[i] = upper;
            }
        }
    }
    CHECK(fabs(rows[n * side - 1]) < 1e-5 * sqrt(power), "%g is left", rows[n * side - 1]);
    free(rows);
    free(logits);
    free(hidden);
    infer_session_free(s);
    infer_model_free(model);
}

static void test_bad_calls_change_nothing(void) {
    infer_model *model = open_small(HYBRID_MODEL), *other = open_small(DENSE_MODEL);
    infer_session *s = model_session(model), *stranger = model_session(other);
    infer_token tokens[CONTEXT + 1] = {1, 2, 3}, negative = -1;
    infer_token beyond = infer_model_describe(model)->n_vocab;
    infer_error error = {0};
    CHECK(!infer_session_logits(s, &error) && strstr(error.message, "empty"), "%s", error.message);
    CHECK(infer_session_append(s, tokens, 3, NULL), "a start");
    const struct {
        infer_span spans[2];
        infer_status code;
        const char *message;
    } cases[] = {
        {{{s, &negative, .n_tokens = 1}}, INFER_ERROR_ARGUMENT, "token 0 is -1"},
        {{{s, &beyond, .n_tokens = 1}}, INFER_ERROR_ARGUMENT, "the vocabulary has"},
        {{{s, NULL, .n_tokens = 1}}, INFER_ERROR_ARGUMENT, "NULL"},
        {{{s, tokens, .n_tokens = -1}}, INFER_ERROR_ARGUMENT, "negative"},
        {{{s, tokens, 1, .n_outputs = 2}}, INFER_ERROR_ARGUMENT, "2 outputs of 1"},
        {{{s, tokens, .n_tokens = CONTEXT - 2}}, INFER_ERROR_CONTEXT_FULL, "301 tokens"},
        {{{s, tokens, .n_tokens = 1}, {s, tokens, .n_tokens = 1}}, INFER_ERROR_ARGUMENT, "same"},
        {{{s, tokens, .n_tokens = 1}, {.session = stranger}}, INFER_ERROR_ARGUMENT, "another"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        CHECK(!infer_step(cases[i].spans, cases[i].spans[1].session ? 2 : 1, &error) &&
                  error.code == cases[i].code && strstr(error.message, cases[i].message),
              "case %zu: %s", i, error.message);
    CHECK(infer_session_sync(s, tokens, CONTEXT + 1, NULL) == -1, "too long");
    CHECK(infer_session_generate(s, NULL, NULL) == -1, "no sampler");
    int n = 0;
    infer_session_tokens(s, &n);
    CHECK(n == 3 && model_agrees(model, s), "%d tokens are left", n);
    infer_session_free(stranger);
    infer_session_free(s);
    infer_model_free(other);
    infer_model_free(model);
}

static void *talk(void *model) {
    infer_session *s = model_session(model);
    infer_sampler *sampler = infer_sampler_new(model, NULL, NULL);
    bool ok = infer_session_append(s, (infer_token[]){5, 6}, 2, NULL);
    for (int i = 0; i < 50 && ok; i++) ok = infer_session_generate(s, sampler, NULL) >= 0;
    ok = ok && model_agrees(model, s);
    infer_sampler_free(sampler);
    infer_session_free(s);
    return ok ? model : NULL;
}

static void test_threads_share_a_model(void) {
    infer_model *model = open_small(HYBRID_MODEL);
    pthread_t thread;
    void *result = NULL;
    REQUIRE(pthread_create(&thread, NULL, talk, model) == 0, "a thread");
    CHECK(talk(model), "the first thread");
    pthread_join(thread, &result);
    CHECK(result, "the second thread");
    infer_model_free(model);
}

static void test_host_rounding_is_kept_out(void) {
    infer_model *model = open_small(HYBRID_MODEL);
    infer_session *s = model_session(model);
    fesetround(FE_UPWARD);
    bool ok = infer_session_append(s, (infer_token[]){5, 6, 7}, 3, NULL);
    volatile float one = 1, tiny = 1e-20F, sum = one + tiny;
    fesetround(FE_TONEAREST);
    CHECK(sum > 1, "the host's mode was not put back");
    CHECK(ok && model_agrees(model, s), "the logits changed");
    infer_session_free(s);
    infer_model_free(model);
}

int main(void) {
    RUN(test_sync_reuses);
    RUN(test_a_prompt_skips_stateless_layers);
    RUN(test_a_small_addition_keeps_the_checkpoint);
    RUN(test_random_edits);
    RUN(test_cancel_keeps_the_work);
    RUN(test_sessions_share_a_step);
    RUN(test_hidden_states_feed_the_lm_head);
    RUN(test_bad_calls_change_nothing);
    RUN(test_threads_share_a_model);
    RUN(test_host_rounding_is_kept_out);
    return check_summary();
}
