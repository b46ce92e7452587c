// engine.h: what stands behind the public handles.
#ifndef INFER_ENGINE_H
#define INFER_ENGINE_H

#include "engine/local.h"
#include "model/tokenizer.h"
#include "net/remote.h"

enum { MAX_NODES = 1 + INFER_MAX_WORKERS };

// A machine. The first is this one, which also has the embedding and the head.
typedef struct node {
    infer_node_info info;
    wire_offer offer;
    device *device; // NULL for a worker that was given no layers
    int n_evicted;  // from its GPU
    demand demand;
    ledger ledger; // with the open sessions
} node;

// A step passes through the stages in order.
typedef struct stage {
    device *device;
    block_range blocks;
} stage;

// A step on its way, and its arrays, which hold n_batch rows.
typedef struct flight {
    step step;
    int stage;
    step_span *spans;
    infer_token *tokens;
    float **logits, **hidden;
} flight;

typedef struct pipeline {
    stage stages[MAX_NODES + 1];
    flight flights[DEVICE_MAX_STEPS]; // a ring
    int n_stages, n_slots, oldest, n_flights;
    double lag; // how much longer this machine takes than the slowest worker, from -1 to 1
} pipeline;

struct infer_model {
    arena arena;
    infer_model_options options;
    infer_model_info info;
    infer_block_info *blocks;
    logger log;
    gguf gguf;
    const tokenizer *tokenizer;
    network net;
    plan plan;
    local_config local;
    double most_evicted; // bytes of weights that a longer context may push off the GPUs
    bool *owned;         // this machine's blocks
    remote_config cluster;
    const infer_node_info *node_infos[MAX_NODES];

    turnstile turn; // guards what follows
    node nodes[MAX_NODES];
    pipeline pipeline;
    int n_sessions_made;
};

// What one call wants of a session's unevaluated tokens.
typedef struct request {
    int n_outputs;
    float *logits, *hidden; // as in infer_span
    int checkpoint;         // the position to leave the checkpoint at; 0: where it is
    int n_tokens_before;    // what a failure leaves of the history, if it is not yet evaluated
    int n_reused;           // tokens that it did not have to evaluate
    int n_to_do;            // tokens, for reports of progress
    infer_session *next;    // of the same call
} request;

struct infer_session {
    arena arena;
    infer_model *model;
    monitor monitor;
    int id, n_ctx;
    bool is_counted;   // in the budget
    unsigned n_starts; // of the devices, when they last opened it; 0: they must do so again

    infer_token *tokens;
    int n_tokens, n_evaluated;
    int n_written;  // the most that were evaluated since the start, which windows have moved up to
    int checkpoint; // the position that it holds the recurrent state of; 0: none
    bool restore;   // the next step starts from the checkpoint
    float *logits;
    bool has_logits; // they follow token n_evaluated - 1
    request request;
};

// ---- budget.c

// The blocks of a run of layers, to which the first machine adds the two ends.
INFER_PRIVATE void budget_mark_blocks(bool *owned, const network *net, int first_layer,
                                      int n_layers, bool is_first);

// What a worker with this config needs, given the flags of its offer.
INFER_PRIVATE demand budget_worker(const local_config *config, uint32_t flags);

// A node's config as this machine sees it. `owned` gets its blocks.
INFER_PRIVATE local_config budget_config(const infer_model *m, const node *n, bool *owned);

// Sets n_ctx and n_batch, and the nodes' budgets for the layers that they have now. Returns the
// bytes by which they overrun the memory, summed over the pools that they take it from.
INFER_PRIVATE double budget_try(infer_model *m, int n_ctx);

// Gives each node its limit, or refuses with the figures. `largest` is the context that would fit.
INFER_PRIVATE bool budget_settle(infer_model *m, int largest, infer_error *err);

// Counts a session against the budget, or takes it off again. The caller has the turn.
INFER_PRIVATE bool budget_admit(infer_session *s, infer_error *err);
INFER_PRIVATE void budget_dismiss(infer_session *s);

// ---- placement.c

// A node's speed over this machine's, as far as the split should care.
INFER_PRIVATE double placement_pace(const infer_model *m, const node *n);

// Divides the layers, and settles the context and the budget.
INFER_PRIVATE bool placement_choose(infer_model *m, infer_error *err);

// ---- cluster.c

// Makes a node for this machine and for each worker, and gets their offers.
INFER_PRIVATE bool cluster_gather(infer_model *m, infer_error *err);

// Loads every node's weights.
INFER_PRIVATE bool cluster_load(infer_model *m, infer_error *err);

// ---- pipeline.c

INFER_PRIVATE uint64_t pipeline_bytes(const infer_model *m);
INFER_PRIVATE bool pipeline_build(infer_model *m, infer_error *err);

// Readies the devices. Returns how often they have started in all, or 0 on failure.
INFER_PRIVATE unsigned pipeline_revive(pipeline *p, const monitor *m, infer_error *err);

INFER_PRIVATE bool pipeline_has_hung_up(const pipeline *p);

// The size of the next batch, in a run of n_rows of which n_done are launched.
INFER_PRIVATE int pipeline_batch_rows(const infer_model *m, double n_rows, double n_done);

// Waits until at most `n_flights` are on their way. After any failure, none is.
INFER_PRIVATE bool pipeline_land(pipeline *p, int n_flights, infer_error *err);

// The flight to fill next, which is free if fewer than n_slots are on their way.
INFER_PRIVATE flight *pipeline_next(pipeline *p);
INFER_PRIVATE bool pipeline_launch(pipeline *p, infer_error *err);

// ---- step.c

// Opens a list of sessions on the devices, unless they have them. The caller has the turn.
INFER_PRIVATE bool step_attach(infer_session *first, infer_error *err);
INFER_PRIVATE void step_detach(infer_session *s);

// Evaluates the unevaluated tokens of a list of sessions, as their requests say.
INFER_PRIVATE bool step_evaluate(infer_session *first, infer_error *err);

#endif
