// history.c: the ops that read the last few tokens' rows, and the one that keeps those rows from
// step to step. A session's memory for a history is its ring and then its checkpoint's.
#include "cpu/context.h"

// The row of a position in one of the two rings.
static float *history_stored(const cpu_job *j, int span, bool of_checkpoint, int position) {
    const plan *p = j->cpu->config.plan;
    return (float *)job_state(j, span, j->op->history.slot) +
           (of_checkpoint ? op_history_floats(p, j->op) : 0) +
           (size_t)(position % op_history_length(p, j->op)) * (size_t)j->op->in[0].width;
}

// The input of the token `back` places before a row. There must be such a token.
static const float *history_find(const cpu_job *j, int row, int back) {
    const struct row_place place = j->cpu->rows[row];
    const step_span *span = &j->cpu->step->spans[place.span];
    if (place.position - back >= span->position) return job_row(j, j->op->in[0], row - back);
    return history_stored(j, place.span, span->restore, place.position - back);
}

// Copies some columns of the `n` positions before row `end` of a span to one of the rings.
static void history_keep(const cpu_job *j, int span, int first_row, int end, int n,
                         bool to_checkpoint, slice columns) {
    const int start = j->cpu->step->spans[span].position;
    for (int position = max_int(start + end - n, 0); position < start + end; position++) {
        const int at = position - start;
        const float *from =
            at < 0 ? history_find(j, first_row, -at) : job_row(j, j->op->in[0], first_row + at);
        float *to = history_stored(j, span, to_checkpoint, position);
        if (to != from)
            memcpy(to + columns.first, from + columns.first, (size_t)columns.width * sizeof *to);
    }
}

// Each thread takes a share of the columns.
void cpu_remember(const cpu_job *j) {
    const step *s = j->cpu->step;
    const int depth = j->op->history.depth, n_groups = j->op->in[0].width / GROUP;
    const int first = pool_share(j->thread, j->thread->index, n_groups) * GROUP;
    const int end = pool_share(j->thread, j->thread->index + 1, n_groups) * GROUP;
    const slice columns = {.first = first, .width = end - first};
    for (int i = 0, row = 0; i < s->n_spans && first < end; row += s->spans[i++].n_rows) {
        const step_span *span = &s->spans[i];
        if (span->checkpoint >= 0) history_keep(j, i, row, span->checkpoint, depth, true, columns);
        history_keep(j, i, row, span->n_rows, depth + span->n_tentative, false, columns);
    }
}

// ---- Short convolutions

enum { CONV_RUN = 256 }; // the most channels at a time

// A row's dynamic tap of one head for the token `back` places before, or 0.
static float conv_dynamic_tap(const cpu_job *j, int row, int head, int back) {
    const short_conv *c = j->op->conv;
    const int n_heads = j->op->in[1].width / c->n_taps;
    const int index = c->is_within_span ? back * n_heads + head : head * c->n_taps + back;
    return c->dynamic ? job_row(j, j->op->in[1], row)[index] : 0;
}

// The weights of the token `back` places before.
static const float *conv_tap(const cpu_job *j, int back) {
    const short_conv *c = j->op->conv;
    if (!c->is_stacked) return job_vector(j, j->op->vectors[back]);
    return job_vector(j, c->taps[0]) + (size_t)(c->n_taps - 1 - back) * (size_t)c->taps[0]->n_out;
}

