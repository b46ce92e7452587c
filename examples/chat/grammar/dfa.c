// dfa.c: the subset construction. Each state of the DFA is a set of the NFA's nodes, kept as bits.
#include "chat/grammar/dfa.h"

#include <string.h>

enum {
    DFA_MAX_STATES = 2048,
    DFA_MAX_CLASSES = 256,
    DFA_MAX_STEPS = 40000000,
    DFA_MAX_BYTES = 256 << 10,
    DFA_BUCKETS = 1024,
    NO_ENDING = UINT16_MAX,
    FIRST_SURROGATE = 0xd800,
    AFTER_SURROGATES = 0xe000,
};

typedef struct node_set {
    uint64_t bits[NFA_MAX_NODES / 64];
} node_set;

typedef struct dfa_builder {
    const nfa *nfa;
    const nfa_node *nodes;
    size_t set_bytes; // the part of a node_set that is used
    dfa_costs *costs;
    bool is_too_large;

    uint32_t class_starts[DFA_MAX_CLASSES + 1];
    int n_classes, n_states;
    buffer sets, moves; // for each state, set_bytes of the first and n_classes of uint16_t
    uint16_t buckets[DFA_BUCKETS], chain[DFA_MAX_STATES]; // a hash table of 1 + state; 0 is none
    uint16_t pending[NFA_MAX_NODES];
} dfa_builder;

static bool dfa_spend(dfa_builder *b, size_t steps) {
    b->costs->steps += steps;
    b->is_too_large |= b->costs->steps > DFA_MAX_STEPS;
    return !b->is_too_large && !b->sets.failed && !b->moves.failed;
}

// ---- Classes

static void start_class_at(dfa_builder *b, uint32_t code) {
    int at = 0;
    while (at < b->n_classes && b->class_starts[at] < code) at++;
    if (code >= CODE_LIMIT || (at < b->n_classes && b->class_starts[at] == code)) return;
    b->is_too_large |= b->n_classes == DFA_MAX_CLASSES;
    if (b->is_too_large) return;
    uint32_t *place = b->class_starts + at;
    memmove(place + 1, place, (size_t)(b->n_classes - at) * sizeof *place);
    *place = code;
    b->n_classes++;
}

static void find_classes(dfa_builder *b) {
    const code_range *ranges = (const code_range *)b->nfa->ranges.data;
    start_class_at(b, 0);
    start_class_at(b, FIRST_SURROGATE);
    start_class_at(b, AFTER_SURROGATES);
    for (size_t i = 0; i < b->nfa->ranges.size / sizeof *ranges; i++) {
        if (!dfa_spend(b, (size_t)b->n_classes)) break;
        start_class_at(b, ranges[i].low);
        start_class_at(b, ranges[i].high + 1);
    }
    b->class_starts[b->n_classes] = CODE_LIMIT;
}

// ---- Sets of nodes

// The first node of the set from `index` on, or -1.
static int next_node(const dfa_builder *b, const node_set *set, int index) {
    for (int word = index / 64; (size_t)word < b->set_bytes / sizeof(uint64_t); word++) {
        uint64_t bits =
            word == index / 64 ? set->bits[word] >> index % 64 << index % 64 : set->bits[word];
        if (bits) return 64 * word + __builtin_ctzll(bits);
    }
    return -1;
}

static void reach_node(dfa_builder *b, node_set *set, int index, int *n_pending) {
    uint64_t bit = 1ULL << index % 64;
    if (set->bits[index / 64] & bit) return;
    set->bits[index / 64] |= bit;
    b->pending[(*n_pending)++] = (uint16_t)index;
}

