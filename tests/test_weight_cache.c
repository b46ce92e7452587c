// Where a worker's weights come from: its own file, its cache, or the wire.
#include "workers.h"

#include "engine/engine.h"
#include "net/supply.h"
#include "scratch.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#define MODEL "models/bundled.gguf"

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

static glob_t list_folder(const char *pattern) {
    glob_t found = {0};
    glob(disk_join(folder.text, pattern, "").text, 0, NULL, &found);
    return found;
}

static uint64_t folder_bytes(const char *pattern) {
    glob_t found = list_folder(pattern);
    uint64_t total = 0;
    for (size_t i = 0; i < found.gl_pathc; i++)
        total += (uint64_t)disk_file_size(found.gl_pathv[i]);
    globfree(&found);
    return total;
}

// A copy of a model with a run of bytes changed, and with the original's time if `keeps_time`.
static disk_path copy_changed(const char *source, size_t from_end, size_t n_changed,
                              bool keeps_time) {
    size_t size = 0;
    struct stat status;
    uint8_t *bytes = check_read_file(source, &size);
    disk_path path = disk_join(folder.text, "copy.gguf", "");
    if (!bytes || stat(source, &status) != 0) abort();
    for (size_t i = 0; i < n_changed; i++) bytes[size - from_end + i] ^= 1;
    scratch_write(path.text, bytes, size);
    if (keeps_time)
        utimensat(AT_FDCWD, path.text, (struct timespec[]){status.st_atim, status.st_mtim}, 0);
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
    outline o = {0};
    CHECK(outline_make(&o,
                       &(gguf){.values = &(gguf_value){.count = 0}, .tensors = t, .n_tensors = 1},
                       &a, NULL),
          "an outline");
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
    CHECK(folder_bytes("*") < 600 << 10, "it keeps only its own layers");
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
        static uint8_t scratch[CACHE_PIECE];
        supply s = {.cache = {folder.text, .stamp = model->cluster.stamp},
                    .place = (uint64_t)i,
                    .scratch = scratch};
        wire_load recalled = supply_recall(&s);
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
    glob_t found = list_folder("*");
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
    disk_path notes = disk_join(folder.text, "notes.weights", "");
    disk_path partial = disk_join(folder.text, "0000000000000001-00001.weights.part-abcdef", "");
    scratch_write(notes.text, "mine", 4);
    scratch_write(partial.text, "left by a kill", 14);
    infer_worker_options wo = {.weight_cache = folder.text, .weight_cache_limit = 600 << 10};
    weights_sent(FIXTURES "models/llama-mixed.gguf", wo, (const double[]){0, 1});
    CHECK(folder_bytes("*-*.weights") > 200 << 10, "the first model leaves too little room");
    CHECK(scratch_holds(notes.text, "mine", 4) && disk_file_size(partial.text) < 0, "other files");
    weights_sent(MODEL, wo, NULL);
    CHECK(folder_bytes("*-*.weights") <= wo.weight_cache_limit, "two models");
    CHECK(weights_sent(MODEL, wo, NULL) == 0, "the newer one is kept whole");

    wo.weight_cache_limit = 200 << 10;
    weights_sent(MODEL, wo, NULL);
    CHECK(folder_bytes("*-*.weights") <= wo.weight_cache_limit, "a lowered limit");
    scratch_remove(folder.text);
    uint64_t first = weights_sent(MODEL, wo, NULL), second = weights_sent(MODEL, wo, NULL);
    CHECK(folder_bytes("*") <= wo.weight_cache_limit && first - second > 150 << 10,
          "a cache that is too small still saves what it holds");
}

static void test_a_cut_leaves_no_part(void) {
    test_worker *w = worker_start((infer_worker_options){.weight_cache = folder.text});
    relay *r = relay_start(w->address, 0);
    relay_fail_after(r, RELAY_CUT, START_BYTES + HALF_BYTES / 2);
    CHECK(!split_agrees(MODEL, halves(r->listener.name), NULL), "the link was cut");
    CHECK(count_reaches(&w->n_finished, 1) && folder_bytes("*.part-*") == 0, "a part was left");
    relay_stop(r);
    worker_stop(w);
    uint64_t rest = weights_sent(MODEL, (infer_worker_options){.weight_cache = folder.text}, NULL);
    CHECK(rest > 0 && rest < HALF_BYTES, "the next start sent %" PRIu64, rest);
}

// Caches outlive releases, so these bytes must always be read as an entry.
static void test_version_1_entry(void) {
    static const char entry[] = "thirty-seven bytes that are a tensor!"
                                "\x63\x8c\x72\xe4\x0e\x56\xf2\x3c\1\0\0\0INFW";
    scratch_write(disk_join(folder.text, "0123456789abcdef-00007.weights", "").text, entry,
                  sizeof entry - 1);
    uint8_t *scratch = check_alloc(CACHE_PIECE, 1);
    file f = {0};
    CHECK(cache_open(&(cache){folder.text, .stamp = 0x0123456789abcdef}, 7, 37, scratch, &f),
          "it opens");
    file_close(&f);
    free(scratch);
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
    RUN_IN_FOLDER(test_version_1_entry);
    return check_summary();
}
