// What the Vulkan device asks of its driver, and how it bears a driver that fails.
#include "workers.h"

#include "failing_allocator.h"
#include "gpu_models.h"
#include "node/synthetic_model.h"
#include "scratch.h"

#ifdef INFER_VULKAN
#include "vulkan_shim.h"

static void test_no_loader(void) {
    infer_error error = {0};
    gpu_log log = {0};
    shim.has_no_loader = true;
    infer_model *model = model_open(
        SPLIT_MODEL, (infer_model_options){.n_gpu_layers = -1, .log = gpu_log_line, .user = &log});
    CHECK(gpu_model_error(model, SPLIT_MODEL) == 0, "it runs on the CPU");
    CHECK(strstr(log.warnings, "every layer runs on the CPU"), "%s", log.warnings);
    infer_model_free(model);
    CHECK(!infer_model_load(SPLIT_MODEL, &(infer_model_options){.device = "vulkan"}, &error) &&
              error.code == INFER_ERROR_UNSUPPORTED && strstr(error.message, "libvulkan.so.1"),
          "%s", error.message);
    shim.has_no_loader = false;
}

// The first token is recorded, whichever session the next are of.
static void test_decode_is_replayed(void) {
    enum { N_TOKENS = 200 };
    shim.is_dry = true;
    infer_model *model =
        model_open(SPLIT_MODEL, (infer_model_options){.device = "vulkan", .n_sessions = 2});
    infer_session *sessions[] = {model_session(model), model_session(model)};
    for (int i = 0; i < 2; i++)
        CHECK(infer_session_append(sessions[i], gpu_tokens(), 20 + i, NULL), "a prompt");
    shim.n_recorded = shim.n_submits = shim.n_waits = 0;
    for (int i = 0; i < N_TOKENS; i++)
        CHECK(infer_session_append(sessions[i % 2], gpu_tokens() + i, 1, NULL), "token %d", i);
    CHECK(shim.n_recorded == 1 && shim.n_submits == N_TOKENS && shim.n_waits == N_TOKENS,
          "%d recordings, %d submits and %d waits", shim.n_recorded, shim.n_submits, shim.n_waits);
    for (int i = 0; i < 2; i++) infer_session_free(sessions[i]);
    infer_model_free(model);
    shim.is_dry = false;
}

// Steps of every size and depth, with drafts' worth of outputs and with several sessions.
static void test_nothing_is_compiled_after_loading(void) {
    static const char *const paths[] = {SPLIT_MODEL, FIXTURES "models/glm-dsa.gguf",
                                        FIXTURES "models/gemma4-routed.gguf"};
    enum { N_SESSIONS = 12, N_BATCH = 300, MOST_OUTPUTS = 40 };
    shim.is_dry = shim.poses_as_hardware = true;
    for (int i = 0; i < COUNT_OF(paths); i++) {
        const infer_model_options o = {
            .device = "vulkan", .n_ctx = 4096, .n_batch = N_BATCH, .n_sessions = N_SESSIONS};
        infer_model *model = model_open(paths[i], o);
        float *logits = check_alloc((size_t)N_SESSIONS * MOST_OUTPUTS, model_row_bytes(model));
        infer_session *sessions[N_SESSIONS];
        for (int k = 0; k < N_SESSIONS; k++) sessions[k] = model_session(model);
        shim.n_compiled = 0;
        uint64_t seed = 1;
        for (int turn = 0; turn < 200; turn++) {
            infer_span spans[N_SESSIONS];
            const int n_spans = turn % 2 ? 1 : 1 + check_below(&seed, N_SESSIONS);
            const int most = max_int((N_BATCH >> check_below(&seed, 8)) / n_spans, 1);
            for (int k = 0; k < n_spans; k++) {
                infer_session *s = sessions[(turn + k) % N_SESSIONS];
                const int n = 1 + check_below(&seed, most);
                spans[k] = (infer_span){s,      gpu_tokens(),
                                        n,      check_below(&seed, min_int(n, MOST_OUTPUTS) + 1),
                                        logits, NULL};
            }
            infer_error error;
            CHECK(infer_step(spans, n_spans, &error), "%s", error.message);
        }
        CHECK(shim.n_compiled == 0, "%s: %d pipelines", paths[i], shim.n_compiled);
        for (int k = 0; k < N_SESSIONS; k++) infer_session_free(sessions[k]);
        free(logits);
        infer_model_free(model);
    }
    shim.is_dry = shim.poses_as_hardware = false;
}

