// delta_net.c: the gated delta net, token by token and in place, for prefill as for decode.
// A block's state is its value heads' matrices, then the convolution's history of each q, k and v
// head. The checkpoint is a second copy of all that.
#include "cpu/context.h"

enum { DELTA_RUN = 32, DELTA_AHEAD = 4 }; // rows that a slice takes at a time; rows to prefetch

static int delta_heads(const delta_net *d) { return 2 * d->n_key_heads + d->n_value_heads; }

static size_t delta_matrix_floats(const delta_net *d) {
    return (size_t)d->n_value_heads * (size_t)d->head_size * (size_t)d->head_size;
}

static size_t delta_state_floats(const delta_net *d) {
    return delta_matrix_floats(d) + (size_t)delta_heads(d) * (CONV_TAPS - 1) * (size_t)d->head_size;
}

uint64_t cpu_recurrent_bytes(const delta_net *d) {
    return 2 * (uint64_t)delta_state_floats(d) * sizeof(float);
}

// Starts, restores or checkpoints a part of the state, if that is due before row `at` of the span.
static void delta_before_row(const delta_net *d, const step_span *span, int at, float *part,
                             size_t n_floats) {
    float *checkpoint = part + delta_state_floats(d);
    if (at == 0 && span->position == 0)
        memset(part, 0, n_floats * sizeof *part);
    else if (at == 0 && span->restore)
        memcpy(part, checkpoint, n_floats * sizeof *part);
    if (at == span->checkpoint) memcpy(checkpoint, part, n_floats * sizeof *part);
}

static int delta_first_row(const cpu_job *j, int span) {
    int row = 0;
    for (int i = 0; i < span; i++) row += j->cpu->step->spans[i].n_rows;
    return row;
}

static void delta_set_rates(const cpu_job *j, const delta_net *d, int row, int head) {
    float *beta = job_row(j, j->op->in[3], row) + head,
          *alpha = job_row(j, j->op->in[4], row) + head;
    float x = *alpha + job_vector(j, d->alpha_bias)[head];
    float softplus = x > 20 ? x : (float)log1p((double)exponential(x));
    *beta = times_sigmoid(1, *beta);
    *alpha = exponential(job_vector(j, d->decay_rate)[head] * softplus);
}

// Threads share the rates by cache lines.
static void delta_share_rates(const cpu_job *j, const delta_net *d) {
    const int line = CACHE_LINE / sizeof(float), per_row = divide_up(d->n_value_heads, line);
    int end = pool_share(j->thread, j->thread->index + 1, j->n_rows * per_row);
    for (int i = pool_share(j->thread, j->thread->index, j->n_rows * per_row); i < end; i++) {
        int first = i % per_row * line;
        for (int head = first; head < min_int(first + line, d->n_value_heads); head++)
            delta_set_rates(j, d, i / per_row, head);
    }
}

// `head` counts the q heads, then the k heads, then the v heads.
static void delta_convolve_head(const cpu_job *j, const delta_net *d, int span_index, int head) {
    const step_span *span = &j->cpu->step->spans[span_index];
    int n = d->head_size, first = delta_first_row(j, span_index);
    size_t column = (size_t)head * (size_t)n, history_floats = (size_t)(CONV_TAPS - 1) * (size_t)n;
    float *history =
        (float *)job_state(j, span_index) + delta_matrix_floats(d) + (size_t)head * history_floats;
    const float *taps[CONV_TAPS];
    for (int i = 0; i < CONV_TAPS; i++) taps[i] = job_vector(j, d->taps[i]) + column;
    float length = head < d->n_key_heads ? 1 / sqrtf((float)n) : 1;
    for (int at = 0; at < span->n_rows; at++) {
        float *x = job_row(j, j->op->in[0], first + at) + column;
        if (at + DELTA_AHEAD < span->n_rows)
            prefetch_floats(job_row(j, j->op->in[0], first + at + DELTA_AHEAD) + column, n);
        delta_before_row(d, span, at, history, history_floats);
        j->kernels->convolve(x, history, taps, n);
        if (head < 2 * d->n_key_heads)
            j->kernels->scale(x, x, length / sqrtf(j->kernels->sum_squares(x, n) + 1e-6F), NULL, n);
    }
}

void cpu_convolve(const cpu_job *j) {
    const delta_net *d = &j->op->block->delta_net;
    delta_share_rates(j, d);
    for (int task; (task = pool_next(j->thread, j->cpu->step->n_spans * delta_heads(d))) >= 0;)
        delta_convolve_head(j, d, task / delta_heads(d), task % delta_heads(d));
}

// Advances one slice, counted across the heads, over rows [from, to) of a span.
static void delta_advance(const cpu_job *j, const delta_net *d, int span_index, int index, int from,
                          int to) {
    const step_span *span = &j->cpu->step->spans[span_index];
    const slice *in = j->op->in;
    int n = d->head_size, head = index * STATE_SLICE / n, first = delta_first_row(j, span_index);
    int key_head = d->tiled ? head % d->n_key_heads : head / (d->n_value_heads / d->n_key_heads);
    size_t keys = (size_t)key_head * (size_t)n, values = (size_t)index * STATE_SLICE;
    float *state = (float *)job_state(j, span_index) + values * (size_t)n;
    for (int at = from; at < to; at++) {
        int row = first + at, ahead = row + DELTA_AHEAD;
        if (at + DELTA_AHEAD < span->n_rows) {
            prefetch_floats(job_row(j, in[0], ahead) + keys, n);
            prefetch_floats(job_row(j, in[1], ahead) + keys, n);
            prefetch_floats(job_row(j, in[2], ahead) + values, STATE_SLICE);
            prefetch_floats(job_row(j, in[3], ahead) + head, 1);
            prefetch_floats(job_row(j, in[4], ahead) + head, 1);
        }
        delta_before_row(d, span, at, state, (size_t)n * STATE_SLICE);
        j->kernels->recur(&(delta_rule){
            .state = state,
            .q = job_row(j, in[0], row) + keys,
            .k = job_row(j, in[1], row) + keys,
            .v = job_row(j, in[2], row) + values,
            .beta = job_row(j, in[3], row)[head],
            .decay = job_row(j, in[4], row)[head],
            .size = n,
            .out = job_row(j, j->op->out[0], row) + values,
        });
    }
}

// A task is a whole head, whose slices share their q and k, unless that would leave threads idle.
void cpu_recur(const cpu_job *j) {
    const delta_net *d = &j->op->block->delta_net;
    const step *s = j->cpu->step;
    int per_head = d->head_size / STATE_SLICE;
    int per_task = d->n_value_heads >= 4 * j->thread->n_threads ? per_head : 1;
    int per_span = d->n_value_heads * per_head / per_task;
    for (int task; (task = pool_next(j->thread, s->n_spans * per_span)) >= 0;) {
        int span = task / per_span, first = task % per_span * per_task,
            n_rows = s->spans[span].n_rows;
        for (int from = 0; from < n_rows; from += DELTA_RUN)
            for (int i = first; i < first + per_task; i++)
                delta_advance(j, d, span, i, from, min_int(from + DELTA_RUN, n_rows));
    }
}
