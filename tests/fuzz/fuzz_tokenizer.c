// The tokenizers under libFuzzer. An input that begins like GGUF is a vocabulary, and is given its
// own last bytes to tokenize. Any other is text for each of the fixtures.
#include "common/util.h"
#include "fuzz_corpus.h"
#include "models.h"

enum { N_LOSSLESS = 9, TAIL_BYTES = 256 };

// Those that have a token for each byte, and change no spaces, come first.
static const char *const names[] = {
    "glm4",
    "gpt-2",
    "gpt-4o",
    "joyai-llm",
    "kimi-k2",
    "llama-bpe",
    "minimax-m2",
    "qwen2",
    "qwen35",
    "smollm",
    "gemma4",
    "sentencepiece",
    "sentencepiece-bare",
    "../embed/bert-mean",
};
static infer_model *models[LENGTH_OF(names)];
static const infer_model_options options = {.scope = INFER_LOAD_VOCABULARY};

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    static const char *const texts[] = {
        "I'LL pay  1234567 \xe2\x82\xac,\r\n\r\n\tOK?!  ",
        "<|im_end|></s> \xe4\xbd\xa0\xe5\xa5\xbd e\xcc\x81 \xf0\x9f\x98\x80 \xe2\x96\x81 \xe4\xbd",
    };
    for (size_t i = 0; i < LENGTH_OF(names); i++) {
        disk_path path = disk_join(FIXTURES "tokenizer", names[i], ".gguf");
        size_t size = 0;
        void *seed = check_read_file(path.text, &size);
        corpus_add(*argc, *argv, i, seed, size);
        free(seed);
        models[i] = model_open(path.text, options);
    }
    for (size_t i = 0; i < LENGTH_OF(texts); i++)
        corpus_add(*argc, *argv, LENGTH_OF(names) + i, texts[i], strlen(texts[i]));
    return 0;
}

// Returns whether the tokens spell the text. There is room for exactly as many as were counted.
static bool tokenize(const infer_model *model, const char *string, size_t size, unsigned flags) {
    int n = infer_tokenize(model, string, size, flags, NULL, 0, NULL);
    if (n < 0) return false;
    infer_token *tokens = check_alloc((size_t)n, sizeof *tokens);
    if (infer_tokenize(model, string, size, flags, tokens, n, NULL) != n) abort();
    buffer spelled = {0};
    buffer_add(&spelled, "", 0);
    for (int i = 0; i < n; i++) {
        if (tokens[i] < 0 || tokens[i] >= infer_model_describe(model)->n_vocab) abort();
        size_t n_bytes = 0;
        const char *bytes = infer_token_text(model, tokens[i], &n_bytes);
        if (bytes[n_bytes]) abort();
        buffer_add(&spelled, bytes, n_bytes);
    }
    bool is_same = spelled.size == size && memcmp(spelled.data, string, size) == 0;
    buffer_free(&spelled);
    free(tokens);
    return is_same;
}

static void try_vocabulary(const char *data, size_t size) {
    infer_error error = {0};
    infer_model *model = infer_model_load_memory(&(infer_bytes){data, size}, 1, &options, &error);
    if (!model == !error.code) abort();
    size_t tail = size < TAIL_BYTES ? size : TAIL_BYTES;
    if (model) tokenize(model, data + size - tail, tail, (unsigned)(size % 4));
    infer_model_free(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *string = (const char *)data;
    if (size >= 4 && memcmp(string, "GGUF", 4) == 0) return try_vocabulary(string, size), 0;
    if (size > 1024) return 0; // long texts are slow, and tested elsewhere
    for (size_t i = 0; i < LENGTH_OF(names); i++)
        if (!tokenize(models[i], string, size, size % 2 ? INFER_TOKENIZE_SPECIAL : 0) &&
            i < N_LOSSLESS)
            abort();
    return 0;
}
