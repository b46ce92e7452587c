// GGUF files on disk: damaged ones are refused with the cause, and unusual valid ones give the
// logits of the ordinary file. test_loading.c has truncated files and random damage.
#include "scratch.h"
#include "variants.h"

#include <unistd.h>

enum { VERSION_OFFSET = 4 };

static const infer_token prompt[] = {3, 1, 4, 1, 5, 9, 2, 6};
static disk_path folder, path;

static void write_and_free(infer_bytes model) {
    scratch_write(path.text, model.data, model.size);
    free((void *)model.data);
}

static void expect_refusal(const char *file_path, const char *message) {
    infer_error error = {0};
    infer_model *model = infer_model_load(file_path, &(infer_model_options){.n_ctx = 8}, &error);
    CHECK(!model && strstr(error.message, message), "%s: %s", message, error.message);
    infer_model_free(model);
}

static void expect_same_logits(const char *name, const char *file_path, const char *reference) {
    infer_model *expected = model_open(reference, (infer_model_options){.n_threads = 1});
    infer_model *model = model_open(file_path, (infer_model_options){.n_threads = 1});
    infer_session *session = model_session(model);
    CHECK(infer_session_append(session, prompt, COUNT_OF(prompt), NULL), "%s", name);
    CHECK(model_agrees(expected, session), "%s", name);
    infer_session_free(session);
    infer_model_free(model);
    infer_model_free(expected);
}

// ---- Damaged files

