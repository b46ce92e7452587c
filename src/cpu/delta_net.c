// delta_net.c: the gated delta net, run token by token and in place, for prefill as for decode.
//
// A session's memory for a block is the state, its checkpoint, and the replay log. The log holds
// what is needed to apply tentative rows (see step_span) to the state later: first each row's
// inputs to the convolution, and then an entry for each slice of the state and each row.
#include "cpu/context.h"

enum {
    DELTA_RUN = 32,  // rows that one slice of the state advances by before the next slice does
    DELTA_AHEAD = 4, // rows to prefetch
};

// The offsets, in floats, of the fields of an entry in the replay log. Any decays follow the key.
enum {
    REPLAY_VALUES,
    REPLAY_BETA = STATE_SLICE,
    REPLAY_DECAY,
    REPLAY_KEY = STATE_SLICE + SUM_LANES
};

static size_t delta_input_floats(const delta_net *d) {
    return (size_t)delta_net_heads(d) * (size_t)d->head_size;
}
static size_t replay_log_entry_floats(const delta_net *d) {
    return REPLAY_KEY + (delta_net_decays_by_channel(d) ? 2 : 1) * (size_t)d->head_size;
}

uint64_t cpu_replay_log_bytes(const op *o, int n_tentative) {
    const delta_net *d = &o->block->delta_net;
    uint64_t n_slices = (uint64_t)(d->n_value_heads * d->head_size / STATE_SLICE);
    uint64_t row = delta_input_floats(d) + n_slices * replay_log_entry_floats(d);
    return (uint64_t)n_tentative * row * sizeof(float);
}

static float *replay_log_inputs(const cpu_job *j, const delta_net *d, int span, int at) {
    return (float *)job_state(j, span, d->state_slot) + 2 * delta_net_floats(d) +
           (size_t)at * delta_input_floats(d);
}

static float *replay_log_entry(const cpu_job *j, const delta_net *d, int span, int index, int at) {
    int n_entries = j->cpu->net->draft_inputs.n_tentative;
    return replay_log_inputs(j, d, span, n_entries) +
           (size_t)(index * n_entries + at) * replay_log_entry_floats(d);
}

// Zeroes, restores or checkpoints a part of the state, if that is due before row `at` of the span.
// Returns the memory that the row should advance: the part itself or, for a tentative row, a copy.
static float *delta_before_row(const cpu_job *j, const step_span *span, int at, float *part,
                               size_t n_floats) {
    const delta_net *d = &j->op->block->delta_net;
    int n_kept = span->n_rows - span->n_tentative;
    float *checkpoint = part + delta_net_floats(d);
    if (at == 0 && span->position == 0)
        memset(part, 0, n_floats * sizeof *part);
    else if (at == 0 && span->restore)
        memcpy(part, checkpoint, n_floats * sizeof *part);
    if (at == span->checkpoint) memcpy(checkpoint, part, n_floats * sizeof *part);
    if (at == n_kept) memcpy(j->ws->tentative, part, n_floats * sizeof *part);
    return at < n_kept ? part : j->ws->tentative;
}

static int delta_first_row(const cpu_job *j, int span) {
    int row = 0;
    for (int i = 0; i < span; i++) row += j->cpu->step->spans[i].n_rows;
    return row;
}

// Turns a head's alphas into the decays of its key channels, in place.
static void delta_set_decays(const cpu_job *j, const delta_net *d, float *alphas, int head) {
    const int n = d->head_size;
    const float *bias = job_vector(j, d->alpha_bias) + (size_t)head * (size_t)n;
    j->kernels->blend(alphas, 1, bias, 1, n);
    j->kernels->scale(alphas, alphas, -job_vector(j, d->decay_rate)[head], NULL, n);
    cpu_sigmoid(j, alphas, d->least_log_decay, n);
    j->kernels->exponentiate(alphas, n);
}

// In place: beta = sigmoid(beta), and alpha = the decay.
static void delta_set_rates(const cpu_job *j, const delta_net *d, int row, int head) {
    float *beta = job_row(j, j->op->in[3], row) + head, *alphas = job_row(j, j->op->in[4], row);
    *beta = times_sigmoid(1, *beta);
    if (delta_net_decays_by_channel(d))
        delta_set_decays(j, d, alphas + (size_t)head * (size_t)d->head_size, head);
    else
        alphas[head] = exponential(job_vector(j, d->decay_rate)[head] *
                                   softplus(alphas[head] + job_vector(j, d->alpha_bias)[head]));
}

