// regex.h: compiles the regular expression of a schema's `pattern` into an NFA over code points.
// The syntax is a subset of ECMAScript's, which JSON Schema specifies. Patterns are untrusted.
#ifndef CHAT_REGEX_H
#define CHAT_REGEX_H

#include "common/util.h"

enum { REGEX_MAX_SIZE = 4096, NFA_MAX_NODES = 4096, NFA_MAX_STARTS = 16, CODE_LIMIT = 0x110000 };

typedef struct code_range {
    uint32_t low, high;
} code_range;

// The code points of some of the NFA's ranges, or with `is_negated` all the others.
typedef struct code_set {
    int first, count;
    bool is_negated;
} code_set;

typedef enum nfa_kind {
    NFA_CHARACTER, // takes one of `set`
    NFA_SPLIT,     // goes to `other` as well as to `next`
    NFA_AT_START,  // ^
    NFA_AT_END,    // $
    NFA_REQUIRED,
    NFA_FORBIDDEN,
} nfa_kind;

typedef struct nfa_node {
    nfa_kind kind;
    int next, other;
    code_set set;
} nfa_node;

// Several automata that read the same text, since each lookahead has one. A text matches if at its
// end every NFA_REQUIRED node has been reached, and no NFA_FORBIDDEN node.
typedef struct nfa {
    buffer nodes, ranges; // of nfa_node and of code_range
    int starts[NFA_MAX_STARTS], n_starts, n_required;
} nfa;

// Matches the texts in which the UTF-8 `pattern` is found, and the UTF-8 text `forbidden` is not.
// That may be NULL. Syntax outside the subset is INFER_ERROR_ARGUMENT, and is named. Call nfa_free
// afterwards either way.
CHAT_PRIVATE bool regex_compile(nfa *out, const char *pattern, size_t size, const char *forbidden,
                                const heap_hooks *heap, infer_error *error);
CHAT_PRIVATE void nfa_free(nfa *n);

CHAT_PRIVATE bool nfa_set_has(const nfa *n, code_set set, uint32_t code);

#endif
