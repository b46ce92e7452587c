// kv.c: OP_ROPE_STORE, which applies the QK norms and RoPE and fills the KV cache, and
// OP_RELATIVE_BIAS, which stands in for RoPE.
#include "cpu/kv.h"

uint64_t cpu_kv_bytes(const attention *a, int n_ctx, int n_batch) {
    int n_chunks =
        min_int(divide_up(n_ctx, attention_ratio(a) * KV_CHUNK), kv_ring_chunks(a, n_batch));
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

static void kv_find_turns(const rope *r, int position, float *to) {
    for (int i = 0; i < r->n_pairs; i++) {
        double angle = position * r->frequencies[i];
        *to++ = (float)(r->magnitude * cos(angle));
        *to++ = (float)(r->magnitude * sin(angle));
    }
}

void cpu_set_rotations(const cpu_job *j) {
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++)
        for (const rope *r = j->cpu->net->ropes; r < j->cpu->net->ropes + 2; r++)
            kv_find_turns(r, j->cpu->rows[row].position, kv_rope_table(j, r, row));
}

// Turns a head forwards or, with a `sign` of -1, backwards. Products of floats are exact as
// doubles, so it makes no difference whether the compiler fuses them.
INFER_HOT static void kv_turn(const attention *a, float *head, const float *turn, float sign) {
    const rope *r = a->rope;
    float *x = head + a->first_rotated;
    int stride = r->adjacent ? 2 : 1, apart = r->adjacent ? 1 : r->n_pairs;
    for (int i = 0; i < r->n_pairs * stride; i += stride, turn += 2) {
        const double first = x[i], second = x[i + apart], cosine = turn[0], sine = sign * turn[1];
        x[i] = (float)(first * cosine - second * sine);
        x[i + apart] = (float)(first * sine + second * cosine);
    }
}

// Applies the RoPE of the position `back` places before a row, and then the Hadamard transform of a
// quantized cache.
static void kv_apply_rope(const cpu_job *j, float *head, int row, int back) {
    const attention *a = j->op->attention;
    if (back > 0) kv_find_turns(a->rope, j->cpu->rows[row].position - back, j->ws->scores);
    kv_turn(a, head, back > 0 ? j->ws->scores : kv_rope_table(j, a->rope, row), 1);
    kv_rotate(head, a->head_dim, attention_rotation(a, false));
}

void kv_undo_rope(const cpu_job *j, float *head, int row) {
    const attention *a = j->op->attention;
    kv_turn(a, head, kv_rope_table(j, a->rope, row), -1);
}

static void kv_norm_without_weight(const cpu_job *j, float *x, int n) {
    j->kernels->scale(x, x, job_norm_factor(j, x, n, j->cpu->net->norm_epsilon), NULL,
                      round_up(n, SUM_LANES));
}

// What shortens a head to at most `clip`.
static float kv_clip_factor(const cpu_job *j, const float *x, int n, float clip) {
    return fminf(clip / (sqrtf(j->kernels->sum_squares(x, n)) + OP_EPSILON), 1);
}

// What queries are multiplied by far into the context.
static float kv_query_gain(const cpu_job *j, int row) {
    const attention *a = j->op->attention;
    const double n = j->cpu->rows[row].position + 1;
    return a->log_gain > 0 && n > a->log_floor ? fused(a->log_gain, (float)log(n / a->log_floor), 1)
                                               : 1;
}

void cpu_relative_bias(const cpu_job *j, int row) {
    const attention *a = j->op->attention;
    const weight *table = a->relative.table;
    const size_t size = (size_t)table->n_experts, extent = (size_t)table->n_out;
    const float *columns[RELATIVE_MAX_SIZE], *scales = job_vector(j, a->relative.query_scales);
    const float *queries = job_row(j, j->op->in[0], row), gain = kv_query_gain(j, row);
    for (size_t i = 0; i < size; i++)
        columns[i] = job_vector(j, table) + i * (size_t)round_up(table->n_out, GROUP);
    for (size_t head = 0; head < (size_t)a->n_heads; head++) {
        float query[RELATIVE_MAX_SIZE];
        for (size_t i = 0; i < size; i++)
            query[i] = queries[head * size + i] * scales[head * size + i];
        const float factor = gain * kv_clip_factor(j, query, (int)size, a->relative.clip);
        for (size_t i = 0; i < size; i++) query[i] *= factor;
        j->kernels->combine(job_row(j, j->op->out[0], row) + head * extent, columns, query,
                            (int)size, (int)extent);
    }
}

