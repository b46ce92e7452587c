// engine.h: what stands behind the public handles.
#ifndef INFER_ENGINE_H
#define INFER_ENGINE_H

#include "cpu/cpu.h"
#include "model/tokenizer.h"

#include <pthread.h>

// The arrays of one step, for n_batch rows.
typedef struct batch {
    step_span *spans;
    infer_session **sessions; // of the spans
    infer_token *tokens;
    float **logits, **hidden;
} batch;

enum { BATCH_ROW_BYTES = sizeof(step_span) + sizeof(infer_token) + 3 * sizeof(void *) };

struct infer_model {
    arena arena;
    infer_model_options options;
    infer_model_info info;
    gguf gguf;
    const tokenizer *tokenizer;
    network net;
    plan plan;
    cpu_config cpu;

    pthread_mutex_t lock; // guards what follows
    device *device;
    batch batch;
    uint64_t session_bytes; // of the open sessions
    int n_sessions_made;
};

// What one call wants of a session's unevaluated tokens.
typedef struct request {
    int n_outputs;
    float *logits, *hidden; // as in infer_span
    int checkpoint;         // the position to leave the checkpoint at; 0: where it is
    int n_tokens_before;    // what a failure leaves of the history, if it is not yet evaluated
    int n_to_do;            // tokens, for reports of progress
    infer_session *next;    // of the same call
} request;

struct infer_session {
    arena arena;
    infer_model *model;
    monitor monitor;
    int id, n_ctx;
    uint64_t bytes;

    infer_token *tokens;
    int n_tokens, n_evaluated;
    int checkpoint; // the position that it holds the recurrent state of; 0: none
    bool restore;   // the next step starts from the checkpoint
    float *logits;
    bool has_logits; // they follow token n_evaluated - 1
    request request;
};

// ---- budget.c

// Settles n_ctx and n_batch, and fills in the budget, or refuses with the figures.
INFER_PRIVATE bool budget_settle(infer_model *m, uint64_t limit, infer_error *err);

// Counts a session against the budget and sets its `bytes`. The caller holds the lock.
INFER_PRIVATE bool budget_admit(infer_session *s, infer_error *err);

// ---- step.c

// Evaluates the unevaluated tokens of a list of sessions, as their requests say.
INFER_PRIVATE bool step_evaluate(infer_session *first, infer_error *err);

#endif
