// vocabulary.c: reads tokenizer.json and the files around it, all of them untrusted.
#include "convert/vocabulary.h"

#include "common/disk.h"
#include "common/text.h"
#include "convert/pretokenizer.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE }; // token types in GGUF
#define NEVER_MERGED (-1e9F)

typedef struct token {
    const char *text; // NULL: the id has no token
    size_t size;
    int32_t id, type;
    float score;
} token;

typedef struct vocabulary {
    const model_config *config;
    json *tokenizer, *settings, *generation; // the last two may be NULL
    const json *model;
    const pretokenizer *pretokenizer;
    token *tokens;  // by id
    token *by_text; // copies of the tokens that have text, sorted by text
    size_t n_tokens, n_by_text;
} vocabulary;

// ---- Tokens

static int compare_tokens(const void *left, const void *right) {
    const token *a = left, *b = right;
    if (a->size != b->size) return a->size < b->size ? -1 : 1;
    return memcmp(a->text, b->text, a->size);
}

static int64_t find_token(const vocabulary *v, const char *text, size_t size) {
    const token *found = bsearch(&(token){.text = text, .size = size}, v->by_text, v->n_by_text,
                                 sizeof(token), compare_tokens);
    return found ? found->id : -1;
}

static bool is_byte_token(const char *text, size_t size) {
    return size == 6 && string_starts(text, "<0x") && isxdigit((unsigned char)text[3]) &&
           isxdigit((unsigned char)text[4]) && text[5] == '>';
}

static bool read_plain_tokens(vocabulary *v, infer_error *error) {
    const json *entries = json_get(v->model, "vocab");
    if (!json_is(entries, JSON_OBJECT) || !entries->size)
        return FAILURE(error, INFER_ERROR_FORMAT, "model.vocab is missing");
    for (const json *entry = json_first(entries); entry; entry = json_next(entry)) {
        int64_t id = json_natural(entry);
        if (id < 0 || id >= v->config->n_vocab || v->tokens[id].text)
            return FAILURE(error, INFER_ERROR_FORMAT,
                           "the token \"%.40s\" needs an id of its own below vocab_size, %zu",
                           entry->key, v->n_tokens);
        bool is_byte =
            v->pretokenizer->is_sentencepiece && is_byte_token(entry->key, entry->key_size);
        v->tokens[id] = (token){.text = entry->key,
                                .size = entry->key_size,
                                .id = (int32_t)id,
                                .type = is_byte ? BYTE : NORMAL,
                                .score = NEVER_MERGED};
    }
    return true;
}

// An added token whose id lies beyond the embedding is left out: the model could neither read nor
// write it.
static void add_token(vocabulary *v, int64_t id, const json *entry) {
    const json *content = json_get(entry, "content");
    if (id < 0 || id >= v->config->n_vocab || !json_is(content, JSON_STRING)) return;
    bool is_control = json_bool(json_get(entry, "special"), false) ||
                      (string_starts(content->text, "<|") && string_ends(content->text, "|>"));
    v->tokens[id] = (token){.text = content->text,
                            .size = content->size,
                            .id = (int32_t)id,
                            .type = is_control ? CONTROL : USER_DEFINED};
}

static bool read_tokens(vocabulary *v, infer_error *error) {
    v->n_tokens = (size_t)v->config->n_vocab;
    v->tokens = calloc(v->n_tokens, sizeof(token));
    v->by_text = calloc(v->n_tokens, sizeof(token));
    if (!v->tokens || !v->by_text) return FAILURE_MEMORY(error);
    if (!read_plain_tokens(v, error)) return false;
    for (const json *entry = json_first(json_get(v->settings, "added_tokens_decoder")); entry;
         entry = json_next(entry))
        if (entry->key && isdigit((unsigned char)entry->key[0]))
            add_token(v, strtoll(entry->key, NULL, 10), entry);
    for (const json *entry = json_first(json_get(v->tokenizer, "added_tokens")); entry;
         entry = json_next(entry))
        add_token(v, json_natural(json_get(entry, "id")), entry);

    for (size_t i = 0; i < v->n_tokens; i++)
        if (v->tokens[i].text) v->by_text[v->n_by_text++] = v->tokens[i];
    qsort(v->by_text, v->n_by_text, sizeof(token), compare_tokens);
    for (size_t i = 1; i < v->n_by_text; i++)
        if (compare_tokens(&v->by_text[i - 1], &v->by_text[i]) == 0)
            return FAILURE(error, INFER_ERROR_FORMAT, "the token \"%.40s\" has two ids",
                           v->by_text[i].text);
    return true;
}