// Adds a node and all that follow it without a character. Nodes of the kind `passed` are passed as
// splits are: it is NFA_AT_START or NFA_AT_END at those places of the text, and NFA_SPLIT between.
static void add_closure(dfa_builder *b, node_set *set, int index, nfa_kind passed) {
    int n_pending = 0;
    reach_node(b, set, index, &n_pending);
    while (n_pending) {
        const nfa_node *reached = &b->nodes[b->pending[--n_pending]];
        if (reached->kind == NFA_SPLIT) reach_node(b, set, reached->other, &n_pending);
        if (reached->kind == NFA_SPLIT || reached->kind == passed)
            reach_node(b, set, reached->next, &n_pending);
        b->costs->steps++;
    }
}

static node_set set_of_state(const dfa_builder *b, int state) {
    node_set set = {0};
    memcpy(set.bits, b->sets.data + (size_t)state * b->set_bytes, b->set_bytes);
    return set;
}

// Finds the state that is this set, or adds it.
static int state_of_set(dfa_builder *b, const node_set *set) {
    uint64_t hash = 0;
    for (size_t i = 0; i < b->set_bytes / sizeof(uint64_t); i++)
        hash = (hash ^ hash >> 29 ^ set->bits[i]) * 0x9e3779b97f4a7c15;
    uint16_t *bucket = &b->buckets[(hash >> 40) % DFA_BUCKETS];
    for (int link = *bucket; b->n_states && link && dfa_spend(b, 1); link = b->chain[link - 1])
        if (!memcmp(b->sets.data + (size_t)(link - 1) * b->set_bytes, set->bits, b->set_bytes))
            return link - 1;
    b->is_too_large |= b->n_states == DFA_MAX_STATES;
    buffer_add(&b->sets, set->bits, b->set_bytes);
    if (!dfa_spend(b, 1)) return 0;
    b->chain[b->n_states] = *bucket;
    *bucket = (uint16_t)(b->n_states + 1);
    return b->n_states++;
}

static bool is_accepting(dfa_builder *b, int state) {
    node_set set = set_of_state(b, state), at_end = {0};
    for (int i = next_node(b, &set, 0); i >= 0; i = next_node(b, &set, i + 1))
        add_closure(b, &at_end, i, NFA_AT_END);
    int n_required = 0;
    for (int i = next_node(b, &at_end, 0); i >= 0; i = next_node(b, &at_end, i + 1)) {
        if (b->nodes[i].kind == NFA_FORBIDDEN) return false;
        n_required += b->nodes[i].kind == NFA_REQUIRED;
    }
    return n_required == b->nfa->n_required;
}

// ---- Moves

static void add_move(dfa_builder *b, const node_set *from, uint32_t code) {
    node_set to = {0};
    for (int i = next_node(b, from, 0); i >= 0; i = next_node(b, from, i + 1)) {
        const nfa_node *taker = &b->nodes[i];
        b->costs->steps += 1 + (size_t)taker->set.count;
        if (taker->kind == NFA_CHARACTER && nfa_set_has(b->nfa, taker->set, code))
            add_closure(b, &to, taker->next, NFA_SPLIT);
    }
    uint16_t state = (uint16_t)state_of_set(b, &to);
    buffer_add(&b->moves, &state, sizeof state);
}

static void find_moves(dfa_builder *b) {
    node_set start = {0};
    for (int i = 0; i < b->nfa->n_starts; i++)
        add_closure(b, &start, b->nfa->starts[i], NFA_AT_START);
    state_of_set(b, &start);
    for (int state = 0; state < b->n_states && dfa_spend(b, 1); state++) {
        node_set from = set_of_state(b, state);
        for (int i = 0; i < b->n_classes && dfa_spend(b, b->set_bytes / 8); i++)
            add_move(b, &from, b->class_starts[i]);
    }
}

// ---- Endings

// The least value that a row of the excess has for the states that follow this one.
static int least_after(const text_dfa *d, const uint16_t *row, int state) {
    int least = NO_ENDING;
    for (int i = 0; i < d->n_classes; i++)
        if (!dfa_is_surrogate(d, i) && row[dfa_move(d, state, i)] < least)
            least = row[dfa_move(d, state, i)];
    return least;
}

