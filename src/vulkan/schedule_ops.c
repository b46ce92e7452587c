// schedule_ops.c: the loop over a pass's ops, and the dispatches of those that are not products.
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

enum { SCHEDULE_BUSY_WORKGROUPS = 256 }; // several for each of Strix Halo's 40 compute units

static uint32_t schedule_state_offset(const gpu_scheduler *s) {
    return s->places->layout.offsets[s->op->block - s->plan->net->blocks];
}

// The most runs of `size` that the spans can be cut into.
static int schedule_runs(const gpu_scheduler *s, int per_row, int size) {
    return (s->n_rows * per_row - s->pass.n_spans) / size + s->pass.n_spans;
}

static void schedule_embed(gpu_scheduler *s) {
    const weight *table = s->op->block->vocabulary.matrix;
    slice out = s->op->out[0];
    int n_groups = divide_up(out.width, GROUP);
    gpu_dispatch d = {gpu_variant_of(SHADER_embed),
                      .count = {divide_up(n_groups, 64), s->n_rows, 1}};
    gpu_variant_add(&d.variant, table);
    d.arguments.embed = (gpu_embed){schedule_reads_all(s, GPU_ROWS), schedule_slabs(s, table),
                                    schedule_writes(s, out), schedule_stride(s, out), n_groups};
    schedule_dispatch(s, d);
}

static void schedule_select(gpu_scheduler *s) {
    slice x = s->op->out[0];
    if (s->pass.n_outputs == s->n_rows) return;
    gpu_dispatch d = {gpu_variant_of(SHADER_select), .count = {divide_up(x.width, 256), 1, 1}};
    d.arguments.select = (gpu_select){schedule_reads_all(s, GPU_ROWS), schedule_writes(s, x),
                                      schedule_stride(s, x), s->pass.n_outputs};
    schedule_dispatch(s, d);
}

// ---- Attention

static gpu_heads schedule_heads(gpu_scheduler *s, int n_splits) {
    const attention *a = &s->op->block->attention;
    return (gpu_heads){schedule_reads_all(s, GPU_SPANS),
                       s->pass.n_spans,
                       a->n_heads,
                       a->n_kv_heads,
                       a->key_size,
                       a->value_size,
                       s->places->layout.page_tokens / GPU_KV_TILE,
                       schedule_state_offset(s),
                       n_splits};
}

static void schedule_cache(gpu_scheduler *s) {
    const attention *a = &s->op->block->attention;
    const network *net = s->plan->net;
    const slice *in = s->op->in;
    gpu_dispatch d = {gpu_variant_of(SHADER_cache),
                      .count = {a->n_heads + 2 * a->n_kv_heads, s->n_rows, 1}};
    d.variant.size = gpu_head_size(max_int(a->key_size, a->value_size));
    schedule_writes_all(s, GPU_STATE);
    d.arguments.cache = (gpu_cache){.heads = schedule_heads(s, 1),
                                    .rows = schedule_reads_all(s, GPU_ROWS),
                                    .q = schedule_writes(s, in[0]),
                                    .k = schedule_reads(s, in[1]),
                                    .v = schedule_reads(s, in[2]),
                                    .q_norm = schedule_vector(s, a->q_norm),
                                    .k_norm = schedule_vector(s, a->k_norm),
                                    .queries = schedule_writes_all(s, GPU_HALVES),
                                    .turns = schedule_reads_all(s, GPU_TURNS),
                                    .stride = schedule_stride(s, in[0]),
                                    .n_pairs = net->rope.n_pairs,
                                    .adjacent = net->rope.adjacent,
                                    .magnitude = (float)net->rope.magnitude,
                                    .epsilon = net->norm_epsilon};
    schedule_dispatch(s, d);
}

// Of one run of queries.
static double schedule_attention_load(const gpu_scheduler *s, int n_queries) {
    const attention *a = &s->op->block->attention;
    double n_halves = (double)s->pass.depth * a->n_kv_heads *
                      (gpu_head_size(a->key_size) + gpu_head_size(a->value_size));
    return schedule_load(s, n_halves * n_queries, 2 * n_halves);
}

// Runs [first, first + n) of n_queries each. The fewer they are, the more their keys are split.
static void schedule_attend_runs(gpu_scheduler *s, int n_queries, int first, int n,
                                 int n_partials) {
    const attention *a = &s->op->block->attention;
    slice out = s->op->out[0];
    int n_values = min_int(gpu_head_size(a->value_size), 256); // as many as fit the registers
    int n_across = a->n_kv_heads * divide_up(a->value_size, n_values);
    double load = n * schedule_attention_load(s, n_queries);
    int n_splits = (int)fmax(divide_up(SCHEDULE_BUSY_WORKGROUPS, n * n_across), ceil(load));
    n_splits = min_int(min_int(n_splits, divide_up(s->pass.depth, 2 * GPU_KV_TILE)),
                       min_int(n_partials / n, GPU_MAX_SPLITS));

    gpu_dispatch d = {gpu_variant_of(SHADER_attend), .count = {n_across, n, n_splits},
                      .load = load};
    d.variant.tokens = n_queries;
    d.variant.outputs = n_values;
    schedule_reads_all(s, GPU_STATE);
    d.arguments.attend =
        (gpu_attend){schedule_heads(s, n_splits), schedule_reads_all(s, GPU_HALVES),
                     schedule_writes_all(s, GPU_SCRATCH), .first_tile = first};
    schedule_dispatch(s, d);

    d = (gpu_dispatch){gpu_variant_of(SHADER_merge), .count = {n_queries, n, a->n_kv_heads}};
    d.variant.tokens = n_queries;
    d.arguments.attend = (gpu_attend){schedule_heads(s, n_splits),
                                      0,
                                      schedule_reads_all(s, GPU_SCRATCH),
                                      schedule_writes(s, out),
                                      schedule_stride(s, out),
                                      first};
    schedule_dispatch(s, d);
}

