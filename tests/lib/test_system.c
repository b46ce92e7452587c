// What src/os/ promises on every operating system: paths, large files, locks, sockets and CPUs.
#include "os/os.h"

#include "models.h"
#include "scratch.h"

#include <poll.h>
#include <stdatomic.h>

static disk_path folder;

static bool write_whole(const char *path, const void *bytes, size_t size, infer_error *err) {
    store_writer w;
    store_begin(&w, path);
    store_append(&w, bytes, size);
    if (!store_finish(&w, true, "write it", err)) return false;
    system_close(w.descriptor);
    return true;
}

static bool holds(const file *f, uint64_t offset, const char *expected) {
    char found[64] = "";
    return file_read(f, found, offset, strlen(expected), NULL) && strcmp(found, expected) == 0;
}

static int count_entries(const char *path, const char *name) {
    locked_folder listed;
    int n = 0;
    if (!folder_lock(&listed, path)) return -1;
    for (const char *found; (found = folder_next(&listed));)
        n += name ? strcmp(found, name) == 0 : *found != '.';
    folder_unlock(&listed);
    return n;
}

// The second path is longer than the 260 characters that Windows takes without a prefix.
static void test_a_model_and_a_session_at_any_path(void) {
    static const char name[] = "mod\u00e8le \u6a21\u578b \U0001f600.gguf";
    const infer_token tokens[] = {3, 1, 4, 1, 5};
    char deep[512] = "\u0416";
    for (int i = 0; i < 4; i++) snprintf(deep + strlen(deep), 100, "/%080d", i);
    size_t size = 0;
    void *bytes = check_read_file(DENSE_MODEL, &size);
    infer_model *reference = model_open(DENSE_MODEL, (infer_model_options){.n_threads = 1});
    for (int i = 0; i < 4; i++) {
        infer_error error = {0};
        const disk_path parent = disk_join(folder.text, i / 2 ? deep : "caf\u00e9", "");
        const disk_path path = disk_join(parent.text, name, "");
        const disk_path saved = disk_join(parent.text, name, ".session");
        CHECK(store_prepare(parent.text, "make it", &error) &&
                  write_whole(path.text, bytes, size, &error),
              "case %d: %s", i, error.message);
        CHECK(count_entries(parent.text, name) == 1, "case %d: the name in the listing", i);
        infer_model *model =
            model_open(path.text, (infer_model_options){.n_threads = 2, .mmap = i % 2});
        infer_session *first = model_session(model), *second = model_session(model);
        CHECK(infer_session_append(first, tokens, COUNT_OF(tokens), &error) &&
                  infer_session_save(first, saved.text, &error) &&
                  infer_session_restore(second, saved.text, &error) &&
                  model_agrees(reference, second),
              "case %d: %s", i, error.message);
        infer_session_free(first);
        infer_session_free(second);
        infer_model_free(model);
    }
    infer_model_free(reference);
    free(bytes);
}

static void test_failures_name_their_cause(void) {
    const disk_path missing = disk_join(folder.text, "no/such.gguf", "");
    const disk_path plain = disk_join(folder.text, "plain", "");
    infer_error error = {0};
    file f;
    CHECK(!file_open(&f, missing.text, &error) && f.is_missing &&
              strstr(error.message, "No such file"),
          "%s", error.message);
    CHECK(!file_open(&f, folder.text, &error) && strstr(error.message, "a folder"), "%s",
          error.message);
    file_close(&f);
    scratch_write(plain.text, "x", 1);
    CHECK(!store_prepare(plain.text, "use it", &error), "a file is taken for a folder");
#ifdef _WIN32
    CHECK(!file_open(&f, "caf\xe9.gguf", &error) && strstr(error.message, "not UTF-8"), "%s",
          error.message);
#endif
}

