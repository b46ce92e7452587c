// test_caches.c: models that other programs have downloaded, saved tokens, -hff and --offline.
#include "hub_cases.h"

#include <sys/stat.h>
#include <unistd.h>

#define COMMIT "0123456789abcdef0123456789abcdef01234567"
#define HUB ".cache/huggingface/hub"
#define FLAT ".cache/llama.cpp/"
#define SNAPSHOT "/models--o--r/snapshots/" COMMIT "/"

static disk_path at_home(const char *folder, const char *name) {
    return disk_join(getenv("HOME"), folder, name);
}

static disk_path make_parents(disk_path path) {
    disk_path folder = path;
    *strrchr(folder.text, '/') = '\0';
    if (!disk_make_folders(folder.text, NULL)) abort();
    return path;
}

static void put_text(disk_path path, const char *contents) {
    scratch_write(make_parents(path).text, contents, strlen(contents));
}

static disk_path put_file(disk_path path, int index) {
    scratch_write(make_parents(path).text, mock->contents[index], mock->state.sizes[index]);
    return path;
}

static disk_path in_snapshot(const char *root, int index) {
    put_text(at_home(root, "/models--o--r/refs/main"), COMMIT);
    return disk_join(at_home(root, SNAPSHOT).text, mock->state.paths[index], "");
}

// Stores a published file as huggingface_hub does, and returns the path of its blob.
static disk_path put_blob(const char *root, int index) {
    const disk_path blobs = at_home(root, "/models--o--r/blobs");
    const disk_path blob = put_file(disk_join(blobs.text, mock->state.hashes[index], ""), index);
    if (symlink(blob.text, make_parents(in_snapshot(root, index)).text) != 0) abort();
    return blob;
}

static void damage(const char *path) {
    FILE *stream = fopen(path, "r+b");
    if (!stream || fseek(stream, -4, SEEK_END) != 0 || fputs("oops", stream) < 0 ||
        fclose(stream) != 0)
        abort();
}

static bool gets(hub_request request, int index) {
    char *path = hub_fetch(&request, &hub_error);
    bool ok = holds(path, index);
    free(path);
    return ok;
}

static bool is_refused(hub_request request, const char *message) {
    char *path = hub_fetch(&request, &hub_error);
    bool ok = !path && strstr(hub_error.message, message);
    free(path);
    return ok;
}

static const hub_request offline = {.spec = "o/r", .is_offline = true};

static void test_where_caches_are(void) {
    static const struct {
        const char *variable, *root; // the variable is set to the folder "x"
    } cases[] = {
        {"UNRELATED", HUB},    {"XDG_CACHE_HOME", "x/huggingface/hub"}, {"HF_HOME", "x/hub"},
        {"HF_HUB_CACHE", "x"}, {"HUGGINGFACE_HUB_CACHE", "x"},          {"LLAMA_CACHE", "x"},
        {"LLAMA_CACHE", HUB},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        reset();
        setenv(cases[i].variable, i % 2 ? at_home("x", "").text : "~/x", 1);
        int model = publish("m-Q4_K_M.gguf");
        put_blob(cases[i].root, model);
        CHECK(fetches("o/r", model) && mock->state.n_requests == 0, "%s", cases[i].variable);
    }
}

static void test_the_site_chooses_the_default(void) {
    int large = publish("m-Q8_0.gguf"), small = publish("m-Q4_0.gguf");
    put_blob(HUB, large);
    EXPECT(gets(offline, large) && fetches("o/r:Q8_0", large) && mock->state.n_requests == 0);
    mock->state.status = 503;
    EXPECT(fetches("o/r", large));
    mock->state.status = 0;

    // It is in an older snapshot, so only its hash finds it.
    const disk_path blob = put_blob(HUB, small);
    EXPECT(unlink(in_snapshot(HUB, small).text) == 0);
    EXPECT(fetches("o/r", small) && mock->state.n_downloads == 0);
    EXPECT(unlink(blob.text) == 0 && fetches("o/r", small) && mock->state.n_downloads == 1);
}

static void test_damage(void) {
    int model = publish("m-Q4_K_M.gguf");
    const disk_path blob = put_blob(HUB, model);
    damage(blob.text);
    struct stat before = {0}, after = {0};
    EXPECT(stat(blob.text, &before) == 0 && is_refused(offline, "SHA-256"));
    EXPECT(fetches("o/r", model) && mock->state.n_downloads == 1);
    EXPECT(stat(blob.text, &after) == 0 &&
           memcmp(&before.st_ctim, &after.st_ctim, sizeof after.st_ctim) == 0);

    reset();
    model = publish("m-Q4_K_M.gguf");
    put_blob(HUB, model);
    EXPECT(gets(offline, model) && truncate(blob.text, FILE_BYTES - 1) == 0);
    EXPECT(is_refused(offline, "SHA-256") && fetches("o/r", model));
}

