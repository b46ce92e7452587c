// drafting.c: runs a drafter that has weights. It is told of the history as late as can be, so one
// that is never asked costs little. An MTP head pairs each token with the features of the one
// before.
#include "engine/engine.h"

enum { DRAFTING_FRESH_TOKENS = DRAFTING_CONTEXT / 4 }; // that a small model starts again from

// Some consecutive tokens, and what is wanted of them.
typedef struct draft_run {
    const infer_token *tokens;
    int position, n_rows;
    int n_outputs;         // 0: they only fill the caches
    const float *features; // of the one row, in place of the target's
    bool checkpoints;
} draft_run;

static bool drafting_embed(const infer_session *s, draft_run r, infer_error *err) {
    const infer_model *m = s->model;
    const draft_network *d = m->drafter;
    const weight *table = d->net.blocks[0].vocabulary;
    device *owner = table ? d->device : m->pipeline.devices[0];
    const size_t stride = (size_t)(table ? &d->plan : &m->plan)->carried;
    infer_token tokens[DRAFTING_ROWS];
    for (int i = 0; i < r.n_rows; i++)
        tokens[i] = table && r.tokens[i] >= table->n_out ? 0 : r.tokens[i];
    for (int at = 0, n; at < r.n_rows; at += n) {
        n = table ? r.n_rows : min_int(r.n_rows - at, min_int(m->info.n_batch, s->n_ctx));
        const step_span span = {s->id, 0, n, .checkpoint = -1};
        const step st = {&span, 1, n, .tokens = tokens + at,
                         .residual = d->embedded + (size_t)at * stride};
        if (!owner->submit(owner, &st, (block_range){0, 1}, err)) return false;
    }
    for (size_t i = 0; i < (size_t)r.n_rows; i++)
        memcpy(d->rows + i * (size_t)d->plan.carried, d->embedded + i * stride,
               (size_t)d->net.n_embd * sizeof(float));
    return true;
}

// Features that are gone, or that never were, count as zeros.
static void drafting_add_features(const infer_session *s, draft_run r) {
    const draft_network *d = s->model->drafter;
    const draft_session *ds = &s->draft;
    const size_t n = (size_t)d->net.draft.n_features;
    for (int i = 0; i < r.n_rows && n > 0; i++) {
        int index = r.position + i - (d->net.draft.kind == DRAFT_MTP) - ds->first_feature;
        float *to = d->rows + (size_t)i * (size_t)d->plan.carried + d->plan.features.first;
        if (r.features || (index >= 0 && index < ds->n_features))
            memcpy(to, r.features ? r.features : ds->features + (size_t)index * n, n * sizeof *to);
    }
}

static bool drafting_run(infer_session *s, draft_run r, infer_error *err) {
    const draft_network *d = s->model->drafter;
    const draft_parts *parts = &d->net.draft;
    draft_session *ds = &s->draft;
    bool is_context = r.n_outputs == 0 && parts->kind != DRAFT_MODEL;
    memset(d->rows, 0, (size_t)r.n_rows * (size_t)d->plan.carried * sizeof(float));
    if (!(is_context && parts->kind == DRAFT_DFLASH) && !drafting_embed(s, r, err)) return false;
    drafting_add_features(s, r);
    float *logits[INFER_MAX_DRAFT], *hidden[INFER_MAX_DRAFT] = {d->hidden};
    for (int i = 0; i < r.n_outputs; i++)
        logits[i] = d->logits + (size_t)i * (size_t)d->net.n_vocab;
    const step_span span = {s->id,       r.position - ds->origin, r.n_rows,
                            r.n_outputs, r.checkpoints ? 0 : -1,  .restore = ds->restore};
    const step st = {&span, 1, r.n_rows, r.n_outputs, .logits = logits, hidden, d->rows};
    ds->restore = false;
    return d->device->submit(
        d->device, &st,
        is_context ? (block_range){1, 2} : (block_range){parts->first_block, d->net.n_blocks}, err);
}

bool drafter_catch_up(infer_session *s, int end, infer_error *err) {
    for (draft_session *ds = &s->draft; ds->n_filled < end;) {
        draft_run r = {s->tokens + ds->n_filled, ds->n_filled,
                       .n_rows = min_int(end - ds->n_filled, DRAFTING_ROWS)};
        if (!drafting_run(s, r, err)) return false;
        ds->n_filled += r.n_rows;
    }
    return true;
}

// A small model that cannot go back so far starts afresh when it is next asked.
void drafter_rewind(infer_session *s, int n) {
    const draft_network *d = s->model->drafter;
    draft_session *ds = &s->draft;
    if (!d || n >= ds->n_filled) return;
    ds->n_filled = n;
    if (d->net.is_recurrent || n < ds->origin) ds->n_filled = ds->origin = 0;
}

