// KV caches: what they take, going back in a window's ring, and the quantized formats.
#include "cpu/kv.h"
#include "variants.h"
#include "workers.h"

#define WINDOWED_MODEL FIXTURES "models/gemma4-dense.gguf" // its window is 257

static test_worker *helper;

static infer_model_options caches(const char *keys, const char *values) {
    return (infer_model_options){.key_cache_type = keys, .value_cache_type = values};
}

static uint64_t state_bytes(const char *name, infer_model_options o, int n_ctx) {
    char path[128];
    snprintf(path, sizeof path, FIXTURES "models/%s.gguf", name);
    o.n_ctx = n_ctx;
    o.n_batch = 64;
    infer_model *model = model_open(path, o);
    uint64_t bytes = infer_model_describe(model)->state_bytes;
    infer_model_free(model);
    return bytes;
}

// test_loading.c checks that the budget is what is allocated.
static void test_bytes_of_a_token(void) {
    enum { F16 = 64, Q8 = 34, Q4 = 18, SCALES = 4 }; // of 32 values, and of a head in i16
    static const struct {
        const char *model, *keys, *values;
        int bytes;
    } cases[] = {
        // Two layers of two heads of 32.
        {"minimax-m2", "f16", "f16", 2 * 2 * (F16 + F16)},
        {"minimax-m2", "q8_0", "q8_0", 2 * 2 * (Q8 + Q8)},
        {"minimax-m2", "Q8_0", "q4_0", 2 * 2 * (Q8 + Q4)},
        {"minimax-m2", "q4_0", NULL, 2 * 2 * (Q4 + F16)},
        // Only the one global layer grows, with its one head of 64, or of 32.
        {"gemma4-dense", NULL, NULL, 2 * (F16 + F16) + SCALES},
        {"gemma4-dense", "q4_0", "q4_0", 2 * (Q4 + Q4)},
        {"gpt-oss", "i16", NULL, F16 + F16 + SCALES},
        {"gpt-oss", "f16", NULL, F16 + F16},
        // Two layers with a rank of 32 and 32 rotated values, whatever the heads and the layout.
        {"deepseek2", NULL, NULL, 2 * 2 * F16},
        {"deepseek2-legacy", NULL, NULL, 2 * 2 * F16},
        {"deepseek2", "q8_0", "q4_0", 2 * 2 * Q8},
        // An indexer's keys, of 40 and of 16, stay in f16. Four of the seven layers have one.
        {"glm-dsa", "q4_0", NULL, 2 * (3 * Q4 + 40 * 2)},
        {"glm-dsa-shared", NULL, NULL, (7 * (32 + 8) + 4 * 16) * 2},
        // Keys that are pooled in fours. Runs of 128 have not filled their first chunk.
        {"qwen4exp", "q8_0", "q4_0", 2 * (2 * (Q8 + Q4) + F16 / 4)},
        {"glm5-next", "f16", NULL, 2 * 2 * F16 + F16 / 4}, // with its MTP layer
        {"deepseek4", "q8_0", NULL, 2 * (2 * Q8 + 2 * F16) / 4},
        // One global layer, and two in a loop of three passes.
        {"inkling2_loop", "f16", NULL, (1 + 2 * 3) * 2 * (F16 + F16)},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_model_options o = caches(cases[i].keys, cases[i].values);
        uint64_t growth =
            state_bytes(cases[i].model, o, 2048) - state_bytes(cases[i].model, o, 1024);
        CHECK(growth == 1024 * ((uint64_t)cases[i].bytes + sizeof(infer_token)),
              "case %d: %g bytes a token", i, (double)growth / 1024);
    }
}

