// The prompt cache and saved sessions: little is evaluated twice, and nothing changes the logits.
#include "backends.h"

#include "engine/engine.h"
#include "scratch.h"

#include <glob.h>
#include <unistd.h>

enum { CONTEXT = 8192, MIB = 1 << 20 };

// These keep histories of their last rows. The first three have sliding windows as well.
static const char *const history_paths[] = {
    FIXTURES "models/deepseek4.gguf", FIXTURES "models/inkling2_loop.gguf",
    FIXTURES "models/lfm3.gguf",      FIXTURES "models/qwen4exp.gguf",
    FIXTURES "models/glm5-next.gguf", FIXTURES "models/lfm2.gguf"};
enum { N_WINDOWED_HISTORIES = 3 };

static test_worker *worker;
static disk_path folder;
static char last_warning[1200];

static void note_warning(void *user, infer_log_level level, const char *line) {
    (void)user;
    if (level >= INFER_LOG_NOTICE && strstr(line, "ignoring"))
        snprintf(last_warning, sizeof last_warning, "%s", line);
}

static infer_model *open_cold(const char *path) {
    return model_open(
        path, (infer_model_options){
                  .n_ctx = CONTEXT, .n_threads = 1, .device = "cpu", .speculation = "none"});
}

static infer_model *open_cached(const char *path, backend p, uint64_t bytes, const char *where) {
    return model_open(path, backend_options(p, worker,
                                            (infer_model_options){.n_ctx = CONTEXT,
                                                                  .n_sessions = 2,
                                                                  .log = note_warning,
                                                                  .prompt_cache_limit = bytes,
                                                                  .prompt_folder = where,
                                                                  .snapshot_interval = 2048}));
}

static void empty_folder(void) {
    scratch_remove(folder.text);
    last_warning[0] = 0;
}

typedef struct conversation {
    infer_token tokens[CONTEXT];
    int n, n_new; // the latter since its last prompt
    uint64_t seed;
} conversation;

static void converse(conversation *c, const infer_model *model, int n) {
    model_random_tokens(model, &c->seed, c->tokens + c->n, n);
    c->n += n;
    c->n_new += n;
}

// Returns how many tokens of the prompt were evaluated. The reply comes back spelt differently at a
// random place, or with the prompt's ending, as when its reasoning is dropped.
static int take_turn(conversation *c, infer_model *model, infer_session *s, const int *mark) {
    infer_error error;
    infer_sampler *sampler = infer_sampler_new(model, NULL, NULL);
    int n_reused = infer_session_prepare(s, c->tokens, c->n, mark, mark != NULL, &error),
        n_prompt = c->n;
    CHECK(n_reused >= 0, "%s", error.message);
    c->n_new = 5 + check_below(&c->seed, 20);
    for (int i = 0; i < c->n_new; i++) c->tokens[c->n++] = infer_session_generate(s, sampler, NULL);
    int changed = n_prompt - 4 + check_below(&c->seed, 2 * c->n_new);
    if (changed < c->n) c->tokens[changed] ^= 1;
    converse(c, model, 10 + check_below(&c->seed, 20));
    infer_sampler_free(sampler);
    return n_prompt - n_reused;
}

typedef enum interlude { NOTHING, OTHERS, RESTART } interlude;

static void check_tool_loop(const char *path, backend p, interlude between, int n_turns) {
    static conversation main_one, other;
    infer_model *cold = open_cold(path),
                *model = open_cached(path, p, 64 * (uint64_t)MIB,
                                     between == RESTART ? folder.text : NULL);
    infer_session *s = model_session(model);
    main_one = (conversation){.seed = 1};
    converse(&main_one, model, 300);
    for (int turn = 0; turn < n_turns; turn++) {
        int most = main_one.n_new + 16, n_evaluated = take_turn(&main_one, model, s, NULL);
        CHECK(n_evaluated <= most, "%s on %s, turn %d: %d tokens, not %d", path, backend_names[p],
              turn, n_evaluated, most);
        if (turn % 5 == 1 || check_full())
            CHECK(agrees_with_cold_run(cold, s, p < BACKEND_GPU), "%s on %s, turn %d", path,
                  backend_names[p], turn);
        for (int i = 0; i < 2 && between == OTHERS; i++) {
            other = (conversation){.seed = (uint64_t)(100 + 2 * turn + i)};
            converse(&other, model, 40);
            take_turn(&other, model, s, NULL);
        }
        if (between != RESTART) continue;
        CHECK((infer_session_remember(s, NULL) && infer_model_save_prompts(model, NULL)), "filing");
        infer_session_free(s);
        backend_free_model(model, p, worker);
        s = model_session(model = open_cached(path, p, 0, folder.text));
    }
    infer_session_free(s);
    backend_free_model(model, p, worker);
    infer_model_free(cold);
    empty_folder();
}

