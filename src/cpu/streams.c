// streams.c: the ops of a connection, which write and read the streams of one row.
// plan_connection.c has their equations.
#include "cpu/context.h"

enum { STREAM_RUN = 256 }; // the most columns at a time

// Stream `index` of a slice, or of a vector that has a part for each.
static float *stream_of(const cpu_job *j, slice s, int row, int index) {
    return job_row(j, s, row) + (size_t)index * (size_t)j->cpu->net->n_embd;
}

static const float *stream_weights(const cpu_job *j, int vector, int index) {
    return job_vector(j, j->op->vectors[vector]) + (size_t)index * (size_t)j->cpu->net->n_embd;
}

static float stream_norm_factor(const cpu_job *j, const float *x) {
    return job_norm_factor(j, x, j->cpu->net->n_embd, j->cpu->net->norm_epsilon);
}

// ---- Hyper-connections

// Each stream becomes a sum of the result and all the streams, so those are copied first.
static void streams_mix(const cpu_job *j, int row, const float *y, const float *coefficients) {
    const int n_embd = j->cpu->net->n_embd;
    float old[N_STREAMS][STREAM_RUN], weights[N_STREAMS][1 + N_STREAMS];
    const float *rows[1 + N_STREAMS];
    for (int i = 0; i < N_STREAMS; i++) {
        rows[1 + i] = old[i];
        for (int k = 0; k <= N_STREAMS; k++) weights[i][k] = coefficients[k * N_STREAMS + i];
    }
    for (int at = 0; at < n_embd; at += STREAM_RUN) {
        const int n = min_int(n_embd - at, STREAM_RUN);
        rows[0] = y + at;
        for (int i = 0; i < N_STREAMS; i++)
            memcpy(old[i], stream_of(j, j->op->out[0], row, i) + at, (size_t)n * sizeof(float));
        for (int i = 0; i < N_STREAMS; i++)
            j->kernels->combine(stream_of(j, j->op->out[0], row, i) + at, rows, weights[i],
                                1 + N_STREAMS, n);
    }
}

void cpu_update_streams(const cpu_job *j, int row) {
    const op *o = j->op;
    const int n = j->cpu->net->n_embd;
    const float *y = job_row(j, o->in[0], row), *coefficients = job_row(j, o->in[1], row);
    if (o->in[1].width > N_STREAMS) streams_mix(j, row, y, coefficients);
    for (int i = 0; i < N_STREAMS; i++) {
        float *stream = stream_of(j, o->out[0], row, i);
        if (o->in[1].width == N_STREAMS) j->kernels->blend(stream, 1, y, coefficients[i], n);
        if (o->in[0].width && !o->in[1].width) memcpy(stream, y, (size_t)n * sizeof *y);
        if (o->out[1].width)
            j->kernels->scale(stream_of(j, o->out[1], row, i), stream,
                              stream_norm_factor(j, stream) / N_STREAMS, stream_weights(j, 0, i),
                              n);
    }
}

void cpu_gate_streams(const cpu_job *j, int row) {
    const op *o = j->op;
    const int n_embd = j->cpu->net->n_embd;
    for (int i = 0; i < N_STREAMS; i++) {
        const float *normed = stream_of(j, o->in[0], row, i),
                    *gates = stream_of(j, o->in[1], row, i);
        for (int at = 0; at < n_embd; at += STREAM_RUN) {
            const int n = min_int(n_embd - at, STREAM_RUN);
            float gated[STREAM_RUN], *x = job_row(j, o->out[0], row) + at;
            j->kernels->gate(i == 0 ? x : gated, normed + at, gates + at, false, n);
            if (i > 0) j->kernels->blend(x, 1, gated, 1, n);
        }
        if (o->out[1].width)
            job_row(j, o->out[1], row)[i] = times_sigmoid(2, job_row(j, o->in[2], row)[i]);
    }
}

// Divides each row of a matrix by its sum plus epsilon. With the strides swapped, each column.
static void sinkhorn_divide(float *matrix, size_t row_stride, size_t column_stride, float epsilon) {
    for (size_t row = 0; row < N_STREAMS; row++, matrix += row_stride) {
        float sum = epsilon;
        for (size_t i = 0; i < N_STREAMS; i++) sum += matrix[i * column_stride];
        for (size_t i = 0; i < N_STREAMS; i++) matrix[i * column_stride] /= sum;
    }
}

// Turns scores into a matrix whose rows and columns each sum to about 1, in place.
static void sinkhorn(const residual_connection *c, float *mix) {
    for (size_t row = 0; row < N_STREAMS; row++) {
        float *x = mix + row * N_STREAMS, top = x[0], sum = 0;
        for (int i = 1; i < N_STREAMS; i++) top = fmaxf(top, x[i]);
        for (int i = 0; i < N_STREAMS; i++) {
            x[i] = exponential(x[i] - top);
            sum += x[i];
        }
        for (int i = 0; i < N_STREAMS; i++) x[i] = x[i] / sum + c->epsilon;
    }
    for (int i = 0; i < c->n_iterations; i++) {
        if (i > 0) sinkhorn_divide(mix, N_STREAMS, 1, c->epsilon);
        sinkhorn_divide(mix, 1, N_STREAMS, c->epsilon);
    }
}

