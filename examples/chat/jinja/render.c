// render.c: walks a template's tree.
#include "chat/jinja/render.h"

#include "chat/jinja/loops.h"

// The template, each pass of a loop, each call of a macro and each captured block have one.
typedef struct scope {
    list variables;
    struct scope *parent;
} scope;

static value evaluate(jinja *j, scope *s, const node *n);

// Returns the break or the continue that ended the statements, or NULL.
static const node *execute(jinja *j, scope *s, const node *n, builder *out);

// A macro may outlive the block that defines it, so scopes are not on the stack.
static scope *open_scope(jinja *j, scope *parent) {
    scope *s = jinja_allocate(j, 1, sizeof *s);
    if (!s) return parent;
    s->parent = parent;
    return s;
}

static value look_up(jinja *j, const scope *s, value name) {
    for (; s && jinja_spend(j, 1); s = s->parent) {
        const value *found = dict_find(j, &s->variables, name);
        if (found) return *found;
    }
    const builtin *function = builtin_find(name.text, AS_FUNCTION);
    if (!function) return value_undefined(name.text);
    return (value){.type = VALUE_BUILTIN, .builtin = function, .self = NULL};
}

// ---- Expressions

static value capture(jinja *j, scope *s, const node *body) {
    builder out = {0};
    execute(j, s, body, &out);
    return builder_value(&out);
}

static value call_macro(jinja *j, value callee, const call_arguments *given) {
    scope *s = open_scope(j, callee.scope);
    size_t index = 0, n_bound = 0;
    int line = j->line;
    for (const node *p = callee.macro->a; p && jinja_spend(j, 1); p = p->next, index++) {
        const value *argument = index < given->positional.count
                                    ? &given->positional.items[index]
                                    : dict_find(j, &given->named, p->literal);
        value v = argument ? *argument
                  : p->a   ? evaluate(j, s, p->a)
                           : value_undefined(p->literal.text);
        dict_set(j, &s->variables, p->literal, v);
        n_bound += argument != NULL;
    }
    j->line = line;
    if (n_bound != given->positional.count + given->named.count / 2)
        return JINJA_WRONG(j, "the macro '%.*s' has no parameter for an argument",
                           STR_ARGS(callee.macro->literal.text));
    return capture(j, s, callee.macro->b);
}

static value evaluate_call(jinja *j, scope *s, const node *n, value subject) {
    call_arguments given = {0};
    for (const node *argument = n->b; argument && !j->failed; argument = argument->next) {
        if (argument->kind == NODE_KEYWORD)
            dict_set(j, &given.named, argument->literal, evaluate(j, s, argument->a));
        else
            list_add(j, &given.positional, evaluate(j, s, argument));
    }
    j->line = n->line;
    if (n->kind == NODE_BUILTIN) return builtin_call(j, n->builtin, subject, &given);
    if (subject.type == VALUE_MACRO) return call_macro(j, subject, &given);
    if (subject.type != VALUE_BUILTIN) return jinja_refuse(j, "call", subject);
    if (subject.builtin->roles & (OF_LIST | OF_DICT)) j->searched.loop = NULL;
    return builtin_call(j, subject.builtin, subject.self ? *subject.self : VALUE_OF_NONE, &given);
}

static value evaluate_container(jinja *j, scope *s, const node *n) {
    list items = {0};
    for (const node *item = n->a; item && !j->failed; item = item->next) {
        value v = evaluate(j, s, item);
        if (n->literal.type == VALUE_DICT) {
            item = item->next;
            dict_set(j, &items, v, evaluate(j, s, item));
        } else {
            list_add(j, &items, v);
        }
    }
    return value_container(j, n->literal.type, items);
}

static value evaluate_slice(jinja *j, scope *s, const node *n, value subject) {
    value start = evaluate(j, s, n->b), end = evaluate(j, s, n->c);
    return value_slice(j, subject, start, end, evaluate(j, s, n->d));
}

// The kinds that begin by evaluating n->a.
static value apply(jinja *j, scope *s, const node *n, value a) {
    switch (n->kind) {
    case NODE_ATTRIBUTE: return value_attribute(j, a, n->literal.text);
    case NODE_ITEM: return value_item(j, a, evaluate(j, s, n->b));
    case NODE_SLICE: return evaluate_slice(j, s, n, a);
    case NODE_NOT: return value_boolean(!value_truth(a));
    case NODE_CHOICE: return evaluate(j, s, value_truth(a) ? n->b : n->c);
    case NODE_OPERATION:
        if (n->op != OP_AND && n->op != OP_OR)
            return value_operate(j, n->op, a, evaluate(j, s, n->b));
        return value_truth(a) == (n->op == OP_OR) ? a : evaluate(j, s, n->b);
    default: return evaluate_call(j, s, n, a);
    }
}

