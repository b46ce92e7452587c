// turn.c: joins the grammar and the budget, which steer the sampler, with the parser and the
// limits, which read what it picked.
#include "chat/turn.h"

#include "common/text.h"

#include <string.h>

// ---- Setting up

bool turn_needs_vocabulary(const chat_request *r, const chat_format *f) {
    grammar_options rules = r->rules;
    rules.dialect = f->marked;
    return grammar_is_needed(&rules);
}

static bool open_sampling(chat_turn *t, const turn_options *o, infer_error *error) {
    grammar_options rules = o->request->rules;
    rules.dialect = o->is_raw ? dialect_detect(NULL) : o->format->marked;
    rules.in_reasoning = o->prompt->in_reasoning;
    rules.skips_reasoning = o->prompt->skips_reasoning;
    rules.heap = o->format->heap;
    if (!grammar_new(&t->grammar, o->vocabulary, &rules, error)) return false;
    grammar_attach(t->grammar, &t->sampling);
    if (o->is_raw || !o->request->budget.is_set) return true;
    if (!budget_open(&t->budget, o->request, rules.in_reasoning, o->format, o->model, error))
        return false;
    budget_attach(&t->budget, &t->sampling);
    return true;
}

static bool open_parser(chat_turn *t, const turn_options *o, infer_error *error) {
    const grammar_options *rules = &o->request->rules;
    t->parser = reply_parser_new(&(reply_options){
        .dialect = o->format->marked,
        .tools = rules->choice == TOOL_CHOICE_NONE ? NULL : rules->tools,
        .in_reasoning = o->prompt->in_reasoning,
        .hook = reply_limits_hear,
        .user = &t->limits,
        .json_content = rules->json_content,
        .prefill = o->request->prefill,
        .heap = o->format->heap,
        .trace = o->trace,
        .trace_user = o->trace_user,
    });
    return t->parser || FAILURE_MEMORY(error);
}

bool turn_open(chat_turn *t, const turn_options *options, infer_error *error) {
    const turn_options *o = options;
    const chat_request *r = o->request;
    int n_prompt = o->prompt->tokens.count, room = o->n_ctx - n_prompt;
    *t = (chat_turn){
        .sampling = r->sampling,
        .n_max = r->max_tokens < room ? r->max_tokens : room,
        .limits = {r->stops, r->n_stops, r->rules.single_call, o->hook, o->user,
                   .held.heap = o->format->heap},
        .model = o->model,
        .partial.heap = o->format->heap,
    };
    if (room < 1) // agents know these words, and compact the conversation when they see them
        return FAILURE(error, INFER_ERROR_CONTEXT_FULL,
                       "prompt is too long: %d tokens > %d maximum. This model's maximum context "
                       "length is %d tokens.",
                       n_prompt, o->n_ctx - 1, o->n_ctx);
    return open_sampling(t, o, error) && (o->is_raw || open_parser(t, o, error));
}

void turn_close(chat_turn *t) {
    buffer_free(&t->partial);
    reply_limits_free(&t->limits);
    reply_parser_free(t->parser);
    budget_close(&t->budget);
    grammar_free(t->grammar);
    *t = (chat_turn){0};
}

// ---- From tokens to events

// Passes on the first `size` bytes of a raw reply's text, as content.
static void release_raw(chat_turn *t, size_t size) {
    if (!size) return;
    buffer valid = {.heap = t->partial.heap};
    utf8_add_valid(&valid, t->partial.data, size);
    t->is_out_of_memory |= valid.failed;
    if (!valid.failed) reply_limits_hear(&t->limits, REPLY_CONTENT, valid.data, valid.size);
    t->n_released += valid.size;
    buffer_free(&valid);
    t->partial.size -= size;
    memmove(t->partial.data, t->partial.data + size, t->partial.size);
}

void turn_take(chat_turn *t, infer_token token) {
    t->n_taken++;
    if (t->parser && reply_parser_sees_next_turn(t->parser, token)) {
        t->has_next_turn = true;
    } else if (t->parser) {
        t->n_reasoning += reply_parser_is_reasoning(t->parser);
        t->is_out_of_memory |= !reply_parser_feed_token(t->parser, t->model, token);
    } else if (!(infer_token_flags(t->model, token) & (INFER_TOKEN_STOP | INFER_TOKEN_CONTROL))) {
        size_t size;
        const char *text = infer_token_text(t->model, token, &size);
        buffer_add(&t->partial, text, size);
        t->is_out_of_memory |= t->partial.failed;
        release_raw(t, utf8_whole_size(t->partial.data, t->partial.size));
    }
}

size_t turn_offset(const chat_turn *t) {
    return t->parser ? reply_parser_offset(t->parser) : t->n_released + t->partial.size;
}

bool turn_is_over(const chat_turn *t) {
    return t->limits.is_reached || t->has_next_turn || t->is_out_of_memory;
}

bool turn_finish(chat_turn *t, bool is_cut, turn_end *end, infer_error *error) {
    reply_summary summary = {0};
    is_cut &= !t->has_next_turn;
    release_raw(t, t->partial.size);
    t->is_out_of_memory |= t->parser && !reply_parser_finish(t->parser, is_cut, &summary);
    t->is_out_of_memory |= !reply_limits_finish(&t->limits) || t->budget.is_out_of_memory;
    if (t->limits.is_reached)
        *end = t->limits.stop_string ? END_AT_STOP_STRING : END_IN_CALLS;
    else if (is_cut || summary.has_cut_call)
        *end = END_AT_LIMIT;
    else
        *end = summary.n_calls ? END_IN_CALLS : END_OF_TURN;
    return !t->is_out_of_memory || FAILURE_MEMORY(error);
}
