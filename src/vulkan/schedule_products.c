// schedule_products.c: the dispatches of the matmul and FFN ops. Up to GPU_FEW_ROWS rows, an op is
// one mat-vec. For more, one dispatch converts the input to f16, and each matrix gets a GEMM.
#include "base/number.h"
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

static bool products_are_few(const gpu_scheduler *s) { return s->n_rows <= GPU_FEW_ROWS; }

static gpu_input products_input(gpu_scheduler *s, gpu_variant *v) {
    const op *o = s->op;
    slice x = o->in[0], gates = o->gate || o->kind == OP_NORM ? o->in[1] : (slice){0};
    v->gate = o->gate;
    if (o->norm) v->norm = o->norm->n_out == x.width ? GPU_WHOLE_ROW : o->norm->n_out;
    return (gpu_input){.x = schedule_reads(s, x),
                       .gates = schedule_reads(s, gates),
                       .norm = schedule_vector(s, o->norm),
                       .stride = schedule_stride(s, x),
                       .gate_stride = schedule_stride(s, gates),
                       .width = x.width,
                       .epsilon = s->plan->net->norm_epsilon};
}

// Returns the load of multiplying `n_tokens` by a weight. In a MoE, each token reads at most one
// expert's matrix.
static double products_load(const gpu_scheduler *s, const weight *w, int n_tokens) {
    if (!w) return 0;
    double bytes = (double)weight_bytes(w) * fmin((double)n_tokens / w->n_experts, 1);
    return schedule_load(s, (double)w->n_in * w->n_out * n_tokens, bytes);
}

// ---- Mat-vec, for a few rows

// One workgroup handles all the tokens, except in a MoE, where each token has its own experts.
static gpu_dispatch products_begin_matvec(gpu_scheduler *s, uint32_t mode, slice out, int n_used) {
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_matvec),
                      .count = {0, n_used ? s->n_rows : 1, 1}};
    // A workgroup takes two panels of a tall matrix. Otherwise it takes one, to have enough
    // workgroups.
    bool is_tall = (mode == GPU_STORE || mode == GPU_ADD) && out.width > 4096;
    d.variant.mode = mode;
    d.variant.cap = float_to_bits(op_cap(s->plan, s->op));
    if (mode == GPU_FFN_UP) d.variant.activation = s->op->feed_forward->activation;
    d.variant.tokens = n_used ? 1 : s->n_rows;
    d.variant.outputs = (is_tall ? 2 : 1) * GPU_PANEL_ROWS;
    d.count[0] = gpu_padded(out.width) / d.variant.outputs;
    d.arguments.matvec = (gpu_matvec){.from = products_input(s, &d.variant),
                                      .slabs = s->places->slabs,
                                      .choices = n_used ? schedule_reads_all(s, GPU_CHOICES) : 0,
                                      .y = schedule_writes(s, out),
                                      .stride = schedule_stride(s, out),
                                      .n_used = n_used};
    return d;
}

static void products_add_part(gpu_scheduler *s, gpu_dispatch *d, int part, const weight *w,
                              int n_used) {
    if (!w) return;
    gpu_variant_add(&d->variant, w);
    d->arguments.matvec.parts[part] = s->places->first_slab[w->id];
    d->arguments.matvec.expert_slabs = gpu_expert_slabs(w); // the routed parts come last
    d->load += products_load(s, w, s->n_rows * n_used);
}

static void products_matmul_few(gpu_scheduler *s) {
    const op *o = s->op;
    slice out = o->out[0], last = o->out[o->n_matrices - 1];
    out.width = last.first + last.width - out.first;
    gpu_dispatch d = products_begin_matvec(s, o->adds ? GPU_ADD : GPU_STORE, out, 0);
    d.count[2] = o->matrices[0]->n_experts;
    d.count[0] = gpu_padded(out.width) / d.count[2] / d.variant.outputs;
    for (int i = 0; i < o->n_matrices; i++) {
        products_add_part(s, &d, i, o->matrices[i], (int)d.count[2]);
        d.arguments.matvec.ends[i] =
            o->out[i].first + gpu_padded(o->matrices[i]->n_out) - out.first;
    }
    schedule_dispatch(s, d);
}

static int products_expert_width(const feed_forward *f) {
    return f->n_used ? gpu_padded(f->routed.up->n_out) : 0;
}

// `matrices` are the dense ones, then as many routed ones.
static void products_experts_few(gpu_scheduler *s, uint32_t mode, const weight *const *matrices,
                                 int n) {
    const feed_forward *f = s->op->feed_forward;
    gpu_dispatch d = products_begin_matvec(s, mode, s->op->out[0], f->n_used);
    d.variant.size = products_expert_width(f);
    d.arguments.matvec.ends[0] = plan_expert_column(f, 0);
    for (int i = 0; i < n; i++) products_add_part(s, &d, i, matrices[i], i < n / 2 ? 1 : f->n_used);
    schedule_dispatch(s, d);
}

