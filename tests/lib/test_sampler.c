// test_sampler.c: the sampler against a reference that sorts, in doubles and with libm's exp.
#include "decode/drafters.h"

#include "check.h"
#include "failing_allocator.h"

#include <float.h>

typedef infer_sampler_options options;

static infer_sampler *make(int n_vocab, options o) {
    infer_error error;
    infer_sampler *sampler = sampler_new((allocator){0}, n_vocab, NULL, 0, &o, &error);
    if (sampler) return sampler;
    printf("%s\n", error.message);
    exit(1);
}

static infer_token pick(infer_sampler *sampler, const float *logits) {
    return infer_sampler_pick(sampler, logits, NULL, 0, NULL);
}

// ---- Against the reference

typedef struct ranked {
    double logit;
    infer_token token;
} ranked;

static int best_first(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    if (a->logit != b->logit) return a->logit > b->logit ? -1 : 1;
    return a->token - b->token;
}

// The allowed tokens in order, for the caller to free.
static ranked *sort(const float *logits, int n_vocab, int *count) {
    ranked *order = check_alloc((size_t)n_vocab, sizeof *order);
    *count = 0;
    for (int i = 0; i < n_vocab; i++)
        if (logits[i] > -INFINITY) order[(*count)++] = (ranked){logits[i], i};
    qsort(order, (size_t)*count, sizeof *order, best_first);
    return order;
}

// How many tokens survive the filters, with top_p scaled by `slack`.
static int count_kept(const ranked *order, int count, const options *o, double slack) {
    if (o->temperature == 0) return 1;
    if (o->top_k) count = min_int(count, o->top_k);
    if (o->top_p > 0 && o->top_p < 1) {
        double total = 0, sum = 0;
        for (int i = 0; i < count; i++) total += exp(order[i].logit - order[0].logit);
        int kept = 0;
        while (kept < count && sum < o->top_p * slack * total)
            sum += exp(order[kept++].logit - order[0].logit);
        count = kept;
    }
    while (exp(order[count - 1].logit - order[0].logit) < o->min_p) count--;
    return count;
}

// The number at `index` in a sequence of check_random, which is also the sampler's generator.
static uint64_t random_at(uint64_t seed, uint64_t index) {
    seed += index * 0x9e3779b97f4a7c15;
    return check_random(&seed);
}

static double exponential_of(uint64_t bits) { return -log1p(-(double)(bits >> 11) * 0x1p-53); }

// Seeded text changes if this does.
static double gumbel_noise(uint64_t seed, int draw, infer_token token) {
    const uint64_t key = random_at(seed, (uint64_t)draw);
    const uint64_t block = random_at(key, (1 << 24) + (uint64_t)token / 64);
    const bool is_least = (int)(block % 64) == token % 64;
    return -log(exponential_of(block) / 64 +
                (is_least ? 0 : exponential_of(random_at(key, (uint64_t)token))));
}

// Whether `token` has the highest logit with noise, when from `fewest` to `most` tokens are kept.
static bool is_gumbel_max(infer_token token, const options *o, int draw, const ranked *order,
                          int fewest, int most) {
    if (most == 1) return token == order[0].token;
    double own = -INFINITY, best = -INFINITY;
    for (int i = 0; i < most; i++) {
        double score = (order[i].logit - order[0].logit) / o->temperature +
                       gumbel_noise(o->seed, draw, order[i].token);
        best = fmax(best, score);
        if (order[i].token == token) own = score;
        if (i + 1 >= fewest && own > best - 2e-5) return true;
    }
    return false;
}

typedef enum shape { PEAKED, BROAD, NEARLY_FLAT, FLAT, TIES, RISING, HOLES, N_SHAPES } shape;