static void test_tool_loops(void) {
    static const char *const paths[] = {HYBRID_MODEL, WINDOWED_MODEL, DENSE_MODEL, INDEXED_MODEL,
                                        FIXTURES "models/gemma4-e2b.gguf"};
    for (int i = 0; i < COUNT_OF(paths); i++)
        for (interlude between = NOTHING; between <= RESTART; between++)
            for (backend p = BACKEND_CPU; p <= BACKEND_WORKER; p++)
                check_tool_loop(paths[i], p, between,
                                check_full() || (i == 0 && p == BACKEND_CPU) ? 30 : 3);
}

static void test_tool_loops_with_histories(void) {
    for (int i = 0; i < COUNT_OF(history_paths); i++)
        for (interlude between = OTHERS; between <= RESTART; between++)
            for (backend p = BACKEND_CPU; p <= BACKEND_WORKER; p++)
                if (check_full() || (int)p == (i + (int)between) % 2)
                    check_tool_loop(history_paths[i], p, between, check_full() ? 10 : 2);
}

static void test_tool_loops_on_a_gpu(void) {
    if (!backend_exists(BACKEND_GPU)) {
        check_skip("there is no Vulkan device");
        return;
    }
    check_tool_loop(HYBRID_MODEL, BACKEND_GPU, OTHERS, 3);
    if (check_full()) check_tool_loop(HYBRID_MODEL, BACKEND_GPU_AND_CPU, RESTART, 3);
    if (check_full()) check_tool_loop(WINDOWED_MODEL, BACKEND_GPU, OTHERS, 12);
}

static void check_edits(const char *path, backend p) {
    enum { LENGTH = 7400, MARK = 777 };
    static const struct {
        int at, reused; // where the prompt changes, and where that resumes
    } edits[] = {{7300, 7168}, {6143, 5120}, {3072, 3072}, {3071, 2048},
                 {2047, MARK}, {MARK, MARK}, {MARK - 1, 0}};
    static conversation c;
    infer_model *cold = open_cold(path), *model = open_cached(path, p, 256 * (uint64_t)MIB, NULL);
    infer_session *s = model_session(model);
    c = (conversation){.seed = 2};
    converse(&c, model, LENGTH);
    CHECK(infer_session_prepare(s, c.tokens, LENGTH, (int[]){MARK}, 1, NULL) == 0 &&
              infer_session_logits(s, NULL),
          "the prompt");
    for (int i = 0; i < COUNT_OF(edits); i++) {
        c.tokens[edits[i].at] ^= 1;
        int n_reused =
            infer_session_prepare(s, c.tokens, i == 0 ? LENGTH : edits[i].at + 20, NULL, 0, NULL);
        const infer_session_info *info = infer_session_describe(s);
        CHECK(n_reused == edits[i].reused || (model->net.window && n_reused == edits[i].at),
              "%s: %d resumes from %d", path, edits[i].at, n_reused);
        CHECK(info->n_matched == edits[i].at && info->n_known > edits[i].at, "%s: %d matched %d",
              path, edits[i].at, info->n_matched);
        if (check_full() || edits[i].at < 3072)
            CHECK(agrees_with_cold_run(cold, s, true), "%s at %d", path, edits[i].at);
    }
    infer_session_free(s);
    backend_free_model(model, p, worker);
    infer_model_free(cold);
}

static void test_edits_cost_little(void) {
    check_edits(HYBRID_MODEL, BACKEND_WORKER);
    if (check_full()) check_edits(HYBRID_MODEL, BACKEND_CPU);
    check_edits(WINDOWED_MODEL, BACKEND_CPU);
    for (int i = 0; i < COUNT_OF(history_paths) && check_full(); i++)
        check_edits(history_paths[i], (backend)(i % 2));
}

