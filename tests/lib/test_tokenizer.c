// test_tokenizer.c: the tokenizers against Hugging Face tokenizers, SentencePiece and llama.cpp,
// and on text and vocabularies that those never see.
#include "check.h"
#include "failing_allocator.h"
#include "tokenizer/pretokenizer.h"
#include "tokenizer/tokenizer.h"
#include "tokenizer/unicode.h"

#include <pthread.h>

#define KEY(name) "tokenizer.ggml." name

enum { MOST_TOKENS = 2048, BOS = INFER_TOKENIZE_BOS, SPECIAL = INFER_TOKENIZE_SPECIAL };

static const struct {
    const char *name;
    pretokenizer split;
    bool lossless, adds_bos;
} fixtures[] = {
    {"gpt-2", PRETOKENIZER_GPT2, true, false},
    {"smollm", PRETOKENIZER_SMOLLM, false, false}, // has no token for two bytes
    {"llama-bpe", PRETOKENIZER_LLAMA3, true, true},
    {"qwen2", PRETOKENIZER_QWEN2, true, false},
    {"qwen35", PRETOKENIZER_QWEN35, true, false},
    {"glm4", PRETOKENIZER_LLAMA3, true, false},
    {"minimax-m2", PRETOKENIZER_GPT4O, true, false},
    {"gpt-4o", PRETOKENIZER_GPT4O, true, false},
    {"kimi-k2", PRETOKENIZER_KIMI, true, false},
    {"joyai-llm", PRETOKENIZER_DEEPSEEK, true, false},
    {"inkling2", PRETOKENIZER_GPT4O, true, false},
    {"gemma4", PRETOKENIZER_NONE, true, true},
    {"sentencepiece", PRETOKENIZER_NONE, true, true}, // but for its leading space
    {"sentencepiece-bare", PRETOKENIZER_NONE, false, false},
};

// ---- Helpers

static bool is_sentencepiece(int fixture) {
    return strstr(fixtures[fixture].name, "sentencepiece");
}

typedef struct subject {
    arena memory;
    gguf file;
    const tokenizer *tokenizer;
    tokenizer_info info;
    infer_error error;
} subject;

static bool open_path(subject *s, const char *path) {
    *s = (subject){0};
    gguf_source source = {.path = path, .metadata_only = true};
    bool ok = gguf_open(&s->file, &source, &s->memory, &s->error);
    gguf_close(&s->file);
    return ok;
}

static void open_fixture(subject *s, const char *name) {
    char path[256];
    snprintf(path, sizeof path, "tests/fixtures/tokenizer/%s.gguf", name);
    if (open_path(s, path)) return;
    printf("%s\n", s->error.message);
    exit(1);
}

static bool load(subject *s) {
    s->tokenizer = tokenizer_load(&s->file, &s->memory, &s->info, &s->error);
    return s->tokenizer != NULL;
}

static void load_fixture(subject *s, const char *name) {
    open_fixture(s, name);
    if (load(s)) return;
    printf("%s: %s\n", name, s->error.message);
    exit(1);
}

typedef struct list {
    int count;
    infer_token items[MOST_TOKENS];
} list;

static list encode(const subject *s, text input, unsigned flags) {
    list l = {0};
    l.count = tokenizer_encode(s->tokenizer, input, flags, l.items, MOST_TOKENS, NULL);
    return l;
}

static bool same(list a, list b) {
    return a.count == b.count && a.count >= 0 && a.count <= MOST_TOKENS &&
           memcmp(a.items, b.items, (size_t)a.count * sizeof *a.items) == 0;
}

// The numbers from *at up to the next -1.
static list next_list(const gguf_value *numbers, uint64_t *at) {
    list l = {0};
    for (double number; (number = gguf_number_at(numbers, (*at)++)) >= 0;)
        l.items[l.count++] = (infer_token)number;
    return l;
}

