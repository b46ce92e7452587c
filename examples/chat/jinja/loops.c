// loops.c: the two shapes of loop that may end early.
#include "chat/jinja/loops.h"

#include <string.h>

enum { MAX_TEST_NODES = 64 }; // a larger test is not examined, which bounds the recursion

// What an expression reads, and whether it may do more than read.
typedef struct reading {
    str item; // the name of the loop's variable
    bool has_item, has_loop, has_others, may_act;
    int n_nodes;
} reading;

static bool is_name(const node *n, str name) {
    str own = n->literal.text;
    return own.size == name.size && memcmp(own.data, name.data, name.size) == 0;
}

static void examine_nodes(reading *r, const node *n) {
    for (; n && !r->may_act; n = n->next) {
        r->may_act =
            n->kind == NODE_CALL || n->kind == NODE_CAPTURE || ++r->n_nodes > MAX_TEST_NODES;
        if (n->kind == NODE_NAME && is_name(n, r->item))
            r->has_item = true;
        else if (n->kind == NODE_NAME && is_name(n, str_of("loop")))
            r->has_loop = true;
        else if (n->kind == NODE_NAME)
            r->has_others = true;
        examine_nodes(r, n->a);
        examine_nodes(r, n->b);
        examine_nodes(r, n->c);
        examine_nodes(r, n->d);
    }
}

// Examines the test of a loop whose whole body is one `if`.
static reading examine_test(const node *loop) {
    const node *body = loop->c;
    if (loop->a->kind != NODE_NAME || !body || body->kind != NODE_IF || body->next)
        return (reading){.may_act = true};
    reading r = {.item = loop->a->literal.text};
    examine_nodes(&r, body->a);
    return r;
}

bool loop_is_guarded(const node *loop) {
    reading r = examine_test(loop);
    return !r.may_act && !r.has_item && !r.has_loop;
}

bool loop_is_search(const node *loop) {
    reading r = examine_test(loop);
    if (r.may_act || r.has_loop || r.has_others || loop->c->c) return false;
    const node *set = loop->c->b;
    return set && !set->next && set->kind == NODE_SET && set->a->kind == NODE_ATTRIBUTE &&
           !is_name(set->a->a, r.item) && set->b->kind == NODE_LITERAL;
}
