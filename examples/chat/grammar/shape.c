// shape.c: compiles a schema. What it does not know, it ignores; schema_check refuses that first.
#include "chat/grammar/shape.h"

#include <string.h>

enum { MAX_SHAPES = 1 << 15, MAX_ROUNDS = 4 * SHAPE_MAX_DEPTH, IMPOSSIBLE = SHAPE_MAX_DEPTH + 1 };

typedef struct shape_compiler {
    shape_store *store;
    shape *first; // of this schema
    const json *root;
    const char *quote;      // around the strings of STYLE_BARE, or NULL
    const char *string_end; // of a string that has no escapes, or NULL
    bool is_strict, has_failed;
    infer_error fault; // out of memory, unless something else is written here
} shape_compiler;

void shape_store_free(shape_store *store) {
    for (shape *s = store->first, *next; s; s = next) {
        shape_list lists[] = {s->branches, s->constants, s->members, s->first_items};
        for (size_t i = 0; i < LENGTH_OF(lists); i++) {
            for (int j = 0; j < lists[i].count; j++)
                heap_free(store->heap, lists[i].parts[j].spelling);
            heap_free(store->heap, lists[i].parts);
        }
        next = s->next;
        heap_free(store->heap, s->bounds);
        heap_free(store->heap, s->text);
        heap_free(store->heap, s);
    }
    *store = (shape_store){.heap = store->heap};
}

// ---- Spelling

static void spell_string(buffer *out, const char *text, size_t size, const char *quote) {
    if (quote)
        buffer_format(out, "%s%s%s", quote, text, quote);
    else
        json_write_string(out, text, size);
}

static void spell_key(buffer *out, const char *key, size_t size, const char *quote) {
    if (quote && marker_is_word(key, size))
        buffer_add(out, key, size);
    else
        spell_string(out, key, size, quote);
}

static void spell_value(buffer *out, const json *value, const char *quote) {
    static const char *const words[] = {"null", "false", "true"}; // by json_type
    bool is_object = value->type == JSON_OBJECT;
    if (value->type == JSON_STRING) {
        spell_string(out, value->text, value->size, quote);
    } else if (value->type <= JSON_NUMBER) {
        buffer_add_string(out, value->type == JSON_NUMBER ? value->text : words[value->type]);
    } else {
        buffer_add_string(out, is_object ? "{" : "[");
        for (const json *item = json_first(value); item; item = json_next(item)) {
            if (is_object) spell_key(out, item->key, item->key_size, quote);
            if (is_object) buffer_add_string(out, ":");
            spell_value(out, item, quote);
            if (json_next(item)) buffer_add_string(out, ",");
        }
        buffer_add_string(out, is_object ? "}" : "]");
    }
}

// ---- Reading

// A new shape is read later, when its turn in the store comes.
static const shape *shape_for(shape_compiler *c, const json *schema) {
    for (const shape *s = c->first; s; s = s->next)
        if (s->schema == schema) return s;
    shape *s = ++c->store->count <= MAX_SHAPES ? heap_zeroed(c->store->heap, 1, sizeof *s) : NULL;
    if (!s) return c->has_failed = true, NULL;
    s->schema = schema;
    memset(s->depths, IMPOSSIBLE, sizeof s->depths);
    *(c->store->last ? &c->store->last->next : &c->store->first) = s;
    if (!c->first) c->first = s;
    return c->store->last = s;
}

static void add_shape_part(shape_compiler *c, shape_list *list, shape_part part) {
    buffer text = {.heap = c->store->heap};
    if (part.constant) spell_value(&text, part.constant, c->quote);
    if (part.key) spell_key(&text, part.key, strlen(part.key), c->quote);
    part.spelling = text.data;
    bool is_full = !(list->count & (list->count - 1)); // the capacity is a power of two
    size_t capacity = list->count ? 2 * (size_t)list->count : 1;
    shape_part *parts = list->parts;
    if (is_full)
        parts = heap_resize(text.heap, parts, (size_t)list->count * sizeof part,
                            capacity * sizeof part);
    if (parts) list->parts = parts;
    if (parts && !text.failed) {
        parts[list->count++] = part;
    } else {
        c->has_failed = true;
        buffer_free(&text);
    }
}

static shape_part *find_member(const shape *s, const char *key) {
    for (int i = 0; i < s->members.count; i++)
        if (strcmp(s->members.parts[i].key, key) == 0) return &s->members.parts[i];
    return NULL;
}

