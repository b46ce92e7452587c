// attention.c: flash attention. Both q K^T and the weighted sum of V use a matmul kernel: the int16
// one, or for other caches the ordinary one. The queries that share a KV head (GQA) pass over a
// chunk of the KV cache together.
//
// Each chunk gives a query a partial result of its own, and those are merged in order. So the bits
// are the same whether one thread walks the chunks or many threads share them.
#include "cpu/kv.h"

// A partial result is the weighted sum of values, padded to whole panels, and then these two
// floats: the largest score, and the sum of exp(score - largest).
enum { PARTIAL_MAX, PARTIAL_SUM };

// Queries are numbered row by row within one KV head, and a block is a run of them in one span.
typedef struct query_block {
    int kv_head, first, n;
} query_block;

int cpu_partial_floats(const attention *a) { return kv_values(a) + 16; }

int cpu_attended_chunks(const attention *a, int n_ctx) {
    int most = attention_most_keys(a, n_ctx);
    if (attention_lists_keys(a)) return divide_up(most, KV_CHUNK);
    if (a->window) most += KV_CHUNK - 1; // a window can start anywhere in a chunk
    return divide_up(min_int(most, n_ctx), KV_CHUNK);
}

// The number of query heads that share a KV head.
static int attention_group(const cpu_job *j) {
    return j->op->attention->n_heads / j->op->attention->n_kv_heads;
}

// The keys that a query attends to: positions, or items of its list.
static key_range attention_keys(const cpu_job *j, int query) {
    const attention *a = j->op->attention;
    struct row_place place = j->cpu->rows[query / attention_group(j)];
    const step_span *span = &j->cpu->step->spans[place.span];
    int end = a->sees_span ? span->position + span->n_rows : place.position + 1;
    if (attention_lists_keys(a)) return (key_range){0, attention_count_keys(a, end)};
    return (key_range){a->window ? max_int(place.position + 1 - a->window, 0) : 0, end};
}

// The range of chunks that queries [first, first + n) attend to.
static key_range attention_chunks(const cpu_job *j, int first, int n) {
    return (key_range){attention_keys(j, first).first / KV_CHUNK,
                       divide_up(attention_keys(j, first + n - 1).end, KV_CHUNK)};
}

// A query's head in the op's input or output.
static float *attention_head(const cpu_job *j, slice s, int kv_head, int query) {
    int group = attention_group(j), head = kv_head * group + query % group;
    return job_row(j, s, query / group) +
           (size_t)head * (size_t)(s.width / j->op->attention->n_heads);
}

// ---- One chunk

// Makes a block's queries the current tile, for cpu_score_keys. Keys of integers need them as
// integers.
INFER_HOT static void attention_load_queries(const cpu_job *j, query_block b) {
    const attention *a = j->op->attention;
    for (int t = 0; t < b.n; t++) {
        const float *q = attention_head(j, j->op->in[0], b.kv_head, b.first + t);
        j->ws->tile_floats[t] = q;
        if (kv_is_int16(j))
            j->ws->query_scales[t] =
                kv_int16_query(j, j->ws->queries + (size_t)t * cpu_query_stride(a->head_dim), q);
        if (!a->key_format->code_bits) continue;
        for (int g = 0; g < a->head_dim / GROUP; g++)
            j->kernels->quantize(&j->ws->query_groups[g * b.n + t], q + (size_t)g * GROUP, 1, 0);
    }
}

void cpu_score_keys(const cpu_job *j, const uint8_t *keys, const uint8_t *const *rows, int n_keys,
                    int n_queries) {
    const attention *a = j->op->attention;
    product p = {.format = a->key_format,
                 .n_in = a->head_dim,
                 .n_tokens = n_queries,
                 .groups = j->ws->query_groups,
                 .group_stride = (size_t)n_queries,
                 .floats = j->ws->tile_floats,
                 .out_stride = SCORE_STRIDE};
    for (int at = 0; at < n_keys; at += PANEL_ROWS) {
        if (rows) panel_pack(j->ws->kv_panel, rows + at, a->key_format, kv_key_bytes(a));
        p.panel = rows ? j->ws->kv_panel : keys + (size_t)at * kv_key_bytes(a);
        p.out = j->ws->scores + at;
        j->kernels->multiply(&p);
    }
}

