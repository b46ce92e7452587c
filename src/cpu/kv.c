// kv.c: OP_ROPE_STORE. It applies the QK norms and RoPE, and fills the KV cache.
#include "cpu/kv.h"

uint64_t cpu_kv_bytes(const attention *a, int n_ctx, int n_batch) {
    int n_chunks = min_int(divide_up(n_ctx, KV_CHUNK), kv_ring_chunks(a, n_batch));
    return (uint64_t)n_chunks * (uint64_t)a->n_kv_heads * kv_chunk_bytes(a);
}

// ---- One head

typedef float kv_four __attribute__((vector_size(16), aligned(4), may_alias));

// The sums come before any product, so no compiler can fuse the two.
void kv_rotate(float *x, int n, int length) {
    if (length == 0) return;
    kv_four *v = (kv_four *)x;
    for (int apart = 1; apart < length / 4; apart *= 2)
        for (int first = 0; first < n / 4; first += 2 * apart)
            for (int i = first; i < first + apart; i++) {
                kv_four sum = v[i] + v[i + apart];
                v[i + apart] = v[i] - v[i + apart];
                v[i] = sum;
            }
    float scale = 1 / sqrtf((float)length);
    for (int i = 0; i < n / 4; i++) {
        kv_four a = v[i],
                b = (kv_four){a[0], a[0], a[2], a[2]} + (kv_four){a[1], -a[1], a[3], -a[3]};
        v[i] = ((kv_four){b[0], b[1], b[0], b[1]} + (kv_four){b[2], b[3], -b[2], -b[3]}) * scale;
    }
}

// A row's cosines and sines for one of the network's two RoPEs.
static float *kv_rope_table(const cpu_job *j, const rope *r, int row) {
    const rope *ropes = j->cpu->net->ropes;
    size_t before = r == ropes ? 0 : (size_t)ropes[0].n_pairs;
    return j->cpu->rotations +
           2 * ((size_t)row * (size_t)(ropes[0].n_pairs + ropes[1].n_pairs) + before);
}

void cpu_set_rotations(const cpu_job *j) {
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        for (const rope *r = j->cpu->net->ropes; r < j->cpu->net->ropes + 2; r++) {
            float *to = kv_rope_table(j, r, row);
            for (int i = 0; i < r->n_pairs; i++) {
                double angle = j->cpu->rows[row].position * r->frequencies[i];
                *to++ = (float)(r->magnitude * cos(angle));
                *to++ = (float)(r->magnitude * sin(angle));
            }
        }
    }
}

// Applies RoPE, and then the Hadamard transform of a quantized cache. Products of floats are exact
// as doubles, so it makes no difference whether the compiler fuses them.
static void kv_apply_rope(const cpu_job *j, float *head, int row) {
    const attention *a = j->op->attention;
    const rope *r = a->rope;
    const float *turn = kv_rope_table(j, r, row);
    float *x = head + (attention_is_latent(a) ? a->value_head_dim : 0);
    int stride = r->adjacent ? 2 : 1, apart = r->adjacent ? 1 : r->n_pairs;
    for (int i = 0; i < r->n_pairs * stride; i += stride, turn += 2) {
        double first = x[i], second = x[i + apart];
        x[i] = (float)(first * turn[0] - second * turn[1]);
        x[i + apart] = (float)(first * turn[1] + second * turn[0]);
    }
    kv_rotate(head, a->head_dim, attention_rotation(a, false));
}

static void kv_layer_norm(const cpu_job *j, float *x, const attention *a) {
    const float *weights = job_vector(j, a->k_norm), *bias = job_vector(j, a->k_norm_bias);
    float sum = 0, n = (float)a->head_dim;
    for (int i = 0; i < a->head_dim; i++) sum += x[i];
    for (int i = 0; i < a->head_dim; i++) x[i] -= sum / n;
    float factor = 1 / sqrtf(j->kernels->sum_squares(x, a->head_dim) / n + 1e-6F);
    for (int i = 0; i < a->head_dim; i++) x[i] = fused(x[i] * factor, weights[i], bias[i]);
}

// Copies head `index` of a slice to `to`, and returns the end of the copy.
static float *kv_take_head(const cpu_job *j, float *to, slice s, int row, int index, int n_heads) {
    size_t n = (size_t)(s.width / n_heads);
    memcpy(to, job_row(j, s, row) + (size_t)index * n, n * sizeof *to);
    return to + n;
}

static void kv_prepare_query(const cpu_job *j, int row, int index) {
    const attention *a = j->op->attention;
    float *head = j->ws->head;
    float *rest = kv_take_head(j, head, j->op->in[0], row, index, a->n_heads);
    if (attention_is_latent(a)) kv_take_head(j, rest, j->op->in[3], row, index, a->n_heads);
    if (a->q_norm && !a->norms_all_heads) job_rms_norm(j, head, head, a->q_norm);
    kv_apply_rope(j, head, row);
    j->kernels->scale(head, head, a->score_scale, NULL, round_up(a->head_dim, SUM_LANES));
    memcpy(job_row(j, j->op->out[0], row) + (size_t)index * (size_t)a->head_dim, head,
           (size_t)a->head_dim * sizeof *head);
}

// ---- Storing

