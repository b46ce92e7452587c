// grammar.c: turns the states of a reply's automaton into masks over the vocabulary. Tokens are
// walked in sorted order, so a prefix is tried once, and one that fails rules out all that have it.
#include "chat/grammar/rules.h"
#include "common/text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { N_KEPT_MASKS = 32 };

// Most tokens are a few characters that need no escape. A JSON string with room for that many
// allows their whole group, without a walk.
enum { N_SIMPLE_GROUPS = 4, GROUP_OTHER = N_SIMPLE_GROUPS, GROUP_CONTROL, N_GROUPS };
static const int group_lengths[N_SIMPLE_GROUPS] = {4, 8, 16, 32};

typedef struct sorted_token {
    const char *text;
    infer_token token;
    uint32_t size;
    uint32_t n_shared; // bytes that it has in common with the one before
    uint32_t skip;     // the next one that shares fewer
} sorted_token;

struct grammar_vocabulary {
    const infer_model *model;
    const heap_hooks *heap;
    int n_vocab, n_stops;
    infer_token *stops;
    sorted_token *tokens; // by group; stops, and tokens without text, are left out
    uint32_t n_tokens, longest, group_starts[N_GROUPS + 1];
    size_t n_words; // of a mask, which has a bit for each token that is allowed
    uint64_t *group_masks;
    char *tails; // the bytes that each does not share, together for the sake of the cache
    size_t n_tail_bytes;
};

struct reply_grammar {
    const grammar_vocabulary *vocabulary;
    const heap_hooks *heap;
    reply_rules rules;
    state_id state;
    state_id *path; // the state after each byte of the token being tried
    uint64_t *masks, clock;
    struct {
        state_id state;
        uint64_t last_use;
    } kept[N_KEPT_MASKS];
};

// ---- The vocabulary