static float logit_of(shape kind, int token, uint64_t *seed) {
    float x = check_uniform(seed);
    switch (kind) {
    case PEAKED: return 8 * (x + check_uniform(seed) + check_uniform(seed));
    case BROAD: return 2 * x;
    case NEARLY_FLAT: return 3 + 1e-4F * x;
    case FLAT: return x < 0 ? -0.0F : 0.0F;
    case TIES: return floorf(3 * x);
    case RISING: return 1e-3F * (float)token - 50;
    default: return token == 0 || x > 0.9F ? 4 * check_uniform(seed) : x > 0 ? NAN : -INFINITY;
    }
}

static void check_against_reference(int n_vocab, shape kind, int n_picks) {
    static const options settings[] = {
        {.temperature = 0, .top_k = 5},
        {.temperature = 1},
        {.temperature = 0.3F, .top_p = 1},
        {.temperature = 1, .top_k = 1},
        {.temperature = 50, .top_k = 3},
        {.temperature = 2, .top_k = 40},
        {.temperature = 1, .top_k = 4000},
        {.temperature = 1.5F, .top_p = 0.9F},
        {.temperature = 9, .top_p = 0.01F},
        {.temperature = 99, .top_p = 0.5F},
        {.temperature = 99, .top_p = 0.999F},
        {.temperature = 99, .top_k = 100, .top_p = 0.6F},
        {.temperature = 4, .min_p = 0.2F},
        {.temperature = 3, .top_p = 0.7F, .min_p = 0.3F},
        {.temperature = 0.8F, .top_k = 20, .top_p = 0.95F, .min_p = 0.05F},
    };
    uint64_t seed = (uint64_t)n_vocab + kind;
    float *logits = check_alloc((size_t)n_vocab, sizeof *logits);
    for (int i = 0; i < n_vocab; i++) logits[i] = logit_of(kind, i, &seed);
    int count;
    ranked *order = sort(logits, n_vocab, &count);
    for (int i = 0; i < COUNT_OF(settings); i++) {
        options o = settings[i];
        o.seed = check_random(&seed);
        infer_sampler *sampler = make(n_vocab, o);
        int fewest = count_kept(order, count, &o, 1 - 2e-5);
        int most = count_kept(order, count, &o, 1 + 2e-5);
        for (int j = 0; j < n_picks; j++) {
            infer_token token = pick(sampler, logits);
            CHECK(is_gumbel_max(token, &o, j, order, fewest, most),
                  "%d tokens, shape %d, setting %d: picked %d", n_vocab, kind, i, token);
        }
        infer_sampler_free(sampler);
    }
    free(order);
    free(logits);
}

static void test_against_reference(void) {
    static const int sizes[][2] = {{1, 2},     {7, 100},   {64, 100},
                                   {333, 100}, {5003, 20}, {248320, 1}};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        for (shape kind = 0; kind < N_SHAPES; kind++)
            check_against_reference(sizes[i][0], kind, sizes[i][1]);
}