static infer_token token_named(const subject *s, const char *name) {
    for (infer_token token = 0; token < s->info.n_tokens; token++)
        if (text_is(tokenizer_text(s->tokenizer, token), name)) return token;
    return -1;
}

static bool round_trips(const subject *s, text input, bool leading_space) {
    infer_token *tokens = check_alloc(input.size + 1, sizeof *tokens);
    int count = tokenizer_encode(s->tokenizer, input, 0, tokens, (int)input.size + 1, NULL);
    bool ok = count >= 0;
    size_t at = 0;
    for (int i = 0; ok && i < count; i++) {
        text part = tokenizer_text(s->tokenizer, tokens[i]);
        if (i == 0 && leading_space) {
            ok = part.data[0] == ' ';
            part = (text){part.data + 1, part.size - 1};
        }
        ok = ok && part.size <= input.size - at && !memcmp(input.data + at, part.data, part.size);
        at += part.size;
    }
    free(tokens);
    return ok && at == input.size;
}

// ---- Against other implementations

static void check_ids(const subject *s, const char *name, const char *key, unsigned flags) {
    const gguf_value *texts = gguf_find(&s->file, "test.texts"), *ids = gguf_find(&s->file, key);
    reader items = texts->items;
    for (uint64_t i = 0, at = 0; i < texts->count; i++) {
        text input = reader_text(&items);
        CHECK(same(encode(s, input, flags), next_list(ids, &at)), "%s, %s: '%.*s'", name, key,
              TEXT_ARGS(input));
    }
}

static void test_ids(void) {
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        subject s;
        load_fixture(&s, fixtures[i].name);
        check_ids(&s, fixtures[i].name, "test.ids", 0);
        if (!is_sentencepiece(i)) check_ids(&s, fixtures[i].name, "test.special_ids", SPECIAL);
        arena_free(&s.memory);
    }
}

static list split(pretokenizer kind, text rest) {
    list sizes = {0};
    for (size_t size, left = 0; rest.size; left -= size) {
        if (!left) left = pretokenizer_section(kind, rest);
        size = pretokenizer_next(kind, (text){rest.data, left});
        sizes.items[sizes.count++] = (int)size;
        rest = (text){rest.data + size, rest.size - size};
    }
    return sizes;
}

static void test_pieces(void) {
    for (int i = 0; fixtures[i].split; i++) {
        subject s;
        open_fixture(&s, fixtures[i].name);
        const gguf_value *texts = gguf_find(&s.file, "test.texts");
        reader items = texts->items;
        for (uint64_t j = 0, at = 0; j < texts->count; j++) {
            text input = reader_text(&items);
            list expected = next_list(gguf_find(&s.file, "test.pieces"), &at);
            CHECK(same(split(fixtures[i].split, input), expected), "%s: '%.*s'", fixtures[i].name,
                  TEXT_ARGS(input));
        }
        arena_free(&s.memory);
    }
}

// llama.cpp's format: PATH.inp has texts between separators, and PATH.out a line of ids for each.
static void check_published(const char *folder, const char *name) {
    static const char separator[] = "\n__ggml_vocab_test__\n";
    char stem[1024], path[1100];
    snprintf(stem, sizeof stem, "%s/ggml-vocab-%s.gguf", folder, name);
    size_t size;
    snprintf(path, sizeof path, "%s.inp", stem);
    char *inputs = check_read_file(path, &size);
    REQUIRE(inputs, "%s is missing", path);
    snprintf(path, sizeof path, "%s.out", stem);
    char *outputs = check_read_file(path, &size), *line = outputs;
    subject s;
    bool ok = open_path(&s, stem) && load(&s) && outputs;
    CHECK(ok, "%s: %s", stem, s.error.message);
    for (char *at = inputs, *end; ok && (end = strstr(at, separator));) {
        text input = {at, (size_t)(end - at)};
        list expected = {0};
        while (*line == ' ') expected.items[expected.count++] = (int)strtol(line, &line, 10);
        CHECK(same(encode(&s, input, 0), expected), "%s: '%.*s'", name, TEXT_ARGS(input));
        line += *line == '\n';
        at = end + strlen(separator);
    }
    CHECK(ok && line == outputs + size, "%s: cases were left over", name);
    arena_free(&s.memory);
    free(inputs);
    free(outputs);
}

