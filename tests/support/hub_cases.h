// hub_cases.h: publishes files on the mock hub, and fetches them with the real curl.
#ifndef HUB_CASES_H
#define HUB_CASES_H

#include "hub/hub.h"
#include "mock_hub.h"
#include "scratch.h"
#include "variants.h"

#include <time.h>

enum { FILE_BYTES = 200000, HEADER_READ_BYTES = 1 << 16 };

static mock_hub *mock;
static disk_path scratch, cache;
static infer_error error;
static const char *obstacle; // why the mock cannot be used, or NULL
static double seconds_waited;

// In place of libc's, so that the waits between attempts are counted and take no time.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int nanosleep(const struct timespec *duration, struct timespec *left) {
    (void)left;
    seconds_waited += (double)duration->tv_sec + (double)duration->tv_nsec / 1e9;
    return 0;
}

CHECK_HELPER void set_endpoint(int port) {
    char url[64];
    snprintf(url, sizeof url, "http://127.0.0.1:%d/", port);
    setenv("HF_ENDPOINT", url, 1);
}

CHECK_HELPER void reset(void) {
    memset(&mock->state, 0, sizeof mock->state);
    scratch_remove(cache.text);
    set_endpoint(mock->ports[MOCK_SITE]);
    setenv("INFER_CACHE", cache.text, 1);
    unsetenv("HF_TOKEN");
    seconds_waited = 0;
}

CHECK_HELPER disk_path cached(const char *name) { return disk_join(cache.text, "o/r/", name); }

// Lists the file with the hash that it has now.
CHECK_HELPER void list_hash(int index) {
    sha256_stream hash = sha256_start();
    sha256_add(&hash, mock->contents[index], mock->state.sizes[index]);
    sha256_finish(hash, mock->state.hashes[index]);
}

CHECK_HELPER int publish_bytes(const char *path, const void *bytes, size_t size) {
    int index = mock->state.n_files++;
    if (index >= MOCK_FILES || size >= MOCK_FILE_BYTES) abort();
    snprintf(mock->state.paths[index], sizeof *mock->state.paths, "%s", path);
    memcpy(mock->contents[index], bytes, size);
    mock->state.sizes[index] = size;
    list_hash(index);
    return index;
}

CHECK_HELPER int publish_file(const char *path, const char *source) {
    size_t size = 0;
    void *bytes = check_read_file(source, &size);
    if (!bytes) abort();
    int index = publish_bytes(path, bytes, size);
    free(bytes);
    return index;
}

// A model of FILE_BYTES that ends in bytes of its own. Its rope_freqs must not be taken for zeros.
CHECK_HELPER int publish(const char *path) {
    int index = publish_file(path, DENSE_MODEL);
    uint64_t seed = (uint64_t)index;
    while (mock->state.sizes[index] < FILE_BYTES)
        mock->contents[index][mock->state.sizes[index]++] = (char)check_random(&seed);
    list_hash(index);
    return index;
}

// Returns the index of the first of its three parts.
CHECK_HELPER int publish_split_model(const char *stem) {
    for (int part = 1; part <= 3; part++) {
        char path[64], source[64];
        snprintf(path, sizeof path, "%s-%05d-of-00003.gguf", stem, part);
        snprintf(source, sizeof source, FIXTURES "models/qwen35moe-%05d-of-00003.gguf", part);
        publish_file(path, source);
    }
    return mock->state.n_files - 3;
}

CHECK_HELPER bool holds(const char *path, int index) {
    return scratch_holds(path, mock->contents[index], mock->state.sizes[index]);
}

CHECK_HELPER bool fetches(const char *spec, int index) {
    char *path = hub_fetch(spec, NULL, NULL, &error);
    bool ok = holds(path, index);
    free(path);
    return ok;
}

CHECK_HELPER bool refuses(const char *spec, const char *message) {
    error = (infer_error){0};
    char *path = hub_fetch(spec, NULL, NULL, &error);
    bool ok = !path && strstr(error.message, message);
    free(path);
    return ok;
}

#define EXPECT(condition) CHECK(condition, "%s", error.message)

#define RUN_ON_MOCK(test) (obstacle ? check_skip(obstacle) : (reset(), test()), check_finish(#test))

CHECK_HELPER void hub_cases_begin(void) {
    scratch = scratch_make();
    cache = disk_join(scratch.text, "the cache", "");
    setenv("no_proxy", "*", 1);
    mock = mock_start();
    obstacle = mock ? NULL : "a loopback server cannot start";
    if (system("command -v curl >/dev/null") != 0) obstacle = "curl is not installed";
}

CHECK_HELPER int hub_cases_end(void) {
    if (mock) mock_stop(mock);
    scratch_remove(scratch.text);
    return check_summary();
}

#endif
