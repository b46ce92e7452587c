// schema.h: reads the JSON Schemas of tools and of response_format. `root` is the whole schema, to
// which $ref refers. A schema that is NULL allows anything.
#ifndef SCHEMA_H
#define SCHEMA_H

#include "common/json.h"

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
};

enum { N_TYPES = 7, SCHEMA_MAX_KEYS = 1024 };

CHAT_PRIVATE unsigned schema_type_of(const json *value);

// The types that a schema allows, if enum, const and branches are not heeded.
CHAT_PRIVATE unsigned schema_own_types(const json *schema);

// The types that an object's member may have; all of them if the schema does not say.
CHAT_PRIVATE unsigned schema_member_types(const json *root, const char *key);

// Whether an object's schema names the key or allows others, as one without properties does.
CHAT_PRIVATE bool schema_has_member(const json *root, const char *key);
CHAT_PRIVATE bool schema_requires(const json *root, const char *key);

// The schemas that this one stands for, by $ref, anyOf, oneOf or allOf. One with properties, items
// or values of its own has none.
CHAT_PRIVATE const json *schema_first_branch(const json *root, const json *schema);
CHAT_PRIVATE const json *schema_next_branch(const json *schema, const json *branch);

// Fails if the schema is too large, or with `is_strict` if the grammar cannot enforce all of it.
CHAT_PRIVATE bool schema_check(const json *root, bool is_strict, const heap_hooks *heap,
                               infer_error *error);

// Of an item of a list of tools; NULL if it is not a function.
CHAT_PRIVATE const json *tool_name(const json *tool);
CHAT_PRIVATE const json *tool_parameters(const json *tool);
CHAT_PRIVATE bool tool_is_strict(const json *tool);
CHAT_PRIVATE const json *tool_find(const json *tools, const char *name, size_t size);

#endif
