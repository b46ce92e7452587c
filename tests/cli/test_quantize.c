// The quantizers, the mixes of types, and GGUF files as the input of a conversion. What they write
// is read back by the library, which shares no code with them.
#include "convert/requantize.h"
#include "convert/scale_search.h"
#include "model/gguf.h"
#include "models.h"
#include "scratch.h"

#include <unistd.h>

#define WIDE_MODEL FIXTURES "models/qwen3moe-mixed.gguf" // its rows have 256 weights

static disk_path scratch, input, output, other;

// ---- The quantizers

enum { N_ROWS = 64, N_VALUES = N_ROWS * SUPER_BLOCK };

// For each type, the error of llama.cpp's quantizer on the weights of make_weights.
static const struct {
    const char *name;
    double peer_error;
} types[] = {
    {"Q4_0", 0.00868}, {"Q5_0", 0.00220}, {"Q5_1", 0.00154},  {"IQ4_NL", 0.00649},
    {"Q4_K", 0.00553}, {"Q5_K", 0.00142}, {"Q6_K", 0.000358}, {"IQ4_XS", 0.00666},
};

// Like a model's, they are bell-shaped with a few outliers.
static void make_weights(float *values) {
    uint64_t seed = 1;
    for (int i = 0; i < N_VALUES; i++) {
        values[i] = 0;
        for (int j = 0; j < 6; j++) values[i] += 0.02F * check_uniform(&seed);
        if (check_below(&seed, 100) == 0) values[i] *= 3;
    }
}

// The output has no room to spare, so that a sanitizer sees any write past it.
static void round_trip(const encoding *e, const float *values, size_t n_rows, size_t columns,
                       float *result) {
    const size_t count = n_rows * columns;
    void *bytes = check_alloc(encoding_bytes(e, count), 1);
    e->encode(values, n_rows, columns, bytes);
    CHECK(infer_dequantize(e->tensor_type, bytes, count, result) == encoding_bytes(e, count), "%s",
          e->name);
    free(bytes);
}

static void test_errors(void) {
    static float values[N_VALUES], result[N_VALUES];
    make_weights(values);
    for (size_t i = 0; i < LENGTH_OF(types); i++) {
        const encoding *e = encoding_named(types[i].name);
        round_trip(e, values, N_ROWS, SUPER_BLOCK, result);
        const double error = model_nmse(result, values, N_VALUES);
        CHECK(error < 1.01 * types[i].peer_error, "%s: %g", e->name, error);

        // These rows do not end with a super-block, unless the type's blocks are super-blocks.
        const size_t columns = SUPER_BLOCK + e->block, n_rows = N_VALUES / columns;
        round_trip(e, values, n_rows, columns, result);
        const double wider = model_nmse(result, values, n_rows * columns);
        CHECK(wider < 1.1 * error, "%s in rows of %zu: %g", e->name, columns, wider);
    }
}

// A column whose weights are far smaller or larger than its neighbours' is rounded with more care.
static void test_important_columns(void) {
    static const float factors[] = {0.2F, 4};
    static float values[N_VALUES], result[N_VALUES];
    for (size_t i = 0; i < LENGTH_OF(factors); i++) {
        make_weights(values);
        for (int j = 5; j < N_VALUES; j += 32) values[j] *= factors[i];
        round_trip(encoding_named("Q4_K"), values, N_ROWS, SUPER_BLOCK, result);
        double errors[32] = {0};
        for (int j = 0; j < N_VALUES; j++) errors[j % 32] += pow(result[j] - values[j], 2);
        CHECK(errors[5] < errors[6] / 4, "times %g: %g, and %g beside it", factors[i], errors[5],
              errors[6]);
    }
}

static void test_odd_blocks(void) {
    static const struct {
        const char *name;
        float even, odd, first; // the weights
    } cases[] = {
        {"zeros", 0, 0, 0},
        {"a positive constant", 0.5F, 0.5F, 0.5F},
        {"a negative constant", -0.5F, -0.5F, -0.5F},
        {"all positive", 1, 2, 1.5F},
        {"all negative", -1, -2, -1.5F},
        {"one weight", 0, 0, 3},
        {"one negative outlier", 0.001F, -0.001F, -50},
        {"the limit", SEARCH_LIMIT, -SEARCH_LIMIT, 0},
        {"too small for F16", 1e-20F, -1e-40F, 1e-11F},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        float values[SUPER_BLOCK], result[SUPER_BLOCK];
        for (int j = 0; j < SUPER_BLOCK; j++) values[j] = j % 2 ? cases[i].odd : cases[i].even;
        values[0] = cases[i].first;
        const float largest = fmaxf(fabsf(values[0]), fmaxf(fabsf(values[1]), fabsf(values[2])));
        for (size_t t = 0; t < LENGTH_OF(types); t++) {
            round_trip(encoding_named(types[t].name), values, 1, SUPER_BLOCK, result);
            int n_wrong = 0;
            for (int j = 0; j < SUPER_BLOCK; j++)
                n_wrong += !(fabsf(result[j] - values[j]) <= largest / 8 + 1e-9F);
            CHECK(n_wrong == 0, "%s as %s: %g, %g", cases[i].name, types[t].name, result[0],
                  result[1]);
        }
    }
    CHECK(!infer_dequantize(FORMAT_Q4_K, NULL, 32, NULL), "a part of a block");
    CHECK(!infer_dequantize(1000, NULL, 256, NULL), "an unknown type");
}

