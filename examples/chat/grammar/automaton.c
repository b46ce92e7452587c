// automaton.c: a pushdown automaton, made deterministic as it runs. Its memory has a fixed limit.
#include "chat/grammar/automaton.h"

#include <stdlib.h>
#include <string.h>

// A state keeps its first MAX_WAYS goals. Each can end, so to drop the others is only stricter.
enum { MAX_GOALS = 1 << 18, MAX_WAYS = 1 << 13, N_BUCKETS = 1 << 15, N_MOVES = 1 << 15 };

typedef struct goal_slot {
    goal goal;     // refers only to goals of lower ids
    goal_id chain; // the next of its bucket
    uint32_t mark; // the last round in which it was offered
} goal_slot;

typedef struct known_move {
    uint32_t key;
    state_id to;
} known_move;

struct automaton {
    const heap_hooks *heap;
    goal_expander *expand;
    void *user;
    uint32_t n_goals, n_offers, round;
    bool is_cut; // a GOAL_CUT was offered in this round
    goal_id buckets[N_BUCKETS];
    known_move moves[N_MOVES];
    goal_id ways[MAX_WAYS], offers[MAX_GOALS];
    uint64_t nested[MAX_WAYS]; // the id of a goal without its `next`, and below it that
    goal_slot slots[MAX_GOALS];
};

_Static_assert(sizeof(goal) == sizeof(void *) + 24, "goals are compared as bytes");

automaton *automaton_new(goal_expander *expand, void *user, const heap_hooks *heap) {
    automaton *a = heap_allocate(heap, sizeof *a);
    if (!a) return NULL;
    memset(a, 0, offsetof(automaton, ways)); // most replies never touch most of the rest
    a->slots[0] = (goal_slot){0};
    a->heap = heap;
    a->expand = expand;
    a->user = user;
    a->n_goals = 1;
    return a;
}

void automaton_free(automaton *a) {
    if (a) heap_free(a->heap, a);
}

// ---- Goals

static goal_id *bucket_of(automaton *a, const goal *g) {
    uint64_t parts[] = {(uintptr_t)g->subject, g->next, g->other, (uint32_t)g->index,
                        (uint32_t)g->count,    g->kind};
    uint64_t hash = 0;
    for (size_t i = 0; i < LENGTH_OF(parts); i++) hash = (hash + parts[i]) * 0x9e3779b97f4a7c15;
    return &a->buckets[(hash >> 40) % N_BUCKETS];
}

goal_id automaton_goal(automaton *a, goal g) {
    goal_id *bucket = bucket_of(a, &g);
    for (goal_id id = *bucket; id; id = a->slots[id].chain)
        if (memcmp(&a->slots[id].goal, &g, sizeof g) == 0) return id;
    if (a->n_goals == MAX_GOALS) return 0;
    a->slots[a->n_goals] = (goal_slot){g, *bucket, 0};
    return *bucket = a->n_goals++;
}

const goal *automaton_get(const automaton *a, goal_id id) { return &a->slots[id].goal; }

void automaton_offer(automaton *a, goal_id id) {
    if (!id || a->slots[id].mark == a->round) return;
    a->slots[id].mark = a->round;
    a->offers[a->n_offers++] = id;
}

bool automaton_tidy(automaton *a, state_id *kept) {
    if (a->n_goals < MAX_GOALS / 4) return false;
    uint32_t n_old = a->n_goals;
    a->slots[*kept].mark = ++a->round;
    for (const goal_slot *slot = a->slots + *kept; slot > a->slots; slot--)
        if (slot->mark == a->round)
            a->slots[slot->goal.next].mark = a->slots[slot->goal.other].mark = a->round;

    goal_id *new_ids = a->offers;
    new_ids[0] = 0;
    a->n_goals = 1;
    memset(a->buckets, 0, sizeof a->buckets);
    memset(a->moves, 0, sizeof a->moves);
    for (goal_id id = 1; id < n_old; id++) {
        if (a->slots[id].mark != a->round) continue;
        goal g = a->slots[id].goal;
        g.next = new_ids[g.next];
        g.other = new_ids[g.other];
        new_ids[id] = automaton_goal(a, g);
    }
    *kept = new_ids[*kept];
    return true;
}

// ---- States

static int compare_ids(const void *x, const void *y) {
    return (int)*(const goal_id *)x - (int)*(const goal_id *)y;
}

static int compare_nested(const void *x, const void *y) {
    uint64_t a = *(const uint64_t *)x, b = *(const uint64_t *)y;
    return (a > b) - (a < b);
}

static uint64_t split_nested(automaton *a, goal g) {
    goal_id next = g.next;
    g.next = 0;
    return (uint64_t)automaton_goal(a, g) << 32 | next;
}

