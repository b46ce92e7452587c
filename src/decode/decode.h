// decode.h: drafters, and what is measured to decide how much they should guess.
#ifndef INFER_DECODE_H
#define INFER_DECODE_H

#include "node/node.h"

// The tokens that may follow a history, and how many of them have so far.
typedef struct guess {
    infer_token tokens[INFER_MAX_DRAFT];
    int n, n_right;
    int n_matched; // for lookup: how many of the history's last tokens were seen before
} guess;

typedef struct drafter {
    // Guesses up to `n` tokens. NULL: there is no such drafter. The caller holds the model's lock.
    bool (*propose)(infer_session *s, guess *g, int n, infer_error *err);
    int n_most;
    bool is_one_pass; // however many it guesses
    double seconds;   // of a pass; 0: not yet measured
} drafter;

enum { DRAFTER_LOOKUP, DRAFTER_NETWORK, N_DRAFTERS };

enum { SPECULATION_MAX_ROWS = 64, SPECULATION_CASES = 6 };

// A model's. A step takes `seconds`, times what its rows were expected to add, times their factor.
typedef struct speculation {
    drafter drafters[N_DRAFTERS];
    double seconds, factors[SPECULATION_MAX_ROWS + 1];
    unsigned n_rounds, timed_at[SPECULATION_MAX_ROWS + 1];
} speculation;

// A session's. Guesses are scored whether they are verified or not.
typedef struct acceptance_stats {
    guess guesses[N_DRAFTERS];
    struct {
        float right, all;
    } counts[N_DRAFTERS][SPECULATION_CASES];
    int n_idle; // rounds since the network last guessed
    bool was_right;
} acceptance_stats;

// A drafter that has weights. It runs on the first machine, beside the head.
typedef struct draft_network {
    gguf gguf; // if it has a file of its own
    network net;
    plan plan;
    bool owned[NETWORK_MAX_BLOCKS];
    uint64_t identity;
    device *device;
    float *norm; // the target's last
    float *embedded, *rows, *logits, *hidden;
} draft_network;

// What that keeps for a session. It may be wrong, at the cost of worse guesses.
typedef struct draft_session {
    int n_filled;    // positions of its caches
    float *features; // of the target's latest rows, which wait to be used together
    int first_feature, n_features;
    int origin;   // a small model sees the history from here on
    bool restore; // its recurrent state has gone on through guesses
} draft_session;

// ---- speculation.c

// Reads the options, and the drafter's header if there is one.
INFER_PRIVATE bool speculation_open(infer_model *m, bool may_use_weights, infer_error *err);

// Writes drafts after the histories of a call's sessions that are generating, for a step that has
// `n_rows` without them.
INFER_PRIVATE bool speculation_plan(infer_session *first, int n_rows, infer_error *err);
INFER_PRIVATE void speculation_time(infer_model *m, int n_rows, double seconds);

// Hears of each token that a session generates.
INFER_PRIVATE void speculation_score(acceptance_stats *t, infer_token token);

// ---- drafter.c

INFER_PRIVATE bool drafter_open(infer_model *m, draft_kind wanted, infer_error *err);
INFER_PRIVATE void drafter_close(infer_model *m);

// What it adds to the first machine, whose config this is.
INFER_PRIVATE memory_need drafter_measure(const infer_model *m, const node_config *target);
INFER_PRIVATE bool drafter_load(infer_model *m, const monitor *hooks, infer_error *err);

// ---- drafting.c

enum { DRAFTING_ROWS = 128, DRAFTING_CONTEXT = 8192 }; // of a step; of a small model

INFER_INLINE int drafter_context(const draft_network *d, int n_ctx) {
    return d->net.draft.kind == DRAFT_MODEL ? min_int(n_ctx, DRAFTING_CONTEXT) : n_ctx;
}

// Takes the features from rows that the target has made of a span.
INFER_PRIVATE bool drafter_absorb(infer_session *s, const step_span *span, const float *rows,
                                  infer_error *err);

// Fills its caches up to `end`.
INFER_PRIVATE bool drafter_catch_up(infer_session *s, int end, infer_error *err);

// Only so many tokens of the history are as it knows them.
INFER_PRIVATE void drafter_rewind(infer_session *s, int n);
INFER_PRIVATE bool drafter_propose(infer_session *s, guess *g, int n, infer_error *err);

#endif