// GGUF spells WordPiece as SentencePiece: a token that begins a word gets a mark, and "##" goes.
static void put_word_piece(buffer *bytes, const token *t) {
    const size_t n_dropped = string_starts(t->text, "##") ? 2 : 0;
    const char *mark = n_dropped ? "" : "▁";
    metadata_put_u64(bytes, strlen(mark) + t->size - n_dropped);
    buffer_add_string(bytes, mark);
    buffer_add(bytes, t->text + n_dropped, t->size - n_dropped);
}

static void write_tokens(const vocabulary *v, metadata *m) {
    metadata_array(m, "tokens", METADATA_STRING, v->n_tokens);
    for (size_t i = 0; i < v->n_tokens; i++) {
        const token *t = &v->tokens[i];
        if (v->pretokenizer->is_wordpiece && t->type == NORMAL) {
            put_word_piece(&m->bytes, t);
            continue;
        }
        char filler[32];
        size_t size = t->text ? t->size : (size_t)snprintf(filler, sizeof filler, "[PAD%zu]", i);
        metadata_put_string(&m->bytes, t->text ? t->text : filler, size);
    }
    metadata_array(m, "token_type", METADATA_I32, v->n_tokens);
    for (size_t i = 0; i < v->n_tokens; i++)
        metadata_put_u32(&m->bytes, v->tokens[i].text ? (uint32_t)v->tokens[i].type : UNUSED);
    if (!v->pretokenizer->is_sentencepiece) return;
    metadata_array(m, "scores", METADATA_F32, v->n_tokens);
    for (size_t i = 0; i < v->n_tokens; i++)
        buffer_add(&m->bytes, &v->tokens[i].score, sizeof(float));
}

// ---- Merges

// A merge is "left right" or ["left", "right"]. Puts the two in `joined`, with `gap` between.
static bool join_merge(const json *merge, const char *gap, buffer *joined) {
    const json *left = json_first(merge), *right = json_next(left);
    const char *space = json_is(merge, JSON_STRING) ? memchr(merge->text, ' ', merge->size) : NULL;
    joined->size = 0;
    if (space) {
        size_t left_size = (size_t)(space - merge->text);
        buffer_add(joined, merge->text, left_size);
        buffer_add_string(joined, gap);
        buffer_add(joined, space + 1, merge->size - left_size - 1);
        return true;
    }
    if (!json_is(left, JSON_STRING) || !json_is(right, JSON_STRING) || merge->size != 2)
        return false;
    buffer_add(joined, left->text, left->size);
    buffer_add_string(joined, gap);
    buffer_add(joined, right->text, right->size);
    return true;
}

// Byte-level merges are copied. SentencePiece has no list of merges, but makes the token with the
// highest score first, so each token gets a score from the earliest merge that makes it.
static bool convert_merge(vocabulary *v, const json *merge, int rank, buffer *joined, metadata *m,
                          infer_error *error) {
    if (!join_merge(merge, "", joined))
        return FAILURE(error, INFER_ERROR_FORMAT, "merge %d is not a pair of strings", rank);
    if (joined->failed) return FAILURE_MEMORY(error);
    int64_t id = find_token(v, joined->data, joined->size);
    if (id < 0)
        return FAILURE(error, INFER_ERROR_FORMAT, "merge %d makes \"%.40s\", which is not a token",
                       rank, joined->data);
    if (v->pretokenizer->is_sentencepiece) {
        if (v->tokens[id].score == NEVER_MERGED) v->tokens[id].score = (float)-rank;
        return true;
    }
    join_merge(merge, " ", joined);
    if (joined->failed) return FAILURE_MEMORY(error);
    metadata_put_string(&m->bytes, joined->data, joined->size);
    return true;
}