// ---- GEMM, for many rows

static void products_prepare(gpu_scheduler *s) {
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.variant.mode = GPU_TO_HALVES;
    d.arguments.prepare = (gpu_prepare){.from = products_input(s, &d.variant),
                                        .y = schedule_writes_all(s, GPU_HALVES),
                                        .scales = schedule_writes_all(s, GPU_SCALES),
                                        .stride = gpu_padded(s->op->in[0].width)};
    schedule_dispatch(s, d);
}

static int products_expert_tile(const gpu_scheduler *s, const feed_forward *f) {
    return s->n_rows * f->n_used > 16 * f->n_experts ? 2 * GPU_MIN_TILE : GPU_MIN_TILE;
}

// Each expert may end with a tile that is not full.
static int products_most_tiles(const gpu_scheduler *s, const feed_forward *f) {
    int n_choices = s->n_rows * f->n_used;
    return n_choices / products_expert_tile(s, f) + min_int(f->n_experts, n_choices);
}

// Starts a GEMM by `w`. With `up` it is a GPU_FFN_UP whose gate is `w`. The caller sets where the
// results go.
static gpu_dispatch products_begin_gemm(gpu_scheduler *s, const weight *w, const weight *up) {
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_gemm), .count = {0, 0, 1}};
    gpu_variant *v = &d.variant;
    gpu_variant_add(v, w);
    gpu_variant_add(v, up);
    // The largest tile needs matrix units, and leaves too few registers to fetch F32 weights or two
    // formats. A narrow matrix needs small tiles to have enough workgroups.
    bool is_narrow = w->n_out <= 256, may_be_large = s->has_matrix && v->formats[0] != FORMAT_F32 &&
                                                     v->formats[1] == GPU_NO_FORMAT;
    v->mode = up ? GPU_FFN_UP : GPU_STORE;
    v->cap = float_to_bits(op_cap(s->plan, s->op));
    if (up) v->activation = s->op->feed_forward->activation;
    v->outputs = is_narrow ? 64 : 128;
    v->tokens = may_be_large && s->n_rows > 192 ? 128 : 64;
    if (is_narrow || s->n_rows <= 32) v->tokens = 32;
    d.count[0] = divide_up(w->n_out, (int)v->outputs / (up ? 2 : 1));
    d.count[1] = divide_up(s->n_rows, (int)v->tokens);
    d.load = products_load(s, w, s->n_rows) + products_load(s, up, s->n_rows);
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
static void products_by_expert(gpu_scheduler *s, gpu_dispatch *d, const feed_forward *f) {
    d->variant.tokens = products_expert_tile(s, f);
    d->count[1] = products_most_tiles(s, f);
    d->load *= (double)d->count[1] * d->variant.tokens / s->n_rows;
    d->arguments.gemm.tiles = schedule_reads_all(s, GPU_TILES);
    d->arguments.gemm.sorted = schedule_reads_all(s, GPU_SORTED);
}

static void products_finish_gemm(gpu_scheduler *s, gpu_dispatch d, slice out) {
    if (s->op->adds) d.variant.mode = GPU_ADD;
    d.arguments.gemm.y = schedule_writes(s, out);
    d.arguments.gemm.y_stride = schedule_stride(s, out);
    schedule_dispatch(s, d);
}

static void products_sort(gpu_scheduler *s, const feed_forward *f) {
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_sort), .count = {1, 1, 1}};
    d.variant.size = f->n_experts;
    d.variant.tokens = products_expert_tile(s, f);
    d.arguments.sort = (gpu_sort){.choices = schedule_reads_all(s, GPU_CHOICES),
                                  .sorted = schedule_writes_all(s, GPU_SORTED),
                                  .tiles = schedule_writes_all(s, GPU_TILES),
                                  .n_rows = s->n_rows,
                                  .n_used = f->n_used,
                                  .n_tiles = products_most_tiles(s, f)};
    schedule_dispatch(s, d);
}

static void products_ffn_up_many(gpu_scheduler *s, const feed_forward *f) {
    slice out = s->op->out[0];
    int n_dense = plan_expert_column(f, 0);
    if (f->n_used) products_sort(s, f);
    products_prepare(s);
    if (n_dense > 0)
        products_finish_gemm(s, products_begin_gemm(s, f->dense.gate, f->dense.up),
                             (slice){out.buffer, out.first, n_dense});
    if (!f->n_used) return;
    gpu_dispatch d = products_begin_gemm(s, f->routed.gate, f->routed.up);
    products_by_expert(s, &d, f);
    d.arguments.gemm.y_slot = products_expert_width(f);
    products_finish_gemm(s, d, (slice){out.buffer, out.first + n_dense, out.width - n_dense});
}