// The number of a chunk's keys that the last query of a block reaches.
static int attention_chunk_keys(const cpu_job *j, query_block b, int chunk) {
    return min_int(attention_keys(j, b.first + b.n - 1).end - chunk * KV_CHUNK, KV_CHUNK);
}

// Adds a query's relative bias to its scores of a chunk's first `n` keys.
static void attention_add_bias(const cpu_job *j, query_block b, int t, int chunk, int n,
                               float *scores) {
    const int position = j->cpu->rows[(b.first + t) / attention_group(j)].position;
    const int start = position + 1 - j->op->attention->relative.table->n_out - chunk * KV_CHUNK;
    const int first = max_int(start, 0);
    if (first >= n) return;
    const float *bias = attention_head(j, j->op->in[3], b.kv_head, b.first + t) + (first - start);
    j->kernels->combine(scores + first, (const float *[]){scores + first, bias},
                        (const float[]){1, 1}, 2, n - first);
}

// Masks the scores of a block's query t to the keys that it sees, and turns them into
// exp(score - largest), which it returns. It writes the largest score and the sum to `partial`.
static float *attention_weigh(const cpu_job *j, query_block b, int t, int chunk, int n_keys,
                              float *partial) {
    const key_range seen = attention_keys(j, b.first + t);
    const int first = seen.first - chunk * KV_CHUNK, end = seen.end - chunk * KV_CHUNK;
    const int n_padded = round_up(n_keys, SUM_LANES);
    float *scores = j->ws->scores + (size_t)t * SCORE_STRIDE;
    float *totals = partial + kv_values(j->op->attention);
    if (end <= 0 || first >= n_keys) return memset(scores, 0, (size_t)n_padded * sizeof *scores);
    if (j->op->in[3].width) attention_add_bias(j, b, t, chunk, min_int(end, n_keys), scores);
    for (int at = 0; at < first; at++) scores[at] = -INFINITY;
    for (int at = end; at < n_padded; at++) scores[at] = -INFINITY;
    totals[PARTIAL_SUM] = j->kernels->softmax(scores, n_padded, &totals[PARTIAL_MAX]);
    return scores;
}

static void attention_weigh_int16(const cpu_job *j, query_block b, int chunk, float *partials,
                                  size_t stride) {
    const attention *a = j->op->attention;
    const workspace *ws = j->ws;
    const int n_keys = attention_chunk_keys(j, b, chunk);
    const int row = (b.first + b.n - 1) / attention_group(j);
    const bool has_rows = kv_has_rows(a);
    kv_rows found;
    const int16_t *keys = NULL;
    const uint16_t *key_scales = found.scales[KV_KEY], *value_scales = found.scales[KV_VALUE];
    if (has_rows) {
        kv_find_rows(j, row, b.kv_head, chunk * KV_CHUNK, n_keys, &found);
    } else {
        uint8_t *cached = kv_chunk(j, j->cpu->rows[row].span, chunk, b.kv_head);
        keys = (const int16_t *)cached;
        key_scales = kv_scales(a, cached, KV_KEY);
        value_scales = kv_scales(a, cached, KV_VALUE);
    }

    int16_product p = {.tokens = ws->queries,
                       .token_scales = ws->query_scales,
                       .n_pairs = a->head_dim / 2,
                       .n_tokens = b.n,
                       .token_stride = cpu_query_stride(a->head_dim),
                       .out_stride = SCORE_STRIDE};
    for (int at = 0; at < n_keys; at += PANEL_ROWS) {
        p.panel = has_rows ? kv_pack_keys(j, &found, at) : keys + (size_t)at * (size_t)a->head_dim;
        p.row_scales = key_scales + at;
        p.out = ws->scores + at;
        j->kernels->multiply_int16(&p);
    }

    float units[QUERY_BLOCK];
    for (int t = 0; t < b.n; t++)
        attention_weigh(j, b, t, chunk, n_keys, partials + (size_t)t * stride);
    for (size_t t = 0; t < (size_t)b.n; t++)
        units[t] =
            j->kernels->round_weights(ws->weights + t * KV_CHUNK, ws->scores + t * SCORE_STRIDE,
                                      value_scales, round_up(n_keys, SUM_LANES));

    p = (int16_product){.tokens = ws->weights,
                        .token_scales = units,
                        .n_pairs = divide_up(n_keys, 2),
                        .n_tokens = b.n,
                        .token_stride = KV_CHUNK,
                        .out_stride = stride};
    for (int at = 0; at < a->value_head_dim; at += PANEL_ROWS) {
        p.panel = has_rows ? kv_pack_values(j, &found, at, n_keys)
                           : keys + (size_t)(a->head_dim + at) * KV_CHUNK;
        p.out = partials + at;
        j->kernels->multiply_int16(&p);
    }
}