static void test_other_kinds_of_file(void) {
    static const struct {
        char bytes[64];
        size_t size;
        const char *message;
    } cases[] = {
        {"", 0, "empty"},
        {"<html>Not Found</html>", 22, "a web page"},
        {"version https://git-lfs.github.com/spec/v1\n", 43, "Git LFS"},
        {"\x08\0\0\0\0\0\0\0{\"a\":{}}", 16, "safetensors"},
        {"PK\3\4", 64, "not a GGUF file"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        scratch_write(path.text, cases[i].bytes, cases[i].size);
        expect_refusal(path.text, cases[i].message);
    }
}

static void test_bad_header_fields(void) {
    static const struct {
        size_t offset, size;
        uint64_t value;
        const char *message;
    } cases[] = {
        {VERSION_OFFSET, 4, 1, "version 1"},
        {VERSION_OFFSET, 4, 4, "version 4"},
        {VERSION_OFFSET, 4, 3 << 24, "big-endian"},
        {VARIANT_TENSOR_COUNT, 8, UINT64_MAX, "the limit is"},
        {VARIANT_KEY_COUNT, 8, 1ULL << 32, "the limit is"},
        {VARIANT_HEADER, 8, 1ULL << 40, "cut short or damaged"}, // the length of the first key
        {VARIANT_HEADER, 8, UINT64_MAX, "cut short or damaged"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_bytes model = variant_of("llama", "");
        variant_put((uint8_t *)model.data + cases[i].offset, cases[i].value, cases[i].size);
        write_and_free(model);
        expect_refusal(path.text, cases[i].message);
    }
}

static void test_bad_keys(void) {
    static const struct {
        const char *edits, *message;
    } cases[] = {
        {"general.alignment=0", "alignment"},
        {"general.alignment=24", "power of two"},
        {"general.architecture=7", "general.architecture"},
        {"general.architecture=unheard", "unheard"},
        {".block_count=0", "block_count"},
        {".block_count=4000000000", "block_count"},
        {".block_count=two", "block_count"},
        {".embedding_length=0", "embedding_length"},
        {".attention.head_count=0", "head_count"},
        {".attention.head_count_kv=3", "head"},
        {"tokenizer.ggml.eos_token_id=301", "eos_token_id"},
        {"tokenizer.ggml.tokens=7", "tokenizer.ggml.tokens"},
        {"twice=1 twice=1", "appears twice"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_and_free(variant_of("llama", cases[i].edits));
        expect_refusal(path.text, cases[i].message);
    }
}

static void test_bad_tensor_entries(void) {
    static const char name[] = "blk.0.attn_k.weight"; // 64 rows of 256 weights, in Q5_0
    enum { RANK = 0, COLUMNS = 4, ROWS = 12, TYPE = 20, OFFSET = 24 }; // the fields after the name
    static const struct {
        size_t field, size;
        uint64_t value;
        const char *message;
    } cases[] = {
        {RANK, 4, 5, "5 dimensions"},
        {COLUMNS, 8, 250, "not whole"},
        {COLUMNS, 8, 128, name},
        {ROWS, 8, 0, name},
        {ROWS, 8, 1ULL << 62, "impossible"},
        {TYPE, 4, 4, name}, // a format that GGUF has withdrawn
        {TYPE, 4, 1000, name},
        {OFFSET, 8, 1, "offset"},
        {OFFSET, 8, 1 << 30, "cut short or damaged"},
        {OFFSET, 8, UINT64_MAX - 31, "offset"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_bytes model = variant_of("llama-mixed", "");
        uint8_t *entry = memmem(model.data, model.size, name, strlen(name));
        variant_put(entry + strlen(name) + cases[i].field, cases[i].value, cases[i].size);
        write_and_free(model);
        expect_refusal(path.text, cases[i].message);
    }
}

// A tensor of blocks of 128 has 34 bytes where ours has 36, so the next one starts early.
static void test_early_bonsai(void) {
    static const char name[] = "token_embd.weight"; // 301 rows of 64 weights, in Q2_0
    enum { ROWS = 12 };
    infer_bytes model = variant_of("llama-nvfp4", "");
    uint8_t *entry = memmem(model.data, model.size, name, strlen(name));
    variant_put(entry + strlen(name) + ROWS, 301 * 36 / 34, 8);
    write_and_free(model);
    expect_refusal(path.text, "token_embd.weight is too short for Q2_0's blocks of 64");
}

static void test_two_tensors_with_one_name(void) {
    infer_bytes model = variant_of("llama", "");
    char *name = memmem(model.data, model.size, "blk.1.attn_q.weight", 19);
    name[strlen("blk.")] = '0';
    write_and_free(model);
    expect_refusal(path.text, "blk.0.attn_q.weight appears twice");
}

// ---- Unusual files that are valid

static void test_version_2(void) {
    infer_bytes model = variant_of("llama", "");
    variant_put((uint8_t *)model.data + VERSION_OFFSET, 2, 4);
    write_and_free(model);
    expect_same_logits("version 2", path.text, DENSE_MODEL);
}

static void test_harmless_keys(void) {
    static const char *const cases[] = {
        "general.alignment=32", "other.text=words other.list={1,2} .unheard=0.5",
        "split.no=0 split.count=0", // as llama-gguf-split leaves a file that it has merged
        ".block_count=2",           // which puts this key before general.architecture
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_and_free(variant_of("llama", cases[i]));
        expect_same_logits(cases[i], path.text, DENSE_MODEL);
    }
}

static void test_trailing_bytes(void) {
    write_and_free(variant_of("llama", ""));
    REQUIRE(truncate(path.text, disk_file_size(path.text) + 1001) == 0, "a longer file");
    expect_same_logits("trailing bytes", path.text, DENSE_MODEL);
}

#ifdef __linux__
// Hugging Face's cache links each part's name to a file that is named by its hash.
static void test_parts_behind_links(void) {
    disk_path links[3], blobs[3];
    for (int i = 0; i < 3; i++) {
        char source[80], name[80];
        snprintf(source, sizeof source, FIXTURES "models/qwen35moe-%05d-of-00003.gguf", i + 1);
        snprintf(name, sizeof name, "größe 大-%05d-of-00003.gguf", i + 1);
        links[i] = disk_join(folder.text, name, "");
        snprintf(name, sizeof name, "blob%d", i);
        blobs[i] = disk_join(folder.text, name, "");
        size_t size = 0;
        void *bytes = check_read_file(source, &size);
        scratch_write(blobs[i].text, bytes, size);
        free(bytes);
        REQUIRE(symlink(name, links[i].text) == 0, "a link to %s", name);
    }
    expect_same_logits("links", links[0].text, SPLIT_MODEL);

    expect_refusal(links[1].text, "load the first");
    REQUIRE(truncate(blobs[1].text, disk_file_size(blobs[1].text) / 2) == 0, "a shorter part");
    expect_refusal(links[0].text, "cut short");
}
#endif

int main(void) {
    folder = scratch_make();
    path = disk_join(folder.text, "model.gguf", "");
    RUN(test_other_kinds_of_file);
    RUN(test_bad_header_fields);
    RUN(test_bad_keys);
    RUN(test_bad_tensor_entries);
    RUN(test_early_bonsai);
    RUN(test_two_tensors_with_one_name);
    RUN(test_version_2);
    RUN(test_harmless_keys);
    RUN(test_trailing_bytes);
    RUN_ON_LINUX(test_parts_behind_links, "symbolic links");
    scratch_remove(folder.text);
    return check_summary();
}
