// engine.h: what stands behind infer_model and infer_session. No other folder sees them.
//
// load.c reads a model, and nodes.c has it placed and starts its devices. A call in session.c edits
// a session's history and states a request. step.c cuts the unevaluated tokens of some sessions
// into batches, and pipeline.c moves those through the devices. The history is the truth and the
// state on the devices is a cache of it: after any failure it is evaluated again, or is taken from
// the prompt cache by prefix_reuse.c. cursor.c alone counts how far each has come. embed.c turns
// whole texts into embeddings or scores.
#ifndef INFER_ENGINE_H
#define INFER_ENGINE_H

#include "cluster/cluster.h"
#include "engine/cursor.h"
#include "engine/pipeline.h"
#include "model/digest.h"
#include "placement/placement.h"
#include "state/state.h"
#include "tokenizer/tokenizer.h"

struct infer_model {
    arena arena;
    infer_model_options options;
    logger log;
    infer_model_info info;
    infer_block_info *block_infos;
    infer_node_info node_infos[MAX_NODES];
    const infer_node_info *node_list[MAX_NODES];

    gguf gguf;
    const tokenizer *tokenizer;
    network net;
    plan plan;
    weight_digest digest;
    record_layout records;

    placement_request request;
    placement_solution solution;
    arena shards; // holds the request's

    bool owned[NETWORK_MAX_BLOCKS]; // the coordinator's blocks
    struct pool *threads;           // which its device shares with the drafter's
    device *device;                 // the coordinator's; NULL unless the weights are loaded
    cluster *cluster;
    device *tp_group; // all the nodes as one device, or NULL without tensor parallelism

    fair_lock embedding_lock; // is held while infer_embed has sessions, and is taken before `lock`

    fair_lock lock; // "the model's lock": it guards the devices, and what follows
    pipeline pipeline;
    speculator speculator;
    prompt_cache prompt_cache;
    memory_used memory_used[MAX_NODES];
    int last_session_id;
};

// What one call wants of a session's unevaluated tokens.
typedef struct session_request {
    int end;             // the position to stop at
    int n_tokens_before; // what a failure leaves of the history, if it is not yet evaluated
    int n_most;          // tokens to evaluate, should the state turn out to be lost; 0: all
    int n_outputs;       // this and the next two are as in infer_span
    float *logits, *hidden;
    int n_candidates; // as in a step
    bool may_draft;
    infer_session *next; // of the same call

    // step.c fills in the rest.
    int n_draft;     // drafted tokens that wait after the history for the next step
    int n_reused;    // tokens that did not have to be evaluated
    int n_to_do;     // tokens, for reports of progress
    bool is_in_step; // that was launched last
} session_request;

struct infer_session {
    arena arena;
    infer_model *model;
    monitor monitor;
    infer_session_info info;
    int id;
    bool is_counted;   // in the budget
    unsigned n_starts; // of the devices, when they last opened it; 0: they must do so again

    infer_token *tokens; // the history, and after it any draft
    session_cursor cursor;
    session_request request;
    float *logits; // rows of the last step: its last token's, and then each drafted token's
    draft_session draft;

    int marks[INFER_MAX_MARKS], n_marks; // of the last prompt
    bool is_proving, proves_version_1;   // proof.c is checking stored state with it

    // Under tensor parallelism, ranks send only as many of their best logits as can be sampled.
    int n_candidates;      // that `logits` can be trusted for; 0: all
    int n_next_candidates; // that the last sampler needed, for a step that comes before the next
    bool needs_all_logits; // as has turned out since the last prompt
};

// The logits of the token after the evaluated ones.
INFER_INLINE float *session_logits(const infer_session *s) {
    return s->logits + (size_t)s->cursor.n_replayed * (size_t)s->model->net.n_vocab;
}

// ---- load.c

// The prompt cache that the model's options ask for, with sessions of `n_ctx` tokens.
INFER_PRIVATE prompt_cache_options load_prompt_cache_options(infer_model *m, int n_ctx);

