// wordpiece.c: see wordpiece.h.
#include "tokenizer/wordpiece.h"

#include "tokenizer/unicode.h"
#include "tokenizer/wordpiece_table.h"

enum { WORDPIECE_MAX_CHARACTERS = 100 }; // a longer word is [UNK]
enum { WORDPIECE_MAX_MAPPED = 4 };       // the most characters that one step makes of one

// ---- Loading

// The name comes before the key, since some files give [CLS] the bos_token_id of another model.
static bool wordpiece_find_special(const vocabulary *v, const gguf *g, const char *name,
                                   const char *key, infer_token *token, infer_error *err) {
    *token = vocabulary_match_special(v, text_of(name), true);
    if (*token < 0 && !gguf_get_int(g, key, 0, v->n_tokens - 1, token, err)) return false;
    return *token >= 0 ||
           FAIL(err, INFER_ERROR_FORMAT, "the vocabulary has no %s, and %s is missing", name, key);
}

// A token that was added to the vocabulary is matched before the text is split, even inside a
// word. Files do not say whether that is before or after the text is normalized.
static bool wordpiece_survey(wordpiece *w, infer_error *err) {
    const vocabulary *v = w->vocabulary;
    const size_t mark_size = strlen(VOCABULARY_SPACE_MARK);
    for (infer_token token = 0; token < v->n_tokens; token++) {
        const text t = vocabulary_text(v, token);
        w->longest_token = max_u64(w->longest_token, t.size);
        if (!v->flags[token] && t.size > mark_size &&
            memcmp(t.data, VOCABULARY_SPACE_MARK, mark_size) == 0)
            return FAIL(err, INFER_ERROR_UNSUPPORTED,
                        "WordPiece with added tokens, such as '%.*s', is not supported",
                        TEXT_ARGS(t));
    }
    return true;
}

// Older files do not say whether the model is cased, but only a cased one has a token for "A".
bool wordpiece_load(wordpiece *w, const vocabulary *v, const gguf *g, infer_error *err) {
    *w = (wordpiece){.vocabulary = v};
    int lowers_case = vocabulary_find(v, text_of(" A")) < 0;
    if (!gguf_get_int(g, VOCABULARY_KEY("normalizer.lowercase"), 0, 1, &lowers_case, err))
        return false;
    int strips_accents = lowers_case;
    if (!gguf_get_int(g, VOCABULARY_KEY("normalizer.strip_accents"), 0, 1, &strips_accents, err))
        return false;
    w->lowers_case = lowers_case;
    w->strips_accents = strips_accents;
    return wordpiece_find_special(v, g, "[CLS]", VOCABULARY_KEY("bos_token_id"), &w->start, err) &&
           wordpiece_find_special(v, g, "[SEP]", VOCABULARY_KEY("seperator_token_id"),
                                  &w->separator, err) &&
           wordpiece_find_special(v, g, "[UNK]", VOCABULARY_KEY("unknown_token_id"), &w->unknown,
                                  err) &&
           wordpiece_survey(w, err);
}

// ---- Characters

typedef enum wordpiece_class {
    WORDPIECE_LETTER,      // or whatever else is a part of a word
    WORDPIECE_DROPPED,     // control and format characters
    WORDPIECE_SPACE,       // ends a word
    WORDPIECE_PUNCTUATION, // is a word by itself
    WORDPIECE_IDEOGRAPH,   // and so is a CJK ideograph
    WORDPIECE_ACCENT,      // a nonspacing mark
} wordpiece_class;

static wordpiece_class wordpiece_class_of(uint32_t code) {
    if (code < COUNT_OF(wordpiece_ascii)) return (wordpiece_class)wordpiece_ascii[code];
    const wordpiece_run *run = wordpiece_classes;
    for (int count = COUNT_OF(wordpiece_classes); count > 1; count -= count / 2)
        if ((uint32_t)run[count / 2].start <= code) run += count / 2;
    return (wordpiece_class)run->kind;
}

// Looks a character up in a table of `n` runs. Returns how many characters it becomes.
static int wordpiece_map(const wordpiece_mapping *runs, int n, uint32_t code, uint32_t *out) {
    const wordpiece_mapping *run = runs, *end = runs + n;
    for (int count = n; count > 1; count -= count / 2)
        if ((uint32_t)run[count / 2].first <= code) run += count / 2;
    const uint32_t first = run->first, offset = code - first;
    const uint32_t stride = run->stride, count = run->count;
    out[0] = code;
    if (code < first || offset % stride || offset / stride >= count) return 1;
    while (run > runs && run[-1].first == run->first) run--;
    int n_mapped = 0;
    for (; run < end && (uint32_t)run->first == first; run++)
        out[n_mapped++] = run->target + offset;
    return n_mapped;
}

