// schedule_attention.c: the dispatches that fill the KV cache, attend to it and index it.
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

enum { SCHEDULE_BUSY_WORKGROUPS = 256 }; // several for each of Strix Halo's 40 compute units

static gpu_variant schedule_head_shape(const gpu_scheduler *s, gpu_shader shader) {
    const attention *a = s->op->attention;
    gpu_variant v = gpu_variant_of(shader);
    v.formats[0] = a->key_format->id;
    v.formats[1] = a->value_format->id;
    v.n_heads = a->n_heads;
    v.n_kv_heads = a->n_kv_heads;
    v.head_dim = a->head_dim;
    v.value_head_dim = a->value_head_dim;
    v.window = a->window;
    v.n_selected = a->n_selected;
    if (attention_is_latent(a)) v.head_flags |= GPU_LATENT;
    if (a->sinks) v.head_flags |= GPU_HAS_SINKS;
    if (a->is_ring) v.head_flags |= GPU_IS_RING;
    if (a->sees_span) v.head_flags |= GPU_SEES_SPAN;
    return v;
}

static gpu_heads schedule_heads(gpu_scheduler *s, int n_splits, bool writes) {
    const attention *a = s->op->attention;
    const gpu_layout *l = &s->places->layout;
    schedule_access(s, (gpu_access){GPU_STATE, a->state_slot, a->state_slot + 1, writes});
    return (gpu_heads){.spans = schedule_reads_all(s, GPU_SPANS),
                       .n_spans = s->pass.n_spans,
                       .n_splits = n_splits,
                       .page_tiles = gpu_page_tiles(l, a),
                       .offset = l->cache_offsets[a->state_slot]};
}

void schedule_rope_store(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    const slice *in = s->op->in;
    gpu_dispatch d = {.variant = schedule_head_shape(s, SHADER_rope_store),
                      .count = {a->n_heads + a->n_kv_heads * (in[2].width ? 2 : 1), s->n_rows, 1}};
    d.variant.size = a->rope->n_pairs;
    if (a->rope->adjacent) d.variant.head_flags |= GPU_ADJACENT;
    if (a->norms_values) d.variant.head_flags |= GPU_NORMS_VALUES;
    if (a->q_norm && !a->norms_all_heads) d.variant.head_flags |= GPU_NORMS_QUERIES;
    if (a->k_norm && !a->norms_all_heads) d.variant.head_flags |= GPU_NORMS_KEYS;
    uint64_t n_before = a->rope == s->plan->net->ropes ? 0 : s->plan->net->ropes[0].n_pairs;
    d.arguments.rope_store = (gpu_rope_store){
        .heads = schedule_heads(s, 1, true),
        .rows = schedule_reads_all(s, GPU_ROWS),
        .q = schedule_reads(s, in[0]),
        .k = schedule_reads(s, in[1]),
        .v = schedule_reads(s, in[attention_is_latent(a) ? 3 : 2]),
        .q_norm = schedule_vector(s, a->k_norm_bias ? a->k_norm_bias : a->q_norm),
        .k_norm = schedule_vector(s, a->k_norm),
        .y = schedule_writes(s, s->op->out[0]),
        .queries = schedule_writes_all(s, GPU_HALVES),
        .rope_freqs = schedule_reads_all(s, GPU_ROPE_FREQS) + n_before * sizeof(uint64_t),
        .stride = schedule_stride(s, in[1]),
        .q_stride = schedule_stride(s, in[0]),
        .magnitude = (float)a->rope->magnitude,
        .scale = a->score_scale,
        .epsilon = s->plan->net->norm_epsilon};
    schedule_dispatch(s, d);
}

// Returns the load of attention for one run of queries.
static double schedule_attention_load(const gpu_scheduler *s, int n_queries) {
    const attention *a = s->op->attention;
    double n_halves = (double)gpu_max_keys(a, s->pass.depth) * a->n_kv_heads *
                      (gpu_padded_dim(a->head_dim) + gpu_padded_dim(a->value_head_dim));
    return schedule_load(s, n_halves * n_queries, 2 * n_halves);
}

