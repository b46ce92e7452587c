// engine.h: what stands behind the public handles.
#ifndef INFER_ENGINE_H
#define INFER_ENGINE_H

#include "cluster/remote.h"
#include "decode/decode.h"
#include "model/digest.h"
#include "state/state.h"
#include "tokenizer/tokenizer.h"

enum { MAX_NODES = 1 + INFER_MAX_WORKERS };

typedef struct node_shard {
    network net;
    plan plan;
    bool owned[NETWORK_MAX_BLOCKS];
} node_shard;

// A machine. The first is this one, which also has the embedding, and in a layer split the head.
typedef struct node {
    infer_node_info info;
    wire_offer offer;
    device *device; // NULL for a worker that was given no layers
    int n_evicted;  // from its GPU
    memory_need memory_need;
    memory_used memory_used; // with the open sessions
    node_shard *shard;       // NULL unless the tensors are split
    node_speed times;        // on its own, if it was timed
} node;

// A step passes through the stages in order.
typedef struct stage {
    device *device;
    block_range blocks;
} stage;

// A step on its way, and its arrays, which hold n_batch rows; or else a state transfer.
typedef struct pending_step {
    step step;
    state_transfer state_transfer;
    uint8_t *bytes; // NULL: it is a step
    int stage;
    infer_session **sessions;
    step_span *spans;
    infer_token *tokens;
    float **logits, **hidden;
} pending_step;

typedef struct pipeline {
    const plan *plan;
    stage stages[MAX_NODES + 1];
    device *devices[MAX_NODES + 1]; // that hold sessions: each machine's, and the drafter's
    int n_devices;
    pending_step pending[DEVICE_MAX_STEPS]; // a ring
    int n_stages, n_slots, oldest, n_pending;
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
    node_config local;
    double most_evicted; // bytes of weights that a longer context may push off the GPUs
    bool *owned;         // this machine's blocks
    remote_config cluster;
    const infer_node_info *node_infos[MAX_NODES];
    uint64_t identity; // of samples of its weights, and of its KV types
    weight_digest digest;
    draft_network *drafter; // or NULL
    struct pool *threads;
    arena shards;
    device *tp_group;         // of a tensor split: all the nodes' devices
    infer_error obstacles[2]; // to a split by layers, and to one by tensors

    fair_lock lock; // guards what follows
    node nodes[MAX_NODES];
    pipeline pipeline;
    int n_sessions_made;
    speculation speculation;
    prompt_cache prompts;          // in use if it has `found`
    uint8_t (*keys)[SHA256_BYTES]; // of each page of the last history that was searched for
};

INFER_INLINE bool model_splits_tensors(const infer_model *m) { return m->nodes[0].shard != NULL; }

// What one call wants of a session's unevaluated tokens.
typedef struct request {
    int n_outputs;
    float *logits, *hidden; // as in infer_span
    int end;                // the position to stop at
    int n_tokens_before;    // what a failure leaves of the history, if it is not yet evaluated
    bool speculates;
    int n_most;          // tokens to evaluate, should the state turn out to be lost; 0: all
    int n_draft;         // tokens that wait after the history
    int n_reused;        // tokens that it did not have to evaluate
    int n_to_do;         // tokens, for reports of progress
    int n_candidates;    // as in a step
    infer_session *next; // of the same call
} request;

// A prompt ends with the opening of the reply, which the next prompt may spell differently.
enum { SESSION_CHECKPOINT_DISTANCE = 8 };

struct infer_session {
    arena arena;
    infer_model *model;
    monitor monitor;
    int id, n_ctx;
    bool is_counted;     // in the budget
    unsigned n_starts;   // of the devices, when they last opened it; 0: they must do so again
    bool has_lost_state; // since it last looked in the prompt cache
    bool is_imported;    // its state came from a file that other kinds of devices computed
    bool is_proving;     // it is checking unproven entries of the prompt cache
    infer_session_info info;
    request request;

    infer_token *tokens;
    int n_tokens, n_evaluated;
    int n_written;  // the most that were evaluated since the start, which windows have moved up to
    int checkpoint; // the position that it holds the recurrent state of; 0: none
    int next_checkpoint; // the position to move it to; 0: none
    bool restore;        // the next step starts from the checkpoint
    float *logits;       // one of `rows`
    bool has_logits;     // they follow token n_evaluated - 1

