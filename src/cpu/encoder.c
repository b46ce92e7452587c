// encoder.c: the ops that only an encoder (BERT) has. Each span of a step is one whole text.
#include "cpu/context.h"

// ---- Attention

typedef float encoder_four __attribute__((vector_size(16), aligned(4), may_alias));

// A thread's keys and values of one head, as F32 panels, and the scores of a block of queries.
typedef struct encoder_scratch {
    float *keys, *values, *scores;
    size_t score_stride;
} encoder_scratch;

static encoder_scratch encoder_divide_scratch(float *memory, int head_dim, int n_keys) {
    const size_t n_padded = (size_t)round_up(n_keys, PANEL_ROWS);
    const size_t size = n_padded * (size_t)round_up(head_dim, PANEL_ROWS);
    return (encoder_scratch){memory, memory + size, memory + 2 * size, n_padded + SUM_LANES};
}

size_t cpu_text_scratch_floats(const attention *a, int n_ctx) {
    const size_t n_padded = (size_t)round_up(n_ctx, PANEL_ROWS);
    return 2 * n_padded * (size_t)round_up(a->head_dim, PANEL_ROWS) +
           QUERY_BLOCK * (n_padded + SUM_LANES);
}

// One head of one text, whose rows are [first, first + n).
typedef struct encoder_task {
    int head, first, n;
} encoder_task;

static float *encoder_head(const cpu_job *j, slice s, encoder_task task, int position) {
    return job_row(j, s, task.first + position) +
           (size_t)task.head * (size_t)j->op->attention->head_dim;
}

// A panel of keys has a row for each of PANEL_ROWS positions, and takes in the scale of the scores.
// A panel of values has a row for each of PANEL_ROWS dimensions, and a column for each position.
INFER_HOT static void encoder_pack(const cpu_job *j, encoder_task task, encoder_scratch s) {
    const size_t size = (size_t)j->op->attention->head_dim, n = (size_t)task.n;
    const int n_padded = round_up(task.n, PANEL_ROWS);
    const float scale = j->op->attention->score_scale;
    for (size_t at = 0; at < (size_t)n_padded; at += 4) {
        const float *keys[4];
        for (int k = 0; k < 4; k++)
            keys[k] = encoder_head(j, j->op->in[1], task, min_int((int)at + k, task.n - 1));
        float *rows = s.keys + (at - at % PANEL_ROWS) * size + at % PANEL_ROWS;
        for (size_t i = 0; i < size; i++)
            *(encoder_four *)(rows + i * PANEL_ROWS) =
                (encoder_four){keys[0][i], keys[1][i], keys[2][i], keys[3][i]} * scale;
    }

    // A last panel that is not full takes in what follows the head, and those sums are not used.
    for (size_t at = 0; at < n; at++) {
        const float *value = encoder_head(j, j->op->in[2], task, (int)at);
        for (size_t i = 0; i < size; i += PANEL_ROWS)
            memcpy(s.values + i * n + at * PANEL_ROWS, value + i, PANEL_ROWS * sizeof *value);
    }
}

