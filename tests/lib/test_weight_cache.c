// Where a worker's weights come from: its own file, its cache, or the wire.
#include "workers.h"

#include "cluster/load_history.h"
#include "edited_model.h"
#include "engine/engine.h"
#include "scratch.h"

#include <glob.h>
#include <unistd.h>

#define MODEL "models/bundled.gguf"
#define LARGE_MODEL FIXTURES "models/qwen3moe-mixed.gguf"

// The link is measured with 512 KiB, and half of the model is as much again.
enum { START_BYTES = 540 << 10, HALF_BYTES = 400 << 10 };

static disk_path folder;

// The bytes beyond those of every start.
static uint64_t weights_sent(const char *path, infer_worker_options wo, const double *shares) {
    test_worker *w = worker_start(wo);
    relay *r = relay_start(w->address, 0);
    infer_model_options o = halves(r->listener.name);
    if (shares) o.shares = shares;
    infer_error error = {0};
    CHECK(split_agrees(path, o, &error), "%s", error.message);
    uint64_t total = relay_total(r);
    relay_stop(r);
    worker_stop(w);
    return total - min_u64(total, START_BYTES);
}

// A copy of a model with a run of bytes changed, and with the original's time if `keeps_time`.
static disk_path copy_changed(const char *source, size_t from_end, size_t n_changed,
                              bool keeps_time) {
    size_t size = 0;
    system_status status;
    uint8_t *bytes = check_read_file(source, &size);
    disk_path path = disk_join(folder.text, "copy.gguf", "");
    if (!bytes || system_describe_path(source, &status)) abort();
    for (size_t i = 0; i < n_changed; i++) bytes[size - from_end + i] ^= 1;
    scratch_write(path.text, bytes, size);
    if (keeps_time) system_set_time(path.text, status.modified);
    free(bytes);
    return path;
}

static void test_own_copy(void) {
    disk_path copy = copy_changed(MODEL, 0, 0, false);
    CHECK(weights_sent(MODEL, (infer_worker_options){.model_path = copy.text}, NULL) == 0,
          "a copy");
    CHECK(weights_sent(SPLIT_MODEL, (infer_worker_options){.model_path = SPLIT_MODEL}, NULL) == 0,
          "parts");
    copy = copy_changed(MODEL, 200000, 1, true);
    const char *others[] = {DENSE_MODEL, copy.text};
    for (int i = 0; i < COUNT_OF(others); i++) {
        test_worker *w = worker_start((infer_worker_options){.model_path = others[i]});
        infer_error error = {0};
        CHECK(!split_agrees(MODEL, halves(w->address), &error) &&
                  error.code == INFER_ERROR_FORMAT && strstr(error.message, w->address) &&
                  strstr(error.message, "other weights"),
              "%d: %s", i, error.message);
        worker_stop(w);
    }
}

static uint64_t fingerprint_of(gguf_tensor *t) {
    arena a = {0};
    manifest o = {0};
    CHECK(manifest_make(&o,
                        &(gguf){.values = &(gguf_value){.count = 0}, .tensors = t, .n_tensors = 1},
                        &a, NULL),
          "a manifest");
    arena_free(&a);
    return o.fingerprint;
}

static void test_every_expert_is_sampled(void) {
    enum { N_EXPERTS = 100, EXPERT_BYTES = 64 << 10 };
    uint8_t *bytes = check_alloc(N_EXPERTS, EXPERT_BYTES);
    file f = {.memory = bytes};
    gguf_tensor t = {{"t", 1}, format_find(FORMAT_F32),           {128, 128, N_EXPERTS, 1}, &f,
                     0,        (uint64_t)N_EXPERTS * EXPERT_BYTES};
    uint64_t original = fingerprint_of(&t);
    for (size_t expert = 0; expert < N_EXPERTS; expert++) {
        memset(bytes + expert * EXPERT_BYTES, 1, EXPERT_BYTES);
        CHECK(fingerprint_of(&t) != original, "expert %zu", expert);
        memset(bytes + expert * EXPERT_BYTES, 0, EXPERT_BYTES);
    }
    bytes[EXPERT_BYTES - 1] = 1;
    CHECK(fingerprint_of(&t) == original, "it read everything");
    free(bytes);
}

static void test_second_start(void) {
    infer_worker_options cached = {.weight_cache = folder.text};
    CHECK(weights_sent(MODEL, (infer_worker_options){0}, NULL) > HALF_BYTES, "with no cache");
    CHECK(weights_sent(MODEL, cached, NULL) > HALF_BYTES, "the first start");
    CHECK(scratch_total_bytes(folder.text, "*") < 600 << 10, "it keeps only its own layers");
    CHECK(weights_sent(MODEL, cached, NULL) == 0, "the second");
    CHECK(weights_sent(MODEL, cached, (const double[]){3, 1}) == 0, "fewer layers");
    uint64_t sent = weights_sent(MODEL, cached, (const double[]){1, 3});
    CHECK(sent > 0 && sent < HALF_BYTES, "one more layer took %" PRIu64, sent);
    disk_path tuned = copy_changed(MODEL, 200000, 1, true);
    CHECK(weights_sent(tuned.text, cached, NULL) > HALF_BYTES,
          "a fine-tune of the same size and age");
}