// Turns the mixer's product into the streams' weights, and any coefficients.
static void streams_find_weights(const cpu_job *j, int row, float weights[N_STREAMS]) {
    const op *o = j->op;
    const residual_connection *c = &o->block->connection;
    const float *z = job_row(j, o->in[1], row), *bias = job_vector(j, c->bias);
    const float factor =
        job_norm_factor(j, job_row(j, o->in[0], row), o->in[0].width, j->cpu->net->norm_epsilon);
    float *coefficients = job_row(j, o->out[1], row);
    for (int i = 0; i < o->in[1].width; i++) {
        const int part = min_int(i / N_STREAMS, 2);
        const float score = fused(z[i] * factor, job_vector(j, c->scales)[part], bias[i]);
        if (part == 0)
            weights[i] = times_sigmoid(1, score) + c->epsilon;
        else
            coefficients[i - N_STREAMS] = part == 1 ? times_sigmoid(2, score) : score;
    }
    if (o->out[1].width) sinkhorn(c, coefficients + N_STREAMS);
}

void cpu_weigh_streams(const cpu_job *j, int row) {
    const float *streams[N_STREAMS];
    float weights[N_STREAMS];
    for (int i = 0; i < N_STREAMS; i++) {
        streams[i] = stream_of(j, j->op->in[0], row, i);
        weights[i] = 1.0F / N_STREAMS;
    }
    if (j->op->in[1].width) streams_find_weights(j, row, weights);
    j->kernels->combine(job_row(j, j->op->out[0], row), streams, weights, N_STREAMS,
                        j->cpu->net->n_embd);
}

// The vectors are the norms of the keys, of the queries and of the convolution's input.
void cpu_gate_ngrams(const cpu_job *j, int row) {
    const op *o = j->op;
    const int n = j->cpu->net->n_embd;
    const float *value = job_row(j, o->in[1], row);
    for (int i = 0; i < N_STREAMS; i++) {
        const float *key = stream_of(j, o->in[0], row, i);
        float *stream = stream_of(j, o->out[0], row, i), *out = stream_of(j, o->out[1], row, i);
        j->kernels->scale(out, key, stream_norm_factor(j, key), stream_weights(j, 0, i), n);
        j->kernels->scale(out, out, stream_norm_factor(j, stream), stream_weights(j, 1, i), n);
        const float score = j->kernels->dot(out, stream, n) / sqrtf((float)n);
        const float root =
            score == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(score), OP_EPSILON)), score);
        j->kernels->scale(out, value, times_sigmoid(1, root), NULL, n);
        j->kernels->blend(stream, 1, out, 1, n);
        j->kernels->scale(out, out, stream_norm_factor(j, out), stream_weights(j, 2, i), n);
    }
}

// ---- Attention over depth

_Static_assert((int)DEPTH_MAX_STREAMS == (int)SUM_LANES, "the softmax kernel takes them all");

void cpu_depth_mix(const cpu_job *j, int row) {
    const op *o = j->op;
    const int n = j->cpu->net->n_embd, n_streams = o->in[0].width / n;
    const float *streams[DEPTH_MAX_STREAMS];
    float factors[DEPTH_MAX_STREAMS], weights[DEPTH_MAX_STREAMS], top;
    for (int i = 0; i < DEPTH_MAX_STREAMS; i++) weights[i] = -INFINITY;
    for (int i = 0; i < n_streams; i++) {
        streams[i] = stream_of(j, o->in[0], row, i);
        factors[i] = job_norm_factor(j, streams[i], n, OP_EPSILON);
        weights[i] =
            j->kernels->dot(stream_weights(j, 0, 0), streams[i], n) * factors[i] / sqrtf((float)n);
    }
    const float sum = j->kernels->softmax(weights, DEPTH_MAX_STREAMS, &top);
    for (int i = 0; i < n_streams; i++) weights[i] *= factors[i] / sum;
    float *out = job_row(j, o->out[0], row);
    j->kernels->combine(out, streams, weights, n_streams, n);
    if (o->out[1].width)
        j->kernels->scale(job_row(j, o->out[1], row), out, stream_norm_factor(j, out), NULL, n);
}

// The two gates are overwritten.
void cpu_gate_message(const cpu_job *j, int row) {
    const op *o = j->op;
    const int n = j->cpu->net->n_embd;
    float *x = job_row(j, o->out[0], row);
    float *forget = job_row(j, o->in[2], row), *gain = job_row(j, o->in[3], row);
    cpu_softcap(j, forget, 1, n);
    cpu_softcap(j, gain, 1, n);
    j->kernels->scale(forget, forget, -1, NULL, n);
    j->kernels->multiply_add(x, forget, x, n);
    j->kernels->multiply_add(x, gain, job_row(j, o->in[1], row), n);
}
