// attention.c: the KV cache and flash attention.
//
// The cache is kept as F16 panels, so both halves of attention are the ordinary product kernel.
// A chunk of one KV head has panels of keys, with a row for each position, then panels of values,
// with a row for each dimension. The queries that share a KV head pass over a chunk together.
//
// Each chunk gives a query a partial result of its own, and those are merged in order. So the bits
// are the same whether one thread walks the chunks or many threads share them.
#include "cpu/context.h"

// A partial result is the weighted values, padded to whole panels, then these.
enum { PARTIAL_MAX, PARTIAL_SUM };
enum { ATTENTION_SCORE_STRIDE = KV_CHUNK + 16 };

// Queries are numbered row by row within one KV head, and a block is a run of them in one span.
typedef struct query_block {
    int kv_head, first, n;
} query_block;

static int attention_values(const attention *a) { return round_up(a->value_size, PANEL_ROWS); }
static int attention_group(const attention *a) { return a->n_heads / a->n_kv_heads; }

static size_t attention_chunk_halves(const attention *a) {
    return (size_t)KV_CHUNK * (size_t)(a->key_size + attention_values(a));
}

int cpu_partial_floats(const attention *a) { return attention_values(a) + 16; }

uint64_t cpu_kv_bytes(const attention *a, int n_ctx) {
    uint64_t n_chunks = (uint64_t)divide_up(n_ctx, KV_CHUNK) * (uint64_t)a->n_kv_heads;
    return n_chunks * attention_chunk_halves(a) * sizeof(uint16_t);
}

static uint16_t *attention_chunk(const cpu_job *j, int span, int chunk, int kv_head) {
    const attention *a = &j->op->block->attention;
    size_t index = (size_t)chunk * (size_t)a->n_kv_heads + (size_t)kv_head;
    return (uint16_t *)job_state(j, span) + index * attention_chunk_halves(a);
}

// ---- Filling the cache

void cpu_set_rotations(const cpu_job *j) {
    const rope *r = &j->cpu->net->rope;
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        float *to = j->cpu->rotations + (size_t)row * 2 * (size_t)r->n_pairs;
        for (int i = 0; i < r->n_pairs; i++) {
            double angle = j->cpu->rows[row].position * r->frequencies[i];
            *to++ = (float)(r->magnitude * cos(angle));
            *to++ = (float)(r->magnitude * sin(angle));
        }
    }
}

// Norms and rotates one head into the workspace. Products of floats are exact as doubles, so it
// makes no difference whether the compiler fuses them.
static float *attention_rotate(const cpu_job *j, const float *x, const weight *norm, int row) {
    const rope *r = &j->cpu->net->rope;
    const float *turn = j->cpu->rotations + (size_t)row * 2 * (size_t)r->n_pairs;
    float *head = memcpy(j->ws->head, x, (size_t)j->op->block->attention.key_size * sizeof *x);
    if (norm) job_rms_norm(j, head, head, norm);
    int stride = r->adjacent ? 2 : 1, apart = r->adjacent ? 1 : r->n_pairs;
    for (int i = 0; i < r->n_pairs * stride; i += stride, turn += 2) {
        double first = head[i], second = head[i + apart];
        head[i] = (float)(first * turn[0] - second * turn[1]);
        head[i + apart] = (float)(first * turn[1] + second * turn[0]);
    }
    return head;
}

static void attention_cache_row(const cpu_job *j, int row, int kv_head) {
    const attention *a = &j->op->block->attention;
    size_t key_size = (size_t)a->key_size, group = (size_t)attention_group(a);
    float *q = job_row(j, j->op->in[0], row) + (size_t)kv_head * group * key_size;
    for (size_t i = 0; i < group; i++, q += key_size) {
        float *head = attention_rotate(j, q, a->q_norm, row);
        j->kernels->scale(head, head, 1 / sqrtf((float)key_size), NULL,
                          round_up(a->key_size, SUM_LANES));
        memcpy(q, head, key_size * sizeof *q);
    }
    struct row_place place = j->cpu->rows[row];
    size_t at = (size_t)place.position % KV_CHUNK;
    uint16_t *keys = attention_chunk(j, place.span, place.position / KV_CHUNK, kv_head);
    uint16_t *values = keys + KV_CHUNK * key_size + at * PANEL_ROWS;
    const float *k = job_row(j, j->op->in[1], row) + (size_t)kv_head * key_size;
    const float *v = job_row(j, j->op->in[2], row) + (size_t)kv_head * (size_t)a->value_size;
    k = attention_rotate(j, k, a->k_norm, row);
    keys += at / PANEL_ROWS * PANEL_ROWS * key_size + at % PANEL_ROWS;
    for (size_t i = 0; i < key_size; i++) keys[i * PANEL_ROWS] = half_from_float(k[i]);
    for (size_t i = 0; i < (size_t)a->value_size; i++)
        values[i / PANEL_ROWS * PANEL_ROWS * KV_CHUNK + i % PANEL_ROWS] = half_from_float(v[i]);
}

