// The Vulkan device against the CPU and the fixtures' references, and how blocks are placed on it.
#include "workers.h"

#include "gpu_models.h"
#include "node/gpu_check.h"

#ifdef INFER_VULKAN
#include "vulkan_shim.h"
#endif

// SPLIT_MODEL has a delta net, attention and experts. These tests share its pipelines.
static infer_model *on_gpu, *on_cpu;

enum { LONG_CONTEXT = 4200 }; // a KV page holds 4,096 positions

#define ROUTED_FIXTURES                                                                            \
    " deepseek2 gemma4-routed glm-dsa gpt-oss llama-experts minimax-m2 qwen35moe qwen3moe "        \
    "qwen3moe-mixed qwen3moe-mxfp4 qwen35moe-nvfp4 qwen3next qwen4exp deepseek4 glm5-next "        \
    "inkling2_loop inkling2_loop-nvfp4 glm4moe "

// ---- Results

static void judge_op(void *user, const char *name, double error, double tolerance) {
    (void)user;
    CHECK(error <= tolerance, "%s: NMSE %.3g, over %.3g", name, error, tolerance);
}

static void test_ops(void) {
    synthetic_shape shape;
    gpu_adapter adapter;
    infer_error error;
    REQUIRE(gpu_find(&adapter, "vulkan", &(logger){0}, &error), "%s", error.message);
    for (int i = 0; i <= (check_full() && adapter.has_matrix); i++) {
        gpu_adapter way = adapter;
        way.has_matrix &= i == 0;
        for (int index = 0; gpu_check_case(index, &shape); index++)
            if (check_full() || shape.formats[0].id == FORMAT_Q4_K)
                CHECK(gpu_check_run(&way, &shape, judge_op, NULL, &error), "%s", error.message);
    }
}

static void check_reference(const fixture *f, infer_model *model) {
    size_t size = 0;
    float *expected = check_read_file(f->logits_path, &size);
    REQUIRE(expected && size > 0, "%s", f->logits_path);
    float *logits = model_logits(model, f->tokens, f->n_tokens);
    size_t skipped = ((size_t)f->n_tokens * model_row_bytes(model) - size) / sizeof(float);
    double error = model_nmse(logits + skipped, expected, size / sizeof(float));
    CHECK(error < f->tolerance, "%s, batch %d: NMSE %.3g, over %.3g", f->name,
          infer_model_describe(model)->n_batch, error, f->tolerance);
    free(logits);
    free(expected);
}

static void test_reference(const fixture *f) {
    for (int n_batch = 0; n_batch <= check_full(); n_batch++) {
        infer_model *model =
            model_open(f->path, (infer_model_options){.device = "vulkan", .n_batch = n_batch});
        check_reference(f, model);
        infer_model_free(model);
    }
}

// Sessions on the GPU and on the CPU that are given the same.
typedef struct twins {
    infer_session *gpu, *cpu;
} twins;

static twins twins_new(void) { return (twins){model_session(on_gpu), model_session(on_cpu)}; }

static void twins_free(twins t) {
    infer_session_free(t.gpu);
    infer_session_free(t.cpu);
}

// Returns how many tokens the GPU's reused.
static int twins_sync(twins t, const infer_token *tokens, int n_tokens) {
    infer_error error;
    int n_reused = infer_session_sync(t.gpu, tokens, n_tokens, &error);
    const float *actual = model_expect((void *)infer_session_logits(t.gpu, &error), &error);
    CHECK(infer_session_sync(t.cpu, tokens, n_tokens, NULL) == n_reused, "%d reused", n_reused);
    double nmse = model_nmse(actual, infer_session_logits(t.cpu, NULL),
                             model_row_bytes(on_cpu) / sizeof(float));
    CHECK(nmse < GPU_TOLERANCE, "after %d tokens: NMSE %.3g", n_tokens, nmse);
    return n_reused;
}

static void test_token_by_token(void) {
    twins t = twins_new();
    for (int n = 1; n <= 70; n++) CHECK(twins_sync(t, gpu_tokens(), n) == n - 1, "token %d", n);
    twins_free(t);
}

static void test_checkpoint(void) {
    infer_token tokens[60];
    memcpy(tokens, gpu_tokens(), sizeof tokens);
    twins t = twins_new();
    twins_sync(t, tokens, 40);
    tokens[35]++;
    CHECK(twins_sync(t, tokens, 60) == 32, "it goes on from the checkpoint");
    tokens[3]++;
    CHECK(twins_sync(t, tokens, 50) == 0, "it starts again");
    twins_free(t);
}

