// kv_int16.c: the int16 form of an F16 KV cache, which x86 multiplies twice as fast as floats.
//
// A key or a value is rounded to F16, and then to integers times a power of two. The result is
// still an F16 number, and a second rounding leaves it alone. So the cache can be stored and sent
// as F16, and comes back with the same values.
//
// No dot product can overflow 32 bits. A query's length times a key's is below 2^31, and a value
// has 12 bits, for weights that sum to 2^20. A latent row is rounded as a value, which is short
// enough for a key too.
#include "cpu/kv.h"

#define KV_QUERY_LENGTH 32000.0F
#define KV_KEY_LENGTH 65535.0F

enum { KV_HALF_INFINITY = 0x7c00, KV_HALF_FRACTION_BITS = 10 };

static int kv_int16_length(const attention *a, kv_side side) {
    return side == KV_KEY ? a->head_dim : a->value_head_dim;
}

// The step between F16 numbers of the size of the largest, or a NaN if one is not finite.
INFER_HOT static float kv_int16_coarsest_step(const uint16_t *halves, int n) {
    int16_t lanes[SUM_LANES] = {0}, largest = 0;
    for (int first = 0; first < n; first += SUM_LANES)
        for (int i = 0; i < SUM_LANES; i++)
            lanes[i] = (int16_t)max_int(lanes[i], halves[first + i] & INT16_MAX);
    for (int i = 0; i < SUM_LANES; i++) largest = (int16_t)max_int(largest, lanes[i]);
    if (largest >= KV_HALF_INFINITY) return NAN;
    return 0x1p-25F * (float)(1 << max_int(largest >> KV_HALF_FRACTION_BITS, 1));
}

// Rounds ws->halves to ws->integers, and returns their scale. The largest element of a value gets
// its own 11 bits. That of a key gets up to 15, and as many as the key's length allows.
INFER_HOT static float kv_int16_round(const cpu_job *j, kv_side side) {
    const workspace *ws = j->ws;
    const int length = kv_int16_length(j->op->attention, side), n = round_up(length, SUM_LANES);
    memset(ws->halves + length, 0, (size_t)(n - length) * sizeof *ws->halves);
    j->kernels->from_halves(ws->head, ws->halves, n);
    float scale = kv_int16_coarsest_step(ws->halves, n) / (side == KV_KEY ? 16.0F : 1.0F);
    for (;; scale *= 2) {
        const float squares = j->kernels->round_to_int16(ws->integers, ws->head, 1 / scale, n);
        if (side == KV_VALUE || !(squares > KV_KEY_LENGTH * KV_KEY_LENGTH)) return scale;
    }
}

// Copies ws->integers into the chunk's panels, or out of them.
INFER_HOT_INLINE void kv_int16_copy(const cpu_job *j, uint8_t *chunk, size_t at, kv_side side,
                                    bool is_inward) {
    const attention *a = j->op->attention;
    const size_t length = (size_t)kv_int16_length(a, side), row = at % PANEL_ROWS;
    int16_t *integers = j->ws->integers;
    if (kv_has_rows(a)) {
        uint8_t *start = chunk + at * attention_row_bytes(a);
        kv_copy(start + (side == KV_KEY ? 0 : kv_value_offset(a)), integers,
                length * sizeof *integers, is_inward);
        return;
    }
    if (side == KV_KEY) {
        int16_t *pairs = (int16_t *)(chunk + (at - row) * kv_key_bytes(a)) + 2 * row;
        for (size_t i = 0; i < length; i += 2)
            kv_copy(pairs + i * PANEL_ROWS, integers + i, 2 * sizeof *pairs, is_inward);
        return;
    }
    int16_t *column =
        (int16_t *)(chunk + KV_CHUNK * kv_key_bytes(a)) + at / 2 * 2 * PANEL_ROWS + at % 2;
    for (size_t first = 0; first < length; first += PANEL_ROWS)
        for (size_t r = 0; r < min_u64(PANEL_ROWS, length - first); r++)
            kv_copy(column + first * KV_CHUNK + 2 * r, integers + first + r, sizeof *column,
                    is_inward);
}

INFER_HOT void kv_int16_store(const cpu_job *j, uint8_t *chunk, size_t at, kv_side side) {
    const float scale = kv_int16_round(j, side);
    kv_scales(j->op->attention, chunk, side)[at] = (uint16_t)(float_to_bits(scale) >> 16);
    kv_int16_copy(j, chunk, at, side, true);
}

void kv_int16_fetch(const cpu_job *j, uint8_t *chunk, size_t at, kv_side side) {
    const workspace *ws = j->ws;
    const int n = round_up(kv_int16_length(j->op->attention, side), SUM_LANES);
    const float scale = bf16_to_float(kv_scales(j->op->attention, chunk, side)[at]);
    kv_int16_copy(j, chunk, at, side, false);
    for (int first = 0; first < n; first += SUM_LANES)
        for (int i = 0; i < SUM_LANES; i++)
            ws->head[first + i] = scale * (float)ws->integers[first + i];
    j->kernels->to_halves(ws->halves, ws->head, n);
}

float kv_int16_query(const cpu_job *j, int16_t *out, const float *query) {
    const int n = j->op->attention->head_dim;
    const float length = sqrtf(j->kernels->sum_squares(query, n));
    const float factor = length > 1e-15F ? KV_QUERY_LENGTH / length : 0;
    j->kernels->round_to_int16(out, query, factor, round_up(n, SUM_LANES));
    return length / KV_QUERY_LENGTH;
}

#undef KV_QUERY_LENGTH
#undef KV_KEY_LENGTH