static void attention_weigh_floats(const cpu_job *j, query_block b, int chunk, float *partials,
                                   size_t stride) {
    const attention *a = j->op->attention;
    const int row = (b.first + b.n - 1) / attention_group(j),
              n_keys = attention_chunk_keys(j, b, chunk);
    const bool has_rows = kv_has_rows(a);
    const bool is_plain = !has_rows && !a->value_format->code_bits; // the values are F16 panels
    const uint8_t *keys = NULL, *values = NULL;
    kv_rows found; // or the columns of the values, if those must be dequantized
    if (has_rows) {
        kv_find_rows(j, row, b.kv_head, chunk * KV_CHUNK, n_keys, &found);
    } else {
        keys = kv_chunk(j, j->cpu->rows[row].span, chunk, b.kv_head);
        values = keys + KV_CHUNK * kv_key_bytes(a);
        for (int i = 0; i < n_keys && !is_plain; i++)
            found.rows[i] = values + (size_t)i * kv_column_bytes(a);
    }
    cpu_score_keys(j, keys, has_rows ? found.rows : NULL, n_keys, b.n);

    const float *weights[QUERY_BLOCK];
    for (int t = 0; t < b.n; t++)
        weights[t] = attention_weigh(j, b, t, chunk, n_keys, partials + (size_t)t * stride);
    product p = {.format = format_find(is_plain ? FORMAT_F16 : FORMAT_F32),
                 .n_in = n_keys,
                 .n_tokens = b.n,
                 .floats = weights,
                 .out_stride = stride};
    for (int at = 0; at < a->value_head_dim; at += PANEL_ROWS) {
        const size_t column = (size_t)at / PANEL_ROWS * kv_column_bytes(a);
        const size_t offset = has_rows ? kv_value_offset(a) + column : column * KV_CHUNK;
        if (!is_plain)
            j->kernels->widen((float *)j->ws->kv_panel, a->value_format, found.rows, offset,
                              n_keys);
        p.panel = is_plain ? values + offset : j->ws->kv_panel;
        p.out = partials + at;
        j->kernels->multiply(&p);
    }
}

// Writes each query's partial result for one chunk. For a query that attends to none of the chunk,
// the result is garbage.
static void attention_weigh_chunk(const cpu_job *j, query_block b, int chunk, float *partials,
                                  size_t stride) {
    if (kv_is_int16(j))
        attention_weigh_int16(j, b, chunk, partials, stride);
    else
        attention_weigh_floats(j, b, chunk, partials, stride);
}

// ---- Merging