// The first row has each state's distance to the end, which falls until it settles. An ending of at
// least n characters is one character, and then an ending of at least n - 1.
static void find_endings(dfa_builder *b, text_dfa *d) {
    size_t n_moves = (size_t)d->n_states * (size_t)d->n_classes;
    uint16_t *row = d->excess;
    for (int state = 0; state < d->n_states; state++)
        row[state] = is_accepting(b, state) ? 0 : NO_ENDING;
    for (bool has_changed = true; has_changed && dfa_spend(b, n_moves);) {
        has_changed = false;
        for (int state = d->n_states - 1; state >= 0; state--) {
            int distance = 1 + least_after(d, row, state);
            if (distance >= row[state]) continue;
            row[state] = (uint16_t)distance;
            has_changed = true;
        }
    }
    for (int n = 1; n <= d->min_length && dfa_spend(b, n_moves); n++, row += d->n_states)
        for (int state = 0; state < d->n_states; state++)
            row[d->n_states + state] = (uint16_t)least_after(d, row, state);
}

// ---- The table

static text_dfa *make_table(dfa_builder *b, int min_length, int max_length,
                            const heap_hooks *heap) {
    size_t class_bytes = ((size_t)b->n_classes + 1) * sizeof(uint32_t);
    uint64_t excess_bytes = ((uint64_t)min_length + 1) * (uint64_t)b->n_states * sizeof(uint16_t);
    uint64_t bytes = sizeof(text_dfa) + class_bytes + b->moves.size + excess_bytes;
    b->is_too_large |= bytes > DFA_MAX_BYTES - b->costs->bytes;
    text_dfa *d = dfa_spend(b, 1) ? heap_allocate(heap, (size_t)bytes) : NULL;
    if (!d) return NULL;
    b->costs->bytes += (size_t)bytes;
    *d = (text_dfa){b->n_states, b->n_classes, min_length, .max_length = max_length};
    d->class_starts = memcpy(d + 1, b->class_starts, class_bytes);
    d->moves = memcpy(d->class_starts + d->n_classes + 1, b->moves.data, b->moves.size);
    d->excess = d->moves + b->moves.size / sizeof(uint16_t);
    find_endings(b, d);
    if (!b->is_too_large) return d;
    heap_free(heap, d);
    return NULL;
}

text_dfa *dfa_new(const nfa *source, int min_length, int max_length, dfa_costs *costs,
                  const heap_hooks *heap, infer_error *error) {
    size_t n_nodes = source->nodes.size / sizeof(nfa_node);
    dfa_builder b = {.nfa = source,
                     .nodes = (const nfa_node *)source->nodes.data,
                     .set_bytes = (n_nodes + 63) / 64 * sizeof(uint64_t),
                     .costs = costs,
                     .sets.heap = heap,
                     .moves.heap = heap};
    dfa_spend(&b, 16 * n_nodes); // for the making of the NFA
    find_classes(&b);
    find_moves(&b);
    text_dfa *d = make_table(&b, min_length, max_length, heap);
    buffer_free(&b.sets);
    buffer_free(&b.moves);
    if (b.is_too_large)
        failure_set(error, INFER_ERROR_ARGUMENT, "it needs too many states");
    else if (!d)
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    return d;
}

int dfa_move(const text_dfa *d, int state, int class_index) {
    return d->moves[state * d->n_classes + class_index];
}

bool dfa_accepts(const text_dfa *d, int state, int length) {
    return d->excess[state] == 0 && length >= d->min_length;
}

bool dfa_can_finish(const text_dfa *d, int state, int length) {
    int n_lacking = length < d->min_length ? d->min_length - length : 0;
    int excess = d->excess[n_lacking * d->n_states + state];
    return excess != NO_ENDING && n_lacking + excess <= d->max_length - length;
}

bool dfa_is_surrogate(const text_dfa *d, int class_index) {
    return d->class_starts[class_index] == FIRST_SURROGATE;
}