static void test_workers_remember_apart(void) {
    test_worker *w[2];
    char list[2 * TCP_NAME_BYTES];
    for (int i = 0; i < 2; i++)
        w[i] = worker_start((infer_worker_options){.weight_cache = folder.text});
    snprintf(list, sizeof list, "%s,%s", w[0]->address, w[1]->address);
    infer_model *model = model_open(MODEL, (infer_model_options){.n_threads = 1, .workers = list});
    for (int i = 1; i <= 2; i++) {
        const infer_node_info *n = infer_model_describe(model)->nodes[i];
        const load_history stored = {
            {folder.text, .cache_key = model->cluster->config.cache_key}, NULL, (uint64_t)i};
        wire_load recalled;
        load_history_read(&stored, LOAD_HISTORY_LAYERS, &recalled, sizeof recalled);
        CHECK((int)recalled.n_layers == n->n_layers &&
                  (!n->n_layers || (int)recalled.first_layer == n->first_layer),
              "worker %d", i);
    }
    infer_model_free(model);
    for (int i = 0; i < 2; i++) worker_stop(w[i]);
}

static void test_damage_is_fetched_again(void) {
    infer_worker_options cached = {.weight_cache = folder.text};
    weights_sent(MODEL, cached, NULL);
    glob_t found = scratch_list(folder.text, "*");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        size_t size = 0;
        uint8_t *bytes = check_read_file(found.gl_pathv[i], &size);
        if (size == 0) abort();
        if (i % 2) bytes[i * 7919 % size] ^= 0x40;
        scratch_write(found.gl_pathv[i], bytes, i % 2 ? size : size / 2);
        free(bytes);
    }
    CHECK(weights_sent(MODEL, cached, NULL) > HALF_BYTES, "every entry was damaged");
    CHECK(weights_sent(MODEL, cached, NULL) == 0, "and is now mended");
    globfree(&found);
}

static void test_the_cap_holds(void) {
    disk_path stored = disk_join(folder.text, "notes.weights", "");
    disk_path partial = disk_join(folder.text, "0000000000000001-00001.weights.part-abcdef", "");
    scratch_write(stored.text, "mine", 4);
    scratch_write(partial.text, "left by a kill", 14);
    infer_worker_options wo = {.weight_cache = folder.text, .weight_cache_limit = 600 << 10};
    weights_sent(FIXTURES "models/llama-mixed.gguf", wo, (const double[]){0, 1});
    CHECK(scratch_total_bytes(folder.text, "*-*.weights") > 200 << 10,
          "the first model leaves too little room");
    CHECK(scratch_holds(stored.text, "mine", 4) && disk_file_size(partial.text) < 0, "other files");
    weights_sent(MODEL, wo, NULL);
    CHECK(scratch_total_bytes(folder.text, "*-*.weights") <= wo.weight_cache_limit, "two models");
    CHECK(weights_sent(MODEL, wo, NULL) == 0, "the newer one is kept whole");

    wo.weight_cache_limit = 200 << 10;
    weights_sent(MODEL, wo, NULL);
    CHECK(scratch_total_bytes(folder.text, "*-*.weights") <= wo.weight_cache_limit,
          "a lowered limit");
    scratch_remove(folder.text);
    uint64_t first = weights_sent(MODEL, wo, NULL), second = weights_sent(MODEL, wo, NULL);
    CHECK(scratch_total_bytes(folder.text, "*") <= wo.weight_cache_limit &&
              first - second > 150 << 10,
          "a cache that is too small still saves what it holds");
}

static void test_a_cut_leaves_no_part(void) {
    test_worker *w = worker_start((infer_worker_options){.weight_cache = folder.text});
    relay *r = relay_start(w->address, 0);
    relay_fail_after(r, RELAY_CUT, START_BYTES + HALF_BYTES / 2);
    CHECK(!split_agrees(MODEL, halves(r->listener.name), NULL), "the link was cut");
    CHECK(count_reaches(&w->n_finished, 1) && scratch_total_bytes(folder.text, "*.part-*") == 0,
          "a part was left");
    relay_stop(r);
    worker_stop(w);
    uint64_t rest = weights_sent(MODEL, (infer_worker_options){.weight_cache = folder.text}, NULL);
    CHECK(rest > 0 && rest < HALF_BYTES, "the next start sent %" PRIu64, rest);
}

