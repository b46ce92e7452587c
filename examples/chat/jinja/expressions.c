// expressions.c: parses expressions by recursive descent, with jinja2's precedence.
// After a failure every token is the end, so each loop stops, and the tree is never used.
#include "chat/jinja/syntax.h"

// ---- Tokens

node *parser_node(parser *p, node_kind kind, node *a, node *b) {
    node *n = jinja_allocate(p->j, 1, sizeof *n);
    if (!n) n = &p->spare;
    *n = (node){.kind = kind, .line = p->j->line, .a = a, .b = b};
    return n;
}

static bool lexer_at(const lexer *l, const char *spelling) {
    return (l->kind == TOKEN_NAME || l->kind == TOKEN_SYMBOL) && str_is(l->spelling, spelling);
}

bool parser_at(const parser *p, const char *spelling) {
    return !p->j->failed && lexer_at(&p->lexer, spelling);
}

static bool is_followed_by(const parser *p, const char *spelling) {
    lexer ahead = p->lexer;
    lexer_next(&ahead);
    return lexer_at(&ahead, spelling);
}

bool parser_take(parser *p, const char *spelling) {
    if (!parser_at(p, spelling)) return false;
    lexer_next(&p->lexer);
    return true;
}

void parser_fault(parser *p, const char *expected) {
    if (p->lexer.kind == TOKEN_END)
        jinja_fail(p->j, INFER_ERROR_FORMAT, "expected %s, but the template ends", expected);
    else
        jinja_fail(p->j, INFER_ERROR_FORMAT, "expected %s, not '%.*s'", expected,
                   STR_ARGS(p->lexer.spelling));
}

void parser_expect(parser *p, const char *spelling) {
    if (!parser_take(p, spelling)) parser_fault(p, spelling);
}

node *parse_name(parser *p) {
    node *n = parser_node(p, NODE_NAME, NULL, NULL);
    if (p->lexer.kind != TOKEN_NAME) parser_fault(p, "a name");
    n->literal = value_string(p->j->failed ? str_of("") : p->lexer.spelling);
    lexer_next(&p->lexer);
    return n;
}

// ---- Operands

static node *literal_node(parser *p, value v) {
    node *n = parser_node(p, NODE_LITERAL, NULL, NULL);
    n->literal = v;
    return n;
}

static node *container_node(parser *p, value_type type, node *items) {
    node *n = parser_node(p, NODE_CONTAINER, items, NULL);
    n->literal.type = type;
    return n;
}

// Items with commas between, and perhaps after, through the closer.
static node *parse_items(parser *p, const char *closer, node *(*item)(parser *p)) {
    node *first = NULL;
    for (node **link = &first; !p->j->failed && !parser_at(p, closer);) {
        *link = item(p);
        while (*link && !p->j->failed) link = &(*link)->next;
        if (!parser_take(p, ",")) break;
    }
    parser_expect(p, closer);
    return first;
}

static node *parse_entry(parser *p) {
    node *key = parse_expression(p);
    parser_expect(p, ":");
    key->next = parse_expression(p);
    return key;
}

static node *parse_argument(parser *p) {
    if (parser_at(p, "*") || parser_at(p, "**"))
        jinja_fail(p->j, INFER_ERROR_UNSUPPORTED, "unpacking arguments with * is not supported");
    if (p->lexer.kind != TOKEN_NAME || !is_followed_by(p, "=")) return parse_expression(p);
    node *n = parse_name(p);
    parser_expect(p, "=");
    n->kind = NODE_KEYWORD;
    n->a = parse_expression(p);
    return n;
}

node *parse_tuple(parser *p, node *(*item)(parser *p)) {
    node *first = item(p);
    if (!parser_at(p, ",")) return first;
    for (node *last = first; parser_take(p, ","); last = last->next) {
        if (parser_at(p, ")") || parser_at(p, "%}") || parser_at(p, "}}")) break;
        last->next = item(p);
    }
    return container_node(p, VALUE_TUPLE, first);
}