// Copies head `index` of a slice to `to`, and returns the end of the copy.
INFER_HOT static float *kv_take_head(const cpu_job *j, float *to, slice s, int row, int index,
                                     int n_heads) {
    size_t n = (size_t)(s.width / n_heads);
    memcpy(to, job_row(j, s, row) + (size_t)index * n, n * sizeof *to);
    return to + n;
}

INFER_HOT static void kv_prepare_query(const cpu_job *j, int row, int index) {
    const attention *a = j->op->attention;
    float *head = j->ws->head;
    float *rest = kv_take_head(j, head, j->op->in[0], row, index, a->n_heads);
    if (j->op->in[3].width) kv_take_head(j, rest, j->op->in[3], row, index, a->n_heads);
    if (a->q_norm && !a->norms_all_heads) job_rms_norm(j, head, head, a->q_norm);
    if (a->norms_queries) kv_norm_without_weight(j, head, a->head_dim);
    float factor = a->score_scale;
    if (WITH_LARGE_MODELS && a->clip > 0) {
        const float *scales = job_vector(j, a->q_scales) + (size_t)index * (size_t)a->head_dim;
        j->kernels->scale(head, head, 1, scales, a->head_dim);
        factor *= kv_query_gain(j, row) * kv_clip_factor(j, head, a->head_dim, a->clip);
    }
    kv_apply_rope(j, head, row, 0);
    j->kernels->scale(head, head, factor, NULL, round_up(a->head_dim, SUM_LANES));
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

static void kv_store_key(const cpu_job *j, int row, int kv_head, uint8_t *chunk, size_t at) {
    const attention *a = j->op->attention;
    float *head = j->ws->head;
    kv_take_head(j, head, j->op->in[1], row, kv_head, a->n_kv_heads);
    if (a->k_norm_bias)
        cpu_layer_norm(j, head, a->k_norm, a->k_norm_bias);
    else if (a->k_norm && !a->norms_all_heads)
        job_rms_norm(j, head, head, a->k_norm);
    if (a->clip > 0)
        j->kernels->scale(head, head, kv_clip_factor(j, head, a->head_dim, a->clip), NULL,
                          a->head_dim);
    kv_apply_rope(j, head, row, attention_ratio(a) - 1);
    if (kv_is_int16(j))
        kv_insert_int16(j, chunk, at, a->is_latent ? KV_VALUE : KV_KEY, a->head_dim);
    else if (kv_has_rows(a))
        kv_encode(j, chunk + at * attention_row_bytes(a), a->key_format, head, a->head_dim);
    else
        kv_insert_key(j, chunk + at / PANEL_ROWS * PANEL_ROWS * kv_key_bytes(a), at % PANEL_ROWS,
                      head);
}

static void kv_store_value(const cpu_job *j, int row, int kv_head, uint8_t *chunk, size_t at) {
    const attention *a = j->op->attention;
    float *head = j->ws->head;
    kv_take_head(j, head, j->op->in[2], row, kv_head, a->n_kv_heads);
    if (a->norms_values) kv_norm_without_weight(j, head, a->value_head_dim);
    if (kv_is_int16(j)) {
        kv_insert_int16(j, chunk, at, KV_VALUE, a->value_head_dim);
        return;
    }
    kv_rotate(head, a->value_head_dim, attention_rotation(a, true));
    if (kv_has_rows(a)) {
        kv_encode(j, chunk + at * attention_row_bytes(a) + kv_value_offset(a), a->value_format,
                  head, a->value_head_dim);
        return;
    }
    uint8_t *column = chunk + KV_CHUNK * kv_key_bytes(a) + at * kv_column_bytes(a);
    for (int i = 0; i < a->value_head_dim; i += PANEL_ROWS, column += KV_CHUNK * kv_column_bytes(a))
        kv_encode(j, column, a->value_format, head + i, min_int(a->value_head_dim - i, PANEL_ROWS));
}

static void kv_store(const cpu_job *j, int row, int kv_head) {
    const struct row_place place = j->cpu->rows[row];
    const int ratio = attention_ratio(j->op->attention), index = place.position / ratio;
    if ((place.position + 1) % ratio) return;
    uint8_t *chunk = kv_chunk(j, place.span, index / KV_CHUNK, kv_head);
    kv_store_key(j, row, kv_head, chunk, (size_t)index % KV_CHUNK);
    if (j->op->in[2].width) kv_store_value(j, row, kv_head, chunk, (size_t)index % KV_CHUNK);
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
            if (query >= 0)
                kv_prepare_query(j, row, kv_head * group + query);
            else if (!a->shares_cache)
                kv_store(j, row, kv_head);
        }
    }
}