void cpu_cache(const cpu_job *j) {
    int n_kv_heads = j->op->block->attention.n_kv_heads;
    int n_runs = divide_up(j->n_rows, PANEL_ROWS); // neighbouring keys share cache lines
    for (int task; (task = pool_next(j->thread, n_runs * n_kv_heads)) >= 0;) {
        int first = task / n_kv_heads * PANEL_ROWS;
        for (int row = first; row < min_int(first + PANEL_ROWS, j->n_rows); row++)
            attention_cache_row(j, row, task % n_kv_heads);
    }
}

// ---- Attending

static struct row_place attention_place(const cpu_job *j, int query) {
    return j->cpu->rows[query / attention_group(&j->op->block->attention)];
}

static int attention_chunks(const cpu_job *j, int query) {
    return attention_place(j, query).position / KV_CHUNK + 1;
}

// A query's head in the op's input or output.
static float *attention_head(const cpu_job *j, slice s, int kv_head, int query) {
    const attention *a = &j->op->block->attention;
    int group = attention_group(a), head = kv_head * group + query % group;
    return job_row(j, s, query / group) + (size_t)head * (size_t)(s.width / a->n_heads);
}

// Writes a partial result for each query that sees the chunk, and returns the first of them.
static int attention_weigh_chunk(const cpu_job *j, query_block b, int chunk, float *partials,
                                 size_t stride) {
    const attention *a = &j->op->block->attention;
    int skipped = 0, start = chunk * KV_CHUNK;
    while (attention_chunks(j, b.first + skipped) <= chunk) skipped++;
    struct row_place last = attention_place(j, b.first + b.n - 1);
    int n_positions = min_int(last.position + 1 - start, KV_CHUNK);
    const uint16_t *keys = attention_chunk(j, last.span, chunk, b.kv_head);
    const uint16_t *values = keys + (size_t)KV_CHUNK * (size_t)a->key_size;
    const float **inputs = j->ws->tile_floats;
    product p = {format_find(FORMAT_F16), .n_in = a->key_size, .n_tokens = b.n - skipped,
                 .floats = inputs, .out_stride = ATTENTION_SCORE_STRIDE};
    partials += (size_t)skipped * stride;

    for (int t = 0; t < p.n_tokens; t++)
        inputs[t] = attention_head(j, j->op->in[0], b.kv_head, b.first + skipped + t);
    for (int at = 0; at < n_positions; at += PANEL_ROWS) {
        p.panel = (const uint8_t *)(keys + (size_t)at * (size_t)a->key_size);
        p.out = j->ws->scores + at;
        j->kernels->multiply(&p);
    }
    for (int t = 0; t < p.n_tokens; t++) {
        float *scores = j->ws->scores + (size_t)t * ATTENTION_SCORE_STRIDE;
        float *totals = partials + (size_t)t * stride + attention_values(a);
        int n_seen = attention_place(j, b.first + skipped + t).position + 1 - start;
        int n_padded = round_up(n_positions, SUM_LANES);
        for (int at = n_seen; at < n_padded; at++) scores[at] = -INFINITY;
        totals[PARTIAL_SUM] = j->kernels->softmax(scores, n_padded, &totals[PARTIAL_MAX]);
        inputs[t] = scores;
    }
    p.n_in = n_positions;
    p.out_stride = stride;
    for (int at = 0; at < a->value_size; at += PANEL_ROWS) {
        p.panel = (const uint8_t *)(values + (size_t)at * KV_CHUNK);
        p.out = partials + at;
        j->kernels->multiply(&p);
    }
    return skipped;
}

static void attention_merge(const cpu_job *j, float *total, const float *next) {
    int n = attention_values(&j->op->block->attention);
    float max = fmaxf(total[n + PARTIAL_MAX], next[n + PARTIAL_MAX]);
    float a = exponential(total[n + PARTIAL_MAX] - max),
          b = exponential(next[n + PARTIAL_MAX] - max);
    j->kernels->blend(total, a, next, b, n);
    total[n + PARTIAL_SUM] = fused(b, next[n + PARTIAL_SUM], a * total[n + PARTIAL_SUM]);
    total[n + PARTIAL_MAX] = max;
}