static void test_a_worker_keeps_its_driver(void) {
    shim.is_dry = true;
    test_worker *w = worker_start((infer_worker_options){.device = "vulkan"});
    infer_model_options o = halves(w->address);
    o.device = "cpu";
    infer_model_free(model_open(SPLIT_MODEL, o));
    shim.n_instances = 0;
    for (int i = 0; i < 3; i++) infer_model_free(model_open(SPLIT_MODEL, o));
    CHECK(shim.n_instances == 0, "the driver was started %d times", shim.n_instances);
    worker_stop(w);
    shim.is_dry = false;
}

// Logits, uploads through staging, and state that is saved and restored all pass through it.
static void test_cached_memory_that_is_not_coherent(void) {
    shim.lacks_coherent_cache = true;
    infer_model *model =
        model_open(DENSE_MODEL, (infer_model_options){.device = "vulkan:staging",
                                                      .n_sessions = 3,
                                                      .prompt_cache_limit = 16 << 20});
    CHECK(shim.n_cached == 2, "%d allocations are cached", shim.n_cached);
    CHECK(gpu_model_error(model, DENSE_MODEL) < GPU_TOLERANCE, "the logits");
    infer_session *first = model_session(model), *resumed = model_session(model);
    CHECK(infer_session_sync(first, gpu_tokens(), 100, NULL) == 0 &&
              infer_session_remember(first, NULL) &&
              infer_session_sync(resumed, gpu_tokens(), 101, NULL) == 100 &&
              infer_session_sync(first, gpu_tokens(), 101, NULL) == 100,
          "both go on from the prompt");
    CHECK(!memcmp(infer_session_logits(resumed, NULL), infer_session_logits(first, NULL),
                  model_row_bytes(model)),
          "the restored state");
    infer_session_free(first);
    infer_session_free(resumed);
    infer_model_free(model);
    shim.lacks_coherent_cache = false;
}

// ---- Memory that was never written

// The prompt cache restores only the window, which begins and ends within tiles of the KV cache.
static void test_resumed_windows(void) {
    static const struct {
        const char *path, *cache_type;
        int n_tokens;
    } cases[] = {
        {FIXTURES "models/gpt-oss.gguf", "f16", 150},
        {FIXTURES "models/gpt-oss.gguf", "q8_0", 700},      // its ring has wrapped
        {FIXTURES "models/gemma4-routed.gguf", "f16", 110}, // its window is within one tile
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const int n = cases[i].n_tokens;
        infer_model *model =
            model_open(cases[i].path, (infer_model_options){.device = "vulkan",
                                                            .n_ctx = 1024,
                                                            .n_sessions = 2,
                                                            .value_cache_type = cases[i].cache_type,
                                                            .prompt_cache_limit = 16 << 20});
        infer_session *first = model_session(model), *resumed = model_session(model);
        CHECK(infer_session_sync(first, gpu_tokens(), n, NULL) == 0 &&
                  infer_session_remember(first, NULL) &&
                  infer_session_sync(resumed, gpu_tokens(), n + 1, NULL) == n &&
                  infer_session_sync(first, gpu_tokens(), n + 1, NULL) == n,
              "case %d: both go on from the prompt", i);
        double error =
            model_nmse(infer_session_logits(resumed, NULL), infer_session_logits(first, NULL),
                       model_row_bytes(model) / sizeof(float));
        CHECK(error == 0, "case %d: NMSE %.3g", i, error);
        infer_session_free(first);
        infer_session_free(resumed);
        infer_model_free(model);
    }
}

// ---- Memory that runs out

static void ignore_op(void *user, const infer_op_info *info) { (void)user, (void)info; }

// A load, a session, a prompt and a token. A step that fails must work once there is memory again.
static bool live_a_life(const char *name, failing_allocator *host, infer_error *error) {
    const infer_model_options o = {.device = name,
                                   .n_ctx = 64,
                                   .n_threads = 1,
                                   .n_cpu_moe = 1,
                                   .user = host,
                                   .allocate = failing_allocate,
                                   .release = failing_release,
                                   .profile = ignore_op};
    infer_model *model = infer_model_load(SPLIT_MODEL, &o, error);
    infer_session *s = model ? infer_session_new(model, NULL, error) : NULL;
    bool ok = s && infer_session_sync(s, gpu_tokens(), 20, error) >= 0 &&
              infer_session_sync(s, gpu_tokens(), 21, error) >= 0;
    shim.fail_from = 0;
    CHECK(!s || infer_session_sync(s, gpu_tokens(), 21, NULL) >= 0, "after %s", error->message);
    infer_session_free(s);
    infer_model_free(model);
    CHECK(shim.n_live == 0 && host->live == 0, "%d objects and %d allocations are left after %s",
          shim.n_live, host->live, error->message);
    return ok;
}

