#include "hub_cases.h"

#include <time.h>

mock_hub *mock;
disk_path scratch, cache;
infer_error hub_error;
const char *obstacle;
double seconds_waited;

// Tests link with --wrap=nanosleep, so that the waits between attempts are counted and take no
// time.
int count_sleep(const struct timespec *duration, struct timespec *left) __asm__("__wrap_nanosleep");

int count_sleep(const struct timespec *duration, struct timespec *left) {
    (void)left;
    seconds_waited += (double)duration->tv_sec + (double)duration->tv_nsec / 1e9;
    return 0;
}

void set_endpoint(int port) {
    char url[64];
    snprintf(url, sizeof url, "http://127.0.0.1:%d/", port);
    setenv("HF_ENDPOINT", url, 1);
}

// The caches and the token of whoever runs the tests are left out.
void reset(void) {
    static const char *const variables[] = {"HF_TOKEN",       "HUGGING_FACE_HUB_TOKEN",
                                            "HF_TOKEN_PATH",  "HF_HUB_DISABLE_IMPLICIT_TOKEN",
                                            "HF_HUB_OFFLINE", "HF_HOME",
                                            "HF_HUB_CACHE",   "HUGGINGFACE_HUB_CACHE",
                                            "LLAMA_CACHE",    "XDG_CACHE_HOME"};
    memset(&mock->state, 0, sizeof mock->state);
    scratch_remove(cache.text);
    set_endpoint(mock->ports[MOCK_SITE]);
    setenv("INFER_CACHE", cache.text, 1);
    for (size_t i = 0; i < LENGTH_OF(variables); i++) unsetenv(variables[i]);
    const disk_path home = disk_join(scratch.text, "home", "");
    scratch_remove(home.text);
    setenv("HOME", home.text, 1);
    seconds_waited = 0;
}

disk_path cached(const char *name) { return disk_join(cache.text, "o/r/", name); }

void list_hash(int index) {
    sha256_stream hash = sha256_start();
    sha256_add(&hash, mock->contents[index], mock->state.sizes[index]);
    sha256_finish(hash, mock->state.hashes[index]);
}

int publish_bytes(const char *path, const void *bytes, size_t size) {
    int index = mock->state.n_files++;
    if (index >= MOCK_FILES || size >= MOCK_FILE_BYTES) abort();
    snprintf(mock->state.paths[index], sizeof *mock->state.paths, "%s", path);
    memcpy(mock->contents[index], bytes, size);
    mock->state.sizes[index] = size;
    list_hash(index);
    return index;
}

int publish_file(const char *path, const char *source) {
    size_t size = 0;
    void *bytes = check_read_file(source, &size);
    if (!bytes) abort();
    int index = publish_bytes(path, bytes, size);
    free(bytes);
    return index;
}

int publish(const char *path) {
    int index = publish_file(path, DENSE_MODEL);
    uint64_t seed = (uint64_t)index;
    while (mock->state.sizes[index] < FILE_BYTES)
        mock->contents[index][mock->state.sizes[index]++] = (char)check_random(&seed);
    list_hash(index);
    return index;
}

int publish_split_model(const char *stem) {
    for (int part = 1; part <= 3; part++) {
        char path[64], source[64];
        snprintf(path, sizeof path, "%s-%05d-of-00003.gguf", stem, part);
        snprintf(source, sizeof source, FIXTURES "models/qwen35moe-%05d-of-00003.gguf", part);
        publish_file(path, source);
    }
    return mock->state.n_files - 3;
}

bool holds(const char *path, int index) {
    return scratch_holds(path, mock->contents[index], mock->state.sizes[index]);
}

bool fetches(const char *spec, int index) {
    char *path = hub_fetch(&(hub_request){.spec = spec}, &hub_error);
    bool ok = holds(path, index);
    free(path);
    return ok;
}

bool refuses(const char *spec, const char *message) {
    hub_error = (infer_error){0};
    char *path = hub_fetch(&(hub_request){.spec = spec}, &hub_error);
    bool ok = !path && strstr(hub_error.message, message);
    free(path);
    return ok;
}

void hub_cases_begin(void) {
    scratch = scratch_make();
    cache = disk_join(scratch.text, "the cache", "");
    setenv("no_proxy", "*", 1);
    mock = mock_start();
    obstacle = mock ? NULL : "a loopback server cannot start";
    if (system("command -v curl >/dev/null") != 0) obstacle = "curl is not installed";
}

int hub_cases_end(void) {
    if (mock) mock_stop(mock);
    scratch_remove(scratch.text);
    return check_summary();
}
