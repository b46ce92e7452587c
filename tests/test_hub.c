// test_hub.c: choosing files, and downloading them with the real curl from a mock on loopback.
#include "disk_faults.h"
#include "hub/hub.h"
#include "hub/listing.h"
#include "mock_hub.h"
#include "scratch.h"

#include <dirent.h>
#include <sys/resource.h>

enum { FILE_BYTES = 200000 };

static mock_hub *mock;
static disk_path scratch, cache;
static infer_error error;

static void test_choice(void) {
    static const struct {
        const char *quant, *paths[5]; // the first path is the one to choose
    } cases[] = {
        {NULL, {"m-Q4_K_M.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf", "m-UD-Q4_K_M.gguf"}},
        {NULL, {"m-Q8_0.gguf", "m-F16.gguf", "mtp-m-Q4_K_M.gguf", "mmproj-Q4_0.gguf"}},
        {NULL, {"the-only-model.gguf", "imatrix.gguf", "m.safetensors"}},
        {NULL, {"a-long-name.gguf", "../m.gguf", "/m.gguf", "a/../m.gguf", "a\\m.gguf"}},
        {"q4_k", {"model.Q4_K.gguf", "m.Q4_K_M.gguf", "m.IQ4_K.gguf"}},
        {"F16", {"model_f16.gguf", "m-BF16.gguf", "m.mmproj-f16.gguf"}},
        {"BF16", {"model-BF16-BF16.gguf", "m-BF16-Q4_0.gguf"}},
        {"Q4_K_XL", {"m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf"}},
        {"UD-Q4_K_M", {"m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"}},
        {"I-Compact", {"m-APEX-I-Compact.gguf", "m-APEX-Compact.gguf"}},
        {"Q8_0", {"Q8_0/m-00001-of-00002.gguf", "Q8_0/-00002-of-00002.gguf", "Q6_K/m.gguf"}},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        listing files = {0};
        for (int j = 4; j >= 0; j--)
            if (cases[i].paths[j]) listing_add(&files, cases[i].paths[j], (listed_file){0}, NULL);
        const listed_file *chosen = listing_choose(&files, cases[i].quant);
        CHECK(chosen && strcmp(chosen->path, cases[i].paths[0]) == 0, "%s: chose %s",
              cases[i].paths[0], chosen ? chosen->path : "nothing");
        listing_free(&files);
    }
}

static void set_endpoint(int port) {
    char url[64];
    snprintf(url, sizeof url, "http://127.0.0.1:%d/", port);
    setenv("HF_ENDPOINT", url, 1);
}

static void reset(void) {
    memset(&mock->state, 0, sizeof mock->state);
    scratch_remove(cache.text);
    set_endpoint(mock->ports[MOCK_SITE]);
    setenv("INFER_CACHE", cache.text, 1);
    unsetenv("HF_TOKEN");
}

static void fill(int index, uint64_t seed) {
    for (int i = 0; i < FILE_BYTES; i++) mock->contents[index][i] = (char)check_random(&seed);
}

static int publish(const char *path) {
    int index = mock->state.n_files++;
    snprintf(mock->state.paths[index], sizeof *mock->state.paths, "%s", path);
    mock->state.sizes[index] = FILE_BYTES;
    fill(index, (uint64_t)index);
    return index;
}

static void publish_bytes(const char *path, const void *bytes, size_t size) {
    int index = publish(path);
    if (size > MOCK_FILE_BYTES) abort();
    memcpy(mock->contents[index], bytes, size);
    mock->state.sizes[index] = size;
}

static bool holds(const char *path, int index) {
    return scratch_holds(path, mock->contents[index], mock->state.sizes[index]);
}

static bool fetches(const char *spec, int index) {
    char *path = hub_fetch(spec, NULL, NULL, &error);
    bool ok = holds(path, index);
    free(path);
    return ok;
}

static bool refuses(const char *spec, const char *message) {
    error = (infer_error){0};
    char *path = hub_fetch(spec, NULL, NULL, &error);
    bool ok = !path && strstr(error.message, message);
    free(path);
    return ok;
}

