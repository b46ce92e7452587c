// The converter's readers under libFuzzer. The first byte of an input picks a file of a fixture
// folder, and the rest takes its place. JSON in place of safetensors is taken as the header alone.
#include "common/util.h"
#include "convert/convert.h"
#include "convert/safetensors.h"
#include "fuzz_corpus.h"
#include "models.h"

#include <unistd.h>

static struct mutated_file {
    const char *fixture, *name;
    disk_path folder, path;
    char *original;
    size_t size, data_start; // the latter is 0 unless it is safetensors
} files[] = {
    {.fixture = "llama-awkward", .name = SAFETENSORS_SINGLE},
    {.fixture = "llama-linear-rope", .name = SAFETENSORS_SINGLE},
    {.fixture = "qwen3moe", .name = SAFETENSORS_SINGLE},
    {.fixture = "qwen3next", .name = SAFETENSORS_SINGLE},
    {.fixture = "qwen35moe", .name = "model-00003-of-00003.safetensors"},
    {.fixture = "qwen35moe", .name = SAFETENSORS_INDEX},
    {.fixture = "qwen35moe", .name = "config.json"},
    {.fixture = "llama", .name = "config.json"},
    {.fixture = "llama-linear-rope", .name = "tokenizer.json"},
};
static disk_path scratch;

static void remove_scratch(void) { scratch_remove(scratch.text); }

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    scratch = scratch_make();
    atexit(remove_scratch);
    for (size_t i = 0; i < LENGTH_OF(files); i++) {
        struct mutated_file *p = &files[i];
        p->folder = disk_join(scratch.text, (char[]){(char)('a' + i), 0}, "");
        p->path = disk_join(p->folder.text, p->name, "");
        scratch_copy_files(disk_join(FIXTURES "hf", p->fixture, "").text, p->folder.text);
        p->original = check_read_file(p->path.text, &p->size);
        uint64_t start = 0, size = p->size;
        if (string_ends(p->name, ".safetensors")) {
            start = sizeof size;
            memcpy(&size, p->original, sizeof size);
            p->data_start = start + size;
        }
        buffer seed = {0};
        buffer_add(&seed, &(uint8_t){(uint8_t)i}, 1);
        buffer_add(&seed, p->original + start, size);
        corpus_add(*argc, *argv, i, seed.data, seed.size);
        buffer_free(&seed);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    const struct mutated_file *p = &files[data[0] % LENGTH_OF(files)];
    bool is_header = p->data_start && data[1] == '{';
    buffer file = {0};
    if (is_header) buffer_add(&file, &(uint64_t){size - 1}, sizeof(uint64_t));
    buffer_add(&file, data + 1, size - 1);
    if (is_header) buffer_add(&file, p->original + p->data_start, p->size - p->data_start);
    unlink(p->path.text); // to truncate it would wait for the disk
    scratch_write(p->path.text, file.data, file.size);
    buffer_free(&file);

    infer_error error = {0};
    disk_path out = disk_join(scratch.text, "out.gguf", "");
    bool ok =
        convert_model(p->folder.text, out.text,
                      &(convert_options){.type = size % 2 ? "q8_0" : NULL, .n_threads = 1}, &error);
    if (ok == (error.code != INFER_OK) || ok != (unlink(out.text) == 0)) abort();
    return 0;
}