// ---- The mixes

static void test_mixes(void) {
    static const model_outline plain = {24, 0, 1, false}, tied = {24, 0, 4, true};
    static const model_outline mixtral = {32, 8, 4, false};
    static const struct {
        const char *mix;
        const model_outline *model;
        const char *tensor;
        uint64_t columns;
        const char *type;
    } cases[] = {
        {"Q4_K_M", &plain, "blk.0.attn_q.weight", 256, "Q4_K"},
        {"q4_k_m", &plain, "blk.2.attn_v.weight", 256, "Q6_K"},
        {"q4_k_m", &plain, "blk.3.attn_v.weight", 256, "Q4_K"},
        {"q4_k_m", &plain, "blk.5.ffn_down_exps.weight", 256, "Q6_K"},
        {"q5_k_m", &plain, "blk.20.ffn_down.weight", 256, "Q6_K"},
        {"q5_k_m", &plain, "blk.19.ffn_down.weight", 256, "Q5_K"},
        {"q4_0", &plain, "output.weight", 256, "Q6_K"},
        {"q4_0", &plain, "token_embd.weight", 256, "Q4_0"},
        {"q4_0", &tied, "token_embd.weight", 256, "Q6_K"},
        {"q8_0", &plain, "output.weight", 256, "Q8_0"},
        {"iq4_xs", &plain, "blk.9.attn_v.weight", 256, "IQ4_XS"},
        {"iq4_xs", &tied, "blk.9.attn_v.weight", 256, "Q5_K"},
        {"iq4_xs", &plain, "blk.2.ffn_down.weight", 256, "Q5_K"},
        {"q4_k_m", &mixtral, "blk.9.attn_k.weight", 256, "Q8_0"},
        {"q4_k_m", &plain, "blk.0.attn_q.weight", 576, "Q5_0"},
        {"q5_k_m", &plain, "blk.0.attn_q.weight", 576, "Q5_1"},
        {"q6_k", &plain, "blk.0.attn_q.weight", 576, "Q8_0"},
        {"iq4_xs", &plain, "blk.0.attn_q.weight", 576, "IQ4_NL"},
        {"q4_k_m", &plain, "blk.0.attn_q.weight", 100, "F16"},
        {"q4_k_m", &plain, "blk.0.ssm_alpha.weight", 256, "Q8_0"},
        {"bf16", &plain, "blk.0.ssm_alpha.weight", 256, "BF16"},
        {"q4_k_m", &plain, "blk.0.ffn_gate_inp.weight", 256, "exact"},
        {"q4_k_m", &plain, "blk.0.ffn_down_exps.bias", 256, "exact"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        const encoding *e = mix_choose(mix_named(cases[i].mix), cases[i].model, cases[i].tensor,
                                       (uint64_t[]){cases[i].columns, 64});
        const char *type = e ? e->name : "exact";
        CHECK(strcmp(type, cases[i].type) == 0, "%s of %s is %s", cases[i].tensor, cases[i].mix,
              type);
    }
}

// ---- Whole models

static bool converts(const char *from, const char *to, const char *type, int n_threads) {
    infer_error error = {0};
    bool ok =
        convert_model(from, to, &(convert_options){.type = type, .n_threads = n_threads}, &error);
    CHECK(ok, "%s to %s: %s", from, type, error.message);
    return ok;
}

static bool are_equal(const char *a, const char *b) {
    size_t size = 0;
    void *bytes = check_read_file(a, &size);
    const bool is_equal = bytes && scratch_holds(b, bytes, size);
    free(bytes);
    return is_equal;
}

// The error of a changed model's logits, from the first few tokens of a fixture.
static double logits_error(const fixture *f, const char *path, const char *replacement) {
    enum { N_TOKENS = 8 };
    infer_model_options options = {.n_ctx = 64, .n_threads = 1, .device = "cpu"};
    infer_model *before = model_open(f->path, options);
    options.replacement_path = replacement;
    infer_model *after = model_open(path, options);
    float *expected = model_logits(before, f->tokens, N_TOKENS);
    float *actual = model_logits(after, f->tokens, N_TOKENS);
    const double error =
        model_nmse(actual, expected, N_TOKENS * model_row_bytes(before) / sizeof(float));
    free(expected);
    free(actual);
    infer_model_free(before);
    infer_model_free(after);
    return error;
}

// Unrelated logits would have an error of 2. Random weights magnify rounding, in qwen3next to 0.24.
static void test_architecture(const fixture *f) {
    if (!converts(f->path, output.text, "q5_k_m", 1)) return;
    double error = logits_error(f, output.text, NULL);
    CHECK(error < 0.4, "%s as q5_k_m: error %g", f->name, error);

    dense_copy copy = {0};
    infer_error cause = {0};
    bool ok = dense_copy_open(&copy, f->path, "q5_k", &cause) &&
              (!copy.old_bytes || dense_copy_fill(&copy, &(convert_options){0}, &cause));
    CHECK(ok, "%s: %s", f->name, cause.message);
    if (ok && copy.old_bytes) {
        error = logits_error(f, f->path, copy.path);
        CHECK(error > 0 && error < 0.4, "%s with dense q5_k: error %g", f->name, error);
    }
    dense_copy_close(&copy);
}

static void test_same_bytes(void) {
    static const char *const names[] = {"q4_k_m", "q5_k_m", "q6_k", "iq4_xs", "q4_0"};
    for (size_t i = 0; i < LENGTH_OF(names); i++)
        CHECK(converts(WIDE_MODEL, output.text, names[i], 1) &&
                  converts(WIDE_MODEL, other.text, names[i], 5) &&
                  are_equal(output.text, other.text),
              "%s on 1 and 5 threads", names[i]);
    CHECK(converts(SPLIT_MODEL, output.text, "q4_0", 1) &&
              converts(FIXTURES "models/qwen35moe-00003-of-00003.gguf", other.text, "q4_0", 2) &&
              are_equal(output.text, other.text),
          "any part names a split model");
}

// The keys come in another order, so each file is written once more to compare them.
static void test_both_sources(void) {
    const char *folder = FIXTURES "hf/qwen35moe";
    CHECK(converts(folder, input.text, "q4_k_m", 3) &&
              converts(input.text, output.text, "q4_k_m", 1) &&
              converts(folder, input.text, "f32", 1) &&
              converts(input.text, other.text, "q4_k_m", 2) && are_equal(output.text, other.text),
          "from safetensors, and by way of F32");
}

static void test_only_dense(void) {
    dense_copy copy = {0};
    arena a = {0};
    gguf model = {0}, dense = {0};
    bool ok = dense_copy_open(&copy, WIDE_MODEL, "iq4_xs", NULL) &&
              gguf_open(&model, &(gguf_source){.path = WIDE_MODEL}, &a, NULL) &&
              gguf_open(&dense, &(gguf_source){.path = copy.path}, &a, NULL);
    CHECK(ok && dense.n_tensors > 0, "it has a copy");
    for (int i = 0; ok && i < dense.n_tensors; i++) {
        char name[TENSOR_NAME_ROOM];
        snprintf(name, sizeof name, "%.*s", TEXT_ARGS(dense.tensors[i].name));
        CHECK(!strstr(name, "exps") && !strstr(name, "gate_inp") && !strstr(name, "norm") &&
                  dense.tensors[i].size < gguf_find_tensor(&model, name)->size,
              "%s", name);
    }
    infer_error error = {0};
    CHECK(!infer_model_load(DENSE_MODEL,
                            &(infer_model_options){.device = "cpu", .replacement_path = copy.path},
                            &error) &&
              strstr(error.message, "of this shape"),
          "the tensors of another model: %s", error.message);
    gguf_close(&model);
    gguf_close(&dense);
    arena_free(&a);
    dense_copy_close(&copy);
}

// A saved session belongs to the weights that made it.
static void test_stored_state(void) {
    dense_copy copy = {0};
    REQUIRE(dense_copy_open(&copy, WIDE_MODEL, "q4_0", NULL) &&
                dense_copy_fill(&copy, &(convert_options){0}, NULL),
            "the copy");
    infer_model *models[3];
    infer_session *sessions[3];
    for (int i = 0; i < 3; i++) {
        models[i] =
            model_open(WIDE_MODEL, (infer_model_options){.n_ctx = 64,
                                                         .n_threads = 1,
                                                         .device = "cpu",
                                                         .replacement_path = i ? copy.path : NULL});
        sessions[i] = model_session(models[i]);
    }
    dense_copy_close(&copy);
    for (int i = 0; i < 2; i++) {
        CHECK(infer_session_append(sessions[i], (infer_token[]){1, 2, 3}, 3, NULL) &&
                  infer_session_save(sessions[i], other.text, NULL),
              "saving %d", i);
        CHECK(!infer_session_restore(sessions[!i], other.text, NULL), "into the other model");
    }
    CHECK(infer_session_restore(sessions[2], other.text, NULL), "into the same model");
    unlink(other.text);
    for (int i = 0; i < 3; i++) {
        infer_session_free(sessions[i]);
        infer_model_free(models[i]);
    }
}

// ---- Bad input

static void expect_refusal(const char *from, const char *to, const char *type, const char *cause) {
    infer_error error = {0};
    CHECK(!convert_model(from, to, &(convert_options){.type = type}, &error) &&
              strstr(error.message, cause),
          "%s: %s", cause, error.message);
}

static void test_refusals(void) {
    size_t size = 0;
    char *bytes = check_read_file(DENSE_MODEL, &size);
    unlink(output.text);
    scratch_write(input.text, bytes, size);
    expect_refusal(input.text, output.text, NULL, "--type");
    expect_refusal(input.text, input.text, "q4_0", "is the input");
    CHECK(scratch_holds(input.text, bytes, size), "the input is kept");
    expect_refusal("README.md", output.text, "q4_0", "neither a GGUF file nor a folder");
    scratch_write(input.text, bytes, size - 100);
    expect_refusal(input.text, output.text, "q4_0", "cut short");
    memset(bytes + size / 2, 0xff, size / 4);
    scratch_write(input.text, bytes, size);
    expect_refusal(input.text, output.text, "q4_0", "not a number");
    free(bytes);

    bytes = check_read_file(SPLIT_MODEL, &size);
    const disk_path first = disk_join(scratch.text, "m-00001-of-00003.gguf", "");
    scratch_write(input.text, bytes, size);
    expect_refusal(input.text, output.text, "q4_0", "one of 3 parts");
    scratch_write(first.text, bytes, size);
    expect_refusal(first.text, output.text, "q4_0", "m-00002-of-00003.gguf");
    scratch_write(disk_join(scratch.text, "m-00002-of-00003.gguf", "").text, bytes, size);
    expect_refusal(first.text, output.text, "q4_0", "says that it is another");
    CHECK(access(output.text, F_OK) != 0, "nothing is written");
    free(bytes);
}

// A header with a changed byte is refused with a message, or else describes tensors in the file.
static void test_damaged_headers(void) {
    gguf_input whole = {0};
    REQUIRE(gguf_input_open(&whole, WIDE_MODEL, NULL), "the whole file");
    const int header_size = (int)((const input_tensor *)whole.tensors.data)->entry.offset;
    gguf_input_close(&whole);
    size_t size = 0;
    uint8_t *bytes = check_read_file(WIDE_MODEL, &size);
    scratch_write(input.text, bytes, size);
    FILE *stream = fopen(input.text, "r+b");
    uint64_t seed = 1;
    int n_refused = 0;
    for (int i = 0; stream && i < 3000; i++) {
        const int at = check_below(&seed, header_size);
        const uint8_t changed = (uint8_t)check_random(&seed);
        CHECK(write_at(fileno(stream), &changed, 1, (uint64_t)at), "changing a byte");
        gguf_input in = {0};
        infer_error error = {0};
        const bool ok = gguf_input_open(&in, input.text, &error);
        CHECK(ok || *error.message, "byte %d", at);
        for (size_t t = 0; ok && t < in.tensors.size / sizeof(input_tensor); t++) {
            const tensor_entry *e = &((const input_tensor *)in.tensors.data)[t].entry;
            CHECK(e->offset < size && e->bytes <= size - e->offset, "byte %d", at);
        }
        n_refused += !ok;
        gguf_input_close(&in);
        CHECK(write_at(fileno(stream), bytes + at, 1, (uint64_t)at), "restoring a byte");
    }
    CHECK(n_refused > 0, "some are refused");
    if (stream) fclose(stream);
    free(bytes);
}

int main(void) {
    scratch = scratch_make();
    input = disk_join(scratch.text, "in.gguf", "");
    output = disk_join(scratch.text, "out.gguf", "");
    other = disk_join(scratch.text, "other.gguf", "");
    setenv("TMPDIR", scratch.text, 1);
    RUN(test_errors);
    RUN(test_important_columns);
    RUN(test_odd_blocks);
    RUN(test_mixes);
    fixtures_run("quantized", test_architecture);
    RUN(test_same_bytes);
    RUN(test_both_sources);
    RUN(test_only_dense);
    RUN(test_stored_state);
    RUN(test_refusals);
    RUN(test_damaged_headers);
    scratch_remove(scratch.text);
    return check_summary();
}
