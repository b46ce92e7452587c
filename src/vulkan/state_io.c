// state_io.c: copies a session's state to and from the layout that all devices share. Pieces of the
// state are copied to the staging buffer, many at a time, and converted there. When restoring, they
// are then copied back to the GPU.
#include "vulkan/context.h"

#ifdef INFER_VULKAN

enum { GPU_STATE_MAX_PIECES = 256 };

// A piece is some positions of one KV head's tile, one value head's recurrent matrix, one head's
// convolution history, or one row of an op's history.
typedef struct gpu_state_piece {
    const op *op;
    const region *region;
    uint64_t offset, size;
    uint8_t *bytes; // in the state transfer
    int first, end; // within the tile
    bool is_history;
} gpu_state_piece;

// One transfer in progress. Once `ok` is false, nothing more is copied.
typedef struct gpu_state_io {
    gpu *gpu;
    const gpu_session *session;
    const state_transfer *transfer;
    infer_error *err;
    bool ok;
    int n_pieces;
    uint64_t n_staged;
    gpu_state_piece pieces[GPU_STATE_MAX_PIECES];
} gpu_state_io;

// ---- Converting

static void gpu_state_copy(void *gpu_side, void *host_side, size_t size, bool is_inward) {
    memcpy(is_inward ? gpu_side : host_side, is_inward ? host_side : gpu_side, size);
}

// A GPU's codes are unsigned and in order. A file's Q8_0 codes are signed, and its Q4_0 codes pair
// each of the first 16 with one of the last.
static void gpu_state_convert_codes(uint8_t *to, const uint8_t *from, const format *f,
                                    bool is_inward) {
    if (f->id == FORMAT_Q8_0) {
        for (size_t i = 0; i < GROUP; i++) to[i] = from[i] ^ 128;
        return;
    }
    for (size_t i = 0; i < GROUP / 2; i++) { // Q4_0
        const uint8_t *pair = from + (is_inward ? i % 8 * 2 : i / 2);
        size_t shift = 4 * (is_inward ? i / 8 : i % 2);
        to[i] = (uint8_t)((pair[0] >> shift & 15) | (pair[is_inward ? 1 : 8] >> shift & 15) << 4);
    }
}

// Converts one position's key or value, of `size` dimensions. On the GPU, its padding must be
// zeros.
static void gpu_state_convert_head(uint8_t *square, size_t position, uint8_t *bytes,
                                   const format *f, int size, bool is_inward) {
    const size_t code_bytes = f->code_bits ? (size_t)f->block_bytes - 2 : (size_t)2 * GROUP;
    for (int at = 0; at < gpu_padded_dim(size); at += GROUP) {
        size_t index = 2 * position + (size_t)at / GROUP % 2,
               n = format_bytes(f, min_int(max_int(size - at, 0), GROUP));
        uint8_t *codes = square + index * code_bytes,
                *scale = square + code_bytes * 2 * GPU_KV_TILE + 2 * index;
        if (is_inward) memset(codes, 0, code_bytes);
        if (is_inward && f->code_bits) memset(scale, 0, 2);
        if (!f->code_bits) {
            gpu_state_copy(codes, bytes, n, is_inward);
        } else if (n > 0) {
            gpu_state_copy(scale, bytes, 2, is_inward);
            gpu_state_convert_codes(is_inward ? codes : bytes + 2, is_inward ? bytes + 2 : codes, f,
                                    is_inward);
        }
        bytes += n;
        if (index % 2 == 1) square += GPU_KV_TILE * format_bytes(f, GPU_KV_TILE); // two groups each
    }
}

static void gpu_state_convert_tile(const gpu_state_piece *p, uint8_t *keys, bool is_inward) {
    const attention *a = p->op->attention;
    uint8_t *values = keys + GPU_KV_TILE * format_bytes(a->key_format, gpu_padded_dim(a->head_dim)),
            *row = p->bytes;
    for (size_t at = (size_t)p->first; at < (size_t)p->end; at++, row += attention_row_bytes(a)) {
        gpu_state_convert_head(keys, at, row, a->key_format, a->head_dim, is_inward);
        if (!a->is_latent)
            gpu_state_convert_head(values, at, row + format_bytes(a->key_format, a->head_dim),
                                   a->value_format, a->value_head_dim, is_inward);
    }
}