// ---- Any bytes

static void test_utf8(void) {
    static const struct {
        const char *name, *bytes;
        unsigned class_bit, size;
    } cases[] = {
        {"the end", "", 0, 0},
        {"first past ASCII", "\xc2\x80", UNICODE_OTHER, 2},
        {"letter new in Unicode 16", "\xf0\x90\xb5\x8a", UNICODE_CASELESS, 4},
        {"punctuation", "\xc2\xa1", UNICODE_OTHER_SIGN, 2},
        {"a symbol", "\xe2\x82\xac", UNICODE_OTHER_SIGN, 3},
        {"last mark", "\xf3\xa0\x87\xaf", UNICODE_OTHER_MARK, 4},
        {"last code point", "\xf4\x8f\xbf\xbf", UNICODE_OTHER, 4},
        {"past the last", "\xf4\x90\x80\x80", UNICODE_OTHER, 1},
        {"overlong letter", "\xc1\x81", UNICODE_OTHER, 1},
        {"surrogate", "\xed\xa0\x80", UNICODE_OTHER, 1},
        {"cut short", "\xe4\xb8", UNICODE_OTHER, 1},
        {"interrupted", "\xe4\xb8x", UNICODE_OTHER, 1},
        {"stray continuations", "\x84\x80", UNICODE_OTHER, 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        unicode_char c = unicode_at(text_of(cases[i].bytes), 0);
        CHECK(c.class_bit == cases[i].class_bit && c.size == cases[i].size, "%s", cases[i].name);
    }
}

static void test_random_bytes_round_trip(void) {
    static const char common[] = " \n\r'sa1.<\xc3\xe4\xb8\xad\xf0\x9f";
    uint64_t seed = 1;
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        if (!fixtures[i].lossless) continue;
        subject s;
        load_fixture(&s, fixtures[i].name);
        for (int trial = 0; trial < 2000; trial++) {
            size_t size = 1 + (size_t)check_below(&seed, 40);
            uint8_t *bytes = check_alloc(size, 1); // exact, for the sanitizers
            for (size_t at = 0; at < size; at++)
                bytes[at] = check_below(&seed, 2) ? common[check_below(&seed, COUNT_OF(common))]
                                                  : check_below(&seed, 256);
            CHECK(round_trips(&s, (text){(char *)bytes, size}, is_sentencepiece(i)), "%s, trial %d",
                  fixtures[i].name, trial);
            free(bytes);
        }
        arena_free(&s.memory);
    }
}

typedef struct long_run {
    const subject *subject;
    const char *unit;
    size_t size;
    bool leading_space, ok;
} long_run;

static void *encode_long_run(void *argument) {
    long_run *run = argument;
    size_t unit = strlen(run->unit), size = run->size / unit * unit;
    char *bytes = check_alloc(size, 1);
    for (size_t at = 0; at < size; at++) bytes[at] = run->unit[at % unit];
    run->ok = round_trips(run->subject, (text){bytes, size}, run->leading_space);
    free(bytes);
    return NULL;
}

