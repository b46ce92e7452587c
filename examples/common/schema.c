// schema.c: what a schema allows. Schemas come from requests, so every walk of one is bounded.
#include "common/schema.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_HOPS = 32, MAX_VISITS = 4096, MAX_CHOICES = 4096, MAX_PARTS = 16384 };

// ---- Tools

const json *tool_name(const json *tool) {
    const json *name = json_get(json_get(tool, "function"), "name");
    return json_is(name, JSON_STRING) ? name : NULL;
}

const json *tool_parameters(const json *tool) {
    return json_get(json_get(tool, "function"), "parameters");
}

bool tool_is_strict(const json *tool) {
    return json_bool(json_get(json_get(tool, "function"), "strict"), false);
}

const json *tool_find(const json *tools, const char *name, size_t size) {
    for (const json *tool = json_first(tools); tool; tool = json_next(tool)) {
        const json *own = tool_name(tool);
        if (own && own->size == size && memcmp(own->text, name, size) == 0) return tool;
    }
    return NULL;
}

// ---- Branches

// One step of a JSON Pointer, in which ~0 is a tilde and ~1 a slash.
static const json *follow_step(const json *parent, const char *step, size_t size) {
    char key[256];
    size_t length = 0;
    if (size >= sizeof key) return NULL;
    for (size_t i = 0; i < size; i++) {
        bool is_escape = step[i] == '~' && i + 1 < size;
        key[length++] = (char)(!is_escape ? step[i] : step[++i] == '1' ? '/' : '~');
    }
    key[length] = '\0';
    if (!json_is(parent, JSON_ARRAY)) return json_get(parent, key);
    const json *item = json_first(parent);
    for (long n = strtol(key, NULL, 10); item && n > 0; n--) item = json_next(item);
    return item;
}

static const json *follow_reference(const json *root, const json *reference) {
    const char *path = json_string(reference, "");
    if (*path++ != '#') return NULL;
    while (root && *path == '/') {
        size_t size = strcspn(++path, "/");
        root = follow_step(root, path, size);
        path += size;
    }
    return *path ? NULL : root;
}

static bool is_listed(const char *word, const char *list) {
    size_t size = strlen(word);
    for (const char *at = list; size && (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ' ') && (at[size] == ' ' || !at[size])) return true;
    return false;
}

// The first member whose key is in a list of words.
static const json *find_keyword(const json *schema, const char *list) {
    const json *member = json_is(schema, JSON_OBJECT) ? json_first(schema) : NULL;
    while (member && !is_listed(member->key, list)) member = json_next(member);
    return member;
}

#define BRANCHING "$ref anyOf oneOf allOf"
#define SHAPING "properties items prefixItems enum const"

const json *schema_first_branch(const json *root, const json *schema) {
    const json *branches = find_keyword(schema, BRANCHING);
    if (!branches || find_keyword(schema, SHAPING)) return NULL;
    return strcmp(branches->key, "$ref") ? json_first(branches) : follow_reference(root, branches);
}

const json *schema_next_branch(const json *schema, const json *branch) {
    return strcmp(find_keyword(schema, BRANCHING)->key, "$ref") ? json_next(branch) : NULL;
}

// ---- Types

unsigned schema_type_of(const json *value) {
    switch (value->type) {
    case JSON_NULL: return TYPE_NULL;
    case JSON_NUMBER: return strpbrk(value->text, ".eE") ? TYPE_FRACTION : TYPE_INTEGER;
    case JSON_STRING: return TYPE_STRING;
    case JSON_ARRAY: return TYPE_ARRAY;
    case JSON_OBJECT: return TYPE_OBJECT;
    default: return TYPE_BOOLEAN;
    }
}

static unsigned type_named(const json *name) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"}; // by bit
    if (json_equals(name, "number")) return TYPE_INTEGER | TYPE_FRACTION;
    for (size_t i = 0; i < LENGTH_OF(names); i++)
        if (json_equals(name, names[i])) return 1U << i;
    return TYPE_ANY;
}

unsigned schema_own_types(const json *schema) {
    const json *type = json_get(schema, "type");
    if (json_is(schema, JSON_FALSE)) return 0;
    if (!type && json_get(schema, "properties")) return TYPE_OBJECT;
    if (!type && json_get(schema, "items")) return TYPE_ARRAY;
    unsigned types = json_is(type, JSON_ARRAY) ? 0 : type_named(type);
    for (const json *name = json_first(type); name; name = json_next(name))
        types |= type_named(name);
    return json_is(json_get(schema, "nullable"), JSON_TRUE) ? types | TYPE_NULL : types;
}

typedef struct walk {
    const json *root;
    int n_visits;
} walk;