#define EXPECT(condition) CHECK(condition, "%s", error.message)

static void test_cache(void) {
    int small = publish("m-Q5_0.gguf"), large = publish("m-Q8_0.gguf");
    int spaced = publish("my model-Q4_0.gguf");
    EXPECT(fetches("o/r:q5_0", small));
    EXPECT(fetches("o/r", spaced));
    EXPECT(refuses("o/r:Q4_K", "no Q4_K; there are: Q5_0, Q8_0, Q4_0"));
    int tiny = publish("m-UD-Q2_K_XL.gguf");
    EXPECT(fetches("o/r:Q2_K_XL", tiny));
    publish("m-TQ2_0.gguf");
    EXPECT(refuses("o/r:TQ2_0", "does not run TQ2_0"));
    mock->state.n_requests = 0;
    EXPECT(fetches("o/r:Q5_0", small) && fetches("o/r", spaced) && fetches("o/r:Q4_0", spaced));
    EXPECT(mock->state.n_requests == 0);

    unsetenv("INFER_CACHE");
    setenv("XDG_CACHE_HOME", cache.text, 1);
    EXPECT(fetches("o/r:Q8_0", large));
    EXPECT(holds(disk_join(cache.text, "infer/o/r/m-Q8_0.gguf", "").text, large));
    setenv("XDG_CACHE_HOME", "", 1);
    setenv("HOME", cache.text, 1);
    EXPECT(fetches("o/r:Q8_0", large));
    EXPECT(holds(disk_join(cache.text, ".cache/infer/o/r/m-Q8_0.gguf", "").text, large));
}

static void test_split_model(void) {
    int first = publish("Q8_0/m-00001-of-00002.gguf");
    EXPECT(refuses("o/r", "m-00002-of-00002.gguf is missing"));
    int second = publish("Q8_0/m-00002-of-00002.gguf");
    mock->state.budget = FILE_BYTES + 10;
    EXPECT(refuses("o/r:Q8_0", "lost the connection"));
    mock->state.budget = 0;
    EXPECT(fetches("o/r:Q8_0", first));
    EXPECT(holds(disk_join(cache.text, "o/r/Q8_0-m-00002-of-00002.gguf", "").text, second));
    EXPECT(mock->state.bytes_sent == (size_t)2 * FILE_BYTES);
}

static void start_and_break(void) {
    reset();
    publish("m.gguf");
    mock->state.budget = FILE_BYTES / 3;
    EXPECT(refuses("o/r", "lost the connection"));
    mock->state.budget = 0;
}

static void test_resuming(void) {
    start_and_break();
    mock->state.cut = FILE_BYTES / 4;
    EXPECT(fetches("o/r", 0) && mock->state.bytes_sent == FILE_BYTES);

    start_and_break();
    mock->state.ignores_ranges = true;
    EXPECT(fetches("o/r", 0));

    start_and_break();
    fill(0, 99);
    mock->state.served_version = 1; // it changes between the listing and the download
    EXPECT(refuses("o/r", "not the file that was listed"));
    mock->state.version = 1;
    EXPECT(fetches("o/r", 0));
}

static bool download_fails(void) { return refuses("o/r", "cannot write"); }

static void test_full_disks_and_kills(void) {
    static const size_t places[] = {0, 1000, FILE_BYTES / 2, FILE_BYTES - 1};
    for (size_t i = 0; i < N_DISK_FAULTS * LENGTH_OF(places); i++) {
        reset();
        publish("m.gguf");
        EXPECT(disk_fault_strikes(i % N_DISK_FAULTS, places[i / N_DISK_FAULTS], download_fails));
        EXPECT(disk_file_size(disk_join(cache.text, "o/r/m.gguf", "").text) < 0);
        EXPECT(fetches("o/r", 0));
    }
}

static void test_two_processes(void) {
    publish("m.gguf");
    mock->state.cut = FILE_BYTES / 4;
    pid_t other = fork();
    if (other == 0) _exit(!fetches("o/r", 0));
    EXPECT(fetches("o/r", 0));
    int status = 1;
    EXPECT(waitpid(other, &status, 0) == other && status == 0);
    EXPECT(mock->state.bytes_sent == FILE_BYTES);
}