// Quadratic work on 1 MB would not finish. The runs of a vocabulary share it, each on a thread.
static void test_long_runs_on_small_stacks(void) {
    static const char *const units[] = {"a",   "1",        " ", "\n",        "中", "\xff",
                                        " \n", "<|im_end", "A", "A\xcc\x81", "a ", "\x7f"};
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    REQUIRE(pthread_attr_setstacksize(&small_stack, (size_t)256 << 10) == 0, "stack size");
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        if (strcmp(fixtures[i].name, "sentencepiece-bare") == 0) continue;
        subject s;
        load_fixture(&s, fixtures[i].name);
        long_run runs[COUNT_OF(units)];
        pthread_t threads[COUNT_OF(units)];
        for (int j = 0; j < COUNT_OF(units); j++) {
            bool is_long = check_full() || j == (i + 1) % COUNT_OF(units);
            size_t size = is_long ? 1 << 20 : 1 << 13;
            runs[j] = (long_run){&s, units[j], size, is_sentencepiece(i), false};
            if (pthread_create(&threads[j], &small_stack, encode_long_run, &runs[j])) abort();
        }
        for (int j = 0; j < COUNT_OF(units); j++) {
            pthread_join(threads[j], NULL);
            CHECK(runs[j].ok, "%s, unit %d", fixtures[i].name, j);
        }
        arena_free(&s.memory);
    }
    pthread_attr_destroy(&small_stack);
}

// ---- The interface

static void test_one_bos(void) {
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        subject s;
        load_fixture(&s, fixtures[i].name);
        char templated[64];
        snprintf(templated, sizeof templated, "%sa", tokenizer_text(s.tokenizer, s.info.bos).data);
        const struct {
            const char *input;
            unsigned flags;
            int n_bos;
        } cases[] = {
            {"a", 0, 0},
            {"", BOS, fixtures[i].adds_bos},
            {"a", BOS | SPECIAL, fixtures[i].adds_bos},
            {templated, 0, 0},
            {templated, BOS, fixtures[i].adds_bos},
            {templated, BOS | SPECIAL, 1},
        };
        for (int j = 0; j < COUNT_OF(cases); j++) {
            list l = encode(&s, text_of(cases[j].input), cases[j].flags);
            int n_bos = 0;
            for (int k = 0; k < l.count; k++) n_bos += l.items[k] == s.info.bos;
            CHECK(n_bos == cases[j].n_bos && (!n_bos || l.items[0] == s.info.bos), "%s, case %d",
                  fixtures[i].name, j);
        }
        arena_free(&s.memory);
    }
}

static void test_space_returns_after_a_special_token(void) {
    subject s;
    load_fixture(&s, "sentencepiece");
    list expected = encode(&s, text_of("the"), 0), after = encode(&s, text_of("and"), 0);
    expected.items[expected.count++] = s.info.eos;
    for (int i = 0; i < after.count; i++) expected.items[expected.count++] = after.items[i];
    CHECK(same(encode(&s, text_of("the</s>and"), SPECIAL), expected), "both sides begin a text");
    arena_free(&s.memory);
}

static void test_which_tokens_text_can_spell(void) {
    static const struct {
        const char *name;
        unsigned flags;
        bool is_one_token;
    } cases[] = {
        {"<think>", SPECIAL, true},
        {"<think>", 0, true},
        {"<think>", INFER_TOKENIZE_PLAIN, false},
        {"<|im_end|>", SPECIAL, true},
        {"<|im_end|>", 0, false},
        {"<|im_end|>", INFER_TOKENIZE_PLAIN, false},
    };
    subject s;
    load_fixture(&s, "qwen2");
    for (int i = 0; i < COUNT_OF(cases); i++) {
        list ids = encode(&s, text_of(cases[i].name), cases[i].flags);
        char spelled[64] = "";
        for (int at = 0, size = 0; at < ids.count; at++)
            size += snprintf(spelled + size, sizeof spelled - (size_t)size, "%s",
                             tokenizer_text(s.tokenizer, ids.items[at]).data);
        CHECK((ids.count == 1) == cases[i].is_one_token && strcmp(spelled, cases[i].name) == 0,
              "case %d: %d tokens spell %s", i, ids.count, spelled);
    }
    arena_free(&s.memory);
}

