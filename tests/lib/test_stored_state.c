// Stored state belongs to the weights and the kind of devices that made it, stays within its
// limits, and is never lost in silence.
#include "backends.h"

#include "edited_model.h"

#include <unistd.h>

#define VERSION_1 FIXTURES "version-1/"

enum { N_TOKENS = 3000, MIB = 1 << 20 };

static disk_path folder, prompts;
static infer_token tokens[N_TOKENS];
static int n_losses; // that were logged

static void note_loss(void *user, infer_log_level level, const char *line) {
    (void)user;
    n_losses += level == INFER_LOG_WARNING && strstr(line, "no room for all");
}

static infer_model *open_with(const char *path, infer_model_options o) {
    o.n_ctx = N_TOKENS + 100;
    o.n_threads = 1;
    o.log = note_loss;
    if (!o.device) o.device = "cpu";
    return model_open(path, o);
}

// State of version 1 was computed with other rounding, so what follows from it is only close.
static bool agrees_with_a_cold_start(const char *path, infer_session *s) {
    infer_model *cold = open_with(path, (infer_model_options){0});
    const bool is_exact = strncmp(path, VERSION_1, strlen(VERSION_1)) != 0;
    bool agrees = agrees_with_cold_run(cold, s, is_exact);
    infer_model_free(cold);
    return agrees;
}

// One run of a program with a prompt folder. Returns the tokens that it reused.
static int run_once(const char *path, infer_model_options o, int n_tokens, bool is_exact) {
    o.prompt_folder = prompts.text;
    infer_model *model = open_with(path, o);
    infer_session *s = model_session(model);
    infer_error error = {0};
    int n_reused = infer_session_sync(s, tokens, n_tokens, &error);
    CHECK(!is_exact || agrees_with_a_cold_start(path, s), "%s after %d reused", path, n_reused);
    CHECK(infer_session_remember(s, &error) && infer_model_save_prompts(model, &error), "%s",
          error.message);
    infer_session_free(s);
    infer_model_free(model);
    return n_reused;
}

// ---- Weights

static void test_one_changed_byte_is_another_model(void) {
    const disk_path path = disk_join(folder.text, "model.gguf", "");
    for (int maps = 0; maps < 2; maps++) {
        const infer_model_options o = {.mmap = maps};
        scratch_remove(prompts.text);
        edit_model(DENSE_MODEL, path.text, NULL, 0);
        CHECK(run_once(path.text, o, 300, true) == 0 && run_once(path.text, o, 301, true) == 300,
              "the same file");
        CHECK(run_once(DENSE_MODEL, o, 302, true) == 301, "a copy");
        edit_model(DENSE_MODEL, path.text, "token_embd.weight", 1);
        CHECK(run_once(path.text, o, 300, true) == 0, "an edit that keeps the size and the time");
        CHECK(run_once(DENSE_MODEL, o, 303, true) == 302, "the original again");
    }
}

static void test_a_known_revision_is_not_read_again(void) {
    const disk_path path = disk_join(folder.text, "model.gguf", "");
    edit_model(DENSE_MODEL, path.text, NULL, 0);
    for (int run = 0; run < 2; run++) {
        infer_model *model =
            open_with(path.text, (infer_model_options){.prompt_folder = prompts.text});
        CHECK(model->digest.has_thread == (run == 0), "run %d", run);
        infer_model_free(model);
        run_once(path.text, (infer_model_options){0}, 20, true);
    }
}

// Saves a session of 40 tokens, and frees the model.
static disk_path save_session(infer_model *model) {
    const disk_path saved = disk_join(folder.text, "session", "");
    infer_session *s = model_session(model);
    infer_error error = {0};
    CHECK(infer_session_sync(s, tokens, 40, &error) == 0 &&
              infer_session_save(s, saved.text, &error),
          "%s", error.message);
    infer_session_free(s);
    infer_model_free(model);
    return saved;
}

// Returns the tokens that are pending after a restore, or -1 if it was refused.
static int restore_session(const char *path, const char *saved, int n_tokens) {
    infer_model *model = open_with(path, (infer_model_options){0});
    infer_session *s = model_session(model);
    infer_error error = {0};
    int n_pending = -1, n_restored = 0;
    if (infer_session_restore(s, saved, &error)) {
        n_pending = infer_session_describe(s)->n_pending;
        infer_session_tokens(s, &n_restored);
        CHECK(n_restored == n_tokens && agrees_with_a_cold_start(path, s), "%s", saved);
    } else {
        CHECK(strstr(error.message, "another model"), "%s", error.message);
    }
    infer_session_free(s);
    infer_model_free(model);
    return n_pending;
}

