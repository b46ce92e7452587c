// cursor.c: see cursor.h.
#include "engine/cursor.h"

static void cursor_check(const session_cursor *c) {
    INFER_ASSERT(0 <= c->checkpoint && c->checkpoint <= c->n_evaluated);
    INFER_ASSERT(c->n_evaluated <= c->n_tokens && c->n_tokens <= c->limits.n_ctx);
    INFER_ASSERT(c->last_snapshot <= c->n_evaluated);
    INFER_ASSERT(!c->restore || (c->limits.is_recurrent && c->n_evaluated == c->checkpoint));
    INFER_ASSERT(!c->has_logits || c->n_evaluated > 0);
    INFER_ASSERT(c->n_verified == 0 || (c->has_logits && c->n_evaluated == c->n_tokens));
    INFER_ASSERT(0 <= c->n_replayed && c->n_replayed <= c->n_evaluated);
    INFER_ASSERT(c->n_verified >= 0 && c->n_replayed + c->n_verified <= INFER_MAX_DRAFT);
}

session_cursor cursor_start(cursor_limits limits) { return (session_cursor){.limits = limits}; }

bool cursor_can_rewind(const session_cursor *c, int n) {
    const int window = c->limits.window;
    return !window || c->n_written - c->limits.window_slack <= max_int(n, window - 1);
}

// ---- The history

void cursor_set_prompt(session_cursor *c, int n_tokens) {
    c->n_tokens = c->n_prompt = n_tokens;
    c->next_checkpoint = max_int(n_tokens - CURSOR_CHECKPOINT_DISTANCE, 1);
    cursor_check(c);
}

void cursor_append(session_cursor *c, int n) {
    c->n_tokens += n;
    cursor_check(c);
}

void cursor_accept(session_cursor *c, bool was_drafted) {
    c->n_tokens++;
    if (was_drafted) {
        c->n_verified--;
        c->n_evaluated++;
        c->n_replayed++;
    } else {
        c->n_verified = 0;
    }
    cursor_check(c);
}

void cursor_truncate(session_cursor *c, int n) {
    c->n_tokens = max_int(c->n_evaluated, n);
    cursor_check(c);
}

// ---- The state

// The row of the next step before which the checkpoint is taken, or -1. If the place that was
// wanted has passed, an existing checkpoint stays, and a missing one is taken at once. So is one
// that the windows have left behind.
static int cursor_checkpoint_row(session_cursor *c, int n_rows) {
    const bool has_checkpoint = c->checkpoint && cursor_can_rewind(c, c->checkpoint);
    if (has_checkpoint && c->next_checkpoint < c->n_evaluated) c->next_checkpoint = 0;
    int row = max_int(c->next_checkpoint - c->n_evaluated, 0);
    return c->next_checkpoint && row < n_rows ? row : -1;
}

step_span cursor_advance(session_cursor *c, int n_rows, int n_draft) {
    const step_span span = {
        .position = c->n_evaluated,
        .n_rows = n_rows + n_draft,
        .checkpoint = cursor_checkpoint_row(c, n_rows),
        .restore = c->restore,
        .n_tentative = n_draft,
        .n_replayed = c->n_replayed,
    };
    if (span.position == 0) {
        c->n_written = 0;
        c->is_imported = false;
    }
    if (span.checkpoint >= 0) {
        c->checkpoint = span.position + span.checkpoint;
        c->next_checkpoint = 0;
    }
    c->n_evaluated += n_rows;
    c->n_written = max_int(c->n_written, span.position + span.n_rows);
    c->has_logits = c->n_evaluated == c->n_tokens;
    c->restore = false;
    c->n_replayed = 0;
    c->n_verified = n_draft;
    cursor_check(c);
    return span;
}

void cursor_rewind(session_cursor *c, int n) {
    c->n_verified = 0;
    if (n >= c->n_evaluated) return;
    if (!cursor_can_rewind(c, n)) n = 0;
    if (c->checkpoint > n || !cursor_can_rewind(c, c->checkpoint)) c->checkpoint = 0;

    // Accepted tokens that recurrent state has yet to take in can be dropped for free.
    const int n_still_replayed = c->n_replayed - (c->n_evaluated - n);
    c->restore = c->limits.is_recurrent && n_still_replayed < 0;
    c->n_replayed = max_int(n_still_replayed, 0);
    c->n_evaluated = c->restore ? c->checkpoint : n;
    c->last_snapshot = min_int(c->last_snapshot, c->n_evaluated);
    c->has_logits = false;
    cursor_check(c);
}

void cursor_drop_logits(session_cursor *c) {
    c->has_logits = false;
    c->n_verified = 0;
    cursor_check(c);
}

void cursor_forget(session_cursor *c) {
    *c = (session_cursor){
        .limits = c->limits,
        .n_tokens = c->n_tokens,
        .n_prompt = c->n_prompt,
        .next_checkpoint = c->next_checkpoint ? c->next_checkpoint : c->checkpoint,
        .has_lost_state = true,
    };
    cursor_check(c);
}

void cursor_note_snapshots(session_cursor *c) { c->last_snapshot = c->n_evaluated; }

// ---- Resuming from stored state

// Imported pages are not built on if the session could not go on from them by itself.
int cursor_begin_resume(session_cursor *c, int n_valid) {
    c->has_lost_state = false;
    if (c->is_imported && c->n_evaluated == 0) n_valid = 0;
    if (n_valid == 0) c->is_imported = false;
    return n_valid;
}

void cursor_resume(session_cursor *c, int n) {
    c->n_evaluated = c->last_snapshot = n;
    c->n_verified = c->n_replayed = 0;
    c->has_logits = c->restore = false;
    cursor_check(c);
}

void cursor_resume_snapshot(session_cursor *c, int first, int end, bool is_checkpoint) {
    cursor_resume(c, end);
    if (is_checkpoint) {
        c->checkpoint = end;
        c->restore = true;
    }
    // The rings hold nothing before `first`, as if they had been written that much further.
    c->n_written = first > 0 ? first + c->limits.window - 1 + c->limits.window_slack : end;
    cursor_check(c);
}

void cursor_finish_restore(session_cursor *c, bool has_logits, bool is_imported) {
    c->has_logits = has_logits && c->n_evaluated > 0;
    c->is_imported = is_imported && c->n_evaluated > 0;
    c->next_checkpoint = 0;
    cursor_check(c);
}
