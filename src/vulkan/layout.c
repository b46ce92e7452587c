// layout.c: see layout.h.
#include "vulkan/layout.h"

// What the shaders' shared memory, workgroups and 32-bit indices have room for.
enum {
    LAYOUT_MAX_WIDTH = 1 << 17,
    LAYOUT_MAX_VOCAB = 1 << 20,
    LAYOUT_MAX_DELTA_HEAD = 256,
    LAYOUT_MAX_EXPERTS = 2048,
    LAYOUT_MAX_KV_WIDTH = 1 << 14,
};

enum { LAYOUT_PAGE_BYTES = 256 << 20, LAYOUT_PAGE_TOKENS = 4096 }; // at most
enum { LAYOUT_DRIVER_BYTES = 32 << 20 }; // a guess at pipelines and command buffers

static int layout_kv_width(const attention *a) {
    return a->n_kv_heads * (gpu_head_size(a->key_size) + gpu_head_size(a->value_size));
}

bool gpu_can_run(const plan *p, int index) {
    const residual_block *b = &p->net->blocks[index];
    for (const op *o = p->ops + p->first_op[index]; o < p->ops + p->first_op[index + 1]; o++)
        if (max_int(o->in[0].width, p->net->width) > LAYOUT_MAX_WIDTH) return false;
    switch (b->kind) {
    case BLOCK_ATTENTION: return layout_kv_width(&b->attention) <= LAYOUT_MAX_KV_WIDTH;
    case BLOCK_DELTA_NET: return b->delta_net.head_size <= LAYOUT_MAX_DELTA_HEAD;
    case BLOCK_FEED_FORWARD: return b->feed_forward.n_experts <= LAYOUT_MAX_EXPERTS;
    default: return p->net->n_vocab <= LAYOUT_MAX_VOCAB;
    }
}

static void layout_need(gpu_layout *l, gpu_buffer buffer, uint64_t count, uint64_t size) {
    l->sizes[buffer] = max_u64(l->sizes[buffer], count * size);
}

// There are enough partial results for a whole batch, and to keep the GPU busy with a few rows.
static void layout_attention(gpu_layout *l, const gpu_config *config, const attention *a) {
    int n_runs = divide_up(config->n_batch * (a->n_heads / a->n_kv_heads), GPU_MOST_QUERIES);
    int n_splits = min_int(divide_up(config->n_ctx, 2 * GPU_KV_TILE), GPU_MAX_SPLITS);
    layout_need(l, GPU_SCRATCH, (uint64_t)max_int(n_runs, n_splits),
                gpu_partial_bytes(a, GPU_MOST_QUERIES));
    layout_need(l, GPU_HALVES, (uint64_t)config->n_batch,
                2 * (uint64_t)(a->n_heads * gpu_head_size(a->key_size)));
}

static void layout_experts(gpu_layout *l, uint64_t n_rows, const feed_forward *f) {
    uint64_t n_choices = n_rows * (uint64_t)(f->n_used + 1);
    layout_need(l, GPU_CHOICES, n_choices, sizeof(gpu_choice));
    layout_need(l, GPU_SORTED, n_choices, sizeof(uint32_t));
    layout_need(l, GPU_TILES, n_choices / GPU_LEAST_TILE + (uint64_t)f->n_experts,
                sizeof(gpu_tile));
    layout_need(l, GPU_SCRATCH, n_choices, l->strides[BUFFER_RESIDUAL] * sizeof(float));
}

static void layout_op(gpu_layout *l, const gpu_config *config, const op *o) {
    uint64_t n_rows = (uint64_t)config->n_batch;
    for (int i = 0; i < OP_MAX_SLICES; i++) {
        slice s = o->out[i];
        uint64_t n = s.buffer == BUFFER_LOGITS ? min_u64(n_rows, GPU_HEAD_ROWS) : n_rows;
        if (s.width) layout_need(l, (gpu_buffer)s.buffer, n, l->strides[s.buffer] * sizeof(float));
    }
    if (o->kind == OP_PROJECT || o->kind == OP_EXPAND || o->kind == OP_COMBINE)
        layout_need(l, GPU_HALVES, n_rows, 2 * (uint64_t)gpu_padded(o->in[0].width));
    if (o->kind == OP_ATTEND) layout_attention(l, config, &o->block->attention);
    if (o->kind == OP_COMBINE) layout_experts(l, n_rows, &o->block->feed_forward);
    if (o->kind == OP_CONVOLVE)
        layout_need(l, GPU_SCRATCH, n_rows, l->strides[o->in[0].buffer] * sizeof(float));
    if (o->kind == OP_HIDDEN)
        layout_need(l, GPU_HIDDEN, GPU_HEAD_ROWS, l->strides[GPU_HIDDEN] * sizeof(float));
}