static void test_distributions(void) {
    enum { N = 4, DRAWS = 20000 };
    const float logits[N] = {logf(0.1F), logf(0.4F), logf(0.2F), logf(0.3F)};
    static const struct {
        const char *name;
        options options;
        double shares[N];
    } cases[] = {
        {"plain", {.temperature = 1}, {0.1, 0.4, 0.2, 0.3}},
        {"cool", {.temperature = 0.5F}, {1 / 30., 16 / 30., 4 / 30., 9 / 30.}},
        {"coldest", {.temperature = FLT_MIN}, {0, 1, 0, 0}},
        {"hottest", {.temperature = FLT_MAX}, {0.25, 0.25, 0.25, 0.25}},
        {"top_k", {.temperature = 1, .top_k = 2}, {0, 4 / 7., 0, 3 / 7.}},
        {"top_p", {.temperature = 1, .top_p = 0.75F}, {0, 4 / 9., 2 / 9., 3 / 9.}},
        {"least top_p", {.temperature = 1, .top_p = FLT_MIN}, {0, 1, 0, 0}},
        {"top_p of the top_k", {.temperature = 1, .top_k = 2, .top_p = 0.5F}, {0, 1, 0, 0}},
        {"min_p before heat", {.temperature = 1e6F, .min_p = 0.6F}, {0, 0.5, 0, 0.5}},
        {"greatest min_p", {.temperature = 1, .min_p = 1}, {0, 1, 0, 0}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_sampler *sampler = make(N, cases[i].options);
        int counts[N] = {0};
        for (int j = 0; j < DRAWS; j++) counts[pick(sampler, logits)]++;
        for (int j = 0; j < N; j++) {
            double share = cases[i].shares[j], deviation = sqrt(DRAWS * share * (1 - share));
            CHECK(fabs(counts[j] - DRAWS * share) <= 4 * deviation, "%s: token %d came %d times",
                  cases[i].name, j, counts[j]);
        }
        infer_sampler_free(sampler);
    }
}

// Returns by how many standard deviations Pearson's statistic exceeds its mean. A count where
// nothing is expected makes it infinite.
static double chi_square_excess(const int *counts, const double *shares, int n, int n_draws) {
    double sum = 0;
    int n_free = -1;
    for (int i = 0; i < n; i++) {
        const double expected = n_draws * shares[i];
        if (expected == 0 && counts[i] == 0) continue;
        sum += (counts[i] - expected) * (counts[i] - expected) / expected;
        n_free++;
    }
    return (sum - n_free) / sqrt(2.0 * n_free);
}

static void ban_every_third(void *user, float *logits, int n_vocab) {
    (void)user;
    for (int i = 0; i < n_vocab; i += 3) logits[i] = -INFINITY;
}

// Noise is made by blocks of 64, so these tokens span several blocks of unequal weight.
static void test_distributions_over_blocks(void) {
    enum { N = 200, DRAWS = 30000 };
    static const infer_logit_bias biases[] = {{5, 3}, {130, -INFINITY}};
    static const infer_token history[] = {70, 199, 70};
    static const options settings[] = {
        {.temperature = 1},
        {.temperature = 2, .top_p = 0.6F},
        {.temperature = 0.7F, .top_k = 90, .top_p = 0.9F, .min_p = 0.1F},
        {.temperature = 1, .top_p = 0.9F, .mask = ban_every_third},
        {.temperature = 1, .frequency_penalty = 1, .biases = biases, .n_biases = 2},
    };
    float logits[N], adjusted[N];
    uint64_t seed = 1;
    for (int i = 0; i < N; i++) logits[i] = check_uniform(&seed) + (i >= 64 && i < 128 ? 1.0F : 0);
    for (int i = 0; i < COUNT_OF(settings); i++) {
        const options *o = &settings[i];
        memcpy(adjusted, logits, sizeof logits);
        for (int j = 0; j < o->n_biases; j++) adjusted[biases[j].token] += biases[j].bias;
        for (int j = 0; j < COUNT_OF(history); j++) adjusted[history[j]] -= o->frequency_penalty;
        if (o->mask) o->mask(NULL, adjusted, N);
        int count, counts[N] = {0};
        ranked *order = sort(adjusted, N, &count);
        const int kept = count_kept(order, count, o, 1);
        double shares[N] = {0}, total = 0;
        for (int j = 0; j < kept; j++) total += exp(order[j].logit / o->temperature);
        for (int j = 0; j < kept; j++)
            shares[order[j].token] = exp(order[j].logit / o->temperature) / total;
        infer_sampler *sampler = make(N, *o);
        for (int j = 0; j < DRAWS; j++)
            counts[infer_sampler_pick(sampler, logits, history, COUNT_OF(history), NULL)]++;
        const double excess = chi_square_excess(counts, shares, N, DRAWS);
        CHECK(fabs(excess) < 4, "setting %d: %.1f standard deviations", i, excess);
        infer_sampler_free(sampler);
        free(order);
    }
}

// A pick says nothing of the next one, nor of the next seed's.
static void test_draws_are_independent(void) {
    enum { N = 128, GROUPS = 8, CELLS = GROUPS * GROUPS, DRAWS = 10000 };
    static const float flat[N];
    infer_sampler *sampler = make(N, (options){.temperature = 1});
    infer_sampler *neighbour = make(N, (options){.temperature = 1, .seed = 1});
    int counts[3][CELLS] = {{0}};
    double shares[CELLS];
    for (int i = 0; i < CELLS; i++) shares[i] = 1.0 / CELLS;
    for (int i = 0; i < DRAWS; i++) {
        const int first = pick(sampler, flat) * GROUPS / N, next = pick(sampler, flat) * GROUPS / N;
        const int other = pick(neighbour, flat) * GROUPS / N;
        pick(neighbour, flat);
        counts[0][first * GROUPS + next]++;
        counts[1][first * GROUPS + other]++;
        counts[2][next * GROUPS + other]++;
    }
    for (int i = 0; i < COUNT_OF(counts); i++)
        CHECK(fabs(chi_square_excess(counts[i], shares, CELLS, DRAWS)) < 4, "pair %d", i);
    infer_sampler_free(sampler);
    infer_sampler_free(neighbour);
}

// ---- Shared noise

// Under a tensor split, only the best logits arrive.
static void test_candidates_are_enough(void) {
    enum { N = 1000 };
    static const infer_token history[] = {1, 2, 3};
    const options o = {2, 20, 0.9F, .repeat_penalty = 1.5F, .penalty_window = 3};
    infer_sampler *whole = make(N, o), *partial = make(N, o);
    uint64_t seed = 1;
    for (int round = 0; round < 100; round++) {
        float logits[N];
        int count;
        for (int i = 0; i < N; i++) logits[i] = check_uniform(&seed) + (i < 4 ? 1.0F : 0);
        const infer_token expected = infer_sampler_pick(whole, logits, history, 3, NULL);
        ranked *order = sort(logits, N, &count);
        for (int i = sampler_candidates(partial, N); i < N; i++) logits[order[i].token] = -INFINITY;
        CHECK(infer_sampler_pick(partial, logits, history, 3, NULL) == expected, "round %d", round);
        free(order);
    }
    infer_sampler_free(whole);
    infer_sampler_free(partial);
}

// Given the same logits, a drafter foresees the picks. It passes over the biases that do not fit
// its copy.
static void test_a_drafter_foresees_the_picks(void) {
    enum { N = 100, N_HISTORY = 5, N_BIASES = 2 * DRAFT_SAMPLING_BIASES };
    static const infer_token suppressed[] = {9};
    static const infer_logit_bias biases[N_BIASES] = {{3, 4}, {4, -INFINITY}};
    static const float logits[N] = {[4] = 5, [9] = 5, [70] = 4, [71] = 4};
    static const options settings[] = {
        {.temperature = 1, .seed = 1},
        {.frequency_penalty = 1, .penalty_window = 4},
        {.temperature = 1.5F, .top_p = 0.7F, .biases = biases, .n_biases = N_BIASES},
        {0.8F, 10, .min_p = 0.01F, .repeat_penalty = 1.5F, .seed = 2},
    };
    infer_sampler *chooser = sampler_new_for_drafts((allocator){0}, N, NULL);
    for (int i = 0; i < COUNT_OF(settings); i++) {
        infer_token tokens[N_HISTORY + INFER_MAX_DRAFT] = {70, 71, 70, 3, 70};
        draft_session ds = {.tokens = tokens};
        token_draft draft = {0};
        infer_sampler *sampler = sampler_new((allocator){0}, N, suppressed, 1, &settings[i], NULL);
        for (int j = 0; j < 3 * i; j++) pick(sampler, logits);
        sampler_share(sampler, N_HISTORY, &ds.sampling);
        for (; draft.n < INFER_MAX_DRAFT; draft.n++) {
            memcpy(sampler_draft_logits(chooser), logits, sizeof logits);
            draft.tokens[draft.n] = sampler_draft(chooser, &ds, N_HISTORY, &draft);
        }
        for (int n = N_HISTORY; n < COUNT_OF(tokens); n++)
            tokens[n] = infer_sampler_pick(sampler, logits, tokens, n, NULL);
        CHECK(memcmp(tokens + N_HISTORY, draft.tokens, sizeof draft.tokens) == 0, "setting %d", i);
        infer_sampler_free(sampler);
    }
    infer_sampler_free(chooser);
}

// ---- Behaviour

static void test_seeds(void) {
    static const float flat[100], certain[100] = {[7] = INFINITY};
    infer_sampler *first = make(100, (options){.temperature = 1});
    infer_sampler *twin = make(100, (options){.temperature = 1});
    infer_sampler *other = make(100, (options){.temperature = 1, .seed = 1});
    pick(first, flat);
    CHECK(pick(twin, certain) == 7, "a certain pick, which still takes one draw");
    int n_differing = 0;
    for (int i = 0; i < 50; i++) {
        infer_token token = pick(first, flat);
        CHECK(pick(twin, flat) == token, "pick %d", i);
        n_differing += pick(other, flat) != token;
    }
    CHECK(n_differing > 40, "another seed differs %d times", n_differing);
    infer_sampler_free(first);
    infer_sampler_free(twin);
    infer_sampler_free(other);
}

static void test_extreme_logits(void) {
    static const struct {
        const char *name;
        float logits[3];
        infer_token expected;
    } cases[] = {
        {"NaN first", {NAN, -5, NAN}, 1},
        {"two infinities", {0, INFINITY, INFINITY}, 1},
        {"the whole range", {-FLT_MAX, 0, FLT_MAX}, 2},
        {"the least", {-INFINITY, -FLT_MAX, NAN}, 1},
        {"all banned", {-INFINITY, -INFINITY, -INFINITY}, -1},
        {"all NaN", {NAN, NAN, NAN}, -1},
    };
    static const options settings[] = {
        {0}, {.temperature = 1}, {.temperature = 1, .top_k = 2, .top_p = 0.9F, .min_p = 0.1F}};
    for (int i = 0; i < COUNT_OF(settings); i++) {
        infer_sampler *sampler = make(3, settings[i]);
        for (int j = 0; j < COUNT_OF(cases); j++) {
            infer_error error = {0};
            infer_token token = infer_sampler_pick(sampler, cases[j].logits, NULL, 0, &error);
            CHECK(token == cases[j].expected && (token >= 0 || strstr(error.message, "no token")),
                  "%s, setting %d", cases[j].name, i);
        }
        infer_sampler_free(sampler);
    }
}

typedef struct spy {
    float seen[4];
    infer_token banned, accepted;
    int n_accepted;
} spy;

static void spy_mask(void *user, float *logits, int n_vocab) {
    spy *s = user;
    memcpy(s->seen, logits, (size_t)n_vocab * sizeof *logits);
    for (int i = 0; i < n_vocab; i++)
        if (s->banned == i || s->banned == n_vocab) logits[i] = -INFINITY;
}

static void spy_accept(void *user, infer_token token) {
    spy *s = user;
    s->accepted = token;
    s->n_accepted++;
}

static void test_biases_and_penalties(void) {
    static const float logits[4] = {4, -4, 2, 1};
    static const infer_logit_bias biases[] = {{0, 1}, {3, -INFINITY}, {0, 3}};
    // Token 2 is just outside the default window.
    infer_token history[65] = {2, 1, [62] = INT32_MIN, 0, 0};
    for (int i = 2; i < 62; i++) history[i] = i % 2 ? -1 : 4;
    static const struct {
        const char *name;
        options options;
        float expected[4];
    } cases[] = {
        {"none", {.repeat_penalty = 1}, {4, -4, 2, 1}},
        {"repeat", {.repeat_penalty = 2}, {2, -8, 2, 1}},
        {"presence", {.presence_penalty = 1}, {3, -5, 2, 1}},
        {"frequency", {.frequency_penalty = 1}, {2, -5, 2, 1}},
        {"short window", {.frequency_penalty = 1, .penalty_window = 1}, {3, -4, 2, 1}},
        {"whole history", {.presence_penalty = -1, .penalty_window = -1}, {5, -3, 3, 1}},
        {"biases first",
         {.biases = biases, .n_biases = 3, .repeat_penalty = 2, .presence_penalty = 1},
         {3, -9, 2, -INFINITY}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        spy s = {.banned = -1};
        options o = cases[i].options;
        o.user = &s;
        o.mask = spy_mask;
        infer_sampler *sampler = make(4, o);
        for (int again = 0; again < 2; again++) {
            infer_sampler_pick(sampler, logits, history, COUNT_OF(history), NULL);
            for (int j = 0; j < 4; j++)
                CHECK(s.seen[j] == cases[i].expected[j], "%s: token %d has %g", cases[i].name, j,
                      s.seen[j]);
        }
        infer_sampler_free(sampler);
    }
}

static void test_hooks(void) {
    static const float logits[4] = {1, 9, 5, 0};
    infer_logit_bias bias = {2, -INFINITY};
    spy s = {.banned = 1};
    options o = {.temperature = 1, .top_k = 1, .biases = &bias, .n_biases = 1, .user = &s};
    o.mask = spy_mask;
    o.accept = spy_accept;
    infer_sampler *sampler = make(4, o);
    bias.token = 0; // the sampler has its own copy
    CHECK(pick(sampler, logits) == 0 && s.accepted == 0 && s.n_accepted == 1, "mask, then top_k");
    s.banned = 4;
    CHECK(pick(sampler, logits) == -1 && s.n_accepted == 1, "a failed pick is not accepted");
    s.banned = -1;
    CHECK(pick(sampler, logits) == 1 && s.accepted == 1 && s.n_accepted == 2, "usable afterwards");
    infer_sampler_free(sampler);
}

static void test_refusals(void) {
    static const infer_logit_bias biases[] = {{-1, 0}, {4, 0}, {1, NAN}, {2, INFINITY}};
    static const struct {
        options options;
        const char *message;
    } cases[] = {
        {{.temperature = -1}, "temperature is -1"},
        {{.temperature = NAN}, "temperature is"},
        {{.temperature = INFINITY}, "temperature is"},
        {{.top_k = -1}, "top_k is -1"},
        {{.top_p = 1.5F}, "top_p is 1.5"},
        {{.min_p = -0.5F}, "min_p is -0.5"},
        {{.repeat_penalty = -1}, "repeat_penalty is -1"},
        {{.presence_penalty = NAN}, "presence_penalty is"},
        {{.frequency_penalty = INFINITY}, "frequency_penalty is"},
        {{.penalty_window = -2}, "penalty_window is -2"},
        {{.n_biases = 1}, "n_biases is 1"},
        {{.biases = biases, .n_biases = -1}, "n_biases is -1"},
        {{.biases = biases, .n_biases = 1}, "token -1"},
        {{.biases = biases + 1, .n_biases = 1}, "token 4"},
        {{.biases = biases + 2, .n_biases = 1}, "bias of token 1"},
        {{.biases = biases + 3, .n_biases = 1}, "bias of token 2"},
    };
    infer_error error = {0};
    for (int i = 0; i < COUNT_OF(cases); i++)
        CHECK(!sampler_new((allocator){0}, 4, NULL, 0, &cases[i].options, &error) &&
                  error.code == INFER_ERROR_ARGUMENT && strstr(error.message, cases[i].message),
              "wanted '%s', got '%s'", cases[i].message, error.message);

    static const float logits[4] = {0, 1, 1, 0};
    infer_sampler *sampler = sampler_new((allocator){0}, 4, NULL, 0, NULL, &error);
    REQUIRE(sampler && sampler_vocabulary_size(sampler) == 4, "no options");
    CHECK(pick(sampler, logits) == 1, "the default is greedy");
    CHECK(pick(NULL, logits) == -1 && pick(sampler, NULL) == -1, "NULL");
    CHECK(infer_sampler_pick(sampler, logits, NULL, 1, NULL) == -1, "no history");
    CHECK(infer_sampler_pick(sampler, logits, NULL, -1, NULL) == -1, "negative history");
    infer_sampler_free(sampler);
    infer_sampler_free(NULL);
}

static void test_suppressed_tokens(void) {
    static const float logits[4] = {0, 9, 1, 8};
    static const infer_token suppressed[] = {1, 3};
    static const infer_logit_bias lift = {1, 100};
    static const struct {
        options options;
        int n_candidates;
    } cases[] = {
        {{.temperature = 0}, 3},
        {{.temperature = 9, .top_k = 1}, 3},
        {{.temperature = 9, .min_p = 0.5F}, 6},
        {{.temperature = 9, .top_p = 0.5F}, 6},
        {{.biases = &lift, .n_biases = 1}, 0},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_sampler *sampler =
            sampler_new((allocator){0}, 4, suppressed, 2, &cases[i].options, NULL);
        CHECK(sampler_candidates(sampler, 64) == cases[i].n_candidates, "case %d", i);
        for (int n = 0; n < 20; n++) CHECK(pick(sampler, logits) == 2, "case %d", i);
        infer_sampler_free(sampler);
    }
}

static void test_allocations(void) {
    static const float logits[4];
    static const infer_token history[] = {1};
    static const infer_logit_bias bias = {0, 1};
    options o = {.temperature = 1, .top_p = 0.5F, .repeat_penalty = 2, .biases = &bias};
    o.n_biases = 1;
    for (int failing = 0;; failing++) {
        failing_allocator b = {.left = failing};
        infer_error error = {0};
        infer_sampler *sampler = sampler_new(failing_hooks(&b), 4, history, 1, &o, &error);
        if (!sampler) {
            REQUIRE(error.code == INFER_ERROR_MEMORY && b.live == 0, "allocation %d", failing);
            continue;
        }
        CHECK(failing > 0 && infer_sampler_pick(sampler, logits, history, 1, NULL) >= 0, "a pick");
        CHECK(b.left == 0, "picking allocates nothing");
        infer_sampler_free(sampler);
        CHECK(b.live == 0, "all is freed");
        return;
    }
}

static void *count_bytes(void *total, size_t size) {
    *(uint64_t *)total += size;
    return malloc(size);
}

static void release_bytes(void *total, void *memory) {
    (void)total;
    free(memory);
}

static void test_the_budget_for_drafts(void) {
    uint64_t total = 0;
    const allocator counting = {.user = &total, .allocate = count_bytes, .release = release_bytes};
    infer_sampler_free(sampler_new_for_drafts(counting, 5003, NULL));
    const uint64_t budget = sampler_bytes_for_drafts(5003);
    CHECK(total <= budget && budget < total + 2048, "%d bytes of %d", (int)total, (int)budget);
}

int main(void) {
    RUN(test_against_reference);
    RUN(test_distributions);
    RUN(test_distributions_over_blocks);
    RUN(test_draws_are_independent);
    RUN(test_candidates_are_enough);
    RUN(test_a_drafter_foresees_the_picks);
    RUN(test_seeds);
    RUN(test_extreme_logits);
    RUN(test_biases_and_penalties);
    RUN(test_hooks);
    RUN(test_suppressed_tokens);
    RUN(test_refusals);
    RUN(test_allocations);
    RUN(test_the_budget_for_drafts);
    return check_summary();
}