// The windows have then moved too far to go back to the checkpoint.
static void test_a_reply_longer_than_the_slack(void) {
    enum { N_PROMPT = 203, N_REPLY = 530, LAST_SNAPSHOT = N_PROMPT - CURSOR_CHECKPOINT_DISTANCE };
    static conversation c;
    for (int i = 0; i < 2 * N_WINDOWED_HISTORIES; i++) {
        const char *path = history_paths[i / 2];
        const bool has_cache = i % 2;
        infer_model *cold = open_cold(path);
        infer_model *model = model_open(
            path, (infer_model_options){.n_threads = 1,
                                        .n_batch = 64,
                                        .device = "cpu",
                                        .prompt_cache_limit = has_cache ? 64 * (uint64_t)MIB : 0});
        infer_session *s = model_session(model);
        c = (conversation){.seed = 12};
        converse(&c, model, N_PROMPT + N_REPLY + 3);
        infer_session_sync(s, c.tokens, N_PROMPT, NULL);
        infer_session_append(s, c.tokens + N_PROMPT, N_REPLY, NULL);
        if (has_cache) {
            c.tokens[N_PROMPT - 2] ^= 1;
            c.n = N_PROMPT + 20;
        } else { // a few more tokens get a checkpoint that is of use
            infer_session_sync(s, c.tokens, c.n, NULL);
            c.tokens[c.n - 1] ^= 1;
        }
        const int n_reused = infer_session_sync(s, c.tokens, c.n, NULL);
        CHECK(n_reused == (has_cache ? LAST_SNAPSHOT : N_PROMPT + N_REPLY) &&
                  agrees_with_cold_run(cold, s, true),
              "%s, cache %d: %d were reused", path, has_cache, n_reused);
        infer_session_free(s);
        infer_model_free(model);
        infer_model_free(cold);
    }
}

// Drafts must not step over the place.
static void test_a_long_reply_leaves_snapshots(void) {
    static conversation c;
    infer_model *cold = open_cold(HYBRID_MODEL),
                *model = model_open(HYBRID_MODEL,
                                    (infer_model_options){.n_ctx = 2048,
                                                          .prompt_cache_limit = 64 * (uint64_t)MIB,
                                                          .n_draft = 9});
    infer_session *s = model_session(model);
    infer_sampler *sampler = infer_sampler_new(
        model, &(infer_sampler_options){.biases = &(infer_logit_bias){5, 1e9F}, .n_biases = 1},
        NULL);
    for (int n_prompt = 990; n_prompt < 1000; n_prompt += check_full() ? 1 : 4) {
        c = (conversation){.seed = (uint64_t)n_prompt};
        converse(&c, model, n_prompt);
        infer_session_sync(s, c.tokens, c.n, NULL);
        while (c.n < 1060) c.tokens[c.n++] = infer_session_generate(s, sampler, NULL);
        c.tokens[1030] = 6;
        CHECK(infer_session_sync(s, c.tokens, c.n, NULL) == 1024 &&
                  agrees_with_cold_run(cold, s, true),
              "%d", n_prompt);
    }
    CHECK(infer_session_describe(s)->n_accepted > 100, "drafts were accepted");
    infer_sampler_free(sampler);
    infer_session_free(s);
    infer_model_free(model);
    infer_model_free(cold);
}