// Schedules the routed or the dense down projection into the scratch buffer, where each row has the
// outputs of its choices side by side.
static void products_down_many(gpu_scheduler *s, const feed_forward *f, bool is_routed) {
    int width = gpu_padded(s->op->out[0].width), dense_at = f->n_used * width;
    gpu_dispatch d = products_begin_gemm(s, (is_routed ? f->routed : f->dense).down, NULL);
    gpu_gemm *a = &d.arguments.gemm;
    if (is_routed) {
        products_by_expert(s, &d, f);
        a->x += 2 * (uint64_t)plan_expert_column(f, 0);
        a->x_slot = products_expert_width(f);
        a->y_slot = width;
    }
    a->y = schedule_access(s, is_routed ? (gpu_access){GPU_SCRATCH, 0, dense_at, true}
                                        : (gpu_access){GPU_SCRATCH, dense_at, INT_MAX, true});
    a->y_stride = dense_at + width;
    schedule_dispatch(s, d);
}

static void products_ffn_down_many(gpu_scheduler *s, const feed_forward *f) {
    slice out = s->op->out[0];
    bool has_dense = f->dense.down != NULL;
    products_prepare(s);
    if (has_dense) products_down_many(s, f, false);
    products_down_many(s, f, true);
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_gather),
                      .count = {divide_up(out.width, 256), s->n_rows, 1}};
    d.variant.mode = s->op->adds ? GPU_ADD : GPU_STORE;
    d.arguments.gather = (gpu_gather){.x = schedule_reads_all(s, GPU_SCRATCH),
                                      .choices = schedule_reads_all(s, GPU_CHOICES),
                                      .y = schedule_writes(s, out),
                                      .stride = schedule_stride(s, out),
                                      .width = gpu_padded(out.width),
                                      .n_used = f->n_used,
                                      .n_added = has_dense ? f->n_used + 1 : f->n_used};
    schedule_dispatch(s, d);
}

// ---- The ops

void schedule_matmul(gpu_scheduler *s) {
    const op *o = s->op;
    if (products_are_few(s)) {
        products_matmul_few(s);
        return;
    }
    products_prepare(s);
    for (int i = 0; i < o->n_matrices; i++) {
        const weight *w = o->matrices[i];
        gpu_dispatch d = products_begin_gemm(s, w, NULL);
        d.count[2] = w->n_experts;
        d.load *= w->n_experts;
        d.arguments.gemm.x_slot = w->n_in;
        d.arguments.gemm.y_slot = w->n_out;
        products_finish_gemm(s, d, o->out[i]);
    }
}

static void products_route(gpu_scheduler *s, const feed_forward *f) {
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_route), .count = {1, s->n_rows, 1}};
    d.variant.size = f->n_experts;
    d.load = schedule_load(s, (double)s->n_rows * f->n_experts * f->n_experts, 0);
    d.arguments.route = (gpu_route){.scores = schedule_reads(s, s->op->in[2]),
                                    .dense_scores = schedule_reads(s, s->op->in[3]),
                                    .choices = schedule_writes_all(s, GPU_CHOICES),
                                    .bias = schedule_vector(s, f->choice_bias),
                                    .expert_scales = schedule_vector(s, f->expert_scales),
                                    .stride = schedule_stride(s, s->op->in[2]),
                                    .n_used = f->n_used,
                                    .has_sigmoid = f->has_sigmoid,
                                    .score_scale = f->score_scale,
                                    .scale = f->routed_scale};
    schedule_dispatch(s, d);
}

void schedule_ffn_up(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const weight *const matrices[4] = {f->dense.gate, f->dense.up, f->routed.gate, f->routed.up};
    if (f->n_used) products_route(s, f);
    if (products_are_few(s))
        products_experts_few(s, GPU_FFN_UP, matrices, 4);
    else
        products_ffn_up_many(s, f);
}

void schedule_ffn_down(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const weight *const matrices[2] = {f->dense.down, f->routed.down};
    if (products_are_few(s))
        products_experts_few(s, s->op->adds ? GPU_FFN_DOWN_ADD : GPU_FFN_DOWN, matrices, 2);
    else
        products_ffn_down_many(s, f);
}

static uint32_t products_norm_mode(const op *o) {
    if (o->kind == OP_SQUARES) return GPU_SQUARES;
    if (o->in[1].width) return GPU_BY_MEAN;
    return o->adds ? GPU_ADD : GPU_STORE;
}

void schedule_norm(gpu_scheduler *s) {
    const op *o = s->op;
    bool is_hidden = o->kind == OP_HIDDEN;
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.variant.mode = products_norm_mode(o);
    d.variant.size = o->factor ? 1 : 0;
    d.arguments.prepare = (gpu_prepare){
        .from = products_input(s, &d.variant),
        .y = is_hidden ? schedule_writes_all(s, GPU_HIDDEN) : schedule_writes(s, o->out[0]),
        .factor = schedule_vector(s, o->factor),
        .stride = schedule_stride(s, is_hidden ? o->in[0] : o->out[0])};
    schedule_dispatch(s, d);
}

#endif
