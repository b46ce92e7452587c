// memory.c: what the CPU device allocates. The budget is measured by the code that allocates.
#include "cpu/context.h"
#include "os/os.h"

// Hands out memory from an arena or, if there is no arena, only counts it. After one allocation
// fails, later ones return NULL.
typedef struct tally {
    arena *arena;
    infer_error *err;
    uint64_t bytes;
    bool failed;
} tally;

// The largest of each size among the blocks that the device owns. Scratch memory is sized by these.
typedef struct extents {
    int input_width;      // of an op that prepares its input for a matmul
    int float_width;      // of an op that norms, gates or rounds its input first
    int activation_width; // of an MoE block, for all of a token's experts
    int n_experts, n_choices;
    int head_size, partial_floats, delta_size;
    bool has_indexer, is_encoder;
    size_t row_partial_floats, text_scratch_floats, staging_bytes;
} extents;

static void *memory_take(tally *t, uint64_t count, uint64_t size) {
    t->bytes += count * size + (uint64_t)2 * CACHE_LINE;
    if (!t->arena || t->failed) return NULL;
    void *memory = arena_reserve(t->arena, (size_t)count, (size_t)size, t->err);
    t->failed = !memory;
    if (memory) machine_prefer_huge_pages(memory, (size_t)(count * size));
    return memory;
}

// The floats from one row to the next: an odd number of cache lines, so that a column does not fall
// into one cache set.
static size_t memory_stride(int width) { return (size_t)round_up(width, GROUP) + 16; }

static bool memory_rounds_input(const op *o) {
    if (o->kind != OP_FFN_UP) return cpu_input_rounding(o, o->matrices, o->n_matrices).is_bf16;
    const feed_forward *f = o->feed_forward;
    const weight *const matrices[] = {f->dense.gate, f->dense.up, f->routed.gate, f->routed.up};
    return cpu_input_rounding(o, matrices, 4).is_bf16;
}

static void memory_extend_by_op(extents *e, const op *o, int n_ctx) {
    if (o->kind == OP_MATMUL || o->kind == OP_FFN_UP)
        e->input_width = max_int(e->input_width, o->in[0].width);
    if (o->norm || o->gate || memory_rounds_input(o) || o->kind == OP_LAYER_NORM)
        e->float_width = max_int(e->float_width, o->in[0].width);
    if (o->kind == OP_FFN_UP) {
        if (o->feed_forward->n_used)
            e->activation_width = max_int(e->activation_width, o->out[0].width);
        e->n_experts = max_int(e->n_experts, o->feed_forward->n_experts + 1);
        e->n_choices = max_int(e->n_choices, o->feed_forward->n_used + 1);
    }
    const attention *a = o->attention;
    if (a) e->head_size = max_int(e->head_size, max_int(a->head_dim, a->value_head_dim));
    if (o->kind == OP_DELTA_RULE)
        e->delta_size = max_int(e->delta_size, o->block->delta_net.head_size);
    if (o->kind == OP_INDEX) e->has_indexer = true;
    if (a && o->kind == OP_ATTEND_TEXT)
        e->text_scratch_floats = max_u64(e->text_scratch_floats, cpu_text_scratch_floats(a, n_ctx));
    if (a && o->kind == OP_ATTEND) {
        e->partial_floats = max_int(e->partial_floats, cpu_partial_floats(a));
        e->row_partial_floats =
            max_u64(e->row_partial_floats, (size_t)a->n_heads * (size_t)cpu_partial_floats(a) *
                                               (size_t)cpu_attended_chunks(a, n_ctx));
    }
}

static extents memory_extents(const cpu_config *config) {
    const plan *p = config->plan;
    extents e = {.is_encoder = p->net->is_encoder};
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
        if (config->blocks[o->block - p->net->blocks]) memory_extend_by_op(&e, o, config->n_ctx);
    for (const weight *w = p->net->weights; w < p->net->weights + p->net->n_weights; w++) {
        if (!network_uses(p->net, config->blocks, w)) continue;
        e.staging_bytes = max_u64(e.staging_bytes, cpu_staging_bytes(w));
    }
    return e;
}

