// test_convert.c: converted folders must hold the weights that the gguf package wrote for the same
// models, and give the logits of transformers.
#include "convert/convert.h"
#include "embedders.h"
#include "model/gguf.h"
#include "scratch.h"

static const struct checkpoint_case {
    const char *name, *model;
} fixtures[] = {
    {"llama", "llama"},
    {"llama-awkward", "llama-awkward"},
    {"llama-linear-rope", "llama-linear-rope"},
    {"qwen3", "qwen3"},
    {"qwen3moe", "qwen3moe"},
    {"qwen3next", "qwen3next"},
    {"qwen35", "qwen35"},
    {"qwen35moe", "qwen35moe-00001-of-00003"},
    {"qwen4exp-head", "qwen4exp-head"},
    {"smollm3", "smollm3"},
    {"qwen2", "qwen2"},
    {"lfm2", "lfm2"},
    {"lfm3", "lfm3"},
};

static disk_path output;

typedef struct progress {
    uint64_t done, total;
    bool went_back;
} progress;

static void note_progress(void *user, uint64_t done, uint64_t total) {
    progress *p = user;
    *p = (progress){done, total, p->went_back || done <= p->done};
}

static double squared_error(const float *actual, const float *expected, size_t count) {
    double error = 0, scale = 1e-30;
    for (size_t i = 0; i < count; i++) {
        error += ((double)actual[i] - expected[i]) * ((double)actual[i] - expected[i]);
        scale += (double)expected[i] * expected[i];
    }
    return error / scale;
}

static float *read_weights(const char *path, const gguf_tensor *t, size_t count) {
    size_t size;
    uint8_t *bytes = check_read_file(path, &size);
    float *values = check_alloc(count, sizeof *values);
    if (bytes) format_to_floats(t->format, bytes + t->offset, values, (int)count);
    free(bytes);
    return values;
}

static void compare_tensor(const gguf_tensor *actual, const gguf_tensor *expected, format_id type) {
    REQUIRE(text_equal(actual->name, expected->name) &&
                memcmp(actual->dims, expected->dims, sizeof actual->dims) == 0,
            "%.*s", TEXT_ARGS(expected->name));
    const uint64_t *dims = actual->dims;
    size_t count = dims[0] * dims[1] * dims[2];
    char name[64];
    snprintf(name, sizeof name, "%.*s", TEXT_ARGS(actual->name));
    if (dims[1] == 1 || strstr(name, "gate_inp") || strstr(name, "conv1d") ||
        strstr(name, "conv_base") || strstr(name, "shortconv.conv"))
        type = FORMAT_F32;
    if (type == FORMAT_Q8_0 && dims[0] % 32) type = FORMAT_F16;
    CHECK(actual->format->id == type, "%s is %s", name, actual->format->name);

    float *ours = read_weights(output.text, actual, count);
    float *theirs = read_weights(expected->file->name, expected, count);
    double error = squared_error(ours, theirs, count);
    CHECK(error < (type == FORMAT_Q8_0 ? 6e-5 : 1e-12), "%s: error %g", name, error);
    free(ours);
    free(theirs);
}

static bool same_items(const gguf_value *a, const gguf_value *b) {
    if (!a || !b || a->count != b->count) return false;
    reader left = a->items, right = b->items;
    for (uint64_t i = 0; i < a->count; i++)
        if (gguf_is(a, GGUF_STRING) ? !text_equal(reader_text(&left), reader_text(&right))
                                    : gguf_number_at(a, i) != gguf_number_at(b, i))
            return false;
    return true;
}

// `keys` ends with NULL.
static void compare_files(const char *model, const char *const *keys, format_id type) {
    arena memory = {0};
    gguf ours = {0}, theirs = {0};
    infer_error error = {0};
    bool opened = gguf_open(&ours, &(gguf_source){.path = output.text}, &memory, &error) &&
                  gguf_open(&theirs, &(gguf_source){.path = model}, &memory, &error);
    CHECK(opened && ours.n_tensors == theirs.n_tensors, "%s: %s", model, error.message);
    for (int i = 0; opened && i < min_int(ours.n_tensors, theirs.n_tensors); i++)
        compare_tensor(&ours.tensors[i], &theirs.tensors[i], type);
    for (int i = 0; opened && keys[i]; i++)
        CHECK(same_items(gguf_find(&ours, keys[i]), gguf_find(&theirs, keys[i])), "%s: %s", model,
              keys[i]);
    gguf_close(&ours);
    gguf_close(&theirs);
    arena_free(&memory);
}

static void compare_logits(const struct checkpoint_case *f) {
    size_t size;
    char *ids = check_read_file(disk_join("tests/fixtures/logits", f->name, ".tokens").text, &size);
    infer_token *tokens = check_alloc(size, sizeof *tokens);
    int n_tokens = 0;
    for (char *at = ids; at && at[strspn(at, " \n")];)
        tokens[n_tokens++] = (infer_token)strtol(at, &at, 10);
    float *expected =
        check_read_file(disk_join("tests/fixtures/logits", f->name, ".f32").text, &size);
    size_t count = size / sizeof(float);
    float *actual = check_alloc(count, sizeof(float));

    infer_error error = {0};
    infer_model *model =
        infer_model_load(output.text, &(infer_model_options){.n_threads = 1}, &error);
    infer_session *session = model ? infer_session_new(model, NULL, &error) : NULL;
    int n_outputs = session ? (int)count / infer_model_describe(model)->n_vocab : 0;
    bool ran =
        n_outputs &&
        infer_step(&(infer_span){session, tokens, n_tokens, n_outputs, actual, NULL}, 1, &error);
    CHECK(ran, "%s: %s", f->name, error.message);
    double distance = squared_error(actual, expected, count);
    CHECK(distance < 1e-5, "%s: error %g", f->name, distance);
    infer_session_free(session);
    infer_model_free(model);
    free(actual);
    free(expected);
    free(tokens);
    free(ids);
}