static void test_token(void) {
    publish("m.gguf");
    setenv("HF_TOKEN", MOCK_TOKEN "\nheader = x", 1);
    EXPECT(refuses("o/r", "HF_TOKEN holds") && !strstr(error.message, MOCK_TOKEN));
    EXPECT(mock->state.n_requests == 0);
    setenv("HF_TOKEN", MOCK_TOKEN, 1);
    EXPECT(fetches("o/r", 0));
    EXPECT(mock->state.n_tokens[MOCK_SITE] == mock->state.n_requests - 1);
    EXPECT(mock->state.n_tokens[MOCK_STORE] == 0);
}

static void test_bad_servers(void) {
    static const struct {
        int status;
        const char *message;
    } cases[] = {{401, "needs HF_TOKEN"},
                 {403, "accept its terms"},
                 {404, "does not exist"},
                 {500, "HTTP 500"},
                 {200, "not JSON"}};
    EXPECT(refuses("o/r", "no GGUF or safetensors"));
    publish("m.gguf");
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        mock->state.status = cases[i].status;
        EXPECT(refuses("o/r", cases[i].message));
    }
    mock->state.status = 0;
    EXPECT(access(cache.text, F_OK) != 0);

    mock->state.location = "not-http:m.gguf";
    EXPECT(refuses("o/r", "not an HTTP address"));
    mock->state.location = "/o/r/resolve/main/m.gguf";
    EXPECT(refuses("o/r", "redirects over"));
    mock->state.location = NULL;
    mock->state.sends_too_much = true;
    EXPECT(refuses("o/r", "sent more"));
    mock->state.sends_too_much = false;
    mock->state.listed_size = FILE_BYTES + 1;
    EXPECT(refuses("o/r", "not the file that was listed"));
    mock->state.listed_size = 0;
    EXPECT(fetches("o/r", 0));
}

static void test_bad_machines(void) {
    static const char *const specs[] = {"", "o", "o/", "o/r/x", "o/r:", "../r", "o/..", "o/r;x"};
    for (size_t i = 0; i < LENGTH_OF(specs); i++)
        EXPECT(refuses(specs[i], "OWNER/REPO") && error.code == INFER_ERROR_ARGUMENT);
    publish("m.gguf");

    const char *search = getenv("PATH");
    char *saved = strdup(search ? search : "/usr/bin");
    REQUIRE(saved, "PATH");
    setenv("PATH", scratch.text, 1);
    EXPECT(refuses("o/r", "need curl"));
    setenv("PATH", saved, 1);
    free(saved);

    int port = 0, deaf = mock_bind(&port); // ours, but it does not listen
    set_endpoint(port);
    EXPECT(refuses("o/r", "cannot reach http://127.0.0.1"));
    close(deaf);
    set_endpoint(mock->ports[MOCK_SITE]);

    mock->state.listed_size = 1ULL << 53;
    EXPECT(refuses("o/r", "not enough disk space"));
    mock->state.listed_size = 0;

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){FILE_BYTES / 2, before.rlim_max});
    EXPECT(refuses("o/r", "cannot write"));
    setrlimit(RLIMIT_FSIZE, &before);
    EXPECT(fetches("o/r", 0));
}

static void test_unsupported_safetensors(void) {
    static const char config[] = "{\"model_type\": \"mamba\"}";
    publish("model.safetensors");
    publish_bytes("config.json", config, strlen(config));
    EXPECT(refuses("o/r:Q4_K_M", "bf16, f16 or q8_0"));
    EXPECT(refuses("o/r", "architecture mamba") && mock->state.bytes_sent == strlen(config));
}