// With a key, gives the types of that member instead.
static unsigned walk_types(walk *w, const json *schema, const char *key, int n_hops) {
    if (n_hops > MAX_HOPS || ++w->n_visits > MAX_VISITS) return 0;
    const json *branch = schema_first_branch(w->root, schema);
    const json *constant = json_get(schema, "const"), *values = json_get(schema, "enum");
    unsigned types = branch || values ? 0 : TYPE_ANY;
    if (key && !branch) {
        const json *member = json_get(json_get(schema, "properties"), key);
        if (!member) member = json_get(schema, "additionalProperties");
        return member ? walk_types(w, member, NULL, n_hops + 1) : 0;
    }
    for (; branch; branch = schema_next_branch(schema, branch))
        types |= walk_types(w, branch, key, n_hops + 1);
    for (const json *value = json_first(values); value; value = json_next(value))
        types |= schema_type_of(value);
    if (constant) types = schema_type_of(constant);
    return key ? types : types & schema_own_types(schema);
}

static unsigned schema_types(const json *root, const json *schema) {
    return walk_types(&(walk){root, 0}, schema, NULL, 0);
}

unsigned schema_member_types(const json *root, const char *key) {
    unsigned types = walk_types(&(walk){root, 0}, root, key, 0);
    return types ? types : TYPE_ANY;
}

bool schema_has_member(const json *root, const char *key) {
    return !find_keyword(root, "properties " BRANCHING) ||
           walk_types(&(walk){root, 0}, root, key, 0);
}

bool schema_requires(const json *root, const char *key) {
    const json *required = json_first(json_get(root, "required"));
    while (required && !json_equals(required, key)) required = json_next(required);
    return required;
}

// ---- Checking

#define COUNTING "minItems maxItems minLength maxLength"
#define BOUNDING "minimum maximum exclusiveMinimum exclusiveMaximum"
#define LIMITING SHAPING " " COUNTING " " BOUNDING " pattern required additionalProperties"
#define UNENFORCED                                                                                 \
    "multipleOf not if contains uniqueItems minProperties maxProperties patternProperties "        \
    "propertyNames dependencies dependentRequired dependentSchemas unevaluatedItems "              \
    "unevaluatedProperties additionalItems $dynamicRef $recursiveRef"

static bool is_well_formed(const json *keyword) {
    const char *key = keyword->key;
    if (is_listed(key, COUNTING)) return json_natural(keyword) >= 0;
    if (is_listed(key, "minimum maximum")) return keyword->type == JSON_NUMBER;
    // Draft 4 made a bound exclusive with a boolean.
    if (is_listed(key, BOUNDING)) return keyword->type > JSON_NULL && keyword->type <= JSON_NUMBER;
    if (is_listed(key, "pattern")) return keyword->type == JSON_STRING;
    if (is_listed(key, "properties")) return keyword->type == JSON_OBJECT;
    if (is_listed(key, "anyOf oneOf allOf enum prefixItems")) return keyword->type == JSON_ARRAY;
    bool is_type = is_listed(key, "type");
    if (!is_type && !is_listed(key, "required")) return true;
    if (keyword->type != JSON_ARRAY) return is_type && type_named(keyword) != TYPE_ANY;
    for (const json *name = json_first(keyword); name; name = json_next(name))
        if (is_type ? type_named(name) == TYPE_ANY : name->type != JSON_STRING) return false;
    return true;
}

// Whether a list has a string or a number that is spelled as this one is.
static bool has_text_of(const json *list, const json *value) {
    for (const json *item = json_first(list); item && value->text; item = json_next(item))
        if (item->type == value->type && strcmp(item->text, value->text) == 0) return true;
    return false;
}

static bool names_nul(const json *names) {
    for (const json *name = json_first(names); name; name = json_next(name))
        if (name->key ? strlen(name->key) < name->key_size : strlen(name->text) < name->size)
            return true;
    return false;
}