// The keys of a single token are split among many workgroups.
static void test_long_context(void) {
    twins t = twins_new();
    twins_sync(t, gpu_tokens(), 4094);
    for (int n = 4095; n < 4099; n++) twins_sync(t, gpu_tokens(), n);
    twins_sync(t, gpu_tokens(), LONG_CONTEXT);
    twins_free(t);
}

// Two steps of three sessions. There are more outputs than go through the LM head at once.
static void test_sessions_in_a_step(void) {
    enum { N_OUTPUTS = 44 };
    static const int n_tokens[] = {1, 37, 22}, n_outputs[] = {1, 37, 6};
    size_t n_vocab = model_row_bytes(on_cpu) / sizeof(float);
    size_t width = (size_t)infer_model_describe(on_cpu)->n_hidden;
    float *logits = check_alloc(2 * n_vocab * N_OUTPUTS, sizeof(float));
    float *hidden = check_alloc(2 * width * N_OUTPUTS, sizeof(float));
    twins all[] = {twins_new(), twins_new(), twins_new()};
    for (int turn = 0; turn < 2; turn++) {
        for (size_t side = 0, row = 0; side < 2; side++) {
            infer_span spans[3];
            infer_error error;
            for (int i = 0; i < 3; row += (size_t)n_outputs[i++]) {
                twins t = all[(i + turn) % 3];
                spans[i] = (infer_span){
                    side ? t.cpu : t.gpu, gpu_tokens() + row % N_OUTPUTS, n_tokens[i],
                    n_outputs[i],         logits + row * n_vocab,         hidden + row * width};
            }
            CHECK(infer_step(spans, 3, &error), "%s", error.message);
        }
        for (size_t row = 0, twin = N_OUTPUTS; row < N_OUTPUTS; row++, twin++) {
            double of_logits = model_nmse(logits + row * n_vocab, logits + twin * n_vocab, n_vocab);
            double of_hidden = model_nmse(hidden + row * width, hidden + twin * width, width);
            CHECK(of_logits < GPU_TOLERANCE && of_hidden < GPU_TOLERANCE,
                  "step %d, output %zu: NMSE %.3g and %.3g", turn, row, of_logits, of_hidden);
        }
    }
    for (int i = 0; i < 3; i++) twins_free(all[i]);
    free(logits);
    free(hidden);
}

// ---- Placement

// A letter for each block: c for the CPU, v for Vulkan, and 1 for a worker on loopback.
static const char *places(const infer_model *model) {
    static char letters[16];
    const infer_model_info *info = infer_model_describe(model);
    memset(letters, 0, sizeof letters);
    for (int i = 0; i < info->n_blocks; i++) letters[i] = *info->blocks[i]->device;
    return letters;
}

static infer_model *open_logged(infer_model_options o, gpu_log *log) {
    *log = (gpu_log){0};
    o.device = o.device ? o.device : "vulkan";
    o.log = gpu_log_line;
    o.user = log;
    return model_open(SPLIT_MODEL, o);
}

static void test_flags(void) {
    static const struct {
        infer_model_options options;
        const char *places, *notice;
    } cases[] = {
        {{.n_gpu_layers = -1}, "vvvvvv", ""},
        {{.device = "vulkan:staging"}, "vvvvvv", ""},
        {{.n_gpu_layers = 3, .mmap = true}, "vvvvvv", ""},
        {{.n_gpu_layers = 2}, "cccvvv", "on its CPU: embedding, delta net, experts"},
        {{.n_gpu_layers = 1}, "cccccv", "embedding, delta net, experts x 2, attention"},
        {{.n_cpu_moe = 1}, "vvcvvv", "keeps the experts of 1 layer on its CPU"},
        {{.n_cpu_moe = 99, .n_gpu_layers = 2}, "cccvcv", "its CPU: embedding, delta net, experts"},
        {{.device = "cpu", .n_gpu_layers = 2}, "cccccc", ""},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        gpu_log log;
        infer_model *model = open_logged(cases[i].options, &log);
        CHECK(!strcmp(places(model), cases[i].places), "case %d: %s", i, places(model));
        CHECK(strstr(log.notices, cases[i].notice) && !*log.notices == !*cases[i].notice &&
                  !*log.warnings,
              "case %d: %s%s", i, log.notices, log.warnings);
        double error = gpu_model_error(model, SPLIT_MODEL);
        CHECK(error < GPU_TOLERANCE, "case %d: NMSE %.3g", i, error);
        infer_model_free(model);
    }
}

