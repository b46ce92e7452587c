// kv.h: the layout of the KV cache, in chunks of KV_CHUNK positions. A chunk of one KV head is laid
// out for the matmul kernel. First come panels of keys, with a row for each position. Then come
// panels of values, with a row for each dimension and a column for each position. If the values are
// quantized, each such column is one quantization block.
//
// MLA keeps only its keys, as plain rows, and packs those that a query needs into panels.
#ifndef INFER_KV_H
#define INFER_KV_H

#include "cpu/context.h"

// The dimensions of a value, padded to whole panels.
INFER_INLINE int kv_values(const attention *a) { return round_up(a->value_head_dim, PANEL_ROWS); }
INFER_INLINE size_t kv_key_bytes(const attention *a) {
    return format_bytes(a->key_format, a->head_dim);
}

// The bytes of one position in one panel of values.
INFER_INLINE size_t kv_column_bytes(const attention *a) {
    return format_bytes(a->value_format, PANEL_ROWS);
}

INFER_INLINE size_t kv_chunk_bytes(const attention *a) {
    return KV_CHUNK * (kv_key_bytes(a) +
                       (attention_is_latent(a) ? 0 : format_bytes(a->value_format, kv_values(a))));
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

// Applies the orthonormal Hadamard transform, which is its own inverse, to each run of `length` of
// the `n` values. A length of 0 does nothing.
INFER_PRIVATE void kv_rotate(float *x, int n, int length);

#endif