static operand memory_operand(tally *t, const extents *e, int n_rows) {
    operand o = {.float_stride = memory_stride(e->float_width),
                 .group_stride = (size_t)divide_up(e->input_width, GROUP)};
    o.floats = memory_take(t, (uint64_t)n_rows * o.float_stride, sizeof(float));
    o.groups = memory_take(t, (uint64_t)n_rows * o.group_stride, sizeof *o.groups);
    return o;
}

static workspace memory_workspace(tally *t, const extents *e, int n_batch) {
    uint64_t n_choices = (uint64_t)n_batch * (uint64_t)e->n_choices;
    uint64_t tile_groups =
        (uint64_t)min_int(n_batch, TILE_TOKENS) * (uint64_t)(e->input_width / GROUP);
    workspace ws = {.prepared = memory_operand(t, e, FEW_ROWS)};
    ws.gathered = memory_take(t, tile_groups, sizeof *ws.gathered);
    ws.remainders.groups = memory_take(t, e->is_encoder ? tile_groups : 0, sizeof *ws.gathered);
    ws.staging = memory_take(t, e->staging_bytes, 1);
    ws.choices = memory_take(t, (uint64_t)FEW_ROWS * (uint64_t)e->n_choices, sizeof(expert_choice));
    ws.sorted = memory_take(t, n_choices, sizeof(expert_choice));
    ws.expert_ends = memory_take(t, (uint64_t)e->n_experts + 1, sizeof(int));
    ws.tiles =
        memory_take(t, (uint64_t)e->n_experts + n_choices / TILE_TOKENS, sizeof(expert_tile));
    ws.scores = memory_take(t, QUERY_BLOCK, SCORE_STRIDE * sizeof(float));
    ws.head = memory_take(t, memory_stride(e->head_size), sizeof(float));
    ws.query_groups =
        memory_take(t, QUERY_BLOCK, (size_t)(e->head_size / GROUP) * sizeof(activation_group));
    ws.kv_panel =
        memory_take(t, PANEL_ROWS, max_u64(2 * (size_t)e->head_size, KV_CHUNK * sizeof(float)));
    ws.halves = memory_take(t, cpu_query_stride(e->head_size), sizeof *ws.halves);
    ws.integers = memory_take(t, cpu_query_stride(e->head_size), sizeof *ws.integers);
    ws.queries = memory_take(t, QUERY_BLOCK, cpu_query_stride(e->head_size) * sizeof *ws.queries);
    ws.weights = memory_take(t, QUERY_BLOCK, KV_CHUNK * sizeof *ws.weights);
    ws.text_scratch = memory_take(t, e->text_scratch_floats, sizeof(float));
    ws.tentative = memory_take(t, STATE_SLICE, (size_t)e->delta_size * sizeof(float));
    for (int i = 0; i < COUNT_OF(ws.sums); i++)
        ws.sums[i] = memory_take(t, TILE_TOKENS, PANEL_ROWS * sizeof(float));
    for (int i = 0; i < COUNT_OF(ws.partials); i++)
        ws.partials[i] = memory_take(t, QUERY_BLOCK, (size_t)e->partial_floats * sizeof(float));
    return ws;
}

