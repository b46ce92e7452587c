// drafting.c: runs a draft network. It is told of the history as late as can be, so one that is
// never asked costs little. An MTP module pairs each token with the features of the token before.
#include "decode/drafters.h"

// A small model that has fallen this far behind starts again from this many of the last tokens.
enum { DRAFTING_FRESH_TOKENS = DRAFTING_CONTEXT / 4 };

// Some consecutive tokens, and what is wanted of them.
typedef struct draft_run {
    const infer_token *tokens;
    int position, n_rows;
    int n_outputs;         // 0: they only fill the KV caches
    const float *features; // of the one row, in place of the target's
    bool checkpoints;      // the recurrent state before them is kept
} draft_run;

bool drafting_open_session(const draft_network *d, draft_session *ds, arena *a, infer_error *err) {
    size_t row_bytes = (size_t)d->net.draft.n_features * sizeof(float);
    ds->features = arena_reserve(a, DRAFTING_ROWS, row_bytes, err);
    return ds->features != NULL;
}

// ---- One step

// Looks the tokens up in the draft network's embedding, or if it has none in the target's.
static bool drafting_embed(const draft_network *d, const draft_session *ds, draft_run r,
                           infer_error *err) {
    const weight *table = d->net.blocks[0].vocabulary;
    device *owner = table ? d->device : d->target_device;
    const size_t stride = (size_t)(table ? &d->plan : d->target)->carried;
    const int n_batch = table ? DRAFTING_ROWS : min_int(d->target_batch, ds->n_ctx);
    infer_token tokens[DRAFTING_ROWS];
    for (int i = 0; i < r.n_rows; i++)
        tokens[i] = table && r.tokens[i] >= table->n_out ? 0 : r.tokens[i];
    for (int at = 0; at < r.n_rows; at += n_batch) {
        const step_span span = {
            .session = ds->id, .n_rows = min_int(r.n_rows - at, n_batch), .checkpoint = -1};
        const step_context context = {tokens + at, span.n_rows}; // enough for per-layer inputs
        const step s = {.spans = &span,
                        .n_spans = 1,
                        .n_rows = span.n_rows,
                        .tokens = tokens + at,
                        .contexts = table ? &context : NULL,
                        .residual = d->embedded + (size_t)at * stride};
        if (!owner->submit(owner, &s, (block_range){0, 1}, err)) return false;
    }
    const size_t width = d->net.ngrams ? stride : (size_t)d->net.n_embd;
    for (size_t i = 0; i < (size_t)r.n_rows; i++)
        memcpy(d->rows + i * (size_t)d->plan.carried, d->embedded + i * stride,
               width * sizeof(float));
    return true;
}

// Features that are gone, or that never were, stay zeros.
static void drafting_add_features(const draft_network *d, const draft_session *ds, draft_run r) {
    const size_t n = (size_t)d->net.draft.n_features;
    const int shift = d->net.draft.kind == DRAFT_MTP ? 1 : 0;
    for (int i = 0; i < r.n_rows && n > 0; i++) {
        int index = r.position + i - shift - ds->first_feature;
        float *to = d->rows + (size_t)i * (size_t)d->plan.carried + d->plan.features.first;
        if (r.features)
            memcpy(to, r.features, n * sizeof *to);
        else if (index >= 0 && index < ds->n_features)
            memcpy(to, ds->features + (size_t)index * n, n * sizeof *to);
    }
}

static bool drafting_run(const draft_network *d, draft_session *ds, draft_run r, infer_error *err) {
    const draft_parts *parts = &d->net.draft;
    const bool only_fills = r.n_outputs == 0 && parts->kind != DRAFT_MODEL;
    const bool needs_tokens = !only_fills || parts->kind != DRAFT_DFLASH;
    memset(d->rows, 0, (size_t)r.n_rows * (size_t)d->plan.carried * sizeof(float));
    if (needs_tokens && !drafting_embed(d, ds, r, err)) return false;
    drafting_add_features(d, ds, r);

    float *logits[INFER_MAX_DRAFT], *hidden[INFER_MAX_DRAFT];
    for (int i = 0; i < r.n_outputs; i++) {
        logits[i] = d->logits + (size_t)i * (size_t)d->net.n_vocab;
        hidden[i] = d->hidden + (size_t)i * (size_t)plan_hidden_width(&d->plan);
    }
    const step_span span = {
        .session = ds->id,
        .position = r.position - ds->origin,
        .n_rows = r.n_rows,
        .n_outputs = r.n_outputs,
        .checkpoint = r.checkpoints ? 0 : -1,
        .restore = ds->restore,
    };
    const step s = {
        .spans = &span,
        .n_spans = 1,
        .n_rows = r.n_rows,
        .n_outputs = r.n_outputs,
        .logits = logits,
        .hidden = hidden,
        .residual = d->rows,
    };
    ds->restore = false;
    const block_range context_block = {1, 2}, layers = {parts->first_block, d->net.n_blocks};
    return d->device->submit(d->device, &s, only_fills ? context_block : layers, err);
}

