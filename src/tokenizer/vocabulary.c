// vocabulary.c: reads and checks the token list, and decodes each token's spelling (GPT-2's byte
// alphabet, or SentencePiece's space mark and <0xNN>) into plain bytes. The file is untrusted.
// Loading takes time and memory in proportion to the size of its metadata.
#include "tokenizer/vocabulary.h"

#include "base/number.h"

typedef enum vocabulary_type {
    VOCABULARY_NORMAL = 1,
    VOCABULARY_UNKNOWN,
    VOCABULARY_CONTROL,
    VOCABULARY_USER_DEFINED,
    VOCABULARY_UNUSED,
    VOCABULARY_BYTE,
} vocabulary_type;

typedef struct vocabulary_entry {
    uint32_t start; // the token's offset in vocabulary.bytes
    // In a scored vocabulary, the rank of the token's score. Otherwise the index of the first
    // vocabulary_pair that makes this token, or 0 for none.
    uint32_t rank;
    uint16_t size;
    bool is_special;
} vocabulary_entry;

// A BPE merge: one way to make a token from two. Its index, counted from 1, is its rank.
typedef struct vocabulary_pair {
    uint32_t left_size;
    uint32_t next; // another way to make the same token, or 0
} vocabulary_pair;

// A node of the trie of special tokens. Nodes 0 to 255 are the roots, one for each first byte, so a
// link of 0 can mean none.
typedef struct vocabulary_node {
    uint32_t child, sibling;
    infer_token token;
    char byte;
    bool ends_token;
} vocabulary_node;

text vocabulary_text(const vocabulary *v, infer_token token) {
    return (text){v->bytes + v->entries[token].start, v->entries[token].size};
}

// ---- Ordinary tokens and their merges

// The hash is seeded with the table's address, so that a file cannot be crafted to collide. The
// seed does not affect which tokens are found.
static uint64_t vocabulary_hash(const vocabulary *v, text t) {
    uint64_t hash = (uintptr_t)v->slots + t.size;
    for (size_t at = 0; at < t.size;) {
        uint64_t word = 0;
        for (int i = 0; i < 8 && at < t.size; i++) word = word << 8 | (uint8_t)t.data[at++];
        hash = (hash * 0x9e3779b97f4a7c15 ^ word) * 0xbf58476d1ce4e5b9;
        hash = (hash ^ hash >> 29) * 0x94d049bb133111eb;
        hash ^= hash >> 32;
    }
    return hash;
}

// A slot holds a token in its low 24 bits, under 8 bits of its hash that save most comparisons
// and are never all zero. Returns the slot that has these bytes, or the empty one where they go.
static uint32_t *vocabulary_slot(const vocabulary *v, text t, uint32_t *tag) {
    uint64_t hash = vocabulary_hash(v, t);
    *tag = (uint32_t)(hash >> 56 | 1) * VOCABULARY_MAX_TOKENS;
    for (;; hash++) {
        uint32_t *slot = &v->slots[hash & v->slot_mask], token = *slot ^ *tag;
        if (!*slot) return slot;
        if (token < VOCABULARY_MAX_TOKENS && text_equal(vocabulary_text(v, (infer_token)token), t))
            return slot;
    }
}

infer_token vocabulary_find(const vocabulary *v, text bytes) {
    uint32_t tag;
    uint32_t slot = *vocabulary_slot(v, bytes, &tag);
    return slot ? (infer_token)(slot ^ tag) : -1;
}

static uint32_t vocabulary_pair_rank(const vocabulary *v, infer_token token, size_t left_size) {
    uint32_t rank = v->entries[token].rank;
    while (rank && v->pairs[rank].left_size != left_size) rank = v->pairs[rank].next;
    return rank;
}

infer_token vocabulary_merge(const vocabulary *v, text joined, size_t left_size, uint32_t *rank) {
    infer_token token = vocabulary_find(v, joined);
    if (token < 0) return -1;
    *rank = v->style.scored ? v->entries[token].rank : vocabulary_pair_rank(v, token, left_size);
    return *rank ? token : -1;
}

// ---- Special tokens

static uint32_t vocabulary_child(const vocabulary *v, uint32_t parent, char byte) {
    uint32_t node = v->nodes[parent].child;
    while (node && v->nodes[node].byte != byte) node = v->nodes[node].sibling;
    return node;
}

infer_token vocabulary_match_special(const vocabulary *v, text rest, bool with_control) {
    infer_token longest = -1;
    if (!rest.size) return -1;
    uint32_t node = (uint8_t)rest.data[0];
    for (size_t at = 1;; at++) {
        infer_token token = v->nodes[node].token;
        if (v->nodes[node].ends_token && (with_control || !(v->flags[token] & INFER_TOKEN_CONTROL)))
            longest = token;
        node = at < rest.size ? vocabulary_child(v, node, rest.data[at]) : 0;
        if (!node) return longest;
    }
}