static bool check_keyword(const json *root, const json *schema, const json *keyword,
                          infer_error *error) {
    const char *key = keyword->key;
    const json *branches = find_keyword(schema, BRANCHING);
    bool is_off = is_listed(key, "uniqueItems") && keyword->type == JSON_FALSE;
    if (is_listed(key, UNENFORCED) && !is_off)
        return BAD_REQUEST(error, "the keyword \"%s\" cannot be enforced", key);
    if (!is_well_formed(keyword))
        return BAD_REQUEST(error, "the value of \"%s\" is not valid", key);
    if (is_listed(key, "properties required") && names_nul(keyword))
        return BAD_REQUEST(error, "a key in \"%s\" has a NUL, which cannot be enforced", key);
    if (branches && keyword != branches && is_listed(key, LIMITING " " BRANCHING))
        return BAD_REQUEST(error, "\"%s\" beside \"%s\" cannot be enforced", key, branches->key);
    const json *values = json_get(schema, "enum");
    const json *constants = values ? values : json_get(schema, "const");
    bool is_repeated = is_listed(key, "const") && has_text_of(values, keyword);
    if (constants && keyword != constants && is_listed(key, LIMITING) && !is_repeated)
        return BAD_REQUEST(error, "\"%s\" beside \"%s\" cannot be enforced", key, constants->key);
    if (is_listed(key, "allOf") && keyword->size > 1)
        return BAD_REQUEST(error, "\"allOf\" with several schemas cannot be enforced");
    if (is_listed(key, "$ref") && !follow_reference(root, keyword))
        return BAD_REQUEST(error, "\"$ref\" names \"%.200s\", which is not in the schema",
                           json_string(keyword, ""));
    return true;
}

static bool is_backwards(const json *schema, const char *least, const char *most) {
    const json *limit = json_get(schema, most);
    return limit && json_natural(json_get(schema, least)) > json_natural(limit);
}

static bool check_strictly(const json *root, const json *schema, infer_error *error) {
    if (schema_type_of(schema) == TYPE_BOOLEAN) return true;
    if (schema->type != JSON_OBJECT)
        return BAD_REQUEST(error, "the schema of \"%.200s\" must be an object or a boolean",
                           schema->key ? schema->key : "an item");
    for (const json *keyword = json_first(schema); keyword; keyword = json_next(keyword))
        if (!check_keyword(root, schema, keyword, error)) return false;
    bool is_possible = schema_types(root, schema) &&
                       !is_backwards(schema, "minItems", "maxItems") &&
                       !is_backwards(schema, "minLength", "maxLength");
    for (const json *key = json_first(json_get(schema, "required")); key; key = json_next(key)) {
        const json *member = json_get(json_get(schema, "properties"), key->text);
        if (!json_bool(member ? member : json_get(schema, "additionalProperties"), true))
            return BAD_REQUEST(error, "\"%.200s\" is required but not allowed", key->text);
    }
    return is_possible || BAD_REQUEST(error, "no value fits \"%.200s\"",
                                      schema->key && schema != root ? schema->key : "the schema");
}

static bool check_sizes(const json *schema, infer_error *error) {
    if (!json_is(schema, JSON_OBJECT)) return true;
    if (schema->size > SCHEMA_MAX_KEYS)
        return BAD_REQUEST(error, "a schema has over %d keywords", SCHEMA_MAX_KEYS);
    for (const json *keyword = json_first(schema); keyword; keyword = json_next(keyword)) {
        unsigned limit = is_listed(keyword->key, "enum") ? MAX_CHOICES : SCHEMA_MAX_KEYS;
        if (json_first(keyword) && keyword->size > limit)
            return BAD_REQUEST(error, "\"%.200s\" has over %u entries", keyword->key, limit);
    }
    return true;
}

// The schemas that can be reached from the root, each once.
typedef struct part_list {
    const json *parts[MAX_PARTS + 1];
    int count;
} part_list;

static void list_part(part_list *list, const json *part) {
    if (!part || list->count > MAX_PARTS) return;
    for (int i = 0; i < list->count; i++)
        if (list->parts[i] == part) return;
    list->parts[list->count++] = part;
}

static void list_parts(part_list *list, const json *root, const json *schema) {
    static const char *const lists[] = {"properties", "prefixItems", "anyOf", "oneOf", "allOf"};
    for (size_t i = 0; i < LENGTH_OF(lists); i++)
        for (const json *part = json_first(json_get(schema, lists[i])); part;
             part = json_next(part))
            list_part(list, part);
    list_part(list, json_get(schema, "items"));
    list_part(list, json_get(schema, "additionalProperties"));
    list_part(list, follow_reference(root, json_get(schema, "$ref")));
}

bool schema_check(const json *root, bool is_strict, const heap_hooks *heap, infer_error *error) {
    if (is_strict && json_is(root, JSON_FALSE))
        return BAD_REQUEST(error, "no value fits the schema");
    part_list *list = heap_allocate(heap, sizeof *list);
    if (!list) return FAILURE_MEMORY(error);
    list->count = 0;
    list_part(list, root);
    bool ok = true;
    for (int i = 0; ok && i < list->count; i++) {
        const json *part = list->parts[i];
        ok = check_sizes(part, error) && (!is_strict || check_strictly(root, part, error));
        if (ok) list_parts(list, root, part);
        if (list->count > MAX_PARTS)
            ok = BAD_REQUEST(error, "the schema has over %d parts", MAX_PARTS);
    }
    heap_free(heap, list);
    return ok;
}
