// turn.h: one reply in the making, for whoever runs the model. It gives the sampler's options and
// the limit, is given each token that was generated, and reports reasoning, content and calls.
#ifndef TURN_H
#define TURN_H

#include "chat/budget.h"
#include "chat/prompt/prompt.h"
#include "chat/reply/limits.h"

typedef enum turn_end { END_OF_TURN, END_AT_STOP_STRING, END_AT_LIMIT, END_IN_CALLS } turn_end;

// What it points to must outlive the turn.
typedef struct turn_options {
    const chat_format *format;
    const infer_model *model;
    const grammar_vocabulary *vocabulary; // may be NULL unless turn_needs_vocabulary
    const chat_request *request;
    const token_prompt *prompt;
    int n_ctx;
    bool is_raw;      // the reply is not parsed, so all of it is content
    reply_hook *hook; // its text is not followed by a NUL
    void *user;
    reply_trace_hook *trace; // may be NULL, and is not called for a raw reply
    void *trace_user;
} turn_options;

// It must not move. The sampler may run on one thread while another takes the tokens.
typedef struct chat_turn {
    infer_sampler_options sampling;
    int n_max;                // tokens that the reply may have
    int n_taken, n_reasoning; // so far, and how many of those were reasoning
    reply_limits limits;      // its stop_string is the one that ended the reply

    const infer_model *model;
    reply_grammar *grammar;
    budget_guard budget;
    reply_parser *parser; // NULL for a raw reply
    buffer partial;       // of a raw reply: the start of a character
    size_t n_released;    // and the bytes before that
    bool has_next_turn;   // the model began another message, which ends this one
    bool is_out_of_memory;
} chat_turn;

CHAT_PRIVATE bool turn_needs_vocabulary(const chat_request *r, const chat_format *f);

// Fails with INFER_ERROR_CONTEXT_FULL if the prompt leaves no room. Call turn_close afterwards
// either way, and only after the sampler is freed.
CHAT_PRIVATE bool turn_open(chat_turn *t, const turn_options *options, infer_error *error);
CHAT_PRIVATE void turn_close(chat_turn *t);

CHAT_PRIVATE void turn_take(chat_turn *t, infer_token token);

// Where the next token's text will start in the reply, in bytes.
CHAT_PRIVATE size_t turn_offset(const chat_turn *t);

// Whether the turn wants no more tokens, though the model has not stopped.
CHAT_PRIVATE bool turn_is_over(const chat_turn *t);

// Reports what was held back. `is_cut` says that the model did not end the reply itself. It fails
// if memory ran out at any time. Call it once, when the sampler is no longer at work.
CHAT_PRIVATE bool turn_finish(chat_turn *t, bool is_cut, turn_end *end, infer_error *error);

#endif
