// decode.h: turns logits into tokens, and drafts tokens for speculative decoding.
//
// sampler.c picks a token. A drafter proposes the tokens that may follow a history: lookup.c from
// n-grams of the history itself, and drafting.c with a draft network (an MTP module, a DFlash model
// or a small model) that draft_network.c loads. A draft network chooses with the settings and the
// noise of the session's sampler. The engine verifies a draft in its next step.
// speculation.c learns how often each drafter is right and what a longer step costs, and chooses
// the drafter and the draft length that give the most tokens a second. All of it takes tokens and
// state of its own, never a session.
#ifndef INFER_DECODE_H
#define INFER_DECODE_H

#include "node/node.h"

// ---- sampler.c

// infer_sampler_new, for any vocabulary. It never picks a suppressed token, and copies their list.
INFER_PRIVATE infer_sampler *sampler_new(allocator host, int n_vocab, const infer_token *suppressed,
                                         int n_suppressed, const infer_sampler_options *options,
                                         infer_error *err);

INFER_PRIVATE int sampler_vocabulary_size(const infer_sampler *sampler);

// How many of the best logits decide its picks, whatever the others are; 0 if that is over `most`.
INFER_PRIVATE int sampler_candidates(const infer_sampler *sampler, int most);

enum { DRAFT_SAMPLING_BIASES = 512 };

// What a drafter needs to choose as a sampler will. It is a copy, since a step may come after the
// sampler is freed. It lacks the mask, and any biases that do not fit. Zeros choose greedily.
typedef struct draft_sampling {
    infer_sampler_options options; // its hooks are never called
    infer_logit_bias biases[DRAFT_SAMPLING_BIASES];
    uint64_t draw_offset; // added to a position, it gives the number of that token's draw
} draft_sampling;

// Copies the settings of a sampler whose next pick is the token at `position`.
INFER_PRIVATE void sampler_share(const infer_sampler *sampler, int position,
                                 draft_sampling *shared);

// ---- What a session keeps

enum { DRAFTER_LOOKUP, DRAFTER_NETWORK, N_DRAFTERS };

// Acceptance is counted apart for this many cases of each drafter: see speculation_case.
enum { SPECULATION_CASES = 6 };

typedef struct token_draft {
    infer_token tokens[INFER_MAX_DRAFT];
    int n;
    int n_right;   // of those, how many the history has gone on with so far
    int n_matched; // for lookup: how many of the history's last tokens were seen before
} token_draft;

// Drafts are scored against the tokens that follow, whether they were verified or not.
typedef struct acceptance_stats {
    token_draft drafts[N_DRAFTERS]; // the latest
    struct {
        float right, all;
    } counts[N_DRAFTERS][SPECULATION_CASES];
    int n_idle;     // steps since the draft network last ran
    bool was_right; // the draft network, since it last ran
} acceptance_stats;

// The draft network's state may be wrong, which costs only worse drafts.
typedef struct draft_session {
    int id, n_ctx;             // of the session, on the devices
    const infer_token *tokens; // its history
    acceptance_stats stats;
    draft_sampling sampling; // of the sampler that it last generated with

    int n_filled;    // positions of the draft network's KV caches
    float *features; // the target's latest hidden states, which wait to be used together
    int first_feature, n_features;
    int origin;   // a small model sees the history from here on
    bool restore; // its recurrent state has run on through a draft, and must go back
} draft_session;

// ---- draft_network.c: a drafter with weights, which runs on the coordinator

enum { DRAFTING_ROWS = 128 };     // in one of its steps
enum { DRAFTING_CONTEXT = 8192 }; // of a small model

typedef struct draft_network {
    gguf gguf; // if it has a file of its own
    network net;
    plan plan;
    bool owned[NETWORK_MAX_BLOCKS];
    device *device;

    const plan *target;
    device *target_device; // lends its embedding to a draft network that has none
    int target_batch;
    float *target_norm;                 // the weights of its last RMSNorm
    uint8_t *predecessors, *successors; // its path selector's tables, as the file stores them
    float *embedded, *rows, *logits;
    float *hidden;          // of each output
    infer_sampler *sampler; // chooses for each session in turn
} draft_network;

INFER_PRIVATE node_drafter draft_network_describe(const draft_network *d); // accepts NULL