static bool vocabulary_index_specials(vocabulary *v, arena *a, infer_error *err) {
    uint32_t n_nodes = 256;
    size_t most_nodes = n_nodes;
    for (int i = 0; i < v->n_tokens; i++)
        if (v->entries[i].is_special) most_nodes += v->entries[i].size;
    v->nodes = arena_alloc(a, most_nodes, sizeof *v->nodes, err);
    if (!v->nodes) return false;

    // The loop runs backwards so that, of two tokens with the same text, the lower id wins.
    for (infer_token token = v->n_tokens - 1; token >= 0; token--) {
        text name = vocabulary_text(v, token);
        if (!v->entries[token].is_special || !name.size) continue;
        uint32_t node = (uint8_t)name.data[0];
        for (size_t at = 1; at < name.size; at++) {
            vocabulary_node *parent = &v->nodes[node];
            node = vocabulary_child(v, node, name.data[at]);
            if (node) continue;
            v->nodes[n_nodes] = (vocabulary_node){.sibling = parent->child, .byte = name.data[at]};
            node = n_nodes++;
            parent->child = node;
        }
        v->nodes[node].token = token;
        v->nodes[node].ends_token = true;
    }
    return true;
}

// Files record only some of their stop tokens, and some give them the wrong type, so stop tokens
// are also recognised by name. "</s>" is also HTML, and an ordinary token in Qwen, so it counts
// only where the file marks it as a control token.
static bool vocabulary_is_stop(const vocabulary *v, text name, vocabulary_type type) {
    static const char *const names[] = {
        "<|endoftext|>", "<|im_end|>",  "<|end_of_text|>", "<|eom_id|>",
        "<|eot_id|>",    "<|fim_pad|>", "<|repo_name|>",   "<|file_sep|>",
    };
    if (!name.size || (name.data[0] != '<' && name.data[0] != '[')) return false;
    if (v->style.not_stop && text_is(name, v->style.not_stop)) return false;
    for (int i = 0; i < COUNT_OF(names); i++)
        if (text_is(name, names[i])) return true;
    for (int i = 0; i < COUNT_OF(v->style.stops) && v->style.stops[i]; i++)
        if (text_is(name, v->style.stops[i])) return true;
    return type == VOCABULARY_CONTROL && text_is(name, "</s>");
}

// Converters mark tokens such as "<|channel>" and "<tool_call|>" as user-defined, so that they are
// printed. They are treated as control tokens here, since otherwise a user's text could produce
// them. So are DeepSeek's, such as "<｜User｜>", whose bars are full-width.
static bool vocabulary_is_control(text name, vocabulary_type type) {
    if (type != VOCABULARY_USER_DEFINED || name.size < 4)
        return type == VOCABULARY_CONTROL || type == VOCABULARY_UNKNOWN;
    const char *last = name.data + name.size - 1;
    if (name.data[0] != '<' || *last != '>') return false;
    return name.data[1] == '|' || last[-1] == '|' || memcmp(name.data + 1, "｜", 3) == 0;
}

// ---- Spelling

// Byte-level BPE writes a byte as the code point of the same number if that is visible. The other
// 68 are U+0100 onward. Returns the byte, or -1.
static int vocabulary_byte_of(int code) {
    if (code < 0x100) return (code > 32 && code < 127) || (code > 160 && code != 173) ? code : -1;
    if (code <= 0x120) return code - 0x100;
    if (code <= 0x142) return code - 0x121 + 127;
    return code == 0x143 ? 173 : -1;
}

// Writes the bytes that a token or half a merge stands for, which are never more than its
// spelling. Returns their number, or -1 if no text would be spelled this way.
static int vocabulary_decode(const vocabulary *v, text spelling, char *out) {
    const uint8_t *in = (const uint8_t *)spelling.data, *end = in + spelling.size;
    int size = 0;
    while (in < end) {
        int byte = *in++;
        if (v->style.byte_level) {
            if (byte >= 0x80) {
                if (byte < 0xc2 || in == end || (*in & 0xc0) != 0x80) return -1;
                byte = (byte - 0xc0) << 6 | (*in++ & 0x3f);
            }
            byte = vocabulary_byte_of(byte);
        } else if (byte == ' ') {
            byte = -1;
        } else if (end - in >= 2 && memcmp(in - 1, VOCABULARY_SPACE_MARK, 3) == 0) {
            byte = ' ';
            in += 2;
        }
        if (byte < 0) return -1;
        out[size++] = (char)byte;
    }
    return size;
}