static void attention_finish(const cpu_job *j, float *total, int kv_head, int query) {
    const attention *a = &j->op->block->attention;
    int n = attention_values(a);
    j->kernels->scale(total, total, 1 / total[n + PARTIAL_SUM], NULL, n);
    memcpy(attention_head(j, j->op->out[0], kv_head, query), total,
           (size_t)a->value_size * sizeof *total);
}

static int attention_span_blocks(const cpu_job *j, int span) {
    int n_queries = j->cpu->step->spans[span].n_rows * attention_group(&j->op->block->attention);
    return divide_up(n_queries, QUERY_BLOCK);
}

// Each KV head has `n_blocks`. Later rows see more, so blocks from the two ends take turns.
static query_block attention_block(const cpu_job *j, int index, int n_blocks) {
    const step_span *spans = j->cpu->step->spans;
    int group = attention_group(&j->op->block->attention), span = 0, first = 0;
    int turn = index % n_blocks, at = turn % 2 ? turn / 2 : n_blocks - 1 - turn / 2;
    for (; at >= attention_span_blocks(j, span); span++) {
        at -= attention_span_blocks(j, span);
        first += spans[span].n_rows * group;
    }
    return (query_block){index / n_blocks, first + at * QUERY_BLOCK,
                         min_int(QUERY_BLOCK, spans[span].n_rows * group - at * QUERY_BLOCK)};
}

static void attention_by_block(const cpu_job *j, int n_blocks) {
    const attention *a = &j->op->block->attention;
    size_t size = (size_t)cpu_partial_floats(a);
    float *totals = j->ws->partials[0], *next = j->ws->partials[1];
    for (int task; (task = pool_next(j->thread, n_blocks * a->n_kv_heads)) >= 0;) {
        query_block b = attention_block(j, task, n_blocks);
        attention_weigh_chunk(j, b, 0, totals, size);
        for (int chunk = 1; chunk < attention_chunks(j, b.first + b.n - 1); chunk++)
            for (int t = attention_weigh_chunk(j, b, chunk, next, size); t < b.n; t++)
                attention_merge(j, totals + (size_t)t * size, next + (size_t)t * size);
        for (int t = 0; t < b.n; t++)
            attention_finish(j, totals + (size_t)t * size, b.kv_head, b.first + t);
    }
}

// The shared partials are [KV head][query][chunk].
static void attention_by_chunk(const cpu_job *j, int n_blocks, int n_chunks) {
    const attention *a = &j->op->block->attention;
    size_t size = (size_t)cpu_partial_floats(a), stride = (size_t)n_chunks * size;
    int n_queries = j->n_rows * attention_group(a), n_all_blocks = n_blocks * a->n_kv_heads;
    for (int task; (task = pool_next(j->thread, n_all_blocks * n_chunks)) >= 0;) {
        query_block b = attention_block(j, task % n_all_blocks, n_blocks);
        int chunk = task / n_all_blocks;
        float *partials = j->cpu->partials + (size_t)(b.kv_head * n_queries + b.first) * stride;
        if (chunk < attention_chunks(j, b.first + b.n - 1))
            attention_weigh_chunk(j, b, chunk, partials + (size_t)chunk * size, stride);
    }
    pool_barrier(j->thread);
    for (int task; (task = pool_next(j->thread, n_queries * a->n_kv_heads)) >= 0;) {
        float *total = j->cpu->partials + (size_t)task * stride;
        for (int chunk = 1; chunk < attention_chunks(j, task % n_queries); chunk++)
            attention_merge(j, total, total + (size_t)chunk * size);
        attention_finish(j, total, task / n_queries, task % n_queries);
    }
}

void cpu_attend(const cpu_job *j) {
    const attention *a = &j->op->block->attention;
    int n_blocks = 0, n_chunks = 0;
    for (int i = 0; i < j->cpu->step->n_spans; i++) {
        const step_span *span = &j->cpu->step->spans[i];
        n_blocks += attention_span_blocks(j, i);
        n_chunks = max_int(n_chunks, divide_up(span->position + span->n_rows, KV_CHUNK));
    }
    if (n_blocks == 0) return;
    size_t n_partials = (size_t)j->n_rows * (size_t)a->n_heads * (size_t)n_chunks;
    bool few_tasks = n_blocks * a->n_kv_heads < 8 * j->thread->n_threads;
    if (few_tasks && n_chunks > 1 &&
        n_partials * (size_t)cpu_partial_floats(a) <= j->cpu->n_partial_floats)
        attention_by_chunk(j, n_blocks, n_chunks);
    else
        attention_by_block(j, n_blocks);
}
