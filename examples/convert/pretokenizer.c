// pretokenizer.c: GGUF records only a name for what happens to text before BPE. So the steps of the
// normalizer and the pre-tokenizer are written out as one line, which is looked up in a table.
#include "convert/pretokenizer.h"

#include "common/util.h"

#include <string.h>

#define WORDS(letter, digits, not_symbols)                                                         \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" letter "+|" digits                       \
    "| ?[^\\s" not_symbols "]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define SPLIT(pattern) "Split(" pattern ") ByteLevel"

// LFM's spelling of Llama 3's pattern.
#define LFM_WORDS                                                                                  \
    "'(?i:[sdmt]|ll|ve|re)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}"                              \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]|\\s+(?!\\S)|\\s"

static const pretokenizer pretokenizers[] = {
    {"ByteLevel(regex)", "gpt-2", false, false, false},
    {"Digits(each) ByteLevel(regex)", "smollm", false, false, false},
    {SPLIT(WORDS("\\p{L}", "\\p{N}{1,3}", "\\p{L}\\p{N}")), "llama-bpe", false, false, false},
    {SPLIT(LFM_WORDS), "lfm2", false, false, false},
    {SPLIT(WORDS("\\p{L}", "\\p{N}", "\\p{L}\\p{N}")), "qwen2", false, false, false},
    {SPLIT(WORDS("[\\p{L}\\p{M}]", "\\p{N}", "\\p{L}\\p{M}\\p{N}")), "qwen35", false, false, false},
    {"Prepend(▁) Replace( ,▁)", "default", true, true, false},
    {"Replace( ,▁)", "default", true, false, false},
    {"Metaspace(▁,prefix)", "default", true, true, false},
    {"Metaspace(▁)", "default", true, false, false},
    {"BertNormalizer BertPreTokenizer", "default", false, false, true},
};

static const char *text_at(const json *object, const char *key) {
    return json_string(json_get(object, key), "");
}

static bool flag_at(const json *object, const char *key, bool fallback) {
    return json_bool(json_get(object, key), fallback);
}

static void describe_options(const json *step, const char *type, buffer *line) {
    const json *pattern = json_get(step, "pattern");
    if (strcmp(type, "Split") == 0) {
        buffer_format(line, "(%s)", text_at(pattern, "Regex"));
        if (!json_equals(json_get(step, "behavior"), "Isolated") || flag_at(step, "invert", false))
            buffer_add_string(line, "(not isolated)");
    } else if (strcmp(type, "ByteLevel") == 0) {
        if (flag_at(step, "use_regex", true)) buffer_add_string(line, "(regex)");
        if (flag_at(step, "add_prefix_space", false)) buffer_add_string(line, "(prefix)");
    } else if (strcmp(type, "Digits") == 0) {
        if (flag_at(step, "individual_digits", false)) buffer_add_string(line, "(each)");
    } else if (strcmp(type, "BertNormalizer") == 0) {
        if (!flag_at(step, "clean_text", true)) buffer_add_string(line, "(no clean_text)");
        if (!flag_at(step, "handle_chinese_chars", true))
            buffer_add_string(line, "(no handle_chinese_chars)");
    } else if (strcmp(type, "Prepend") == 0) {
        buffer_format(line, "(%s)", text_at(step, "prepend"));
    } else if (strcmp(type, "Replace") == 0) {
        buffer_format(line, "(%s,%s)", text_at(pattern, "String"), text_at(step, "content"));
    } else if (strcmp(type, "Metaspace") == 0) {
        bool adds_space = !json_equals(json_get(step, "prepend_scheme"), "never") &&
                          flag_at(step, "add_prefix_space", true);
        buffer_format(line, "(%s%s%s)", text_at(step, "replacement"), adds_space ? ",prefix" : "",
                      flag_at(step, "split", false) ? ",split" : "");
    }
}

// Appends a step, or each step of a sequence, to the line. The JSON parser's depth limit bounds the
// recursion.
static void describe(const json *step, const char *children, buffer *line) {
    const char *type = text_at(step, "type");
    if (strcmp(type, "Sequence") == 0) {
        for (const json *child = json_first(json_get(step, children)); child;
             child = json_next(child))
            describe(child, children, line);
    } else if (*type && strcmp(type, "NFC") != 0) { // GGUF does not record Qwen's NFC step
        buffer_format(line, "%s%s", line->size ? " " : "", type);
        describe_options(step, type, line);
    }
}

static const pretokenizer *find_pretokenizer(const char *steps, const json *model,
                                             infer_error *error) {
    // Old files name no type.
    const json *longest_word = json_get(model, "max_input_chars_per_word");
    const char *type = json_string(json_get(model, "type"), longest_word ? "WordPiece" : "BPE");
    const bool is_wordpiece = strcmp(type, "WordPiece") == 0 && json_natural(longest_word) == 100 &&
                              json_equals(json_get(model, "continuing_subword_prefix"), "##");
    if (!is_wordpiece && strcmp(type, "BPE") != 0) {
        failure_set(error, INFER_ERROR_UNSUPPORTED,
                    "the model is %.40s; only BPE and BERT's WordPiece are supported", type);
        return NULL;
    }
    for (const pretokenizer *s = pretokenizers; s < pretokenizers + LENGTH_OF(pretokenizers); s++)
        if (strcmp(steps, s->steps) == 0 && s->is_wordpiece == is_wordpiece &&
            (!s->is_sentencepiece || flag_at(model, "byte_fallback", false)))
            return s;
    failure_set(error, INFER_ERROR_UNSUPPORTED, "this way of splitting text is not supported: %s",
                *steps ? steps : "none");
    return NULL;
}

const pretokenizer *pretokenizer_recognise(const json *tokenizer, infer_error *error) {
    buffer line = {0};
    buffer_add_string(&line, "");
    describe(json_get(tokenizer, "normalizer"), "normalizers", &line);
    describe(json_get(tokenizer, "pre_tokenizer"), "pretokenizers", &line);
    const pretokenizer *found = NULL;
    if (line.failed)
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    else
        found = find_pretokenizer(line.data, json_get(tokenizer, "model"), error);
    buffer_free(&line);
    return found;
}
