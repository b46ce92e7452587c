// infer_embed: its results against transformers', their bits, and what it refuses.
#include "embedders.h"
#include "failing_allocator.h"
#include "variants.h"
#include "workers.h"

#include <pthread.h>

static const char *const names[] = EMBEDDER_NAMES;

static disk_path path_of(const char *name) { return disk_join(EMBEDDERS, name, ".gguf"); }

static infer_model *open_named(const char *name, infer_model_options options) {
    return model_open(path_of(name).text, options);
}

// An encoder's attention is in F32, and a decoder's has a 16-bit KV cache.
static void test_against_transformers(void) {
    for (int i = 0; i < COUNT_OF(names); i++)
        embedder_check(path_of(names[i]).text, names[i],
                       string_starts(names[i], "bert") ? 1e-9 : 1e-5);
}

// ---- The same bits

static bool has_same_bits(const embedder_case *a, const embedder_case *b) {
    return memcmp((const char *)a->results, (const char *)b->results, sizeof a->results) == 0;
}

static embedder_case *embed_all(infer_model *model, const char *name) {
    embedder_case *c = embedder_case_new(name);
    infer_error error = {0};
    CHECK(infer_embed(model, &c->batch, &error), "%s: %s", name, error.message);
    return c;
}

static void check_each_alone(infer_model *model, const char *name, const embedder_case *expected) {
    embedder_case *c = embedder_case_new(name);
    for (int i = c->batch.n_texts - 1; i >= 0; i--) {
        const infer_embed_batch one = {.texts = &c->texts[i],
                                       .n_texts = 1,
                                       .query = c->batch.query,
                                       .results = c->results + (size_t)i * (size_t)c->width};
        CHECK(infer_embed(model, &one, NULL), "%s: text %d", name, i);
    }
    CHECK(has_same_bits(c, expected), "%s: each text alone", name);
    embedder_case_free(c);
}

static void test_same_bits(void) {
    static const struct {
        const char *isa;
        int n_threads, n_batch, n_sessions;
        bool mmap;
    } ways[] = {
        {.n_threads = 3},
        {.n_threads = 2, .n_batch = 7},
        {.n_threads = 1, .n_batch = 2048, .n_sessions = 16, .mmap = true},
        {.n_threads = 1, .isa = "scalar"},
    };
    for (int i = 0; i < COUNT_OF(names); i++) {
        infer_model *model =
            open_named(names[i], (infer_model_options){.n_threads = 1, .device = "cpu"});
        embedder_case *expected = embed_all(model, names[i]);
        check_each_alone(model, names[i], expected);
        infer_model_free(model);
        for (int way = 0; way < COUNT_OF(ways); way++) {
            const infer_model_options options = {.isa = ways[way].isa,
                                                 .n_threads = ways[way].n_threads,
                                                 .n_batch = ways[way].n_batch,
                                                 .n_sessions = ways[way].n_sessions,
                                                 .mmap = ways[way].mmap,
                                                 .device = "cpu"};
            model = open_named(names[i], options);
            embedder_case *c = embed_all(model, names[i]);
            CHECK(has_same_bits(c, expected), "%s: way %d", names[i], way);
            embedder_case_free(c);
            infer_model_free(model);
        }
        embedder_case_free(expected);
    }
}

typedef struct caller {
    infer_model *model;
    embedder_case *texts;
    bool succeeded;
} caller;

static void *call_embed(void *argument) {
    caller *c = argument;
    c->succeeded = infer_embed(c->model, &c->texts->batch, NULL);
    return NULL;
}

// The memory limit leaves a decoder room for one session only.
static void check_callers(const char *name) {
    infer_model_options options = {.n_threads = 1, .n_ctx = 160, .device = "cpu"};
    infer_model *model = open_named(name, options);
    embedder_case *expected = embed_all(model, name);
    const infer_model_info *info = infer_model_describe(model);
    options.memory_limit = info->weight_bytes + info->state_bytes + info->buffer_bytes + 1024;
    infer_model_free(model);
    model = open_named(name, options);
    caller callers[3];
    pthread_t threads[COUNT_OF(callers)];
    for (int i = 0; i < COUNT_OF(callers); i++) {
        callers[i] = (caller){model, embedder_case_new(name), false};
        if (pthread_create(&threads[i], NULL, call_embed, &callers[i])) abort();
    }
    for (int i = 0; i < COUNT_OF(callers); i++) {
        pthread_join(threads[i], NULL);
        CHECK(callers[i].succeeded && has_same_bits(callers[i].texts, expected), "%s", name);
        embedder_case_free(callers[i].texts);
    }
    embedder_case_free(expected);
    infer_model_free(model);
}

