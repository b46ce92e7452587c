// schedule_attention.c: the dispatches that fill the KV cache, attend to it and index it.
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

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
    v.selected_run = a->selected_run;
    v.ratio = (a->compressed && shader != SHADER_rope_store ? a->compressed : a)->pooling.ratio;
    if (a->is_latent) v.head_flags |= GPU_LATENT;
    if (a->sinks) v.head_flags |= GPU_HAS_SINKS;
    if (a->sink_scores) v.head_flags |= GPU_HAS_SINKS | GPU_ROW_SINKS;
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

// Gives a pipeline the shape of the block's RoPE, and returns the address of its frequencies.
static uint64_t schedule_rope(gpu_scheduler *s, gpu_variant *v) {
    const attention *a = s->op->attention;
    const uint64_t n_before = a->rope == s->plan->net->ropes ? 0 : s->plan->net->ropes[0].n_pairs;
    v->size = a->rope->n_pairs;
    v->first_rotated = a->first_rotated;
    if (a->rope->adjacent) v->head_flags |= GPU_ADJACENT;
    return schedule_reads_all(s, GPU_ROPE_FREQS) + n_before * sizeof(uint64_t);
}

void schedule_rope_store(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    const slice *in = s->op->in;
    const int n_stored = (in[1].width > 0) + (in[2].width > 0); // of keys and values
    const slice projected = n_stored ? in[1] : in[0];
    gpu_dispatch d = {.variant = schedule_head_shape(s, SHADER_rope_store),
                      .count = {a->n_heads + a->n_kv_heads * n_stored, s->n_rows, 1}};
    gpu_variant_set_parameters(&d.variant, a->clip, a->log_floor, a->log_gain);
    if (a->clip > 0) d.variant.head_flags |= GPU_CLIPS;
    if (a->k_norm_bias) d.variant.head_flags |= GPU_LAYER_NORM;
    if (a->norms_queries) d.variant.head_flags |= GPU_PLAIN_QUERY_NORM;
    if (a->norms_values) d.variant.head_flags |= GPU_NORMS_VALUES;
    if (a->q_norm && !a->norms_all_heads) d.variant.head_flags |= GPU_NORMS_QUERIES;
    if (a->k_norm && !a->norms_all_heads) d.variant.head_flags |= GPU_NORMS_KEYS;
    d.variant.compact = schedule_compact(s, projected, projected);
    const bool is_traced = s->pass.end_op == s->pass.first_op + 1;
    const weight *q_vector = a->q_scales ? a->q_scales : a->q_norm;
    d.arguments.rope_store =
        (gpu_rope_store){.heads = schedule_heads(s, 1, true),
                         .rows = schedule_reads_all(s, GPU_ROWS),
                         .q = schedule_reads(s, in[0]),
                         .k = schedule_reads(s, in[1]),
                         .v = schedule_reads(s, in[a->is_latent ? 3 : 2]),
                         .q_norm = schedule_vector(s, a->k_norm_bias ? a->k_norm_bias : q_vector),
                         .k_norm = schedule_vector(s, a->k_norm),
                         .y = is_traced ? schedule_writes(s, s->op->out[0]) : 0,
                         .queries = a->n_heads ? schedule_writes_all(s, GPU_HALVES) : 0,
                         .rope_freqs = schedule_rope(s, &d.variant),
                         .stride = schedule_stride(s, projected),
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

// A workgroup takes as many value dimensions as fit its registers. Fewer fit when it both
// dequantizes the cache and multiplies without matrix units.
static int schedule_value_dimensions(const gpu_scheduler *s, int n_queries) {
    const attention *a = s->op->attention;
    const bool is_tight = !s->adapter->has_matrix && n_queries > 32 &&
                          (a->key_format->code_bits || a->value_format->code_bits);
    if (a->value_head_dim <= 64) return 64;
    return a->value_head_dim <= 128 || is_tight ? 128 : 256;
}

// Gives the op's output to the dispatch that finishes attention.
static void schedule_attention_output(gpu_scheduler *s, gpu_dispatch *d) {
    const slice out = s->op->out[0];
    const slice sinks = s->op->in[2];
    d->variant.compact |= schedule_compact(s, sinks, out);
    d->arguments.attend.sinks =
        sinks.width ? schedule_reads(s, sinks) : schedule_vector(s, s->op->attention->sinks);
    if (sinks.width) d->arguments.attend.stride = schedule_stride(s, sinks);
    d->arguments.attend.y = schedule_writes(s, out);
    d->arguments.attend.y_stride = schedule_stride(s, out);
}

// Gives attend.comp any relative bias and any compressed cache.
static void schedule_attention_inputs(gpu_scheduler *s, gpu_dispatch *d) {
    const attention *a = s->op->attention;
    const gpu_layout *l = &s->places->layout;
    const slice bias = s->op->in[3];
    gpu_attend *to = &d->arguments.attend;
    d->variant.size = bias.width / a->n_heads;
    d->variant.compact = schedule_compact(s, bias, (slice){0});
    to->bias = schedule_reads(s, bias);
    to->stride = schedule_stride(s, bias);
    if (!a->compressed) return;
    const int slot = a->compressed->state_slot;
    schedule_access(s, (gpu_access){GPU_STATE, slot, slot + 1, false});
    to->compressed_tiles = gpu_page_tiles(l, a->compressed);
    to->compressed_offset = l->cache_offsets[slot];
}

// Schedules flash attention for runs [first, first + n) of n_queries each. The fewer the runs, the
// more their keys are split among workgroups, whose partial results are then merged.
static void schedule_attend_runs(gpu_scheduler *s, int n_queries, int first, int n,
                                 int n_partials) {
    const attention *a = s->op->attention;
    const slice selections = s->op->in[1];
    const int n_values = schedule_value_dimensions(s, n_queries);
    const int n_across = a->n_kv_heads * divide_up(a->value_head_dim, n_values);
    const double load = n * schedule_attention_load(s, n_queries);

    // Fewer of the large workgroups fit a GPU at once, so fewer keep it busy.
    const int wanted =
        s->adapter->tuning.attention_workgroups / (n_queries > GPU_MIN_QUERIES ? 2 : 1);
    int n_splits = (int)fmax(divide_up(wanted, n * n_across), ceil(load));
    n_splits = min_int(min_int(n_splits, gpu_max_splits(a, s->pass.depth)), n_partials / n);

    // Only the merge undoes the rotations of values, and pads the heads. A few rows always
    // have it, which saves them a pipeline.
    const bool merges = n_splits > 1 || schedule_is_few(s) || a->value_format->code_bits ||
                        attention_rotates_values(a) || a->value_head_dim % GROUP != 0;
    gpu_dispatch d = {.variant = schedule_head_shape(s, SHADER_attend),
                      .count = {n_across, n, n_splits},
                      .load = load};
    d.variant.mode = merges ? GPU_PARTIALS : GPU_STORE;
    d.variant.tokens = n_queries;
    d.variant.outputs = n_values;
    d.arguments.attend = (gpu_attend){.heads = schedule_heads(s, n_splits, false),
                                      .queries = schedule_reads_all(s, GPU_HALVES),
                                      .selections = schedule_reads(s, selections),
                                      .partials = merges ? schedule_writes_all(s, GPU_SCRATCH) : 0,
                                      .selection_stride = schedule_stride(s, selections),
                                      .first_run = first};
    schedule_attention_inputs(s, &d);
    if (merges) {
        schedule_dispatch(s, d);
        d = (gpu_dispatch){.variant = schedule_head_shape(s, SHADER_merge),
                           .count = {n_queries, n, a->n_kv_heads}};
        d.variant.tokens = n_queries;
        d.arguments.attend = (gpu_attend){.heads = schedule_heads(s, n_splits, false),
                                          .partials = schedule_reads_all(s, GPU_SCRATCH),
                                          .first_run = first,
                                          .magnitude = (float)a->rope->magnitude};
    }
    if (attention_rotates_values(a)) {
        d.variant.head_flags |= GPU_UNDOES_ROPE;
        d.arguments.attend.rope_freqs = schedule_rope(s, &d.variant);
    }
    schedule_attention_output(s, &d);
    schedule_dispatch(s, d);
}

// A workgroup takes as many queries as fit its shared memory, unless each span has only a few.
static int schedule_run_queries(const gpu_scheduler *s) {
    const attention *a = s->op->attention;
    const int n_separate = attention_lists_keys(a) ? s->n_rows : s->pass.n_spans;
    if (s->n_rows * (a->n_heads / a->n_kv_heads) <= GPU_MIN_QUERIES * n_separate)
        return GPU_MIN_QUERIES;
    int n = s->adapter->tuning.queries;
    while (n > GPU_MIN_QUERIES && gpu_attend_shared_bytes(a, n) > s->adapter->shared_bytes) n /= 2;
    return n;
}

void schedule_attend(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    const int group = a->n_heads / a->n_kv_heads, n_queries = schedule_run_queries(s);
    int n_runs = attention_lists_keys(a) ? s->n_rows * divide_up(group, n_queries)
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
                       .depth = gpu_index_stride(s->op->attention, s->pass.depth)};
}

// The sparse-attention indexer scores every position and then takes the top k, for as many rows at
// a time as the scratch buffer has room for.
void schedule_index(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    int depth = gpu_index_stride(a, s->pass.depth),
        n_splits = min_int(divide_up(depth, 128), s->adapter->tuning.attention_workgroups);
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
        d.variant.compact = schedule_compact(s, s->op->in[1], (slice){0});
        if (a->gate) d.variant.head_flags |= GPU_HAS_GATES;
        d.arguments.index.queries = schedule_reads_all(s, GPU_HALVES);
        d.arguments.index.gates = schedule_reads(s, s->op->in[1]);
        d.arguments.index.ranks = schedule_writes_all(s, GPU_SCRATCH);
        schedule_dispatch(s, d);

        d = (gpu_dispatch){.variant = gpu_variant_of(SHADER_top_k),
                           .arguments.index = schedule_index_arguments(s, first, 1),
                           .count = {1, n, 1},
                           .load = schedule_load(s, 0, 24.0 * n * depth)};
        d.variant.size = s->op->out[0].width;
        d.variant.tokens = attention_ratio(a);
        d.arguments.index.ranks = schedule_reads_all(s, GPU_SCRATCH);
        d.arguments.index.y = schedule_writes(s, s->op->out[0]);
        schedule_dispatch(s, d);
    }
}

#endif
