// embed.c: infer_embed. It tokenizes all the texts, and then evaluates as many at a time as fill a
// batch. An encoder (BERT) keeps no state, so its texts are the spans of one step, and its plan
// pools them. A decoder gets a session for each text, and its hidden states are pooled here.
#include "engine/engine.h"

enum { EMBED_MAX_SESSIONS = 64 }; // texts of a decoder that are evaluated together

typedef struct embed_job {
    infer_model *model;
    const infer_embed_batch *batch;
    arena arena;
    infer_token *tokens; // of all the texts
    size_t capacity;     // of `tokens`
    size_t *starts;      // [n_texts + 1], into `tokens`
    int n_query_tokens;  // that each text of a reranker begins with
    uint8_t *token_types;
} embed_job;

static bool embed_ranks(const infer_model *m) { return m->net.pooling == TEXT_POOLING_RANK; }

static int embed_length(const embed_job *job, int index) {
    return (int)(job->starts[index + 1] - job->starts[index]);
}

static float *embed_result(const embed_job *job, int index) {
    const infer_model *m = job->model;
    return job->batch->results + (size_t)index * (size_t)(embed_ranks(m) ? 1 : m->net.n_embd);
}

static bool embed_check_arguments(const infer_model *m, const infer_embed_batch *b,
                                  infer_error *err) {
    if (!argument_is_given(m, "model", err) || !argument_is_given(b, "batch", err)) return false;
    if (!m->device) return FAIL(err, INFER_ERROR_ARGUMENT, "the model's weights are not loaded");
    if (m->net.pooling == TEXT_POOLING_NONE)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "this model generates text; its file names no pooling for embeddings");
    if (b->n_texts < 0 || (b->n_texts > 0 && (!b->texts || !b->results)))
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "the texts or the results are NULL, or their count is negative");
    if (embed_ranks(m) && !b->query.data)
        return FAIL(err, INFER_ERROR_ARGUMENT, "this model is a reranker, and needs a query");
    return embed_ranks(m) || !b->query.data ||
           FAIL(err, INFER_ERROR_ARGUMENT, "this model makes embeddings, and takes no query");
}

// ---- Tokens

// Makes room for one more text of the greatest length, after `n_used` tokens.
static bool embed_reserve_tokens(embed_job *job, size_t n_used, infer_error *err) {
    const size_t needed = n_used + (size_t)job->model->info.n_ctx;
    if (needed <= job->capacity) return true;
    infer_token *tokens = arena_reserve(&job->arena, 2 * needed, sizeof *tokens, err);
    if (!tokens) return false;
    if (n_used) memcpy(tokens, job->tokens, n_used * sizeof *tokens);
    job->tokens = tokens;
    job->capacity = 2 * needed;
    return true;
}

// Writes a text's tokens from `at` on, as far as they fit n_ctx, and returns where they end or -1.
// The token that ends a text follows, if the model has one.
static int embed_add_text(const infer_model *m, infer_bytes bytes, infer_token *tokens, int at,
                          infer_error *err) {
    const int n_ctx = m->info.n_ctx, n_kept = min_int(at, n_ctx);
    const text input = {bytes.size ? bytes.data : "", bytes.size};
    const int n = tokenizer_encode(m->tokenizer, input, at == 0 ? INFER_TOKENIZE_BOS : 0,
                                   tokens + n_kept, n_ctx - n_kept, err);
    const infer_token end = tokenizer_added_eos(m->tokenizer);
    if (n < 0) return -1;
    if (end < 0) return at + n;
    if (at + n < n_ctx) tokens[at + n] = end;
    return at + n + 1;
}

static bool embed_check_length(const embed_job *job, int index, int n_tokens, infer_error *err) {
    const int n_ctx = job->model->info.n_ctx;
    if (n_tokens == 0)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "text %d is empty, and the model adds no token to it", index + 1);
    return n_tokens <= n_ctx ||
           FAIL(err, INFER_ERROR_CONTEXT_FULL,
                "text %d has %d tokens%s, but the model takes at most %d", index + 1, n_tokens,
                embed_ranks(job->model) ? " with the query" : "", n_ctx);
}

// A reranker reads [CLS] query [SEP] text [SEP]. After a text that is refused, the others are still
// counted.
static bool embed_tokenize(embed_job *job, infer_error *err) {
    const infer_model *m = job->model;
    const infer_embed_batch *b = job->batch;
    job->starts = arena_alloc(&job->arena, (size_t)b->n_texts + 1, sizeof *job->starts, err);
    if (!job->starts || !embed_reserve_tokens(job, 0, err)) return false;
    if (embed_ranks(m)) job->n_query_tokens = embed_add_text(m, b->query, job->tokens, 0, err);
    if (job->n_query_tokens < 0) return false;
    const size_t query_bytes =
        (size_t)min_int(job->n_query_tokens, m->info.n_ctx) * sizeof *job->tokens;
    bool all_fit = true;
    for (int i = 0; i < b->n_texts; i++) {
        if (!embed_reserve_tokens(job, job->starts[i], err)) return false;
        infer_token *tokens = memmove(job->tokens + job->starts[i], job->tokens, query_bytes);
        const int n = embed_add_text(m, b->texts[i], tokens, job->n_query_tokens, err);
        if (n < 0) return false;
        if (b->n_tokens) b->n_tokens[i] = n;
        all_fit = all_fit && embed_check_length(job, i, n, err);
        job->starts[i + 1] = job->starts[i] + (size_t)(all_fit ? n : 0);
    }
    return all_fit;
}

// ---- Evaluating. Each function takes up to `n` texts from `first` on, and returns how many it has
// evaluated, or 0 on failure.