// A copy of a model with large tensors, perhaps with a change that no sample covers.
static disk_path copy_unsampled(const char *name, bool is_changed) {
    disk_path path = disk_join(folder.text, name, "");
    edit_model(LARGE_MODEL, path.text, "blk.0.ffn_down_exps.weight", is_changed);
    return path;
}

static infer_model_options all_layers_on(const test_worker *w) {
    static const double shares[] = {0, 1};
    infer_model_options o = halves(w->address);
    o.shares = shares;
    return o;
}

static void test_own_copy_is_checked_in_full(void) {
    const disk_path whole = copy_unsampled("whole.gguf", false);
    const disk_path damaged = copy_unsampled("damaged.gguf", true);
    test_worker *w = worker_start((infer_worker_options){.model_path = damaged.text});
    infer_error error = {0};
    CHECK(!split_agrees(whole.text, all_layers_on(w), &error) && error.code == INFER_ERROR_FORMAT &&
              strstr(error.message, "first machine's, in "),
          "%s", error.message);
    worker_stop(w);
}

static void test_own_copy_is_checked_once(void) {
    const disk_path copy = copy_unsampled("copy.gguf", false);
    const infer_worker_options cached = {.model_path = copy.text, .weight_cache = folder.text};
    static const struct {
        bool restarts, rewrites;
        int n_comparisons;
    } starts[] = {{true, false, 1}, {false, false, 0}, {true, false, 0}, {false, true, 1}};
    test_worker *w = NULL;
    for (int i = 0; i < COUNT_OF(starts); i++) {
        if (w && starts[i].restarts) worker_stop(w);
        if (starts[i].restarts) w = worker_start(cached);
        if (starts[i].rewrites) copy_unsampled("copy.gguf", false);
        int n_compared = w->n_compared, n_finished = w->n_finished;
        CHECK(split_agrees(LARGE_MODEL, all_layers_on(w), NULL) &&
                  w->n_compared - n_compared == starts[i].n_comparisons &&
                  count_reaches(&w->n_finished, n_finished + 1),
              "start %d", i);
    }
    worker_stop(w);
}

// The edit keeps the file's size, its time and its samples.
static void test_an_edit_replaces_only_its_entry(void) {
    const infer_worker_options cached = {.weight_cache = folder.text};
    const double all_layers[] = {0, 1};
    disk_path path = copy_unsampled("model.gguf", false);
    weights_sent(path.text, cached, all_layers);
    copy_unsampled("model.gguf", true);
    uint64_t sent = weights_sent(path.text, cached, all_layers);
    CHECK(sent > 0 && sent < HALF_BYTES / 2, "%" PRIu64 " bytes were sent", sent);
}

// The fixture was written for a copy of the model with this time.
static void test_version_1_opens(void) {
    const disk_path model = copy_changed(FIXTURES "version-1/models/llama.gguf", 0, 0, false);
    system_set_time(model.text, UINT64_C(1000000000) * 1000000000);
    scratch_copy_files(FIXTURES "version-1/weights", folder.text);
    const uint64_t uncached = weights_sent(model.text, (infer_worker_options){0}, NULL);
    glob_t before = scratch_list(folder.text, "*.weights");
    CHECK(uncached > 0 && before.gl_pathc > 0 &&
              weights_sent(model.text, (infer_worker_options){.weight_cache = folder.text}, NULL) ==
                  0,
          "nothing is sent");
    for (size_t i = 0; i < before.gl_pathc; i++) {
        size_t size = 0;
        uint8_t *bytes = check_read_file(before.gl_pathv[i], &size);
        CHECK(size > 24 && memcmp(bytes + size - 16, "\2\0\0\0INFW", 8) == 0, "%s",
              before.gl_pathv[i]);
        free(bytes);
    }
    globfree(&before);
}

#define RUN_IN_FOLDER(test) (folder = scratch_make(), RUN(test), scratch_remove(folder.text))

int main(void) {
    RUN_IN_FOLDER(test_own_copy);
    RUN_IN_FOLDER(test_second_start);
    RUN_IN_FOLDER(test_workers_remember_apart);
    RUN(test_every_expert_is_sampled);
    RUN_IN_FOLDER(test_damage_is_fetched_again);
    RUN_IN_FOLDER(test_the_cap_holds);
    RUN_IN_FOLDER(test_a_cut_leaves_no_part);
    RUN_IN_FOLDER(test_own_copy_is_checked_in_full);
    RUN_IN_FOLDER(test_own_copy_is_checked_once);
    RUN_IN_FOLDER(test_an_edit_replaces_only_its_entry);
    RUN_IN_FOLDER(test_version_1_opens);
    return check_summary();
}
