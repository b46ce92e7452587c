// test_overrides.c: metadata that the caller replaces, alone, on workers and in stored state.
#include "failing_allocator.h"
#include "scratch.h"
#include "workers.h"

enum { N_TOKENS = 12 };
static const infer_token tokens[N_TOKENS] = {5, 9, 200, 31, 7, 7, 150, 42, 3, 88, 61, 17};
static const infer_override base[] = {{"llama.rope.freq_base", NULL, 77.5}};
static const infer_model_options overridden = {.overrides = base, .n_overrides = 1};

static bool same_logits(infer_model_options a, infer_model_options b) {
    infer_model *first = model_open(DENSE_MODEL, a), *second = model_open(DENSE_MODEL, b);
    float *x = model_logits(first, tokens, N_TOKENS), *y = model_logits(second, tokens, N_TOKENS);
    const bool is_same = memcmp(x, y, N_TOKENS * model_row_bytes(first)) == 0;
    free(x);
    free(y);
    infer_model_free(first);
    infer_model_free(second);
    return is_same;
}

static void test_values(void) {
    char key[] = "general.name", string[] = "other";
    const infer_override list[] = {
        {"llama.context_length", NULL, 7},  {key, string, 0},      {"a.new.key", NULL, -2.5},
        {"llama.context_length", NULL, 99}, {"z.whole", NULL, -3}, {"z.huge", NULL, 1e30},
    };
    infer_model *m = model_open(
        DENSE_MODEL, (infer_model_options){.overrides = list, .n_overrides = COUNT_OF(list)});
    key[0] = string[0] = '?';
    CHECK(infer_model_describe(m)->n_ctx_train == 99, "the later of two");
    CHECK(strcmp(infer_model_string(m, "general.name"), "other") == 0, "a string is copied");
    for (int i = 2; i < COUNT_OF(list); i++)
        CHECK(infer_model_number(m, list[i].key, 0) == list[i].number, "%s", list[i].key);
    infer_model_free(m);
    CHECK(!same_logits(overridden, (infer_model_options){0}), "an override changes the logits");
}

static void test_refusals(void) {
    static const struct {
        infer_override entry;
        const char *complaint;
    } cases[] = {
        {{NULL, NULL, 1}, "an override's key"},
        {{"llama.block_count", NULL, 1.5}, "llama.block_count must be an integer"},
        {{"llama.rope.freq_base", "high", 0}, "llama.rope.freq_base must be a number"},
        {{"llama.rope.freq_base", NULL, NAN}, "llama.rope.freq_base is"},
        {{"llama.embedding_length", NULL, 4096}, "the metadata makes it"},
        {{"tokenizer.ggml.tokens", "a", 0}, "must be an array"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const infer_model_options o = {.overrides = &cases[i].entry, .n_overrides = 1};
        infer_error error = {0};
        CHECK(!infer_model_load(DENSE_MODEL, &o, &error) &&
                  strstr(error.message, cases[i].complaint),
              "%s: %s", cases[i].complaint, error.message);
    }
    CHECK(!infer_model_load(DENSE_MODEL, &(infer_model_options){.n_overrides = 1}, NULL), "NULL");
}

static void test_memory_runs_out(void) {
    infer_model *m = NULL;
    for (int n = 0; !m; n++) {
        failing_allocator heap = {.left = n};
        infer_model_options o = overridden;
        o.scope = INFER_LOAD_VOCABULARY;
        o.user = &heap;
        o.allocate = failing_allocate;
        o.release = failing_release;
        infer_error error = {0};
        m = infer_model_load(DENSE_MODEL, &o, &error);
        infer_model_free(m);
        REQUIRE((m || error.code == INFER_ERROR_MEMORY) && heap.live == 0, "%d", n);
    }
}

// Each worker serves the plain model first, so that whatever it keeps could be wrongly reused.
static void test_workers(void) {
    const disk_path folder = scratch_make();
    const infer_worker_options kinds[] = {{.weight_cache = folder.text},
                                          {.model_path = DENSE_MODEL}};
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        test_worker *w = worker_start(kinds[i]);
        infer_model_options split = halves(w->address);
        CHECK(same_logits(split, (infer_model_options){0}) && count_reaches(&w->n_finished, 1),
              "worker %d, plain", i);
        split.overrides = base;
        split.n_overrides = 1;
        CHECK(same_logits(split, overridden), "worker %d, overridden", i);
        worker_stop(w);
    }
    scratch_remove(folder.text);
}

static bool restores(infer_model_options o, const char *path) {
    infer_model *m = model_open(DENSE_MODEL, o);
    infer_session *s = model_session(m);
    const bool ok = infer_session_restore(s, path, NULL);
    infer_session_free(s);
    infer_model_free(m);
    return ok;
}

// Reads a prompt, keeps it in the folder and in a file there, and returns how much was reused.
static int read_and_keep(infer_model_options o, const char *folder) {
    infer_token prompt[300];
    for (int i = 0; i < COUNT_OF(prompt); i++) prompt[i] = tokens[i % N_TOKENS];
    o.n_ctx = 512;
    o.prompt_cache_limit = 1 << 24;
    o.prompt_folder = folder;
    infer_model *m = model_open(DENSE_MODEL, o);
    infer_session *s = model_session(m);
    const int n_reused = infer_session_sync(s, prompt, COUNT_OF(prompt), NULL);
    CHECK(infer_session_remember(s, NULL) && infer_model_save_prompts(m, NULL) &&
              infer_session_sync(s, tokens, N_TOKENS, NULL) >= 0 &&
              infer_session_save(s, disk_join(folder, "session", "").text, NULL),
          "saving");
    infer_session_free(s);
    infer_model_free(m);
    return n_reused;
}

static void test_stored_state(void) {
    const disk_path folder = scratch_make(), path = disk_join(folder.text, "session", "");
    const infer_model_options plain = {0};
    CHECK(read_and_keep(plain, folder.text) == 0, "an empty folder");
    CHECK(restores(plain, path.text) && !restores(overridden, path.text), "a plain session");
    CHECK(read_and_keep(overridden, folder.text) == 0, "the plain model's prompt");
    CHECK(restores(overridden, path.text) && !restores(plain, path.text), "an overridden session");
    CHECK(read_and_keep(overridden, folder.text) > 0, "its own prompt");
    scratch_remove(folder.text);
}

int main(void) {
    RUN(test_values);
    RUN(test_refusals);
    RUN(test_memory_runs_out);
    RUN(test_workers);
    RUN(test_stored_state);
    return check_summary();
}