// Converts a recurrent matrix or a convolution history. On the GPU, each 32 values of the matrix
// are stored in runs of 16 keys (delta_rule.comp), and each channel's history is one quad
// (delta_net.glsl).
static void gpu_state_convert_state(const gpu_state_piece *p, float *staged, bool is_inward) {
    const size_t n = (size_t)p->op->block->delta_net.head_size;
    for (size_t i = 0; i < (p->is_history ? CONV_TAPS - 1 : n) * n; i++) {
        size_t key = i / GROUP % n;
        size_t at = p->is_history ? i % n * 4 + i / n
                                  : i / (GROUP * n) * (GROUP * n) +
                                        (key / 16 * GROUP + i % GROUP) * 16 + key % 16;
        gpu_state_copy(staged + at, p->bytes + i * sizeof(float), sizeof(float), is_inward);
    }
}

// ---- Moving

static bool gpu_state_move(gpu_state_io *s, bool is_inward) {
    gpu *g = s->gpu;
    driver *v = &g->driver;
    if (is_inward && !region_flush(v, &g->staging, 0, s->n_staged, s->err)) return false;
    if (!driver_begin(v, v->transfer, s->err)) return false;
    driver_barrier(v, v->transfer, true);
    uint64_t at = 0;
    for (const gpu_state_piece *p = s->pieces; p < s->pieces + s->n_pieces; p++) {
        if (is_inward)
            v->CmdCopyBuffer(v->transfer, g->staging.buffer, p->region->buffer, 1,
                             &(VkBufferCopy){at, p->offset, p->size});
        else
            v->CmdCopyBuffer(v->transfer, p->region->buffer, g->staging.buffer, 1,
                             &(VkBufferCopy){p->offset, at, p->size});
        at += p->size;
    }
    return gpu_run_transfer(g, s->err) &&
           (is_inward || region_invalidate(v, &g->staging, 0, s->n_staged, s->err));
}

static void gpu_state_flush(gpu_state_io *s) {
    bool is_inward = s->transfer->is_inward;
    uint8_t *staged = s->gpu->staging.mapped;
    if (s->n_pieces == 0) return;
    // A restore reads the pieces first too, since it may replace only a part of a tile.
    if (s->ok) s->ok = gpu_state_move(s, false);
    for (const gpu_state_piece *p = s->pieces; s->ok && p < s->pieces + s->n_pieces; p++) {
        if (op_holds_kv_cache(p->op))
            gpu_state_convert_tile(p, staged, is_inward);
        else if (p->op->state.kind == OP_STATE_HISTORY)
            gpu_state_copy(staged, p->bytes, p->size, is_inward);
        else
            gpu_state_convert_state(p, (float *)staged, is_inward);
        staged += p->size;
    }
    if (s->ok && is_inward) s->ok = gpu_state_move(s, true);
    s->n_pieces = 0;
    s->n_staged = 0;
}

static void gpu_state_add(gpu_state_io *s, gpu_state_piece p) {
    if (s->n_pieces == GPU_STATE_MAX_PIECES || s->n_staged + p.size > s->gpu->staging.size)
        gpu_state_flush(s);
    s->pieces[s->n_pieces++] = p;
    s->n_staged += p.size;
}