static int embed_run_encoder(const embed_job *job, int first, int n, infer_error *err) {
    infer_model *m = job->model;
    int n_done = 0;
    fair_lock_acquire(&m->lock);
    pending_step *slot = pipeline_reserve(&m->pipeline, err);
    if (slot) {
        step *st = &slot->step;
        for (int i = 0; i < n; i++) {
            const int n_rows = embed_length(job, first + i);
            slot->spans[i] = (step_span){.n_rows = n_rows, .n_outputs = 1, .checkpoint = -1};
            slot->hidden[i] = embed_result(job, first + i);
            for (int at = 0; at < n_rows; at++)
                job->token_types[st->n_rows++] = embed_ranks(m) && at >= job->n_query_tokens;
        }
        memcpy(slot->tokens, job->tokens + job->starts[first],
               (size_t)st->n_rows * sizeof *slot->tokens);
        st->n_spans = st->n_outputs = n;
        st->token_types = job->token_types;
        if (pipeline_launch(&m->pipeline, err) && pipeline_drain(&m->pipeline, err)) n_done = n;
    }
    fair_lock_release(&m->lock);
    return n_done;
}

// The mean and the first token need the hidden states of all tokens. The mean's sum is enough,
// since the result is scaled afterwards.
static void embed_pool_span(const infer_model *m, const infer_span *span, float *result) {
    const size_t n_embd = (size_t)m->net.n_embd;
    const size_t n_rows = m->net.pooling == TEXT_POOLING_MEAN ? (size_t)span->n_outputs : 1;
    memcpy(result, span->hidden, n_embd * sizeof *result);
    for (size_t row = 1; row < n_rows; row++)
        for (size_t i = 0; i < n_embd; i++) result[i] += span->hidden[row * n_embd + i];
}

static bool embed_open_span(const embed_job *job, int index, infer_span *span, infer_error *err) {
    infer_model *m = job->model;
    const int n_tokens = embed_length(job, index);
    const infer_session_options options = {
        .n_ctx = n_tokens, .user = job->batch->user, .cancel = job->batch->cancel};
    *span = (infer_span){.session = infer_session_new(m, &options, err),
                         .tokens = job->tokens + job->starts[index],
                         .n_tokens = n_tokens,
                         .n_outputs = m->net.pooling == TEXT_POOLING_LAST ? 1 : n_tokens};
    if (!span->session) return false;
    span->hidden = arena_reserve(&span->session->arena, (size_t)span->n_outputs,
                                 (size_t)m->net.n_embd * sizeof *span->hidden, err);
    if (!span->hidden) infer_session_free(span->session);
    return span->hidden != NULL;
}

// It opens as many sessions as the budget has room for. Calls take turns, or one could find that
// the others have taken all the room.
static int embed_run_decoder(const embed_job *job, int first, int n, infer_error *err) {
    infer_model *m = job->model;
    infer_span spans[EMBED_MAX_SESSIONS];
    infer_error cause = {0};
    int n_open = 0;
    fair_lock_acquire(&m->embedding_lock);
    while (n_open < min_int(n, EMBED_MAX_SESSIONS) &&
           embed_open_span(job, first + n_open, &spans[n_open], &cause))
        n_open++;
    const bool may_run = n_open > 0 && (!cause.code || cause.code == INFER_ERROR_MEMORY);
    const bool ok =
        may_run ? infer_step(spans, n_open, err) : FAIL(err, cause.code, "%s", cause.message);
    for (int i = 0; i < n_open; i++) {
        if (ok) embed_pool_span(m, &spans[i], embed_result(job, first + i));
        infer_session_free(spans[i].session);
    }
    fair_lock_release(&m->embedding_lock);
    return ok ? n_open : 0;
}

// Scales an embedding to length 1. The products are exact as doubles, so it makes no difference
// whether the compiler fuses them.
static bool embed_finish(const embed_job *job, int index, infer_error *err) {
    const bool ranks = embed_ranks(job->model);
    const int n = ranks ? 1 : job->model->net.n_embd;
    float *result = embed_result(job, index);
    double squares = 0;
    for (int i = 0; i < n; i++) squares += (double)result[i] * result[i];
    if (!isfinite(squares))
        return FAIL(err, INFER_ERROR_FORMAT,
                    "the result of text %d is not a number; the model's weights may be damaged",
                    index + 1);
    const double factor = ranks || squares == 0 ? 1 : 1 / sqrt(squares);
    for (int i = 0; i < n; i++) result[i] = (float)(result[i] * factor);
    return true;
}

static bool embed_evaluate(embed_job *job, infer_error *err) {
    const infer_model *m = job->model;
    const infer_embed_batch *b = job->batch;
    const monitor hooks = {b->user, b->progress, b->cancel};
    const size_t n_batch = (size_t)m->info.n_batch, *starts = job->starts;
    job->token_types = arena_reserve(&job->arena, n_batch, sizeof *job->token_types, err);
    if (!job->token_types) return false;
    for (int first = 0; monitor_report(&hooks, starts[first], starts[b->n_texts], err);) {
        if (first == b->n_texts) return true;
        int n = 1;
        while (first + n < b->n_texts && starts[first + n + 1] - starts[first] <= n_batch) n++;
        n = (m->net.is_encoder ? embed_run_encoder : embed_run_decoder)(job, first, n, err);
        if (n == 0) return false;
        for (; n > 0; n--, first++)
            if (!embed_finish(job, first, err)) return false;
    }
    return false;
}

bool infer_embed(infer_model *model, const infer_embed_batch *batch, infer_error *error) {
    if (!embed_check_arguments(model, batch, error)) return false;
    embed_job job = {.model = model, .batch = batch, .arena.allocator = model->arena.allocator};
    const bool ok = embed_tokenize(&job, error) && embed_evaluate(&job, error);
    arena_free(&job.arena);
    return ok;
}