// Decomposes a character (NFD) and drops the accents. A Hangul syllable becomes two or three jamo.
static int wordpiece_strip(uint32_t code, uint32_t *out) {
    enum { FIRST_SYLLABLE = 0xac00, N_INITIALS = 19, N_VOWELS = 21, N_FINALS = 28 };
    const uint32_t syllable = code - FIRST_SYLLABLE;
    if (syllable >= N_INITIALS * N_VOWELS * N_FINALS)
        return wordpiece_map(wordpiece_bases, COUNT_OF(wordpiece_bases), code, out);
    out[0] = 0x1100 + syllable / (N_VOWELS * N_FINALS);
    out[1] = 0x1161 + syllable / N_FINALS % N_VOWELS;
    out[2] = 0x11a7 + syllable % N_FINALS;
    return syllable % N_FINALS ? 3 : 2;
}

static int wordpiece_lower(uint32_t code, uint32_t *out) {
    if (code >= 0x80)
        return wordpiece_map(wordpiece_lower_cases, COUNT_OF(wordpiece_lower_cases), code, out);
    out[0] = code >= 'A' && code <= 'Z' ? code + ('a' - 'A') : code;
    return 1;
}

// Writes a character as UTF-8, and returns its size.
static size_t wordpiece_spell(uint32_t code, char *out) {
    static const uint8_t leads[] = {0, 0, 0xc0, 0xe0, 0xf0};
    const size_t size = 1 + (size_t)(code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = size - 1; i > 0; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3f));
    out[0] = (char)(leads[size] | code);
    return size;
}

// ---- Words

typedef struct wordpiece_word {
    const wordpiece *wordpiece;
    void (*emit)(void *user, infer_token token);
    void *user;
    char bytes[1 + 4 * WORDPIECE_MAX_CHARACTERS]; // a space, and then the word
    size_t size;
    int n_characters; // counted even when they no longer fit
} wordpiece_word;

// Finds the longest token at `*start`, and moves past it. Returns -1 if there is none.
static infer_token wordpiece_match(const wordpiece_word *word, size_t *start) {
    const wordpiece *w = word->wordpiece;
    const size_t least_end = max_u64(*start, 1) + 1; // the leading space alone is no token
    for (size_t end = min_u64(word->size, *start + w->longest_token); end >= least_end; end--) {
        if (end < word->size && (word->bytes[end] & 0xc0) == 0x80) continue; // within a character
        const infer_token token =
            vocabulary_find(w->vocabulary, (text){word->bytes + *start, end - *start});
        if (token < 0) continue;
        *start = end;
        return token;
    }
    return -1;
}

// Emits the word's tokens, or one [UNK] if any part of it has none.
static void wordpiece_end_word(wordpiece_word *word) {
    if (word->n_characters == 0) return;
    infer_token tokens[WORDPIECE_MAX_CHARACTERS];
    int n_tokens = 0;
    bool is_known = word->n_characters <= WORDPIECE_MAX_CHARACTERS;
    for (size_t start = 0; is_known && start < word->size; n_tokens++) {
        tokens[n_tokens] = wordpiece_match(word, &start);
        is_known = tokens[n_tokens] >= 0;
    }
    if (!is_known) word->emit(word->user, word->wordpiece->unknown);
    for (int i = 0; is_known && i < n_tokens; i++) word->emit(word->user, tokens[i]);
    word->size = 1;
    word->n_characters = 0;
}

// Adds a character that has been normalized.
static void wordpiece_add(wordpiece_word *word, uint32_t code) {
    const bool stands_alone = wordpiece_class_of(code) == WORDPIECE_PUNCTUATION;
    if (stands_alone) wordpiece_end_word(word);
    if (word->n_characters < WORDPIECE_MAX_CHARACTERS)
        word->size += wordpiece_spell(code, word->bytes + word->size);
    if (word->n_characters <= WORDPIECE_MAX_CHARACTERS) word->n_characters++;
    if (stands_alone) wordpiece_end_word(word);
}

static void wordpiece_normalize(wordpiece_word *word, uint32_t code) {
    const wordpiece *w = word->wordpiece;
    uint32_t bases[WORDPIECE_MAX_MAPPED] = {code};
    const int n_bases = w->strips_accents && code >= 0x80 ? wordpiece_strip(code, bases) : 1;
    for (int i = 0; i < n_bases; i++) {
        uint32_t letters[WORDPIECE_MAX_MAPPED] = {bases[i]};
        const int n_letters = w->lowers_case ? wordpiece_lower(bases[i], letters) : 1;
        for (int k = 0; k < n_letters; k++) wordpiece_add(word, letters[k]);
    }
}

void wordpiece_encode(const wordpiece *w, text input, void emit(void *user, infer_token token),
                      void *user) {
    wordpiece_word word = {.wordpiece = w, .emit = emit, .user = user, .bytes = " ", .size = 1};
    for (size_t at = 0; at < input.size;) {
        const unicode_char c = unicode_at(input, at);
        const wordpiece_class kind = wordpiece_class_of(c.code);
        at += c.size;
        if (kind == WORDPIECE_DROPPED || (kind == WORDPIECE_ACCENT && w->strips_accents)) continue;
        if (kind == WORDPIECE_SPACE || kind == WORDPIECE_IDEOGRAPH) wordpiece_end_word(&word);
        if (kind != WORDPIECE_SPACE) wordpiece_normalize(&word, c.code);
        if (kind == WORDPIECE_IDEOGRAPH) wordpiece_end_word(&word);
    }
    wordpiece_end_word(&word);
}