// Attends with `n_queries` of the text's queries, from position `first` on.
INFER_HOT static void encoder_attend_block(const cpu_job *j, encoder_task task, encoder_scratch s,
                                           int first, int n_queries) {
    const int size = j->op->attention->head_dim, n_padded = round_up(task.n, SUM_LANES);
    const float *rows[QUERY_BLOCK];
    for (int t = 0; t < n_queries; t++) rows[t] = encoder_head(j, j->op->in[0], task, first + t);
    product p = {.format = format_find(FORMAT_F32),
                 .n_in = size,
                 .n_tokens = n_queries,
                 .floats = rows,
                 .out_stride = s.score_stride};
    for (int at = 0; at < task.n; at += PANEL_ROWS) {
        p.panel = (const uint8_t *)(s.keys + (size_t)at * (size_t)size);
        p.out = s.scores + at;
        j->kernels->multiply(&p);
    }

    float sums[QUERY_BLOCK], unseen[SUM_LANES];
    for (int i = 0; i < SUM_LANES; i++) unseen[i] = -INFINITY;
    for (size_t t = 0; t < (size_t)n_queries; t++)
        memcpy(s.scores + t * s.score_stride + task.n, unseen, sizeof unseen);
    for (int t = 0; t < n_queries; t++) {
        float *scores = s.scores + (size_t)t * s.score_stride;
        sums[t] = j->kernels->softmax(scores, n_padded, &(float){0});
        rows[t] = scores;
    }

    p.n_in = task.n;
    p.out = j->ws->sums[0];
    p.out_stride = PANEL_ROWS;
    for (int at = 0; at < size; at += PANEL_ROWS) {
        p.panel = (const uint8_t *)(s.values + (size_t)at * (size_t)task.n);
        j->kernels->multiply(&p);
        for (int t = 0; t < n_queries; t++) {
            float *mixed = p.out + (size_t)t * PANEL_ROWS;
            float *out = encoder_head(j, j->op->out[0], task, first + t) + at;
            const bool is_full = size - at >= PANEL_ROWS;
            j->kernels->scale(is_full ? out : mixed, mixed, 1 / sums[t], NULL, PANEL_ROWS);
            if (!is_full) memcpy(out, mixed, (size_t)(size - at) * sizeof *out);
        }
    }
}

static int encoder_first_row(const cpu_job *j, int span) {
    int first = 0;
    for (int i = 0; i < span; i++) first += j->cpu->step->spans[i].n_rows;
    return first;
}

// A text's heads are neighbouring tasks, since they are neighbours in memory.
void cpu_attend_text(const cpu_job *j) {
    const attention *a = j->op->attention;
    const step *st = j->cpu->step;
    for_each_task (index, j->thread, a->n_heads * st->n_spans) {
        const int span = index / a->n_heads;
        const encoder_task task = {index % a->n_heads, encoder_first_row(j, span),
                                   st->spans[span].n_rows};
        const encoder_scratch s = encoder_divide_scratch(j->ws->text_scratch, a->head_dim, task.n);
        encoder_pack(j, task, s);
        for (int first = 0; first < task.n; first += QUERY_BLOCK)
            encoder_attend_block(j, task, s, first, min_int(task.n - first, QUERY_BLOCK));
    }
}

// ---- LayerNorm and pooling

// The mean is a dot product with ones, which are zeros in the padding.
void cpu_norm_layer(const cpu_job *j) {
    const kernels *k = j->kernels;
    const int n = j->op->in[0].width, n_padded = round_up(n, SUM_LANES);
    float *ones = j->ws->prepared.floats;
    for (int i = 0; i < n_padded; i++) ones[i] = i < n ? 1 : 0;
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        float *x = job_row(j, j->op->in[0], row);
        k->blend(x, 1, ones, -k->dot(x, ones, n_padded) / (float)n, n_padded);
        k->scale(x, x, job_norm_factor(j, x, n, j->cpu->net->norm_epsilon),
                 job_vector(j, j->op->vectors[0]), n_padded);
        k->blend(x, 1, job_vector(j, j->op->vectors[1]), 1, n_padded);
    }
}

void cpu_pool_text(const cpu_job *j) {
    const text_pooling how = j->cpu->net->pooling;
    const slice x = j->op->in[0];
    const int n_padded = round_up(x.width, SUM_LANES);
    for_each_task (span, j->thread, j->cpu->step->n_spans) {
        const int n_rows = j->cpu->step->spans[span].n_rows, first = encoder_first_row(j, span);
        float *last = job_row(j, x, first + n_rows - 1);
        if (how == TEXT_POOLING_MEAN) {
            for (int row = first; row < first + n_rows - 1; row++)
                j->kernels->blend(last, 1, job_row(j, x, row), 1, n_padded);
            j->kernels->scale(last, last, 1 / (float)n_rows, NULL, n_padded);
        } else if (how != TEXT_POOLING_LAST) {
            memmove(last, job_row(j, x, first), (size_t)n_padded * sizeof *last);
        }
    }
}