// Quantizes a group to Q4_0. The value of largest magnitude gets -8, the code that has no opposite.
// The scale is then fitted to the codes by least squares.
static void kv_encode_q4(uint8_t *block, const float *x) {
    float extreme = 0, along = 0;
    int energy = 0;
    for (int i = 0; i < GROUP; i++) // a NaN wins, so that it is not lost
        extreme = fabsf(x[i]) <= fabsf(extreme) || isnan(extreme) ? extreme : x[i];
    float factor = fabsf(extreme) > 1e-30F ? -8 / extreme : 0;
    memset(block + 2, 0, GROUP / 2);
    for (int i = 0; i < GROUP; i++) {
        int code = min_int((int8_t)float_to_bits(fused(x[i], factor, ROUNDER)), 7);
        block[2 + i % 16] |= (uint8_t)(((code + 8) & 15) << i / 16 * 4); // a NaN has any code
        along = fused(x[i], (float)code, along);
        energy += code * code;
    }
    memcpy(block, &(uint16_t){half_from_float(along / (float)max_int(energy, 1))}, 2);
}

// Encodes `n` values in a KV cache format, laid out as a row of a GGUF file is.
static void kv_encode(const cpu_job *j, uint8_t *to, const format *f, const float *x, int n) {
    for (int i = 0; i < n; i += f->block_weights, to += f->block_bytes) {
        activation_group g;
        if (f->id == FORMAT_F16) {
            memcpy(to, &(uint16_t){half_from_float(x[i])}, 2);
        } else if (f->id == FORMAT_Q8_0) {
            j->kernels->quantize(&g, x + i, 1, 0);
            memcpy(to, &(uint16_t){half_from_float(g.scale)}, 2);
            memcpy(to + 2, g.values, GROUP);
        } else {
            kv_encode_q4(to, x + i);
        }
    }
}

// Encodes a key into one row of a panel. A block of any of the three formats is a 16-bit field and
// then 32-bit words.
static void kv_insert_key(const cpu_job *j, uint8_t *panel, size_t row, const float *key) {
    const attention *a = j->op->attention;
    const format *f = a->key_format;
    for (int i = 0; i < a->head_dim;
         i += f->block_weights, panel += (size_t)f->block_bytes * PANEL_ROWS) {
        uint8_t block[2 + GROUP];
        kv_encode(j, block, f, key + i, 1);
        memcpy(panel + 2 * row, block, 2);
        for (size_t at = 2; at < (size_t)f->block_bytes; at += 4)
            memcpy(panel + at * PANEL_ROWS + 4 * row, block + at, 4);
    }
}

// Stores ws->head in an int16 cache.
static void kv_insert_int16(const cpu_job *j, uint8_t *chunk, size_t at, kv_side side, int n) {
    j->kernels->to_halves(j->ws->halves, j->ws->head, round_up(n, SUM_LANES));
    kv_int16_store(j, chunk, at, side);
}

static void kv_store(const cpu_job *j, int row, int kv_head) {
    const attention *a = j->op->attention;
    struct row_place place = j->cpu->rows[row];
    size_t at = (size_t)place.position % KV_CHUNK;
    uint8_t *chunk = kv_chunk(j, place.span, place.position / KV_CHUNK, kv_head);
    float *head = j->ws->head;
    kv_take_head(j, head, j->op->in[1], row, kv_head, a->n_kv_heads);
    if (a->k_norm_bias)
        kv_layer_norm(j, head, a);
    else if (a->k_norm && !a->norms_all_heads)
        job_rms_norm(j, head, head, a->k_norm);
    kv_apply_rope(j, head, row);
    if (attention_is_latent(a))
        kv_encode(j, chunk + at * kv_key_bytes(a), a->key_format, head, a->head_dim);
    else if (kv_is_int16(j))
        kv_insert_int16(j, chunk, at, KV_KEY, a->head_dim);
    else
        kv_insert_key(j, chunk + at / PANEL_ROWS * PANEL_ROWS * kv_key_bytes(a), at % PANEL_ROWS,
                      head);
    if (!j->op->in[2].width) return;

    kv_take_head(j, head, j->op->in[2], row, kv_head, a->n_kv_heads);
    if (a->norms_values) {
        float mean = j->kernels->sum_squares(head, a->value_head_dim) / (float)a->value_head_dim;
        j->kernels->scale(head, head, 1 / sqrtf(mean + j->cpu->net->norm_epsilon), NULL,
                          round_up(a->value_head_dim, SUM_LANES));
    }
    if (kv_is_int16(j)) {
        kv_insert_int16(j, chunk, at, KV_VALUE, a->value_head_dim);
        return;
    }
    kv_rotate(head, a->value_head_dim, attention_rotation(a, true));
    uint8_t *column = chunk + KV_CHUNK * kv_key_bytes(a) + at * kv_column_bytes(a);
    for (int i = 0; i < a->value_head_dim; i += PANEL_ROWS, column += KV_CHUNK * kv_column_bytes(a))
        kv_encode(j, column, a->value_format, head + i, min_int(a->value_head_dim - i, PANEL_ROWS));
}

// A task is one head over PANEL_ROWS rows, since neighbouring keys share cache lines. Each KV head,
// which takes longer, is followed by its query heads, so that the long tasks are spread out.
void cpu_rope_store(const cpu_job *j) {
    const attention *a = j->op->attention;
    const int group = a->n_heads / a->n_kv_heads;
    const int per_kv_head = 1 + group, per_run = a->n_kv_heads * per_kv_head;
    for_each_task (task, j->thread, divide_up(j->n_rows, PANEL_ROWS) * per_run) {
        const int first = task / per_run * PANEL_ROWS, end = min_int(first + PANEL_ROWS, j->n_rows);
        const int kv_head = task % per_run / per_kv_head;
        const int query = task % per_kv_head - 1; // -1: the KV head itself
        for (int row = first; row < end; row++) {
            if (query < 0)
                kv_store(j, row, kv_head);
            else
                kv_prepare_query(j, row, kv_head * group + query);
        }
    }
}
