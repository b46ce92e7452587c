// dfa.h: the strings that fit a pattern and two limits on their length, as a table of moves. The
// table also tells whether a string can still be finished, so the grammar never begins one in vain.
#ifndef DFA_H
#define DFA_H

#include "chat/grammar/regex.h"

// The state 0 is the start. Lengths count code points.
typedef struct text_dfa {
    int n_states, n_classes, min_length, max_length;
    uint32_t *class_starts; // code points that move alike are a class; CODE_LIMIT follows the last
    uint16_t *moves;        // [state][class]
    // [n][state]: by how much the shortest ending of n characters or more is longer than n.
    uint16_t *excess;
} text_dfa;

// What the patterns of one request have cost so far. They share one limit.
typedef struct dfa_costs {
    size_t steps, bytes;
} dfa_costs;

// Returns one block of memory, for heap_free. Going over a limit is INFER_ERROR_ARGUMENT.
CHAT_PRIVATE text_dfa *dfa_new(const nfa *source, int min_length, int max_length, dfa_costs *costs,
                               const heap_hooks *heap, infer_error *error);

CHAT_PRIVATE int dfa_move(const text_dfa *d, int state, int class_index);

// Whether a string that has reached the state with this length fits, or can be made to.
CHAT_PRIVATE bool dfa_accepts(const text_dfa *d, int state, int length);
CHAT_PRIVATE bool dfa_can_finish(const text_dfa *d, int state, int length);

// UTF-8 cannot spell these, so no string has them. They are a class of their own.
CHAT_PRIVATE bool dfa_is_surrogate(const text_dfa *d, int class_index);

#endif