// An object with properties gets no others unless its schema asks for them.
static void read_members(shape_compiler *c, shape *s) {
    const json *properties = json_get(s->schema, "properties");
    const json *others = json_get(s->schema, "additionalProperties");
    if (others || !properties) s->other_members = shape_for(c, others);
    for (const json *p = json_first(properties); p && p->key; p = json_next(p))
        if (json_get(properties, p->key) == p)
            add_shape_part(c, &s->members, (shape_part){shape_for(c, p), .key = p->key});
    for (const json *key = json_first(json_get(s->schema, "required")); key; key = json_next(key)) {
        if (key->type != JSON_STRING) continue;
        shape_part *member = find_member(s, key->text);
        if (member)
            member->is_required = true;
        else
            add_shape_part(
                c, &s->members,
                (shape_part){shape_for(c, others), .key = key->text, .is_required = true});
    }
}

static int read_size_limit(const shape *s, const char *keyword, int fallback) {
    int64_t limit = json_natural(json_get(s->schema, keyword));
    return limit < 0 ? fallback : limit < SHAPE_NO_LIMIT ? (int)limit : SHAPE_NO_LIMIT;
}

static void read_bounds(shape_compiler *c, shape *s) {
    if (!(s->types & TYPE_INTEGER) || !bounds_are_given(s->schema)) return;
    s->bounds = heap_allocate(c->store->heap, sizeof *s->bounds);
    if (s->bounds)
        *s->bounds = bounds_read(s->schema);
    else
        c->has_failed = true;
}

#define FORMAT_DATE                                                                                \
    "(?!0000)(\\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"              \
    "(0[13578]|1[02])-31)|(\\d\\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-"   \
    "02-29)"
#define FORMAT_HOURS "([01]\\d|2[0-3]):[0-5]\\d"
#define FORMAT_TIME FORMAT_HOURS ":[0-5]\\d(\\.\\d{1,6})?(Z|[+-]" FORMAT_HOURS ")"

// The pattern of a `format` that validators check, or NULL. Dates and times are RFC 3339's.
static const char *format_pattern(const json *format) {
    if (json_equals(format, "date")) return "^" FORMAT_DATE "$";
    if (json_equals(format, "time")) return "^" FORMAT_TIME "$";
    if (json_equals(format, "date-time")) return "^" FORMAT_DATE "T" FORMAT_TIME "$";
    if (json_equals(format, "uuid")) return "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";
    return NULL;
}

#undef FORMAT_DATE
#undef FORMAT_HOURS
#undef FORMAT_TIME

// A string with no escapes is not counted without a DFA, so a strict schema gets one for its
// lengths.
static void read_text_rules(shape_compiler *c, shape *s) {
    const json *pattern = json_get(s->schema, "pattern");
    const char *source = json_string(pattern, format_pattern(json_get(s->schema, "format")));
    bool has_pattern = source != NULL;
    bool has_lengths = s->min_length > 0 || s->max_length != SHAPE_NO_LIMIT;
    if (!(s->types & TYPE_STRING) ||
        !(has_pattern || (has_lengths && c->is_strict && c->string_end)))
        return;
    if (!has_pattern) source = "";
    size_t size = json_is(pattern, JSON_STRING) ? pattern->size : strlen(source);
    bool is_spelled = c->string_end && !strchr(c->string_end, MARKER_TOKEN[0]);
    infer_error fault = {0};
    nfa matcher;
    if (regex_compile(&matcher, source, size, is_spelled ? c->string_end : NULL, c->store->heap,
                      &fault))
        s->text = dfa_new(&matcher, s->min_length, s->max_length, &c->store->costs, c->store->heap,
                          &fault);
    nfa_free(&matcher);
    s->has_text_rules = s->text != NULL;

    // A format is only an annotation, so a request with too many for the limits is still served.
    bool is_required = c->is_strict && (pattern || has_lengths);
    if (fault.code == INFER_ERROR_ARGUMENT && is_required)
        failure_set(&c->fault, fault.code, "\"%s\" cannot be enforced, since %.100s: %.200s",
                    has_pattern ? "pattern" : "minLength", fault.message, source);
    c->has_failed |= fault.code == INFER_ERROR_MEMORY || (fault.code && is_required);
}