// One tap of the convolution, from channel `column` on.
static const float *delta_find_tap(const cpu_job *j, const delta_net *d, int tap, size_t column) {
    if (d->taps[tap]) return job_vector(j, d->taps[tap]) + column;
    const size_t n = (size_t)d->own_taps[0]->n_out;
    return job_vector(j, d->own_taps[column / n]) + (size_t)tap * n + column % n;
}

// Each thread sets the rates of whole cache lines, so that no two threads write to one line.
static void delta_share_rates(const cpu_job *j, const delta_net *d) {
    const int line = CACHE_LINE / sizeof(float), per_row = divide_up(d->n_value_heads, line);
    int end = pool_share(j->thread, j->thread->index + 1, j->n_rows * per_row);
    for (int i = pool_share(j->thread, j->thread->index, j->n_rows * per_row); i < end; i++) {
        int first = i % per_row * line;
        for (int head = first; head < min_int(first + line, d->n_value_heads); head++)
            delta_set_rates(j, d, i / per_row, head);
    }
}

static void delta_convolve_head(const cpu_job *j, const delta_net *d, int span_index, int head) {
    const step_span *span = &j->cpu->step->spans[span_index];
    int n = d->head_size, first = delta_first_row(j, span_index);
    size_t column = (size_t)head * (size_t)n, history_floats = (size_t)(CONV_TAPS - 1) * (size_t)n;
    float *history = (float *)job_state(j, span_index, d->state_slot) + delta_net_matrix_floats(d) +
                     (size_t)head * history_floats;
    const float *taps[CONV_TAPS];
    for (int i = 0; i < CONV_TAPS; i++) taps[i] = delta_find_tap(j, d, i, column);
    float length =
        head < d->n_key_heads ? 1 / sqrtf((float)n) : 1; // of a q or k head, once normalised
    for (int at = 0; at < span->n_replayed; at++)
        j->kernels->convolve(replay_log_inputs(j, d, span_index, at) + column, history, taps, n);
    for (int at = 0; at < span->n_rows; at++) {
        const int logged = at - (span->n_rows - span->n_tentative); // negative unless tentative
        float *x = job_row(j, j->op->in[0], first + at) + column;
        if (at + DELTA_AHEAD < span->n_rows)
            prefetch_floats(job_row(j, j->op->in[0], first + at + DELTA_AHEAD) + column, n);
        if (logged >= 0)
            memcpy(replay_log_inputs(j, d, span_index, logged) + column, x, (size_t)n * sizeof *x);
        j->kernels->convolve(x, delta_before_row(j, span, at, history, history_floats), taps, n);
        if (head < 2 * d->n_key_heads)
            j->kernels->scale(x, x, length / sqrtf(j->kernels->sum_squares(x, n) + 1e-6F), NULL, n);
    }
}

void cpu_convolve(const cpu_job *j) {
    const delta_net *d = &j->op->block->delta_net;
    delta_share_rates(j, d);
    for_each_task (task, j->thread, j->cpu->step->n_spans * delta_net_heads(d))
        delta_convolve_head(j, d, task / delta_net_heads(d), task % delta_net_heads(d));
}

// The key by which the state is recalled before it decays: k, or k * decays in `scratch`.
static const float *delta_recalled_key(const cpu_job *j, const float *k, const float *decays,
                                       float *scratch) {
    if (!decays) return k;
    j->kernels->scale(scratch, k, 1, decays, j->op->block->delta_net.head_size);
    return scratch;
}

static void replay_log_write(float *entry, const delta_rule *r) {
    memcpy(entry + REPLAY_VALUES, r->v, STATE_SLICE * sizeof *entry);
    memcpy(entry + REPLAY_KEY, r->k, (size_t)r->size * sizeof *entry);
    if (r->decays) memcpy(entry + REPLAY_KEY + r->size, r->decays, (size_t)r->size * sizeof *entry);
    entry[REPLAY_BETA] = r->beta;
    entry[REPLAY_DECAY] = r->decay;
}

// Advances the state with the usual kernel, so the bits are those of a row that was never
// tentative. The output is not wanted, so the key stands in for the query.
static void replay_log_apply(const cpu_job *j, float *state, const float *entry, int size) {
    const bool has_decays = delta_net_decays_by_channel(&j->op->block->delta_net);
    const float *decays = has_decays ? entry + REPLAY_KEY + size : NULL;
    j->kernels->recur(&(delta_rule){
        .state = state,
        .q = entry + REPLAY_KEY,
        .k = entry + REPLAY_KEY,
        .v = entry + REPLAY_VALUES,
        .beta = entry[REPLAY_BETA],
        .decay = entry[REPLAY_DECAY],
        .decays = decays,
        .size = size,
        .recalled_k = delta_recalled_key(j, entry + REPLAY_KEY, decays, j->ws->sums[2]),
        .out = j->ws->sums[0],
        .recalled = j->ws->sums[1]});
}

