// budget.h: ends a reply's reasoning once it has spent its budget of tokens. It works through the
// sampler's hooks, and makes the model write the dialect's closing marker as if by its own choice.
#ifndef BUDGET_H
#define BUDGET_H

#include "chat/prompt/format.h"
#include "chat/prompt/request.h"
#include "chat/reply/parser.h"

// A zeroed one does nothing. It must not move while a sampler has it.
typedef struct budget_guard {
    const infer_model *model;
    reply_parser *parser; // tells where the reply is; a client's parser may be on another thread
    int n_left;           // of the budget
    token_list closing;   // the message and the marker, and then the dialect's answer_opening
    int n_first_closing; // the tokens without that opening, which is for a model that reasons again
    int n_written;       // of the closing, while it is being written
    bool has_closed;
    infer_token reopener; // is banned after the closing; -1: there is none
    bool is_out_of_memory;
    infer_sampler_options inner; // the hooks that the sampler had before, such as a grammar's
} budget_guard;

// Gets a zeroed guard ready for one reply, if the request has a budget. Call budget_close
// afterwards either way.
CHAT_PRIVATE bool budget_open(budget_guard *g, const chat_request *r, bool in_reasoning,
                              const chat_format *f, const infer_model *model, infer_error *error);
CHAT_PRIVATE void budget_close(budget_guard *g); // leaves it zeroed

// Sets `user`, `mask` and `accept`. The guard passes each call on to the hooks that were there.
CHAT_PRIVATE void budget_attach(budget_guard *g, infer_sampler_options *options);

#endif