// e^(score - max), where the score is often the maximum itself.
static float attention_rescale(float score, float max) {
    return score - max == 0 ? 1 : exponential(score - max);
}

// The online softmax: rescales two partial results to their common largest score, and adds them.
static void attention_merge(const cpu_job *j, float *total, const float *next) {
    int n = kv_values(j->op->attention);
    float max = fmaxf(total[n + PARTIAL_MAX], next[n + PARTIAL_MAX]);
    float a = attention_rescale(total[n + PARTIAL_MAX], max);
    float b = attention_rescale(next[n + PARTIAL_MAX], max);
    j->kernels->blend(total, a, next, b, n);
    total[n + PARTIAL_SUM] = fused(b, next[n + PARTIAL_SUM], a * total[n + PARTIAL_SUM]);
    total[n + PARTIAL_MAX] = max;
}

// Divides by the softmax's sum, which includes any sink, and writes the query's output.
INFER_HOT static void attention_finish(const cpu_job *j, float *total, int kv_head, int query) {
    const attention *a = j->op->attention;
    int n = kv_values(a), head = kv_head * attention_group(j) + query % attention_group(j);
    const int row = query / attention_group(j);
    const float *sinks = a->sink_scores ? job_row(j, j->op->in[2], row) : job_vector(j, a->sinks);
    float sink = sinks ? exponential(sinks[head] - total[n + PARTIAL_MAX]) : 0;
    j->kernels->scale(total, total, 1 / (total[n + PARTIAL_SUM] + sink), NULL, n);
    kv_rotate(total, a->value_head_dim, attention_rotation(a, true));
    if (attention_rotates_values(a)) kv_undo_rope(j, total, row);
    memcpy(attention_head(j, j->op->out[0], kv_head, query), total,
           (size_t)a->value_head_dim * sizeof *total);
}

// ---- Sharing out the work

// The number of a span's consecutive queries that may share blocks. Where each row has its own list
// of keys, only the queries of one row may, unless every list is still of all the positions.
static int attention_run_queries(const cpu_job *j, int span) {
    const attention *a = j->op->attention;
    const step_span *s = &j->cpu->step->spans[span];
    const int end = s->position + s->n_rows;
    const bool lists_all = !a->compressed && attention_count_keys(a, end) == end;
    return attention_group(j) * (attention_lists_keys(a) && !lists_all ? 1 : s->n_rows);
}

static int attention_span_blocks(const cpu_job *j, int span) {
    int run = attention_run_queries(j, span);
    return j->cpu->step->spans[span].n_rows * attention_group(j) / run *
           divide_up(run, QUERY_BLOCK);
}

// The block of queries for task `index`; each KV head has `n_blocks`. Later rows attend to more
// keys, so tasks alternate between the two ends to balance the threads.
static query_block attention_block(const cpu_job *j, int index, int n_blocks) {
    const int turn = index % n_blocks;
    int at = turn % 2 ? turn / 2 : n_blocks - 1 - turn / 2;
    int span = 0, first = 0;
    for (; at >= attention_span_blocks(j, span); span++) {
        at -= attention_span_blocks(j, span);
        first += j->cpu->step->spans[span].n_rows * attention_group(j);
    }
    int run = attention_run_queries(j, span), per_run = divide_up(run, QUERY_BLOCK);
    int within = at % per_run * QUERY_BLOCK;
    return (query_block){index / n_blocks, first + at / per_run * run + within,
                         min_int(QUERY_BLOCK, run - within)};
}