static void test_a_session_is_of_its_weights(void) {
    const disk_path edited = disk_join(folder.text, "model.gguf", "");
    edit_model(DENSE_MODEL, edited.text, "token_embd.weight", 1);
    size_t size = 0;
    void *bytes = check_read_file(DENSE_MODEL, &size);
    const infer_model_options o = {.n_ctx = 64, .n_threads = 1, .device = "cpu"};
    infer_model *from_memory = infer_model_load_memory(&(infer_bytes){bytes, size}, 1, &o, NULL);
    free(bytes);
    REQUIRE(from_memory, "the model in memory");
    const disk_path saved = save_session(from_memory);
    CHECK(restore_session(DENSE_MODEL, saved.text, 40) == 0, "the same weights");
    CHECK(restore_session(edited.text, saved.text, 40) == -1, "one byte differs");
}

static void test_a_file_that_changes_after_the_load(void) {
    const disk_path path = disk_join(folder.text, "model.gguf", "");
    edit_model(DENSE_MODEL, path.text, NULL, 0);
    infer_model *model = open_with(path.text, (infer_model_options){0});
    edit_model(DENSE_MODEL, path.text, "token_embd.weight", 2000);
    const disk_path saved = save_session(model);
    CHECK(restore_session(DENSE_MODEL, saved.text, 40) == 1, "the weights that were loaded");
    CHECK(restore_session(path.text, saved.text, 40) == 40, "those that took their place");
}

// ---- Version 1

static const struct {
    const char *model, *session, *tensor; // the last is one that the saved state depends on
    int n_saved, n_pending;
} version_1[] = {
    {VERSION_1 "models/llama.gguf", VERSION_1 "llama.session", "token_embd.weight", 20, 1},
    {VERSION_1 "models/qwen35.gguf", VERSION_1 "qwen35.session", "blk.0.attn_qkv.weight", 13, 1},
    {VERSION_1 "models/gpt-oss.gguf", VERSION_1 "gpt-oss.session", "token_embd.weight", 20, 1},
};

static void test_version_1_opens(void) {
    scratch_copy_files(VERSION_1 "prompts", prompts.text);
    for (int i = 0; i < COUNT_OF(version_1); i++) {
        const char *path = version_1[i].model;
        int n_pending = restore_session(path, version_1[i].session, version_1[i].n_saved);
        CHECK(n_pending == version_1[i].n_pending, "%s: %d are pending", path, n_pending);
        CHECK(run_once(path, (infer_model_options){0}, 600, true) == 270, "%s", path);
        CHECK(run_once(path, (infer_model_options){0}, 601, true) == 600, "%s goes on", path);
    }
}

static void test_version_1_of_other_weights(void) {
    const disk_path edited = disk_join(folder.text, "model.gguf", "");
    scratch_copy_files(VERSION_1 "prompts", prompts.text);
    for (int i = 0; i < COUNT_OF(version_1); i++) {
        const char *path = version_1[i].model;
        edit_model(path, edited.text, version_1[i].tensor, 2000);
        CHECK(restore_session(edited.text, version_1[i].session, version_1[i].n_saved) ==
                  version_1[i].n_saved,
              "%s: the history is evaluated again", path);
        CHECK(run_once(edited.text, (infer_model_options){0}, 280, true) == 0, "%s", path);
        CHECK(run_once(path, (infer_model_options){0}, 280, true) == 270, "%s is left alone", path);
    }
}

// ---- Devices

static void check_other_rounding(infer_model_options other) {
    CHECK(run_once(BUNDLED_MODEL, other, 300, false) == 0, "the first run");
    CHECK(run_once(BUNDLED_MODEL, (infer_model_options){0}, 301, true) == 0, "one machine's CPU");

    // Nor may it get there through a saved session.
    scratch_remove(prompts.text);
    const disk_path saved = save_session(open_with(BUNDLED_MODEL, other));
    infer_model *model =
        open_with(BUNDLED_MODEL, (infer_model_options){.prompt_folder = prompts.text});
    infer_session *s = model_session(model);
    CHECK(infer_session_restore(s, saved.text, NULL) &&
              infer_session_sync(s, tokens, 50, NULL) == 40 && infer_session_remember(s, NULL) &&
              infer_model_save_prompts(model, NULL),
          "the saved session");
    infer_session_free(s);
    infer_model_free(model);
    CHECK(run_once(BUNDLED_MODEL, (infer_model_options){0}, 60, true) == 0, "after the restore");
    CHECK(run_once(BUNDLED_MODEL, other, 70, false) == 0 &&
              run_once(BUNDLED_MODEL, other, 71, false) == 70,
          "it keeps its own");
}

static void test_a_tensor_split_has_its_own_prompts(void) {
    test_worker *w = worker_start((infer_worker_options){.device = "cpu"});
    check_other_rounding(tensor_halves(w->address));
    CHECK(run_once(BUNDLED_MODEL, halves(w->address), 61, true) == 60, "a layer split is exact");
    worker_stop(w);
}

