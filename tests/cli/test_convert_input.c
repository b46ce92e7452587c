// test_convert_input.c: the converter on edited copies of the fixtures: folders as people really
// have them, which must convert, and damaged ones, which must be refused by name and cost nothing.
#include "common/util.h"
#include "convert/convert.h"
#include "convert/encoding.h"
#include "model/gguf.h"
#include "scratch.h"

#include <dirent.h>
#include <math.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#define CONFIG "config.json"
#define TOKENIZER "tokenizer.json"
#define WEIGHTS "model.safetensors"
#define INDEX "model.safetensors.index.json"
#define QWEN4 "qwen4exp-head"
#define BERT "../embed/bert-mean"
#define RERANKER "../embed/bert-rank"
#define POOLING "1_Pooling/config.json"
#define DFLASH "../drafts/dflash-causal"
#define DFLASH2 "../drafts/dflash2-inkling2_loop"

static disk_path folder, outputs, output;

static void copy_fixture(const char *name) {
    disk_path source = disk_join("tests/fixtures/hf", name, "");
    scratch_remove(folder.text);
    scratch_copy_files(source.text, folder.text);
}

// Replaces each `from` in a text file or a safetensors header. With no `from` it replaces the whole
// file, and with neither it removes it.
static void edit(const char *name, const char *from, const char *to) {
    disk_path path = disk_join(folder.text, name, "");
    if (!from) {
        remove(path.text);
        if (to) scratch_write(path.text, to, strlen(to));
        return;
    }
    size_t size;
    char *bytes = check_read_file(path.text, &size);
    REQUIRE(bytes, "%s", name);
    size_t start = string_ends(name, ".safetensors") ? sizeof(uint64_t) : 0;
    uint64_t length = size;
    if (start) memcpy(&length, bytes, sizeof length);
    buffer edited = {0};
    buffer_add(&edited, bytes, start);
    const char *at = bytes + start, *end = at + length;
    for (const char *found; (found = memmem(at, (size_t)(end - at), from, strlen(from)));) {
        buffer_format(&edited, "%.*s%s", (int)(found - at), at, to);
        at = found + strlen(from);
    }
    CHECK(at > bytes + start, "%s has no %s", name, from);
    buffer_add(&edited, at, (size_t)(bytes + size - at));
    length += edited.size - size;
    if (start) memcpy(edited.data, &length, sizeof length);
    scratch_write(path.text, edited.data, edited.size);
    buffer_free(&edited);
    free(bytes);
}

static bool convert(infer_error *error) {
    return convert_model(folder.text, output.text, NULL, error);
}

static int count_entries(const char *path) {
    int count = 0;
    DIR *entries = opendir(path);
    while (entries && readdir(entries)) count++;
    if (entries) closedir(entries);
    return count - 2;
}

static void expect_refusal(const char *message) {
    infer_error error = {0};
    scratch_write(output.text, "GGUF of old", 11);
    CHECK(!convert(&error) && strstr(error.message, message), "%s: %s", message, error.message);
    CHECK(scratch_holds(output.text, "GGUF of old", 11) && count_entries(outputs.text) == 1,
          "%s: the output was touched", message);
}

