// kv.h: the layout of the KV cache, in chunks of KV_CHUNK positions. A chunk of one KV head is laid
// out for the matmul kernel. First come panels of keys, with a row for each position. Then come
// panels of values, with a row for each dimension and a column for each position. If the values are
// quantized, each such column is one quantization block.
//
// An int16 cache has the same panels, with their columns in pairs. After them come the scales of
// the keys and then those of the values; see kv_int16.c.
//
// Latent attention and sparse attention keep plain rows instead, each a key and then any value, and
// pack those that a query needs into panels.
#ifndef INFER_KV_H
#define INFER_KV_H

#include "cpu/context.h"

INFER_INLINE bool kv_has_rows(const attention *a) {
    return WITH_LARGE_MODELS && (a->is_latent || a->n_selected);
}

// The dimensions of a value, padded to whole panels.
INFER_INLINE int kv_values(const attention *a) { return round_up(a->value_head_dim, PANEL_ROWS); }
INFER_INLINE size_t kv_key_bytes(const attention *a) {
    return format_bytes(a->key_format, a->head_dim);
}

// The bytes of one position in one panel of values.
INFER_INLINE size_t kv_column_bytes(const attention *a) {
    return format_bytes(a->value_format, PANEL_ROWS);
}

INFER_INLINE size_t kv_panels_bytes(const attention *a) {
    return KV_CHUNK *
           (kv_key_bytes(a) + (a->is_latent ? 0 : format_bytes(a->value_format, kv_values(a))));
}

INFER_INLINE size_t kv_chunk_bytes(const attention *a) {
    return kv_panels_bytes(a) + (a->is_int16 ? sizeof(uint16_t) * 2 * KV_CHUNK : 0);
}

// The two things that a position of the cache holds.
typedef enum kv_side { KV_KEY, KV_VALUE } kv_side;

// Where a row's value starts. A latent row is its own value.
INFER_INLINE size_t kv_value_offset(const attention *a) {
    return a->is_latent ? 0 : kv_key_bytes(a);
}

// In an int16 cache, the BF16 scale of each position of a chunk.
INFER_INLINE uint16_t *kv_scales(const attention *a, uint8_t *chunk, kv_side side) {
    return (uint16_t *)(chunk + kv_panels_bytes(a)) + (a->is_latent ? 0 : (size_t)side * KV_CHUNK);
}

INFER_INLINE bool kv_is_int16(const cpu_job *j) {
    return j->op->attention->is_int16 && !j->is_version_1;
}

// The number of chunks after which a sliding window's ring wraps around. A full cache never wraps.
INFER_INLINE int kv_ring_chunks(const attention *a, int n_batch) {
    return a->is_ring ? divide_up(a->window - 1 + attention_window_slack(n_batch), KV_CHUNK)
                      : INT_MAX;
}

INFER_INLINE uint8_t *kv_find_chunk(const cpu *c, const cpu_session *s, const attention *a,
                                    int chunk, int kv_head) {
    size_t slot = (size_t)(chunk % kv_ring_chunks(a, c->config.n_batch));
    return (uint8_t *)s->states[a->state_slot] +
           (slot * (size_t)a->n_kv_heads + (size_t)kv_head) * kv_chunk_bytes(a);
}

INFER_INLINE uint8_t *kv_chunk(const cpu_job *j, int span, int chunk, int kv_head) {
    return kv_find_chunk(j->cpu, j->cpu->span_sessions[span], j->op->attention, chunk, kv_head);
}

// Copies bytes into the cache, or out of it. Returns the end of those `outside` it.
INFER_HOT_INLINE uint8_t *kv_copy(void *cached, void *outside, size_t size, bool is_inward) {
    memcpy(is_inward ? cached : outside, is_inward ? outside : cached, size);
    return (uint8_t *)outside + size;
}

// Applies the orthonormal Hadamard transform, which is its own inverse, to each run of `length` of
// the `n` values. A length of 0 does nothing.
INFER_PRIVATE void kv_rotate(float *x, int n, int length);

// Undoes a row's RoPE on one head.
INFER_PRIVATE void kv_undo_rope(const cpu_job *j, float *head, int row);

// ---- kv_rows.c

// Up to a chunk of a query's keys, in a cache of rows. The last is repeated to fill a panel.
typedef struct kv_rows {
    const uint8_t *rows[KV_CHUNK];
    uint16_t scales[2][KV_CHUNK]; // in an int16 cache, by kv_side
} kv_rows;

// Finds `n` of a row's keys from `start` on, which counts positions or the items of its list.
INFER_PRIVATE void kv_find_rows(const cpu_job *j, int row, int kv_head, int start, int n,
                                kv_rows *found);

// These pack ws->kv_panel for an int16 product, and return it: with PANEL_ROWS keys from `first`
// on, or with PANEL_ROWS dimensions of `n` values from `first` on.
INFER_PRIVATE const int16_t *kv_pack_keys(const cpu_job *j, const kv_rows *found, int first);
INFER_PRIVATE const int16_t *kv_pack_values(const cpu_job *j, const kv_rows *found, int first,
                                            int n);

// ---- kv_int16.c

// Stores the F16 key or value in ws->halves at position `at` of a chunk, or fetches it to there.
// Both overwrite ws->head.
INFER_PRIVATE void kv_int16_store(const cpu_job *j, uint8_t *chunk, size_t at, kv_side side);
INFER_PRIVATE void kv_int16_fetch(const cpu_job *j, uint8_t *chunk, size_t at, kv_side side);

// Rounds a query to the integers that such keys are multiplied by, and returns their scale. It
// writes up to a multiple of SUM_LANES.
INFER_PRIVATE float kv_int16_query(const cpu_job *j, int16_t *out, const float *query);

#endif