// The flags count a looped layer once, and all its passes run where its weights are.
static void test_flags_with_a_loop(void) {
    const char *path = FIXTURES "models/inkling2_loop.gguf";
    infer_model_options o = {.device = "vulkan", .scope = INFER_LOAD_PLAN};
    infer_model *model = model_open(path, o);
    const int n_layers = infer_model_describe(model)->n_layers;
    infer_model_free(model);
    for (int n = 1; n < n_layers; n++) {
        o.n_cpu_moe = n;
        o.n_gpu_layers = n_layers; // the LM head takes the first layer's place
        model = model_open(path, o);
        const infer_model_info *info = infer_model_describe(model);
        for (int i = 0; i < info->n_blocks; i++) {
            const infer_block_info *b = info->blocks[i];
            const int first_on_gpu = strcmp(b->kind, "experts") ? 1 : n;
            CHECK(b->layer < 0 || (*b->device == 'v') == (b->layer >= first_on_gpu),
                  "with %d, %s of layer %d is on %s", n, b->kind, b->layer, b->device);
        }
        infer_model_free(model);
    }
}

static uint64_t gpu_bytes(const infer_model *model) {
    const infer_node_info *n = infer_model_describe(model)->nodes[0];
    return n->gpu_weight_bytes + n->gpu_state_bytes + n->gpu_buffer_bytes;
}

// Each limit is a byte less than the last placement took. Between the stages, the GPU keeps copies
// of ever fewer experts.
static void test_automatic_fit(void) {
    static const char *const stages[] = {"vvvvvv", "cvvvvv", "cvcvvv", "cvcvcv",
                                         "cvcvcc", "cccvcc", "cccccc"};
    uint64_t limit = 0;
    for (int i = 0; i < COUNT_OF(stages); i++) {
        gpu_log log;
        infer_model_options o = {.n_ctx = 64, .gpu_memory_limit = limit, .scope = INFER_LOAD_PLAN};
        infer_model *model = open_logged(o, &log);
        while (i > 0 && !strcmp(places(model), stages[i - 1])) {
            REQUIRE(gpu_bytes(model) <= o.gpu_memory_limit, "%s is over the limit", places(model));
            o.gpu_memory_limit = gpu_bytes(model) - 1;
            infer_model_free(model);
            model = open_logged(o, &log);
        }
        infer_model_free(model);
        o.scope = INFER_LOAD_ALL;
        model = open_logged(o, &log);
        CHECK(!strcmp(places(model), stages[i]), "%s, not %s", places(model), stages[i]);
        CHECK(i == 0 || gpu_bytes(model) <= o.gpu_memory_limit, "%s is over the limit",
              places(model));
        CHECK(i != 1 || strstr(log.notices, "CPU: embedding"), "%s", log.notices);
        CHECK(i < 2 ? !*log.warnings : strstr(log.warnings, "do not fit its GPU") != NULL, "%s: %s",
              stages[i], log.warnings);
        CHECK(i != 2 || strstr(log.warnings, "most used of each layer's"), "%s", log.warnings);
        double error = gpu_model_error(model, SPLIT_MODEL);
        CHECK(error < GPU_TOLERANCE, "%s: NMSE %.3g", stages[i], error);
        limit = gpu_bytes(model) - 1;
        infer_model_free(model);
    }
}

static bool has_experts_on_gpu(const infer_model *model) {
    const infer_model_info *info = infer_model_describe(model);
    for (int i = 0; i < info->n_blocks; i++)
        if (!strcmp(info->blocks[i]->kind, "experts") && *info->blocks[i]->device == 'v')
            return true;
    return false;
}

// The limit is lowered until the CPU stores the experts of every layer.
static void test_reference_on_a_small_gpu(const fixture *f) {
    gpu_log log;
    infer_model_options o = {.device = "vulkan",
                             .n_ctx = f->n_tokens,
                             .scope = INFER_LOAD_PLAN,
                             .log = gpu_log_line,
                             .user = &log};
    for (bool has_experts = true; has_experts;) {
        log = (gpu_log){0};
        infer_model *model = model_open(f->path, o);
        has_experts = has_experts_on_gpu(model);
        if (has_experts) o.gpu_memory_limit = gpu_bytes(model) - 1;
        infer_model_free(model);
    }
    CHECK(strstr(log.warnings, "keeps the experts"), "%s", log.warnings);
    o.scope = INFER_LOAD_ALL;
    infer_model *model = model_open(f->path, o);
    check_reference(f, model);
    infer_model_free(model);
}

