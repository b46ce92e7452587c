// Loading: from memory, within a budget, with failing allocations, and from damaged files.
#include "failing_allocator.h"
#include "models.h"
#include "os/os.h"
#include "scratch.h"

#include <unistd.h>

static const infer_token prompt[] = {3, 1, 4, 1, 5, 9, 2, 6};

static infer_bytes read_bytes(const char *path) {
    infer_bytes bytes;
    bytes.data = check_read_file(path, &bytes.size);
    if (!bytes.data) abort();
    return bytes;
}

static void read_parts(infer_bytes parts[3]) {
    for (int i = 0; i < 3; i++) {
        char path[80];
        snprintf(path, sizeof path, FIXTURES "models/qwen35moe-%05d-of-00003.gguf", i + 1);
        parts[i] = read_bytes(path);
    }
}

static void free_parts(infer_bytes parts[3]) {
    for (int i = 0; i < 3; i++) free((void *)parts[i].data);
}

static void test_from_memory(void) {
    infer_model *from_path = model_open(SPLIT_MODEL, (infer_model_options){0});
    for (int mapped = 0; mapped < 2; mapped++) {
        infer_bytes parts[3];
        infer_error error;
        read_parts(parts);
        infer_model_options o = {.n_ctx = 32, .mmap = mapped};
        CHECK(!infer_model_load_memory(parts, 2, &o, &error) && strstr(error.message, "3 parts"),
              "%s", error.message);
        CHECK(!infer_model_load_memory((infer_bytes[]){parts[0], parts[2], parts[1]}, 3, &o,
                                       &error) &&
                  strstr(error.message, "part 3 of 3"),
              "%s", error.message);
        infer_model *model = model_expect(infer_model_load_memory(parts, 3, &o, &error), &error);
        for (int i = 0; i < 3 && !mapped; i++) memset((void *)parts[i].data, 0, parts[i].size);
        infer_session *s = model_session(model);
        CHECK(infer_session_append(s, prompt, COUNT_OF(prompt), NULL) && model_agrees(from_path, s),
              "mmap %d", mapped);
        infer_session_free(s);
        infer_model_free(model);
        free_parts(parts);
    }
    infer_model_free(from_path);
}

// Does all that allocates, and stops at the first failure.
static bool use_everything(const char *path, const infer_model_options *o, infer_error *error) {
    infer_token tokens[32];
    infer_sampler_options sampling = {.temperature = 1, .top_k = 5, .repeat_penalty = 1.1F};
    infer_model *model = infer_model_load(path, o, error);
    infer_session *s = model ? infer_session_new(model, NULL, error) : NULL;
    infer_sampler *sampler = s ? infer_sampler_new(model, &sampling, error) : NULL;
    int n = sampler ? infer_tokenize(model, "Hello there", 11, 0, tokens, 32, error) : -1;
    bool ok = n > 0 && infer_session_sync(s, tokens, n, error) == 0 &&
              infer_session_generate(s, sampler, error) >= 0;
    infer_sampler_free(sampler);
    infer_session_free(s);
    infer_model_free(model);
    return ok;
}

static system_handle lowest_free_descriptor(void) {
    system_handle descriptor;
    if (system_open(&descriptor, DENSE_MODEL, false)) abort();
    system_close(descriptor);
    return descriptor;
}

static void test_each_allocation_fails(const fixture *f) {
    for (int mapped = 0; mapped < 2; mapped++) {
        system_handle descriptor = lowest_free_descriptor();
        for (int nth = 0;; nth++) {
            failing_allocator b = {.left = nth};
            infer_model_options o = {.n_ctx = 32,
                                     .n_threads = 2,
                                     .mmap = mapped,
                                     .user = &b,
                                     .allocate = failing_allocate,
                                     .release = failing_release};
            infer_error error = {0};
            bool ok = use_everything(f->path, &o, &error);
            CHECK(b.live == 0 && lowest_free_descriptor() == descriptor, "allocation %d leaks",
                  nth);
            if (b.left >= 0) {
                CHECK(ok && nth > 50, "with %d allocations: %s", nth, error.message);
                break;
            }
            CHECK(!ok && error.code == INFER_ERROR_MEMORY, "allocation %d: %s", nth, error.message);
        }
    }
}

