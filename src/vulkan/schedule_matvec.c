// schedule_matvec.c: the mat-vec dispatches of the matmul and FFN ops, for up to GPU_FEW_ROWS rows.
// One dispatch has all of an op's matrices.
#include "base/number.h"
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

enum { MATVEC_THREADS = 256, MATVEC_FEWEST_ROWS = 4, MATVEC_MOST_ROWS = 128 }; // of a workgroup
enum { MATVEC_LONG_ROW = 4096, MATVEC_FEW_WORKGROUPS = 32 };

// Starts a dispatch that multiplies by `n` matrices, of which some may be NULL.
static gpu_dispatch matvec_begin(const gpu_scheduler *s, gpu_shader shader,
                                 const weight *const *matrices, int n) {
    gpu_dispatch d = {.variant = gpu_variant_of(shader), .count = {0, 1, 1}};
    gpu_variant *v = &d.variant;
    v->subgroup_size = (uint32_t)s->adapter->tuning.matvec_subgroup;
    for (v->tokens = 1; (int)v->tokens < s->n_rows;) v->tokens *= 2;

    // With more tokens, their products outweigh the unpacking that a long run saves.
    v->run = v->tokens <= 2 ? (uint32_t)s->adapter->tuning.run : 1;
    for (int i = 0; i < n; i++) {
        if (!matrices[i]) continue;
        gpu_variant_add(v, matrices[i]);
        while (divide_up(matrices[i]->n_in, GROUP) % v->run) v->run /= 2;
    }
    return d;
}

// The groups that a thread fetches at once; run_groups in matvec.glsl agrees.
static int gpu_run_groups(const format *f, uint32_t run) {
    if (!f->code_bits || format_codebook(f->id)) return 1;
    if (f->block_weights == 8 * GROUP) return run == 8 ? 8 : 1;
    return min_int((int)run, 4);
}

// Chooses how many rows of weights a workgroup takes, from `least` on. More rows share the staging
// of the input, and leave fewer threads for each. `n_rows` is the total, and `n_in` their length.
static uint32_t matvec_rows(const gpu_scheduler *s, const gpu_variant *v, const weight *w, int n_in,
                            int n_rows, int least) {
    const int n_runs = divide_up(n_in, GROUP) / gpu_run_groups(w->format, v->run);
    int rows = least;
    for (; rows < MATVEC_MOST_ROWS; rows *= 2) {
        const bool has_idle_threads = MATVEC_THREADS / rows > n_runs;
        if (!has_idle_threads && n_rows / (2 * rows) < s->adapter->tuning.matvec_workgroups) break;
    }
    return (uint32_t)rows;
}

// A few long rows, as in a connection, would leave most of the GPU idle while a few workgroups wait
// for one load after another. For a single token, shared memory has room to split them further.
static uint32_t matvec_narrow_rows(const gpu_scheduler *s, int rows, int n_rows) {
    if (s->n_rows > 1 || s->op->matrices[0]->n_in <= MATVEC_LONG_ROW) return (uint32_t)rows;
    while (rows > MATVEC_FEWEST_ROWS && n_rows / rows < MATVEC_FEW_WORKGROUPS) rows /= 2;
    return (uint32_t)rows;
}

static uint32_t matvec_first_slab(const gpu_scheduler *s, const weight *w) {
    return w ? s->places->first_slab[w->id] : 0;
}

void matvec_matmul(gpu_scheduler *s) {
    const op *o = s->op;
    const weight *first = o->matrices[0];
    slice out = o->out[0], last = o->out[o->n_matrices - 1];
    out.width = last.first + last.width - out.first;
    gpu_dispatch d = matvec_begin(s, SHADER_matvec, o->matrices, o->n_matrices);
    gpu_variant *v = &d.variant;
    v->mode = o->adds ? GPU_ADD : GPU_STORE;
    v->cap = float_to_bits(op_cap(s->plan, o));
    v->size = o->n_matrices;
    v->outputs = matvec_rows(s, v, first, first->n_in, out.width, GPU_PANEL_ROWS);
    v->outputs = matvec_narrow_rows(s, (int)v->outputs, out.width);
    d.count[2] = first->n_experts;
    d.arguments.matvec = (gpu_matvec){.from = schedule_input(s, v),
                                      .slabs = s->places->slabs,
                                      .y = schedule_writes(s, out),
                                      .stride = schedule_stride(s, out),
                                      .n_rows = s->n_rows,
                                      .expert_slabs = gpu_expert_slabs(first)};
    for (int i = 0; i < o->n_matrices; i++) {
        const weight *w = o->matrices[i];
        d.arguments.matvec.parts[i] = matvec_first_slab(s, w);
        const int n_out = v->outputs < GPU_PANEL_ROWS ? w->n_out : gpu_padded(w->n_out);
        d.arguments.matvec.ends[i] = o->out[i].first + n_out - out.first;
        d.count[0] += divide_up(gpu_padded(w->n_out), (int)v->outputs);
        d.load += schedule_product_load(s, w, s->n_rows * w->n_experts);
    }
    schedule_dispatch(s, d);
}