// ---- Following the history

// Fills the KV caches up to position `end`.
static bool drafting_catch_up(const draft_network *d, draft_session *ds, int end,
                              infer_error *err) {
    while (ds->n_filled < end) {
        const draft_run r = {.tokens = ds->tokens + ds->n_filled,
                             .position = ds->n_filled,
                             .n_rows = min_int(end - ds->n_filled, DRAFTING_ROWS)};
        if (!drafting_run(d, ds, r, err)) return false;
        ds->n_filled += r.n_rows;
    }
    return true;
}

bool drafting_transfer_page(const draft_network *d, draft_session *ds, const state_transfer *x,
                            uint8_t *bytes, infer_error *err) {
    state_transfer own = *x;
    own.is_version_1 = false; // a drafter's state is never checked
    if (!drafting_catch_up(d, ds, x->is_inward ? x->first : x->end, err) ||
        !d->device->transfer_state(d->device, &own, bytes, (block_range){0, d->net.n_blocks}, err))
        return false;
    if (x->is_inward) ds->n_filled = x->end;
    return true;
}

// A small model that cannot go back so far starts afresh when it is next asked.
void drafting_rewind(const draft_network *d, draft_session *ds, int n) {
    if (!d || n >= ds->n_filled) return;
    ds->n_filled = n;
    if (d->net.is_recurrent || n < ds->origin) ds->n_filled = ds->origin = 0;
}

void drafting_forget(draft_session *ds) {
    ds->n_filled = ds->first_feature = ds->n_features = ds->origin = 0;
    ds->restore = false;
}

// The target's rows leave its device before its last RMSNorm, so that is applied here.
static void drafting_take_features(const draft_network *d, float *to, const float *row) {
    const size_t n_features = (size_t)d->net.draft.n_features, n = (size_t)d->net.n_embd;
    memcpy(to, row + d->target->features.first, n_features * sizeof *to);
    if (!d->net.draft.reads_last_norm) return;
    to += n_features - n;
    float sums[8] = {0}, sum = 0;
    for (size_t i = 0; i < n; i += 8)
        for (size_t j = 0; j < 8; j++) sums[j] += to[i + j] * to[i + j];
    for (size_t j = 0; j < 8; j++) sum += sums[j];
    float factor = 1 / sqrtf(sum / (float)n + d->target->net->norm_epsilon);
    for (size_t i = 0; i < n; i++) to[i] *= factor * d->target_norm[i];
}

// Empties the buffer of features into the KV caches, up to `position`. The last row stays, since an
// MTP module pairs it with the next token.
static bool drafting_flush_features(const draft_network *d, draft_session *ds, int position,
                                    infer_error *err) {
    const size_t n = (size_t)d->net.draft.n_features;
    if (!drafting_catch_up(d, ds, position, err)) return false;
    memcpy(ds->features, ds->features + (size_t)(ds->n_features - 1) * n, n * sizeof(float));
    ds->first_feature = position - 1;
    ds->n_features = 1;
    return true;
}

// Rows of a draft may be undone, so they must never be flushed: room is made for them beforehand.
bool drafting_absorb(const draft_network *d, draft_session *ds, const step_span *span,
                     const float *rows, infer_error *err) {
    const size_t n = (size_t)d->net.draft.n_features;
    if (span->position < ds->first_feature || span->position > ds->first_feature + ds->n_features)
        ds->first_feature = span->position;
    ds->n_features = span->position - ds->first_feature;
    for (int at = 0; at < span->n_rows; at++) {
        int n_reserved = at == 0 ? span->n_tentative : 0;
        if (ds->n_features + n_reserved >= DRAFTING_ROWS &&
            !drafting_flush_features(d, ds, span->position + at, err))
            return false;
        drafting_take_features(d, ds->features + (size_t)ds->n_features * n,
                               rows + (size_t)at * (size_t)d->target->carried);
        ds->n_features++;
    }
    return true;
}

// ---- Proposing

// Lays out an output row by the target's ids. A token that the drafter lacks is not written, and
// one that the target lacks is dropped.
static void drafting_spread_logits(const draft_network *d, int row, float *to) {
    const float *logits = d->logits + (size_t)row * (size_t)d->net.n_vocab;
    const int n_all = d->target->net->n_vocab, n_skipped = d->net.draft.n_skipped;
    const int gap = min_int(d->net.draft.n_first_tokens, n_all);
    const int last = min_int(gap + n_skipped, n_all);
    const int end = min_int(d->net.n_vocab + n_skipped, n_all);
    memcpy(to, logits, (size_t)gap * sizeof *to);
    memcpy(to + last, logits + gap, (size_t)(end - last) * sizeof *to);
}