// The reference's batch is so large that its ring never wraps.
static void test_going_back(void) {
    enum { LONGEST = 1200 };
    static const double shares[] = {1, 2}; // a windowed layer on each machine
    static const struct {
        const char *name;
        int n_batch, length;
        int changed_at[2], reused[2]; // by two prompts in turn, each ending after its change
    } cases[] = {
        {"one token, twice", 37, 1000, {999, 998}, {999, 998}},
        {"all of the slack, then beyond", 1, 1000, {488, 487}, {488, 0}},
        {"in two steps that add up", 64, 1000, {700, 400}, {700, 0}},
        {"from a ring that was begun again", 64, 1000, {300, 5}, {0, 5}},
        {"in a ring that is just full", 512, 768, {100, 1}, {100, 1}},
        {"in a ring that has just wrapped", 512, 769, {257, 256}, {257, 0}},
        {"by the slack of a large batch", 768, LONGEST, {432, 431}, {432, 0}},
    };
    infer_model *reference =
        model_open(WINDOWED_MODEL,
                   (infer_model_options){.n_ctx = LONGEST, .n_batch = LONGEST, .n_threads = 1});
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        infer_model_options o =
            i % 2 ? halves(helper->address) : (infer_model_options){.n_threads = 1};
        if (i % 2) o.shares = shares;
        o.n_ctx = LONGEST;
        o.n_batch = cases[i / 2].n_batch;
        infer_model *model = model_open(WINDOWED_MODEL, o);
        infer_session *s = model_session(model);
        infer_token tokens[LONGEST];
        model_random_tokens(model, &(uint64_t){(uint64_t)i}, tokens, LONGEST);
        CHECK(infer_session_sync(s, tokens, cases[i / 2].length, NULL) == 0, "the first prompt");
        for (int turn = 0; turn < 2; turn++) {
            int at = cases[i / 2].changed_at[turn];
            tokens[at] = !tokens[at];
            int reused = infer_session_sync(s, tokens, at + 1, NULL);
            CHECK(reused == cases[i / 2].reused[turn] && model_agrees(reference, s),
                  "%s, turn %d on %d machines: reused %d", cases[i / 2].name, turn, 1 + i % 2,
                  reused);
        }
        infer_session_free(s);
        infer_model_free(model);
    }
    infer_model_free(reference);
}

static void test_rotation_is_hadamard(void) {
    enum { N = 1024 };
    uint64_t seed = 1;
    for (int length = GROUP; length <= N; length *= 2) {
        float x[N], rotated[N];
        for (int i = 0; i < N; i++) rotated[i] = x[i] = check_uniform(&seed);
        kv_rotate(rotated, N, length);
        for (int i = 0; i < N; i++) {
            double sum = 0;
            for (int k = 0; k < length; k++)
                sum +=
                    (__builtin_parity((unsigned)(i & k)) ? -1.0 : 1.0) * x[i / length * length + k];
            CHECK(fabs(rotated[i] - sum / sqrt(length)) < 1e-6, "value %d in runs of %d", i,
                  length);
        }
    }
}