// Strings that follow each other are one.
static node *parse_literal(parser *p) {
    lexer *l = &p->lexer;
    node *n = literal_node(p, l->literal);
    for (lexer_next(l); n->literal.type == VALUE_STRING && l->kind == TOKEN_LITERAL &&
                        l->literal.type == VALUE_STRING;
         lexer_next(l))
        n->literal.text = str_join(p->j, n->literal.text, l->literal.text);
    if (n->literal.type == VALUE_STRING) n->literal.text.source = NULL; // renderings share it
    return n;
}

static node *parse_primary(parser *p) {
    if (parser_take(p, "true") || parser_take(p, "True"))
        return literal_node(p, value_boolean(true));
    if (parser_take(p, "false") || parser_take(p, "False"))
        return literal_node(p, value_boolean(false));
    if (parser_take(p, "none") || parser_take(p, "None")) return literal_node(p, VALUE_OF_NONE);
    if (p->lexer.kind == TOKEN_NAME) return parse_name(p);
    if (p->lexer.kind == TOKEN_LITERAL) return parse_literal(p);
    if (parser_take(p, "["))
        return container_node(p, VALUE_LIST, parse_items(p, "]", parse_expression));
    if (parser_take(p, "{")) return container_node(p, VALUE_DICT, parse_items(p, "}", parse_entry));
    if (!parser_take(p, "(")) {
        parser_fault(p, "an expression");
        return &p->spare;
    }
    node *n =
        parser_at(p, ")") ? container_node(p, VALUE_TUPLE, NULL) : parse_tuple(p, parse_expression);
    parser_expect(p, ")");
    return n;
}

// ---- What follows an operand

static node *parse_bound(parser *p) {
    return parser_at(p, ":") || parser_at(p, "]") ? literal_node(p, VALUE_OF_NONE)
                                                  : parse_expression(p);
}

static node *parse_subscript(parser *p, node *subject) {
    node *n = parser_node(p, NODE_ITEM, subject, NULL);
    n->b = parser_at(p, ":") ? literal_node(p, VALUE_OF_NONE) : parse_expression(p);
    if (parser_take(p, ":")) {
        n->kind = NODE_SLICE;
        n->c = parse_bound(p);
        n->d = parser_take(p, ":") ? parse_bound(p) : literal_node(p, VALUE_OF_NONE);
    }
    parser_expect(p, "]");
    return n;
}

// Reads the name of a filter, a test or a method, and refuses one that we lack.
static node *parse_builtin(parser *p, node *subject, builtin_role role, const char *noun) {
    node *n = parse_name(p);
    n->kind = role == AS_METHOD ? NODE_ATTRIBUTE : NODE_BUILTIN;
    n->a = subject;
    n->builtin = builtin_find(n->literal.text, role);
    if (n->builtin || (role == AS_METHOD && !parser_at(p, "("))) return n;
    p->j->line = n->line;
    jinja_fail(p->j, INFER_ERROR_UNSUPPORTED, "the %s '%.*s' is not supported", noun,
               STR_ARGS(n->literal.text));
    return n;
}

static node *parse_postfix(parser *p, node *n) {
    for (;;) {
        if (parser_take(p, ".")) {
            n = p->lexer.kind == TOKEN_LITERAL ? parser_node(p, NODE_ITEM, n, parse_literal(p))
                                               : parse_builtin(p, n, AS_METHOD, "method");
        } else if (parser_take(p, "[")) {
            n = parse_subscript(p, n);
        } else if (parser_take(p, "(")) {
            n = parser_node(p, NODE_CALL, n, NULL);
            n->b = parse_items(p, ")", parse_argument);
        } else {
            return n;
        }
    }
}

node *parse_filter(parser *p, node *subject) {
    node *n = parse_builtin(p, subject, AS_FILTER, "filter");
    if (parser_take(p, "(")) n->b = parse_items(p, ")", parse_argument);
    return n;
}

