// schedule_products.c: the dispatches of the ops that multiply. For a few rows an op is one
// mat-vec. For more it is a dispatch that prepares the input, and a GEMM for each matrix.
#include "base/number.h"
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

static bool products_are_few(const gpu_scheduler *s) { return s->n_rows <= GPU_FEW_ROWS; }

static gpu_input products_input(gpu_scheduler *s, gpu_variant *v) {
    const op *o = s->op;
    slice x = o->in[0], gates = o->gate || o->kind == OP_NORM ? o->in[1] : (slice){0};
    v->gate = o->gate;
    if (o->norm) v->norm = o->norm->n_out == x.width ? GPU_WHOLE_ROW : o->norm->n_out;
    return (gpu_input){schedule_reads(s, x),        schedule_reads(s, gates),
                       schedule_vector(s, o->norm), schedule_stride(s, x),
                       schedule_stride(s, gates),   x.width,
                       s->plan->net->norm_epsilon};
}

// For `n_tokens` of work, which an expert gets by reading no more than its own matrix for each.
static double products_load(const gpu_scheduler *s, const weight *w, int n_tokens) {
    if (!w) return 0;
    double bytes = (double)weight_bytes(w) * fmin((double)n_tokens / w->n_experts, 1);
    return schedule_load(s, (double)w->n_in * w->n_out * n_tokens, bytes);
}

// ---- A few rows

