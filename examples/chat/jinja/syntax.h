// syntax.h: a template's tokens, and the tree that the parser makes of them.
#ifndef JINJA_SYNTAX_H
#define JINJA_SYNTAX_H

#include "chat/jinja/builtins.h"
#include "chat/jinja/jinja.h"

// ---- Tokens

typedef enum token_kind {
    TOKEN_END,  // of the source, or after a failure
    TOKEN_TEXT, // between tags
    TOKEN_NAME,
    TOKEN_SYMBOL, // "{{", "}}", "{%" and "%}" too, without their - or +
    TOKEN_LITERAL,
} token_kind;

// A copy can read ahead. Start one with its first two fields, and a line of 1.
typedef struct lexer {
    jinja *j;
    str source; // a NUL follows it
    size_t at;
    int line, n_brackets;
    const char *closer; // of the tag that is being read, or NULL

    token_kind kind; // the current token
    str spelling;
    value literal; // text too
} lexer;

// Moves to the next token, and sets j->line to where it starts.
CHAT_PRIVATE void lexer_next(lexer *l);

// ---- The tree. Statements, items and arguments are chained by `next`.

typedef enum node_kind {
    NODE_LITERAL,   // literal
    NODE_NAME,      // literal is the name, here and below
    NODE_CONTAINER, // [a...], (a...) or {a...}, by literal.type
    NODE_ATTRIBUTE, // a.name
    NODE_ITEM,      // a[b]
    NODE_SLICE,     // a[b:c:d]
    NODE_CALL,      // a(b...)
    NODE_BUILTIN,   // a|builtin(b...), or a is builtin(b...)
    NODE_KEYWORD,   // name=a, among arguments or parameters
    NODE_NOT,       // not a
    NODE_OPERATION, // a op b
    NODE_CHOICE,    // b if a else c
    NODE_CAPTURE,   // what the statements a... write

    NODE_OUTPUT, // {{ a }}, or text
    NODE_IF,     // if a: b..., else c...
    NODE_FOR,    // for a in b if e: c..., else d...
    NODE_SET,    // set a = b
    NODE_MACRO,  // macro name(a...): b...
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

typedef struct node {
    node_kind kind;
    int line;
    operation op;
    const builtin *builtin;
    value literal;
    struct node *a, *b, *c, *d, *e, *next;
} node;

struct jinja_template {
    jinja memory;
    str source;
    const node *body;
};

// ---- Parsing

typedef struct parser {
    lexer lexer;
    jinja *j;
    bool in_loop;
    node spare; // stands in for one that there was no memory for
} parser;

CHAT_PRIVATE node *parser_node(parser *p, node_kind kind, node *a, node *b);
CHAT_PRIVATE bool parser_at(const parser *p, const char *spelling); // a name or a symbol
CHAT_PRIVATE bool parser_take(parser *p, const char *spelling);
CHAT_PRIVATE void parser_expect(parser *p, const char *spelling);
CHAT_PRIVATE void parser_fault(parser *p, const char *expected);
CHAT_PRIVATE node *parse_name(parser *p);

CHAT_PRIVATE node *parse_expression(parser *p);
CHAT_PRIVATE node *parse_condition(parser *p); // one without `if` and `else`
CHAT_PRIVATE node *parse_tuple(parser *p,
                               node *(*item)(parser *p));  // one item, or several with commas
CHAT_PRIVATE node *parse_filter(parser *p, node *subject); // from after the bar

#endif