static value evaluate(jinja *j, scope *s, const node *n) {
    j->line = n->line;
    if (!jinja_enter(j)) return (value){0};
    value v;
    switch (n->kind) {
    case NODE_LITERAL: v = n->literal; break;
    case NODE_NAME: v = look_up(j, s, n->literal); break;
    case NODE_CONTAINER: v = evaluate_container(j, s, n); break;
    case NODE_CAPTURE: v = capture(j, open_scope(j, s), n->a); break;
    default: v = apply(j, s, n, evaluate(j, s, n->a));
    }
    j->line = n->line;
    jinja_leave(j);
    return v;
}

// ---- Statements

// The parser's depth limit bounds the recursion.
static void assign(jinja *j, scope *s, const node *target, value v) {
    if (target->kind == NODE_NAME) {
        dict_set(j, &s->variables, target->literal, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        value owner = evaluate(j, s, target->a);
        if (owner.type == VALUE_NAMESPACE)
            dict_set(j, owner.list, target->literal, v);
        else
            jinja_refuse(j, "set an attribute of", owner);
    } else {
        list items = value_items(j, v);
        size_t count = 0;
        for (const node *part = target->a; part && jinja_spend(j, 1); part = part->next, count++)
            if (count < items.count) assign(j, s, part, list_at(&items, count));
        if (count != items.count)
            JINJA_WRONG(j, "cannot unpack %zu values into %zu names", items.count, count);
    }
}

static list items_of_loop(jinja *j, scope *pass, const node *n) {
    list items = value_items(j, evaluate(j, pass->parent, n->b)), kept = {0};
    if (!n->e) return items;
    for (size_t i = 0; i < items.count && !j->failed; i++) {
        assign(j, pass, n->a, list_at(&items, i));
        if (value_truth(evaluate(j, pass, n->e))) list_add(j, &kept, list_at(&items, i));
    }
    return kept;
}

static void begin_pass(jinja *j, scope *pass, const node *n, value loop) {
    pass->variables.count = 0;
    dict_set(j, &pass->variables, value_string(str_of("loop")), loop);
    assign(j, pass, n->a, list_at(loop.list, loop.index));
}

static const node *choose_branch(jinja *j, scope *s, const node *n) {
    return value_truth(evaluate(j, s, n->a)) ? n->b : n->c;
}

static void run_passes(jinja *j, scope *pass, const node *n, value loop, builder *out) {
    bool is_guarded = loop_is_guarded(n);
    for (; loop.index < loop.list->count && jinja_spend(j, 1); loop.index++) {
        begin_pass(j, pass, n, loop);
        const node *body = is_guarded ? choose_branch(j, pass, n->c) : n->c;
        const node *jump = execute(j, pass, body, out);
        if ((is_guarded && !body) || (jump && jump->kind == NODE_BREAK)) break;
    }
}

// Slices share their items, so a search of messages[i:] can skip what that of messages[i-1:] tried.
static void run_search(jinja *j, scope *pass, const node *n, value loop, builder *out) {
    const value *items = loop.list->items;
    searched_items *known = &j->searched;
    if (known->loop == n && (uintptr_t)known->first <= (uintptr_t)items &&
        (uintptr_t)items < (uintptr_t)known->end)
        loop.index = (size_t)(known->end - items);
    known->is_unsure = false;
    const node *found = NULL;
    for (; loop.index < loop.list->count && jinja_spend(j, 1); loop.index++) {
        begin_pass(j, pass, n, loop);
        found = choose_branch(j, pass, n->c);
        if (found) break;
    }
    *known = (searched_items){known->is_unsure ? NULL : n, items, items + loop.index, false};
    execute(j, pass, found, out);
}

static const node *execute_for(jinja *j, scope *s, const node *n, builder *out) {
    scope *pass = open_scope(j, s);
    value loop = value_container(j, VALUE_LOOP, items_of_loop(j, pass, n));
    loop.index = 0;
    if (loop.list->items && loop_is_search(n))
        run_search(j, pass, n, loop, out);
    else
        run_passes(j, pass, n, loop, out);
    return loop.list->count || !n->d ? NULL : execute(j, open_scope(j, s), n->d, out);
}

static const node *execute_one(jinja *j, scope *s, const node *n, builder *out) {
    switch (n->kind) {
    case NODE_OUTPUT: builder_add(j, out, value_text(j, evaluate(j, s, n->a))); return NULL;
    case NODE_IF: return execute(j, s, choose_branch(j, s, n), out);
    case NODE_FOR: return execute_for(j, s, n, out);
    case NODE_SET: assign(j, s, n->a, evaluate(j, s, n->b)); return NULL;
    case NODE_MACRO:
        dict_set(j, &s->variables, n->literal, (value){VALUE_MACRO, .macro = n, .scope = s});
        return NULL;
    default: return n;
    }
}

static const node *execute(jinja *j, scope *s, const node *n, builder *out) {
    const node *jump = NULL;
    for (; n && !jump && jinja_enter(j); n = n->next) {
        jump = execute_one(j, s, n, out);
        jinja_leave(j);
    }
    return jump;
}

str jinja_render(jinja *j, const jinja_template *parsed, list variables) {
    scope *top = open_scope(j, NULL);
    if (!top) return str_of("");
    list_add_all(j, &top->variables, &variables);
    return capture(j, top, parsed->body).text;
}
