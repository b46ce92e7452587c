// state_io.c: copies a session's state to and from the layout that all devices share.
#include "cpu/kv.h"

typedef struct cpu_delivery {
    const cpu *cpu;
    const cpu_session *session;
    const state_transfer *state_transfer;
    uint8_t *bytes;
    const op *first, *end;
} cpu_delivery;

// Returns the end of the state transfer's copy.
INFER_INLINE uint8_t *cpu_state_copy(uint8_t *ours, uint8_t *theirs, size_t size, bool is_inward) {
    memcpy(is_inward ? ours : theirs, is_inward ? theirs : ours, size);
    return theirs + size;
}

// Position `at` of a chunk. The blocks of all three formats are a half, and then words.
static void cpu_state_copy_row(const attention *a, uint8_t *chunk, size_t at, uint8_t *bytes,
                               bool is_inward) {
    const size_t key_bytes = kv_key_bytes(a), block_bytes = (size_t)a->key_format->block_bytes,
                 row = at % PANEL_ROWS;
    if (attention_is_latent(a)) {
        cpu_state_copy(chunk + at * key_bytes, bytes, key_bytes, is_inward);
        return;
    }
    uint8_t *field = chunk + (at - row) * key_bytes, *end = field + PANEL_ROWS * key_bytes;
    for (; field < end; field += block_bytes * PANEL_ROWS) {
        bytes = cpu_state_copy(field + 2 * row, bytes, 2, is_inward);
        for (size_t word = 2; word < block_bytes; word += 4)
            bytes = cpu_state_copy(field + word * PANEL_ROWS + 4 * row, bytes, 4, is_inward);
    }
    uint8_t *column = chunk + KV_CHUNK * key_bytes + at * kv_column_bytes(a);
    for (int i = 0; i < a->value_head_dim; i += PANEL_ROWS, column += KV_CHUNK * kv_column_bytes(a))
        bytes = cpu_state_copy(
            column, bytes,
            format_bytes(a->value_format, min_int(a->value_head_dim - i, PANEL_ROWS)), is_inward);
}

static void cpu_state_copy_cache(const pool_thread *thread, const cpu_delivery *d,
                                 const attention *a, uint8_t *bytes) {
    const state_transfer *x = d->state_transfer;
    int n = x->end - x->first, end = pool_share(thread, thread->index + 1, n);
    for (int head = 0; head < a->n_kv_heads; head++, bytes += (size_t)n * attention_row_bytes(a))
        for (int i = pool_share(thread, thread->index, n); i < end; i++)
            cpu_state_copy_row(
                a, kv_find_chunk(d->cpu, d->session, a, (x->first + i) / KV_CHUNK, head),
                (size_t)(x->first + i) % KV_CHUNK, bytes + (size_t)i * attention_row_bytes(a),
                x->is_inward);
}

static void cpu_state_deliver(pool_thread *thread, void *context) {
    const cpu_delivery *d = context;
    uint8_t *bytes = d->bytes;
    for (const op *o = d->first; o < d->end; o++) {
        size_t size = transfer_op_bytes(d->state_transfer, o),
               n_threads = (size_t)thread->n_threads;
        if (size > 0 && op_holds_kv_cache(o)) {
            cpu_state_copy_cache(thread, d, o->attention, bytes);
        } else if (size > 0) {
            uint8_t *state = d->session->states[o->state.slot];
            size_t first = size * (size_t)thread->index / n_threads,
                   end = size * (size_t)(thread->index + 1) / n_threads;
            if (d->state_transfer->kind == TRANSFER_CHECKPOINT) state += size;
            cpu_state_copy(state + first, bytes + first, end - first, d->state_transfer->is_inward);
        }
        bytes += size;
    }
}

bool cpu_transfer_state(device *d, const state_transfer *x, uint8_t *bytes, block_range blocks,
                        infer_error *err) {
    const cpu *c = (const cpu *)d;
    const plan *p = c->config.plan;
    cpu_delivery delivery = {c,
                             session_link_find(c->sessions, x->session, err),
                             x,
                             NULL,
                             p->ops + p->first_op[blocks.first],
                             p->ops + p->first_op[blocks.end]};
    delivery.bytes = bytes;
    if (delivery.session) pool_run(c->pool, c->config.n_threads, cpu_state_deliver, &delivery);
    return delivery.session != NULL;
}