static void schedule_attend(gpu_scheduler *s) {
    const attention *a = &s->op->block->attention;
    int group = a->n_heads / a->n_kv_heads;
    int n_queries = s->n_rows * group <= 16 * s->pass.n_spans ? 16 : GPU_MOST_QUERIES;
    int n_runs = schedule_runs(s, group, n_queries);
    uint64_t n_partials = s->places->layout.sizes[GPU_SCRATCH] / gpu_partial_bytes(a, n_queries);
    n_partials = min_u64(n_partials, UINT16_MAX); // the least that an axis of a dispatch may have
    int most = (int)fmax(fmin(1 / schedule_attention_load(s, n_queries), (double)n_partials), 1);
    for (int first = 0; first < n_runs; first += most)
        schedule_attend_runs(s, n_queries, first, min_int(most, n_runs - first), (int)n_partials);
}

// ---- The delta net. Its convolved rows are in the scratch buffer, laid out as the op's input.

static gpu_delta schedule_delta(gpu_scheduler *s) {
    const delta_net *d = &s->op->block->delta_net;
    const slice *in = s->op->in;
    gpu_delta a = {.spans = schedule_reads_all(s, GPU_SPANS),
                   .decay_rate = schedule_vector(s, d->decay_rate),
                   .alpha_bias = schedule_vector(s, d->alpha_bias),
                   .state = schedule_state_offset(s),
                   .checkpoint = (uint32_t)s->places->layout.recurrent_floats,
                   .x_stride = schedule_stride(s, in[0]),
                   .y_stride = schedule_stride(s, s->op->out[0]),
                   .n_spans = s->pass.n_spans,
                   .n_key_heads = d->n_key_heads,
                   .n_value_heads = d->n_value_heads,
                   .tiled = d->tiled,
                   .beta = in[3].first - in[0].first,
                   .alpha = in[4].first - in[0].first};
    for (int i = 0; i < CONV_TAPS; i++) a.taps[i] = schedule_vector(s, d->taps[i]);
    schedule_writes_all(s, GPU_STATE);
    return a;
}

static void schedule_convolve(gpu_scheduler *s) {
    const delta_net *net = &s->op->block->delta_net;
    gpu_dispatch d = {gpu_variant_of(SHADER_convolve), .arguments.delta = schedule_delta(s),
                      .count = {2 * net->n_key_heads + net->n_value_heads,
                                schedule_runs(s, 1, GPU_CONVOLVE_ROWS), 1}};
    d.variant.size = d.variant.outputs = net->head_size;
    for (int i = 1; i < OP_MAX_SLICES; i++) schedule_reads(s, s->op->in[i]);
    d.arguments.delta.x = schedule_reads(s, s->op->in[0]);
    d.arguments.delta.y = schedule_writes_all(s, GPU_SCRATCH);
    schedule_dispatch(s, d);
}

static void schedule_recur(gpu_scheduler *s) {
    const delta_net *net = &s->op->block->delta_net;
    slice out = s->op->out[0];
    double n_floats = (double)out.width * net->head_size;
    gpu_dispatch d = {gpu_variant_of(SHADER_recur), .arguments.delta = schedule_delta(s),
                      .count = {out.width / GROUP, s->pass.n_spans, 1},
                      .load = schedule_load(s, 16 * n_floats * s->n_rows, // with no matrix units
                                            8 * n_floats * s->pass.n_spans)};
    d.variant.size = net->head_size;
    d.arguments.delta.x = schedule_reads_all(s, GPU_SCRATCH);
    d.arguments.delta.y = schedule_writes(s, out);
    schedule_dispatch(s, d);
}

void gpu_schedule(gpu_scheduler *s) {
    const gpu_pass *pass = &s->pass;
    for (s->op = s->plan->ops + pass->first_op; s->op < s->plan->ops + pass->end_op; s->op++) {
        bool is_head = s->op->block->kind == BLOCK_HEAD;
        s->n_rows = is_head               ? pass->n_head_rows
                    : s->op->outputs_only ? pass->n_outputs
                                          : pass->n_rows;
        s->first_row = is_head ? pass->first_output : 0;
        if (s->n_rows == 0) return;
        switch (s->op->kind) {
        case OP_EMBED: schedule_embed(s); break;
        case OP_PROJECT: schedule_project(s); break;
        case OP_CACHE: schedule_cache(s); break;
        case OP_ATTEND: schedule_attend(s); break;
        case OP_CONVOLVE: schedule_convolve(s); break;
        case OP_RECUR: schedule_recur(s); break;
        case OP_EXPAND: schedule_expand(s); break;
        case OP_COMBINE: schedule_combine(s); break;
        case OP_SELECT: schedule_select(s); break;
        case OP_HIDDEN: schedule_hidden(s); break;
        }
    }
}

#endif