static int vocabulary_hex_digit(char c) {
    if (c >= '0' && c <= '9') return c - '0';
    return c >= 'A' && c <= 'F' ? c - 'A' + 10 : -1;
}

// The byte that "<0xNN>" names, or -1.
static int vocabulary_named_byte(text name) {
    if (name.size != 6 || memcmp(name.data, "<0x", 3) != 0 || name.data[5] != '>') return -1;
    int high = vocabulary_hex_digit(name.data[3]), low = vocabulary_hex_digit(name.data[4]);
    return high < 0 || low < 0 ? -1 : high * 16 + low;
}

// ---- Loading

// Decodes and indexes one token. The `start` of its entry must be set.
static void vocabulary_add(vocabulary *v, infer_token token, text spelling, vocabulary_type type) {
    vocabulary_entry *entry = &v->entries[token];
    char *out = v->bytes + entry->start;
    if (type == VOCABULARY_UNUSED) return;
    if (vocabulary_is_stop(v, spelling, type))
        v->flags[token] = INFER_TOKEN_CONTROL | INFER_TOKEN_STOP;
    else if (vocabulary_is_control(spelling, type))
        v->flags[token] = INFER_TOKEN_CONTROL;
    entry->is_special = v->flags[token] || type == VOCABULARY_USER_DEFINED;

    int byte = entry->is_special || v->style.byte_level ? -1 : vocabulary_named_byte(spelling);
    if (byte >= 0) {
        out[entry->size++] = (char)byte;
        v->byte_tokens[byte] = token;
        return;
    }
    int size = entry->is_special ? -1 : vocabulary_decode(v, spelling, out);
    if (size < 0) {
        memcpy(out, spelling.data, spelling.size);
        entry->size = (uint16_t)spelling.size;
        return;
    }
    entry->size = (uint16_t)size;
    uint32_t tag;
    uint32_t *slot = vocabulary_slot(v, vocabulary_text(v, token), &tag);
    if (*slot) return; // of two tokens with the same bytes, the lower id wins
    *slot = tag | (uint32_t)token;
    if (size == 1 && v->style.byte_level) v->byte_tokens[(uint8_t)out[0]] = token;
}

static bool vocabulary_require(const gguf *g, const char *key, gguf_kind kind,
                               const gguf_value **out, infer_error *err) {
    *out = NULL;
    if (!gguf_get_array(g, key, kind, out, err)) return false;
    return *out || FAIL(err, INFER_ERROR_FORMAT, "%s is missing", key);
}

static bool vocabulary_check_count(const vocabulary *v, const gguf_value *list, infer_error *err) {
    if (!list || list->count == (uint64_t)v->n_tokens) return true;
    return FAIL(err, INFER_ERROR_FORMAT, "%.*s has %" PRIu64 " entries for %d tokens",
                TEXT_ARGS(list->name), list->count, v->n_tokens);
}

static bool vocabulary_allocate(vocabulary *v, const gguf_value *tokens, arena *a,
                                infer_error *err) {
    if (tokens->count < 1 || tokens->count > VOCABULARY_MAX_TOKENS)
        return FAIL(err, INFER_ERROR_FORMAT, "%.*s has %" PRIu64 " entries; it must have 1 to %d",
                    TEXT_ARGS(tokens->name), tokens->count, VOCABULARY_MAX_TOKENS);
    v->n_tokens = (int)tokens->count;
    size_t n_bytes = 0, n_slots = 4;
    reader items = tokens->items;
    for (int i = 0; i < v->n_tokens; i++) {
        size_t size = reader_text(&items).size;
        if (size > VOCABULARY_MAX_TOKEN_BYTES)
            return FAIL(err, INFER_ERROR_FORMAT, "token %d has %zu bytes; the limit is %d", i, size,
                        VOCABULARY_MAX_TOKEN_BYTES);
        n_bytes += size + 1;
        if (n_bytes > INT_MAX)
            return FAIL(err, INFER_ERROR_FORMAT, "the tokens take more than %d bytes", INT_MAX);
    }
    while (n_slots < 2 * tokens->count) n_slots *= 2;
    v->slot_mask = (uint32_t)n_slots - 1;
    v->entries = arena_alloc(a, tokens->count, sizeof *v->entries, err);
    if (!v->entries) return false;
    v->flags = arena_alloc(a, tokens->count, sizeof *v->flags, err);
    if (!v->flags) return false;
    v->bytes = arena_alloc(a, n_bytes, 1, err);
    if (!v->bytes) return false;
    v->slots = arena_alloc(a, n_slots, sizeof *v->slots, err);
    return v->slots != NULL;
}