// Conversations branch and return at random, in a cache that holds only a few of them.
static void test_limits_hold(void) {
    static conversation talks[5];
    for (int has_folder = 0; has_folder < 2; has_folder++) {
        infer_model *cold = open_cold(HYBRID_MODEL);
        record_header page = record_describe(&cold->records, RECORD_PAGE, 0, RECORD_PAGE_TOKENS),
                      snapshot = record_describe(&cold->records, RECORD_SNAPSHOT, 1, 1);
        const uint64_t limit = 4 * (page.size + snapshot.size);
        infer_model *model = model_open(
            HYBRID_MODEL, (infer_model_options){.n_sessions = 2,
                                                .n_threads = 1,
                                                .prompt_cache_limit = limit,
                                                .prompt_folder = has_folder ? folder.text : NULL,
                                                .prompt_folder_limit = 2 * limit});
        infer_session *sessions[] = {model_session(model), model_session(model)};
        uint64_t seed = 3;
        int n_saved = 0;
        memset(talks, 0, sizeof talks);
        for (int turn = 0; turn < (check_full() ? 400 : 50); turn++) {
            conversation *c = &talks[check_below(&seed, 5)];
            infer_session *s = sessions[check_below(&seed, 2)];
            if (c->n == 0 || c->n > 700) {
                *c = talks[check_below(&seed, 5)];
                c->n = check_below(&seed, c->n / 2 + 1);
                c->seed = (uint64_t)turn;
                converse(c, model, 200);
            }
            int n_prompt = c->n, mark = check_below(&seed, c->n);
            n_saved += n_prompt - take_turn(c, model, s, &mark);
            infer_error error = {0};
            if (turn % 7 == 0)
                CHECK(infer_session_remember(s, &error) &&
                          (infer_model_save_prompts(model, &error) ||
                           strstr(error.message, "do not fit")),
                      "turn %d: %s", turn, error.message);
            CHECK(agrees_with_cold_run(cold, s, true), "turn %d", turn);
            CHECK(model->prompt_cache.memory_bytes <= limit &&
                      scratch_total_bytes(folder.text, "*") <= 2 * limit,
                  "turn %d", turn);
        }
        CHECK(n_saved > 1000, "only %d tokens were reused", n_saved);
        infer_session_free(sessions[0]);
        infer_session_free(sessions[1]);
        infer_model_free(model);
        infer_model_free(cold);
    }
    empty_folder();
}

// There is room for one conversation and a half. The one that returns is not pushed out by the one
// that leaves, and that one keeps a start which it can resume from.
static void test_a_full_cache_keeps_what_is_of_use(void) {
    enum { LENGTH = 3500 };
    static conversation a = {.seed = 7}, b = {.seed = 8};
    infer_model *model = open_cached(HYBRID_MODEL, BACKEND_CPU, 0, NULL);
    const record_header page = record_describe(&model->records, RECORD_PAGE, 0, RECORD_PAGE_TOKENS),
                        snapshot = record_describe(&model->records, RECORD_SNAPSHOT, 1, 1);
    infer_model_free(model);
    model = open_cached(HYBRID_MODEL, BACKEND_CPU,
                        21 * record_state_bytes(&page) + 8 * snapshot.size, NULL);
    infer_session *s = model_session(model);
    converse(&a, model, LENGTH + 20);
    converse(&b, model, LENGTH + 20);
    infer_session_sync(s, a.tokens, LENGTH, NULL);
    infer_session_sync(s, b.tokens, LENGTH, NULL);
    int n_reused = infer_session_sync(s, a.tokens, a.n, NULL);
    CHECK(n_reused == LENGTH, "the first: %d", n_reused);
    n_reused = infer_session_prepare(s, b.tokens, b.n, NULL, 0, NULL);
    CHECK(n_reused == 2048, "the second: %d", n_reused);
    infer_session_free(s);
    infer_model_free(model);
}

static void test_snapshots_wait_for_room(void) {
    static conversation c = {.seed = 9};
    infer_model *model = open_cached(HYBRID_MODEL, BACKEND_WORKER, 0, folder.text);
    infer_session *s = model_session(model);
    const int marks[] = {100, 200, 300, 400, 500, 600, 700, 800};
    converse(&c, model, 900);
    infer_session_prepare(s, c.tokens, c.n, marks, COUNT_OF(marks), NULL);
    infer_session_logits(s, NULL);
    c.tokens[850] ^= 1;
    int n_reused = infer_session_prepare(s, c.tokens, c.n, NULL, 0, NULL);
    CHECK(n_reused == 800, "%d", n_reused);
    infer_session_free(s);
    backend_free_model(model, BACKEND_WORKER, worker);
    empty_folder();
}

// ---- Interruptions

static bool cancel_third(void *n_calls) { return ++*(int *)n_calls == 3; }

static void test_asking_loses_nothing(void) {
    static conversation c = {.seed = 10};
    int n_calls = 0, n_kept = 0;
    infer_model *model = model_open(HYBRID_MODEL, (infer_model_options){.n_batch = 32});
    infer_session *s = infer_session_new(
        model, &(infer_session_options){.user = &n_calls, .cancel = cancel_third}, NULL);
    converse(&c, model, 200);
    CHECK(infer_session_sync(s, c.tokens, c.n, NULL) < 0, "it is cancelled");
    infer_session_tokens(s, &n_kept);
    CHECK(n_kept == 64 && infer_session_describe(s)->n_pending == 1 &&
              infer_session_sync(s, c.tokens, c.n, NULL) == n_kept,
          "%d were kept", n_kept);
    infer_session_free(s);
    infer_model_free(model);
}

