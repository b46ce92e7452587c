// tool_schema.c: expands a tool's schema, and then divides it into what is shown and what is not.
// The JSON parser's depth limit bounds the recursion.
#include "chat/prompt/tool_schema.h"

#include "common/schema.h"

#include <string.h>

// Beyond these, a $ref stays as it is.
enum { MAX_NESTED_EXPANSIONS = 16, MAX_EXPANSIONS = 512, MAX_EXPANDED_BYTES = 256 << 10 };

static bool has_key(const json *member, const char *key) { return strcmp(member->key, key) == 0; }

static void put_key(buffer *out, const json *member) {
    json_write_comma(out);
    json_write_string(out, member->key, member->key_size);
    buffer_add_string(out, ":");
}

static void put_member(buffer *out, const json *member) {
    put_key(out, member);
    json_write(out, member);
}

// ---- Expanding

typedef struct expander {
    buffer out;
    const json *root;
    const json *open[MAX_NESTED_EXPANSIONS]; // the schemas that are being expanded
    int n_open, n_expanded;
} expander;

static bool is_null_schema(const json *schema) {
    return json_equals(json_get(schema, "type"), "null") && schema->size == 1;
}

static bool is_branching(const json *member) {
    return has_key(member, "$ref") || has_key(member, "anyOf") || has_key(member, "oneOf") ||
           has_key(member, "allOf");
}

static bool is_definitions(const json *member) {
    return has_key(member, "$defs") || has_key(member, "definitions");
}

// The one schema that this stands for, perhaps besides null, or NULL.
static const json *sole_branch(const expander *e, const json *schema, bool *is_nullable) {
    const json *sole = NULL;
    if (e->n_open == MAX_NESTED_EXPANSIONS || e->n_expanded == MAX_EXPANSIONS ||
        e->out.size > MAX_EXPANDED_BYTES)
        return NULL;
    for (const json *branch = schema_first_branch(e->root, schema); branch;
         branch = schema_next_branch(schema, branch)) {
        if (is_null_schema(branch) && !*is_nullable)
            *is_nullable = true;
        else if (sole)
            return NULL;
        else
            sole = branch;
    }
    for (int i = 0; i < e->n_open; i++)
        if (e->open[i] == sole) return NULL;
    return json_is(sole, JSON_OBJECT) && sole != e->root ? sole : NULL;
}

static void expand_schema(expander *e, const json *schema);

// An object or a list of schemas.
static void expand_each(expander *e, const json *schemas) {
    buffer_add_string(&e->out, schemas->type == JSON_OBJECT ? "{" : "[");
    for (const json *schema = json_first(schemas); schema; schema = json_next(schema)) {
        if (schema->key)
            put_key(&e->out, schema);
        else
            json_write_comma(&e->out);
        expand_schema(e, schema);
    }
    buffer_add_string(&e->out, schemas->type == JSON_OBJECT ? "}" : "]");
}

// The members of the schema that it stands for come first, so that its own count over them.
static void expand_members(expander *e, const json *schema) {
    bool is_nullable = false;
    const json *branch = sole_branch(e, schema, &is_nullable);
    if (branch) {
        e->n_expanded++;
        e->open[e->n_open++] = branch;
        expand_members(e, branch);
        e->n_open--;
    }
    if (branch && is_nullable) {
        json_write_comma(&e->out);
        buffer_add_string(&e->out, "\"nullable\":true");
    }
    for (const json *member = json_first(schema); member; member = json_next(member)) {
        if (branch && is_branching(member)) {
            branch = NULL;
            continue;
        }
        if (schema == e->root && is_definitions(member)) continue;
        put_key(&e->out, member);
        if (member->type >= JSON_ARRAY && (has_key(member, "properties") || is_branching(member)))
            expand_each(e, member);
        else if (has_key(member, "items") || has_key(member, "additionalProperties"))
            expand_schema(e, member);
        else
            json_write(&e->out, member);
    }
}

static void expand_schema(expander *e, const json *schema) {
    if (schema->type != JSON_OBJECT) {
        json_write(&e->out, schema);
        return;
    }
    buffer_add_string(&e->out, "{");
    expand_members(e, schema);
    // The definitions are needed only if something still refers to them.
    if (schema == e->root && !e->out.failed && strstr(e->out.data, "\"$ref\":"))
        for (const json *member = json_first(schema); member; member = json_next(member))
            if (is_definitions(member)) put_member(&e->out, member);
    buffer_add_string(&e->out, "}");
}

// ---- Dividing

typedef struct divider {
    const template_gaps *gaps;
    buffer shown, hidden;
} divider;

static schema_kind kind_of(const json *schema) {
    const json *type = json_get(schema, "type");
    if (json_equals(type, "string")) return KIND_STRING;
    if (json_equals(type, "array")) return KIND_ARRAY;
    return json_equals(type, "object") ? KIND_OBJECT : KIND_OTHER;
}