// Against the f16 cache. The rotation pays only where there are outliers, so some cases plant one.
// Each tolerance is about twice the error, and theirs are under the error with no rotation. All
// experts are used, so that no router's choice can flip.
static void test_quantized_error(void) {
    enum { TOKENS = 300 };
    static const struct {
        const char *model, *keys, *values, *outlier;
        double tolerance;
    } cases[] = {
        {"minimax-m2", "q8_0", "q8_0", NULL, 1.3e-4},
        {"minimax-m2", "q4_0", "q4_0", NULL, 1.7e-2},
        {"gemma4-dense", "q8_0", "q8_0", NULL, 1.7e-3},
        {"gemma4-dense", "q4_0", "q4_0", NULL, 0.2},
        {"deepseek2", "q8_0", NULL, NULL, 6.6e-4},
        {"glm-dsa", "q4_0", NULL, NULL, 4.2e-2},
        {"gpt-oss", "q8_0", NULL, "blk.0.attn_k.bias", 2.2e-4},
        {"gpt-oss", "q4_0", NULL, "blk.0.attn_k.bias", 3.4e-2},
        {"gpt-oss", NULL, "q8_0", "blk.0.attn_v.bias", 3.1e-6},
        {"gpt-oss", NULL, "q4_0", "blk.0.attn_v.bias", 7.8e-4},
        {"deepseek2", "q8_0", NULL, "blk.0.attn_kv_a_norm.weight", 2.7e-4},
        {"deepseek2", "q4_0", NULL, "blk.0.attn_kv_a_norm.weight", 2.6e-2},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error;
        bool has_four = strcmp(cases[i].model, "gpt-oss") == 0;
        infer_bytes bytes =
            variant_of(cases[i].model, has_four ? ".expert_used_count=4" : ".expert_used_count=5");
        if (cases[i].outlier) variant_set(bytes, cases[i].outlier, 31, 16);
        float *expected =
            model_expect(variant_logits(bytes, caches("f16", "f16"), TOKENS, &error), &error);
        float *actual = model_expect(
            variant_logits(bytes, caches(cases[i].keys, cases[i].values), TOKENS, &error), &error);
        double nmse = model_nmse(actual, expected, variant_logit_count(TOKENS));
        CHECK(nmse > 0 && nmse < cases[i].tolerance, "case %d: NMSE %.3g", i, nmse);
        free(actual);
        free(expected);
        free((void *)bytes.data);
    }
}