// Counts bytes, and hands them out dirty.
typedef struct meter {
    uint64_t now;
    int n_allocations;
} meter;

static void *meter_allocate(void *user, size_t size) {
    size_t *block = memset(check_alloc(size + 16, 1), 0xff, size + 16);
    ((meter *)user)->now += *block = size;
    ((meter *)user)->n_allocations++;
    return (char *)block + 16;
}

static void meter_release(void *user, void *memory) {
    size_t *block = (size_t *)((char *)memory - 16);
    ((meter *)user)->now -= *block;
    free(block);
}

static void test_budget_is_what_is_used(const fixture *f) {
    meter m = {0};
    infer_model *clean = model_open(f->path, (infer_model_options){0});
    infer_model *model = model_open(f->path, (infer_model_options){.n_sessions = 2,
                                                                   .user = &m,
                                                                   .allocate = meter_allocate,
                                                                   .release = meter_release});
    const infer_model_info *info = infer_model_describe(model);
    infer_session *sessions[] = {model_session(model), model_session(model)};
    uint64_t planned = info->weight_bytes + info->state_bytes + info->buffer_bytes;
    CHECK(m.now <= planned && m.now > planned / 100 * 98, "%" PRIu64 " used of %" PRIu64, m.now,
          planned);
    int n_before = m.n_allocations;
    CHECK(infer_session_append(sessions[0], f->tokens, f->n_tokens, NULL), "a step");
    CHECK(m.n_allocations == n_before, "a step allocated");
    CHECK(model_agrees(clean, sessions[0]), "dirty memory changed the logits");
    for (int i = 0; i < 2; i++) infer_session_free(sessions[i]);
    infer_model_free(model);
    infer_model_free(clean);
}

static void count_calls(void *user, const char *worker, uint64_t done, uint64_t total) {
    (void)worker, (void)done, (void)total;
    ++*(int *)user;
}

static void test_budget_refuses(void) {
    infer_model *model = model_open(DENSE_MODEL, (infer_model_options){.n_ctx = 600});
    const infer_model_info *info = infer_model_describe(model);
    int n_reports = 0;
    infer_model_options o = {.n_ctx = 601, .user = &n_reports, .progress = count_calls};
    o.memory_limit = info->weight_bytes + info->state_bytes + info->buffer_bytes;
    infer_model_free(model);
    infer_error error;
    CHECK(!infer_model_load(DENSE_MODEL, &o, &error) && error.code == INFER_ERROR_MEMORY &&
              strstr(error.message, "largest context that fits is 600"),
          "%s", error.message);
    CHECK(n_reports == 0, "weights were read first");

    o.n_ctx = 0;
    model = model_expect(infer_model_load(DENSE_MODEL, &o, &error), &error);
    CHECK(infer_model_describe(model)->n_ctx == 600 && n_reports > 0, "the default context");
    infer_session *s = model_session(model);
    CHECK(!infer_session_new(model, NULL, &error) && error.code == INFER_ERROR_MEMORY, "a second");
    infer_session_free(s);
    infer_session_free(model_session(model));
    infer_model_free(model);

    o.memory_limit = 1000;
    CHECK(!infer_model_load(DENSE_MODEL, &o, &error) && strstr(error.message, "no context fits"),
          "%s", error.message);
}

static bool always(void *user) { return user == NULL; }