// What it needs beside its device.
INFER_PRIVATE memory_overhead draft_network_overhead(const draft_network *d, const plan *target);

// `target` is the coordinator's config. The buffers live in the arena.
INFER_PRIVATE bool draft_network_load(draft_network *d, const plan *target_plan,
                                      const node_config *target, device *target_device,
                                      const monitor *hooks, arena *a, infer_error *err);

// The context of its sessions, for sessions of the target with `n_ctx` tokens.
INFER_INLINE int draft_network_context(const draft_network *d, int n_ctx) {
    return d->net.draft.kind == DRAFT_MODEL ? min_int(n_ctx, DRAFTING_CONTEXT) : n_ctx;
}

// ---- drafting.c: runs a draft network

// Gives a session its buffer of features.
INFER_PRIVATE bool drafting_open_session(const draft_network *d, draft_session *ds, arena *a,
                                         infer_error *err);

// Takes the features from the rows that the target has made of a span.
INFER_PRIVATE bool drafting_absorb(const draft_network *d, draft_session *ds, const step_span *span,
                                   const float *rows, infer_error *err);

// Moves a page of its KV caches in or out, after filling them as far as that needs.
INFER_PRIVATE bool drafting_transfer_page(const draft_network *d, draft_session *ds,
                                          const state_transfer *x, uint8_t *bytes,
                                          infer_error *err);

// Only the first `n` tokens of the history are as the draft network knows them. `d` may be NULL.
INFER_PRIVATE void drafting_rewind(const draft_network *d, draft_session *ds, int n);

// The draft network's device has lost the session.
INFER_PRIVATE void drafting_forget(draft_session *ds);

// ---- speculation.c

// Proposes up to `n` tokens to follow the first `n_tokens` of a session's history.
typedef bool drafter_propose(const draft_network *d, draft_session *ds, int n_tokens,
                             token_draft *draft, int n, infer_error *err);

typedef struct drafter {
    drafter_propose *propose; // NULL: there is no such drafter
    int n_most;
    bool is_one_pass; // however many tokens it proposes
    double seconds;   // of a pass; 0: not yet measured
} drafter;

enum { SPECULATION_MAX_ROWS = 64 }; // in a step that is timed

// A model's drafters, and what its steps cost. The model's lock guards it.
typedef struct speculator {
    drafter drafters[N_DRAFTERS];
    draft_network *network; // or NULL
    const char *names;      // as in infer_model_info.drafters
    int n_fixed;            // the draft length that was asked for; 0: as long as pays
    bool is_moe;

    // A step of n rows takes seconds * speculation_expected_cost(n) * factors[n].
    double seconds, factors[SPECULATION_MAX_ROWS + 1];
    unsigned n_steps, timed_at[SPECULATION_MAX_ROWS + 1];
} speculator;

// Reads the options, and a draft network's header if there is one. Sets the target's draft_inputs.
// Close it after a failure too.
INFER_PRIVATE bool speculator_open(speculator *sp, const infer_model_options *options,
                                   bool may_use_network, network *target, const logger *log,
                                   arena *a, infer_error *err);
INFER_PRIVATE void speculator_close(speculator *sp);

// A step, as far as its sessions' drafts have been chosen.
typedef struct speculation_step {
    int n_rows;
    double n_tokens;   // that it is expected to give
    double draft_cost; // in steps of one row
} speculation_step;

// Starts a step that has `n_rows` without drafts, of which `n_decoding` each give a token.
INFER_PRIVATE speculation_step speculation_begin(speculator *sp, int n_rows, int n_decoding);

// Writes a draft of at most `most` tokens for a session with `n_tokens`. Returns its length, or -1.
INFER_PRIVATE int speculation_draft(speculator *sp, speculation_step *planned, draft_session *ds,
                                    int n_tokens, infer_token *draft, int most, infer_error *err);

// Hears how long a step took, and of each token that a session generates.
INFER_PRIVATE void speculation_time(speculator *sp, int n_rows, double seconds);
INFER_PRIVATE void speculation_score(acceptance_stats *stats, infer_token token);

// The history was rewound, so its latest drafts will not be scored.
INFER_INLINE void speculation_discard(acceptance_stats *stats) {
    memset(stats->drafts, 0, sizeof stats->drafts);
}

#endif