// The file is sparse where the file system allows that. Its bytes would not survive text mode.
static void test_offsets_beyond_4_gib(void) {
    static const char mark[] = "a\r\nb\nc\x1a.";
    const uint64_t offset = (UINT64_C(1) << 32) - 3, size = offset + 4096;
    if (store_free_bytes(folder.text) < (double)size) {
        check_skip("the disk has less than 4 GiB to spare");
        return;
    }
    const disk_path path = disk_join(folder.text, "large", "");
    store_writer w;
    file f;
    store_begin(&w, path.text);
    CHECK(!w.failure && !system_resize(w.descriptor, size) &&
              !file_write_all(w.descriptor, mark, offset, strlen(mark)),
          "the write");
    REQUIRE(store_finish(&w, true, "write it", NULL), "the rename");
    system_close(w.descriptor);
    REQUIRE(file_open(&f, path.text, NULL) && f.size == size, "%" PRIu64 " bytes", f.size);
    CHECK(holds(&f, offset, mark) && holds(&f, offset + 4, mark + 4), "a read");
    CHECK(file_map(&f, NULL) && memcmp(f.memory + offset, mark, sizeof mark) == 0, "the mapping");
    CHECK(!holds(&f, size - 1, "xx"), "a read past the end");
    file_close(&f);
    system_remove(path.text);
}

// Some file systems of Windows, and Wine, refuse. Nothing may be lost or left behind then.
static void test_replacing_an_open_file(void) {
    const disk_path parent = disk_join(folder.text, "replaced", "");
    const disk_path path = disk_join(parent.text, "file", "");
    infer_error error = {0};
    file before, after;
    REQUIRE(store_prepare(parent.text, "make it", NULL) && write_whole(path.text, "old", 3, NULL) &&
                file_open(&before, path.text, NULL),
            "the first file");
    const bool is_replaced = write_whole(path.text, "new", 3, &error);
#ifdef _WIN32
    CHECK(is_replaced || strstr(error.message, "Permission denied"), "%s", error.message);
#else
    CHECK(is_replaced, "%s", error.message);
#endif
    CHECK(holds(&before, 0, "old") && !file_may_have_changed(&before), "the open file");
    CHECK(file_open(&after, path.text, NULL) && holds(&after, 0, is_replaced ? "new" : "old"),
          "the file at the path");
    file_close(&before);
    file_close(&after);
    CHECK(count_entries(parent.text, NULL) == 1, "a partial file is left");
}

static void test_only_abandoned_files_are_removed(void) {
    store_writer w;
    locked_folder listed;
    store_begin(&w, disk_join(folder.text, "entry", "").text);
    store_append(&w, "x", 1);
    REQUIRE(!w.failure && folder_lock(&listed, folder.text), "a partial file");
    const char *name = file_base_name(w.partial);
    CHECK(!store_remove_if_abandoned(&listed, name), "while it is being written");
    system_close(w.descriptor);
    CHECK(store_remove_if_abandoned(&listed, name) && disk_file_size(w.partial) < 0, "afterwards");
    folder_unlock(&listed);
}

static void *lock_folder(void *has_locked) {
    locked_folder listed;
    *(atomic_bool *)has_locked = folder_lock(&listed, disk_join(folder.text, ".", "").text);
    folder_unlock(&listed);
    return NULL;
}

static void test_a_folder_has_one_holder(void) {
    locked_folder listed;
    atomic_bool has_locked = false;
    pthread_t rival;
    REQUIRE(folder_lock(&listed, folder.text) &&
                thread_start(&rival, lock_folder, &has_locked, NULL),
            "the first lock");
    poll(NULL, 0, 100);
    CHECK(!has_locked, "both hold it");
    folder_unlock(&listed);
    pthread_join(rival, NULL);
    CHECK(has_locked, "the second lock");
}

static void test_a_temporary_file_leaves_nothing(void) {
    const disk_path parent = disk_join(folder.text, "temporary", "");
    file f;
    REQUIRE(store_prepare(parent.text, "make it", NULL) &&
                file_open_temporary(&f, parent.text, NULL),
            "the file");
    CHECK(file_write(&f, "abc", 70000, 3, NULL) && holds(&f, 70000, "abc"), "its bytes");
    file_close(&f);
    CHECK(count_entries(parent.text, NULL) == 0, "it is still there");
}