// The limit is lowered until the GPU loses a KV cache that later blocks read. They must go with it.
static void test_shared_caches_on_a_small_gpu(const fixture *f) {
    enum { LENDER = 5, BORROWER = 9 }; // the attention of layers 2 and 4
    infer_model_options o = {.device = "vulkan", .n_ctx = f->n_tokens, .scope = INFER_LOAD_PLAN};
    for (bool has_lender = true; has_lender;) {
        infer_model *model = model_open(f->path, o);
        has_lender = *infer_model_describe(model)->blocks[LENDER]->device == 'v';
        if (has_lender) o.gpu_memory_limit = gpu_bytes(model) - 1;
        infer_model_free(model);
    }
    o.scope = INFER_LOAD_ALL;
    infer_model *model = model_open(f->path, o);
    const infer_block_info *const *blocks = infer_model_describe(model)->blocks;
    CHECK(*blocks[BORROWER]->device == 'c' && *blocks[BORROWER + 1]->device == 'v', "%s, then %s",
          blocks[BORROWER]->device, blocks[BORROWER + 1]->device);
    check_reference(f, model);

    // Without its other outputs, a prompt skips the layers that share caches.
    const size_t n_vocab = (size_t)infer_model_describe(model)->n_vocab;
    float *all = model_logits(model, f->tokens, f->n_tokens);
    infer_session *s = model_session(model);
    const float *last = infer_session_append(s, f->tokens, f->n_tokens, NULL)
                            ? infer_session_logits(s, NULL)
                            : NULL;
    CHECK(last &&
              model_nmse(last, all + (size_t)(f->n_tokens - 1) * n_vocab, n_vocab) < f->tolerance,
          "the last logits alone");
    infer_session_free(s);
    free(all);
    infer_model_free(model);
}