// ---- nodes.c

// Describes this machine and the workers.
INFER_PRIVATE bool nodes_gather(infer_model *m, infer_error *err);

// Solves the placement, and fills in the model's info. It may be called again with another plan.
INFER_PRIVATE bool nodes_place(infer_model *m, infer_error *err);

// Loads the weights on every node, and builds the pipeline.
INFER_PRIVATE bool nodes_start(infer_model *m, infer_error *err);
INFER_PRIVATE void nodes_stop(infer_model *m);

// What would compute new state now, as in a record's header. The caller holds the model's lock.
INFER_PRIVATE uint64_t nodes_rounding(const infer_model *m);

// ---- session.c

// Fails unless the tokens are in the vocabulary, and fit the context after `n_kept`.
INFER_PRIVATE bool session_check_tokens(const infer_session *s, int n_kept,
                                        const infer_token *tokens, int n_tokens, infer_error *err);

// ---- session_state.c: a session on the devices

// Keeps the state of at most `n` tokens.
INFER_PRIVATE void session_rewind(infer_session *s, int n);

// Gives up the session's state, which its history will rebuild.
INFER_PRIVATE void session_forget(infer_session *s);

// For the rest, the caller holds the model's lock.

// Opens the session on the devices, unless they have had it since they last started. The first
// also readies them; for the second, `n_starts` is what pipeline_revive returned.
INFER_PRIVATE bool session_attach(infer_session *s, infer_error *err);
INFER_PRIVATE bool session_attach_ready(infer_session *s, unsigned n_starts, infer_error *err);
INFER_PRIVATE void session_detach(infer_session *s);

// Starts copying a snapshot out, behind the steps that are on their way.
INFER_PRIVATE bool session_begin_export(infer_session *s, const state_record *snapshot,
                                        transfer_kind kind, infer_error *err);

// These move a whole record and wait. A session that imports a snapshot goes on from there. After a
// failure its state is given up.
INFER_PRIVATE bool session_export(infer_session *s, const state_record *r, transfer_kind kind,
                                  infer_error *err);
INFER_PRIVATE bool session_import(infer_session *s, const state_record *r, transfer_kind kind,
                                  infer_error *err);

// ---- step.c

// Evaluates the tokens of a list of sessions, as their requests say. It takes the model's lock.
INFER_PRIVATE bool step_evaluate(infer_session *first, infer_error *err);

// ---- prefix_reuse.c. The caller holds the model's lock.

INFER_PRIVATE bool reuse_check_options(const infer_model_options *o, infer_error *err);

// A search of the prompt cache for these tokens, on the session's behalf.
INFER_PRIVATE prompt_query reuse_query(const infer_session *s, const infer_token *tokens,
                                       int n_tokens);

// How many of the next `most` rows a step may take before recurrent state is due for a snapshot.
INFER_PRIVATE int reuse_rows_to_snapshot(const infer_session *s, int most);

// Starts the snapshots that the session's latest step has made due.
INFER_PRIVATE bool reuse_take_snapshots(infer_session *s, infer_error *err);

// Puts the session's state into the cache, but not in the place of what its `next` prompt can use.
INFER_PRIVATE bool reuse_remember(infer_session *s, const infer_token *next, int n_next,
                                  infer_error *err);

// Takes a new history as far on as the cache allows. The KV caches hold `n_valid` tokens of it.
INFER_PRIVATE bool reuse_resume(infer_session *s, int n_valid, infer_error *err);

// ---- proof.c. These take the model's lock, and overwrite the session's history.

// Whether this model computes a record's state, bit for bit, from its tokens and those `before`.
INFER_PRIVATE bool proof_check_record(infer_session *s, const infer_token *before,
                                      const state_record *r, bool *holds, infer_error *err);

// Proves or rejects the unproven entries of the prompt cache that a prompt would resume from.
INFER_PRIVATE bool proof_check_prompt(infer_session *s, const infer_token *tokens, int n_tokens,
                                      infer_error *err);

#endif