static void test_several_callers(void) {
    check_callers("bert-rank");
    check_callers("qwen3-last");
}

static embedder_case *load_and_embed(const char *name, infer_model_options options) {
    infer_model *model = open_named(name, options);
    embedder_case *c = embed_all(model, name);
    infer_model_free(model);
    return c;
}

// A split by layers keeps the bits, and one by tensors differs by rounding.
static void test_decoder_on_two_machines(void) {
    const char *name = "qwen3-mean";
    test_worker *worker = worker_start((infer_worker_options){.n_threads = 1, .device = "cpu"});
    embedder_case *alone = load_and_embed(name, (infer_model_options){.device = "cpu"});
    embedder_case *by_layers = load_and_embed(name, halves(worker->address));
    embedder_case *by_tensors = load_and_embed(name, tensor_halves(worker->address));
    CHECK(has_same_bits(by_layers, alone), "by layers");
    CHECK(model_nmse(by_tensors->results, alone->results, EMBEDDER_MAX_FLOATS) < 1e-5,
          "by tensors");
    embedder_case_free(alone);
    embedder_case_free(by_layers);
    embedder_case_free(by_tensors);
    worker_stop(worker);
}

// ---- Failures

static bool is_refused(infer_model *model, infer_embed_batch batch, infer_status code,
                       const char *message) {
    infer_error error = {0};
    const bool ok = infer_embed(model, &batch, &error);
    if (!ok && error.code == code && strstr(error.message, message)) return true;
    printf("infer_embed said: %s\n", error.message);
    return false;
}

// The longest text is taken at exactly its length.
static void test_long_text(void) {
    for (int i = 0; i < COUNT_OF(names); i++) {
        infer_model *model = open_named(names[i], (infer_model_options){.n_threads = 1});
        embedder_case *expected = embed_all(model, names[i]);
        infer_model_free(model);
        int longest = 0;
        for (int k = 0; k < expected->batch.n_texts; k++)
            if (expected->n_tokens[k] > expected->n_tokens[longest]) longest = k;
        const int n = expected->n_tokens[longest];
        model = open_named(names[i], (infer_model_options){.n_threads = 1, .n_ctx = n});
        embedder_case_free(embed_all(model, names[i]));
        infer_model_free(model);

        model = open_named(names[i], (infer_model_options){.n_threads = 1, .n_ctx = n - 1});
        embedder_case *c = embedder_case_new(names[i]);
        char message[64];
        snprintf(message, sizeof message, "text %d has %d tokens", longest + 1, n);
        CHECK(is_refused(model, c->batch, INFER_ERROR_CONTEXT_FULL, message), "%s", names[i]);
        CHECK(c->results[0] == 0 &&
                  memcmp(c->n_tokens, expected->n_tokens, sizeof c->n_tokens) == 0,
              "%s: all are counted, and none is evaluated", names[i]);
        embedder_case_free(c);
        embedder_case_free(expected);
        infer_model_free(model);
    }
}