static void read_shape(shape_compiler *c, shape *s) {
    const json *schema = s->schema, *branch = schema_first_branch(c->root, schema);
    const json *constant = json_get(schema, "const");
    s->types = schema_own_types(schema);
    for (; branch; branch = schema_next_branch(schema, branch))
        add_shape_part(c, &s->branches, (shape_part){.shape = shape_for(c, branch)});
    if (constant) add_shape_part(c, &s->constants, (shape_part){.constant = constant});
    for (const json *v = json_first(json_get(schema, "enum")); v && !constant; v = json_next(v))
        add_shape_part(c, &s->constants, (shape_part){.constant = v});
    if (s->branches.count || s->constants.count) return;

    read_members(c, s);
    for (const json *v = json_first(json_get(schema, "prefixItems")); v; v = json_next(v))
        add_shape_part(c, &s->first_items, (shape_part){.shape = shape_for(c, v)});
    s->other_items = shape_for(c, json_get(schema, "items"));
    s->min_length = read_size_limit(s, "minLength", 0);
    s->max_length = read_size_limit(s, "maxLength", SHAPE_NO_LIMIT);
    s->min_items = read_size_limit(s, "minItems", 0);
    s->max_items = read_size_limit(s, "maxItems", SHAPE_NO_LIMIT);
    read_bounds(c, s);
    read_text_rules(c, s);
}

// ---- Depths

unsigned shape_types(const shape *s, int room) {
    unsigned types = 0;
    for (int bit = 0; s && bit < N_TYPES; bit++) types |= (unsigned)(s->depths[bit] <= room) << bit;
    return types;
}

const shape *shape_of_item(const shape *array, int index) {
    const shape_list *first = &array->first_items;
    return index < first->count ? first->parts[index].shape : array->other_items;
}

// The depth of a container that is `depth` deep already, and must also hold this.
static int depth_with(int depth, const shape *content) {
    while (depth < IMPOSSIBLE && !shape_types(content, depth - 1)) depth++;
    return depth;
}

// Whether the limits on values of this type leave any.
static bool is_within_limits(const shape *s, unsigned type) {
    switch (type) {
    case TYPE_INTEGER: return !s->bounds || bounds_allow_any(&s->bounds->integers);
    case TYPE_FRACTION: return !s->bounds || bounds_allow_any(&s->bounds->reals);
    case TYPE_STRING:
        return s->text ? dfa_can_finish(s->text, 0, 0) : s->min_length <= s->max_length;
    case TYPE_ARRAY: return s->min_items <= s->max_items;
    default: return true;
    }
}

static int least_depth(const shape *s, int bit) {
    unsigned type = 1U << bit;
    int depth = IMPOSSIBLE;
    if (!(s->types & type)) return depth;
    for (int i = 0; i < s->branches.count; i++)
        if (s->branches.parts[i].shape->depths[bit] < depth)
            depth = s->branches.parts[i].shape->depths[bit];
    for (int i = 0; i < s->constants.count && depth; i++)
        if (schema_type_of(s->constants.parts[i].constant) == type) depth = 0;
    if (s->branches.count || s->constants.count || !is_within_limits(s, type)) return depth;

    depth = type == TYPE_ARRAY || type == TYPE_OBJECT;
    for (int i = 0; type == TYPE_ARRAY && i < s->min_items && i <= s->first_items.count; i++)
        depth = depth_with(depth, shape_of_item(s, i));
    for (int i = 0; type == TYPE_OBJECT && i < s->members.count; i++)
        if (s->members.parts[i].is_required) depth = depth_with(depth, s->members.parts[i].shape);
    return depth;
}

// Shapes can refer to themselves, so depths start as impossible and fall until they settle.
// has_text_rules spreads from the branches in the same rounds.
static bool lower_depths(shape *first) {
    bool has_changed = false;
    for (shape *s = first; s; s = s->next) {
        for (int i = 0; i < s->branches.count && !s->has_text_rules; i++) {
            s->has_text_rules = s->branches.parts[i].shape->has_text_rules;
            has_changed |= s->has_text_rules;
        }
        for (int bit = 0; bit < N_TYPES; bit++) {
            int depth = least_depth(s, bit);
            has_changed |= depth != s->depths[bit];
            s->depths[bit] = (uint8_t)depth;
        }
    }
    return has_changed;
}

const shape *shape_compile(shape_store *store, const json *root, const chat_dialect *dialect,
                           bool is_strict, infer_error *error) {
    shape_compiler c = {store, .root = root, .is_strict = is_strict,
                        .fault = {INFER_ERROR_MEMORY, "out of memory"}};
    if (dialect) {
        c.quote = dialect->quote;
        c.string_end = dialect->quote ? dialect->quote : dialect->value_end;
    }
    shape_for(&c, root);
    for (shape *s = c.first; s && !c.has_failed; s = s->next) read_shape(&c, s);
    if (store->count > MAX_SHAPES)
        failure_set(error, INFER_ERROR_ARGUMENT, "the schemas have over %d parts", MAX_SHAPES);
    else if (c.has_failed)
        failure_set(error, c.fault.code, "%s", c.fault.message);
    if (c.has_failed) return NULL;
    for (int round = 0; round < MAX_ROUNDS && lower_depths(c.first);) round++;
    return c.first;
}
