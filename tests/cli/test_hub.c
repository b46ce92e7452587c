// test_hub.c: which file of a repository is fetched, which is refused, and what the cache keeps.
#include "hub/listing.h"
#include "hub_cases.h"

#include <dirent.h>
#include <unistd.h>

#define DFLASH FIXTURES "drafts/dflash.gguf"
#define MTP_HEAD "models/bundled-mtp.gguf"

static void test_order_of_names(void) {
    static const struct {
        const char *quant, *paths[5]; // the first path is the one to try first
    } cases[] = {
        {NULL, {"m-Q4_K_M.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf", "m-UD-Q4_K_M.gguf"}},
        {NULL, {"m-Q8_0.gguf", "m-F16.gguf", "mtp-m-Q4_K_M.gguf", "mmproj-Q4_0.gguf"}},
        {NULL, {"the-only-model.gguf", "imatrix.gguf", "m.safetensors"}},
        {NULL, {"a-long-name.gguf", "../m.gguf", "/m.gguf", "a/../m.gguf", "a\\m.gguf"}},
        {NULL, {"gpt-oss-MXFP4.gguf", "eagle3-gpt-oss-Q8_0.gguf", "m-Q8_0.gguf", "m-BF16.gguf"}},
        {"BF16", {"BF16/model-BF16.gguf", "MTP/m-BF16-MTP.gguf", "dspark-BF16.gguf"}},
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

static int publish_variant(const char *path, const char *edits) {
    infer_bytes variant = variant_of("llama", edits);
    int index = publish_bytes(path, variant.data, variant.size);
    free((void *)variant.data);
    return index;
}

// The entry of a tensor from its rank on: the rank, as many dimensions, and its weight type.
static char *find_entry(int index, const char *tensor) {
    char *name = memmem(mock->contents[index], mock->state.sizes[index], tensor, strlen(tensor));
    if (!name) abort();
    return name + strlen(tensor);
}

static void retype(int index, const char *tensor, uint32_t type) {
    char *entry = find_entry(index, tensor);
    memcpy(entry + sizeof(uint32_t) + (size_t)entry[0] * sizeof(uint64_t), &type, sizeof type);
    list_hash(index);
}

static void reshape(int index, const char *tensor, const uint64_t *dimensions) {
    char *entry = find_entry(index, tensor);
    memcpy(entry + sizeof(uint32_t), dimensions, (size_t)entry[0] * sizeof *dimensions);
    list_hash(index);
}

static void test_headers_decide(void) {
    static const struct {
        const char *spec, *model, *other; // the other has the better name
        const char *source, *edits;       // of the other: a file, or changes to the model
    } cases[] = {
        {"o/r", "m-Q8_0.gguf", "m-Q4_K_M.gguf", DFLASH, NULL},
        {"o/r", "m-Q8_0.gguf", "m-Q4_K_M.gguf", MTP_HEAD, NULL},
        {"o/r", "m-MXFP4.gguf", "m-Q4_0.gguf", NULL, "general.architecture=eagle3"},
        {"o/r:F16", "model-F16.gguf", "v-F16.gguf", NULL, "general.architecture=clip"},
        {"o/r", "m-Q8_0.gguf", "m-Q4_0.gguf", FIXTURES "heldout.txt", NULL},
        {"o/r", "mtp-tuned-Q8_0.gguf", "m-Q4_K_M.gguf", DFLASH, NULL},
        {"o/r", "m-UD-TQ1_0.gguf", "m-Q4_K_M.gguf", NULL, "tokenizer.ggml.pre=unheard-of"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        reset();
        int model = publish_file(cases[i].model, FIXTURES "models/qwen3moe-mixed.gguf");
        if (cases[i].source)
            publish_file(cases[i].other, cases[i].source);
        else
            publish_variant(cases[i].other, cases[i].edits);
        CHECK(fetches(cases[i].spec, model) && mock->state.n_downloads == 1, "case %zu: %s", i,
              hub_error.message);
    }
}

static bool refuses_early(const char *spec, const char *message) {
    return refuses(spec, message) && mock->state.n_downloads == 0 && access(cache.text, F_OK) != 0;
}

static void test_refusals(void) {
    static const struct {
        const char *edits;
        uint32_t type; // if not 0, of one matrix
        const char *message;
    } cases[] = {
        {"general.architecture=mamba", 0, "m-Q8_0.gguf: architecture 'mamba' is not one of"},
        {"tokenizer.ggml.pre=unheard-of", 0, "unheard-of"},
        {".block_count=9", 0, "is missing"},
        {"", 35, "weight type 35 (TQ2_0)"},
        {"", 64, "weight type 64 (unknown)"},
        {"", 144, "weight type 144 (only for ik_llama.cpp)"},
        {"", 157, "weight type 157 (only for ik_llama.cpp)"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        reset();
        int index = publish_variant("m-Q8_0.gguf", cases[i].edits);
        if (cases[i].type) retype(index, "blk.1.ffn_up.weight", cases[i].type);
        publish_file("m-DRAFT-Q8_0.gguf", FIXTURES "models/qwen3.gguf");
        CHECK(refuses_early("o/r", cases[i].message), "%s: %s", cases[i].message,
              hub_error.message);
        CHECK(mock->state.header_bytes_sent == HEADER_READ_BYTES, "%s", cases[i].message);
    }

    reset();
    publish("m-Q8_0.gguf");
    publish_file("dflash-m-Q4_0.gguf", DFLASH);
    EXPECT(refuses_early("o/r:Q4_0", "no Q4_0; there are: Q8_0"));

    reset();
    retype(publish_split_model("m") + 2, "_exps.weight", 157);
    EXPECT(refuses_early("o/r", "ik_llama.cpp"));
}

// Puts a long key before the others, or after general.architecture.
static int publish_long_header(const char *edits, size_t n_bytes, bool is_first) {
    int index = publish_variant("m.gguf", edits);
    uint8_t *bytes = (uint8_t *)mock->contents[index];
    size_t *size = &mock->state.sizes[index], at = VARIANT_HEADER + (is_first ? 0 : VARIANT_ROOM);
    memmove(bytes + at + n_bytes, bytes + at, *size - at);
    uint8_t *length = variant_put(variant_put_text(bytes + at, "long"), VARIANT_STRING, 4);
    variant_put(length, (uint64_t)(bytes + at + n_bytes - length - 8), 8);
    bytes[VARIANT_KEY_COUNT]++;
    *size += n_bytes;
    list_hash(index);
    return index;
}

static void test_long_headers(void) {
    // The first read ends in the long key, in the vocabulary and in the tensor table.
    static const size_t lengths[] = {300000, 61440, 57856};
    for (size_t i = 0; i < LENGTH_OF(lengths); i++) {
        reset();
        CHECK(fetches("o/r", publish_long_header("", lengths[i], true)), "%zu: %s", lengths[i],
              hub_error.message);
    }
    reset();
    publish_long_header("general.architecture=mamba", 1 << 18, false);
    EXPECT(refuses_early("o/r", "'mamba'") && mock->state.header_bytes_sent == HEADER_READ_BYTES);
}

// Only the disk limits the size of a model, since workers may have the memory for it.
static void test_huge_model(void) {
    enum { WIDTH = 32, EXPERT_WIDTH = 1 << 20, N_EXPERTS = 1024 }; // 384 GiB of floats
    infer_bytes model =
        variant_of("qwen3moe", ".expert_count=1024 .expert_feed_forward_length=1048576");
    int index = publish_bytes("m.gguf", model.data, model.size);
    free((void *)model.data);
    reshape(index, "ffn_gate_inp.weight", (uint64_t[]){WIDTH, N_EXPERTS});
    reshape(index, "ffn_gate_exps.weight", (uint64_t[]){WIDTH, EXPERT_WIDTH, N_EXPERTS});
    reshape(index, "ffn_up_exps.weight", (uint64_t[]){WIDTH, EXPERT_WIDTH, N_EXPERTS});
    reshape(index, "ffn_down_exps.weight", (uint64_t[]){EXPERT_WIDTH, WIDTH, N_EXPERTS});
    mock->state.listed_size = mock->state.served_size = 1ULL << 46;
    EXPECT(refuses("o/r", "not enough disk space"));
}

static void test_cache(void) {
    int small = publish("m-Q5_0.gguf"), large = publish("m-Q8_0.gguf");
    int spaced = publish("my model-Q4_0.gguf");
    EXPECT(fetches("o/r:q5_0", small));
    EXPECT(fetches("o/r", spaced));
    EXPECT(refuses("o/r:Q4_K", "no Q4_K; there are: Q5_0, Q8_0, Q4_0"));
    int tiny = publish("m-UD-Q2_K_XL.gguf");
    EXPECT(fetches("o/r:Q2_K_XL", tiny));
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

static void test_cached_drafters(void) {
    static const struct {
        const char *spec, *name, *source;
        bool is_default;
    } cases[] = {
        {"o/r", "eagle3-m-Q8_0.gguf", DFLASH, true},
        {"o/r", "dflash-m-Q4_K_M.gguf", DFLASH, false},
        {"o/r:BF16", "MTP-m-BF16-MTP.gguf", MTP_HEAD, false},
        {"o/r:BF16", "h-BF16.gguf", MTP_HEAD, true},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        reset();
        int model = publish("model-BF16.gguf"),
            other = publish_file(cases[i].name, cases[i].source);
        EXPECT(disk_make_folders(cached("").text, &hub_error));
        scratch_write(cached(cases[i].name).text, mock->contents[other], mock->state.sizes[other]);
        if (cases[i].is_default)
            scratch_write(cached(".default").text, cases[i].name, strlen(cases[i].name));
        mock->state.status = 404;
        CHECK(refuses(cases[i].spec, cases[i].name), "%s: %s", cases[i].name, hub_error.message);
        mock->state.status = 0;
        CHECK(fetches(cases[i].spec, model), "%s: %s", cases[i].name, hub_error.message);
        mock->state.n_requests = 0;
        CHECK(fetches(cases[i].spec, model) && mock->state.n_requests == 0, "%s", cases[i].name);
    }
}

static void test_split_model(void) {
    int first = publish_split_model("Q8_0/m");
    const size_t *sizes = mock->state.sizes;
    mock->state.n_files--;
    EXPECT(refuses("o/r", "m-00003-of-00003.gguf is missing"));
    mock->state.n_files++;
    mock->state.budget = sizes[first] + 10;
    EXPECT(refuses("o/r:Q8_0", "lost the connection"));
    mock->state.budget = 0;
    EXPECT(fetches("o/r:Q8_0", first));
    EXPECT(holds(cached("Q8_0-m-00002-of-00003.gguf").text, first + 1));
    EXPECT(mock->state.bytes_sent == sizes[0] + sizes[1] + sizes[2]);
}

static void publish_folder(const char *folder) {
    DIR *entries = opendir(folder);
    REQUIRE(entries, "%s", folder);
    for (struct dirent *entry; (entry = readdir(entries));)
        if (entry->d_name[0] != '.')
            publish_file(entry->d_name, disk_join(folder, entry->d_name, "").text);
    closedir(entries);
}

static void test_unsupported_safetensors(void) {
    static const char config[] = "{\"model_type\": \"mamba\"}";
    publish("model.safetensors");
    publish_bytes("config.json", config, strlen(config));
    EXPECT(refuses("o/r:Q3_K_M", "can become bf16"));
    EXPECT(refuses("o/r", "architecture mamba") && mock->state.bytes_sent == strlen(config));

    reset();
    publish_folder(FIXTURES "drafts/dflash-causal");
    EXPECT(refuses("o/r", "DFlash drafter") && mock->state.n_downloads == 1);
}

static void test_sharded_safetensors(void) {
    publish_folder(FIXTURES "hf/qwen35moe");
    publish_file("head-Q8_0.gguf", MTP_HEAD);
    int shard = 0;
    while (!string_ends(mock->state.paths[shard], ".safetensors")) shard++;
    char *last_byte = &mock->contents[shard][mock->state.sizes[shard] - 1];
    *last_byte ^= 1;
    EXPECT(refuses("o/r", "SHA-256"));
    *last_byte ^= 1;

    char *path = hub_fetch(&(hub_request){.spec = "o/r"}, &hub_error);
    REQUIRE(path, "%s", hub_error.message);
    infer_model *model =
        infer_model_load(path, &(infer_model_options){.scope = INFER_LOAD_PLAN}, &hub_error);
    EXPECT(model && infer_model_number(model, "general.file_type", 0) == 7); // Q8_0
    infer_model_free(model);
    EXPECT(access(disk_join(cache.text, "o/r/.source", "").text, F_OK) != 0);

    hub_name origin;
    EXPECT(hub_find_origin(path, &origin) && strcmp(origin.text, "o/r") == 0);
    EXPECT(!hub_find_origin(cached(".lock").text, &origin));

    mock->state.n_requests = 0;
    char *again = hub_fetch(&(hub_request){.spec = "o/r:Q8_0"}, &hub_error);
    EXPECT(again && strcmp(path, again) == 0 && mock->state.n_requests == 0);
    free(again);
    free(path);

    path = hub_fetch(&(hub_request){.spec = "o/r:Q4_K_M"}, &hub_error);
    REQUIRE(path, "%s", hub_error.message);
    model = infer_model_load(path, &(infer_model_options){.scope = INFER_LOAD_PLAN}, &hub_error);
    EXPECT(model && infer_model_number(model, "general.file_type", 0) == 15);
    infer_model_free(model);
    free(path);
}

// Without the file in its subfolder, this model would get the mean.
static void test_pooling(void) {
    static const char *const names[] = {"config.json",           "model.safetensors",
                                        "tokenizer.json",        "modules.json",
                                        "1_Pooling/config.json", "sentence_bert_config.json"};
    for (size_t i = 0; i < LENGTH_OF(names); i++)
        publish_file(names[i], disk_join(FIXTURES "embed/bert-cls", names[i], "").text);
    char *path = hub_fetch(&(hub_request){.spec = "o/r"}, &hub_error);
    REQUIRE(path, "%s", hub_error.message);
    infer_model *model = model_open(path, (infer_model_options){.scope = INFER_LOAD_PLAN});
    const infer_model_info *info = infer_model_describe(model);
    EXPECT(strcmp(info->pooling, "cls") == 0 && info->n_ctx == 150);
    EXPECT(access(disk_join(cache.text, "o/r/.source", "").text, F_OK) != 0);
    infer_model_free(model);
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
    failure_set(&hub_error, INFER_ERROR_SYSTEM, "status %d: %s", status, output);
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
    EXPECT(disk_make_folders(folder.text, &hub_error));
    scratch_write(cached.text, "damaged", strlen("damaged"));
    EXPECT(make_run("", false, "converted-q8_0.gguf: "));

    size_t size;
    void *bytes = check_read_file("tests/fixtures/models/qwen35.gguf", &size);
    scratch_write(cached.text, bytes, size);
    free(bytes);
    EXPECT(make_run("", true, "The model is ready"));
    close(deaf);
}

int main(void) {
    hub_cases_begin();
    RUN(test_order_of_names);
    RUN_ON_MOCK(test_headers_decide);
    RUN_ON_MOCK(test_refusals);
    RUN_ON_MOCK(test_long_headers);
    RUN_ON_MOCK(test_huge_model);
    RUN_ON_MOCK(test_cache);
    RUN_ON_MOCK(test_cached_drafters);
    RUN_ON_MOCK(test_split_model);
    RUN_ON_MOCK(test_unsupported_safetensors);
    RUN_ON_MOCK(test_sharded_safetensors);
    RUN_ON_MOCK(test_pooling);
    RUN_ON_MOCK(test_make_run);
    return hub_cases_end();
}