static void test_lost_state_comes_from_the_cache(void) {
    static conversation c = {.seed = 11};
    infer_model *cold = open_cold(HYBRID_MODEL),
                *model = open_cached(HYBRID_MODEL, BACKEND_WORKER, 64 * (uint64_t)MIB, NULL);
    infer_session *s = model_session(model);
    converse(&c, model, 500);
    infer_session_sync(s, c.tokens, 300, NULL);
    infer_session_remember(s, NULL);
    infer_session_sync(s, c.tokens, 400, NULL);
    infer_session_prepare(s, c.tokens, 500, NULL, 0, NULL);
    int n_finished = worker->n_finished;
    remote_hang_up(model->cluster->workers[1]);
    CHECK(count_reaches(&worker->n_finished, n_finished + 1), "the worker");
    CHECK(infer_advance(&s, 1, 16, NULL) && s->cursor.n_evaluated == 316, "%d",
          s->cursor.n_evaluated);
    CHECK(agrees_with_cold_run(cold, s, true), "its logits");
    infer_session_free(s);
    backend_free_model(model, BACKEND_WORKER, worker);
    infer_model_free(cold);
}

static bool refuse_step(device *d, const step *s, block_range blocks, infer_error *err) {
    (void)d, (void)s, (void)blocks;
    return FAIL(err, INFER_ERROR_DEVICE, "refused");
}

// Whoever owns its bytes frees them next.
static void test_a_failure_leaves_no_transfer_on_its_way(void) {
    infer_model *model = open_cached(HYBRID_MODEL, BACKEND_WORKER, 0, NULL);
    infer_session *s = model_session(model);
    pipeline *p = &model->pipeline;
    remote *r = model->cluster->workers[1];
    device broken = {.submit = refuse_step};
    state_record m = {.header = record_describe(&model->records, RECORD_SNAPSHOT, 1, 1)};
    infer_session_sync(s, (infer_token[]){1}, 1, NULL);
    for (int i = 0; i < 20 && session_attach(s, NULL); i++) {
        m.bytes = check_alloc(record_state_bytes(&m.header), 1);
        CHECK(session_begin_export(s, &m, TRANSFER_LIVE, NULL), "the transfer");
        p->stages[0].device = &broken;
        CHECK(pipeline_reserve(p, NULL) && !pipeline_launch(p, NULL), "the step");
        p->stages[0].device = model->device;
        CHECK(remote_lock(r) &&
                  r->steps[(r->n_submitted - 1) % DEVICE_MAX_STEPS].n_state_bytes == 0,
              "round %d", i);
        remote_unlock(r, true, NULL);
        free(m.bytes);
    }
    infer_session_free(s);
    backend_free_model(model, BACKEND_WORKER, worker);
}

// ---- Damage

static void damage(const char *path, size_t at, bool cuts) {
    size_t size = 0;
    uint8_t *bytes = check_read_file(path, &size);
    if (size == 0) abort();
    at %= size;
    bytes[at] ^= 16;
    scratch_write(path, bytes, cuts ? at : size);
    free(bytes);
}

static int resume_from_folder(const char *path, const conversation *c, infer_model *cold) {
    infer_model *model = open_cached(path, BACKEND_CPU, 0, folder.text);
    infer_session *s = model_session(model);
    int n_reused = infer_session_sync(s, c->tokens, c->n, NULL);
    CHECK(!cold || agrees_with_cold_run(cold, s, true), "after reusing %d", n_reused);
    CHECK(!cold || (infer_session_remember(s, NULL) && infer_model_save_prompts(model, NULL)),
          "filing");
    infer_session_free(s);
    infer_model_free(model);
    return n_reused;
}

