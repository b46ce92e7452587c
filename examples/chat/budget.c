// budget.c: see budget.h.
#include "chat/budget.h"

#include <math.h>
#include <string.h>

// ---- The hooks

// The token of the closing that must come next, or -1. It never interrupts a character or a call.
static infer_token due_token(const budget_guard *g) {
    bool is_due =
        g->n_written || (g->parser && g->n_left <= 0 && reply_parser_is_amid_reasoning(g->parser));
    return is_due ? g->closing.ids[g->n_written] : -1;
}

// A grammar has the last word. If it bans the token, the closing waits for a better moment.
static void mask_for_budget(void *user, float *logits, int n_vocab) {
    const budget_guard *g = user;
    infer_token due = due_token(g);
    if (g->has_closed && g->reopener >= 0) logits[g->reopener] = -INFINITY;
    if (due >= 0) logits[due] = 0;
    if (g->inner.mask) g->inner.mask(g->inner.user, logits, n_vocab);
    if (due < 0 || logits[due] < 0) return;
    for (infer_token token = 0; token < n_vocab; token++)
        if (token != due) logits[token] = -INFINITY;
}

static void accept_for_budget(void *user, infer_token token) {
    budget_guard *g = user;
    if (g->inner.accept) g->inner.accept(g->inner.user, token);
    if (!g->parser) return;
    g->n_written = token == due_token(g) ? g->n_written + 1 : 0;
    if (g->n_written == (g->has_closed ? g->closing.count : g->n_first_closing)) {
        g->n_written = 0;
        g->has_closed = true;
    }
    if (g->n_left > 0 && reply_parser_is_reasoning(g->parser)) g->n_left--;
    g->is_out_of_memory |= !reply_parser_feed_token(g->parser, g->model, token);
}

void budget_attach(budget_guard *g, infer_sampler_options *options) {
    g->inner = *options;
    options->user = g;
    options->mask = mask_for_budget;
    options->accept = accept_for_budget;
}

// ---- Setting up

static void ignore_event(void *user, reply_event event, const char *text, size_t size) {
    (void)user;
    (void)event;
    (void)text;
    (void)size;
}

static bool add_to_closing(budget_guard *g, const char *text, unsigned flags, infer_error *error) {
    return !text || tokens_add_text(&g->closing, g->model, text, strlen(text), flags, error);
}

static infer_token find_reopener(const infer_model *model, const chat_dialect *d) {
    for (int i = 0; d->think_token && i < d->n_tokens; i++)
        if (strcmp(infer_token_text(model, d->tokens[i], NULL), d->think_token) == 0)
            return d->tokens[i];
    return -1;
}

bool budget_open(budget_guard *g, const chat_request *r, bool in_reasoning, const chat_format *f,
                 const infer_model *model, infer_error *error) {
    const chat_dialect *d = f->marked;
    if (!r->budget.is_set) return true;
    *g = (budget_guard){model, .n_left = r->budget.n_tokens, .closing.heap = f->heap,
                        .reopener = find_reopener(model, d)};
    if (!add_to_closing(g, r->budget.message, INFER_TOKENIZE_PLAIN, error) ||
        !add_to_closing(g, d->think_closing, INFER_TOKENIZE_SPECIAL, error))
        return false;
    g->n_first_closing = g->closing.count;
    if (!add_to_closing(g, d->answer_opening, INFER_TOKENIZE_SPECIAL, error)) return false;
    const json *tools = r->rules.choice == TOOL_CHOICE_NONE ? NULL : r->rules.tools;
    g->parser =
        reply_parser_new(&(reply_options){d, tools, in_reasoning, ignore_event,
                                          .json_content = r->rules.json_content, .heap = f->heap});
    return g->parser || FAILURE_MEMORY(error);
}

void budget_close(budget_guard *g) {
    reply_parser_free(g->parser);
    tokens_free(&g->closing);
    *g = (budget_guard){0};
}