// Rules that differ only in what follows are expanded as one. Otherwise, branches that are still in
// doubt would multiply with each level of nesting.
static void expand_nested(automaton *a, size_t n) {
    qsort(a->nested, n, sizeof *a->nested, compare_nested);
    for (size_t i = 0; i < n && a->n_goals < MAX_GOALS;) {
        goal_id id = (goal_id)(a->nested[i] >> 32);
        goal g = *automaton_get(a, id);
        for (g.next = (goal_id)a->nested[i++]; i < n && a->nested[i] >> 32 == id; i++)
            g.next =
                automaton_goal(a, (goal){NULL, g.next, (goal_id)a->nested[i], .kind = GOAL_EITHER});
        a->expand(a->user, &g);
    }
}

// Expands what was offered until only goals that take a symbol are left, and lists those.
static state_id gather(automaton *a) {
    size_t n_ways = 0, n_nested = 0;
    for (uint32_t i = 0; i < a->n_offers && n_ways < MAX_WAYS; i++) {
        const goal *g = automaton_get(a, a->offers[i]);
        if (g->kind <= GOAL_END) a->ways[n_ways++] = a->offers[i];
        if (g->kind == GOAL_CUT) a->is_cut = true;
        if (g->kind == GOAL_NESTED) a->nested[n_nested++] = split_nested(a, *g);
        if (g->kind >= GOAL_RULE) a->expand(a->user, g);
        if (g->kind == GOAL_EITHER) automaton_offer(a, g->other);
        if (g->kind == GOAL_EITHER || g->kind == GOAL_FREE || (g->kind == GOAL_RUN && !g->index))
            automaton_offer(a, g->next);
        if (i + 1 < a->n_offers && n_nested < MAX_WAYS) continue;
        expand_nested(a, n_nested);
        n_nested = 0;
    }
    qsort(a->ways, n_ways, sizeof *a->ways, compare_ids);
    state_id state = 0;
    for (size_t i = 0; i < n_ways; i++)
        state = automaton_goal(a, (goal){.kind = GOAL_LINK, .other = a->ways[i], .next = state});
    return a->n_goals < MAX_GOALS ? state : 0;
}

static void begin_round(automaton *a) {
    a->round++;
    a->n_offers = 0;
    a->is_cut = false;
}

state_id automaton_start(automaton *a, goal_id first) {
    begin_round(a);
    automaton_offer(a, first);
    return gather(a);
}

// ---- Moves

static bool is_in_class(int byte, const unsigned char *ranges) {
    for (; *ranges; ranges++) {
        int low = *ranges;
        if (ranges[1] == '-' && ranges[2]) ranges += 2;
        if (byte >= low && byte <= *ranges) return true;
    }
    return false;
}

static goal_id after_run(automaton *a, goal run, int symbol) {
    if (!is_in_class(symbol, run.subject)) return 0;
    if (run.index) run.index--;
    return --run.count ? automaton_goal(a, run) : run.next;
}

// Remembers the longest end of the text that begins a sign.
static goal_id after_free(automaton *a, goal text, int byte) {
    const char *const *signs = text.subject;
    int n_seen = text.count;
    const char *seen_end = n_seen ? signs[text.index] + n_seen : "";
    text.index = text.count = 0;
    for (int i = 0; signs[i]; i++) {
        for (int n = 0; n <= n_seen && signs[i][n]; n++) {
            if ((unsigned char)signs[i][n] != byte ||
                memcmp(signs[i], seen_end - n, (size_t)n) != 0)
                continue;
            if (!signs[i][n + 1]) return 0;
            if (n < text.count) continue;
            text.index = i;
            text.count = n + 1;
        }
    }
    return automaton_goal(a, text);
}

static goal_id after_symbol(automaton *a, goal_id id, int symbol) {
    const goal *g = automaton_get(a, id);
    if (symbol == SYMBOL_STOP) return g->kind == GOAL_END ? id : 0;
    if (symbol == SYMBOL_CONTROL) return g->kind == GOAL_BYTE || g->kind == GOAL_FREE ? id : 0;
    switch (g->kind) {
    case GOAL_BYTE: return symbol == g->index ? g->next : 0;
    case GOAL_RANGE: return symbol >= g->index && symbol <= g->count ? g->next : 0;
    case GOAL_RUN: return after_run(a, *g, symbol);
    case GOAL_FREE: return symbol == SYMBOL_CHARACTER ? 0 : after_free(a, *g, symbol);
    default: return 0;
    }
}

static state_id state_after_symbol(automaton *a, state_id from, int symbol, bool has_watchers) {
    begin_round(a);
    for (state_id link = from; link; link = a->slots[link].goal.next) {
        goal_id way = a->slots[link].goal.other;
        if (has_watchers || !a->slots[way].goal.is_watcher)
            automaton_offer(a, after_symbol(a, way, symbol));
    }
    return gather(a);
}

state_id automaton_move(automaton *a, state_id from, int symbol) {
    uint32_t key = from * N_SYMBOLS + (uint32_t)symbol;
    known_move *move = &a->moves[key % N_MOVES];
    if (move->key == key) return move->to;
    *move = (known_move){key, state_after_symbol(a, from, symbol, true)};
    if (a->is_cut) move->to = state_after_symbol(a, from, symbol, false);
    return move->to;
}