// No indexer's choice can flip either. Hash routing cannot use all experts, so they are muted.
static void test_error_of_listed_and_convolved_keys(void) {
    enum { TOKENS = 140 };
    static const char *const types[] = {"f16", "q8_0", "q4_0"};
    static const struct {
        const char *model, *edits;
        double tolerances[3]; // against i16
    } cases[] = {
        {"qwen4exp", ".expert_used_count=4 .attention.indexer.top_k=256", {4e-8, 9e-6, 1.4e-3}},
        {"glm5-next", ".expert_used_count=5 .attention.indexer.top_k=256", {6e-7, 7e-5, 1.2e-2}},
        {"deepseek4",
         ".expert_weights_scale=1.0e-9 .attention.indexer.top_k=256",
         {3.3e-6, 4e-4, 5.5e-2}},
        {"inkling2_loop", ".expert_used_count=4", {2e-5, 3.4e-3, 0.29}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error;
        infer_bytes bytes = variant_of(cases[i].model, cases[i].edits);
        float *expected =
            model_expect(variant_logits(bytes, caches(NULL, NULL), TOKENS, &error), &error);
        for (int t = 0; t < COUNT_OF(types); t++) {
            float *actual = model_expect(
                variant_logits(bytes, caches(types[t], types[t]), TOKENS, &error), &error);
            double nmse = model_nmse(actual, expected, variant_logit_count(TOKENS));
            CHECK(nmse > 0 && nmse < cases[i].tolerances[t], "%s in %s: NMSE %.3g", cases[i].model,
                  types[t], nmse);
            free(actual);
        }
        free(expected);
        free((void *)bytes.data);
    }
}

static void test_quantized_same_bits(void) {
    static const struct {
        const char *model, *keys, *values;
        int n_tokens;
    } cases[] = {
        {"minimax-m2", "q8_0", "q4_0", 300}, {"gemma4-dense", "q4_0", "q8_0", 800},
        {"gpt-oss", "f16", "q8_0", 300},     {"deepseek2-legacy", "q8_0", "f16", 300},
        {"glm-dsa", "q4_0", "f16", 560},     {"qwen35", "q4_0", "f16", 300},
        {"qwen4exp", "q8_0", "q4_0", 100},   {"qwen4exp", "f16", "f16", 100},
        {"deepseek4", "q4_0", "q4_0", 270},  {"deepseek4", "f16", "f16", 140},
        {"glm5-next", "q8_0", "q8_0", 100},  {"inkling2_loop", "q4_0", "q8_0", 110},
        {"gemma4-e2b", "q8_0", "q4_0", 110},
    };
    static const struct {
        const char *isa;
        int n_batch, n_threads;
        bool is_split;
    } ways[] = {
        {.n_batch = 1, .n_threads = 2},
        {.n_batch = 3, .n_threads = 3},
        {.n_batch = 37, .isa = "scalar"},
#ifdef __aarch64__
        {.isa = "neon"},
#else
        {.isa = "avx2"},
#endif
        {.is_split = true},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error = {0};
        infer_bytes bytes = variant_of(cases[i].model, "");
        infer_model_options o = caches(cases[i].keys, cases[i].values);
        o.n_batch = FIXTURE_MAX_TOKENS;
        float *expected = model_expect(variant_logits(bytes, o, cases[i].n_tokens, &error), &error);
        for (int way = 0; way < COUNT_OF(ways); way++) {
            o = ways[way].is_split ? halves(helper->address) : (infer_model_options){0};
            o.isa = ways[way].isa;
            o.n_batch = ways[way].n_batch;
            o.n_threads = ways[way].n_threads;
            o.key_cache_type = cases[i].keys;
            o.value_cache_type = cases[i].values;
            if (!kernels_find(o.isa, NULL)) continue;
            float *actual = variant_logits(bytes, o, cases[i].n_tokens, &error);
            size_t size = variant_logit_count(cases[i].n_tokens) * sizeof(float);
            CHECK(actual && memcmp(actual, expected, size) == 0, "%s, way %d: %s", cases[i].model,
                  way, error.message);
            free(actual);
        }
        free(expected);
        free((void *)bytes.data);
    }
}

// The low bits of this NaN would make a negative code.
static void test_a_nan_passes_through(void) {
    infer_error error;
    infer_bytes bytes = variant_of("gpt-oss", "");
    variant_set(bytes, "blk.0.attn_v.bias", 0, float_from_bits(0x7fc00080));
    float *logits = model_expect(variant_logits(bytes, caches(NULL, "q4_0"), 1, &error), &error);
    CHECK(isnan(logits[0]), "%g", logits[0]);
    free(logits);
    free((void *)bytes.data);
}

static void test_refused_formats(void) {
    static const struct {
        const char *model, *keys, *values;
        infer_status code;
        const char *message;
    } cases[] = {
        {"llama", "q8_0", NULL, INFER_ERROR_UNSUPPORTED, "multiple of 32, not keys of 16"},
        {"gemma4-routed", NULL, "q4_0", INFER_ERROR_UNSUPPORTED, "values of 16; use f16"},
        {"deepseek2-lite", "q4_0", NULL, INFER_ERROR_UNSUPPORTED, "not keys of 40"},
        {"gpt-oss", "q5_0", NULL, INFER_ERROR_ARGUMENT,
         "'q5_0' is not one of i16, f16, q8_0, q4_0"},
        {"gpt-oss", "q8_0", "i16", INFER_ERROR_ARGUMENT, "i16 is for keys and values together"},
        {"gpt-oss", NULL, "", INFER_ERROR_ARGUMENT, "'' is not one of"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error = {0};
        infer_bytes bytes = variant_of(cases[i].model, "");
        float *logits = variant_logits(bytes, caches(cases[i].keys, cases[i].values), 1, &error);
        CHECK(!logits && error.code == cases[i].code && strstr(error.message, cases[i].message),
              "case %d: %s", i, error.message);
        free(logits);
        free((void *)bytes.data);
    }
}

int main(void) {
    helper = worker_start((infer_worker_options){0});
    RUN(test_bytes_of_a_token);
    RUN(test_going_back);
    RUN(test_rotation_is_hadamard);
    RUN(test_quantized_error);
    RUN(test_error_of_listed_and_convolved_keys);
    RUN(test_quantized_same_bits);
    RUN(test_a_nan_passes_through);
    RUN(test_refused_formats);
    worker_stop(helper);
    check_finish("the worker's memory");
    return check_summary();
}