// Each channel's history is padded to four.
static uint64_t layout_recurrent_floats(const delta_net *d) {
    uint64_t n = (uint64_t)d->head_size, n_values = (uint64_t)d->n_value_heads * n;
    return n_values * n + 4 * (n_values + 2 * (uint64_t)d->n_key_heads * n);
}

static void layout_state(gpu_layout *l, const gpu_config *config) {
    const network *net = config->plan->net;
    uint64_t token_bytes = 0;
    for (int i = 0; i < net->n_blocks; i++)
        if (config->blocks[i] && net->blocks[i].kind == BLOCK_ATTENTION)
            token_bytes += 2 * (uint64_t)layout_kv_width(&net->blocks[i].attention);
    l->page_tokens = GPU_KV_TILE;
    while (l->page_tokens < min_int(config->n_ctx, LAYOUT_PAGE_TOKENS) &&
           2 * (uint64_t)l->page_tokens * token_bytes <= LAYOUT_PAGE_BYTES)
        l->page_tokens *= 2;
    l->table_floats = (uint64_t)gpu_padded(2 * divide_up(config->n_ctx, l->page_tokens));
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = &net->blocks[i];
        if (config->blocks[i] && b->kind == BLOCK_ATTENTION) {
            l->offsets[i] = (uint32_t)l->page_bytes;
            l->page_bytes +=
                2 * (uint64_t)l->page_tokens * (uint64_t)layout_kv_width(&b->attention);
        } else if (config->blocks[i] && b->kind == BLOCK_DELTA_NET) {
            l->offsets[i] = (uint32_t)(l->table_floats + l->recurrent_floats);
            l->recurrent_floats += layout_recurrent_floats(&b->delta_net);
        }
    }
}

void gpu_lay_out(gpu_layout *l, const gpu_config *config) {
    const plan *p = config->plan;
    uint64_t n_rows = (uint64_t)config->n_batch;
    *l = (gpu_layout){0};
    for (int i = 0; i < N_BUFFERS; i++) l->strides[i] = (uint32_t)p->widths[i];
    l->strides[GPU_LOGITS] = (uint32_t)gpu_padded(p->net->n_vocab);
    l->strides[GPU_HIDDEN] = l->strides[BUFFER_RESIDUAL];
    layout_need(l, (gpu_buffer)BUFFER_RESIDUAL, n_rows,
                l->strides[BUFFER_RESIDUAL] * sizeof(float));
    layout_need(l, GPU_SCALES, n_rows, sizeof(float));
    layout_need(l, GPU_ROWS, n_rows + 1, sizeof(gpu_row));
    layout_need(l, GPU_SPANS, n_rows + 1, sizeof(gpu_span));
    layout_need(l, GPU_TURNS, (uint64_t)p->net->rope.n_pairs, sizeof(uint64_t));
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
        if (config->blocks[o->block - p->net->blocks]) layout_op(l, config, o);
    l->inbox_bytes = l->sizes[GPU_ROWS] + l->sizes[GPU_SPANS] + l->sizes[BUFFER_RESIDUAL];
    l->outbox_bytes =
        max_u64(l->sizes[BUFFER_RESIDUAL], l->sizes[GPU_LOGITS] + l->sizes[GPU_HIDDEN]);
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
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (network_uses(net, config->blocks, w))
            f.weights +=
                (uint64_t)w->n_experts *
                (gpu_rows_bytes(w, 0, w->n_out) + (uint64_t)gpu_expert_slabs(w) * sizeof(gpu_slab));
    *host_bytes = l.inbox_bytes + l.outbox_bytes + GPU_STAGING_BYTES;
    return f;
}
