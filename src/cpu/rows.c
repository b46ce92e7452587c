// rows.c: the ops that work on one row at a time.
#include "cpu/context.h"

// Rows move in place, and so must move in order. Each thread takes a share of the
// columns.
void cpu_keep_outputs(const cpu_job *j) {
    const step *s = j->cpu->step;
    slice x = j->op->in[0];
    int first = pool_share(j->thread, j->thread->index, divide_up(x.width, GROUP)) * GROUP;
    int last = pool_share(j->thread, j->thread->index + 1, divide_up(x.width, GROUP)) * GROUP;
    for (int i = 0, to = 0, end = 0; i < s->n_spans && first < last; i++) {
        end += s->spans[i].n_rows;
        for (int from = end - s->spans[i].n_outputs; from < end; from++, to++)
            if (from != to)
                memcpy(job_row(j, x, to) + first, job_row(j, x, from) + first,
                       (size_t)(last - first) * sizeof(float));
    }
}

void cpu_norm(const cpu_job *j) {
    const op *o = j->op;
    int n = o->in[0].width;
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        float *to = o->kind == OP_HIDDEN ? j->cpu->step->hidden[row] : job_row(j, o->out[0], row);
        if (!to) continue;
        float *x = job_row(j, o->in[0], row), *normed = o->norm ? j->ws->prepared.floats : x;
        if (o->norm && o->in[1].width)
            job_norm_by(j, normed, x, o->norm, *job_row(j, o->in[1], row));
        else if (o->norm)
            for (int at = 0; at < n; at += o->norm->n_out)
                job_rms_norm(j, normed + at, x + at, o->norm);
        if (o->adds)
            j->kernels->blend(to, 1, normed, 1, round_up(n, SUM_LANES));
        else
            memcpy(to, normed, (size_t)n * sizeof *to);
        if (o->factor)
            j->kernels->scale(to, to, *job_vector(j, o->factor), NULL, round_up(n, SUM_LANES));
    }
}

void cpu_squares(const cpu_job *j) {
    slice x = j->op->in[0];
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++)
        *job_row(j, j->op->out[0], row) = j->kernels->sum_squares(job_row(j, x, row), x.width);
}

void cpu_gate(const cpu_job *j, int row) {
    const op *o = j->op;
    const int n_gates = o->in[1].width, n = round_up(n_gates, SUM_LANES);
    const size_t head_size = (size_t)(o->in[0].width / n_gates);
    const float *x = job_row(j, o->in[0], row);
    float *gates = job_row(j, o->in[1], row), *out = job_row(j, o->out[0], row);
    if (o->gate == GATE_SIGMOID) {
        cpu_sigmoid(j, gates, 1, n);
        for (size_t i = 0; i < (size_t)n_gates; i++)
            j->kernels->combine(out + i * head_size, &(const float *){x + i * head_size}, gates + i,
                                1, (int)head_size);
        return;
    }
    j->kernels->scale(out, x, 1, gates, n);
    if (o->gate != GATE_GELU) return;
    for (int i = 0; i < n; i++) gates[i] = cpu_gelu_argument(gates[i]);
    j->kernels->gate(out, out, gates, false, n);
}

void cpu_each_row(const cpu_job *j, void run(const cpu_job *j, int row)) {
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) run(j, row);
}

// ---- Parts of other ops

enum { ROWS_RUN = 128 }; // values at a time

void cpu_sigmoid(const cpu_job *j, float *x, float top, int n) {
    float tops[ROWS_RUN];
    for (int i = 0; i < ROWS_RUN; i++) tops[i] = top;
    for (int at = 0; at < n; at += ROWS_RUN)
        j->kernels->gate(x + at, tops, x + at, false, min_int(n - at, ROWS_RUN));
}

// cap tanh(x / cap) = 2 cap sigmoid(2 x / cap) - cap
void cpu_softcap(const cpu_job *j, float *x, float cap, int n) {
    float tops[ROWS_RUN];
    for (int i = 0; i < ROWS_RUN; i++) tops[i] = 2 * cap;
    for (int left = n; left > 0; left -= ROWS_RUN, x += ROWS_RUN) {
        const int run = min_int(left, ROWS_RUN);
        j->kernels->scale(x, x, 2 / cap, NULL, run);
        j->kernels->gate(x, tops, x, false, run);
        j->kernels->blend(x, 1, tops, -0.5F, run);
    }
}

void cpu_layer_norm(const cpu_job *j, float *x, const weight *w, const weight *bias) {
    const float *weights = job_vector(j, w), *biases = job_vector(j, bias);
    const int n = w->n_out;
    float sum = 0;
    for (int i = 0; i < n; i++) sum += x[i];
    for (int i = 0; i < n; i++) x[i] -= sum / (float)n;
    const float factor = job_norm_factor(j, x, n, OP_EPSILON);
    for (int i = 0; i < n; i++) x[i] = fused(x[i] * factor, weights[i], biases[i]);
}