static void test_refusals(void) {
    static const struct {
        const char *fixture, *name, *from, *to, *message;
    } cases[] = {
        {"llama", CONFIG, NULL, NULL, "config.json: No such file"},
        {"llama", CONFIG, "\"silu\",", "\"silu\",,", "config.json: line "},
        {"llama", CONFIG, "\"llama\"", "\"mamba\"", "architecture mamba"},
        {"llama", CONFIG, "\"dtype\"",
         "\"quantization_config\": {\"quant_method\": \"awq\"}, \"x\"", "already quantized (awq)"},
        {"llama", CONFIG, "\"silu\"", "\"gelu\"", "hidden_act \"gelu\""},
        {"llama", CONFIG, "\"llama3\"", "\"longrope\"", "rope_type longrope"},
        {"llama", CONFIG, "\"dtype\"", "\"sliding_window\": 9, \"x\"", "sliding_window"},
        {"llama", CONFIG, "\"hidden_size\": ", "\"hidden_size\": -", "hidden_size is -64"},
        {"llama", CONFIG, "\"hidden_size\"", "\"x\"", "hidden_size is missing"},
        {"llama", CONFIG, "\"hidden_size\": ", "\"hidden_size\": 1", "implies 301 x 164"},
        {"llama", CONFIG, "\"hidden_size\": 64", "\"hidden_size\": \"64\"", "is not a number"},
        {"llama", "chat_template.jinja", "{% for", "caf\xe9{% for", "jinja is not UTF-8 (line 1)"},
        {"llama", TOKENIZER, "\"he\": ", "\"HE\": ", "makes \"he\", which is not a token"},
        {"llama", CONFIG, "value_heads\": 2", "value_heads\": 3", "does not divide"},
        {"llama", CONFIG, "layers\": 2", "layers\": 3",
         "layers.2.input_layernorm.weight is missing"},
        {"llama", CONFIG, "layers\": 2", "layers\": 1",
         "model.layers.1.input_layernorm.weight has"},
        {"llama", CONFIG, "embeddings\": true", "embeddings\": false", "lm_head.weight is missing"},
        {BERT, CONFIG, "\"gelu\"", "\"relu\"", "hidden_act \"relu\""},
        {BERT, CONFIG, "\"dtype\"", "\"position_embedding_type\": \"relative_key\", \"x\"",
         "position_embedding_type"},
        {BERT, CONFIG, "\"is_decoder\": false", "\"is_decoder\": true", "is_decoder"},
        {BERT, "modules.json", "models.Normalize", "models.Dense", "models.Dense is not supported"},
        {BERT, "modules.json", "1_Pooling", "../1_Pooling", "not a folder of this folder"},
        {BERT, POOLING, NULL, NULL, POOLING ": No such file"},
        {BERT, POOLING, "mean_tokens", "max_tokens", "the pooling must be one of"},
        {BERT, POOLING, "false", "true", "the pooling must be one of"},
        {BERT, TOKENIZER, "\"WordPiece\"", "\"Unigram\"", "the model is Unigram"},
        {BERT, TOKENIZER, "text\": true", "text\": false", "no clean_text"},
        {BERT, TOKENIZER, "special\": true", "special\": false", "added tokens"},
        {BERT, TOKENIZER, "[CLS]", "<s>", "needs a token [CLS]"},
        {BERT, WEIGHTS, "0.output.dense.bias", "0.output.dense.x",
         "0.output.dense.bias is missing"},
        {RERANKER, CONFIG, "\"0\": \"LABEL_0\"", "\"0\": \"no\", \"1\": \"yes\"", "with 2 labels"},
        {RERANKER, CONFIG, "ForSequence", "ForToken", "classifier.bias has no place"},
        {"qwen3moe", CONFIG, "prob\": true", "prob\": false", "norm_topk_prob"},
        {"qwen35", CONFIG, "\"linear_attention\"", "\"mamba\"", "layer type mamba"},
        {"smollm3", CONFIG, "    0,", "    1,", "no_rope_layers pattern"},
        {"smollm3", CONFIG, "    1,\n    0\n", "    1\n", "no_rope_layers pattern"},
        {"smollm3", CONFIG, "4,\n  \"no_rope_layers\"", "2, \"x\"", "no_rope_layers pattern"},
        {"smollm3", CONFIG, "full_attention", "sliding_attention", "layer type sliding_attention"},
        {"qwen2", WEIGHTS, "k_proj.bias", "k_proj.bia5", "self_attn.k_proj.bias is missing"},
        {"lfm2", CONFIG, "full_attention", "sliding_attention", "layer type sliding_attention"},
        {"lfm2", CONFIG, "adjust_ff_dim\": true", "adjust_ff_dim\": false", "implies 80 x 64"},
        {"lfm2", CONFIG, "multiple_of\": 32", "multiple_of\": 0", "give an FFN of width"},
        {"lfm2", CONFIG, "\"conv_bias\"", "\"tie_embedding\"", "lm_head.weight is missing"},
        {"lfm3", CONFIG, "\"proportional\"", "\"default\"", "RoPE of full_attention layers"},
        {"lfm3", CONFIG, "\"default\"", "\"yarn\"", "RoPE of sliding_attention layers"},
        {"lfm3", CONFIG, "window\": 40", "window\": null", "sliding_window must be"},
        {"lfm3", CONFIG, "sandwich_norm\": true", "sandwich_norm\": false", "has no place"},
        {QWEN4, CONFIG, "\"sigmoid\"", "\"silu\"", "output_gate_type"},
        {QWEN4, CONFIG, "indexer_budget\": 16", "indexer_budget\": 18", "divide indexer_budget"},
        {QWEN4, CONFIG, "ple_layer_ids\": [", "ple_layer_ids\": [1,", "ple_layer_ids must list"},
        {QWEN4, CONFIG, "ple_layer_ids", "ple_layer_ids\": [2], \"x", "ple_layer_ids must list"},
        {QWEN4, CONFIG, "eos_token_id", "x", "eos_token_id must be a token"},
        {QWEN4, CONFIG, "ngram_size\": 3", "ngram_size\": 1", "give 0 heads"},
        {QWEN4, CONFIG, "per_ngram\": 2", "per_ngram\": 3", "give 6 heads"},
        {QWEN4, CONFIG, "per_ngram\": 2", "per_ngram\": 4", "must be 8 values in I64"},
        {QWEN4, WEIGHTS, "I64\",\"shape\":[3]", "F32\",\"shape\":[6]", "must be 3 values in I64"},
        {QWEN4, WEIGHTS, "layer_multipliers", "x", "layer_multipliers is missing"},
        {QWEN4, WEIGHTS, "shard_4.", "shard_40.", "shard_4.weight is missing"},
        {QWEN4, WEIGHTS, "embedding.shard_0.", "embedding.", "has 23 rows, but its hash reaches"},
        {QWEN4, WEIGHTS, "[23,32]", "[46,16]", "shard_0.weight is 46 x 16"},
        {QWEN4, WEIGHTS, "fc_embedding", "x", "mtp.fc_embedding.weight is missing"},
        {"llama", WEIGHTS, "BF16", "I64", "dtype is I64"},
        {"llama", WEIGHTS, NULL, NULL, "model.safetensors: No such file"},
        {"llama", WEIGHTS, NULL, "", "cut short"},
        {"llama", WEIGHTS, NULL, "<html>Not found</html>", "not safetensors"},
        {"llama", WEIGHTS, NULL, "version https://git-lfs", "git lfs pull"},
        {"llama", WEIGHTS, "BF16", "F8_E4M3", "dtype is F8_E4M3"},
        {"llama", WEIGHTS, "[301,64]", "[301,65]", "data_offsets"},
        {"llama", WEIGHTS, "[301,64]", "[4294967296,4294967296]", "impossible size"},
        {"llama", WEIGHTS, "[301,64]", "[1,1,301,64]", "up to 3"},
        {"llama", WEIGHTS, "[0,38528]", "[9000000,9038528]", "cut short"},
        {"llama", WEIGHTS, "layers.1.", "layers.0.", "twice"},
        {"llama", WEIGHTS, "o_proj.bias", "sinks", "self_attn.sinks has no place"},
        {"qwen3moe", WEIGHTS, "experts.1.up", "experts.99.up",
         "experts.1.up_proj.weight is missing"},
        {"qwen35moe", INDEX, "model-00002", "../model-00002", "not a file of this folder"},
        {"qwen35moe", "model-00002-of-00003.safetensors", NULL, NULL, "00002-of-00003"},
        {"llama", TOKENIZER, NULL, NULL, "tokenizer.json: No such file"},
        {"llama", TOKENIZER, "+|\\\\p{N}|", "+|\\\\p{N}{2}|", "\\p{N}{2}"},
        {"llama", TOKENIZER, "\"NFC\"", "\"Lowercase\"", "Lowercase"},
        {"llama", TOKENIZER, "\"BPE\"", "\"Unigram\"", "Unigram"},
        {"llama", TOKENIZER, "\"he\": ", "\"he\": 9", "\"he\" needs an id"},
        {"llama", TOKENIZER, "\"<think>\"", "\"he\"", "\"he\" has two ids"},
        {"llama", TOKENIZER, "\"merges\": [", "\"merges\": [7,", "merge 0"},
        {DFLASH, CONFIG, "DFlashDraftModel", "Qwen3DSparkModel", "a DSpark drafter"},
        {DFLASH, CONFIG, "\"mask_", "\"markov_rank\": 256, \"mask_", "a DSpark drafter"},
        {DFLASH, CONFIG, "DFlashDraftModel", "DFlash2DraftModel", "conv_kernel_size must be"},
        {DFLASH, CONFIG, "\"mask_", "\"selector_rank\": 8, \"mask_", "selector_top_k must be"},
        {DFLASH2, CONFIG, "conv_group_size", "x", "conv_group_size must be"},
        {DFLASH2, CONFIG, "after_correction", "never", "selector_softcap_mode must be"},
        {DFLASH2, CONFIG, "\"mask_", "\"output_multiplier\": 0.2, \"mask_", "output_multiplier"},
        {DFLASH2, WEIGHTS, "successor_codebook", "x", "successor_codebook is missing"},
        {DFLASH, CONFIG, "\"mask_", "\"input_embedding_scale\": 8, \"mask_", "embedding_scale"},
        {DFLASH, CONFIG, "\"mask_", "\"use_swa\": true, \"mask_", "use_swa"},
        {DFLASH, CONFIG, "\"qwen3\"", "\"llama\"", "other than qwen3"},
        {DFLASH, CONFIG, "mask_token_id", "x", "mask_token_id must be"},
        {DFLASH, CONFIG, "mask_token_id\": ", "mask_token_id\": 9", "from 0 to 300"},
        {DFLASH, CONFIG, "block_size\": 8", "block_size\": 1", "block_size must be"},
        {DFLASH, CONFIG, "target_layer_ids", "x", "target_layer_ids must list"},
        {DFLASH, CONFIG, "layer_ids\": [", "layer_ids\": [3,", "from 0 to 2"},
        {DFLASH, CONFIG, "layer_ids\": [", "layer_ids\": [2,", "fc.weight is 32 x 64"},
        {DFLASH, CONFIG, "\"dtype\"", "\"is_causal\": true, \"x\"", "is_causal"},
        {DFLASH, CONFIG, "window\": true", "window\": false", "need use_sliding_window"},
        {DFLASH, CONFIG, "sliding_attention", "linear_attention", "layer type linear_attention"},
        {DFLASH, WEIGHTS, "hidden_norm", "x", "hidden_norm.weight is missing"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        copy_fixture(cases[i].fixture);
        edit(cases[i].name, cases[i].from, cases[i].to);
        expect_refusal(cases[i].message);
    }
}

static void test_equivalent_folders(void) {
    static const struct {
        const char *fixture, *name, *from, *to;
    } cases[] = {
        {"llama", CONFIG, "\n", "\r\n"},
        {BERT, POOLING, NULL, "\xef\xbb\xbf{\"pooling_mode\": \"mean\"}\r\n"},
        {BERT, "modules.json", NULL, "[]"},
        {BERT, TOKENIZER, "\"type\": \"WordPiece\",", ""},
        {"llama", CONFIG, "{\n  \"arch", "\xef\xbb\xbf{\"arch"},
        {"llama", "chat_template.jinja", "{% for", "\xef\xbb\xbf{% for"},
        {"llama", CONFIG, "\"head_dim\": 16", "\"head_dim\": null"},
        {"llama", CONFIG, "rope_parameters", "rope_scaling"},
        {"llama", CONFIG, "\"rope_theta\": 5000.0,\n    \"rope_type\": \"llama3\"\n  }",
         "\"type\": \"llama3\"}, \"rope_theta\": 5000"},
        {"llama", TOKENIZER, "[\n        \"h\",\n        \"e\"\n      ]", "\"h e\""},
        {"llama", WEIGHTS, "model.embed_tokens", "lm_head"},
        {"llama", WEIGHTS, "\"__metadata__\"",
         "\"lm_head.weight\":{\"dtype\":\"BF16\",\"shape\":[301,64],\"data_offsets\":[0,38528]},\"_"
         "_metadata__\""},
        {"smollm3", CONFIG, "no_rope_layer", "x"},
        {"smollm3", CONFIG, "interval\": 4", "interval\": 2"}, // the list overrides it
        {"smollm3", CONFIG, "tie_word_embeddings", "x"},
        {"lfm2", CONFIG,
         "null,\n  \"hidden_size\": 64,\n  \"initializer_range\": 0.02,\n  \"intermediate_size\": "
         "80,\n  \"layer_types",
         "[2], \"hidden_size\": 64, \"intermediate_size\": 80, \"x"}, // full_attn_idxs
        {"lfm2", CONFIG, "intermediate_size", "block_ff_dim"},
        {"lfm2", CONFIG, "conv_L_cache", "x"},
        {"lfm3", CONFIG, "conv_L_cache", "x"},
        {"qwen35", CONFIG, "layer_types", "x"},
        {"qwen35", WEIGHTS, "\"mtp.", "\"model.mtp."},
        {"qwen35", WEIGHTS, "language_model.", ""},
        {QWEN4, CONFIG, "indexed_attention", "full_attention"},
        {QWEN4, CONFIG, "hc_count", "x"},
        {QWEN4, CONFIG, "ngram_size", "x"},
        {QWEN4, CONFIG, "\"eos_token_id\": 293", "\"eos_token_id\": [293, 295]"},
        {DFLASH, CONFIG, "\"dflash_config\": {",
         "\"block_size\": 4, \"dflash_config\": {\"block_size\": 8,"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        infer_error error = {0};
        copy_fixture(cases[i].fixture);
        if (strstr(cases[i].to, "data_offsets")) { // make room for the second tensor
            disk_path path = disk_join(folder.text, WEIGHTS, "");
            REQUIRE(truncate(path.text, 2 * disk_file_size(path.text)) == 0, "%s", path.text);
        }
        REQUIRE(convert(&error), "%s", error.message);
        size_t size;
        void *expected = check_read_file(output.text, &size);
        edit(cases[i].name, cases[i].from, cases[i].to);
        CHECK(convert(&error) && scratch_holds(output.text, expected, size), "%s to %s: %s",
              cases[i].from, cases[i].to, error.message);
        free(expected);
    }
}

// -1 stands for a key that is absent.
static void test_dflash_windows(void) {
    static const struct {
        const char *from, *to;
        double window, is_causal;
    } cases[] = {
        {"\"dtype\"", "\"is_causal\": null, \"x\"", 12, true},
        {"\"dtype\"", "\"is_causal\": false, \"x\"", 12, false},
        {"\"full_attention\"\n  ]", "\"sliding_attention\"], \"is_causal\": true", 12, true},
        {"sliding_attention", "full_attention", -1, -1},
        {"layer_types", "x", -1, -1},
        {"\"layer_types\"", "\"max_window_layers\": 1, \"x\"", 12, true},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        copy_fixture(DFLASH);
        edit(CONFIG, cases[i].from, cases[i].to);
        infer_error error = {0};
        arena memory = {0};
        gguf g = {0};
        REQUIRE(convert(&error) &&
                    gguf_open(&g, &(gguf_source){.path = output.text}, &memory, &error),
                "%s: %s", cases[i].to, error.message);
        const gguf_value *window = gguf_find(&g, "dflash.attention.sliding_window");
        const gguf_value *causal = gguf_find(&g, "dflash.attention.causal");
        CHECK((window ? gguf_number_at(window, 0) : -1) == cases[i].window &&
                  (causal ? gguf_number_at(causal, 0) : -1) == cases[i].is_causal,
              "%s", cases[i].to);
        gguf_close(&g);
        arena_free(&memory);
    }
}

// As Windows PowerShell's > writes them. These files are ASCII.
static void test_utf16_files(void) {
    static const char *const names[] = {CONFIG, "chat_template.jinja"};
    infer_error error = {0};
    copy_fixture("llama");
    REQUIRE(convert(&error), "%s", error.message);
    size_t expected_size, size;
    void *expected = check_read_file(output.text, &expected_size);
    for (size_t i = 0; i < LENGTH_OF(names); i++) {
        disk_path path = disk_join(folder.text, names[i], "");
        char *ascii = check_read_file(path.text, &size), *wide = check_alloc(size + 1, 2);
        wide[0] = '\xff', wide[1] = '\xfe';
        for (size_t at = 0; at < size; at++) wide[2 * at + 2] = ascii[at];
        scratch_write(path.text, wide, 2 * size + 2);
        CHECK(convert(&error) && scratch_holds(output.text, expected, expected_size), "%s: %s",
              names[i], error.message);
        free(ascii);
        free(wide);
    }
    free(expected);
}

static infer_model *convert_and_load(infer_error *error) {
    infer_model_options options = {.scope = INFER_LOAD_VOCABULARY};
    return convert(error) ? infer_model_load(output.text, &options, error) : NULL;
}

static void test_chat_settings(void) {
    copy_fixture("llama");
    edit("chat_template.jinja", NULL, ""); // an empty file does not hide the settings' template
    edit("tokenizer_config.json", NULL,
         "{\"eos_token\": {\"content\": \"<|im_end|>\"},"
         " \"added_tokens_decoder\": {\"299\": {\"content\": \"<end>\", \"special\": true}},"
         " \"chat_template\": [{\"name\": \"default\", \"template\": \"plain\"},"
         "                     {\"name\": \"tool_use\", \"template\": \"tools\"}]}");
    edit("generation_config.json", NULL, "{\"eos_token_id\": [293, 295, 299], \"top_k\": 20}");
    infer_error error = {0};
    infer_model *model = convert_and_load(&error);
    REQUIRE(model, "%s", error.message);
    const char *template = infer_model_string(model, "tokenizer.chat_template");
    CHECK(template && strcmp(template, "plain") == 0, "the default template");
    CHECK(infer_model_describe(model)->eos == 295, "eos");
    CHECK(infer_token_flags(model, 293) & infer_token_flags(model, 299) & INFER_TOKEN_STOP,
          "stops");
    CHECK(infer_model_number(model, "general.sampling.top_k", 0) == 20, "top_k");
    infer_model_free(model);
}

static void test_stop_tokens(void) {
    copy_fixture("llama");
    edit("generation_config.json", NULL, "{\"eos_token_id\": [295, 293, 70, 71, 70]}");
    infer_error error = {0};
    infer_model *model = convert_and_load(&error);
    REQUIRE(model, "%s", error.message);
    static const infer_token stops[] = {295, 293, 70, 71};
    for (int i = 0; i < COUNT_OF(stops); i++)
        CHECK(infer_token_flags(model, stops[i]) & INFER_TOKEN_STOP, "token %d", stops[i]);
    infer_model_free(model);
    edit("generation_config.json", NULL, "{\"eos_token_id\": [70, 71, 72, 73]}");
    expect_refusal("more stop tokens than GGUF holds");
}

static void test_suppressed_tokens(void) {
    copy_fixture("llama");
    edit("generation_config.json", NULL, "{\"suppress_tokens\": [70, 99999, 72]}");
    infer_error error = {0};
    REQUIRE(convert(&error), "%s", error.message);
    gguf g;
    arena a = {0};
    bool is_open = gguf_open(&g, &(gguf_source){.path = output.text}, &a, &error);
    const gguf_value *ids = is_open ? gguf_find(&g, "tokenizer.ggml.suppress_tokens") : NULL;
    CHECK(ids && ids->count == 2 && gguf_number_at(ids, 0) == 70 && gguf_number_at(ids, 1) == 72,
          "the ids within the vocabulary: %s", error.message);
    gguf_close(&g);
    arena_free(&a);
}

// The expected ids are those of Hugging Face's tokenizers. "bc" must win over "ab", whose id is
// lower.
static void test_sentencepiece(void) {
    static const infer_token expected[] = {1, 10, 9, 4, 7, 5, 9, 4, 7, 8, 3};
    copy_fixture("llama");
    edit("tokenizer_config.json", NULL, "{\"eos_token\": \"</s>\"}");
    edit(TOKENIZER, NULL,
         "{\"added_tokens\": [{\"id\": 1, \"content\": \"<s>\", \"special\": true},"
         "                   {\"id\": 2, \"content\": \"</s>\", \"special\": true}],"
         " \"normalizer\": {\"type\": \"Sequence\", \"normalizers\": ["
         "   {\"type\": \"Prepend\", \"prepend\": \"▁\"},"
         "   {\"type\": \"Replace\", \"pattern\": {\"String\": \" \"}, \"content\": \"▁\"}]},"
         " \"post_processor\": {\"single\": [{\"SpecialToken\": {\"id\": \"<s>\"}}]},"
         " \"model\": {\"type\": \"BPE\", \"byte_fallback\": true, \"unk_token\": \"<unk>\","
         "   \"vocab\": {\"<unk>\": 0, \"<s>\": 1, \"</s>\": 2, \"<0x21>\": 3, \"▁\": 4, \"a\": 5,"
         "              \"b\": 6, \"c\": 7, \"ab\": 8, \"bc\": 9, \"▁a\": 10},"
         "   \"merges\": [\"b c\", \"▁ a\", \"a b\"]}}");
    infer_error error = {0};
    infer_model *model = convert_and_load(&error);
    REQUIRE(model, "%s", error.message);
    infer_token tokens[16];
    int count = infer_tokenize(model, "abc cabc cab!", 13, INFER_TOKENIZE_BOS, tokens, 16, &error);
    CHECK(count == LENGTH_OF(expected) && memcmp(tokens, expected, sizeof expected) == 0,
          "%d tokens", count);
    infer_model_free(model);
}

static void test_damaged_weights(void) {
    copy_fixture("llama-awkward");
    disk_path path = disk_join(folder.text, WEIGHTS, "");
    size_t size;
    char *bytes = check_read_file(path.text, &size);
    REQUIRE(bytes, "%s", path.text);
    for (size_t cut = 1; cut < size; cut = 2 * cut + 1) {
        scratch_write(path.text, bytes, size - cut);
        expect_refusal("cut short");
    }
    uint64_t seed = 1;
    for (int round = 0; round < 200; round++) {
        char *place = bytes + check_below(&seed, 1000), before = *place;
        *place = (char)('0' + check_below(&seed, 10));
        scratch_write(path.text, bytes, size);
        infer_error error = {0};
        CHECK(convert(&error) || error.message[0], "round %d", round);
        *place = before;
    }
    memset(bytes + size - 2, 0xff, 2);
    scratch_write(path.text, bytes, size);
    expect_refusal("not a number");
    free(bytes);
}

// The hash's constants come first in the file, and the multipliers first among them.
static void test_damaged_hash(void) {
    static const int64_t multipliers[] = {0, -1, INT64_MAX / 300};
    copy_fixture(QWEN4);
    disk_path path = disk_join(folder.text, WEIGHTS, "");
    size_t size;
    char *bytes = check_read_file(path.text, &size);
    REQUIRE(bytes, "%s", path.text);
    uint64_t header;
    memcpy(&header, bytes, sizeof header);
    for (size_t i = 0; i < LENGTH_OF(multipliers); i++) {
        memcpy(bytes + sizeof header + header, &multipliers[i], sizeof *multipliers);
        scratch_write(path.text, bytes, size);
        expect_refusal("layer_multipliers holds");
    }
    free(bytes);
}

static void test_output(void) {
    copy_fixture("llama");
    infer_error error = {0};
    CHECK(!convert_model(folder.text, output.text, &(convert_options){.type = "q3_k_m"}, &error) &&
              error.code == INFER_ERROR_ARGUMENT,
          "a bad type");
    CHECK(!convert_model(folder.text, disk_join(folder.text, WEIGHTS, "").text, NULL, &error) &&
              strstr(error.message, "not a GGUF"),
          "over the input: %s", error.message);
    CHECK(!convert_model(folder.text, disk_join(outputs.text, "absent/out.gguf", "").text, NULL,
                         &error) &&
              strstr(error.message, "cannot create"),
          "into no folder: %s", error.message);

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){50000, before.rlim_max});
    expect_refusal("cannot write");
    setrlimit(RLIMIT_FSIZE, &before);
}

