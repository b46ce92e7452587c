// layout.c: sizes each buffer for the largest op that uses it, and lays out a session's state.
#include "vulkan/layout.h"

// The limits that the shaders' shared memory, workgroup sizes and 32-bit indices impose.
enum {
    LAYOUT_MAX_WIDTH = 1 << 17,
    LAYOUT_MAX_VOCAB = 1 << 20,
    LAYOUT_MAX_DELTA_HEAD = 256,
    LAYOUT_MAX_EXPERTS = 2048,
    LAYOUT_MAX_KV_BYTES = 1 << 15,
    LAYOUT_MAX_WINDOW = 1 << 15,
};

enum { LAYOUT_PAGE_BYTES = 256 << 20, LAYOUT_PAGE_TOKENS = 4096 }; // at most
// Experts are streamed in chunks of about a sixteenth of a block's, so that nearly all of the
// copying overlaps with the computing.
enum { LAYOUT_BLOCK_CHUNKS = 16, LAYOUT_MAX_CHUNK_BYTES = 128 << 20 };
enum { LAYOUT_DRIVER_BYTES = 32 << 20 }; // an estimate for pipelines and command buffers

// Returns the KV cache bytes of one position, in all KV heads.
static uint64_t layout_kv_bytes(const attention *a) {
    return (uint64_t)a->n_kv_heads * gpu_kv_bytes(a);
}

bool gpu_can_run(const plan *p, int index) {
    const residual_block *b = &p->net->blocks[index];
    for (const op *o = p->ops + p->first_op[index]; o < p->ops + p->first_op[index + 1]; o++)
        if (max_int(o->in[0].width, p->net->n_embd) > LAYOUT_MAX_WIDTH) return false;
    if (b->kind == BLOCK_EMBEDDING && p->net->ngrams) return false;
    switch (b->kind) {
    case BLOCK_ATTENTION:
        return layout_kv_bytes(&b->attention) <= LAYOUT_MAX_KV_BYTES &&
               b->attention.window <= LAYOUT_MAX_WINDOW &&
               gpu_attend_shared_bytes(&b->attention, GPU_MIN_QUERIES) <= GPU_LEAST_SHARED_BYTES;
    case BLOCK_DELTA_NET: return b->delta_net.head_size <= LAYOUT_MAX_DELTA_HEAD;
    case BLOCK_CONVOLUTION: return true;
    case BLOCK_FEED_FORWARD: return b->feed_forward.n_experts <= LAYOUT_MAX_EXPERTS;
    default: return p->net->n_vocab <= LAYOUT_MAX_VOCAB;
    }
}

// A block's slots share one allocation, which every driver must allow.
int gpu_most_expert_slots(const feed_forward *f) {
    return (int)min_u64((uint64_t)f->n_experts, INT32_MAX / gpu_slot_bytes(&f->routed));
}

static void layout_need(gpu_layout *l, gpu_buffer buffer, uint64_t count, uint64_t size) {
    l->sizes[buffer] = max_u64(l->sizes[buffer], count * size);
}

// Reserves rows that are compact when they are many.
static void layout_need_compact(gpu_layout *l, gpu_buffer buffer, uint64_t n_rows, uint64_t width) {
    layout_need(l, buffer, min_u64(n_rows, GPU_FEW_ROWS), width * sizeof(float));
    layout_need(l, buffer, n_rows, width * sizeof(uint16_t));
}

// Reserves enough partial results for a whole batch in prefill, and for enough key splits to keep
// the GPU busy in decode.
static void layout_attention(gpu_layout *l, const gpu_config *config, const attention *a) {
    int n_runs = divide_up(config->n_batch * (a->n_heads / a->n_kv_heads), GPU_MAX_QUERIES);
    int n_splits = gpu_max_splits(a, config->n_ctx);
    layout_need(l, GPU_SCRATCH, (uint64_t)max_int(n_runs, n_splits),
                gpu_partial_bytes(a, GPU_MAX_QUERIES));
    layout_need(l, GPU_HALVES, (uint64_t)config->n_batch,
                2 * (uint64_t)(a->n_heads * gpu_padded_dim(a->head_dim)));
}

static void layout_experts(gpu_layout *l, uint64_t n_rows, const op *o) {
    const feed_forward *f = o->feed_forward;
    uint64_t n_choices = n_rows * (uint64_t)(f->n_used + 1);
    layout_need(l, GPU_CHOICES, n_choices, sizeof(gpu_choice));
    layout_need(l, GPU_SORTED, n_choices, sizeof(uint32_t));
    layout_need(l, GPU_TILES, n_choices / GPU_MIN_TILE + (uint64_t)f->n_experts, sizeof(gpu_tile));
    layout_need_compact(l, GPU_SCRATCH, n_rows,
                        (uint64_t)(f->n_used + 1) * (uint64_t)gpu_padded(o->out[0].width));
}