static int compare_tokens(const void *x, const void *y) {
    const sorted_token *a = x, *b = y;
    int order = memcmp(a->text, b->text, a->size < b->size ? a->size : b->size);
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

static void allow(uint64_t *mask, infer_token token) { mask[token / 64] |= 1ULL << token % 64; }

// N_GROUPS for a token that is left out.
static int group_of(const infer_model *model, infer_token token) {
    size_t size;
    const char *text = infer_token_text(model, token, &size);
    unsigned flags = infer_token_flags(model, token);
    if (!size || flags & INFER_TOKEN_STOP) return N_GROUPS;
    if (flags & INFER_TOKEN_CONTROL) return GROUP_CONTROL;
    int length = 0, group = 0;
    for (const char *c = text; c < text + size; c++) {
        if ((unsigned char)*c < ' ' || *c == '"' || *c == '\\') return GROUP_OTHER;
        length += (*c & 0xc0) != 0x80;
    }
    while (group < N_SIMPLE_GROUPS && length > group_lengths[group]) group++;
    return utf8_valid_size(text, size) == size ? group : GROUP_OTHER;
}

static void sort_group(grammar_vocabulary *v, int group) {
    const uint64_t *mask = v->group_masks + (size_t)group * v->n_words;
    uint32_t first = v->n_tokens;
    for (infer_token token = 0; token < v->n_vocab; token++) {
        if (!(mask[token / 64] >> token % 64 & 1)) continue;
        size_t size;
        const char *text = infer_token_text(v->model, token, &size);
        v->tokens[v->n_tokens++] = (sorted_token){text, token, (uint32_t)size, 0, 0};
        if (size > v->longest) v->longest = (uint32_t)size;
    }
    v->group_starts[group + 1] = v->n_tokens;
    sorted_token *t = v->tokens;
    qsort(t + first, v->n_tokens - first, sizeof *t, compare_tokens);
    for (uint32_t i = first; i < v->n_tokens; i++) {
        uint32_t n = 0;
        while (i > first && n < t[i - 1].size && n < t[i].size && t[i - 1].text[n] == t[i].text[n])
            n++;
        t[i].n_shared = n;
        v->n_tail_bytes += t[i].size - n;
    }
    for (uint32_t i = v->n_tokens; i-- > first;) {
        uint32_t next = i + 1;
        while (next < v->n_tokens && t[next].n_shared >= t[i].n_shared) next = t[next].skip;
        t[i].skip = next;
    }
}

// The byte that begins a marker's token stands for nothing else, so in other tokens it is read as
// another byte that UTF-8 never has.
static char ordinary_byte(char c) { return (char)(c == MARKER_TOKEN[0] ? '\xfe' : c); }

// Afterwards, a token's text is its tail.
static bool fill_vocabulary(grammar_vocabulary *v) {
    v->tokens = heap_zeroed(v->heap, (size_t)v->n_vocab, sizeof *v->tokens);
    v->stops = heap_zeroed(v->heap, (size_t)v->n_vocab, sizeof *v->stops);
    v->n_words = ((size_t)v->n_vocab + 63) / 64;
    v->group_masks = heap_zeroed(v->heap, N_GROUPS * v->n_words, sizeof *v->group_masks);
    if (!v->tokens || !v->stops || !v->group_masks) return false;
    for (infer_token token = 0; token < v->n_vocab; token++) {
        int group = group_of(v->model, token);
        if (group < N_GROUPS) allow(v->group_masks + (size_t)group * v->n_words, token);
        if (infer_token_flags(v->model, token) & INFER_TOKEN_STOP) v->stops[v->n_stops++] = token;
    }
    for (int group = 0; group < N_GROUPS; group++) sort_group(v, group);
    char *tail = v->tails = heap_allocate(v->heap, v->n_tail_bytes + 1);
    for (sorted_token *t = v->tokens; tail && t < v->tokens + v->n_tokens; t++) {
        const char *text = t->text;
        t->text = tail;
        for (uint32_t i = t->n_shared; i < t->size; i++) *tail++ = ordinary_byte(text[i]);
    }
    return tail;
}

grammar_vocabulary *grammar_vocabulary_new(const infer_model *model, const heap_hooks *heap,
                                           infer_error *error) {
    grammar_vocabulary *v = heap_allocate(heap, sizeof *v);
    if (v) *v = (grammar_vocabulary){model, heap, .n_vocab = infer_model_describe(model)->n_vocab};
    if (v && fill_vocabulary(v)) return v;
    grammar_vocabulary_free(v);
    (void)FAILURE_MEMORY(error);
    return NULL;
}

void grammar_vocabulary_free(grammar_vocabulary *vocabulary) {
    if (!vocabulary) return;
    heap_free(vocabulary->heap, vocabulary->stops);
    heap_free(vocabulary->heap, vocabulary->group_masks);
    heap_free(vocabulary->heap, vocabulary->tokens);
    heap_free(vocabulary->heap, vocabulary->tails);
    heap_free(vocabulary->heap, vocabulary);
}

size_t grammar_vocabulary_bytes(const grammar_vocabulary *vocabulary) {
    size_t each = sizeof(sorted_token) + sizeof(infer_token);
    return sizeof *vocabulary + (size_t)vocabulary->n_vocab * each + vocabulary->n_tail_bytes +
           N_GROUPS * vocabulary->n_words * sizeof(uint64_t);
}

// ---- Masks

static void walk_group(reply_grammar *g, uint64_t *mask, state_id from, int group) {
    uint32_t i = g->vocabulary->group_starts[group], end = g->vocabulary->group_starts[group + 1];
    const sorted_token *tokens = g->vocabulary->tokens;
    g->path[0] = from;
    while (from && i < end) {
        const sorted_token *t = &tokens[i++];
        uint32_t n = t->n_shared;
        state_id state = g->path[n];
        for (const char *byte = t->text; state && n < t->size; byte++)
            state = g->path[++n] = automaton_move(g->rules.automaton, state, (unsigned char)*byte);
        if (state) allow(mask, t->token);
        while (!state && i < end && tokens[i].n_shared >= n) i = tokens[i].skip;
    }
}

static state_id state_after(reply_grammar *g, infer_token token) {
    automaton *a = g->rules.automaton;
    size_t size;
    const char *text = infer_token_text(g->vocabulary->model, token, &size);
    bool is_marker = dialect_has_token(g->rules.dialect, token);
    state_id state = g->state;
    if (infer_token_flags(g->vocabulary->model, token) & INFER_TOKEN_CONTROL)
        state = automaton_move(a, state, SYMBOL_CONTROL);
    for (size_t i = 0; i < size; i++) {
        int byte = is_marker && !i ? MARKER_TOKEN[0] : ordinary_byte(text[i]);
        state = automaton_move(a, state, (unsigned char)byte);
    }
    return state;
}

// The vocabulary is sorted by text, so the walk has judged each marker's token by its spelling.
static void correct_markers(reply_grammar *g, uint64_t *mask) {
    for (int i = 0; i < g->rules.dialect->n_tokens; i++) {
        infer_token token = g->rules.dialect->tokens[i];
        mask[token / 64] &= ~(1ULL << token % 64);
        if (state_after(g, token)) allow(mask, token);
    }
}

static void fill_mask(reply_grammar *g, uint64_t *mask) {
    const grammar_vocabulary *v = g->vocabulary;
    automaton *a = g->rules.automaton;
    memset(mask, 0, v->n_words * sizeof *mask);
    if (automaton_move(a, g->state, SYMBOL_STOP))
        for (int i = 0; i < v->n_stops; i++) allow(mask, v->stops[i]);
    walk_group(g, mask, automaton_move(a, g->state, SYMBOL_CONTROL), GROUP_CONTROL);
    int group = 0, length = 0;
    for (state_id state = g->state; group < N_SIMPLE_GROUPS; group++) {
        for (; length < group_lengths[group]; length++)
            state = automaton_move(a, state, SYMBOL_CHARACTER);
        if (!state) break;
        const uint64_t *whole = v->group_masks + (size_t)group * v->n_words;
        for (size_t i = 0; i < v->n_words; i++) mask[i] |= whole[i];
    }
    for (; group <= GROUP_OTHER; group++) walk_group(g, mask, g->state, group);
    correct_markers(g, mask);
}

// Reasoning and strings stay in a few states, whose masks are the costly ones.
static const uint64_t *current_mask(reply_grammar *g) {
    size_t slot = 0;
    for (size_t i = 1; i < N_KEPT_MASKS && g->kept[slot].state != g->state; i++)
        if (g->kept[i].state == g->state || g->kept[i].last_use < g->kept[slot].last_use) slot = i;
    uint64_t *mask = g->masks + slot * g->vocabulary->n_words;
    if (g->kept[slot].state != g->state || !g->state) fill_mask(g, mask);
    g->kept[slot].state = g->state;
    g->kept[slot].last_use = ++g->clock;
    return mask;
}

static void mask_logits(void *user, float *logits, int n_vocab) {
    const uint64_t *word = current_mask(user);
    for (int first = 0; first < n_vocab; first += 64, word++) {
        float *group = logits + first;
        if (!*word && n_vocab - first >= 64) {
            for (int i = 0; i < 64; i++) group[i] = -INFINITY;
            continue;
        }
        for (uint64_t banned = ~*word; banned; banned &= banned - 1)
            if (__builtin_ctzll(banned) < n_vocab - first)
                group[__builtin_ctzll(banned)] = -INFINITY;
    }
}

static void accept_token(void *user, infer_token token) {
    reply_grammar *g = user;
    if (infer_token_flags(g->vocabulary->model, token) & INFER_TOKEN_STOP) return;
    if (automaton_tidy(g->rules.automaton, &g->state)) memset(g->kept, 0, sizeof g->kept);
    g->state = state_after(g, token);
}

// ---- Grammars

static bool is_forced(const grammar_options *options) {
    return options->json_content || options->choice == TOOL_CHOICE_REQUIRED;
}

bool grammar_is_needed(const grammar_options *options) {
    if (is_forced(options)) return true;
    if (!json_first(options->tools) || !options->dialect->call_open) return false;
    for (const json *tool = json_first(options->tools); tool; tool = json_next(tool))
        if (tool_is_strict(tool)) return true;
    return options->choice == TOOL_CHOICE_NONE || options->allowed_tools;
}

bool grammar_new(reply_grammar **grammar, const grammar_vocabulary *vocabulary,
                 const grammar_options *options, infer_error *error) {
    *grammar = NULL;
    if (!grammar_is_needed(options)) return true;
    if (is_forced(options) && !vocabulary->n_stops)
        return FAILURE(error, INFER_ERROR_ARGUMENT, "%s: the model has no token to stop with",
                       options->json_content ? "response_format" : "tool_choice");

    reply_grammar *g = heap_zeroed(options->heap, 1, sizeof *g);
    if (!g) return FAILURE_MEMORY(error);
    g->heap = options->heap;
    g->vocabulary = vocabulary;
    g->masks = heap_zeroed(options->heap, N_KEPT_MASKS * vocabulary->n_words, sizeof *g->masks);
    g->path = heap_zeroed(options->heap, (size_t)vocabulary->longest + 1, sizeof *g->path);
    if (g->masks && g->path ? rules_begin(&g->rules, options, &g->state, error)
                            : FAILURE_MEMORY(error))
        *grammar = g;
    else
        grammar_free(g);
    return *grammar;
}

void grammar_free(reply_grammar *grammar) {
    if (!grammar) return;
    rules_free(&grammar->rules);
    heap_free(grammar->heap, grammar->masks);
    heap_free(grammar->heap, grammar->path);
    heap_free(grammar->heap, grammar);
}

void grammar_attach(reply_grammar *grammar, infer_sampler_options *options) {
    if (!grammar) return;
    options->user = grammar;
    options->mask = mask_logits;
    options->accept = accept_token;
}
