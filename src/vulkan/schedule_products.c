// schedule_products.c: the matmul, FFN and norm ops. Their products are mat-vecs for up to
// GPU_FEW_ROWS rows (schedule_matvec.c), and GEMMs for more (schedule_gemm.c).
#include "base/number.h"
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

gpu_input schedule_input(gpu_scheduler *s, gpu_variant *v) {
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

// In a MoE, each token reads at most one expert's matrix.
double schedule_product_load(const gpu_scheduler *s, const weight *w, int n_tokens) {
    if (!w) return 0;
    double bytes = (double)weight_bytes(w) * fmin((double)n_tokens / w->n_experts, 1);
    return schedule_load(s, (double)w->n_in * w->n_out * n_tokens, bytes);
}

// ---- Matmul and feed-forward

// Declares a read of a slice in the buffer of the router's scores. Returns its distance from them.
static int products_read_beside_scores(gpu_scheduler *s, slice x) {
    schedule_reads(s, x);
    return x.width ? x.first - s->op->in[2].first : 0;
}

gpu_route schedule_router(gpu_scheduler *s, gpu_variant *v) {
    const feed_forward *f = s->op->feed_forward;
    v->n_experts = f->n_experts;
    v->n_used = f->n_used;
    if (f->gating == GATING_SIGMOID) v->router_flags |= GPU_HAS_SIGMOID;
    if (f->gating == GATING_SQRT_SOFTPLUS) v->router_flags |= GPU_HAS_SQRT_SOFTPLUS;
    if (f->token_experts) v->n_listed_tokens = f->token_experts->n_out / f->n_used;
    if (f->choice_bias) v->router_flags |= GPU_HAS_CHOICE_BIAS;
    v->score_scale = float_to_bits(f->score_scale);
    v->routed_scale = float_to_bits(f->routed_scale);
    return (gpu_route){.scores = schedule_reads(s, s->op->in[2]),
                       .dense_column = products_read_beside_scores(s, s->op->in[3]),
                       .token_column = products_read_beside_scores(s, s->op->in[4]),
                       .choices = schedule_writes_all(s, GPU_CHOICES),
                       .bias =
                           schedule_vector(s, f->token_experts ? f->token_experts : f->choice_bias),
                       .expert_scales = schedule_vector(s, f->expert_scales),
                       .stride = schedule_stride(s, s->op->in[2]),
                       .n_rows = s->n_rows};
}

static void products_route(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_route), .count = {1, s->n_rows, 1}};
    d.load = schedule_load(s, 32.0 * s->n_rows * f->n_experts * f->n_used, 0);
    d.arguments.route = schedule_router(s, &d.variant);
    schedule_dispatch(s, d);
}

static bool products_has_stored_experts(const gpu_scheduler *s) {
    const bool *flags = s->places->has_stored_experts;
    return flags && flags[s->op->block - s->plan->net->blocks];
}

static void products_gather_inputs(gpu_scheduler *s) {
    const slice x = s->op->in[0];
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.arguments.prepare = (gpu_prepare){
        .from = {.x = schedule_reads(s, x), .stride = schedule_stride(s, x), .width = x.width},
        .y = schedule_writes_all(s, GPU_SCRATCH),
        .stride = s->places->layout.expert_stride};
    schedule_dispatch(s, d);
}

// The host needs the choices among stored experts before OP_FFN_UP, so the router's op makes them.
void schedule_matmul(gpu_scheduler *s) {
    if (schedule_is_few(s))
        matvec_matmul(s);
    else
        gemm_matmul(s);
    if (!s->op->feed_forward || !products_has_stored_experts(s)) return;
    if (gpu_gathers_expert_inputs(&s->places->layout)) products_gather_inputs(s);
    s->op++;
    products_route(s);
    s->op--;
}

void schedule_ffn_up(gpu_scheduler *s) {
    const bool needs_routing = s->op->feed_forward->n_used > 0 && !products_has_stored_experts(s);
    if (needs_routing && s->n_rows > 1) products_route(s);
    if (schedule_is_few(s))
        matvec_ffn_up(s, needs_routing && s->n_rows == 1);
    else
        gemm_ffn_up(s);
}

// Sums the down projections that are in the scratch buffer.
static void products_gather(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const slice out = s->op->out[0];
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_gather),
                      .count = {divide_up(out.width, 256), s->n_rows, 1}};
    d.variant.mode = s->op->adds ? GPU_ADD : GPU_STORE;
    d.variant.compact = schedule_is_few(s) ? 0 : GPU_COMPACT_INPUT;
    d.arguments.gather = (gpu_gather){.x = schedule_reads_all(s, GPU_SCRATCH),
                                      .choices = schedule_reads_all(s, GPU_CHOICES),
                                      .y = schedule_writes(s, out),
                                      .stride = schedule_stride(s, out),
                                      .width = gpu_padded(out.width),
                                      .n_used = f->n_used,
                                      .n_added = f->dense.down ? f->n_used + 1 : f->n_used};
    schedule_dispatch(s, d);
}

void schedule_ffn_down(gpu_scheduler *s) {
    if (s->n_rows == 1) {
        matvec_combine(s);
        return;
    }
    if (schedule_is_few(s))
        matvec_ffn_down(s);
    else
        gemm_ffn_down(s);
    if (s->pass.end_tile == s->pass.n_tiles) products_gather(s);
}

void schedule_add_experts(gpu_scheduler *s) {
    const slice out = s->op->out[0];
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.variant.mode = GPU_ADD;
    d.arguments.prepare = (gpu_prepare){.from = {.x = s->places->host_rows,
                                                 .stride = s->places->layout.expert_stride,
                                                 .width = out.width},
                                        .y = schedule_writes(s, out),
                                        .stride = schedule_stride(s, out)};
    schedule_dispatch(s, d);
}

// ---- Norms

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
    d.variant.compact = schedule_compact(s, o->in[0], o->out[0]);
    d.arguments.prepare = (gpu_prepare){
        .from = schedule_input(s, &d.variant),
        .y = is_hidden ? schedule_writes_all(s, GPU_HIDDEN) : schedule_writes(s, o->out[0]),
        .factor = schedule_vector(s, o->factor),
        .stride = schedule_stride(s, is_hidden ? o->in[0] : o->out[0])};
    schedule_dispatch(s, d);
}

#endif