static void test_sharded_safetensors(void) {
    const char *fixture = "tests/fixtures/hf/qwen35moe";
    DIR *entries = opendir(fixture);
    REQUIRE(entries, "%s", fixture);
    for (struct dirent *entry; (entry = readdir(entries));) {
        if (entry->d_name[0] == '.') continue;
        size_t size;
        void *bytes = check_read_file(disk_join(fixture, entry->d_name, "").text, &size);
        if (bytes) publish_bytes(entry->d_name, bytes, size);
        free(bytes);
    }
    closedir(entries);

    char *path = hub_fetch("o/r", NULL, NULL, &error);
    REQUIRE(path, "%s", error.message);
    infer_model *model =
        infer_model_load(path, &(infer_model_options){.scope = INFER_LOAD_PLAN}, &error);
    EXPECT(model && infer_model_number(model, "general.file_type", 0) == 7); // Q8_0
    infer_model_free(model);
    EXPECT(access(disk_join(cache.text, "o/r/.source", "").text, F_OK) != 0);

    mock->state.n_requests = 0;
    char *again = hub_fetch("o/r:Q8_0", NULL, NULL, &error);
    EXPECT(again && strcmp(path, again) == 0 && mock->state.n_requests == 0);
    free(again);
    free(path);
}

// Runs the script of `make run`, and looks for `wanted` in all that it prints.
static bool make_run(const char *model, bool succeeds, const char *wanted) {
    disk_path log = disk_join(scratch.text, "log", "");
    setenv("MODEL", model, 1);
    setenv("LOG", log.text, 1);
    int status = system("sh tools/run.sh \"${BUILD:-build}/infer\" \"$MODEL\" >\"$LOG\" 2>&1");
    size_t size;
    char *output = check_read_file(log.text, &size);
    if (!output) return false;
    failure_set(&error, INFER_ERROR_SYSTEM, "status %d: %s", status, output);
    bool replied = memmem(output, size, "; reply: ", strlen("; reply: ")); // a reply may hold NULs
    bool ok = (status == 0) == succeeds && replied == succeeds && strstr(output, wanted);
    free(output);
    return ok;
}

static void test_make_run(void) {
    EXPECT(make_run("tests/fixtures/models/qwen35.gguf", true, "qwen35: "));
    EXPECT(make_run("no such.gguf", false, "no such.gguf: cannot open"));
    EXPECT(mock->state.n_requests == 0);
    mock->state.status = 403;
    EXPECT(make_run("", true, "cannot be downloaded, so the tiny models/bundled.gguf runs"));

    int port = 0, deaf = mock_bind(&port);
    set_endpoint(port);
    EXPECT(make_run("", true, "There is no network"));
    disk_path folder = disk_join(cache.text, "HuggingFaceTB/SmolLM2-135M-Instruct", "");
    disk_path cached = disk_join(folder.text, "converted-q8_0.gguf", "");
    EXPECT(disk_make_folders(folder.text, &error));
    scratch_write(cached.text, "damaged", strlen("damaged"));
    EXPECT(make_run("", false, "converted-q8_0.gguf: "));

    size_t size;
    void *bytes = check_read_file("tests/fixtures/models/qwen35.gguf", &size);
    scratch_write(cached.text, bytes, size);
    free(bytes);
    EXPECT(make_run("", true, "The model is ready"));
    close(deaf);
}

#define RUN_ON_MOCK(test) (obstacle ? check_skip(obstacle) : (reset(), test()), check_finish(#test))

int main(void) {
    scratch = scratch_make();
    cache = disk_join(scratch.text, "the cache", "");
    setenv("no_proxy", "*", 1);
    mock = mock_start();
    const char *obstacle = mock ? NULL : "a loopback server cannot start";
    if (system("command -v curl >/dev/null") != 0) obstacle = "curl is not installed";

    RUN(test_choice);
    RUN_ON_MOCK(test_cache);
    RUN_ON_MOCK(test_split_model);
    RUN_ON_MOCK(test_resuming);
    RUN_ON_MOCK(test_full_disks_and_kills);
    RUN_ON_MOCK(test_two_processes);
    RUN_ON_MOCK(test_token);
    RUN_ON_MOCK(test_bad_servers);
    RUN_ON_MOCK(test_bad_machines);
    RUN_ON_MOCK(test_unsupported_safetensors);
    RUN_ON_MOCK(test_sharded_safetensors);
    RUN_ON_MOCK(test_make_run);
    if (mock) mock_stop(mock);
    scratch_remove(scratch.text);
    return check_summary();
}