// Ties go to the even neighbour, as IEEE 754 says.
static void test_rounding(void) {
    static const struct {
        const char *type;
        float value;
        uint16_t bits;
    } cases[] = {
        {"f16", 1 + 0x1p-11F, 0x3c00}, {"f16", 1 + 0x3p-11F, 0x3c02}, {"f16", -65504, 0xfbff},
        {"f16", 0x1p-25F, 0},          {"f16", 0x3p-25F, 2},          {"f16", 0x7ffp-25F, 0x400},
        {"bf16", 1 + 0x1p-8F, 0x3f80}, {"bf16", 1 + 0x3p-8F, 0x3f82}, {"bf16", -2, 0xc000},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        uint16_t bits;
        encoding_named(cases[i].type)->encode(&cases[i].value, 1, 1, &bits);
        CHECK(bits == cases[i].bits, "%s of %a is %04x", cases[i].type, cases[i].value, bits);
    }
    const encoding *f16 = encoding_named("f16");
    for (uint16_t bits = 0; bits <= 0x7c00; bits++) {
        float value;
        f16->decode(&bits, 1, &value);
        int exponent = bits >> 10, fraction = bits & 0x3ff;
        float expected =
            ldexpf((float)(fraction + (exponent ? 0x400 : 0)), exponent + !exponent - 25);
        CHECK(exponent == 31 ? !encoding_holds(f16, &value, 1) : value == expected, "%04x", bits);
    }
    CHECK(!encoding_holds(f16, &(float){70000}, 1), "too large for f16");
}

int main(void) {
    disk_path scratch = scratch_make();
    folder = disk_join(scratch.text, "model", "");
    outputs = disk_join(scratch.text, "outputs", "");
    output = disk_join(outputs.text, "out.gguf", "");
    if (!disk_make_folders(outputs.text, NULL)) abort();
    RUN(test_refusals);
    RUN(test_equivalent_folders);
    RUN(test_dflash_windows);
    RUN(test_utf16_files);
    RUN(test_chat_settings);
    RUN(test_stop_tokens);
    RUN(test_suppressed_tokens);
    RUN(test_sentencepiece);
    RUN(test_damaged_weights);
    RUN(test_damaged_hash);
    RUN(test_output);
    RUN(test_rounding);
    scratch_remove(scratch.text);
    return check_summary();
}
