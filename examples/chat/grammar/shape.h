// shape.h: a schema in the form that the grammar generates from. Each part knows how deep its
// values must nest, so that the grammar never begins one that it cannot end.
#ifndef SHAPE_H
#define SHAPE_H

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
    uint8_t depths[N_TYPES]; // the least that a value of each type needs, by bit
    shape *next;             // in its store
};

// Owns shapes. Start one as (shape_store){0}.
typedef struct shape_store {
    shape *first, *last;
    int count;
} shape_store;

// Takes a schema that has passed schema_check, or NULL. Keys and constants are spelled as JSON,
// or in STYLE_BARE if there is a `quote` for its strings. Returns NULL on failure.
const shape *shape_compile(shape_store *store, const json *root, const char *quote,
                           infer_error *error);
void shape_store_free(shape_store *store);

// The types of which some value fits, nested no deeper than `room`. NULL has none.
unsigned shape_types(const shape *s, int room);

const shape *shape_of_item(const shape *array, int index);

#endif
