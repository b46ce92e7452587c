// schedule_gemm.c: the GEMM dispatches of the matmul and FFN ops, for more than GPU_FEW_ROWS rows.
// One dispatch converts the input to f16, and then each matrix has its own.
#include "base/number.h"
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

static void gemm_prepare(gpu_scheduler *s) {
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.variant.mode = GPU_TO_HALVES;
    d.variant.compact = schedule_compact(s, s->op->in[0], (slice){0});
    d.arguments.prepare = (gpu_prepare){.from = schedule_input(s, &d.variant),
                                        .y = schedule_writes_all(s, GPU_HALVES),
                                        .scales = schedule_writes_all(s, GPU_SCALES),
                                        .stride = gpu_padded(s->op->in[0].width)};
    schedule_dispatch(s, d);
}

// Each expert may end with a tile that is not full.
static int gemm_most_tiles(const gpu_scheduler *s, const feed_forward *f) {
    int n_choices = s->n_rows * f->n_used;
    return n_choices / gpu_expert_tile(s->adapter, f, s->n_rows) + min_int(f->n_experts, n_choices);
}

// Starts a GEMM by `w`. With `up` it is a GPU_FFN_UP whose gate is `w`. The caller sets where the
// results go.
static gpu_dispatch gemm_begin(gpu_scheduler *s, const weight *w, const weight *up) {
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_gemm), .count = {0, 0, 1}};
    gpu_variant *v = &d.variant;
    gpu_variant_add(v, w);
    gpu_variant_add(v, up);
    // The largest tile needs matrix units, and leaves too few registers to fetch F32 weights or two
    // formats. A narrow matrix needs small tiles to have enough workgroups.
    bool is_narrow = w->n_out <= 256, may_be_large = s->adapter->has_matrix &&
                                                     v->formats[0] != FORMAT_F32 &&
                                                     v->formats[1] == GPU_NO_FORMAT;
    v->mode = up ? GPU_FFN_UP : GPU_STORE;
    v->cap = float_to_bits(op_cap(s->plan, s->op));
    if (up) gpu_variant_set_activation(v, s->op->feed_forward);
    v->outputs = is_narrow ? 64 : 128;
    v->tokens = min_int(may_be_large && s->n_rows > 192 ? 128 : 64, s->adapter->tuning.gemm_tokens);
    if (is_narrow || s->n_rows <= 32) v->tokens = 32;
    d.count[0] = divide_up(w->n_out, (int)v->outputs / (up ? 2 : 1));
    d.count[1] = divide_up(s->n_rows, (int)v->tokens);
    d.load = schedule_product_load(s, w, s->n_rows) + schedule_product_load(s, up, s->n_rows);
    d.arguments.gemm = (gpu_gemm){.x = schedule_reads_all(s, GPU_HALVES),
                                  .scales = schedule_reads_all(s, GPU_SCALES),
                                  .slabs = {schedule_slabs(s, w), up ? schedule_slabs(s, up) : 0},
                                  .x_stride = gpu_padded(s->op->in[0].width),
                                  .n_rows = s->n_rows,
                                  .n_out = gpu_padded(w->n_out),
                                  .expert_slabs = gpu_expert_slabs(w)};
    return d;
}

// Makes a GEMM a grouped one, which takes its tokens from the choices sorted by expert.
static void gemm_by_expert(gpu_scheduler *s, gpu_dispatch *d, const feed_forward *f) {
    const gpu_pass *pass = &s->pass;
    gpu_gemm *a = &d->arguments.gemm;
    d->variant.tokens = gpu_expert_tile(s->adapter, f, s->n_rows);
    d->count[1] = pass->n_tiles ? pass->end_tile - pass->first_tile : gemm_most_tiles(s, f);
    d->load *= (double)d->count[1] * d->variant.tokens / s->n_rows;
    a->tiles = schedule_reads_all(s, GPU_TILES) + (uint64_t)pass->first_tile * sizeof(gpu_tile);
    a->sorted = schedule_reads_all(s, GPU_SORTED);
    if (!pass->n_tiles) return;
    a->slabs[0] =
        schedule_reads_all(s, GPU_STREAM) + (uint64_t)pass->half * s->places->layout.chunk_bytes;
    if (a->slabs[1]) a->slabs[1] = a->slabs[0] + gpu_slabs_bytes(f->routed.gate);
}