// Starts a dispatch of experts.comp or combine.comp, by `n` matrices of each branch. The caller
// sets the workgroups, and where the results go.
static gpu_dispatch matvec_begin_experts(gpu_scheduler *s, gpu_shader shader,
                                         const weight *const *routed, const weight *const *dense,
                                         int n) {
    const feed_forward *f = s->op->feed_forward;
    const weight *const matrices[] = {routed[0], routed[n - 1], dense[0], dense[n - 1]};
    gpu_dispatch d = matvec_begin(s, shader, matrices, 4);
    gpu_experts *a = &d.arguments.experts;
    d.variant.size = gpu_expert_width(f);
    d.variant.n_used = f->n_used;
    *a = (gpu_experts){.from = schedule_input(s, &d.variant),
                       .route.n_rows = s->n_rows,
                       .slabs = s->places->slabs,
                       .n_dense = plan_expert_column(f, 0)};
    for (int i = 0; i < n; i++) {
        a->routed[i] = matvec_first_slab(s, routed[i]);
        a->dense[i] = matvec_first_slab(s, dense[i]);
        d.load += schedule_product_load(s, routed[i], s->n_rows * f->n_used) +
                  schedule_product_load(s, dense[i], s->n_rows);
    }
    return d;
}

// Sets the workgroups of experts.comp: those of the dense branch, and those of every choice.
static void matvec_count_branches(const gpu_scheduler *s, gpu_dispatch *d, int n_dense,
                                  int n_routed) {
    const int outputs = (int)d->variant.outputs;
    d->count[0] = divide_up(n_dense, outputs) +
                  s->n_rows * s->op->feed_forward->n_used * divide_up(n_routed, outputs);
}

void matvec_ffn_up(gpu_scheduler *s, bool routes) {
    const feed_forward *f = s->op->feed_forward;
    const slice out = s->op->out[0];
    const weight *const routed[] = {f->routed.gate, f->routed.up};
    const weight *const dense[] = {f->dense.gate, f->dense.up};
    const weight *most = f->n_used ? f->routed.up : f->dense.up;
    gpu_dispatch d = matvec_begin_experts(s, SHADER_experts, routed, dense, 2);
    gpu_experts *a = &d.arguments.experts;
    gpu_variant *v = &d.variant;
    v->mode = GPU_FFN_UP;
    gpu_variant_set_activation(v, f);
    v->outputs = matvec_rows(s, v, most, most->n_in, 2 * out.width, 2 * GPU_PANEL_ROWS) / 2;
    matvec_count_branches(s, &d, plan_expert_column(f, 0), gpu_expert_width(f));
    if (routes)
        a->route = schedule_router(s, v);
    else if (f->n_used)
        a->route.choices = schedule_reads_all(s, GPU_CHOICES);
    a->y = schedule_writes(s, out);
    a->stride = schedule_stride(s, out);
    schedule_dispatch(s, d);
}

void matvec_ffn_down(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const weight *down = f->routed.down;
    const int width = gpu_padded(down->n_out);
    gpu_dispatch d = matvec_begin_experts(s, SHADER_experts, &f->routed.down, &f->dense.down, 1);
    gpu_experts *a = &d.arguments.experts;
    d.variant.outputs =
        matvec_rows(s, &d.variant, down, down->n_in, f->n_used * width, GPU_PANEL_ROWS);
    matvec_count_branches(s, &d, f->dense.down ? width : 0, width);
    a->route.choices = schedule_reads_all(s, GPU_CHOICES);
    a->y = schedule_writes_all(s, GPU_SCRATCH);
    a->stride = width;
    schedule_dispatch(s, d);
}

void matvec_combine(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const weight *down = f->routed.down;
    const int width = gpu_padded(down->n_out);
    gpu_dispatch d = matvec_begin_experts(s, SHADER_combine, &f->routed.down, &f->dense.down, 1);
    gpu_experts *a = &d.arguments.experts;
    d.variant.mode = s->op->adds ? GPU_ADD : GPU_STORE;
    d.variant.outputs =
        matvec_rows(s, &d.variant, down, f->n_used * gpu_expert_width(f), width, GPU_PANEL_ROWS);
    d.count[0] = divide_up(width, (int)d.variant.outputs);
    a->routed[1] = down->bias || (f->dense.down && f->dense.down->bias);
    a->route.choices = schedule_reads_all(s, GPU_CHOICES);
    a->y = schedule_writes(s, s->op->out[0]);
    a->stride = width;
    schedule_dispatch(s, d);
}

#endif