// Adds the pieces of one KV cache. In a ring buffer the first and last tile may be the same memory,
// so those two must not be staged together.
static void gpu_state_add_cache(gpu_state_io *s, gpu_state_piece p) {
    const attention *a = p.op->attention;
    const gpu_layout *l = &s->gpu->places.layout;
    const bool is_ring = p.op->state.kind == OP_STATE_WINDOW_KV;
    const key_range keys = transfer_keys(s->transfer, a);
    const int per_page = gpu_page_tiles(l, a), first_tile = keys.first / GPU_KV_TILE;
    p.size = GPU_KV_TILE * gpu_kv_bytes(a);
    for (int head = 0; head < a->n_kv_heads; head++) {
        for (int at = keys.first; at < keys.end; at += p.end - p.first) {
            int tile = at / GPU_KV_TILE;
            if (is_ring && tile == first_tile + per_page) gpu_state_flush(s);
            p.region = is_ring ? &s->session->state : &s->session->pages[tile / per_page];
            p.offset = 16 * (uint64_t)l->cache_offsets[p.op->state.slot] +
                       (uint64_t)(head * per_page + tile % per_page) * p.size;
            p.first = at % GPU_KV_TILE;
            p.end = min_int(keys.end - tile * GPU_KV_TILE, GPU_KV_TILE);
            gpu_state_add(s, p);
            p.bytes += (size_t)(p.end - p.first) * attention_row_bytes(a);
        }
    }
}

static void gpu_state_add_state(gpu_state_io *s, gpu_state_piece p) {
    const delta_net *d = &p.op->block->delta_net;
    const gpu_layout *l = &s->gpu->places.layout;
    const size_t head_bytes = (size_t)d->head_size * sizeof(float);
    p.region = &s->session->state;
    p.offset =
        sizeof(float) * (l->offsets[p.op->state.slot] +
                         (s->transfer->kind == TRANSFER_CHECKPOINT ? l->recurrent_floats : 0));
    p.size = (size_t)d->head_size * head_bytes;
    for (int head = 0; head < d->n_value_heads; head++) {
        gpu_state_add(s, p);
        p.offset += p.size;
        p.bytes += p.size;
    }
    p.is_history = true;
    p.size = 4 * head_bytes;
    for (int head = 0; head < delta_net_heads(d); head++) {
        gpu_state_add(s, p);
        p.offset += p.size;
        p.bytes += (CONV_TAPS - 1) * head_bytes;
    }
}

static void gpu_state_add_history(gpu_state_io *s, gpu_state_piece p) {
    const state_transfer *x = s->transfer;
    const plan *ops = s->gpu->config.plan;
    const uint64_t ring = s->gpu->places.layout.offsets[p.op->state.slot] +
                          (x->kind == TRANSFER_CHECKPOINT ? op_history_floats(ops, p.op) : 0);
    p.region = &s->session->state;
    p.size = (uint64_t)p.op->in[0].width * sizeof(float);
    for (int at = x->end - p.op->history.depth; at < x->end; at++, p.bytes += p.size) {
        if (at < 0) continue;
        p.offset = ring * sizeof(float) + (uint64_t)(at % op_history_length(ops, p.op)) * p.size;
        gpu_state_add(s, p);
    }
}

bool gpu_transfer_state(device *d, const state_transfer *x, uint8_t *bytes, block_range blocks,
                        infer_error *err) {
    gpu *g = (gpu *)d;
    const plan *p = g->config.plan;
    gpu_session *session = session_link_find(g->sessions, x->session, err);
    if (!session || !gpu_grow_cache(g, session, x->end, err)) return false;
    gpu_state_io s = {.gpu = g, .session = session, .transfer = x, .err = err, .ok = true};
    for (const op *o = p->ops + p->first_op[blocks.first];
         s.ok && o < p->ops + p->first_op[blocks.end]; o++) {
        const size_t size = transfer_op_bytes(x, o);
        if (size == 0) continue;
        gpu_state_piece whole = {.op = o};
        whole.bytes = bytes;
        if (!x->is_inward) memset(bytes, 0, size); // pooled keys and histories may not fill them
        if (op_holds_kv_cache(o))
            gpu_state_add_cache(&s, whole);
        else if (o->state.kind == OP_STATE_HISTORY)
            gpu_state_add_history(&s, whole);
        else
            gpu_state_add_state(&s, whole);
        bytes += size;
    }
    gpu_state_flush(&s);
    return s.ok;
}

#endif