// These tell a model nothing about what to write.
static bool is_formality(const json *member) {
    return has_key(member, "$schema") ||
           (has_key(member, "additionalProperties") && member->type == JSON_FALSE);
}

// Opens a member in both halves. Returns where it starts in the hidden one.
static size_t open_both(divider *d, const json *member) {
    size_t start = d->hidden.size;
    put_key(&d->shown, member);
    put_key(&d->hidden, member);
    buffer_add_string(&d->shown, "{");
    buffer_add_string(&d->hidden, "{");
    return start;
}

// The hidden half keeps the member only if it holds something.
static void close_both(divider *d, size_t start) {
    buffer_add_string(&d->shown, "}");
    if (!d->hidden.failed && d->hidden.data[d->hidden.size - 1] == '{')
        d->hidden.size = start;
    else
        buffer_add_string(&d->hidden, "}");
}

static void divide_members(divider *d, const json *schema, unsigned shown, schema_place inner);

static void divide(divider *d, const json *schema, schema_place place) {
    size_t start = open_both(d, schema);
    divide_members(d, schema, d->gaps->shown[place][kind_of(schema)], PLACE_MEMBER);
    close_both(d, start);
}

static void divide_properties(divider *d, const json *properties, schema_place place) {
    size_t start = open_both(d, properties);
    for (const json *schema = json_first(properties); schema; schema = json_next(schema)) {
        if (schema->type != JSON_OBJECT || d->gaps->dropped_names & 1U << gaps_keyword(schema->key))
            put_member(&d->hidden, schema);
        else
            divide(d, schema, place);
    }
    close_both(d, start);
}

// `shown` has a bit for each keyword that the template shows here. The properties stand at `inner`.
static void divide_members(divider *d, const json *schema, unsigned shown, schema_place inner) {
    const json *counted[N_KEYWORDS + 1] = {0}; // of members with the same key, the last
    for (const json *member = json_first(schema); member; member = json_next(member))
        counted[gaps_keyword(member->key)] = member;
    // gpt-oss's template takes the default of an enum for a string.
    if (counted[KEYWORD_ENUM] && !json_is(counted[KEYWORD_DEFAULT], JSON_STRING))
        shown &= ~(1U << KEYWORD_DEFAULT);

    for (const json *member = json_first(schema); member; member = json_next(member)) {
        schema_keyword k = gaps_keyword(member->key);
        bool holds_schemas = k == KEYWORD_PROPERTIES || k == KEYWORD_ITEMS;
        if (is_formality(member)) continue;
        if (!(shown & 1U << k) || counted[k] != member ||
            (holds_schemas && member->type != JSON_OBJECT))
            put_member(&d->hidden, member);
        else if (k == KEYWORD_PROPERTIES)
            divide_properties(d, member, inner);
        else if (k == KEYWORD_ITEMS)
            divide(d, member, PLACE_ITEM);
        else
            put_member(&d->shown, member);
    }
}

// ---- The tool

static void put_function(buffer *out, const json *function, const divider *d) {
    buffer description = {.heap = out->heap};
    buffer_add_string(&description, json_string(json_get(function, "description"), ""));
    if (d->hidden.size > strlen("{}"))
        buffer_format(&description, "%sMore of its parameters' JSON Schema: %s",
                      description.size ? " " : "", d->hidden.data);
    buffer_add_string(out, "{\"type\":\"function\",\"function\":{");
    json_write_items(out, function); // the two members that follow count over these
    buffer_add_string(out, ",\"description\":");
    json_write_string(out, description.data, description.size);
    if (d->shown.size) buffer_format(out, ",\"parameters\":%s", d->shown.data);
    buffer_add_string(out, "}}");
    out->failed |= description.failed;
    buffer_free(&description);
}

static bool divide_parameters(divider *d, const json *parameters, infer_error *error) {
    expander e = {.out.heap = d->shown.heap, .root = parameters};
    expand_schema(&e, parameters);
    json *expanded = json_parse_buffer(&e.out, error);
    if (!expanded) return false;
    buffer_add_string(&d->shown, "{");
    buffer_add_string(&d->hidden, "{");
    divide_members(d, expanded,
                   1U << KEYWORD_TYPE | 1U << KEYWORD_PROPERTIES | 1U << KEYWORD_REQUIRED,
                   PLACE_PARAMETER);
    buffer_add_string(&d->shown, "}");
    buffer_add_string(&d->hidden, "}");
    json_free(expanded);
    return !(d->shown.failed || d->hidden.failed) || FAILURE_MEMORY(error);
}

bool tool_schema_write(buffer *out, const json *tool, const template_gaps *gaps,
                       infer_error *error) {
    divider d = {.gaps = gaps, .shown.heap = out->heap, .hidden.heap = out->heap};
    const json *parameters = tool_parameters(tool);
    bool ok = !json_is(parameters, JSON_OBJECT) || divide_parameters(&d, parameters, error);
    if (ok) put_function(out, json_get(tool, "function"), &d);
    buffer_free(&d.shown);
    buffer_free(&d.hidden);
    return ok;
}