static void layout_stream(gpu_layout *l, const feed_forward *f) {
    const uint64_t one = gpu_slot_bytes(&f->routed);
    const uint64_t usual =
        min_u64(one * (uint64_t)(f->n_experts / LAYOUT_BLOCK_CHUNKS), LAYOUT_MAX_CHUNK_BYTES);
    const uint64_t chunk = gpu_chunk_slabs_bytes(&f->routed) + max_u64(usual, one);
    l->chunk_bytes = max_u64(l->chunk_bytes, (chunk + 255) / 256 * 256);
    layout_need(l, GPU_STREAM, 2, l->chunk_bytes);
    const weight *const matrices[] = {f->routed.gate, f->routed.up, f->routed.down};
    for (int i = 0; i < 3; i++)
        l->stored_rows_bytes =
            max_u64(l->stored_rows_bytes, gpu_rows_bytes(matrices[i], 0, EXPERT_STORE_ROWS));
}

static void layout_op(gpu_layout *l, const gpu_config *config, const op *o) {
    uint64_t n_rows = (uint64_t)config->n_batch;
    for (int i = 0; i < OP_MAX_SLICES; i++) {
        slice s = o->out[i];
        uint64_t n = s.buffer == BUFFER_LOGITS ? min_u64(n_rows, GPU_LM_HEAD_ROWS) : n_rows;
        if (s.width == 0) continue;
        if (gpu_is_compact(l, s.buffer, config->n_batch))
            layout_need_compact(l, (gpu_buffer)s.buffer, n, l->strides[s.buffer]);
        else
            layout_need(l, (gpu_buffer)s.buffer, n, l->strides[s.buffer] * sizeof(float));
    }
    if (o->kind == OP_MATMUL || o->kind == OP_FFN_UP || o->kind == OP_FFN_DOWN)
        layout_need(l, GPU_HALVES, n_rows, 2 * (uint64_t)gpu_padded(o->in[0].width));
    if (o->kind == OP_ROPE_STORE) layout_attention(l, config, o->attention);
    if (o->kind == OP_INDEX)
        layout_need(l, GPU_SCRATCH, min_u64(n_rows, 64),
                    (uint64_t)gpu_index_stride(o->attention, config->n_ctx) * sizeof(uint32_t));
    if (o->kind == OP_FFN_DOWN) layout_experts(l, n_rows, o);
    if (o->kind == OP_FFN_DOWN && gpu_has_stored_experts(config, o->block))
        layout_stream(l, o->feed_forward);
    if (o->kind == OP_HIDDEN)
        layout_need(l, GPU_HIDDEN, GPU_LM_HEAD_ROWS, l->strides[GPU_HIDDEN] * sizeof(float));
}

// The state matrices, and each channel's convolution history, which is padded to four floats.
static uint64_t layout_recurrent_floats(const delta_net *d) {
    uint64_t n = (uint64_t)d->head_size, n_values = (uint64_t)d->n_value_heads * n;
    return n_values * n + 4 * (n_values + 2 * (uint64_t)d->n_key_heads * n);
}

static uint64_t layout_replay_log_floats(const delta_net *d) {
    const uint64_t n = (uint64_t)d->head_size;
    const uint64_t entry = (delta_net_decays_by_channel(d) ? 2 : 1) * n + GPU_LOG_ENTRY_FLOATS;
    return (uint64_t)delta_net_heads(d) * n + (uint64_t)d->n_value_heads * n / GROUP * entry;
}

static bool layout_owns(const gpu_config *config, const op *o) {
    return config->blocks[o->block - config->plan->net->blocks];
}