static void test_texts_and_flags(void) {
    enum { CONTROL = INFER_TOKEN_CONTROL, STOP = INFER_TOKEN_STOP };
    static const struct {
        const char *fixture, *name;
        unsigned flags;
    } cases[] = {
        {"qwen2", " ", 0},
        {"qwen2", "中", 0},
        {"qwen2", "<think>", 0},
        {"qwen2", "", 0}, // unused
        {"qwen2", "<|im_start|>", CONTROL},
        {"qwen2", "<|im_end|>", CONTROL | STOP}, // by its name alone
        {"glm4", "<|user|>", CONTROL | STOP},
        {"glm4", "<|observation|>", CONTROL | STOP},
        {"glm4", "<|return|>", CONTROL},
        {"minimax-m2", "[e~[", CONTROL | STOP},
        {"minimax-m2", "<|user|>", CONTROL},
        {"gpt-4o", "<|return|>", CONTROL | STOP},
        {"gpt-4o", "<|call|>", CONTROL | STOP},
        {"gpt-4o", "<|end|>", CONTROL},
        {"kimi-k2", "[EOS]", CONTROL | STOP},
        {"kimi-k2", "[EOT]", CONTROL | STOP},
        {"joyai-llm", "<｜end▁of▁sentence｜>", CONTROL | STOP},
        {"joyai-llm", "<｜User｜>", CONTROL}, // typed as user-defined
        {"inkling2", "<|content_model_end_sampling|>", CONTROL | STOP},
        {"inkling2", "<|end_message|>", CONTROL},
        {"gemma4", "<eos>", CONTROL | STOP}, // typed as normal
        {"gemma4", "<turn|>", CONTROL | STOP},
        {"gemma4", "<|tool_response>", CONTROL | STOP},
        {"gemma4", "<channel|>", CONTROL}, // typed as user-defined
        {"gemma4", "</s>", 0},
        {"sentencepiece", "\xff", 0},
        {"sentencepiece", "  ", 0},
        {"sentencepiece", "<unk>", CONTROL},
        {"sentencepiece", "</s>", CONTROL | STOP},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        subject s;
        load_fixture(&s, cases[i].fixture);
        infer_token token = token_named(&s, cases[i].name);
        CHECK(token >= 0 && tokenizer_flags(s.tokenizer, token) == cases[i].flags, "case %d", i);
        CHECK(strcmp(tokenizer_text(s.tokenizer, token).data, cases[i].name) == 0, "NUL of %d", i);
        const infer_token outside[] = {-1, s.info.n_tokens};
        for (int j = 0; j < COUNT_OF(outside); j++)
            CHECK(!*tokenizer_text(s.tokenizer, outside[j]).data &&
                      !tokenizer_flags(s.tokenizer, outside[j]),
                  "token %d", outside[j]);
        arena_free(&s.memory);
    }
}

static void test_capacity_and_arguments(void) {
    subject s;
    load_fixture(&s, "qwen2");
    const text input = text_of("1 2 3");
    list all = encode(&s, input, 0);
    infer_token two[3] = {-1, -1, -1};
    CHECK(tokenizer_encode(s.tokenizer, input, 0, two, 2, NULL) == 5, "counts past the capacity");
    CHECK(two[0] == all.items[0] && two[1] == all.items[1] && two[2] == -1, "writes two");
    CHECK(tokenizer_encode(s.tokenizer, input, 0, NULL, 0, NULL) == 5, "only counts");
    CHECK(tokenizer_encode(s.tokenizer, (text){NULL, 0}, 0, NULL, 0, NULL) == 0, "no text");
    const struct {
        const char *cause;
        text input;
        infer_token *tokens;
        unsigned flags;
        int capacity;
    } cases[] = {
        {"text is NULL", {NULL, 1}, two, 0, 2},
        {"the limit is", {"", SIZE_MAX}, two, 0, 2},
        {"flags", input, two, 8, 2},
        {"exclude each other", input, two, SPECIAL | INFER_TOKENIZE_PLAIN, 2},
        {"at least 0", input, two, 0, -1},
        {"tokens is NULL", input, NULL, 0, 2},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        int count = tokenizer_encode(s.tokenizer, cases[i].input, cases[i].flags, cases[i].tokens,
                                     cases[i].capacity, &s.error);
        CHECK(count == -1 && s.error.code == INFER_ERROR_ARGUMENT &&
                  strstr(s.error.message, cases[i].cause),
              "%s", cases[i].cause);
    }
    arena_free(&s.memory);
}