static void check_each_failure(const char *name, bool of_host) {
    shim.is_dry = true;
    for (int n = 1;; n++) {
        infer_error error = {0};
        failing_allocator host = {of_host ? n - 1 : INT_MAX, 0};
        shim.n_calls = 0;
        shim.fail_from = of_host ? 0 : n;
        if (live_a_life(name, &host, &error)) {
            CHECK(n > 20 && (of_host ? host.left >= 0 : shim.n_calls < n),
                  "%s: failure %d went unnoticed", name, n);
            break;
        }
        CHECK_OR(break, error.code == INFER_ERROR_MEMORY, "%s, %d: %s", name, n, error.message);
    }
    shim.is_dry = false;
}

static void test_each_call_fails(void) {
    check_each_failure("vulkan", false);
    if (check_full()) check_each_failure("vulkan:staging", false);
}

static void test_each_host_allocation_fails(void) { check_each_failure("vulkan", true); }

// ---- A low maxMemoryAllocationSize

enum { WIDE_ROWS = 12, WIDE_VOCAB = 64 };

// Each tensor of its experts has 4.25 MiB.
static bool run_wide_model(int n_batch, float *logits, infer_error *error) {
    static const synthetic_shape shape = {
        "qwen3moe",
        "context_length=64 block_count=1 embedding_length=256 attention.head_count=4 "
        "expert_count=64 expert_used_count=8 expert_feed_forward_length=256",
        "", WIDE_VOCAB, .formats = {{"", FORMAT_Q8_0}}};
    static const bool all[] = {true, true, true, true};
    infer_token tokens[WIDE_ROWS];
    float *outputs[WIDE_ROWS], *none[WIDE_ROWS] = {0};
    for (int i = 0; i < WIDE_ROWS; i++) outputs[tokens[i] = i] = logits + (size_t)i * WIDE_VOCAB;
    const step_span span = {1, 0, WIDE_ROWS, WIDE_ROWS, -1, 0, 0, 0, 0};
    const step s = {&span, 1, WIDE_ROWS, WIDE_ROWS, tokens, outputs, .hidden = none};
    arena a = {0};
    plan p;
    gpu_adapter adapter;
    const gpu_config config = {&p, all, &adapter, .n_ctx = 64, .n_batch = n_batch, .n_threads = 1};
    const network *net = synthetic_new(&shape, &a, error);
    bool ok =
        net && plan_build(&p, net, &a, error) && gpu_find(&adapter, "vulkan", &(logger){0}, error);
    device *d = ok ? gpu_new(&config, &(monitor){0}, error) : NULL;
    ok = d && d->open_session(d, 1, 64, error) && d->submit(d, &s, (block_range){0, 4}, error);
    if (d) d->free(d);
    arena_free(&a);
    return ok;
}

static void test_small_allocations(void) {
    enum { LIMIT = 1 << 20, N_LOGITS = WIDE_ROWS * WIDE_VOCAB };
    float logits[2][N_LOGITS];
    infer_error error = {0};
    for (int i = 0; i < 2; i++) {
        shim.largest_allocation = i ? LIMIT : 0;
        shim.largest_allocated = 0;
        CHECK(run_wide_model(WIDE_ROWS, logits[i], &error), "%s", error.message);
        CHECK((shim.largest_allocated <= LIMIT) == i, "%d bytes", (int)shim.largest_allocated);
    }
    CHECK(model_nmse(logits[1], logits[0], N_LOGITS) == 0, "the logits differ");
    CHECK(!run_wide_model(2048, logits[0], &error) && strstr(error.message, "try a smaller batch"),
          "%s", error.message);
    shim.largest_allocation = 0;
}

// ---- A lost device

// Evaluates GPU_TOKENS more, and keeps their logits.
static bool go_on(infer_session *s, float *logits, infer_error *error) {
    int n = 0;
    infer_session_tokens(s, &n);
    return infer_step(&(infer_span){s, gpu_tokens() + n, GPU_TOKENS, GPU_TOKENS, logits, NULL}, 1,
                      error);
}

