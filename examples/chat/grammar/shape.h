// shape.h: a schema in the form that the grammar generates from. Each part knows how deep its
// values must nest, so that the grammar never begins one that it cannot end.
#ifndef SHAPE_H
#define SHAPE_H

#include "chat/grammar/bounds.h"
#include "chat/grammar/dfa.h"
#include "chat/reply/markers.h"
#include "common/schema.h"

enum { SHAPE_MAX_DEPTH = 64, SHAPE_MAX_MEMBERS = 2 * SCHEMA_MAX_KEYS, SHAPE_NO_LIMIT = INT32_MAX };

typedef struct shape shape;

typedef struct shape_part {
    const shape *shape; // NULL for a constant
    const json *constant;
    const char *key;
    char *spelling; // of the key or the constant
    bool is_required;
} shape_part;

typedef struct shape_list {
    shape_part *parts;
    int count;
} shape_list;

struct shape {
    const json *schema;
    unsigned types;
    shape_list branches, constants;           // if either has parts, the rest is unused
    shape_list members, first_items;          // in any order; in this order
    const shape *other_members, *other_items; // the first is NULL if there may be none
    int min_length, max_length, min_items, max_items;
    number_bounds *bounds;   // NULL: any number
    text_dfa *text;          // NULL: any string, within the lengths if it is JSON
    bool has_text_rules;     // it has such a DFA, or a branch has
    uint8_t depths[N_TYPES]; // the least that a value of each type needs, by bit
    shape *next;             // in its store
};

// Owns shapes. Start one zeroed, or with only its heap.
typedef struct shape_store {
    shape *first, *last;
    int count;
    dfa_costs costs;
    const heap_hooks *heap;
} shape_store;

// Takes a schema that has passed schema_check, or NULL. `dialect` is the one whose arguments it
// describes, or NULL for JSON content. A pattern that cannot be enforced is refused if `is_strict`,
// and is ignored if not. Returns NULL on failure.
CHAT_PRIVATE const shape *shape_compile(shape_store *store, const json *root,
                                        const chat_dialect *dialect, bool is_strict,
                                        infer_error *error);
CHAT_PRIVATE void shape_store_free(shape_store *store);

// The types of which some value fits, nested no deeper than `room`. NULL has none.
CHAT_PRIVATE unsigned shape_types(const shape *s, int room);

CHAT_PRIVATE const shape *shape_of_item(const shape *array, int index);

#endif