static void test_a_gpu_has_its_own_prompts(void) {
    if (backend_exists(BACKEND_GPU))
        check_other_rounding((infer_model_options){.device = "vulkan"});
    else
        check_skip("there is no Vulkan device");
}

// ---- Limits

static void test_the_limit_is_of_the_whole_folder(void) {
    const infer_model_options o = {.prompt_folder_limit = 500 << 10};
    const char *const paths[] = {DENSE_MODEL, WINDOWED_MODEL, HYBRID_MODEL, DENSE_MODEL};
    infer_model *beside = open_with(
        INDEXED_MODEL, (infer_model_options){.prompt_folder = prompts.text,
                                             .prompt_folder_limit = o.prompt_folder_limit});
    for (int i = 0; i < COUNT_OF(paths); i++) {
        run_once(paths[i], o, 600, true);
        CHECK(scratch_total_bytes(prompts.text, "*") <= o.prompt_folder_limit, "after %s",
              paths[i]);
        CHECK(run_once(paths[i], o, 601, true) == 600, "the latest of %s is whole", paths[i]);
    }
    infer_session *s = model_session(beside);
    CHECK(infer_session_sync(s, tokens, 600, NULL) == 0 && infer_session_remember(s, NULL) &&
              infer_model_save_prompts(beside, NULL) &&
              scratch_total_bytes(prompts.text, "*") <= o.prompt_folder_limit,
          "a model that was loaded before the others wrote");
    infer_session_free(s);
    infer_model_free(beside);
}

// A short conversation comes last, and fits.
static void test_a_save_that_does_not_fit_fails(void) {
    for (uint64_t memory = 0; memory <= 64 * (uint64_t)MIB; memory += 64 * (uint64_t)MIB) {
        infer_model *model =
            open_with(DENSE_MODEL, (infer_model_options){.prompt_cache_limit = memory,
                                                         .prompt_folder = prompts.text,
                                                         .prompt_folder_limit = 100 << 10});
        infer_session *s = model_session(model);
        infer_error error = {0};
        CHECK(infer_session_sync(s, tokens, 1500, NULL) >= 0 &&
                  infer_session_sync(s, tokens + 1, 5, NULL) >= 0 &&
                  infer_session_remember(s, NULL) && !infer_model_save_prompts(model, &error) &&
                  strstr(error.message, "do not fit"),
              "%s", error.message);
        infer_session_free(s);
        infer_model_free(model);
    }
}

static void test_a_save_without_memory_blames_that(void) {
    infer_model *alone = open_with(DENSE_MODEL, (infer_model_options){0});
    const infer_model_info *info = infer_model_describe(alone);
    const uint64_t needed = info->weight_bytes + info->state_bytes + info->buffer_bytes;
    infer_model_free(alone);
    infer_model *model =
        open_with(DENSE_MODEL, (infer_model_options){.memory_limit = needed + MIB,
                                                     .prompt_folder = prompts.text});
    infer_session *s = model_session(model);
    infer_error error = {0};
    CHECK(infer_session_sync(s, tokens, 1500, NULL) >= 0 && infer_session_remember(s, NULL) &&
              !infer_model_save_prompts(model, &error) && strstr(error.message, "raise the memory"),
          "%s", error.message);
    infer_session_free(s);
    infer_model_free(model);
}

static void *save_prompts(void *model) {
    return infer_model_save_prompts(model, NULL) ? model : NULL;
}

static void test_models_that_save_at_once_keep_the_limit(void) {
    const char *const paths[] = {DENSE_MODEL, WINDOWED_MODEL, HYBRID_MODEL};
    const infer_model_options o = {.prompt_cache_limit = 64 * (uint64_t)MIB,
                                   .prompt_folder = prompts.text,
                                   .prompt_folder_limit = MIB};
    infer_model *models[COUNT_OF(paths)];
    pthread_t threads[COUNT_OF(paths)];
    for (int i = 0; i < COUNT_OF(paths); i++) {
        models[i] = open_with(paths[i], o);
        infer_session *s = model_session(models[i]);
        CHECK(infer_session_sync(s, tokens, N_TOKENS, NULL) == 0 && infer_session_remember(s, NULL),
              "%s", paths[i]);
        infer_session_free(s);
    }
    for (int i = 0; i < COUNT_OF(paths); i++)
        if (pthread_create(&threads[i], NULL, save_prompts, models[i]) != 0) abort();
    for (int i = 0; i < COUNT_OF(paths); i++) {
        pthread_join(threads[i], NULL);
        infer_model_free(models[i]);
    }
    const uint64_t n_bytes = scratch_total_bytes(prompts.text, "*");
    CHECK(n_bytes > MIB / 2 && n_bytes <= MIB, "%" PRIu64 " bytes", n_bytes);
}

