// The table of n-gram embeddings stays in the model's file, on the first machine.
#include "scratch.h"
#include "variants.h"
#include "workers.h"

#include <unistd.h>

#define TABLE_MODEL FIXTURES "models/qwen4exp.gguf"
#define TABLE_NAME "per_layer_token_embd.weight"

enum { PADDED_BYTES = 16 << 20 };

static const infer_token prompt[] = {3, 1, 4, 1, 5, 9, 2, 6};
static disk_path folder, path;

// The fixture, with its table padded to many times the size of the other weights.
static infer_bytes pad_table(void) {
    const infer_bytes plain = variant_of("qwen4exp", "");
    arena a = {0};
    const gguf g = variant_tables(plain, &a);
    gguf_tensor *table = g.tensors + (gguf_find_tensor(&g, TABLE_NAME) - g.tensors);
    uint8_t *bytes = arena_alloc(&a, plain.size + PADDED_BYTES, 1, NULL);
    memcpy(bytes, plain.data, plain.size);
    memcpy(bytes + plain.size, bytes + table->offset, table->size);
    table->dims[1] = PADDED_BYTES / (table->size / table->dims[1]);
    table->offset = plain.size;
    table->size = PADDED_BYTES;
    const infer_bytes padded =
        variant_with_tensors((infer_bytes){bytes, plain.size}, g.tensors, g.n_tensors);
    arena_free(&a);
    free((void *)plain.data);
    return padded;
}

static void write_model(void) {
    const infer_bytes padded = pad_table();
    scratch_write(path.text, padded.data, padded.size);
    free((void *)padded.data);
}

static bool agrees_with_the_fixture(infer_model *model) {
    infer_model *reference = model_open(TABLE_MODEL, (infer_model_options){.n_threads = 1});
    infer_session *s = model_session(model);
    bool ok = infer_session_append(s, prompt, COUNT_OF(prompt), NULL) && model_agrees(reference, s);
    infer_session_free(s);
    infer_model_free(reference);
    return ok;
}

static void test_it_is_outside_the_budget(void) {
    infer_model *model = model_open(
        path.text,
        (infer_model_options){.n_threads = 1, .n_batch = 16, .memory_limit = PADDED_BYTES / 2});
    CHECK(agrees_with_the_fixture(model), "its logits");
    infer_model_free(model);
}

static void test_it_is_not_sent(void) {
    test_worker *w = worker_start((infer_worker_options){0});
    for (int by_tensors = 0; by_tensors < 2; by_tensors++) {
        relay *r = relay_start(w->address, 0);
        infer_model_options o = (by_tensors ? tensor_halves : halves)(r->listener.name);
        infer_error error = {0};
        CHECK(split_agrees(path.text, o, &error), "%s", error.message);
        CHECK(r->n_bytes[0] < PADDED_BYTES / 4, "%" PRIu64 " bytes were sent", r->n_bytes[0]);
        relay_stop(r);
    }
    worker_stop(w);
}

// Without mmap the caller may free its bytes, so the table is copied like any other weight.
static void test_a_model_in_memory(void) {
    for (int mapped = 0; mapped < 2; mapped++) {
        const infer_bytes bytes = pad_table();
        const infer_model_options o = {.n_ctx = 32, .mmap = mapped};
        infer_error error;
        infer_model *model = model_expect(infer_model_load_memory(&bytes, 1, &o, &error), &error);
        if (!mapped) memset((void *)bytes.data, 0, bytes.size);
        CHECK(agrees_with_the_fixture(model), "mmap %d", mapped);
        CHECK((model->info.weight_bytes > PADDED_BYTES) == !mapped, "the budget, mmap %d", mapped);
        infer_model_free(model);
        free((void *)bytes.data);
    }
}

// The table has no use for either, so they would be ignored.
static void test_a_scale_or_a_bias_is_refused(void) {
    static const char *const names[] = {"per_layer_token_embd.scale", "per_layer_token_embd.bias"};
    const infer_bytes plain = variant_of("qwen4exp", "");
    arena a = {0};
    const gguf g = variant_tables(plain, &a);
    gguf_tensor *tensors = arena_alloc(&a, (size_t)g.n_tensors + 1, sizeof *tensors, NULL);
    memcpy(tensors, g.tensors, (size_t)g.n_tensors * sizeof *tensors);
    for (int i = 0; i < COUNT_OF(names); i++) {
        const uint64_t n = i == 0 ? 1 : gguf_find_tensor(&g, TABLE_NAME)->dims[1];
        tensors[g.n_tensors] = (gguf_tensor){.name = text_of(names[i]),
                                             .format = format_find(FORMAT_F32),
                                             .dims = {n, 1, 1, 1},
                                             .size = n * sizeof(float)};
        const infer_bytes bytes = variant_with_tensors(plain, tensors, g.n_tensors + 1);
        infer_error error = {0};
        float *logits = variant_logits(bytes, (infer_model_options){0}, 1, &error);
        CHECK(!logits && strstr(error.message, "neither a scale nor a bias"), "%s: %s", names[i],
              error.message);
        free(logits);
        free((void *)bytes.data);
    }
    arena_free(&a);
    free((void *)plain.data);
}

static void test_a_file_that_changes(void) {
    static const char *const messages[] = {"load the model again", "shrank"};
    for (int is_cut = 0; is_cut < 2; is_cut++) {
        write_model();
        infer_model *model = model_open(path.text, (infer_model_options){0});
        infer_session *s = model_session(model);
        infer_error error = {0};
        CHECK(infer_session_append(s, prompt, 4, NULL), "before");
        CHECK((is_cut ? truncate(path.text, 100) : system_set_time(path.text, 1000000000)) == 0,
              "the change");
        for (int call = 0; call < 2; call++)
            CHECK(!infer_session_append(s, prompt + 4, 4, &error) &&
                      error.code == INFER_ERROR_SYSTEM && strstr(error.message, path.text) &&
                      strstr(error.message, messages[is_cut]),
                  "call %d: %s", call, error.message);
        infer_session_free(s);
        infer_model_free(model);
    }
}

static void test_a_file_that_is_deleted(void) {
    write_model();
    infer_model *model = model_open(path.text, (infer_model_options){0});
    CHECK(unlink(path.text) == 0 && agrees_with_the_fixture(model), "its logits");
    infer_model_free(model);
}

int main(void) {
    folder = scratch_make();
    path = disk_join(folder.text, "model", ".gguf");
    write_model();
    RUN(test_it_is_outside_the_budget);
    RUN(test_it_is_not_sent);
    RUN(test_a_model_in_memory);
    RUN(test_a_scale_or_a_bias_is_refused);
    RUN(test_a_file_that_changes);
    RUN(test_a_file_that_is_deleted);
    scratch_remove(folder.text);
    return check_summary();
}