static void test_fixture(const struct checkpoint_case *f) {
    static const char *const keys[] = {
        "general.architecture",        "tokenizer.ggml.model",      "tokenizer.ggml.pre",
        "tokenizer.ggml.tokens",       "tokenizer.ggml.token_type", "tokenizer.ggml.merges",
        "tokenizer.ggml.eos_token_id", "tokenizer.chat_template",   NULL};
    static const struct {
        const char *name;
        format_id id;
    } types[] = {{"q8_0", FORMAT_Q8_0}, {"f16", FORMAT_F16}, {NULL, FORMAT_BF16}};
    for (int i = 0; i < COUNT_OF(types); i++) {
        infer_error error = {0};
        progress seen = {0};
        const convert_options how = {
            .type = types[i].name, .user = &seen, .progress = note_progress};
        REQUIRE(convert_model(disk_join("tests/fixtures/hf", f->name, "").text, output.text, &how,
                              &error),
                "%s", error.message);
        CHECK(!seen.went_back && seen.done == seen.total &&
                  (int64_t)seen.total == disk_file_size(output.text),
              "%s: progress", f->name);
        compare_files(disk_join("tests/fixtures/models", f->model, ".gguf").text, keys,
                      types[i].id);
        if (types[i].id == FORMAT_F16) compare_logits(f); // in which activations are not rounded
    }
}

static void test_dflash(void) {
    static const char *const keys[] = {"general.architecture",
                                       "dflash.block_count",
                                       "dflash.context_length",
                                       "dflash.embedding_length",
                                       "dflash.feed_forward_length",
                                       "dflash.vocab_size",
                                       "dflash.attention.head_count",
                                       "dflash.attention.head_count_kv",
                                       "dflash.attention.key_length",
                                       "dflash.attention.value_length",
                                       "dflash.attention.layer_norm_rms_epsilon",
                                       "dflash.rope.freq_base",
                                       "dflash.rope.dimension_count",
                                       "dflash.block_size",
                                       "dflash.target_layers",
                                       "dflash.attention.sliding_window",
                                       "dflash.attention.sliding_window_pattern",
                                       "dflash.attention.causal",
                                       "tokenizer.ggml.mask_token_id",
                                       NULL};
    const char *folder = "tests/fixtures/drafts/dflash-causal";
    infer_error error = {0};
    CHECK(!convert_check_folder(folder, &error) && strstr(error.message, "DFlash drafter"),
          "it does not run by itself: %s", error.message);
    REQUIRE(convert_model(folder, output.text, NULL, &error), "%s", error.message);
    compare_files("tests/fixtures/drafts/dflash-causal.gguf", keys, FORMAT_BF16);
}

static void test_dflash2(void) {
    static const char *const keys[] = {"dflash.target_visits",
                                       "dflash.final_logit_softcapping",
                                       "dflash.conv_kernel_size",
                                       "dflash.conv_group_size",
                                       "dflash.selector_rank",
                                       "dflash.selector_top_k",
                                       "dflash.selector_softcap_after_correction",
                                       NULL};
    const char *folder = "tests/fixtures/drafts/dflash2-inkling2_loop";
    infer_error error = {0};
    REQUIRE(convert_model(folder, output.text, NULL, &error), "%s", error.message);
    compare_files("tests/fixtures/drafts/dflash2-inkling2_loop.gguf", keys, FORMAT_BF16);
}

// In Q8_0, activations are rounded too.
static void test_embedders(void) {
    static const char *const names[] = EMBEDDER_NAMES;
    static const struct {
        const char *type;
        double tolerance;
    } types[] = {{"f16", 1e-5}, {"q8_0", 3e-3}};
    for (int i = 0; i < COUNT_OF(names); i++) {
        for (int k = 0; k < COUNT_OF(types); k++) {
            infer_error error = {0};
            const convert_options how = {.type = types[k].type};
            REQUIRE(
                convert_model(disk_join(EMBEDDERS, names[i], "").text, output.text, &how, &error),
                "%s", error.message);
            embedder_check(output.text, names[i], types[k].tolerance);
        }
        infer_model *model =
            model_open(output.text, (infer_model_options){.scope = INFER_LOAD_PLAN});
        CHECK(infer_model_describe(model)->n_ctx_train == 150, "%s: max_seq_length", names[i]);
        infer_model_free(model);
    }
}

int main(void) {
    disk_path scratch = scratch_make();
    output = disk_join(scratch.text, "out.gguf", "");
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        test_fixture(&fixtures[i]);
        check_finish(fixtures[i].name);
    }
    RUN(test_dflash);
    RUN(test_dflash2);
    RUN(test_embedders);
    scratch_remove(scratch.text);
    return check_summary();
}
