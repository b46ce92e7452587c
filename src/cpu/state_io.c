// state_io.c: copies a session's state to and from the layout that all devices share.
#include "cpu/float_mode.h"
#include "cpu/kv.h"

// One state transfer, which all threads work on.
typedef struct cpu_state_io {
    const cpu *cpu;
    const cpu_session *session;
    const state_transfer *transfer;
    uint8_t *bytes;
    op_range ops;
} cpu_state_io;

// Copies position `at` of a chunk. In a panel of keys, a block of any of the three formats is a
// 16-bit field and then 32-bit words, each interleaved with those of the other positions.
static void cpu_state_copy_row(const attention *a, uint8_t *chunk, size_t at, uint8_t *bytes,
                               bool is_inward) {
    const size_t key_bytes = kv_key_bytes(a);
    const size_t block_bytes = (size_t)a->key_format->block_bytes;
    const size_t row = at % PANEL_ROWS;
    if (kv_has_rows(a)) {
        kv_copy(chunk + at * attention_row_bytes(a), bytes, attention_row_bytes(a), is_inward);
        return;
    }
    uint8_t *field = chunk + (at - row) * key_bytes, *end = field + PANEL_ROWS * key_bytes;
    for (; field < end; field += block_bytes * PANEL_ROWS) {
        bytes = kv_copy(field + 2 * row, bytes, 2, is_inward);
        for (size_t word = 2; word < block_bytes; word += 4)
            bytes = kv_copy(field + word * PANEL_ROWS + 4 * row, bytes, 4, is_inward);
    }
    uint8_t *column = chunk + KV_CHUNK * key_bytes + at * kv_column_bytes(a);
    for (int i = 0; i < a->value_head_dim; i += PANEL_ROWS) {
        const int n_values = min_int(a->value_head_dim - i, PANEL_ROWS);
        bytes = kv_copy(column, bytes, format_bytes(a->value_format, n_values), is_inward);
        column += KV_CHUNK * kv_column_bytes(a);
    }
}

static void cpu_state_convert_int16_row(const cpu_job *j, uint8_t *chunk, size_t at, uint8_t *bytes,
                                        bool is_inward) {
    const attention *a = j->op->attention;
    for (kv_side side = a->is_latent ? KV_VALUE : KV_KEY; side <= KV_VALUE; side++) {
        const size_t length = (size_t)(side == KV_KEY ? a->head_dim : a->value_head_dim);
        if (!is_inward) kv_int16_fetch(j, chunk, at, side);
        bytes = kv_copy(j->ws->halves, bytes, length * sizeof(uint16_t), is_inward);
        if (is_inward) kv_int16_store(j, chunk, at, side);
    }
}

// The transfer's bytes are [KV head][key], and then zeros. Each thread copies a share of the keys.
static void cpu_state_copy_kv(const pool_thread *thread, const cpu_state_io *io, const op *o,
                              uint8_t *bytes) {
    const state_transfer *x = io->transfer;
    const attention *a = o->attention;
    const cpu_job j = {.cpu = io->cpu,
                       .kernels = io->cpu->kernels,
                       .ws = &io->cpu->workspaces[thread->index],
                       .op = o,
                       .is_version_1 = x->is_version_1 != 0};
    const size_t row_bytes = attention_row_bytes(a);
    const key_range keys = transfer_keys(x, a);
    const int n = keys.end - keys.first;
    const size_t n_used = (size_t)a->n_kv_heads * (size_t)n * row_bytes;
    if (!x->is_inward && thread->index == 0)
        memset(bytes + n_used, 0, transfer_op_bytes(x, o) - n_used);
    const int first = pool_share(thread, thread->index, n);
    const int end = pool_share(thread, thread->index + 1, n);
    for (int head = 0; head < a->n_kv_heads; head++) {
        for (int i = first; i < end; i++) {
            const int position = keys.first + i;
            uint8_t *chunk = kv_find_chunk(io->cpu, io->session, a, position / KV_CHUNK, head);
            const size_t at = (size_t)position % KV_CHUNK;
            uint8_t *row = bytes + (size_t)i * row_bytes;
            if (kv_is_int16(&j))
                cpu_state_convert_int16_row(&j, chunk, at, row, x->is_inward);
            else
                cpu_state_copy_row(a, chunk, at, row, x->is_inward);
        }
        bytes += (size_t)n * row_bytes;
    }
}

// Recurrent state is already in the shared layout, and its checkpoint follows it.
static void cpu_state_copy_recurrent(const pool_thread *thread, const cpu_state_io *io, const op *o,
                                     uint8_t *bytes) {
    const size_t size = o->state.bytes, n_threads = (size_t)thread->n_threads;
    const size_t first = size * (size_t)thread->index / n_threads;
    const size_t end = size * (size_t)(thread->index + 1) / n_threads;
    uint8_t *state = io->session->states[o->state.slot];
    if (io->transfer->kind == TRANSFER_CHECKPOINT) state += size;
    kv_copy(state + first, bytes + first, end - first, io->transfer->is_inward);
}

// A history's bytes are the rows before the transfer's end, in order; zeros before the start.
static void cpu_state_copy_history(const cpu_state_io *io, const op *o, uint8_t *bytes) {
    const state_transfer *x = io->transfer;
    const plan *p = io->cpu->config.plan;
    const size_t width = (size_t)o->in[0].width, size = width * sizeof(float);
    float *ring = io->session->states[o->state.slot];
    if (x->kind == TRANSFER_CHECKPOINT) ring += op_history_floats(p, o);
    for (int position = x->end - o->history.depth; position < x->end; position++, bytes += size) {
        if (position >= 0)
            kv_copy(ring + (size_t)(position % op_history_length(p, o)) * width, bytes, size,
                    x->is_inward);
        else if (!x->is_inward)
            memset(bytes, 0, size);
    }
}

static void cpu_state_copy_ops(pool_thread *thread, void *context) {
    const cpu_state_io *io = context;
    const uint64_t host_mode = cpu_swap_float_mode(CPU_FLUSH_TO_ZERO);
    uint8_t *bytes = io->bytes;
    for (int i = io->ops.first; i < io->ops.end; i++) {
        const op *o = &io->cpu->config.plan->ops[i];
        const size_t size = transfer_op_bytes(io->transfer, o);
        if (size == 0) continue;
        if (op_holds_kv_cache(o))
            cpu_state_copy_kv(thread, io, o, bytes);
        else if (o->state.kind == OP_STATE_RECURRENT)
            cpu_state_copy_recurrent(thread, io, o, bytes);
        else if (o->state.slot % thread->n_threads == thread->index)
            cpu_state_copy_history(io, o, bytes);
        bytes += size;
    }
    cpu_swap_float_mode(host_mode);
}

bool cpu_transfer_state(device *d, const state_transfer *x, uint8_t *bytes, block_range blocks,
                        infer_error *err) {
    const cpu *c = (const cpu *)d;
    const int *first_op = c->config.plan->first_op;
    const cpu_session *session = session_link_find(c->sessions, x->session, err);
    if (!session) return false;
    cpu_state_io io = {.cpu = c,
                       .session = session,
                       .transfer = x,
                       .ops = {first_op[blocks.first], first_op[blocks.end]}};
    io.bytes = bytes;
    pool_run(c->pool, c->config.n_threads, cpu_state_copy_ops, &io);
    return true;
}