static void test_damaged_files_are_ignored(void) {
    static conversation c = {.seed = 4};
    infer_model *cold = open_cold(HYBRID_MODEL);
    converse(&c, cold, 300);
    resume_from_folder(HYBRID_MODEL, &c, cold);
    CHECK(resume_from_folder(HYBRID_MODEL, &c, cold) == 292 && !*last_warning, "%s", last_warning);
    CHECK(resume_from_folder(FIXTURES "models/qwen3next.gguf", &c, NULL) == 0 &&
              strstr(last_warning, "another model"),
          "%s", last_warning);
    disk_path notes = disk_join(folder.text, "notes.prompt", "");
    scratch_write(notes.text, "mine", 4);
    for (int i = 0; i < (check_full() ? 120 : 16); i++) {
        glob_t found = scratch_list(folder.text, "*-*.prompt");
        REQUIRE(found.gl_pathc >= 4, "%zu files", found.gl_pathc);
        size_t at = i % 2 ? (size_t)check_below(&c.seed, 200) : (size_t)check_random(&c.seed);
        damage(found.gl_pathv[(size_t)i / 2 % found.gl_pathc], at / 8 == 0 ? 0 : at, i % 3 == 0);
        globfree(&found);
        last_warning[0] = 0;
        CHECK(resume_from_folder(HYBRID_MODEL, &c, cold) == 292 || *last_warning,
              "case %d was not logged", i);
    }
    CHECK(scratch_holds(notes.text, "mine", 4), "a file that is not ours");
    infer_model_free(cold);
    empty_folder();
}

// ---- Sessions in files

static void check_saving(const char *path, const char *type, backend from, backend to) {
    static conversation c;
    infer_model_options o = {
        .key_cache_type = type, .value_cache_type = type, .n_batch = 64, .n_draft = 3};
    infer_model *cold = model_open(path, backend_options(BACKEND_CPU, worker, o)),
                *model = model_open(path, backend_options(from, worker, o));
    infer_session *s = model_session(model);
    infer_error error;
    c = (conversation){.seed = 5};
    converse(&c, model, 700);
    take_turn(&c, model, s, NULL);
    disk_make_folders(folder.text, NULL);
    disk_path saved = disk_join(folder.text, "session", "");
    CHECK(infer_session_save(s, saved.text, &error), "%s", error.message);
    int n_saved = 0, n_loaded = 0;
    infer_session_tokens(s, &n_saved);
    infer_session_free(s);
    backend_free_model(model, from, worker);

    o.n_batch = 700;
    s = model_session(model = model_open(path, backend_options(to, worker, o)));
    bool is_exact = from < BACKEND_GPU && to < BACKEND_GPU;
    CHECK(infer_session_restore(s, saved.text, &error), "%s", error.message);
    infer_session_tokens(s, &n_loaded);
    CHECK(n_loaded == n_saved && infer_session_describe(s)->n_pending <= 4, "%s has %d tokens",
          path, n_loaded);
    CHECK(agrees_with_cold_run(cold, s, is_exact), "%s in %s, from %s to %s", path, type,
          backend_names[from], backend_names[to]);
    c.tokens[695] ^= 1;
    CHECK(infer_session_sync(s, c.tokens, c.n, NULL) >= 692 &&
              agrees_with_cold_run(cold, s, is_exact),
          "%s: the next turn", path);
    infer_session_free(s);
    backend_free_model(model, to, worker);
    infer_model_free(cold);
    empty_folder();
}

static void test_sessions_are_saved(void) {
    static const char *const paths[] = {DENSE_MODEL,
                                        HYBRID_MODEL,
                                        WINDOWED_MODEL,
                                        INDEXED_MODEL,
                                        FIXTURES "models/llama-awkward.gguf",
                                        FIXTURES "models/gemma4-e2b.gguf",
                                        FIXTURES "models/qwen2.gguf"};
    for (int i = 0; i < COUNT_OF(paths); i++)
        check_saving(paths[i], "f16", (backend)(i % 2), (backend)(1 - i % 2));
    check_saving(BUNDLED_MODEL, "q8_0", BACKEND_CPU, BACKEND_CPU);
    check_saving(BUNDLED_MODEL, "q4_0", BACKEND_WORKER, BACKEND_CPU);
    static const char *const types[] = {"i16", "q8_0", "q4_0", "f16"};
    for (int i = 0; i < COUNT_OF(history_paths); i++)
        for (int t = 0; t < COUNT_OF(types); t++)
            if (check_full() || t == i % COUNT_OF(types))
                check_saving(history_paths[i], types[t], (backend)(t % 2), (backend)(1 - t % 2));
}