// A single argument needs no brackets: `x is divisibleby 3`.
static node *parse_test(parser *p, node *subject) {
    bool is_negated = parser_take(p, "not");
    node *n = parse_builtin(p, subject, AS_TEST, "test");
    if (parser_take(p, "("))
        n->b = parse_items(p, ")", parse_argument);
    else if (n->builtin && *n->builtin->parameters)
        n->b = parse_postfix(p, parse_primary(p));
    return is_negated ? parser_node(p, NODE_NOT, n, NULL) : n;
}

// ---- Operators

enum { LEVEL_NOT = 2, LEVEL_COMPARISON };

static const struct {
    const char *spelling;
    int level;
    operation op;
} operators[] = {
    {"or", 0, OP_OR},           {"and", 1, OP_AND},    {"==", 3, OP_EQUAL},  {"!=", 3, OP_UNEQUAL},
    {"<", 3, OP_LESS},          {"<=", 3, OP_AT_MOST}, {">", 3, OP_GREATER}, {">=", 3, OP_AT_LEAST},
    {"in", 3, OP_IN},           {"not", 3, OP_IN},     {"+", 4, OP_ADD},     {"-", 4, OP_SUBTRACT},
    {"~", 5, OP_JOIN},          {"*", 6, OP_MULTIPLY}, {"/", 6, OP_DIVIDE},  {"%", 6, OP_REMAINDER},
    {"//", 6, OP_FLOOR_DIVIDE}, {"**", 7, OP_POWER},
};

static node *combine(parser *p, operation op, node *a, node *b) {
    node *n = parser_node(p, NODE_OPERATION, a, b);
    n->op = op;
    n->line = b->line;
    return n;
}

static node *parse_signed(parser *p) {
    bool is_minus = parser_take(p, "-");
    if (!is_minus && !parser_take(p, "+")) return parse_postfix(p, parse_primary(p));
    if (!jinja_enter(p->j)) return &p->spare;
    node *n = combine(p, OP_SUBTRACT, literal_node(p, value_integer(0)), parse_signed(p));
    if (!is_minus) n->op = OP_ADD;
    jinja_leave(p->j);
    return n;
}

static node *parse_unary(parser *p) {
    for (node *n = parse_signed(p);;) {
        if (parser_take(p, "|"))
            n = parse_filter(p, n);
        else if (parser_take(p, "is"))
            n = parse_test(p, n);
        else
            return n;
    }
}

static size_t find_operator(const parser *p, int least_level) {
    size_t i = 0;
    while (i < LENGTH_OF(operators) &&
           (operators[i].level < least_level || !parser_at(p, operators[i].spelling)))
        i++;
    return i;
}

// An expression whose operators are all of this level or higher.
static node *parse_level(parser *p, int level) {
    if (!jinja_enter(p->j)) return &p->spare;
    node *n = level <= LEVEL_NOT && parser_take(p, "not")
                  ? parser_node(p, NODE_NOT, parse_level(p, LEVEL_NOT), NULL)
                  : parse_unary(p);
    node *compared = NULL; // a < b < c is a < b and b < c
    for (size_t i; (i = find_operator(p, level)) < LENGTH_OF(operators);) {
        bool is_negated = parser_take(p, "not");
        bool is_comparison = operators[i].level == LEVEL_COMPARISON;
        parser_expect(p, is_negated ? "in" : operators[i].spelling);
        node *right = parse_level(p, operators[i].level + 1);
        node *left = is_comparison && compared ? compared : n;
        node *result = combine(p, operators[i].op, left, right);
        if (is_negated) result = parser_node(p, NODE_NOT, result, NULL);
        n = left == n ? result : combine(p, OP_AND, n, result);
        compared = is_comparison ? right : NULL;
    }
    jinja_leave(p->j);
    return n;
}

node *parse_condition(parser *p) { return parse_level(p, 0); }

node *parse_expression(parser *p) {
    node *n = parse_condition(p);
    while (parser_take(p, "if") && jinja_enter(p->j)) {
        n = parser_node(p, NODE_CHOICE, parse_condition(p), n);
        n->c = parser_take(p, "else") ? parse_expression(p)
                                      : literal_node(p, value_undefined(str_of("")));
        jinja_leave(p->j);
    }
    return n;
}