static bool convert_merges(vocabulary *v, metadata *m, infer_error *error) {
    const json *merges = json_get(v->model, "merges");
    if (!json_is(merges, JSON_ARRAY))
        return FAILURE(error, INFER_ERROR_FORMAT, "model.merges is missing");
    if (!v->pretokenizer->is_sentencepiece)
        metadata_array(m, "merges", METADATA_STRING, merges->size);
    buffer joined = {0};
    bool ok = true;
    int rank = 0;
    for (const json *merge = json_first(merges); ok && merge; merge = json_next(merge))
        ok = convert_merge(v, merge, rank++, &joined, m, error);
    buffer_free(&joined);
    return ok;
}

// ---- Tokens with a role

// `name` is a string, or an object with the string as its content.
static int64_t find_named(const vocabulary *v, const json *name) {
    if (json_is(name, JSON_OBJECT)) name = json_get(name, "content");
    return json_is(name, JSON_STRING) ? find_token(v, name->text, name->size) : -1;
}

// Returns a token id, or the first id of a list, or -1 if that is not in the vocabulary.
static int64_t checked_id(const vocabulary *v, const json *value) {
    int64_t id = json_natural(json_is(value, JSON_ARRAY) ? json_first(value) : value);
    return id < v->config->n_vocab ? id : -1;
}

// `role` is "bos", "eos" or "pad".
static int64_t find_role(const vocabulary *v, const char *role) {
    char key[16];
    snprintf(key, sizeof key, "%s_token", role);
    int64_t id = find_named(v, json_get(v->settings, key));
    snprintf(key, sizeof key, "%s_token_id", role);
    if (id < 0) id = checked_id(v, config_get(v->config, key));
    return id < 0 ? checked_id(v, json_get(v->generation, key)) : id;
}

// The token that tokenizer.json puts before every text, or after it, or -1.
static int64_t find_added(const vocabulary *v, const json *processor, bool is_after) {
    for (const json *step = json_first(json_get(processor, "processors")); step;
         step = json_next(step)) {
        int64_t id = find_added(v, step, is_after);
        if (id >= 0) return id;
    }
    const json *item = json_first(json_get(processor, "single"));
    while (is_after && json_next(item)) item = json_next(item);
    return find_named(v, json_get(json_get(item, "SpecialToken"), "id"));
}

// Runtimes recognise these stop tokens by name, whatever the file says.
static bool is_stop_by_name(const char *text) {
    static const char *const names[] = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>",
                                        "<|eot_id|>", "<|eom_id|>"};
    for (size_t i = 0; i < LENGTH_OF(names); i++)
        if (strcmp(text, names[i]) == 0) return true;
    return false;
}

// eos_token_id may list many stop tokens. GGUF has only two keys for them besides EOS, which go to
// the tokens that are not recognised by name.
static bool write_stops(const vocabulary *v, int64_t eos, metadata *m, infer_error *error) {
    const json *ids = json_get(v->generation, "eos_token_id");
    if (!ids) ids = config_get(v->config, "eos_token_id");
    bool is_list = json_is(ids, JSON_ARRAY);
    int64_t eot = -1, eom = -1;
    for (const json *item = is_list ? json_first(ids) : ids; item;
         item = is_list ? json_next(item) : NULL) {
        int64_t id = checked_id(v, item);
        const char *text = id < 0 ? NULL : v->tokens[id].text;
        if (!text || id == eos || id == eot || id == eom || is_stop_by_name(text)) continue;
        if (eom >= 0)
            return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                           "eos_token_id lists more stop tokens than GGUF holds, so the model "
                           "would not stop at \"%.40s\"",
                           text);
        if (eot < 0)
            eot = id;
        else
            eom = id;
    }
    if (eot >= 0) metadata_u32(m, "eot_token_id", eot);
    if (eom >= 0) metadata_u32(m, "eom_token_id", eom);
    return true;
}

