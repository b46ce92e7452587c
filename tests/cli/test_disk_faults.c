// A full disk or a kill leaves no file that is later taken as good. Downloads are in test_hub.c.
#include "workers.h"

#include "convert/convert.h"
#include "disk_faults.h"
#include "scratch.h"

#include <glob.h>

enum { N_TOKENS = 300 };

static disk_path folder, output;
static infer_token tokens[N_TOKENS];
static atomic_int n_ignored;

// Counts the files whose names match, and finds the size of the largest.
static size_t list_files(const char *pattern, size_t *largest) {
    glob_t found = scratch_list(folder.text, pattern);
    size_t n = found.gl_pathc;
    for (size_t i = 0; largest && i < n; i++)
        *largest = max_u64(*largest, (uint64_t)disk_file_size(found.gl_pathv[i]));
    globfree(&found);
    return n;
}

static void empty_folder(void) {
    scratch_remove(folder.text);
    if (!disk_make_folders(folder.text, NULL)) abort();
}

// The first byte of a file, one in its header, one in the middle and the last.
static size_t place_of_fault(int index, size_t size) {
    return (size_t[]){0, 20, size / 2, size - 1}[index / N_DISK_FAULTS];
}
enum { N_CASES = 4 * N_DISK_FAULTS };

// ---- Files that the user names

static bool conversion_fails(void) {
    infer_error error = {0};
    return !convert_model(FIXTURES "hf/qwen3", output.text, NULL, &error) &&
           strstr(error.message, "cannot write");
}

static bool saving_fails(void) {
    infer_model *model = model_open(HYBRID_MODEL, (infer_model_options){.n_threads = 1});
    infer_session *s = model_session(model);
    infer_error error = {0};
    bool fails = infer_session_append(s, tokens, 20, NULL) &&
                 !infer_session_save(s, output.text, &error) && error.code == INFER_ERROR_SYSTEM;
    infer_session_free(s);
    infer_model_free(model);
    return fails;
}

static void check_replacing(bool (*fails)(void)) {
    size_t size = 0;
    empty_folder();
    CHECK(!fails(), "with no fault");
    void *whole = check_read_file(output.text, &size);
    REQUIRE(whole, "nothing was written");
    for (int i = 0; i < N_CASES; i++) {
        disk_fault fault = (disk_fault)(i % N_DISK_FAULTS);
        empty_folder();
        CHECK(disk_fault_strikes(fault, place_of_fault(i, size), fails), "case %d", i);
        CHECK(list_files(fault == DISK_FULL ? "*" : "output", NULL) == 0, "case %d left a file", i);
        scratch_write(output.text, "GGUF of old", 11);
        CHECK(disk_fault_strikes(fault, place_of_fault(i, size), fails), "case %d", i);
        CHECK(scratch_holds(output.text, "GGUF of old", 11), "case %d harmed the old file", i);
    }
    CHECK(!fails() && scratch_holds(output.text, whole, size), "the next try");
    free(whole);
}

static void test_conversion(void) { check_replacing(conversion_fails); }
static void test_saved_session(void) { check_replacing(saving_fails); }

// ---- Caches, which only cost time when they cannot be written

static void note_ignored(void *user, infer_log_level level, const char *line) {
    (void)user, (void)level;
    n_ignored += strstr(line, "ignoring") != NULL;
}

static bool prompts_agree(void) {
    infer_model *cold = model_open(HYBRID_MODEL, (infer_model_options){.n_threads = 1});
    infer_model *model = model_open(
        HYBRID_MODEL,
        (infer_model_options){.n_threads = 1, .log = note_ignored, .prompt_folder = folder.text});
    infer_session *s = model_session(model);
    bool ok = infer_session_sync(s, tokens, N_TOKENS, NULL) >= 0 &&
              infer_session_remember(s, NULL) && model_agrees(cold, s);
    infer_model_save_prompts(model, NULL);
    infer_session_free(s);
    infer_model_free(model);
    infer_model_free(cold);
    return ok;
}

static bool weights_agree(void) {
    test_worker *w = worker_start((infer_worker_options){.weight_cache = folder.text});
    bool ok = split_agrees(DENSE_MODEL, halves(w->address), NULL);
    worker_stop(w);
    return ok;
}

static void check_cache(bool (*agrees)(void), const char *entries) {
    size_t size = 0;
    empty_folder();
    CHECK(agrees(), "with no fault");
    size_t n_entries = list_files(entries, &size);
    REQUIRE(n_entries > 0, "nothing was cached");
    for (int i = 0; i < N_CASES; i++) {
        disk_fault fault = (disk_fault)(i % N_DISK_FAULTS);
        empty_folder();
        CHECK(disk_fault_strikes(fault, place_of_fault(i, size), agrees), "case %d", i);
        CHECK(list_files(entries, NULL) < n_entries, "case %d kept a cut entry", i);
        CHECK(list_files("*.part-*", NULL) == (fault == DISK_KILL), "case %d: partial files", i);
        CHECK(agrees() && n_ignored == 0, "after case %d", i);
        CHECK(list_files(entries, NULL) == n_entries && list_files("*.part-*", NULL) == 0,
              "case %d was not mended", i);
    }
}

static void test_prompt_cache(void) { check_cache(prompts_agree, "*.prompt"); }
static void test_weight_cache(void) { check_cache(weights_agree, "*.weights"); }

int main(void) {
    folder = scratch_make();
    output = disk_join(folder.text, "output", "");
    for (int i = 0; i < N_TOKENS; i++) tokens[i] = i * 7 % 100;
    RUN(test_conversion);
    RUN(test_saved_session);
    RUN(test_prompt_cache);
    RUN(test_weight_cache);
    scratch_remove(folder.text);
    return check_summary();
}