// ---- Changed metadata

typedef enum change_kind {
    REMOVE,
    SET_COUNT,
    SET_TYPE,
    SET_FIRST, // the bits of the first number
    SET_STRING,
    SET_LONG_STRING,
} change_kind;

typedef struct change {
    const char *key;
    change_kind kind;
    uint32_t number;
    const char *string;
} change;

static void apply(subject *s, change c) {
    gguf_value *v = (gguf_value *)gguf_find(&s->file, c.key);
    if (c.kind == REMOVE) {
        memmove(v, v + 1, (size_t)(s->file.values + --s->file.n_values - v) * sizeof *v);
    } else if (c.kind == SET_COUNT) {
        v->count = c.number;
    } else if (c.kind == SET_TYPE) {
        v->type = c.number;
    } else if (c.kind == SET_FIRST) {
        memcpy((uint8_t *)v->items.data + v->items.pos, &c.number, sizeof c.number);
    } else {
        uint64_t size = c.kind == SET_STRING ? strlen(c.string) : c.number;
        uint8_t *bytes = arena_alloc(&s->memory, sizeof size + size + 1, 1, NULL);
        memcpy(bytes, &size, sizeof size);
        if (c.kind == SET_STRING) memcpy(bytes + sizeof size, c.string, size);
        v->items = (reader){.data = bytes, .size = sizeof size + size};
        v->count = 1;
    }
}