// The tokens that must never be sampled.
static void write_suppressed(const vocabulary *v, metadata *m) {
    const json *ids = json_get(v->generation, "suppress_tokens");
    uint64_t count = 0;
    for (const json *id = json_first(ids); id; id = json_next(id))
        if (checked_id(v, id) >= 0) count++;
    if (count) metadata_array(m, "suppress_tokens", METADATA_I32, count);
    for (const json *id = json_first(ids); id; id = json_next(id))
        if (checked_id(v, id) >= 0) metadata_put_u32(&m->bytes, (uint32_t)checked_id(v, id));
}

static bool write_roles(vocabulary *v, metadata *m, infer_error *error) {
    const json *processor = json_get(v->tokenizer, "post_processor");
    int64_t added_bos = find_added(v, processor, false);
    int64_t added_eos = v->config->pooling ? find_added(v, processor, true) : -1;
    int64_t bos = added_bos >= 0 ? added_bos : find_role(v, "bos");
    int64_t eos = added_eos >= 0 ? added_eos : find_role(v, "eos"), padding = find_role(v, "pad");
    int64_t unknown = find_named(v, json_get(v->settings, "unk_token"));
    if (unknown < 0) unknown = find_named(v, json_get(v->model, "unk_token"));
    if (unknown >= 0 && v->pretokenizer->is_sentencepiece) v->tokens[unknown].type = UNKNOWN;

    if (bos >= 0) metadata_u32(m, "bos_token_id", bos);
    if (eos >= 0) metadata_u32(m, "eos_token_id", eos);
    if (padding >= 0) metadata_u32(m, "padding_token_id", padding);
    if (unknown >= 0) metadata_u32(m, "unknown_token_id", unknown);
    metadata_bool(m, "add_bos_token",
                  bos >= 0 && json_bool(json_get(v->settings, "add_bos_token"), added_bos >= 0));
    if (v->config->pooling)
        metadata_bool(m, "add_eos_token",
                      added_eos >= 0 || json_bool(json_get(v->settings, "add_eos_token"), false));
    write_suppressed(v, m);
    return write_stops(v, eos, m, error);
}

static bool write_bert_role(vocabulary *v, const char *key, const char *name, metadata *m,
                            infer_error *error) {
    const int64_t id = find_token(v, name, strlen(name));
    if (id < 0) return FAILURE(error, INFER_ERROR_UNSUPPORTED, "WordPiece needs a token %s", name);
    v->tokens[id].type = CONTROL;
    metadata_u32(m, key, id);
    return true;
}

// As in transformers, tokenizer_config.json overrides the normalizer.
static bool write_wordpiece(vocabulary *v, metadata *m, infer_error *error) {
    const json *normalizer = json_get(v->tokenizer, "normalizer");
    const bool lowers = json_bool(json_get(v->settings, "do_lower_case"),
                                  json_bool(json_get(normalizer, "lowercase"), true));
    const bool strips = json_bool(json_get(v->settings, "strip_accents"),
                                  json_bool(json_get(normalizer, "strip_accents"), lowers));
    if (!json_bool(json_get(v->settings, "tokenize_chinese_chars"), true))
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "WordPiece without tokenize_chinese_chars is not supported");
    for (const token *t = v->tokens; t < v->tokens + v->n_tokens; t++)
        if (t->type == USER_DEFINED)
            return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                           "WordPiece with added tokens, such as \"%.40s\", is not supported",
                           t->text);
    metadata_string(m, "model", "bert");
    metadata_bool(m, "normalizer.lowercase", lowers || v->config->lowers_case);
    metadata_bool(m, "normalizer.strip_accents", strips);
    metadata_u32(m, "token_type_count", v->config->n_token_types);
    if (!write_bert_role(v, "bos_token_id", "[CLS]", m, error) ||
        !write_bert_role(v, "eos_token_id", "[SEP]", m, error) ||
        !write_bert_role(v, "seperator_token_id", "[SEP]", m, error) ||
        !write_bert_role(v, "unknown_token_id", "[UNK]", m, error))
        return false;
    write_tokens(v, m);
    return true;
}