// The decays of a head's key channels, or NULL if it has one decay.
static const float *delta_find_decays(const cpu_job *j, int row, size_t column) {
    const bool has_decays = delta_net_decays_by_channel(&j->op->block->delta_net);
    return has_decays ? job_row(j, j->op->in[4], row) + column : NULL;
}

// Advances slice `index` of the state, numbered across all heads, over rows [from, to) of a span.
static void delta_advance(const cpu_job *j, const delta_net *d, int span_index, int index, int from,
                          int to) {
    const step_span *span = &j->cpu->step->spans[span_index];
    const slice *in = j->op->in;
    int n = d->head_size, head = index * STATE_SLICE / n, first = delta_first_row(j, span_index);
    int key_head = d->tiled ? head % d->n_key_heads : head / (d->n_value_heads / d->n_key_heads);
    size_t keys = (size_t)key_head * (size_t)n, values = (size_t)index * STATE_SLICE;
    float *state = (float *)job_state(j, span_index, d->state_slot) + values * (size_t)n;
    float recalled[STATE_SLICE];
    if (from == 0)
        for (int at = 0; at < span->n_replayed; at++)
            replay_log_apply(j, state, replay_log_entry(j, d, span_index, index, at), n);
    for (int at = from; at < to; at++) {
        const int row = first + at, ahead = row + DELTA_AHEAD;
        const int logged = at - (span->n_rows - span->n_tentative); // negative unless tentative
        const float *decays = delta_find_decays(j, row, keys);
        if (at + DELTA_AHEAD < span->n_rows) {
            prefetch_floats(job_row(j, in[0], ahead) + keys, n);
            prefetch_floats(job_row(j, in[1], ahead) + keys, n);
            prefetch_floats(job_row(j, in[2], ahead) + values, STATE_SLICE);
            prefetch_floats(job_row(j, in[3], ahead) + head, 1);
            prefetch_floats(job_row(j, in[4], ahead) + (decays ? keys : (size_t)head),
                            decays ? n : 1);
        }
        delta_rule rule = {
            .state = delta_before_row(j, span, at, state, (size_t)n * STATE_SLICE),
            .q = job_row(j, in[0], row) + keys,
            .k = job_row(j, in[1], row) + keys,
            .v = job_row(j, in[2], row) + values,
            .beta = job_row(j, in[3], row)[head],
            .decay = decays ? 1 : job_row(j, in[4], row)[head],
            .decays = decays,
            .size = n,
            .out = job_row(j, j->op->out[0], row) + values,
            .recalled = recalled,
            .has_recalled = at > from,
        };
        if (at == from) rule.recalled_k = delta_recalled_key(j, rule.k, decays, j->ws->sums[0]);
        if (at + 1 < to)
            rule.next_k = delta_recalled_key(j, job_row(j, in[1], row + 1) + keys,
                                             delta_find_decays(j, row + 1, keys), j->ws->sums[1]);
        if (logged >= 0) replay_log_write(replay_log_entry(j, d, span_index, index, logged), &rule);
        j->kernels->recur(&rule);
    }
}

// A task is a whole head, whose slices share their q and k, unless that would leave threads idle.
void cpu_delta_rule(const cpu_job *j) {
    const delta_net *d = &j->op->block->delta_net;
    const step *s = j->cpu->step;
    int per_head = d->head_size / STATE_SLICE;
    int per_task = d->n_value_heads >= 4 * j->thread->n_threads ? per_head : 1;
    int per_span = d->n_value_heads * per_head / per_task;
    for_each_task (task, j->thread, s->n_spans * per_span) {
        const int span = task / per_span, first = task % per_span * per_task;
        const int n_rows = s->spans[span].n_rows;
        // A thread has one copy for tentative rows, so it must finish one slice at a time.
        const int run = s->spans[span].n_tentative ? n_rows : DELTA_RUN;
        for (int from = 0; from < n_rows; from += run)
            for (int i = first; i < first + per_task; i++)
                delta_advance(j, d, span, i, from, min_int(from + run, n_rows));
    }
}