// A workgroup has all the rows, unless each has experts of its own.
static gpu_dispatch products_begin_matvec(gpu_scheduler *s, uint32_t mode, slice out, int n_used) {
    gpu_dispatch d = {gpu_variant_of(SHADER_matvec), .count = {0, n_used ? s->n_rows : 1, 1}};
    // One panel each where two would leave too few workgroups.
    bool is_tall = (mode == GPU_STORE || mode == GPU_ADD) && out.width > 4096;
    d.variant.mode = mode;
    d.variant.cap = float_to_bits(op_cap(s->plan, s->op));
    if (mode == GPU_EXPAND) d.variant.activation = s->op->feed_forward->activation;
    d.variant.tokens = n_used ? 1 : s->n_rows;
    d.variant.outputs = (is_tall ? 2 : 1) * GPU_PANEL_ROWS;
    d.count[0] = gpu_padded(out.width) / d.variant.outputs;
    d.arguments.matvec = (gpu_matvec){products_input(s, &d.variant),
                                      s->places->slabs,
                                      n_used ? schedule_reads_all(s, GPU_CHOICES) : 0,
                                      schedule_writes(s, out),
                                      schedule_stride(s, out),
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

static void products_project_few(gpu_scheduler *s) {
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

// ---- Many rows

static void products_prepare(gpu_scheduler *s) {
    gpu_dispatch d = {gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.variant.mode = GPU_TO_HALVES;
    d.arguments.prepare =
        (gpu_prepare){products_input(s, &d.variant), schedule_writes_all(s, GPU_HALVES),
                      schedule_writes_all(s, GPU_SCALES), .stride = gpu_padded(s->op->in[0].width)};
    schedule_dispatch(s, d);
}

static int products_expert_tile(const gpu_scheduler *s, const feed_forward *f) {
    return s->n_rows * f->n_used > 16 * f->n_experts ? 2 * GPU_LEAST_TILE : GPU_LEAST_TILE;
}

// Each expert may end with a tile that is not full.
static int products_most_tiles(const gpu_scheduler *s, const feed_forward *f) {
    int n_choices = s->n_rows * f->n_used;
    return n_choices / products_expert_tile(s, f) + min_int(f->n_experts, n_choices);
}

// `up` makes it an EXPAND with `w` as the gate. The caller sets where the results go.
static gpu_dispatch products_begin_gemm(gpu_scheduler *s, const weight *w, const weight *up) {
    gpu_dispatch d = {gpu_variant_of(SHADER_gemm), .count = {0, 0, 1}};
    gpu_variant *v = &d.variant;
    gpu_variant_add(v, w);
    gpu_variant_add(v, up);
    // The largest tile needs matrix units, and leaves no registers for a fetch of F32 or of two
    // formats. A narrow matrix needs small tiles to have workgroups enough.
    bool is_narrow = w->n_out <= 256, may_be_large = s->has_matrix && v->formats[0] != FORMAT_F32 &&
                                                     v->formats[1] == GPU_NO_FORMAT;
    v->mode = up ? GPU_EXPAND : GPU_STORE;
    v->cap = float_to_bits(op_cap(s->plan, s->op));
    if (up) v->activation = s->op->feed_forward->activation;
    v->outputs = is_narrow ? 64 : 128;
    v->tokens = is_narrow || s->n_rows <= 32 ? 32 : may_be_large && s->n_rows > 192 ? 128 : 64;
    d.count[0] = divide_up(w->n_out, (int)v->outputs / (up ? 2 : 1));
    d.count[1] = divide_up(s->n_rows, (int)v->tokens);
    d.load = products_load(s, w, s->n_rows) + products_load(s, up, s->n_rows);
    d.arguments.gemm = (gpu_gemm){schedule_reads_all(s, GPU_HALVES),
                                  schedule_reads_all(s, GPU_SCALES),
                                  {schedule_slabs(s, w), up ? schedule_slabs(s, up) : 0},
                                  .x_stride = gpu_padded(s->op->in[0].width),
                                  .n_rows = s->n_rows,
                                  .n_out = gpu_padded(w->n_out),
                                  .expert_slabs = gpu_expert_slabs(w)};
    return d;
}

// Gives a GEMM the sorted choices for its tokens.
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
    gpu_dispatch d = {gpu_variant_of(SHADER_sort), .count = {1, 1, 1}};
    d.variant.size = f->n_experts;
    d.variant.tokens = products_expert_tile(s, f);
    d.arguments.sort = (gpu_sort){schedule_reads_all(s, GPU_CHOICES),
                                  schedule_writes_all(s, GPU_SORTED),
                                  schedule_writes_all(s, GPU_TILES),
                                  s->n_rows,
                                  f->n_used,
                                  products_most_tiles(s, f)};
    schedule_dispatch(s, d);
}

static void products_expand_many(gpu_scheduler *s, const feed_forward *f) {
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

// A row of the scratch buffer has each choice's outputs, side by side.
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

static void products_combine_many(gpu_scheduler *s, const feed_forward *f) {
    slice out = s->op->out[0];
    bool has_dense = f->dense.down != NULL;
    products_prepare(s);
    if (has_dense) products_down_many(s, f, false);
    products_down_many(s, f, true);
    gpu_dispatch d = {gpu_variant_of(SHADER_gather),
                      .count = {divide_up(out.width, 256), s->n_rows, 1}};
    d.variant.mode = s->op->adds ? GPU_ADD : GPU_STORE;
    d.arguments.gather = (gpu_gather){schedule_reads_all(s, GPU_SCRATCH),
                                      schedule_reads_all(s, GPU_CHOICES),
                                      schedule_writes(s, out),
                                      schedule_stride(s, out),
                                      gpu_padded(out.width),
                                      f->n_used,
                                      f->n_used + has_dense};
    schedule_dispatch(s, d);
}

// ---- The ops

void schedule_project(gpu_scheduler *s) {
    const op *o = s->op;
    if (products_are_few(s)) {
        products_project_few(s);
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
    gpu_dispatch d = {gpu_variant_of(SHADER_route), .count = {1, s->n_rows, 1}};
    d.variant.size = f->n_experts;
    d.load = schedule_load(s, (double)s->n_rows * f->n_experts * f->n_experts, 0);
    d.arguments.route = (gpu_route){schedule_reads(s, s->op->in[2]),
                                    schedule_reads(s, s->op->in[3]),
                                    schedule_writes_all(s, GPU_CHOICES),
                                    schedule_vector(s, f->choice_bias),
                                    schedule_vector(s, f->expert_scales),
                                    schedule_stride(s, s->op->in[2]),
                                    f->n_used,
                                    f->has_sigmoid,
                                    f->score_scale,
                                    f->routed_scale};
    schedule_dispatch(s, d);
}

void schedule_expand(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const weight *const matrices[] = {f->dense.gate, f->dense.up, f->routed.gate, f->routed.up};
    if (f->n_used) products_route(s, f);
    if (products_are_few(s))
        products_experts_few(s, GPU_EXPAND, matrices, COUNT_OF(matrices));
    else
        products_expand_many(s, f);
}

void schedule_combine(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const weight *const matrices[] = {f->dense.down, f->routed.down};
    if (products_are_few(s))
        products_experts_few(s, s->op->adds ? GPU_COMBINE : GPU_COMBINE_ALONE, matrices,
                             COUNT_OF(matrices));
    else
        products_combine_many(s, f);
}

void schedule_norm(gpu_scheduler *s) {
    const op *o = s->op;
    bool is_hidden = o->kind == OP_HIDDEN;
    gpu_dispatch d = {gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.variant.mode = o->kind == OP_SQUARES ? GPU_SQUARES
                     : o->in[1].width      ? GPU_BY_MEAN
                     : o->adds             ? GPU_ADD
                                           : GPU_STORE;
    d.variant.size = o->factor != NULL;
    d.arguments.prepare = (gpu_prepare){products_input(s, &d.variant),
                                        is_hidden ? schedule_writes_all(s, GPU_HIDDEN)
                                                  : schedule_writes(s, o->out[0]),
                                        .factor = schedule_vector(s, o->factor),
                                        schedule_stride(s, is_hidden ? o->in[0] : o->out[0])};
    schedule_dispatch(s, d);
}

#endif