void cpu_short_conv(const cpu_job *j, int row) {
    const op *o = j->op;
    const short_conv *c = o->conv;
    const struct row_place place = j->cpu->rows[row];
    const int start = c->is_within_span ? j->cpu->step->spans[place.span].position : 0;
    const int n_taps = min_int((place.position - start) / c->dilation + 1, c->n_taps);
    const int width = o->in[0].width, head_size = width / max_int(o->in[1].width / c->n_taps, 1);
    const float *inputs[CONV_MAX_TAPS];
    for (int i = 0; i < n_taps; i++) inputs[i] = history_find(j, row, i * c->dilation);
    for (int at = 0, n; at < width; at += n) {
        float sums[CONV_RUN], *out = job_row(j, o->out[0], row) + at;
        n = min_int(head_size - at % head_size, CONV_RUN);
        memset(sums, 0, (size_t)n * sizeof *sums);
        for (int i = 0; i < n_taps; i++) {
            const float extra =
                conv_dynamic_tap(j, row, at / head_size, i) + (i == 0 && c->adds_input ? 1.0F : 0);
            j->kernels->multiply_add(sums, conv_tap(j, i) + at, inputs[i] + at, n);
            if (extra != 0) j->kernels->blend(sums, 1, inputs[i] + at, extra, n);
        }
        j->kernels->scale(sums, sums, c->scale, NULL, n);
        if (c->has_silu) j->kernels->gate(sums, sums, sums, false, n);
        if (o->adds)
            j->kernels->blend(out, 1, sums, 1, n);
        else
            memcpy(out, sums, (size_t)n * sizeof *out);
    }
}

// ---- Pooling

// One token's part in a pooled key.
typedef struct pooled_token {
    const float *key, *gate, *bias;
} pooled_token;

static pooled_token pool_find(const cpu_job *j, int row, int back) {
    const attention *a = j->op->attention;
    const pooling *p = &a->pooling;
    const size_t width = (size_t)a->k->n_out;
    const size_t half = p->overlaps && back < p->ratio ? (size_t)a->head_dim : 0;
    const size_t place = (size_t)(p->ratio - 1 - back % p->ratio); // within its run
    const float *key = history_find(j, row, back) + half;
    if (!p->gate) return (pooled_token){.key = key};
    return (pooled_token){key, key + width, job_vector(j, p->gate_bias) + place * width + half};
}

// Writes a token's gates, with their bias, to `scores`.
static void pool_score(const cpu_job *j, pooled_token t, float *scores) {
    j->kernels->combine(scores, (const float *[]){t.gate, t.bias}, (const float[]){1, 1}, 2,
                        j->op->attention->head_dim);
}

static void pool_keep_larger(float *restrict tops, const float *restrict scores, int n_groups) {
    for (int i = 0; i < n_groups * GROUP; i++) tops[i] = scores[i] > tops[i] ? scores[i] : tops[i];
}

void cpu_pool(const cpu_job *j, int row) {
    const pooling *p = &j->op->attention->pooling;
    const int n = j->op->attention->head_dim, n_before = j->cpu->rows[row].position + 1;
    const int n_tokens = min_int(pooling_tokens(p), n_before);
    float *out = memset(job_row(j, j->op->out[0], row), 0, (size_t)n * sizeof *out);
    if (n_before % p->ratio) return;
    if (!p->gate) {
        for (int back = 0; back < n_tokens; back++)
            j->kernels->blend(out, 1, pool_find(j, row, back).key, 1 / (float)n_tokens, n);
        return;
    }
    float *weights = j->ws->scores, *tops = weights + n, *totals = tops + n;
    for (int back = 0; back < n_tokens; back++) {
        pool_score(j, pool_find(j, row, back), back == 0 ? tops : weights);
        if (back > 0) pool_keep_larger(tops, weights, n / GROUP);
    }
    memset(totals, 0, (size_t)n * sizeof *totals);
    for (int back = 0; back < n_tokens; back++) {
        pooled_token t = pool_find(j, row, back);
        pool_score(j, t, weights);
        j->kernels->blend(weights, 1, tops, -1, n);
        j->kernels->exponentiate(weights, n);
        if (p->norm) {
            t.key = memcpy(j->ws->head, t.key, (size_t)n * sizeof *out);
            cpu_layer_norm(j, j->ws->head, p->norm, p->norm_bias);
        }
        j->kernels->multiply_add(out, weights, t.key, n);
        j->kernels->blend(totals, 1, weights, 1, n);
    }
    for (int i = 0; i < n; i++) out[i] /= totals[i];
}
