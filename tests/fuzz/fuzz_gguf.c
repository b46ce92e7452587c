// The GGUF reader under libFuzzer, and all that trusts it. An input is a header: it is read as it
// is, then with made-up weights after it, so that changes are not spent on those. What loads is
// run.
#include "fuzz_corpus.h"
#include "model/gguf.h"
#include "models.h"

enum { WEIGHT_BYTES = 700 << 10 }; // more than any fixture has

static uint8_t weights[WEIGHT_BYTES];
static int n_arguments;
static char **arguments;

static void add_header(const fixture *f) {
    static size_t n_seeds;
    arena a = {0};
    gguf g;
    size_t size = 0;
    void *bytes = check_read_file(f->path, &size);
    if (!gguf_open(&g, &(gguf_source){.path = f->path}, &a, NULL)) abort();
    for (int i = 0; i < g.n_tensors; i++)
        if (g.tensors[i].file == g.files) size = min_u64(size, g.tensors[i].offset);
    corpus_add(n_arguments, arguments, n_seeds++, bytes, size);
    CHECK(size > 0, "%s", f->path);
    gguf_close(&g);
    arena_free(&a);
    free(bytes);
}

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof weights; i++) // finite in every format
        weights[i] = (uint8_t)(0x30 + check_below(&seed, 16));
    n_arguments = *argc;
    arguments = *argv;
    fixtures_run("seed", add_header);
    return 0;
}

static void run(const void *data, size_t size, bool mapped) {
    const infer_model_options options = {.n_ctx = 16,
                                         .n_threads = 1,
                                         .isa = "scalar",
                                         .mmap = mapped,
                                         .memory_limit = 32 << 20,
                                         .device = "cpu",
                                         .numa = "numactl"};
    infer_error error = {0};
    infer_model *model = infer_model_load_memory(&(infer_bytes){data, size}, 1, &options, &error);
    if (!model == !error.code || (!model && !*error.message)) abort();
    if (!model) return;
    const infer_token tokens[] = {0, infer_model_describe(model)->n_vocab - 1};
    infer_session *session = infer_session_new(model, NULL, NULL);
    if (!session || !infer_session_append(session, tokens, COUNT_OF(tokens), NULL)) abort();
    infer_session_free(session);
    infer_model_free(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    run(data, size, false);
    uint8_t *whole = check_alloc(size + sizeof weights, 1);
    memcpy(whole, data, size);
    memcpy(whole + size, weights, sizeof weights);
    run(whole, size + sizeof weights, size % 2);
    free(whole);
    return 0;
}