    // A tensor split sends only as many of the best logits as the sampler can choose from.
    int n_candidates;      // that `rows` can be trusted for; 0: all
    int n_next_candidates; // that its last sampler needed, for a step that comes before the next
    bool needs_all_logits; // as has turned out since its last prompt

    int n_prompt, marks[INFER_MAX_MARKS], n_marks; // of the last prompt
    int last_snapshot; // up to here, those that were due have been taken

    float *rows;    // of logits: the last step's own, then those that follow each of its drafts
    int n_verified; // drafts that still wait after the history, with their logits
    int n_replayed; // evaluated tokens that recurrent state has only notes of
    acceptance_stats record;
    draft_session draft;
};

// ---- session.c

INFER_PRIVATE bool session_check_room(const infer_session *s, int n_kept, int n_new,
                                      infer_error *err);
INFER_PRIVATE bool session_check_tokens(const infer_session *s, int n_kept,
                                        const infer_token *tokens, int n_tokens, infer_error *err);

// Whether its windows still hold what position `n` sees.
INFER_PRIVATE bool session_can_rewind(const infer_session *s, int n);

// Forgets the evaluation of all but at most `n` tokens.
INFER_PRIVATE void session_rewind(infer_session *s, int n);

INFER_INLINE bool session_is_generating(const infer_session *s) {
    return s->request.speculates && s->request.end == s->n_tokens &&
           s->n_evaluated == s->n_tokens - 1;
}

// ---- state.c

// What would compute new state now, as in a record's header.
INFER_PRIVATE uint64_t state_rounding(const infer_model *m);

// The header of a record of positions [first, end), without its key.
INFER_PRIVATE record_header state_describe(const infer_model *m, record_kind kind, int first,
                                           int end);

// The first position of a snapshot at `end`, from which a session could go back by `n_spare`.
INFER_PRIVATE int state_window_start(const network *net, int end, int n_spare);

// Whether this model could have made the header.
INFER_PRIVATE bool state_is_sound(const infer_model *m, const record_header *h);

// The first sends the model's part after the steps that are on their way. The second moves all of
// the record and waits; a session that takes a snapshot in goes on from there.
INFER_PRIVATE bool state_launch(infer_session *s, const state_record *m, transfer_kind kind,
                                bool is_inward, infer_error *err);
INFER_PRIVATE bool state_move(infer_session *s, const state_record *m, transfer_kind kind,
                              bool is_inward, infer_error *err);

// ---- reuse.c

INFER_PRIVATE bool reuse_check_options(const infer_model_options *o, infer_error *err);
INFER_PRIVATE uint64_t reuse_wanted_bytes(const infer_model *m);
INFER_PRIVATE bool reuse_open(infer_model *m, infer_error *err);

// How many of the next `most` rows a step may take before recurrent state is due for a snapshot.
INFER_PRIVATE int reuse_rows_to_snapshot(const infer_session *s, int most);

// Launches the snapshots that the session's latest step has made due.
INFER_PRIVATE bool reuse_follow(infer_session *s, infer_error *err);

// Puts the session's state into the cache, but not in the place of what its next prompt can use.
INFER_PRIVATE bool reuse_remember(infer_session *s, const infer_token *next, int n_next,
                                  infer_error *err);

// Takes a new history as far on as the cache allows. The session's caches hold `n_valid` of it.
INFER_PRIVATE bool reuse_resume(infer_session *s, int n_valid, infer_error *err);

// Finds the first and the last unproven entry that a prompt would resume from. False if it has
// none.
INFER_PRIVATE bool reuse_find_unproven(infer_session *s, const infer_token *tokens, int n_tokens,
                                       prompt_entry *ends[2]);

// Settles the origin of the unproven entries that a prompt would resume from.
INFER_PRIVATE void reuse_judge_unproven(infer_session *s, const infer_token *tokens, int n_tokens,
                                        prompt_origin origin);

// ---- proof.c. The caller does not hold the model's lock, and the session's history is
// overwritten.

// Whether this model computes the record's state, bit for bit, from its tokens and those `before`.
INFER_PRIVATE bool proof_check_record(infer_session *s, const infer_token *before,
                                      const state_record *m, bool *holds, infer_error *err);