static void test_refusals(void) {
    enum { U32 = 4, F32 = 6, STRING = 8, QUIET_NAN = 0x7fc00000 };
    static const struct {
        const char *fixture;
        change change;
        const char *message;
    } cases[] = {
        {"qwen2",
         {KEY("model"), SET_STRING, 0, "t5"},
         "'t5' is not supported; infer runs gpt2, llama, gemma4"},
        {"qwen2", {KEY("pre"), SET_STRING, 0, "tekken"}, "'tekken' is not supported; infer runs g"},
        {"qwen2",
         {KEY("pre"), SET_STRING, 0, "jina"},
         "gpt-2, smollm, llama-bpe, smaug-bpe, qwen2, qwen35, glm4, minimax-m2, gpt-4o, kimi-k2"},
        {"qwen2", {KEY("pre"), REMOVE, 0, NULL}, "pre is missing"},
        {"qwen2", {KEY("model"), REMOVE, 0, NULL}, "model is missing"},
        {"qwen2", {KEY("model"), SET_TYPE, U32, NULL}, "model must be"},
        {"qwen2", {KEY("tokens"), REMOVE, 0, NULL}, "tokens is missing"},
        {"qwen2", {KEY("tokens"), SET_TYPE, U32, NULL}, "tokens must be"},
        {"qwen2", {KEY("tokens"), SET_COUNT, 0, NULL}, "tokens has 0 entries"},
        {"qwen2", {KEY("tokens"), SET_LONG_STRING, 4097, NULL}, "token 0 has 4097 bytes"},
        {"qwen2", {KEY("token_type"), SET_COUNT, 9, NULL}, "token_type has 9 entries"},
        {"qwen2", {KEY("token_type"), SET_TYPE, STRING, NULL}, "token_type must be"},
        {"qwen2", {KEY("token_type"), SET_FIRST, 7, NULL}, "token_type of token 0 is 7"},
        {"qwen2", {KEY("merges"), REMOVE, 0, NULL}, "merges is missing"},
        {"qwen2", {KEY("merges"), SET_STRING, 0, "abc"}, "'abc', is not a pair"},
        {"qwen2", {KEY("merges"), SET_STRING, 0, "ab "}, "is not a pair"},
        {"qwen2", {KEY("bos_token_id"), SET_FIRST, 489, NULL}, "bos_token_id is 489"},
        {"qwen2", {KEY("eos_token_id"), SET_FIRST, INT_MAX, NULL}, "eos_token_id is 2147483647"},
        {"qwen2", {KEY("eos_token_id"), SET_TYPE, F32, NULL}, "eos_token_id must be"},
        {"sentencepiece", {KEY("scores"), REMOVE, 0, NULL}, "scores is missing"},
        {"sentencepiece", {KEY("scores"), SET_COUNT, 9, NULL}, "scores has 9 entries"},
        {"sentencepiece", {KEY("scores"), SET_FIRST, QUIET_NAN, NULL}, "is not a number"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        subject s;
        open_fixture(&s, cases[i].fixture);
        apply(&s, cases[i].change);
        infer_status code = i < 4 ? INFER_ERROR_UNSUPPORTED : INFER_ERROR_FORMAT;
        CHECK(!load(&s) && s.error.code == code && strstr(s.error.message, cases[i].message),
              "wanted '%s', got '%s'", cases[i].message, s.error.message);
        arena_free(&s.memory);
    }
}

// llama.cpp's converter names SmolLM3's tokenizer smaug-bpe, but it splits text as llama-bpe does.
static void test_smollm3_takes_pieces_whole(void) {
    static const char *const architectures[] = {"smollm3", "llama"};
    subject original;
    load_fixture(&original, "llama-bpe");
    for (int i = 0; i < COUNT_OF(architectures); i++) {
        subject s;
        open_fixture(&s, "llama-bpe");
        apply(&s, (change){KEY("pre"), SET_STRING, 0, "smaug-bpe"});
        apply(&s, (change){"general.architecture", SET_STRING, 0, architectures[i]});
        REQUIRE(load(&s), "%s", s.error.message);
        int n_unlike = 0;
        for (infer_token token = 0; token < s.info.n_tokens; token++) {
            text piece = tokenizer_text(s.tokenizer, token);
            n_unlike += !same(encode(&s, piece, 0), encode(&original, piece, 0));
        }
        CHECK((n_unlike == 0) == (i == 0), "%s: %d tokens differ", architectures[i], n_unlike);
        arena_free(&s.memory);
    }
    arena_free(&original.memory);
}

static void test_aliases(void) {
    static const char *const cases[][2] = {
        {"gpt-2", "a.x-4.0"},    {"gpt-2", "trillion"},         {"smollm", "starcoder"},
        {"llama-bpe", "llama3"}, {"qwen2", "deepseek-r1-qwen"}, {"joyai-llm", "deepseek-v3"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        subject s;
        open_fixture(&s, cases[i][0]);
        apply(&s, (change){KEY("pre"), SET_STRING, 0, cases[i][1]});
        CHECK(load(&s), "%s: %s", cases[i][1], s.error.message);
        if (s.tokenizer) check_ids(&s, cases[i][1], "test.ids", 0);
        arena_free(&s.memory);
    }
}

// Without types every token is ordinary, as "</s>" is for Qwen.
static void test_stops_without_types(void) {
    subject s;
    open_fixture(&s, "qwen2");
    apply(&s, (change){KEY("token_type"), REMOVE, 0, NULL});
    apply(&s, (change){KEY("eos_token_id"), SET_FIRST, 5, NULL});
    REQUIRE(load(&s), "%s", s.error.message);
    CHECK(tokenizer_flags(s.tokenizer, 5) == INFER_TOKEN_STOP, "the EOS, whatever its name");
    CHECK(tokenizer_flags(s.tokenizer, token_named(&s, "<|im_end|>")) & INFER_TOKEN_STOP, "name");

    apply(&s, (change){KEY("tokens"), SET_STRING, 0, "</s>"});
    apply(&s, (change){KEY("bos_token_id"), REMOVE, 0, NULL});
    apply(&s, (change){KEY("eos_token_id"), REMOVE, 0, NULL});
    REQUIRE(load(&s), "%s", s.error.message);
    CHECK(tokenizer_flags(s.tokenizer, 0) == 0, "an ordinary </s>");
    CHECK(s.info.n_tokens == 1 && s.info.bos == -1 && s.info.eos == -1, "no BOS or EOS");
    arena_free(&s.memory);
}

static void test_minimax_stops_after_a_middle(void) {
    static const char *const names[] = {"<fim_pad>", "<reponame>"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        subject s;
        open_fixture(&s, "minimax-m2");
        apply(&s, (change){KEY("token_type"), REMOVE, 0, NULL});
        apply(&s, (change){KEY("tokens"), SET_STRING, 0, names[i]});
        apply(&s, (change){KEY("bos_token_id"), REMOVE, 0, NULL});
        apply(&s, (change){KEY("eos_token_id"), REMOVE, 0, NULL});
        CHECK(load(&s) && tokenizer_flags(s.tokenizer, 0) & INFER_TOKEN_STOP, "%s: %s", names[i],
              s.error.message);
        arena_free(&s.memory);
    }
}

static void test_end_of_a_message_is_no_stop(void) {
    subject s;
    load_fixture(&s, "gpt-4o");
    infer_token end = token_named(&s, "<|end|>");
    apply(&s, (change){KEY("eos_token_id"), SET_FIRST, (uint32_t)end, NULL});
    CHECK(load(&s) && tokenizer_flags(s.tokenizer, end) == INFER_TOKEN_CONTROL, "named as EOS");
    arena_free(&s.memory);
}

static void test_failing_allocations(void) {
    char input[2000] = "a <think>";
    memset(input + strlen(input), 'a', 1500); // the scratch space has to grow
    for (int i = 0; i < COUNT_OF(fixtures); i++) {
        subject s;
        open_fixture(&s, fixtures[i].name);
        int count = -1, n_failures = 0;
        for (; count < 0 && n_failures < 20; n_failures += count < 0) {
            failing_allocator b = {.left = n_failures};
            arena memory = {.allocator = failing_hooks(&b)};
            infer_error error = {0};
            const tokenizer *t = tokenizer_load(&s.file, &memory, &s.info, &error);
            if (t) count = tokenizer_encode(t, text_of(input), 0, NULL, 0, &error);
            arena_free(&memory);
            CHECK(b.live == 0 && (b.left < 0) == (count < 0) &&
                      (count < 0) == (error.code == INFER_ERROR_MEMORY),
                  "%s, allocation %d", fixtures[i].name, n_failures);
        }
        CHECK(count > 0 && n_failures > 0, "%s: %d allocations", fixtures[i].name, n_failures);
        arena_free(&s.memory);
    }
}

// With a folder of published vocabularies as its argument, the program checks only those.
int main(int argc, char **argv) {
    if (argc > 1) {
        check_published(argv[1], "gpt-2");
        check_published(argv[1], "llama-spm");
        check_finish("published vocabularies");
        return check_summary();
    }
    RUN(test_ids);
    RUN(test_pieces);
    RUN(test_utf8);
    RUN(test_random_bytes_round_trip);
    RUN(test_long_runs_on_small_stacks);
    RUN(test_one_bos);
    RUN(test_space_returns_after_a_special_token);
    RUN(test_which_tokens_text_can_spell);
    RUN(test_texts_and_flags);
    RUN(test_capacity_and_arguments);
    RUN(test_refusals);
    RUN(test_aliases);
    RUN(test_smollm3_takes_pieces_whole);
    RUN(test_stops_without_types);
    RUN(test_minimax_stops_after_a_middle);
    RUN(test_end_of_a_message_is_no_stop);
    RUN(test_failing_allocations);
    return check_summary();
}