// A task is a block of queries over all of its chunks. This is the usual way in prefill.
static void attention_by_block(const cpu_job *j, int n_blocks) {
    size_t size = (size_t)cpu_partial_floats(j->op->attention);
    float *totals = j->ws->partials[0], *next = j->ws->partials[1];
    for_each_task (task, j->thread, n_blocks * j->op->attention->n_kv_heads) {
        query_block b = attention_block(j, task, n_blocks);
        key_range chunks = attention_chunks(j, b.first, b.n);
        attention_load_queries(j, b);
        attention_weigh_chunk(j, b, chunks.first, totals, size);
        for (int chunk = chunks.first + 1; chunk < chunks.end; chunk++) {
            attention_weigh_chunk(j, b, chunk, next, size);
            for (size_t t = 0; t < (size_t)b.n; t++) {
                key_range own = attention_chunks(j, b.first + (int)t, 1);
                if (chunk == own.first)
                    memcpy(totals + t * size, next + t * size, size * sizeof *next);
                if (chunk > own.first && chunk < own.end)
                    attention_merge(j, totals + t * size, next + t * size);
            }
        }
        for (int t = 0; t < b.n; t++)
            attention_finish(j, totals + (size_t)t * size, b.kv_head, b.first + t);
    }
}

// A task is a block of queries over one chunk, and the results are merged in a second stage (flash
// decoding). The shared partial results are [KV head][query][chunk % n_chunks].
static void attention_by_chunk(const cpu_job *j, int n_blocks, int n_chunks) {
    const attention *a = j->op->attention;
    size_t size = (size_t)cpu_partial_floats(a), stride = (size_t)n_chunks * size;
    int n_queries = j->n_rows * attention_group(j), n_all_blocks = n_blocks * a->n_kv_heads;
    for_each_task (task, j->thread, n_all_blocks * n_chunks) {
        query_block b = attention_block(j, task % n_all_blocks, n_blocks);
        key_range chunks = attention_chunks(j, b.first, b.n);
        int chunk = chunks.first + task / n_all_blocks;
        float *partials = j->cpu->partials + (size_t)(b.kv_head * n_queries + b.first) * stride;
        if (chunk >= chunks.end) continue;
        attention_load_queries(j, b);
        attention_weigh_chunk(j, b, chunk, partials + (size_t)(chunk % n_chunks) * size, stride);
    }
    j->thread->has_next_stage = true;
}

static void attention_merge_chunks(const cpu_job *j, int n_chunks) {
    const attention *a = j->op->attention;
    const size_t size = (size_t)cpu_partial_floats(a), stride = (size_t)n_chunks * size;
    const int n_queries = j->n_rows * attention_group(j);
    for_each_task (task, j->thread, n_queries * a->n_kv_heads) {
        key_range chunks = attention_chunks(j, task % n_queries, 1);
        float *partials = j->cpu->partials + (size_t)task * stride;
        float *total = partials + (size_t)(chunks.first % n_chunks) * size;
        for (int chunk = chunks.first + 1; chunk < chunks.end; chunk++)
            attention_merge(j, total, partials + (size_t)(chunk % n_chunks) * size);
        attention_finish(j, total, task / n_queries, task % n_queries);
    }
}

void cpu_attend(const cpu_job *j) {
    const attention *a = j->op->attention;
    int n_blocks = 0, n_chunks = 0;
    for (int i = 0, first = 0; i < j->cpu->step->n_spans; i++) {
        int n_queries = j->cpu->step->spans[i].n_rows * attention_group(j);
        key_range chunks = attention_chunks(j, first, n_queries);
        n_blocks += attention_span_blocks(j, i);
        n_chunks = max_int(n_chunks, chunks.end - chunks.first);
        first += n_queries;
    }
    if (n_blocks == 0) return;
    size_t n_partials = (size_t)j->n_rows * (size_t)a->n_heads * (size_t)n_chunks;
    bool few_tasks = n_blocks * a->n_kv_heads < 8 * j->thread->n_threads;
    if (j->thread->stage > 0)
        attention_merge_chunks(j, n_chunks);
    else if (few_tasks && n_chunks > 1 &&
             n_partials * (size_t)cpu_partial_floats(a) <= j->cpu->n_partial_floats)
        attention_by_chunk(j, n_blocks, n_chunks);
    else
        attention_by_block(j, n_blocks);
}