static void test_copies_without_hashes(void) {
    int model = publish("m-Q4_K_M.gguf");
    const disk_path copy = put_file(in_snapshot(HUB, model), model);
    EXPECT(gets(offline, model) && mock->state.n_requests == 0);
    EXPECT(fetches("o/r", model) && mock->state.n_requests > 0 && mock->state.n_downloads == 0);
    scratch_remove(cache.text);
    damage(copy.text);
    EXPECT(fetches("o/r", model) && mock->state.n_downloads == 1 && !holds(copy.text, model));
}

static void test_parts(void) {
    int first = publish_split_model("Q8_0/m");
    put_blob(HUB, first);
    put_blob(HUB, first + 2);
    EXPECT(is_refused(offline, "m-00002-of-00003.gguf is missing"));
    EXPECT(fetches("o/r:Q8_0", first) && mock->state.bytes_sent == mock->state.sizes[first + 1]);
    scratch_remove(cache.text);
    put_blob(HUB, first + 1);
    mock->state.n_requests = 0;
    EXPECT(fetches("o/r:Q8_0", first) && mock->state.n_requests == 0);
}

static void put_manifest(int index) {
    char manifest[256];
    snprintf(manifest, sizeof manifest,
             "{\"ggufFile\": {\"rfilename\": \"%s\", \"lfs\": {\"sha256\": \"%s\"}}}",
             mock->state.paths[index], mock->state.hashes[index]);
    put_text(at_home(FLAT, "manifest=o=r=latest.json"), manifest);
}

static void test_older_llama_cpp(void) {
    int model = publish("m-Q4_K_M.gguf");
    put_file(at_home(FLAT, "o_r_v2_m-Q4_K_M.gguf"), model); // of another repository
    put_file(at_home(FLAT, "o_r_m-Q4_K_M.gguf.downloadInProgress"), model);
    put_manifest(model);
    EXPECT(is_refused(offline, "no cache has"));
    const disk_path copy = put_file(at_home(FLAT, "o_r_m-Q4_K_M.gguf"), model);
    damage(copy.text);
    EXPECT(is_refused(offline, "SHA-256"));
    put_file(copy, model);
    EXPECT(fetches("o/r", model) && mock->state.n_requests == 0);

    reset();
    int first = publish_split_model("Q8_0/m");
    put_manifest(first);
    put_file(at_home(FLAT, "o_r_Q8_0_m-00001-of-00003.gguf"), first);
    put_file(at_home(FLAT, "o_r_Q8_0_m-00002-of-00003.gguf"), first + 1);
    put_file(at_home(FLAT, "o_r_Q8_0_m-00003-of-00003.gguf"), first + 2);
    EXPECT(gets(offline, first) && fetches("o/r", first) && mock->state.n_downloads == 0);
}

// Converts, and leaves the result's hash in `digits`.
static bool converts(hub_request request, char digits[SHA256_DIGITS + 1]) {
    char *path = hub_fetch(&request, &hub_error);
    size_t size = 0;
    void *bytes = path ? check_read_file(path, &size) : NULL;
    sha256_stream hash = sha256_start();
    if (bytes) sha256_add(&hash, bytes, size);
    sha256_finish(hash, digits);
    free(bytes);
    free(path);
    scratch_remove(cache.text);
    return size > 0;
}

static void test_safetensors(void) {
    glob_t files = scratch_list(FIXTURES "hf/qwen35moe", "*");
    int shard = 0;
    for (size_t i = 0; i < files.gl_pathc; i++) {
        int index = publish_file(strrchr(files.gl_pathv[i], '/') + 1, files.gl_pathv[i]);
        if (string_ends(files.gl_pathv[i], ".safetensors")) shard = index;
    }
    globfree(&files);
    char downloaded[SHA256_DIGITS + 1], found[SHA256_DIGITS + 1];
    EXPECT(converts((hub_request){.spec = "o/r"}, downloaded));

    disk_path blob = {""};
    for (int i = 0; i < mock->state.n_files; i++) {
        const disk_path path = put_blob(HUB, i);
        if (i == shard) blob = path;
    }
    mock->state.n_downloads = 0;
    EXPECT(converts((hub_request){.spec = "o/r"}, found) && strcmp(found, downloaded) == 0);
    EXPECT(converts(offline, found) && strcmp(found, downloaded) == 0);
    EXPECT(mock->state.n_downloads == 0 && holds(blob.text, shard));

    const disk_path tree = at_home(HUB, "/models--o--r/trees/" COMMIT ".json");
    put_text(tree, "{\"files\": {\"chat_template.jinja\": {}, \"generation_config.json\": {}}}");
    unlink(at_home(HUB, SNAPSHOT "generation_config.json").text);
    EXPECT(is_refused(offline, "generation_config.json is not on disk"));
    EXPECT(unlink(tree.text) == 0);
    damage(blob.text);
    EXPECT(is_refused(offline, mock->state.paths[shard]));
    EXPECT(converts((hub_request){.spec = "o/r"}, found) && strcmp(found, downloaded) == 0);
    EXPECT(mock->state.n_downloads == 1);
}