static void memory_buffers(tally *t, cpu *c) {
    const cpu_config *config = &c->config;
    const network *net = config->plan->net;
    const extents e = memory_extents(config);
    uint64_t n_rows = (uint64_t)config->n_batch;
    for (int i = 0; i < N_BUFFERS; i++) {
        c->strides[i] = memory_stride(config->plan->widths[i]);
        c->buffers[i] = memory_take(t, n_rows * c->strides[i], sizeof(float));
    }
    c->prepared = memory_operand(t, &e, config->n_batch);
    c->choices = memory_take(t, n_rows * (uint64_t)e.n_choices, sizeof(expert_choice));
    c->activations =
        memory_take(t, n_rows * (uint64_t)(e.activation_width / GROUP), sizeof *c->activations);
    c->rotations =
        memory_take(t, n_rows * ((uint64_t)net->ropes[0].n_pairs + (uint64_t)net->ropes[1].n_pairs),
                    2 * sizeof(float));
    c->n_partial_floats = (size_t)min_int(config->n_batch, FEW_ROWS) * e.row_partial_floats;
    c->partials = memory_take(t, c->n_partial_floats, sizeof(float));
    if (net->ngrams && config->blocks[0])
        c->ngrams.rows =
            memory_take(t, 2 * n_rows * (uint64_t)ngram_heads(net->ngrams), sizeof(int));
    c->span_sessions = memory_take(t, n_rows, sizeof(cpu_session *));
    c->rows = memory_take(t, n_rows, sizeof *c->rows);
    if (config->profiler.hook)
        c->times = memory_take(t, (uint64_t)config->plan->n_ops + 1, sizeof(double));
    // There is room for any number of NUMA nodes, since the machine that plans a budget may not be
    // this one.
    c->weights =
        memory_take(t, (uint64_t)net->n_weights * THREAD_LAYOUT_MAX_NODES, sizeof *c->weights);
    int n_threads = max_int(config->n_threads, config->n_threads_batch);
    c->n_ranked_rows = e.has_indexer ? min_int(config->n_batch, max_int(n_threads, FEW_ROWS)) : 0;
    c->ranks =
        memory_take(t, (uint64_t)c->n_ranked_rows * (uint64_t)config->n_ctx, sizeof *c->ranks);
    c->shared_sums = memory_take(t, (uint64_t)n_threads * SHARED_SUMS, sizeof *c->shared_sums);
    for (int i = 0; c->shared_sums && i < n_threads * SHARED_SUMS; i++)
        atomic_init(&c->shared_sums[i].n_done, 0);
    c->workspaces = memory_take(t, (uint64_t)n_threads, sizeof(workspace));
    for (int i = 0; i < n_threads; i++) {
        workspace ws = memory_workspace(t, &e, config->n_batch);
        if (c->workspaces) c->workspaces[i] = ws;
    }
}

static uint64_t memory_state_bytes(const cpu_config *config, const op *o, int n_ctx) {
    switch (o->state.kind) {
    case OP_STATE_NONE: break;
    case OP_STATE_FULL_KV:
    case OP_STATE_WINDOW_KV: return cpu_kv_bytes(o->attention, n_ctx, config->n_batch);
    case OP_STATE_HISTORY: return 2 * op_history_floats(config->plan, o) * sizeof(float);
    case OP_STATE_RECURRENT: // the state, its checkpoint, and the replay log
        return 2 * (uint64_t)o->state.bytes +
               cpu_replay_log_bytes(o, config->plan->net->draft_inputs.n_tentative);
    }
    return 0;
}

static void **memory_states(tally *t, const cpu_config *config, int n_ctx) {
    const plan *p = config->plan;
    void **states = memory_take(t, (uint64_t)p->net->n_state_slots, sizeof *states);
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++) {
        if (!config->blocks[o->block - p->net->blocks] || !op_holds_state(o)) continue;
        void *state = memory_take(t, memory_state_bytes(config, o, n_ctx), 1);
        if (states) states[o->state.slot] = state;
    }
    return states;
}

bool cpu_allocate_buffers(cpu *c, infer_error *err) {
    tally t = {.arena = &c->arena, .err = err};
    memory_buffers(&t, c);
    return !t.failed;
}

bool cpu_allocate_states(const cpu *c, cpu_session *s, int n_ctx, infer_error *err) {
    tally t = {.arena = &s->link.arena, .err = err};
    s->states = memory_states(&t, &c->config, n_ctx);
    return !t.failed;
}

footprint cpu_measure(const cpu_config *config) {
    const network *net = config->plan->net;
    tally buffers = {0}, session = {0};
    memory_buffers(&buffers, &(cpu){.config = *config});
    memory_states(&session, config, config->n_ctx);
    footprint f = {.buffers = buffers.bytes, .session = session.bytes};
    f.buffers += sizeof(cpu) + pool_bytes(max_int(config->n_threads, config->n_threads_batch));
    for (int i = 0; i < net->n_weights; i++)
        f.weights += cpu_weight_bytes(config, &net->weights[i]);
    return f;
}