static void test_arguments(void) {
    infer_model *embedder = open_named("bert-mean", (infer_model_options){.n_ctx = 4096});
    infer_model *reranker = open_named("bert-rank", (infer_model_options){.n_ctx = 4});
    infer_model *planned = open_named("bert-mean", (infer_model_options){.scope = INFER_LOAD_PLAN});
    infer_model *generator = model_open(DENSE_MODEL, (infer_model_options){0});
    float out[64];
    const infer_bytes word = {"the rain falls", 14}, absent = {NULL, 1};
    const infer_embed_batch plain = {&word, 1, .results = out};
    const infer_embed_batch paired = {&word, 1, word, .results = out};
    const struct {
        infer_model *model;
        infer_embed_batch batch;
        infer_status code;
        const char *message;
    } cases[] = {
        {NULL, plain, INFER_ERROR_ARGUMENT, "model is NULL"},
        {planned, plain, INFER_ERROR_ARGUMENT, "not loaded"},
        {generator, plain, INFER_ERROR_UNSUPPORTED, "generates text"},
        {embedder, paired, INFER_ERROR_ARGUMENT, "takes no query"},
        {reranker, plain, INFER_ERROR_ARGUMENT, "needs a query"},
        {reranker, paired, INFER_ERROR_CONTEXT_FULL, "11 tokens with the query"},
        {embedder, {&word, -1, .results = out}, INFER_ERROR_ARGUMENT, "negative"},
        {embedder, {&word, 1, .results = NULL}, INFER_ERROR_ARGUMENT, "NULL"},
        {embedder, {&absent, 1, .results = out}, INFER_ERROR_ARGUMENT, "text is NULL"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        CHECK(is_refused(cases[i].model, cases[i].batch, cases[i].code, cases[i].message), "%d", i);
    infer_error error = {0};
    CHECK(!infer_embed(embedder, NULL, NULL), "no batch");
    CHECK(infer_embed(embedder, &(infer_embed_batch){0}, NULL), "no texts");
    CHECK(!infer_session_new(embedder, NULL, &error) && strstr(error.message, "makes embeddings"),
          "%s", error.message);
    CHECK(infer_model_describe(embedder)->n_ctx == 160, "the context ends with the positions");
    CHECK(strcmp(infer_model_describe(generator)->pooling, "none") == 0, "no pooling");
    infer_model_free(embedder);
    infer_model_free(reranker);
    infer_model_free(planned);
    infer_model_free(generator);
}

static void test_refused_options(void) {
    static const struct {
        const char *path;
        infer_model_options options;
        const char *message;
    } cases[] = {
        {EMBEDDERS "/bert-mean.gguf", {.device = "vulkan"}, "name no GPU"},
        {EMBEDDERS "/bert-mean.gguf", {.workers = "not an address"}, "name no workers"},
        {DENSE_MODEL, {.draft_path = EMBEDDERS "/bert-mean.gguf"}, "cannot draft"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error = {0};
        CHECK(!infer_model_load(cases[i].path, &cases[i].options, &error) &&
                  strstr(error.message, cases[i].message),
              "%s: %s", cases[i].message, error.message);
    }
}

// Returns the model's pooling, or else why it is refused.
static infer_error verdict_of(infer_bytes bytes) {
    infer_error verdict = {0};
    const infer_model_options options = {.scope = INFER_LOAD_PLAN, .device = "cpu"};
    infer_model *model = infer_model_load_memory(&bytes, 1, &options, &verdict);
    if (model) error_set(&verdict, INFER_OK, "pools by %s", infer_model_describe(model)->pooling);
    infer_model_free(model);
    free((void *)bytes.data);
    return verdict;
}

static void test_keys(void) {
    static const struct {
        const char *model, *edits, *message;
    } cases[] = {
        {"../embed/bert-cls", ".pooling_type=", "pools by mean"},
        {"../embed/bert-rank", ".pooling_type=", "pools by rank"},
        {"../embed/bert-rank", ".pooling_type=1", "can only be rank"},
        {"../embed/bert-mean", ".pooling_type=4", "can only make embeddings"},
        {"../embed/bert-mean", ".pooling_type=5", "pooling_type is 5"},
        {"../embed/bert-mean", ".attention.causal=1", "causal attention"},
        {"../embed/bert-mean", ".attention.layer_norm_epsilon=", "layer_norm_epsilon is missing"},
        {"../embed/bert-mean", ".attention.head_count_kv=1", "of one shape"},
        {"../embed/bert-mean", ".context_length=161", "position_embd.weight is [64, 160"},
        {"../embed/qwen3-last", ".pooling_type=0", "pools by none"},
        {"../embed/qwen3-last", ".pooling_type=4", "qwen3 reranker"},
        {"../embed/qwen3-last", ".attention.causal=0", "bidirectional attention"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const infer_error verdict = verdict_of(variant_of(cases[i].model, cases[i].edits));
        CHECK(strstr(verdict.message, cases[i].message), "%s: %s", cases[i].edits, verdict.message);
    }
}

static void test_every_tensor_is_needed(void) {
    const infer_bytes whole = variant_of("../embed/bert-rank", "");
    arena memory = {0};
    const gguf g = variant_tables(whole, &memory);
    gguf_tensor *others = check_alloc((size_t)g.n_tensors, sizeof *others);
    for (int i = 0; i < g.n_tensors; i++) {
        memcpy(others, g.tensors, (size_t)g.n_tensors * sizeof *others);
        others[i] = others[g.n_tensors - 1];
        const infer_error verdict =
            verdict_of(variant_with_tensors(whole, others, g.n_tensors - 1));
        CHECK(strstr(verdict.message, "is missing"), "without %.*s: %s",
              TEXT_ARGS(g.tensors[i].name), verdict.message);
        const bool blames_converter = strstr(verdict.message, "drops a reranker's pooler") != NULL;
        CHECK(blames_converter == text_is(g.tensors[i].name, "cls.weight"), "without %.*s: %s",
              TEXT_ARGS(g.tensors[i].name), verdict.message);
    }
    free(others);
    arena_free(&memory);
    free((void *)whole.data);
}

static void test_damaged_weights(void) {
    const infer_bytes bytes = variant_of("../embed/bert-mean", "");
    variant_set(bytes, "blk.0.ffn_up.bias", 3, NAN);
    infer_error error = {0};
    infer_model *model = model_expect(infer_model_load_memory(&bytes, 1, NULL, &error), &error);
    embedder_case *c = embedder_case_new("bert-mean");
    CHECK(is_refused(model, c->batch, INFER_ERROR_FORMAT, "not a number"), "a NaN");
    embedder_case_free(c);
    infer_model_free(model);
    free((void *)bytes.data);
}

// ---- Hooks

typedef struct watcher {
    uint64_t done, total;
    int n_reports;
    bool cancels;
} watcher;

static void note_progress(void *user, uint64_t done, uint64_t total) {
    watcher *w = user;
    *w = (watcher){done, total, w->n_reports + 1, w->cancels};
}

static bool should_cancel(void *user) {
    const watcher *w = user;
    return w->cancels && w->done > 0;
}

static void test_progress_and_cancel(void) {
    for (int i = 0; i < COUNT_OF(names); i++) {
        infer_model *model = open_named(names[i], (infer_model_options){.n_batch = 160});
        embedder_case *c = embedder_case_new(names[i]);
        watcher w = {.cancels = true};
        c->batch.user = &w;
        c->batch.progress = note_progress;
        c->batch.cancel = should_cancel;
        CHECK(is_refused(model, c->batch, INFER_ERROR_CANCELLED, "cancelled") && w.n_reports == 2,
              "%s", names[i]);
        w = (watcher){0};
        uint64_t n_tokens = 0;
        CHECK(infer_embed(model, &c->batch, NULL), "%s: afterwards", names[i]);
        for (int k = 0; k < c->batch.n_texts; k++) n_tokens += (uint64_t)c->n_tokens[k];
        CHECK(w.done == n_tokens && w.total == n_tokens && w.n_reports < c->batch.n_texts,
              "%s: %d reports", names[i], w.n_reports);
        embedder_case_free(c);
        infer_model_free(model);
    }
}

// A decoder that cannot open one more session goes on with those that it has.
static void check_failing_allocations(const char *name) {
    failing_allocator budget = {.left = INT_MAX};
    infer_model *model = open_named(name, (infer_model_options){.n_threads = 1,
                                                                .device = "cpu",
                                                                .user = &budget,
                                                                .allocate = failing_allocate,
                                                                .release = failing_release});
    embedder_case *c = embedder_case_new(name);
    c->batch.n_texts = 3;
    const int n_live = budget.live;
    for (int n = 0; budget.left < 0 || n == 0; n++) {
        infer_error error = {0};
        budget.left = n;
        CHECK(infer_embed(model, &c->batch, &error) || error.code == INFER_ERROR_MEMORY, "%s: %s",
              name, error.message);
        CHECK(budget.live == n_live, "%s: allocation %d leaks", name, n);
    }
    embedder_case_free(c);
    infer_model_free(model);
}

static void test_failing_allocations(void) {
    check_failing_allocations("bert-rank");
    check_failing_allocations("qwen3-mean");
}

int main(void) {
    RUN(test_against_transformers);
    RUN(test_same_bits);
    RUN(test_several_callers);
    RUN(test_decoder_on_two_machines);
    RUN(test_long_text);
    RUN(test_arguments);
    RUN(test_refused_options);
    RUN(test_keys);
    RUN(test_every_tensor_is_needed);
    RUN(test_damaged_weights);
    RUN(test_progress_and_cancel);
    RUN(test_failing_allocations);
    return check_summary();
}
