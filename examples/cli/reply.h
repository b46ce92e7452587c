// reply.h: what run and chat share: the model's chat format, sampling, and one streamed reply.
#ifndef REPLY_H
#define REPLY_H

#include "chat/budget.h"
#include "cli/format.h"

typedef struct replier {
    const cli_options *options;
    cli_format format; // zeroed with --raw
    infer_model *model;
    infer_session *session;
    infer_sampler *sampler;
    budget_guard budget; // of the reply that is being written
    int n_ctx;
} replier;

typedef enum reply_end {
    REPLY_FINISHED, // by a stop token, or at the limit of -n
    REPLY_INTERRUPTED,
    REPLY_CONTEXT_FULL,
} reply_end;

typedef struct reply {
    reply_end end;
    bool begun; // the whole prompt was evaluated
    int n_evaluated, n_generated;
    double prompt_seconds, reply_seconds;
} reply;

// Reads the chat format and checks the flags against the vocabulary, which takes a moment. Call
// replier_close afterwards either way.
bool replier_open(replier *r, const cli_options *options, infer_error *error);
bool replier_load(replier *r, infer_error *error); // loads the weights, which can take minutes
void replier_close(replier *r);

// Evaluates what is new in `prompt`, streams the reply to stdout and prints the speeds. The
// session's history is then the prompt and the reply. It stops early if interrupt_pending.
bool replier_answer(replier *r, const token_list *prompt, reply *outcome, infer_error *error);

#endif