static void layout_state(gpu_layout *l, const gpu_config *config) {
    const plan *p = config->plan;
    const op *end = p->ops + p->n_ops;
    uint64_t token_bytes = 0;
    for (const op *o = p->ops; o < end; o++)
        if (o->state.kind == OP_STATE_FULL_KV && layout_owns(config, o))
            token_bytes += layout_kv_bytes(o->attention) / (uint64_t)attention_ratio(o->attention);
    int n_ctx = max_int(config->n_ctx, config->n_ctx_loaded);
    l->page_tokens = GPU_KV_TILE;
    while (l->page_tokens < min_int(n_ctx, LAYOUT_PAGE_TOKENS) &&
           2 * (uint64_t)l->page_tokens * token_bytes <= LAYOUT_PAGE_BYTES)
        l->page_tokens *= 2;
    uint64_t fixed_bytes =
        (uint64_t)gpu_padded(divide_up(n_ctx, l->page_tokens)) * sizeof(uint64_t);
    for (const op *o = p->ops; o < end; o++) {
        if (!op_holds_kv_cache(o) || !layout_owns(config, o)) continue;
        uint64_t *used = o->state.kind == OP_STATE_WINDOW_KV ? &fixed_bytes : &l->page_bytes;
        l->cache_offsets[o->state.slot] = (uint32_t)(*used / 16);
        *used +=
            (uint64_t)gpu_page_tiles(l, o->attention) * GPU_KV_TILE * layout_kv_bytes(o->attention);
    }
    l->fixed_floats = fixed_bytes / sizeof(float);
    for (const op *o = p->ops; o < end; o++) {
        if (o->state.kind != OP_STATE_HISTORY || !layout_owns(config, o)) continue;
        l->offsets[o->state.slot] = (uint32_t)l->fixed_floats;
        l->fixed_floats += 2 * op_history_floats(p, o);
    }
    for (const op *o = p->ops; o < end; o++) {
        if (o->state.kind != OP_STATE_RECURRENT || !layout_owns(config, o)) continue;
        l->offsets[o->state.slot] = (uint32_t)(l->fixed_floats + l->recurrent_floats);
        l->recurrent_floats += layout_recurrent_floats(&o->block->delta_net);
        l->replay_log_offsets[o->state.slot] = (uint32_t)l->replay_log_floats;
        l->replay_log_floats +=
            p->net->draft_inputs.n_tentative * layout_replay_log_floats(&o->block->delta_net);
    }
}

void gpu_lay_out(gpu_layout *l, const gpu_config *config) {
    const plan *p = config->plan;
    uint64_t n_rows = (uint64_t)config->n_batch;
    *l = (gpu_layout){.n_batch = config->n_batch, .has_compact_rows = true};
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
        if (o->attention && (o->attention->head_dim % 4 || o->attention->value_head_dim % 4))
            l->has_compact_rows = false;
    for (int i = 0; i < N_BUFFERS; i++) l->strides[i] = (uint32_t)p->widths[i];
    l->strides[GPU_LOGITS] = (uint32_t)gpu_padded(p->net->n_vocab);
    l->strides[GPU_HIDDEN] = l->strides[BUFFER_RESIDUAL];
    l->expert_stride = (uint32_t)gpu_padded(p->net->n_embd);
    layout_need(l, (gpu_buffer)BUFFER_RESIDUAL, n_rows,
                l->strides[BUFFER_RESIDUAL] * sizeof(float));
    layout_need(l, GPU_SCALES, n_rows, sizeof(float));
    layout_need(l, GPU_ROWS, n_rows + 1, sizeof(gpu_row));
    layout_need(l, GPU_SPANS, n_rows + 1, sizeof(gpu_span));
    layout_need(l, GPU_ROPE_FREQS,
                (uint64_t)p->net->ropes[0].n_pairs + (uint64_t)p->net->ropes[1].n_pairs + 1,
                sizeof(uint64_t));
    layout_need(l, GPU_CODEBOOKS, FORMAT_IQ1_M + 1, GPU_CODEBOOK_BYTES);
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
        if (layout_owns(config, o)) layout_op(l, config, o);
    l->host_input_bytes = l->sizes[GPU_ROWS] + l->sizes[GPU_SPANS] + l->sizes[BUFFER_RESIDUAL];
    l->readback_bytes = max_u64(l->sizes[BUFFER_RESIDUAL] + l->sizes[GPU_CHOICES],
                                l->sizes[GPU_LOGITS] + l->sizes[GPU_HIDDEN]);
    l->host_input_bytes += sizeof(uint64_t);
    l->readback_bytes += sizeof(uint64_t);
    layout_state(l, config);
}

footprint gpu_measure(const gpu_config *config, uint64_t *host_bytes) {
    const network *net = config->plan->net;
    gpu_layout l;
    gpu_lay_out(&l, config);
    uint64_t n_pages = (uint64_t)divide_up(config->n_ctx, l.page_tokens);
    footprint f = {.buffers = LAYOUT_DRIVER_BYTES,
                   .session = gpu_state_bytes(&l) + n_pages * l.page_bytes};
    for (int i = 0; i < GPU_N_BUFFERS; i++) f.buffers += l.sizes[i];
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        if (!network_uses(net, config->blocks, w)) continue;
        const int n_experts = gpu_is_stored(config, w)
                                  ? gpu_expert_slots(config, &net->blocks[w->block].feed_forward)
                                  : w->n_experts;
        f.weights += (uint64_t)n_experts * gpu_matrix_bytes(w) + gpu_slabs_bytes(w);
    }
    *host_bytes = l.host_input_bytes + l.readback_bytes + GPU_STAGING_BYTES + l.sizes[GPU_STREAM] +
                  (uint64_t)config->n_threads * l.stored_rows_bytes;
    return f;
}