static bool write_tokenizer(vocabulary *v, metadata *m, infer_error *error) {
    v->model = json_get(v->tokenizer, "model");
    v->pretokenizer = pretokenizer_recognise(v->tokenizer, error);
    if (!v->pretokenizer || !read_tokens(v, error)) return false;
    if (v->pretokenizer->is_wordpiece != ((v->config->architecture->traits & HAS_ENCODER) != 0))
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "BERT needs WordPiece, and no other model takes it");
    m->scope = "tokenizer.ggml";
    if (v->pretokenizer->is_wordpiece) return write_wordpiece(v, m, error);
    metadata_string(m, "model", v->pretokenizer->is_sentencepiece ? "llama" : "gpt2");
    metadata_string(m, "pre", v->pretokenizer->pre);
    metadata_bool(m, "add_space_prefix", v->pretokenizer->adds_space);
    if (!write_roles(v, m, error) || !convert_merges(v, m, error)) return false;
    write_tokens(v, m);
    return true;
}

// ---- Chat

static bool write_template(const vocabulary *v, const char *folder, metadata *m,
                           infer_error *error) {
    const json *given = json_get(v->settings, "chat_template");
    const char *template = json_string(given, NULL);
    for (const json *entry = json_first(given); entry; entry = json_next(entry))
        if (json_equals(json_get(entry, "name"), "default"))
            template = json_string(json_get(entry, "template"), NULL);

    disk_path path = disk_join(folder, "chat_template.jinja", "");
    buffer file = {0};
    bool ok = disk_file_size(path.text) < 0 || text_read_file(&file, path.text, 1 << 24, error);
    if (ok && file.size) template = file.data;
    m->scope = "tokenizer";
    if (template) metadata_string(m, "chat_template", template);
    buffer_free(&file);
    return ok;
}

static void write_sampling(const json *generation, metadata *m) {
    static const struct {
        const char *key, *gguf_key;
    } settings[] = {{"temperature", "temp"},
                    {"top_p", "top_p"},
                    {"min_p", "min_p"},
                    {"repetition_penalty", "penalty_repeat"}};
    m->scope = "general.sampling";
    for (size_t i = 0; i < LENGTH_OF(settings); i++) {
        double value = json_number(json_get(generation, settings[i].key), -1);
        if (value >= 0 && value <= 100) metadata_f32(m, settings[i].gguf_key, value);
    }
    int64_t top_k = json_natural(json_get(generation, "top_k"));
    if (top_k >= 0 && top_k <= INT32_MAX) metadata_u32(m, "top_k", top_k);
}

bool vocabulary_write(const char *folder, const model_config *config, metadata *m,
                      infer_error *error) {
    disk_path path = disk_join(folder, "tokenizer.json", "");
    vocabulary v = {.config = config, .tokenizer = json_parse_file(path.text, error)};
    bool ok = v.tokenizer &&
              config_read_optional(folder, "tokenizer_config.json", &v.settings, error) &&
              config_read_optional(folder, "generation_config.json", &v.generation, error) &&
              write_template(&v, folder, m, error);
    if (ok) {
        write_sampling(v.generation, m);
        ok = write_tokenizer(&v, m, error);
        if (!ok) failure_prefix(error, path.text);
    }
    json_free(v.tokenizer);
    json_free(v.settings);
    json_free(v.generation);
    free(v.tokens);
    free(v.by_text);
    return ok;
}
