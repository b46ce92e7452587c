// statements.c: parses a whole template: its text and its tags.
#include "chat/jinja/syntax.h"
#include "common/text.h"

static node *parse_body(parser *p);

// From the "%}" of an opening tag through the name of its closing one.
static node *parse_block(parser *p, const char *closer, bool in_loop) {
    bool was_in_loop = p->in_loop;
    p->in_loop = in_loop;
    parser_expect(p, "%}");
    node *body = parse_body(p);
    p->in_loop = was_in_loop;
    if (closer) parser_expect(p, closer);
    return body;
}

// ---- Each statement, from after its name to before its last "%}"

static node *parse_if(parser *p) {
    node *first = NULL, **link = &first;
    do {
        node *branch = *link = parser_node(p, NODE_IF, NULL, NULL);
        branch->a = parse_tuple(p, parse_condition);
        branch->b = parse_block(p, NULL, p->in_loop);
        link = &branch->c;
    } while (parser_take(p, "elif"));
    if (parser_take(p, "else")) *link = parse_block(p, NULL, p->in_loop);
    parser_expect(p, "endif");
    return first;
}

static node *parse_target(parser *p) {
    if (!parser_take(p, "(")) return parse_name(p);
    if (!jinja_enter(p->j)) return &p->spare;
    node *n = parse_tuple(p, parse_target);
    parser_expect(p, ")");
    jinja_leave(p->j);
    return n;
}

static node *parse_for(parser *p) {
    node *n = parser_node(p, NODE_FOR, NULL, NULL);
    n->a = parse_tuple(p, parse_target);
    parser_expect(p, "in");
    n->b = parse_tuple(p, parse_condition);
    if (parser_take(p, "if")) n->e = parse_expression(p);
    if (parser_at(p, "recursive"))
        jinja_fail(p->j, INFER_ERROR_UNSUPPORTED, "recursive loops are not supported");
    n->c = parse_block(p, NULL, true);
    if (parser_take(p, "else")) n->d = parse_block(p, NULL, p->in_loop);
    parser_expect(p, "endfor");
    return n;
}

// What a block writes, through the filters of its opening tag.
static node *parse_capture(parser *p, const char *closer, bool starts_with_filter) {
    node *capture = parser_node(p, NODE_CAPTURE, NULL, NULL);
    node *n = starts_with_filter ? parse_filter(p, capture) : capture;
    while (parser_take(p, "|")) n = parse_filter(p, n);
    capture->a = parse_block(p, closer, false);
    return n;
}

static node *parse_set(parser *p) {
    node *n = parser_node(p, NODE_SET, parse_tuple(p, parse_target), NULL);
    if (n->a->kind == NODE_NAME && parser_take(p, ".")) {
        node *owner = n->a;
        n->a = parse_name(p);
        n->a->kind = NODE_ATTRIBUTE;
        n->a->a = owner;
    }
    n->b =
        parser_take(p, "=") ? parse_tuple(p, parse_expression) : parse_capture(p, "endset", false);
    return n;
}

static node *parse_macro(parser *p) {
    node *n = parse_name(p);
    n->kind = NODE_MACRO;
    parser_expect(p, "(");
    for (node **link = &n->a; !p->j->failed && !parser_at(p, ")"); link = &(*link)->next) {
        node *parameter = *link = parse_name(p);
        parameter->kind = NODE_KEYWORD;
        if (parser_take(p, "=")) parameter->a = parse_expression(p);
        if (!parser_take(p, ",")) break;
    }
    parser_expect(p, ")");
    n->b = parse_block(p, "endmacro", false);
    return n;
}