// MTP reads the target's rows as its head does, after the last norm.
static void drafting_take_row(const infer_model *m, float *to, const float *row) {
    const draft_network *d = m->drafter;
    const size_t n = (size_t)d->net.draft.n_features;
    memcpy(to, row + m->plan.features.first, n * sizeof *to);
    if (d->net.draft.kind != DRAFT_MTP) return;
    float sums[8] = {0}, sum = 0;
    for (size_t i = 0; i < n; i += 8)
        for (size_t j = 0; j < 8; j++) sums[j] += to[i + j] * to[i + j];
    for (size_t j = 0; j < 8; j++) sum += sums[j];
    float factor = 1 / sqrtf(sum / (float)n + m->net.norm_epsilon);
    for (size_t i = 0; i < n; i++) to[i] *= factor * d->norm[i];
}

// Room is made before any row that may be undone, and the last row is kept for the next token.
bool drafter_absorb(infer_session *s, const step_span *span, const float *rows, infer_error *err) {
    const infer_model *m = s->model;
    const size_t n = (size_t)m->drafter->net.draft.n_features;
    draft_session *ds = &s->draft;
    if (span->position < ds->first_feature || span->position > ds->first_feature + ds->n_features)
        ds->first_feature = span->position;
    ds->n_features = span->position - ds->first_feature;
    for (int at = 0; at < span->n_rows; at++, rows += m->plan.carried) {
        if (ds->n_features + (at == 0 ? span->n_tentative : 0) >= DRAFTING_ROWS) {
            if (!drafter_catch_up(s, span->position + at, err)) return false;
            memcpy(ds->features, ds->features + (size_t)(ds->n_features - 1) * n,
                   n * sizeof(float));
            ds->first_feature = span->position + at - 1;
            ds->n_features = 1;
        }
        drafting_take_row(m, ds->features + (size_t)ds->n_features++ * n, rows);
    }
    return true;
}

// ---- Guessing

// Adds the likeliest token of an output row, unless the target does not have it.
static bool drafting_choose(const infer_model *m, int row, guess *g) {
    const network *net = &m->drafter->net;
    const float *logits = m->drafter->logits + (size_t)row * (size_t)net->n_vocab;
    int best = 0;
    float top = -INFINITY;
    for (int i = 0; i < net->n_vocab; i++)
        if (__builtin_expect(logits[i] > top, 0)) top = logits[best = i];
    if (best >= net->draft.n_first_tokens) best += net->draft.n_skipped;
    if (best < m->net.n_vocab) g->tokens[g->n++] = best;
    return best < m->net.n_vocab;
}

// Each mask stands for the token at its own position.
static bool drafting_guess_block(infer_session *s, guess *g, int n, infer_error *err) {
    int last = s->n_tokens - 1;
    infer_token block[1 + INFER_MAX_DRAFT] = {s->tokens[last]};
    for (int i = 1; i <= n; i++) block[i] = s->model->drafter->net.draft.mask;
    if (!drafter_catch_up(s, last, err) ||
        !drafting_run(s, (draft_run){block, last, 1 + n, .n_outputs = n}, err))
        return false;
    for (int i = 0; i < n; i++) drafting_choose(s->model, i, g);
    return true;
}

// The latest few tokens share the first pass over the weights.
static bool drafting_guess_chain(infer_session *s, guess *g, int n, infer_error *err) {
    const draft_network *d = s->model->drafter;
    draft_session *ds = &s->draft;
    const int end = s->n_tokens;
    if (d->net.draft.kind == DRAFT_MODEL &&
        (end - ds->n_filled > DRAFTING_FRESH_TOKENS || end + n - ds->origin > DRAFTING_CONTEXT))
        ds->n_filled = ds->origin = max_int(end - DRAFTING_FRESH_TOKENS, 0);
    if (end - ds->n_filled > 1 + INFER_MAX_DRAFT && !drafter_catch_up(s, end - 1, err))
        return false;
    if (!drafting_run(
            s,
            (draft_run){s->tokens + ds->n_filled, ds->n_filled, end - ds->n_filled, .n_outputs = 1},
            err))
        return false;
    ds->n_filled = end;
    int n_chained = 0;
    for (; drafting_choose(s->model, 0, g) && g->n < n; n_chained++)
        if (!drafting_run(s,
                          (draft_run){g->tokens + n_chained, end + n_chained, 1, 1, d->hidden,
                                      n_chained == 0},
                          err))
            return false;
    ds->restore = n_chained > 0;
    return true;
}

bool drafter_propose(infer_session *s, guess *g, int n, infer_error *err) {
    drafter_rewind(s, s->n_tokens - 1);
    return (s->model->drafter->net.draft.kind == DRAFT_DFLASH ? drafting_guess_block
                                                              : drafting_guess_chain)(s, g, n, err);
}