static void test_sessions_move_between_cpu_and_gpu(void) {
    static const struct {
        const char *path, *type;
    } cases[] = {{HYBRID_MODEL, "f16"},
                 {WINDOWED_MODEL, "f16"},
                 {INDEXED_MODEL, "f16"},
                 {FIXTURES "models/llama-awkward.gguf", "f16"},
                 {BUNDLED_MODEL, "q8_0"},
                 {BUNDLED_MODEL, "q4_0"},
                 {FIXTURES "models/qwen4exp.gguf", "f16"},
                 {FIXTURES "models/deepseek4.gguf", "f16"},
                 {FIXTURES "models/glm5-next.gguf", "f16"},
                 {FIXTURES "models/inkling2_loop.gguf", "f16"},
                 {FIXTURES "models/lfm3.gguf", "f16"},
                 {FIXTURES "models/gemma4-e2b.gguf", "f16"},
                 {FIXTURES "models/deepseek4.gguf", "q8_0"}};
    if (!backend_exists(BACKEND_GPU)) {
        check_skip("there is no Vulkan device");
        return;
    }
    for (int i = 0; i < (check_full() ? COUNT_OF(cases) : 1); i++) {
        check_saving(cases[i].path, cases[i].type, BACKEND_CPU, BACKEND_GPU);
        check_saving(cases[i].path, cases[i].type, BACKEND_GPU, BACKEND_CPU);
    }
}

static void test_bad_session_files(void) {
    static conversation c = {.seed = 6};
    infer_model *model = open_cold(HYBRID_MODEL), *other = open_cold(DENSE_MODEL);
    infer_session *s = model_session(model), *foreign = model_session(other);
    infer_session *small = infer_session_new(model, &(infer_session_options){.n_ctx = 299}, NULL);
    infer_error error;
    disk_path saved = disk_join(folder.text, "session", "");
    converse(&c, model, 300);
    infer_session_sync(s, c.tokens, c.n, NULL);
    CHECK(!infer_session_save(s, saved.text, &error) && strstr(error.message, saved.text),
          "no folder");
    disk_make_folders(folder.text, NULL);
    CHECK(infer_session_save(s, saved.text, NULL), "saving");
    CHECK(!infer_session_restore(foreign, saved.text, &error) &&
              strstr(error.message, "another model"),
          "%s", error.message);
    CHECK(!infer_session_restore(small, saved.text, &error) &&
              error.code == INFER_ERROR_CONTEXT_FULL,
          "%s", error.message);
    CHECK(!infer_session_restore(s, HYBRID_MODEL, &error) &&
              strstr(error.message, "not a saved session"),
          "%s", error.message);
    CHECK(infer_session_restore(s, saved.text, NULL) && infer_session_describe(s)->n_pending == 0 &&
              agrees_with_cold_run(model, s, true),
          "its logits");
    for (int i = 0; i < 60; i++) {
        infer_session_sync(s, c.tokens, c.n, NULL);
        infer_session_save(s, saved.text, NULL);
        damage(saved.text, i < 22 ? 4 * (size_t)i : (size_t)check_random(&c.seed), i % 3 == 2);
        CHECK(!infer_session_restore(s, saved.text, &error), "case %d", i);
        CHECK(infer_session_sync(s, c.tokens, 20, NULL) >= 0 &&
                  agrees_with_cold_run(model, s, true),
              "after case %d", i);
    }
    infer_session_free(s);
    infer_session_free(small);
    infer_session_free(foreign);
    infer_model_free(model);
    infer_model_free(other);
    empty_folder();
}

int main(void) {
    worker = worker_start((infer_worker_options){.device = "cpu"});
    folder = scratch_make();
    RUN(test_tool_loops);
    RUN(test_tool_loops_with_histories);
    RUN(test_tool_loops_on_a_gpu);
    RUN(test_edits_cost_little);
    RUN(test_a_reply_longer_than_the_slack);
    RUN(test_a_long_reply_leaves_snapshots);
    RUN(test_limits_hold);
    RUN(test_a_full_cache_keeps_what_is_of_use);
    RUN(test_snapshots_wait_for_room);
    RUN(test_asking_loses_nothing);
    RUN(test_lost_state_comes_from_the_cache);
    RUN(test_a_failure_leaves_no_transfer_on_its_way);
    RUN(test_damaged_files_are_ignored);
    RUN(test_sessions_are_saved);
    RUN(test_sessions_move_between_cpu_and_gpu);
    RUN(test_bad_session_files);
    worker_stop(worker);
    return check_summary();
}