static void test_sockets_and_wakeups(void) {
    tcp_socket listening = {0}, rival = {0}, caller = {0}, called = {0};
    const tcp_socket *watched[] = {&listening, &called};
    infer_error error = {0};
    wakeup bell;
    REQUIRE(wakeup_open(&bell, &error) && tcp_bind(&listening, "127.0.0.1:0", &error), "%s",
            error.message);
    CHECK(!tcp_connect(&caller, listening.name, 20, &error) && strstr(error.message, "refused"),
          "before it listens: %s", error.message);
    REQUIRE(tcp_listen(&listening, &error), "%s", error.message);
    CHECK(!tcp_bind(&rival, listening.name, &error) && strstr(error.message, "in use"),
          "a second listener: %s", error.message);
    CHECK(!tcp_wait_for_any(&bell, watched, 2, 0.01), "nobody has called");
    REQUIRE(tcp_connect(&caller, listening.name, 20, &error) &&
                tcp_wait_for_any(&bell, watched, 2, 20) && tcp_accept(&listening, &called),
            "%s", error.message);

    // Each of these waits would never end if it missed its event.
    char byte = 0;
    CHECK(called.transport.receive(&called.transport, &byte, 1, NULL) == 0, "it blocks");
    caller.transport.send(&caller.transport, &(infer_bytes){"x", 1}, 1, NULL);
    CHECK(!tcp_wait_for_any(&bell, watched, 2, INFINITY) &&
              called.transport.receive(&called.transport, &byte, 1, NULL) == 1 && byte == 'x',
          "a byte");
    wakeup_signal(&bell);
    tcp_wait_for_any(&bell, watched, 2, INFINITY);
    CHECK(wakeup_wait(&bell, 0) && !wakeup_wait(&bell, 0), "the signal is consumed once");
    wakeup_close(&bell);
    tcp_close(&listening);
    tcp_close(&caller);
    tcp_close(&called);
}

static void test_the_machine_is_plausible(void) {
    infer_machine_info info;
    infer_machine_describe(&info);
    CHECK(info.n_threads >= 1 && info.n_threads <= info.n_cores && info.n_cores <= info.n_cpus &&
              info.n_small_cores < info.n_cores && info.n_l3_caches >= 1 && info.n_sockets >= 1,
          "%d threads, %d cores, %d CPUs", info.n_threads, info.n_cores, info.n_cpus);
    CHECK(info.available_bytes > 0 && info.available_bytes < UINT64_C(1) << 46, "%" PRIu64 " bytes",
          info.available_bytes);
}

static void test_pinning(void) {
    if (!MACHINE_CAN_PIN) {
        check_skip("this system pins no thread");
        return;
    }
    const affinity before = machine_affinity();
    affinity one = {{0}};
    int first = -1;
    REQUIRE(affinity_next(&before, &first), "a CPU");
    affinity_add(&one, first);
    CHECK(machine_pin(&one), "to CPU %d", first);
    affinity found = machine_affinity();
    CHECK(memcmp(&found, &one, sizeof one) == 0, "the mask");
    CHECK(machine_pin(&before), "back");
    found = machine_affinity();
    CHECK(memcmp(&found, &before, sizeof before) == 0, "the mask afterwards");
}

int main(void) {
    folder = scratch_make();
    RUN(test_a_model_and_a_session_at_any_path);
    RUN(test_failures_name_their_cause);
    RUN(test_offsets_beyond_4_gib);
    RUN(test_replacing_an_open_file);
    RUN(test_only_abandoned_files_are_removed);
    RUN(test_a_folder_has_one_holder);
    RUN(test_a_temporary_file_leaves_nothing);
    RUN(test_sockets_and_wakeups);
    RUN(test_the_machine_is_plausible);
    RUN(test_pinning);
    scratch_remove(folder.text);
    return check_summary();
}