static void test_refusals(void) {
    static const struct {
        infer_model_options options;
        infer_status code;
        const char *complaint;
    } cases[] = {
        {{.device = "metal"}, INFER_ERROR_ARGUMENT, "not cpu, vulkan or vulkanN"},
        {{.device = "vulkan:fast"}, INFER_ERROR_ARGUMENT, "not cpu, vulkan or vulkanN"},
        {{.device = "vulkan0,vulkan1"}, INFER_ERROR_ARGUMENT, "a worker for each further GPU"},
        {{.device = "vulkan31"}, INFER_ERROR_UNSUPPORTED, "Vulkan has vulkan0 ("},
        {{.n_gpu_layers = -2}, INFER_ERROR_ARGUMENT, "n_gpu_layers is -2"},
        {{.n_cpu_moe = -1}, INFER_ERROR_ARGUMENT, "n_cpu_moe is -1"},
        {{.device = "vulkan", .n_gpu_layers = -1, .gpu_memory_limit = 1 << 20},
         INFER_ERROR_MEMORY,
         "fit in 1.0 MiB on vulkan"},
        {{.device = "vulkan", .n_cpu_moe = 1, .gpu_memory_limit = 1 << 20},
         INFER_ERROR_MEMORY,
         "unless the GPU is given fewer layers"},
        {{.device = "vulkan", .n_gpu_layers = -1, .gpu_memory_limit = 99 << 20, .n_ctx = 1 << 22},
         INFER_ERROR_MEMORY,
         "the largest context that fits is"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error = {0};
        infer_model *model = infer_model_load(SPLIT_MODEL, &cases[i].options, &error);
        CHECK(!model && error.code == cases[i].code && strstr(error.message, cases[i].complaint),
              "case %d: %s", i, error.message);
        infer_model_free(model);
    }
}

static void test_session_budget(void) {
    gpu_log log;
    infer_error error = {0};
    infer_model *model = open_logged((infer_model_options){.scope = INFER_LOAD_PLAN}, &log);
    uint64_t limit = gpu_bytes(model);
    infer_model_free(model);
    model = open_logged((infer_model_options){.gpu_memory_limit = limit}, &log);
    infer_session *first = model_session(model), *second = infer_session_new(model, NULL, &error);
    CHECK(!second && error.code == INFER_ERROR_MEMORY && strstr(error.message, "MiB on vulkan"),
          "%s", error.message);
    infer_session_free(second);
    infer_session_free(first);
    infer_session_free(model_session(model));
    infer_model_free(model);
}

static void test_worker_with_gpu(void) {
    for (int n_cpu_moe = 0; n_cpu_moe < 2; n_cpu_moe++) {
        test_worker *w =
            worker_start((infer_worker_options){.device = "vulkan", .n_cpu_moe = n_cpu_moe});
        infer_model_options o = halves(w->address);
        gpu_log log;
        o.device = n_cpu_moe ? "vulkan" : "cpu";
        infer_model *model = open_logged(o, &log);
        const infer_node_info *theirs = infer_model_describe(model)->nodes[1];
        CHECK(!strcmp(places(model), n_cpu_moe ? "vvv11v" : "ccc11c"), "%s", places(model));
        CHECK(theirs->gpu && theirs->gpu_weight_bytes > 0 && !theirs->weight_bytes == !n_cpu_moe,
              "the worker's weights");
        CHECK(!strstr(log.notices, "keeps the experts") == !n_cpu_moe, "%s", log.notices);
        double error = gpu_model_error(model, SPLIT_MODEL);
        CHECK(error > 0 && error < GPU_TOLERANCE, "NMSE %.3g", error);
        infer_model_free(model);
        worker_stop(w);
    }
}

static void test_routing_checksum(void) {
    infer_session *a = model_session(on_gpu), *b = model_session(on_cpu);
    CHECK(routing_of(on_gpu, a, 1) == routing_of(on_cpu, b, 1) &&
              routing_of(on_gpu, a, 1) != routing_of(on_gpu, a, 2),
          "the CPU's, for the same tokens alone");
    infer_session_free(a);
    infer_session_free(b);
}

static void test_ranks_must_be_alike(void) {
    test_worker *w = worker_start((infer_worker_options){.device = "vulkan", .n_cpu_moe = 1});
    for (int has_gpu = 0; has_gpu < 2; has_gpu++) {
        infer_model_options o = tensor_halves(w->address);
        infer_error error = {0};
        o.device = has_gpu ? "vulkan" : "cpu";
        CHECK(!infer_model_load(SPLIT_MODEL, &o, &error) &&
                  strstr(error.message, "one kind of device") &&
                  strstr(error.message, has_gpu ? "experts of layer 0" : "(the CPU)"),
              "%s", error.message);
    }
    worker_stop(w);
}

// Each rank compiles its own pipelines, which takes long.
static void test_tensor_split(void) {
    worker_set *peers = worker_set_start((infer_worker_options){.device = "vulkan"});
    for (int n = 2; n <= 4; n += 2) {
        infer_model_options o = worker_set_options(peers, n);
        o.device = "vulkan";
        o.n_sessions = 2;
        o.prompt_cache_limit = 16 << 20;
        infer_model *model = model_open(SPLIT_MODEL, o);
        double error = gpu_model_error(model, SPLIT_MODEL);
        CHECK(error < GPU_TOLERANCE, "%d machines: NMSE %.3g", n, error);
        infer_session *s[] = {model_session(model), model_session(model)};
        CHECK(infer_session_sync(s[0], gpu_tokens(), 300, NULL) == 0 &&
                  infer_session_remember(s[0], NULL),
              "a prompt");
        for (int i = 0; i < 2; i++)
            CHECK(infer_session_sync(s[i], gpu_tokens(), 301, NULL) == 300, "session %d goes on",
                  i);
        CHECK(!memcmp(s[0]->logits, s[1]->logits, model_row_bytes(model)), "the same bits");
        for (int i = 0; i < 2; i++) infer_session_free(s[i]);
        infer_model_free(model);
    }
    worker_set_stop(peers);
}

int main(void) {
    if (!gpu_is_here("the Vulkan device")) return check_summary();
    infer_model_options o = {.n_ctx = LONG_CONTEXT, .n_sessions = 3, .device = "vulkan"};
    on_gpu = model_open(SPLIT_MODEL, o);
    o.device = "cpu";
    on_cpu = model_open(SPLIT_MODEL, o);
    RUN(test_token_by_token);
    RUN(test_checkpoint);
    RUN(test_sessions_in_a_step);
    RUN(test_long_context);
    RUN(test_routing_checksum);
    infer_model_free(on_gpu);
    infer_model_free(on_cpu);
    RUN(test_ops);
    fixtures_run_some("logits", check_full() ? NULL : " llama-awkward qwen35moe ", test_reference);
    RUN(test_flags);
    RUN(test_flags_with_a_loop);
    RUN(test_automatic_fit);
    fixtures_run_some("logits on a small GPU", check_full() ? ROUTED_FIXTURES : " gpt-oss ",
                      test_reference_on_a_small_gpu);
    fixtures_run_some("shared caches", " gemma4-e2b ", test_shared_caches_on_a_small_gpu);
    RUN(test_refusals);
    RUN(test_session_budget);
    RUN(test_worker_with_gpu);
    RUN(test_ranks_must_be_alike);
    if (check_full()) RUN(test_tensor_split);
    return check_summary();
}