// Builds a conversation in turns, serves some others, and returns what it then reuses.
static int reuse_after_side_requests(const char *path, infer_model_options o, int n_sides,
                                     int n_side_tokens) {
    infer_model *model = open_with(path, o);
    infer_session *s = model_session(model);
    for (int n = 100; n < N_TOKENS; n += 100) {
        infer_session_prepare(s, tokens, n, (int[]){n - 50}, 1, NULL);
        infer_session_logits(s, NULL);
    }
    for (int i = 0; i < n_sides; i++)
        infer_session_sync(s, tokens + 1 + i % 99, n_side_tokens, NULL);
    int n_reused = infer_session_sync(s, tokens, N_TOKENS, NULL);
    CHECK(agrees_with_a_cold_start(path, s), "%s", path);
    infer_session_free(s);
    infer_model_free(model);
    return n_reused;
}

// The cache has room for the pages and 12 snapshots, of the 29 turns' 60.
static void test_old_snapshots_go_before_the_latest(void) {
    const char *const paths[] = {HYBRID_MODEL, WINDOWED_MODEL};
    for (int i = 0; i < COUNT_OF(paths); i++) {
        infer_model *model = open_with(paths[i], (infer_model_options){0});
        const record_header page =
            record_describe(&model->records, RECORD_PAGE, 0, RECORD_PAGE_TOKENS);
        const record_header snapshot = record_describe(
            &model->records, RECORD_SNAPSHOT, record_window_start(&model->records, 999, 0), 999);
        infer_model_free(model);
        const infer_model_options o = {.prompt_cache_limit =
                                           12 * (record_state_bytes(&page) + snapshot.size +
                                                 2 * (uint64_t)PROMPT_CACHE_ENTRY_BYTES)};
        int n_reused = reuse_after_side_requests(paths[i], o, 2, 12);
        CHECK(n_reused == N_TOKENS - 100, "%s: %d", paths[i], n_reused);
    }
}

static void test_a_conversation_larger_than_the_cache(void) {
    const char *const paths[] = {DENSE_MODEL, HYBRID_MODEL, WINDOWED_MODEL};
    const int side_counts[] = {99, 2}, side_lengths[] = {12, 1200};
    if (!disk_make_folders(prompts.text, NULL)) abort();
    infer_model_options o = {.prompt_cache_limit = 200 << 10,
                             .prompt_overflow_folder = prompts.text};
    n_losses = 0;
    for (int i = 0; i < COUNT_OF(paths) * COUNT_OF(side_lengths); i++) {
        int n_reused =
            reuse_after_side_requests(paths[i / 2], o, side_counts[i % 2], side_lengths[i % 2]);
        CHECK(n_reused == N_TOKENS - 100 && n_losses == 0, "case %d: %d", i, n_reused);
    }
    CHECK(rmdir(prompts.text) == 0, "no file is left");
    CHECK(reuse_after_side_requests(DENSE_MODEL, o, 1, 3) >= RECORD_PAGE_TOKENS && n_losses > 0,
          "with nowhere to write, its start is kept and the loss is logged");
}

static void run_in_folder(void (*test)(void), const char *name) {
    folder = scratch_make();
    prompts = disk_join(folder.text, "prompts", "");
    test();
    check_finish(name);
    scratch_remove(folder.text);
}
#define RUN_IN_FOLDER(test) run_in_folder(test, #test)

int main(void) {
    for (int i = 0; i < N_TOKENS; i++) tokens[i] = i * 7 % 100; // as in the fixtures of version 1
    RUN_IN_FOLDER(test_one_changed_byte_is_another_model);
    RUN_IN_FOLDER(test_a_known_revision_is_not_read_again);
    RUN_IN_FOLDER(test_a_session_is_of_its_weights);
    RUN_IN_FOLDER(test_a_file_that_changes_after_the_load);
    RUN_IN_FOLDER(test_version_1_opens);
    RUN_IN_FOLDER(test_version_1_of_other_weights);
    RUN_IN_FOLDER(test_a_tensor_split_has_its_own_prompts);
    RUN_IN_FOLDER(test_a_gpu_has_its_own_prompts);
    RUN_IN_FOLDER(test_the_limit_is_of_the_whole_folder);
    RUN_IN_FOLDER(test_a_save_that_does_not_fit_fails);
    RUN_IN_FOLDER(test_a_save_without_memory_blames_that);
    RUN_IN_FOLDER(test_models_that_save_at_once_keep_the_limit);
    RUN_IN_FOLDER(test_old_snapshots_go_before_the_latest);
    RUN_IN_FOLDER(test_a_conversation_larger_than_the_cache);
    return check_summary();
}
