// cursor.h: how far a session's history and the state on its devices have come.
// Any file may read a cursor. Only cursor.c writes one, and it keeps these invariants:
//
//     0 <= checkpoint <= n_evaluated <= n_tokens <= n_ctx, and last_snapshot <= n_evaluated
//     restore     =>  the model is recurrent, and n_evaluated == checkpoint
//     has_logits  =>  n_evaluated > 0
//     n_verified  =>  has_logits, and n_evaluated == n_tokens
//     n_replayed <= n_evaluated, and n_replayed + n_verified <= INFER_MAX_DRAFT
//
// docs/architecture.md shows the counters on a timeline.
#ifndef INFER_CURSOR_H
#define INFER_CURSOR_H

#include "plan/device.h"

// A prompt ends with the opening of the reply, which the next prompt may spell differently. So the
// checkpoint is this many tokens before the prompt's end.
enum { CURSOR_CHECKPOINT_DISTANCE = 8 };

// What limits a cursor. It never changes.
typedef struct cursor_limits {
    int n_ctx;
    int window;       // positions that the longest sliding window sees; 0: there is none
    int window_slack; // further positions that a window's ring keeps
    bool is_recurrent;
} cursor_limits;

typedef struct session_cursor {
    cursor_limits limits;

    int n_tokens;    // in the history
    int n_prompt;    // of those, that the last prompt had
    int n_evaluated; // of those, whose state the devices hold or are computing
    int n_written;   // positions that the windows' rings have moved up to, drafts included
    bool has_logits; // of the token after the evaluated ones

    // Recurrent state cannot be shortened, so the devices keep one earlier copy of it.
    int checkpoint;      // the position of that copy; 0: none
    int next_checkpoint; // the position that a step should move it to; 0: none
    bool restore;        // the next step starts from the copy

    // A step computes logits after each token of a draft, but leaves recurrent state before it.
    int n_verified; // drafted tokens that still wait after the history, with their logits
    int n_replayed; // accepted ones, which recurrent state takes in at the start of the next step

    int last_snapshot;   // the snapshots that were due up to here have been taken
    bool has_lost_state; // since the session last looked in the prompt cache
    bool is_imported;    // its state came from a file that other kinds of devices computed
} session_cursor;

INFER_PRIVATE session_cursor cursor_start(cursor_limits limits);

// ---- Questions

INFER_INLINE int cursor_n_pending(const session_cursor *c) { return c->n_tokens - c->n_evaluated; }

// Whether all is evaluated, but the last token must be evaluated again for its logits.
INFER_INLINE bool cursor_lacks_logits(const session_cursor *c) {
    return !c->has_logits && c->n_evaluated == c->n_tokens && c->n_tokens > 0;
}

// Whether the sliding windows still hold what position `n` sees.
INFER_PRIVATE bool cursor_can_rewind(const session_cursor *c, int n);

// ---- The history

// The history becomes a prompt of `n_tokens`, which must be at least n_evaluated.
INFER_PRIVATE void cursor_set_prompt(session_cursor *c, int n_tokens);

// The history gains `n` tokens. A draft must have been dropped by a rewind.
INFER_PRIVATE void cursor_append(session_cursor *c, int n);

// The history gains a sampled token. If the draft had it, its logits are there already.
INFER_PRIVATE void cursor_accept(session_cursor *c, bool was_drafted);

// After a failure, the history keeps `n` tokens, or all that were evaluated if those are more.
INFER_PRIVATE void cursor_truncate(session_cursor *c, int n);

// ---- The state

// Counts the next `n_rows` as evaluated, and `n_draft` drafted tokens after them as verified.
// Returns the span for that, without its session and its outputs.
INFER_PRIVATE step_span cursor_advance(session_cursor *c, int n_rows, int n_draft);

// Keeps the state of at most `n` tokens, and drops the draft. Recurrent state goes back to the
// checkpoint or to the start, and so do sliding windows that have moved too far.
INFER_PRIVATE void cursor_rewind(session_cursor *c, int n);

INFER_PRIVATE void cursor_drop_logits(session_cursor *c);

// The devices have lost the session. Its history will rebuild the state.
INFER_PRIVATE void cursor_forget(session_cursor *c);

// The snapshots that were due so far have been taken, or need not be.
INFER_PRIVATE void cursor_note_snapshots(session_cursor *c);

// ---- Resuming from stored state

// The session is about to look in the prompt cache, with `n_valid` positions of its KV caches
// right. Returns how many of those to build on.
INFER_PRIVATE int cursor_begin_resume(session_cursor *c, int n_valid);

// The devices have been given all the state of `n` tokens.
INFER_PRIVATE void cursor_resume(session_cursor *c, int n);

// The same from a snapshot of positions [first, end), which may have gone to the checkpoint.
INFER_PRIVATE void cursor_resume_snapshot(session_cursor *c, int first, int end,
                                          bool is_checkpoint);

// A saved session has been read whole.
INFER_PRIVATE void cursor_finish_restore(session_cursor *c, bool has_logits, bool is_imported);

#endif