// Proves or rejects the unproven entries of the prompt cache that a prompt would resume from.
INFER_PRIVATE bool proof_check_prompt(infer_session *s, const infer_token *tokens, int n_tokens,
                                      infer_error *err);

// ---- budget.c

// The blocks of a run of layers, to which the first machine adds the two ends.
INFER_PRIVATE void budget_mark_blocks(bool *owned, const network *net, int first_layer,
                                      int n_layers, bool is_first);

// What a worker with this config needs, given the flags of its offer.
INFER_PRIVATE memory_need budget_worker(const node_config *config, uint32_t flags);

// A node's config as this machine sees it. `owned` gets its blocks.
INFER_PRIVATE node_config budget_config(const infer_model *m, const node *n, bool *owned);

// Sets n_ctx and n_batch, and the nodes' budgets for the layers that they have now. Returns the
// bytes by which they overrun the memory, summed over the pools that they take it from.
INFER_PRIVATE double budget_try(infer_model *m, int n_ctx);

// Gives each node its limit, or refuses with the figures. `largest` is the context that would fit.
INFER_PRIVATE bool budget_settle(infer_model *m, int largest, infer_error *err);

// Counts a session against the budget, or takes it off again. The caller holds the model's lock.
INFER_PRIVATE bool budget_admit(infer_session *s, infer_error *err);
INFER_PRIVATE void budget_dismiss(infer_session *s);

// ---- placement.c

// A node's speed over this machine's, as far as the split should care.
INFER_PRIVATE double placement_pace(const infer_model *m, const node *n);

// Bytes of weights that do not fit the GPUs.
INFER_PRIVATE double placement_evicted(const infer_model *m);

// Divides the layers, and settles the context and the budget.
INFER_PRIVATE bool placement_choose(infer_model *m, infer_error *err);

// ---- prediction.c

// Times the nodes, unless that has been done.
INFER_PRIVATE bool prediction_measure(infer_model *m, infer_error *err);

// The last two are of the placement as it stands.
INFER_PRIVATE infer_prediction prediction_alone(const infer_model *m);
INFER_PRIVATE infer_prediction prediction_by_layers(const infer_model *m);
INFER_PRIVATE infer_prediction prediction_by_tensors(const infer_model *m);

// ---- split.c

INFER_PRIVATE bool split_check_options(const infer_model_options *o, infer_error *err);

// Fails unless the worker with this offer would compute as this machine does.
INFER_PRIVATE bool split_check_alike(const infer_model *m, const wire_offer *offer,
                                     const char *address, infer_error *err);

// Decides how the model is divided, and places it.
INFER_PRIVATE bool split_choose(infer_model *m, infer_error *err);

// ---- team.c

// Makes the workers ranks, with links to each other.
INFER_PRIVATE bool tp_group_rendezvous(const infer_model *m, infer_error *err);

// Takes every worker back to its offer.
INFER_PRIVATE bool tp_group_reconnect(const infer_model *m, infer_error *err);

INFER_PRIVATE uint64_t tp_group_bytes(const infer_model *m);

// Over the nodes' devices, which stay the model's.
INFER_PRIVATE device *tp_group_new(infer_model *m, infer_error *err);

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

// Waits until at most `n_pending` are on their way. After any failure, none is.
INFER_PRIVATE bool pipeline_wait(pipeline *p, int n_pending, infer_error *err);

// The pending step to fill next, which is free if fewer than n_slots are on their way.
INFER_PRIVATE pending_step *pipeline_next(pipeline *p);
INFER_PRIVATE bool pipeline_launch(pipeline *p, infer_error *err);

// ---- step.c

// Opens a session on the devices, unless they have it. The caller holds the model's lock.
INFER_PRIVATE bool step_attach(infer_session *s, infer_error *err);
INFER_PRIVATE void step_detach(infer_session *s);

// Gives up a session's state, which its history will rebuild.
INFER_PRIVATE void step_forget(infer_session *s);

// Evaluates the unevaluated tokens of a list of sessions, as their requests say.
INFER_PRIVATE bool step_evaluate(infer_session *first, infer_error *err);

#endif