static bool sends_token(const char *given) {
    scratch_remove(cache.text);
    mock->state.n_tokens[MOCK_SITE] = 0;
    EXPECT(gets((hub_request){.spec = "o/r", .token = given}, 0) &&
           !mock->state.n_tokens[MOCK_STORE]);
    return mock->state.n_tokens[MOCK_SITE] > 0;
}

static void test_tokens(void) {
    publish("m.gguf");
    const disk_path saved = at_home(".cache/huggingface/token", "");
    put_text(saved, "\xef\xbb\xbf" MOCK_TOKEN "\r\n");
    EXPECT(sends_token(NULL));
    setenv("HF_TOKEN", "another", 1);
    EXPECT(!sends_token(NULL) && sends_token(MOCK_TOKEN));
    unsetenv("HF_TOKEN");
    setenv("HF_HOME", "~/x", 1);
    EXPECT(!sends_token(NULL));
    setenv("HF_TOKEN_PATH", saved.text, 1);
    EXPECT(sends_token(NULL));
    mock->state.status = 401;
    EXPECT(refuses("o/r:Q8_0", saved.text) && !strstr(hub_error.message, MOCK_TOKEN));
    mock->state.status = 0;
    setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", 1);
    EXPECT(!sends_token(NULL));
}

static void test_named_files(void) {
    int usual = publish("m-Q4_K_M.gguf"), draft = publish("small/draft-IQ4_K.gguf");
    int first = publish_split_model("Q8_0/m");
    const hub_request named = {.spec = "o/r:Q4_K_M", .file = "small/draft-IQ4_K.gguf"};
    EXPECT(refuses("o/r:IQ4_K", "no IQ4_K") && gets(named, draft) && fetches("o/r", usual));
    EXPECT(gets((hub_request){.spec = "o/r", .file = "Q8_0/m-00002-of-00003.gguf"}, first));
    EXPECT(is_refused((hub_request){.spec = "o/r", .file = "m.gguf"}, "no file m.gguf"));
    EXPECT(
        is_refused((hub_request){.spec = "o/r", .file = "config.json"}, "not the name of a GGUF"));
    mock->state.n_requests = 0;
    EXPECT(gets(named, draft) && mock->state.n_requests == 0);
}

static void test_names_that_spare_requests(void) {
    publish("m-IQ2_KL.gguf");
    publish_file("m-Compact.gguf", FIXTURES "heldout.txt");
    publish("m-I-Compact.gguf");
    EXPECT(refuses("o/r:IQ2_KL", "ik_llama.cpp") && mock->state.header_bytes_sent == 0);
    EXPECT(refuses("o/r:Compact", "there are also") && mock->state.n_downloads == 0);
}

static void test_offline(void) {
    int model = publish("m-Q8_0.gguf");
    EXPECT(is_refused(offline, "--offline"));
    setenv("HF_HUB_OFFLINE", "TRUE", 1);
    EXPECT(refuses("o/r", "HF_HUB_OFFLINE") && mock->state.n_requests == 0);
    setenv("HF_HUB_OFFLINE", "0", 1);
    EXPECT(fetches("o/r:Q8_0", model) && gets(offline, model));
}

int main(void) {
    hub_cases_begin();
    RUN_ON_MOCK(test_where_caches_are);
    RUN_ON_MOCK(test_the_site_chooses_the_default);
    RUN_ON_MOCK(test_damage);
    RUN_ON_MOCK(test_copies_without_hashes);
    RUN_ON_MOCK(test_parts);
    RUN_ON_MOCK(test_older_llama_cpp);
    RUN_ON_MOCK(test_safetensors);
    RUN_ON_MOCK(test_tokens);
    RUN_ON_MOCK(test_named_files);
    RUN_ON_MOCK(test_names_that_spare_requests);
    RUN_ON_MOCK(test_offline);
    return hub_cases_end();
}