static void drafting_look_up(const weight *w, const uint8_t *table, infer_token token, float *row) {
    format_to_floats(w->format, table + (size_t)token * weight_row_bytes(w), row, w->n_in);
}

// DFlash 2's path selector. Only an output row's best few tokens stay, and their logits become:
//
//   softcap(logit + (query * predecessors[previous]) . successors[token])   the cap is optional
static void drafting_rescore(const draft_network *d, int row, infer_token previous) {
    const path_selector *s = &d->net.draft.selector;
    const int rank = s->query->n_out;
    const float *query = d->hidden + (size_t)row * (size_t)rank;
    float before[SELECTOR_MAX_RANK], after[SELECTOR_MAX_RANK];
    float *logits = sampler_draft_logits(d->sampler);
    infer_token tokens[SELECTOR_MAX_CANDIDATES];
    const int n = sampler_draft_shortlist(d->sampler, s->n_candidates, tokens);
    drafting_look_up(s->predecessors, d->predecessors, previous, before);
    for (const infer_token *token = tokens; token < tokens + n; token++) {
        float score = logits[*token];
        drafting_look_up(s->successors, d->successors, *token, after);
        for (int i = 0; i < rank; i++) score += query[i] * before[i] * after[i];
        logits[*token] = s->cap > 0 ? s->cap * tanhf(score / s->cap) : score;
    }
}

// Adds to the draft what the session's sampler would pick from an output row. False if no token is
// allowed.
static bool drafting_choose(const draft_network *d, const draft_session *ds, int n_tokens, int row,
                            token_draft *draft) {
    drafting_spread_logits(d, row, sampler_draft_logits(d->sampler));
    if (d->net.draft.selector.query)
        drafting_rescore(d, row, row > 0 ? draft->tokens[row - 1] : ds->tokens[n_tokens - 1]);
    const infer_token token = sampler_draft(d->sampler, ds, n_tokens, draft);
    if (token < 0) return false;
    draft->tokens[draft->n++] = token;
    return true;
}

// DFlash drafts a block in one pass. Each mask token stands for the token at its own position.
static bool drafting_propose_block(const draft_network *d, draft_session *ds, int n_tokens,
                                   token_draft *draft, int n, infer_error *err) {
    const int last = n_tokens - 1;
    infer_token block[1 + INFER_MAX_DRAFT] = {ds->tokens[last]};
    for (int i = 1; i <= n; i++) block[i] = d->net.draft.mask;
    const draft_run r = {.tokens = block, .position = last, .n_rows = 1 + n, .n_outputs = n};
    if (!drafting_catch_up(d, ds, last, err) || !drafting_run(d, ds, r, err)) return false;
    for (int i = 0; i < n; i++)
        if (!drafting_choose(d, ds, n_tokens, i, draft)) break;
    return true;
}

// An MTP module or a small model drafts token by token. The history's last few tokens share the
// first pass over the weights.
static bool drafting_propose_chain(const draft_network *d, draft_session *ds, int n_tokens,
                                   token_draft *draft, int n, infer_error *err) {
    bool is_far_behind = n_tokens - ds->n_filled > DRAFTING_FRESH_TOKENS;
    bool is_full = n_tokens + n - ds->origin > DRAFTING_CONTEXT;
    if (d->net.draft.kind == DRAFT_MODEL && (is_far_behind || is_full))
        ds->n_filled = ds->origin = max_int(n_tokens - DRAFTING_FRESH_TOKENS, 0);
    if (n_tokens - ds->n_filled > 1 + INFER_MAX_DRAFT &&
        !drafting_catch_up(d, ds, n_tokens - 1, err))
        return false;
    const draft_run first = {.tokens = ds->tokens + ds->n_filled,
                             .position = ds->n_filled,
                             .n_rows = n_tokens - ds->n_filled,
                             .n_outputs = 1};
    if (!drafting_run(d, ds, first, err)) return false;
    ds->n_filled = n_tokens;

    int n_chained = 0;
    for (; drafting_choose(d, ds, n_tokens, 0, draft) && draft->n < n; n_chained++) {
        const draft_run next = {.tokens = draft->tokens + n_chained,
                                .position = n_tokens + n_chained,
                                .n_rows = 1,
                                .n_outputs = 1,
                                .features = d->hidden,
                                .checkpoints = n_chained == 0};
        if (!drafting_run(d, ds, next, err)) return false;
    }
    ds->restore = n_chained > 0;
    return true;
}

bool drafting_propose(const draft_network *d, draft_session *ds, int n_tokens, token_draft *draft,
                      int n, infer_error *err) {
    drafting_rewind(d, ds, n_tokens - 1);
    if (d->net.draft.kind == DRAFT_DFLASH)
        return drafting_propose_block(d, ds, n_tokens, draft, n, err);
    return drafting_propose_chain(d, ds, n_tokens, draft, n, err);
}