// Batches start at the same places when a history is evaluated again, so the bits are the same.
static void check_lost_device(infer_model_options o, bool is_reported) {
    o.n_batch = GPU_TOKENS;
    o.n_sessions = 2;
    infer_model *model = model_open(SPLIT_MODEL, o);
    size_t size = GPU_TOKENS * model_row_bytes(model);
    float *actual = check_alloc(size, 1);
    char *whole = (char *)model_logits(model, gpu_tokens(), 2 * GPU_TOKENS);
    infer_session *sessions[] = {model_session(model), model_session(model)};
    infer_error error = {0};
    for (int i = 0; i < 2; i++) CHECK(go_on(sessions[i], actual, &error), "%s", error.message);
    shim.loses_device = true;
    if (is_reported)
        CHECK(!go_on(sessions[0], actual, &error) && error.code == INFER_ERROR_DEVICE &&
                  strstr(error.message, "was lost"),
              "%s", error.message);
    for (int i = 0; i < 2; i++) {
        CHECK(go_on(sessions[i], actual, &error), "%s", error.message);
        CHECK(memcmp(actual, whole + size, size) == 0, "session %d has other logits", i);
        infer_session_free(sessions[i]);
    }
    infer_model_free(model);
    free(whole);
    free(actual);
}

static void test_lost_device(void) {
    gpu_log log = {0};
    check_lost_device((infer_model_options){.device = "vulkan", .log = gpu_log_line, .user = &log},
                      true);
    CHECK(strstr(log.notices, "was lost; it will load its weights"), "%s", log.notices);
    check_lost_device((infer_model_options){.device = "vulkan:staging", .n_cpu_moe = 1}, true);
    shim.is_silent = true;
    check_lost_device((infer_model_options){.device = "vulkan"}, true);
    shim.is_silent = false;
    CHECK(shim.n_live == 0, "%d objects are left", shim.n_live);
}

// It hangs up, so the same call reconnects.
static void test_lost_device_of_a_worker(void) {
    test_worker *w = worker_start((infer_worker_options){.device = "vulkan"});
    infer_model_options o = halves(w->address);
    o.device = "cpu";
    check_lost_device(o, false);
    CHECK(!shim.loses_device, "the worker never waited for its GPU");
    worker_stop(w);
    CHECK(shim.n_live == 0, "%d objects are left", shim.n_live);
}

// Its weights cannot come back from bytes that were not kept, or from a file that has changed.
static void test_lost_for_good(void) {
    size_t size = 0;
    void *bytes = check_read_file(HYBRID_MODEL, &size);
    disk_path folder = scratch_make(), path = disk_join(folder.text, "model.gguf", "");
    scratch_write(path.text, bytes, size);
    const infer_model_options o = {.device = "vulkan", .n_ctx = 64};
    shim.is_dry = true;
    for (int from_file = 0; from_file < 2; from_file++) {
        infer_error error = {0};
        infer_model *model =
            from_file ? model_open(path.text, o)
                      : infer_model_load_memory(&(infer_bytes){bytes, size}, 1, &o, &error);
        infer_session *s = model_session(model_expect(model, &error));
        if (from_file) scratch_write(path.text, bytes, size - 1);
        shim.loses_device = true;
        for (int i = 0; i < 3; i++)
            CHECK(infer_session_sync(s, gpu_tokens(), 9, &error) < 0 &&
                      error.code == INFER_ERROR_DEVICE,
                  "call %d: %s", i, error.message);
        CHECK(strstr(error.message, from_file ? "has changed" : "load the model again"), "%s",
              error.message);
        infer_session_free(s);
        infer_model_free(model);
    }
    shim.is_dry = false;
    scratch_remove(folder.text);
    free(bytes);
}

int main(void) {
    RUN(test_no_loader);
    driver kept = {0}; // so that Vulkan's libraries are loaded only once
    real_driver_open(&kept, NULL);
    if (gpu_is_here("faults of the Vulkan device")) {
        RUN(test_decode_is_replayed);
        RUN(test_nothing_is_compiled_after_loading);
        RUN(test_a_worker_keeps_its_driver);
        RUN(test_cached_memory_that_is_not_coherent);
        RUN(test_resumed_windows);
        RUN(test_each_call_fails);
        RUN(test_each_host_allocation_fails);
        RUN(test_small_allocations);
        RUN(test_lost_device);
        RUN(test_lost_device_of_a_worker);
        RUN(test_lost_for_good);
    }
    driver_close(&kept);
    return check_summary();
}

#else

int main(void) {
    gpu_is_here("faults of the Vulkan device");
    return check_summary();
}

#endif