static bool vocabulary_read_tokens(vocabulary *v, const gguf *g, arena *a, infer_error *err) {
    const gguf_value *tokens, *types = NULL;
    if (!vocabulary_require(g, VOCABULARY_KEY("tokens"), GGUF_STRING, &tokens, err) ||
        !gguf_get_array(g, VOCABULARY_KEY("token_type"), GGUF_INTEGER, &types, err) ||
        !vocabulary_allocate(v, tokens, a, err) || !vocabulary_check_count(v, types, err))
        return false;
    reader items = tokens->items;
    uint32_t start = 0;
    for (infer_token token = 0; token < v->n_tokens; token++) {
        double type = types ? gguf_number_at(types, (uint64_t)token) : VOCABULARY_NORMAL;
        if (type < VOCABULARY_NORMAL || type > VOCABULARY_BYTE)
            return FAIL(err, INFER_ERROR_FORMAT, "%s of token %d is %.0f; it must be 1 to %d",
                        VOCABULARY_KEY("token_type"), token, type, VOCABULARY_BYTE);
        v->entries[token].start = start;
        vocabulary_add(v, token, reader_text(&items), (vocabulary_type)type);
        start += v->entries[token].size + 1U;
        v->bytes[start - 1] = '\0';
    }
    return true;
}

// Maps a score to a rank: higher scores get lower ranks, and equal scores (also +0 and -0) get
// equal ranks. No score maps to 0, which means that there is no merge.
static uint32_t vocabulary_rank_of(float score) {
    uint32_t bits = float_to_bits(score == 0 ? 0 : score);
    return score < 0 ? bits : bits ^ INT32_MAX;
}

static bool vocabulary_read_scores(vocabulary *v, const gguf *g, infer_error *err) {
    const gguf_value *scores;
    if (!vocabulary_require(g, VOCABULARY_KEY("scores"), GGUF_NUMBER, &scores, err) ||
        !vocabulary_check_count(v, scores, err))
        return false;
    for (int i = 0; i < v->n_tokens; i++) {
        float score = (float)gguf_number_at(scores, (uint64_t)i);
        if (isnan(score))
            return FAIL(err, INFER_ERROR_FORMAT, "%s of token %d is not a number",
                        VOCABULARY_KEY("scores"), i);
        v->entries[i].rank = vocabulary_rank_of(score);
    }
    return true;
}

// A merge that makes no ordinary token is left out: converters retype some tokens as special.
static void vocabulary_add_pair(vocabulary *v, uint32_t rank, text left, text right) {
    char joined[VOCABULARY_MAX_TOKEN_BYTES];
    if (left.size + right.size > sizeof joined) return;
    int left_size = vocabulary_decode(v, left, joined);
    int right_size = left_size < 0 ? -1 : vocabulary_decode(v, right, joined + left_size);
    if (right_size < 0) return;
    infer_token token = vocabulary_find(v, (text){joined, (size_t)left_size + (size_t)right_size});
    if (token < 0 || vocabulary_pair_rank(v, token, (size_t)left_size)) return;
    v->pairs[rank] = (vocabulary_pair){(uint32_t)left_size, v->entries[token].rank};
    v->entries[token].rank = rank;
}

static bool vocabulary_read_merges(vocabulary *v, const gguf *g, arena *a, infer_error *err) {
    const gguf_value *merges;
    if (!vocabulary_require(g, VOCABULARY_KEY("merges"), GGUF_STRING, &merges, err)) return false;
    if (merges->count > INT_MAX)
        return FAIL(err, INFER_ERROR_FORMAT, "there are more than %d merges", INT_MAX);
    v->pairs = arena_alloc(a, merges->count + 1, sizeof *v->pairs, err);
    if (!v->pairs) return false;
    reader items = merges->items;
    for (uint32_t i = 0; i < merges->count; i++) {
        text merge = reader_text(&items);
        const char *space = merge.size > 2 ? memchr(merge.data + 1, ' ', merge.size - 2) : NULL;
        if (!space)
            return FAIL(err, INFER_ERROR_FORMAT, "entry %" PRIu32 " of %s, '%.*s', is not a pair",
                        i, VOCABULARY_KEY("merges"), TEXT_ARGS(merge));
        text left = {merge.data, (size_t)(space - merge.data)};
        vocabulary_add_pair(v, i + 1, left, (text){space + 1, merge.size - left.size - 1});
    }
    return true;
}

bool vocabulary_load(vocabulary *v, const gguf *g, vocabulary_style style, arena *a,
                     infer_error *err) {
    *v = (vocabulary){.style = style};
    for (int i = 0; i < COUNT_OF(v->byte_tokens); i++) v->byte_tokens[i] = -1;
    if (!vocabulary_read_tokens(v, g, a, err) || !vocabulary_index_specials(v, a, err))
        return false;
    if (style.wordpiece) return true;
    return style.scored ? vocabulary_read_scores(v, g, err) : vocabulary_read_merges(v, g, a, err);
}