static void gemm_finish(gpu_scheduler *s, gpu_dispatch d, slice out) {
    if (s->op->adds) d.variant.mode = GPU_ADD;
    d.variant.compact = schedule_compact(s, (slice){0}, out);
    d.arguments.gemm.y = schedule_writes(s, out);
    d.arguments.gemm.y_stride = schedule_stride(s, out);
    schedule_dispatch(s, d);
}

static void gemm_sort(gpu_scheduler *s, const feed_forward *f) {
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_sort), .count = {1, 1, 1}};
    d.variant.size = f->n_experts;
    d.variant.tokens = gpu_expert_tile(s->adapter, f, s->n_rows);
    d.arguments.sort = (gpu_sort){.choices = schedule_reads_all(s, GPU_CHOICES),
                                  .sorted = schedule_writes_all(s, GPU_SORTED),
                                  .tiles = schedule_writes_all(s, GPU_TILES),
                                  .n_rows = s->n_rows,
                                  .n_used = f->n_used,
                                  .n_tiles = gemm_most_tiles(s, f)};
    schedule_dispatch(s, d);
}

void gemm_matmul(gpu_scheduler *s) {
    const op *o = s->op;
    gemm_prepare(s);
    for (int i = 0; i < o->n_matrices; i++) {
        const weight *w = o->matrices[i];
        gpu_dispatch d = gemm_begin(s, w, NULL);
        d.count[2] = w->n_experts;
        d.load *= w->n_experts;
        d.arguments.gemm.x_slot = w->n_in;
        d.arguments.gemm.y_slot = w->n_out;
        gemm_finish(s, d, o->out[i]);
    }
}

void gemm_ffn_up(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    slice out = s->op->out[0];
    int n_dense = plan_expert_column(f, 0);
    const bool starts_op = s->pass.first_tile == 0;
    if (starts_op && f->n_used) gemm_sort(s, f);

    // The op before is the router, which has usually prepared the same input.
    if (starts_op && (!f->n_used || s->op[-1].norm != s->op->norm)) gemm_prepare(s);
    if (starts_op && n_dense > 0)
        gemm_finish(s, gemm_begin(s, f->dense.gate, f->dense.up),
                    (slice){out.buffer, out.first, n_dense});
    if (!f->n_used) return;
    gpu_dispatch d = gemm_begin(s, f->routed.gate, f->routed.up);
    gemm_by_expert(s, &d, f);
    d.arguments.gemm.y_slot = gpu_expert_width(f);
    gemm_finish(s, d, (slice){out.buffer, out.first + n_dense, out.width - n_dense});
}

// Schedules the routed or the dense down projection into the scratch buffer, where each row has the
// outputs of its choices side by side.
static void gemm_down(gpu_scheduler *s, const feed_forward *f, bool is_routed) {
    int width = gpu_padded(s->op->out[0].width), dense_at = f->n_used * width;
    gpu_dispatch d = gemm_begin(s, (is_routed ? f->routed : f->dense).down, NULL);
    gpu_gemm *a = &d.arguments.gemm;
    if (is_routed) {
        gemm_by_expert(s, &d, f);
        a->x += 2 * (uint64_t)plan_expert_column(f, 0);
        a->x_slot = gpu_expert_width(f);
        a->y_slot = width;
    }
    a->y = schedule_access(s, is_routed ? (gpu_access){GPU_SCRATCH, 0, dense_at, true}
                                        : (gpu_access){GPU_SCRATCH, dense_at, INT_MAX, true});
    a->y_stride = dense_at + width;
    d.variant.compact = GPU_COMPACT_OUTPUT;
    schedule_dispatch(s, d);
}

void gemm_ffn_down(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    if (s->pass.first_tile == 0) {
        gemm_prepare(s);
        if (f->dense.down) gemm_down(s, f, false);
    }
    gemm_down(s, f, true);
}

#endif