static node *parse_statement(parser *p) {
    if (parser_take(p, "if")) return parse_if(p);
    if (parser_take(p, "for")) return parse_for(p);
    if (parser_take(p, "set")) return parse_set(p);
    if (parser_take(p, "macro")) return parse_macro(p);
    if (parser_take(p, "filter"))
        return parser_node(p, NODE_OUTPUT, parse_capture(p, "endfilter", true), NULL);
    if (parser_take(p, "generation")) // Hugging Face's mark for the text to train on
        return parser_node(p, NODE_OUTPUT, parse_capture(p, "endgeneration", false), NULL);

    node *n = parse_name(p);
    str name = n->literal.text;
    n->kind = str_is(name, "break") ? NODE_BREAK : NODE_CONTINUE;
    if (n->kind != NODE_BREAK && !str_is(name, "continue"))
        jinja_fail(p->j, INFER_ERROR_UNSUPPORTED, "the tag '%.*s' is not supported",
                   STR_ARGS(name));
    if (!p->in_loop)
        jinja_fail(p->j, INFER_ERROR_FORMAT, "'%.*s' is not in a loop", STR_ARGS(name));
    return n;
}

// ---- Bodies

static bool ends_body(const parser *p) {
    return parser_at(p, "else") || parser_at(p, "elif") ||
           (p->lexer.kind == TOKEN_NAME && string_starts(p->lexer.spelling.data, "end"));
}

// Stops at the end, or at the name of a tag that is not a statement of its own.
static node *parse_body(parser *p) {
    node *first = NULL;
    if (!jinja_enter(p->j)) return NULL;
    for (node **link = &first; !p->j->failed && p->lexer.kind != TOKEN_END;) {
        if (p->lexer.kind == TOKEN_TEXT && !p->lexer.literal.text.size) {
            lexer_next(&p->lexer); // white space that a tag has taken
            continue;
        }
        if (p->lexer.kind == TOKEN_TEXT) {
            node *text = parser_node(p, NODE_LITERAL, NULL, NULL);
            text->literal = p->lexer.literal;
            *link = parser_node(p, NODE_OUTPUT, text, NULL);
            lexer_next(&p->lexer);
        } else if (parser_take(p, "{{")) {
            *link = parser_node(p, NODE_OUTPUT, parse_tuple(p, parse_expression), NULL);
            parser_expect(p, "}}");
        } else {
            parser_expect(p, "{%");
            if (ends_body(p)) break;
            *link = parse_statement(p);
            parser_expect(p, "%}");
        }
        link = &(*link)->next;
    }
    jinja_leave(p->j);
    return first;
}

static bool parse_source(jinja_template *parsed, buffer *source, infer_error *error) {
    static const jinja_limits limits = {
        .depth = 200, .steps = SIZE_MAX, .text = SIZE_MAX / 4, .memory = 256 << 20};
    if (!text_decode(source, "the template", TEXT_PROSE, error)) return false;
    if (string_ends(source->data, "\n")) source->data[--source->size] = '\0';
    jinja *j = &parsed->memory;
    *j = jinja_begin(&limits, error);
    j->heap = source->heap;
    parsed->source = str_own(j, source->data);
    parser p = {.j = j, .lexer = {.j = j, .source = parsed->source, .line = 1}};
    lexer_next(&p.lexer);
    parsed->body = parse_body(&p);
    if (p.lexer.kind != TOKEN_END) parser_fault(&p, "a statement");
    return !j->failed;
}

jinja_template *jinja_parse(const char *source, size_t size, const heap_hooks *heap,
                            infer_error *error) {
    if (size > JINJA_MAX_SOURCE) {
        failure_set(error, INFER_ERROR_FORMAT, "the template is over %d bytes long",
                    JINJA_MAX_SOURCE);
        return NULL;
    }
    buffer text = {.heap = heap};
    buffer_add(&text, source, size);
    jinja_template *parsed = heap_zeroed(heap, 1, sizeof *parsed);
    if (parsed) parsed->memory.heap = heap;
    bool ok = parsed ? parse_source(parsed, &text, error) : FAILURE_MEMORY(error);
    buffer_free(&text);
    if (!ok) jinja_free(parsed);
    return ok ? parsed : NULL;
}

const char *jinja_source(const jinja_template *parsed) { return parsed->source.data; }

void jinja_free(jinja_template *parsed) {
    if (!parsed) return;
    jinja_end(&parsed->memory);
    heap_free(parsed->memory.heap, parsed);
}