static void test_bad_options(void) {
    static const struct {
        infer_model_options options;
        infer_status code;
        const char *message;
    } cases[] = {
        {{.n_ctx = -1}, INFER_ERROR_ARGUMENT, "n_ctx is -1"},
        {{.n_threads = 5000}, INFER_ERROR_ARGUMENT, "n_threads is 5000"},
        {{.numa = "mirror"}, INFER_ERROR_ARGUMENT, "numa is 'mirror'"},
        {{.isa = "mmx"}, INFER_ERROR_UNSUPPORTED, "'mmx'"},
        {{.release = meter_release}, INFER_ERROR_ARGUMENT, "or neither"},
        {{.n_ctx = 1 << 24, .n_sessions = INT_MAX}, INFER_ERROR_MEMORY, "do not fit"},
        {{.cancel = always}, INFER_ERROR_CANCELLED, "cancelled"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error = {0};
        CHECK(!infer_model_load(DENSE_MODEL, &cases[i].options, &error) &&
                  error.code == cases[i].code && strstr(error.message, cases[i].message),
              "case %d: %s", i, error.message);
    }
}

static void test_missing_parts_are_listed(void) {
    disk_path folder = scratch_make(), first = disk_join(folder.text, "m-00001-of-00003.gguf", "");
    infer_bytes part = read_bytes(SPLIT_MODEL);
    infer_error error = {0};
    scratch_write(first.text, part.data, part.size);
    CHECK(!infer_model_load(first.text, NULL, &error) && strstr(error.message, "m-00002-of") &&
              strstr(error.message, "m-00003-of"),
          "%s", error.message);
    CHECK(!infer_model_load(folder.text, NULL, &error) && strstr(error.message, "a folder"), "%s",
          error.message);
    free((void *)part.data);
    scratch_remove(folder.text);
}

static void test_cut_files(void) {
    infer_bytes whole = read_bytes(HYBRID_MODEL);
    // The last tensor may be followed by padding.
    for (size_t size = 1; size < whole.size - 32; size += 1 + size / (check_full() ? 2000 : 50)) {
        infer_bytes cut = {memcpy(check_alloc(size, 1), whole.data, size), size};
        infer_error error = {0};
        char has[32];
        snprintf(has, sizeof has, "has %zu", size);
        CHECK(!infer_model_load_memory(&cut, 1, NULL, &error) && error.code == INFER_ERROR_FORMAT &&
                  strstr(error.message, has),
              "cut at %zu: %s", size, error.message);
        free((void *)cut.data);
    }
    free((void *)whole.data);
}

// A damaged header is refused with a message, or else the model runs.
static void test_damaged_headers(void) {
    static const char *const paths[] = {
        FIXTURES "models/qwen3next-ssm-in.gguf", FIXTURES "models/llama-awkward.gguf",
        FIXTURES "models/deepseek2-legacy.gguf", FIXTURES "models/glm-dsa.gguf",
        FIXTURES "models/gemma4-routed.gguf",    FIXTURES "models/gpt-oss-fused.gguf"};
    uint64_t seed = 1;
    int n_refused = 0, n_ran = 0;
    for (int p = 0; p < COUNT_OF(paths); p++) {
        infer_bytes bytes = read_bytes(paths[p]);
        uint8_t *data = (uint8_t *)bytes.data;
        for (int i = 0; i < (check_full() ? 20000 : 1000); i++) {
            int at = check_below(&seed, i % 2 ? 1500 : 14000);
            uint8_t before = data[at];
            data[at] ^= (uint8_t)(1 << check_below(&seed, 8));
            infer_error error = {0};
            infer_model_options o = {.n_ctx = 8, .n_threads = 1, .memory_limit = 1 << 28};
            infer_model *model = infer_model_load_memory(&bytes, 1, &o, &error);
            infer_session *s = model ? model_session(model) : NULL;
            CHECK(s ? infer_session_append(s, prompt, 2, &error) : error.code && error.message[0],
                  "byte %d of %s", at, paths[p]);
            ++*(s ? &n_ran : &n_refused);
            infer_session_free(s);
            infer_model_free(model);
            data[at] = before;
        }
        free(data);
    }
    CHECK(n_refused > 100 && n_ran > 100, "%d were refused and %d ran", n_refused, n_ran);
}

int main(void) {
    RUN(test_from_memory);
    fixtures_run("failing allocations", test_each_allocation_fails);
    fixtures_run("budget", test_budget_is_what_is_used);
    RUN(test_budget_refuses);
    RUN(test_bad_options);
    RUN(test_missing_parts_are_listed);
    RUN(test_cut_files);
    RUN(test_damaged_headers);
    return check_summary();
}