// Schedules flash attention for runs [first, first + n) of n_queries each, and the merge of its
// partial results. The fewer the runs, the more their keys are split among workgroups.
static void schedule_attend_runs(gpu_scheduler *s, int n_queries, int first, int n,
                                 int n_partials) {
    const attention *a = s->op->attention;
    slice selections = s->op->in[1], out = s->op->out[0];
    // A workgroup takes as many value dimensions as fit its registers. Fewer fit when it both
    // dequantizes the cache and multiplies without matrix units.
    bool is_tight = !s->has_matrix && n_queries > 16 &&
                    (a->key_format->code_bits || a->value_format->code_bits);
    int n_values = min_int(gpu_padded_dim(a->value_head_dim), is_tight ? 128 : 256);
    int n_across = a->n_kv_heads * divide_up(a->value_head_dim, n_values);
    double load = n * schedule_attention_load(s, n_queries);
    int n_splits = (int)fmax(divide_up(SCHEDULE_BUSY_WORKGROUPS, n * n_across), ceil(load));
    n_splits = min_int(min_int(n_splits, gpu_max_splits(a, s->pass.depth)), n_partials / n);

    gpu_dispatch d = {.variant = schedule_head_shape(s, SHADER_attend),
                      .count = {n_across, n, n_splits},
                      .load = load};
    d.variant.tokens = n_queries;
    d.variant.outputs = n_values;
    d.arguments.attend = (gpu_attend){.heads = schedule_heads(s, n_splits, false),
                                      .queries = schedule_reads_all(s, GPU_HALVES),
                                      .selections = schedule_reads(s, selections),
                                      .partials = schedule_writes_all(s, GPU_SCRATCH),
                                      .stride = schedule_stride(s, selections),
                                      .first_run = first};
    schedule_dispatch(s, d);

    d = (gpu_dispatch){.variant = schedule_head_shape(s, SHADER_merge),
                       .count = {n_queries, n, a->n_kv_heads}};
    d.variant.tokens = n_queries;
    d.arguments.attend = (gpu_attend){.heads = schedule_heads(s, n_splits, false),
                                      .partials = schedule_reads_all(s, GPU_SCRATCH),
                                      .sinks = schedule_vector(s, a->sinks),
                                      .y = schedule_writes(s, out),
                                      .stride = schedule_stride(s, out),
                                      .first_run = first};
    schedule_dispatch(s, d);
}

void schedule_attend(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    int group = a->n_heads / a->n_kv_heads,
        n_separate = a->n_selected ? s->n_rows : s->pass.n_spans;
    int n_queries = s->n_rows * group <= 16 * n_separate ? 16 : GPU_MAX_QUERIES;
    int n_runs = a->n_selected ? s->n_rows * divide_up(group, n_queries)
                               : schedule_runs(s, group, n_queries);
    uint64_t n_partials = s->places->layout.sizes[GPU_SCRATCH] / gpu_partial_bytes(a, n_queries);
    n_partials = min_u64(n_partials, UINT16_MAX); // the workgroups per axis that Vulkan guarantees
    int most = (int)fmax(fmin(1 / schedule_attention_load(s, n_queries), (double)n_partials), 1);
    for (int first = 0; first < n_runs; first += most)
        schedule_attend_runs(s, n_queries, first, min_int(most, n_runs - first), (int)n_partials);
}

static gpu_index schedule_index_arguments(gpu_scheduler *s, int first_row, int n_splits) {
    return (gpu_index){.heads = schedule_heads(s, n_splits, false),
                       .rows = schedule_reads_all(s, GPU_ROWS),
                       .stride = schedule_stride(s, s->op->in[1]),
                       .y_stride = schedule_stride(s, s->op->out[0]),
                       .first_row = first_row,
                       .depth = s->pass.depth};
}

// The sparse-attention indexer scores every position and then takes the top k, for as many rows at
// a time as the scratch buffer has room for.
void schedule_index(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    int depth = s->pass.depth, n_splits = min_int(divide_up(depth, 128), SCHEDULE_BUSY_WORKGROUPS);
    int most =
        (int)min_u64(s->places->layout.sizes[GPU_SCRATCH] / sizeof(uint32_t) / (uint64_t)depth,
                     (uint64_t)s->n_rows);
    for (int first = 0; first < s->n_rows; first += most) {
        int n = min_int(most, s->n_rows - first);
        double n_halves = (double)n * depth * a->head_dim;
        gpu_dispatch d = {.variant = schedule_head_shape(s, SHADER_score),
                          .arguments.index = schedule_index_arguments(s, first, n_splits),
                          .count = {n_splits, n, 1},
                          .load = schedule_load(s, 8 * n_halves * a->n_heads,
                                                2 * n_halves)}; // with no matrix units
        d.arguments.index.queries = schedule_reads_all(s, GPU_HALVES);
        d.arguments.index.gates = schedule_reads(s, s->op->in[1]);
        d.arguments.index.ranks = schedule_writes_all(s, GPU_SCRATCH);
        schedule_dispatch(s, d);

        d = (gpu_dispatch){.variant = gpu_variant_of(SHADER_top_k),
                           .arguments.index = schedule_index_arguments(s, first, 1),
                           .count = {1, n, 1},
                           .load = schedule_load(s, 0, 24.0 * n * depth)};
        d.variant.size = s->op->out[0].width;
        d.arguments.index.ranks = schedule_reads_all(s, GPU_SCRATCH);
        d.arguments.index.y = schedule_writes(s, s->op->out[0]);
        schedule_dispatch(s, d);
    }
}

#endif
